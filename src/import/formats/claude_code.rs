//! Claude Code's session logs. A reply has a line for each of its blocks, and a request has none.

use std::collections::BTreeMap;

use super::format::{Format, Reader, Reads};
use crate::import::TimeUnit::Milliseconds;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::import::rows::{Builder, CacheCounts, Identity, Logged, Pending};
use crate::scrub::SessionNames;
use crate::seed;
use crate::spill::SpillMap;
use crate::trace::{CountSource, Loss, Measurement, Outcome};
use crate::wire::estimate;
use crate::wire::json::Json;

pub const FORMAT: Format = Format::session(
    InputFormat::ClaudeCode,
    "Claude Code's session log",
    |line| {
        line.get("sessionId").is_set()
            && line.get("type").is_set()
            && line.has(&["uuid", "parentUuid"])
            || is_bookkeeping(line)
    },
    Reads::InOrder(|| Box::<Session>::default()),
    &[
        ".meta.json",
        "/tool-results/",
        "/memory/",
        "sessions-index.json",
        "history.jsonl",
    ],
);

fn is_bookkeeping(line: Field) -> bool {
    let kinds = ["api-request", "queue-operation", "file-history-snapshot"];
    let kind = line.get("type").text();
    kind.is_some_and(|name| kinds.iter().any(|kind| name.starts_with(kind)))
        || line.get("leafUuid").is_set()
}

/// The main agent or a sub-agent. Older logs have all of them in one file.
#[derive(Default)]
struct Thread {
    /// The time at which the agent last had something to send.
    ready_us: Option<i64>,
    /// The model of its latest request.
    model: Option<String>,
    /// The id of the reply whose lines are being read, and the requests that made it.
    open_id: u64,
    open: Vec<Pending>,
    /// Failed attempts, which name no model. They wait for the next line that does.
    failures: Vec<Pending>,
    /// Set in the log of a compaction, whose last reply the session's own log has too.
    compacts: Option<Identity>,
}

impl Thread {
    fn close(&mut self, rows: &mut Builder) {
        for mut failure in self.failures.drain(..) {
            let model = self
                .open
                .first()
                .and_then(|reply| reply.row.shape.model.clone());
            failure.row.shape.model = failure.row.shape.model.or(model);
            rows.add(failure);
        }
        self.open.drain(..).for_each(|pending| rows.add(pending));
    }
}

#[derive(Default)]
struct Session {
    threads: BTreeMap<u64, Thread>,
    thread_of_line: SpillMap<u64>,
    /// The time at which each request was sent, by its id. Only newer logs have it.
    sent_us: SpillMap<i64>,
}

/// One line of a thread.
#[derive(Clone, Copy)]
struct Line<'a> {
    fields: Field<'a>,
    /// The thread's number. The main agent's is zero.
    thread: u64,
    time_us: i64,
}

impl<'a> Line<'a> {
    fn session(self) -> &'a str {
        self.fields.get("sessionId").text().unwrap_or_default()
    }

    /// A request of this line's agent, with the counts of `usage`.
    fn request(self, start_us: Option<i64>, end_us: i64, usage: Field) -> Logged<'a> {
        let session = self.session();
        let is_sub_agent = self.thread != 0;
        Logged {
            arrival: Some(Stamp::Unix(start_us.unwrap_or(end_us))),
            stream: Some(true),
            names: SessionNames {
                session: Some(session.into()),
                agent: is_sub_agent.then(|| format!("{session}\n{}", self.thread)),
                parent: is_sub_agent.then(|| session.into()),
            },
            served: Measurement {
                outcome: Some(Outcome::Ok),
                input_tokens: usage.get("input_tokens").count(),
                output_tokens: usage.get("output_tokens").count(),
                cached_tokens: usage.get("cache_read_input_tokens").count(),
                e2e_us: Logged::between(start_us, Some(end_us)).filter(|us| *us > 0),
                ..Measurement::default()
            },
            cache: CacheCounts::excluded(usage.get("cache_creation_input_tokens").count()),
            ..Logged::default()
        }
    }

    /// All the records of a session's compactions have this id, and their times tell them apart.
    fn compaction(self) -> Identity {
        Identity::new(seed::mix(seed::of_text(self.session()), 1))
    }
}

/// Whether an unfinished message counts far fewer output tokens than its text has.
fn is_understated(message: Field) -> bool {
    let output_tokens = message.json()["usage"]["output_tokens"]
        .count()
        .unwrap_or(u32::MAX);
    !message.get("stop_reason").is_set()
        && output_tokens < 10
        && tokens_shown(message) > 3 * output_tokens + 20
}

fn tokens_shown(message: Field) -> u32 {
    let content = &message.json()["content"];
    let tokens_in = |block: &Json| estimate::tokens(&block["text"].or(&block["input"]).flattened());
    let of_blocks = content
        .items()
        .iter()
        .map(tokens_in)
        .fold(0, u32::saturating_add);
    of_blocks.saturating_add(estimate::tokens(content.text_or_empty()))
}

