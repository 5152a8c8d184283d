//! The rows of all files while they wait for what only the whole input can tell: their times'
//! unit, their senders' habits, and which of them repeat others.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::cache_counts::Habits;
use crate::spill::{self, SpillVec};
use crate::trace::{Row, Time};

/// What a packed row still needs.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Unsettled {
    /// Whose habit decides the input count. Zero if that count is whole already.
    pub sender: u64,
    pub written: u32,
    /// Whether the prefix hashes are the file's own, which mean nothing beyond it.
    pub has_foreign_blocks: u32,
}

pub fn pack(row: &Row, unsettled: Unsettled, out: &mut Vec<u8>) {
    out.extend_from_slice(bytemuck::bytes_of(&unsettled));
    row.pack(out);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    pub arrival_us: i64,
    /// Where the packed row starts. In a repeat, the index of the row that it repeats.
    start: u64,
    /// The row's number among those of its file, from which its id derives.
    pub number: u32,
    length: u32,
    pub file: u32,
    state: u32,
}

const KEPT: u32 = 0;
/// The record repeats another, and takes no number.
const REPEAT: u32 = 1;
/// The row has become part of another, or was bad.
const GONE: u32 = 2;

/// The memory for the entries and for the packed rows. Most repeats are then found without the
/// disk, and tables of some 50,000 rows stay off it.
const ENTRY_MEMORY: usize = 16 << 20;
const ROW_MEMORY: usize = 8 << 20;

pub struct Store {
    entries: SpillVec<Entry>,
    bytes: SpillVec<u8>,
    pub habits: Habits,
}

impl Default for Store {
    fn default() -> Self {
        Self {
            entries: SpillVec::with_memory(ENTRY_MEMORY),
            bytes: SpillVec::with_memory(ROW_MEMORY),
            habits: Habits::default(),
        }
    }
}

impl Store {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Adds packed rows. Each has a length, and a time unless it is bad.
    pub fn extend(
        &mut self,
        bytes: &SpillVec<u8>,
        rows: impl Iterator<Item = (u32, Option<i64>)>,
        file: usize,
    ) {
        let mut start = self.bytes.len() as u64;
        self.bytes.append(bytes);
        for (length, arrival_us) in rows {
            self.entries.push(Entry {
                arrival_us: arrival_us.unwrap_or(0),
                start,
                number: 0,
                length,
                file: file as u32,
                state: if arrival_us.is_some() { KEPT } else { GONE },
            });
            start += u64::from(length);
        }
    }

    /// Gives the latest rows their times, passing over bad rows.
    pub fn set_latest_times(&mut self, first: usize, mut times: impl Iterator<Item = i64>) {
        self.entries.change(first..self.len(), |_, entry| {
            if entry.state == KEPT {
                entry.arrival_us = times.next().expect("each good row has a time");
            }
        });
    }

    pub fn remove_latest(&mut self, first: usize) {
        self.entries
            .change(first..self.len(), |_, entry| entry.state = GONE);
    }

    pub fn arrival_us(&self, index: usize) -> i64 {
        self.entries.get(index).arrival_us
    }

    /// The row at `index` or, for a repeat, the row that it repeats.
    pub fn get(&self, index: usize) -> Option<Stored> {
        let entry = self.entries.get(index);
        match entry.state {
            REPEAT => self.get(entry.start as usize),
            GONE => None,
            _ => {
                let mut bytes = Vec::with_capacity(entry.length as usize);
                self.bytes.read(entry.bytes(), &mut bytes);
                let (row, unsettled) = unpack(&bytes, entry, &self.habits);
                Some(Stored {
                    row,
                    index,
                    entry,
                    unsettled,
                })
            }
        }
    }

    /// Writes back a row that was changed.
    pub fn put(&mut self, stored: &Stored) {
        let mut packed = Vec::with_capacity(stored.entry.length as usize * 2);
        let unsettled = Unsettled {
            sender: 0,
            ..stored.unsettled
        };
        pack(&stored.row, unsettled, &mut packed);
        let entry = Entry {
            arrival_us: stored.row.arrival.0,
            start: self.bytes.len() as u64,
            length: packed.len() as u32,
            ..stored.entry
        };
        self.bytes.extend_from_slice(&packed);
        self.entries.set(stored.index, entry);
    }

    pub fn mark_as_repeat(&mut self, stored: &Stored, of: usize) {
        let entry = Entry {
            state: REPEAT,
            start: of as u64,
            ..stored.entry
        };
        self.entries.set(stored.index, entry);
    }

    pub fn remove(&mut self, stored: &Stored) {
        let entry = Entry {
            state: GONE,
            ..stored.entry
        };
        self.entries.set(stored.index, entry);
    }

    /// Numbers the rows of each file, and shows `visit` the index and the entry of each that is
    /// kept. Gives them in order of arrival.
    pub fn finish(self, mut visit: impl FnMut(usize, &Entry)) -> Sorted {
        let (mut file, mut next_number) = (0, 0);
        let numbered = self
            .entries
            .drain()
            .enumerate()
            .filter_map(|(index, mut entry)| {
                if entry.file != file {
                    (file, next_number) = (entry.file, 0);
                }
                entry.number = next_number;
                next_number += u32::from(entry.state != REPEAT);
                (entry.state == KEPT)
                    .then_some(entry)
                    .inspect(|entry| visit(index, entry))
            });
        Sorted {
            entries: spill::sorted(numbered, |entry| entry.arrival_us),
            bytes: self.bytes,
            habits: self.habits,
        }
    }
}

impl Entry {
    fn bytes(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.length as usize
    }
}

fn unpack(bytes: &[u8], entry: Entry, habits: &Habits) -> (Row, Unsettled) {
    let (start, rest) = bytes.split_at(size_of::<Unsettled>());
    let unsettled: Unsettled = bytemuck::pod_read_unaligned(start);
    let mut row = Row::unpack(rest);
    row.arrival = Time(entry.arrival_us);
    habits.apply(&mut row, unsettled.sender, unsettled.written);
    (row, unsettled)
}

/// A row, with its place in the store.
pub struct Stored {
    pub row: Row,
    pub index: usize,
    pub entry: Entry,
    pub unsettled: Unsettled,
}

pub struct Sorted {
    pub entries: SpillVec<Entry>,
    bytes: SpillVec<u8>,
    pub habits: Habits,
}

impl Sorted {
    pub fn rows(&self) -> impl Iterator<Item = Stored> {
        let mut cursor = self.bytes.cursor();
        let mut packed = Vec::new();
        self.entries.iter().enumerate().map(move |(index, entry)| {
            packed.clear();
            cursor.read(entry.bytes(), &mut packed);
            let (row, unsettled) = unpack(&packed, entry, &self.habits);
            Stored {
                row,
                index,
                entry,
                unsettled,
            }
        })
    }
}
