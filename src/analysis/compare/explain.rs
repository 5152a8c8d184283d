//! Says where a regression lies and what it looks like. This reads the data; it proves nothing.

use crate::analysis::samples::TokensPerStep;
use crate::trace::speculation::LEAST_GAIN;
use std::collections::BTreeMap;

use serde::Serialize;

use super::comparability::Caches;
use super::pairing::{Pair, Pairing};
use super::settings::SettingChange;
use crate::analysis::cell::Cell;
use crate::analysis::failures::Failures;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{EPISODE_SHARE, LOST_HITS, REAL_SHIFT, UNDISTURBED};
use crate::analysis::sample::Sample;
use crate::analysis::stats::interval::ratio;
use crate::analysis::stats::quantile;
use crate::analysis::summary::server_metrics::{ServerChange, ServerFigure};
use crate::analysis::validity::delivery::ChunkChange;
use crate::keyword::keywords;
use crate::trace::{Name, Outcome, Setting};

const WORST_REQUESTS: usize = 5;
const MAX_WINDOWS: i64 = 12;

keywords! {
    Cause, "cause" {
        Errors = "errors",
        LostCacheHits = "lost_cache_hits",
        Episode = "episode",
        Prefill = "prefill",
        Decode = "decode",
        Queueing = "queueing",
        Stalls = "stalls",
        Chunking = "chunking",
        Capacity = "capacity",
        Acceptance = "acceptance",
        Unclear = "unclear",
    }
}

/// What the data look like, with the figures that show it.
#[derive(Clone, Debug)]
pub enum Pattern {
    Errors(Failures),
    LostCacheHits { before: f64, after: f64 },
    LargerChunks { before: f64, after: f64 },
    LostAcceptance(StepChange),
    SlowerSteps(StepChange),
    Prefill { ratio: f64 },
    Decode { ratio: f64 },
    Episode { share: f64, start_us: i64 },
    Stalls,
    Queueing,
    LessCapacity,
    PrefillOfOthers,
    Unclear,
}

/// The two factors of a token's time, on the baseline and on the candidate.
#[derive(Clone, Copy, Debug)]
pub struct StepChange {
    pub tokens_per_step: [f64; 2],
    pub step_ms: [f64; 2],
}

