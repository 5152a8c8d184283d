//! A run's account of itself: whether it did what was planned, and on time.

use std::collections::BTreeMap;

use serde::Serialize;

use super::summary::{Spread, cached_share};
use crate::trace::{CountSource, Outcome, Row, Table};

#[derive(Clone, Debug, Serialize)]
pub struct Audit {
    /// From the manifest; null if another program dropped that.
    pub planned: Option<u64>,
    pub sent: usize,
    pub skipped: BTreeMap<String, usize>,
    pub reported: usize,
    pub input_tokens: Fit,
    pub output_tokens: Fit,
    pub expected_cached_share: Option<f64>,
    pub reported_cached_share: Option<f64>,
    pub lag_ms: Option<Spread>,
    /// Turns that were postponed by their parents.
    pub waited: usize,
}

/// Asked against served tokens, over the completed requests for which the server gave a count.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Fit {
    pub requests: usize,
    pub exact: usize,
    pub asked: u64,
    pub served: u64,
    pub largest_difference: u32,
}

impl Fit {
    fn of(rows: &[Row], counts: impl Fn(&Row) -> (Option<u32>, Option<u32>, Option<CountSource>)) -> Self {
        let mut fit = Self::default();
        for row in rows.iter().filter(|row| row.outcome == Some(Outcome::Ok)) {
            if let (Some(asked), Some(served), None | Some(CountSource::Usage)) = counts(row) {
                fit.requests += 1;
                fit.exact += usize::from(asked == served);
                fit.asked += u64::from(asked);
                fit.served += u64::from(served);
                fit.largest_difference = fit.largest_difference.max(asked.abs_diff(served));
            }
        }
        fit
    }
}

impl Audit {
    pub fn of(table: &Table) -> Self {
        let rows = &table.rows;
        let mut skipped = BTreeMap::new();
        for row in rows.iter().filter(|row| row.outcome == Some(Outcome::Skipped)) {
            *skipped.entry(row.reason.map_or("unknown".into(), |reason| reason.to_string())).or_default() +=
                1;
        }
        Self {
            planned: table.manifest.replay.as_ref().map(|replay| replay.planned),
            sent: rows
                .iter()
                .filter(|row| row.outcome.is_some_and(|outcome| outcome != Outcome::Skipped))
                .count(),
            skipped,
            reported: rows.len(),
            input_tokens: Fit::of(rows, |row| (row.planned_input_tokens, row.input_tokens, row.input_source)),
            output_tokens: Fit::of(rows, |row| {
                (row.planned_output_tokens, row.output_tokens, row.output_source)
            }),
            expected_cached_share: cached_share(rows.iter(), |row| row.expected_cached_tokens),
            reported_cached_share: cached_share(rows.iter(), |row| row.cached_tokens),
            lag_ms: Spread::of(rows.iter().filter_map(|row| row.lag_us).map(|us| us as f64 / 1e3)),
            waited: rows.iter().filter(|row| row.wait_us > Some(0)).count(),
        }
    }
}
