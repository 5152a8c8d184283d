//! Numbers the distinct blocks of a trace's prompts, in the order in which they first appear.
//!
//! Hashes are chained, so the blocks that are new with a prompt are all at its end. They are kept
//! as one branch, and only a branch's first hash is looked up. An agent's turn repeats thousands of
//! blocks and adds one branch.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::spill::{SpillMap, SpillVec};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Branch {
    first_block: u64,
    last_hash: u64,
    blocks: u32,
    row: u32,
}

#[derive(Default)]
pub struct PrefixTree {
    /// The branches, keyed by their first hashes.
    branches: SpillMap<Branch>,
    /// The hash of each block, indexed by its number.
    hashes: SpillVec<u64>,
}

/// A prompt's way through the tree.
#[derive(Default)]
pub struct Path {
    /// The numbers of the prompt's blocks, in order.
    pub blocks: Vec<Range<usize>>,
    /// How many of the blocks an earlier prompt had.
    pub known: usize,
    /// The row that added the last known block, if that row's prompt ended there.
    pub extends: Option<usize>,
}

impl PrefixTree {
    pub fn add(&mut self, hashes: &[u64], row: usize) -> Path {
        let mut path = follow(hashes, &self.hashes, |hash| self.branches.recall(hash));
        if let new @ [first_hash, ..] = &hashes[path.known..] {
            let first_block = self.hashes.len();
            let branch = Branch {
                first_block: first_block as u64,
                last_hash: new[new.len() - 1],
                blocks: new.len() as u32,
                row: row as u32,
            };
            self.branches.insert(*first_hash, branch);
            self.hashes.extend_from_slice(new);
            path.blocks.push(first_block..self.hashes.len());
        }
        path
    }

    pub fn find(&self, hashes: &[u64]) -> Path {
        follow(hashes, &self.hashes, |hash| self.branches.get(hash))
    }
}

fn follow(
    hashes: &[u64],
    stored: &SpillVec<u64>,
    mut branch_at: impl FnMut(u64) -> Option<Branch>,
) -> Path {
    let mut path = Path::default();
    while let Some(branch) = hashes.get(path.known).and_then(|hash| branch_at(*hash)) {
        let rest = &hashes[path.known..];
        let first = branch.first_block as usize;
        let length = branch.blocks as usize;
        let is_whole = rest.get(length - 1) == Some(&branch.last_hash);
        let shared = if is_whole {
            length
        } else {
            let theirs = stored.range(first..first + length.min(rest.len()));
            theirs
                .zip(rest)
                .take_while(|(theirs, ours)| theirs == *ours)
                .count()
        };
        path.blocks.push(first..first + shared);
        path.known += shared;
        path.extends = is_whole.then_some(branch.row as usize);
    }
    path
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seed;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]
        #[test]
        fn it_numbers_blocks_as_a_list_of_all_hashes_does(
            prompts in prop::collection::vec(prop::collection::vec(0..2u64, 0..7), 1..30),
        ) {
            let mut tree = PrefixTree::default();
            let mut seen: Vec<u64> = Vec::new();
            for prompt in prompts {
                let hashes: Vec<u64> = (1..=prompt.len())
                    .map(|end| prompt[..end].iter().copied().fold(7, seed::mix))
                    .collect();
                let new: Vec<u64> =
                    hashes.iter().copied().filter(|hash| !seen.contains(hash)).collect();
                seen.extend(&new);
                let path = tree.add(&hashes, 0);
                prop_assert_eq!(path.known, hashes.len() - new.len());
                prop_assert_eq!(&path.blocks, &tree.find(&hashes).blocks);
                let numbers = path.blocks.into_iter().flatten();
                prop_assert!(numbers.map(|number| seen[number]).eq(hashes));
            }
        }
    }
}