impl Pattern {
    fn cause(&self) -> Cause {
        match self {
            Self::Errors(_) => Cause::Errors,
            Self::LostCacheHits { .. } => Cause::LostCacheHits,
            Self::LargerChunks { .. } => Cause::Chunking,
            Self::Prefill { .. } | Self::PrefillOfOthers => Cause::Prefill,
            Self::Decode { .. } | Self::SlowerSteps(_) => Cause::Decode,
            Self::LostAcceptance(_) => Cause::Acceptance,
            Self::Episode { .. } => Cause::Episode,
            Self::Stalls => Cause::Stalls,
            Self::Queueing => Cause::Queueing,
            Self::LessCapacity => Cause::Capacity,
            Self::Unclear => Cause::Unclear,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub pattern: Pattern,
    /// The prompts that carry most of the regression, and their share of it.
    pub mostly_in: Option<(Subset, f64)>,
    pub settings: Vec<SettingChange>,
    pub server_changes: Vec<ServerChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subset {
    PromptTokens { least: u64, most: u64 },
    CachedOnBaseline(bool),
    Time { from_us: i64, to_us: i64 },
}

/// Some of a class's requests.
#[derive(Clone, Debug, Serialize)]
pub struct Slice {
    pub label: Subset,
    pub requests: usize,
    /// The candidate's mean over the baseline's.
    pub ratio: f64,
    /// The slice's share of all the time, or of all the failures, that the candidate added.
    pub share_of_added: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct WorstRequest {
    pub id: u64,
    pub copy: u32,
    pub at_s: f64,
    pub input_tokens: Option<u32>,
    pub baseline_ms: Option<f64>,
    pub candidate_ms: Option<f64>,
    pub candidate_outcome: Option<Outcome>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    pub class: Name,
    pub metric: Metric,
    pub cause: Cause,
    pub summary: Diagnosis,
    /// What the servers' own metrics say has changed.
    pub server_changes: Vec<ServerChange>,
    /// The settings that differ, and that could give such a loss.
    pub settings: Vec<SettingChange>,
    pub by_prompt_length: Vec<Slice>,
    pub by_cache: Vec<Slice>,
    pub by_time: Vec<Slice>,
    pub worst_requests: Vec<WorstRequest>,
}

impl Explanation {
    /// An explanation that has no slices and no requests yet.
    pub fn new(
        cell: &Cell,
        pattern: Pattern,
        server_changes: &[ServerChange],
        setting_changes: &[SettingChange],
    ) -> Self {
        let settings: Vec<_> = setting_changes
            .iter()
            .copied()
            .filter(|change| change.could_explain(&pattern, server_changes))
            .collect();
        Self {
            class: cell.class.clone(),
            metric: cell.metric,
            cause: pattern.cause(),
            summary: Diagnosis {
                pattern,
                mostly_in: None,
                settings: settings.clone(),
                server_changes: server_changes.into(),
            },
            server_changes: server_changes.into(),
            settings,
            by_prompt_length: Vec::new(),
            by_cache: Vec::new(),
            by_time: Vec::new(),
            worst_requests: Vec::new(),
        }
    }
}

/// A pair with its time in the run and both values of the metric that is explained.
struct Case<'a> {
    pair: Pair<'a>,
    at_us: i64,
    baseline: f64,
    candidate: f64,
}

impl Case<'_> {
    fn added(&self) -> f64 {
        self.candidate - self.baseline
    }

    fn prompt_length(&self) -> Option<Subset> {
        let size = self.pair.baseline.asked_input()?.max(64).ilog2() / 2;
        Some(Subset::PromptTokens {
            least: if size == 3 { 0 } else { 1 << (2 * size) },
            most: (4 << (2 * size)) - 1,
        })
    }

    fn cache_state(&self) -> Option<Subset> {
        let row = self.pair.baseline;
        Some(Subset::CachedOnBaseline(
            row.cached_tokens? >= row.input_tokens?.div_ceil(2),
        ))
    }
}

/// Explains a cell by its class's pairs in all repeats.
pub fn explain(
    worst: &Cell,
    pairings: &[Pairing],
    larger_chunks: Option<ChunkChange>,
    server_changes: &[ServerChange],
    setting_changes: &[SettingChange],
) -> Explanation {
    let metric = worst.metric;
    let timed_pairs = pairings
        .iter()
        .flat_map(|pairing| timed_pairs(pairing, &worst.class));
    let value = |row: &Sample| {
        if metric == Metric::ErrorRate {
            Some(f64::from(u8::from(row.failed)))
        } else {
            metric.of(row)
        }
    };
    let cases = timed_pairs.clone().filter_map(|(pair, at_us)| {
        Some(Case {
            pair,
            at_us,
            baseline: value(&pair.baseline)?,
            candidate: value(&pair.candidate)?,
        })
    });
    let width_us = window_us(cases.clone().map(|case| case.at_us).max().unwrap_or(0));
    let mut by_prompt_length = Sums::default();
    let mut by_cache = Sums::default();
    let mut by_time = Sums::default();
    let mut worst_cases = Vec::new();
    let mut requests = 0;
    cases.for_each(|case| {
        let from_us = case.at_us / width_us * width_us;
        let to_us = from_us + width_us;
        by_prompt_length.add(case.prompt_length(), &case);
        by_cache.add(case.cache_state(), &case);
        by_time.add(Some(Subset::Time { from_us, to_us }), &case);
        requests += 1;
        keep_if_among_the_worst(&mut worst_cases, case);
    });
    let by_prompt_length = by_prompt_length.slices();
    let by_time = by_time.slices();
    let pattern = pattern(
        metric,
        timed_pairs.map(|(pair, _)| pair),
        &by_time,
        larger_chunks,
    );
    let shown = if metric == Metric::ErrorRate {
        Metric::E2e
    } else {
        metric
    };
    let describe = |Case { pair, at_us, .. }| WorstRequest {
        id: pair.baseline.id,
        copy: pair.baseline.copy,
        at_s: at_us as f64 / 1e6,
        input_tokens: pair.baseline.input_tokens,
        baseline_ms: shown.of(&pair.baseline),
        candidate_ms: shown.of(&pair.candidate),
        candidate_outcome: pair.candidate.outcome,
    };
    let mut explanation = Explanation::new(worst, pattern, server_changes, setting_changes);
    explanation.summary.mostly_in = mostly_in(&by_prompt_length, requests);
    Explanation {
        by_prompt_length,
        by_cache: by_cache.slices(),
        by_time,
        worst_requests: worst_cases.into_iter().map(describe).collect(),
        ..explanation
    }
}

/// The pairs of a class, each with its scheduled time from the start of the run.
fn timed_pairs<'a>(
    pairing: &Pairing<'a>,
    class: &Name,
) -> impl Iterator<Item = (Pair<'a>, i64)> + Clone {
    let firsts = pairing
        .classes
        .values()
        .filter_map(|pairs| pairs.iter().next());
    let start_us = firsts
        .map(|pair| pair.baseline.scheduled_us())
        .min()
        .unwrap_or(0);
    let pairs = pairing
        .classes
        .get(class)
        .into_iter()
        .flat_map(|pairs| pairs.iter());
    pairs.map(move |pair| (pair, pair.baseline.scheduled_us() - start_us))
}

/// The slice that has most of the added time, and clearly more than its share of the requests.
fn mostly_in(slices: &[Slice], requests: u32) -> Option<(Subset, f64)> {
    let heaviest = slices
        .iter()
        .max_by(|a, b| a.share_of_added.total_cmp(&b.share_of_added))?;
    let share_of_requests = heaviest.requests as f64 / f64::from(requests);
    let stands_out =
        slices.len() > 1 && heaviest.share_of_added > (1.2 * share_of_requests).max(0.5);
    stands_out.then_some((heaviest.label, heaviest.share_of_added))
}

fn window_us(length_us: i64) -> i64 {
    let round = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600].map(|seconds| seconds * 1_000_000);
    round
        .into_iter()
        .find(|width| length_us / width < MAX_WINDOWS)
        .unwrap_or(length_us / MAX_WINDOWS + 1)
}

