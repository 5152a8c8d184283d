//! The Codex CLI's session logs. A request shows as a count of tokens whose totals have changed.

use super::builder::{Builder, Logged};
use super::claude_code::SESSION_LOG;
use super::deduplicator::Identity;
use super::field::Field;
use super::format::{Format, Reader};
use crate::import::input_format::InputFormat;
use crate::scrub::SessionNames;
use crate::seed;
use crate::trace::{Measurement, Row};
use crate::wire::json::Json;

pub const FORMAT: Format = Format {
    caveat: Some(SESSION_LOG),
    ..Format::new(
        InputFormat::Codex,
        "Codex's session log",
        recognises,
        || Box::<Session>::default(),
    )
};

const COUNTS: [&str; 4] = [
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "reasoning_output_tokens",
];
/// A parent's lines are copied into a sub-agent's log in less time than any reply takes.
const COPY_GAP_US: i64 = 100_000;

fn recognises(line: Field) -> bool {
    let kinds = [
        "session_meta",
        "turn_context",
        "event_msg",
        "response_item",
        "token_usage_record",
        "compacted",
    ];
    line.get("payload").is_set() && kinds.iter().any(|kind| line.get("type").is(kind))
}

struct Reply {
    sent_us: Option<i64>,
    end_us: i64,
    made_calls: bool,
}

#[derive(Default)]
struct Session {
    /// Its own name, and that of the session which started it or from which it was forked.
    name: Option<String>,
    parent: Option<String>,
    origin: Option<String>,
    /// While the copy of a parent's lines goes on: the time of the latest.
    copy_us: Option<i64>,
    model: Option<String>,
    ready_us: Option<i64>,
    reply: Option<Reply>,
    /// Older releases write a reply's count before its items.
    counts_come_first: bool,
    /// The latest count had no items before it, and nothing has been sent since.
    awaits_items: bool,
    totals: [u64; 4],
    latest: Option<(u64, Row)>,
}

impl Session {
    fn begin(&mut self, meta: Field, time_us: i64) {
        let name = |field: Field| field.text().map(String::from);
        self.name = name(meta.get("id"));
        self.parent = name(
            meta.get("source")
                .get("subagent")
                .get("thread_spawn")
                .get("parent_thread_id"),
        );
        self.origin = self.parent.clone().or(name(meta.get("forked_from_id")));
        self.copy_us = self.origin.as_ref().map(|_| time_us);
    }

    fn take_item(&mut self, item: Field, time_us: i64) {
        let kind = item.get("type").text().unwrap_or_default();
        let is_call = kind.ends_with("_call") && kind != "web_search_call";
        if !(is_call || kind == "reasoning" || item.get("role").is("assistant")) {
            self.ready_us = Some(time_us);
            self.awaits_items = false;
        } else if self.counts_come_first || self.awaits_items {
            self.counts_come_first = true;
            self.latest
                .iter_mut()
                .for_each(|(_, row)| row.shape.made_calls |= is_call);
        } else {
            let reply = self.reply.get_or_insert(Reply {
                sent_us: self.ready_us,
                end_us: time_us,
                made_calls: false,
            });
            reply.end_us = time_us;
            reply.made_calls |= is_call;
        }
    }

    fn take_count(&mut self, info: Field, time_us: i64, rows: &mut Builder) -> Result<(), String> {
        // A long session's totals pass the limit on one request's count.
        let total = |name| {
            if let Json::Number(total) = info.json()["total_token_usage"][name] {
                total as u64
            } else {
                0
            }
        };
        let totals = COUNTS.map(total);
        let before = std::mem::replace(&mut self.totals, totals);
        if totals[..2] == before[..2] || totals[0] == 0 {
            return Ok(());
        }
        let reply = self.reply.take();
        if self.copy_us.is_some() {
            rows.leave_out("copies of a parent session's requests");
            return Ok(());
        }
        self.awaits_items = reply.is_none();
        let reply = reply.unwrap_or(Reply {
            sent_us: self.ready_us,
            end_us: time_us,
            made_calls: false,
        });
        let [input_tokens, output_tokens, cached_tokens, reasoning_tokens] =
            std::array::from_fn(|place| {
                info.get("last_token_usage")
                    .get(COUNTS[place])
                    .count()
                    .or_else(|| totals[place].checked_sub(before[place])?.try_into().ok())
            });
        self.ready_us = self.ready_us.max(Some(reply.end_us));
        let row = rows.row_of(Logged {
            arrival_us: reply.sent_us.or(Some(reply.end_us)),
            model: self.model.as_deref(),
            stream: Some(true),
            names: SessionNames {
                session: self.name.clone(),
                agent: None,
                parent: self.parent.clone(),
            },
            made_calls: reply.made_calls,
            served: Measurement {
                input_tokens,
                output_tokens,
                cached_tokens,
                reasoning_tokens,
                e2e_us: Logged::until(reply.sent_us, Some(reply.end_us)),
                ..Measurement::default()
            },
            ..Logged::default()
        })?;
        self.end(rows);
        let name = seed::of_text(self.name.as_deref().unwrap_or_default());
        self.latest = Some((totals.into_iter().fold(name, seed::mix), row));
        Ok(())
    }
}

impl Reader for Session {
    fn read(&mut self, line: Field, rows: &mut Builder) -> Result<(), String> {
        let time_us = line.get("timestamp").instant().ok_or("it has no time")?;
        self.copy_us = self
            .copy_us
            .filter(|us| time_us - us < COPY_GAP_US)
            .map(|us| us.max(time_us));
        let payload = line.get("payload");
        match line.get("type").text().unwrap_or_default() {
            "session_meta" if self.name.is_none() => self.begin(payload, time_us),
            "turn_context" => self.model = payload.get("model").text().map(String::from),
            "response_item" => self.take_item(payload, time_us),
            "token_usage_record" => self
                .reply
                .iter_mut()
                .for_each(|reply| reply.end_us = time_us),
            "event_msg" if payload.get("type").is("user_message") => {
                // What came of a turn that was interrupted has no count.
                self.reply = None;
                self.awaits_items = false;
                self.ready_us = Some(time_us);
            }
            "event_msg"
                if payload.get("type").is("token_count") && payload.get("info").is_set() =>
            {
                self.take_count(payload.get("info"), time_us, rows)?
            }
            _ => {}
        }
        Ok(())
    }

    fn end(&mut self, rows: &mut Builder) {
        if let Some((id, row)) = self.latest.take() {
            rows.add(row, Some(Identity::new(id, InputFormat::Codex)));
        }
    }
}
