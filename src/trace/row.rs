//! The row: one request's shape and, where it was served, what was observed.
//!
//! The list below is the only definition of the table. Parquet, CSV, JSON lines and the recorder's
//! journal all follow it, and `docs/privacy.md` is tested against it.

use std::sync::Arc;

use arrow_array::ArrayRef;
use serde::{Deserialize, Serialize};

use super::field::{Field, Time, is_default};
use super::words::{Api, CountSource, Outcome, Part, Reason, RequestOption, ToolChoice};

/// A class or a model. Rows share one copy of each.
pub type Name = Arc<str>;

/// The most tokens that one request may have, in or out. No context window comes near it.
pub const MAX_TOKENS: u32 = 50_000_000;

/// The most requests that one run, or one made-up trace, may have.
pub const MAX_REQUESTS: usize = 50_000_000;

/// How this release samples and times a replay. The first release, whose runs have no such column, is 1.
pub const REPLAY_VERSION: u16 = 2;

/// A column's name, and how its values move between rows and each kind of file.
pub struct Column {
    pub name: &'static str,
    pub nullable: bool,
    pub to_arrow: fn(&[Row]) -> ArrayRef,
    pub from_arrow: fn(&ArrayRef, &mut [Row]) -> Result<(), String>,
    pub from_text: fn(&str, &mut Row) -> Result<(), String>,
    pub to_json: fn(&Row) -> serde_json::Value,
}

