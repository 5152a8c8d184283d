//! One cell of a diff: a class, a metric and a quantile, as each side had it.

use serde::Serialize;

use super::metric::Metric;
use super::policy::{MIN_PAIRS, STALL_GUARD_MS};
use super::stats::interval;
use super::stats::quantile::well_sampled_from;
use super::tolerance::Tolerance;

use crate::keyword::keywords;
use crate::trace::Name;

pub const QUANTILES: [f64; 3] = [0.5, TAIL, 0.99];
/// The quantile that a pass makes its claim about.
pub const TAIL: f64 = 0.95;

/// Ratios of the candidate's p95 to the baseline's, once chance is set aside.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Bound {
    pub likely: f64,
    /// With 95% confidence. It is the upper end of the cell's interval.
    pub at_most: f64,
    /// The factor that both leave out, as it comes from drift in the runs' speeds.
    pub from_drift: f64,
}

keywords! {
    Status, "status" {
        Regressed = "regressed",
        Unknown = "unknown",
        Improved = "improved",
        Unchanged = "unchanged",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cell {
    pub class: Name,
    pub metric: Metric,
    pub quantile: Option<f64>,
    pub baseline_ms: Option<f64>,
    pub candidate_ms: Option<f64>,
    pub baseline_rate: Option<f64>,
    pub candidate_rate: Option<f64>,
    pub status: Status,
    /// Candidate over baseline; null for the error rate. With several pairs, it and `candidate_ms`
    /// leave out rare stalls and drift between runs, unless the cell has regressed.
    pub ratio: Option<f64>,
    /// The ratio with nothing left out, and with no allowance for unlike traffic.
    pub measured_ratio: Option<f64>,
    /// A 90% interval of the ratio; for the error rate, of the difference.
    pub interval: Option<[f64; 2]>,
    pub tolerance: f64,
    /// About the smallest worsening that this cell could have confirmed, in the tolerance's terms.
    pub detectable: Option<f64>,
    pub requests: usize,
    /// Set if the cell is under-sampled: how many requests its class needs in all.
    pub requests_needed: Option<usize>,
    pub reason: Basis,
    pub bound: Option<Bound>,
    /// Set if the cell withholds a pass: about how many times the traffic would settle it.
    pub traffic_needed: Option<f64>,
    /// Unconfirmed, and yet too bad to let the whole pass.
    #[serde(skip)]
    pub suspect: bool,
}

impl Cell {
    /// A cell that has not been judged.
    pub fn new(
        class: &Name,
        metric: Metric,
        quantile: Option<f64>,
        values: [Option<f64>; 2],
        requests: usize,
        tolerances: &[Tolerance],
    ) -> Self {
        let ([baseline_ms, candidate_ms], [baseline_rate, candidate_rate]) =
            if matches!(metric, Metric::ErrorRate | Metric::Capacity) {
                ([None; 2], values)
            } else {
                (values, [None; 2])
            };
        let needed = quantile.map_or(MIN_PAIRS, well_sampled_from);
        let ratio = match values {
            [Some(baseline), Some(candidate)] if metric != Metric::ErrorRate => {
                Some(interval::ratio(baseline, candidate))
            }
            _ => None,
        };
        Self {
            class: class.clone(),
            metric,
            quantile,
            baseline_ms,
            candidate_ms,
            baseline_rate,
            candidate_rate,
            status: Status::Unknown,
            ratio,
            measured_ratio: ratio,
            interval: None,
            tolerance: Tolerance::of(tolerances, class, metric),
            detectable: None,
            requests,
            requests_needed: (requests < needed).then_some(needed),
            reason: Basis::NoVerdict,
            bound: None,
            traffic_needed: None,
            suspect: false,
        }
    }

    /// The cell of a latency with another estimate of its change.
    pub fn with_ratio(self, ratio: f64) -> Self {
        Self {
            ratio: Some(ratio),
            candidate_ms: self.baseline_ms.map(|ms| ms * ratio),
            ..self
        }
    }

    pub fn values(&self) -> [Option<f64>; 2] {
        [
            self.baseline_ms.or(self.baseline_rate),
            self.candidate_ms.or(self.candidate_rate),
        ]
    }

    /// Whether `slow` is over `fast` by more than `tolerance` and more than the floor.
    pub fn exceeds(&self, fast: f64, slow: f64, tolerance: f64) -> bool {
        if self.metric == Metric::ErrorRate {
            return slow - fast > tolerance;
        }
        interval::ratio(fast, slow) > 1.0 + tolerance && slow - fast > self.metric.floor_ms()
    }

    /// Whether the candidate is worse than the baseline by more than the tolerance.
    pub fn looks_worse(&self) -> bool {
        let [Some(baseline), Some(candidate)] = self.values() else {
            return false;
        };
        self.exceeds(baseline, candidate, self.tolerance)
    }

    /// Whether the candidate is better than the baseline by more than the tolerance.
    pub fn looks_better(&self) -> bool {
        let [Some(baseline), Some(candidate)] = self.values() else {
            return false;
        };
        self.exceeds(candidate, baseline, self.tolerance)
    }

    /// Sets the status, given what confirms a change for the worse or for the better, if anything
    /// does.
    pub fn settle(&mut self, worse: Option<Basis>, better: Option<Basis>) {
        (self.status, self.reason) = if self.looks_worse()
            && let Some(basis) = worse
        {
            (Status::Regressed, basis)
        } else if self.looks_better()
            && let Some(basis) = better
        {
            (Status::Improved, basis)
        } else if self.requests_needed.is_some() {
            (Status::Unknown, Basis::TooFew)
        } else if self.looks_worse() {
            (Status::Unknown, Basis::Unconfirmed)
        } else {
            (Status::Unchanged, Basis::WithinTolerance)
        };
        self.suspect &= self.status == Status::Unknown;
    }

    /// Whether the candidate is so far over the baseline that chance is no explanation.
    pub fn is_far_over(&self, baseline: f64, candidate: f64, factor: f64) -> bool {
        self.exceeds(baseline, candidate, (factor - 1.0).max(self.tolerance))
            && (self.metric != Metric::Stall || candidate - baseline > STALL_GUARD_MS)
    }
}

/// What a cell's status rests on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    NoVerdict,
    TooFew,
    Unconfirmed,
    WithinTolerance,
    LargerChunks,
    PermutationTest,
    FarOver,
    MorePauses,
    McNemar,
    ScoreTest,
    SlowKind,
    LikeRequests,
    CalmRequests,
    NotAlike,
    Binomial,

    SlowerRuns,
    MoreSlowdowns,
    NotRuledOut,
    Saturated,
    NotSaturated,
}
