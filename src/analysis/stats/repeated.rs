//! Compares a quantile over all runs of each side. Values are logarithms of latencies, so a
//! difference is the logarithm of a ratio.
//!
//! A request's score is its value, clamped to a narrow window around the quantile. The mean score
//! moves as the quantile does, so the scatter of the runs' scores gives the quantile's error.

use std::ops::Range;

use super::difference::Difference;
use super::per_run::PerRun;
use super::quantile::{self, Selection};
use crate::analysis::verdict::{BySide, Side};

/// The window reaches this share of the way from the quantile to the maximum, and as far down.
const WINDOW: f64 = 0.8;
/// A median's window is no wider than this to each side.
const WIDEST_WINDOW: f64 = 0.1;
/// Each run is cut into this many blocks of the schedule. Their scatter moderates that of the runs,
/// and counts as that many more runs.
const BLOCKS: usize = 8;

/// For each run, its requests' values in the order of the schedule. The runs of one part have the
/// same requests.
pub type Values = PerRun<Vec<f64>>;

/// For each request, a quantile of its values in `runs`.
pub fn by_request(runs: &[Vec<f64>], q: f64) -> Vec<f64> {
    let mut values = Vec::new();
    let of_request = |request: usize| {
        values.clear();
        values.extend(runs.iter().map(|run| run[request]));
        quantile::of_unsorted(&mut values, q)
    };
    (0..runs[0].len()).filter_map(of_request).collect()
}

/// Takes out what a rare stall added: no value stays further above its request's median than the
/// lowest one is below it. With under three runs that changes nothing.
pub fn winsorise(runs: &mut [Vec<f64>]) {
    let medians = by_request(runs, 0.5);
    let lowest = by_request(runs, 0.0);
    for run in runs {
        for (value, (median, lowest)) in run.iter_mut().zip(medians.iter().zip(&lowest)) {
            *value = value.min(2.0 * median - lowest);
        }
    }
}

/// Some values' quantile, and the window around it.
struct Window {
    quantile: f64,
    values: Range<f64>,
    /// The share of the values that lie in the window.
    share: f64,
}

impl Window {
    fn of(values: impl Iterator<Item = f64>, q: f64) -> Self {
        let mut values: Vec<f64> = values.collect();
        let reach = (WINDOW * (1.0 - q)).min(WIDEST_WINDOW);
        let mut selection = Selection::new(&mut values);
        let [low, quantile, high] = [q - reach, q, q + reach]
            .map(|q| selection.next_quantile(q).expect("each side has a value"));
        Self {
            quantile,
            values: low..high,
            share: 2.0 * reach,
        }
    }

    fn score(&self, value: f64) -> f64 {
        (value.max(self.values.start).min(self.values.end) - self.values.start) / self.share
    }
}

/// The difference in the sides' mean scores.
fn in_scores(values: &Values, score: impl Fn(Side, f64) -> f64) -> Difference {
    let requests: usize = values.0.iter().map(|part| part.baseline[0].len()).sum();
    let in_a_run = requests as f64 / values.0.len() as f64;
    let blocks = values.map(|run, values| {
        let mut sums = [0.0; BLOCKS];
        for (index, value) in values.iter().enumerate() {
            sums[index * BLOCKS / values.len()] += score(run.side, *value) / in_a_run;
        }
        sums
    });
    let one_block = |block: usize| blocks.map(|_, sums| sums[block]).0;
    let of_blocks = Difference::of(&PerRun((0..BLOCKS).flat_map(one_block).collect()));
    Difference::of(&blocks.map(|_, sums| sums.iter().sum()))
        .moderated(of_blocks.variance * BLOCKS as f64, BLOCKS as f64)
}

/// The change in the quantile of all runs together.
pub fn change(values: &Values, q: f64) -> Difference {
    let windows = BySide::from_fn(|side| Window::of(values.in_balance(side).flatten().copied(), q));
    let mut change = in_scores(values, |side, value| windows[side].score(value));
    change.value = windows.candidate.quantile - windows.baseline.quantile;
    change
}

/// How much more the candidate's values lost than the baseline's, from `before` to `after`.
pub fn excess_removed(before: &Values, after: &Values) -> Difference {
    let removed = before.map(|run, values| {
        let both = values.iter().zip(&after[run]);
        both.map(|(before, after)| before - after).collect()
    });
    in_scores(&removed, |_, removed| removed)
}

/// A score test that the quantile has risen by more than `allowed`. Both sides are scored in one
/// window, so a single stall cannot decide it, however long it was.
pub fn has_risen(values: &Values, q: f64, allowed: f64, level: f64) -> bool {
    let lowered = |side, value: f64| match side {
        Side::Baseline => value,
        Side::Candidate => value - allowed,
    };
    let of_side =
        |side| (values.in_balance(side).flatten()).map(move |value| lowered(side, *value));
    let window = Window::of(Side::BOTH.into_iter().flat_map(of_side), q);
    in_scores(values, |side, value| window.score(lowered(side, value))).is_positive(level)
}

#[cfg(test)]
mod tests {
    use rand_distr::{Distribution, StandardNormal};

    use super::*;

    #[test]
    fn a_value_far_above_its_requests_others_is_cut_down() {
        let mut runs = [vec![4.0, 7.0], vec![5.0, 7.0], vec![90.0, 7.0]];
        winsorise(&mut runs);
        assert_eq!(runs, [[4.0, 7.0], [5.0, 7.0], [6.0, 7.0]]);
    }

    #[test]
    fn nine_intervals_in_ten_hold_the_true_change() {
        let mut rng = crate::seed::rng(1);
        for (parts, repeats) in [(1, 3), (12, 1), (4, 3)] {
            let mut holds = || {
                let empty = BySide::from_fn(|_| vec![(); repeats]);
                let values = PerRun(vec![empty; parts]).map(|run, ()| {
                    let shift = if run.side == Side::Candidate {
                        0.2
                    } else {
                        0.0
                    };
                    let noise = StandardNormal.sample_iter(&mut rng).take(200);
                    noise.map(|noise: f64| noise + shift).collect()
                });
                let change = change(&values, 0.95);
                (change.value - 0.2).abs() < change.margin(0.05)
            };
            let held = (0..300).filter(|_| holds()).count();
            assert!((250..=285).contains(&held), "{parts} parts: {held} of 300");
        }
    }
}
