//! Any number of rows, in order of arrival. Rows may be added in any order, and only their small
//! index entries are sorted.

use std::collections::BTreeSet;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::keywords::Part;
use super::loss::Missing;
use super::name::Name;
use super::row::Row;
use super::time::Time;
use crate::spill::{self, Cursor, SpillVec};

/// The memory for packed rows. It keeps tables of some 50,000 rows off the disk.
const MEMORY: usize = 8 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    arrival_us: i64,
    /// Orders rows that arrive together.
    rank: u32,
    length: u32,
    start: u64,
}

impl Entry {
    fn bytes(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.length as usize
    }
}

/// What occurs among the rows, which saves a pass over them to find out.
#[derive(Default)]
pub struct Contents {
    pub classes: BTreeSet<Name>,
    pub models: BTreeSet<Name>,
    pub highest_copy: u32,
    pub has_hashes: bool,
    pub has_server_state: bool,
    /// Whether some row has a session's name or a tool's result.
    pub has_signs_of_sessions: bool,
    pub may_have_parents: bool,
    pub missing: Missing,
    /// How many rows have the steps that they took in production, and the sum of their tokens a
    /// step.
    rows_with_steps: f64,
    tokens_per_step_sum: f64,
}

impl Contents {
    /// The mean of the rows' tokens a step in production. `None` if they show next to no accepted
    /// draft: that server did not speculate, so they say nothing about one that does.
    pub fn recorded_tokens_per_step(&self) -> Option<f64> {
        const LEAST_SIGN: f64 = 1.01;
        let mean = self.tokens_per_step_sum / self.rows_with_steps;
        (mean >= LEAST_SIGN).then_some(mean)
    }
    fn add(&mut self, row: &Row) {
        if !self.classes.contains(&row.class) {
            self.classes.insert(row.class.clone());
        }
        if let Some(model) = &row.shape.model
            && !self.models.contains(model)
        {
            self.models.insert(model.clone());
        }
        self.highest_copy = self.highest_copy.max(row.copy);
        let shape = &row.shape;
        self.may_have_parents |= shape
            .parent_id
            .or(shape.reply_hash)
            .or(shape.parent_agent_hash)
            .is_some()
            || !shape.reply_keys.is_empty();
        self.missing.add(row.missing);
        if let Some(tokens_per_step) = row.recorded_tokens_per_step() {
            self.rows_with_steps += 1.0;
            self.tokens_per_step_sum += tokens_per_step;
        }
        self.has_server_state |= shape.server_state;
        self.has_signs_of_sessions |=
            shape.session.is_some() || shape.parts.contains(&Part::ToolResult);
        self.has_hashes |= !row.shape.prefix_hashes.is_empty();
    }
}

pub struct Rows {
    entries: SpillVec<Entry>,
    bytes: SpillVec<u8>,
    contents: Contents,
}

impl Default for Rows {
    fn default() -> Self {
        Self {
            entries: SpillVec::default(),
            bytes: SpillVec::with_memory(MEMORY),
            contents: Contents::default(),
        }
    }
}

impl Rows {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    pub fn get(&self, index: usize) -> Row {
        let mut bytes = Vec::new();
        self.bytes.read(self.entries.get(index).bytes(), &mut bytes);
        Row::unpack(&bytes)
    }

    pub fn iter(&self) -> impl Iterator<Item = Row> + Clone {
        self.range(0..self.len())
    }

    pub fn range(&self, range: Range<usize>) -> impl Iterator<Item = Row> + Clone {
        let mut cursor = self.cursor();
        self.entries.range(range).map(move |entry| cursor.at(entry))
    }

    /// The rows, with the count of missing requests shared evenly among them. Any part of them then
    /// has its share.
    pub fn sharing_missing(&self) -> impl Iterator<Item = Row> + Clone {
        let missing = self.contents.missing;
        self.iter().enumerate().map(move |(index, row)| Row {
            missing: missing.part_of_row(index, self.len()),
            ..row
        })
    }

    /// The rows that `keeps` picks. They get their share of the missing requests, which could be of
    /// any kind.
    pub fn filtered(&self, mut keeps: impl FnMut(&Row) -> bool) -> Self {
        let kept: Self = self.iter().filter(|row| keeps(row)).collect();
        if self.contents.missing == Missing::default() {
            return kept;
        }
        let missing = |index| self.contents.missing.part_of_row(index, self.len());
        kept.iter()
            .enumerate()
            .map(|(index, row)| Row {
                missing: missing(index),
                ..row
            })
            .collect()
    }

    pub fn arrivals(&self) -> impl DoubleEndedIterator<Item = Time> + Clone {
        self.entries.iter().map(|entry| Time(entry.arrival_us))
    }

    pub fn cursor(&self) -> RowCursor<'_> {
        RowCursor {
            entries: self.entries.cursor(),
            bytes: self.bytes.cursor(),
            packed: Vec::new(),
        }
    }
}

/// Reads rows by their index. It is fast if they lie close together.
#[derive(Clone)]
pub struct RowCursor<'a> {
    entries: Cursor<'a, Entry>,
    bytes: Cursor<'a, u8>,
    packed: Vec<u8>,
}

impl RowCursor<'_> {
    pub fn get(&mut self, index: usize) -> Row {
        let entry = self.entries.get(index);
        self.at(entry)
    }

    fn at(&mut self, entry: Entry) -> Row {
        self.packed.clear();
        self.bytes.read(entry.bytes(), &mut self.packed);
        Row::unpack(&self.packed)
    }
}

/// Rows in the order in which they came.
#[derive(Default)]
pub struct RowsBuilder {
    rows: Rows,
    packed: Vec<u8>,
}

impl RowsBuilder {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn get(&self, index: usize) -> Row {
        self.rows.get(index)
    }

    /// Adds a row. Rows that arrive together keep the order in which they are pushed.
    pub fn push(&mut self, row: &Row) {
        self.push_ranked(row, 0);
    }

    /// Adds a row. Rows that arrive together are ordered by `rank`.
    pub fn push_ranked(&mut self, row: &Row, rank: u32) {
        let entry = self.store(row, rank);
        self.rows.entries.push(entry);
    }

    fn store(&mut self, row: &Row, rank: u32) -> Entry {
        self.packed.clear();
        row.pack(&mut self.packed);
        let start = self.rows.bytes.len() as u64;
        self.rows.bytes.extend_from_slice(&self.packed);
        self.rows.contents.add(row);
        Entry {
            arrival_us: row.arrival.0,
            rank,
            length: self.packed.len() as u32,
            start,
        }
    }

    pub fn finish(self) -> Rows {
        let entries = spill::sorted(self.rows.entries.drain(), |entry| {
            (entry.arrival_us, entry.rank)
        });
        Rows {
            entries,
            ..self.rows
        }
    }
}

impl FromIterator<Row> for Rows {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        let mut builder = RowsBuilder::default();
        rows.into_iter().for_each(|row| builder.push(&row));
        builder.finish()
    }
}
