//! The error-rate cell: McNemar's exact test on the requests that failed on one side only.

use super::pairing::Pairs;
use crate::analysis::cell::{Basis, Cell};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{ERROR_FALSE_ALARMS, MIN_PAIRS, SUSPECT_RISE};
use crate::analysis::stats::quantile::binomial_tail;
use crate::analysis::tolerance::Tolerance;
use crate::trace::Name;
use crate::units::share;

pub fn judge(class: &Name, pairs: &Pairs, classes: usize, tolerances: &[Tolerance]) -> Cell {
    let [[_, broke], [mended, both]] = pairs.by_failure;
    let rates = [both + mended, both + broke]
        .map(|failed| (pairs.len() > 0).then(|| share(failed, pairs.len())));
    let mut cell = Cell::new(
        class,
        Metric::ErrorRate,
        None,
        rates,
        pairs.len(),
        tolerances,
    );
    let level = ERROR_FALSE_ALARMS / classes as f64;
    let confirmed = |more, fewer| {
        (pairs.len() >= MIN_PAIRS && binomial_tail(more, more + fewer, 0.5) < level)
            .then_some(Basis::McNemar)
    };
    if pairs.len() > 0 {
        let rise = share(broke, pairs.len()) - share(mended, pairs.len());
        // One is added to each count, as Agresti and Min do, so that no failures give no false
        // certainty.
        let margin = 1.96 * ((broke + mended + 1) as f64).sqrt() / (pairs.len() + 2) as f64;
        cell.interval = Some([(rise - margin).max(-1.0), (rise + margin).min(1.0)]);
        let is_unlikely =
            rise > cell.tolerance && binomial_tail(broke, broke + mended, 0.5) < ERROR_FALSE_ALARMS;
        cell.suspect = is_unlikely || rise > cell.tolerance + SUSPECT_RISE;
        cell.one_sided_failures = [mended, broke];
        let needed = (-level.log2())
            .ceil()
            .max(3.0 * (2.0 * mended as f64).sqrt());
        cell.detectable =
            (pairs.len() >= MIN_PAIRS).then(|| (needed / pairs.len() as f64).max(cell.tolerance));
    }
    cell.settle(confirmed(broke, mended), confirmed(mended, broke));
    cell
}

/// A few new failures in each of several pairs add up, though no pair shows enough alone.
pub fn confirm_over_repeats(cells: &[Cell]) -> Option<Basis> {
    let [mended, broke] = [0, 1].map(|side| {
        cells
            .iter()
            .map(|cell| cell.one_sided_failures[side])
            .sum::<usize>()
    });
    let in_most = cells
        .iter()
        .filter(|cell| cell.requests >= MIN_PAIRS && cell.past_tolerance().0)
        .count()
        * 2
        > cells.len();
    (in_most && binomial_tail(broke, broke + mended, 0.5) < ERROR_FALSE_ALARMS / 10.0)
        .then_some(Basis::McNemarOverPairs)
}
