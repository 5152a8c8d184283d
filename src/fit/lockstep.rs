//! Tells a log of several replicas from a log of one. A fit seldom can, since one large replica
//! explains the latencies of several small ones nearly as well as they do.
//!
//! A replica ends replies only at the ends of its steps. So two of its replies end together, or at
//! least a step apart. Replies of different replicas end at any distance.

use std::ops::Range;

use super::at;
use crate::trace::{Row, Table};

/// Two replies end together if they are this share of a step apart, or as far as times in whole
/// milliseconds can be.
const TOGETHER_STEPS: f64 = 0.05;
const TOGETHER_US: f64 = 1500.0;
/// The distances, in steps, that one replica cannot give, and those that any number can.
const WITHIN_A_STEP: Range<f64> = 0.3..0.5;
const STEPS_APART: Range<f64> = 1.5..6.5;
/// Two replicas give half as many pairs within a step as chance would. A single vLLM gave a fiftieth.
const SHARE_OF_SEVERAL: f64 = 0.25;
/// Times that scatter also fill a part of a step, so they must show this share. One replica's do only
/// if they scatter by about half a step, and then nothing tells it from several.
const SHARE_IF_SCATTERED: f64 = 0.4;
/// Times that are rounded to this end together whatever the server did.
const TOO_COARSE_US: i64 = 10_000;

/// Without its first token's time, only a reply of so many tokens shows the time of a step.
const TOKENS_THAT_HIDE_A_PREFILL: u32 = 50;

/// Whether a count of pairs is more than chance would make of the expected one.
fn is_clearly_over(pairs: f64, expected: f64) -> bool {
    pairs > 1.2 * expected + 3.0 * expected.sqrt() + 3.0
}

/// When a reply ended, and its mean time for a token.
fn end_and_pace_us(row: Row) -> Option<(i64, f64)> {
    let is_open_loop = row.succeeded() && row.run.concurrency.is_none();
    let e2e_us = row.served.e2e_us.filter(|_| is_open_loop)?;
    let fewest = row.served.ttft_us.map_or(TOKENS_THAT_HIDE_A_PREFILL, |_| 3);
    let tokens = row
        .served
        .output_tokens
        .filter(|tokens| *tokens >= fewest)?;
    let decode_us = e2e_us - row.served.ttft_us.unwrap_or(0);
    Some((
        row.arrival.0 + e2e_us,
        decode_us as f64 / f64::from(tokens - 1),
    ))
}

/// False also if the table is too short or its times are too coarse to tell.
pub fn shows_several_replicas(table: &Table) -> bool {
    let (mut ends_us, paces_us): (Vec<_>, Vec<_>) =
        table.rows.iter().filter_map(end_and_pace_us).unzip();
    let step_us = at(paces_us, 0.02).unwrap_or(0.0);
    let together = (TOGETHER_US / step_us).max(TOGETHER_STEPS);
    let is_coarse = |time_us: fn(Row) -> i64| {
        table
            .rows
            .iter()
            .all(|row| time_us(row) % TOO_COARSE_US == 0)
    };
    let is_rough =
        is_coarse(|row| row.arrival.0) || is_coarse(|row| row.served.e2e_us.unwrap_or(0));
    if is_rough || together > WITHIN_A_STEP.start {
        return false;
    }
    ends_us.sort_unstable();
    let pairs_under = |steps: f64| {
        let of_reply = |(index, end_us): (usize, &i64)| {
            ends_us[index + 1..]
                .partition_point(|other| ((other - end_us) as f64) < steps * step_us)
        };
        ends_us.iter().enumerate().map(of_reply).sum::<usize>() as f64
    };
    let pairs = |steps: &Range<f64>| pairs_under(steps.end) - pairs_under(steps.start);
    let width = |steps: &Range<f64>| steps.end - steps.start;
    let is_denser = |steps: Range<f64>, share: f64, other: Range<f64>| {
        is_clearly_over(
            pairs(&steps),
            share * pairs(&other) * width(&steps) / width(&other),
        )
    };
    let nearly_together = together..together + WITHIN_A_STEP.start;
    let are_times_sharp = is_denser(0.0..together, 1.0, nearly_together.clone())
        && !is_denser(nearly_together, 1.0, STEPS_APART);
    let share = if are_times_sharp {
        SHARE_OF_SEVERAL
    } else {
        SHARE_IF_SCATTERED
    };
    // More pairs than chance gives are the replies of one step, which a busy server sends one by one.
    is_denser(WITHIN_A_STEP, share, STEPS_APART) && !is_denser(WITHIN_A_STEP, 1.0, STEPS_APART)
}
