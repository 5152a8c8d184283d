//! Any file with a time and two token counts in each record, read by the names of its columns.

pub mod advice;
mod cache;
mod columns;
mod names;

use std::borrow::Cow;

use columns::Family;
pub use columns::{COLUMN_OF_EXPORTS, Columns, missing};
use foldhash::HashSet;

use super::format::Reader;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::hints::Hints;
use crate::import::rows::mapping::{self, Cells, Meaning};
use crate::import::rows::{Builder, Logged};
use crate::import::survey::{COLUMN_DEPTH, Survey};
use crate::seed;
use crate::trace::{COLUMNS, Outcome, Row};
use crate::wire::json::Json;

/// Records with further sets of keys than this have data for keys.
const MOST_KEY_SETS: usize = 4096;

pub struct Table {
    pub columns: Columns,
    survey: Survey,
    /// Whether the records are rows of cells under one header.
    has_header: bool,
    /// The hashes of the sets of keys that JSON records have had.
    key_sets: HashSet<u64>,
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
            key_sets: HashSet::default(),
        })
    }

    /// Takes up columns that the first records of a JSON file lacked.
    fn take_new_keys(&mut self, record: Field) -> Result<(), String> {
        if self.has_header
            || self.key_sets.len() >= MOST_KEY_SETS
            || !self
                .key_sets
                .insert(hash_of_keys(record.json(), COLUMN_DEPTH))
        {
            return Ok(());
        }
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
        Ok(())
    }

    /// A clock time without a date goes with the row's date.
    fn stamp_with_date(&self, record: Field) -> Option<Stamp> {
        let date = record.at_path(self.columns.date.as_ref()?)?;
        let time = record.at_path(&self.columns.get(Meaning::Time)?.path)?;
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
        let columns = &self.columns;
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
        let lacks_cell = |meaning| {
            columns.get(meaning).is_some_and(|column| {
                record
                    .at_path(&column.path)
                    .is_some_and(|cell| cell.field().json().is_null())
            })
        };
        if self.has_header
            && served.outcome.is_none()
            && served.input_tokens.is_some() != served.output_tokens.is_some()
            && (lacks_cell(Meaning::Input) || lacks_cell(Meaning::Output))
        {
            return Err("it has fewer fields than the header, so a token count is empty".into());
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
        let is_export = self.columns.kind.is_export();
        for (position, name) in &self.columns.ours {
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
        row.check()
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
        self.take_new_keys(record)?;
        let with_date = self.stamp_with_date(record);
        let mut logged = Logged {
            arrival: with_date,
            ..Logged::default()
        };
        logged.cache.input = self.columns.input_count;
        // The habit of one table says nothing of another's.
        logged.cache.sender = rows.context.file;
        let is_read =
            |column: &&mapping::Column| with_date.is_none() || column.meaning != Meaning::Time;
        let cells = Cells::of(
            self.columns.mapped.iter().filter(is_read),
            record,
            &mut rows.built.tally,
        );
        cells.fill(&mut logged, &mut rows.built.tally);
        record.reading.take_problem()?;
        if self.columns.kind.is_export() {
            // A user's rule may call a class `none`.
            logged.class = logged.class.or(record.json()["class"]
                .text()
                .filter(|class| !class.is_empty()));
        }
        self.adjust(record, &mut logged, rows)?;
        if let Some(mut pending) = rows.row_of(record, logged)? {
            if !self.columns.ours.is_empty() {
                self.fill_our_columns(record, &mut pending.row)?;
            }
            rows.add(pending);
        }
        Ok(())
    }
}
