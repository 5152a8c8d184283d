//! How a row's prefix hashes map onto its prompt, and how much of a trace a perfect cache would
//! reuse.

use super::Row;
use super::block_size::{BLOCK_BYTES, blocks_in};
use super::prefix_tree::PrefixTree;

/// One hashed block of a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub hash: u64,
    /// The index in `row.parts`; zero where blocks are counted in tokens.
    pub part: usize,
    /// The block's size: bytes of text in a recording, tokens in an import.
    pub size: u32,
}

/// The block hash at which a reply starts in a follow-up that also sends its reasoning back.
/// `reply_hash` is that hash in a follow-up that does not.
pub fn with_reasoning(reply_hash: u64) -> u64 {
    crate::seed::mix(reply_hash, 1)
}

/// The row's blocks in order; none if its hashes are missing or do not fit its layout.
pub fn blocks(row: &Row) -> Vec<Block> {
    let hashes = row.shape.prefix_hashes.iter().copied();
    if let Some(block_tokens) = row.shape.block_tokens.filter(|tokens| *tokens > 0) {
        let input = row.asked_input().unwrap_or(0);
        let starts = (0..input).step_by(block_tokens as usize);
        return hashes
            .zip(starts)
            .map(|(hash, start)| Block {
                hash,
                part: 0,
                size: block_tokens.min(input - start),
            })
            .collect();
    }
    let layout = || {
        row.shape
            .parts
            .iter()
            .copied()
            .zip(row.shape.part_bytes.iter().copied())
    };
    if layout()
        .map(|(part, bytes)| blocks_in(part, bytes))
        .sum::<usize>()
        != row.shape.prefix_hashes.len()
    {
        return Vec::new();
    }
    let sizes = layout().enumerate().flat_map(|(index, (part, bytes))| {
        let text_bytes = if part.is_media() { 0 } else { bytes };
        (0..blocks_in(part, bytes) as u32)
            .map(move |block| (index, (text_bytes - block * BLOCK_BYTES).min(BLOCK_BYTES)))
    });
    hashes
        .zip(sizes)
        .map(|(hash, (part, size))| Block { hash, part, size })
        .collect()
}

/// A prefix cache that forgets nothing.
#[derive(Default)]
pub struct IdealCache(PrefixTree);

impl IdealCache {
    /// Takes in a prompt, and gives the tokens at its start that an earlier one also starts with.
    pub fn serve(&mut self, row: &Row) -> u32 {
        let blocks = blocks(row);
        let known = self
            .0
            .add(&row.shape.prefix_hashes[..blocks.len()], 0)
            .known;
        let size = |blocks: &[Block]| {
            blocks
                .iter()
                .map(|block| u64::from(block.size))
                .sum::<u64>()
        };
        let reused = size(&blocks[..known]);
        match row.shape.block_tokens {
            Some(_) => reused as u32,
            None => {
                (reused * u64::from(row.asked_input().unwrap_or(0)) / size(&blocks).max(1)) as u32
            }
        }
    }
}
