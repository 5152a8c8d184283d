//! What one step of a batching server costs, and what a request passes before it is queued.

use serde::{Deserialize, Serialize};

use crate::seed;

/// The work of one step.
#[derive(Clone, Copy, Default)]
pub struct Batch {
    pub requests: u32,
    /// The tokens so far, of prompts and replies, in the requests that decode.
    pub context_tokens: u64,
    pub prefill_tokens: u32,
    /// The sum, over the prefill tokens, of the earlier tokens to which each attends.
    pub prefill_attention: f64,
    /// The cached tokens that come back from the host's memory.
    pub loaded_tokens: u32,
}

/// What a server's work costs. All times are in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Costs {
    /// The time to read the weights, which every step does.
    pub step_ms: f64,
    pub per_request_ms: f64,
    /// The most that a large batch adds to a step. A batch of `half_batch_tokens` adds half of
    /// that. Larger batches read more of the experts of a mixture, until they read all.
    pub full_batch_ms: f64,
    pub half_batch_tokens: f64,
    pub per_1000_context_tokens_ms: f64,
    /// Attention over few tokens leaves a part of the GPU idle, so the first tokens of a batch's
    /// context cost more. They add up to this, and `half_context_tokens` add half of it.
    #[serde(default)]
    pub full_context_ms: f64,
    #[serde(default)]
    pub half_context_tokens: f64,
    /// What a step adds if it has any prefill.
    pub prefill_step_ms: f64,
    /// What a step with prefill adds for the context of the requests that decode in it. Such a step
    /// cannot use the attention kernel that is made for decoding.
    #[serde(default)]
    pub per_1000_context_tokens_beside_prefill_ms: f64,
    pub per_1000_prefill_tokens_ms: f64,
    pub per_million_attended_tokens_ms: f64,
    #[serde(default)]
    pub per_1000_loaded_tokens_ms: f64,
    /// The time to move a prompt's KV cache from a prefill replica to a decode replica.
    #[serde(default)]
    pub transfer_per_1000_tokens_ms: f64,
    /// How far the arithmetic of a prefill hides behind the reading of the weights, from 0 to 1.
    pub overlap: f64,
    /// The share by which the server's speed wanders from second to second.
    pub wander: f64,
    /// The delay before a request is queued, for the network, the template and the tokenizer.
    pub delay_ms: f64,
    pub delay_per_1000_prompt_tokens_ms: f64,
    /// The mean of a further, exponential delay.
    pub random_delay_ms: f64,
    /// The front end takes requests in one at a time, and needs this long for each.
    pub front_end_ms: f64,
}

impl Costs {
    pub fn plain(step_ms: f64, per_request_ms: f64, per_1000_prefill_tokens_ms: f64) -> Self {
        Self {
            step_ms,
            per_request_ms,
            per_1000_prefill_tokens_ms,
            ..Self::default()
        }
    }

    /// The costs of a replica that only prefills. Its `prefill_step_ms` includes reading the weights.
    pub fn without_decoding(self) -> Self {
        Self {
            step_ms: 0.0,
            per_request_ms: 0.0,
            full_batch_ms: 0.0,
            ..self
        }
    }

    /// Rounds every cost to four digits, for people to read.
    pub fn rounded(self) -> Self {
        let mut fields = serde_json::to_value(self).expect("costs are numbers");
        for value in fields
            .as_object_mut()
            .into_iter()
            .flat_map(|fields| fields.values_mut())
        {
            *value = format!("{:.3e}", value.as_f64().unwrap_or(0.0))
                .parse::<f64>()
                .unwrap_or(0.0)
                .into();
        }
        serde_json::from_value(fields).unwrap_or(self)
    }

    /// A step's time for decoding, and the time that prefill adds to it.
    pub fn of_step_ms(&self, batch: &Batch) -> [f64; 2] {
        let tokens = f64::from(batch.requests + batch.prefill_tokens);
        let weights =
            self.step_ms + self.full_batch_ms * tokens / (tokens + self.half_batch_tokens);
        let context = batch.context_tokens as f64;
        let decode = weights
            + self.full_context_ms * context / (context + self.half_context_tokens).max(1.0)
            + self.per_request_ms * f64::from(batch.requests)
            + self.per_1000_context_tokens_ms * batch.context_tokens as f64 / 1e3;
        if batch.prefill_tokens == 0 {
            return [decode, 0.0];
        }
        let arithmetic = self.per_1000_prefill_tokens_ms * f64::from(batch.prefill_tokens) / 1e3;
        let attention = self.per_million_attended_tokens_ms * batch.prefill_attention / 1e6;
        let beside =
            self.per_1000_context_tokens_beside_prefill_ms * batch.context_tokens as f64 / 1e3;
        let loading = self.per_1000_loaded_tokens_ms * f64::from(batch.loaded_tokens) / 1e3;
        [
            decode,
            self.prefill_step_ms + beside + arithmetic + attention + loading
                - self.overlap * arithmetic.min(weights),
        ]
    }
}

/// The part of a server that a request passes before it is queued.
#[derive(Default)]
pub struct FrontEnd {
    busy_until_us: i64,
    requests: u64,
}

impl FrontEnd {
    /// Returns when a request reaches the queue. Call this in the order in which requests are sent.
    pub fn pass(&mut self, costs: &Costs, sent_us: i64, prompt_tokens: u32) -> i64 {
        self.requests += 1;
        self.busy_until_us = self.busy_until_us.max(sent_us) + (costs.front_end_ms * 1e3) as i64;
        let random_ms =
            -costs.random_delay_ms * (1.0 - seed::fraction(seed::mix(0, self.requests))).ln();
        let delay_ms = costs.delay_ms
            + costs.delay_per_1000_prompt_tokens_ms * f64::from(prompt_tokens) / 1e3
            + random_ms;
        self.busy_until_us + (delay_ms * 1e3) as i64
    }
}
