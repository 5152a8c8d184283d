//! A row's prefix hashes, as blocks of the modelled cache.

use std::sync::Arc;

use super::cache::Block;
use crate::seed;
use crate::trace::{Part, Row, prefix};

/// Within a part, a block ends a cache block only if its number has at most this many significant
/// bits. That loses little, since prompts nearly always diverge between two messages, and it saves
/// much, since a long history has thousands of blocks.
const SIGNIFICANT_BITS: u32 = 4;

/// The cache blocks of a prompt. With `reply_tokens` the reply gets a block too, so that a
/// follow-up finds it in the cache.
pub fn blocks_of(row: &Row, prompt_tokens: u32, reply_tokens: Option<u32>) -> Arc<[Block]> {
    let hashed = prefix::blocks(row);
    let in_tokens = row.shape.block_tokens.is_some();
    let all: u64 = hashed.iter().map(|block| u64::from(block.size)).sum();
    // A clone shares only the tools and the system prompt with its original.
    let common = if in_tokens {
        1
    } else {
        row.shape.blocks_in_first(row.shape.opening_parts())
    };
    let salted = |hash: u64, index: usize| {
        if index < common {
            hash
        } else {
            seed::mix(hash, row.copy.into())
        }
    };
    let mut blocks: Vec<Block> = Vec::new();
    let mut so_far = 0;
    let mut index = 0;
    let mut reply_start = None;
    for part in hashed.chunk_by(|a, b| a.part == b.part) {
        let is_reply = !in_tokens
            && matches!(
                row.shape.parts[part[0].part],
                Part::Assistant | Part::Reasoning
            );
        // A reply is one block, under the hash that the request which generated it knows.
        if is_reply && reply_start.is_some() {
            blocks.pop();
        }
        reply_start = if is_reply {
            reply_start.or(Some(part[0].hash))
        } else {
            None
        };
        for (block, number) in part.iter().zip(1u32..) {
            so_far += u64::from(block.size);
            let end = if in_tokens {
                so_far
            } else {
                so_far * u64::from(prompt_tokens) / all.max(1)
            };
            let is_round = number.ilog2() - number.trailing_zeros() < SIGNIFICANT_BITS;
            if in_tokens || number as usize == part.len() || is_round && !is_reply {
                blocks.push(Block {
                    hash: salted(reply_start.unwrap_or(block.hash), index),
                    end: (end as u32).min(prompt_tokens),
                });
            }
            index += 1;
        }
    }
    if !in_tokens
        && !blocks.is_empty()
        && let Some(hash) = row.shape.reply_hash
        && let Some(tokens) = reply_tokens
    {
        let thinks = row.shape.made_calls && row.shape.parts.contains(&Part::Reasoning);
        let hash = if thinks {
            prefix::with_reasoning(hash)
        } else {
            hash
        };
        blocks.push(Block {
            hash: salted(hash, usize::MAX),
            end: prompt_tokens.saturating_add(tokens.max(1)),
        });
    }
    blocks.into()
}
