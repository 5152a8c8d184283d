//! The rule for one pair of runs, which gives a cell for each class, metric and quantile. A max-T
//! permutation test confirms a change, and a block bootstrap gives its interval.

use rayon::prelude::*;

use super::pairing::Pairs;
use super::parts::Part;
use super::stalls::Pauses;
use crate::analysis::cell::{Basis, Bound, Cell, QUANTILES, TAIL};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    EXTREME, FALSE_ALARMS, GUARD, INTERVAL_Z, LARGE_EXCESS, MIN_PAIRS, OUTLIER, PAUSE_FALSE_ALARMS,
    STALL_GUARD_MS,
};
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

/// The cells of the latencies. `part` has one pair of runs.
pub fn judge(part: &Part, tolerances: &[Tolerance], alarm_share: f64) -> Vec<Cell> {
    let mut measured = Vec::new();
    for (class, pairs) in &part.pairings[0].classes {
        measured.extend(pairs.metrics(class).map(|metric| (class, pairs, metric)));
    }
    let pauses = Pauses::of(std::slice::from_ref(part));
    let evidence: Vec<Evidence> = measured
        .into_par_iter()
        .filter_map(|(class, pairs, metric)| {
            let sides = values(pairs, metric)?;
            Some(gather(class, metric, &pauses, &sides, tolerances))
        })
        .flatten_iter()
        .collect();
    let tallies: Vec<Votes> = evidence
        .iter()
        .flat_map(|evidence| evidence.slower.into_iter().flatten())
        .collect();
    let critical = permutation_test::critical_score(&tallies, FALSE_ALARMS * alarm_share);
    evidence
        .into_iter()
        .map(|evidence| weigh(evidence, critical))
        .collect()
}

fn gather(
    class: &Name,
    metric: Metric,
    pauses: &Pauses,
    [baseline, candidate]: &[Vec<f64>; 2],
    tolerances: &[Tolerance],
) -> [Evidence; 3] {
    let more_pauses = metric == Metric::Stall
        && pauses
            .events(Tolerance::of(tolerances, class, metric))
            .chance
            < PAUSE_FALSE_ALARMS;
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

fn bound_in((ratio, [_, high]): (f64, [f64; 2])) -> Bound {
    Bound {
        likely: ratio,
        at_most: high,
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
        let standard_error = (high / low).ln() / (2.0 * INTERVAL_Z);
        let by_test = (1.0 + cell.tolerance / 2.0) * (critical * standard_error).exp() - 1.0;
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
