//! A max-T permutation test on blocks. Neighbouring requests share a queue, so the unit of evidence
//! is a block of the schedule, not a request. If the sides were alike, swapping them within any
//! block would change nothing.
//!
//! Each block casts a net vote, and swapping it flips the vote's sign. Votes are counts and not
//! latencies, so a large effect cannot inflate its own null as it would a difference of quantiles.

use rand::RngExt;

use super::quantile::{self, quantile};

use crate::seed;

pub const BLOCKS: usize = 20;
const SWAPS: usize = 2000;

/// The block of the pair at `index`. Blocks hold equal numbers of a class's requests.
pub fn block_of(index: usize, pairs: usize) -> usize {
    index * BLOCKS / pairs
}

/// Each block's net vote for "slower", scaled to length one.
#[derive(Clone, Copy)]
pub struct Votes([f64; BLOCKS]);

impl Votes {
    /// Two tallies for the claim that `slow` is over `allowance` times `fast` at quantile `q`. The
    /// first asks which side has more requests beyond the pooled quantile. The second asks
    /// which side was slower, request by request, which sees a plain shift even among widely
    /// spread requests.
    pub fn tally(fast: &[f64], slow: &[f64], allowance: f64, q: f64) -> [Self; 2] {
        let lowered = || slow.iter().map(|value| value / allowance);
        let mut pooled: Vec<f64> = fast.iter().copied().chain(lowered()).collect();
        let rank = (q * (pooled.len() - 1) as f64) as usize;
        let threshold = *pooled.select_nth_unstable_by(rank, f64::total_cmp).1;
        let mut tallies = [[0.0; BLOCKS]; 2];
        for (index, (&fast_value, slow_value)) in fast.iter().zip(lowered()).enumerate() {
            let block = block_of(index, fast.len());
            tallies[0][block] +=
                f64::from(i8::from(slow_value >= threshold) - i8::from(fast_value >= threshold));
            if q <= 0.5 || slow_value.max(fast_value) >= threshold {
                tallies[1][block] += f64::from(slow_value.total_cmp(&fast_value) as i8);
            }
        }
        tallies.map(|votes| {
            let length = votes
                .iter()
                .map(|vote| vote * vote)
                .sum::<f64>()
                .sqrt()
                .max(1.0);
            Self(votes.map(|vote| vote / length))
        })
    }

    /// The standardised score: √20 if all blocks agree, and about normal if the sides are alike.
    pub fn score(&self) -> f64 {
        self.0.iter().sum()
    }

    fn score_swapped(&self, swapped: u32) -> f64 {
        self.0
            .iter()
            .enumerate()
            .map(|(block, vote)| {
                if swapped >> block & 1 == 1 {
                    -vote
                } else {
                    *vote
                }
            })
            .sum()
    }
}

/// The max-T critical value: the highest of all scores exceeds it with probability `level`
/// when blocks are swapped at random.
pub fn critical_score(tallies: &[Votes], level: f64) -> f64 {
    let mut rng = seed::rng(0);
    let highest = (0..SWAPS).map(|_| {
        let swapped = rng.random();
        tallies
            .iter()
            .map(|votes| votes.score_swapped(swapped))
            .fold(0.0, f64::max)
    });
    // The margin keeps a score that only ties from passing by a rounding error.
    quantile(&quantile::sorted(highest), 1.0 - level).unwrap_or(0.0) + 1e-9
}
