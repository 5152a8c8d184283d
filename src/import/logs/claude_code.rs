//! Claude Code's session logs. A reply has a line for each of its blocks, and a request has none.

use std::collections::BTreeMap;

use super::builder::{Builder, Logged};
use super::deduplicator::Identity;
use super::field::Field;
use super::format::{Format, Reader};
use crate::import::input_format::InputFormat;
use crate::scrub::SessionNames;
use crate::seed;
use crate::spill::SpillMap;
use crate::trace::{Measurement, Outcome, Row};
use crate::wire::estimate;
use crate::wire::json::Json;

pub const FORMAT: Format = Format {
    caveat: Some(SESSION_LOG),
    ..Format::new(
        InputFormat::ClaudeCode,
        "Claude Code's session log",
        |line| {
            line.get("sessionId").is_set()
                && line.get("type").is_set()
                && line.has(&["uuid", "parentUuid"])
                || is_bookkeeping(line)
        },
        || Box::<Session>::default(),
    )
};

pub const SESSION_LOG: &str = "arrivals and latencies are estimated from the times of the log's \
                               lines. Each turn is taken to resend the prompt before it, and a \
                               session's first to share its cached tokens";

fn is_bookkeeping(line: Field) -> bool {
    let kinds = ["api-request", "queue-operation", "file-history-snapshot"];
    line.get("type")
        .text()
        .is_some_and(|name| kinds.iter().any(|kind| name.starts_with(kind)))
        || line.get("leafUuid").is_set()
}

/// The main agent or a sub-agent. Older logs have all of them in one file.
#[derive(Default)]
struct Thread {
    /// The time at which the agent last had something to send.
    ready_us: Option<i64>,
    /// The reply whose lines are being read, by its id.
    open: Option<(u64, Row)>,
}

#[derive(Default)]
struct Session {
    threads: BTreeMap<u64, Thread>,
    thread_of_line: SpillMap<u64>,
    /// The time at which each request was sent, by its id. Only newer logs have it.
    sent_us: SpillMap<i64>,
}

fn close(thread: &mut Thread, rows: &mut Builder) {
    if let Some((id, row)) = thread.open.take() {
        // A resumed session and a sub-agent repeat earlier replies in their own files.
        rows.add(row, Some(Identity::unique(id, InputFormat::ClaudeCode)));
    }
}

fn counts(usage: Field) -> Measurement {
    let [fresh, read, written] = [
        "input_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
    ]
    .map(|name| usage.get(name).count());
    Measurement {
        input_tokens: [fresh, read, written]
            .into_iter()
            .flatten()
            .reduce(u32::saturating_add),
        output_tokens: usage.get("output_tokens").count(),
        cached_tokens: read,
        ..Measurement::default()
    }
}

/// Whether an unfinished message counts far fewer output tokens than its text has.
fn is_understated(message: Field, output_tokens: u32) -> bool {
    if message.get("stop_reason").is_set() || output_tokens >= 10 {
        return false;
    }
    let tokens_in = |block: &Json| estimate::tokens(&block["text"].or(&block["input"]).flattened());
    let shown: u32 = message.json()["content"]
        .items()
        .iter()
        .map(tokens_in)
        .sum();
    shown > 3 * output_tokens + 20
}

/// Keeps the tool calls and the larger counts of an earlier line of the same reply.
fn merge_earlier_line(row: &mut Row, earlier: &Row) {
    row.shape.made_calls |= earlier.shape.made_calls;
    if earlier.served.output_tokens > row.served.output_tokens {
        row.served = Measurement {
            e2e_us: row.served.e2e_us,
            ..earlier.served.clone()
        };
    }
}

/// The names of a line's session and, in any thread but zero, of its sub-agent.
fn names_of(line: Field, thread: u64) -> SessionNames {
    let session = line.get("sessionId").text().unwrap_or_default();
    let is_sub_agent = thread != 0;
    SessionNames {
        session: Some(session.into()),
        agent: is_sub_agent.then(|| format!("{session}\n{thread}")),
        parent: is_sub_agent.then(|| session.into()),
    }
}

impl Session {
    /// The number of the thread that a line belongs to. The main agent's is zero.
    fn thread_of(&mut self, line: Field) -> u64 {
        let hash = |name| line.get(name).text().map(seed::of_text);
        if line.get("isSidechain").flag() != Some(true) {
            return 0;
        }
        let of_parent = || self.thread_of_line.get(hash("parentUuid")?);
        let thread = hash("agentId")
            .or_else(of_parent)
            .or(hash("uuid"))
            .unwrap_or(1);
        self.thread_of_line
            .insert(hash("uuid").unwrap_or(0), thread);
        thread
    }
}

impl Reader for Session {
    fn read(&mut self, line: Field, rows: &mut Builder) -> Result<(), String> {
        let hash = |field: Field| field.text().map(seed::of_text);
        let (kind, message) = (line.get("type"), line.get("message"));
        let number = self.thread_of(line);
        let thread = self.threads.entry(number).or_default();
        let Some(time_us) = line.get("timestamp").instant() else {
            if kind.is("assistant") {
                return Err("it has no time".into());
            }
            return Ok(());
        };
        if kind.is("api-request")
            && let Some(id) = hash(line.get("id"))
        {
            self.sent_us.insert(id, time_us);
        }
        if kind.is("user") {
            thread.ready_us = thread.ready_us.max(Some(time_us));
        }
        let has_failed = line.get("isApiErrorMessage").flag() == Some(true);
        let model = message
            .get("model")
            .text()
            .filter(|name| *name != "<synthetic>");
        if !kind.is("assistant") {
            return Ok(());
        } else if model.is_none() && !has_failed {
            rows.leave_out("replies that the client made up itself");
            return Ok(());
        }
        let id = hash(message.get("id").or(line.get("uuid"))).unwrap_or(0);
        let earlier = thread
            .open
            .as_ref()
            .filter(|(open, _)| *open == id)
            .map(|(_, row)| row);
        let sent_us = hash(line.get("requestRef")).and_then(|id| self.sent_us.get(id));
        let arrival_us = earlier
            .map(|row| row.arrival.0)
            .or(sent_us)
            .or(thread.ready_us)
            .filter(|us| *us <= time_us);
        let mut row = rows.row_of(Logged {
            arrival_us: arrival_us.or(Some(time_us)),
            model,
            stream: Some(true),
            names: names_of(line, number),
            made_calls: message
                .get("content")
                .items()
                .any(|block| block.get("type").is("tool_use")),
            served: Measurement {
                outcome: Some(if has_failed {
                    Outcome::HttpError
                } else {
                    Outcome::Ok
                }),
                e2e_us: Logged::until(arrival_us, Some(time_us)).filter(|us| *us > 0),
                ..counts(message.get("usage"))
            },
            ..Logged::default()
        })?;
        if row
            .served
            .output_tokens
            .is_some_and(|tokens| is_understated(message, tokens))
        {
            rows.tally.say(
                "some lines count far fewer output tokens than their text has, so a replay's \
                 replies may be too short",
            );
        }
        match earlier {
            Some(earlier) => merge_earlier_line(&mut row, earlier),
            None => close(thread, rows),
        }
        thread.ready_us = thread.ready_us.max(Some(time_us));
        thread.open = Some((id, row));
        Ok(())
    }

    fn end(&mut self, rows: &mut Builder) {
        self.threads
            .values_mut()
            .for_each(|thread| close(thread, rows));
    }
}
