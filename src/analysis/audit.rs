//! A run's account of itself: whether it did what was planned, and on time.

use std::collections::BTreeMap;

use serde::Serialize;

use super::spread::Spread;
use crate::trace::{CountSource, Name, Outcome, Table, Word};
use crate::units::share;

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
    pub lag_ms: Option<Spread>,
    /// Turns that were postponed by their parents.
    pub waited: usize,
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
        if let (Some(asked), Some(served), None | Some(CountSource::Usage)) = (asked, served, source) {
            self.requests += 1;
            self.exact += usize::from(asked == served);
            self.asked += u64::from(asked);
            self.served += u64::from(served);
            self.largest_difference = self.largest_difference.max(asked.abs_diff(served));
        }
    }
}

impl Audit {
    pub fn of(table: &Table) -> Self {
        let (mut audit, mut lags_us, rows) = (Self::default(), Vec::new(), &table.rows);
        // Cached tokens and those of their prompts: as expected, and as reported.
        let mut cached = [(0, 0); 2];
        for row in rows {
            match row.outcome {
                None => {}
                Some(Outcome::Skipped) => {
                    *audit.skipped.entry(row.reason.map_or("unknown", Word::word)).or_default() += 1;
                }
                Some(_) => audit.sent += 1,
            }
            if row.outcome == Some(Outcome::Ok) {
                audit.input_tokens.add(row.planned_input_tokens, row.input_tokens, row.input_source);
                audit.output_tokens.add(row.planned_output_tokens, row.output_tokens, row.output_source);
            }
            if let Some(input) =
                row.input_tokens.filter(|_| row.succeeded() && row.possible_cached_tokens().is_some())
            {
                for (sums, tokens) in cached.iter_mut().zip([row.expected_cached_tokens, row.cached_tokens]) {
                    tokens.inspect(|tokens| *sums = (sums.0 + u64::from(*tokens), sums.1 + u64::from(input)));
                }
            }
            audit.resent += usize::from(row.resent);
            if let Some(model) = &row.served_model {
                *audit.served_models.entry(model.clone()).or_default() += 1;
            }
            audit.waited += usize::from(row.wait_us > Some(0));
            lags_us.extend(row.lag_us.map(|us| us as f64));
        }
        let [expected_cached_share, reported_cached_share] =
            cached.map(|(cached, input)| (input > 0).then(|| share(cached, input)));
        Self {
            planned: table.manifest.replay.as_ref().map(|replay| replay.planned),
            reported: rows.len(),
            expected_cached_share,
            reported_cached_share,
            lag_ms: Spread::of(lags_us, 1e3),
            ..audit
        }
    }
}
