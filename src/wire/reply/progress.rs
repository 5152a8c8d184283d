//! What a reply has shown so far. Each API's reader reports to it in the same terms, so first
//! token, gaps and counts mean the same everywhere.

use super::drafts::Drafts;
use super::timing::Shown;
use crate::trace::{CountSource, MAX_TOKENS, Outcome, Row};
use crate::wire::digest::{MAX_ID_BYTES, ReplyDigest, ReplyMarks};
use crate::wire::estimate::Estimator;
use crate::wire::usage::Usage;

/// Gaps past this many are not kept one by one; the longest is still exact.
const MAX_GAPS: usize = 32_768;

/// What is wanted of the reply's text, beyond its timing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Keep {
    pub digest: bool,
    pub text: bool,
    pub model: bool,
}

/// How the body of a reply came.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Streamed,
    Whole,
}

/// A finished reply, as numbers.
#[derive(Debug, Default, PartialEq)]
pub struct Observed {
    pub outcome: Option<Outcome>,
    pub status: Option<u16>,
    /// How many whole choices had come when the stream broke off, and the outcome if the request
    /// asked for more.
    pub cut_after_choices: Option<(u32, Outcome)>,
    pub first_output_us: Option<i64>,
    pub first_text_us: Option<i64>,
    pub last_output_us: Option<i64>,
    /// When the server had generated all of it, or when it was cut short.
    pub end_us: i64,
    pub first_chunk_tokens: Option<u32>,
    pub gaps_us: Vec<u32>,
    pub max_gap_us: Option<i64>,
    pub input_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub reasoning_tokens: Option<u32>,
    /// `None` if the reply could not be read.
    pub estimated_output_tokens: Option<u32>,
    pub digest: Option<[u8; 32]>,
    pub marks: ReplyMarks,
    pub unknown_output: bool,
    /// The server's steps for all of the output, and whether they are from its counts.
    pub steps: Option<(u32, CountSource)>,
    /// The reply says that the server made drafts for it.
    pub has_drafts: bool,
    /// How many choices the reply had; zero in an API without any.
    pub choices: u32,
    /// The visible text of the first choice.
    pub text: String,
    /// The reasoning of the first choice.
    pub reasoning: String,
    /// All other output: tool calls and further choices.
    pub other_text: String,
    /// The model that the reply named, unfiltered.
    pub model: Option<String>,
}

impl Observed {
    /// A request that ended before any reply began.
    pub fn without_reply(outcome: Outcome, at_us: i64) -> Self {
        Self {
            outcome: Some(outcome),
            end_us: at_us,
            estimated_output_tokens: Some(0),
            ..Self::default()
        }
    }

    /// Puts the observations into `row`. Its input count stays as it is where the server gave none.
    pub fn write_to(self, row: &mut Row) {
        if self.input_tokens.is_some() {
            row.served.input_tokens = self.input_tokens;
            row.served.input_source = Some(CountSource::Usage);
        }
        (row.served.output_tokens, row.served.output_source) =
            match (self.output_tokens, self.estimated_output_tokens) {
                (Some(exact), _) => (Some(exact), Some(CountSource::Usage)),
                _ if !row.shape.api.generates() => (Some(0), row.served.input_source),
                (None, estimate) => (estimate, estimate.map(|_| CountSource::Estimate)),
            };
        let cut = self
            .cut_after_choices
            .filter(|(choices, _)| *choices < row.sequences());
        row.served.outcome = cut.map(|(_, outcome)| outcome).or(self.outcome);
        let has_fewer =
            row.served.outcome == Some(Outcome::Ok) && self.choices.max(1) < row.sequences();
        row.served.served_choices =
            (has_fewer && row.shape.api.generates()).then_some(self.choices.max(1));
        (row.served.steps, row.served.steps_source) = self.steps.unzip();
        row.served.status = self.status;
        row.served.unknown_output = self.unknown_output;
        row.served.cached_tokens = self.cached_tokens;
        row.served.reasoning_tokens = self.reasoning_tokens;
        row.served.ttft_us = self.first_output_us;
        row.served.first_text_us = self.first_text_us;
        row.served.e2e_us = Some(self.end_us);
        row.served.gaps_us = self.gaps_us;
        row.served.max_gap_us = self.max_gap_us;
        row.served.last_output_us = self.last_output_us;
        row.served.first_chunk_tokens = self.first_chunk_tokens;
    }
}

