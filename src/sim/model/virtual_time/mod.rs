//! The dispatcher in virtual time: runs a schedule through a modelled fleet, with no clock and no
//! sockets, and gives the run that a perfect client would have recorded.

use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;

use super::blocks::blocks_of;
use super::engine::{Job, accepted_tokens};
use super::fleet::{Change, Fleet, ModelledFleet};
use crate::dispatch::{
    Action, Cancel, Demand, Dispatcher, EndTimes, Feed, Request, Schedule, StopConditions,
};
use crate::sim::Settings;
use crate::spill::SpillVec;
use crate::trace::speculation::in_production;
use crate::trace::{
    CountSource, Manifest, Outcome, Reason, Row, RowCursor, RowsBuilder, Table, Time,
};
use crate::units::micros;

/// What became of a request that was sent. A search makes many runs, so this is all that one keeps.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Sent {
    due_us: i64,
    end_us: i64,
    first_token_us: i64,
    longest_gap_us: i64,
    /// The index of its entry in the schedule.
    pub index: u32,
    generated: u32,
    cached_tokens: u32,
    /// At its first token, the requests that ran on its rank and their tokens.
    load: [u32; 2],
    pub replica: u16,
    is_refused: u8,
    is_interrupted: u8,
}

impl Sent {
    pub fn load(self) -> Option<[u32; 2]> {
        (self.generated > 0).then_some(self.load)
    }
}

pub struct ModelledRun {
    schedule: Schedule,
    settings: Settings,
    pub manifest: Manifest,
    /// In the order in which they were sent.
    pub sent: SpillVec<Sent>,
    /// The index of each entry that was not sent, and why.
    skipped: Vec<(usize, Reason)>,
    /// Under an autoscaler, the replicas that were paid for in each of its periods.
    pub paid_replicas: Vec<u32>,
}

struct Run<'a> {
    schedule: &'a Schedule,
    settings: &'a Settings,
    recorded: RowCursor<'a>,
    feed: Feed<'a, ()>,
    dispatcher: Dispatcher<'a, ()>,
    /// It knows each job by its place in `sent`.
    fleet: Fleet<'a>,
    open: HashMap<usize, Box<Request>>,
    sent: SpillVec<Sent>,
    skipped: Vec<(usize, Reason)>,
    /// The dispatcher reads only an outcome and a reason from this.
    last_ended: Row,
    now_us: i64,
}

pub fn run_fleet(
    schedule: &Schedule,
    conditions: StopConditions,
    settings: &Settings,
    fleet: ModelledFleet,
    change: Change,
) -> ModelledRun {
    let mut run = Run {
        schedule,
        settings,
        recorded: schedule.trace.rows.cursor(),
        feed: Feed::new(schedule),
        dispatcher: Dispatcher::new(schedule, conditions),
        fleet: Fleet::new(settings, fleet, change),
        open: HashMap::default(),
        sent: SpillVec::default(),
        skipped: Vec::new(),
        last_ended: Row::default(),
        now_us: 0,
    };
    while run.advance() {}
    let mut skipped = run.skipped;
    skipped.extend(
        run.dispatcher
            .unsent()
            .map(|(index, .., reason)| (index, reason)),
    );
    skipped.sort_unstable();
    let mut record = run.dispatcher.record();
    record.server.simulated = true;
    ModelledRun {
        schedule: schedule.clone(),
        settings: settings.clone(),
        manifest: schedule.manifest(record),
        sent: run.sent,
        skipped,
        paid_replicas: run.fleet.paid_replicas,
    }
}

