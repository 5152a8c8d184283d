//! The row: what one request asked for, what was observed of it, and how a run sent it.

use super::block_size::blocks_in;
use super::keywords::ProbeFinding;
use super::keywords::{
    Api, CountSource, Encoding, GrammarKind, Outcome, Part, Reason, RequestOption, ToolChoice,
};
use super::loss::{Losses, Missing};
use super::name::Name;
use super::parameter::Parameter;
use super::request_fields::FieldId;
use super::time::Time;
use crate::seed;

/// The most tokens that one request may have, in or out. No context window comes near it.
pub const MAX_TOKENS: u32 = 50_000_000;

/// The most requests that one run, or one made-up trace, may have.
pub const MAX_REQUESTS: usize = 50_000_000;

/// The version of how a replay samples and times requests. A run without this column has version 1.
pub const REPLAY_VERSION: u16 = 3;
/// Runs up to this version have no tool times, and so no times of tasks.
pub const VERSION_BEFORE_TASKS: u16 = 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    pub id: u64,
    pub copy: u32,
    /// When the request head arrived; in a run, when the request was due.
    pub arrival: Time,
    pub class: Name,
    pub shape: Shape,
    pub served: Measurement,
    pub run: RunInfo,
    pub losses: Losses,
    /// The share of the traffic that the row's table kept, if the table is a sample.
    pub sample_share: Option<f64>,
    pub missing: Missing,
}

/// The form of a request, which a replay reissues.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub api: Api,
    pub model: Option<Name>,
    /// A LoRA adapter that the request named beside its model.
    pub adapter: Option<Name>,
    pub stream: bool,
    /// The client's cap on output.
    pub max_tokens: Option<u32>,
    pub n: Option<u32>,
    pub tools: u32,
    pub tool_choice: Option<ToolChoice>,
    pub structured: bool,
    pub reasoning: bool,
    /// The server holds part of the prompt, so the body understates it.
    pub server_state: bool,
    /// Embeddings were asked for in base64.
    pub base64: bool,
    pub dimensions: Option<u32>,
    /// Options that change a request's cost, and that a replay does not reissue.
    pub options: Vec<RequestOption>,
    /// Options that a replay reissues.
    pub parameters: Vec<Parameter>,
    pub accept_encoding: Vec<Encoding>,
    /// For each `cache_control` mark, how many of `prefix_hashes` come before it.
    pub cache_marks: Vec<u32>,
    /// The grammar of a structured request: its kind, the field that held it, its size and its
    /// keyed hash.
    pub grammar: Option<GrammarKind>,
    pub grammar_field: Option<FieldId>,
    pub grammar_bytes: Option<u32>,
    pub grammar_hash: Option<u64>,

    /// The prompt's layout, in the order in which a server reads it.
    pub parts: Vec<Part>,
    pub part_bytes: Vec<u32>,
    /// One entry for each image among `parts`; zero where the size is unknown.
    pub image_widths: Vec<u32>,
    pub image_heights: Vec<u32>,
    /// One entry for each sound or video among `parts`; zero where the length is unknown.
    pub media_ms: Vec<u32>,
    /// One entry for each video among `parts`.
    pub video_widths: Vec<u32>,
    pub video_heights: Vec<u32>,
    /// One chained hash for each block of the prompt.
    pub prefix_hashes: Vec<u64>,
    /// The tokens in each block, where that is fixed as in public traces. Otherwise the blocks
    /// follow `parts`.
    pub block_tokens: Option<u32>,
    /// The block hash at which this reply starts in the prompt of a follow-up.
    pub reply_hash: Option<u64>,
    pub session: Option<u64>,
    pub parent_id: Option<u64>,

    /// Keyed hashes by which a follow-up can name this reply, and those by which this prompt names
    /// its parent's.
    pub reply_keys: Vec<u64>,
    pub parent_keys: Vec<u64>,
    /// The reply called a tool.
    pub made_calls: bool,
    /// The keyed names of an agent within its session, and of the agent or the session that
    /// started it.
    pub agent_hash: Option<u64>,
    pub parent_agent_hash: Option<u64>,
    /// A hash that is equal for requests with the same tools and system prompt.
    pub application_hash: Option<u64>,
    /// The time from the end of the request's parents, where that does not follow from the table's
    /// times.
    pub delay_us: Option<i64>,
    /// The `id` of the first request of this request's task.
    pub task_start_id: Option<u64>,
}

