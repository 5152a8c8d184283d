//! Decides what each column of a flat file means, and which public trace the file is.

use super::hints::{Hints, TimeUnit};
use super::paths;
use crate::error::{excerpt, unknown_name};
use crate::keyword::Keyword;
use crate::trace::COLUMNS;
use crate::trace::names::looks_like_a_key;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    Time,
    Input,
    Output,
    Cached,
    Class,
    Model,
    Stream,
    Session,
    Images,
    BlockIds,
    /// The name by which other rows refer to this one.
    Key,
    ParentKey,
    Status,
    /// The kind of call, where a log has more than text generation.
    Call,
    /// How many requests a row stands for.
    Requests,
    /// Prompt tokens that Anthropic's and Bedrock's input counts leave out.
    CacheRead,
    CacheWrite,
    /// Tokens written to the cache, under a name that does not say whether the input count holds
    /// them.
    Written,
    Reasoning,
    Total,
    Ttft,
    E2e,
    /// A column of our own table, by its position in `COLUMNS`.
    Ours(usize),
}

/// Each meaning, its name in `--column`, and the names that files give it, in order of preference.
/// Names are compared in lower case and without punctuation.
const KNOWN: &[(Meaning, &str, &[&str])] = &[
    (
        Meaning::Time,
        "time",
        &[
            "arrival",
            "arrivaltime",
            "arrivedat",
            "starttime",
            "requesttime",
            "startedat",
            "requeststarttime",
            "timestamp",
            "createdat",
            "created",
            "datetime",
            "start",
            "time",
            "ts",
            "t",
            "date",
        ],
    ),
    (
        Meaning::Input,
        "input",
        &[
            "inputtokens",
            "prompttokens",
            "contexttokens",
            "requesttokens",
            "inputlength",
            "promptlength",
            "inputlen",
            "promptlen",
            "numprefilltokens",
            "tokensin",
            "isl",
            "usageprompttokens",
            "usageinputtokens",
            "genaiusageinputtokens",
            "genaiusageprompttokens",
            "attributesgenaiusageinputtokens",
            "attributesgenaiusageprompttokens",
        ],
    ),
    (
        Meaning::Output,
        "output",
        &[
            "outputtokens",
            "completiontokens",
            "generatedtokens",
            "responsetokens",
            "outputlength",
            "completionlength",
            "outputlen",
            "numdecodetokens",
            "tokensout",
            "osl",
            "usagecompletiontokens",
            "usageoutputtokens",
            "genaiusageoutputtokens",
            "genaiusagecompletiontokens",
            "attributesgenaiusageoutputtokens",
            "attributesgenaiusagecompletiontokens",
        ],
    ),
    (
        Meaning::Cached,
        "cached",
        &[
            "cachedtokens",
            "usageprompttokensdetailscachedtokens",
            "usageinputtokensdetailscachedtokens",
            "cachereadtokens",
            "usagecachereadtokens",
            "genaiusagecachereadinputtokens",
            "attributesgenaiusagecachereadinputtokens",
        ],
    ),
    (Meaning::CacheRead, "cache_read", &[]),
    (Meaning::CacheWrite, "cache_write", &[]),
    (
        Meaning::Written,
        "written",
        &[
            "cachecreationtokens",
            "cachewritetokens",
            "usagecachecreationtokens",
            "usagecachewritetokens",
        ],
    ),
    (
        Meaning::Reasoning,
        "reasoning",
        &[
            "reasoningtokens",
            "usagereasoningtokens",
            "genaiusagereasoningoutputtokens",
            "usagecompletiontokensdetailsreasoningtokens",
            "usageoutputtokensdetailsreasoningtokens",
        ],
    ),
    (
        Meaning::Total,
        "total",
        &["totaltokens", "usagetotaltokens"],
    ),
    (
        Meaning::Ttft,
        "ttft",
        &["ttft", "timetofirsttoken", "firsttokenlatency"],
    ),
    (
        Meaning::E2e,
        "e2e",
        &[
            "e2e",
            "e2elatency",
            "requestlatency",
            "totallatency",
            "totaltime",
            "latency",
            "duration",
        ],
    ),
    (Meaning::Class, "class", &["class", "workload", "logtype"]),
    (
        Meaning::Model,
        "model",
        &[
            "model",
            "modelname",
            "genairequestmodel",
            "attributesgenairequestmodel",
        ],
    ),
    (Meaning::Stream, "stream", &["stream"]),
    (
        Meaning::Session,
        "session",
        &[
            "session",
            "sessionid",
            "conversationid",
            "genaiconversationid",
        ],
    ),
    (Meaning::Images, "images", &["numimages"]),
    (Meaning::BlockIds, "hash_ids", &["hashids"]),
    (
        Meaning::Key,
        "id",
        &["chatid", "messageid", "responseid", "requestid"],
    ),
    (Meaning::ParentKey, "parent", &["parentchatid"]),
    (
        Meaning::Status,
        "status",
        &[
            "statuscode",
            "httpstatus",
            "httpstatuscode",
            "responsecode",
            "status",
        ],
    ),
    (
        Meaning::Call,
        "call",
        &[
            "calltype",
            "genaioperationname",
            "attributesgenaioperationname",
        ],
    ),
    (
        Meaning::Requests,
        "requests",
        &[
            "nummodelrequests",
            "numrequests",
            "nrequests",
            "requestcount",
            "totalrequests",
            "apirequests",
            "successfulrequests",
            "requests",
            "numcalls",
            "callcount",
            "totalcalls",
            "calls",
            "count",
        ],
    ),
];
const REQUIRED: [Meaning; 3] = [Meaning::Time, Meaning::Input, Meaning::Output];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// CSV or JSON lines with our own column names.
    Ours,
    Mooncake,
    Bailian,
    Azure,
    BurstGpt,
    Other,
}

