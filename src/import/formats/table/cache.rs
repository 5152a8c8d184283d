//! Finds the columns that count a prompt cache's tokens, whatever a table calls them. Leaving one
//! out could make a prompt of 100,000 tokens seem to have ten.

use crate::import::outcomes::plain;
use crate::import::rows::InputCount;
use crate::import::rows::Meaning;
use crate::import::rows::mapping::Column;
use crate::import::survey::{Seen, Survey};

/// Words in the names of columns that are about a cache, and count none of a prompt's tokens in it.
const OTHER_THINGS: [&str; 22] = [
    "cost", "price", "usd", "saving", "discount", "miss", "uncached", "noncache", "nocache",
    "ratio", "rate", "percent", "key", "time", "latency", "ttl", "byte", "size", "block",
    "expected", "audio", "image",
];

/// Adds the cache's columns that `mapped` lacks, and says what their names tell of the input count.
pub fn add_columns(survey: &Survey, mapped: &mut Vec<Column>) -> InputCount {
    let input = mapped
        .iter()
        .find(|column| column.meaning == Meaning::Input);
    let input = input.map(|column| column.path.clone()).unwrap_or_default();
    let parent = &input[..input.rfind('.').map_or(0, |dot| dot + 1)];
    let own_name = |seen: &Seen| plain(seen.path.strip_prefix(parent).unwrap_or(&seen.path));
    let is_beside = |seen: &Seen| !parent.is_empty() && seen.path.starts_with(parent);
    let counts_cache = |seen: &&Seen| {
        let name = own_name(seen);
        // A column called `cached` or `cache_hit` may be a flag.
        let is_count = ["tok", "read", "writ", "creat"]
            .iter()
            .any(|word| name.contains(word))
            || seen.counts_above_one > 0;
        (seen.is_column || is_beside(seen))
            && name.contains("cache")
            && !OTHER_THINGS.iter().any(|word| name.contains(word))
            && is_count
            && seen.holds_counts()
            && mapped.iter().all(|column| column.path != seen.path)
    };
    let mut found = Vec::from_iter(survey.fields.iter().filter(counts_cache));
    found.sort_by_key(|seen| (!is_beside(seen), seen.values == 0, seen.path.len()));
    let (writes, reads): (Vec<&Seen>, Vec<&Seen>) = found.into_iter().partition(|seen| {
        ["writ", "creat"]
            .iter()
            .any(|word| own_name(seen).contains(word))
    });
    let lacks = |meanings: [Meaning; 2]| {
        mapped
            .iter()
            .all(|column| !meanings.contains(&column.meaning))
    };
    let read = reads
        .first()
        .filter(|_| lacks([Meaning::Cached, Meaning::CacheRead]));
    // Anthropic also counts what was written for five minutes and for an hour.
    let is_part = |seen: &&&Seen| seen.path.contains("5m") || seen.path.contains("1h");
    let written = match writes.iter().find(|seen| !is_part(seen)) {
        _ if !lacks([Meaning::Written, Meaning::CacheWrite]) => Vec::new(),
        Some(whole) => vec![*whole],
        None => writes,
    };
    // OpenAI has `cached_tokens`, and DeepSeek has hits. Anthropic has reads, beside a count that
    // leaves the cache out, except among OpenTelemetry's attributes.
    let has_anthropics_names = match read {
        Some(seen) => own_name(seen).contains("read"),
        None => lacks([Meaning::Cached, Meaning::CacheRead]) && !written.is_empty(),
    };
    let input_says = |words: &[&str]| words.iter().any(|word| plain(&input).contains(word));
    mapped.extend(read.map(|seen| Column::found(Meaning::Cached, &seen.path)));
    mapped.extend(
        written
            .iter()
            .map(|seen| Column::found(Meaning::Written, &seen.path)),
    );
    if input_says(&["uncached", "noncached", "nocache", "cachemiss"]) {
        InputCount::Excludes
    } else if has_anthropics_names && !input_says(&["prompt", "genai"]) {
        InputCount::MayExclude
    } else {
        InputCount::MayInclude
    }
}
