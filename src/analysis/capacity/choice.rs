//! Several sweeps side by side, and the cheapest that passes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::cost::{Cost, Sizing};
use super::search::{Over, Stop};
use super::step::Binding;
use super::sweep::SCHEMA_VERSION;
use crate::analysis::caveat::Kind;
use crate::analysis::cell::TAIL;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{SAME_COST, SAME_WORK};
use crate::analysis::verdict::Verdict;

/// What is read of a stored sweep or plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub name: String,
    pub verdict: Verdict,
    pub over: Over,
    pub max_passing: Option<f64>,
    pub lower_bound: bool,
    pub stop_reason: Stop,
    pub requests_per_second: Option<f64>,
    pub binding: Option<Binding>,
    #[serde(flatten)]
    pub cost: Cost,
    pub sizing: Option<Sizing>,
    pub work_share: Option<f64>,
    pub trace_checksum: String,
    pub pacing: String,
    pub slos: BTreeSet<String>,
    /// It is a plan, whose fleet comes from a model.
    #[serde(default)]
    pub predicted: bool,
    /// Set by `compare`: for each latency, the p95 of the slowest class at the load that the cost is for.
    #[serde(skip_deserializing, skip_serializing_if = "BTreeMap::is_empty")]
    pub slowest_p95_ms: BTreeMap<Metric, f64>,
    #[serde(skip)]
    pub trace: String,
    #[serde(skip)]
    pub simulated: bool,
}

/// The rest of what is read of a stored sweep or plan. One has steps, and the other predictions.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StoredDetails {
    pub trace: String,
    caveats: Vec<StoredCaveat>,
    steps: Vec<StoredStep>,
    predictions: Vec<StoredPrediction>,
}

#[derive(Deserialize)]
struct StoredCaveat {
    /// A word, since a later release may have kinds that this one lacks.
    kind: String,
}

#[derive(Deserialize)]
struct StoredStep {
    level: f64,
    #[serde(default)]
    classes: Vec<StoredClass>,
}

#[derive(Deserialize)]
struct StoredClass {
    ttft_p95_ms: Option<f64>,
    tpot_p95_ms: Option<f64>,
    e2e_p95_ms: Option<f64>,
}

#[derive(Deserialize)]
struct StoredPrediction {
    metric: Metric,
    quantile: f64,
    ms: Option<f64>,
}

