//! Says when to send each request, and when the run is over. Times are microseconds from its start.
//!
//! Every entry of the schedule comes out exactly once: sent, skipped when due, or among the unsent
//! at the end.

use std::collections::{BTreeMap, VecDeque};

use fixedbitset::FixedBitSet;

use super::demand::Demand;
use super::entry::{Entry, Request};
use super::schedule::Schedule;
use super::stop::{ErrorCount, QueueWatch, StopConditions};
use crate::trace::{EndedBy, Reason, ReplayRecord, Row, RunEnd};
use crate::units::micros;

/// A closed loop opens its slots this far apart. If all opened at once, their requests would wait
/// for each other in the client.
const SLOT_SPACING_US: i64 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Finished,
    /// A closed loop ran out of `--duration`; what it had not begun is no part of the run.
    Duration,
    Stopped(Reason),
}

pub enum Action<T> {
    Send(Request, T),
    /// The request is due while too many others are open.
    Skip(Request, T),
    /// Wait until this time or, if there is none, until something happens.
    Wait(Option<i64>),
    Done,
}

/// Decides when each request is sent. `T` is whatever the caller has prepared for a request.
pub struct Dispatcher<'a, T> {
    schedule: &'a Schedule,
    conditions: StopConditions,
    /// The offered requests, in the order in which they will be sent.
    waiting: BTreeMap<(i64, usize), (Request, T)>,
    /// In a closed loop, when each free slot became free or will open, the earliest first.
    free_slots: Option<VecDeque<i64>>,
    has_come_out: FixedBitSet,
    unfinished: usize,
    in_flight: usize,
    errors: ErrorCount,
    queue_watch: Option<QueueWatch>,
    end: End,
    /// The condition on errors that stopped the run.
    stopped_by: Option<EndedBy>,
}

impl<'a, T> Dispatcher<'a, T> {
    pub fn new(schedule: &'a Schedule, conditions: StopConditions) -> Self {
        let shard_slots = |all| schedule.load.shard.map_or(all, |shard| shard.slots(all)) as usize;
        let slots = schedule
            .load
            .concurrency()
            .map(|all| shard_slots(all).min(schedule.entries.len()));
        Self {
            schedule,
            conditions,
            waiting: BTreeMap::new(),
            free_slots: slots.map(|slots| {
                (0..slots as i64)
                    .map(|slot| slot * SLOT_SPACING_US)
                    .collect()
            }),
            has_come_out: FixedBitSet::with_capacity(schedule.entries.len()),
            unfinished: schedule.planned().count(),
            in_flight: 0,
            errors: ErrorCount::default(),
            queue_watch: if slots.is_none() {
                conditions.max_queue_growth.map(QueueWatch::new)
            } else {
                None
            },
            end: End::Finished,
            stopped_by: None,
        }
    }

    pub fn offer(&mut self, request: Request, prepared: T) {
        self.waiting
            .insert(self.schedule.sending_order(&request), (request, prepared));
    }

    /// Says what to do next. `queued` is the number of open requests that have had no output yet.
    pub fn poll(&mut self, now_us: i64, queued: usize) -> Action<T> {
        if self
            .queue_watch
            .as_mut()
            .is_some_and(|watch| watch.trips(now_us, queued))
        {
            self.stop(Reason::QueueStop);
        }
        let is_out_of_time = self
            .schedule
            .load
            .duration
            .is_some_and(|duration| now_us >= micros(duration));
        if self.end == End::Finished
            && self.free_slots.is_some()
            && is_out_of_time
            && (!self.waiting.is_empty() || self.schedule.load.cuts_at_its_end)
        {
            self.end = End::Duration;
        }
        if self.unfinished == 0 || self.end != End::Finished {
            return if self.in_flight == 0 {
                Action::Done
            } else {
                Action::Wait(None)
            };
        }
        let next_us = self.next_due_us();
        let Some(due_us) = next_us.filter(|due_us| *due_us <= now_us) else {
            return Action::Wait(next_us);
        };
        let (_, (request, prepared)) = self.waiting.pop_first().expect("one is due");
        self.has_come_out.insert(request.index);
        if let Some(slots) = &mut self.free_slots {
            slots.pop_front();
        } else if self.in_flight >= self.conditions.max_in_flight {
            self.unfinished -= 1;
            return Action::Skip(request, prepared);
        }
        self.in_flight += 1;
        Action::Send(Request { due_us, ..request }, prepared)
    }

    /// When the next request can go, as far as is known.
    pub fn next_due_us(&self) -> Option<i64> {
        let (request, _) = self.waiting.values().next()?;
        match &self.free_slots {
            Some(slots) => Some(request.due_us.max(*slots.front()?)),
            None => Some(request.due_us),
        }
    }

    /// How many of the offered requests can be started by `time_us`.
    pub fn starting_before(&self, time_us: i64) -> usize {
        let due = self
            .free_slots
            .as_ref()
            .map_or_else(|| self.waiting.range(..(time_us, 0)).count(), VecDeque::len);
        due.min(self.conditions.max_in_flight.saturating_sub(self.in_flight))
    }

    /// Records that a request has ended. A request that a stop cut short is given the stop's
    /// reason.
    pub fn on_end(&mut self, at_us: i64, row: &mut Row) {
        self.in_flight -= 1;
        self.unfinished -= 1;
        if let Some(slots) = &mut self.free_slots {
            slots.insert(slots.partition_point(|free_us| *free_us <= at_us), at_us);
        }
        if let (Some(Reason::Interrupted), End::Stopped(reason)) = (row.run.reason, self.end) {
            row.run.reason = Some(reason);
        }
        self.errors.add(row);
        let may_stop = self.unfinished > 0 && !self.is_stopped();
        if may_stop && let Some(condition) = self.errors.trips(&self.conditions) {
            self.stopped_by = Some(condition);
            self.stop(Reason::ErrorStop);
        }
    }

    pub fn stop(&mut self, reason: Reason) {
        if !self.is_stopped() {
            self.end = End::Stopped(reason);
        }
    }

    /// Once the run is stopped, the caller must cut the requests that are open.
    pub fn is_stopped(&self) -> bool {
        matches!(self.end, End::Stopped(_))
            || self.end == End::Duration && self.schedule.load.cuts_at_its_end
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// The entries that belong to the run and were neither sent nor skipped, each with its index
    /// and its reason. Call this when the run is over.
    pub fn unsent(&self) -> impl Iterator<Item = (usize, Entry, Option<Demand>, Reason)> {
        let left = self
            .schedule
            .iter()
            .enumerate()
            .filter(|(index, _)| !self.has_come_out[*index]);
        left.filter_map(|(index, (entry, demand))| match (demand, self.end) {
            (Err(reason), _) | (_, End::Stopped(reason)) => {
                Some((index, entry, demand.ok(), reason))
            }
            _ => None,
        })
    }

    /// The part of a run's record that says how the run ended. Call this when the run is over.
    pub fn record(&self) -> ReplayRecord {
        let (ended, ended_by) = match self.end {
            End::Finished => (RunEnd::Finished, Some(self.schedule.ends_by)),
            End::Duration => (RunEnd::Duration, None),
            End::Stopped(Reason::ErrorStop) => (RunEnd::ErrorStop, self.stopped_by),
            End::Stopped(Reason::QueueStop) => (RunEnd::QueueStop, self.stopped_by),
            End::Stopped(_) => (RunEnd::Interrupted, self.stopped_by),
        };
        let planned = self.has_come_out.count_ones(..) + self.unsent().count();
        ReplayRecord {
            planned: planned as u64,
            ended,
            ended_by,
            ..ReplayRecord::default()
        }
    }
}
