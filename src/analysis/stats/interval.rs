//! A block bootstrap for a ratio of quantiles. It resamples whole blocks of the schedule, since
//! neighbouring requests share a queue.

use rand::RngExt;

use super::permutation_test::{BLOCKS, block_of};
use super::quantile::{self, quantile};
use crate::analysis::policy::FALSE_PASSES;
use crate::seed;

const RESAMPLES: usize = 200;
/// Running counts are kept this many values apart, so a resampled quantile costs a search and no
/// sort.
const STRIDE: usize = 32;

type Weights = [usize; BLOCKS];

/// One side's values in order, each with its block.
pub struct Ranked {
    values: Vec<(f64, u8)>,
    /// For each block, how many of its values come before each stride.
    counts_before: Vec<[u32; BLOCKS]>,
    block_sizes: [u32; BLOCKS],
}

impl Ranked {
    pub fn new(in_schedule_order: &[f64]) -> Self {
        let label = |(index, value): (usize, &f64)| {
            (*value, block_of(index, in_schedule_order.len()) as u8)
        };
        let mut values: Vec<_> = in_schedule_order.iter().enumerate().map(label).collect();
        // No latency is negative, so their bits are in their order, and compare faster.
        values.sort_unstable_by_key(|(value, _)| value.to_bits());
        let mut counts_before = Vec::new();
        let mut counts = [0; BLOCKS];
        for stride in values.chunks(STRIDE) {
            counts_before.push(counts);
            stride
                .iter()
                .for_each(|(_, block)| counts[usize::from(*block)] += 1);
        }
        Self {
            values,
            counts_before,
            block_sizes: counts,
        }
    }

    pub fn quantile(&self, q: f64) -> Option<f64> {
        quantile::at_rank(self.values.len(), q, |rank| self.values[rank].0)
    }

    /// The quantile of a sample in which each block stands as often as its weight.
    fn weighted_quantile(&self, q: f64, weights: &Weights) -> Option<f64> {
        let weighed = |counts: &[u32; BLOCKS]| {
            counts
                .iter()
                .zip(weights)
                .map(|(count, weight)| *count as usize * weight)
                .sum::<usize>()
        };
        quantile::at_rank(weighed(&self.block_sizes), q, |rank| {
            let stride = self
                .counts_before
                .partition_point(|counts| weighed(counts) <= rank)
                - 1;
            let mut passed = weighed(&self.counts_before[stride]);
            let reached = self.values[stride * STRIDE..].iter().find(|(_, block)| {
                passed += weights[usize::from(*block)];
                passed > rank
            });
            reached.expect("the rank is below the total weight").0
        })
    }
}

/// Keeps a latency of zero from making a ratio infinite.
pub const RESOLUTION_MS: f64 = 0.001;

pub fn ratio(baseline_ms: f64, candidate_ms: f64) -> f64 {
    candidate_ms.max(RESOLUTION_MS) / baseline_ms.max(RESOLUTION_MS)
}

/// The 90% interval of the candidate's quantile over the baseline's.
pub fn ratio_interval(baseline: &Ranked, candidate: &Ranked, q: f64) -> Option<[f64; 2]> {
    let mut rng = seed::rng(1);
    let ratios = quantile::sorted((0..RESAMPLES).filter_map(|_| {
        let mut weights = [0; BLOCKS];
        (0..BLOCKS).for_each(|_| weights[rng.random_range(0..BLOCKS)] += 1);
        Some(ratio(
            baseline.weighted_quantile(q, &weights)?,
            candidate.weighted_quantile(q, &weights)?,
        ))
    }));
    Some([
        quantile(&ratios, FALSE_PASSES)?,
        quantile(&ratios, 1.0 - FALSE_PASSES)?,
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weighted_quantile_equals_that_of_the_blocks_written_out() {
        let mut rng = seed::rng(2);
        for length in [20, 33, 500] {
            let values: Vec<f64> = (0..length).map(|_| rng.random()).collect();
            let weights: Weights = std::array::from_fn(|_| rng.random_range(0..3));
            let written_out = values
                .iter()
                .enumerate()
                .flat_map(|(index, value)| vec![*value; weights[block_of(index, length)]]);
            let plain = quantile::sorted(written_out);
            for q in [0.0, 0.5, 0.99, 1.0] {
                assert_eq!(
                    Ranked::new(&values).weighted_quantile(q, &weights),
                    quantile(&plain, q)
                );
            }
        }
    }
}
