//! What protects the server, and this machine, from a run that has gone wrong.

use crate::trace::{Outcome, Row};

/// A server that refuses this many connections in a row is gone.
const REFUSALS_IN_A_ROW: u64 = 50;
/// An error rate means little before this many requests have ended.
const RATE_SAMPLE: u64 = 50;

#[derive(Clone, Copy, Debug)]
pub struct Brakes {
    /// A request that is due while this many are open is skipped.
    pub max_in_flight: usize,
    pub max_errors: Option<u64>,
    pub max_error_rate: Option<f64>,
}

impl Default for Brakes {
    fn default() -> Self {
        Self { max_in_flight: 16_384, max_errors: None, max_error_rate: None }
    }
}

#[derive(Default)]
pub struct ErrorCount {
    ended: u64,
    failed: u64,
    refused_in_a_row: u64,
}

impl ErrorCount {
    pub fn add(&mut self, row: &Row) {
        self.ended += 1;
        self.failed += u64::from(row.failed());
        self.refused_in_a_row =
            if row.outcome == Some(Outcome::ConnectError) { self.refused_in_a_row + 1 } else { 0 };
    }

    pub fn trips(&self, brakes: &Brakes) -> bool {
        let too_many = brakes
            .max_errors
            .map_or(self.refused_in_a_row >= REFUSALS_IN_A_ROW, |limit| self.failed >= limit);
        too_many
            || brakes.max_error_rate.is_some_and(|limit| {
                self.ended >= RATE_SAMPLE && self.failed as f64 > limit * self.ended as f64
            })
    }
}
