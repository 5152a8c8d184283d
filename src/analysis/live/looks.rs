//! When a watch compares its growing sides, and what share of the error rates each look may spend.
//!
//! This is alpha spending, after Lan and DeMets. The shares of all looks add up to at most one, so
//! a watch of any length errs no more often than a single comparison.

use crate::analysis::cell::Status;
use crate::analysis::metric::Metric;
use crate::analysis::policy::MIN_PAIRS;
use crate::analysis::report::Report;
use crate::analysis::verdict::{BySide, Side, Verdict};
use std::time::Duration;

/// Half of the error rates has been spent once each side has had this many requests.
const HALF_SPENT_AT: f64 = 5000.0;
/// The next look comes when a side has grown by this share of what the last look saw.
const GROWTH: f64 = 0.25;
/// A look sees at most the latest so many requests of a side, which bounds its memory.
pub const WINDOW_REQUESTS: usize = 100_000;

/// For this long a new replica may be slow only because its cache is cold.
const WARM_UP: Duration = Duration::from_secs(120);

impl Report {
    /// Whether a watch has seen the candidate for too short a time to end with this report.
    pub fn is_too_early(&self, least: Duration) -> bool {
        let mut regressed = (self.cells.iter()).filter(|cell| cell.status == Status::Regressed);
        let is_never_by_a_cold_cache = regressed.any(|cell| match cell.metric {
            Metric::Tpot => cell.quantile == Some(0.5),
            metric => metric == Metric::ErrorRate,
        });
        let may_be_cold = self.verdict == Some(Verdict::Fail) && !is_never_by_a_cold_cache;
        let least = if may_be_cold {
            least.max(WARM_UP)
        } else {
            least
        };
        self.runs[Side::Candidate as usize].duration_s < least.as_secs_f64()
    }
}

#[derive(Default)]
pub struct Looks {
    /// The requests that each side had had at the last look.
    seen: BySide<usize>,
    pub made: usize,
}

fn spent_by(requests: BySide<usize>) -> f64 {
    let spent = requests.each(|own| *own as f64 / (*own as f64 + HALF_SPENT_AT));
    f64::midpoint(spent.baseline, spent.candidate)
}

impl Looks {
    /// Takes the requests that each side has had in all. If a look is due, gives its share.
    pub fn next(&mut self, requests: BySide<usize>) -> Option<f64> {
        let has_grown = |side: Side| {
            let added = requests[side].saturating_sub(self.seen[side]);
            added as f64 > GROWTH * self.seen[side].min(WINDOW_REQUESTS) as f64
        };
        let has_enough = |side: Side| requests[side] >= MIN_PAIRS;
        if !Side::BOTH.into_iter().all(has_enough) || !Side::BOTH.into_iter().any(has_grown) {
            return None;
        }
        let before = spent_by(self.seen);
        self.seen = BySide::from_fn(|side| requests[side].max(self.seen[side]));
        self.made += 1;
        Some(spent_by(self.seen) - before)
    }

    /// The share of a look after which there is no other.
    pub fn last(&mut self) -> f64 {
        self.made += 1;
        1.0 - spent_by(self.seen)
    }
}
