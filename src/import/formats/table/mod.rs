//! Any file with a time and two token counts in each record, read by the names of its columns.

pub mod advice;
mod cache;
mod columns;
mod names;

use std::borrow::Cow;

use columns::Family;
pub use columns::{COLUMN_OF_EXPORTS, Columns, missing};
use foldhash::HashMap;

use super::format::Reader;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::hints::Hints;
use crate::import::rows::Meaning;
use crate::import::rows::mapping::{self, Cells};
use crate::import::rows::{Builder, Logged};
use crate::import::survey::{COLUMN_DEPTH, Survey};
use crate::seed;
use crate::trace::names::{looks_like_a_key, of_served_model};
use crate::trace::{COLUMNS, Measurement, Outcome, Row};
use crate::wire::json::Json;

/// Records with further sets of keys than this have data for keys.
const MOST_KEY_SETS: usize = 4096;

pub struct Table {
    pub columns: Columns,
    survey: Survey,
    /// Whether the records are rows of cells under one header.
    has_header: bool,
    /// The hash of each set of keys that JSON records have had. A log of several APIs has records
    /// with other names for their counts, and those have columns of their own.
    key_sets: HashMap<u64, Option<Columns>>,
}

fn hash_of_keys(record: &Json, depth: usize) -> u64 {
    let with_field = |hash, (name, value): (&str, &Json)| {
        let below = if depth > 1 {
            hash_of_keys(value, depth - 1)
        } else {
            0
        };
        seed::mix(
            hash ^ below ^ u64::from(value.is_null()),
            seed::of_text(name),
        )
    };
    record.fields().fold(0, with_field)
}

impl Table {
    /// `survey` is of the file's first records, in which no meaning may be `missing`.
    pub fn new(survey: Survey, hints: &Hints, has_header: bool) -> Result<Self, String> {
        Ok(Self {
            columns: Columns::resolve(&survey, hints)?,
            survey,
            has_header,
            key_sets: HashMap::default(),
        })
    }

    /// Takes up columns that the first records of a JSON file lacked. Gives the hash of the
    /// record's keys.
    fn take_new_keys(&mut self, record: Field) -> Result<u64, String> {
        let Some(input) = self
            .columns
            .get(Meaning::Input)
            .filter(|_| !self.has_header)
        else {
            return Ok(0);
        };
        // The cache's counts lie beside the input's, or one level below it.
        let keys = hash_of_keys(
            record.json(),
            COLUMN_DEPTH.max(input.path.split('.').count() + 1),
        );
        if self.key_sets.len() >= MOST_KEY_SETS || self.key_sets.contains_key(&keys) {
            return Ok(keys);
        }
        let hints = record.reading.hints;
        let lacks_input = record
            .at_path(&input.path)
            .is_none_or(|value| !value.field().is_set());
        let mut own = Survey::default();
        own.add(record);
        own.forget_empty_fields();
        if lacks_input && missing(&own, hints).is_empty() {
            self.key_sets
                .insert(keys, Some(Columns::resolve(&own, hints)?));
            return Ok(keys);
        }
        self.key_sets.insert(keys, None);
        self.survey.add(record);
        let mut wider = Columns::resolve(&self.survey, record.reading.hints)?;
        // A column that has a meaning keeps it, so that all rows are read alike.
        wider
            .mapped
            .retain(|column| !self.columns.has(column.meaning));
        if wider
            .mapped
            .iter()
            .any(|column| column.meaning == Meaning::Id)
        {
            self.columns.id_names_a_request = wider.id_names_a_request;
        }
        if !self.columns.has(Meaning::Cached) && !self.columns.has(Meaning::Written) {
            self.columns.input_count = wider.input_count;
        }
        self.columns.mapped.extend(wider.mapped);
        (self.columns.ours, self.columns.notes) = (wider.ours, wider.notes);
        Ok(keys)
    }
}

impl Columns {
    /// A clock time without a date goes with the row's date.
    fn stamp_with_date(&self, record: Field) -> Option<Stamp> {
        let date = record.at_path(self.date.as_ref()?)?;
        let time = record.at_path(&self.get(Meaning::Time)?.path)?;
        if time.field().try_stamp().is_ok() {
            return None;
        }
        Stamp::of_date(
            &format!("{} {}", date.field().text()?, time.field().text()?),
            record.reading.hints,
        )
    }

