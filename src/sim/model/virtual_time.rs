//! The dispatcher in virtual time: runs a schedule through the engine with no clock and no sockets, and gives
//! the run that a perfect client would have recorded.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cache::BLOCK_TOKENS;
use super::engine::{Engine, Job};
use crate::dispatch::{Action, Cancel, Dispatcher, EndTimes, Feed, Load, Request, Schedule, StopConditions};
use crate::seed;
use crate::sim::Settings;
use crate::trace::{
    CountSource, Manifest, Outcome, Reason, Row, RowCursor, RowsBuilder, Table, Time, prefix,
};
use crate::units::{from_micros, micros};

struct Run<'a> {
    schedule: &'a Schedule,
    recorded: RowCursor<'a>,
    feed: Feed<'a, ()>,
    dispatcher: Dispatcher<'a, ()>,
    /// Its jobs are known by their requests' indexes.
    engine: Engine<usize>,
    stop_at: f64,
    open: BTreeMap<usize, (Request, Row)>,
    /// The open requests that have had no output yet.
    queued: usize,
    rows: RowsBuilder,
    now_us: i64,
}

pub fn run(schedule: &Schedule, conditions: StopConditions, settings: Settings) -> Table {
    let mut run = Run {
        schedule,
        recorded: schedule.trace.rows.cursor(),
        feed: Feed::new(schedule),
        dispatcher: Dispatcher::new(schedule, conditions),
        stop_at: settings.faults.stop_at,
        engine: Engine::new(settings),
        open: BTreeMap::new(),
        queued: 0,
        rows: RowsBuilder::default(),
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
    Table { rows: run.rows.finish(), manifest: schedule.manifest(record), ..Table::default() }
}

/// The rows of a trace that is replayed as it is.
pub fn replay(trace: &[Row], settings: Settings) -> Vec<Row> {
    let trace = Arc::new(Table::new(trace.iter().cloned(), Manifest::default()));
    let schedule = Schedule::new(trace, Load::default()).expect("the trace can be replayed");
    run(&schedule, StopConditions::default(), settings).rows.iter().collect()
}

fn blocks(row: &Row) -> Vec<u64> {
    let blocks = prefix::blocks(row);
    let per_block = (row.asked_input().unwrap_or(0) / BLOCK_TOKENS) as usize / blocks.len().max(1);
    blocks.iter().flat_map(|block| (0..per_block as u64).map(|place| seed::mix(block.hash, place))).collect()
}

impl Run<'_> {
    /// False when the run is over.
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
                self.schedule.skip(&mut row, &request.entry, Time(0), Reason::InFlightCap);
                self.keep(&request, &row);
            }
            Action::Wait(_) if self.dispatcher.is_stopped() => {
                self.hang_up(Some(Reason::Interrupted), |_| true)
            }
            Action::Wait(until_us) => self.step(until_us),
            Action::Done => return false,
        }
        true
    }

    fn blank_row(&mut self, request: &Request) -> Row {
        self.schedule.blank_row(&request.entry, self.recorded.get(request.entry.row), Some(request.demand))
    }

    fn send(&mut self, request: Request) {
        let mut row = self.blank_row(&request);
        self.schedule.set_due(&mut row, &request.entry, Time(0), request.due_us);
        row.shape.stream = true;
        row.run.lag_us = Some(0);
        row.served.input_tokens = Some(request.demand.input);
        row.served.input_source = Some(CountSource::Usage);
        row.served.output_source = Some(CountSource::Usage);
        let output_tokens = match request.demand.cancel {
            Some(Cancel::After(_)) => u32::MAX,
            _ => (f64::from(request.demand.output) * self.stop_at).ceil() as u32,
        };
        let job = Job {
            client: request.index,
            prompt_tokens: request.demand.input,
            output_tokens,
            blocks: blocks(&row),
        };
        if self.engine.submit(job) {
            self.open.insert(request.index, (request, row));
            self.queued += 1;
        } else {
            row.served.outcome = Some(Outcome::HttpError);
            row.served.e2e_us = Some(0);
            self.end(&request, row);
        }
    }

    /// Lets the engine take a step or, if it is idle, lets the time pass.
    fn step(&mut self, next_due_us: Option<i64>) {
        let Some(length) = self.engine.begin_step(from_micros(self.now_us)) else {
            let next_scheduled_us = self.feed.peek().map(|request| request.due_us);
            self.now_us = next_due_us
                .into_iter()
                .chain(next_scheduled_us)
                .filter(|us| *us > self.now_us)
                .min()
                .expect("a request is to come");
            return;
        };
        self.now_us += micros(length);
        let mut finished = Vec::new();
        let mut may_hang_up = false;
        self.engine.end_step(|running| {
            let (request, Row { served, .. }) = self.open.get_mut(&running.job.client).expect("it runs");
            let at_us = self.now_us - request.due_us;
            self.queued -= usize::from(served.ttft_us.is_none());
            served.ttft_us.get_or_insert(at_us);
            served.max_gap_us =
                served.max_gap_us.max(served.e2e_us.replace(at_us).map(|previous| at_us - previous));
            served.output_tokens = Some(running.generated);
            served.cached_tokens = Some(running.cached_tokens);
            may_hang_up |= request.demand.cancel.is_some();
            if running.generated >= running.job.output_tokens {
                finished.push(request.index);
            }
        });
        for index in finished {
            let (request, mut row) = self.open.remove(&index).expect("it ran");
            row.served.outcome =
                Some(if request.demand.cancel.is_some() { Outcome::Cancelled } else { Outcome::Ok });
            self.end(&request, row);
        }
        let now_us = self.now_us;
        if may_hang_up {
            self.hang_up(None, |request| matches!(request.demand.cancel, Some(Cancel::After(wait)) if request.due_us + micros(wait) <= now_us));
        }
    }

    fn hang_up(&mut self, reason: Option<Reason>, leaves: impl Fn(&Request) -> bool) {
        let left: BTreeMap<_, _> = self.open.extract_if(.., |_, (request, _)| leaves(request)).collect();
        self.engine.cancel(|index| left.contains_key(index));
        for (request, mut row) in left.into_values() {
            self.queued -= usize::from(row.served.ttft_us.is_none());
            row.served.outcome = Some(Outcome::Cancelled);
            row.served.e2e_us = Some(self.now_us - request.due_us);
            row.run.reason = reason;
            self.end(&request, row);
        }
    }

    fn end(&mut self, request: &Request, mut row: Row) {
        self.dispatcher.on_end(self.now_us, &mut row);
        self.keep(request, &row);
    }

    fn keep(&mut self, request: &Request, row: &Row) {
        self.rows.push_ranked(row, request.index as u32);
        self.feed.on_end(&request.entry, EndTimes::at(self.now_us), &());
    }
}

