//! How much of a trace to send, and how fast.

use std::time::Duration;

use super::shard::Shard;
use crate::synth::Arrivals;
use crate::trace::{REPLAY_VERSION, VERSION_BEFORE_TASKS};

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
    /// The longest that a person takes to answer, in the trace's time.
    pub max_pause: Option<Duration>,
    pub limit: Option<usize>,
    pub duration: Option<Duration>,
    /// A closed loop hangs up on its open requests when its duration is over.
    pub cuts_at_its_end: bool,
    pub warmup: Duration,
    pub ignore_dependencies: bool,
    pub shard: Option<Shard>,
    /// Picks, paces and lays out requests as a run of this version did, so that the two can be paired.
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
            max_pause: None,
            limit: None,
            duration: None,
            cuts_at_its_end: false,
            warmup: Duration::ZERO,
            ignore_dependencies: false,
            shard: None,
            replay_version: REPLAY_VERSION,
            draw: 0,
        }
    }
}

impl Load {
    /// Whether tool results go out as such, sub-agents wait and are waited for, and sessions have names.
    pub fn follows_agents(&self) -> bool {
        self.replay_version > VERSION_BEFORE_TASKS
    }
    /// How many seconds of the trace pass in one of the run. It is 1 where the trace's times are not kept.
    pub fn speed(&self) -> f64 {
        if let Pace::Speed(speed) = self.pace { speed } else { 1.0 }
    }

    /// The slots of a closed loop, over all shards.
    pub fn concurrency(&self) -> Option<u32> {
        if let Pace::Concurrency(slots) = self.pace { Some(slots) } else { None }
    }
}
