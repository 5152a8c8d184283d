//! The error-rate cell: McNemar's exact test on the requests that failed on one side only.

use std::collections::BTreeSet;

use super::parts::{self, Part};
use crate::analysis::cell::{Basis, Cell};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{FALSE_ALARMS, INTERVAL_Z, MIN_PAIRS, SUSPECT_RISE};
use crate::analysis::stats::quantile::binomial_tail;
use crate::analysis::tolerance::Tolerance;
use crate::analysis::verdict::{BySide, Side};
use crate::trace::Name;
use crate::units::share;

/// What one run did with a class.
#[derive(Clone, Copy)]
struct Count {
    requests: usize,
    failures: usize,
    /// The failures of requests that succeeded on the other side.
    one_sided: usize,
}

fn counts(parts: &[Part], class: &Name, side: Side) -> Vec<Count> {
    let pairings = parts
        .iter()
        .flat_map(|part| &part.pairings[..part.runs[side]]);
    let of_class = pairings.filter_map(|pairing| pairing.classes.get(class));
    of_class
        .map(|pairs| Count {
            requests: pairs.len(),
            failures: pairs.failures_on_both + pairs.one_sided_failures[side],
            one_sided: pairs.one_sided_failures[side],
        })
        .collect()
}

/// A cell for each class. The false alarms are divided among the classes.
pub fn judge(parts: &[Part], tolerances: &[Tolerance], alarm_share: f64) -> Vec<Cell> {
    let classes: BTreeSet<&Name> = parts::pairings(parts)
        .flat_map(|pairing| pairing.classes.keys())
        .collect();
    let level = FALSE_ALARMS * alarm_share / classes.len() as f64;
    let of_class = |class| cell(parts, class, tolerances, level);
    classes.iter().copied().map(of_class).collect()
}

fn cell(parts: &[Part], class: &Name, tolerances: &[Tolerance], level: f64) -> Cell {
    let runs = BySide::from_fn(|side| counts(parts, class, side));
    let sum = |count: fn(&Count) -> usize| runs.each(|runs| runs.iter().map(count).sum::<usize>());
    let sent = sum(|run| run.requests);
    let failures = sum(|run| run.failures);
    let one_sided = sum(|run| run.one_sided);
    let rates = Side::BOTH.map(|side| (sent[side] > 0).then(|| share(failures[side], sent[side])));
    let first_runs = parts
        .iter()
        .filter_map(|part| part.pairings[0].classes.get(class));
    let requests =
        parts::requests_of_class(parts, class, first_runs.map(|pairs| pairs.len()).sum());
    let mut cell = Cell::new(class, Metric::ErrorRate, None, rates, requests, tolerances);

    let chance = |side: Side, more: usize| {
        let expected = share(sent[side], sent.baseline + sent.candidate);
        binomial_tail(more, more + one_sided[side.other()], expected)
    };
    // One outage fails many requests at once, so of several runs the worst counts as the next
    // worst.
    let confirmed = |side: Side| {
        let mut by_run: Vec<usize> = runs[side].iter().map(|run| run.one_sided).collect();
        by_run.sort_unstable();
        if let [.., next, worst] = &mut by_run[..] {
            *worst = *next;
        }
        (requests >= MIN_PAIRS && chance(side, by_run.iter().sum()) < level)
            .then_some(Basis::McNemar)
    };
    if let [Some(before), Some(after)] = rates {
        let rise = after - before;
        // One is added to each count, as Agresti and Min do, so that no failures give no false
        // certainty.
        let variance =
            |side: Side| (one_sided[side] as f64 + 0.5) / (sent[side] as f64 + 2.0).powi(2);
        let margin = INTERVAL_Z * (variance(Side::Baseline) + variance(Side::Candidate)).sqrt();
        cell.interval = Some([(rise - margin).max(-1.0), (rise + margin).min(1.0)]);
        let is_unlikely = chance(Side::Candidate, one_sided.candidate) < FALSE_ALARMS;
        cell.suspect = rise > cell.tolerance && is_unlikely || rise > cell.tolerance + SUSPECT_RISE;
        let needed = (-level.log2())
            .ceil()
            .max(3.0 * (2.0 * one_sided.baseline as f64).sqrt());
        cell.detectable =
            (requests >= MIN_PAIRS).then(|| (needed / sent.candidate as f64).max(cell.tolerance));
    }
    cell.settle(confirmed(Side::Candidate), confirmed(Side::Baseline));
    cell
}
