//! opencode's sessions: what `opencode export` prints, and the files of messages that older
//! releases keep. Each message of the assistant is a request.

use super::format::{Format, Reads};
use crate::import::TimeUnit::Milliseconds;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::import::rows::{Builder, CacheCounts, InputCount, Logged};
use crate::scrub::SessionNames;
use crate::trace::{Measurement, Outcome};

pub const FORMAT: Format = Format::session(
    InputFormat::OpenCode,
    "opencode's session",
    |record| is_message(record) || is_message(record.get("messages").at(0).get("info")),
    Reads::Each(read),
    &[
        "/part/",
        "/session/",
        "/session_diff/",
        "/project/",
        "/todo/",
        "/snapshot/",
        "/migration",
    ],
);

/// From this release on, the output count leaves reasoning out.
const COUNTS_REASONING_APART: [u32; 3] = [1, 3, 16];
/// Before this release, the input count included the cached tokens of some providers.
const COUNTS_CACHE_APART: [u32; 3] = [1, 1, 0];

fn is_message(record: Field) -> bool {
    record.get("sessionID").is_set()
        && record.get("role").is_set()
        && record.get("time").has(&["created"])
}

/// What an export says of its whole session.
#[derive(Clone, Copy)]
struct Session<'a> {
    parent: Option<&'a str>,
    release: [u32; 3],
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    if is_message(record) {
        let of_old_release = Session {
            parent: None,
            release: [0; 3],
        };
        return read_message(record, record.get("parts"), of_old_release, rows);
    }
    let mut numbers = record
        .get("info")
        .get("version")
        .text()
        .unwrap_or_default()
        .split('.');
    let release = [(); 3].map(|()| numbers.next().and_then(|number| number.parse().ok()));
    let session = Session {
        parent: record.get("info").get("parentID").text(),
        // A build from source has no number, and is recent.
        release: match release {
            [Some(major), Some(minor), Some(patch)] => [major, minor, patch],
            _ => COUNTS_REASONING_APART,
        },
    };
    let read_one =
        |message: Field| read_message(message.get("info"), message.get("parts"), session, rows);
    record
        .get("messages")
        .objects()
        .map(read_one)
        .fold(Ok(()), Result::and)
}

fn read_message(
    message: Field,
    parts: Field,
    session: Session,
    rows: &mut Builder,
) -> Result<(), String> {
    if !message.get("role").is("assistant") {
        return Ok(());
    }
    let time = |name| message.get("time").get(name).micros(Milliseconds);
    let parts = Vec::from_iter(parts.objects());
    let is_end_of_step = |part: &Field| part.get("type").is("step-finish");
    // An older release has all the requests of a turn in one message, and only the last one's
    // counts in the message itself.
    let mut steps = Vec::from_iter(parts.split_inclusive(is_end_of_step));
    steps.retain(|step| step.last().is_some_and(is_end_of_step));
    if steps.len() <= 1 {
        steps = vec![&parts];
    }
    let mut start_us = time("created");
    for (index, step) in steps.iter().enumerate() {
        let is_last = index + 1 == steps.len();
        let tokens = step
            .last()
            .filter(|_| !is_last)
            .unwrap_or(&message)
            .get("tokens");
        let times = Times::of(step);
        let (served, cache) = counts(tokens, session);
        let (outcome, status) = if is_last {
            outcome(message)
        } else {
            (Outcome::Ok, None)
        };
        // A message is completed only when its tools have run.
        let end_us = if times.tools_end_us.is_some() || !is_last {
            times.output_end_us
        } else {
            time("completed")
        };
        let id = message.get("id").text().map(|id| format!("{id} {index}"));
        let logged = Logged {
            id: id.as_deref(),
            arrival: start_us.map(Stamp::Unix),
            model: message.get("modelID").text(),
            stream: Some(true),
            names: SessionNames {
                session: message.get("sessionID").text().map(String::from),
                agent: None,
                parent: session.parent.map(String::from),
            },
            made_calls: times.tools_end_us.is_some() || message.get("finish").is("tool-calls"),
            served: Measurement {
                outcome: Some(outcome),
                status,
                ttft_us: Logged::between(start_us, times.first_output_us),
                e2e_us: Logged::between(start_us, end_us)
                    .filter(|_| !parts.is_empty() || !message.get("finish").is("tool-calls")),
                ..served
            },
            cache,
            ..Logged::default()
        };
        rows.push(message, logged)?;
        start_us = start_us.max(end_us).max(times.tools_end_us);
    }
    Ok(())
}

#[derive(Default)]
struct Times {
    first_output_us: Option<i64>,
    output_end_us: Option<i64>,
    tools_end_us: Option<i64>,
}

impl Times {
    fn of(parts: &[Field]) -> Self {
        let mut times = Self::default();
        let mut has_output = false;
        for part in parts {
            let time = part.get("time").or(part.get("state").get("time"));
            let [start_us, end_us] =
                ["start", "end"].map(|name| time.get(name).micros(Milliseconds));
            if part.get("type").is("tool") {
                times.output_end_us = times.output_end_us.max(start_us);
                times.tools_end_us = times.tools_end_us.max(end_us.or(start_us));
            } else if part.get("type").is("text") || part.get("type").is("reasoning") {
                // Some releases write a text's end over its start.
                if !has_output && start_us < end_us {
                    times.first_output_us = start_us;
                }
                times.output_end_us = times.output_end_us.max(end_us);
            } else {
                continue;
            }
            has_output = true;
        }
        times
    }
}

fn counts(tokens: Field, session: Session) -> (Measurement, CacheCounts) {
    let [input, output, reasoning, total] =
        ["input", "output", "reasoning", "total"].map(|name| tokens.get(name).count());
    let [read, written] = ["read", "write"].map(|name| tokens.get("cache").get(name).count());
    let is_reasoning_apart = total.is_none() && session.release >= COUNTS_REASONING_APART;
    let served = Measurement {
        input_tokens: input,
        output_tokens: output.map(|tokens| {
            tokens.saturating_add(reasoning.filter(|_| is_reasoning_apart).unwrap_or(0))
        }),
        reasoning_tokens: reasoning,
        cached_tokens: read,
        ..Measurement::default()
    };
    let is_cache_apart = total.is_some() || session.release >= COUNTS_CACHE_APART;
    let cache = CacheCounts {
        input: if is_cache_apart {
            InputCount::Excludes
        } else {
            InputCount::MayExclude
        },
        written,
        total,
        sender: 0,
    };
    (served, cache)
}

fn outcome(message: Field) -> (Outcome, Option<u16>) {
    let error = message.get("error");
    let was_killed = !error.is_set() && !message.get("time").get("completed").is_set();
    if was_killed || error.get("name").is("MessageAbortedError") {
        (Outcome::Cancelled, None)
    } else if error.is_set() && !error.get("name").is("MessageOutputLengthError") {
        outcomes::of_failure(&error.json()["data"]["statusCode"].flattened())
    } else {
        (Outcome::Ok, None)
    }
}
