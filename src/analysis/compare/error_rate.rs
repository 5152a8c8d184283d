//! The error-rate cell: McNemar's exact test on the requests that failed on one side only.

use super::pairing::Pairs;
use crate::analysis::cell::{Basis, Cell};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{ERROR_FALSE_ALARMS, MIN_PAIRS, SUSPECT_RISE};
use crate::analysis::stats::quantile::binomial_tail;
use crate::analysis::tolerance::Tolerance;
use crate::analysis::verdict::BySide;
use crate::trace::Name;
use crate::units::share;

pub fn judge(class: &Name, pairs: &Pairs, classes: usize, tolerances: &[Tolerance]) -> Cell {
    let BySide {
        baseline: fixed,
        candidate: broke,
    } = pairs.one_sided_failures;
    let both = pairs.failures_on_both;
    let rates = [both + fixed, both + broke]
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
        let rise = share(broke, pairs.len()) - share(fixed, pairs.len());
        // One is added to each count, as Agresti and Min do, so that no failures give no false
        // certainty.
        let margin = 1.96 * ((broke + fixed + 1) as f64).sqrt() / (pairs.len() + 2) as f64;
        cell.interval = Some([(rise - margin).max(-1.0), (rise + margin).min(1.0)]);
        let is_unlikely =
            rise > cell.tolerance && binomial_tail(broke, broke + fixed, 0.5) < ERROR_FALSE_ALARMS;
        cell.suspect = is_unlikely || rise > cell.tolerance + SUSPECT_RISE;
        cell.one_sided_failures = pairs.one_sided_failures;
        let needed = (-level.log2())
            .ceil()
            .max(3.0 * (2.0 * fixed as f64).sqrt());
        cell.detectable =
            (pairs.len() >= MIN_PAIRS).then(|| (needed / pairs.len() as f64).max(cell.tolerance));
    }
    cell.settle(confirmed(broke, fixed), confirmed(fixed, broke));
    cell
}

/// A few new failures in each of several pairs add up, though no pair shows enough alone.
pub fn confirm_over_repeats(cells: &[Cell]) -> Option<Basis> {
    let BySide {
        baseline: fixed,
        candidate: broke,
    } = BySide::from_fn(|side| {
        cells
            .iter()
            .map(|cell| cell.one_sided_failures[side])
            .sum::<usize>()
    });
    let in_most = cells
        .iter()
        .filter(|cell| cell.requests >= MIN_PAIRS && cell.looks_worse())
        .count()
        * 2
        > cells.len();
    (in_most && binomial_tail(broke, broke + fixed, 0.5) < ERROR_FALSE_ALARMS / 10.0)
        .then_some(Basis::McNemarOverPairs)
}
