//! Compares a quantile where the same requests met each side several times. Changes are logarithms
//! of ratios.
//!
//! Two things move a run's tail by chance. A rare stall hits some requests in one run, and their
//! other runs show that. And each run has a speed of its own, which a queue magnifies; all requests
//! together measure that speed well.

use statrs::statistics::Statistics;

use super::difference::Difference;
use super::quantile::{self, quantile};

/// How strongly a quantile may be taken to follow a run's speed. Few runs measure that only
/// roughly.
const SLOPES: [f64; 2] = [0.5, 15.0];
/// A quantile is averaged over the ranks that lie so many of its standard errors away. They lean
/// towards the tail, so that a loss which starts just below the quantile counts in full.
const RANKS: [f64; 5] = [-1.0, 0.0, 0.5, 1.0, 1.5];
/// The requests within this of a quantile show how it follows the speed.
const NEIGHBOURS: f64 = 0.05;

/// For each side and each of its runs, the positive values of the same requests in the same order.
pub struct Repeated {
    pub sides: [Vec<Vec<f64>>; 2],
    /// For each side, each request's median over the runs.
    pub typical: [Vec<f64>; 2],
}

/// How slow each run was as a whole.
pub struct Drift {
    /// From the mean of its own side.
    pub offsets: [Vec<f64>; 2],
    pub between_sides: Difference,
}

pub struct Estimate {
    /// Without the stalls of single runs, and with each side's runs brought to their mean speed.
    pub change: Difference,
    /// The change in the quantile for a change of one in a run's slowness.
    pub slope: f64,
    /// The change with each request at the candidate's best and at the baseline's median.
    pub at_best: f64,
    /// The change in the slowest twentieth, with each request at its median.
    pub in_slowest: f64,
}

fn by_request(runs: &[Vec<f64>], q: f64) -> Vec<f64> {
    let mut own = Vec::new();
    let of_request = |request: usize| {
        own.clear();
        own.extend(runs.iter().map(|run| run[request]));
        quantile::of_unsorted(&mut own, q)
    };
    (0..runs[0].len()).filter_map(of_request).collect()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    quantile::of_unsorted(&mut Vec::from_iter(values), 0.5).unwrap_or(0.0)
}

/// The mean logarithm at some quantiles, which rise.
fn level(mut values: Vec<f64>, quantiles: &[f64]) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    quantiles
        .iter()
        .filter_map(|q| quantile(&values, q.clamp(0.0, 1.0)))
        .map(f64::ln)
        .mean()
}

impl Drift {
    /// `classes` have a metric that queues hardly change, such as the time per token.
    pub fn of(classes: &[Repeated]) -> Option<Self> {
        let first = classes.first()?;
        let slowness = [0, 1].map(|side| {
            let of_run = |run: usize| {
                median(classes.iter().flat_map(|class| {
                    let usual = class.typical[0]
                        .iter()
                        .zip(&class.typical[1])
                        .map(|(a, b)| (a * b).sqrt());
                    class.sides[side][run]
                        .iter()
                        .zip(usual)
                        .map(|(value, usual)| (value / usual).ln())
                }))
            };
            Vec::from_iter((0..first.sides[side].len()).map(of_run))
        });
        let between_sides = Difference::of(&slowness);
        let offsets = slowness.map(|runs| {
            runs.iter()
                .map(|run| run - runs.as_slice().mean())
                .collect()
        });
        Some(Self {
            offsets,
            between_sides,
        })
    }
}

impl Repeated {
    pub fn new(sides: [Vec<Vec<f64>>; 2]) -> Self {
        Self {
            typical: sides.each_ref().map(|runs| by_request(runs, 0.5)),
            sides,
        }
    }

    pub fn estimate(&self, q: f64, drift: &Drift) -> Estimate {
        let rank_error = (q * (1.0 - q) / self.typical[0].len() as f64).sqrt();
        let ranks = RANKS.map(|errors| q + errors * rank_error);
        let slope = self.slope(
            [q - NEIGHBOURS - rank_error, q + NEIGHBOURS + rank_error],
            drift,
        );
        let [(before, usual_before, _), (after, usual_after, best_after)] = [0, 1].map(|side| {
            let at_mean_speed = |(run, offset): (&Vec<f64>, &f64)| {
                let factor = (-slope * offset).exp();
                Vec::from_iter(run.iter().map(|value| value * factor))
            };
            let runs: Vec<_> = self.sides[side]
                .iter()
                .zip(&drift.offsets[side])
                .map(at_mean_speed)
                .collect();
            let usual = by_request(&runs, 0.5);
            let best = by_request(&runs, 0.0);
            // A value counts as far above its request's median as the best one is below it.
            let without_stalls = |mut run: Vec<f64>| {
                for (value, (usual, best)) in run.iter_mut().zip(usual.iter().zip(&best)) {
                    *value = value.min(usual * usual / best);
                }
                level(run, &ranks)
            };
            let levels: Vec<f64> = runs.into_iter().map(without_stalls).collect();
            (levels, usual, best)
        });
        let slowest = [0.95, 0.975, 1.0];
        Estimate {
            change: Difference::of(&[before, after]),
            slope,
            at_best: level(best_after, &ranks) - level(usual_before.clone(), &ranks),
            in_slowest: level(usual_after, &slowest) - level(usual_before, &slowest),
        }
    }

    /// The weighted median of the slopes between any two runs of one side, for the requests between
    /// two quantiles.
    fn slope(&self, between: [f64; 2], drift: &Drift) -> f64 {
        let sizes: Vec<f64> = self.typical[0]
            .iter()
            .zip(&self.typical[1])
            .map(|(a, b)| a * b)
            .collect();
        let sorted = quantile::sorted(sizes.iter().copied());
        let [low, high] = between.map(|q| quantile(&sorted, q.clamp(0.0, 1.0)).unwrap_or(0.0));
        let near: Vec<usize> = (0..sizes.len())
            .filter(|request| (low..=high).contains(&sizes[*request]))
            .collect();
        let mut slopes = Vec::new();
        for ((runs, typical), offsets) in self.sides.iter().zip(&self.typical).zip(&drift.offsets) {
            let of_run = |run: &Vec<f64>| {
                median(
                    near.iter()
                        .map(|request| (run[*request] / typical[*request]).ln()),
                )
            };
            let points: Vec<(f64, f64)> = offsets
                .iter()
                .copied()
                .zip(runs.iter().map(of_run))
                .collect();
            for (place, (x, y)) in points.iter().enumerate() {
                let others = points[..place].iter().filter(|(other_x, _)| other_x != x);
                slopes.extend(others.map(|(other_x, other_y)| {
                    ((y - other_y) / (x - other_x), (x - other_x).abs())
                }));
            }
        }
        slopes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut weight_left = slopes.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
        let middle = slopes.iter().find(|(_, weight)| {
            weight_left -= weight;
            weight_left <= 0.0
        });
        middle.map_or(1.0, |(slope, _)| slope.clamp(SLOPES[0], SLOPES[1]))
    }
}