mod tests {
    use std::time::Duration;

    use super::*;
    use crate::trace::{Measurement, Shape};
    fn request(at_ms: i64, input: u32, output: u32) -> Row {
        Row {
            arrival: Time(at_ms * 1000),
            served: Measurement {
                input_tokens: Some(input),
                output_tokens: Some(output),
                ..Measurement::default()
            },
            ..Row::default()
        }
    }

    fn exact() -> Settings {
        Settings {
            noise: 0.0,
            step: Duration::from_millis(10),
            step_per_request: Duration::ZERO,
            prefill_per_token: Duration::from_micros(100),
            ..Settings::default()
        }
    }

    fn millis(us: Option<i64>) -> i64 {
        (us.unwrap() + 500) / 1000
    }

    #[test]
    fn a_new_prompt_joins_the_batch_and_stalls_its_neighbour() {
        let rows = replay(&[request(0, 100, 10), request(25, 1000, 1)], exact());
        assert_eq!(
            [
                rows[0].served.ttft_us,
                rows[0].served.max_gap_us,
                rows[0].served.e2e_us,
                rows[1].served.ttft_us
            ]
            .map(millis),
            [20, 110, 210, 115]
        );
    }

    #[test]
    fn requests_queue_for_a_slot_and_a_full_queue_refuses() {
        let rows = replay(
            &[request(0, 100, 5), request(0, 100, 5), request(0, 100, 5)],
            Settings { slots: 1, max_queue: 1, ..exact() },
        );
        assert_eq!([rows[0].served.ttft_us, rows[1].served.ttft_us].map(millis), [20, 80]);
        assert_eq!(rows[2].served.outcome, Some(Outcome::HttpError));
    }

    #[test]
    fn a_follow_up_waits_for_its_parent_or_for_the_turn_before_one_that_is_not_sent() {
        let turn = |id: u64, at_ms| {
            let mut row = Row { id, ..request(at_ms, 100, 10) };
            row.shape.parent_id = id.checked_sub(1);
            row
        };
        let mut trace = [turn(0, 0), turn(1, 5), turn(2, 10), turn(3, 900)];
        trace[1].served.input_tokens = None;
        let rows = replay(&trace, exact());
        assert_eq!(rows.iter().map(|row| millis(Some(row.arrival.0))).collect::<Vec<_>>(), [0, 5, 110, 900]);
        assert_eq!(rows[1].run.reason, Some(Reason::NoTokenCounts));
    }

    #[test]
    fn a_closed_loop_sends_as_slots_come_free_and_ends_with_its_duration() {
        let trace = Arc::new(Table::new(vec![request(0, 100, 10); 9], Manifest::default()));
        let load = Load {
            pace: crate::dispatch::Pace::Concurrency(1),
            duration: Some(Duration::from_millis(300)),
            ..Load::default()
        };
        let run = run(&Schedule::new(trace, load).unwrap(), StopConditions::default(), exact());
        assert_eq!(run.rows.iter().map(|row| millis(Some(row.arrival.0))).collect::<Vec<_>>(), [0, 110, 220]);
        assert_eq!(
            run.manifest.replay.map(|record| (record.ended, record.planned)),
            Some(("duration".into(), 3))
        );
    }

    #[test]
    fn a_cached_prefix_is_not_computed_again() {
        let shared = |at_ms, last| Row {
            shape: Shape {
                block_tokens: Some(160),
                prefix_hashes: vec![1, last],
                ..request(at_ms, 320, 1).shape
            },
            ..request(at_ms, 320, 1)
        };
        let rows = replay(&[shared(0, 2), shared(1000, 3)], exact());
        assert_eq!(
            (rows[1].served.cached_tokens, millis(rows[0].served.ttft_us), millis(rows[1].served.ttft_us)),
            (Some(160), 42, 26)
        );
    }
}
