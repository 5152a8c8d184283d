//! Several sweeps side by side, and the cheapest that passes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::configuration::Configuration;
use super::cost::Cost;
use super::sweep::SCHEMA_VERSION;
use crate::analysis::caveat::{Caveat, CaveatKind};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::cell::TAIL;
use crate::analysis::decide::{Answer, Failure, Qualified, decide};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{SAME_COST, SAME_WORK};
use crate::analysis::verdict::Verdict;

/// The rest of what is read of a stored sweep or plan. One has steps, and the other predictions.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StoredDetails {
    caveats: Vec<StoredCaveat>,
    steps: Vec<StoredStep>,
    predictions: Vec<StoredPrediction>,
    labels: BTreeMap<String, String>,
    settings: BTreeMap<String, f64>,
}

#[derive(Deserialize)]
struct StoredCaveat {
    /// The kind is a string, since a later release may have kinds that this one lacks.
    kind: String,
}

#[derive(Deserialize)]
struct StoredStep {
    level: f64,
    requests_per_second: Option<f64>,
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
    /// Fills in the fields of a stored configuration that only `compare` shows.
    pub fn complete(&self, configuration: &mut Configuration) {
        configuration.simulated = self
            .caveats
            .iter()
            .any(|caveat| caveat.kind == CaveatKind::Simulated.to_string());
        configuration.slowest_p95_ms = self.of_slowest_class(configuration.max_passing);
        let passed =
            (self.steps.iter()).filter(|step| Some(step.level) <= configuration.max_passing);
        configuration.by_load = passed
            .filter_map(|step| {
                Some((
                    step.requests_per_second?,
                    self.of_slowest_class(Some(step.level)),
                ))
            })
            .collect();
        let settings =
            (self.settings.iter()).map(|(name, value)| (name.clone(), value.to_string()));
        configuration.described_by = settings.chain(self.labels.clone()).collect();
        // A result without these fields has the cost at full load in place of the fleet's.
        let cost = &configuration.cost;
        if cost.cost_per_1000_at_full_load.is_none() && cost.replica_hours.is_none() {
            let Cost {
                hourly_cost,
                cost_per_1000,
                ..
            } = configuration.cost;
            configuration.cost = Cost {
                hourly_cost,
                cost_per_1000_at_full_load: cost_per_1000,
                ..Cost::default()
            };
        }
    }

