//! A policy says which pair of runs a check makes next, and what the runs show in the end. It does
//! no I/O.

use std::time::Duration;

use super::runs::{RunKind, Runs};
use super::workloads::Workloads;
use crate::analysis::{self, Criteria, Evidence};
use crate::dispatch::Schedule;
use crate::error::Result;
use crate::replay::Workload;
use crate::units::{counted, span};
use crate::workflow::outline::outline;

/// The baseline's first run is stopped if its queue only grows for this long.
pub const OVERLOAD_AFTER: Duration = Duration::from_secs(30);

/// One pair of runs cannot tell a regression from drift, so a check stops early only after two.
pub const PAIRS_TO_FAIL: usize = 2;

/// Each candidate of a check has a policy of its own.
pub trait Policy {
    /// `workload` has been fitted to the servers' contexts.
    fn workloads(&self, workload: &Workload) -> Result<Workloads>;

    /// Leaves this candidate only a share of the time that is left.
    fn limit_to(&mut self, _share: f64) {}

    /// How long the baseline's queue may grow in its first run. With `None`, overload is not looked
    /// for.
    fn overload_after(&self) -> Option<Duration>;

    /// With `None`, the check ends.
    fn next_pair(&mut self, runs: &Runs, criteria: &Criteria) -> Option<RunKind>;

    /// What a latency run is called while it is shown.
    fn run_name(&self, server: &str, number: usize) -> String;

    /// Takes note of the pair that `next_pair` asked for.
    fn on_pair(&mut self, _kind: RunKind, _runs: &Runs, _criteria: &Criteria) -> Result<()> {
        Ok(())
    }

    /// If so, an interruption is the planned end of the check, and no error.
    fn is_out_of_time(&self) -> bool {
        false
    }

    fn evidence(&mut self, runs: Runs, criteria: &Criteria) -> Result<Evidence>;
}

/// Sends the whole trace a fixed number of times.
pub struct Repeats {
    pub pairs: usize,
    /// Among several candidates, one that has failed gets no further runs.
    pub ends_on_a_failure: bool,
}

impl Repeats {
    /// The plan and its time, in lines. `sides` is the number of servers that are run.
    pub fn outline(&self, schedule: &Schedule, sides: usize) -> Vec<String> {
        let runs = self.pairs * sides;
        let mut lines: Vec<_> = outline(schedule)
            .iter()
            .map(|line| format!("each run: {line}"))
            .collect();
        let seconds = schedule
            .entries
            .last()
            .map_or(0.0, |entry| entry.scheduled_us as f64 / 1e6);
        let time = match schedule.load.concurrency() {
            Some(_) => "as long as the servers need".into(),
            None => format!(
                "at least {}; --budget sets a limit",
                span(seconds * runs as f64)
            ),
        };
        lines.push(format!("time: {} take {time}", counted(runs, "run")));
        lines
    }
}

impl Policy for Repeats {
    fn workloads(&self, workload: &Workload) -> Result<Workloads> {
        Ok(Workloads {
            warm_up: workload.clone(),
            parts: super::slice::parts_of(workload)?,
            capacity: None,
        })
    }

    fn overload_after(&self) -> Option<Duration> {
        Some(OVERLOAD_AFTER)
    }

    fn next_pair(&mut self, runs: &Runs, criteria: &Criteria) -> Option<RunKind> {
        let pairs = runs.latency.candidate.len();
        let has_failed = || {
            analysis::compare_runs(&runs.latency.baseline, &runs.latency.candidate, criteria)
                .is_ok_and(|evidence| evidence.has_failed())
        };
        if pairs == self.pairs || self.ends_on_a_failure && pairs >= PAIRS_TO_FAIL && has_failed() {
            return None;
        }
        Some(RunKind::Latency)
    }

    fn run_name(&self, server: &str, number: usize) -> String {
        format!("{server} {number}/{}", self.pairs)
    }

    fn evidence(&mut self, runs: Runs, criteria: &Criteria) -> Result<Evidence> {
        analysis::compare_runs(&runs.latency.baseline, &runs.latency.candidate, criteria)
    }
}
