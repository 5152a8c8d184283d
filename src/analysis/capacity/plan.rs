//! The result of a plan. As JSON it is a contract: fields are only ever added.

use serde::Serialize;

use super::choice::Offer;
use crate::analysis::caveat::Caveat;
use crate::analysis::finding::Finding;
use crate::analysis::metric::Metric;
use crate::analysis::prediction::Prediction;
use crate::analysis::slo::SloResult;
use crate::trace::Name;

#[derive(Clone, Debug)]
pub enum PlanHeadline {
    Fleet {
        /// Without the spares.
        replicas: u32,
        spares: u32,
        router: String,
        hourly_cost: Option<f64>,
        /// The SLO that gives way first with fewer replicas, as this fleet meets it.
        deciding: Option<SloResult>,
        /// All of each interval is within its limit.
        is_sure: bool,
        /// `None` without a real run.
        is_confirmed: Option<bool>,
    },
    /// Even a replica that is idle misses it.
    NoFleet(SloResult),
    Doubt(Finding),
}

/// One fleet under one router.
#[derive(Clone, Debug, Serialize)]
pub struct CurvePoint {
    pub router: String,
    pub replicas: u32,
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
    /// The fleet of which it was one replica.
    pub replicas: u32,
    pub class: Name,
    pub metric: Metric,
    pub quantile: f64,
    pub measured_ms: f64,
    pub predicted_ms: Option<f64>,
    pub interval_ms: Option<[f64; 2]>,
}

impl Confirmation {
    pub fn agrees(&self) -> bool {
        self.interval_ms.is_some_and(|[low, high]| (low..=high).contains(&self.measured_ms))
    }

    pub fn is_slower(&self) -> bool {
        self.interval_ms.is_none_or(|[_, high]| self.measured_ms > high)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub schema_version: u32,
    pub headline: PlanHeadline,
    /// What `compare` reads, with the verdict and the sizing.
    #[serde(flatten)]
    pub offer: Offer,
    pub trace: String,
    /// The multiple of the trace's sessions that was planned for, before headroom.
    pub load: f64,
    pub router: String,
    /// The part of the trace that the fleet is sized for, from its start.
    pub peak_s: [f64; 2],
    /// These three are of the fleet that is named, without its spares.
    pub predictions: Vec<Prediction>,
    pub slo_results: Vec<SloResult>,
    pub cached_share: Option<f64>,
    pub curves: Vec<CurvePoint>,
    pub hours: Vec<Hour>,
    pub confirmations: Vec<Confirmation>,
    pub caveats: Vec<Caveat>,
    /// Each SLO's metric and quantile, for charts.
    #[serde(skip)]
    pub objectives: Vec<(String, Metric, f64)>,
}