    fn of_slowest_class(&self, level: Option<f64>) -> BTreeMap<Metric, f64> {
        let classes = self
            .steps
            .iter()
            .filter(|step| Some(step.level) == level)
            .flat_map(|step| &step.classes);
        let measured = classes.flat_map(|class| {
            [
                (Metric::Ttft, class.ttft_p95_ms),
                (Metric::Tpot, class.tpot_p95_ms),
                (Metric::E2e, class.e2e_p95_ms),
            ]
        });
        let tails = self
            .predictions
            .iter()
            .filter(|prediction| prediction.quantile == TAIL && level.is_some());
        let all = measured.chain(tails.map(|prediction| (prediction.metric, prediction.ms)));
        let mut slowest = BTreeMap::new();
        for (metric, ms) in all.filter_map(|(metric, ms)| Some((metric, ms?))) {
            slowest
                .entry(metric)
                .and_modify(|most: &mut f64| *most = most.max(ms))
                .or_insert(ms);
        }
        slowest
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Choice {
    pub schema_version: u32,
    pub verdict: Verdict,
    pub headline: Qualified<ChoiceHeadline>,
    /// Null in a tie.
    pub cheapest: Option<String>,
    /// The sweeps that cost the least, if several do.
    pub tied: Vec<String>,
    /// The requests a second at which the latencies of the sweeps are compared.
    pub equal_load: Option<f64>,
    pub sweeps: Vec<Configuration>,
    pub caveats: Vec<Caveat>,
}

#[derive(Clone, Debug)]
pub enum ChoiceHeadline {
    Cheapest {
        names: Vec<String>,
        fleet_cost: Option<f64>,
        cost: Cost,
        not_pushed: Option<String>,
    },
    NonePassed,
    Caveat(CaveatDetail),
}

impl Choice {
    pub fn is_among_cheapest(&self, configuration: &Configuration) -> bool {
        self.cheapest.as_ref() == Some(&configuration.subject.name)
            || self.tied.contains(&configuration.subject.name)
    }
    /// Whether a sweep has no step as low as the equal load, so that its latencies there are lower
    /// than those given.
    pub fn began_above_equal_load(&self, configuration: &Configuration) -> bool {
        let lowest = configuration.by_load.first().map(|(rate, _)| *rate);
        lowest
            .zip(self.equal_load)
            .is_some_and(|(lowest, equal)| lowest > equal * SAME_COST)
    }

    /// The labels and settings of a configuration that not all of them share.
    pub fn differences_of(&self, configuration: &Configuration) -> Vec<String> {
        let is_shared = |name, value| {
            (self.sweeps.iter()).all(|other| other.described_by.get(name) == Some(value))
        };
        let own =
            (configuration.described_by.iter()).filter(|(name, value)| !is_shared(*name, *value));
        own.map(|(name, value)| format!("{name}={value}")).collect()
    }

    pub fn of(mut sweeps: Vec<Configuration>, accepted: &[CaveatKind]) -> Self {
        // At its own highest load the strongest server would look the slowest.
        let highest_rates = sweeps
            .iter()
            .filter_map(|sweep| Some(sweep.by_load.last()?.0));
        let equal_load = highest_rates.reduce(f64::min);
        for sweep in &mut sweeps {
            // A plan knows only the latencies of its fleet, under another load than the sweeps'.
            if equal_load.is_none() || !sweep.by_load.is_empty() {
                sweep.equal_load_p95_ms = sweep.p95_ms_at(equal_load.unwrap_or(0.0));
            }
        }
        let passing: Vec<&Configuration> = sweeps
            .iter()
            .filter(|configuration| configuration.max_passing.is_some())
            .collect();
        let are_fleets_comparable = passing.iter().all(|configuration| {
            configuration.sizing.is_some() && has_same_need(configuration, passing[0])
        });
        let price = if are_fleets_comparable {
            Price::of_fleet
        } else {
            Price::of_replica
        };
        let best = passing.iter().min_by(|a, b| {
            price(a)
                .partial_cmp(&price(b))
                .unwrap_or(std::cmp::Ordering::Equal)
        });
        let mut failures = Vec::new();
        let mut caveats = differences(&sweeps, &passing);
        match best {
            Some(best) => caveats.extend(caveat_about(best, &passing)),
            None if sweeps
                .iter()
                .all(|configuration| configuration.verdict == Verdict::Fail) =>
            {
                failures.push(Failure::plain())
            }
            None => caveats.push(CaveatDetail::NoLevelPassed.no_pass()),
        }
        let mut decision = decide(failures, caveats, accepted);
        let overruled = &mut decision.conditions.accepted;
        overruled.extend(
            passing
                .iter()
                .flat_map(|configuration| &configuration.accepted),
        );
        overruled.sort();
        overruled.dedup();

        let verdict = decision.verdict();
        let mut tied = Vec::new();
        let answer = match (decision.answer, best) {
            (Answer::Pass, Some(best)) => {
                tied = tied_with(best, &passing, price);
                ChoiceHeadline::Cheapest {
                    names: tied.clone(),
                    fleet_cost: price(best).fleet,
                    cost: best.cost,
                    not_pushed: not_pushed(&sweeps, best, &tied),
                }
            }
            (Answer::Withheld(detail), _) if detail != CaveatDetail::NoLevelPassed => {
                ChoiceHeadline::Caveat(detail)
            }
            _ => ChoiceHeadline::NonePassed,
        };
        let cheapest = if tied.len() == 1 { tied.pop() } else { None };
        let headline = Qualified {
            answer,
            conditions: decision.conditions,
        };
        Self {
            schema_version: SCHEMA_VERSION,
            verdict,
            headline,
            cheapest,
            tied,
            equal_load,
            sweeps,
            caveats: decision.caveats,
        }
    }
}

/// Prices compare field by field. Replicas come whole, so the fleet's cost decides first, and then
/// the room that the fleet has left.
#[derive(PartialEq, PartialOrd)]
struct Price {
    fleet: Option<f64>,
    at_full_load: f64,
}

impl Price {
    fn of_fleet(configuration: &Configuration) -> Self {
        let sizing = configuration.sizing.as_ref();
        Self {
            fleet: sizing.and_then(|sizing| sizing.hourly_cost),
            ..Self::of_replica(configuration)
        }
    }

    fn of_replica(configuration: &Configuration) -> Self {
        let at_full_load = configuration.cost.cost_per_1000_at_full_load;
        Self {
            fleet: None,
            at_full_load: at_full_load.unwrap_or(f64::MAX),
        }
    }
}

/// The names of the configurations that cost the same as `best`, which is among them.
fn tied_with(
    best: &Configuration,
    passing: &[&Configuration],
    price: impl Fn(&Configuration) -> Price,
) -> Vec<String> {
    let lowest = price(best);
    let mut names = Vec::new();
    for configuration in passing {
        let Price {
            fleet,
            at_full_load,
        } = price(configuration);
        if configuration.verdict == best.verdict
            && fleet == lowest.fleet
            && at_full_load <= lowest.at_full_load * SAME_COST
        {
            names.push(configuration.subject.name.clone());
        }
    }
    names
}

/// A rival whose limit was not found, so that it may be cheaper than it seems.
fn not_pushed(sweeps: &[Configuration], best: &Configuration, tied: &[String]) -> Option<String> {
    let rival = sweeps.iter().find(|configuration| {
        (configuration.subject.name != best.subject.name || tied.len() > 1)
            && (configuration.lower_bound || configuration.verdict == Verdict::Inconclusive)
    })?;
    Some(rival.subject.name.clone())
}

/// Whether both fleets were sized for the same peak, headroom and spares, or neither was sized.
fn has_same_need(configuration: &Configuration, other: &Configuration) -> bool {
    match (&configuration.sizing, &other.sizing) {
        (Some(sizing), Some(other)) => {
            sizing.peak_rate.max(other.peak_rate)
                <= sizing.peak_rate.min(other.peak_rate) * SAME_COST
                && (sizing.headroom, sizing.spares, sizing.peak_to_peak)
                    == (other.headroom, other.spares, other.peak_to_peak)
        }
        (sizing, other) => sizing.is_none() && other.is_none(),
    }
}

fn differences(sweeps: &[Configuration], passing: &[&Configuration]) -> Vec<Caveat> {
    let unlike = |other: &Configuration, what, first: &Configuration| {
        CaveatDetail::Unlike {
            name: other.subject.name.clone(),
            what,
            first: first.subject.name.clone(),
        }
        .no_verdict()
    };
    let mut caveats = Vec::new();
    for other in sweeps {
        let first = &sweeps[0];
        let differences = [
            (
                "traffic",
                other.subject.trace_checksum != first.subject.trace_checksum,
            ),
            ("SLOs", !other.has_the_slos_of(first)),
            ("pacing", other.subject.pacing != first.subject.pacing),
            (
                "assumptions about the router",
                other.subject.router.is_some() != first.subject.router.is_some(),
            ),
        ];
        if let Some((what, _)) = differences.into_iter().find(|(_, differs)| *differs) {
            caveats.push(unlike(other, what, first));
        }
    }
    if caveats.is_empty() {
        let for_other_need = passing
            .iter()
            .filter(|other| !has_same_need(other, passing[0]));
        caveats.extend(
            for_other_need.map(|other| unlike(other, "load, headroom or spares", passing[0])),
        );
    }
    let unpriced = passing
        .iter()
        .filter(|configuration| configuration.cost.cost_per_1000_at_full_load.is_none());
    caveats.extend(unpriced.map(|configuration| {
        CaveatDetail::Unpriced(configuration.subject.name.clone()).no_verdict()
    }));
    caveats
}

fn caveat_about(best: &Configuration, passing: &[&Configuration]) -> Option<Caveat> {
    let name = best.subject.name.clone();
    let did_more =
        |other: &&&Configuration| best.work_share < other.work_share.map(|share| share * SAME_WORK);
    match passing.iter().find(did_more) {
        Some(other) => Some(
            CaveatDetail::Lighter {
                name,
                than: other.subject.name.clone(),
            }
            .no_pass(),
        ),
        None => {
            (best.verdict != Verdict::Pass).then(|| CaveatDetail::UnfinishedSweep(name).no_pass())
        }
    }
}
