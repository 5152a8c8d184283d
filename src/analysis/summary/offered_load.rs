//! The load that a run really offered. A turn waits for the one before it, so a slow server slows
//! its own load.

use serde::Serialize;

use crate::analysis::samples::Samples;
use crate::units::share;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct OfferedLoad {
    /// Requests a second, from the first to the last: as the trace has them, and as they became
    /// due.
    pub planned_rate: f64,
    pub offered_rate: f64,
    /// One less the share of all requests that were overdue at the worst moment. A server may catch
    /// up after the peak, but it has then not sustained the peak.
    pub offered_share: f64,
}

impl OfferedLoad {
    /// `None` unless turns were sent after their tool times.
    pub fn of(rows: &Samples) -> Option<Self> {
        if !rows.any(|row| row.has_delay) {
            return None;
        }
        let load = rows
            .iter()
            .filter(|row| !row.warmup && row.planned_output_tokens.is_some());
        let mut planned: Vec<i64> = load.clone().map(|row| row.scheduled_us()).collect();
        planned.sort_unstable();
        let due = load.map(|row| row.arrival.0);
        let rate = |first_us: i64, last_us: i64| {
            (planned.len() - 1) as f64 * 1e6 / (last_us - first_us).max(1) as f64
        };
        let (&first_us, &last_us) = planned.first().zip(planned.last())?;
        let mut still_to_come = due.clone().peekable();
        let mut were_due = 0;
        let overdue = planned.iter().zip(1usize..).map(|(time_us, were_planned)| {
            were_due += std::iter::from_fn(|| still_to_come.next_if(|us| us <= time_us)).count();
            were_planned.saturating_sub(were_due)
        });
        Some(Self {
            planned_rate: rate(first_us, last_us),
            offered_rate: rate(due.clone().next()?, due.clone().next_back()?),
            offered_share: 1.0 - share(overdue.max()?, planned.len()),
        })
    }
}
