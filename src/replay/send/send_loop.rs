//! The one send loop: the dispatcher in real time. It runs on a separate thread, whose timer is
//! finer than the runtime's, and does nothing but start requests when they are due and pass their
//! rows on.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{self, Waker};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::builder::{Builder, EndedParent, Ready};
use super::exchange::Ended;
use super::live::Live;
use super::row_log::{self, RowLog};
use super::target::Target;
use crate::dispatch::{Action, Dispatcher, EndTimes, Entry, Request, StopConditions};
use crate::net::signal::Flag;
use crate::replay::Dialect;
use crate::replay::plan::Plan;
use crate::replay::preflight::template::Template;
use crate::replay::prompt::build::Prompts;
use crate::replay::prompt::history::{Carried, Generated, History, Tokenizer};
use crate::table::journal;
use crate::trace::{
    CountSource, EndedBy, Outcome, Reason, ReplayRecord, Row, Rows, RunEnd, Time, names,
};
use crate::units::{from_micros, micros};

/// How soon an interruption is noticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// Connections are opened ahead for the requests that are due within this time.
const WARM_AHEAD_US: i64 = 100_000;
/// Writing a larger body would keep the loop from the next request.
const SMALL_BODY_BYTES: usize = 16 << 10;

/// What a run's threads and tasks share.
pub struct Context {
    pub plan: Arc<Plan>,
    pub target: Arc<Target>,
    pub dialect: Dialect,
    pub stop_conditions: StopConditions,
    pub live: Arc<Live>,
    pub interrupt: Flag,
    pub runtime: Handle,
    /// The time to start at, if that is still to come.
    pub start_at: Option<Time>,
    /// A hash that is equal in shards that agreed on the trace, the load, the salt and the start.
    pub shard_group: u32,
}

pub struct Sent {
    pub rows: Rows,
    pub started: Time,
    /// A record in which only the fields about the run's end are filled in.
    pub record: ReplayRecord,
}

enum Event {
    Built(Request, Box<Ready>),
    Ended {
        request: Request,
        row: Box<Row>,
        history: History,
        at_us: i64,
    },
}

struct SendLoop<'a> {
    context: &'a Arc<Context>,
    dispatcher: Dispatcher<'a, Box<Ready>>,
    start: Instant,
    start_time: Time,
    events: Sender<Event>,
    parents: Sender<EndedParent>,
    rows: Sender<(usize, Box<Row>)>,
    /// Counts the requests that wait in the server: each holds a clone until its first output.
    in_queue: Arc<()>,
    /// Cuts the requests in flight.
    stop: Flag,
    warming: Option<tokio::task::JoinHandle<()>>,
    warmed_at_us: i64,
}

pub fn run(context: Context, prompts: Prompts, journal: Option<journal::Writer>) -> Sent {
    let context = &Arc::new(context);
    let schedule = &context.plan.workload.schedule;
    let mut dispatcher = Dispatcher::new(schedule, context.stop_conditions);
    let mut builder = Builder::new(&context.plan, prompts);
    // What the first moments need is built before the clock starts.
    while let Ok((request, ready)) = builder.next(0) {
        dispatcher.offer(request, ready);
    }
    context.open_connections(dispatcher.starting_before(WARM_AHEAD_US));
    let (start, start_time) = context.await_start();
    let mut live = context.live.lock();
    live.started = Some(start);
    live.planned = dispatcher.unfinished();
    live.scheduled = from_micros(
        schedule
            .entries
            .last()
            .map_or(0, |entry| entry.scheduled_us),
    );
    // A closed loop has no times of its own, but it ends with its duration.
    if schedule.load.cuts_at_its_end {
        live.scheduled = schedule.load.duration.unwrap_or_default();
    }
    drop(live);

    let (events, inbox) = mpsc::channel();
    let (parents, ended_parents) = mpsc::channel();
    let (rows, ended_rows) = mpsc::channel();
    let send_loop = SendLoop {
        context,
        dispatcher,
        start,
        start_time,
        events: events.clone(),
        parents,
        rows,
        in_queue: Arc::new(()),
        stop: Flag::default(),
        warming: None,
        warmed_at_us: 0,
    };
    let journal_failed = &Flag::default();
    let (dispatcher, mut log) = std::thread::scope(|scope| {
        let deliver = move |request, ready| drop(events.send(Event::Built(request, ready)));
        let building = scope.spawn(move || builder.run(start, &ended_parents, deliver));
        let logging = scope.spawn(move || row_log::run(&ended_rows, journal, journal_failed));
        // A thread ends early only if the disk has failed it.
        let must_stop = || {
            context.interrupt.is_set()
                || journal_failed.is_set()
                || building.is_finished()
                || logging.is_finished()
        };
        let dispatcher = send_loop.run(&inbox, must_stop);
        logging.thread().unpark();
        let log: RowLog = building
            .join()
            .and(logging.join())
            .unwrap_or_else(|failure| resume_unwind(failure));
        (dispatcher, log)
    });
    let mut recorded = schedule.trace.rows.cursor();
    for (index, entry, demand, reason) in dispatcher.unsent() {
        let mut row = context
            .plan
            .blank_row(&entry, recorded.get(entry.row), demand);
        context.skip(&mut row, &entry, start_time, reason);
        log.rows.push_ranked(&row, index as u32);
    }
    let mut record = dispatcher.record();
    if log.failure.is_some() && record.ended == RunEnd::Interrupted {
        record.ended_by = Some(EndedBy::Disk);
    }
    Sent {
        rows: log.rows.finish(),
        started: start_time,
        record,
    }
}

