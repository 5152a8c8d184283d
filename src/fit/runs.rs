//! Turns a table into the requests that a fit can replay, or says why it cannot.

use std::collections::BinaryHeap;

use super::decode_steps;
use super::observed::{Cut, Observed, Request, Times};
use super::parts::{self, Part, StepCounter};
use super::speculation::Steps;
use crate::error::{Error, Result};
use crate::sim::model::blocks::blocks_of;
use crate::sim::model::fleet::ModelledFleet;
use crate::trace::{Outcome, Row, Table};
use crate::units::{count, percent, share, timestamp};

/// A server that fails more than this is not doing the work that the times would be put down to.
const MOST_FAILURES: f64 = 0.1;

/// The work of following one block of a prompt through the cache, in steps of the engine.
const STEPS_FOR_A_BLOCK: f64 = 2.0;
/// A run keeps at least this many requests, however many steps they take.
const FEWEST_REQUESTS: usize = 60;
/// Only a request that ends before the last one is sent can be timed, so a run should keep this
/// many of those.
const FEWEST_ENDED: usize = 30;
/// A run with a deep queue may take this many times its steps to reach `FEWEST_ENDED`.
const STEPS_FOR_A_QUEUE: f64 = 10.0;
/// A reply that was cut has a time per token only if it has at least this many tokens.
const FEWEST_TOKENS_IF_CUT: u32 = 8;

/// A closed loop sends its next request well within this time after a reply.
const LONGEST_PAUSE_US: i64 = 500_000;

fn request_of(row: &Row, start_us: i64, speculation: Option<Steps>) -> Option<Request> {
    let lag_us = row.run.lag_us.unwrap_or(0);
    let served = &row.served;
    let prompt_tokens = served.input_tokens.or(row.asked_input())?.max(1);
    let generated = served.output_tokens.unwrap_or(0) / row.served_sequences();
    let is_timed = match served.outcome {
        Some(Outcome::Cancelled) => served.ttft_us.is_some() && generated >= FEWEST_TOKENS_IF_CUT,
        _ => true,
    };
    // A closed loop's follow-ups may have gone with stand-ins for the replies.
    let reply_tokens = row.run.concurrency.is_none().then_some(generated);
    // A request that was cut before any output only waited, and following its blocks would use up
    // the steps.
    let blocks = if served.outcome == Some(Outcome::Cancelled) && served.ttft_us.is_none() {
        Default::default()
    } else {
        blocks_of(row, prompt_tokens, reply_tokens)
    };
    let is_cut = served.outcome == Some(Outcome::Cancelled) && row.run.reason.is_some();
    let cut = is_cut.then_some(served.ttft_us.map_or(Cut::BeforeOutput, |_| Cut::InReply));
    Some(Request {
        cut,
        sent_us: row.arrival.0 + lag_us - start_us,
        prompt_tokens,
        // A request without output would have held its slot for its whole reply.
        output_tokens: match cut {
            Some(Cut::BeforeOutput) => row.asked_output().unwrap_or(0) / row.sequences(),
            _ => generated,
        }
        .max(1),
        accepted_tokens: speculation.map_or(0, |steps| steps.accepted_in(row)),
        sequences: if row.shape.api.generates() {
            row.served_sequences()
        } else {
            1
        },
        blocks,
        priority: row.shape.priority(),
        cached_before: 0,
        measured: Times {
            // A short reply's longest gap is mostly the network's doing.
            longest_gap_us: served
                .max_gap_us
                .filter(|_| generated >= FEWEST_TOKENS_IF_CUT),
            first_token_us: served.ttft_us.map(|us| us - lag_us),
            end_us: if is_timed {
                served.e2e_us.map(|us| us - lag_us)
            } else {
                None
            },
        },
        cached_tokens: row.possible_cached_tokens(),
    })
}

