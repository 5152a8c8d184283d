//! A run's account of itself: whether it did what was planned, and on time.

use std::collections::BTreeMap;

use serde::Serialize;

use super::offered_load::OfferedLoad;
use crate::analysis::samples::{CachedShare, Measured};
use crate::analysis::stats::distribution::Distribution;
use crate::keyword::Keyword;
use crate::trace::{CountSource, Name, Outcome};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    /// From the manifest; null if another program dropped that.
    pub planned: Option<u64>,
    pub sent: usize,
    pub skipped: BTreeMap<&'static str, usize>,
    pub reported: usize,
    pub input_tokens: Fit,
    pub output_tokens: Fit,
    pub expected_cached_share: Option<f64>,
    pub reported_cached_share: Option<f64>,
    pub lag_ms: Option<Distribution>,
    /// Turns that were postponed by their parents.
    pub waited: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<OfferedLoad>,
    /// Requests that were sent again, as a kept connection closed under them.
    pub resent: usize,
    /// The models that replies named, with the number of each.
    pub served_models: BTreeMap<Name, usize>,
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
    fn add(&mut self, asked: Option<u32>, served: Option<u32>, source: Option<CountSource>) {
        if let (Some(asked), Some(served), None | Some(CountSource::Usage)) =
            (asked, served, source)
        {
            self.requests += 1;
            self.exact += usize::from(asked == served);
            self.asked += u64::from(asked);
            self.served += u64::from(served);
            self.largest_difference = self.largest_difference.max(asked.abs_diff(served));
        }
    }
}

impl Audit {
    pub fn of(table: &Measured) -> Self {
        let rows = &table.rows;
        let mut audit = Self::default();
        for (category, number) in rows.categories() {
            match category.outcome {
                None => {}
                Some(Outcome::Skipped) => {
                    *audit
                        .skipped
                        .entry(category.reason.map_or("unknown", Keyword::word))
                        .or_default() += number;
                }
                Some(_) => audit.sent += number,
            }
            if let Some(model) = &category.served_model {
                *audit.served_models.entry(model.clone()).or_default() += number;
            }
        }
        let mut lags_us = Vec::with_capacity(rows.len());
        let mut expected = CachedShare::default();
        let mut reported = CachedShare::default();
        rows.iter().for_each(|row| {
            if row.outcome == Some(Outcome::Ok) {
                audit.input_tokens.add(
                    row.planned_input_tokens,
                    row.input_tokens,
                    row.input_source,
                );
                audit.output_tokens.add(
                    row.planned_output_tokens,
                    row.output_tokens,
                    row.output_source,
                );
            }
            expected.add(&row, row.expected_cached_tokens);
            reported.add(&row, row.cached_tokens);
            audit.waited += usize::from(row.postponed_us() > Some(0));
            lags_us.extend(row.lag_us.map(|us| us as f64));
        });
        Self {
            planned: table.manifest.replay.as_ref().map(|replay| replay.planned),
            reported: rows.len(),
            load: OfferedLoad::of(rows),
            resent: rows.count(|row| row.resent),
            expected_cached_share: expected.share(),
            reported_cached_share: reported.share(),
            lag_ms: Distribution::of(&mut lags_us, 1e3),
            ..audit
        }
    }
}
