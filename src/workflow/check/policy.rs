//! A policy says which pair of runs a check makes next, and what the runs show in the end. It does
//! no I/O.

use std::time::Duration;

use super::runs::{RunKind, Runs};
use crate::analysis::{self, Criteria, Evidence, Side};
use crate::dispatch::Schedule;
use crate::error::Result;
use crate::replay::Workload;
use crate::units::{counted, span};
use crate::workflow::outline::outline;

/// The baseline's first run is stopped if its queue only grows for this long.
pub const OVERLOAD_AFTER: Duration = Duration::from_secs(30);

/// What is sent in each kind of run.
pub struct Workloads {
    pub warm_up: Workload,
    /// Sent before each latency run, to fill the prefix cache as earlier traffic would have.
    pub cache_warming: Option<Workload>,
    pub latency: Workload,
    /// A policy that never asks for a capacity run has none.
    pub capacity: Option<Workload>,
}

pub trait Policy {
    /// `workload` has been fitted to the servers' contexts.
    fn workloads(&self, workload: &Workload) -> Workloads;

    /// How long the baseline's queue may grow in its first run. With `None`, overload is not looked
    /// for.
    fn overload_after(&self) -> Option<Duration>;

    /// With `None`, the check ends.
    fn next_pair(&mut self, runs: &Runs, criteria: &Criteria) -> Option<RunKind>;

    /// What a latency run is called while it is shown.
    fn run_name(&self, side: Side, number: usize) -> String;

    /// Takes note of the pair that `next_pair` asked for.
    fn on_pair(&mut self, _kind: RunKind, _runs: &Runs, _criteria: &Criteria) -> Result<()> {
        Ok(())
    }

    /// If so, an interruption is the planned end of the check, and no error.
    fn is_out_of_time(&self) -> bool {
        false
    }

    fn evidence(self, runs: Runs, criteria: &Criteria) -> Result<Evidence>;
}

/// Sends the whole trace a fixed number of times.
pub struct Repeats(pub usize);

impl Repeats {
    /// The plan and its time, in lines. `sides` is the number of servers that are run.
    pub fn outline(&self, schedule: &Schedule, sides: usize) -> Vec<String> {
        let runs = self.0 * sides;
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
    fn workloads(&self, workload: &Workload) -> Workloads {
        Workloads {
            warm_up: workload.clone(),
            cache_warming: None,
            latency: workload.clone(),
            capacity: None,
        }
    }

    fn overload_after(&self) -> Option<Duration> {
        Some(OVERLOAD_AFTER)
    }

    fn next_pair(&mut self, runs: &Runs, _: &Criteria) -> Option<RunKind> {
        if runs.latency.candidate.len() < self.0 {
            Some(RunKind::Latency)
        } else {
            None
        }
    }

    fn run_name(&self, side: Side, number: usize) -> String {
        format!("{side} {number}/{}", self.0)
    }

    fn evidence(self, runs: Runs, criteria: &Criteria) -> Result<Evidence> {
        analysis::compare_runs(&runs.latency.baseline, &runs.latency.candidate, criteria)
    }
}
