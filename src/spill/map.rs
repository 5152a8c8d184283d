//! A map from hashes to small values. Recent entries are in a hash table, and older ones in sorted
//! files that are merged as they grow (a log-structured merge tree).

use bytemuck::Pod;
use foldhash::HashMap;

use super::vec::SpillVec;
use crate::seed;

/// The most entries to keep in memory: as many as fit a hash table of 2^17 slots.
const RECENT_ENTRIES: usize = 114_000;
/// A lookup on disk reads this many keys.
const KEYS_PER_READ: usize = 128;
/// A Bloom filter has two to eight bytes for each key, up to 16 MiB. That size spares the disk four
/// of five lookups of a missing key among 40 million.
const KEYS_PER_WORD: usize = 4;
const MOST_FILTER_WORDS: usize = 2 << 20;

pub struct SpillMap<V> {
    recent: HashMap<u64, V>,
    most_recent: usize,
    /// The sorted runs on disk, oldest first. Each is over twice as long as the next.
    older: Vec<Sorted<V>>,
    filter: Vec<u64>,
}

impl<V> Default for SpillMap<V> {
    fn default() -> Self {
        Self {
            recent: HashMap::default(),
            most_recent: RECENT_ENTRIES,
            older: Vec::new(),
            filter: Vec::new(),
        }
    }
}

/// A key's word in a filter whose length is a power of two, and its bits there.
fn in_filter(key: u64, words: usize) -> (usize, u64) {
    let hash = seed::mix(0, key);
    let bits = 1 << (hash >> 58) | 1 << (hash >> 52 & 63) | 1 << (hash >> 46 & 63);
    (hash as usize & words.wrapping_sub(1), bits)
}

fn add_to_filter(filter: &mut [u64], keys: impl Iterator<Item = u64>) {
    for key in keys {
        let (word, bits) = in_filter(key, filter.len());
        filter[word] |= bits;
    }
}

impl<V: Pod> SpillMap<V> {
    pub fn insert(&mut self, key: u64, value: V) {
        if self.recent.len() >= self.most_recent {
            self.spill();
        }
        self.recent.insert(key, value);
    }

    pub fn get(&self, key: u64) -> Option<V> {
        self.recent
            .get(&key)
            .copied()
            .or_else(|| self.get_older(key))
    }

    /// As `get`, but also brings the entry back into memory. An entry that all rows use would
    /// otherwise end up in the oldest run, which is searched last.
    pub fn recall(&mut self, key: u64) -> Option<V> {
        self.recent.get(&key).copied().or_else(|| {
            self.get_older(key)
                .inspect(|value| self.insert(key, *value))
        })
    }

    fn get_older(&self, key: u64) -> Option<V> {
        let (word, bits) = in_filter(key, self.filter.len());
        if self.filter.get(word)? & bits != bits {
            return None;
        }
        self.older.iter().rev().find_map(|sorted| sorted.get(key))
    }

    fn spill(&mut self) {
        let on_disk: usize = self.older.iter().map(|sorted| sorted.keys.len()).sum();
        let words = (on_disk + self.recent.len()) / KEYS_PER_WORD;
        if self.filter.len() < words.min(MOST_FILTER_WORDS) {
            self.filter = vec![0; (2 * words).next_power_of_two().min(MOST_FILTER_WORDS)];
            add_to_filter(
                &mut self.filter,
                self.older.iter().flat_map(|sorted| sorted.keys.iter()),
            );
        }
        add_to_filter(&mut self.filter, self.recent.keys().copied());
        let mut entries = Vec::from_iter(self.recent.drain());
        entries.sort_unstable_by_key(|(key, _)| *key);
        let mut newest = Sorted::new();
        entries
            .into_iter()
            .for_each(|(key, value)| newest.push(key, value));
        while let Some(older) = self
            .older
            .pop_if(|older| older.keys.len() <= 2 * newest.keys.len())
        {
            newest = older.merged_with(newest);
        }
        self.older.push(newest);
    }
}

struct Sorted<V> {
    keys: SpillVec<u64>,
    values: SpillVec<V>,
    /// The first key of each group of `KEYS_PER_READ` keys.
    firsts: Vec<u64>,
}

impl<V: Pod> Sorted<V> {
    fn new() -> Self {
        Self {
            keys: SpillVec::with_memory(0),
            values: SpillVec::with_memory(0),
            firsts: Vec::new(),
        }
    }

    fn push(&mut self, key: u64, value: V) {
        if self.keys.len().is_multiple_of(KEYS_PER_READ) {
            self.firsts.push(key);
        }
        self.keys.push(key);
        self.values.push(value);
    }

    fn get(&self, key: u64) -> Option<V> {
        let start = self
            .firsts
            .partition_point(|first| *first <= key)
            .checked_sub(1)?
            * KEYS_PER_READ;
        let mut keys = Vec::new();
        self.keys
            .read(start..self.keys.len().min(start + KEYS_PER_READ), &mut keys);
        Some(self.values.get(start + keys.binary_search(&key).ok()?))
    }

    fn merged_with(self, newer: Self) -> Self {
        let mut merged = Self::new();
        let mut older = self.keys.drain().zip(self.values.drain()).peekable();
        for (key, value) in newer.keys.drain().zip(newer.values.drain()) {
            while let Some((old_key, old_value)) = older.next_if(|(old_key, _)| *old_key <= key) {
                if old_key < key {
                    merged.push(old_key, old_value);
                }
            }
            merged.push(key, value);
        }
        older.for_each(|(key, value)| merged.push(key, value));
        merged
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;

    #[test]
    fn it_holds_what_a_hash_map_holds() {
        let mut map = SpillMap {
            most_recent: 300,
            ..SpillMap::default()
        };
        let mut plain = HashMap::default();
        let mut rng = seed::rng(1);
        for value in 0..60_000u32 {
            let key = rng.random_range(0..40_000);
            assert_eq!(map.recall(key / 2), plain.get(&(key / 2)).copied());
            map.insert(key, value);
            plain.insert(key, value);
        }
        assert!((0..41_000).all(|key| map.get(key) == plain.get(&key).copied()));
    }
}
