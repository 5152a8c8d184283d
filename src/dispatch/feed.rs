//! Hands out a schedule's requests in order, and a follow-up only when its parent has ended.

use std::collections::BTreeMap;
use std::iter::Peekable;

use super::demand::Demand;
use super::entries::Entry;
use super::schedule::Schedule;

/// An entry that waits for nothing but its time.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Its place in the schedule.
    pub index: usize,
    pub entry: Entry,
    pub demand: Demand,
    /// Its scheduled time or its parent's end, whichever is later.
    pub due_us: i64,
}

/// `T` is what a parent leaves to its follow-ups.
pub struct Feed<'a, T> {
    schedule: &'a Schedule,
    first_turns: Peekable<Box<dyn Iterator<Item = Request> + Send + 'a>>,
    /// By index.
    follow_ups: BTreeMap<usize, (Request, T)>,
}

impl<'a, T: Clone + Default> Feed<'a, T> {
    pub fn new(schedule: &'a Schedule) -> Self {
        let first_turns = schedule.iter().enumerate().filter(|(_, (entry, _))| entry.parent.get().is_none());
        let requests: Box<dyn Iterator<Item = Request> + Send> =
            Box::new(first_turns.filter_map(|(index, (entry, demand))| {
                Some(Request { index, entry, demand: demand.ok()?, due_us: entry.scheduled_us })
            }));
        Self { schedule, first_turns: requests.peekable(), follow_ups: BTreeMap::new() }
    }

    pub fn peek(&mut self) -> Option<Request> {
        let follow_up = self.follow_ups.values().next().map(|(request, _)| request);
        follow_up.into_iter().chain(self.first_turns.peek()).min_by_key(|request| request.index).copied()
    }

    pub fn pop(&mut self) -> Option<(Request, T)> {
        let index = self.peek()?.index;
        self.follow_ups.remove(&index).or_else(|| Some((self.first_turns.next()?, T::default())))
    }

    pub fn release_children(&mut self, parent: &Entry, ended_us: i64, inherited: &T) {
        let mut next = parent.last_child.get();
        while let Some(index) = next {
            let entry = self.schedule.entries.get(index);
            let demand = self.schedule.demand(&entry).expect("only entries that are sent are chained");
            let request = Request { index, entry, demand, due_us: entry.scheduled_us.max(ended_us) };
            self.follow_ups.insert(index, (request, inherited.clone()));
            next = entry.earlier_sibling.get();
        }
    }
}
