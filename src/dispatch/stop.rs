//! What protects the server, and this machine, from a run that has gone wrong.

use std::time::Duration;

use crate::trace::{EndedBy, Outcome, Row};
use crate::units::micros;

/// A server that refuses this many connections in a row, or lets them time out, is gone.
const UNANSWERED_IN_A_ROW: u64 = 50;
/// An error rate means little before this many requests have ended.
const RATE_SAMPLE: u64 = 50;

#[derive(Clone, Copy, Debug)]
pub struct StopConditions {
    /// A request that is due while this many are open is skipped.
    pub max_in_flight: usize,
    pub max_errors: Option<u64>,
    pub max_error_rate: Option<f64>,
    /// The run stops when its queue has only grown for this long.
    pub max_queue_growth: Option<Duration>,
}

impl Default for StopConditions {
    fn default() -> Self {
        Self {
            max_in_flight: 16_384,
            max_errors: None,
            max_error_rate: None,
            max_queue_growth: None,
        }
    }
}

#[derive(Default)]
pub struct ErrorCount {
    ended: u64,
    failed: u64,
    unanswered_in_a_row: u64,
    last_timed_out: bool,
}

impl ErrorCount {
    pub fn add(&mut self, row: &Row) {
        self.ended += 1;
        self.failed += u64::from(row.failed());
        self.last_timed_out = row.served.outcome == Some(Outcome::Timeout);
        let is_unanswered =
            self.last_timed_out || row.served.outcome == Some(Outcome::ConnectError);
        self.unanswered_in_a_row = if is_unanswered {
            self.unanswered_in_a_row + 1
        } else {
            0
        };
    }

    /// The name of the condition that stops the run, if one does.
    pub fn trips(&self, stop_conditions: &StopConditions) -> Option<EndedBy> {
        let over_rate = |limit: f64| {
            self.ended >= RATE_SAMPLE && self.failed as f64 > limit * self.ended as f64
        };
        match stop_conditions.max_errors {
            Some(limit) if self.failed >= limit => Some(EndedBy::Errors),
            None if self.unanswered_in_a_row >= UNANSWERED_IN_A_ROW => {
                Some(if self.last_timed_out {
                    EndedBy::Timeouts
                } else {
                    EndedBy::RefusedConnections
                })
            }
            _ => stop_conditions
                .max_error_rate
                .is_some_and(over_rate)
                .then_some(EndedBy::ErrorRate),
        }
    }
}

/// Tells a queue that only grows from one that comes and goes with bursts: its lowest point rises
/// from each slice of time to the next.
pub struct QueueWatch {
    slice_us: i64,
    slice: i64,
    lowest: usize,
    /// The lowest queue of each of the latest slices, for as long as it rose from slice to slice.
    rising: Vec<usize>,
}

impl QueueWatch {
    const SLICES: usize = 6;
    const LEAST_GROWTH: usize = 10;

    pub fn new(window: Duration) -> Self {
        let slice_us = (micros(window) / Self::SLICES as i64).max(1);
        Self {
            slice_us,
            slice: 0,
            lowest: usize::MAX,
            rising: Vec::new(),
        }
    }

    /// Takes the number of requests that wait for their first output, and says whether to stop.
    pub fn trips(&mut self, now_us: i64, waiting: usize) -> bool {
        self.lowest = self.lowest.min(waiting);
        let slice = now_us / self.slice_us;
        if slice == self.slice {
            return false;
        }
        self.slice = slice;
        let lowest = std::mem::replace(&mut self.lowest, waiting);
        if self.rising.last().is_some_and(|before| lowest <= *before) {
            self.rising.clear();
        }
        self.rising.push(lowest);
        self.rising.len() >= Self::SLICES && lowest >= self.rising[0] + Self::LEAST_GROWTH
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_queue_that_keeps_growing_stops_a_run() {
        let stops_at = |waiting: fn(usize) -> usize| {
            let mut watch = QueueWatch::new(Duration::from_secs(30));
            (0..3000)
                .find(|tenth| watch.trips(*tenth as i64 * 100_000, waiting(*tenth)))
                .map(|tenth| tenth / 10)
        };
        assert_eq!(stops_at(|tenth| tenth / 5 + tenth % 7), Some(30));
        assert_eq!(stops_at(|tenth| tenth % 200), None, "bursts");
        assert_eq!(
            stops_at(|tenth| tenth.min(150)),
            None,
            "a deep queue that is steady"
        );
    }
}
