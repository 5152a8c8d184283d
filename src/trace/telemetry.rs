//! What a server and its GPUs said about themselves during a run. It is kept in the run's manifest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::keyword::keywords;

keywords! {
    Signal, "signal" {
        Running = "running",
        Waiting = "waiting",
        KvCacheUse = "kv_cache_use",
        GpuUse = "gpu_use",
        GpuMemoryMib = "gpu_memory_mib",
        GpuPowerWatts = "gpu_power_watts",
        Requests = "requests",
        PromptTokens = "prompt_tokens",
        OutputTokens = "output_tokens",
        PrefixHits = "prefix_hits",
        PrefixMisses = "prefix_misses",
        PrefixQueries = "prefix_queries",
        Preemptions = "preemptions",
        QueueSeconds = "queue_seconds",
        PrefillSeconds = "prefill_seconds",
        DraftTokens = "draft_tokens",
        AcceptedTokens = "accepted_tokens",
        /// The steps after each request's first, on a server that speculates.
        VerifySteps = "verify_steps",
    }
}

keywords! {
    /// An engine whose counters differ from the default, which counts a request, its whole prompt
    /// and its output once each.
    Engine, "engine" {
        /// llama.cpp leaves cached tokens out of its count of prompt tokens.
        LlamaCpp = "llama.cpp",
        /// For several choices, SGLang first runs the prompt alone and counts that too.
        Sglang = "sglang",
        /// TGI queues a long reply again every 1,024 tokens, and counts all tokens so far as a
        /// prompt.
        Tgi = "tgi",
    }
}

keywords! {
    /// What a server may publish of its configuration.
    Setting, "setting" {
        MaxRunning = "max_running",
        BatchTokens = "batch_tokens",
        KvBlocks = "kv_blocks",
        KvTokens = "kv_tokens",
        BlockTokens = "block_tokens",
        PrefixCaching = "prefix_caching",
        /// The workers that decode, the data-parallel ranks of each, and the workers that only
        /// prefill. Each is set only if it differs from a plain server's.
        Workers = "workers",
        Ranks = "ranks",
        PrefillWorkers = "prefill_workers",
        /// Several engines, of which it is not known whether they are workers or ranks.
        Replicas = "replicas",
    }
}

/// A server's settings, keyed by name so that a file with a later release's `Setting` still reads.
/// A switch is 0 or 1.
pub type Settings = BTreeMap<String, f64>;

impl Signal {
    pub fn is_counter(self) -> bool {
        self >= Self::Requests
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Telemetry {
    /// Seconds since the run's first request, and the value then. A counter starts from zero.
    pub series: BTreeMap<Signal, Vec<(f64, f64)>>,
    pub counter_was_reset: bool,
    /// The counters rose and fell, as those of several replicas behind a balancer do.
    #[serde(skip_serializing_if = "super::field::is_default")]
    pub several_servers: bool,
    /// The engine, as the names of its metrics show.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<Engine>,
    /// What kept an endpoint from being read, in words.
    pub problems: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: Settings,
}

impl Telemetry {
    pub fn points(&self, signal: Signal) -> &[(f64, f64)] {
        self.series.get(&signal).map_or(&[], Vec::as_slice)
    }

    /// The steps in which a server that speculates gave `tokens` to `sequences`, by its counters.
    /// `None` if they show no draft.
    pub fn steps_for(&self, tokens: f64, sequences: f64) -> Option<f64> {
        let gained = |counter| self.total(counter).filter(|total| *total > 0.0);
        // The counters may cover more requests than those, or fewer.
        let scale = gained(Signal::OutputTokens).map_or(1.0, |counted| tokens / counted);
        let steps = if let Some(steps) = gained(Signal::VerifySteps) {
            steps * scale + sequences
        } else {
            gained(Signal::DraftTokens).or(gained(Signal::AcceptedTokens))?;
            tokens - self.total(Signal::AcceptedTokens)? * scale
        };
        Some(steps.max(sequences).min(tokens))
    }

    pub fn has_counters_of_drafts(&self) -> bool {
        let counters = [Signal::AcceptedTokens, Signal::VerifySteps];
        counters
            .into_iter()
            .any(|counter| self.total(counter).is_some())
    }

    /// What a counter gained in the run.
    pub fn total(&self, counter: Signal) -> Option<f64> {
        self.points(counter).last().map(|(_, value)| *value)
    }
}
