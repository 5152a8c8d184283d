//! The words that prompts are made of. Each is one token, with and without a space before it, in
//! every vocabulary that `tests/real/test_vocabulary.py` checks, so a text of n words is n tokens.

use std::sync::LazyLock;

use crate::seed;

const BITS: u32 = 9;
pub const COUNT: usize = 1 << BITS;

static WORDS: LazyLock<[&str; COUNT]> = LazyLock::new(|| {
    let words: Vec<_> = include_str!("words.txt").split_whitespace().collect();
    words.try_into().expect("words.txt holds 512 words")
});

pub fn word(number: u64) -> &'static str {
    WORDS[number as usize % COUNT]
}

/// Appends the first `count` words of the endless text that `seed` stands for.
pub fn append(text: &mut String, seed: u64, count: u32) {
    const PER_DRAW: u32 = u64::BITS / BITS;
    let words = &*WORDS;
    text.reserve(count as usize * 7);
    for first in (0..count).step_by(PER_DRAW as usize) {
        let draw = seed::mix(seed, first.into());
        for index in 0..PER_DRAW.min(count - first) {
            // Some templates trim a message, so none starts with a space.
            if !text.is_empty() {
                text.push(' ');
            }
            text.push_str(words[(draw >> (index * BITS)) as usize % COUNT]);
        }
    }
}
