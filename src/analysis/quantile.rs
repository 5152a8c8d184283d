//! Quantiles by linear interpolation at rank q(n − 1): numpy's default, and vLLM's.

/// A quantile is well sampled with this many values beyond it.
const BEYOND: f64 = 10.0;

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
    let (low, high) = (value(position.floor() as usize), value(position.ceil() as usize));
    // The test also keeps infinity from being subtracted from itself.
    Some(if low == high { low } else { low + (high - low) * position.fract() })
}

/// Gives quantiles in rising order without a sort: each one sets aside all that lies below it.
pub struct Selection<T> {
    values: Vec<T>,
    /// The values before this are at their ranks where those were asked for, and below all others.
    settled: usize,
}

impl<T: Copy + Into<f64>> Selection<T> {
    pub fn new(values: Vec<T>) -> Self {
        Self { values, settled: 0 }
    }

    pub fn next_quantile(&mut self, q: f64) -> Option<f64> {
        let order = |a: &T, b: &T| (*a).into().total_cmp(&(*b).into());
        at_rank(self.values.len(), q, |rank| {
            if rank >= self.settled {
                self.values[self.settled..].select_nth_unstable_by(rank - self.settled, order);
                self.settled = rank + 1;
            }
            self.values[rank].into()
        })
    }
}

pub fn well_sampled_from(q: f64) -> usize {
    (BEYOND / (1.0 - q)).round() as usize
}

/// The chance of at least `k` successes in `n` trials that each succeed with chance `p`.
pub fn binomial_tail(k: usize, n: usize, p: f64) -> f64 {
    if k == 0 || p <= 0.0 || p >= 1.0 {
        return if k == 0 || p >= 1.0 { 1.0 } else { 0.0 };
    }
    let (mut log_term, mut tail) = (n as f64 * p.ln(), 0.0);
    for successes in (k..=n).rev() {
        tail += log_term.exp();
        log_term += (successes as f64 / (n - successes + 1) as f64 * (1.0 - p) / p).ln();
    }
    tail.min(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_equal_numpys() {
        // numpy.quantile([3, 1, 4, 1, 5, 9, 2, 6], [0, .5, .9, .95, .99, 1])
        let values = sorted([3.0, 1.0, 4.0, 1.0, 5.0, 9.0, 2.0, 6.0].into_iter());
        for (q, expected) in [(0.0, 1.0), (0.5, 3.5), (0.9, 6.9), (0.95, 7.95), (0.99, 8.79), (1.0, 9.0)] {
            assert!((quantile(&values, q).unwrap() - expected).abs() < 1e-12, "{q}");
        }
        assert_eq!(quantile(&[], 0.5), None);
        assert_eq!(quantile(&[1.0, f64::INFINITY, f64::INFINITY], 0.9), Some(f64::INFINITY));
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded(256))]
        #[test]
        fn a_selection_gives_what_a_sort_does(values in proptest::collection::vec(0..50u32, 0..200)) {
            let (plain, mut selection) = (sorted(values.iter().copied().map(f64::from)), Selection::new(values));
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
