//! What a server and its GPUs said about themselves during a run. It is kept in the run's manifest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::words;

words! {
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
    }
}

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
    /// What kept an endpoint from being read, in words.
    pub problems: Vec<String>,
}

impl Telemetry {
    pub fn points(&self, signal: Signal) -> &[(f64, f64)] {
        self.series.get(&signal).map_or(&[], Vec::as_slice)
    }

    /// What a counter gained in the run.
    pub fn total(&self, counter: Signal) -> Option<f64> {
        self.points(counter).last().map(|(_, value)| *value)
    }
}
