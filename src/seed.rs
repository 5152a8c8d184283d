//! Seeds and ids derived from other numbers. The results never change between releases or machines,
//! since stored ids and the prompts of separate shards depend on them. Nothing here hides a secret.

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;

/// Combines two numbers with the finaliser of SplitMix64.
pub fn mix(state: u64, value: u64) -> u64 {
    let mut x =
        (state.rotate_left(23) ^ value.wrapping_mul(0x9e37_79b9_7f4a_7c15)).wrapping_add(state | 1);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

pub fn of_text(text: &str) -> u64 {
    text.as_bytes()
        .chunks(8)
        .fold(text.len() as u64, |state, chunk| {
            mix(
                state,
                chunk
                    .iter()
                    .fold(0, |word, &byte| word << 8 | u64::from(byte)),
            )
        })
}

/// A row's id. The top bit stays clear, so that programs with only signed integers keep it whole.
pub fn id(source: u64, index: u64) -> u64 {
    mix(source, index) >> 1
}

/// Spreads a well-mixed number evenly over 0 (included) to 1 (excluded).
pub fn fraction(hash: u64) -> f64 {
    (hash >> 11) as f64 / (1u64 << 53) as f64
}

pub fn rng(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}
