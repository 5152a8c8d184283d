//! How much of a trace to send, and how fast.

use std::time::Duration;

use super::shard::Shard;
use crate::synth::Arrivals;
use crate::trace::REPLAY_VERSION;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// The recorded gaps, divided by this.
    Speed(f64),
    /// Requests a second, spaced as `Load::arrivals` says.
    Rate(f64),
    /// A closed loop with this many slots.
    Concurrency(u32),
}

#[derive(Clone, Debug)]
pub struct Load {
    pub pace: Pace,
    pub arrivals: Arrivals,
    pub factor: f64,
    pub max_gap: Option<Duration>,
    pub limit: Option<usize>,
    pub duration: Option<Duration>,
    pub warmup: Duration,
    pub ignore_dependencies: bool,
    pub shard: Option<Shard>,
    /// Picks the sessions of a fractional load as a run of this version did, so that the two can be paired.
    pub replay_version: u16,
    /// Another number picks other sessions for a fractional load.
    pub draw: u64,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            pace: Pace::Speed(1.0),
            arrivals: Arrivals::default(),
            factor: 1.0,
            max_gap: None,
            limit: None,
            duration: None,
            warmup: Duration::ZERO,
            ignore_dependencies: false,
            shard: None,
            replay_version: REPLAY_VERSION,
            draw: 0,
        }
    }
}

impl Load {
    /// The slots of a closed loop, over all shards.
    pub fn concurrency(&self) -> Option<u32> {
        if let Pace::Concurrency(slots) = self.pace { Some(slots) } else { None }
    }
}
