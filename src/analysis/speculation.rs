//! Gives a run's replies the steps that real text would have taken. The time of a step stays as it
//! was measured. See `trace::speculation`.

use std::collections::BTreeMap;

use super::caveat::Caveat;
use super::caveat_detail::{CaveatDetail, StepFigures};
use super::policy::{LIGHTER_DECODE, MORE_LOOPS, PROMPT_TOKENS_PER_STEP, UNDISTURBED_STEP};
use super::sample::Sample;
use super::samples::{Measured, TokensPerStep};
use super::verdict::{BySide, Side};
use crate::trace::Name;
use crate::trace::speculation::{AcceptanceProbe, LEAST_GAIN, in_production};

/// The probe of each class's model, averaged over a side's runs.
type Probes = BTreeMap<Name, AcceptanceProbe>;

fn probes_of(runs: &[Measured]) -> Probes {
    let mut all: BTreeMap<Name, Vec<AcceptanceProbe>> = BTreeMap::new();
    for (category, _) in runs.iter().flat_map(|run| run.rows.categories()) {
        if let Some(probe) = category.probe {
            all.entry(category.class.clone()).or_default().push(probe);
        }
    }
    let mean = |probes: Vec<AcceptanceProbe>| {
        let of = |count: fn(&AcceptanceProbe) -> u32| {
            let sum: u64 = probes.iter().map(|probe| u64::from(count(probe))).sum();
            (sum / probes.len() as u64) as u32
        };
        AcceptanceProbe {
            tokens: of(|probe| probe.tokens),
            steps: of(|probe| probe.steps),
        }
    };
    all.into_iter()
        .map(|(class, probes)| (class, mean(probes)))
        .collect()
}

/// A candidate that repeats itself accepts all of its drafts, and must not win by that.
fn looping(runs: BySide<&[Measured]>, probes: &Probes) -> Option<Caveat> {
    let percent_in = |runs: &[Measured], class: &Name| {
        let categories = runs.iter().flat_map(|run| run.rows.categories());
        let of_class = categories.filter(|(category, _)| category.class == *class);
        of_class
            .filter_map(|(category, _)| category.probe_loop_percent)
            .max()
            .unwrap_or(0)
    };
    let mut gaining = probes.iter().filter(|(_, probe)| probe.shows_a_gain());
    gaining.find_map(|(class, _)| {
        let percent = percent_in(runs.candidate, class);
        let loops_more = percent >= percent_in(runs.baseline, class) + MORE_LOOPS;
        loops_more.then(|| CaveatDetail::Loops { percent }.no_pass())
    })
}

/// The tokens a step that a request's real text would get from a server with the probe `own`. The
/// baseline stands for production, where the request got `recorded`.
fn tokens_per_step(
    recorded: Option<f64>,
    own: AcceptanceProbe,
    baseline: Option<AcceptanceProbe>,
) -> f64 {
    let natural = own.tokens_per_step();
    let Some(baseline) = baseline.filter(|probe| probe.shows_a_gain()) else {
        return natural;
    };
    let before = baseline.tokens_per_step();
    let production = in_production(recorded, before);
    if !own.differs_from(baseline) {
        return production;
    }
    // A step gives one token in any case, so only the accepted drafts change.
    let by_accepted = 1.0 + (production - 1.0) * (natural - 1.0) / (before - 1.0);
    if natural < before {
        by_accepted
    } else {
        by_accepted.min(production * natural / before)
    }
}

fn recorded(row: &Sample) -> Option<f64> {
    Some(f64::from(row.planned_output_tokens?) / f64::from(row.planned_steps?.max(1)))
}

/// The time that a reply spent decoding. A reply that came whole does not show it, so there it is
/// estimated from the lengths.
fn decode_us(row: &Sample, steps: f64) -> Option<f64> {
    let e2e_us = row.e2e_us? as f64;
    Some(match row.ttft_us {
        Some(ttft_us) => e2e_us - ttft_us as f64,
        None => {
            let unread = row
                .input_tokens?
                .saturating_sub(row.cached_tokens.unwrap_or(0));
            e2e_us * (steps - 1.0) / (steps + f64::from(unread) / PROMPT_TOKENS_PER_STEP)
        }
    })
}