/// What can be replayed of a table in about `most_steps` steps: all of it, the start of a closed
/// loop, or some parts of anything else.
pub fn observed(table: &Table, most_steps: f64, fleet: ModelledFleet) -> Result<Vec<Observed>> {
    let refuse = |problem: &str| Error::input(format!("{}: {problem}", table.origin));
    if table.manifest.arrivals_unknown {
        return Err(refuse(
            "it does not say when its requests were sent. Give a run of `tailgate replay`",
        ));
    }
    let first = table.rows.iter().next().unwrap_or_default();
    if first.run.predicted {
        return Err(refuse(
            "it is a prediction, and a model is fitted to measurements. Give a run of \
             `tailgate replay`",
        ));
    }
    let reader = Reader {
        table,
        slots: slots_of_closed_loop(table),
        fleet,
        start_us: first.arrival.0,
        speculation: Steps::of(table),
    };
    let parts = reader
        .slots
        .is_none()
        .then(|| parts::pick(table, most_steps));
    let runs = match parts.flatten() {
        Some(parts) => Vec::from_iter(parts.iter().map(|part| reader.part(part))),
        None => {
            let (mut run, failed) = reader.read(table.rows.iter(), most_steps, true);
            run.decode_steps = decode_steps::of_rows(table.rows.iter(), i64::MIN..i64::MAX);
            vec![(run, failed)]
        }
    };
    let served = runs.iter().map(|(run, _)| run.requests.len()).sum();
    check_successes(served, runs.iter().map(|(_, failed)| failed).sum())
        .map_err(|problem| refuse(&problem))?;
    if runs.len() > 1 && served < super::FEWEST_MEASURED && table.rows.len() > 10 * served {
        return Err(refuse(
            "each value in its column `replica` has only a few requests. Name the server of each \
             request there, or leave the column out",
        ));
    }
    let mut runs = Vec::from_iter(runs.into_iter().map(|(run, _)| run));
    runs.retain(|run| !run.requests.is_empty());
    if first.run.lag_us.is_none() || runs.len() > 1 {
        runs.iter_mut().for_each(find_earlier_hits);
    }
    Ok(runs)
}

/// `None` unless the whole table is one closed loop. Several in a row have other sizes, or pauses.
fn slots_of_closed_loop(table: &Table) -> Option<usize> {
    let first = table.rows.iter().next()?;
    let slots = first.run.concurrency?;
    let mut busy_until_us = first.arrival.0;
    let goes_on = |row: Row| {
        let has_paused = row.arrival.0 > busy_until_us + LONGEST_PAUSE_US;
        busy_until_us = busy_until_us.max(row.arrival.0 + row.served.e2e_us.unwrap_or(0));
        row.run.concurrency == Some(slots) && !has_paused
    };
    let mut sent = table.rows.iter().filter(|row| row.served.e2e_us.is_some());
    sent.all(goes_on).then_some(slots as usize)
}

struct Reader<'a> {
    slots: Option<usize>,
    table: &'a Table,
    fleet: ModelledFleet,
    start_us: i64,
    speculation: Option<Steps>,
}

impl Reader<'_> {
    /// The requests around a part are only load.
    fn part(&self, part: &Part) -> (Observed, usize) {
        let margin_us = part.mean_request_us();
        let arrivals_us = &part.arrivals_us;
        let has_ended_long_before = |row: &Row| {
            row.arrival.0 + row.served.e2e_us.unwrap_or(0) < arrivals_us.start - margin_us
        };
        let mut rows = (self
            .table
            .rows
            .range(part.earlier_row..self.table.rows.len()))
        .filter(|row| row.served.replica == part.replica)
        .skip_while(has_ended_long_before)
        .peekable();
        let is_soon = |row: &Row| row.arrival.0 < arrivals_us.end + 2 * margin_us;
        let near = Vec::from_iter(std::iter::from_fn(|| rows.next_if(is_soon)));
        let steps = decode_steps::of_rows(near.iter().cloned(), arrivals_us.clone());
        let (mut run, failed) = self.read(near.into_iter(), f64::MAX, rows.peek().is_none());
        run.decode_steps = steps;
        for request in &mut run.requests {
            if !arrivals_us.contains(&(request.sent_us + self.start_us)) {
                request.measured = Times::default();
            }
        }
        let replica = part.replica.as_ref().map(|name| format!(", {name}"));
        let (replica, start) = (replica.unwrap_or_default(), timestamp(arrivals_us.start));
        run.name += &format!("{replica}, from {start}");
        (run, failed)
    }

    /// Gives the run, and how many of its requests failed. `is_whole` says that no request followed
    /// these rows.
    fn read(
        &self,
        rows: impl Iterator<Item = Row>,
        most_steps: f64,
        mut is_whole: bool,
    ) -> (Observed, usize) {
        let mut requests: Vec<Request> = Vec::new();
        let mut are_all_streamed = true;
        let (mut failed, mut steps, mut counter) = (0usize, 0.0, StepCounter::default());
        let mut earliest_ends_us = BinaryHeap::new();
        // The indices of the requests whose replies came whole, and so with their counts.
        let mut completed = Vec::new();
        for row in rows.filter(|row| row.served.e2e_us.is_some() || row.failed()) {
            let last_sent_us = requests.last().map(|request| request.sent_us);
            let have_enough_ended = earliest_ends_us.peek().copied() <= last_sent_us;
            let limit = if have_enough_ended {
                most_steps
            } else {
                most_steps * STEPS_FOR_A_QUEUE
            };
            if steps > limit && requests.len() >= FEWEST_REQUESTS {
                is_whole = false;
                break;
            }
            if row.failed() {
                failed += 1;
                continue;
            }
            let Some(request) = request_of(&row, self.start_us, self.speculation) else {
                continue;
            };
            steps += counter.add(&row) + STEPS_FOR_A_BLOCK * request.blocks.len() as f64;
            are_all_streamed &= row.shape.stream;
            earliest_ends_us.push(request.sent_us + row.served.e2e_us.unwrap_or(0).max(1));
            if earliest_ends_us.len() > FEWEST_ENDED {
                earliest_ends_us.pop();
            }
            if row.served.outcome != Some(Outcome::Cancelled) {
                completed.push(requests.len());
            }
            requests.push(request);
        }
        fill_omitted_zeros(&mut requests, &completed);
        requests.sort_by_key(|request| request.sent_us);
        if !is_whole {
            forget_times_after_last_sent(&mut requests);
        }
        let mut run = Observed {
            name: self.table.origin.clone(),
            fleet: self.fleet,
            requests,
            concurrency: self.slots,
            decode_steps: Vec::new(),
        };
        // With priorities, the order of service is what the fit has to explain.
        if let Some(slots) = self
            .slots
            .filter(|_| are_all_streamed && !run.has_priorities())
        {
            let opening = slots.min(run.requests.len());
            send_in_order_of_service(&mut run.requests[..opening]);
        }
        (run, failed)
    }
}

