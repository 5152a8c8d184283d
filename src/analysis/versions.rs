//! Compares runs that different releases made. What a release changed must never pass for the candidate's doing.
//!
//! Version 1 ended a request at its last visible output, spread all tokens but one over the time after the
//! first chunk, resent dropped requests in silence, and forced lengths only on servers that it knew by name.

use std::borrow::Cow;

use super::caveat::{Caveat, Effect, Kind};
use crate::trace::{Outcome, Row, Table};
use crate::units::share;

/// A request whose end moves by this share of its time was timed differently, if so many requests were.
const MOVED_SHARE: f64 = 0.05;

fn are_mixed<'a>(mut runs: impl Iterator<Item = &'a Table> + Clone) -> bool {
    runs.clone().all(Table::is_run)
        && runs.clone().any(|run| run.replay_version() == 1)
        && runs.any(|run| run.replay_version() > 1)
}

/// Both sides, timed as version 1 did if any of them was.
pub fn timed_alike<'a>(baselines: &'a [Table], candidates: &'a [Table]) -> [Cow<'a, [Table]>; 2] {
    let mut sides = [Cow::Borrowed(baselines), Cow::Borrowed(candidates)];
    if are_mixed(baselines.iter().chain(candidates)) {
        for row in sides.iter_mut().flat_map(|side| side.to_mut()).flat_map(|run| &mut run.rows) {
            row.first_chunk_tokens = None;
            row.e2e_us = row.last_output_us.filter(|_| !row.failed()).or(row.e2e_us);
        }
    }
    sides
}

/// `found` are the caveats of the comparison so far.
pub fn doubt(baselines: &[Table], candidates: &[Table], found: &[Caveat]) -> Option<Caveat> {
    let runs = || baselines.iter().chain(candidates);
    if !are_mixed(runs()) {
        return None;
    }
    let newer =
        || runs().filter(|run| run.replay_version() > 1).flat_map(|run| &run.rows).filter(|row| row.scored());
    let ran_on_unseen = |row: &&Row| {
        let (Some(end), Some(last_output)) = (row.e2e_us, row.last_output_us) else { return false };
        row.succeeded() && (end - last_output) as f64 > (MOVED_SHARE * end as f64).max(3_000.0)
    };
    let has = |kinds: &[Kind]| {
        found.iter().any(|caveat| kinds.contains(&caveat.kind) && caveat.effect != Effect::Note)
    };
    let loads_differ = || {
        let load = |run: &Table| run.manifest.replay.as_ref()?.flags.get("load")?.parse::<f64>().ok();
        runs().filter_map(load).any(|load| load.fract() != 0.0)
    };
    let difference = if share(newer().filter(ran_on_unseen).count(), newer().count()) > MOVED_SHARE {
        "ended a request at its last visible output, and this server generates on unseen"
    } else if newer().any(|row| row.resent) && newer().any(|row| row.outcome == Some(Outcome::ConnectError)) {
        "resent dropped requests in silence, and this server drops some"
    } else if has(&[Kind::TokensDiffer]) {
        "forced output lengths on fewer servers, and the sides' tokens differ"
    } else if has(&[Kind::MissingRows, Kind::Unpaired]) && loads_differ() {
        "picked other sessions for a fractional --load"
    } else {
        return Some(Kind::OlderRelease.note("some runs are an older release's, so all are timed as it did"));
    };
    Some(
        Kind::OlderRelease
            .caveat(Effect::NoVerdict, format!("some runs are an older release's, which {difference}")),
    )
}
