//! The `capacity` cell: the requests a second that each side serves while it always has more to do.

use crate::analysis::speculation;
use crate::analysis::stats::per_run::PerRun;
use crate::analysis::verdict::{BySide, Side};
use statrs::statistics::Statistics;

use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::cell::{Basis, Cell, Status};
use crate::analysis::criteria::Criteria;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    CAPACITY_ALARMS, FALSE_PASSES, FILLING_UP, MIN_SATURATED_REQUESTS, WAITING_WHEN_FULL,
};
use crate::analysis::sample::{Category, Sample};
use crate::analysis::samples::Measured;
use crate::analysis::stats::difference::Difference;

/// How much of a request had been served by a time. One that the end of the run cut counts with the
/// tokens that it got.
fn progress(row: &Sample, time_us: i64) -> f64 {
    if row.failed {
        return 0.0;
    }
    let Some(end_us) = row.end_us() else {
        return 0.0;
    };
    let whole = match row.output_tokens.zip(row.planned_output_tokens) {
        Some((served, planned)) if planned > 0 => (f64::from(served) / f64::from(planned)).min(1.0),
        _ => f64::from(u8::from(row.succeeded)),
    };
    let start_us = row.ttft_us.map_or(end_us - 1, |us| row.arrival.0 + us);
    whole * ((time_us - start_us) as f64 / (end_us - start_us).max(1) as f64).clamp(0.0, 1.0)
}

/// `None` if the run was too short for the server to fill up and turn its requests over.
fn capacity(run: &Measured) -> Option<f64> {
    let sent = || run.rows.iter().filter(|row| row.lag_us.is_some());
    let finished = run.rows.count(|row| row.succeeded);
    let were_running = run
        .rows
        .count(|row| row.has_ttft && !row.succeeded && !row.failed);
    let first_us = sent().next()?.arrival.0;
    // A request goes whenever one ends, so until the last was sent the server had them all.
    let until_us = sent().next_back()?.arrival.0;
    // Requests end in waves, so the count must begin as it ends: just after one.
    let filled_us = first_us + ((until_us - first_us) as f64 * FILLING_UP) as i64;
    let from_us = sent()
        .map(|row| row.arrival.0)
        .take_while(|us| *us <= filled_us)
        .last()?;
    let served: f64 = sent()
        .map(|row| progress(&row, until_us) - progress(&row, from_us))
        .sum();
    let is_steady =
        finished >= MIN_SATURATED_REQUESTS.max(were_running) && until_us > from_us && served > 0.0;
    is_steady.then(|| served * 1e6 / (until_us - from_us) as f64)
}

/// Gives a caveat if a server ran all of its open requests at once, and so may have room for more.
pub fn never_full(run: &Measured) -> Option<CaveatDetail> {
    let was_cut = |row: &Category| row.has_lag && row.stream && row.reason.is_some();
    let (open, waiting) = (
        run.rows.count(was_cut),
        run.rows.count(|row| was_cut(row) && !row.has_ttft),
    );
    ((waiting as f64) < WAITING_WHEN_FULL * open as f64).then(|| CaveatDetail::NeverFull {
        open: run
            .rows
            .first()
            .and_then(|row| row.concurrency)
            .unwrap_or(0),
    })
}

/// `sides` have the same number of runs, which may be none.
pub fn capacity_cell(sides: [&[Measured]; 2], criteria: &Criteria) -> Cell {
    let runs = BySide {
        baseline: sides[0],
        candidate: sides[1],
    };
    let on_real_text = speculation::capacity_factors(runs);
    let rates = Side::BOTH.map(|side| {
        runs[side]
            .iter()
            .map(|run| Some(capacity(run)? * on_real_text[side]))
            .collect::<Option<Vec<f64>>>()
            .unwrap_or_default()
    });
    let logarithms = rates
        .each_ref()
        .map(|rates| Vec::from_iter(rates.iter().map(|rate| rate.ln())));
    let means = logarithms
        .each_ref()
        .map(|runs| (!runs.is_empty()).then(|| runs.mean().exp()));
    let requests = sides[1]
        .iter()
        .map(|run| run.rows.count(|row| row.succeeded))
        .sum();
    let mut cell = Cell::new(
        &"all".into(),
        Metric::Capacity,
        None,
        means,
        requests,
        &criteria.tolerances,
    );
    cell.requests_needed = None;
    let Some(ratio) = cell.ratio else {
        return Cell {
            reason: Basis::NotSaturated,
            ..cell
        };
    };
    let loss = 1.0 - ratio;
    let [baseline, candidate] = logarithms;
    let by_run = PerRun(vec![BySide {
        baseline,
        candidate,
    }]);
    let difference = (rates[0].len() > 1).then(|| Difference::of(&by_run));
    cell.interval = difference.map(|difference| {
        [-1.0, 1.0].map(|sign| (difference.value + sign * difference.margin(FALSE_PASSES)).exp())
    });
    let is_confirmed = difference.is_some_and(|difference| {
        difference.value.abs() > difference.margin(CAPACITY_ALARMS * criteria.alarm_share())
    });
    let is_ruled_out = difference.is_some_and(|difference| {
        (difference.value - difference.standard_error()).exp() > 1.0 - 2.0 * cell.tolerance
    });
    // One pair cannot measure drift, so its loss must be well within the tolerance.
    let is_small_in_one_pair = loss < cell.tolerance / 2.0 && difference.is_none();
    (cell.status, cell.reason) = if loss > cell.tolerance && is_confirmed {
        (Status::Regressed, Basis::Saturated)
    } else if loss < -cell.tolerance && is_confirmed {
        (Status::Improved, Basis::Saturated)
    } else if is_small_in_one_pair || loss <= cell.tolerance && is_ruled_out {
        (Status::Unchanged, Basis::WithinTolerance)
    } else {
        (Status::Unknown, Basis::Unconfirmed)
    };
    cell
}
