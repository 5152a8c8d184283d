//! The one send loop. It runs on a thread of its own, whose timer is finer than the runtime's, and does
//! nothing but start requests when they are due and collect their rows.
//!
//! Every entry of the plan comes out as exactly one row, sent or skipped.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{self, Waker};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::Dialect;
use super::brakes::{Brakes, ErrorCount, QueueWatch};
use super::builder::{Builder, Ready, Released};
use super::exchange::Ended;
use super::history::{self, History};
use super::live::Live;
use super::plan::Plan;
use super::prompt::Prompts;
use super::target::Target;
use crate::net::signal::Flag;
use crate::trace::{CountSource, Name, Outcome, Reason, Row, Time, names};
use crate::units::{from_micros, micros};

/// How soon an interruption is noticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// Connections are opened ahead for the requests that are due within this time.
const WARM_AHEAD_US: i64 = 100_000;
/// Writing a larger body would keep the loop from the next request.
const SMALL_BODY_BYTES: usize = 16 << 10;
/// A closed loop opens its slots this far apart. All at once, they would wait for each other in the client.
const SLOT_SPACING_US: i64 = 100;

/// What a run's threads and tasks share.
pub struct Context {
    pub plan: Arc<Plan>,
    pub target: Arc<Target>,
    pub dialect: Dialect,
    pub brakes: Brakes,
    pub live: Arc<Live>,
    pub interrupt: Flag,
    pub runtime: Handle,
    /// The time to start at, if that is still to come.
    pub start_at: Option<Time>,
}

impl Context {
    /// Shares the name that was asked for, which it nearly always is.
    fn served_model(&self, name: &str) -> Name {
        let asked = self.plan.templates.values().find(|template| &*template.model == name);
        asked.map_or_else(|| names::of_served_model(name), |template| template.model.clone())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Finished,
    /// A closed loop ran out of `--duration`; what it had not begun is no part of the run.
    Duration,
    Stopped(Reason),
}

pub struct Sent {
    pub rows: Vec<Row>,
    pub started: Time,
    pub end: End,
    /// The brake on errors that stopped the run.
    pub brake: Option<&'static str>,
}

enum Event {
    Built(Box<Ready>),
    Ended { index: usize, row: Box<Row>, history: History, at_us: i64 },
}

struct SendLoop {
    context: Arc<Context>,
    start: Instant,
    start_time: Time,
    events: Sender<Event>,
    releases: Sender<Released>,
    /// In the order in which they will be sent.
    waiting: BTreeMap<(i64, usize), Box<Ready>>,
    /// In a closed loop, when each free slot became free or will open, the earliest first.
    free_slots: Option<VecDeque<i64>>,
    rows: Vec<Option<Row>>,
    unfinished: usize,
    in_flight: usize,
    errors: ErrorCount,
    brake: Option<&'static str>,
    /// Each request holds a clone until its first output.
    in_queue: Arc<()>,
    queue_watch: Option<QueueWatch>,
    end: End,
    /// Cuts the requests in flight.
    stop: Flag,
    warming: Option<tokio::task::JoinHandle<()>>,
    warmed_at_us: i64,
}

pub fn run(context: Context, prompts: Prompts) -> Sent {
    let context = Arc::new(context);
    let workload = &context.plan.workload;
    let mut builder = Builder::new(context.plan.clone(), prompts);
    let primed = builder.prime();
    let slots = (workload.load.concurrency()).map(|all| {
        (workload.load.shard.map_or(all, |shard| shard.slots(all)) as usize).min(workload.entries.len())
    });
    let first_burst =
        slots.unwrap_or_else(|| primed.iter().filter(|ready| ready.due_us < WARM_AHEAD_US).count());
    // Opening connections must not make a shard miss its start.
    let patience = context
        .start_at
        .map_or(Duration::MAX, |agreed| from_micros(agreed.0 - Time::now().0 - WARM_AHEAD_US));
    let warming = context.target.client.warm(first_burst.min(context.brakes.max_in_flight));
    context.runtime.block_on(async {
        tokio::select! {
            _ = tokio::time::timeout(patience, warming) => {}
            () = context.interrupt.wait() => {}
        }
    });

    let (now, now_time) = (Instant::now(), Time::now());
    let start_time = context.start_at.map_or(now_time, |agreed| agreed.max(now_time));
    let start = now + from_micros(start_time.0 - now_time.0);
    std::thread::sleep(start.saturating_duration_since(Instant::now()));

    let ((events, inbox), (releases, released)) = (mpsc::channel(), mpsc::channel());
    let mut send_loop = SendLoop {
        context: context.clone(),
        events: events.clone(),
        releases,
        waiting: BTreeMap::new(),
        free_slots: slots.map(|slots| (0..slots as i64).map(|slot| slot * SLOT_SPACING_US).collect()),
        rows: vec![None; workload.entries.len()],
        unfinished: workload.entries.iter().filter(|entry| workload.demand(entry).is_ok()).count(),
        in_flight: 0,
        errors: ErrorCount::default(),
        brake: None,
        in_queue: Arc::new(()),
        queue_watch: context.brakes.max_queue_growth.filter(|_| slots.is_none()).map(QueueWatch::new),
        end: End::Finished,
        stop: Flag::default(),
        warming: None,
        warmed_at_us: 0,
        start,
        start_time,
    };
    primed.into_iter().for_each(|ready| send_loop.handle(Event::Built(Box::new(ready))));
    let mut live = context.live.lock();
    (live.started, live.planned) = (Some(start), send_loop.unfinished);
    live.scheduled = from_micros(workload.entries.last().map_or(0, |entry| entry.scheduled_us));
    drop(live);
    std::thread::scope(|scope| {
        scope.spawn(move || builder.run(start, &released, |ready| drop(events.send(Event::Built(ready)))));
        send_loop.run(&inbox)
    })
}

impl SendLoop {
    fn now_us(&self) -> i64 {
        micros(self.start.elapsed())
    }