impl Context {
    fn open_connections(&self, connections: usize) {
        // Opening connections must not make a shard miss its start.
        let timeout = self.start_at.map_or(Duration::MAX, |agreed| {
            from_micros(agreed.0 - Time::now().0 - WARM_AHEAD_US)
        });
        self.runtime.block_on(async {
            tokio::select! {
                _ = tokio::time::timeout(timeout, self.target.client.warm(connections)) => {}
                () = self.interrupt.wait() => {}
            }
        });
    }

    /// Waits for the start of the run, and gives it on the monotonic clock and the wall clock.
    fn await_start(&self) -> (Instant, Time) {
        let now = Instant::now();
        let now_time = Time::now();
        let start_time = self
            .start_at
            .map_or(now_time, |agreed| agreed.max(now_time));
        let start = now + from_micros(start_time.0 - now_time.0);
        std::thread::sleep(start.saturating_duration_since(Instant::now()));
        (start, start_time)
    }

    /// Puts into a row what a reader needs to tell whether shards made one whole run, on time.
    fn mark_start(&self, row: &mut Row, start: Time) {
        let Some(agreed) = self.start_at else { return };
        row.run.start_lag_ms =
            Some(u32::try_from((start.0 - agreed.0 + 999) / 1000).unwrap_or(u32::MAX));
        if let Some(shard) = self.plan.workload.schedule.load.shard {
            row.run.shard = Some(shard.index);
            row.run.shards = Some(shard.count);
            row.run.shard_group = Some(self.shard_group);
        }
    }

    fn skip(&self, row: &mut Row, entry: &Entry, start: Time, reason: Reason) {
        self.plan.workload.schedule.skip(row, entry, start, reason);
        self.mark_start(row, start);
    }

    /// Adds a row's reply to the history of its conversation, at the length that the follow-up
    /// plans for.
    async fn with_reply(
        &self,
        history: History,
        row: &Row,
        generated: Generated,
        carried: Carried,
        template: &Template,
    ) -> History {
        let tokenizer = Tokenizer {
            target: &self.target,
            dialect: self.dialect,
            template,
        };
        history.with(
            carried.hash,
            tokenizer.fit_reply(row, generated, carried).await,
        )
    }
}

impl<'a> SendLoop<'a> {
    fn now_us(&self) -> i64 {
        micros(self.start.elapsed())
    }

