//! A second simulator, which shares no code with `sim`. Its speed wanders within a run, and its
//! bursts overload it, so its tail is far noisier.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rand::RngExt;
use rand_distr::{Distribution, Exp1, StandardNormal};

use crate::seed;
use crate::sim::Settings;
use crate::trace::{Measurement, Outcome, Row, RunInfo, Shape, Time};

/// Each class's share of the traffic, and the medians of its prompts and replies.
const CLASSES: [(&str, f64, f64, f64); 3] = [
    ("chat", 0.60, 300.0, 150.0),
    ("rag", 0.28, 3000.0, 120.0),
    ("code", 0.12, 1200.0, 30.0),
];
const BATCH_TOKENS: u32 = 2048;
/// The speed wanders by this standard deviation, and forgets where it was in this many seconds.
const WANDER: f64 = 0.04;
const WANDER_S: f64 = 15.0;
const STEP_NOISE: f64 = 0.05;

fn normal(rng: &mut impl rand::Rng) -> f64 {
    StandardNormal.sample(rng)
}

pub fn traffic(requests: usize, rate: f64, seed: u64) -> Vec<Row> {
    let mut rng = seed::rng(seed);
    let (mut now_s, mut is_burst) = (0.0, false);
    let row = |number: usize| {
        is_burst ^= rng.random_bool(if is_burst { 0.04 } else { 0.015 });
        let gap: f64 = Exp1.sample(&mut rng);
        now_s += gap / (rate * if is_burst { 1.8 } else { 0.85 });
        let mut draw: f64 = rng.random();
        let drawn = CLASSES.iter().find(|(_, share, ..)| {
            draw -= share;
            draw < 0.0
        });
        let (class, _, prompt, reply) = *drawn.unwrap_or(&CLASSES[0]);
        let mut length = |median: f64| (median * (0.6 * normal(&mut rng)).exp()) as u32;
        Row {
            id: seed::mix(seed, number as u64),
            arrival: Time((now_s * 1e6) as i64),
            class: class.into(),
            shape: Shape {
                stream: true,
                ..Shape::default()
            },
            served: Measurement {
                input_tokens: Some(length(prompt).max(8)),
                output_tokens: Some(length(reply).max(2)),
                outcome: Some(Outcome::Ok),
                ..Measurement::default()
            },
            run: RunInfo {
                lag_us: Some(100),
                ..RunInfo::default()
            },
            ..Row::default()
        }
    };
    (0..requests).map(row).collect()
}

/// It takes its seed, speed, slots, factors and the time between its stalls from `settings`.
pub fn replay(trace: &[Row], settings: &Settings) -> Vec<Row> {
    let faults = &settings.faults;
    let stall_every_s = faults
        .stalls
        .map_or(f64::MAX, |(every, _)| every.as_secs_f64());
    let mut rng = seed::rng(settings.seed);
    let mut wander = WANDER * normal(&mut rng);
    let arrival_s = |index: usize| trace[index].arrival.0 as f64 / 1e6;
    let later_tokens = |index: usize| trace[index].served.output_tokens.unwrap() as usize - 1;
    let mut prompt_left = Vec::from_iter(trace.iter().map(|row| row.served.input_tokens.unwrap()));
    // When each step ended, and the step that gave each admitted request its first token.
    let (mut ends_s, mut first_steps): (Vec<f64>, Vec<usize>) = (Vec::new(), Vec::new());
    let mut last_steps = BinaryHeap::new();
    let mut now_s: f64 = 0.0;
    while first_steps.len() < trace.len() || !last_steps.is_empty() {
        let running = last_steps.len();
        if running == 0 {
            now_s = now_s.max(arrival_s(first_steps.len()));
        }
        let mut room = BATCH_TOKENS;
        while let Some(left) = prompt_left.get_mut(first_steps.len())
            && arrival_s(first_steps.len()) <= now_s
            && room > 0
            && last_steps.len() < settings.slots
        {
            let chunk = room.min(*left);
            room -= chunk;
            *left -= chunk;
            if *left == 0 {
                last_steps.push(Reverse(ends_s.len() + later_tokens(first_steps.len())));
                first_steps.push(ends_s.len());
            }
        }
        let mut step_s = (0.010 + 0.0002 * running as f64) * faults.decode_factor
            + 0.00004 * f64::from(BATCH_TOKENS - room) * faults.prefill_factor;
        let kept = (-step_s / WANDER_S).exp();
        wander = wander * kept + WANDER * normal(&mut rng) * (1.0 - kept * kept).sqrt();
        step_s *= (wander + STEP_NOISE * normal(&mut rng)).exp() / settings.speed;
        if rng.random::<f64>() < step_s / stall_every_s {
            step_s += rng.random_range(0.2..1.5);
        }
        now_s += step_s;
        while last_steps.peek().is_some_and(|last| last.0 <= ends_s.len()) {
            last_steps.pop();
        }
        ends_s.push(now_s);
    }
    let served = |(index, first): (usize, usize)| {
        let tokens_s = &ends_s[first..=first + later_tokens(index)];
        let after_arrival = |time_s: f64| Some(((time_s - arrival_s(index)) * 1e6) as i64);
        let gaps_s = tokens_s.windows(2).map(|two| two[1] - two[0]);
        let mut row = trace[index].clone();
        row.served.ttft_us = after_arrival(tokens_s[0]);
        row.served.e2e_us = after_arrival(tokens_s[tokens_s.len() - 1]);
        row.served.max_gap_us = Some((gaps_s.fold(0.0, f64::max) * 1e6) as i64);
        row
    };
    first_steps.into_iter().enumerate().map(served).collect()
}
