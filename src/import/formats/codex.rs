//! The Codex CLI's session logs. A request shows as a count of tokens whose totals have changed.

use super::format::{Format, Reader, Reads};
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, CacheCounts, Identity, Logged, Pending};
use crate::scrub::SessionNames;
use crate::seed;
use crate::trace::Measurement;
use crate::wire::json::Json;

pub const FORMAT: Format = Format::session(
    InputFormat::Codex,
    "Codex's session log",
    recognises,
    Reads::InOrder(|| Box::<Session>::default()),
    &[
        "history.jsonl",
        "session_index.jsonl",
        "config.toml",
        "auth.json",
        "version.json",
    ],
);

/// The tokens that a session has used so far.
#[derive(Clone, Copy, Default)]
struct Totals {
    input: u64,
    output: u64,
    cached: u64,
    reasoning: u64,
}
/// A parent's lines are copied into a sub-agent's log in less time than any reply takes.
const COPY_GAP_US: i64 = 100_000;
/// A request that took less than this was copied, though the copy had stalled before it.
const COPIED_REQUEST_US: i64 = 10_000;
const COPIES: &str = "copies of a parent session's requests";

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
    /// The session's name. `parent` names the session that started it, and `origin` that one or the
    /// session from which it was forked.
    name: Option<String>,
    parent: Option<String>,
    origin: Option<String>,
    /// The time of the latest line that was copied from the parent's log. `None` once the copy has
    /// ended.
    copy_us: Option<i64>,
    model: Option<String>,
    ready_us: Option<i64>,
    reply: Option<Reply>,
    /// Older releases write a reply's count before its items.
    counts_come_first: bool,
    /// The latest count had no items before it, and nothing has been sent since.
    awaits_items: bool,
    totals: Totals,
    latest: Option<Pending>,
    /// How many requests in a row have seemed to be the session's own, since the last copy.
    since_copy: Option<u32>,
    /// The copy ended within the request that is being read.
    was_cut_in_request: bool,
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
            if let Some(latest) = &mut self.latest {
                latest.row.shape.made_calls |= is_call;
            }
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

    /// Whether a request that was sent at `sent_us` and counted at `time_us` is a copy. A copy may
    /// stall, and then goes on faster than any server answers.
    fn is_copy(&mut self, sent_us: Option<i64>, time_us: i64, rows: &mut Builder) -> bool {
        let is_instant = sent_us.is_some_and(|sent_us| time_us - sent_us < COPIED_REQUEST_US);
        if self.copy_us.is_none() && !(is_instant && matches!(self.since_copy, Some(0 | 1))) {
            self.since_copy = self.since_copy.map(|requests| requests + 1);
            return false;
        }
        // The copy stalled within the request before this one.
        if self.latest.take().is_some() {
            rows.leave_out(COPIES);
        }
        rows.leave_out(COPIES);
        self.since_copy = Some(0);
        self.copy_us = Some(time_us);
        true
    }

    /// A request's totals tell it from the others of its session. If the copy ended within it, it
    /// may be the parent's last, and is known by the parent's name.
    fn identity(&self) -> Identity {
        let may_be_a_copy = self.since_copy == Some(1) && self.was_cut_in_request;
        let name = if may_be_a_copy {
            &self.origin
        } else {
            &self.name
        };
        let Totals {
            input,
            output,
            cached,
            reasoning,
        } = self.totals;
        let start = seed::of_text(name.as_deref().unwrap_or_default());
        Identity::unique(
            [input, output, cached, reasoning]
                .into_iter()
                .fold(start, seed::mix),
        )
    }

    fn take_count(&mut self, line: Field, time_us: i64, rows: &mut Builder) -> Result<(), String> {
        let info = line.get("payload").get("info");
        // `Field::count` cannot read totals, because a long session passes its limit for one
        // request.
        let total = |name| {
            if let Json::Number(total) = info.json()["total_token_usage"][name] {
                total as u64
            } else {
                0
            }
        };
        let totals = Totals {
            input: total("input_tokens"),
            output: total("output_tokens"),
            cached: total("cached_input_tokens"),
            reasoning: total("reasoning_output_tokens"),
        };
        let before = std::mem::replace(&mut self.totals, totals);
        let is_unchanged = totals.input == before.input && totals.output == before.output;
        if is_unchanged || totals.input == 0 {
            return Ok(());
        }
        let reply = self.reply.take();
        if self.is_copy(
            reply.as_ref().map_or(self.ready_us, |reply| reply.sent_us),
            time_us,
            rows,
        ) {
            return Ok(());
        }
        self.awaits_items = reply.is_none();
        let reply = reply.unwrap_or(Reply {
            sent_us: self.ready_us,
            end_us: time_us,
            made_calls: false,
        });
        let count = |name, total: u64, total_before: u64| {
            let stated = info.get("last_token_usage").get(name).count();
            stated.or_else(|| total.checked_sub(total_before)?.try_into().ok())
        };
        self.ready_us = self.ready_us.max(Some(reply.end_us));
        let pending = rows.row_of(
            line,
            Logged {
                arrival: Some(Stamp::Unix(reply.sent_us.unwrap_or(reply.end_us))),
                cache: CacheCounts::included(),
                model: self.model.as_deref(),
                stream: Some(true),
                names: SessionNames {
                    session: self.name.clone(),
                    agent: None,
                    parent: self.parent.clone(),
                },
                made_calls: reply.made_calls,
                served: Measurement {
                    input_tokens: count("input_tokens", totals.input, before.input),
                    output_tokens: count("output_tokens", totals.output, before.output),
                    cached_tokens: count("cached_input_tokens", totals.cached, before.cached),
                    reasoning_tokens: count(
                        "reasoning_output_tokens",
                        totals.reasoning,
                        before.reasoning,
                    ),
                    e2e_us: Logged::between(reply.sent_us, Some(reply.end_us)),
                    ..Measurement::default()
                },
                ..Logged::default()
            },
        )?;
        self.end(rows);
        self.latest = pending;
        let identity = self.identity();
        if let Some(latest) = &mut self.latest {
            latest.identity = Some(identity);
        }
        Ok(())
    }
}

impl Reader for Session {
    fn read(&mut self, line: Field, rows: &mut Builder) -> Result<(), String> {
        let time_us = line.get("timestamp").instant().ok_or("it has no time")?;
        if self.copy_us.is_some_and(|us| time_us - us >= COPY_GAP_US) {
            self.was_cut_in_request = line.get("payload").get("role").text() != Some("user");
        }
        self.copy_us = self
            .copy_us
            .filter(|us| time_us - us < COPY_GAP_US)
            .map(|us| us.max(time_us));
        let payload = line.get("payload");
        match line.get("type").text().unwrap_or_default() {
            "session_meta" if self.name.is_none() => self.begin(payload, time_us),
            "turn_context" => self.model = payload.get("model").text().map(String::from),
            "response_item" => self.take_item(payload, time_us),
            "token_usage_record" => {
                if let Some(reply) = &mut self.reply {
                    reply.end_us = time_us;
                }
            }
            "event_msg" if payload.get("type").is("user_message") => {
                // An interrupted turn has no token count, so its partial reply is dropped.
                self.reply = None;
                self.awaits_items = false;
                self.ready_us = Some(time_us);
            }
            "event_msg"
                if payload.get("type").is("token_count") && payload.get("info").is_set() =>
            {
                self.take_count(line, time_us, rows)?
            }
            _ => {}
        }
        Ok(())
    }

    fn end(&mut self, rows: &mut Builder) {
        if let Some(latest) = self.latest.take() {
            rows.add(latest);
        }
    }
}
