//! Joins the batches of all the files of a command, and gives their rows in order of arrival.

use std::time::Duration;

use super::attempts::{self, Attempt};
use super::builder::{Built, Severity};
use super::cache_counts::Senders;
use super::logged::Kind;
use super::nested_spans::{self, SpanLink};
use super::repeats::{self, Identity};
use super::store::{Sorted, Store, Stored};
use super::tally::{Gaps, Tally};
use super::turns::Turns;
use crate::error::ReadError;
use crate::import::bad_rows::BadRows;
use crate::import::clock::{Clock, Units};
use crate::import::hints::Hints;
use crate::import::merge::Scanned;
use crate::import::prefixes::{Assumed, SharedPrefix};
use crate::import::pseudonyms::Pseudonyms;
use crate::import::survey::Survey;
use crate::seed;
use crate::spill::{SpillMap, SpillVec};
use crate::table::select;
use crate::trace::{Loss, Losses, Missing, Row, Time};
use crate::units::counted;

/// A file whose rows have been collected.
pub struct Source {
    pub kind: Kind,
    /// The hash of the file's checksum, from which its rows' ids derive.
    pub id: u64,
    /// Whether the format may have only whole seconds.
    pub may_be_coarse: bool,
}

/// What is kept of the file that is being read.
#[derive(Default)]
struct OpenFile {
    first_row: usize,
    /// The first row whose time the clock has yet to settle.
    first_unsettled: Option<usize>,
    clock: Clock,
    scanned: Scanned,
}

pub struct Collector<'a> {
    hints: &'a Hints,
    store: Store,
    sources: Vec<Source>,
    file: OpenFile,
    identities: SpillVec<Identity>,
    spans: SpillVec<SpanLink>,
    attempts: SpillVec<Attempt>,
    /// Keys by which rows name their parents, each with the index of the row that has it.
    keys: SpillVec<[u64; 2]>,
    senders: Senders,
    bad_rows: BadRows,
    pub survey: Survey,
    pub tally: Tally,
    /// The losses that every row has.
    pub losses: Losses,
}

impl<'a> Collector<'a> {
    pub fn new(hints: &'a Hints) -> Self {
        Self {
            hints,
            store: Store::default(),
            sources: Vec::new(),
            file: OpenFile::default(),
            identities: SpillVec::default(),
            spans: SpillVec::default(),
            attempts: SpillVec::default(),
            keys: SpillVec::default(),
            senders: Senders::default(),
            bad_rows: BadRows::new(hints),
            survey: Survey::default(),
            tally: Tally::default(),
            losses: Losses::default(),
        }
    }

    /// Whether some file brings its own ids, so that another may hold the same rows.
    pub fn has_rows_with_ids(&self) -> bool {
        self.sources.iter().any(|source| source.kind.has_ids())
    }

    pub fn has_rows(&self) -> bool {
        self.store.len() > 0
    }

    /// Takes the next batch of the file that is being read.
    pub fn add(&mut self, built: Built) -> Result<(), ReadError> {
        for (place, problem, severity) in &built.problems {
            match severity {
                Severity::Torn => self.bad_rows.leave_out(*place, problem),
                Severity::BadRow => self.bad_rows.reject(*place, problem)?,
                Severity::Fatal => return Err(place.has(problem)),
            }
        }
        let first = self.store.len();
        let mut rows = Vec::with_capacity(built.added.len());
        for (added, index) in built.added.iter().zip(first..) {
            let arrival_us = match self.file.clock.keep(added.place, added.stamp) {
                Ok(Some(us)) => Some(us),
                Ok(None) => {
                    self.file.first_unsettled.get_or_insert(index);
                    Some(0)
                }
                Err(problem) => self.bad_rows.reject(added.place, problem).map(|()| None)?,
            };
            rows.push((added.length, arrival_us));
        }
        self.store
            .extend(&built.bytes, rows.into_iter(), self.sources.len());
        for mut identity in built.identities {
            identity.row += first as u32;
            self.identities.push(identity);
        }
        for mut link in built.spans {
            link.row = { link.row }.get().map(|row| first + row).into();
            self.spans.push(link);
        }
        for mut attempt in built.attempts {
            attempt.row += first as u32;
            self.attempts.push(attempt);
        }
        for (key, row) in built.keys {
            self.keys.push([key, first as u64 + u64::from(row)]);
        }
        self.senders.absorb(built.senders);
        self.file.scanned.absorb(&built.scanned);
        self.survey.absorb(built.survey);
        self.tally.absorb(built.tally);
        Ok(())
    }

    /// Ends the file that was being read, and gives what is known of its rows.
    pub fn end_file(
        &mut self,
        source: Source,
        units: Units,
        notes: &mut Vec<String>,
    ) -> Result<Scanned, ReadError> {
        let next = OpenFile {
            first_row: self.store.len(),
            ..OpenFile::default()
        };
        let mut file = std::mem::replace(&mut self.file, next);
        let times = file.clock.settle(self.hints, units, notes)?;
        if let Some(first) = file.first_unsettled {
            self.store.set_latest_times(first, times.drain());
        }
        if !source.kind.has_ids() {
            file.clock.refuse_a_stray_time()?;
        }
        if self.store.len() > file.first_row
            && self.sources.iter().any(|known| known.id == source.id)
        {
            self.tally.leave_out("files that are a copy of another", 1);
            self.store.remove_latest(file.first_row);
        }
        self.sources.push(source);
        Ok(file.scanned)
    }

