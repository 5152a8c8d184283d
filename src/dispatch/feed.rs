//! Hands out a schedule's requests in order, and a follow-up only when its parents have ended.

use std::collections::{BTreeMap, HashMap};
use std::iter::Peekable;

use super::entry::{Entry, Request};
use super::schedule::Schedule;

#[derive(Clone, Copy, Debug, Default)]
pub struct EndTimes {
    /// When the reply ended.
    pub reply_us: i64,
    /// When the reply had been added to its conversation, so that a follow-up could be built.
    pub ready_us: i64,
}

impl EndTimes {
    pub fn at(us: i64) -> Self {
        Self {
            reply_us: us,
            ready_us: us,
        }
    }

    fn latest(self, other: Self) -> Self {
        Self {
            reply_us: self.reply_us.max(other.reply_us),
            ready_us: self.ready_us.max(other.ready_us),
        }
    }
}

/// A follow-up that waits for sub-agents as well as for its parent.
#[derive(Default)]
struct Join<T> {
    /// The follow-up's index and entry, and what its parent left it. `None` until the parent has
    /// ended.
    follow_up: Option<(usize, Entry, T)>,
    sub_agents_ended: usize,
    last_end: EndTimes,
}

/// Yields a schedule's requests as their parents end. `T` is what a parent leaves to its
/// follow-ups.
pub struct Feed<'a, T> {
    schedule: &'a Schedule,
    first_turns: Peekable<Box<dyn Iterator<Item = Request> + Send + 'a>>,
    /// The released follow-ups, in the order in which they are sent.
    follow_ups: BTreeMap<(i64, usize), (Request, T)>,
    /// The joins, keyed by the row and the clone of the follow-up.
    joins: HashMap<(usize, u32), Join<T>>,
}

impl<'a, T: Clone + Default> Feed<'a, T> {
    pub fn new(schedule: &'a Schedule) -> Self {
        let first_turns = schedule
            .iter()
            .enumerate()
            .filter(|(_, (entry, _))| entry.parent.get().is_none());
        let requests: Box<dyn Iterator<Item = Request> + Send> =
            Box::new(first_turns.filter_map(|(index, (entry, demand))| {
                Some(Request {
                    index,
                    entry,
                    demand: demand.ok()?,
                    due_us: entry.scheduled_us,
                })
            }));
        Self {
            schedule,
            first_turns: requests.peekable(),
            follow_ups: BTreeMap::new(),
            joins: HashMap::new(),
        }
    }

    pub fn peek(&mut self) -> Option<Request> {
        let follow_up = self.follow_ups.values().next().map(|(request, _)| request);
        let candidates = follow_up.into_iter().chain(self.first_turns.peek());
        candidates
            .min_by_key(|request| self.schedule.sending_order(request))
            .copied()
    }

    pub fn pop(&mut self) -> Option<(Request, T)> {
        let next = self.peek()?;
        let follow_up = self.follow_ups.remove(&self.schedule.sending_order(&next));
        follow_up.or_else(|| Some((self.first_turns.next()?, T::default())))
    }

    /// Records that a request has ended, and releases the follow-ups that now wait for nothing
    /// else.
    pub fn on_end(&mut self, ended: &Entry, times: EndTimes, inherited: &T) {
        let mut next = ended.last_child.get();
        while let Some(index) = next {
            let entry = self.schedule.entries.get(index);
            if entry.joins == 0 {
                self.release(index, entry, times, inherited.clone());
            } else {
                let follow_up = Some((index, entry, inherited.clone()));
                self.join((entry.row, entry.clone), times, |join| {
                    join.follow_up = follow_up
                });
            }
            next = entry.earlier_sibling.get();
        }
        if let Some(row) = ended.joined_by.get() {
            self.join((row, ended.clone), times, |join| join.sub_agents_ended += 1);
        }
    }

    fn join(&mut self, key: (usize, u32), times: EndTimes, note: impl FnOnce(&mut Join<T>)) {
        let join = self.joins.entry(key).or_default();
        note(join);
        join.last_end = join.last_end.latest(times);
        let last_end = join.last_end;
        let waits_no_more =
            |(_, entry, _): &mut (usize, Entry, T)| join.sub_agents_ended >= entry.joins.into();
        if let Some((index, entry, inherited)) = join.follow_up.take_if(waits_no_more) {
            self.joins.remove(&key);
            self.release(index, entry, last_end, inherited);
        }
    }

    fn release(&mut self, index: usize, entry: Entry, parents: EndTimes, inherited: T) {
        let demand = self
            .schedule
            .demand(&entry)
            .expect("only entries that are sent are chained");
        let wanted_us = entry
            .delay_us()
            .map_or(entry.scheduled_us, |delay_us| parents.reply_us + delay_us);
        let request = Request {
            index,
            entry,
            demand,
            due_us: wanted_us.max(parents.ready_us),
        };
        self.follow_ups
            .insert(self.schedule.sending_order(&request), (request, inherited));
    }
}
