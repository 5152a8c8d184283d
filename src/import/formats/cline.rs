//! Cline's tasks, as `ui_messages.json` has them, and the sessions of its later releases, in
//! `ID.messages.json`.

use super::format::{Format, Reader, Reads};

use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::import::rows::{Builder, CacheCounts, InputCount, Logged, Pending};
use crate::scrub::SessionNames;
use crate::trace::{Loss, Measurement, Outcome};
use crate::wire::estimate;

pub const FORMAT: Format = Format::session(
    InputFormat::Cline,
    "Cline's session",
    |record| {
        is_session(record)
            || is_manifest(record)
            || record.get("ts").is_set() && record.any(&["say", "ask"]).is_set()
    },
    Reads::InOrder(|| Box::<Task>::default()),
    &[
        "api_conversation_history",
        "task_metadata",
        "taskHistory",
        "context_history",
        "focus_chain",
    ],
);

/// The providers whose `tokensIn` Cline passes on with the cached tokens in it. Their `cacheWrites`
/// are the tokens that missed the cache.
const INCLUDING: [&str; 8] = [
    "openai",
    "litellm",
    "lmstudio",
    "xai",
    "zai",
    "qwen",
    "openai-codex",
    "requesty",
];
/// The messages that show a tool's call.
const CALLS: [&str; 5] = [
    "tool",
    "command",
    "use_mcp_server",
    "browser_action",
    "browser_action_launch",
];

fn is_session(record: Field) -> bool {
    record.has(&["sessionId", "agent"]) && record.get("messages").at(0).has(&["role", "content"])
}

/// The file beside a session's messages, which has only their sums.
fn is_manifest(record: Field) -> bool {
    record.has(&["session_id", "messages_path"])
}

#[derive(Default)]
struct Task {
    /// The time of the first message, which is the task's name.
    name: Option<String>,
    /// The latest request, which the messages after it say more about.
    latest: Option<Pending>,
    awaits_output: bool,
}

impl Reader for Task {
    fn read(&mut self, message: Field, rows: &mut Builder) -> Result<(), String> {
        if is_session(message) {
            return read_session(message, rows);
        } else if is_manifest(message) {
            return Ok(());
        }
        let time_us = message.get("ts").instant().ok_or("it has no time")?;
        self.name.get_or_insert_with(|| time_us.to_string());
        let kind = message.any(&["say", "ask"]).text().unwrap_or_default();
        if kind == "api_req_started" {
            self.end(rows);
            self.latest = rows.row_of(
                message,
                self.request(message, message.get("text").parsed().field(), time_us),
            )?;
            self.awaits_output = true;
            return Ok(());
        }
        let Some(latest) = &mut self.latest else {
            return Ok(());
        };
        match kind {
            // A retry reuses its request's message, which then has the counts of the last attempt.
            "api_req_retried" => {
                let mut failed = latest.clone();
                failed.row.served = Measurement {
                    outcome: Some(Outcome::HttpError),
                    ..Measurement::default()
                };
                rows.add(failed);
                latest.set_arrival(time_us);
                latest.row.served.ttft_us = None;
                self.awaits_output = true;
            }
            "text" | "reasoning" if std::mem::take(&mut self.awaits_output) => {
                latest.row.served.ttft_us =
                    Logged::between(latest.arrival_us(), Some(time_us)).filter(|us| *us > 0);
            }
            _ if CALLS.contains(&kind) => {
                (latest.row.shape.made_calls, self.awaits_output) = (true, false)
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

impl Task {
    fn request<'a>(&self, message: Field<'a>, details: Field, time_us: i64) -> Logged<'a> {
        let provider = message.get("modelInfo").get("providerId");
        let includes_cache = provider
            .text()
            .is_some_and(|name| INCLUDING.contains(&name));
        let (outcome, status) = match details.get("cancelReason").text() {
            Some("user_cancelled") => (Outcome::Cancelled, None),
            Some(_) => {
                let error = details.get("streamingFailedMessage").parsed();
                outcomes::of_failure(&error.field().json()["status"].flattened())
            }
            None => (Outcome::Ok, None),
        };
        Logged {
            arrival: Some(Stamp::Unix(time_us)),
            model: message.get("modelInfo").get("modelId").text(),
            stream: Some(true),
            names: Logged::session(self.name.as_deref()),
            served: Measurement {
                outcome: Some(outcome),
                status,
                input_tokens: details.get("tokensIn").count(),
                output_tokens: details.get("tokensOut").count(),
                cached_tokens: details.get("cacheReads").count(),
                ..Measurement::default()
            },
            cache: CacheCounts {
                input: if includes_cache {
                    InputCount::MayInclude
                } else {
                    InputCount::MayExclude
                },
                written: details
                    .get("cacheWrites")
                    .count()
                    .filter(|_| !includes_cache),
                total: None,
                sender: provider.hash().unwrap_or(0),
            },
            ..Logged::default()
        }
    }
}

/// A reply has the time of its end, and its request was sent with the message before it.
fn read_session(session: Field, rows: &mut Builder) -> Result<(), String> {
    let name = |field: Field| field.text().map(String::from);
    let mut start_us = None;
    for message in session.get("messages").objects() {
        let end_us = message.get("ts").instant();
        let sent_us = std::mem::replace(&mut start_us, end_us);
        let metrics = message.get("metrics");
        if !message.get("role").is("assistant") || !metrics.is_set() {
            continue;
        }
        let blocks = |kind| {
            message
                .get("content")
                .objects()
                .filter(move |block| block.get("type").is(kind))
        };
        let logged = Logged {
            id: message.get("id").text(),
            arrival: sent_us.or(end_us).map(Stamp::Unix),
            model: message.get("modelInfo").get("id").text(),
            stream: Some(true),
            names: SessionNames {
                session: name(session.get("sessionId")),
                agent: None,
                parent: name(session.get("origin").get("parentThreadId")),
            },
            made_calls: blocks("tool_use").next().is_some(),
            served: Measurement {
                outcome: Some(Outcome::Ok),
                input_tokens: metrics.get("inputTokens").count(),
                output_tokens: metrics.get("outputTokens").count(),
                cached_tokens: metrics.get("cacheReadTokens").count(),
                e2e_us: Logged::between(sent_us, end_us),
                ..Measurement::default()
            },
            cache: CacheCounts {
                written: metrics.get("cacheWriteTokens").count(),
                ..CacheCounts::default()
            },
            ..Logged::default()
        };
        let Some(mut pending) = rows.row_of(message, logged)? else {
            continue;
        };
        // Some releases take reasoning out of the output count, and none saves how much that was.
        let thoughts = blocks("thinking")
            .map(|block| estimate::tokens(block.json()["thinking"].text_or_empty()));
        if let (Some(thought), Some(output)) = (
            thoughts.reduce(u32::saturating_add),
            &mut pending.row.served.output_tokens,
        ) {
            if thought > *output {
                *output = output.saturating_add(thought);
            }
            pending.row.losses.add(Loss::DoubtfulCounts);
        }
        rows.add(pending);
    }
    Ok(())
}
