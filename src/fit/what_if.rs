//! A model under other limits than those of its runs, and how far it can be trusted then.

use super::model::{Limits, ServerModel};
use crate::sim::QueueOrder;

/// An interval first spans the predictions for a server that is this much faster and slower. A
/// queue magnifies that.
const SPEED_ERROR: f64 = 0.04;
/// It grows by these shares of the logarithms of the factors by which the budget of tokens, the cache
/// and the largest batch were changed. Runs with one size cannot show what else that size affects.
const SPEED_ERROR_OF_CHANGES: [f64; 3] = [0.12, 0.4, 0.06];
/// There is no prediction for a budget of tokens or a cache that has changed by a larger factor.
const MOST_CHANGE: f64 = 4.0;
/// The room that is left for a cache differs by about this factor from start to start.
const NO_CHANGE: f64 = 1.05;

#[derive(Clone, Copy, Default)]
pub struct WhatIf {
    pub max_running: Option<u32>,
    pub batch_tokens: Option<u32>,
    pub kv_tokens: Option<u64>,
    pub host_cache_tokens: Option<u64>,
    pub queue_order: Option<QueueOrder>,
}

fn factor(a: f64, b: f64) -> f64 {
    a.max(b) / a.min(b)
}

impl ServerModel {
    pub fn change(&mut self, what_if: WhatIf) {
        self.seen.limits.get_or_insert(self.limits);
        let limits = &mut self.limits;
        limits.max_running = what_if.max_running.or(limits.max_running);
        limits.batch_tokens = what_if.batch_tokens.unwrap_or(limits.batch_tokens);
        if let Some(kv_tokens) = what_if.kv_tokens {
            // A prefix cache is a part of the KV cache, and grows with it.
            let before = limits
                .kv_tokens
                .replace(kv_tokens)
                .or(limits.prefix_cache_tokens);
            let growth = kv_tokens as f64 / before.unwrap_or(kv_tokens).max(1) as f64;
            limits.prefix_cache_tokens = limits
                .prefix_cache_tokens
                .map(|own| (own as f64 * growth) as u64);
        }
        limits.host_cache_tokens = what_if
            .host_cache_tokens
            .unwrap_or(limits.host_cache_tokens);
        self.scheduler.queue_order = what_if.queue_order.or(self.scheduler.queue_order);
        self.other_models
            .values_mut()
            .for_each(|other| other.change(what_if));
    }

    fn fitted_limits(&self) -> Limits {
        self.seen.limits.unwrap_or(self.limits)
    }

    /// The factors by which the budget of tokens and the KV cache differ from those of the runs, and by
    /// which the limit on running requests is below their largest batch.
    fn changes(&self) -> [f64; 3] {
        let largest_batch = self.seen.running_requests[1];
        let allowed = self
            .limits
            .max_running
            .unwrap_or(u32::MAX)
            .min(largest_batch);
        let (now, then) = (self.limits, self.fitted_limits());
        let kv_tokens = now
            .kv_tokens
            .zip(then.kv_tokens.or(then.prefix_cache_tokens));
        [
            factor(now.batch_tokens.into(), then.batch_tokens.into()),
            kv_tokens
                .filter(|(_, then)| *then > 0)
                .map_or(1.0, |(now, then)| factor(now as f64, then as f64)),
            factor(allowed.into(), largest_batch.into()),
        ]
    }

    pub fn speed_error(&self) -> f64 {
        let changes = self.changes().into_iter().zip(SPEED_ERROR_OF_CHANGES);
        SPEED_ERROR
            + changes
                .map(|(factor, share)| share * factor.min(MOST_CHANGE).ln())
                .sum::<f64>()
    }

    /// A changed limit of which the runs say too little, with its value.
    pub fn untried_limit(&self) -> Option<(&'static str, u64)> {
        let (now, then) = (self.limits, self.fitted_limits());
        let [of_batch, of_cache, _] = self.changes();
        // Only stalls tell what a step with prefill costs from what a request's first token does.
        let knows_steps =
            self.held_out_error.stall.is_some() && now.batch_tokens >= self.seen.prompt_tokens[0];
        if of_batch > MOST_CHANGE || of_batch > NO_CHANGE && !knows_steps {
            return Some(("batch_tokens", now.batch_tokens.into()));
        }
        let has_been_full = self.seen.end_of_cache
            || then.prefix_cache_tokens > Some(0)
            || then
                .kv_tokens
                .is_some_and(|all| u64::from(self.seen.most_tokens_in_use) >= all * 9 / 10);
        let is_smaller = now.kv_tokens.unwrap_or(u64::MAX) < then.kv_tokens.unwrap_or(u64::MAX);
        let is_changed = of_cache > NO_CHANGE || then.kv_tokens.is_none();
        if of_cache > MOST_CHANGE || is_smaller && is_changed && !has_been_full {
            return Some(("kv_tokens", now.kv_tokens?));
        }
        // Only runs with such a cache show what loading from it costs.
        (now.host_cache_tokens > 0 && then.host_cache_tokens == 0)
            .then_some(("host_cache_tokens", now.host_cache_tokens))
    }
}
