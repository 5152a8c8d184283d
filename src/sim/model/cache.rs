//! The KV cache of a modelled server. Requests share the blocks of a common prefix. A block that
//! none of them uses stays until its room is needed, the least recently used first.

use std::collections::VecDeque;

use foldhash::HashMap;

/// A block of a prompt. Its hash covers all of the text up to the block's end.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub hash: u64,
    /// Where the block ends, in tokens from the start of the prompt. A trace knows this only
    /// roughly, so the cache keeps the first value that it is given.
    pub end: u32,
}

struct Stored {
    end: u32,
    tokens: u32,
    users: u32,
    /// The block's latest position in the queue of unused blocks.
    released: u64,
}

#[derive(Default)]
pub struct KvCache {
    blocks: HashMap<u64, Stored>,
    /// The unused blocks, the oldest first. An entry is void if its block has been used again
    /// since.
    unused: VecDeque<(u64, u64)>,
    releases: u64,
    pub used_tokens: u64,
    unused_tokens: u64,
}

/// How many leading tokens of a prompt are in the cache, and how many of those a running request
/// uses.
#[derive(Clone, Copy, Default)]
pub struct Held {
    pub tokens: u32,
    pub in_use: u32,
}

impl KvCache {
    pub fn held(&self, blocks: &[Block]) -> Held {
        // A block never outlasts those before it, so the held ones come first.
        let end_of = |holds: fn(&Stored) -> bool| {
            let count =
                blocks.partition_point(|block| self.blocks.get(&block.hash).is_some_and(holds));
            blocks[..count]
                .last()
                .and_then(|last| self.blocks.get(&last.hash))
                .map_or(0, |stored| stored.end)
        };
        Held {
            tokens: end_of(|_| true),
            in_use: end_of(|stored| stored.users > 0),
        }
    }

    /// Takes into use the blocks that follow `start` tokens, and returns the token at which they
    /// end.
    pub fn acquire(&mut self, blocks: &[Block], start: u32) -> u32 {
        let mut end = start;
        for block in blocks {
            let stored = self.blocks.entry(block.hash).or_insert_with(|| {
                let tokens = block.end.saturating_sub(end);
                self.unused_tokens += u64::from(tokens);
                Stored {
                    end: end + tokens,
                    tokens,
                    users: 0,
                    released: 0,
                }
            });
            if stored.users == 0 {
                self.unused_tokens -= u64::from(stored.tokens);
                self.used_tokens += u64::from(stored.tokens);
            }
            stored.users += 1;
            end = stored.end;
        }
        end
    }

    /// Releases blocks so that the end of a prompt is evicted first, since its start is more often
    /// shared.
    pub fn release(&mut self, blocks: impl DoubleEndedIterator<Item = Block>) {
        for block in blocks.rev() {
            let Some(stored) = self.blocks.get_mut(&block.hash) else {
                continue;
            };
            stored.users -= 1;
            if stored.users == 0 {
                self.releases += 1;
                stored.released = self.releases;
                self.used_tokens -= u64::from(stored.tokens);
                self.unused_tokens += u64::from(stored.tokens);
                self.unused.push_back((block.hash, self.releases));
            }
        }
        if self.unused.len() > 2 * self.blocks.len() + 1024 {
            self.unused.retain(|(hash, released)| {
                self.blocks
                    .get(hash)
                    .is_some_and(|stored| stored.released == *released)
            });
        }
    }

    /// Stores blocks that nothing uses, in a cache that holds at most `most_tokens`.
    pub fn remember(&mut self, blocks: &[Block], most_tokens: u64) {
        self.acquire(blocks, 0);
        self.release(blocks.iter().copied());
        self.shrink_to(most_tokens);
    }

    /// Forgets unused blocks until all blocks fit into `tokens`, or none is left to forget.
    pub fn shrink_to(&mut self, tokens: u64) {
        while self.used_tokens + self.unused_tokens > tokens
            && let Some((hash, released)) = self.unused.pop_front()
        {
            if let Some(stored) = self
                .blocks
                .get(&hash)
                .filter(|stored| stored.users == 0 && stored.released == released)
            {
                self.unused_tokens -= u64::from(stored.tokens);
                self.blocks.remove(&hash);
            }
        }
    }
}
