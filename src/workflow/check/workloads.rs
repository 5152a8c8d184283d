//! What a check sends.

use crate::dispatch::{Entry, Load, Pace, Schedule};
use crate::replay::Workload;
use crate::trace::Row;

pub const CACHE_WARMING_SLOTS: u32 = 8;

/// What is sent in each kind of run.
pub struct Workloads {
    pub warm_up: Workload,
    /// The latency runs send these in turn.
    pub parts: Vec<PartWorkloads>,
    /// A policy that never asks for a capacity run has none.
    pub capacity: Option<Workload>,
}

pub struct PartWorkloads {
    /// Sent before the latency run, to fill the prefix cache as earlier traffic would have.
    pub cache_warming: Option<Workload>,
    pub latency: Workload,
}

impl PartWorkloads {
    /// `schedule` has the entries of the latency run, and the rows of `cache_warming` too.
    pub fn new(workload: &Workload, schedule: Schedule, cache_warming: &[Entry]) -> Self {
        // Both runs plan the same rows, so that a shared block has the same words in both.
        let entries = schedule.entries.iter().chain(cache_warming.iter().copied());
        let rows = entries.map(|entry| entry.row).collect();
        let latency = Workload {
            schedule: schedule.sending_only(&rows),
            ..workload.clone()
        };
        let mut warming = with_output_of_at_most(&latency, 1);
        warming.schedule.load = closed_loop(CACHE_WARMING_SLOTS);
        warming.schedule.set_entries(cache_warming);
        let has_warming = warming.schedule.planned().count() > 0;
        Self {
            cache_warming: has_warming.then_some(warming),
            latency,
        }
    }
}

pub fn closed_loop(slots: u32) -> Load {
    Load {
        pace: Pace::Concurrency(slots),
        ..Load::default()
    }
}

/// Each sequence of a request still gets one token.
pub fn with_output_of_at_most(workload: &Workload, tokens: u32) -> Workload {
    let mut schedule = workload.schedule.clone();
    schedule.change_demands(|row: &Row, demand| {
        Ok(demand.with_output_of_at_most(tokens.max(row.sequences())))
    });
    Workload {
        schedule,
        ..workload.clone()
    }
}