/// The requests that made a reply. The server may have asked an advisor or compacted the history
/// on the way, which the reply's own counts leave out. Each takes its output's share of the time.
fn requests_of_reply(
    line: Line,
    start_us: Option<i64>,
    rows: &mut Builder,
) -> Result<Vec<Pending>, String> {
    let message = line.fields.get("message");
    let mut steps = Vec::from_iter(message.get("usage").get("iterations").objects());
    if steps.is_empty() {
        steps.push(message.get("usage"));
    }
    let weight = |step: &Field| f64::from(step.get("output_tokens").count().unwrap_or(0)) + 1.0;
    let us_per_weight = (line.time_us - start_us.unwrap_or(line.time_us)) as f64
        / steps.iter().map(weight).sum::<f64>();
    let id = message
        .get("id")
        .or(line.fields.get("uuid"))
        .hash()
        .unwrap_or(0);
    let mut requests = Vec::new();
    let mut step_start_us = start_us;
    for (index, step) in steps.iter().enumerate() {
        let is_last = index + 1 == steps.len();
        let took_us = (weight(step) * us_per_weight) as i64;
        let end_us = step_start_us
            .filter(|_| !is_last)
            .map_or(line.time_us, |us| us + took_us);
        let mut logged = line.request(step_start_us, end_us, *step);
        logged.model = step
            .get("model")
            .or(message.get("model"))
            .text()
            .filter(|name| *name != "<synthetic>");
        logged.made_calls = !is_last
            || message
                .get("content")
                .objects()
                .any(|block| block.get("type").is("tool_use"));
        if step.get("type").is("advisor_message") {
            (logged.names, logged.made_calls) = (SessionNames::default(), false);
        }
        if line.fields.get("isApiErrorMessage").flag() == Some(true) {
            logged.served.outcome = Some(Outcome::HttpError);
        }
        if let Some(mut pending) = rows.row_of(line.fields, logged)? {
            // A resumed session and a sub-agent repeat earlier replies in their own files.
            pending.identity = Some(Identity::unique(id.wrapping_add(index as u64)));
            requests.push(pending);
        }
        step_start_us = step_start_us.map(|_| end_us);
    }
    Ok(requests)
}

impl Thread {
    fn take_reply(
        &mut self,
        line: Line,
        sent_us: Option<i64>,
        rows: &mut Builder,
    ) -> Result<(), String> {
        let message = line.fields.get("message");
        let model = message
            .get("model")
            .text()
            .filter(|name| *name != "<synthetic>");
        if model.is_none() && line.fields.get("isApiErrorMessage").flag() != Some(true) {
            rows.leave_out("replies that the client made up itself");
            return Ok(());
        }
        if is_understated(message) {
            rows.say(
                "some lines count far fewer output tokens than their text has, so a replay's \
                 replies may be too short",
            );
        }
        let id = message
            .get("id")
            .or(line.fields.get("uuid"))
            .hash()
            .unwrap_or(0);
        if self.open_id != id {
            self.open.drain(..).for_each(|pending| rows.add(pending));
        }
        let earlier_us = self.open.first().and_then(Pending::arrival_us);
        let start_us = earlier_us
            .or(sent_us)
            .or(self.ready_us)
            .filter(|us| *us <= line.time_us);
        let mut requests = requests_of_reply(line, start_us, rows)?;
        // An earlier line of the same reply may have its tool calls, or larger counts.
        if let ([earlier], [request]) = (&self.open[..], &mut requests[..]) {
            let (row, earlier) = (&mut request.row, &earlier.row);
            row.shape.made_calls |= earlier.shape.made_calls;
            if earlier.served.output_tokens > row.served.output_tokens {
                row.served = Measurement {
                    e2e_us: row.served.e2e_us,
                    ..earlier.served.clone()
                };
            }
        }
        let model_of_reply = requests
            .first()
            .and_then(|request| request.row.shape.model.clone());
        for mut failure in self.failures.drain(..) {
            failure.row.shape.model = failure.row.shape.model.or(model_of_reply.clone());
            rows.add(failure);
        }
        if requests.len() >= self.open.len() {
            self.open = requests;
        }
        self.open_id = id;
        self.model = model.map(String::from).or(self.model.take());
        self.ready_us = self.ready_us.max(Some(line.time_us));
        Ok(())
    }

    /// An attempt that failed, and that the client will make again.
    fn take_failure(&mut self, line: Line, rows: &mut Builder) -> Result<(), String> {
        let start_us = self.ready_us.filter(|us| *us <= line.time_us);
        let mut logged = line.request(start_us, line.time_us, line.fields.get("usage"));
        let (outcome, status) =
            outcomes::of_failure(&line.fields.json()["error"]["status"].flattened());
        (logged.served.outcome, logged.served.status) = (Some(outcome), status);
        logged.model = self.model.as_deref();
        if let Some(mut pending) = rows.row_of(line.fields, logged)? {
            pending.identity = line.fields.get("uuid").hash().map(Identity::unique);
            self.failures.push(pending);
        }
        let pause_us = line
            .fields
            .get("retryInMs")
            .micros(Milliseconds)
            .unwrap_or(0);
        self.ready_us = Some(line.time_us + pause_us);
        Ok(())
    }

