//! Compares runs that different releases made. What a release changed must never pass for the candidate's doing.
//!
//! Version 1 ended a request at its last visible output, spread all tokens but one over the time after the
//! first chunk, resent dropped requests in silence, and forced lengths only on servers that it knew by name.

use crate::analysis::caveat::{Caveat, Effect, Kind};
use crate::analysis::finding::{Finding, ReleaseChange};
use crate::analysis::policy::MOVED_SHARE;
use crate::analysis::sample::{Category, Sample};
use crate::analysis::samples::Measured;
use crate::trace::{Outcome, VERSION_BEFORE_TASKS};
use crate::units::share;

/// If they are, all are timed as version 1 did.
pub fn are_mixed<'a>(mut runs: impl Iterator<Item = &'a Measured> + Clone) -> bool {
    runs.clone().all(Measured::is_run)
        && runs.clone().any(|run| run.replay_version() == 1)
        && runs.any(|run| run.replay_version() > 1)
}

/// Tool times and tool messages change the load, so a run with them cannot be held against one without.
pub fn other_pacing<'a>(mut runs: impl Iterator<Item = &'a Measured> + Clone) -> Option<Caveat> {
    let legacy = runs.clone().find(|run| run.is_run() && run.replay_version() <= VERSION_BEFORE_TASKS)?;
    let differs = runs.any(|run| run.rows.any(|row| row.follows_agent));
    differs.then(|| Finding::OtherPacing { origin: legacy.origin.clone() }.no_verdict())
}

/// `found` are the caveats of the comparison so far.
pub fn doubt(baselines: &[Measured], candidates: &[Measured], found: &[Caveat]) -> Option<Caveat> {
    let runs = || baselines.iter().chain(candidates);
    if !are_mixed(runs()) {
        return None;
    }
    let newer_runs = || runs().filter(|run| run.replay_version() > 1);
    let newer = || newer_runs().flat_map(|run| run.rows.iter()).filter(|row| row.scored);
    let occurs =
        |holds: fn(&Category) -> bool| newer_runs().any(|run| run.rows.any(|row| row.scored && holds(row)));
    let ran_on_unseen = |row: &Sample| {
        let (Some(end), Some(last_output)) = (row.e2e_us, row.last_output_us) else { return false };
        row.succeeded && (end - last_output) as f64 > (MOVED_SHARE * end as f64).max(3_000.0)
    };
    let has = |kinds: &[Kind]| {
        found.iter().any(|caveat| kinds.contains(&caveat.kind()) && caveat.effect != Effect::Note)
    };
    let loads_differ = || {
        let load = |run: &Measured| run.manifest.replay.as_ref()?.flags.get("load")?.parse::<f64>().ok();
        runs().filter_map(load).any(|load| load.fract() != 0.0)
    };
    let change = if share(newer().filter(ran_on_unseen).count(), newer().count()) > MOVED_SHARE {
        ReleaseChange::End
    } else if occurs(|row| row.resent) && occurs(|row| row.outcome == Some(Outcome::ConnectError)) {
        ReleaseChange::Resends
    } else if has(&[Kind::TokensDiffer]) {
        ReleaseChange::ForcedLengths
    } else if has(&[Kind::MissingRows, Kind::Unpaired]) && loads_differ() {
        ReleaseChange::Sessions
    } else {
        return Some(Finding::OlderRelease(None).note());
    };
    Some(Finding::OlderRelease(Some(change)).no_verdict())
}
