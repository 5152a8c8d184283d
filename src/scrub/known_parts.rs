//! Remembers what the parts of recent prompts came to. An agent sends its whole history with each turn, and finding a
//! part here takes a small share of the time that decoding and hashing it does. No text is kept.

use foldhash::HashMap;
use twox_hash::XxHash3_128;

use super::Link;
use crate::wire::PromptPart;

/// There are two generations of this size. One holds the histories of about 200 agents with 400 KB each.
const GENERATION_BYTES: usize = 8 << 20;
/// The map's own room for an entry, and the allocator's.
const ENTRY_BYTES: usize = 2 * size_of::<(u128, HashedPart)>();

/// What one part adds to a row.
pub struct HashedPart {
    /// The chain after it.
    pub link: Link,
    pub hashes: Box<[u64]>,
    pub bytes: u32,
    /// A reply's reasoning is a part of its own in the row.
    pub reasoning_bytes: Option<u32>,
    pub image_size: Option<[u32; 2]>,
    pub estimated_tokens: u64,
}

#[derive(Default)]
pub struct KnownParts {
    recent: HashMap<u128, HashedPart>,
    recent_bytes: usize,
    /// What was not needed for a whole generation is forgotten.
    older: HashMap<u128, HashedPart>,
}

impl KnownParts {
    /// `before` is the chain up to the part. It depends on the key, so a client cannot work out two texts that collide.
    pub fn get_or(
        &mut self,
        before: &Link,
        part: &PromptPart,
        hash: impl FnOnce() -> HashedPart,
    ) -> &HashedPart {
        if self.recent_bytes > GENERATION_BYTES {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
            self.recent_bytes = 0;
        }
        self.recent.entry(identity(before, part)).or_insert_with_key(|identity| {
            let hashed = self.older.remove(identity).unwrap_or_else(hash);
            self.recent_bytes += ENTRY_BYTES + size_of_val(&*hashed.hashes);
            hashed
        })
    }
}

fn identity(before: &Link, part: &PromptPart) -> u128 {
    let seed = super::shortened(before);
    let digest = |text: &str| XxHash3_128::oneshot_with_seed(seed, text.as_bytes());
    let (text, text_has_escapes) = part.text.spelling();
    let (reasoning, reasoning_has_escapes) = part.reasoning.spelling();
    let token_ids = part.token_ids.map_or(0, |ids| u128::from(ids) + 1);
    let form = token_ids << 16
        | (part.kind as u128) << 2
        | u128::from(text_has_escapes) << 1
        | u128::from(reasoning_has_escapes);
    let [first, second]: [u128; 2] = bytemuck::cast(*before);
    let all = [first, second, form, digest(text), digest(&part.calls), digest(reasoning)];
    XxHash3_128::oneshot(bytemuck::bytes_of(&all))
}
