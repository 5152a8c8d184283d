//! What `--column` and a table's column names say, applied to a record of any format.

use super::cache_counts::InputCount;
use super::logged::{Logged, chained};
use super::meaning::Meaning;
use super::tally::Tally;
use crate::error::{form_of, unknown_name};
use crate::import::dates::Stamp;
use crate::import::field::{Field, Parsed};
use crate::import::hints::{Hints, TimeUnit};
use crate::import::outcomes::{self, plain};
use crate::keyword::Keyword;
use crate::seed;

/// Reads one `--column OURS=THEIRS`.
pub fn parse_mapping(text: &str) -> Result<(String, String), String> {
    let (ours, theirs) = text
        .split_once('=')
        .ok_or("expected OURS=THEIRS, such as input=prompt_tokens")?;
    let names = Vec::from_iter(Meaning::ALL.iter().map(|meaning| meaning.word()));
    let known = names.iter().find(|name| plain(name) == plain(ours));
    known
        .map(|name| (name.to_string(), theirs.to_string()))
        .ok_or_else(|| unknown_name("column", ours, &names))
}

#[derive(Clone)]
pub struct Column {
    pub meaning: Meaning,
    /// An empty path says that no field has this meaning.
    pub path: String,
    pub unit: Option<TimeUnit>,
    pub is_from_user: bool,
}

impl Column {
    pub fn found(meaning: Meaning, path: &str) -> Self {
        Self {
            meaning,
            path: path.into(),
            unit: unit_in_name(path),
            is_from_user: false,
        }
    }

    /// The column that `--column` names for a meaning, if any.
    pub fn of_user(meaning: Meaning, hints: &Hints) -> Result<Option<Self>, String> {
        let Some(theirs) = hints.column(meaning.word()) else {
            return Ok(None);
        };
        let with_unit = theirs.rsplit_once(':');
        let stated =
            with_unit.and_then(|(name, unit)| Some((name, Some(TimeUnit::parse(unit).ok()?))));
        let (name, unit) = stated.unwrap_or((theirs, None));
        let unit = unit.or(unit_in_name(name));
        if matches!(meaning, Meaning::Ttft | Meaning::E2e) && unit.is_none() && !name.is_empty() {
            return Err(format!(
                "the name `{name}` states no unit. Add s, ms, us or ns, as in --column \
                 {meaning}={name}:ms"
            ));
        }
        // `choices[0].usage` is `choices.0.usage`, but `latency [ms]` is a name.
        let has_index = name
            .split('[')
            .skip(1)
            .any(|rest| rest.starts_with(char::is_numeric));
        let path = if has_index {
            name.replace('[', ".").replace(']', "")
        } else {
            name.into()
        };
        Ok(Some(Self {
            meaning,
            path,
            unit,
            is_from_user: true,
        }))
    }

    pub fn all_of_user(hints: &Hints) -> Result<Vec<Self>, String> {
        let columns = Meaning::ALL
            .iter()
            .map(|meaning| Self::of_user(*meaning, hints));
        columns.filter_map(Result::transpose).collect()
    }
}

/// The unit at the end of a name such as `latency_ms` or `Latency (s)`. The unit must be a word of
/// its own, so `status` has none.
pub fn unit_in_name(name: &str) -> Option<TimeUnit> {
    let name = name.trim_end_matches([')', ']']);
    let last_word = name.trim_end_matches(char::is_lowercase);
    let start = match last_word.len() {
        0 => return None,
        length if length == name.len() => name.trim_end_matches(char::is_uppercase).len(),
        _ => last_word
            .strip_suffix(char::is_uppercase)
            .unwrap_or(last_word)
            .len(),
    };
    match name[start..].to_lowercase().as_str() {
        "s" | "sec" | "seconds" => Some(TimeUnit::Seconds),
        "ms" | "millis" | "milliseconds" => Some(TimeUnit::Milliseconds),
        "us" | "micros" => Some(TimeUnit::Microseconds),
        "ns" | "nanos" => Some(TimeUnit::Nanoseconds),
        _ => None,
    }
}

/// The values that some columns have in one record.
pub struct Cells<'a> {
    record: Field<'a>,
    values: Vec<(&'a Column, Option<Parsed<'a>>)>,
}

/// The tokens that each of a row's block ids stands for, unless the user or the format says.
const USUAL_BLOCK_TOKENS: u32 = 512;