impl StoredDetails {
    pub fn is_simulated(&self) -> bool {
        self.caveats.iter().any(|caveat| caveat.kind == Kind::Simulated.to_string())
    }
    pub fn of_slowest_class(&self, level: Option<f64>) -> BTreeMap<Metric, f64> {
        let classes =
            self.steps.iter().filter(|step| Some(step.level) == level).flat_map(|step| &step.classes);
        let measured = classes.flat_map(|class| {
            [
                (Metric::Ttft, class.ttft_p95_ms),
                (Metric::Tpot, class.tpot_p95_ms),
                (Metric::E2e, class.e2e_p95_ms),
            ]
        });
        let tails =
            self.predictions.iter().filter(|prediction| prediction.quantile == TAIL && level.is_some());
        let all = measured.chain(tails.map(|prediction| (prediction.metric, prediction.ms)));
        let mut slowest = BTreeMap::new();
        for (metric, ms) in all.filter_map(|(metric, ms)| Some((metric, ms?))) {
            slowest.entry(metric).and_modify(|most: &mut f64| *most = most.max(ms)).or_insert(ms);
        }
        slowest
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Choice {
    pub schema_version: u32,
    pub verdict: Verdict,
    pub headline: ChoiceHeadline,
    /// Null in a tie.
    pub cheapest: Option<String>,
    /// The sweeps that cost the least, if several do.
    pub tied: Vec<String>,
    pub sweeps: Vec<Offer>,
}

#[derive(Clone, Debug)]
pub enum ChoiceHeadline {
    Cheapest { names: Vec<String>, fleet_cost: Option<f64>, cost_per_1000: f64, not_pushed: Option<String> },
    NonePassed { all_failed: bool },
    Unlike { name: String, what: &'static str, first: String },
    Unpriced(String),
    Lighter { name: String, than: String },
    Unfinished(String),
}

impl Choice {
    pub fn of(sweeps: Vec<Offer>) -> Self {
        let headline = cheapest(&sweeps);
        let (verdict, mut tied) = match &headline {
            ChoiceHeadline::Cheapest { names, .. } => (Verdict::Pass, names.clone()),
            ChoiceHeadline::NonePassed { all_failed: true } => (Verdict::Fail, Vec::new()),
            _ => (Verdict::Inconclusive, Vec::new()),
        };
        let cheapest = if tied.len() == 1 { tied.pop() } else { None };
        Self { schema_version: SCHEMA_VERSION, verdict, headline, cheapest, tied, sweeps }
    }
}

fn cheapest(sweeps: &[Offer]) -> ChoiceHeadline {
    for other in sweeps {
        let first = &sweeps[0];
        let name = &other.name;
        let differences = [
            ("traffic", other.trace_checksum != first.trace_checksum),
            ("SLOs", other.slos != first.slos),
            ("pacing", other.pacing != first.pacing),
        ];
        if let Some((what, _)) = differences.iter().find(|(_, differs)| *differs) {
            return ChoiceHeadline::Unlike { name: name.clone(), what, first: first.name.clone() };
        }
    }
    let passing: Vec<&Offer> = sweeps.iter().filter(|offer| offer.max_passing.is_some()).collect();
    if let Some(unpriced) = passing.iter().find(|offer| offer.cost.cost_per_1000.is_none()) {
        return ChoiceHeadline::Unpriced(unpriced.name.clone());
    }
    // Replicas come whole, so the fleet's cost decides wherever all were sized for the same need.
    let need = |offer: &Offer| {
        offer
            .sizing
            .as_ref()
            .map(|sizing| (sizing.peak_rate, sizing.headroom, sizing.spares, sizing.peak_to_peak))
    };
    let by_fleet = passing.iter().all(|offer| need(offer).is_some() && need(offer) == need(passing[0]));
    let price = |offer: &Offer| {
        let fleet = offer.sizing.as_ref().filter(|_| by_fleet).and_then(|sizing| sizing.hourly_cost);
        (fleet, offer.cost.cost_per_1000.unwrap_or(f64::MAX))
    };
    let Some(best) =
        passing.iter().min_by(|a, b| price(a).partial_cmp(&price(b)).unwrap_or(std::cmp::Ordering::Equal))
    else {
        let all_failed = sweeps.iter().all(|offer| offer.verdict == Verdict::Fail);
        return ChoiceHeadline::NonePassed { all_failed };
    };
    let did_more = |other: &&&Offer| best.work_share < other.work_share.map(|share| share * SAME_WORK);
    if let Some(other) = passing.iter().find(did_more) {
        return ChoiceHeadline::Lighter { name: best.name.clone(), than: other.name.clone() };
    }
    if best.verdict != Verdict::Pass {
        return ChoiceHeadline::Unfinished(best.name.clone());
    }
    let (fleet, per_1000) = price(best);
    let costs_the_same = |offer: &&&Offer| {
        let (own_fleet, own_per_1000) = price(offer);
        offer.verdict == Verdict::Pass && own_fleet == fleet && own_per_1000 <= per_1000 * SAME_COST
    };
    let names: Vec<String> = passing.iter().filter(costs_the_same).map(|offer| offer.name.clone()).collect();

    let is_open = |offer: &&Offer| {
        (offer.name != best.name || names.len() > 1)
            && (offer.lower_bound || offer.verdict == Verdict::Inconclusive)
    };
    let not_pushed = sweeps.iter().find(is_open).map(|offer| offer.name.clone());
    ChoiceHeadline::Cheapest { names, fleet_cost: fleet, cost_per_1000: per_1000, not_pushed }
}