macro_rules! table {
    ($($(#[$doc:meta])* $name:ident: $kind:ty,)*) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Row {
            $($(#[$doc])* #[serde(skip_serializing_if = "is_default")] pub $name: $kind,)*
        }

        pub const COLUMNS: &[Column] = &[$(Column {
            name: stringify!($name),
            nullable: <$kind>::NULLABLE,
            to_arrow: |rows| <$kind>::to_arrow(rows.iter().map(|row| &row.$name)),
            from_arrow: |array, rows| <$kind>::from_arrow(array, rows.iter_mut().map(|row| &mut row.$name)),
            from_text: |text, row| <$kind>::from_text(text).map(|value| row.$name = value),
            to_json: |row| row.$name.to_json(),
        },)*];
    };
}

table! {
    id: u64,
    copy: u32,
    /// When the request head arrived; in a run, when the request was due.
    arrival: Time,
    class: Name,
    api: Api,
    model: Option<Name>,
    stream: bool,

    input_tokens: Option<u32>,
    output_tokens: Option<u32>,
    planned_input_tokens: Option<u32>,
    planned_output_tokens: Option<u32>,
    cached_tokens: Option<u32>,
    /// In a run: what a cache that forgets nothing would have held of the prompt.
    expected_cached_tokens: Option<u32>,
    reasoning_tokens: Option<u32>,
    input_source: Option<CountSource>,
    output_source: Option<CountSource>,

    outcome: Option<Outcome>,
    status: Option<u16>,
    reason: Option<Reason>,
    lag_us: Option<i64>,
    wait_us: Option<i64>,
    warmup: bool,
    /// In a closed-loop run: its number of slots.
    concurrency: Option<u32>,
    /// In a run that several processes shared: which one sent this, and of how many.
    shard: Option<u16>,
    shards: Option<u16>,
    /// Equal for shards that agreed on the trace, the load, the salt and the start.
    shard_group: Option<u32>,
    /// How long after the agreed start its process began.
    start_lag_ms: Option<u32>,
    ttft_us: Option<i64>,
    /// To the first text that a user sees, which reasoning delays.
    first_text_us: Option<i64>,
    e2e_us: Option<i64>,
    max_gap_us: Option<i64>,
    gaps_us: Vec<u32>,

    /// The client's cap on output.
    max_tokens: Option<u32>,
    n: Option<u32>,
    tools: u32,
    tool_choice: Option<ToolChoice>,
    structured: bool,
    reasoning: bool,
    /// The server holds part of the prompt, so the body understates it.
    server_state: bool,

    /// The prompt's layout, in the order in which a server reads it.
    parts: Vec<Part>,
    part_bytes: Vec<u32>,
    /// One entry for each image among `parts`; zero where the size is unknown.
    image_widths: Vec<u32>,
    image_heights: Vec<u32>,
    /// One chained hash for each block of the prompt.
    prefix_hashes: Vec<u64>,
    /// Set where blocks are a fixed number of tokens, as in public traces; else they follow `parts`.
    block_tokens: Option<u32>,
    /// The block hash at which this reply starts in the prompt of a follow-up.
    reply_hash: Option<u64>,
    session: Option<u64>,
    parent_id: Option<u64>,

    /// To the last output that a stream showed. The server may have generated on unseen.
    last_output_us: Option<i64>,
    /// The tokens of the first choice that had been generated when the first output came.
    first_chunk_tokens: Option<u32>,
    /// In a run: it was sent a second time, since a kept connection closed under it.
    resent: bool,
    /// In a run: the model that the reply named.
    served_model: Option<Name>,
    replay_version: Option<u16>,
    /// A LoRA adapter that the request named beside its model.
    adapter: Option<Name>,
    /// Embeddings were asked for in base64.
    base64: bool,
    dimensions: Option<u32>,
    /// Options that change a request's cost, and that a replay does not reissue.
    options: Vec<RequestOption>,
}

impl Row {
    /// What rows of two runs pair on.
    pub fn key(&self) -> (u64, u32) {
        (self.id, self.copy)
    }

    /// A copy with the request's identity and form, and without its time, its counts or any observation.
    pub fn shape(&self) -> Self {
        Self {
            id: self.id,
            copy: self.copy,
            class: self.class.clone(),
            api: self.api,
            model: self.model.clone(),
            stream: self.stream,
            max_tokens: self.max_tokens,
            n: self.n,
            tools: self.tools,
            tool_choice: self.tool_choice,
            structured: self.structured,
            reasoning: self.reasoning,
            server_state: self.server_state,
            parts: self.parts.clone(),
            part_bytes: self.part_bytes.clone(),
            image_widths: self.image_widths.clone(),
            image_heights: self.image_heights.clone(),
            prefix_hashes: self.prefix_hashes.clone(),
            block_tokens: self.block_tokens,
            reply_hash: self.reply_hash,
            session: self.session,
            parent_id: self.parent_id,
            adapter: self.adapter.clone(),
            base64: self.base64,
            dimensions: self.dimensions,
            options: self.options.clone(),
            ..Self::default()
        }
    }

    /// The prompt's length as the workload has it: what was planned, in a run; else what was served.
    pub fn asked_input(&self) -> Option<u32> {
        self.planned_input_tokens.or(self.input_tokens)
    }

    pub fn asked_output(&self) -> Option<u32> {
        self.planned_output_tokens.or(self.output_tokens)
    }

    /// When the schedule wanted this request, before any wait for its parent.
    pub fn scheduled_us(&self) -> i64 {
        self.arrival.0.saturating_sub(self.wait_us.unwrap_or(0))
    }

    /// How many sequences the server generates for this request.
    pub fn sequences(&self) -> u32 {
        let prompts = self.parts.iter().filter(|part| **part == Part::Input).count().max(1);
        self.n.unwrap_or(1).max(1).saturating_mul(prompts as u32)
    }

    pub fn failed(&self) -> bool {
        self.outcome.is_some_and(Outcome::is_failure)
    }

    /// The client left before any output, so the row says nothing about the server's speed.
    pub fn cancelled_before_output(&self) -> bool {
        self.outcome == Some(Outcome::Cancelled)
            && self.ttft_us.is_none()
            && self.asked_output().unwrap_or(0) == 0
    }

    /// The server did all that was asked. A client that left after some output got what it wanted.
    pub fn succeeded(&self) -> bool {
        match self.outcome {
            Some(Outcome::Ok) => true,
            Some(Outcome::Cancelled) => self.reason.is_none() && !self.cancelled_before_output(),
            _ => false,
        }
    }

    /// A stream that ended well without any output, as when a parser swallows all of it.
    pub fn showed_nothing(&self) -> bool {
        let is_timed_stream = self.stream && self.api.generates() && self.e2e_us.is_some();
        is_timed_stream && self.succeeded() && self.ttft_us.is_none()
    }

    /// The cached tokens, unless the server claimed more than the prompt has.
    pub fn possible_cached_tokens(&self) -> Option<u32> {
        self.cached_tokens.filter(|cached| self.input_tokens.is_none_or(|input| *cached <= input))
    }

    /// Whether the row counts towards latencies, error rates and verdicts.
    pub fn scored(&self) -> bool {
        !self.warmup && (self.succeeded() || self.failed())
    }

    pub fn check(&self) -> Result<(), String> {
        if self.parts.len() != self.part_bytes.len() {
            return Err("parts and part_bytes differ in length. Keep both columns or drop both".into());
        }
        self.check_values()
    }

    /// Refuses values that no real request has, which would otherwise exhaust memory in a replay or
    /// pass for a measurement.
    pub fn check_values(&self) -> Result<(), String> {
        const YEAR_US: i64 = 366 * 86_400 * 1_000_000;
        let counts = [
            ("input_tokens", self.input_tokens),
            ("output_tokens", self.output_tokens),
            ("planned_input_tokens", self.planned_input_tokens),
            ("planned_output_tokens", self.planned_output_tokens),
        ];
        for (column, tokens) in counts {
            if let Some(tokens) = tokens.filter(|tokens| *tokens > MAX_TOKENS) {
                return Err(format!(
                    "{column} is {tokens}, over the limit of {MAX_TOKENS} for one request. Check that the column counts tokens"
                ));
            }
        }
        let times = [
            ("ttft_us", self.ttft_us),
            ("e2e_us", self.e2e_us),
            ("max_gap_us", self.max_gap_us),
            ("last_output_us", self.last_output_us),
            ("wait_us", self.wait_us),
        ];
        for (column, us) in times {
            if let Some(us) = us.filter(|us| !(0..YEAR_US).contains(us)) {
                return Err(format!("{column} is {us}, which no request can take. Mend or remove the row"));
            }
        }
        if self.block_tokens == Some(0) {
            return Err("block_tokens is 0. Give the tokens in a block, or leave it empty".into());
        }
        if !self.arrival.is_valid() {
            return Err("the time is outside the years 1 to 9999. Check its unit (--time-unit)".into());
        }
        Ok(())
    }
}