impl Family {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ours | Self::Other => "table",
            Self::Mooncake => "mooncake",
            Self::Bailian => "bailian",
            Self::Azure => "azure",
            Self::BurstGpt => "burstgpt",
        }
    }

    pub fn block_tokens(self) -> u32 {
        if self == Self::Bailian { 16 } else { 512 }
    }
}

pub struct Columns {
    pub family: Family,
    /// Positions in the file, with their meanings.
    pub meanings: Vec<(usize, Meaning)>,
    /// For each value that is nested in the JSON of its cell, the path to it.
    pub inner_paths: Vec<(Meaning, String)>,
    pub latency_units: Vec<(Meaning, TimeUnit)>,
    /// Columns of latencies whose unit is unknown, and our names for them.
    pub unused_latencies: Vec<(usize, &'static str)>,
    /// The unit that the time column's name states, as `timestamp_ms` does.
    pub named_unit: Option<TimeUnit>,
    /// A column of dates that goes before a time column of clock times.
    pub date: Option<usize>,
    /// Whether rows with the same `Key` are one request. They are not with `chat_id`, which may
    /// name a whole conversation.
    pub key_names_a_request: bool,
    /// A column that counts shared prompt tokens. It is not used, because it does not say which
    /// requests share them.
    pub unused_prefix: Option<usize>,
}

/// Reads one `--column OURS=THEIRS`.
pub fn parse_mapping(text: &str) -> Result<(String, String), String> {
    let (ours, theirs) = text
        .split_once('=')
        .ok_or("expected OURS=THEIRS, such as input=prompt_tokens")?;
    let key = plain(ours);
    let known = KNOWN.iter().find(|(_, name, _)| plain(name) == key);
    let names = || KNOWN.iter().map(|(_, name, _)| *name).collect::<Vec<_>>();
    known
        .map(|(_, name, _)| (name.to_string(), theirs.to_string()))
        .ok_or_else(|| unknown_name("column", ours, &names()))
}

pub fn plain(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

/// Splits `timestampms` into `timestamp` and its unit.
fn without_unit(name: &str) -> impl Iterator<Item = (&str, Option<TimeUnit>)> {
    use TimeUnit::{Microseconds, Milliseconds, Nanoseconds, Seconds};
    let suffixes = [
        ("", None),
        ("utc", None),
        ("ms", Some(Milliseconds)),
        ("millis", Some(Milliseconds)),
        ("us", Some(Microseconds)),
        ("ns", Some(Nanoseconds)),
        ("seconds", Some(Seconds)),
        ("sec", Some(Seconds)),
    ];
    suffixes
        .into_iter()
        .filter_map(move |(suffix, unit)| Some((name.strip_suffix(suffix)?, unit)))
}

pub fn name_of(meaning: Meaning) -> &'static str {
    KNOWN
        .iter()
        .find(|(known, ..)| *known == meaning)
        .map_or("", |(_, name, _)| name)
}

/// Splits `took:ms` into a column's name and its unit.
fn with_stated_unit(theirs: &str) -> (&str, Option<TimeUnit>) {
    let stated = theirs
        .rsplit_once(':')
        .and_then(|(name, unit)| Some((name, Some(TimeUnit::parse(unit).ok()?))));
    stated.unwrap_or((theirs, None))
}

/// The column that the user has named, and the rest of a path that leads into it.
fn find_named(header: &[String], theirs: &str) -> Result<(usize, String), String> {
    let path = paths::dotted(theirs);
    let exact = header.iter().position(|name| name == theirs);
    let whole = exact.or_else(|| header.iter().position(|name| plain(name) == plain(theirs)));
    let within = header
        .iter()
        .enumerate()
        .filter_map(|(index, name)| Some((index, paths::after(name, &path)?)));
    let column = whole
        .map(|index| (index, ""))
        .or_else(|| within.min_by_key(|(_, rest)| rest.len()));
    column
        .map(|(index, rest)| (index, rest.into()))
        .ok_or_else(|| {
            format!(
                "--column names `{theirs}`, which is not among its columns: {}",
                listed(header)
            )
        })
}

/// A column's name in lower case and without punctuation. A lone `s` counts as a unit only after
/// punctuation, so that `timestamps` has no unit.
fn spelled(name: &str) -> String {
    let name = name
        .to_lowercase()
        .replace("(s)", "sec")
        .replace("[s]", "sec");
    plain(
        &name
            .strip_suffix("_s")
            .map_or(name.clone(), |stem| format!("{stem}sec")),
    )
}

/// The unit at the end of a name such as `latency_ms`. The unit must be a word of its own, so
/// `status` has none.
fn unit_in_name(name: &str) -> Option<TimeUnit> {
    let last_word = name
        .trim_end_matches([')', ']'])
        .rfind(|c: char| !c.is_lowercase());
    let last_word = spelled(&format!(
        "_{}",
        name[last_word?..].trim_matches(|c: char| !c.is_alphabetic())
    ));
    without_unit(&last_word).find_map(|(stem, unit)| if stem.is_empty() { unit } else { None })
}

/// The flag for a column that was not found, with the likeliest of the file's names.
fn suggestion(meaning: Meaning, header: &[String]) -> String {
    let words: &[&str] = match meaning {
        Meaning::Time => &["start", "time", "date", "created", "received", "began"],
        Meaning::Input => &["prompt", "input", "tokensin", "intok"],
        _ => &["completion", "output", "generated", "tokensout", "outtok"],
    };
    let may_fit = |name: &&String| {
        let counts = ["tok", "len", "count", "usage"]
            .iter()
            .any(|word| plain(name).contains(word));
        is_safe_to_show(name) && !name.contains(' ') && counts != (meaning == Meaning::Time)
    };
    let with_word = |word: &&str| {
        header
            .iter()
            .filter(may_fit)
            .filter(|name| plain(name).contains(word))
            .min_by_key(|name| name.len())
    };
    format!(
        "--column {}={}",
        name_of(meaning),
        words
            .iter()
            .find_map(with_word)
            .map_or("NAME", String::as_str)
    )
}

/// The columns that `--column` or a known name gives a meaning. See `Columns` for the fields.
#[derive(Default)]
struct Matches {
    meanings: Vec<(usize, Meaning)>,
    inner_paths: Vec<(Meaning, String)>,
    latency_units: Vec<(Meaning, TimeUnit)>,
    unused_latencies: Vec<(usize, &'static str)>,
    stated_time_unit: Option<TimeUnit>,
}

/// Finds a column for each meaning. `names` is `header` in the form that `spelled` gives.
fn match_columns(header: &[String], names: &[String], hints: &Hints) -> Result<Matches, String> {
    let position = |name: &str| names.iter().position(|known| known == name);
    let mut matches = Matches::default();
    for (meaning, flag_name, aliases) in KNOWN {
        let is_latency = matches!(meaning, Meaning::Ttft | Meaning::E2e);
        let named = hints.column(flag_name).map(with_stated_unit);
        let column = match named {
            Some(("", _)) => None,
            Some((theirs, _)) => {
                let (index, rest) = find_named(header, theirs)?;
                if !rest.is_empty() {
                    matches.inner_paths.push((*meaning, rest));
                }
                Some(index)
            }
            None if *meaning == Meaning::Time || is_latency => aliases.iter().find_map(|alias| {
                names
                    .iter()
                    .position(|name| without_unit(name).any(|(stem, _)| stem == *alias))
            }),
            None => aliases.iter().find_map(|alias| position(alias)),
        };
        if *meaning == Meaning::Time {
            matches.stated_time_unit = named.and_then(|(_, unit)| unit);
        }
        let Some(index) = column else { continue };
        if is_latency {
            let (name, stated) = named.unwrap_or((&header[index], None));
            match stated.or_else(|| unit_in_name(name)) {
                Some(unit) => matches.latency_units.push((*meaning, unit)),
                None if named.is_some() => {
                    return Err(format!(
                        "the name `{name}` states no unit. Add s, ms, us or ns, as in \
                             --column {flag_name}={name}:ms"
                    ));
                }
                None => {
                    matches.unused_latencies.push((index, *flag_name));
                    continue;
                }
            }
        }
        if header.iter().filter(|name| **name == header[index]).count() > 1 {
            return Err(format!(
                "two columns are named {}. Rename or remove one",
                excerpt(&header[index])
            ));
        }
        matches.meanings.push((index, *meaning));
    }
    Ok(matches)
}

/// Tells which public trace a file is from its column names and the name of its time column.
fn family_of(names: &[String], time_name: &str) -> Family {
    let has = |name: &str| names.iter().any(|known| known == name);
    if time_name == "arrival" && has("inputtokens") && has("outputtokens") {
        Family::Ours
    } else if has("chatid") && has("hashids") {
        Family::Bailian
    } else if has("hashids") && has("inputlength") {
        Family::Mooncake
    } else if has("contexttokens") {
        Family::Azure
    } else if has("requesttokens") && has("responsetokens") {
        Family::BurstGpt
    } else {
        Family::Other
    }
}

/// Maps each column that has no meaning yet to the entry of `COLUMNS` with the same name.
fn add_our_columns(names: &[String], meanings: &mut Vec<(usize, Meaning)>) {
    for (ours, column) in COLUMNS.iter().enumerate() {
        let wanted = plain(column.name);
        if let Some(index) = names.iter().position(|name| *name == wanted)
            && meanings.iter().all(|(taken, _)| *taken != index)
        {
            meanings.push((index, Meaning::Ours(ours)));
        }
    }
}

/// The unit in which the time column's name ends, as in `timestamp_ms`.
fn unit_of_time_column(name: &str, hints: &Hints) -> Option<TimeUnit> {
    if name.chars().all(char::is_lowercase) {
        return None;
    }
    let is_mapped = hints.column("time").is_some();
    without_unit(&spelled(name))
        .filter(|(stem, _)| is_mapped || KNOWN[0].2.contains(stem))
        .find_map(|(_, unit)| unit)
}

const PREFIX_NAMES: [&str; 5] = [
    "prefixlen",
    "prefixlength",
    "prefixtokens",
    "sharedprefixlen",
    "sharedtokens",
];

impl Columns {
    pub fn resolve(header: &[String], hints: &Hints) -> Result<Self, String> {
        let names: Vec<String> = header.iter().map(|name| spelled(name)).collect();
        let position = |name: &str| names.iter().position(|known| known == name);
        let matches = match_columns(header, &names, hints)?;
        let mut meanings = matches.meanings;
        let column_of = |wanted| {
            meanings
                .iter()
                .find(|(_, meaning)| *meaning == wanted)
                .map(|(index, _)| *index)
        };
        let missing: Vec<_> = KNOWN
            .iter()
            .filter(|(meaning, ..)| REQUIRED.contains(meaning) && column_of(*meaning).is_none())
            .collect();
        let (Some(time), []) = (column_of(Meaning::Time), missing.as_slice()) else {
            let flags: Vec<_> = missing
                .iter()
                .map(|(meaning, ..)| suggestion(*meaning, header))
                .collect();
            return Err(format!(
                "a trace needs a time and two token counts, and not all were found among its \
                 columns ({}). Name them, as in {}. For a log of a known kind, give --input-format",
                listed(header),
                flags.join(" ")
            ));
        };
        let family = family_of(&names, &names[time]);
        if let (Family::Bailian, None, Some(kind)) =
            (family, column_of(Meaning::Class), position("type"))
        {
            meanings.push((kind, Meaning::Class));
        }
        if family == Family::Ours && position("outcome").is_some() {
            // The `outcome` column of tailgate's own table says more than a status does.
            meanings.retain(|(_, meaning)| *meaning != Meaning::Status);
        }
        if family == Family::Ours {
            let is_our_own = |index: usize| ["ttftus", "e2eus"].contains(&names[index].as_str());
            meanings.retain(|(index, _)| !is_our_own(*index));
        }
        meanings.extend(cache_columns(&names, &meanings));
        if family == Family::Ours {
            add_our_columns(&names, &mut meanings);
        }
        let named_unit = unit_of_time_column(&header[time], hints);
        let is_mapped = hints.column("id").is_some();
        let key = meanings
            .iter()
            .find(|(_, meaning)| *meaning == Meaning::Key);
        Ok(Self {
            family,
            named_unit: matches.stated_time_unit.or(named_unit),
            inner_paths: matches.inner_paths,
            latency_units: matches.latency_units,
            unused_latencies: matches.unused_latencies,
            date: position("date").filter(|date| *date != time),
            key_names_a_request: key
                .is_some_and(|(index, _)| is_mapped || names[*index] != "chatid"),
            unused_prefix: PREFIX_NAMES.into_iter().find_map(position),
            meanings,
        })
    }
}

/// Finds the cache's columns beside an input count called `input_tokens`, which leaves cached
/// tokens out. A count called `prompt_tokens`, or OpenTelemetry's, includes them already.
fn cache_columns(names: &[String], meanings: &[(usize, Meaning)]) -> Vec<(usize, Meaning)> {
    const ENDINGS: [(&str, Meaning); 3] = [
        ("cachereadinputtokens", Meaning::CacheRead),
        ("cachecreationinputtokens", Meaning::CacheWrite),
        ("cachewriteinputtokens", Meaning::CacheWrite),
    ];
    let input = meanings
        .iter()
        .find(|(_, meaning)| *meaning == Meaning::Input)
        .map(|(index, _)| &names[*index]);
    let Some(parent) = input
        .and_then(|name| name.strip_suffix("inputtokens"))
        .filter(|parent| !parent.contains("genai"))
    else {
        return Vec::new();
    };
    let beside = |(ending, meaning)| {
        Some((
            names
                .iter()
                .position(|name| name.strip_prefix(parent) == Some(ending))?,
            meaning,
        ))
    };
    let is_unmapped =
        |(_, meaning): &(&str, Meaning)| meanings.iter().all(|(_, mapped)| mapped != meaning);
    ENDINGS
        .into_iter()
        .filter(is_unmapped)
        .filter_map(beside)
        .collect()
}

/// Whether a message may show a column's name. A name can be private: a file without a header has
/// data in its first row, and a JSON key may be a user's name.
fn is_safe_to_show(name: &str) -> bool {
    let is_short = |part: &str| part.len() <= 30 && !part.split(' ').any(looks_like_a_key);
    let is_plain = |c: char| c.is_alphanumeric() || " _-.:/()[]".contains(c);
    name.len() <= 90
        && name.split('.').all(is_short)
        && name.split(' ').count() <= 3
        && name.trim_start_matches('@').chars().all(is_plain)
}

fn listed(header: &[String]) -> String {
    const MOST: usize = 40;
    let mut shown: Vec<&str> = header
        .iter()
        .take(MOST)
        .map(|name| {
            if is_safe_to_show(name) {
                name.as_str()
            } else {
                "…"
            }
        })
        .collect();
    if header.len() > MOST {
        shown.push("and more");
    }
    shown.join(", ")
}
