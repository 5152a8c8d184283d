//! How a class did against an SLO.

use serde::Serialize;

use super::objective::{Objective, Slo};
use crate::analysis::failures::Failures;
use crate::analysis::policy::REQUESTS_IN_A_BURST;
use crate::analysis::stats::quantile::binomial_tail;
use crate::keyword::keywords;
use crate::trace::Name;

#[derive(Clone, Debug, PartialEq)]
pub struct SloReason {
    pub figure: SloFigure,
    /// Set if the class has too few requests to decide.
    pub requests_needed: Option<usize>,
    /// What the objective is a percentile or a share of: `request` or `task`.
    pub counts: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SloFigure {
    Unmeasured,
    /// The request is too far from what a model has seen.
    Declined,
    Rate {
        value: f64,
        unit: &'static str,
    },
    Errors {
        rate: f64,
        requests: usize,
        failures: Failures,
    },
    /// Without `ms`, failures reach the quantile or, without those too, requests that showed no
    /// output do.
    Latency {
        ms: Option<f64>,
        failures: Option<Failures>,
        attainment: f64,
        hidden_share: f64,
    },
}

keywords! {
    SloStatus, "status" {
        Met = "met",
        Missed = "missed",
        Unknown = "unknown",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SloResult {
    pub slo: Slo,
    pub class: Name,
    pub status: SloStatus,
    /// In `unit`. Null where failures reach the quantile, or nothing was measured.
    pub value: Option<f64>,
    /// In a prediction: a 90% interval of the value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval_ms: Option<[f64; 2]>,
    pub limit: f64,
    pub unit: &'static str,
    pub requests: usize,
    /// The share of requests within the limit.
    pub attainment: Option<f64>,
    pub reason: SloReason,
    /// An unknown result that must keep the whole from passing.
    #[serde(skip)]
    pub blocks_pass: bool,
}

impl SloResult {
    /// How many times its limit the figure is. It is over 1 where the SLO is missed.
    pub fn strain(&self) -> f64 {
        match self.value {
            Some(value) if self.slo.metric().is_none() => self.limit / value.max(1e-9),
            Some(value) => value / self.limit.max(1e-9),
            None if self.status == SloStatus::Missed => f64::INFINITY,
            None => 0.0,
        }
    }

    /// Whether chance would put the figure so far to its side of the limit less often than `level`.
    pub fn is_clear(&self, level: f64) -> bool {
        let (allowed, found) = match (self.slo.objective, self.attainment, self.value) {
            (Objective::Latency { quantile, .. }, Some(within), _) => {
                (1.0 - quantile, 1.0 - within)
            }
            (Objective::Errors(limit), _, Some(rate)) => (limit, rate),
            _ => return self.requests >= 100 * REQUESTS_IN_A_BURST,
        };
        let bursts = self.requests / REQUESTS_IN_A_BURST;
        let misses = found * bursts as f64;
        let chance = if self.status == SloStatus::Missed {
            binomial_tail(misses.floor() as usize, bursts, allowed)
        } else {
            1.0 - binomial_tail(misses.ceil() as usize + 1, bursts, allowed)
        };
        chance < level
    }

    pub fn has_too_few(&self) -> bool {
        self.requests == 0 || self.reason.requests_needed.is_some()
    }
}

/// Those of the `classes` that have no result on a latency.
pub fn without_latency_slo<'a>(
    classes: impl Iterator<Item = &'a Name>,
    results: &[SloResult],
) -> Vec<Name> {
    let of_latency = || {
        results
            .iter()
            .filter(|result| result.slo.limit_ms().is_some())
    };
    let has_limit = |class: &&Name| {
        of_latency().any(|result| result.class == **class || result.slo.pooled_as().is_some())
    };
    classes.filter(|class| !has_limit(class)).cloned().collect()
}

/// The requests that met the limit of every latency objective for their class.
#[derive(Clone, Debug, Serialize)]
pub struct Goodput {
    pub class: Name,
    pub attainment: f64,
    pub requests_per_second: f64,
}
