//! Finds the row whose reply a follow-up holds.

use bytemuck::{Pod, Zeroable};

use super::{Earlier, Relation};
use crate::spill::{OptionalIndex, SpillMap, SpillVec};
use crate::trace::{Part, Row, key_in_copy, prefix};

/// Of the rows that share a key, only this many of the latest are looked at.
const MOST_CANDIDATES: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    row: u32,
    /// The one before it that has the same key.
    earlier: OptionalIndex,
}

#[derive(Default)]
pub struct Replies {
    /// The latest candidate for each of the rows' `reply_keys`, and for each `reply_hash`.
    by_key: SpillMap<Candidate>,
    by_hash: SpillMap<Candidate>,
    earlier: SpillVec<Candidate>,
}

impl Replies {
    pub fn add(&mut self, index: usize, row: &Row) {
        let mut add = |latest: &mut SpillMap<Candidate>, key: u64| {
            let key = key_in_copy(key, row.copy);
            let earlier = latest.get(key).map(|candidate| {
                self.earlier.push(candidate);
                self.earlier.len() - 1
            });
            latest.insert(key, Candidate { row: index as u32, earlier: earlier.into() });
        };
        row.shape.reply_keys.iter().for_each(|key| add(&mut self.by_key, *key));
        row.shape.reply_hash.inspect(|hash| add(&mut self.by_hash, *hash));
    }

    pub fn latest_in(&mut self, row: &Row, earlier: &SpillVec<Earlier>) -> Option<(usize, Relation)> {
        if let Some(parent) = self.by_keys(row, earlier) {
            return Some((parent, Relation::Reply));
        }
        // The hashes of prompts know no session names, and strangers may have said the same.
        let is_named = row.shape.session.is_some() && !row.shape.parent_keys.is_empty();
        if is_named { None } else { self.by_hashes(row) }
    }

    /// The key that fits the fewest rows says the most: some servers give every call the same id.
    fn by_keys(&self, row: &Row, earlier: &SpillVec<Earlier>) -> Option<usize> {
        let mut fewest: Vec<usize> = Vec::new();
        for key in &row.shape.parent_keys {
            let before = |candidate: &Candidate| Some(self.earlier.get(candidate.earlier.get()?));
            let candidates = std::iter::successors(self.by_key.get(key_in_copy(*key, row.copy)), before);
            let rows: Vec<usize> = candidates.take(MOST_CANDIDATES).map(|found| found.row as usize).collect();
            if rows.len() == 1 {
                return rows.first().copied();
            }
            if fewest.is_empty() || !rows.is_empty() && rows.len() < fewest.len() {
                fewest = rows;
            }
        }
        fewest.into_iter().max_by_key(|index| {
            let candidate = earlier.get(*index);
            (candidate.has_ended_by(row.arrival.0), candidate.is_followed == 0, *index)
        })
    }

    /// For a prompt that holds an earlier prompt and its reply unchanged.
    fn by_hashes(&mut self, row: &Row) -> Option<(usize, Relation)> {
        let parts = &row.shape.parts;
        if !parts.contains(&Part::Assistant) {
            return None;
        }
        let blocks = prefix::blocks(row);
        let mut replies = blocks.iter().rev().filter(|block| parts.get(block.part) == Some(&Part::Assistant));
        let (block, parent) =
            replies.find_map(|block| Some((block, self.by_hash.get(key_in_copy(block.hash, row.copy))?)))?;
        // Identical conversations have identical hashes. Each follow-up takes another of the
        // candidates, so that they do not all merge into one session.
        if let Some(twin) = parent.earlier.get() {
            self.by_hash.insert(key_in_copy(block.hash, row.copy), self.earlier.get(twin));
        }
        // A last part that is the assistant's is the start of the reply to come.
        let later = parts[..parts.len() - 1].get(block.part + 1..).unwrap_or_default();
        let relation =
            if later.contains(&Part::Assistant) { Relation::EarlierReply } else { Relation::Reply };
        Some((parent.row as usize, relation))
    }
}
