//! Fills in, from a trace itself, what its source did not tell, before the trace is sent or modelled. What is filled in
//! depends on the trace alone, and each row that is changed says so in its losses.

mod lengths;
#[cfg(test)]
mod tests;
mod times;

use std::collections::HashMap;

use lengths::Donors;

use crate::import::{Assumed, SharedPrefix};
use crate::trace::classes::ModelSplit;
use crate::trace::{Loss, Missing, Name, Outcome, Row, Rows};

/// So many requests with exact counts can vouch for a model's estimates, if those are at least this share of them on
/// average. A server that hides its reasoning has estimates that are a fraction of the truth.
const FEWEST_EXACT: u64 = 20;
const LEAST_OF_EXACT: f64 = 0.8;

#[derive(Clone, Copy, Default)]
struct Outputs {
    requests: u64,
    tokens: u64,
}

impl Outputs {
    fn mean(self) -> f64 {
        self.tokens as f64 / self.requests.max(1) as f64
    }
}

#[derive(Default)]
struct OutputsOfModel {
    exact: Outputs,
    estimated: Outputs,
}

impl OutputsOfModel {
    fn vouches(&self) -> bool {
        self.estimated.requests > 0
            && self.exact.requests >= FEWEST_EXACT
            && self.estimated.mean() >= LEAST_OF_EXACT * self.exact.mean()
    }
}

/// What one pass over a trace shows.
#[derive(Default)]
struct Survey {
    split: ModelSplit,
    lacks_lengths: bool,
    lacks_cached_prefixes: bool,
    lacks_sizes_of_tools: bool,
    outputs: HashMap<Option<Name>, OutputsOfModel>,
}

/// A run holds what was sent, and so needs nothing filled in when it is replayed again.
fn is_of_run(row: &Row) -> bool {
    row.run.replay_version.is_some() || row.run.planned_input_tokens.is_some() || row.run.reason.is_some()
}

impl Survey {
    fn of(rows: &Rows) -> Self {
        let mut survey = Self::default();
        for row in rows.iter() {
            survey.split.add(&row.class, row.shape.model.as_ref());
            survey.lacks_sizes_of_tools |= row.lacks_size_of_tools();
            if is_of_run(&row) {
                continue;
            }
            survey.lacks_lengths |= lengths::lack_of(&row).is_some();
            survey.lacks_cached_prefixes |= row.shape.prefix_hashes.is_empty()
                && row.served.cached_tokens >= Some(SharedPrefix::Cached.block_tokens());
            if row.served.outcome == Some(Outcome::Ok) && row.shape.api.generates() {
                let of_model = survey.outputs.entry(row.shape.model.clone()).or_default();
                let outputs =
                    if row.has_estimated_counts() { &mut of_model.estimated } else { &mut of_model.exact };
                outputs.requests += u64::from(row.served.output_tokens.is_some());
                outputs.tokens += u64::from(row.served.output_tokens.unwrap_or(0));
            }
        }
        survey
    }
}

pub fn fill(mut rows: Rows) -> Rows {
    if let Some(spread) = times::spread(&rows) {
        rows = spread;
    }
    let mut survey = Survey::of(&rows);
    if survey.lacks_lengths {
        let donors = Donors::of(&rows);
        rows = rows.iter().enumerate().map(|(index, row)| donors.complete(index, row)).collect();
        survey = Survey::of(&rows);
    }
    let changes_rows = survey.split.splits_any()
        || survey.lacks_cached_prefixes
        || survey.lacks_sizes_of_tools
        || survey.outputs.values().any(OutputsOfModel::vouches)
        || rows.contents().missing != Missing::default();
    if !changes_rows {
        return rows;
    }
    let mut prefixes = Assumed::new(SharedPrefix::Cached, Loss::AssumedPrefix);
    let complete = |mut row: Row| {
        row.class = survey.split.class_of(&row.class, row.shape.model.as_ref());
        row.losses.add_if(row.lacks_size_of_tools(), Loss::AssumedTools);
        let is_vouched_for = survey.outputs.get(&row.shape.model).is_some_and(OutputsOfModel::vouches);
        row.losses.add_if(row.has_estimated_counts() && is_vouched_for, Loss::CheckedEstimates);
        if survey.lacks_cached_prefixes && !is_of_run(&row) { prefixes.apply(row) } else { row }
    };
    rows.sharing_missing().map(complete).collect()
}
