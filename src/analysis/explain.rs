//! Says where a regression lies and what it looks like. This reads the data; it proves nothing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cells::Cell;
use super::delivery::ChunkChange;
use super::failures::Failures;
use super::interval::ratio;
use super::metric::Metric;
use super::pairing::Pair;
use super::quantile::{self, quantile};
use super::summary::cached_share;
use crate::trace::{Name, Outcome, Row, words};
use crate::units::{change, count, percent, span};

const WORST_REQUESTS: usize = 5;
const MAX_WINDOWS: i64 = 12;
/// The quantile that stands for a request which met no queue and no neighbour.
const UNDISTURBED: f64 = 0.1;
/// A change in an undisturbed request that counts as one.
const SHIFT: f64 = 1.07;

words! {
    Cause, "cause" {
        Errors = "errors",
        LostCacheHits = "lost_cache_hits",
        Episode = "episode",
        Prefill = "prefill",
        Decode = "decode",
        Queueing = "queueing",
        Stalls = "stalls",
        Chunking = "chunking",
        Unclear = "unclear",
    }
}

/// Some of a class's requests.
#[derive(Clone, Debug, Serialize)]
pub struct Slice {
    pub label: String,
    pub requests: usize,
    /// Of the means.
    pub ratio: f64,
    /// Its part of all the time, or of all the failures, that the candidate added.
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
    pub summary: String,
    /// What the servers' own metrics say has changed.
    pub server_changes: Vec<String>,
    pub by_prompt_length: Vec<Slice>,
    pub by_cache: Vec<Slice>,
    pub by_time: Vec<Slice>,
    pub worst_requests: Vec<WorstRequest>,
}

impl Explanation {
    pub fn with_server(mut self, changes: &[String]) -> Self {
        if !changes.is_empty() {
            self.summary += &format!("; the server reports {}", changes[..changes.len().min(3)].join(", "));
        }
        Self { server_changes: changes.into(), ..self }
    }
}

/// A pair with its place in the run and both values of the metric that is explained.
struct Case<'a> {
    pair: Pair<'a>,
    at_us: i64,
    baseline: f64,
    candidate: f64,
}

/// `pairs` are one class's in all repeats, each with its time since the start of its run.
pub fn explain(worst: &Cell, pairs: &[(Pair, i64)], larger_chunks: Option<ChunkChange>) -> Explanation {
    let metric = worst.metric;
    let value = |row: &Row| {
        if metric == Metric::ErrorRate { Some(f64::from(u8::from(row.failed()))) } else { metric.of(row) }
    };
    let mut cases: Vec<Case> = pairs
        .iter()
        .filter_map(|&(pair, at_us)| {
            Some(Case { pair, at_us, baseline: value(pair.baseline)?, candidate: value(pair.candidate)? })
        })
        .collect();
    let by_prompt_length = slices(
        &cases,
        |case| case.pair.baseline.asked_input().map(|tokens| tokens.max(64).ilog2() / 2),
        |size| {
            format!(
                "{}–{} tokens",
                count(if size == 3 { 0 } else { 1u64 << (2 * size) }),
                count((4u64 << (2 * size)) - 1)
            )
        },
    );
    let mostly_cached = |row: &Row| Some(row.cached_tokens? >= row.input_tokens?.div_ceil(2));
    let by_cache = slices(
        &cases,
        |case| mostly_cached(case.pair.baseline),
        |cached| if cached { "cached on the baseline" } else { "not cached on the baseline" }.into(),
    );
    let length_us = cases.iter().map(|case| case.at_us).max().unwrap_or(0);
    let steps = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600].map(|seconds| seconds * 1_000_000);
    let width = steps
        .into_iter()
        .find(|width| length_us / width < MAX_WINDOWS)
        .unwrap_or(length_us / MAX_WINDOWS + 1);
    let by_time = slices(
        &cases,
        |case| Some(case.at_us / width),
        |window| {
            format!(
                "{} to {}",
                span((window * width) as f64 / 1e6),
                span(((window + 1) * width) as f64 / 1e6)
            )
        },
    );

    let (cause, mut summary) = cause(metric, pairs, &by_time, larger_chunks);
    let most = |slices: &[Slice]| {
        slices
            .iter()
            .max_by(|a, b| a.share_of_added.total_cmp(&b.share_of_added))
            .filter(|_| slices.len() > 1)
            .cloned()
    };
    if let Some(slice) = most(&by_prompt_length).filter(|slice| {
        slice.share_of_added > 0.5 && slice.share_of_added > 1.2 * slice.requests as f64 / cases.len() as f64
    }) {
        summary += &format!("; prompts of {} carry {} of it", slice.label, percent(slice.share_of_added));
    }
    cases.sort_by(|a, b| (b.candidate - b.baseline).total_cmp(&(a.candidate - a.baseline)));
    // Each repeat has its own case of one request.
    let mut named = foldhash::HashSet::default();
    cases.retain(|case| named.len() < WORST_REQUESTS && named.insert(case.pair.baseline.key()));
    let shown = if metric == Metric::ErrorRate { Metric::E2e } else { metric };
    let worst_requests =
        cases.iter().filter(|case| case.candidate > case.baseline).map(|&Case { pair, at_us, .. }| {
            WorstRequest {
                id: pair.baseline.id,
                copy: pair.baseline.copy,
                at_s: at_us as f64 / 1e6,
                input_tokens: pair.baseline.input_tokens,
                baseline_ms: shown.of(pair.baseline),
                candidate_ms: shown.of(pair.candidate),
                candidate_outcome: pair.candidate.outcome,
            }
        });
    Explanation {
        class: worst.class.clone(),
        metric,
        cause,
        summary,
        server_changes: Vec::new(),
        by_prompt_length,
        by_cache,
        by_time,
        worst_requests: worst_requests.collect(),
    }
}