/// Gives the steps that a run's replies took. A busy server joins chunks, and a reply that came
/// whole has none, so the server's counters correct the steps that a reply did not count itself.
fn step_counter(run: &Measured) -> impl Fn(&Sample) -> Option<f64> + use<> {
    let mut shown = TokensPerStep::default();
    let (mut tokens, mut sequences) = (0.0, 0.0);
    for row in run.rows.iter() {
        shown.add(&row);
        tokens += f64::from(row.output_tokens.unwrap_or(0));
        sequences += f64::from(row.sequences * u32::from(row.output_tokens > Some(0)));
    }
    let counted = run
        .manifest
        .telemetry()
        .and_then(|telemetry| telemetry.steps_for(tokens, sequences));
    let mean = counted.map(|steps| tokens / steps).or(shown.mean());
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
    has_whole_replies: bool,
    /// Some replies' steps are not known, so they stay as they were measured.
    lacks_steps: bool,
}

impl Adjusted {
    fn of(runs: &[Measured], own: &Probes, baseline: &Probes) -> Self {
        let mut adjusted = Self::default();
        for run in runs {
            let steps_of = step_counter(run);
            let rows = run.rows.with_steps(|row| {
                let is_generated = row.succeeded && row.output_tokens > Some(row.sequences);
                let probe = own.get(&row.class).filter(|_| is_generated)?;
                let per_step =
                    tokens_per_step(recorded(row), *probe, baseline.get(&row.class).copied());
                let Some(measured) = steps_of(row) else {
                    adjusted.lacks_steps = true;
                    return None;
                };
                adjusted.change(row, measured, per_step)
            });
            adjusted.runs.push(run.with_rows(rows));
        }
        adjusted
    }

    /// The steps of a reply at `per_step`, and the time that they add to the `measured` ones.
    fn change(&mut self, row: &Sample, measured: f64, per_step: f64) -> Option<(u32, i64)> {
        let sequences = f64::from(row.sequences);
        let tokens = f64::from(row.output_tokens?) / sequences;
        // The first token is the prefill's, and at least one step follows it.
        let measured = (measured / sequences).max(2.0);
        let steps = (tokens / per_step).max(2.0);
        let decode_us = decode_us(row, measured)?;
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
    fn limits(&self, has_slos: bool) -> Vec<Caveat> {
        let mut caveats = Vec::new();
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
    if probes.is_empty() {
        return None;
    }
    let adjusted = Adjusted::of(runs, &probes, &probes);
    let mut caveats = adjusted.limits(has_slos);
    let figures = Vec::from_iter(adjusted.figures(None));
    if !figures.is_empty() {
        caveats.push(description(figures, adjusted.recorded.mean().is_some()));
    }
    Some((adjusted.runs, caveats))
}

fn adjust_both(runs: BySide<&[Measured]>) -> Option<(BySide<Adjusted>, BySide<Probes>)> {
    let probes = runs.each(|runs| probes_of(runs));
    if probes.baseline.is_empty() && probes.candidate.is_empty() {
        return None;
    }
    Some((
        BySide::from_fn(|side| Adjusted::of(runs[side], &probes[side], &probes.baseline)),
        probes,
    ))
}

/// Both sides at production's acceptance; `None` if neither speculates.
pub fn of_two_servers(
    runs: BySide<&[Measured]>,
    has_slos: bool,
) -> Option<(BySide<Vec<Measured>>, Vec<Caveat>)> {
    let (adjusted, probes) = adjust_both(runs)?;
    let mut caveats = [
        adjusted.baseline.limits(false),
        adjusted.candidate.limits(has_slos),
    ]
    .concat();
    caveats.extend(adjusted.baseline.misses_the_recorded_gain(&probes.baseline));
    caveats.extend(looping(runs, &probes.candidate));
    let is_recorded = adjusted.baseline.recorded.mean().is_some()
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
        Some((
            decode_us(&row, row.output_tokens?.into())?,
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
