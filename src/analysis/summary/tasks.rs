//! The figures of a table's tasks and turns.

use serde::Serialize;

use crate::analysis::samples::Measured;
use crate::analysis::stats::distribution::Distribution;
use crate::analysis::tasks::{TURN_GROUPS, TaskTotals, TurnTotals};
use crate::analysis::verdict::Side;
use crate::trace::Name;
use crate::units::share;

/// Of a longer task, a timeline has the first so many requests.
const MAX_DRAWN_REQUESTS: usize = 500;

#[derive(Clone, Debug, Serialize)]
pub struct TaskSummary {
    pub tasks: usize,
    pub failed: usize,
    /// The tasks that the table has only a part of, or that were not sent with their tool times.
    pub unmeasured: usize,
    /// This and `server_share` count only the tasks that were timed.
    pub turns_per_task: Option<Distribution>,
    pub server_share: Option<f64>,
}

impl TaskSummary {
    pub fn of(totals: &TaskTotals) -> Option<Self> {
        let timed = totals.by_requests.values().sum::<u64>() as usize;
        let turns = totals
            .by_requests
            .iter()
            .map(|(requests, tasks)| (*requests, *tasks))
            .collect();
        totals.has_long_tasks.then(|| Self {
            tasks: timed + totals.failed + totals.unmeasured,
            failed: totals.failed,
            unmeasured: totals.unmeasured,
            turns_per_task: Distribution::of_counted(&turns, 1.0),
            server_share: (totals.took_us > 0)
                .then(|| totals.on_server_us as f64 / totals.took_us as f64),
        })
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct TurnFigures {
    pub from_turn: u32,
    /// Null in the last group.
    pub to_turn: Option<u32>,
    pub requests: u64,
    pub cached_share: f64,
}

impl TurnFigures {
    /// Empty unless a turn after the first has a cached count.
    pub fn of(totals: &TaskTotals) -> Vec<Self> {
        let of_group = |(group, turns): (usize, &TurnTotals)| {
            (turns.requests > 0).then(|| Self {
                from_turn: (1 << group) / 2 + 1,
                to_turn: (group + 1 < TURN_GROUPS).then_some(1 << group),
                requests: turns.requests,
                cached_share: share(turns.cached_tokens, turns.input_tokens),
            })
        };
        let groups: Vec<Self> = totals
            .by_turn
            .iter()
            .enumerate()
            .filter_map(of_group)
            .collect();
        if groups.iter().any(|group| group.from_turn > 1) {
            groups
        } else {
            Vec::new()
        }
    }
}

/// Requests whose prompts hold an earlier reply, and those of them whose parent is known.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FollowUps {
    pub requests: usize,
    pub linked: usize,
}

/// One task as one table has it. Times count from its start.
#[derive(Clone, Debug, Serialize)]
pub struct TaskTimeline {
    pub side: Option<Side>,
    /// Of its first request.
    pub id: u64,
    pub copy: u32,
    pub class: Name,
    pub ms: f64,
    pub requests: Vec<TimedRequest>,
}

#[derive(Clone, Debug, Serialize)]
pub struct TimedRequest {
    pub start_ms: f64,
    pub ttft_ms: Option<f64>,
    pub e2e_ms: f64,
    pub failed: bool,
}

impl TaskTimeline {
    /// The slowest task of the last table, in each table that has it.
    pub fn of_slowest(tables: &[(Option<Side>, &Measured)]) -> Vec<Self> {
        let Some((_, task)) = tables
            .last()
            .and_then(|(_, table)| table.rows.tasks.slowest)
        else {
            return Vec::new();
        };
        tables
            .iter()
            .filter_map(|(side, table)| Self::of(table, task, *side))
            .collect()
    }

    fn of(table: &Measured, task: u64, side: Option<Side>) -> Option<Self> {
        let members: Vec<_> = table.rows.tasks.members_of(task).collect();
        let sample = |index: u32| table.rows.read(table.rows.stored().get(index as usize));
        let first = sample(members.first()?.index);
        let ms = |us: i64| us as f64 / 1e3;
        let requests = members.iter().take(MAX_DRAWN_REQUESTS).map(|member| {
            let request = sample(member.index);
            TimedRequest {
                start_ms: ms(member.start_us - first.arrival.0),
                ttft_ms: request.ttft_us.map(ms),
                e2e_ms: ms(member.end_us - member.start_us),
                failed: request.failed,
            }
        });
        Some(Self {
            side,
            id: first.id,
            copy: first.copy,
            class: first.class.clone(),
            ms: ms(members.iter().map(|member| member.end_us).max()? - first.arrival.0),
            requests: requests.collect(),
        })
    }
}