fn slices<K: Ord>(
    cases: &[Case],
    key: impl Fn(&Case) -> Option<K>,
    label: impl Fn(K) -> String,
) -> Vec<Slice> {
    let mut sums: BTreeMap<K, (usize, f64, f64)> = BTreeMap::new();
    for (case, key) in cases.iter().filter_map(|case| Some((case, key(case)?))) {
        let (requests, baseline, candidate) = sums.entry(key).or_default();
        (*requests, *baseline, *candidate) =
            (*requests + 1, *baseline + case.baseline, *candidate + case.candidate);
    }
    let all_added: f64 = sums.values().map(|(_, baseline, candidate)| (candidate - baseline).max(0.0)).sum();
    let slice = |(key, (requests, baseline, candidate)): (K, (usize, f64, f64))| Slice {
        label: label(key),
        requests,
        ratio: ratio(baseline, candidate),
        share_of_added: (candidate - baseline).max(0.0) / all_added.max(f64::MIN_POSITIVE),
    };
    sums.into_iter().map(slice).collect()
}

fn cause(
    metric: Metric,
    pairs: &[(Pair, i64)],
    by_time: &[Slice],
    larger_chunks: Option<ChunkChange>,
) -> (Cause, String) {
    let pairs = || pairs.iter().map(|(pair, _)| pair);
    let shift = |metric: Metric, q| {
        let (baseline, candidate): (Vec<f64>, Vec<f64>) =
            pairs().filter_map(|pair| metric.of(pair.baseline).zip(metric.of(pair.candidate))).unzip();
        let [baseline, candidate] =
            [baseline, candidate].map(|values| quantile(&quantile::sorted(values.into_iter()), q));
        baseline.zip(candidate).map_or(1.0, |(baseline, candidate)| ratio(baseline, candidate))
    };
    let cached = [
        cached_share(pairs().map(|pair| pair.baseline), |row| row.cached_tokens),
        cached_share(pairs().map(|pair| pair.candidate), |row| row.cached_tokens),
    ];
    let (first_token, decode) = (shift(Metric::Ttft, UNDISTURBED), shift(Metric::Tpot, UNDISTURBED));
    let episode = by_time
        .windows(2)
        .filter(|_| by_time.len() >= 5)
        .map(|two| (two, two[0].share_of_added + two[1].share_of_added))
        .max_by(|a, b| a.1.total_cmp(&b.1));
    match (cached, episode) {
        _ if metric == Metric::ErrorRate => {
            (Cause::Errors, format!("requests fail: {}", Failures::of(pairs().map(|pair| pair.candidate))))
        }
        ([Some(before), Some(after)], _) if before - after > 0.05 => (
            Cause::LostCacheHits,
            format!(
                "looks like lost cache hits: {} of prompt tokens were cached, now {}",
                percent(before),
                percent(after)
            ),
        ),
        _ if let Some(chunks) = larger_chunks.filter(|_| shift(Metric::E2e, 0.5) < SHIFT) => (
            Cause::Chunking,
            format!("looks like larger chunks: {}, and replies take no longer", chunks.describe()),
        ),
        // A larger first chunk comes later, however quick the prefill.
        _ if (larger_chunks.is_none() || decode <= SHIFT)
            && first_token > SHIFT
            && first_token > decode * SHIFT =>
        {
            (
                Cause::Prefill,
                format!(
                    "looks like prefill, or other work before the first token: even the quickest requests have TTFT {}",
                    change(first_token)
                ),
            )
        }
        _ if decode > SHIFT => (
            Cause::Decode,
            format!("looks like decode: even the quickest requests have TPOT {}", change(decode)),
        ),
        (_, Some((two, share))) if share > 0.8 => {
            let start = if two[0].share_of_added < 0.1 { &two[1] } else { &two[0] }
                .label
                .split(" to ")
                .next()
                .unwrap_or_default();
            (
                Cause::Episode,
                format!("looks like an episode: {} of it lies shortly after {start}", percent(share)),
            )
        }
        _ if metric == Metric::Stall && shift(Metric::Stall, 0.5) < SHIFT => {
            (Cause::Stalls, "looks like stalls: most requests are as fast as before, and some pause".into())
        }
        _ if shift(Metric::Ttft, 0.95) > SHIFT
            && shift(Metric::Tpot, 0.95) < shift(Metric::Ttft, 0.95) / 1.2 =>
        {
            (
                Cause::Queueing,
                "looks like queueing: the quickest requests are unchanged, and the rest wait longer to start"
                    .into(),
            )
        }
        _ if shift(Metric::Stall, 0.5) > SHIFT => (
            Cause::Prefill,
            "looks like the prefill of other requests: the quickest are unchanged, and the rest pause longer"
                .into(),
        ),
        _ => (Cause::Unclear, "no single cause stands out".into()),
    }
}
