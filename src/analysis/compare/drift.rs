//! Whether a slightly slower run explains a regression in one pair. Near saturation a queue makes
//! much of a few percent.

use super::pairing::{Pair, Pairing};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::cell::Cell;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    DRIFT_IN_A_BACKLOG, DRIFT_IN_A_BATCH, MIN_PAIRS, REAL_SHIFT, RUN_TO_RUN, UNDISTURBED,
};
use crate::analysis::stats::quantile;

/// Each side's value for a request that met no queue.
fn undisturbed<'a>(pairs: impl Iterator<Item = Pair<'a>>, metric: Metric) -> Option<[f64; 2]> {
    let (mut before, mut after): (Vec<f64>, Vec<f64>) = pairs
        .filter_map(|pair| metric.of(&pair.baseline).zip(metric.of(&pair.candidate)))
        .unzip();
    if before.len() < MIN_PAIRS {
        return None;
    }
    Some([
        quantile::of_unsorted(&mut before, UNDISTURBED)?,
        quantile::of_unsorted(&mut after, UNDISTURBED)?,
    ])
}

/// The longest time in which the candidate always had a request that waited for its first output.
fn longest_backlog_ms<'a>(pairs: impl Iterator<Item = Pair<'a>>) -> f64 {
    let wait = |Pair { candidate, .. }| {
        Some((
            candidate.arrival.0,
            candidate.arrival.0 + candidate.ttft_us.or(candidate.e2e_us)?,
        ))
    };
    let mut waits: Vec<(i64, i64)> = pairs.filter_map(wait).collect();
    waits.sort_unstable();
    let (mut since_us, mut until_us) = (0, i64::MIN);
    let mut longest_us = 0;
    for (start_us, end_us) in waits {
        if start_us > until_us {
            since_us = start_us;
        }
        until_us = until_us.max(end_us);
        longest_us = longest_us.max(until_us - since_us);
    }
    longest_us as f64 / 1e3
}

/// Gives a caveat about the `worst` cell if drift explains all that have `regressed`.
pub fn could_explain(pairing: &Pairing, regressed: &[&Cell], worst: &Cell) -> Option<CaveatDetail> {
    let pairs = || pairing.pairs();
    let [before, after] =
        undisturbed(pairs(), Metric::Tpot).or_else(|| undisturbed(pairs(), Metric::E2e))?;
    let slowness = after / before - 1.0;
    if !RUN_TO_RUN.contains(&slowness) {
        return None;
    }
    let most_added_ms = DRIFT_IN_A_BACKLOG * slowness * longest_backlog_ms(pairs());

    let is_explained = |cell: &&Cell| {
        let (Some(before_ms), Some(after_ms)) = (cell.baseline_ms, cell.candidate_ms) else {
            return false;
        };
        if matches!(cell.metric, Metric::Tpot | Metric::Stall) {
            return after_ms <= before_ms * (1.0 + DRIFT_IN_A_BATCH * slowness);
        }
        // If even the quickest requests are slower by more than a backlog explains, the server has
        // changed.
        let quickest = undisturbed(pairing.classes[&cell.class].iter(), cell.metric);
        let has_shifted = |[before, after]: [f64; 2]| {
            after > before * REAL_SHIFT + cell.metric.floor_ms().max(most_added_ms / 2.0)
        };
        after_ms <= before_ms * (1.0 + slowness) + most_added_ms
            && !quickest.is_some_and(has_shifted)
    };
    regressed
        .iter()
        .all(is_explained)
        .then(|| CaveatDetail::MayBeDrift {
            cell: Box::new(worst.clone()),
            slowness,
        })
}