impl<'a> Cells<'a> {
    pub fn of(
        columns: impl Iterator<Item = &'a Column>,
        record: Field<'a>,
        tally: &mut Tally,
    ) -> Self {
        let value_of = |column: &'a Column| {
            let path = column.path.as_str();
            let value = if path.is_empty() {
                None
            } else if column.is_from_user {
                let whole = record.with(record.reading.record);
                record.at_loose_path(path).or_else(|| whole.at_path(path))
            } else {
                record.at_path(path)
            };
            if value.is_some() {
                tally.mark_found(column.meaning);
            }
            use Meaning::{Call, Class, Id, Model, Parent, Replica, Session, Status};
            match column.meaning {
                Class | Model | Replica | Session | Id | Parent | Status | Call => {
                    (column, value.map(Parsed::spelled))
                }
                _ => (column, value),
            }
        };
        Self {
            record,
            values: columns.map(value_of).collect(),
        }
    }

    /// Puts the values into `logged`, in place of what it had. A bad value becomes a problem of the
    /// record.
    pub fn fill<'s>(&'s self, logged: &mut Logged<'s>, tally: &mut Tally) {
        let mut written = None;
        for (column, value) in &self.values {
            let absent = self.record.with(&crate::wire::json::Json::Null);
            let value = value.as_ref().map_or(absent, Parsed::field);
            let served = &mut logged.served;
            match column.meaning {
                Meaning::Time => logged.arrival = stamp(value),
                Meaning::Input => served.input_tokens = value.count(),
                Meaning::Output => served.output_tokens = value.count(),
                Meaning::Cached | Meaning::CacheRead => served.cached_tokens = value.count(),
                Meaning::Written | Meaning::CacheWrite => {
                    written = value
                        .count()
                        .into_iter()
                        .chain(written)
                        .reduce(u32::saturating_add);
                    logged.cache.written = written;
                }
                Meaning::Reasoning => served.reasoning_tokens = value.count(),
                Meaning::Total => logged.cache.total = value.try_count().ok(),
                Meaning::Ttft => served.ttft_us = latency(value, column, tally),
                Meaning::E2e => served.e2e_us = latency(value, column, tally),
                Meaning::Class => logged.class = name(value),
                Meaning::Model => logged.model = name(value),
                Meaning::Replica => logged.replica = name(value),
                Meaning::Stream => logged.stream = value.flag(),
                Meaning::Session => logged.names.session = id(value).map(String::from),
                Meaning::Priority => logged.priority = value.number(),
                Meaning::Images => logged.images = value.count().unwrap_or(0),
                Meaning::BlockIds => {
                    let tokens = value
                        .reading
                        .hints
                        .block_tokens
                        .unwrap_or(USUAL_BLOCK_TOKENS);
                    logged.blocks = value.ids().map(|ids| (chained(ids, 0), tokens));
                }
                Meaning::Id => {
                    logged.id = id(value);
                    logged.key = logged.id.map(key_of);
                }
                Meaning::Parent => logged.parent_key = id(value).map(key_of),
                Meaning::Status => fill_status(value, column, logged, tally),
                Meaning::Call => match outcomes::api_of_call(value.text().unwrap_or_default()) {
                    Some(api) => logged.api = api,
                    None => logged.is_other_call = true,
                },
                Meaning::Requests => refuse_totals(value, tally),
            }
            if matches!(column.meaning, Meaning::CacheRead | Meaning::CacheWrite) {
                logged.cache.input = InputCount::Excludes;
            }
        }
    }
}

/// A number stands for itself, so that ids which a table has in two columns still match.
pub fn key_of(id: &str) -> u64 {
    id.parse().unwrap_or_else(|_| seed::of_text(id))
}

/// A spreadsheet writes the id 7 as 7.0.
fn id(value: Field<'_>) -> Option<&str> {
    let text = value
        .text()
        .filter(|_| !value.is("unknown") && !value.is("undefined"))?;
    Some(text.strip_suffix(".0").unwrap_or(text))
}

/// Our CSV puts a quote before a name that a spreadsheet would run.
fn without_guard(text: &str) -> &str {
    let guarded = text.strip_prefix('\'');
    guarded
        .filter(|rest| rest.starts_with(['=', '+', '-', '@']))
        .unwrap_or(text)
}

fn name(value: Field<'_>) -> Option<&str> {
    value.text().map(without_guard)
}

fn stamp(value: Field) -> Option<Stamp> {
    if !value.is_set() {
        return value.unless_bad(Err("it is empty".into()));
    }
    value.unless_bad(value.try_stamp())
}

fn latency(value: Field, column: &Column, tally: &mut Tally) -> Option<i64> {
    let read = value.try_micros(column.unit?);
    if column.is_from_user {
        return value.unless_bad(read)?;
    }
    read.unwrap_or_else(|_| {
        tally.count("had a latency that is no number, which is left out");
        None
    })
}

fn fill_status(value: Field, column: &Column, logged: &mut Logged, tally: &mut Tally) {
    let status = value.text().and_then(outcomes::of_status);
    logged.served.outcome = status.map(|(outcome, _)| outcome);
    logged.served.status = status.and_then(|(_, status)| status);
    match value.text().filter(|_| status.is_none()) {
        Some(text) if column.is_from_user => {
            let form = form_of(text);
            let problem =
                format!("{form} is no HTTP status, and no word such as success or failure");
            value.unless_bad::<()>(Err(problem));
        }
        Some(_) => {
            tally.count("had a status that is no HTTP status and no known word, and so no outcome")
        }
        None => {}
    }
}

/// The tokens of a row that sums up several requests must not pass for those of one request.
fn refuse_totals(value: Field, tally: &mut Tally) {
    if let Ok(requests @ 2..) = value.try_count() {
        tally.is_refused = true;
        // Such a row's time may be only a day, which is the lesser problem.
        let _ = value.reading.take_problem();
        value.unless_bad::<()>(Err(format!(
            "it says {requests}, so the rows are totals and not requests. Export a row for each \
             request, or make up traffic of that rate and those lengths with `tailgate synth`. If \
             the field means something else, add --column requests="
        )));
    }
}
