//! The rule for several pairs of runs. Within one pair, drift between runs looks exactly like a change
//! in the server; only repeats tell the two apart.

use std::collections::BTreeMap;

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::error_rate;
use crate::analysis::cell::{Basis, Cell, Status};
use crate::analysis::metric::Metric;
use crate::analysis::policy::CLEAR_GAP;
use crate::analysis::tolerance::Tolerance;

/// Merges the cells of each pair of runs. `runs_a_side` is the number on the side with fewer.
pub fn combine(mut pairs: Vec<Vec<Cell>>, runs_a_side: usize, tolerances: &[Tolerance]) -> Vec<Cell> {
    if pairs.len() == 1 {
        return pairs.remove(0);
    }
    let mut same_cells: BTreeMap<_, Vec<Cell>> = BTreeMap::new();
    for cell in pairs.into_iter().flatten() {
        same_cells
            .entry((cell.class.clone(), cell.metric, cell.quantile.map(f64::to_bits)))
            .or_default()
            .push(cell);
    }
    same_cells.values().map(|cells| merge(cells, runs_a_side, tolerances)).collect()
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

fn merge(cells: &[Cell], runs_a_side: usize, tolerances: &[Tolerance]) -> Cell {
    let first = &cells[0];
    let is_rate = cells[0].metric == Metric::ErrorRate;
    let [baseline, candidate] =
        [0, 1].map(|side| cells.iter().filter_map(|cell| cell.values()[side]).collect::<Vec<f64>>());
    let requests = cells.iter().map(|cell| cell.requests).min().unwrap_or(0);
    let mut merged = Cell::new(
        &first.class,
        first.metric,
        first.quantile,
        [mean(&baseline), mean(&candidate)],
        requests,
        tolerances,
    );
    let in_most =
        |holds: &dyn Fn(&Cell) -> bool| cells.iter().filter(|cell| holds(cell)).count() * 2 > cells.len();
    let confirmation = |status, fast: &[f64], slow: &[f64]| {
        let slowest_fast = fast.iter().copied().reduce(f64::max)?;
        let fastest_slow = slow.iter().copied().reduce(f64::min)?;
        if in_most(&|cell| cell.status == status)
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
    let worse = confirmation(Status::Regressed, &baseline, &candidate);
    let better = confirmation(Status::Improved, &candidate, &baseline);

    // A fault that strikes one run in three, such as a crash, shows in no majority. The mean still
    // shows it, and must not pass as noise. Nor must one that most pairs show, though the runs overlap.
    let is_bad = |cell: &Cell| cell.suspect || cell.status == Status::Regressed;
    let is_far_off = |cell: &Cell| match cell.values() {
        [Some(before), Some(after)] => {
            is_rate && cell.status == Status::Regressed || !is_rate && cell.is_far_over(before, after, 2.0)
        }
        _ => false,
    };
    merged.suspect = merged.past_tolerance().0
        && (in_most(&is_bad) || cells.iter().any(|cell| is_bad(cell) && is_far_off(cell)));
    let worse = worse.or_else(|| error_rate::confirm_over_repeats(cells));
    merged.settle(worse, better);

    // Changes are differences for a rate, and logarithms of ratios for a latency.
    let changes: Vec<f64> = cells
        .iter()
        .filter_map(|cell| {
            if is_rate { Some(cell.candidate_rate? - cell.baseline_rate?) } else { cell.ratio.map(f64::ln) }
        })
        .collect();
    if let (Some(centre), freedom @ 1..) = (mean(&changes), changes.len().saturating_sub(1)) {
        let deviation =
            (changes.iter().map(|change| (change - centre).powi(2)).sum::<f64>() / freedom as f64).sqrt();
        let t = StudentsT::new(0.0, 1.0, freedom as f64)
            .expect("there is a degree of freedom")
            .inverse_cdf(0.975);
        let margin = t * deviation / (changes.len() as f64).sqrt();
        let around = merged.ratio.map_or(centre, f64::ln);
        merged.interval = Some(
            [around - margin, around + margin]
                .map(|change| if is_rate { change.clamp(-1.0, 1.0) } else { change.min(20.0).exp() }),
        );
        // The runs of the two sides must part, so their scatter adds to what one pair can see.
        let in_one_pair = mean(&cells.iter().filter_map(|cell| cell.detectable).collect::<Vec<_>>());
        merged.detectable = in_one_pair.map(|change| {
            if is_rate {
                change
            } else {
                change.max((1.0 + merged.tolerance / 2.0) * (1.2 * deviation).exp() - 1.0)
            }
        });
    }
    merged
}