#[derive(Default)]
pub struct Progress {
    seen: Observed,
    keep: Keep,
    usage: Usage,
    /// The Messages API gives the tokens written to the cache apart, and perhaps only once.
    pub cache_writes: u32,
    /// The items of a Responses stream that have begun, and those that have had a delta, a bit for
    /// each.
    pub items_begun: u64,
    pub items_streamed: u64,
    drafts: Option<Drafts>,
    digest: Option<ReplyDigest>,
    estimator: Estimator,
    now_us: i64,
    choice: u32,
    choices_started: u32,
    choices_finished: u32,
    /// Events that carried output.
    chunks: u32,
    event_had_output: bool,
    event_had_first_choice: bool,
    last_first_choice_us: Option<i64>,
    first_text_tokens: f64,
    showed_reasoning: bool,
    finished_us: Option<i64>,
    counted_us: Option<i64>,
    cumulative_bytes: usize,
    finished: bool,
    may_end: bool,
    failed: bool,
}

impl Progress {
    pub fn new(keep: Keep) -> Self {
        Self {
            keep,
            digest: keep.digest.then(ReplyDigest::default),
            ..Self::default()
        }
    }

    /// Runs `read` as one event that arrived at `now_us`.
    pub fn event(&mut self, now_us: i64, read: impl FnOnce(&mut Self)) {
        self.now_us = now_us;
        self.choice = 0;
        read(self);
        if self.event_had_output {
            self.event_had_output = false;
            self.chunks = self.chunks.saturating_add(1);
            if self.seen.first_output_us.is_none() {
                self.seen.first_output_us = Some(now_us);
                self.first_text_tokens = self.estimator.unrounded_tokens();
            }
            self.seen.last_output_us = Some(now_us);
        }
        // The chunks of several choices interleave, so gaps are those of the first.
        if self.event_had_first_choice {
            self.event_had_first_choice = false;
            if let Some(previous_us) = self.last_first_choice_us {
                self.add_gap(now_us - previous_us);
            }
            self.last_first_choice_us = Some(now_us);
        }
    }

    fn add_gap(&mut self, gap_us: i64) {
        self.seen.max_gap_us = self.seen.max_gap_us.max(Some(gap_us));
        if self.seen.gaps_us.len() < MAX_GAPS {
            self.seen
                .gaps_us
                .push(u32::try_from(gap_us).unwrap_or(u32::MAX));
        }
    }

    pub fn select_choice(&mut self, index: u32) {
        self.choice = index;
        self.choices_started = self.choices_started.max(index + 1);
    }

    /// Notes output of any kind; false if there is none.
    fn output(&mut self, text: &str, kept_in: fn(&mut Observed) -> &mut String) -> bool {
        if text.is_empty() {
            return false;
        }
        self.event_had_output = true;
        self.event_had_first_choice |= self.choice == 0;
        // A space before the first word is part of that word's token.
        self.estimator.add(if self.chunks == 0 {
            text.strip_prefix(' ').unwrap_or(text)
        } else {
            text
        });
        if self.keep.text {
            let kept = if self.choice == 0 {
                kept_in(&mut self.seen)
            } else {
                &mut self.seen.other_text
            };
            kept.push_str(text);
        }
        true
    }

    pub fn text(&mut self, text: &str) {
        if self.output(text, |seen| &mut seen.text) {
            self.seen.first_text_us.get_or_insert(self.now_us);
            if self.choice == 0
                && let Some(digest) = &mut self.digest
            {
                digest.add_text(text);
            }
        }
    }

