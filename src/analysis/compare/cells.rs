//! The rule for one pair of runs, which gives a cell for each class, metric and quantile. A max-T
//! permutation test confirms a change, and a block bootstrap gives its interval.

use rayon::prelude::*;

use super::pairing::{Pairing, Pairs};
use super::{error_rate, stalls};
use crate::analysis::cell::{Basis, Bound, Cell, QUANTILES, TAIL};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{EXTREME, GUARD, LARGE_EXCESS, MIN_PAIRS, OUTLIER, STALL_GUARD_MS};
use crate::analysis::stats::interval::{self, Ranked};
use crate::analysis::stats::permutation_test::{self, Votes};
use crate::analysis::tolerance::Tolerance;
use crate::trace::Name;

/// Both sides' values of a metric, pair by pair. A failure has the slowest value seen on either
/// side.
fn values(pairs: &Pairs, metric: Metric) -> Option<[Vec<f64>; 2]> {
    let mut sides = [(); 2].map(|()| Vec::with_capacity(pairs.len()));
    pairs.iter().for_each(|pair| {
        if let Some((before, after)) = metric
            .ranking_failures(&pair.baseline)
            .zip(metric.ranking_failures(&pair.candidate))
        {
            sides[0].push(before);
            sides[1].push(after);
        }
    });
    let slowest = sides
        .iter()
        .flatten()
        .copied()
        .filter(|value| value.is_finite())
        .reduce(f64::max)?;
    sides
        .iter_mut()
        .flatten()
        .for_each(|value| *value = value.min(slowest));
    Some(sides)
}

struct Evidence {
    cell: Cell,
    slower: Option<[Votes; 2]>,
    faster: Option<[Votes; 2]>,
    more_pauses: bool,
}

pub fn judge(pairing: &Pairing, tolerances: &[Tolerance]) -> Vec<Cell> {
    let mut measured = Vec::new();
    for (class, pairs) in &pairing.classes {
        for metric in Metric::PAIRED {
            if metric != Metric::Task || pairs.have_tasks(class) {
                measured.push((class, pairs, metric));
            }
        }
    }
    let evidence: Vec<Evidence> = measured
        .into_par_iter()
        .filter_map(|(class, pairs, metric)| {
            let sides = values(pairs, metric)?;
            Some(gather(class, metric, pairs, &sides, tolerances))
        })
        .flatten_iter()
        .collect();
    let tallies: Vec<Votes> = evidence
        .iter()
        .flat_map(|evidence| evidence.slower.into_iter().flatten())
        .collect();
    let critical = permutation_test::critical_score(&tallies);
    let mut cells: Vec<Cell> = evidence
        .into_iter()
        .map(|evidence| weigh(evidence, critical))
        .collect();
    cells.extend(
        pairing.classes.iter().map(|(class, pairs)| {
            error_rate::judge(class, pairs, pairing.classes.len(), tolerances)
        }),
    );
    cells
}

fn gather(
    class: &Name,
    metric: Metric,
    pairs: &Pairs,
    [baseline, candidate]: &[Vec<f64>; 2],
    tolerances: &[Tolerance],
) -> [Evidence; 3] {
    let more_pauses = metric == Metric::Stall
        && stalls::pauses_more_often(pairs, Tolerance::of(tolerances, class, metric));
    let ranked_baseline = Ranked::new(baseline);
    let ranked_candidate = Ranked::new(candidate);
    let pairs = baseline.len();
    QUANTILES.map(|q| {
        let mut cell = Cell::new(
            class,
            metric,
            Some(q),
            [ranked_baseline.quantile(q), ranked_candidate.quantile(q)],
            pairs,
            tolerances,
        );
        let tested = pairs >= MIN_PAIRS;
        let allowance = 1.0 + cell.tolerance / 2.0;
        if pairs > 1 {
            cell.interval = interval::ratio_interval(&ranked_baseline, &ranked_candidate, q);
        }
        let [Some(before), Some(after)] = cell.values() else {
            unreachable!("a metric is gathered only if it has values")
        };
        if q == TAIL && metric != Metric::Stall {
            cell.bound = cell.ratio.zip(cell.interval).map(bound_in);
        }
        let beyond = |limit: f64| candidate.iter().filter(|value| **value > limit).count();
        let has_outliers = || {
            beyond(before * OUTLIER) >= 2.max(pairs / 50)
                || beyond((before * EXTREME).max(before + STALL_GUARD_MS)) >= 2
        };
        cell.suspect = match cell.requests_needed {
            None => cell.is_far_over(before, after, 1.0 + LARGE_EXCESS * cell.tolerance),
            Some(_) => cell.is_far_over(before, after, OUTLIER) && (q == 0.5 || has_outliers()),
        };
        let slower = tested.then(|| Votes::tally(baseline, candidate, allowance, q));
        let faster = (tested && cell.looks_better())
            .then(|| Votes::tally(candidate, baseline, allowance, q));
        Evidence {
            cell,
            slower,
            faster,
            more_pauses,
        }
    })
}

/// Turns a two-sided 95% interval into a one-sided 95% bound, by the ratio of their z-scores.
fn bound_in((ratio, [_, high]): (f64, [f64; 2])) -> Bound {
    Bound {
        likely: ratio,
        at_most: ratio * (high / ratio).max(1.0).powf(1.645 / 1.96),
        from_drift: 1.0,
    }
}

fn weigh(
    Evidence {
        mut cell,
        slower,
        faster,
        more_pauses,
    }: Evidence,
    critical: f64,
) -> Cell {
    let [Some(baseline), Some(candidate)] = cell.values() else {
        return cell;
    };
    let well_sampled = cell.requests_needed.is_none();
    let confirmation = |tallies: Option<[Votes; 2]>, fast, slow| match tallies {
        Some(tallies) if tallies.iter().any(|votes| votes.score() > critical) => {
            Some(Basis::PermutationTest)
        }
        _ if well_sampled && cell.is_far_over(fast, slow, GUARD) => Some(Basis::FarOver),
        _ => None,
    };
    let worse = confirmation(slower, baseline, candidate);
    let better = confirmation(faster, candidate, baseline);
    cell.settle(worse.or(more_pauses.then_some(Basis::MorePauses)), better);
    if slower.is_some()
        && let Some([low, high]) = cell.interval
    {
        // A 95% interval is 3.92 standard errors wide.
        let by_test =
            (1.0 + cell.tolerance / 2.0) * (critical * (high / low).ln() / 3.92).exp() - 1.0;
        let by_guard = if well_sampled && cell.metric != Metric::Stall {
            GUARD - 1.0
        } else {
            f64::INFINITY
        };
        let by_floor = interval::ratio(baseline, baseline + cell.metric.floor_ms()) - 1.0;
        cell.detectable = Some(by_test.min(by_guard).max(cell.tolerance).max(by_floor));
    }
    cell
}
