//! The runs that pin a model down. Each is as hard as the ones before show that the server can bear.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::measure::Replica;
use crate::dispatch::{Demand, Load, Pace, Schedule};
use crate::error::Result;
use crate::fit::ServerModel;
use crate::replay::Workload;
use crate::seed;
use crate::trace::{Measurement, Row, Shape, Table, Time};
use crate::workflow::check::selection;
use crate::workflow::runner::Runner;

/// The slots of the first two probes, for each engine: nearly alone, and in a moderate batch.
const SLOTS: [u32; 2] = [2, 12];
/// If the probes complete fewer requests than this, they are repeated for twice as long, each at
/// most once, until there are enough.
const FEWEST_PROBED: usize = 80;
/// The tokens of the shortest and the longest reply in the probe whose batch shrinks.
const RAMP_DOWN_TOKENS: [f64; 2] = [10.0, 80.0];
/// The probe of a cache sends prompts for up to this many probe times, and up to this many times the
/// KV cache.
const CACHE_PROBE_TIMES: f64 = 2.0;
const CACHE_PROBE_SIZES: f64 = 16.0;
const CACHE_PROBE_PROMPTS: f64 = 300.0;
/// It then asks again for prompts whose ages grow by this factor.
const AGE_STEP: f64 = 1.3;

/// What stands behind the address, as far as the probes depend on it.
#[derive(Clone, Copy)]
pub struct Target {
    /// The ranks of all replicas that decode.
    pub engines: u32,
    pub is_split: bool,
}

/// How fast a closed loop's first requests, which came at once, got their first tokens: requests and
/// uncached tokens a second.
fn opening_rates(run: &Table, slots: u32) -> [f64; 2] {
    let first = Vec::from_iter(run.rows.iter().take(slots as usize));
    let wait_us = |row: &Row| row.served.ttft_us.or(row.served.e2e_us).unwrap_or(0);
    let seconds = first.iter().map(wait_us).max().unwrap_or(0).max(1) as f64 / 1e6;
    let uncached = |row: &Row| {
        f64::from(
            row.asked_input()
                .unwrap_or(0)
                .saturating_sub(row.served.cached_tokens.unwrap_or(0)),
        )
    };
    [
        first.len() as f64 / seconds,
        first.iter().map(uncached).sum::<f64>() / seconds,
    ]
}

fn with_outputs(schedule: &Schedule, mut tokens: impl FnMut(u32) -> u32) -> Schedule {
    let mut schedule = schedule.clone();
    schedule.change_demands(|row, demand| {
        if !row.shape.api.generates() || demand.cancel.is_some() {
            return Ok(demand);
        }
        let output = tokens(demand.output / row.sequences()) * row.sequences();
        Ok(Demand { output, ..demand })
    });
    schedule
}

/// How many of a closed loop's requests ran when it was cut, as those that stream show it.
fn running_at_end(run: &Table, slots: u32) -> u32 {
    let open = || (run.rows.iter()).filter(|row| row.shape.stream && !row.succeeded());
    let running = open().filter(|row| row.served.ttft_us.is_some());
    (f64::from(slots) * crate::units::share(running.count(), open().count())) as u32
}

/// The first requests, with replies that are shortened so that the batch halves at a steady pace.
/// The other probes hold one batch size each, and a step's cost may not be linear between those.
fn ramp_down(schedule: &Schedule, requests: u32) -> Schedule {
    let first = schedule.first_few(requests as usize);
    let rows = BTreeSet::from_iter(first.entries.iter().map(|entry| entry.row));
    let all = rows.len() as f64;
    let mut left = all;
    with_outputs(&first.sending_only(&rows), |tokens| {
        let share = (all / left).log2() / all.log2().max(1.0);
        left -= 1.0;
        let [least, most] = RAMP_DOWN_TOKENS.map(|own| own.min(tokens.into()));
        (least + share * (most - least)).round() as u32
    })
}

