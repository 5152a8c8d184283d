//! Quantiles by linear interpolation at rank q(n − 1): numpy's default, and vLLM's.

use statrs::distribution::{Binomial, DiscreteCDF};

use crate::analysis::policy::BEYOND_A_QUANTILE;

pub fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

pub fn quantile(sorted: &[f64], q: f64) -> Option<f64> {
    at_rank(sorted.len(), q, |rank| sorted[rank])
}

/// The quantile of `count` values, of which `value` gives the one at a rank.
pub fn at_rank(count: usize, q: f64, mut value: impl FnMut(usize) -> f64) -> Option<f64> {
    let position = q * count.checked_sub(1)? as f64;
    let low = value(position.floor() as usize);
    let high = value(position.ceil() as usize);
    // The test also keeps infinity from being subtracted from itself.
    Some(if low == high {
        low
    } else {
        low + (high - low) * position.fract()
    })
}

/// Gives quantiles in rising order without a sort: each one sets aside all that lies below it.
pub struct Selection<'a> {
    values: &'a mut [f64],
    /// The values before this are at their ranks where those were asked for, and below all others.
    settled: usize,
}

impl<'a> Selection<'a> {
    pub fn new(values: &'a mut [f64]) -> Self {
        Self { values, settled: 0 }
    }

    pub fn next_quantile(&mut self, q: f64) -> Option<f64> {
        at_rank(self.values.len(), q, |rank| {
            if rank >= self.settled {
                self.values[self.settled..]
                    .select_nth_unstable_by(rank - self.settled, f64::total_cmp);
                self.settled = rank + 1;
            }
            self.values[rank]
        })
    }
}

/// One quantile of values in any order.
pub fn of_unsorted(values: &mut [f64], q: f64) -> Option<f64> {
    Selection::new(values).next_quantile(q)
}

pub fn well_sampled_from(q: f64) -> usize {
    (BEYOND_A_QUANTILE / (1.0 - q)).round() as usize
}

/// The chance of at least `k` successes in `n` trials that each succeed with chance `p`.
pub fn binomial_tail(k: usize, n: usize, p: f64) -> f64 {
    let Some(fewer) = k.checked_sub(1) else {
        return 1.0;
    };
    Binomial::new(p.clamp(0.0, 1.0), n as u64).map_or(1.0, |trials| trials.sf(fewer as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_equal_numpys() {
        // numpy.quantile([3, 1, 4, 1, 5, 9, 2, 6], [0, .5, .9, .95, .99, 1])
        let values = sorted([3.0, 1.0, 4.0, 1.0, 5.0, 9.0, 2.0, 6.0].into_iter());
        for (q, expected) in [
            (0.0, 1.0),
            (0.5, 3.5),
            (0.9, 6.9),
            (0.95, 7.95),
            (0.99, 8.79),
            (1.0, 9.0),
        ] {
            assert!(
                (quantile(&values, q).unwrap() - expected).abs() < 1e-12,
                "{q}"
            );
        }
        assert_eq!(quantile(&[], 0.5), None);
        assert_eq!(
            quantile(&[1.0, f64::INFINITY, f64::INFINITY], 0.9),
            Some(f64::INFINITY)
        );
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded(256))]
        #[test]
        fn a_selection_gives_what_a_sort_does(
            values in proptest::collection::vec(0..50u32, 0..200)
        ) {
            let mut values: Vec<f64> = values.into_iter().map(f64::from).collect();
            let plain = sorted(values.iter().copied());
            let mut selection = Selection::new(&mut values);
            for q in [0.0, 0.1, 0.5, 0.5, 0.9, 0.925, 0.95, 0.999, 1.0] {
                proptest::prop_assert_eq!(selection.next_quantile(q), quantile(&plain, q));
            }
        }
    }

    #[test]
    fn binomial_tails_equal_exact_sums() {
        assert!((binomial_tail(8, 10, 0.5) - 56.0 / 1024.0).abs() < 1e-12);
        assert!((binomial_tail(1, 20, 0.05) - (1.0 - 0.95f64.powi(20))).abs() < 1e-12);
        assert!((binomial_tail(50_001, 100_001, 0.5) - 0.5).abs() < 1e-6);
    }
}
