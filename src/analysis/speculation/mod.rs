//! Gives a run's replies the steps that real text would have taken. The time of a step stays as it
//! was measured. See `trace::speculation`.

mod probes;
mod shortfall;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use probes::{Probes, looping, probes_of, remembering};
use shortfall::Shortfalls;
use steps::{decode_us, step_counter, streamed_step_us};

use super::caveat::Caveat;
use super::caveat_detail::{CaveatDetail, StepFigures};
use super::policy::{LIGHTER_DECODE, UNDISTURBED_STEP};
use super::sample::Sample;
use super::samples::{Measured, TokensPerStep};
use super::verdict::{BySide, Side};
use crate::trace::Name;
use crate::trace::speculation::{AcceptanceProbe, LEAST_GAIN};

/// Where one side's tokens a step on real text come from.
struct Sources<'a> {
    own: &'a Probes,
    baseline: &'a Probes,
    /// The classes whose steps in production cannot be used.
    by_probe_alone: &'a BTreeSet<Name>,
    shortfalls: Shortfalls,
}

impl Sources<'_> {
    fn recorded(&self, row: &Sample) -> Option<f64> {
        let steps = row
            .planned_steps
            .filter(|_| !self.by_probe_alone.contains(&row.class))?;
        Some(f64::from(row.planned_output_tokens?) / f64::from(steps.max(1)))
    }

    /// The tokens a step for the real text of a request whose made-up words got `measured`.
    fn tokens_per_step(&self, row: &Sample, probe: AcceptanceProbe, measured: f64) -> f64 {
        if !probe.is_certain {
            // This is right whether its chunks are steps or batches.
            return (measured * probe.tokens_per_step() / probe.on_made_up_words()).max(1.0);
        }
        if row.gets_no_drafts && measured < LEAST_GAIN {
            return measured;
        }
        let baseline = self
            .baseline
            .get(&row.class)
            .filter(|probe| probe.is_certain);
        let by_probe = probes::tokens_per_step(self.recorded(row), probe, baseline.copied());
        1.0 + (by_probe - 1.0) * self.shortfalls.share_for(row)
    }
}

fn classes_with_doubtful_steps(runs: &[Measured]) -> BTreeSet<Name> {
    let categories = runs.iter().flat_map(|run| run.rows.categories());
    categories
        .filter(|(category, _)| category.has_doubtful_steps)
        .map(|(category, _)| category.class.clone())
        .collect()
}

/// One side's runs at production's acceptance, with the sums that describe the change.
#[derive(Default)]
struct Adjusted {
    runs: Vec<Measured>,
    tokens: f64,
    measured_steps: f64,
    steps: f64,
    later_steps: f64,
    decode_us: f64,
    added_us: f64,
    recorded: TokensPerStep,
    uses_the_recording: bool,
    has_whole_replies: bool,
    replies_without_drafts: usize,
    shortfall: Option<Caveat>,
    /// Some replies' steps are not known, so they stay as they were measured.
    lacks_steps: bool,
}

impl Adjusted {
    fn of(runs: &[Measured], sources: &Sources) -> Self {
        let mut adjusted = Self {
            shortfall: sources.shortfalls.caveat(),
            ..Self::default()
        };
        for run in runs {
            let steps_of = step_counter(run);
            let streamed_step_us = streamed_step_us(run, &steps_of);
            let rows = run.rows.with_steps(|row| {
                let tokens = row
                    .output_tokens
                    .filter(|tokens| row.succeeded && *tokens > row.sequences)?;
                let probe = *sources.own.get(&row.class)?;
                let Some(measured) = steps_of(row) else {
                    adjusted.lacks_steps = true;
                    return None;
                };
                let per_step = sources.tokens_per_step(row, probe, f64::from(tokens) / measured);
                adjusted.uses_the_recording |= sources.recorded(row).is_some();
                adjusted.replies_without_drafts +=
                    usize::from(row.gets_no_drafts && per_step < LEAST_GAIN);
                let step_us = streamed_step_us.unwrap_or(probe.step_us.into());
                adjusted.change(row, measured, per_step, step_us)
            });
            adjusted.runs.push(run.with_rows(rows));
        }
        adjusted
    }

