//! Qwen Code's chats. A line of telemetry has each request with its times, and the assistant's line
//! after it repeats the counts. Older chats have only the assistant's lines.

use super::format::{Format, Reader, Reads};
use crate::import::TimeUnit::Milliseconds;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::import::rows::{Builder, CacheCounts, Identity, Logged, Pending};
use crate::scrub::SessionNames;
use crate::seed;
use crate::trace::{Measurement, Outcome};

pub const FORMAT: Format = Format::session(
    InputFormat::QwenCode,
    "Qwen Code's chat",
    |line| {
        let is_of_qwen = line.get("message").get("parts").is_set()
            || line.any(&["usageMetadata", "systemPayload"]).is_set();
        line.get("sessionId").is_set() && is_of_qwen
    },
    Reads::InOrder(|| Box::<Chat>::default()),
    &[
        ".meta.json",
        "usage_record.jsonl",
        "/memory/",
        ".runtime.json",
    ],
);

/// The names of the input, output, cached, reasoning and total tokens.
const IN_TELEMETRY: [&str; 5] = [
    "input_token_count",
    "output_token_count",
    "cached_content_token_count",
    "thoughts_token_count",
    "total_token_count",
];
const IN_REPLY: [&str; 5] = [
    "promptTokenCount",
    "candidatesTokenCount",
    "cachedContentTokenCount",
    "thoughtsTokenCount",
    "totalTokenCount",
];

#[derive(Default)]
struct Chat {
    /// The time of the latest line that gave the agent something to send.
    ready_us: Option<i64>,
    /// The requests that telemetry has shown since the assistant's last line.
    reported: Vec<Pending>,
}

fn request<'a>(line: Field, agent: Field, usage: Field, names: [&'static str; 5]) -> Logged<'a> {
    let [
        input_tokens,
        output_tokens,
        cached_tokens,
        reasoning_tokens,
        total,
    ] = names.map(|name| usage.get(name).count());
    let session = line.get("sessionId").text().unwrap_or_default();
    Logged {
        stream: Some(true),
        names: SessionNames {
            session: Some(session.into()),
            agent: agent.text().map(|agent| format!("{session}\n{agent}")),
            parent: agent.text().map(|_| session.into()),
        },
        served: Measurement {
            outcome: Some(Outcome::Ok),
            input_tokens,
            output_tokens,
            cached_tokens,
            reasoning_tokens,
            ..Measurement::default()
        },
        cache: CacheCounts {
            total,
            ..CacheCounts::included()
        },
        ..Logged::default()
    }
}

/// A sub-agent's request is in the chat's telemetry and in the sub-agent's own file. The two have
/// no id in common, so the session and the counts stand in.
fn identity(line: Field, pending: &Pending) -> Identity {
    let counts = [
        pending.row.served.input_tokens,
        pending.row.served.output_tokens,
    ];
    let counts = counts.into_iter().flatten().map(u64::from);
    Identity::new(counts.fold(line.get("sessionId").hash().unwrap_or(0), seed::mix))
}

impl Chat {
    fn take_telemetry(
        &mut self,
        line: Field,
        time_us: i64,
        rows: &mut Builder,
    ) -> Result<(), String> {
        let event = line.get("systemPayload").get("uiEvent");
        let name = event.get("event.name").text().unwrap_or_default();
        let has_failed = name.ends_with(".api_error");
        if !has_failed && !name.ends_with(".api_response") {
            return Ok(());
        }
        let mut logged = request(
            line,
            event.any(&["subagent_id", "subagent_name"]),
            event,
            IN_TELEMETRY,
        );
        let end_us = event.get("event.timestamp").instant().unwrap_or(time_us);
        let e2e_us = event.get("duration_ms").micros(Milliseconds);
        logged.arrival = Some(Stamp::Unix(end_us - e2e_us.unwrap_or(0)));
        logged.model = event.get("model").text();
        logged.served.e2e_us = e2e_us;
        logged.served.ttft_us = event.get("ttft_ms").micros(Milliseconds);
        if has_failed {
            let (outcome, status) = outcomes::of_failure(&event.json()["status_code"].flattened());
            (logged.served.outcome, logged.served.status) = (Some(outcome), status);
        }
        if let Some(mut pending) = rows.row_of(line, logged)? {
            pending.identity = Some(identity(line, &pending).by_server());
            self.reported.push(pending);
        }
        Ok(())
    }

    fn take_reply(&mut self, line: Field, time_us: i64, rows: &mut Builder) -> Result<(), String> {
        let start_us = self.ready_us.replace(time_us).filter(|us| *us <= time_us);
        let mut logged = request(
            line,
            line.get("agentId"),
            line.get("usageMetadata"),
            IN_REPLY,
        );
        logged.made_calls = line
            .get("message")
            .get("parts")
            .objects()
            .any(|part| part.get("functionCall").is_set());
        let input_tokens = logged.served.input_tokens;
        let is_the_same = |pending: &&mut Pending| {
            input_tokens.is_none() || pending.row.served.input_tokens == input_tokens
        };
        if let Some(reported) = self.reported.iter_mut().rfind(is_the_same) {
            reported.row.shape.made_calls |= logged.made_calls;
        } else if input_tokens.is_some() {
            logged.arrival = Some(Stamp::Unix(start_us.unwrap_or(time_us)));
            logged.model = line.get("model").text();
            logged.served.e2e_us = Logged::between(start_us, Some(time_us)).filter(|us| *us > 0);
            if let Some(mut pending) = rows.row_of(line, logged)? {
                pending.identity = Some(identity(line, &pending));
                self.reported.push(pending);
            }
        } else {
            rows.leave_out("replies without token counts");
        }
        self.end(rows);
        Ok(())
    }
}

impl Reader for Chat {
    fn read(&mut self, line: Field, rows: &mut Builder) -> Result<(), String> {
        let time_us = line.get("timestamp").instant().ok_or("it has no time")?;
        match line.get("type").text().unwrap_or_default() {
            "system" => self.take_telemetry(line, time_us, rows)?,
            "assistant" => self.take_reply(line, time_us, rows)?,
            _ => self.ready_us = Some(time_us),
        }
        Ok(())
    }

    fn end(&mut self, rows: &mut Builder) {
        self.reported
            .drain(..)
            .for_each(|pending| rows.add(pending));
    }
}