    /// Takes all the text so far, or, from a server set to send increments, one increment.
    pub fn cumulative_text(&mut self, text: &str) {
        match text
            .get(self.cumulative_bytes..)
            .filter(|new| !new.is_empty())
        {
            Some(new) => self.text(new),
            None if text.len() == self.cumulative_bytes && text.len() > 16 => return,
            None => self.text(text),
        }
        self.cumulative_bytes = text.len();
    }

    pub fn reasoning(&mut self, text: &str) {
        self.showed_reasoning |= self.output(text, |seen| &mut seen.reasoning);
    }

    pub fn call(&mut self, text: &str) {
        let had_output = self.output(text, |seen| &mut seen.other_text);
        if had_output
            && self.choice == 0
            && let Some(digest) = &mut self.digest
        {
            digest.add_call(text);
        }
    }

    pub fn call_id(&mut self, id: Option<&str>) {
        if let Some(id) = id
            && self.choice == 0
            && let Some(digest) = &mut self.digest
        {
            digest.marks.add_call_id(id);
        }
    }

    pub fn response_id(&mut self, id: Option<&str>) {
        if let Some(id) = id
            && id.len() <= MAX_ID_BYTES
            && let Some(digest) = &mut self.digest
        {
            digest.marks.response_id = Some(id.into());
        }
    }

    /// Output of a kind that this release does not know. The server generated it all the same.
    pub fn unknown(&mut self, text: &str) {
        self.seen.unknown_output |= self.output(text, |seen| &mut seen.other_text);
    }

    pub fn event_had_output(&self) -> bool {
        self.event_had_output
    }

    pub fn has_output(&self) -> bool {
        self.chunks > 0 || self.event_had_output
    }

    pub fn usage(&mut self, usage: Usage) {
        self.usage = self.usage.followed_by(usage);
        if usage.output > Some(0) {
            self.counted_us = Some(self.now_us);
        }
    }

    pub(super) fn drafts(&mut self, drafts: Option<Drafts>) {
        self.drafts = drafts.or(self.drafts);
    }

    pub fn usage_so_far(&self) -> Usage {
        self.usage
    }

    /// Whether the model that the reply names is wanted, and not yet known.
    pub fn lacks_model(&self) -> bool {
        self.keep.model && self.seen.model.is_none()
    }

    pub fn model(&mut self, name: Option<&str>) {
        self.seen.model = name.filter(|name| !name.is_empty()).map(String::from);
    }

    pub fn finish_choice(&mut self) {
        self.choices_finished = self.choices_finished.saturating_add(1);
        self.finished_us = Some(self.now_us);
    }

    /// The server has stopped generating, though its stream has more to say.
    pub fn stop_generating(&mut self) {
        self.finished_us.get_or_insert(self.now_us);
    }

    pub fn finish(&mut self) {
        self.finished = true;
        self.stop_generating();
    }

    /// For an API without an end marker: a body that ends cleanly now is complete.
    pub fn may_end_here(&mut self) {
        self.may_end = true;
    }

    pub fn fail(&mut self) {
        self.failed = true;
    }

    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Whether the server has said that all output is there.
    pub fn is_finished(&self) -> bool {
        self.finished || self.choices_finished >= self.choices_started.max(1)
    }

    pub fn choices_without_end_marker(&self) -> Option<u32> {
        (!self.finished).then_some(self.choices_finished)
    }

    pub fn is_complete_if_body_ends(&self) -> bool {
        self.is_finished() || self.may_end
    }