    /// The steps of a reply at `per_step`, and the time that they add to the `measured` ones.
    fn change(
        &mut self,
        row: &Sample,
        measured: f64,
        per_step: f64,
        step_us: f64,
    ) -> Option<(u32, i64)> {
        let sequences = f64::from(row.sequences);
        let tokens = f64::from(row.output_tokens?) / sequences;
        // The first token is the prefill's, and at least one step follows it.
        let measured = (measured / sequences).max(2.0);
        let steps = (tokens / per_step).max(2.0);
        let decode_us = decode_us(row, measured, step_us)?;
        let added_us = decode_us * (steps - measured) / (measured - 1.0);
        self.tokens += tokens;
        self.measured_steps += measured;
        self.steps += steps;
        self.later_steps += measured - 1.0;
        self.decode_us += decode_us;
        self.added_us += added_us;
        self.recorded
            .add_counts(row.planned_output_tokens, row.planned_steps);
        self.has_whole_replies |= row.ttft_us.is_none();
        Some(((steps * sequences).round() as u32, added_us as i64))
    }

    fn figures(&self, side: Option<Side>) -> Option<StepFigures> {
        (self.steps > 0.0).then(|| StepFigures {
            side,
            tokens_per_step: self.tokens / self.steps,
            on_made_up_words: self.tokens / self.measured_steps,
            step_ms: self.decode_us / self.later_steps / 1e3,
        })
    }

    /// How many times longer the decoding takes than it did.
    fn decode_factor(&self) -> f64 {
        if self.decode_us > 0.0 {
            1.0 + self.added_us / self.decode_us
        } else {
            1.0
        }
    }

    /// What rests on an estimate, and what the adjustment cannot make up for.
    fn limits(&self, side: Option<Side>, has_slos: bool) -> Vec<Caveat> {
        let mut caveats = Vec::from_iter(self.shortfall.clone());
        if self.replies_without_drafts > 0 {
            let requests = self.replies_without_drafts / self.runs.len();
            caveats.push(CaveatDetail::NoDraftsWithOptions { side, requests }.note());
        }
        if self.lacks_steps {
            caveats.push(CaveatDetail::UnknownSteps.no_pass());
        }
        if self.has_whole_replies && (self.decode_factor() - 1.0).abs() > LEAST_GAIN - 1.0 {
            caveats.push(CaveatDetail::EstimatedDecodeTime.narrowing());
        }
        // With fewer steps the server was less full, which the times of its steps and queues show.
        if has_slos && self.decode_factor() > LIGHTER_DECODE {
            caveats.push(
                CaveatDetail::LighterDecode {
                    factor: self.decode_factor(),
                }
                .no_pass(),
            );
        }
        caveats
    }

    /// Whether the recording shows a gain that the probe of this server does not.
    fn misses_the_recorded_gain(&self, probes: &Probes) -> Option<Caveat> {
        let recorded = self
            .recorded
            .mean()
            .filter(|tokens| *tokens >= LEAST_GAIN.powi(2))?;
        let shows_none = !probes.values().any(|probe| probe.shows_a_gain());
        shows_none.then(|| CaveatDetail::ProbeShowsNoGain { recorded }.no_pass())
    }
}

fn description(sides: Vec<StepFigures>, is_recorded: bool) -> Caveat {
    let rests_on_the_probe =
        !is_recorded && sides.iter().any(|side| side.tokens_per_step >= LEAST_GAIN);
    let detail = CaveatDetail::Speculation { sides, is_recorded };
    if rests_on_the_probe {
        detail.narrowing()
    } else {
        detail.note()
    }
}

/// The runs of one server at production's acceptance; `None` if it does not speculate.
pub fn of_one_server(runs: &[Measured], has_slos: bool) -> Option<(Vec<Measured>, Vec<Caveat>)> {
    let probes = probes_of(runs);
    if !probes.values().any(|probe| probe.is_certain) {
        return None;
    }
    let sources = Sources {
        own: &probes,
        baseline: &probes,
        by_probe_alone: &classes_with_doubtful_steps(runs),
        shortfalls: Shortfalls::of(runs, &probes, &[]),
    };
    let adjusted = Adjusted::of(runs, &sources);
    let mut caveats = adjusted.limits(None, has_slos);
    let figures = Vec::from_iter(adjusted.figures(None));
    if !figures.is_empty() {
        caveats.push(description(figures, adjusted.uses_the_recording));
    }
    Some((adjusted.runs, caveats))
}