    fn run(mut self, inbox: &Receiver<Event>) -> Sent {
        while self.in_flight > 0 || self.unfinished > 0 && self.end == End::Finished {
            if self.context.interrupt.is_set() {
                self.stop(Reason::Interrupted);
            }
            let (now_us, waiting) = (self.now_us(), Arc::strong_count(&self.in_queue) - 1);
            if self.queue_watch.as_mut().is_some_and(|watch| watch.trips(now_us, waiting)) {
                self.stop(Reason::QueueStop);
            }
            let sleep = self
                .send_due()
                .map_or(LONGEST_SLEEP, |next_us| from_micros(next_us - self.now_us()).min(LONGEST_SLEEP));
            if let Ok(event) = inbox.recv_timeout(sleep) {
                self.handle(event);
            }
        }
        let rows =
            std::mem::take(&mut self.rows).into_iter().zip(&self.context.plan.workload.entries).enumerate();
        let unsent = |index: usize, entry| match (self.context.plan.workload.demand(entry), self.end) {
            (Err(reason), _) | (_, End::Stopped(reason)) => Some(self.skipped(index, reason)),
            _ => None,
        };
        let rows = rows.filter_map(|(index, (row, entry))| row.or_else(|| unsent(index, entry))).collect();
        Sent { rows, started: self.start_time, end: self.end, brake: self.brake }
    }

    fn stop(&mut self, reason: Reason) {
        if !self.stop.is_set() {
            self.end = End::Stopped(reason);
            self.stop.set();
        }
    }

    /// Sends all that is due, and gives the time at which the next is.
    fn send_due(&mut self) -> Option<i64> {
        while self.end == End::Finished {
            let now_us = self.now_us();
            let mut due_us = self.waiting.first_key_value()?.1.due_us;
            if let Some(slots) = &mut self.free_slots {
                if self.context.plan.workload.load.duration.is_some_and(|duration| now_us >= micros(duration))
                {
                    self.end = End::Duration;
                    break;
                }
                due_us = due_us.max(*slots.front()?);
                if slots.pop_front_if(|free_us| *free_us <= now_us).is_none() {
                    return Some(due_us);
                }
            } else if due_us > now_us {
                self.warm_connections(now_us);
                return Some(due_us);
            }
            let (_, ready) = self.waiting.pop_first()?;
            if self.free_slots.is_none() && self.in_flight >= self.context.brakes.max_in_flight {
                self.finish(
                    ready.index,
                    self.skipped(ready.index, Reason::InFlightCap),
                    &ready.history,
                    now_us,
                );
            } else {
                self.send(*ready, due_us);
            }
        }
        None
    }

    fn warm_connections(&mut self, now_us: i64) {
        if now_us - self.warmed_at_us < WARM_AHEAD_US / 4
            || self.warming.as_ref().is_some_and(|task| !task.is_finished())
        {
            return;
        }
        self.warmed_at_us = now_us;
        let room = self.context.brakes.max_in_flight.saturating_sub(self.in_flight);
        let (soon, target) = (
            self.waiting.range(..(now_us + WARM_AHEAD_US, 0)).count().min(room),
            self.context.target.clone(),
        );
        self.warming =
            (soon > 0).then(|| self.context.runtime.spawn(async move { target.client.warm(soon).await }));
    }

    /// The row of an entry that is due at `due_us`, before anything is observed.
    fn row(&self, index: usize, due_us: i64) -> Row {
        let (plan, load) = (&self.context.plan, &self.context.plan.workload.load);
        let entry = &plan.workload.entries[index];
        let concurrency = load.concurrency();
        let scheduled_us = if concurrency.is_some() { due_us } else { entry.scheduled_us };
        Row {
            arrival: Time(self.start_time.0 + due_us),
            wait_us: Some(due_us - scheduled_us),
            warmup: scheduled_us < micros(load.warmup),
            concurrency,
            ..plan.blank_row(entry)
        }
    }

    fn skipped(&self, index: usize, reason: Reason) -> Row {
        Row {
            outcome: Some(Outcome::Skipped),
            reason: Some(reason),
            ..self.row(index, self.context.plan.workload.entries[index].scheduled_us)
        }
    }

