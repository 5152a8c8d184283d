//! The server that stopped answering altogether.

use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::failures::Failures;
use crate::analysis::policy::UNANSWERED_AT_THE_END;
use crate::analysis::sample::Sample;
use crate::analysis::samples::Measured;
use crate::trace::Outcome;

/// Says when the server went away, if it did so during the run and did not come back.
pub fn server_gone(run: &Measured) -> Option<Caveat> {
    let record = run.manifest.replay.as_ref();
    let results = || run.rows.iter().filter(|row| row.failed || row.succeeded);
    let unanswered = || {
        results()
            .rev()
            .take_while(|row| row.outcome == Some(Outcome::ConnectError))
            .count()
    };
    let is_gone = match record.and_then(|record| record.serving_afterwards) {
        Some(is_serving) => !is_serving,
        None => unanswered() >= UNANSWERED_AT_THE_END,
    };
    if !is_gone {
        return None;
    }
    let start_us = run.rows.first()?.arrival.0;
    let end_us = |row: &Sample| row.end_us().unwrap_or(row.arrival.0);
    let last_served_us = results()
        .filter(|row| row.succeeded)
        .map(|row| end_us(&row))
        .max();
    let detail = CaveatDetail::ServerGone {
        target: record.map(|record| record.target.clone()),
        after_s: last_served_us.map(|us| (us - start_us) as f64 / 1e6),
        served: run.rows.count(|row| row.succeeded),
        since: Failures::of(results().filter(|row| Some(end_us(row)) >= last_served_us)),
    };
    Some(detail.no_verdict())
}
