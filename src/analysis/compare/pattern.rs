//! What a regression looks like, such as slower prefill or a longer queue. This reads the data; it
//! proves nothing.

use super::comparability::Caches;
use super::pairing::Pair;
use super::settings::SettingChange;
use super::split::change_in;
use crate::analysis::failures::Failures;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{LOST_HITS, REAL_SHIFT, SUSPECT_RISE, UNDISTURBED};
use crate::analysis::samples::TokensPerStep;
use crate::analysis::stats::interval::ratio;
use crate::analysis::stats::quantile;
use crate::analysis::summary::server_metrics::{ServerChange, ServerFigure};
use crate::analysis::validity::delivery::ChunkChange;
use crate::keyword::keywords;
use crate::trace::Setting;
use crate::trace::speculation::LEAST_GAIN;
use statrs::statistics::Statistics;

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
    LostCacheHits {
        before: f64,
        after: f64,
    },
    LargerChunks {
        before: f64,
        after: f64,
    },
    LostAcceptance(StepChange),
    SlowerSteps(StepChange),
    Prefill {
        ratio: f64,
    },
    Decode {
        ratio: f64,
    },
    Episode {
        share: f64,
        start_us: i64,
    },
    Stalls,
    Queueing,
    LessCapacity,
    PrefillOfOthers,
    /// The first token comes later, and neither prefill nor the queue is known to be the reason.
    LaterStart,
    Unclear,
}

/// The two factors of a token's time, on the baseline and on the candidate.
#[derive(Clone, Copy, Debug)]
pub struct StepChange {
    pub tokens_per_step: [f64; 2],
    pub step_ms: [f64; 2],
}

impl Pattern {
    pub(super) fn cause(&self) -> Cause {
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
            Self::LaterStart | Self::Unclear => Cause::Unclear,
        }
    }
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
            // A mirror has no probe, but its replies may count their own drafts.
            has_probe |= row.probe.is_some_and(|probe| probe.is_certain)
                || row.mirrored && row.has_counted_steps;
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

/// `episode` is set if nearly all of the loss falls into a short time.
pub(super) fn pattern<'a>(
    metric: Metric,
    pairs: impl Iterator<Item = Pair<'a>> + Clone,
    episode: Option<Pattern>,
    larger_chunks: Option<ChunkChange>,
    may_be_prefill: bool,
) -> Pattern {
    // Failures rank as the slowest, so they raise every latency.
    let more_failures = pairs
        .clone()
        .filter_map(|pair| Some(change_in(&pair, Metric::ErrorRate)?.1));
    if metric == Metric::ErrorRate || more_failures.mean() > SUSPECT_RISE {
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
    // A fault that strikes only some requests moves a low quantile too, and is neither of these.
    let of_all = |metric| {
        let mut changes = Vec::from_iter(
            pairs
                .clone()
                .filter_map(|pair| Some(change_in(&pair, metric)?.0)),
        );
        let has_moved = quantile::of_unsorted(&mut changes, 0.5) > Some(REAL_SHIFT.ln());
        if has_moved {
            shift(metric, UNDISTURBED)
        } else {
            1.0
        }
    };
    let (first_token, decode) = (of_all(Metric::Ttft), of_all(Metric::Tpot));
    // A queue magnifies slower prefill, but not by any amount.
    const MOST_MAGNIFIED: i32 = 4;
    let explains_the_median = shift(Metric::Ttft, 0.5) < first_token.powi(MOST_MAGNIFIED);
    // A larger first chunk comes later, however quick the prefill.
    if may_be_prefill
        && explains_the_median
        && (larger_chunks.is_none() || decode <= REAL_SHIFT)
        && first_token > REAL_SHIFT
        && first_token > decode * REAL_SHIFT
    {
        return Pattern::Prefill { ratio: first_token };
    }
    if decode > REAL_SHIFT {
        return by_factor(pairs).unwrap_or(Pattern::Decode { ratio: decode });
    }
    if let Some(episode) = episode {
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
            Setting::MaxRunning
            | Setting::Replicas
            | Setting::Workers
            | Setting::Ranks
            | Setting::PrefillWorkers => is_lower && waits,
            Setting::KvBlocks | Setting::KvTokens => is_lower && (waits || lost_hits || preempts),
            Setting::PrefixCaching => is_lower && lost_hits,
            Setting::BlockTokens => !is_lower && lost_hits,
            Setting::BatchTokens if is_lower => waits || matches!(pattern, Pattern::Prefill { .. }),
            Setting::BatchTokens => matches!(pattern, Pattern::PrefillOfOthers | Pattern::Stalls),
        }
    }
}
