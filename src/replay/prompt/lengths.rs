//! Fixes, once for the whole trace, where each hashed block ends in tokens. A block is then the
//! same words in every request and shard that shares it, and each request's unshared tail takes up
//! the rounding.
//!
//! A recording knows a prompt's bytes block by block but its tokens only in total. So a block ends
//! where the requests that hold it say on average, or exactly where that is known: at the end of an
//! earlier prompt, and after that prompt's reply. It never ends later than its shortest request
//! allows.

use bytemuck::{Pod, Zeroable};

use super::layout::{Layout, PromptBlock};
use crate::spill::{OptionalIndex, SpillMap, SpillVec};
use crate::trace::prefix_tree::PrefixTree;
use crate::trace::{Part, Row, prefix};

/// This much memory holds the histories of some hundreds of open agent sessions.
const MEMORY: usize = 16 << 20;

/// What the requests that hold a block say about it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Estimate {
    weighted_end: f32,
    weight: f32,
    exact_end: OptionalIndex,
    latest_end: u32,
    first_row: u32,
    first_session: u32,
    /// Not zero if more than one session holds the block.
    in_several_sessions: u32,
}

impl Estimate {
    fn new(first_row: usize, session: u64) -> Self {
        Self {
            latest_end: u32::MAX,
            first_row: first_row as u32,
            first_session: session as u32,
            ..Self::zeroed()
        }
    }

    fn exact_end(&self) -> Option<u32> {
        self.exact_end.get().map(|end| end as u32)
    }

    fn fix(&mut self, end: u32) {
        self.exact_end = self.exact_end.get().or(Some(end as usize)).into();
    }

    fn end(&self) -> u32 {
        let mean = || (self.weighted_end / self.weight.max(1e-12)).round() as u32;
        self.exact_end().unwrap_or_else(mean).min(self.latest_end)
    }
}

pub struct Lengths {
    tree: PrefixTree,
    /// One estimate for each block, indexed by the block's number in the tree.
    estimates: SpillVec<Estimate>,
    /// The tokens of each reply, by the hash of its first block: with its reasoning, and without.
    replies: SpillMap<u32>,
}

impl Default for Lengths {
    fn default() -> Self {
        Self {
            tree: PrefixTree::default(),
            estimates: SpillVec::with_memory(MEMORY),
            replies: SpillMap::default(),
        }
    }
}

/// Where one block of a prompt ends, in tokens of our words.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placed {
    pub start: u32,
    pub end: u32,
    /// Whether other sessions hold the block too, so that a clone must keep it.
    pub common: bool,
    /// The first row of the trace that holds the block, if that is known.
    pub first_row: Option<usize>,
}

impl Placed {
    /// Places blocks of these lengths one after another. No other request shares them.
    pub fn in_a_row(tokens: Vec<u32>) -> Vec<Self> {
        let mut end = 0;
        let place = |tokens| {
            end += tokens;
            Self {
                start: end - tokens,
                end,
                ..Self::default()
            }
        };
        tokens.into_iter().map(place).collect()
    }

    /// Places the blocks of a row that shares nothing, and so need not be in `Lengths`.
    pub fn alone(row: &Row, layout: &Layout, input: u32) -> Vec<Self> {
        let mut estimates = vec![Estimate::new(0, 0); layout.blocks.len()];
        measure(&mut estimates, row, layout, input, |_| None);
        place(&estimates, layout, input)
    }
}

fn hashes(layout: &Layout) -> Vec<u64> {
    layout.blocks.iter().map(|block| block.hash).collect()
}

impl Lengths {
    /// Adds a row. Rows must come in order of arrival. `input` is less than the recorded length if
    /// the row was clamped.
    pub fn add(&mut self, index: usize, row: &Row, layout: &Layout, input: u32, session: u64) {
        let path = self.tree.add(&hashes(layout), index);
        for _ in path.known..layout.blocks.len() {
            self.estimates.push(Estimate::new(index, session));
        }
        let mut estimates = Vec::with_capacity(layout.blocks.len());
        for numbers in &path.blocks {
            self.estimates.read(numbers.clone(), &mut estimates);
        }
        for estimate in &mut estimates {
            estimate.in_several_sessions |= u32::from(estimate.first_session != session as u32);
        }
        measure(&mut estimates, row, layout, input, |hash| {
            self.replies.get(hash)
        });
        let mut unwritten = estimates.as_slice();
        for numbers in path.blocks {
            let (written, rest) = unwritten.split_at(numbers.len());
            self.estimates.write(numbers.start, written);
            unwritten = rest;
        }
        if row.shape.block_tokens.is_none()
            && let Some(hash) = row.shape.reply_hash
            && let Some(output) = row.asked_output()
        {
            let visible = output.saturating_sub(row.served.reasoning_tokens.unwrap_or(0));
            self.replies.insert(hash, visible / row.sequences());
            if row.shape.made_calls {
                self.replies
                    .insert(prefix::with_reasoning(hash), output / row.sequences());
            }
        }
    }

