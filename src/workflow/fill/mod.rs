//! Fills in, from a trace itself, what its source did not tell, before the trace is sent or
//! modelled. What is filled in depends on the trace alone, and each row that is changed says so in
//! its losses.

mod lengths;
#[cfg(test)]
mod tests;
mod times;

use std::collections::HashMap;

use lengths::{Donors, is_of_run};

use crate::import::{Assumed, SharedPrefix};
use crate::trace::classes::ModelSplit;
use crate::trace::{Loss, Missing, Name, Outcome, Row, Rows};

/// This many requests with exact counts can vouch for the estimates of their class and model, if
/// the two means are within a factor of `AGREEMENT`. A server that hides its reasoning has
/// estimates that are a fraction of the truth.
const FEWEST_EXACT: u64 = 20;
const AGREEMENT: f64 = 1.25;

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
struct OutputsOfClass {
    exact: Outputs,
    estimated: Outputs,
}

impl OutputsOfClass {
    fn vouches(&self) -> bool {
        self.estimated.requests > 0
            && self.exact.requests >= FEWEST_EXACT
            && (1.0 / AGREEMENT..=AGREEMENT).contains(&(self.estimated.mean() / self.exact.mean()))
    }
}

/// What one pass over a trace shows.
#[derive(Default)]
struct Survey {
    split: ModelSplit,
    lacks_lengths: bool,
    lacks_cached_prefixes: bool,
    lacks_sizes_of_tools: bool,
    outputs: HashMap<(Name, Option<Name>), OutputsOfClass>,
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
            survey.lacks_lengths |= lengths::may_lack_lengths(&row);
            survey.lacks_cached_prefixes |= row.shape.prefix_hashes.is_empty()
                && row.served.cached_tokens >= Some(SharedPrefix::Cached.block_tokens());
            if row.served.outcome == Some(Outcome::Ok) && row.shape.api.generates() {
                let of_class = survey
                    .outputs
                    .entry((row.class.clone(), row.shape.model.clone()))
                    .or_default();
                let outputs = if row.has_estimated_counts() {
                    &mut of_class.estimated
                } else {
                    &mut of_class.exact
                };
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
        rows = rows
            .iter()
            .enumerate()
            .map(|(index, row)| donors.complete(index, row))
            .collect();
        survey = Survey::of(&rows);
    }
    let changes_rows = survey.split.splits_any()
        || survey.lacks_cached_prefixes
        || survey.lacks_sizes_of_tools
        || survey.outputs.values().any(OutputsOfClass::vouches)
        || rows.contents().missing != Missing::default();
    if !changes_rows {
        return rows;
    }
    let mut prefixes = Assumed::new(SharedPrefix::Cached);
    let complete = |mut row: Row| {
        let is_vouched_for = survey
            .outputs
            .get(&(row.class.clone(), row.shape.model.clone()))
            .is_some_and(OutputsOfClass::vouches);
        row.class = survey.split.class_of(&row.class, row.shape.model.as_ref());
        row.losses
            .add_if(row.lacks_size_of_tools(), Loss::AssumedTools);
        row.losses.add_if(
            row.has_estimated_counts() && is_vouched_for,
            Loss::CheckedEstimates,
        );
        if survey.lacks_cached_prefixes && !is_of_run(&row) {
            prefixes.apply(row)
        } else {
            row
        }
    };
    rows.sharing_missing().map(complete).collect()
}
