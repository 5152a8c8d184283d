//! Says why a file is no trace. It suggests only flags under which the file's first records have
//! given sensible rows.

use super::columns;
use crate::import::hints::Hints;
use crate::import::outcomes::plain;
use crate::import::rows::Meaning;
use crate::import::survey::{Seen, Survey, is_safe_to_show, quoted};
use crate::keyword::Keyword;

/// How many fields are tried for each meaning.
const MOST_CANDIDATES: usize = 3;

/// Words in the names of fields with a meaning, the likeliest first.
fn words(meaning: Meaning) -> &'static [&'static str] {
    match meaning {
        Meaning::Time => &[
            "start", "arriv", "began", "begin", "begun", "received", "sent", "created", "time",
            "date",
        ],
        Meaning::Input => &[
            "prompt", "input", "tokensin", "intok", "tokin", "prefill", "context",
        ],
        _ => &[
            "completion",
            "output",
            "generated",
            "tokensout",
            "outtok",
            "tokout",
            "decode",
            "candidates",
            "reply",
            "response",
        ],
    }
}

/// Words in the names of numbers that count something else, or only a part.
const OTHER_COUNTS: [&str; 30] = [
    "pers",
    "speed",
    "throughput",
    "window",
    "budget",
    "quota",
    "remaining",
    "avg",
    "mean",
    "cache",
    "cost",
    "price",
    "char",
    "byte",
    "word",
    "max",
    "limit",
    "cumul",
    "session",
    "detail",
    "reasoning",
    "audio",
    "image",
    "time",
    "latency",
    "duration",
    "code",
    "status",
    "version",
    "rate",
];
const OTHER_TIMES: [&str; 9] = [
    "end", "done", "stop", "finish", "complet", "updated", "first", "last", "expire",
];

fn may_be(meaning: Meaning, seen: &Seen) -> bool {
    let name = plain(&seen.path).replace("uncached", "");
    let has_any = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if meaning == Meaning::Time {
        let own_name = plain(seen.path.rsplit('.').next().unwrap_or_default());
        let is_other =
            OTHER_TIMES.iter().any(|word| own_name.contains(word)) && !own_name.contains("send");
        return seen.values > 0 && seen.instants == seen.values && !is_other;
    }
    let is_count = seen.holds_counts() && seen.counts_above_one > 0 && seen.instants == 0;
    is_count
        && has_any(words(meaning))
        && !has_any(&OTHER_COUNTS)
        && !name.ends_with("id")
        && !name.ends_with("ms")
}

/// The fields that may have a meaning, the likeliest first.
fn candidates(meaning: Meaning, survey: &Survey) -> Vec<&Seen> {
    let mut fields = Vec::from_iter(
        survey
            .fields
            .iter()
            .filter(|seen| may_be(meaning, seen) && is_safe_to_show(&seen.path)),
    );
    fields.sort_by_cached_key(|seen| {
        let name = plain(&seen.path);
        let rank = words(meaning).iter().position(|word| name.contains(word));
        (
            seen.has_siblings,
            // A limit or a setting is the same in every row.
            !seen.counts_vary,
            name.contains("total"),
            !name.contains("tok"),
            rank.unwrap_or(usize::MAX),
            name.len(),
        )
    });
    if meaning == Meaning::Time && fields.len() > 1 {
        // Of several times, only a name can tell which is the arrival.
        fields.retain(|seen| {
            words(meaning)
                .iter()
                .any(|word| plain(&seen.path).contains(word))
        });
    }
    fields.truncate(MOST_CANDIDATES);
    fields
}

/// Whether the file seems to count tokens, and so may hold requests.
pub fn has_counts(survey: &Survey, hints: &Hints) -> bool {
    let missing = columns::missing(survey, hints);
    let is_there = |meaning| !missing.contains(&meaning) || !candidates(meaning, survey).is_empty();
    is_there(Meaning::Input) && is_there(Meaning::Output)
}

/// `gives_rows` reads the file's first records under some flags, and says whether that went well.
pub fn refusal(
    survey: &Survey,
    hints: &Hints,
    mut gives_rows: impl FnMut(&Hints) -> bool,
) -> String {
    let missing = columns::missing(survey, hints);
    let mut choices: Vec<Vec<(Meaning, &Seen)>> = vec![Vec::new()];
    for meaning in &missing {
        // Only the first item of a list would be read, and the requests after it would be lost.
        let fields = Vec::from_iter(
            candidates(*meaning, survey)
                .into_iter()
                .filter(|seen| !seen.has_siblings),
        );
        let extended = |chosen: &Vec<_>| {
            Vec::from_iter(
                fields
                    .iter()
                    .map(|seen| [chosen.as_slice(), &[(*meaning, *seen)]].concat()),
            )
        };
        choices = choices.iter().flat_map(extended).collect();
    }
    for choice in choices {
        let mut with_flags = hints.clone();
        with_flags.columns.extend(
            choice
                .iter()
                .map(|(meaning, seen)| (meaning.word().into(), seen.path.clone())),
        );
        if gives_rows(&with_flags) {
            let flags = choice
                .iter()
                .map(|(meaning, seen)| format!("--column {meaning}={}", quoted(&seen.path)));
            return format!(
                "a trace needs a time and two token counts, and its fields have other names than \
                 the usual. Its first rows read well with {}. Add that if those fields mean what \
                 they seem to; its fields are {}",
                Vec::from_iter(flags).join(" "),
                survey.listed()
            );
        }
    }
    let cause = cause(survey, hints, &missing);
    let flags = Vec::from_iter(
        missing
            .iter()
            .map(|meaning| format!("--column {meaning}=NAME")),
    );
    format!(
        "{cause}. Its fields are {}. If they do hold what is missing, name them with {}. For a log \
         of a known kind, give --input-format",
        survey.listed(),
        flags.join(" ")
    )
}

fn cause(survey: &Survey, hints: &Hints, missing: &[Meaning]) -> &'static str {
    let may_be_an_offset = |seen: &Seen| {
        let name = plain(&seen.path);
        let words = ["when", "start", "arriv", "offset", "stamp", "elapsed"];
        seen.numbers > 0 && words.iter().any(|word| name.contains(word))
    };
    let has_time =
        !missing.contains(&Meaning::Time) || !candidates(Meaning::Time, survey).is_empty();
    let is_in_a_list = |meaning: &Meaning| {
        candidates(*meaning, survey)
            .first()
            .is_some_and(|seen| seen.has_siblings)
    };
    let has_ends = survey.fields.iter().any(|seen| seen.instants > 0);
    match (has_time, has_counts(survey, hints)) {
        _ if missing.iter().any(is_in_a_list) => {
            "each of its records has a list of several requests. Save it with one request on each \
             line"
        }
        (false, true) if has_ends => {
            "it has times, but none that is clearly when a request arrived"
        }
        (false, true) if !survey.fields.iter().any(may_be_an_offset) => {
            "it has no arrival times. `tailgate synth` makes up traffic from lengths and a rate"
        }
        (true, false) => "its requests have no token counts under any usual name",
        _ => "this is no trace: one needs a time and two token counts",
    }
}
