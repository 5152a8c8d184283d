//! How much of a trace to send, and how fast.

use std::time::Duration;

use super::shard::Shard;
use crate::synth::Arrivals;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// The recorded gaps are divided by this speed.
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
    /// Whether a closed loop hangs up on its open requests when its duration is over.
    pub cuts_at_its_end: bool,
    pub warmup: Duration,
    pub ignore_dependencies: bool,
    pub shard: Option<Shard>,
    /// Each value of `draw` picks different sessions for a fractional load.
    pub draw: u64,
    /// Whether `factor`, or the code that sizes the fleet, already allows for a trace that is a
    /// sample.
    pub allows_for_sample: bool,
    /// A router that ignores sessions scatters their turns over this many replicas. The server
    /// under test is one of them.
    pub scattered_over: u32,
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
            draw: 0,
            allows_for_sample: false,
            scattered_over: 1,
        }
    }
}

impl Load {
    /// How many seconds of the trace pass in one second of the run. The speed is 1 where the
    /// trace's times are not kept.
    pub fn speed(&self) -> f64 {
        if let Pace::Speed(speed) = self.pace {
            speed
        } else {
            1.0
        }
    }

    /// The share of all traffic that a run stands for, if its trace is a sample with this `share`
    /// and the load does not make up for that.
    pub fn remaining_share(&self, share: f64) -> Option<f64> {
        let Pace::Speed(speed) = self.pace else {
            return None;
        };
        let sent = share * (self.factor * speed).max(1.0);
        // A sample holds its share of the work only roughly, so 95% counts as all of the traffic.
        (!self.allows_for_sample && sent < 0.95).then_some(sent)
    }

    /// The slots of a closed loop, over all shards.
    pub fn concurrency(&self) -> Option<u32> {
        if let Pace::Concurrency(slots) = self.pace {
            Some(slots)
        } else {
            None
        }
    }
}
