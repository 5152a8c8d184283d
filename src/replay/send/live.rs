//! A run's progress, for display while it lasts. No result is computed from it.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

pub struct Progress {
    pub started: Option<Instant>,
    pub planned: usize,
    pub scheduled: Duration,
    pub sent: usize,
    pub in_flight: usize,
    pub errors: usize,
    pub ttft_us: Histogram<u32>,
}

impl Progress {
    /// The time until the schedule ends. Past the schedule, or without one, it is estimated from
    /// the pace so far.
    pub fn time_left(&self) -> Duration {
        let elapsed = self
            .started
            .map_or(Duration::ZERO, |started| started.elapsed());
        match self.scheduled.checked_sub(elapsed) {
            Some(left) => left,
            None => elapsed
                .mul_f64(self.planned.saturating_sub(self.sent) as f64 / self.sent.max(1) as f64),
        }
    }
}

pub struct Live(Mutex<Progress>);

impl Default for Live {
    fn default() -> Self {
        let ttft_us = Histogram::new_with_max(3_600_000_000, 2).expect("the bounds are valid");
        Self(Mutex::new(Progress {
            started: None,
            planned: 0,
            scheduled: Duration::ZERO,
            sent: 0,
            in_flight: 0,
            errors: 0,
            ttft_us,
        }))
    }
}

impl Live {
    pub fn lock(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