impl Shape {
    /// Its priority, or zero. Dynamo's own field has the opposite sign of vLLM's.
    pub fn priority(&self) -> i32 {
        let number = |name| match Parameter::find(&self.parameters, name)? {
            super::ParameterValue::Number(number) => Some(number),
            _ => None,
        };
        let of_dynamo = || Some(-number("nvext.agent_hints.priority")?);
        number("priority").or_else(of_dynamo).unwrap_or(0.0) as i32
    }
    /// Whether a replay sends something of it that version 0.1.0 neither kept nor sent.
    pub fn has_options(&self) -> bool {
        !self.parameters.is_empty()
            || !self.accept_encoding.is_empty()
            || self.grammar.is_some()
            || !self.media_ms.is_empty()
    }
    /// How many parts at the start are tools or system prompts.
    pub fn opening_parts(&self) -> usize {
        self.parts
            .iter()
            .take_while(|part| matches!(part, Part::Tools | Part::System))
            .count()
    }

    pub fn blocks_in_first(&self, parts: usize) -> usize {
        self.parts
            .iter()
            .zip(&self.part_bytes)
            .take(parts)
            .map(|(part, bytes)| blocks_in(*part, *bytes))
            .sum()
    }

    /// The hash of the request's application. Without `application_hash`, the prefix hash at the
    /// end of the tools and the system prompt stands in.
    pub fn application(&self) -> Option<u64> {
        let last_block = || self.blocks_in_first(self.opening_parts()).checked_sub(1);
        self.application_hash
            .or_else(|| self.prefix_hashes.get(last_block()?).copied())
    }
}

/// How a server served a request, as a recorder, a replay, the simulator or a log saw it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Measurement {
    pub outcome: Option<Outcome>,
    pub status: Option<u16>,
    /// In a run: the model that the reply named.
    pub served_model: Option<Name>,
    /// The replica that served the request, where a log names it.
    pub replica: Option<Name>,

    pub input_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub reasoning_tokens: Option<u32>,
    pub input_source: Option<CountSource>,
    pub output_source: Option<CountSource>,

    pub ttft_us: Option<i64>,
    /// The time to the first text that a user sees, which reasoning delays.
    pub first_text_us: Option<i64>,
    /// The time to the last output that a stream showed. The server may have generated more that it
    /// did not show.
    pub last_output_us: Option<i64>,
    pub e2e_us: Option<i64>,
    /// The tokens of the first choice that had been generated when the first output came.
    pub first_chunk_tokens: Option<u32>,
    pub max_gap_us: Option<i64>,
    pub gaps_us: Vec<u32>,
    /// The reply had output of a kind that this release does not know.
    pub unknown_output: bool,
    /// How many choices the reply had, if that is fewer than were asked for.
    pub served_choices: Option<u32>,
    /// The steps of the server that gave the output tokens. Under speculative decoding one step
    /// gives several. The source is `Usage` for the reply's own counts, and `Estimate` for its
    /// chunks.
    pub steps: Option<u32>,
    pub steps_source: Option<CountSource>,
}

