//! The time over which a table's successful requests count as served.
//!
//! A run begins with a server that is filling up and ends with one that is draining. Neither says
//! what the server sustains, so the rate is measured between them, where there is enough of a run
//! between them.

use crate::analysis::policy::LEAST_STEADY_SHARE;
use crate::analysis::samples::{Measured, Samples};

/// Dividing the measured requests, or their tokens, by this gives their rate.
pub fn served_seconds(table: &Measured) -> Option<f64> {
    let scored = || table.rows.iter().filter(|row| row.scored);
    let first_us = scored().next()?.arrival.0;
    let last_us = scored().next_back()?.arrival.0;
    let whole_us = (scored().filter_map(|row| row.end_us()).max()? - first_us) as f64;
    if whole_us <= 0.0 {
        return None;
    }
    let steady = if table.is_run() {
        steady_rate(&table.rows, first_us, last_us, whole_us)
    } else {
        None
    };
    let Some(per_us) = steady else {
        return Some(whole_us / 1e6);
    };
    let served_us = table.rows.count(|row| row.scored && row.succeeded) as f64 / per_us;
    // No server sustains more than it was sent.
    let requests = table.rows.count(|row| row.scored) as f64;
    let sent_us = (last_us - first_us) as f64 * requests / (requests - 1.0);
    Some(served_us.max(sent_us).min(whole_us) / 1e6)
}

/// Successful requests a microsecond, up to the last arrival. Those of the warm-up count if they
/// end then.
fn steady_rate(rows: &Samples, first_us: i64, last_us: i64, whole_us: f64) -> Option<f64> {
    let lives = || {
        rows.iter()
            .filter(|row| row.succeeded)
            .filter_map(|row| Some((row.arrival.0, row.end_us()?)))
    };
    let (from_us, served) = if rows.first()?.concurrency.is_some() {
        // A closed loop's requests end in waves, so each counts by the share of its time that lies
        // within.
        let within = |(start, end): (i64, i64)| {
            (end.min(last_us) - start.max(first_us)).max(0) as f64 / (end - start).max(1) as f64
        };
        (first_us, lives().map(within).sum())
    } else {
        let from_us = lives().map(|(_, end)| end).min()?.max(first_us);
        (
            from_us,
            lives()
                .filter(|(_, end)| from_us < *end && *end <= last_us)
                .count() as f64,
        )
    };
    let steady_us = (last_us - from_us) as f64;
    (steady_us >= LEAST_STEADY_SHARE * whole_us && served > 0.0).then(|| served / steady_us)
}