    fn send(&mut self, ready: Ready, due_us: i64) {
        let Ready { index, built, mut history, .. } = ready;
        let mut row = Box::new(self.row(index, due_us));
        (row.expected_cached_tokens, row.planned_output_tokens) =
            (built.expected_cached_tokens, Some(built.planned_output_tokens));
        let (context, events, stop, start) =
            (self.context.clone(), self.events.clone(), self.stop.clone(), self.start);
        let in_queue = self.in_queue.clone();
        let now_us = self.now_us();
        let has_time = self.waiting.first_key_value().is_none_or(|(_, next)| next.due_us > now_us);
        let writes_here = has_time && built.exchange.message.body.len() <= SMALL_BODY_BYTES;
        let mut request = Box::pin(async move {
            let due = start + from_micros(due_us);
            let (lag_us, carries_reply) = (micros(due.elapsed()), built.exchange.keep_text);
            let Ended { mut observed, reason, resent, .. } =
                built.exchange.run(&context.target, due, &stop, in_queue).await;
            let text = std::mem::take(&mut observed.text);
            if observed.outcome != Some(Outcome::Skipped) {
                (row.lag_us, row.input_tokens, row.input_source) =
                    (Some(lag_us), row.planned_input_tokens, Some(CountSource::Estimate));
                row.resent = resent;
                row.served_model = observed.model.as_deref().map(|name| context.served_model(name));
                observed.write_to(&mut row);
                let entry = &context.plan.workload.entries[index];
                if context.plan.template(context.plan.row(entry)).cache_count.is_some() {
                    row.cached_tokens = None;
                }
            }
            (row.reason, row.outcome) = (reason, row.outcome.or(Some(Outcome::Skipped)));
            if carries_reply && !stop.is_set() {
                history = Box::pin(with_reply(&context, index, &row, text, history)).await;
            }
            let _ = events.send(Event::Ended { index, row, history, at_us: micros(start.elapsed()) });
        });
        // Waking another thread to write it is the larger part of a request's lag.
        let _inside = self.context.runtime.enter();
        if !writes_here || request.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_pending() {
            self.context.runtime.spawn(request);
        }
        self.in_flight += 1;
        let mut live = self.context.live.lock();
        (live.sent, live.in_flight) = (live.sent + 1, self.in_flight);
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Built(ready) => {
                // A closed loop keeps the trace's order; an open one goes by the clock.
                let order = if self.free_slots.is_some() { 0 } else { ready.due_us };
                self.waiting.insert((order, ready.index), ready);
            }
            Event::Ended { index, mut row, history, at_us } => {
                self.in_flight -= 1;
                if let Some(slots) = &mut self.free_slots {
                    slots.insert(slots.partition_point(|free_us| *free_us <= at_us), at_us);
                }
                if let (Some(Reason::Interrupted), End::Stopped(reason)) = (row.reason, self.end) {
                    row.reason = Some(reason);
                }
                self.errors.add(&row);
                let may_stop = self.unfinished > 1 && !self.stop.is_set();
                if let Some(brake) = self.errors.trips(&self.context.brakes).filter(|_| may_stop) {
                    self.brake = Some(brake);
                    self.stop(Reason::ErrorStop);
                }
                let mut live = self.context.live.lock();
                (live.in_flight, live.errors) = (self.in_flight, live.errors + usize::from(row.failed()));
                row.ttft_us.inspect(|us| live.ttft_us.saturating_record(us.unsigned_abs()));
                drop(live);
                self.finish(index, *row, &history, at_us);
            }
        }
    }

    fn finish(&mut self, index: usize, row: Row, history: &History, at_us: i64) {
        self.rows[index] = Some(row);
        self.unfinished -= 1;
        for &child in self.context.plan.children.get(&index).into_iter().flatten() {
            // The builder lives as long as this loop.
            let _ = self.releases.send(Released {
                index: child,
                history: history.clone(),
                parent_ended_us: at_us,
            });
        }
    }
}

/// Adds a row's reply to the history of its conversation, at the length that the follow-up plans for.
async fn with_reply(context: &Context, index: usize, row: &Row, text: String, history: History) -> History {
    let entry = &context.plan.workload.entries[index];
    let (Some(hash), Some(&planned)) = (row.reply_hash, context.plan.carried_tokens.get(&entry.row)) else {
        return history;
    };
    // What this prompt was over or under, its follow-up would be too; the reply makes up for it.
    let drift = i64::from(row.input_tokens.unwrap_or(0)) - i64::from(row.planned_input_tokens.unwrap_or(0));
    let wanted = (i64::from(planned) - drift.clamp(-i64::from(planned) / 2, i64::from(planned) / 2)) as u32;
    let served =
        row.output_tokens.unwrap_or(0).saturating_sub(row.reasoning_tokens.unwrap_or(0)) / row.sequences();
    history.with(
        hash,
        history::fit(
            text,
            served,
            wanted,
            &context.target,
            context.dialect,
            context.plan.template(context.plan.row(entry)),
        )
        .await,
    )
}
