//! Counts the pauses of a server. One pause hits every request in flight, so a tail of stalled requests
//! is only a few events, and quantiles and blocks both waste them. Counted as events, they can be tested.

use super::metric::Metric;
use super::pairing::Pair;
use super::quantile::{Selection, binomial_tail};
use crate::trace::Row;

/// A gap this many times the baseline's median worst gap is a pause.
const PAUSE: f64 = 2.5;
/// Strict, since it is asked of every class, beside the swap test.
const FALSE_ALARMS: f64 = 0.005;

/// The fewest pauses that would account for all the stalled requests among `rows`.
fn pauses<'a>(rows: impl Iterator<Item = &'a Row>, threshold_ms: f64) -> usize {
    let stalled = rows.filter(|row| Metric::Stall.of(row) > Some(threshold_ms));
    let mut lives: Vec<(i64, i64)> =
        stalled.filter_map(|row| Some((row.arrival.0 + row.e2e_us?, row.arrival.0 + row.ttft_us?))).collect();
    lives.sort_unstable();
    let mut last_pause = i64::MIN;
    lives.retain(|&(end, start)| {
        let is_new = start > last_pause;
        last_pause = if is_new { end } else { last_pause };
        is_new
    });
    lives.len()
}

/// Whether the candidate pauses more often than chance and the tolerance allow.
pub fn pauses_more_often(pairs: &[Pair], tolerance: f64) -> bool {
    let usual = Selection::new(pairs.iter().filter_map(|pair| Metric::Stall.of(pair.baseline)).collect())
        .next_quantile(0.5);
    let Some(threshold) = usual.map(|ms| (PAUSE * ms).max(ms + Metric::Stall.floor_ms())) else {
        return false;
    };
    let (before, after) = (
        pauses(pairs.iter().map(|pair| pair.baseline), threshold),
        pauses(pairs.iter().map(|pair| pair.candidate), threshold),
    );
    binomial_tail(after, before + after, (1.0 + tolerance) / (2.0 + tolerance)) < FALSE_ALARMS
}