/// `worst` has the slowest first, and only one case of a request, though each repeat has its own.
fn keep_if_among_the_worst<'a>(worst: &mut Vec<Case<'a>>, case: Case<'a>) {
    let index = worst.partition_point(|kept| kept.added() >= case.added());
    let key = case.pair.baseline.key();
    if case.added() > 0.0
        && index < WORST_REQUESTS
        && worst[..index]
            .iter()
            .all(|kept| kept.pair.baseline.key() != key)
    {
        worst.retain(|kept| kept.pair.baseline.key() != key);
        worst.insert(index, case);
        worst.truncate(WORST_REQUESTS);
    }
}

/// For each subset, its requests and the sum of each side's values.
#[derive(Default)]
struct Sums(BTreeMap<Subset, Sum>);

#[derive(Default)]
struct Sum {
    requests: usize,
    baseline: f64,
    candidate: f64,
}

impl Sum {
    fn added(&self) -> f64 {
        (self.candidate - self.baseline).max(0.0)
    }
}

impl Sums {
    fn add(&mut self, subset: Option<Subset>, case: &Case) {
        let Some(subset) = subset else { return };
        let sum = self.0.entry(subset).or_default();
        sum.requests += 1;
        sum.baseline += case.baseline;
        sum.candidate += case.candidate;
    }

    fn slices(self) -> Vec<Slice> {
        let all_added: f64 = self.0.values().map(Sum::added).sum();
        let slice = |(label, sum): (Subset, Sum)| Slice {
            label,
            requests: sum.requests,
            ratio: ratio(sum.baseline, sum.candidate),
            share_of_added: sum.added() / all_added.max(f64::MIN_POSITIVE),
        };
        self.0.into_iter().map(slice).collect()
    }
}

/// Two neighbouring windows that hold nearly all of the regression.
fn episode(by_time: &[Slice]) -> Option<Pattern> {
    let share_of = |two: &[Slice]| two[0].share_of_added + two[1].share_of_added;
    let two = by_time
        .windows(2)
        .max_by(|a, b| share_of(a).total_cmp(&share_of(b)))?;
    let first = if two[0].share_of_added < 0.1 {
        &two[1]
    } else {
        &two[0]
    };
    let Subset::Time { from_us, .. } = first.label else {
        return None;
    };
    (by_time.len() >= 5 && share_of(two) > EPISODE_SHARE).then(|| Pattern::Episode {
        share: share_of(two),
        start_us: from_us,
    })
}

/// Says which factor of a slower token moved more: the time of a step, or the tokens that it gives.
/// `None` if neither side speculates.
fn by_factor<'a>(pairs: impl Iterator<Item = Pair<'a>>) -> Option<Pattern> {
    /// Smaller chunks also mean fewer tokens a step, but with far shorter steps.
    const SHORTEST_STEP: f64 = 0.75;
    let mut tokens = [TokensPerStep::default(); 2];
    let mut decode_us = [0.0; 2];
    let mut later_steps = [0.0; 2];
    let mut has_probe = false;
    for pair in pairs {
        for (side, row) in [pair.baseline, pair.candidate].iter().enumerate() {
            tokens[side].add(row);
            has_probe |= row.probe.is_some_and(|probe| probe.is_certain);
            if let (Some(ms), Some(ttft_us), Some(steps)) =
                (Metric::E2e.of(row), row.ttft_us, row.steps)
            {
                decode_us[side] += ms * 1e3 - ttft_us as f64;
                later_steps[side] += (f64::from(steps) / f64::from(row.sequences) - 1.0).max(1.0);
            }
        }
    }
    let (before, after) = (tokens[0].mean()?, tokens[1].mean()?);
    let step_ms = [0, 1].map(|side| decode_us[side] / later_steps[side] / 1e3);
    let step_ratio = step_ms[1] / step_ms[0];
    let change = StepChange {
        tokens_per_step: [before, after],
        step_ms,
    };
    if before.max(after) < LEAST_GAIN || !step_ratio.is_finite() {
        None
    } else if before / after > step_ratio.max(REAL_SHIFT)
        && (has_probe || step_ratio > SHORTEST_STEP)
    {
        Some(Pattern::LostAcceptance(change))
    } else {
        has_probe.then_some(Pattern::SlowerSteps(change))
    }
}

