//! Remembers what the parts of recent prompts came to. Many prompts share their tools and system
//! prompt, and finding a part here takes a small share of the time that decoding and hashing it
//! does. No text is kept.

use twox_hash::XxHash3_128;

use super::key::Link;
use super::link_keys::PartDigest;
use super::media::Medium;
use super::recent::{HeapBytes, Recent};
use crate::wire::PromptPart;

/// What one part adds to a row.
pub struct HashedPart {
    /// The chain after the part.
    pub link: Link,
    pub hashes: Box<[u64]>,
    pub bytes: u32,
    /// A reply's reasoning is a part of its own in the row.
    pub reasoning_bytes: Option<u32>,
    pub medium: Option<Medium>,
    pub estimated_tokens: u64,
    pub digest: PartDigest,
}

impl HeapBytes for HashedPart {
    fn heap_bytes(&self) -> usize {
        size_of_val(&*self.hashes)
    }
}

#[derive(Default)]
pub struct KnownParts(Recent<HashedPart>);

impl KnownParts {
    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.0.count()
    }
    /// Finds a part, or hashes it. `before` is the chain up to the part, and depends on the key, so
    /// a client cannot work out two texts that collide.
    pub fn get_or(
        &mut self,
        before: &Link,
        part: &PromptPart,
        hash: impl FnOnce() -> HashedPart,
    ) -> &HashedPart {
        self.0.get_or(identity(before, part), hash)
    }
}

fn identity(before: &Link, part: &PromptPart) -> u128 {
    let seed = super::key::shortened(before);
    let digest = |text: &str| {
        if text.is_empty() {
            0
        } else {
            XxHash3_128::oneshot_with_seed(seed, text.as_bytes())
        }
    };
    let (text, text_has_escapes) = part.text.spelling();
    let (reasoning, reasoning_has_escapes) = part.reasoning.spelling();
    let token_ids = part.token_ids.map_or(0, |ids| u128::from(ids) + 1);
    let form = token_ids << 16
        | (part.kind as u128) << 2
        | u128::from(text_has_escapes) << 1
        | u128::from(reasoning_has_escapes);
    let [first, second]: [u128; 2] = bytemuck::cast(*before);
    let all = [
        first,
        second,
        form,
        digest(text),
        digest(&part.calls),
        digest(reasoning),
    ];
    XxHash3_128::oneshot(bytemuck::bytes_of(&all))
}
