//! Kubernetes' horizontal pod autoscaler with its default behaviour, which is what KEDA sets up. It
//! scales on the requests that are open in the whole fleet.

use std::collections::VecDeque;
use std::time::Duration;

/// How often it decides.
pub const PERIOD_US: i64 = 15_000_000;
/// The metric is a mean over a minute.
const AVERAGED_PERIODS: usize = 4;
/// It scales down only to the most that it has wanted in five minutes.
const STABILISING_PERIODS: usize = 20;
const TOLERANCE: f64 = 0.1;
/// In one period it adds at most this many replicas, or as many as there are.
const USUAL_GROWTH: u32 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Scaling {
    /// The open requests that it wants for each replica.
    pub threshold: f64,
    pub least: u32,
    pub most: u32,
    /// From the moment when a replica is paid for until it serves.
    pub startup: Duration,
}

pub struct Autoscaler {
    pub scaling: Scaling,
    open: VecDeque<usize>,
    wanted: VecDeque<u32>,
}

fn add_latest<T>(latest: &mut VecDeque<T>, value: T, most: usize) {
    latest.push_front(value);
    latest.truncate(most);
}

impl Autoscaler {
    pub fn new(scaling: Scaling, replicas: u32) -> Self {
        Self {
            scaling,
            open: VecDeque::new(),
            wanted: [replicas].into(),
        }
    }

    /// How many replicas there should be. `replicas` includes those that are still starting.
    pub fn decide(&mut self, open_requests: usize, replicas: u32) -> u32 {
        add_latest(&mut self.open, open_requests, AVERAGED_PERIODS);
        let mean = self.open.iter().sum::<usize>() as f64 / self.open.len() as f64;
        let needed = mean / self.scaling.threshold;
        let is_near = (needed / f64::from(replicas) - 1.0).abs() <= TOLERANCE;
        let wanted = if is_near {
            replicas
        } else {
            needed.ceil() as u32
        };
        add_latest(&mut self.wanted, wanted, STABILISING_PERIODS);
        let next = if wanted > replicas {
            wanted.min(replicas + replicas.max(USUAL_GROWTH))
        } else {
            replicas.min(self.wanted.iter().copied().max().unwrap_or(wanted))
        };
        next.clamp(self.scaling.least, self.scaling.most)
    }
}