    /// The request that summarised the history. This line has only the sizes before and after it.
    fn take_compaction(&mut self, line: Line, rows: &mut Builder) -> Result<(), String> {
        let sizes = line.fields.get("compactMetadata");
        let stated_start_us = sizes
            .get("durationMs")
            .micros(Milliseconds)
            .map(|us| line.time_us - us);
        let start_us = stated_start_us
            .or(self.ready_us)
            .filter(|us| *us <= line.time_us);
        let mut logged = line.request(start_us, line.time_us, sizes);
        logged.model = self.model.as_deref();
        logged.served.input_tokens = sizes.get("preTokens").count();
        logged.served.output_tokens = sizes.get("postTokens").count();
        let pending = rows.row_of(line.fields, logged)?;
        self.close(rows);
        if let Some(mut pending) = pending {
            pending.row.served.input_source = Some(CountSource::Estimate);
            pending.row.served.output_source = Some(CountSource::Estimate);
            pending.row.losses.add(Loss::CheckedEstimates);
            pending.identity = Some(line.compaction());
            (self.open_id, self.open) = (0, vec![pending]);
        }
        self.ready_us = Some(line.time_us);
        Ok(())
    }

    fn take_user_line(&mut self, line: Line) {
        self.ready_us = self.ready_us.max(Some(line.time_us));
        // The summary is the compaction's reply. The history's new size holds more than that.
        if line.fields.get("isCompactSummary").flag() == Some(true)
            && let (0, [compaction]) = (self.open_id, &mut self.open[..])
            && let tokens @ 1.. = tokens_shown(line.fields.get("message"))
        {
            compaction.row.served.output_tokens = Some(tokens);
        }
    }

    /// Newer releases keep the requests that are no turn, such as compactions, in a file of their
    /// own.
    fn take_model_call(&mut self, line: Line, rows: &mut Builder) -> Result<(), String> {
        let call = line.fields.get("attachment");
        if let Some(model) = call.get("sent").get("model").text() {
            (self.model, self.ready_us) = (Some(model.into()), Some(line.time_us));
        }
        let usage = call.get("came").get("usage");
        if !usage.is_set() {
            return Ok(());
        }
        let is_compaction = call.get("source").is("compact");
        let mut logged = Line { thread: 0, ..line }.request(self.ready_us, line.time_us, usage);
        logged.model = self.model.as_deref();
        if !is_compaction {
            logged.names = SessionNames::default();
        }
        if let Some(mut pending) = rows.row_of(line.fields, logged)? {
            pending.identity = if is_compaction {
                Some(line.compaction().by_server())
            } else {
                line.fields.get("uuid").hash().map(Identity::unique)
            };
            rows.add(pending);
        }
        Ok(())
    }
}

impl Session {
    /// The number of the thread that a line belongs to.
    fn thread_of(&mut self, line: Field) -> u64 {
        let hash = |name| line.get(name).hash();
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
    fn read(&mut self, fields: Field, rows: &mut Builder) -> Result<(), String> {
        let kind = fields.get("type").text().unwrap_or_default();
        let number = self.thread_of(fields);
        let Some(time_us) = fields.get("timestamp").instant() else {
            return if kind == "assistant" {
                Err("it has no time".into())
            } else {
                Ok(())
            };
        };
        let line = Line {
            fields,
            thread: number,
            time_us,
        };
        let thread = self.threads.entry(number).or_default();
        if fields
            .get("agentId")
            .text()
            .is_some_and(|name| name.starts_with("acompact"))
        {
            thread.compacts = Some(line.compaction().by_server());
        }
        let subtype = fields
            .get("subtype")
            .or(fields.get("attachment").get("type"));
        match (kind, subtype.text().unwrap_or_default()) {
            ("api-request", _) => self
                .sent_us
                .insert(fields.get("id").hash().unwrap_or(0), time_us),
            ("user", _) => thread.take_user_line(line),
            ("assistant", _) => {
                let sent_us = fields
                    .get("requestRef")
                    .hash()
                    .and_then(|id| self.sent_us.get(id));
                thread.take_reply(line, sent_us, rows)?;
            }
            ("system", "api_error") => thread.take_failure(line, rows)?,
            ("system", "compact_boundary") => thread.take_compaction(line, rows)?,
            ("attachment", "model_call") => thread.take_model_call(line, rows)?,
            _ => {}
        }
        Ok(())
    }

    fn end(&mut self, rows: &mut Builder) {
        for thread in self.threads.values_mut() {
            if let (Some(identity), Some(last)) = (thread.compacts, thread.open.last_mut()) {
                last.identity = Some(identity);
            }
            thread.close(rows);
        }
    }
}
