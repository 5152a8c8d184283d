//! Keeps the rows whose columns match patterns, as `--where` asks.

use std::collections::BTreeSet;

use arrow_schema::DataType;
use serde_json::Value;

use super::classes::{self, matches};
use super::{COLUMNS, Column, Row, Rows};
use crate::error::unknown_name;

/// One `COLUMN=GLOB`.
#[derive(Clone)]
pub struct Condition {
    column: &'static Column,
    pattern: String,
}

fn holds_words(column: &&Column) -> bool {
    matches!(
        (column.to_arrow)(&[]).data_type(),
        DataType::Utf8 | DataType::Boolean
    )
}

/// What ends the pseudonym of a replica whose address matched this pattern.
pub fn mark_of(pattern: &str) -> String {
    format!("-m{:04x}", crate::seed::of_text(pattern) >> 48)
}

impl Condition {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, pattern) = text
            .split_once('=')
            .ok_or("expected COLUMN=GLOB, such as model=llama-*")?;
        let columns = || COLUMNS.iter().filter(holds_words);
        match columns().find(|column| column.name.eq_ignore_ascii_case(name.trim())) {
            Some(column) => Ok(Self {
                column,
                pattern: pattern.into(),
            }),
            None => Err(unknown_name(
                "column",
                name,
                &Vec::from_iter(columns().map(|column| column.name)),
            )),
        }
    }

    fn value(&self, row: &Row) -> Option<String> {
        match (self.column.to_json)(row) {
            Value::Null => None,
            Value::String(word) => Some(word),
            flag => Some(flag.to_string()),
        }
    }

    /// Whether a row meets the condition. An empty pattern matches the rows that have no value.
    fn holds(&self, row: &Row) -> bool {
        let Some(value) = self.value(row) else {
            return self.pattern.is_empty();
        };
        if self.column.name == "replica" && value.contains(&mark_of(&self.pattern)) {
            return true;
        }
        if self.column.name != "class" {
            return matches(&self.pattern, &value);
        }
        // A report names a class with several models as `class@model`, so that name matches too.
        let with_model = row
            .shape
            .model
            .as_ref()
            .map(|model| classes::with_model(&value, model));
        matches(&self.pattern, &value)
            || classes::includes(&self.pattern, &value)
            || with_model.is_some_and(|name| *name == self.pattern)
    }
}

/// A row must match one of the conditions on each column.
#[derive(Clone, Default)]
pub struct Filter(pub Vec<Condition>);

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn patterns_on(&self, column: &str) -> Vec<String> {
        let conditions = self.0.iter().filter(|own| own.column.name == column);
        conditions.map(|own| own.pattern.clone()).collect()
    }

    pub fn is_on(&self, column: &str) -> bool {
        self.0.iter().any(|own| own.column.name == column)
    }

    pub fn keeps(&self, row: &Row) -> bool {
        let is_met = |wanted: &Condition| {
            self.0.iter().any(|condition| {
                condition.column.name == wanted.column.name && condition.holds(row)
            })
        };
        self.0.iter().all(is_met)
    }

    /// The filter as `--where` flags, in an order that does not depend on how they were given.
    pub fn spelled(&self) -> String {
        let flags = self
            .0
            .iter()
            .map(|condition| format!("--where {}={}", condition.column.name, condition.pattern));
        Vec::from_iter(BTreeSet::from_iter(flags)).join(" ")
    }

    /// Some of the values that the rows have in each column, for a filter that kept none.
    pub fn choices(&self, rows: &Rows) -> String {
        const MOST: usize = 12;
        let of_column = |condition: &Condition| {
            let values: BTreeSet<String> = rows
                .iter()
                .filter_map(|row| condition.value(&row))
                .collect();
            let values = Vec::from_iter(values.into_iter().take(MOST));
            let values = if values.is_empty() {
                "no value".into()
            } else {
                values.join(", ")
            };
            format!("{} has {values}", condition.column.name)
        };
        Vec::from_iter(BTreeSet::from_iter(self.0.iter().map(of_column))).join("; ")
    }
}
