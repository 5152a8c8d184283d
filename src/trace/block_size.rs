//! How many hashed blocks a part of a prompt has.

use super::Part;

/// The recorder hashes text in blocks of this size, starting afresh at each part.
pub const BLOCK_BYTES: u32 = 256;

pub fn blocks_in(part: Part, bytes: u32) -> usize {
    if part.is_media() {
        1
    } else {
        bytes.div_ceil(BLOCK_BYTES).max(1) as usize
    }
}
