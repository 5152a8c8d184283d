//! What a pass may claim: that the data speak against a material loss in any class's tail.

use statrs::distribution::{ContinuousCDF, Normal};

use crate::analysis::caveat::{Caveat, Effect};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::cell::{Basis, Bound, Cell, Status};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    FALSE_PASSES, INTERVAL_Z, MATERIAL_LOSS, MIN_OBSERVATIONS, MIN_PAIRS, MOST_TRAFFIC_NEEDED,
    UNJUDGED_SHARE,
};
use crate::analysis::report::Headline;
use crate::units::share;

/// The requests that a class needs before a pass can speak for it.
fn requests_needed(runs_a_side: usize) -> usize {
    MIN_PAIRS.max(MIN_OBSERVATIONS.div_ceil(runs_a_side))
}

/// How much worse a tail may be, for all that a pass knows.
pub fn material_loss(cell: &Cell) -> f64 {
    cell.tolerance + MATERIAL_LOSS
}

fn is_beyond(cell: &Cell, ratio: f64, loss: f64) -> bool {
    cell.baseline_ms
        .is_some_and(|ms| cell.exceeds(ms, ms * ratio, loss))
}

/// Widens the bounds to those of a look that has only this share of the false passes.
pub fn allow_for_other_looks(cells: &mut [Cell], share_of_look: f64) {
    let z = -Normal::standard().inverse_cdf(FALSE_PASSES * share_of_look);
    for bound in cells.iter_mut().filter_map(|cell| cell.bound.as_mut()) {
        bound.at_most = bound.likely * (bound.at_most / bound.likely).powf(z / INTERVAL_Z);
    }
}

/// Marks the cells that stand in the way of a pass, each with the traffic that would settle it.
/// Over several pairs, a p95 whose bound supports a pass is no longer unknown for its few requests.
pub fn mark_suspects(cells: &mut [Cell], runs_a_side: usize, has_several_pairs: bool) {
    for cell in cells
        .iter_mut()
        .filter(|cell| !matches!(cell.status, Status::Regressed | Status::Improved))
    {
        if cell.requests < requests_needed(runs_a_side) {
            cell.bound = None;
        }
        let open = cell
            .bound
            .filter(|bound| is_beyond(cell, bound.at_most, material_loss(cell)));
        if open.is_some() && !cell.suspect {
            cell.reason = Basis::NotRuledOut;
        }
        if open.is_none()
            && cell.bound.is_some()
            && cell.reason == Basis::TooFew
            && has_several_pairs
        {
            cell.requests_needed = None;
            cell.settle(None, None);
        }
        if open.is_some() || cell.suspect {
            cell.suspect = true;
            cell.status = Status::Unknown;
            let for_class = requests_needed(runs_a_side) as f64 / cell.requests.max(1) as f64;
            let times = open
                .map_or(0.0, |bound| traffic_to_settle(cell, bound))
                .max(for_class);
            cell.traffic_needed = Some(times.ceil().clamp(2.0, MOST_TRAFFIC_NEEDED));
        }
    }
}

/// How many times the traffic would rule a loss out or confirm it. A margin shrinks with the square
/// root of the traffic.
fn traffic_to_settle(cell: &Cell, bound: Bound) -> f64 {
    let to_rule_out = (1.0 + material_loss(cell)) / bound.likely;
    let to_confirm = bound.likely / (1.0 + cell.tolerance);
    ((bound.at_most / bound.likely).ln() / to_rule_out.max(to_confirm).ln()).powi(2)
}

fn small_classes(cells: &[Cell], runs_a_side: usize) -> impl Iterator<Item = &Cell> {
    cells.iter().filter(move |cell| {
        cell.metric == Metric::ErrorRate && cell.requests < requests_needed(runs_a_side)
    })
}

