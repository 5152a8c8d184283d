//! A simulated inference server. `model::engine` is its scheduler and knows no clock. `http`
//! runs it in real time, and `model::virtual_time` runs a whole trace through it in an instant.
//!
//! The simulator predicts nothing about a real server unless its settings were fitted to one.

use crate::keyword::keywords;
mod http;
pub mod model;

use std::time::Duration;

pub use http::routes::Sim;
use model::costs::Costs;

keywords! {
    /// Which of the waiting requests a server takes next.
    QueueOrder, "order" {
        Arrival = "arrival",
        /// By the requests' priorities, as vLLM does.
        LowerFirst = "lower-first",
        /// By the requests' priorities, as SGLang does.
        HigherFirst = "higher-first",
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub model: String,
    pub api_key: Option<String>,
    pub seed: u64,
    pub context_tokens: u32,
    /// Requests that run at once; the rest queue.
    pub slots: usize,
    /// A request that finds this many waiting is refused.
    pub max_queue: usize,
    /// The most tokens that one step processes.
    pub batch_tokens: u32,
    pub costs: Costs,
    /// The standard deviation of a step's duration, relative to it.
    pub noise: f64,
    /// The most that the prefix cache holds.
    pub cache_tokens: u64,
    /// The room for the running requests and the prefix cache together, if that is limited.
    pub kv_tokens: Option<u64>,
    /// The most that a second prefix cache, in the host's memory, holds.
    pub host_cache_tokens: u64,
    /// A step that has a prompt to read decodes nothing, as is SGLang's default.
    pub prefills_first: bool,
    pub queue_order: QueueOrder,
    /// The data-parallel ranks of a replica. Each has all of the limits above for itself.
    pub ranks: u32,
    /// The ranks begin each step together, as they must if they share experts.
    pub ranks_in_step: bool,
    /// A request goes to the rank with the least load, as in vLLM. Otherwise the ranks take turns.
    pub ranks_by_load: bool,
    /// A cache hit counts in whole blocks of this size.
    pub block_tokens: u32,
    /// A word longer than this is several tokens.
    pub max_token_bytes: usize,
    /// Every duration is divided by this speed.
    pub speed: f64,
    pub speculation: Option<Speculation>,
    pub faults: Faults,
}

/// The tokens that a step gives a request, on a server that speculates.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Speculation {
    pub on_natural_text: f64,
    pub on_made_up_words: f64,
}

#[derive(Clone, Debug)]
pub struct Faults {
    pub prefill_factor: f64,
    pub decode_factor: f64,
    /// The delay before a request with tools is queued, as if its grammar were being compiled.
    pub tools_delay: Duration,
    /// The mean time between stalls, and the length of each.
    pub stalls: Option<(Duration, Duration)>,
    /// From when after the first request, for how long, and by what factor the server is slow.
    pub slowdown: Option<(Duration, Duration, f64)>,
    pub error_rate: f64,
    pub truncate_rate: f64,
    /// The share of the demanded tokens after which a reply stops, whatever `ignore_eos` says.
    pub stop_at: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            model: "tailgate-sim".into(),
            api_key: None,
            seed: 0,
            context_tokens: 262_144,
            slots: 128,
            max_queue: 16_384,
            batch_tokens: 2048,
            costs: Costs::plain(8.0, 0.1, 25.0),
            kv_tokens: None,
            host_cache_tokens: 0,
            prefills_first: false,
            queue_order: QueueOrder::Arrival,
            ranks: 1,
            ranks_in_step: false,
            ranks_by_load: false,
            block_tokens: 1,
            noise: 0.05,
            cache_tokens: 100_000_000,
            max_token_bytes: 16,
            speed: 1.0,
            speculation: None,
            faults: Faults::default(),
        }
    }
}

impl Settings {
    /// Without noise, and without a limit on the queue.
    pub fn exact() -> Self {
        Self {
            noise: 0.0,
            max_queue: usize::MAX,
            ..Self::default()
        }
    }
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            prefill_factor: 1.0,
            decode_factor: 1.0,
            tools_delay: Duration::ZERO,
            stalls: None,
            slowdown: None,
            error_rate: 0.0,
            truncate_rate: 0.0,
            stop_at: 1.0,
        }
    }
}