#[cfg(test)]
pub fn run(schedule: &Schedule, conditions: StopConditions, settings: Settings) -> Table {
    run_fleet(
        schedule,
        conditions,
        &settings,
        Default::default(),
        Change::None,
    )
    .table()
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

/// The tokens of one of a request's sequences, and how many of those come from drafts. A reply
/// whose client leaves at a set time has no end.
fn reply_tokens(row: &Row, demand: Demand, settings: &Settings) -> Option<(u32, u32)> {
    if matches!(demand.cancel, Some(Cancel::After(_))) {
        return None;
    }
    let asked = f64::from(demand.output.div_ceil(row.sequences()));
    let tokens = (asked * settings.faults.stop_at).ceil() as u32;
    let accepted = settings.speculation.map_or(0, |speculation| {
        let per_step = in_production(row.recorded_tokens_per_step(), speculation.on_natural_text);
        accepted_tokens(tokens, per_step)
    });
    Some((tokens, accepted))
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
        match self.dispatcher.poll(self.now_us, self.fleet.without_output) {
            Action::Send(request, ()) => self.send(request),
            Action::Skip(request, ()) => {
                self.skipped.push((request.index, Reason::InFlightCap));
                (self.feed).on_end(&request.entry, EndTimes::at(self.now_us), &());
            }
            Action::Wait(_) if self.dispatcher.is_stopped() => {
                self.fleet.hang_up_on_all();
                self.take_ended(true);
            }
            Action::Wait(until_us) => self.wait(until_us),
            Action::Done => return false,
        }
        true
    }

    fn send(&mut self, request: Request) {
        let (demand, client) = (request.demand, self.sent.len());
        let recorded = self.recorded.get(request.entry.row);
        let row = self
            .schedule
            .blank_row(&request.entry, recorded, Some(demand));
        let tokens = reply_tokens(&row, demand, self.settings);
        let (output_tokens, accepted_tokens) = tokens.unwrap_or((u32::MAX, 0));
        let job = Job {
            client,
            prompt_tokens: demand.input,
            output_tokens,
            accepted_tokens,
            blocks: blocks_of(
                &row,
                demand.input,
                demand.cancel.is_none().then_some(output_tokens),
            ),
            priority: row.shape.priority(),
            ..Job::default()
        };
        let sequences = if row.shape.api.generates() {
            row.sequences()
        } else {
            1
        };
        self.fleet.send(self.now_us, job, sequences);
        if let Some(Cancel::After(wait)) = demand.cancel {
            self.fleet.hang_up_at(request.due_us + micros(wait), client);
        }
        self.open.insert(client, Box::new(request));
        self.sent.push(Sent::default());
    }

    /// Lets the time pass until the dispatcher has something to do.
    fn wait(&mut self, next_due_us: Option<i64>) {
        let times = [
            next_due_us,
            self.feed.peek().map(|request| request.due_us),
            self.schedule.load.duration.map(micros),
        ];
        let until_us = times
            .into_iter()
            .flatten()
            .filter(|us| *us > self.now_us)
            .min();
        let ended_us = self.fleet.advance(until_us.unwrap_or(i64::MAX));
        self.now_us = ended_us.or(until_us).expect("a request is open or to come");
        self.take_ended(false);
    }

    fn take_ended(&mut self, is_interrupted: bool) {
        for ended in self.fleet.ended.drain(..) {
            let request = self.open.remove(&ended.client).expect("it is open");
            let sent = Sent {
                due_us: request.due_us,
                end_us: self.now_us,
                first_token_us: ended.first_token_us.unwrap_or(0),
                longest_gap_us: ended.longest_gap_us,
                index: request.index as u32,
                generated: ended.generated,
                cached_tokens: ended.cached_tokens,
                load: ended.load,
                replica: ended.replica as u16,
                is_refused: ended.is_refused.into(),
                is_interrupted: is_interrupted.into(),
            };
            self.sent.set(ended.client, sent);
            self.last_ended.served.outcome = Some(if ended.is_refused {
                Outcome::HttpError
            } else {
                Outcome::Ok
            });
            self.dispatcher.on_end(self.now_us, &mut self.last_ended);
            self.feed
                .on_end(&request.entry, EndTimes::at(self.now_us), &());
        }
    }
}

impl ModelledRun {
    /// Each row with the index of its entry, in order of arrival.
    pub fn rows(&self) -> impl Iterator<Item = (usize, Row)> {
        let schedule = &self.schedule;
        let mut recorded = schedule.trace.rows.cursor();
        let (mut entries, mut demand_of) = (schedule.entries.cursor(), schedule.demands_in_order());
        let mut sent = self.sent.iter().peekable();
        let mut skipped = self.skipped.iter().peekable();
        std::iter::from_fn(move || {
            let next_us = sent.peek().map_or(i64::MAX, |sent| sent.due_us);
            let skip =
                skipped.next_if(|(index, _)| schedule.entries.get(*index).scheduled_us < next_us);
            let index = match skip {
                Some((index, _)) => *index,
                None => sent.peek()?.index as usize,
            };
            let entry = entries.get(index);
            let demand = demand_of(&entry).ok();
            let mut row = schedule.blank_row(&entry, recorded.get(entry.row), demand);
            if let Some((_, reason)) = skip {
                schedule.skip(&mut row, &entry, Time(0), *reason);
            } else {
                let sent = sent.next()?;
                schedule.set_due(&mut row, &entry, Time(0), sent.due_us);
                self.measure(&mut row, demand?, sent);
            }
            Some((index, row))
        })
    }

    fn measure(&self, row: &mut Row, demand: Demand, sent: Sent) {
        if self.settings.speculation.is_some()
            && let Some((tokens, accepted)) = reply_tokens(row, demand, &self.settings)
        {
            row.served.steps = Some((tokens - accepted).saturating_mul(row.sequences()));
        }
        let (generates, sequences) = (row.shape.api.generates(), row.sequences());
        let streams = generates && row.shape.stream;
        let served = &mut row.served;
        served.input_tokens = Some(demand.input);
        served.input_source = Some(CountSource::Usage);
        served.output_source = Some(CountSource::Usage);
        if sent.generated > 0 {
            served.ttft_us = streams.then_some(sent.first_token_us - sent.due_us);
            served.max_gap_us = (streams && sent.generated > 1).then_some(sent.longest_gap_us);
            served.output_tokens =
                Some(sent.generated.saturating_mul(sequences) * u32::from(generates));
            served.cached_tokens = Some(sent.cached_tokens);
        }
        served.e2e_us = Some(sent.end_us - sent.due_us);
        served.outcome = Some(if sent.is_refused > 0 {
            Outcome::HttpError
        } else if sent.is_interrupted > 0 || demand.cancel.is_some() {
            Outcome::Cancelled
        } else {
            Outcome::Ok
        });
        row.run.lag_us = Some(0);
        if sent.is_interrupted > 0 {
            row.run.reason = Some(self.reason_of_stop());
        }
    }

    fn reason_of_stop(&self) -> Reason {
        use crate::trace::RunEnd;
        match self.manifest.replay.as_ref().map(|record| record.ended) {
            Some(RunEnd::ErrorStop) => Reason::ErrorStop,
            Some(RunEnd::QueueStop) => Reason::QueueStop,
            _ => Reason::Interrupted,
        }
    }

    pub fn table(&self) -> Table {
        let mut rows = RowsBuilder::default();
        self.rows()
            .for_each(|(index, row)| rows.push_ranked(&row, index as u32));
        Table {
            rows: rows.finish(),
            manifest: self.manifest.clone(),
            ..Table::default()
        }
    }
}

#[cfg(test)]
mod tests;
