//! The result that a sweep and a plan have in common: the load that one replica sustains, the fleet
//! that the traffic needs, and its price.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::cost::{Cost, Sizing};
use super::search::{Over, Stop};
use super::step::Bottleneck;
use crate::analysis::caveat::CaveatKind;
use crate::analysis::metric::Metric;
use crate::analysis::slo::Slo;
use crate::analysis::verdict::Verdict;

/// What was measured or modelled, and under which assumptions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subject {
    pub name: String,
    pub over: Over,
    /// Where the trace came from, or `synthetic` if there was none.
    #[serde(default)]
    pub trace: String,
    /// Identifies the traffic, so that `compare` can tell if two results used different traffic.
    pub trace_checksum: String,
    /// How the traffic was sent, in words. Results are comparable only if this is equal.
    pub pacing: String,
    /// The routing policy that the fleet was sized for. New results always have one. A stored sweep
    /// without one assumed that each conversation stays on one replica.
    #[serde(default)]
    pub router: Option<String>,
    /// Whether this is a plan, whose fleet comes from a model.
    #[serde(default)]
    pub predicted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    pub subject: Subject,
    pub verdict: Verdict,
    /// The kinds of caveat that the user overruled.
    #[serde(default)]
    pub accepted: Vec<CaveatKind>,
    pub slos: BTreeSet<String>,
    /// The highest level that passed with no failure below it.
    pub max_passing: Option<f64>,
    /// No level above `max_passing` failed, so the server may take more.
    pub lower_bound: bool,
    pub stop_reason: Stop,
    /// Successful requests a second at `max_passing`.
    pub requests_per_second: Option<f64>,
    /// The mean tokens per request at `max_passing`, divided by the mean of the whole traffic. It
    /// is the lower of the ratios for prompt and for output, and at most 1.
    pub work_share: Option<f64>,
    #[serde(rename = "binding")]
    pub bottleneck: Option<Bottleneck>,
    #[serde(flatten)]
    pub cost: Cost,
    pub sizing: Option<Sizing>,
    /// Set by `compare`: for each latency, the p95 of the slowest class at `max_passing`.
    #[serde(skip_deserializing, skip_serializing_if = "BTreeMap::is_empty")]
    pub slowest_p95_ms: BTreeMap<Metric, f64>,
    /// Set by `compare`: the same at the highest load that every sweep passed. Among plans alone, each
    /// has those of its fleet.
    #[serde(skip_deserializing, skip_serializing_if = "BTreeMap::is_empty")]
    pub equal_load_p95_ms: BTreeMap<Metric, f64>,
    /// Set by `compare`: the requests a second of each step, with its `slowest_p95_ms`.
    #[serde(skip)]
    pub by_load: Vec<(f64, BTreeMap<Metric, f64>)>,
    /// Set by `compare`: the labels and the published settings of a sweep's server.
    #[serde(skip_deserializing, skip_serializing_if = "BTreeMap::is_empty")]
    pub described_by: BTreeMap<String, String>,
    /// Set by `compare`: whether the result has the caveat that its server was a simulator.
    #[serde(skip)]
    pub simulated: bool,
}

impl Configuration {
    /// A configuration that has no load and no fleet yet.
    pub fn new(
        subject: Subject,
        slos: &[Slo],
        hourly_cost: Option<f64>,
        verdict: Verdict,
        accepted: &[CaveatKind],
    ) -> Self {
        Self {
            subject,
            verdict,
            accepted: accepted.into(),
            slos: slos.iter().map(Slo::to_string).collect(),
            max_passing: None,
            lower_bound: false,
            stop_reason: Stop::Converged,
            requests_per_second: None,
            work_share: None,
            bottleneck: None,
            cost: Cost {
                hourly_cost,
                ..Cost::default()
            },
            sizing: None,
            slowest_p95_ms: BTreeMap::new(),
            equal_load_p95_ms: BTreeMap::new(),
            by_load: Vec::new(),
            described_by: BTreeMap::new(),
            simulated: false,
        }
    }

    pub fn set_price(&mut self, hourly_cost: f64) {
        self.cost = self.cost.at_price(hourly_cost, self.requests_per_second);
        if let Some(sizing) = &mut self.sizing {
            sizing.hourly_cost = Some(hourly_cost * sizing.replicas as f64);
        }
    }

    /// Interpolates between the steps around `rate`. Below the lowest step, that step stands in.
    pub(super) fn p95_ms_at(&self, rate: f64) -> BTreeMap<Metric, f64> {
        let above = self.by_load.iter().position(|(own, _)| *own >= rate);
        let Some(above) = above else {
            return self.slowest_p95_ms.clone();
        };
        let (high_rate, high) = &self.by_load[above];
        let (low_rate, low) = &self.by_load[above.saturating_sub(1)];
        let way = if above == 0 {
            1.0
        } else {
            (rate - low_rate) / (high_rate - low_rate)
        };
        let between = |(metric, high_ms): (&Metric, &f64)| {
            let low_ms = low.get(metric).unwrap_or(high_ms);
            (*metric, low_ms.powf(1.0 - way) * high_ms.powf(way))
        };
        high.iter().map(between).collect()
    }

    /// Whether both have the same SLOs. The texts are parsed, because one SLO can be written in
    /// several ways.
    pub fn has_the_slos_of(&self, other: &Self) -> bool {
        let is_among = |text: &String, others: &BTreeSet<String>| {
            let mut parsed = others.iter().filter_map(|other| Slo::parse(other).ok());
            others.contains(text)
                || Slo::parse(text).is_ok_and(|slo| parsed.any(|other| slo.means_the_same(&other)))
        };
        self.slos.iter().all(|slo| is_among(slo, &other.slos))
            && other.slos.iter().all(|slo| is_among(slo, &self.slos))
    }
}
