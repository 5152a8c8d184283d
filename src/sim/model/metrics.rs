//! What the simulated server counts about itself, under vLLM's names.

use crate::sim::Settings;

#[derive(Clone, Copy, Default)]
pub struct Metrics {
    pub running: usize,
    pub waiting: usize,
    pub requests: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub accepted_tokens: u64,
    pub preemptions: u64,
    pub queue_seconds: f64,
    pub prefill_seconds: f64,
}

impl Metrics {
    pub fn text(&self, settings: &Settings) -> String {
        let mut values = vec![
            ("num_requests_running", self.running as f64),
            ("num_requests_waiting", self.waiting as f64),
            ("request_success_total", self.requests as f64),
            ("prompt_tokens_total", self.prompt_tokens as f64),
            ("prefix_cache_queries_total", self.prompt_tokens as f64),
            ("prefix_cache_hits_total", self.cached_tokens as f64),
            ("generation_tokens_total", self.output_tokens as f64),
            ("num_preemptions_total", self.preemptions as f64),
            ("request_queue_time_seconds_sum", self.queue_seconds),
            ("request_prefill_time_seconds_sum", self.prefill_seconds),
        ];
        if settings.speculation.is_some() {
            values.push((
                "spec_decode_num_draft_tokens_total",
                self.output_tokens as f64,
            ));
            values.push((
                "spec_decode_num_accepted_tokens_total",
                self.accepted_tokens as f64,
            ));
        }
        let published = [
            ("slots", settings.slots as u64),
            ("batch_tokens", settings.batch_tokens.into()),
            (
                "cache_tokens",
                settings.kv_tokens.unwrap_or(settings.cache_tokens),
            ),
        ];
        let counted = values
            .iter()
            .map(|(name, value)| format!("vllm:{name} {value}\n"));
        counted
            .chain(
                published
                    .iter()
                    .filter(|(_, value)| *value < u32::MAX.into())
                    .map(|(name, value)| format!("tailgate_sim_{name} {value}\n")),
            )
            .collect()
    }
}