    fn run(
        mut self,
        inbox: &Receiver<Event>,
        must_stop: impl Fn() -> bool,
    ) -> Dispatcher<'a, Box<Ready>> {
        loop {
            if must_stop() {
                self.dispatcher.stop(Reason::Interrupted);
            }
            let now_us = self.now_us();
            match self
                .dispatcher
                .poll(now_us, Arc::strong_count(&self.in_queue) - 1)
            {
                Action::Send(request, ready) => self.send(request, *ready),
                Action::Skip(request, mut ready) => {
                    self.context.skip(
                        &mut ready.row,
                        &request.entry,
                        self.start_time,
                        Reason::InFlightCap,
                    );
                    self.pass_on(&request, ready.row, ready.history, EndTimes::at(now_us));
                }
                Action::Wait(until_us) => self.wait(inbox, until_us),
                Action::Done => return self.dispatcher,
            }
        }
    }

    fn wait(&mut self, inbox: &Receiver<Event>, until_us: Option<i64>) {
        if self.dispatcher.is_stopped() {
            self.stop.set();
        }
        if until_us.is_some()
            && self
                .context
                .plan
                .workload
                .schedule
                .load
                .concurrency()
                .is_none()
        {
            self.warm_connections();
        }
        let sleep = until_us.map_or(LONGEST_SLEEP, |until_us| {
            from_micros(until_us - self.now_us()).min(LONGEST_SLEEP)
        });
        match inbox.recv_timeout(sleep) {
            Ok(Event::Built(request, ready)) => self.dispatcher.offer(request, ready),
            Ok(Event::Ended {
                request,
                mut row,
                history,
                at_us,
            }) => {
                self.dispatcher.on_end(at_us, &mut row);
                let mut live = self.context.live.lock();
                live.in_flight = self.dispatcher.in_flight();
                live.errors += usize::from(row.failed());
                if let Some(ttft_us) = row.served.ttft_us {
                    live.ttft_us.saturating_record(ttft_us.unsigned_abs());
                }
                drop(live);
                let reply_us = row
                    .served
                    .e2e_us
                    .map_or(at_us, |e2e_us| request.due_us + e2e_us);
                self.pass_on(
                    &request,
                    row,
                    history,
                    EndTimes {
                        reply_us,
                        ready_us: at_us,
                    },
                );
            }
            Err(_) => {}
        }
    }

    fn warm_connections(&mut self) {
        let now_us = self.now_us();
        let is_warming = self
            .warming
            .as_ref()
            .is_some_and(|task| !task.is_finished());
        if is_warming || now_us - self.warmed_at_us < WARM_AHEAD_US / 4 {
            return;
        }
        self.warmed_at_us = now_us;
        let soon = self.dispatcher.starting_before(now_us + WARM_AHEAD_US);
        let target = self.context.target.clone();
        self.warming = (soon > 0).then(|| {
            self.context
                .runtime
                .spawn(async move { target.client.warm(soon).await })
        });
    }

    fn send(&mut self, request: Request, ready: Ready) {
        let Ready {
            exchange,
            mut row,
            template,
            mut history,
            carried,
            ..
        } = ready;
        self.context.plan.workload.schedule.set_due(
            &mut row,
            &request.entry,
            self.start_time,
            request.due_us,
        );
        self.context.mark_start(&mut row, self.start_time);
        let has_time = self
            .dispatcher
            .next_due_us()
            .is_none_or(|next_us| next_us > self.now_us());
        let writes_here = has_time && exchange.message.body.len() <= SMALL_BODY_BYTES;
        let context = self.context.clone();
        let events = self.events.clone();
        let stop = self.stop.clone();
        let in_queue = self.in_queue.clone();
        let start = self.start;
        let mut task = Box::pin(async move {
            let due = start + from_micros(request.due_us);
            let lag_us = micros(due.elapsed());
            let mut ended = exchange.run(&context.target, due, &stop, in_queue).await;
            let generated = Generated {
                reasoning: std::mem::take(&mut ended.observed.reasoning),
                text: std::mem::take(&mut ended.observed.text),
            };
            write_result(&mut row, ended, lag_us, &template);
            if let Some(carried) = carried
                && !stop.is_set()
            {
                history =
                    Box::pin(context.with_reply(history, &row, generated, carried, &template))
                        .await;
            }
            let _ = events.send(Event::Ended {
                request,
                row,
                history,
                at_us: micros(start.elapsed()),
            });
        });
        // Waking another thread to write a request is the larger part of its lag, so a small
        // request is written on this thread if there is time.
        let _inside = self.context.runtime.enter();
        let mut is_done = false;
        if writes_here {
            let mut polling = task::Context::from_waker(Waker::noop());
            is_done = task.as_mut().poll(&mut polling).is_ready();
        }
        if !is_done {
            self.context.runtime.spawn(task);
        }
        let mut live = self.context.live.lock();
        live.sent += 1;
        live.in_flight = self.dispatcher.in_flight();
    }

    /// Passes an ended request to the row log and the builder. A failed send is ignored, since
    /// either thread is gone only when the run is being stopped.
    fn pass_on(&mut self, request: &Request, row: Box<Row>, history: History, times: EndTimes) {
        let _ = self.rows.send((request.index, row));
        if request.entry.is_waited_for() {
            let _ = self.parents.send(EndedParent {
                entry: request.entry,
                history,
                times,
            });
        }
    }
}

fn write_result(row: &mut Row, ended: Ended, lag_us: i64, template: &Template) {
    let Ended {
        observed,
        reason,
        resent,
        ..
    } = ended;
    row.run.reason = reason;
    if observed.outcome != Some(Outcome::Skipped) {
        row.run.lag_us = Some(lag_us);
        row.run.resent = resent;
        row.served.input_tokens = row.run.planned_input_tokens;
        row.served.input_source = Some(CountSource::Estimate);
        // The served model is nearly always the one that was asked for, whose name can be shared
        // without a copy.
        let named = |name: &str| {
            if name == &*template.model {
                template.model.clone()
            } else {
                names::of_served_model(name)
            }
        };
        row.served.served_model = observed.model.as_deref().map(named);
        observed.write_to(row);
        if template.cache_count.is_some() {
            row.served.cached_tokens = None;
        }
    }
    row.served.outcome.get_or_insert(Outcome::Skipped);
}
