//! The simulated prefix cache: chained hashes of whole blocks, of which the least recently used half is
//! forgotten when it is full.

use std::collections::HashSet;

pub const BLOCK_TOKENS: u32 = 16;

pub struct PrefixCache {
    recent: HashSet<u64>,
    older: HashSet<u64>,
    half_capacity: usize,
}

impl PrefixCache {
    pub fn new(tokens: u64) -> Self {
        Self {
            recent: HashSet::new(),
            older: HashSet::new(),
            half_capacity: (tokens / u64::from(BLOCK_TOKENS) / 2) as usize,
        }
    }

    /// How many leading tokens of a prompt are held.
    pub fn held_tokens(&self, blocks: &[u64]) -> u32 {
        blocks.iter().take_while(|block| self.recent.contains(block) || self.older.contains(block)).count()
            as u32
            * BLOCK_TOKENS
    }

    pub fn insert(&mut self, blocks: &[u64]) {
        for &block in blocks.iter().take(self.half_capacity) {
            if self.recent.len() >= self.half_capacity {
                self.older = std::mem::take(&mut self.recent);
            }
            self.recent.insert(block);
        }
    }

    pub fn clear(&mut self) {
        self.recent.clear();
        self.older.clear();
    }
}
