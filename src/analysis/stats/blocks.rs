//! Means whose standard errors take blocks of time as clusters, since neighbouring requests are alike.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

use super::permutation_test::BLOCKS;
use super::quantile::binomial_tail;
use crate::analysis::verdict::{BySide, Side};

pub fn standard_error_of_sum(blocks: &[f64; BLOCKS]) -> f64 {
    (blocks.variance() * BLOCKS as f64).sqrt()
}

/// Chance adds more than this many such standard errors with the given probability.
pub fn critical_t(probability: f64) -> f64 {
    let students = StudentsT::new(0.0, 1.0, BLOCKS as f64 - 1.0).expect("there are blocks");
    -students.inverse_cdf(probability.max(1e-15))
}

/// The mean of a figure over some requests, kept block by block for its standard error.
#[derive(Clone, Copy, Default)]
pub struct BlockMean {
    sums: [f64; BLOCKS],
    weights: [f64; BLOCKS],
}

impl BlockMean {
    /// The mean is the sum of all `amount`s over the sum of all `weight`s.
    pub fn add(&mut self, block: u8, amount: f64, weight: f64) {
        self.sums[usize::from(block)] += amount;
        self.weights[usize::from(block)] += weight;
    }

    pub fn weight(&self) -> f64 {
        self.weights.iter().sum()
    }

    fn sum(&self) -> f64 {
        self.sums.iter().sum()
    }

    pub fn mean(&self) -> Option<f64> {
        (self.weight() > 0.0).then(|| self.sum() / self.weight())
    }

    pub fn standard_error(&self) -> f64 {
        let mean = self.mean().unwrap_or(0.0);
        let excess = |block: usize| self.sums[block] - mean * self.weights[block];
        standard_error_of_sum(&std::array::from_fn(excess)) / self.weight().max(f64::MIN_POSITIVE)
    }
}

impl BySide<BlockMean> {
    pub fn rise(&self) -> Option<f64> {
        Some(self.candidate.mean()? - self.baseline.mean()?)
    }

    /// Chance adds more than this to the rise with the given probability.
    pub fn margin(&self, probability: f64) -> f64 {
        let errors = self.each(BlockMean::standard_error);
        critical_t(probability) * errors.baseline.hypot(errors.candidate)
    }

    /// For counts of rare events, the chance that `side` gets at least its number of them.
    pub fn chance(&self, side: Side) -> f64 {
        let (own, other) = (&self[side], &self[side.other()]);
        let expected = own.weight() / (own.weight() + other.weight());
        binomial_tail(
            own.sum() as usize,
            (own.sum() + other.sum()) as usize,
            expected,
        )
    }

    /// Whether `side` has more of some rare event. One outage causes many at once, so its worst
    /// block counts as its next worst.
    pub fn has_more(&self, side: Side, level: f64) -> bool {
        let mut without_outage = *self;
        let sums = &mut without_outage[side].sums;
        sums.sort_by(f64::total_cmp);
        sums[BLOCKS - 1] = sums[BLOCKS - 2];
        without_outage.chance(side) < level
    }
}
