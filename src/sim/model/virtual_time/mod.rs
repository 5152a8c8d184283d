//! The dispatcher in virtual time: runs a schedule through some engines behind a router, with no
//! clock and no sockets, and gives the run that a perfect client would have recorded.

use crate::trace::speculation::in_production;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;

use super::blocks::blocks_of;
use super::costs::FrontEnd;
use super::engine::{Engine, Event, Job, Served, accepted_tokens};
use super::router::{ModelledFleet, Router};
use crate::dispatch::{
    Action, Cancel, Dispatcher, EndTimes, Feed, Request, Schedule, StopConditions,
};
use crate::seed;
use crate::sim::Settings;
use crate::trace::{CountSource, Outcome, Reason, Row, RowCursor, RowsBuilder, Table, Time};
use crate::units::micros;

pub struct ModelledRun {
    pub table: Table,
    /// For each request, the requests that ran on its replica and their tokens, at the time when
    /// its prompt had been read.
    pub loads: Vec<[u32; 2]>,
    /// For each entry of the schedule, the replica that it was sent to.
    pub routes: Vec<Option<u16>>,
}

/// Of two events at the same time, the variant that is listed first happens first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ClockEvent {
    /// The first two variants hold the index of a request, and the others that of a replica.
    Queued(usize),
    ClientLeaves(usize),
    StepEnds(usize),
    StepBegins(usize),
}

/// A job's client is its request's index, with this bit set for the request's further sequences.
const FURTHER_SEQUENCE: usize = 1 << (usize::BITS - 1);

struct Open {
    request: Request,
    row: Row,
    replica: usize,
    /// The job is held here until it has passed the front end.
    job: Option<Job<usize>>,
    routing_load: u64,
}

struct Replica {
    /// The engine knows each job by its request's index.
    engine: Engine<usize>,
    front_end: FrontEnd,
    is_busy: bool,
    open: usize,
    /// The routing load of the requests that were sent to this replica and are not queued yet.
    arriving_load: u64,
    /// The requests that leave at the end of this step.
    leaving: Vec<usize>,
}

struct Run<'a> {
    schedule: &'a Schedule,
    settings: &'a Settings,
    recorded: RowCursor<'a>,
    feed: Feed<'a, ()>,
    dispatcher: Dispatcher<'a, ()>,
    replicas: Vec<Replica>,
    router: Router,
    routed: usize,
    clock_events: BinaryHeap<Reverse<(i64, ClockEvent)>>,
    open: HashMap<usize, Open>,
    /// The open requests that have had no output yet.
    queued: usize,
    rows: RowsBuilder,
    loads: Vec<[u32; 2]>,
    routes: Vec<Option<u16>>,
    now_us: i64,
}

pub fn run_fleet(
    schedule: &Schedule,
    conditions: StopConditions,
    settings: &Settings,
    fleet: ModelledFleet,
) -> ModelledRun {
    let replica = |number: u64| Replica {
        engine: Engine::new(Settings {
            seed: if number == 0 {
                settings.seed
            } else {
                seed::mix(settings.seed, number)
            },
            ..settings.clone()
        }),
        front_end: FrontEnd::default(),
        is_busy: false,
        open: 0,
        arriving_load: 0,
        leaving: Vec::new(),
    };
    let mut run = Run {
        schedule,
        settings,
        recorded: schedule.trace.rows.cursor(),
        feed: Feed::new(schedule),
        dispatcher: Dispatcher::new(schedule, conditions),
        replicas: (0..fleet.replicas.into()).map(replica).collect(),
        router: fleet.router,
        routed: 0,
        clock_events: BinaryHeap::new(),
        open: HashMap::default(),
        queued: 0,
        rows: RowsBuilder::default(),
        loads: Vec::new(),
        routes: vec![None; schedule.entries.len()],
        now_us: 0,
    };
    while run.advance() {}
    for (index, entry, demand, reason) in run.dispatcher.unsent() {
        let mut row = schedule.blank_row(&entry, run.recorded.get(entry.row), demand);
        schedule.skip(&mut row, &entry, Time(0), reason);
        run.rows.push_ranked(&row, index as u32);
    }
    let mut record = run.dispatcher.record();
    record.server.simulated = true;
    let table = Table {
        rows: run.rows.finish(),
        manifest: schedule.manifest(record),
        ..Table::default()
    };
    ModelledRun {
        table,
        loads: run.loads,
        routes: run.routes,
    }
}

#[cfg(test)]
pub fn run(schedule: &Schedule, conditions: StopConditions, settings: Settings) -> Table {
    run_fleet(
        schedule,
        conditions,
        &settings,
        ModelledFleet {
            replicas: 1,
            router: Router::RoundRobin,
        },
    )
    .table
}

/// The rows of a trace that is replayed as it is.
#[cfg(test)]
pub fn replay(trace: &[Row], settings: Settings) -> Vec<Row> {
    let trace = Table::new(trace.iter().cloned(), Default::default()).into();
    let schedule = Schedule::new(trace, Default::default()).expect("the trace can be replayed");
    run(&schedule, StopConditions::default(), settings)
        .rows
        .iter()
        .collect()
}