    /// A chunk is one token on most servers. Where the text is clearly longer, they are batched.
    pub fn estimated_tokens(&self) -> u32 {
        let from_text = self.estimator.tokens();
        if u64::from(from_text) * 2 > u64::from(self.chunks) * 3 + 8 {
            from_text
        } else {
            self.chunks
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        let Observed {
            gaps_us,
            text,
            reasoning,
            other_text,
            ..
        } = &self.seen;
        gaps_us.capacity() * 4 + text.capacity() + reasoning.capacity() + other_text.capacity()
    }

    /// Times a stream that showed something. `stopped_us` is when its transfer stopped.
    fn time_stream(&mut self, outcome: Outcome, stopped_us: i64) -> Option<()> {
        let choices = self.choices_started.max(1);
        let hidden_reasoning = if self.showed_reasoning {
            0
        } else {
            self.usage.reasoning.unwrap_or(0)
        };
        let shown = Shown {
            chunks: self.chunks.div_ceil(choices),
            gaps_us: &self.seen.gaps_us,
            text_tokens: self.estimator.unrounded_tokens() / f64::from(choices),
            first_text_tokens: self.first_text_tokens,
            first_output_us: self.seen.first_output_us?,
            last_output_us: self.seen.last_output_us?,
            finished_us: self.finished_us,
            counted_us: self.counted_us,
            tokens: self.seen.output_tokens.map(|tokens| tokens / choices),
            hidden_reasoning: hidden_reasoning.min(self.seen.output_tokens.unwrap_or(0)) / choices,
        };
        let end_us = if outcome == Outcome::Ok {
            shown.end_us()
        } else {
            stopped_us
        };
        let last_gap_us = shown.last_gap_us(end_us);
        self.seen.first_chunk_tokens = Some(shown.first_chunk_tokens(end_us));
        let tokens = self
            .seen
            .output_tokens
            .or(self.seen.estimated_output_tokens);
        if self.seen.steps.is_none()
            && let Some((tokens, per_step)) = tokens.zip(shown.tokens_per_step())
        {
            let steps = Drafts::TokensPerStep(per_step).steps_for(tokens);
            self.seen.steps = Some((steps, CountSource::Estimate));
        }
        if last_gap_us > 0 {
            self.seen.max_gap_us = self.seen.max_gap_us.max(Some(last_gap_us));
        }
        self.seen.end_us = end_us;
        Some(())
    }

    /// Sums the reply up. `stopped_us` is when the transfer stopped.
    pub fn into_observed(
        mut self,
        outcome: Outcome,
        delivery: Delivery,
        stopped_us: i64,
    ) -> Observed {
        let estimate = match delivery {
            Delivery::Streamed => self.estimated_tokens(),
            Delivery::Whole => self.estimator.tokens(),
        };
        let seen = &mut self.seen;
        seen.outcome = Some(outcome);
        seen.end_us = stopped_us;
        seen.choices = self.choices_started;
        seen.estimated_output_tokens = Some(estimate);
        seen.input_tokens = self.usage.input;
        seen.output_tokens = self
            .usage
            .output
            .filter(|tokens| *tokens > 0 || self.chunks == 0);
        seen.cached_tokens = self.usage.cached;
        seen.reasoning_tokens = self.usage.reasoning;
        // llama.cpp's usage counts one of several choices, which shows in far more text than
        // tokens.
        if let Some(one) = seen.output_tokens
            && self.choices_started > 1
            && u64::from(estimate) * 2 >= u64::from(one) * 3
        {
            seen.output_tokens = None;
            seen.estimated_output_tokens =
                Some(one.saturating_mul(self.choices_started).min(MAX_TOKENS));
        }
        // With several choices, the counts of drafts may be those of any one.
        if let Some(drafts) = self.drafts
            && self.choices_started <= 1
        {
            let tokens = seen.output_tokens.unwrap_or(estimate);
            seen.steps = (tokens > 0).then(|| (drafts.steps_for(tokens), CountSource::Usage));
            seen.has_drafts = drafts != Drafts::None;
        }
        if let Some(mut digest) = self.digest.take() {
            seen.marks = std::mem::take(&mut digest.marks);
            if self.chunks > 0 {
                seen.digest = Some(digest.finish());
            }
        }
        if delivery == Delivery::Whole {
            seen.first_output_us = None;
            seen.first_text_us = None;
            seen.last_output_us = None;
        } else {
            let showed_output = self.time_stream(outcome, stopped_us).is_some();
            if !showed_output && outcome == Outcome::Ok {
                self.seen.end_us = self.counted_us.max(self.finished_us).unwrap_or(stopped_us);
            }
        }
        self.seen
    }
}
