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

/// The chance that equal servers would give the candidate so many more slowdowns.
#[derive(Clone, Copy)]
pub struct Slowdowns {
    /// Without each side's slowest run, in which a queue may have made slowdowns out of drift.
    pub chance_beyond_drift: f64,
    pub chance: f64,
    /// A run of the candidate's was slow for longer than a stall could make it, and none of the
    /// baseline's nearly so.
    pub has_episode: bool,
}

impl Slowdowns {
    pub fn of(aligned: &Aligned, metric: Metric, drift: &Drift) -> Self {
        let [before, after] = [0, 1].map(|side| {
            (0..drift.offsets[side].len())
                .map(|run| longest_episode_ms(aligned, metric, side, run))
                .fold(0.0, f64::max)
        });
        let mut found = Self {
            chance_beyond_drift: 1.0,
            chance: 1.0,
            has_episode: after > 2.0 * before,
        };
        for factor in SLOWDOWN_FACTORS {
            let counts = [0, 1].map(|side| {
                Vec::from_iter(
                    (0..drift.offsets[side].len())
                        .map(|run| count(aligned, metric, side, run, factor)),
                )
            });
            found.chance = found.chance.min(chance(&counts, 0.0));
            let mut counts = counts;
            // No queue lengthens the gap between two tokens.
            if metric != Metric::Stall {
                for (counts, offsets) in counts.iter_mut().zip(&drift.offsets) {
                    counts.remove(
                        (0..offsets.len())
                            .max_by(|a, b| offsets[*a].total_cmp(&offsets[*b]))
                            .unwrap_or(0),
                    );
                }
            }
            found.chance_beyond_drift = found
                .chance_beyond_drift
                .min(chance(&counts, LATENCY_TOLERANCE));
        }
        found
    }
}

fn chance(counts: &[Vec<usize>; 2], tolerance: f64) -> f64 {
    let [before, after] = counts.each_ref().map(|runs| runs.iter().sum::<usize>());
    let expected = (1.0 + tolerance) * counts[1].len() as f64;
    binomial_tail(
        after,
        before + after,
        expected / (expected + counts[0].len() as f64),
    )
}

/// A stall slows only the requests that are open, and those that arrive while its backlog lasts. An
/// episode slows a longer stretch of arrivals than that, and enough of them to reach the tail.
fn longest_episode_ms(aligned: &Aligned, metric: Metric, side: usize, run: usize) -> f64 {
    let typical = &aligned.values.typical[side];
    let (values, spans_us) = (
        &aligned.values.sides[side][run],
        &aligned.spans_us[side][run],
    );
    let is_slow = |place: &usize| {
        values[*place] > (typical[*place] * EPISODE_FACTOR).max(typical[*place] + metric.floor_ms())
    };
    let slow: Vec<usize> = (0..values.len()).filter(is_slow).collect();
    let length_ms = |places: &[usize]| {
        let arrivals_ms =
            (spans_us[places[places.len() - 1]][0] - spans_us[places[0]][0]) as f64 / 1e3;
        // Each was open for at least as long as the stall that it met.
        let open_ms = places
            .iter()
            .map(|place| (spans_us[*place][1] - spans_us[*place][0]) as f64 / 1e3)
            .sum::<f64>();
        let is_long =
            arrivals_ms > RARE_STALLS_MS + EPISODE_OVER_DELAY * open_ms / places.len() as f64;
        (is_long && places.len() as f64 >= (EPISODE_REQUESTS * values.len() as f64).max(5.0))
            .then_some(arrivals_ms)
    };
    slow.chunk_by(|earlier, later| later - earlier <= 2)
        .filter_map(length_ms)
        .fold(0.0, f64::max)
}

/// Slow requests that overlap or follow one another have one cause, and count once.
fn count(aligned: &Aligned, metric: Metric, side: usize, run: usize, factor: f64) -> usize {
    let values = aligned.values.sides[side][run]
        .iter()
        .zip(&aligned.values.typical[side]);
    let is_slow =
        values.map(|(value, typical)| *value > (typical * factor).max(typical + metric.floor_ms()));
    let slow = aligned.spans_us[side][run]
        .iter()
        .enumerate()
        .zip(is_slow)
        .filter_map(|(span, is)| is.then_some(span));
    if metric == Metric::Stall {
        return stalls::pauses(
            slow.map(|(_, [start_us, end_us])| (*end_us, *start_us))
                .collect(),
        );
    }
    let mut until_us = i64::MIN;
    let mut previous = None;
    let is_new = |(place, [start_us, end_us]): &(usize, &[i64; 2])| {
        let is_apart =
            *start_us > until_us && previous != place.checked_sub(1).or(Some(usize::MAX));
        until_us = until_us.max(*end_us);
        previous = Some(*place);
        is_apart
    };
    slow.filter(is_new).count()
}