/// A closed loop's first requests are sent at once, and reach the server's queue in any order. Their
/// first tokens show which.
fn send_in_order_of_service(requests: &mut [Request]) {
    let times_us = Vec::from_iter(requests.iter().map(|request| request.sent_us));
    requests.sort_by_key(|own| {
        own.measured
            .first_token_us
            .map_or(i64::MAX, |us| own.sent_us + us)
    });
    for (request, sent_us) in requests.iter_mut().zip(times_us) {
        let earlier_us = std::mem::replace(&mut request.sent_us, sent_us) - sent_us;
        let measured = &mut request.measured;
        for us in [&mut measured.first_token_us, &mut measured.end_us]
            .into_iter()
            .flatten()
        {
            *us += earlier_us;
        }
    }
}

/// Production's cache was not empty when a recording, or a part of one, began.
fn find_earlier_hits(run: &mut Observed) {
    let mut seen = foldhash::HashSet::default();
    for request in &mut run.requests {
        let known = request
            .blocks
            .iter()
            .take_while(|block| seen.contains(&block.hash));
        let most = known.last().map_or(0, |block| block.end);
        // A block's end is known only roughly.
        request.cached_before = (request.cached_tokens)
            .filter(|cached| *cached > most + most / 8)
            .unwrap_or(0);
        seen.extend(request.blocks.iter().map(|block| block.hash));
    }
}

fn check_successes(served: usize, failed: usize) -> Result<(), String> {
    let failures = share(failed, failed + served);
    if failures > MOST_FAILURES {
        return Err(format!(
            "{} of the {} requests to fit failed, so their times say little about the server. Mend \
             the server or lower the load, and run again",
            percent(failures),
            count(failed + served)
        ));
    }
    if served == 0 {
        return Err("it has no latencies. Give a run of `tailgate replay`, or a recording".into());
    }
    Ok(())
}

/// vLLM and Dynamo give a cached count only when it is not zero. Without the misses any cache would
/// fit.
fn fill_omitted_zeros(requests: &mut [Request], completed: &[usize]) {
    let least_cached = requests
        .iter()
        .filter_map(|request| request.cached_tokens)
        .min();
    if least_cached > Some(0) {
        for &index in completed {
            requests[index].cached_tokens.get_or_insert(0);
        }
    }
}

/// After the last request that is kept was sent, the real server also had requests that the model
/// will not get. Times from then on cannot be compared.
fn forget_times_after_last_sent(requests: &mut [Request]) {
    let last_us = requests.last().map_or(0, |request| request.sent_us);
    for Request {
        sent_us, measured, ..
    } in requests
    {
        let is_in_time = |us: &i64| *sent_us + us <= last_us;
        *measured = Times {
            first_token_us: measured.first_token_us.filter(is_in_time),
            end_us: measured.end_us.filter(is_in_time),
            ..*measured
        };
    }
}
