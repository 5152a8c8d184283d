//! The steps that a run's replies took, and their time.

use crate::analysis::policy::MOST_DECODE_SHARE;
use crate::analysis::sample::Sample;
use crate::analysis::samples::{Measured, TokensPerStep};

/// Gives the steps that a run's replies took. A busy server joins chunks, and a reply that came
/// whole has none, so the server's counters correct the steps that a reply did not count itself.
pub fn step_counter(run: &Measured) -> impl Fn(&Sample) -> Option<f64> + use<> {
    let mut shown = TokensPerStep::default();
    let (mut tokens, mut sequences) = (0.0, 0.0);
    for row in run.rows.iter() {
        shown.add(&row);
        tokens += f64::from(row.output_tokens.unwrap_or(0));
        sequences += f64::from(row.sequences * u32::from(row.output_tokens > Some(0)));
    }
    let telemetry = run.manifest.telemetry();
    let counted = telemetry.and_then(|telemetry| telemetry.steps_for(tokens, sequences));
    let made_no_drafts = telemetry.is_some_and(|telemetry| telemetry.has_counters_of_drafts());
    let mean = counted
        .map(|steps| tokens / steps)
        .or(shown.mean())
        .or(made_no_drafts.then_some(1.0));
    let correction = shown
        .mean()
        .zip(mean)
        .map_or(1.0, |(shown, mean)| shown / mean);
    move |row| {
        let tokens = f64::from(row.output_tokens?);
        Some(match row.steps {
            Some(steps) if row.has_counted_steps => steps.into(),
            Some(steps) => (f64::from(steps) * correction).min(tokens),
            None => tokens / mean?,
        })
    }
}

/// The mean time of a step in a run's streamed replies, if it has any.
pub fn streamed_step_us(run: &Measured, steps_of: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
    let (mut decode_us, mut later_steps) = (0.0, 0.0);
    for row in run.rows.iter().filter(|row| row.succeeded) {
        if let (Some(ttft_us), Some(e2e_us), Some(steps)) =
            (row.ttft_us, row.e2e_us, steps_of(&row))
        {
            decode_us += (e2e_us - ttft_us) as f64;
            later_steps += steps / f64::from(row.sequences) - 1.0;
        }
    }
    (later_steps >= 1.0).then(|| decode_us / later_steps)
}

/// The time that a reply spent decoding. A reply that came whole does not show it, so there it is
/// estimated from the time of a step.
pub fn decode_us(row: &Sample, steps: f64, step_us: f64) -> Option<f64> {
    let e2e_us = row.e2e_us? as f64;
    Some(match row.ttft_us {
        Some(ttft_us) => e2e_us - ttft_us as f64,
        None => (step_us * (steps - 1.0)).min(MOST_DECODE_SHARE * e2e_us),
    })
}
