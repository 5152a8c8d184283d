//! The rule for several pairs of runs. Within one pair, drift between runs looks exactly like a
//! change in the server; only repeats tell the two apart.

use std::collections::BTreeMap;

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::error_rate;
use super::over_runs::{Evidence, OverRuns};
use super::pairing::Pairing;
use crate::analysis::cell::{Basis, Cell, Status};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{CLEAR_GAP, GUARD, RARE_STALLS_MS};
use crate::analysis::tolerance::Tolerance;
use crate::analysis::verdict::BySide;

/// Merges the cells of each pair of runs. `runs` is the number on each side.
pub fn combine(
    mut pairs: Vec<Vec<Cell>>,
    pairings: &[Pairing],
    runs: BySide<usize>,
    alarm_share: f64,
    tolerances: &[Tolerance],
) -> Vec<Cell> {
    if pairs.len() == 1 {
        return pairs.remove(0);
    }
    let mut by_metric: BTreeMap<_, BTreeMap<_, Vec<Cell>>> = BTreeMap::new();
    for cell in pairs.into_iter().flatten() {
        let by_quantile = by_metric
            .entry((cell.class.clone(), cell.metric))
            .or_default();
        by_quantile
            .entry(cell.quantile.map(f64::to_bits))
            .or_default()
            .push(cell);
    }
    let over_runs = OverRuns::new(pairings, runs, alarm_share);
    let runs_a_side = runs.baseline.min(runs.candidate);
    let mut merged = Vec::new();
    for ((class, metric), by_quantile) in by_metric {
        let evidence = match &over_runs {
            Some(over_runs) if metric != Metric::ErrorRate => over_runs.evidence(&class, metric),
            _ => None,
        };
        merged.extend(
            by_quantile
                .values()
                .map(|cells| merge(cells, evidence.as_ref(), runs_a_side, tolerances)),
        );
    }
    merged
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// A fault that strikes one run in three, such as a collapse, shows in no median. Nor does one that
/// strikes each run at another time. Neither may pass as a rare stall.
fn has_bad_runs(
    cell: &Cell,
    BySide {
        baseline,
        candidate,
    }: &BySide<Vec<f64>>,
    from_drift: f64,
) -> bool {
    let worst_before = baseline.iter().copied().fold(0.0, f64::max);
    let is_bad = |after: &f64| {
        cell.is_far_over(worst_before * from_drift, *after, GUARD)
            && (cell.quantile == Some(0.5) || after - worst_before > RARE_STALLS_MS)
    };
    let is_worse = |after: &f64| cell.is_far_over(worst_before * from_drift, *after, GUARD);
    candidate.iter().any(is_bad) || candidate.iter().all(is_worse) && cell.requests_needed.is_none()
}

fn merge(
    cells: &[Cell],
    evidence: Option<&Evidence>,
    runs_a_side: usize,
    tolerances: &[Tolerance],
) -> Cell {
    let first = &cells[0];
    let is_rate = cells[0].metric == Metric::ErrorRate;
    let mut runs: BySide<Vec<f64>> = BySide::default();
    for [baseline, candidate] in cells.iter().map(Cell::values) {
        runs.baseline.extend(baseline);
        runs.candidate.extend(candidate);
    }
    let requests = cells.iter().map(|cell| cell.requests).min().unwrap_or(0);
    let mut merged = Cell::new(
        &first.class,
        first.metric,
        first.quantile,
        [mean(&runs.baseline), mean(&runs.candidate)],
        requests,
        tolerances,
    );
    let weighed = evidence
        .zip(merged.quantile)
        .map(|(evidence, q)| evidence.weigh(&merged, q, &runs));
    let from_drift = weighed.as_ref().map_or(1.0, |weighed| weighed.from_drift);
    let confirmation = |status, fast: &[f64], slow: &[f64]| {
        let slowest_fast = fast.iter().copied().reduce(f64::max)? * from_drift;
        let fastest_slow = slow.iter().copied().reduce(f64::min)?;
        if in_most(cells, |cell| cell.status == status)
            && (is_rate || merged.exceeds(slowest_fast, fastest_slow, merged.tolerance / 2.0))
        {
            return Some(Basis::MostPairs);
        }
        let is_clear = !is_rate
            && runs_a_side >= 3
            && merged.requests_needed.is_none()
            && merged.is_far_over(slowest_fast, fastest_slow, CLEAR_GAP);
        is_clear.then_some(Basis::EveryRun)
    };
    let worse = confirmation(Status::Regressed, &runs.baseline, &runs.candidate);
    let better = confirmation(Status::Improved, &runs.candidate, &runs.baseline);
    merged.suspect = merged.looks_worse() && pairs_are_suspect(cells);
    let worse = worse.or_else(|| error_rate::confirm_over_repeats(cells));
    let worse = worse.or(weighed.as_ref().and_then(|weighed| weighed.confirmation));
    merged.settle(worse, better);
    let bounds = cells.iter().filter_map(|cell| cell.bound);
    merged.bound = bounds.max_by(|a, b| a.at_most.total_cmp(&b.at_most));
    if let Some(weighed) = weighed {
        let is_open = !matches!(merged.status, Status::Regressed | Status::Improved);
        merged.suspect =
            is_open && (weighed.is_suspect || has_bad_runs(&merged, &runs, from_drift));
        merged.bound = weighed.bound;
    }

    set_interval(&mut merged, cells);
    merged
}

fn in_most(cells: &[Cell], holds: impl Fn(&Cell) -> bool) -> bool {
    cells.iter().filter(|cell| holds(cell)).count() * 2 > cells.len()
}

/// Without evidence request by request, a cell stays suspect if most pairs suspect it, or if one
/// pair is far off.
fn pairs_are_suspect(cells: &[Cell]) -> bool {
    let is_bad = |cell: &Cell| cell.suspect || cell.status == Status::Regressed;
    let is_far_off = |cell: &Cell| {
        let [Some(before), Some(after)] = cell.values() else {
            return false;
        };
        if cell.metric == Metric::ErrorRate {
            cell.status == Status::Regressed
        } else {
            cell.is_far_over(before, after, 2.0)
        }
    };
    in_most(cells, is_bad) || cells.iter().any(|cell| is_bad(cell) && is_far_off(cell))
}

/// Sets Student's t interval over the changes in the pairs, and the smallest detectable change.
fn set_interval(merged: &mut Cell, cells: &[Cell]) {
    let is_rate = merged.metric == Metric::ErrorRate;
    // Changes are differences for a rate, and logarithms of ratios for a latency.
    let changes: Vec<f64> = cells
        .iter()
        .filter_map(|cell| {
            if is_rate {
                Some(cell.candidate_rate? - cell.baseline_rate?)
            } else {
                cell.ratio.map(f64::ln)
            }
        })
        .collect();
    let (Some(centre), freedom @ 1..) = (mean(&changes), changes.len().saturating_sub(1)) else {
        return;
    };
    let squares: f64 = changes.iter().map(|change| (change - centre).powi(2)).sum();
    let deviation = (squares / freedom as f64).sqrt();
    let t = StudentsT::new(0.0, 1.0, freedom as f64)
        .expect("there is a degree of freedom")
        .inverse_cdf(0.975);
    let margin = t * deviation / (changes.len() as f64).sqrt();
    let around = merged.ratio.map_or(centre, f64::ln);
    merged.interval = Some([around - margin, around + margin].map(|change| {
        if is_rate {
            change.clamp(-1.0, 1.0)
        } else {
            change.min(20.0).exp()
        }
    }));
    // The runs of the two sides must not overlap, so their scatter adds to what one pair can see.
    let in_each_pair: Vec<f64> = cells.iter().filter_map(|cell| cell.detectable).collect();
    merged.detectable = mean(&in_each_pair).map(|change| {
        if is_rate {
            change
        } else {
            change.max((1.0 + merged.tolerance / 2.0) * (1.2 * deviation).exp() - 1.0)
        }
    });
}