fn pattern<'a>(
    metric: Metric,
    pairs: impl Iterator<Item = Pair<'a>> + Clone,
    by_time: &[Slice],
    larger_chunks: Option<ChunkChange>,
) -> Pattern {
    if metric == Metric::ErrorRate {
        return Pattern::Errors(Failures::of(pairs.map(|pair| pair.candidate)));
    }
    let mut caches = Caches::default();
    pairs.clone().for_each(|pair| caches.add(&pair));
    if let (Some(before), Some(after)) = (caches.baseline.share(), caches.candidate.share())
        && before - after > LOST_HITS
    {
        return Pattern::LostCacheHits { before, after };
    }
    let shift = |metric: Metric, q| {
        let values = pairs
            .clone()
            .filter_map(|pair| metric.of(&pair.baseline).zip(metric.of(&pair.candidate)));
        let (mut baseline, mut candidate): (Vec<f64>, Vec<f64>) = values.unzip();
        let quantiles =
            quantile::of_unsorted(&mut baseline, q).zip(quantile::of_unsorted(&mut candidate, q));
        quantiles.map_or(1.0, |(baseline, candidate)| ratio(baseline, candidate))
    };
    if let Some(chunks) = larger_chunks
        && shift(Metric::E2e, 0.5) < REAL_SHIFT
    {
        return Pattern::LargerChunks {
            before: chunks.baseline,
            after: chunks.candidate,
        };
    }
    let first_token = shift(Metric::Ttft, UNDISTURBED);
    let decode = shift(Metric::Tpot, UNDISTURBED);
    // A larger first chunk comes later, however quick the prefill.
    if (larger_chunks.is_none() || decode <= REAL_SHIFT)
        && first_token > REAL_SHIFT
        && first_token > decode * REAL_SHIFT
    {
        return Pattern::Prefill { ratio: first_token };
    }
    if decode > REAL_SHIFT {
        return by_factor(pairs).unwrap_or(Pattern::Decode { ratio: decode });
    }
    if let Some(episode) = episode(by_time) {
        return episode;
    }
    let median_stall = shift(Metric::Stall, 0.5);
    let slow_start = shift(Metric::Ttft, 0.95);
    if metric == Metric::Stall && median_stall < REAL_SHIFT {
        Pattern::Stalls
    } else if slow_start > REAL_SHIFT && shift(Metric::Tpot, 0.95) < slow_start / 1.2 {
        Pattern::Queueing
    } else if median_stall > REAL_SHIFT {
        Pattern::PrefillOfOthers
    } else {
        Pattern::Unclear
    }
}

impl SettingChange {
    /// Whether a change of this kind, in this direction, is known to give what was measured.
    pub fn could_explain(&self, pattern: &Pattern, server_changes: &[ServerChange]) -> bool {
        let is_lower = self.after < self.before;
        let lost_hits = matches!(pattern, Pattern::LostCacheHits { .. });
        let waits = matches!(
            pattern,
            Pattern::Queueing | Pattern::Episode { .. } | Pattern::LessCapacity
        );
        let preempts = server_changes.iter().any(|change| {
            matches!(change.figure, ServerFigure::Preemptions) && change.after > change.before
        });
        match self.setting {
            Setting::MaxRunning | Setting::Replicas => is_lower && waits,
            Setting::KvBlocks | Setting::KvTokens => is_lower && (waits || lost_hits || preempts),
            Setting::PrefixCaching => is_lower && lost_hits,
            Setting::BlockTokens => !is_lower && lost_hits,
            Setting::BatchTokens if is_lower => waits || matches!(pattern, Pattern::Prefill { .. }),
            Setting::BatchTokens => matches!(pattern, Pattern::PrefillOfOthers | Pattern::Stalls),
        }
    }
}
