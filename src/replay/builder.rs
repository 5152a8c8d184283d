//! Builds requests ahead of their time, on a thread of its own, and only so far ahead: memory follows
//! the requests about to be sent, not the trace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::history::History;
use super::plan::Plan;
use super::prompt::{Built, Prompts};
use super::schedule::Pace;
use crate::units::{from_micros, micros};

const LOOKAHEAD_US: i64 = 2_000_000;
/// What is due this soon is built whatever the memory: it will be in flight in a moment anyway.
const URGENT_US: i64 = 250_000;
const MAX_AHEAD_BYTES: usize = 16 << 20;
/// What a built request counts for beyond its body, so that small ones are bounded too.
const BYTES_PER_REQUEST: usize = 8 << 10;
/// How soon the builder looks again when it is as far ahead as memory allows.
const FULL_PAUSE: Duration = Duration::from_millis(5);

/// A follow-up whose parent has ended.
pub struct Released {
    pub index: usize,
    pub history: History,
    pub parent_ended_us: i64,
}

pub struct Ready {
    pub index: usize,
    /// Its scheduled time or its parent's end, whichever is later.
    pub due_us: i64,
    pub built: Built,
    pub history: History,
    _ahead: Ahead,
}

/// Counts as memory spent on a request that is not yet sent.
struct Ahead(Arc<AtomicUsize>, usize);

impl Drop for Ahead {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

pub struct Builder {
    plan: Arc<Plan>,
    prompts: Prompts,
    /// The first entry that has not been considered.
    next: usize,
    /// By index, which is the order of the schedule.
    released: BTreeMap<usize, Released>,
    ahead_bytes: Arc<AtomicUsize>,
}

enum Step {
    Built(Box<Ready>),
    Wait(Duration),
}

impl Builder {
    pub fn new(plan: Arc<Plan>, prompts: Prompts) -> Self {
        Self { plan, prompts, next: 0, released: BTreeMap::new(), ahead_bytes: Arc::default() }
    }

    /// Builds what the first moments need, before the clock starts.
    pub fn prime(&mut self) -> Vec<Ready> {
        std::iter::from_fn(|| if let Step::Built(ready) = self.step(0) { Some(*ready) } else { None })
            .collect()
    }

    /// Runs until the sender of `releases` is gone.
    pub fn run(mut self, start: Instant, releases: &Receiver<Released>, deliver: impl Fn(Box<Ready>)) {
        loop {
            let wait = match self.step(micros(start.elapsed())) {
                Step::Built(ready) => {
                    deliver(ready);
                    Duration::ZERO
                }
                Step::Wait(wait) => wait,
            };
            match releases.recv_timeout(wait) {
                Ok(released) => self.released.extend(
                    [released]
                        .into_iter()
                        .chain(releases.try_iter())
                        .map(|released| (released.index, released)),
                ),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn step(&mut self, now_us: i64) -> Step {
        let workload = &self.plan.workload;
        while workload
            .entries
            .get(self.next)
            .is_some_and(|entry| entry.parent.is_some() || workload.demand(entry).is_err())
        {
            self.next += 1;
        }
        let index = self.released.keys().next().map_or(self.next, |follow_up| self.next.min(*follow_up));
        let Some(entry) = workload.entries.get(index) else { return Step::Wait(Duration::from_secs(3600)) };
        let lead_us = entry.scheduled_us - now_us;
        if lead_us > LOOKAHEAD_US {
            // Waking a little late builds a batch at a time, and not one request for each wake.
            return Step::Wait(from_micros(lead_us - LOOKAHEAD_US + 50_000));
        }
        let urgent = if matches!(workload.load.pace, Pace::Concurrency(_)) {
            entry.parent.is_some()
        } else {
            lead_us < URGENT_US
        };
        if !urgent && self.ahead_bytes.load(Relaxed) > MAX_AHEAD_BYTES {
            return Step::Wait(FULL_PAUSE);
        }
        let released = self.released.remove(&index).unwrap_or_else(|| {
            self.next += 1;
            Released { index, history: History::default(), parent_ended_us: 0 }
        });
        let demand = workload.demand(entry).expect("only entries that are sent are built");
        let built = self.prompts.build(&self.plan, index, demand, &released.history);
        let bytes = built.exchange.message.body.len() + BYTES_PER_REQUEST;
        self.ahead_bytes.fetch_add(bytes, Relaxed);
        let due_us = entry.scheduled_us.max(released.parent_ended_us);
        Step::Built(Box::new(Ready {
            index,
            due_us,
            built,
            history: released.history,
            _ahead: Ahead(self.ahead_bytes.clone(), bytes),
        }))
    }
}