/// What a run planned for a request, and how it kept to that. It is empty in a recording.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunInfo {
    pub planned_input_tokens: Option<u32>,
    pub planned_output_tokens: Option<u32>,
    /// What a cache that forgets nothing would have held of the prompt.
    pub expected_cached_tokens: Option<u32>,
    pub reason: Option<Reason>,
    pub lag_us: Option<i64>,
    /// How much later than planned the request was due because of its parents. Negative if they
    /// made it earlier.
    pub wait_us: Option<i64>,
    pub warmup: bool,
    /// The request was sent a second time, because a reused connection closed under it.
    pub resent: bool,
    /// The number of slots, in a closed loop.
    pub concurrency: Option<u32>,
    /// In a run that several processes shared: which one sent this, and of how many.
    pub shard: Option<u16>,
    pub shards: Option<u16>,
    /// A hash that is equal for shards that agreed on the trace, the load, the salt and the start.
    pub shard_group: Option<u32>,
    /// How long after the agreed start the shard's process began.
    pub start_lag_ms: Option<u32>,
    pub replay_version: Option<u16>,
    /// The request's turn, from 1, in a run of sessions. In a task's first request, `task_requests`
    /// is how many requests the task has.
    pub session_turn: Option<u32>,
    pub task_requests: Option<u32>,
    /// The row's times come from a model of a server.
    pub predicted: bool,
    /// The steps that the planned output took in production.
    pub planned_steps: Option<u32>,
    /// What the server made of natural prompts. They are set only if it speculates.
    pub probe_tokens: Option<u32>,
    pub probe_steps: Option<u32>,
    /// The steps in which it gives as many tokens after made-up words, and the time of one.
    pub probe_made_up_steps: Option<u32>,
    pub probe_step_us: Option<u32>,
    pub probe_findings: Vec<ProbeFinding>,
    /// The percentage of its replies to natural prompts that only repeated themselves.
    pub probe_loop_percent: Option<u32>,
    /// The request is a client's own, which a recorder copied to a mirror.
    pub mirrored: bool,
}

/// One number for a row's `id` and `copy`, or for anything else that each copy has its own of.
pub fn key_in_copy(id: u64, copy: u32) -> u64 {
    seed::mix(copy.into(), id)
}

impl Row {
    /// The key by which the rows of two runs are paired.
    pub fn key(&self) -> (u64, u32) {
        (self.id, self.copy)
    }

    /// The prompt's length as the workload has it: what was planned, in a run; else what was
    /// served.
    pub fn asked_input(&self) -> Option<u32> {
        self.run.planned_input_tokens.or(self.served.input_tokens)
    }

    pub fn asked_output(&self) -> Option<u32> {
        self.run.planned_output_tokens.or(self.served.output_tokens)
    }

    /// How many sequences the server generates for this request.
    pub fn sequences(&self) -> u32 {
        let prompts = self
            .shape
            .parts
            .iter()
            .filter(|part| **part == Part::Input)
            .count()
            .max(1);
        self.shape
            .n
            .unwrap_or(1)
            .max(1)
            .saturating_mul(prompts as u32)
    }

    /// How many sequences the row's output tokens belong to.
    pub fn served_sequences(&self) -> u32 {
        self.served
            .served_choices
            .unwrap_or_else(|| self.sequences())
            .max(1)
    }

    /// Whether the request has tools, and no part of its prompt says how large they are.
    pub fn lacks_size_of_tools(&self) -> bool {
        self.shape.tools > 0
            && self.shape.api.has_messages()
            && !self.shape.parts.contains(&Part::Tools)
    }

    /// Whether the prompt shows that a request came before it.
    pub fn has_history(&self) -> bool {
        let before_last = self
            .shape
            .parts
            .split_last()
            .map_or(&[][..], |(_, before)| before);
        before_last.contains(&Part::Assistant)
            || !self.shape.parent_keys.is_empty()
            || self.answers_calls()
    }

    /// Whether a tool's result follows the latest reply. Clients may add a reminder after it.
    pub fn answers_calls(&self) -> bool {
        let mut latest = self
            .shape
            .parts
            .iter()
            .rev()
            .take_while(|part| **part != Part::Assistant);
        latest.any(|part| *part == Part::ToolResult)
    }

