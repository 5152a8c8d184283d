//! When a server did the work that a stream shows only in part. A parser may swallow tokens,
//! reasoning may be hidden, and one chunk may hold many tokens.

/// Chunks this close together may have been written at once.
const AT_ONCE_US: u32 = 1_000;
/// A silence this many times the other gaps is where unseen tokens were generated.
const LONG_SILENCE: f64 = 3.0;

/// What a stream showed of its first choice.
pub struct Shown<'a> {
    pub chunks: u32,
    pub gaps_us: &'a [u32],
    /// The tokens of all the text, by estimate.
    pub text_tokens: f64,
    /// The tokens of the first chunk, by estimate.
    pub first_text_tokens: f64,
    pub first_output_us: i64,
    pub last_output_us: i64,
    /// When the server said that it had finished.
    pub finished_us: Option<i64>,
    /// When the server gave its count.
    pub counted_us: Option<i64>,
    /// The output tokens, as the server counted them.
    pub tokens: Option<u32>,
    /// Reasoning that the server counted and did not stream.
    pub hidden_reasoning: u32,
}

impl Shown<'_> {
    fn shown_tokens(&self) -> f64 {
        self.text_tokens.max(self.chunks.into())
    }

    /// When the server had sent both its finish reason and its count.
    fn closed_us(&self) -> i64 {
        self.counted_us
            .max(self.finished_us)
            .unwrap_or(0)
            .max(self.last_output_us)
    }

    fn mean_gap_us(&self) -> f64 {
        self.all_gaps_us() / self.gaps_us.len().max(1) as f64
    }

    /// The hidden reasoning that was generated before the first output. Hidden reasoning comes
    /// before the answer, unless the stream ends in a silence that can hold it. A parser counts the
    /// tokens that it swallows there as reasoning.
    fn reasoning_before(&self) -> u32 {
        let silence_us = (self.closed_us() - self.last_output_us) as f64;
        let needed_us = f64::from(self.hidden_reasoning) * self.mean_gap_us();
        if silence_us > (needed_us / 2.0).max(AT_ONCE_US.into()) {
            0
        } else {
            self.hidden_reasoning
        }
    }

    /// The tokens that should have been in the chunks.
    fn streamed_tokens(&self) -> f64 {
        self.tokens.map_or(self.shown_tokens(), |tokens| {
            tokens.saturating_sub(self.reasoning_before()).into()
        })
    }

    /// Whether the chunks hold clearly fewer tokens than were generated. An estimate from text is
    /// rough, so a narrow difference counts only if each chunk is one token and the wait for
    /// the first can hold the rest.
    fn has_unseen_tokens(&self) -> bool {
        let shown = self.shown_tokens();
        let streamed = self.streamed_tokens();
        let fit_before =
            self.first_output_us as f64 >= 0.8 * (streamed - shown) * self.mean_gap_us();
        shown * 2.0 < streamed || self.has_single_tokens() && fit_before && shown < 0.8 * streamed
    }

    /// When the server had generated all of a complete reply.
    pub fn end_us(&self) -> i64 {
        let with_a_chunk = f64::from(self.chunks) / self.streamed_tokens();
        match self.finished_us {
            // A gateway may take its time over the last events, though the work is plainly done.
            _ if self.tokens.is_some() && with_a_chunk >= 1.0 => self.last_output_us,
            Some(finished_us) if with_a_chunk >= 0.95 => finished_us.max(self.last_output_us),
            // A parser may give its finish reason while the server generates on.
            _ => self.closed_us(),
        }
    }

    /// A lower bound on the longest wait for a token after the last output. A user waits for the
    /// finish reason even where `end_us` shows that the work was done.
    pub fn last_gap_us(&self, end_us: i64) -> i64 {
        let unseen = (self.streamed_tokens() - self.shown_tokens()).max(1.0);
        let silence_us = end_us.max(self.finished_us.unwrap_or(0)) - self.last_output_us;
        (silence_us as f64 / unseen) as i64
    }

    /// The tokens that had been generated when the first output came. Spreading them over the time
    /// after it would make a server that sends large chunks look fast.
    pub fn first_chunk_tokens(&self, end_us: i64) -> u32 {
        let streamed = self.streamed_tokens();
        let in_chunks = if self.has_unseen_tokens() {
            self.shown_tokens()
        } else {
            streamed
        };
        let in_first = if f64::from(self.chunks) >= 0.8 * in_chunks {
            1.0
        } else {
            let by_share =
                in_chunks * self.first_text_tokens / self.text_tokens.max(f64::MIN_POSITIVE);
            by_share.min(1.5 * self.first_text_tokens).max(1.0)
        };
        let in_each_later =
            (in_chunks - in_first).max(0.0) / f64::from(self.chunks.saturating_sub(1).max(1));
        let with_first = in_first + in_each_later * self.chunks_with_first() as f64;
        let unseen_before = if self.has_long_silence(end_us) {
            0.0
        } else {
            streamed - in_chunks
        };
        self.reasoning_before() + (unseen_before + with_first).round() as u32
    }

    /// How many further chunks came together with the first.
    fn chunks_with_first(&self) -> usize {
        let mean_us = self.mean_gap_us();
        let is_at_once = |gap: &&u32| **gap < AT_ONCE_US && f64::from(**gap) * 10.0 <= mean_us;
        self.gaps_us.iter().take_while(is_at_once).count()
    }

    /// The tokens that a step of the server gave. A step shows as a chunk of several tokens, or as
    /// a burst of chunks. `None` where tokens were hidden, or all came at once.
    pub fn tokens_per_step(&self) -> Option<f64> {
        if self.hidden_reasoning > 0 || self.has_unseen_tokens() {
            return None;
        }
        let mean_us = self.mean_gap_us();
        let is_at_once = |gap: &&u32| **gap < AT_ONCE_US && f64::from(**gap) * 4.0 <= mean_us;
        let later_steps = self.gaps_us.len() - self.gaps_us.iter().filter(is_at_once).count();
        if later_steps == 0 || self.all_gaps_us() / (later_steps as f64) < f64::from(AT_ONCE_US) {
            return None;
        }
        let chunks_per_step = (self.gaps_us.len() + 1) as f64 / (later_steps + 1) as f64;
        // A parser may swallow some tokens, which must not pass for larger chunks.
        let tokens_per_chunk = if self.has_single_tokens() {
            1.0
        } else {
            self.streamed_tokens() / f64::from(self.chunks)
        };
        Some((chunks_per_step * tokens_per_chunk).max(1.0))
    }

    fn has_single_tokens(&self) -> bool {
        self.text_tokens <= 1.1 * f64::from(self.chunks)
    }

    fn all_gaps_us(&self) -> f64 {
        self.gaps_us.iter().copied().map(f64::from).sum()
    }

    fn has_long_silence(&self, end_us: i64) -> bool {
        let last_us = (end_us - self.last_output_us) as f64;
        let longest_us = self
            .gaps_us
            .iter()
            .copied()
            .map(f64::from)
            .fold(last_us, f64::max);
        let others_us =
            (self.all_gaps_us() + last_us - longest_us) / self.gaps_us.len().max(1) as f64;
        longest_us > (LONG_SILENCE * others_us).max(AT_ONCE_US.into())
    }
}
