//! Finds the row whose reply a follow-up holds.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use super::link::{Earlier, Relation};
use crate::spill::{OptionalIndex, SpillMap, SpillVec};
use crate::trace::{Part, Row, key_in_copy, prefix};

/// Of the rows that share a key, only this many of the latest are looked at.
const MOST_CANDIDATES: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    row: u32,
    /// The previous candidate with the same key.
    earlier: OptionalIndex,
}

/// How well an earlier row fits as a parent. The fields compare in the order of their weight.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// The row has the first of the follow-up's keys, which is the surest.
    has_surest_key: bool,
    has_ended: bool,
    is_same_application: bool,
    has_no_follow_up: bool,
    matching_keys: u32,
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
            latest.insert(
                key,
                Candidate {
                    row: index as u32,
                    earlier: earlier.into(),
                },
            );
        };
        for key in &row.shape.reply_keys {
            add(&mut self.by_key, *key);
        }
        if let Some(hash) = row.shape.reply_hash {
            add(&mut self.by_hash, hash);
        }
    }

    pub fn latest_in(
        &mut self,
        row: &Row,
        earlier: &SpillVec<Earlier>,
    ) -> Option<(usize, Relation)> {
        if let Some(parent) = self.by_keys(row, earlier) {
            return Some((parent, Relation::Reply));
        }
        // A row with a session's name and keys is not matched by hashes. They ignore the name, and
        // another user may have said the same.
        let is_named = row.shape.session.is_some() && !row.shape.parent_keys.is_empty();
        if is_named { None } else { self.by_hashes(row) }
    }

    /// Finds the parent by the row's `parent_keys`. `None` also if several replies fit equally
    /// well, since a guess could join unrelated conversations.
    fn by_keys(&self, row: &Row, earlier: &SpillVec<Earlier>) -> Option<usize> {
        let mut ranks: BTreeMap<usize, Rank> = BTreeMap::new();
        for (key_index, key) in row.shape.parent_keys.iter().enumerate() {
            let before = |candidate: &Candidate| Some(self.earlier.get(candidate.earlier.get()?));
            let candidates =
                std::iter::successors(self.by_key.get(key_in_copy(*key, row.copy)), before);
            for candidate in candidates.take(MOST_CANDIDATES) {
                let rank = ranks.entry(candidate.row as usize).or_default();
                rank.has_surest_key |= key_index == 0;
                rank.matching_keys += 1;
            }
            if key_index == 0 && ranks.len() == 1 {
                break;
            }
        }
        for (index, rank) in &mut ranks {
            let candidate = earlier.get(*index);
            rank.has_ended = candidate.has_ended_by(row.arrival.0);
            rank.is_same_application = Some(candidate.application) == row.shape.application_hash;
            rank.has_no_follow_up = candidate.is_followed == 0;
        }
        let (best, parent) = ranks.iter().map(|(index, rank)| (*rank, *index)).max()?;
        // Between two conversations that are the same so far, either choice is right.
        let is_twin = |index: usize| earlier.get(index).reply == earlier.get(parent).reply;
        let is_certain = best.has_surest_key
            || ranks
                .iter()
                .all(|(index, rank)| *rank < best || is_twin(*index));
        is_certain.then_some(parent)
    }

    /// Finds the parent of a prompt that holds an earlier prompt and its reply unchanged.
    fn by_hashes(&mut self, row: &Row) -> Option<(usize, Relation)> {
        let parts = &row.shape.parts;
        if !parts.contains(&Part::Assistant) {
            return None;
        }
        let blocks = prefix::blocks(row);
        let mut replies = blocks
            .iter()
            .rev()
            .filter(|block| parts.get(block.part) == Some(&Part::Assistant));
        let (block, parent) = replies.find_map(|block| {
            Some((block, self.by_hash.get(key_in_copy(block.hash, row.copy))?))
        })?;
        // Identical conversations have identical hashes. Each follow-up takes another of the
        // candidates, so that they do not all merge into one session.
        if let Some(twin) = parent.earlier.get() {
            self.by_hash
                .insert(key_in_copy(block.hash, row.copy), self.earlier.get(twin));
        }
        // A last part that is the assistant's is the start of the reply to come.
        let later = parts[..parts.len() - 1]
            .get(block.part + 1..)
            .unwrap_or_default();
        let relation = if later.contains(&Part::Assistant) {
            Relation::EarlierReply
        } else {
            Relation::Reply
        };
        Some((parent.row as usize, relation))
    }
}
