//! Turns a table into the requests that a fit can replay, or says why it cannot.

use super::speculation::Steps;
use std::collections::BinaryHeap;

use super::observed::{Observed, Request, Times};
use crate::error::{Error, Result};
use crate::sim::model::blocks::blocks_of;
use crate::trace::{Outcome, Row, Table};
use crate::units::{count, percent, share};

/// A server that fails more than this is not doing the work that the times would be put down to.
const MOST_FAILURES: f64 = 0.1;
/// The work of replaying a request, in steps of the engine.
const STEPS_FOR_A_REQUEST: f64 = 12.0;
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
    Some(Request {
        sent_us: row.arrival.0 + lag_us - start_us,
        prompt_tokens,
        output_tokens: generated.max(1),
        accepted_tokens: speculation.map_or(0, |steps| steps.accepted_in(row)),
        sequences: if row.shape.api.generates() {
            row.served_sequences()
        } else {
            1
        },
        blocks,
        measured: Times {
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

/// Takes as much of the table's start as can be replayed in about `most_steps` steps.
pub fn observed(table: &Table, most_steps: f64) -> Result<Observed> {
    let refuse = |problem: String| Error::input(format!("{}: {problem}", table.origin));
    if table.manifest.arrivals_unknown {
        return Err(refuse(
            "it does not say when its requests were sent. Give a run of `tailgate replay`".into(),
        ));
    }
    let mut requests: Vec<Request> = Vec::new();
    let mut concurrency = None;
    let speculation = Steps::of(table);
    let start_us = table.rows.arrivals().next().unwrap_or_default().0;
    let (mut failed, mut steps, mut busy_until_us) = (0usize, 0.0, 0);
    let mut is_whole = true;
    let mut earliest_ends_us = BinaryHeap::new();
    // The indices of the requests whose replies came whole, and so with their counts.
    let mut completed = Vec::new();
    for row in table
        .rows
        .iter()
        .filter(|row| row.served.e2e_us.is_some() || row.failed())
    {
        if row.run.predicted {
            return Err(refuse(
                "it is a prediction, and a model is fitted to measurements. Give a run of \
                 `tailgate replay`"
                    .into(),
            ));
        }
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
        let Some(request) = request_of(&row, start_us, speculation) else {
            continue;
        };
        let took_us = row.served.e2e_us.unwrap_or(0).max(1);
        let alone_us = (request.sent_us + took_us - busy_until_us).clamp(0, took_us);
        busy_until_us = busy_until_us.max(request.sent_us + took_us);
        steps += f64::from(request.output_tokens) * alone_us as f64 / took_us as f64;
        steps += STEPS_FOR_A_REQUEST + STEPS_FOR_A_BLOCK * request.blocks.len() as f64;
        concurrency = row.run.concurrency.map(|slots| slots as usize);
        earliest_ends_us.push(request.sent_us + took_us);
        if earliest_ends_us.len() > FEWEST_ENDED {
            earliest_ends_us.pop();
        }
        if row.served.outcome != Some(Outcome::Cancelled) {
            completed.push(requests.len());
        }
        requests.push(request);
    }
    check_successes(requests.len(), failed).map_err(refuse)?;
    fill_omitted_zeros(&mut requests, &completed);
    requests.sort_by_key(|request| request.sent_us);
    if !is_whole {
        forget_times_after_last_sent(&mut requests);
    }
    Ok(Observed {
        requests,
        concurrency,
    })
}

fn check_successes(served: usize, failed: usize) -> Result<(), String> {
    let failures = share(failed, failed + served);
    if failures > MOST_FAILURES {
        return Err(format!(
            "{} of its first {} requests failed, so their times say little about the server. Mend \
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
    let last_us = requests[requests.len() - 1].sent_us;
    for Request {
        sent_us, measured, ..
    } in requests
    {
        let is_in_time = |us: &i64| *sent_us + us <= last_us;
        *measured = Times {
            first_token_us: measured.first_token_us.filter(is_in_time),
            end_us: measured.end_us.filter(is_in_time),
        };
    }
}
