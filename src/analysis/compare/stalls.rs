//! Counts the pauses of a server. One pause hits every request in flight, so a tail of stalled
//! requests is only a few events, and quantiles and blocks both waste them. Counted as events, they
//! can be tested.

use super::pairing::Pairs;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{PAUSE, PAUSE_FALSE_ALARMS};
use crate::analysis::stats::quantile::{self, binomial_tail};

/// The fewest pauses that would account for stalled requests, each given by its end and its first
/// output.
pub fn pauses(mut lives: Vec<(i64, i64)>) -> usize {
    lives.sort_unstable();
    let mut last_pause = i64::MIN;
    let mut pauses = 0;
    for (end, start) in lives {
        if start > last_pause {
            last_pause = end;
            pauses += 1;
        }
    }
    pauses
}

/// Whether the candidate pauses more often than chance and the tolerance allow.
pub fn pauses_more_often(pairs: &Pairs, tolerance: f64) -> bool {
    let median_stall = quantile::of_unsorted(
        &mut Vec::from_iter(
            pairs
                .iter()
                .filter_map(|pair| Metric::Stall.of(&pair.baseline)),
        ),
        0.5,
    );
    let Some(threshold) = median_stall.map(|ms| (PAUSE * ms).max(ms + Metric::Stall.floor_ms()))
    else {
        return false;
    };
    let mut stalled = [Vec::new(), Vec::new()];
    pairs.iter().for_each(|pair| {
        for (lives, row) in stalled.iter_mut().zip([pair.baseline, pair.candidate]) {
            if Metric::Stall.of(&row) > Some(threshold) {
                lives.extend(row.end_us().zip(row.ttft_us.map(|us| row.arrival.0 + us)));
            }
        }
    });
    let [before, after] = stalled.map(pauses);
    binomial_tail(after, before + after, (1.0 + tolerance) / (2.0 + tolerance)) < PAUSE_FALSE_ALARMS
}