    /// Shows `visit` the rows in order of arrival, and gives the notes on them.
    pub fn finish(
        mut self,
        pseudonyms: &mut Pseudonyms,
        visit: &mut dyn FnMut(Row, Kind),
    ) -> Vec<String> {
        self.store.habits = self.senders.decide();
        let repeats = repeats::merge(self.identities, &mut self.store)
            + nested_spans::merge(self.spans, &mut self.store);
        if let retried @ 1.. = attempts::drop_retried(self.attempts, &mut self.store) {
            self.tally.leave_out(
                "failed attempts that the gateway retried with success",
                retried,
            );
        }
        let (sorted, ids_of_keys) = number(self.store, self.keys, &self.sources);
        let mut missing = self.bad_rows.missing();
        missing.add(self.tally.unsaved);
        self.losses
            .add_if(self.tally.has_no_statuses, Loss::NoStatus);
        self.losses
            .add_if(self.tally.has_no_arrivals, Loss::NoArrival);

        let arrivals = || sorted.entries.iter().map(|entry| Time(entry.arrival_us));
        let is_coarse = self.sources.iter().any(|source| source.may_be_coarse)
            && arrivals().all(|time| time.0 % 1_000_000 == 0);
        if is_coarse {
            self.tally.say(
                "its times are whole seconds, so the requests of each second are spread evenly \
                 over it",
            );
        }
        let mut spread = select::spread_times(arrivals(), Duration::from_secs(1));
        let mut finisher = Finisher {
            hints: self.hints,
            ids_of_keys,
            pseudonyms,
            turns: Turns::default(),
            histories: Assumed::new(SharedPrefix::Cached),
            gaps: Gaps::default(),
            knows_streams: self.tally.knows_streams,
        };
        for mut stored in sorted.rows() {
            let source = &self.sources[stored.entry.file as usize];
            if is_coarse {
                stored.row.arrival = spread.next().expect("each row has a time");
            }
            if missing != Missing::default() {
                stored
                    .row
                    .missing
                    .add(missing.part_of_row(stored.index, sorted.entries.len()));
            }
            stored.row.losses = stored.row.losses.and(self.losses);
            visit(finisher.finish(stored, source), source.kind);
        }

        let mut notes = Vec::from_iter(self.bad_rows.note());
        notes.extend(self.tally.left_out());
        if repeats > 0 {
            notes.push(format!(
                "merged {} that repeated a request",
                counted(repeats, "record")
            ));
        }
        notes.extend(
            finisher
                .gaps
                .notes(self.tally.knows_streams, self.hints.shared_prefix),
        );
        notes.extend(sorted.habits.notes());
        notes.extend(self.tally.other_notes());
        notes
    }
}

/// Numbers and sorts the rows. Also gives the id of the row that has each key of a file.
fn number(store: Store, keys: SpillVec<[u64; 2]>, sources: &[Source]) -> (Sorted, SpillMap<u64>) {
    let mut ids = SpillMap::default();
    let mut keys = keys.drain().peekable();
    let sorted = store.finish(|index, entry| {
        while let Some([key, row]) = keys.next_if(|[_, row]| *row <= index as u64) {
            if row == index as u64 {
                let source = sources[entry.file as usize].id;
                ids.insert(
                    seed::mix(source, key),
                    seed::id(source, entry.number.into()),
                );
            }
        }
    });
    (sorted, ids)
}

/// Gives each row, in order of arrival, what depends on the rows before it.
struct Finisher<'a> {
    hints: &'a Hints,
    ids_of_keys: SpillMap<u64>,
    pseudonyms: &'a mut Pseudonyms,
    turns: Turns,
    histories: Assumed,
    gaps: Gaps,
    knows_streams: bool,
}

impl Finisher<'_> {
    fn finish(&mut self, stored: Stored, source: &Source) -> Row {
        let mut row = stored.row;
        if !source.kind.has_ids() {
            row.id = seed::id(source.id, stored.entry.number.into());
            let id_of = |key| self.ids_of_keys.get(seed::mix(source.id, key));
            row.shape.parent_id = row.shape.parent_id.and_then(id_of);
            row.shape.task_start_id = row.shape.task_start_id.and_then(id_of);
        }
        if stored.unsettled.has_foreign_blocks == 1 {
            for hash in &mut row.shape.prefix_hashes {
                *hash = seed::mix(source.id, *hash);
            }
        }
        self.pseudonyms.name_replica(&mut row);
        if !source.kind.is_export() {
            self.pseudonyms.apply(&mut row);
        }
        if !source.kind.is_log() {
            return row;
        }
        if row.shape.parent_id.is_none() {
            self.turns.link(&mut row);
        }
        if source.kind == Kind::Session && self.hints.shared_prefix.is_none() {
            row = self.histories.apply(row);
        }
        row.shape.stream |= !self.knows_streams && row.shape.api.generates();
        self.gaps.add(&row);
        row
    }
}