    pub fn failed(&self) -> bool {
        self.served.outcome.is_some_and(Outcome::is_failure)
    }

    /// Whether the client left before any output, so that the row says nothing about the server's
    /// speed.
    pub fn cancelled_before_output(&self) -> bool {
        self.served.outcome == Some(Outcome::Cancelled)
            && self.served.ttft_us.is_none()
            && self.asked_output().unwrap_or(0) == 0
    }

    /// Whether the server did all that was asked. A client that left after some output got what it
    /// wanted.
    pub fn succeeded(&self) -> bool {
        match self.served.outcome {
            Some(Outcome::Ok) => true,
            Some(Outcome::Cancelled) => {
                self.run.reason.is_none() && !self.cancelled_before_output()
            }
            _ => false,
        }
    }

    /// Whether a stream ended well without any output, as when a parser swallows all of it.
    pub fn showed_nothing(&self) -> bool {
        let is_timed_stream =
            self.shape.stream && self.shape.api.generates() && self.served.e2e_us.is_some();
        is_timed_stream && self.succeeded() && self.served.ttft_us.is_none()
    }

    /// The cached tokens, unless the server claimed more than the prompt has.
    pub fn possible_cached_tokens(&self) -> Option<u32> {
        self.served.cached_tokens.filter(|cached| {
            self.served
                .input_tokens
                .is_none_or(|input| *cached <= input)
        })
    }

    /// Whether the row counts towards latencies, error rates and verdicts.
    pub fn scored(&self) -> bool {
        !self.run.warmup && (self.succeeded() || self.failed())
    }

    pub fn check(&self) -> Result<(), String> {
        if self.shape.parts.len() != self.shape.part_bytes.len() {
            return Err(
                "parts and part_bytes differ in length. Keep both columns or drop both".into(),
            );
        }
        self.check_values()
    }

    /// Refuses values that no real request has, which would otherwise exhaust memory in a replay or
    /// pass for a measurement.
    pub fn check_values(&self) -> Result<(), String> {
        const YEAR_US: i64 = 366 * 86_400 * 1_000_000;
        let counts = [
            ("input_tokens", self.served.input_tokens),
            ("output_tokens", self.served.output_tokens),
            ("planned_input_tokens", self.run.planned_input_tokens),
            ("planned_output_tokens", self.run.planned_output_tokens),
        ];
        for (column, tokens) in counts {
            if let Some(tokens) = tokens
                && tokens > MAX_TOKENS
            {
                return Err(format!(
                    "{column} is {tokens}, over the limit of {MAX_TOKENS} for one request. Check \
                     that the column counts tokens"
                ));
            }
        }
        let times = [
            ("ttft_us", self.served.ttft_us),
            ("e2e_us", self.served.e2e_us),
            ("max_gap_us", self.served.max_gap_us),
            ("last_output_us", self.served.last_output_us),
            ("wait_us", self.run.wait_us.map(i64::saturating_abs)),
            ("delay_us", self.shape.delay_us),
        ];
        for (column, us) in times {
            if let Some(us) = us
                && !(0..YEAR_US).contains(&us)
            {
                return Err(format!(
                    "{column} is {us}, which no request can take. Mend or remove the row"
                ));
            }
        }
        if self
            .sample_share
            .is_some_and(|share| !(share > 0.0 && share <= 1.0))
        {
            return Err(
                "sample_share is not above 0 and at most 1. Give the share that was kept, or \
                 leave it empty"
                    .into(),
            );
        }
        if self.shape.block_tokens == Some(0) {
            return Err("block_tokens is 0. Give the tokens in a block, or leave it empty".into());
        }
        if !self.arrival.is_valid() {
            return Err(
                "the time is outside the years 1 to 9999. Check its unit (--time-unit)".into(),
            );
        }
        Ok(())
    }
}