fn adjust_both(runs: BySide<&[Measured]>) -> Option<(BySide<Adjusted>, BySide<Probes>)> {
    let probes = runs.each(|runs| probes_of(runs));
    let both = || probes.baseline.iter().chain(&probes.candidate);
    if !both().any(|(_, probe)| probe.is_certain) {
        return None;
    }
    let mut by_probe_alone = classes_with_doubtful_steps(runs.baseline);
    let uncertain = both().filter(|(_, probe)| !probe.is_certain);
    by_probe_alone.extend(uncertain.map(|(class, _)| class.clone()));
    let baseline_gains = probes.baseline.values().any(|probe| probe.shows_a_gain());
    let reference = if baseline_gains { runs.baseline } else { &[] };
    let adjusted = BySide::from_fn(|side| {
        let sources = Sources {
            own: &probes[side],
            baseline: &probes.baseline,
            by_probe_alone: &by_probe_alone,
            shortfalls: Shortfalls::of(runs[side], &probes[side], reference),
        };
        Adjusted::of(runs[side], &sources)
    });
    Some((adjusted, probes))
}

/// Both sides at production's acceptance; `None` if neither speculates.
pub fn of_two_servers(
    runs: BySide<&[Measured]>,
    has_slos: bool,
) -> Option<(BySide<Vec<Measured>>, Vec<Caveat>)> {
    let (adjusted, probes) = adjust_both(runs)?;
    let mut caveats = [
        adjusted.baseline.limits(Some(Side::Baseline), false),
        adjusted.candidate.limits(Some(Side::Candidate), has_slos),
    ]
    .concat();
    caveats.extend(adjusted.baseline.misses_the_recorded_gain(&probes.baseline));
    caveats.extend(looping(runs, &probes.candidate));
    caveats.extend(remembering(&probes));
    let is_recorded = adjusted.baseline.uses_the_recording
        && probes.baseline.values().any(|probe| probe.shows_a_gain());
    let figures: Vec<_> = Side::BOTH
        .into_iter()
        .filter_map(|side| adjusted[side].figures(Some(side)))
        .collect();
    if !figures.is_empty() {
        caveats.push(description(figures, is_recorded));
    }
    let BySide {
        baseline,
        candidate,
    } = adjusted;
    Some((
        BySide {
            baseline: baseline.runs,
            candidate: candidate.runs,
        },
        caveats,
    ))
}

/// The share of a full server's time that goes to decoding. A step that also reads a prompt is
/// longer, so the quicker steps show what decoding alone takes.
fn decode_share(runs: BySide<&[Measured]>) -> f64 {
    const LEAST_STEP_US: u32 = 1000;
    let all = || runs.baseline.iter().chain(runs.candidate);
    let of_run = |run: &Measured| {
        let gaps = run.rows.gaps_us.values().flat_map(|gaps| gaps.counts());
        let mut steps: Vec<(u32, u64)> = gaps.filter(|(us, _)| *us >= LEAST_STEP_US).collect();
        steps.sort_unstable();
        let count: u64 = steps.iter().map(|(_, count)| count).sum();
        let total_us: f64 = steps
            .iter()
            .map(|(us, count)| f64::from(*us) * *count as f64)
            .sum();
        let mut below = 0;
        let (quick_us, _) = steps.into_iter().find(|(_, more)| {
            below += more;
            below as f64 >= UNDISTURBED_STEP * count as f64
        })?;
        Some((f64::from(quick_us) * count as f64 / total_us).min(1.0))
    };
    let shares: Vec<f64> = all().filter_map(of_run).collect();
    if !shares.is_empty() {
        return shares.iter().sum::<f64>() / shares.len() as f64;
    }
    let of_row = |row: Sample| {
        let probe = row.probe?;
        let steps = f64::from(row.output_tokens?) / probe.on_made_up_words();
        Some((
            decode_us(&row, steps.max(1.0), probe.step_us.into())?,
            row.e2e_us? as f64,
        ))
    };
    let times = all()
        .flat_map(|run| run.rows.iter())
        .filter(|row| row.succeeded)
        .filter_map(of_row);
    let (decode_us, e2e_us) = times.fold((0.0, 1.0), |sums, times| {
        (sums.0 + times.0, sums.1 + times.1)
    });
    decode_us / e2e_us
}

/// What each side's capacity on made-up words is multiplied by, to give that on real text.
pub fn capacity_factors(runs: BySide<&[Measured]>) -> BySide<f64> {
    let Some((adjusted, _)) = adjust_both(runs) else {
        return BySide::from_fn(|_| 1.0);
    };
    let share = decode_share(runs);
    adjusted.each(|side| 1.0 / (1.0 - share + share * side.decode_factor()))
}
