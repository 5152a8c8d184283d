//! How a row's prefix hashes map onto its prompt, and how much of a trace a perfect cache would reuse.

use foldhash::HashSet;

use super::{Part, Row};

/// The recorder hashes text in blocks of this size, starting afresh at each part.
pub const BLOCK_BYTES: u32 = 256;

/// One hashed block of a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub hash: u64,
    /// The index in `row.parts`; zero where blocks are counted in tokens.
    pub part: usize,
    /// Its share of the prompt: bytes of text in a recording, tokens in an import.
    pub size: u32,
}

pub fn blocks_in(part: Part, bytes: u32) -> usize {
    if part.is_media() { 1 } else { bytes.div_ceil(BLOCK_BYTES).max(1) as usize }
}

/// The row's blocks in order; none if its hashes are missing or do not fit its layout.
pub fn blocks(row: &Row) -> Vec<Block> {
    let hashes = row.prefix_hashes.iter().copied();
    if let Some(block_tokens) = row.block_tokens.filter(|tokens| *tokens > 0) {
        let input = row.asked_input().unwrap_or(0);
        let starts = (0..input).step_by(block_tokens as usize);
        return hashes
            .zip(starts)
            .map(|(hash, start)| Block { hash, part: 0, size: block_tokens.min(input - start) })
            .collect();
    }
    let layout = || row.parts.iter().copied().zip(row.part_bytes.iter().copied());
    if layout().map(|(part, bytes)| blocks_in(part, bytes)).sum::<usize>() != row.prefix_hashes.len() {
        return Vec::new();
    }
    let sizes = layout().enumerate().flat_map(|(index, (part, bytes))| {
        let text_bytes = if part.is_media() { 0 } else { bytes };
        (0..blocks_in(part, bytes) as u32)
            .map(move |block| (index, (text_bytes - block * BLOCK_BYTES).min(BLOCK_BYTES)))
    });
    hashes.zip(sizes).map(|(hash, (part, size))| Block { hash, part, size }).collect()
}

/// For each row in turn, the tokens at the start of its prompt that an earlier prompt also starts with.
pub fn ideal_reuse<'a>(rows: impl Iterator<Item = &'a Row>) -> impl Iterator<Item = u32> {
    let mut seen = HashSet::default();
    rows.map(move |row| {
        let blocks = blocks(row);
        // Hashes are chained, so a known hash implies that all before it are known.
        let known = blocks.partition_point(|block| seen.contains(&block.hash));
        seen.extend(blocks[known..].iter().map(|block| block.hash));
        let size = |blocks: &[Block]| blocks.iter().map(|block| u64::from(block.size)).sum::<u64>();
        match row.block_tokens {
            Some(_) => size(&blocks[..known]) as u32,
            None => {
                (size(&blocks[..known]) * u64::from(row.asked_input().unwrap_or(0)) / size(&blocks).max(1))
                    as u32
            }
        }
    })
}
