//! Builds requests ahead of their time, on a thread of its own, and only so far ahead: memory
//! follows the requests about to be sent, not the trace.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::dispatch::{EndTimes, Entry, Feed, Request};
use crate::replay::plan::Plan;
use crate::replay::preflight::template::Template;
use crate::replay::prompt::build::Prompts;
use crate::replay::prompt::history::{Carried, History};
use crate::replay::send::exchange::Exchange;
use crate::trace::{Row, RowCursor};
use crate::units::{from_micros, micros};

const LOOKAHEAD_US: i64 = 2_000_000;
/// A request that is due this soon is built whatever memory that takes, since it will be in flight
/// in a moment anyway.
const URGENT_US: i64 = 250_000;
const MAX_AHEAD_BYTES: usize = 16 << 20;
/// What a built request counts for beyond its body, so that small ones are bounded too.
const BYTES_PER_REQUEST: usize = 8 << 10;
/// How soon the builder looks again when it is as far ahead as memory allows.
const FULL_PAUSE: Duration = Duration::from_millis(5);

/// A request that has ended, and that follow-ups wait for.
pub struct EndedParent {
    pub entry: Entry,
    pub history: History,
    pub times: EndTimes,
}

/// All that sending a request takes. The send loop must not wait for the disk to look anything up.
pub struct Ready {
    pub exchange: Exchange,
    /// The request's row, with no times and no measurement yet.
    pub row: Box<Row>,
    pub template: Arc<Template>,
    pub history: History,
    pub carried: Option<Carried>,
    _ahead: Ahead,
}

/// Counts a request's bytes in the builder's total until the request is sent and this is dropped.
struct Ahead {
    total_bytes: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Ahead {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

pub struct Builder<'a> {
    plan: &'a Plan,
    prompts: Prompts,
    feed: Feed<'a, History>,
    rows: RowCursor<'a>,
    ahead_bytes: Arc<AtomicUsize>,
}

impl<'a> Builder<'a> {
    pub fn new(plan: &'a Plan, prompts: Prompts) -> Self {
        let schedule = &plan.workload.schedule;
        Self {
            plan,
            prompts,
            feed: Feed::new(schedule),
            rows: schedule.trace.rows.cursor(),
            ahead_bytes: Arc::default(),
        }
    }

    /// Runs until the sender of `parents` is gone.
    pub fn run(
        mut self,
        start: Instant,
        parents: &Receiver<EndedParent>,
        deliver: impl Fn(Request, Box<Ready>),
    ) {
        loop {
            let wait = match self.next(micros(start.elapsed())) {
                Ok((request, ready)) => {
                    deliver(request, ready);
                    Duration::ZERO
                }
                Err(wait) => wait,
            };
            match parents.recv_timeout(wait) {
                Ok(first) => {
                    for parent in [first].into_iter().chain(parents.try_iter()) {
                        self.feed
                            .on_end(&parent.entry, parent.times, &parent.history);
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// The next request, or how long there is none to build.
    pub fn next(&mut self, now_us: i64) -> Result<(Request, Box<Ready>), Duration> {
        let Request { entry, due_us, .. } = self.feed.peek().ok_or(Duration::from_secs(3600))?;
        let lead_us = due_us - now_us;
        if lead_us > LOOKAHEAD_US {
            // Waking a little late builds a batch at a time, and not one request for each wake.
            return Err(from_micros(lead_us - LOOKAHEAD_US + 50_000));
        }
        let is_urgent = match self.plan.workload.schedule.load.concurrency() {
            Some(_) => entry.parent.get().is_some(),
            None => lead_us < URGENT_US,
        };
        if !is_urgent && self.ahead_bytes.load(Relaxed) > MAX_AHEAD_BYTES {
            return Err(FULL_PAUSE);
        }
        if !is_urgent {
            // The send loop, if it woke on this core, would otherwise wait out the whole batch.
            std::thread::yield_now();
        }
        let (request, history) = self.feed.pop().expect("it was peeked at");
        Ok((request, Box::new(self.build(&request, history))))
    }

    fn build(&mut self, request: &Request, history: History) -> Ready {
        let Request { entry, demand, .. } = request;
        let recorded = self.rows.get(entry.row);
        let built = self
            .prompts
            .build(self.plan, entry, &recorded, *demand, &history);
        let template = self.plan.template(&recorded).clone();
        let mut row = Box::new(self.plan.blank_row(entry, recorded, Some(*demand)));
        row.run.expected_cached_tokens = built.expected_cached_tokens;
        row.run.planned_output_tokens = Some(built.planned_output_tokens);
        let bytes = built.exchange.message.body.len() + BYTES_PER_REQUEST;
        self.ahead_bytes.fetch_add(bytes, Relaxed);
        Ready {
            exchange: built.exchange,
            row,
            template,
            history,
            carried: self.plan.carried(entry),
            _ahead: Ahead {
                total_bytes: self.ahead_bytes.clone(),
                bytes,
            },
        }
    }
}
