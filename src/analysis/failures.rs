//! Failed requests by what happened to them.

use std::collections::BTreeMap;

use super::sample::{Category, Sample};
use crate::trace::Outcome;

/// By outcome and, for an HTTP error, by status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failures(pub BTreeMap<(Outcome, Option<u16>), usize>);

impl Failures {
    pub fn of<'a>(rows: impl Iterator<Item = Sample<'a>>) -> Self {
        Self::of_categories(rows.map(|row| (row.category, 1)))
    }

    pub fn of_categories<'a>(categories: impl Iterator<Item = (&'a Category, usize)>) -> Self {
        let mut failures = Self::default();
        categories.for_each(|(category, rows)| failures.add(category, rows));
        failures
    }

    pub fn add(&mut self, category: &Category, rows: usize) {
        if let Some(outcome) = category.outcome.filter(|outcome| outcome.is_failure()) {
            let status = if outcome == Outcome::HttpError {
                category.status
            } else {
                None
            };
            *self.0.entry((outcome, status)).or_default() += rows;
        }
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    pub fn by_status(&self) -> BTreeMap<u16, usize> {
        self.0
            .iter()
            .filter_map(|((_, status), requests)| Some(((*status)?, *requests)))
            .collect()
    }
}
