//! The result of a plan.

use serde::Serialize;

use super::configuration::Configuration;
use super::cost::Bill;
use super::pools::{Outlook, Pool};
use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::decide::Qualified;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{AGREEMENT, AGREEMENT_OVER_THE_LIMIT, SMALL_BESIDE_THE_LIMIT};
use crate::analysis::report::Prediction;
use crate::analysis::slo::SloResult;
use crate::fit::ServerModel;
use crate::trace::Name;

/// How a real run compares with its prediction. The worse news comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Agreement {
    Agrees,
    Faster,
    Slower,
}

#[derive(Clone, Debug)]
pub enum PlanHeadline {
    Fleet {
        pools: Vec<Pool>,
        /// The SLO that gives way first with fewer replicas, as this fleet meets it.
        deciding: Option<SloResult>,
        /// All of each interval is within its limit.
        is_sure: bool,
        /// `None` without a real run.
        real_run: Option<Agreement>,
        /// With the spares: the fleet if the requests that were refused in the trace were only
        /// retries.
        without_refused: Option<u64>,
    },
    /// Even an idle replica misses this SLO.
    NoFleet(SloResult),
    /// The real replica failed more requests than this SLO allows.
    Failing(SloResult),
    Caveat(CaveatDetail),
}

/// One fleet under one router.
#[derive(Clone, Debug, Serialize)]
pub struct CurvePoint {
    /// Set if the plan has several models.
    pub model: Option<Name>,
    pub router: String,
    /// In a split fleet, those that decode.
    pub replicas: u32,
    pub prefill_replicas: u32,
    pub meets_slos: bool,
    pub cached_share: Option<f64>,
    pub slos: Vec<SloResult>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Hour {
    pub start: String,
    pub requests: usize,
    /// Without the spares. Null if no number meets the SLOs.
    pub replicas: Option<u32>,
}

/// One figure of a real run of one replica's share, beside what the model had said of it.
#[derive(Clone, Debug, Serialize)]
pub struct Confirmation {
    pub run: String,
    /// The size of the fleet for which the run stood as one replica.
    pub replicas: u32,
    pub class: Name,
    pub metric: Metric,
    pub quantile: f64,
    pub measured_ms: f64,
    pub predicted_ms: Option<f64>,
    pub interval_ms: Option<[f64; 2]>,
    /// Of the tightest SLO on this class and metric.
    #[serde(skip)]
    pub limit_ms: Option<f64>,
    /// How much of that limit the model had the whole fleet use.
    #[serde(skip)]
    pub fleet_strain: f64,
}

impl Confirmation {
    /// The bound is fixed, since a worse fit has a wider interval and would agree more easily.
    pub fn agreement(&self) -> Agreement {
        let Some(predicted_ms) = self.predicted_ms else {
            return Agreement::Slower;
        };
        let small_ms = self
            .limit_ms
            .map_or(0.0, |ms| ms * SMALL_BESIDE_THE_LIMIT)
            .max(self.metric.floor_ms());
        let bound = if self.is_over_its_limit() {
            AGREEMENT_OVER_THE_LIMIT
        } else {
            AGREEMENT
        };
        // Even a small error matters if the fleet would miss its limit with it.
        let would_miss = self.fleet_strain * self.measured_ms > predicted_ms;
        let is_slower = self.measured_ms > predicted_ms + self.metric.floor_ms();
        if self.is_over_its_limit() && is_slower && would_miss {
            Agreement::Slower
        } else if (self.measured_ms - predicted_ms).abs() <= small_ms {
            Agreement::Agrees
        } else if self.measured_ms > predicted_ms * bound {
            Agreement::Slower
        } else if self.measured_ms * AGREEMENT < predicted_ms {
            Agreement::Faster
        } else {
            Agreement::Agrees
        }
    }

    /// Even a small error matters if it hides a miss.
    pub fn is_an_unforeseen_miss(&self) -> bool {
        self.is_over_its_limit() && self.predicted_ms <= self.limit_ms
    }

    pub fn is_over_its_limit(&self) -> bool {
        self.limit_ms.is_some_and(|ms| self.measured_ms > ms)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub schema_version: u32,
    pub headline: Qualified<PlanHeadline>,
    /// What `compare` reads, with the verdict and the sizing.
    #[serde(flatten)]
    pub configuration: Configuration,
    pub pools: Vec<Pool>,
    #[serde(flatten)]
    pub bill: Bill,
    pub outlooks: Vec<Outlook>,
    /// What was fitted, with the trace's name for each model. `model.json` has these.
    #[serde(skip)]
    pub models: Vec<(Option<Name>, ServerModel)>,
    /// The multiple of the trace's sessions that was planned for, before headroom.
    pub load: f64,
    /// How far the model's TTFT or TPOT, whichever is more, is off on its own runs.
    pub fit_error: Option<f64>,
    /// The part of the trace that the fleet is sized for, from its start.
    pub peak_s: [f64; 2],
    /// The same by the clock.
    pub peak_times: [String; 2],
    /// The predictions, `slo_results` and `cached_share` are those of the chosen fleet, without its
    /// spares.
    pub predictions: Vec<Prediction>,
    pub slo_results: Vec<SloResult>,
    pub cached_share: Option<f64>,
    pub curves: Vec<CurvePoint>,
    pub hours: Vec<Hour>,
    pub confirmations: Vec<Confirmation>,
    pub caveats: Vec<Caveat>,
}
