//! Checks, before anything is sent, that a stored baseline can be compared with the candidate's
//! runs.

use std::collections::HashSet;

use super::workloads::PartWorkloads;
use crate::analysis::Measured;
use crate::dispatch::Schedule;
use crate::error::{Error, Result};
use crate::spill::SpillMap;
use crate::trace::{Loss, REPLAY_VERSION};

fn span_us(times_us: impl Iterator<Item = i64> + Clone) -> i64 {
    times_us.clone().max().unwrap_or(0) - times_us.min().unwrap_or(0)
}

/// Finds out before anything is sent that a stored run could not be paired with the candidate's.
pub fn refuse_unpaired(stored: &[Measured], parts: &[PartWorkloads]) -> Result<()> {
    for run in stored {
        let ids: HashSet<u64> = run.rows.iter().take(10_000).map(|row| row.id).collect();
        let in_common = |part: &&PartWorkloads| {
            let rows = part.latency.schedule.sendable().take(10_000);
            rows.filter(|(_, row, _)| ids.contains(&row.id)).count()
        };
        let fits = |part: &PartWorkloads| comparable(run, &part.latency.schedule);
        if !parts.iter().any(|part| fits(part).is_ok()) {
            parts.iter().max_by_key(in_common).map_or(Ok(()), fits)?;
        }
    }
    Ok(())
}
/// Whether the run was made before the gaps in its trace were filled in, or before options were
/// sent, so that it had other requests or other times.
fn had_other_work(stored: &Measured, schedule: &Schedule) -> bool {
    let mut rows = schedule.trace.rows.cursor();
    let (mut filled_in, mut with_options) = (0, 0);
    for entry in schedule.entries.iter() {
        let row = rows.get(entry.row);
        filled_in += usize::from(row.losses.change_the_load());
        with_options += usize::from(row.shape.has_options());
    }
    let few = schedule.entries.len() / 100;
    filled_in > few && !stored.rows.any(|row| row.losses.change_the_load())
        || with_options > few && !stored.rows.any(|row| row.has_options)
}

fn comparable(stored: &Measured, schedule: &Schedule) -> Result<()> {
    let sent = stored
        .rows
        .iter()
        .filter(|row| row.planned_input_tokens.is_some() || row.lag_us.is_some());
    let mut ids: SpillMap<u8> = SpillMap::default();
    sent.clone().for_each(|row| ids.insert(row.id, 0));
    let stored_us = span_us(sent.clone().map(|row| row.scheduled_us()));
    let planned_us = span_us(schedule.planned().map(|(entry, _)| entry.scheduled_us));
    let is_open_loop = sent.clone().all(|row| row.concurrency.is_none());
    let problem = if !stored.is_run() {
        "it is not a run of `tailgate replay`"
    } else if stored.rows.any(|row| row.predicted) {
        "it is a prediction, and was not measured"
    } else if stored.manifest.is_unfinished() {
        "it is an incomplete run"
    } else if !schedule
        .sendable()
        .any(|(_, row, _)| ids.get(row.id).is_some())
    {
        "it is a run of another trace"
    } else if stored.replay_version() != REPLAY_VERSION || had_other_work(stored, schedule) {
        return Err(Error::runtime(format!(
            "there can be no verdict: {} was sent or timed as an older release did it. Replay the \
             baseline again with this release",
            stored.origin
        )));
    } else if schedule.trace.manifest.slice.is_empty()
        && stored.rows.any(|row| row.losses.has(Loss::Excerpt))
        && stored.rows.len() != schedule.entries.len()
    {
        return Err(Error::input(format!(
            "{}: it is a run of a check within a budget, which sent only a slice of its trace. \
             Give the slice.parquet of that check as the trace",
            stored.origin
        )));
    } else if is_open_loop && (stored_us - planned_us).abs() > planned_us / 100 + 5_000
        || stored.rows.len().abs_diff(schedule.entries.len()) > schedule.entries.len() / 100
    {
        "it followed another schedule"
    } else {
        return Ok(());
    };
    Err(Error::input(format!(
        "{}: {problem}. Give baseline runs of this trace, and the --speed, --load and limits that \
         they were made with",
        stored.origin
    )))
}
