//! Finds a server that cannot carry its load at all, as when a fleet's trace meets one replica.

use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    LEAST_DRIFT_MS, OVERLOAD_DELAY_MS, OVERLOAD_HEADROOM, OVERLOADED_SHARE, SHED_SHARE,
};
use crate::analysis::sample::Sample;
use crate::analysis::samples::Measured;
use crate::analysis::stats::quantile;
use crate::trace::{Outcome, Reason};
use crate::units::share;

/// The share of its scheduled rate that a server kept up with, by how delays grew from the first
/// fifth to the last.
pub fn drained_share<'a>(served: impl Iterator<Item = Sample<'a>> + Clone) -> f64 {
    share_if_delay_grew(served, LEAST_DRIFT_MS)
}

fn share_if_delay_grew<'a>(served: impl Iterator<Item = Sample<'a>> + Clone, least_ms: f64) -> f64 {
    let median = |values: &mut dyn Iterator<Item = f64>| {
        quantile::of_unsorted(&mut Vec::from_iter(values), 0.5)
    };
    // Each delay is taken at the median output length, so that a change in the mix is not taken for
    // a backlog.
    let median_tokens = median(
        &mut served
            .clone()
            .filter_map(|row| row.output_tokens.map(f64::from)),
    )
    .unwrap_or(1.0);
    let delay_ms = |row: &Sample| {
        let start_us = row.postponed_us().unwrap_or(0) + row.ttft_us.or(row.e2e_us)?;
        Some(start_us as f64 / 1e3 + Metric::Tpot.of(row).unwrap_or(0.0) * (median_tokens - 1.0))
    };
    let mut delays: Vec<(i64, Option<f64>)> = served
        .map(|row| (row.scheduled_us(), delay_ms(&row)))
        .collect();
    delays.sort_by_key(|(scheduled_us, _)| *scheduled_us);
    let medians = |delays: &[(i64, Option<f64>)]| {
        let time_ms = median(&mut delays.iter().map(|(us, _)| *us as f64 / 1e3));
        time_ms.zip(median(&mut delays.iter().filter_map(|(_, delay)| *delay)))
    };
    let fifth = delays.len() / 5;
    match (
        medians(&delays[..fifth]),
        medians(&delays[delays.len() - fifth..]),
    ) {
        (Some((early, before)), Some((late, after))) if after - before > least_ms => {
            (late - early) / (late - early + after - before)
        }
        _ => 1.0,
    }
}

pub fn overload(run: &Measured) -> Option<CaveatDetail> {
    let sent = run
        .rows
        .iter()
        .filter(|row| row.lag_us.is_some() && row.concurrency.is_none());
    let requests = sent.clone().count();
    let last_us = sent.clone().next_back()?.arrival.0;
    let is_shed = |row: &Sample| {
        matches!(row.status, Some(429 | 503 | 529)) || row.outcome == Some(Outcome::Timeout)
    };
    let shed = share(sent.clone().filter(is_shed).count(), requests);
    let carried = if run.rows.any(|row| row.reason == Some(Reason::QueueStop)) {
        let had_begun = |row: &Sample| {
            !row.failed && row.ttft_us.is_some_and(|us| row.arrival.0 + us <= last_us)
        };
        share(sent.filter(had_begun).count(), requests)
    } else {
        let drained = share_if_delay_grew(sent.filter(|row| row.succeeded), OVERLOAD_DELAY_MS);
        (drained < OVERLOADED_SHARE || shed > SHED_SHARE).then_some(drained * (1.0 - shed))?
    };
    // Requests that were all due at once have no rate.
    (carried > 0.0).then(|| CaveatDetail::Overloaded {
        carried,
        times: (OVERLOAD_HEADROOM / carried).ceil().clamp(2.0, 1e4) as u32,
    })
}