impl<R: Runner> Replica<'_, R> {
    async fn closed_loop(
        &mut self,
        workload: &Workload,
        slots: u32,
        length: Duration,
    ) -> Result<Table> {
        let mut workload = workload.clone();
        workload.schedule.load = Load {
            pace: Pace::Concurrency(slots.min(self.options.stop_conditions.max_in_flight as u32)),
            duration: Some(length),
            cuts_at_its_end: true,
            ..Load::default()
        };
        self.run(workload, "probe").await
    }

    /// Runs closed loops of the peak's requests, each for a fixed time. Also gives the tokens a second
    /// that the target prefills at least.
    pub async fn probe(&mut self, peak: &Schedule, target: Target) -> Result<(Vec<Table>, f64)> {
        let most_open = self.options.stop_conditions.max_in_flight as u32;
        let selection::Selection {
            mut schedule,
            saturating,
            coverage,
            ..
        } = selection::select(peak, i64::MAX, most_open);
        schedule.set_entries(&saturating);
        let workload = self.prepare(schedule).await?;
        self.runner.warm_up(&workload, "warm-up").await?;

        let length = self.probe_time;
        let [few, some] = SLOTS.map(|slots| slots * target.engines);
        let mut runs = vec![self.closed_loop(&workload, few, length).await?];
        runs.push(self.closed_loop(&workload, some, length).await?);
        // No more requests are opened than get their first tokens in half of the probe's time.
        let [request_rate, prefill_rate] = opening_rates(&runs[1], some);
        let most = (coverage.capacity_concurrency * target.engines).max(2 * some);
        let many = ((request_rate * length.as_secs_f64() / 2.0) as u32).clamp(2 * some, most);
        runs.push(self.closed_loop(&workload, many, length).await?);

        // The probe with the most slots completes the most requests, so it is the first to be
        // repeated.
        for slots in [many, some, few] {
            let completed = runs
                .iter()
                .flat_map(|run| run.rows.iter())
                .filter(Row::succeeded);
            if completed.count() >= FEWEST_PROBED {
                break;
            }
            runs.push(self.closed_loop(&workload, slots, 2 * length).await?);
        }

        if runs[1]
            .rows
            .iter()
            .any(|row| !row.served.gaps_us.is_empty())
        {
            let batch = running_at_end(&runs[2], many).max(few);
            let shrinking = self.prepare(ramp_down(&workload.schedule, batch)).await?;
            runs.push(self.closed_loop(&shrinking, batch, length).await?);
        }
        // The trace's own requests fill only the smaller of two pools.
        if target.is_split {
            let prompts = self
                .prepare(with_outputs(&workload.schedule, |tokens| tokens.min(2)))
                .await?;
            runs.push(self.closed_loop(&prompts, some, length / 2).await?);
            let context = self
                .runner
                .identity()
                .server
                .context_tokens
                .unwrap_or(u32::MAX);
            let longest = workload
                .schedule
                .planned()
                .map(|(_, demand)| demand.input)
                .max();
            let long = tokens_within(&runs[1], length * 2 / 3)
                .min(context.saturating_sub(longest.unwrap_or(0)));
            let replies = self
                .prepare(with_outputs(&workload.schedule, |tokens| tokens.max(long)))
                .await?;
            runs.push(self.closed_loop(&replies, many, length).await?);
        }
        Ok((runs, prefill_rate))
    }

    /// Sends more prompts than the GPU can keep, and then asks for some of them again, from the newest
    /// to the oldest. `None` if there is no time to outlast what the model already has.
    pub async fn probe_cache(
        &mut self,
        peak: &Schedule,
        model: &ServerModel,
        prefill_rate: f64,
    ) -> Result<Option<Table>> {
        let usual = peak
            .sendable()
            .find(|(_, row, _)| row.shape.api.continues_text());
        let Some(((_, usual, _), kv_tokens)) = usual.zip(model.limits.kv_tokens) else {
            return Ok(None);
        };
        let engines = model.scheduler.ranks * model.measured_on.replicas;
        let in_time = prefill_rate * CACHE_PROBE_TIMES * self.probe_time.as_secs_f64();
        let known = kv_tokens.max(model.limits.host_cache_tokens) as f64 * f64::from(engines);
        let tokens = in_time.min(CACHE_PROBE_SIZES * known);
        if tokens < AGE_STEP * known {
            return Ok(None);
        }
        let longest = model.seen.prompt_tokens[1];
        let length = ((tokens / CACHE_PROBE_PROMPTS) as u32)
            .max(longest / 2)
            .min(longest);
        let prompts = (tokens / f64::from(length)) as u64;
        let older =
            |age: &u64| Some((*age as f64 * AGE_STEP).ceil() as u64).filter(|own| *own <= prompts);
        let again = std::iter::successors(Some(2), older).map(|age| prompts.saturating_sub(age));
        // Behind a router that takes turns, one of these reaches the engine that had the prompt.
        let again = again.flat_map(|prompt| std::iter::repeat_n(prompt, engines as usize));
        let row = |(prompt, number): (u64, u64)| Row {
            id: number,
            arrival: Time(number as i64),
            class: usual.class.clone(),
            shape: Shape {
                api: usual.shape.api,
                model: usual.shape.model.clone(),
                stream: true,
                block_tokens: Some(length * 9 / 10),
                prefix_hashes: vec![seed::mix(1, prompt), seed::mix(2, number)],
                ..Shape::default()
            },
            served: Measurement {
                input_tokens: Some(length),
                output_tokens: Some(1),
                ..Measurement::default()
            },
            ..Row::default()
        };
        let rows = (0..prompts).chain(again).zip(0..).map(row);
        let load = Load {
            pace: Pace::Concurrency(SLOTS[0] * engines),
            ignore_dependencies: true,
            ..Load::default()
        };
        let schedule = Schedule::new(Arc::new(peak.trace.with_rows(rows.collect())), load)?;
        let workload = self.prepare(schedule).await?;
        Ok(Some(self.run(workload, "probe").await?))
    }
}

/// The tokens that a reply gets in this time, at the pace of a run.
fn tokens_within(run: &Table, time: Duration) -> u32 {
    let (mut tokens, mut decode_us) = (0.0, 1.0);
    for row in run.rows.iter().filter(Row::succeeded) {
        tokens += f64::from(row.served.output_tokens.unwrap_or(0));
        decode_us += (row.served.e2e_us.unwrap_or(0) - row.served.ttft_us.unwrap_or(0)) as f64;
    }
    (tokens / decode_us * time.as_secs_f64() * 1e6) as u32
}
