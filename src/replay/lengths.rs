//! Fixes, once for the whole trace, where each hashed block ends in tokens. A block is then the same
//! words in every request and shard that shares it, and each request's own tail takes up the rounding.
//!
//! A recording knows a prompt's bytes block by block but its tokens only in total. So a block ends
//! where the requests that hold it say on average, or exactly where that is known: at the end of an
//! earlier prompt, and after that prompt's reply. It never ends later than its shortest request allows.

use foldhash::HashMap;

use super::layout::Layout;
use crate::trace::{Part, Row};

struct Block {
    weighted_end: f32,
    weight: f32,
    exact_end: Option<u32>,
    latest_end: u32,
    first_session: u32,
    in_several_sessions: bool,
}

#[derive(Default)]
pub struct Lengths {
    blocks: HashMap<u64, Block>,
    /// The visible tokens of each reply, by its hash.
    replies: HashMap<u64, u32>,
}

/// Where one stretch of a prompt ends, in tokens of our words.
#[derive(Clone, Copy, Debug)]
pub struct Placed {
    pub start: u32,
    pub end: u32,
    /// Whether other sessions hold it too, so that a clone must keep it.
    pub common: bool,
    pub first_session: u32,
}

impl Placed {
    /// Stretches of these lengths, which no other request shares.
    pub fn in_a_row(tokens: Vec<u32>) -> Vec<Self> {
        let mut end = 0;
        let place = |tokens| {
            end += tokens;
            Self { start: end - tokens, end, common: false, first_session: 0 }
        };
        tokens.into_iter().map(place).collect()
    }
}

impl Lengths {
    /// Takes in a row; rows come in order of arrival. `input` is below the row's own if it was clamped.
    pub fn add(&mut self, row: &Row, layout: &Layout, input: u32, session: u64) {
        let stretches = &layout.stretches;
        let (natural, budget) = (layout.budget(row.asked_input().unwrap_or(input)), layout.budget(input));
        let mut words_needed_later = stretches.iter().filter(|stretch| stretch.needs_word).count() as u32;
        for stretch in stretches {
            words_needed_later -= u32::from(stretch.needs_word);
            let block = self.blocks.entry(stretch.hash).or_insert(Block {
                weighted_end: 0.0,
                weight: 0.0,
                exact_end: None,
                latest_end: u32::MAX,
                first_session: session as u32,
                in_several_sessions: false,
            });
            block.latest_end = block.latest_end.min(budget.saturating_sub(words_needed_later));
            block.in_several_sessions |= block.first_session != session as u32;
        }
        if row.block_tokens.is_some() && !row.prefix_hashes.is_empty() {
            // The template's opening is shared by all, and takes the place of the first tokens.
            let mut end = -layout.overhead;
            for stretch in stretches {
                end += i64::from(stretch.size);
                self.fix(stretch.hash, end.max(0) as u32);
            }
            return;
        }

        let known = stretches
            .iter()
            .enumerate()
            .rev()
            .find_map(|(index, stretch)| Some((index + 1, self.blocks[&stretch.hash].exact_end?)));
        let (mut next, mut start) = known.unwrap_or((0, 0));
        if let Some(reply_tokens) = stretches
            .get(next)
            .filter(|_| next > 0)
            .and_then(|stretch| self.replies.get(&stretch.hash))
            .copied()
        {
            let reply =
                stretches[next..].iter().take_while(|stretch| stretch.role == Part::Assistant).count();
            let bytes: u32 = stretches[next..next + reply].iter().map(|stretch| stretch.size).sum();
            // Far more tokens than the text could have means reasoning that the server did not report.
            let tokens = if reply_tokens > bytes + 8 { bytes.div_ceil(4) } else { reply_tokens };
            self.spread(layout, next..next + reply, start, start + tokens);
            (next, start) = (next + reply, start + if reply > 0 { tokens } else { 0 });
        }
        self.spread(layout, next..stretches.len(), start, natural.max(start));
        if let (Some(hash), Some(output)) = (row.reply_hash, row.asked_output()) {
            self.replies
                .insert(hash, output.saturating_sub(row.reasoning_tokens.unwrap_or(0)) / row.sequences());
        }
    }

    fn fix(&mut self, hash: u64, end: u32) {
        if let Some(block) = self.blocks.get_mut(&hash) {
            block.exact_end.get_or_insert(end);
        }
    }

    /// Shares the tokens from `start` to `end` among some stretches by their bytes.
    fn spread(&mut self, layout: &Layout, range: std::ops::Range<usize>, start: u32, end: u32) {
        let stretches = &layout.stretches[range];
        let total: f64 = stretches.iter().map(|stretch| f64::from(stretch.size)).sum::<f64>().max(1.0);
        let mut so_far = 0.0;
        for stretch in stretches {
            so_far += f64::from(stretch.size);
            // The more of a prompt a prefix is, the better that prompt measures it.
            let (share, block) = (so_far / total, self.blocks.get_mut(&stretch.hash).expect("added above"));
            let weight = (share * share).max(1e-9);
            block.weight += weight as f32;
            block.weighted_end += (weight * (f64::from(start) + share * f64::from(end - start))) as f32;
        }
        if let Some(last) = stretches.last() {
            self.fix(last.hash, end);
        }
    }

    /// Places the stretches of a row that was added. The last one runs to the end of the budget.
    pub fn place(&self, layout: &Layout, input: u32) -> Vec<Placed> {
        let mut previous_end = 0;
        let mut placed: Vec<Placed> = (layout.stretches.iter())
            .map(|stretch| {
                let block = &self.blocks[&stretch.hash];
                let wanted = block
                    .exact_end
                    .unwrap_or((block.weighted_end / block.weight.max(1e-12)).round() as u32)
                    .min(block.latest_end);
                let start = previous_end;
                previous_end = if stretch.image.is_some() {
                    start
                } else {
                    wanted.max(start + u32::from(stretch.needs_word))
                };
                Placed {
                    start,
                    end: previous_end,
                    common: block.in_several_sessions,
                    first_session: block.first_session,
                }
            })
            .collect();
        if let Some(last) = placed.last_mut() {
            last.end = last.end.max(layout.budget(input));
        }
        placed
    }
}