/// The caveats for what the cells had too few requests, or too much noise, to show.
pub fn limits_of(cells: &[Cell], runs_a_side: usize) -> Vec<Caveat> {
    let all: usize = cells
        .iter()
        .filter(|cell| cell.metric == Metric::ErrorRate)
        .map(|cell| cell.requests)
        .sum();
    // A class that has regressed has been judged, however small it is.
    let has_regressed =
        |class| (cells.iter()).any(|cell| cell.class == class && cell.status == Status::Regressed);
    let classes: Vec<_> = small_classes(cells, runs_a_side)
        .filter(|cell| !has_regressed(cell.class.clone()))
        .map(|cell| (cell.class.clone(), cell.requests))
        .collect();
    let mut caveats = Vec::new();
    if !classes.is_empty() || all == 0 {
        let blocks = all == 0
            || share(
                classes.iter().map(|(_, requests)| requests).sum::<usize>(),
                all,
            ) > UNJUDGED_SHARE;
        let detail = CaveatDetail::SmallClasses {
            classes,
            needed: requests_needed(runs_a_side),
        };
        caveats.push(detail.with(if blocks { Effect::NoPass } else { Effect::Note }));
    }
    let unknown = || {
        cells
            .iter()
            .filter(|cell| cell.status == Status::Unknown && cell.requests >= MIN_PAIRS)
    };
    let thin = unknown()
        .filter(|cell| cell.requests_needed.is_some())
        .count();
    if thin > 0 {
        caveats.push(CaveatDetail::ThinCells(thin).note());
    }
    if cells.iter().any(|cell| cell.status == Status::Regressed) {
        return caveats;
    }
    let by_ratio = |a: &&Cell, b: &&Cell| {
        a.ratio
            .unwrap_or(f64::MAX)
            .total_cmp(&b.ratio.unwrap_or(f64::MAX))
    };
    let suspects = || cells.iter().filter(|cell| cell.suspect);
    let over = unknown().filter(|cell| {
        cell.looks_worse() && (cell.requests_needed.is_none() || cell.ratio > Some(2.0))
    });
    if let Some(worst) = suspects().max_by(by_ratio) {
        // A pass needs every suspect cell settled, so the advice is the most that any of them
        // needs.
        let traffic_needed = suspects()
            .filter_map(|cell| cell.traffic_needed)
            .reduce(f64::max);
        let cell = Cell {
            traffic_needed,
            ..worst.clone()
        };
        caveats.push(CaveatDetail::Unconfirmed(Box::new(cell)).no_pass());
    } else if let Some(worst) = over.max_by(by_ratio) {
        caveats.push(CaveatDetail::Unconfirmed(Box::new(worst.clone())).note());
    }
    if let Some(cell) = set_aside_as_drift(cells) {
        caveats.push(CaveatDetail::TakenAsDrift(Box::new(cell.clone())).note());
    }
    caveats
}

/// A tail that would stand in the way of a pass, had the candidate's runs not been a little slower
/// by chance.
fn set_aside_as_drift(cells: &[Cell]) -> Option<&Cell> {
    let counts = |cell: &&Cell| {
        let with_drift = cell.bound.map(|bound| bound.at_most * bound.from_drift);
        !cell.suspect && with_drift.is_some_and(|ratio| is_beyond(cell, ratio, material_loss(cell)))
    };
    cells
        .iter()
        .filter(counts)
        .max_by(|a, b| a.ratio.unwrap_or(0.0).total_cmp(&b.ratio.unwrap_or(0.0)))
}

pub fn pass_headline(cells: &[Cell], runs_a_side: usize) -> Headline {
    let bounded = cells
        .iter()
        .filter_map(|cell| Some((cell, cell.bound?.at_most)));
    // A ratio means nothing within the noise floor.
    let weight = |(cell, at_most): &(&Cell, f64)| {
        if is_beyond(cell, *at_most, 0.0) {
            *at_most
        } else {
            0.0
        }
    };
    let least_known = bounded.max_by(|a, b| weight(a).total_cmp(&weight(b)));
    let least_known = least_known.map(|(cell, at_most)| {
        let ratio = weight(&(cell, at_most)).max(1.0 + cell.tolerance);
        (Box::new(cell.clone()), ratio)
    });
    let claimed = least_known.as_ref().map_or(f64::MAX, |(_, ratio)| *ratio);
    let seems_worse = |cell: &Cell| {
        let as_measured = cell.bound.map(|bound| {
            (bound.at_most * bound.from_drift).max(cell.measured_ratio.unwrap_or(0.0))
        });
        as_measured.is_some_and(|ratio| is_beyond(cell, ratio, claimed - 1.0 + 0.005))
    };
    Headline::NoRegression {
        least_known,
        apart_from_chance: cells.iter().any(seems_worse),
        unjudged: small_classes(cells, runs_a_side)
            .map(|cell| cell.class.clone())
            .collect(),
    }
}
