//! Counts how often requests were far slower in one run than in their side's other runs. A median
//! over runs hides these, whether they are rare stalls or a fault that strikes at random. Their
//! number tells the two apart.

use super::aligned::Aligned;
use super::stalls;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    EPISODE_FACTOR, EPISODE_OVER_DELAY, EPISODE_REQUESTS, LATENCY_TOLERANCE, RARE_STALLS_MS,
    SLOWDOWN_FACTORS,
};
use crate::analysis::stats::quantile::binomial_tail;
use crate::analysis::stats::repeated::Drift;
use crate::analysis::verdict::{BySide, Side};

/// The p-values of the candidate's excess of slowdowns, if the servers were equal.
#[derive(Clone, Copy)]
pub struct Slowdowns {
    /// The p-value without each side's slowest run, in which a queue may have made slowdowns out of
    /// drift.
    pub chance_beyond_drift: f64,
    pub chance: f64,
    /// A run of the candidate's was slow for longer than a stall could make it, and none of the
    /// baseline's nearly so.
    pub has_episode: bool,
}

impl Slowdowns {
    pub fn of(aligned: &Aligned, metric: Metric, drift: &Drift) -> Self {
        let longest_ms = BySide::from_fn(|side| {
            (0..drift.offsets[side].len())
                .map(|run| longest_episode_ms(aligned, metric, side, run))
                .fold(0.0, f64::max)
        });
        let mut slowdowns = Self {
            chance_beyond_drift: 1.0,
            chance: 1.0,
            has_episode: longest_ms.candidate > 2.0 * longest_ms.baseline,
        };
        for factor in SLOWDOWN_FACTORS {
            let mut counts = BySide::from_fn(|side| {
                Vec::from_iter(
                    (0..drift.offsets[side].len())
                        .map(|run| count(aligned, metric, side, run, factor)),
                )
            });
            slowdowns.chance = slowdowns.chance.min(chance(&counts, 0.0));

            // No queue lengthens the gap between two tokens.
            if metric != Metric::Stall {
                for side in Side::BOTH {
                    let offsets = &drift.offsets[side];
                    let slowest_run =
                        (0..offsets.len()).max_by(|a, b| offsets[*a].total_cmp(&offsets[*b]));
                    counts[side].remove(slowest_run.unwrap_or(0));
                }
            }
            slowdowns.chance_beyond_drift = slowdowns
                .chance_beyond_drift
                .min(chance(&counts, LATENCY_TOLERANCE));
        }
        slowdowns
    }
}

/// A binomial test of the candidate's share of all slowdowns.
fn chance(counts: &BySide<Vec<usize>>, tolerance: f64) -> f64 {
    let totals = counts.each(|runs| runs.iter().sum::<usize>());
    let expected = (1.0 + tolerance) * counts.candidate.len() as f64;
    binomial_tail(
        totals.candidate,
        totals.baseline + totals.candidate,
        expected / (expected + counts.baseline.len() as f64),
    )
}

/// A stall slows only the requests that are open, and those that arrive while its backlog lasts. An
/// episode slows a longer window of arrivals than that, and enough of them to reach the tail.
fn longest_episode_ms(aligned: &Aligned, metric: Metric, side: Side, run: usize) -> f64 {
    let typical = &aligned.values.typical[side];
    let values = &aligned.values.sides[side][run];
    let spans = &aligned.spans[side][run];
    let is_slow = |index: &usize| {
        values[*index] > (typical[*index] * EPISODE_FACTOR).max(typical[*index] + metric.floor_ms())
    };
    let slow: Vec<usize> = (0..values.len()).filter(is_slow).collect();
    let length_ms = |indices: &[usize]| {
        let arrivals_ms =
            (spans[indices[indices.len() - 1]].start_us - spans[indices[0]].start_us) as f64 / 1e3;
        // Each slow request was open for at least as long as the stall that it met.
        let open_ms = indices
            .iter()
            .map(|index| (spans[*index].end_us - spans[*index].start_us) as f64 / 1e3)
            .sum::<f64>();
        let is_long =
            arrivals_ms > RARE_STALLS_MS + EPISODE_OVER_DELAY * open_ms / indices.len() as f64;
        (is_long && indices.len() as f64 >= (EPISODE_REQUESTS * values.len() as f64).max(5.0))
            .then_some(arrivals_ms)
    };
    slow.chunk_by(|earlier, later| later - earlier <= 2)
        .filter_map(length_ms)
        .fold(0.0, f64::max)
}

/// Slow requests that overlap or follow one another have one cause, and count once.
fn count(aligned: &Aligned, metric: Metric, side: Side, run: usize, factor: f64) -> usize {
    let values = aligned.values.sides[side][run]
        .iter()
        .zip(&aligned.values.typical[side]);
    let is_slow =
        values.map(|(value, typical)| *value > (typical * factor).max(typical + metric.floor_ms()));
    let slow = aligned.spans[side][run]
        .iter()
        .enumerate()
        .zip(is_slow)
        .filter_map(|(span, is)| is.then_some(span));
    if metric == Metric::Stall {
        return stalls::pauses(slow.map(|(_, span)| (span.end_us, span.start_us)).collect());
    }
    let mut until_us = i64::MIN;
    let mut previous: Option<usize> = None;
    let mut slowdowns = 0;
    for (index, span) in slow {
        let follows_previous = previous.is_some_and(|previous| previous + 1 == index);
        if span.start_us > until_us && !follows_previous {
            slowdowns += 1;
        }
        until_us = until_us.max(span.end_us);
        previous = Some(index);
    }
    slowdowns
}