impl Run<'_> {
    /// Does the next thing that is due. Returns false when the run is over.
    fn advance(&mut self) -> bool {
        // A closed loop has everything due at once, so only as much is offered as can be sent.
        while self.feed.peek().is_some_and(|next| {
            next.due_us <= self.now_us
                && (next.entry.parent.get().is_some() || !self.dispatcher.has_waiting())
        }) {
            let (request, ()) = self.feed.pop().expect("it was peeked at");
            self.dispatcher.offer(request, ());
        }
        match self.dispatcher.poll(self.now_us, self.queued) {
            Action::Send(request, ()) => self.send(request),
            Action::Skip(request, ()) => {
                let mut row = self.blank_row(&request);
                self.schedule
                    .skip(&mut row, &request.entry, Time(0), Reason::InFlightCap);
                self.keep(&request, &row);
            }
            Action::Wait(_) if self.dispatcher.is_stopped() => self.hang_up_on_all(),
            Action::Wait(until_us) => self.wait(until_us),
            Action::Done => return false,
        }
        true
    }

    fn blank_row(&mut self, request: &Request) -> Row {
        self.schedule.blank_row(
            &request.entry,
            self.recorded.get(request.entry.row),
            Some(request.demand),
        )
    }

    fn route(&mut self, job: &Job<usize>) -> usize {
        let load = |replica: &Replica| match self.router {
            Router::RoundRobin => 0,
            Router::LeastLoaded => replica.open as u64,
            Router::Prefix => {
                replica.engine.routing_load()
                    + replica.arriving_load
                    + replica.engine.routing_load_of(job)
            }
        };
        // The search starts at the next replica each time, so that equally loaded replicas take
        // turns.
        let count = self.replicas.len();
        let in_turn = (0..if self.router == Router::RoundRobin {
            1
        } else {
            count
        })
            .map(|offset| (self.routed + offset) % count);
        let chosen = in_turn
            .min_by_key(|replica| load(&self.replicas[*replica]))
            .expect("a fleet has a replica");
        self.routed += 1;
        chosen
    }

    fn send(&mut self, request: Request) {
        let mut row = self.blank_row(&request);
        self.schedule
            .set_due(&mut row, &request.entry, Time(0), request.due_us);
        row.run.lag_us = Some(0);
        row.served.input_tokens = Some(request.demand.input);
        row.served.input_source = Some(CountSource::Usage);
        row.served.output_source = Some(CountSource::Usage);
        let output_tokens = match request.demand.cancel {
            Some(Cancel::After(wait)) => {
                self.clock_events.push(Reverse((
                    request.due_us + micros(wait),
                    ClockEvent::ClientLeaves(request.index),
                )));
                u32::MAX
            }
            _ => (f64::from(request.demand.output.div_ceil(row.sequences()))
                * self.settings.faults.stop_at)
                .ceil() as u32,
        };
        let reply_tokens = if request.demand.cancel.is_none() {
            Some(output_tokens)
        } else {
            None
        };
        let blocks = blocks_of(&row, request.demand.input, reply_tokens);
        let mut accepted = 0;
        if let Some(speculation) = self.settings.speculation
            && output_tokens < u32::MAX
        {
            let per_step =
                in_production(row.recorded_tokens_per_step(), speculation.on_natural_text);
            accepted = accepted_tokens(output_tokens, per_step);
            row.served.steps = Some((output_tokens - accepted).saturating_mul(row.sequences()));
        }
        let job = Job {
            accepted_tokens: accepted,
            client: request.index,
            prompt_tokens: request.demand.input,
            output_tokens,
            blocks,
        };
        let replica = self.route(&job);
        self.routes[request.index] = Some(replica as u16);
        let chosen = &mut self.replicas[replica];
        chosen.open += 1;
        let routing_load = chosen.engine.routing_load_of(&job);
        chosen.arriving_load += routing_load;
        let queued_us = chosen
            .front_end
            .pass(&self.settings.costs, self.now_us, job.prompt_tokens);
        self.clock_events
            .push(Reverse((queued_us, ClockEvent::Queued(request.index))));
        self.open.insert(
            request.index,
            Open {
                request,
                row,
                replica,
                job: Some(job),
                routing_load,
            },
        );
        self.queued += 1;
    }

    /// Lets the time pass until the dispatcher has something to do.
    fn wait(&mut self, next_due_us: Option<i64>) {
        let others = [
            self.feed.peek().map(|request| request.due_us),
            self.schedule.load.duration.map(micros),
        ];
        let until_us = next_due_us
            .into_iter()
            .chain(others.into_iter().flatten())
            .filter(|us| *us > self.now_us)
            .min();
        let open = self.open.len();
        while self.open.len() == open {
            let Some(&Reverse((at_us, clock_event))) = self
                .clock_events
                .peek()
                .filter(|Reverse((at_us, _))| until_us.is_none_or(|until_us| *at_us < until_us))
            else {
                self.now_us = until_us.expect("a request is open or to come");
                return;
            };
            self.clock_events.pop();
            self.now_us = at_us;
            match clock_event {
                ClockEvent::Queued(index) => self.queue(index),
                ClockEvent::ClientLeaves(index) => match self.open.get(&index) {
                    Some(Open {
                        job: None, replica, ..
                    }) => self.replicas[*replica].leaving.push(index),
                    Some(_) => self.end(index, None, Outcome::Cancelled, None),
                    None => {}
                },
                ClockEvent::StepEnds(replica) => self.end_step(replica),
                ClockEvent::StepBegins(replica) => self.begin_step(replica),
            }
        }
    }

    fn take_job(&mut self, index: usize) -> Option<(Job<usize>, usize)> {
        let open = self.open.get_mut(&index)?;
        let job = open.job.take()?;
        self.replicas[open.replica].arriving_load -= open.routing_load;
        Some((job, open.replica))
    }

    fn queue(&mut self, index: usize) {
        let Some((job, replica)) = self.take_job(index) else {
            return;
        };
        let row = &self.open[&index].row;
        let sequences = if row.shape.api.generates() {
            row.sequences()
        } else {
            1
        };
        if self.replicas[replica]
            .engine
            .submit_sequences(job, sequences, index | FURTHER_SEQUENCE)
            .is_err()
        {
            self.end(index, None, Outcome::HttpError, None);
        } else if !self.replicas[replica].is_busy {
            self.replicas[replica].is_busy = true;
            self.clock_events
                .push(Reverse((self.now_us, ClockEvent::StepBegins(replica))));
        }
    }

    fn begin_step(&mut self, replica: usize) {
        match self.replicas[replica].engine.begin_step(self.now_us) {
            Some(end_us) => self
                .clock_events
                .push(Reverse((end_us, ClockEvent::StepEnds(replica)))),
            None => self.replicas[replica].is_busy = false,
        }
    }

    fn end_step(&mut self, replica: usize) {
        let Replica {
            engine, leaving, ..
        } = &mut self.replicas[replica];
        let load = engine.load();
        let mut finished = Vec::new();
        engine.end_step(|event| match event {
            Event::Prefilled(served)
                if served.generated == 1 + served.job.accepted_tokens
                    && served.job.client < FURTHER_SEQUENCE =>
            {
                self.queued -= 1;
                self.loads.push(load);
            }
            Event::Prefilled(_) => {}
            Event::Finished(served) => finished.push(served),
        });
        if !leaving.is_empty() {
            finished.extend(engine.cancel(|index| leaving.contains(&(index & !FURTHER_SEQUENCE))));
            leaving.clear();
        }
        finished.retain(|served| served.job.client < FURTHER_SEQUENCE);
        if finished.is_empty() {
            return self.begin_step(replica);
        }
        for served in finished {
            let index = served.job.client;
            let outcome = if self.open[&index].request.demand.cancel.is_some() {
                Outcome::Cancelled
            } else {
                Outcome::Ok
            };
            self.end(index, Some(served), outcome, None);
        }
        // The next step is an event, so that requests sent in answer to this step's replies can
        // still join it.
        self.clock_events
            .push(Reverse((self.now_us, ClockEvent::StepBegins(replica))));
    }

    fn hang_up_on_all(&mut self) {
        let served: Vec<_> = self
            .replicas
            .iter_mut()
            .flat_map(|replica| replica.engine.cancel(|_| true))
            .collect();
        let mut served: HashMap<usize, _> = served
            .into_iter()
            .map(|served| (served.job.client, served))
            .collect();
        let mut indexes = Vec::from_iter(self.open.keys().copied());
        indexes.sort_unstable();
        for index in indexes {
            self.end(
                index,
                served.remove(&index),
                Outcome::Cancelled,
                Some(Reason::Interrupted),
            );
        }
    }

    fn end(
        &mut self,
        index: usize,
        served: Option<Served<usize>>,
        outcome: Outcome,
        reason: Option<Reason>,
    ) {
        self.take_job(index);
        let Open {
            request,
            mut row,
            replica,
            ..
        } = self.open.remove(&index).expect("it is open");
        self.replicas[replica].open -= 1;
        match served.filter(|served| served.generated > 0) {
            Some(served) => {
                let generates = row.shape.api.generates();
                let streams = generates && row.shape.stream;
                row.served.ttft_us = if streams {
                    served.first_token_us.map(|us| us - request.due_us)
                } else {
                    None
                };
                row.served.max_gap_us =
                    (streams && served.generated > 1).then_some(served.longest_gap_us);
                row.served.output_tokens = Some(if generates {
                    served.generated.saturating_mul(row.sequences())
                } else {
                    0
                });
                row.served.cached_tokens = Some(served.cached_tokens);
            }
            None => self.queued -= 1,
        }
        row.served.outcome = Some(outcome);
        row.served.e2e_us = Some(self.now_us - request.due_us);
        row.run.reason = reason;
        self.dispatcher.on_end(self.now_us, &mut row);
        self.keep(&request, &row);
    }

    fn keep(&mut self, request: &Request, row: &Row) {
        self.rows.push_ranked(row, request.index as u32);
        self.feed
            .on_end(&request.entry, EndTimes::at(self.now_us), &());
    }
}

#[cfg(test)]
mod tests;