    /// Places the blocks of a row that was added.
    pub fn place(&self, layout: &Layout, input: u32) -> Vec<Placed> {
        let mut estimates = Vec::with_capacity(layout.blocks.len());
        for numbers in self.tree.find(&hashes(layout)).blocks {
            self.estimates.read(numbers, &mut estimates);
        }
        place(&estimates, layout, input)
    }
}

/// Adds what one row says about its blocks to their estimates.
fn measure(
    estimates: &mut [Estimate],
    row: &Row,
    layout: &Layout,
    input: u32,
    reply_tokens: impl Fn(u64) -> Option<u32>,
) {
    let blocks = &layout.blocks;
    let budget = layout.budget(input);
    let mut words_needed_later = blocks.iter().filter(|block| block.needs_word).count() as u32;
    for (block, estimate) in blocks.iter().zip(&mut *estimates) {
        words_needed_later -= u32::from(block.needs_word);
        estimate.latest_end = estimate
            .latest_end
            .min(budget.saturating_sub(words_needed_later));
    }
    if row.shape.block_tokens.is_some() && !row.shape.prefix_hashes.is_empty() {
        // The template's opening is shared by all, and takes the place of the first tokens.
        let mut end = -layout.overhead;
        for (block, estimate) in blocks.iter().zip(estimates) {
            end += i64::from(block.size);
            estimate.fix(end.max(0) as u32);
        }
        return;
    }

    let mut from_the_end = estimates.iter().enumerate().rev();
    let known = from_the_end.find_map(|(index, estimate)| Some((index + 1, estimate.exact_end()?)));
    let (mut next, mut start) = known.unwrap_or((0, 0));
    if next > 0
        && let Some(block) = blocks.get(next)
        && let Some(reported) = reply_tokens(block.hash)
    {
        let reply = next..next
            + blocks[next..]
                .iter()
                .take_while(|block| block.role == Part::Assistant)
                .count();
        let bytes: u32 = blocks[reply.clone()].iter().map(|block| block.size).sum();
        // Far more tokens than the text could have means reasoning that the server did not report.
        let tokens = if reported > bytes + 8 {
            bytes.div_ceil(4)
        } else {
            reported
        };
        if !reply.is_empty() {
            spread(
                &mut estimates[reply.clone()],
                &blocks[reply.clone()],
                start,
                start + tokens,
            );
            next = reply.end;
            start += tokens;
        }
    }
    let natural_end = layout.budget(row.asked_input().unwrap_or(input));
    spread(
        &mut estimates[next..],
        &blocks[next..],
        start,
        natural_end.max(start),
    );
}

/// Shares the tokens from `start` to `end` among some blocks by their bytes.
fn spread(estimates: &mut [Estimate], blocks: &[PromptBlock], start: u32, end: u32) {
    let total: f64 = blocks
        .iter()
        .map(|block| f64::from(block.size))
        .sum::<f64>()
        .max(1.0);
    let mut so_far = 0.0;
    for (block, estimate) in blocks.iter().zip(&mut *estimates) {
        so_far += f64::from(block.size);
        let share = so_far / total;
        // The more of a prompt a prefix is, the better that prompt measures it.
        let weight = (share * share).max(1e-9);
        estimate.weight += weight as f32;
        estimate.weighted_end +=
            (weight * (f64::from(start) + share * f64::from(end - start))) as f32;
    }
    if let Some(last) = estimates.last_mut() {
        last.fix(end);
    }
}

/// Places blocks by their estimates. The last block runs to the end of the budget.
fn place(estimates: &[Estimate], layout: &Layout, input: u32) -> Vec<Placed> {
    let mut end = 0;
    let place_one = |(block, estimate): (&PromptBlock, &Estimate)| {
        let start = end;
        if block.medium.is_none() {
            end = estimate.end().max(start + u32::from(block.needs_word));
        }
        Placed {
            start,
            end,
            common: estimate.in_several_sessions != 0,
            first_row: Some(estimate.first_row as usize),
        }
    };
    let mut placed: Vec<Placed> = layout.blocks.iter().zip(estimates).map(place_one).collect();
    if let Some(last) = placed.last_mut() {
        last.end = last.end.max(layout.budget(input));
    }
    placed
}