    /// Applies what is particular to a table, and to the public trace that it is.
    fn adjust(&self, record: Field, logged: &mut Logged, rows: &mut Builder) -> Result<(), String> {
        let columns = self;
        if !columns.id_names_a_request || columns.kind.has_ids() {
            logged.id = None;
        }
        if !columns.has(Meaning::Parent) {
            logged.key = None;
        }
        let served = &mut logged.served;
        if columns.family == Family::BurstGpt {
            // BurstGPT marks a failed request by zero output tokens.
            let has_failed = served.output_tokens == Some(0);
            served.outcome = Some(if has_failed {
                Outcome::HttpError
            } else {
                Outcome::Ok
            });
        }
        // A row without a status counts as a success, because otherwise its latency would be
        // ignored.
        let has_latencies = columns.has(Meaning::Ttft) || columns.has(Meaning::E2e);
        if has_latencies && !columns.has(Meaning::Status) && columns.family != Family::Ours {
            rows.built.tally.has_no_statuses |= served.outcome.is_none();
            served.outcome.get_or_insert(Outcome::Ok);
        }
        if let (Some((ids, tokens)), None) = (&mut logged.blocks, record.reading.hints.block_tokens)
        {
            *tokens = columns.family.block_tokens();
            check_block_count(ids.len() as u32, *tokens, served.input_tokens)?;
        }
        Ok(())
    }

    fn fill_our_columns(&self, record: Field, row: &mut Row) -> Result<(), String> {
        let is_export = self.kind.is_export();
        for (position, name) in &self.ours {
            let (column, value) = (&COLUMNS[*position], &record.json()[name.as_str()]);
            let text = spelled(value);
            let text = text.trim();
            // `none` is a word of ours, for a request that allows no tool.
            if !record.with(value).is_set() && text != "none" {
                continue;
            }
            if column.name == "id" && !is_export {
                row.id = mapping::key_of(text.strip_suffix(".0").unwrap_or(text));
            } else {
                (column.from_text)(text, row)
                    .map_err(|problem| format!("field {}: {problem}", name.escape_debug()))?;
            }
        }
        for name in [&mut row.served.served_model, &mut row.shape.adapter]
            .into_iter()
            .flatten()
        {
            if looks_like_a_key(name) {
                *name = of_served_model(name);
            }
        }
        row.check()
    }

    /// Refuses a row of cells that ends between its two token counts.
    fn check_length(&self, record: Field, served: &Measurement) -> Result<(), String> {
        let is_absent = |column: &mapping::Column| {
            record
                .at_path(&column.path)
                .is_some_and(|cell| cell.field().json().is_null())
        };
        let lacks_cell = [Meaning::Input, Meaning::Output]
            .map(|meaning| self.get(meaning).is_some_and(is_absent));
        if served.outcome.is_none() && lacks_cell[0] != lacks_cell[1] {
            return Err("it has fewer fields than the header, so a token count is empty".into());
        }
        Ok(())
    }

    /// A hash of the names of the counts. Files with the same names are taken to have one writer.
    fn sender(&self) -> u64 {
        let columns = [Meaning::Input, Meaning::Output]
            .into_iter()
            .filter_map(|meaning| self.get(meaning));
        columns
            .map(|column| seed::of_text(&column.path))
            .fold(0, seed::mix)
    }
}

/// A value as a cell of our CSV has it, with every digit of each id.
fn spelled<'a>(value: &'a Json) -> Cow<'a, str> {
    if !value.is_list() {
        return value.flattened();
    }
    let mut items = String::from("[");
    value.each_item(|item| items.extend([&*item.flattened(), " "]));
    (items + "]").into()
}

/// Checks that the block ids cover the prompt. A wrong block size would silently change how much of
/// each prompt is shared.
fn check_block_count(ids: u32, block: u32, input_tokens: Option<u32>) -> Result<(), String> {
    match input_tokens {
        Some(input) if ids > 0 && !(input / block..=input.div_ceil(block)).contains(&ids) => {
            Err(format!(
                "{ids} block ids do not cover {input} tokens in blocks of {block}; give the block size \
             with --block-tokens"
            ))
        }
        _ => Ok(()),
    }
}

impl Reader for Table {
    fn read(&mut self, record: Field, rows: &mut Builder) -> Result<(), String> {
        if !record.json().is_object() {
            return Err("it is not a JSON object".into());
        }
        let keys = self.take_new_keys(record)?;
        let columns = self
            .key_sets
            .get(&keys)
            .and_then(Option::as_ref)
            .unwrap_or(&self.columns);
        let with_date = columns.stamp_with_date(record);
        let mut logged = Logged {
            arrival: with_date,
            ..Logged::default()
        };
        logged.cache.input = columns.input_count;
        logged.cache.sender = columns.sender();
        let is_read =
            |column: &&mapping::Column| with_date.is_none() || column.meaning != Meaning::Time;
        let cells = Cells::of(
            columns.mapped.iter().filter(is_read),
            record,
            &mut rows.built.tally,
        );
        cells.fill(&mut logged, &mut rows.built.tally);
        record.reading.take_problem()?;
        if self.has_header {
            columns.check_length(record, &logged.served)?;
        }
        if columns.kind.is_export() {
            // A user's rule may call a class `none`.
            logged.class = logged.class.or(record.json()["class"]
                .text()
                .filter(|class| !class.is_empty()));
        }
        columns.adjust(record, &mut logged, rows)?;
        if let Some(mut pending) = rows.row_of(record, logged)? {
            if !columns.ours.is_empty() {
                columns.fill_our_columns(record, &mut pending.row)?;
            }
            rows.add(pending);
        }
        Ok(())
    }
}
