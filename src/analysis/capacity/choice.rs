//! Several sweeps side by side, and the cheapest that passes.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::cost::SAME_WORK;
use super::{Binding, Cost, Over, SCHEMA_VERSION, Sizing, Stop};
use crate::analysis::Verdict;
use crate::units::money;

/// Two sweeps of one server differ by about this much in the cost of a request.
const SAME_COST: f64 = 1.02;

/// What is read of a stored sweep.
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
}

#[derive(Clone, Debug, Serialize)]
pub struct Choice {
    pub schema_version: u32,
    pub verdict: Verdict,
    pub headline: String,
    /// Null in a tie.
    pub cheapest: Option<String>,
    /// The sweeps that cost the least, if several do.
    pub tied: Vec<String>,
    pub sweeps: Vec<Offer>,
}

impl Choice {
    pub fn of(sweeps: Vec<Offer>) -> Self {
        let (verdict, headline, mut tied) = match cheapest(&sweeps) {
            Ok((names, headline)) => (Verdict::Pass, headline, names),
            Err((verdict, headline)) => (verdict, headline, Vec::new()),
        };
        let cheapest = if tied.len() == 1 { tied.pop() } else { None };
        Self { schema_version: SCHEMA_VERSION, verdict, headline, cheapest, tied, sweeps }
    }
}

fn cheapest(sweeps: &[Offer]) -> Result<(Vec<String>, String), (Verdict, String)> {
    let undecided = |reason: String| Err((Verdict::Inconclusive, reason));
    for other in sweeps {
        let (first, name) = (&sweeps[0], &other.name);
        let differences = [
            ("traffic", other.trace_checksum != first.trace_checksum),
            ("SLOs", other.slos != first.slos),
            ("pacing", other.pacing != first.pacing),
        ];
        if let Some((what, _)) = differences.iter().find(|(_, differs)| *differs) {
            return undecided(format!(
                "{name} had other {what} than {}, so their costs do not compare",
                first.name
            ));
        }
    }
    let passing: Vec<&Offer> = sweeps.iter().filter(|offer| offer.max_passing.is_some()).collect();
    if let Some(unpriced) = passing.iter().find(|offer| offer.cost.cost_per_1000.is_none()) {
        return undecided(format!("{} has no price. Sweep it with --hourly-cost", unpriced.name));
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
        return Err((
            if all_failed { Verdict::Fail } else { Verdict::Inconclusive },
            "none passed at any level".into(),
        ));
    };
    let did_more = |other: &&&Offer| best.work_share < other.work_share.map(|share| share * SAME_WORK);
    if let Some(other) = passing.iter().find(did_more) {
        return undecided(format!(
            "{} was sent smaller requests than {}, so their costs do not compare",
            best.name, other.name
        ));
    }
    if best.verdict != Verdict::Pass {
        return undecided(format!("{} is the cheapest so far, but its sweep is unfinished", best.name));
    }
    let (fleet, per_1000) = price(best);
    let costs_the_same = |offer: &&&Offer| {
        let (own_fleet, own_per_1000) = price(offer);
        offer.verdict == Verdict::Pass && own_fleet == fleet && own_per_1000 <= per_1000 * SAME_COST
    };
    let names: Vec<String> = passing.iter().filter(costs_the_same).map(|offer| offer.name.clone()).collect();
    let fleet = fleet.map(|cost| format!("{} an hour for the peak, and ", money(cost))).unwrap_or_default();
    let is_open = |offer: &&Offer| {
        (offer.name != best.name || names.len() > 1)
            && (offer.lower_bound || offer.verdict == Verdict::Inconclusive)
    };
    let open =
        sweeps.iter().find(is_open).map(|offer| format!("; {} was not pushed to its limit", offer.name));
    let who = match names.as_slice() {
        [name] => format!("{name} is the cheapest that passes"),
        _ => format!("a tie between {}", names.join(" and ")),
    };
    Ok((names, format!("{who}: {fleet}{} per 1,000 requests{}", money(per_1000), open.unwrap_or_default())))
}
