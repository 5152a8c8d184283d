//! The load that a run really offered. A turn waits for the one before it, so a slow server slows its own load.

use serde::Serialize;

use crate::analysis::samples::Samples;
use crate::units::share;

/// The last requests of a trace are often a few long sessions, by which time a slow server has caught up.
const MAIN_PART: f64 = 0.9;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct OfferedLoad {
    /// Requests a second, from the first to the last: as the trace has them, and as they became due.
    pub planned_rate: f64,
    pub offered_rate: f64,
    /// The requests that were due by the planned end of the run, or by that of nine tenths of it, as a share of
    /// those planned by then: whichever is lower.
    pub offered_share: f64,
}

impl OfferedLoad {
    /// `None` unless turns were sent after their tool times.
    pub fn of(rows: &Samples) -> Option<Self> {
        if !rows.any(|row| row.has_delay) {
            return None;
        }
        let load = rows.iter().filter(|row| !row.warmup && row.planned_output_tokens.is_some());
        let mut planned: Vec<i64> = load.clone().map(|row| row.scheduled_us()).collect();
        planned.sort_unstable();
        let due = load.map(|row| row.arrival.0);
        let rate = |first_us: i64, last_us: i64| {
            (planned.len() - 1) as f64 * 1e6 / (last_us - first_us).max(1) as f64
        };
        let (&first_us, &last_us) = planned.first().zip(planned.last())?;
        let offered_by = |time_us: i64| {
            share(
                due.clone().take_while(|us| *us <= time_us).count(),
                planned.partition_point(|us| *us <= time_us),
            )
        };
        Some(Self {
            planned_rate: rate(first_us, last_us),
            offered_rate: rate(due.clone().next()?, due.clone().next_back()?),
            offered_share: offered_by(last_us)
                .min(offered_by(planned[(MAIN_PART * planned.len() as f64) as usize])),
        })
    }
}
