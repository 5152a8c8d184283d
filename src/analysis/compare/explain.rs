//! Says where a regression lies and what it looks like. This reads the data; it proves nothing.

use std::collections::BTreeMap;

use serde::Serialize;
use statrs::statistics::Statistics;

use super::pairing::{Pair, Pairing};
use super::parts::{self, Part};
use super::pattern::{Cause, Pattern, pattern};
use super::settings::SettingChange;
use super::split::{self, GroupLoss, Split};
use crate::analysis::cell::Cell;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{EPISODE_SHARE, EXPLAINED_SHARE};

use crate::analysis::stats::interval::ratio;
use crate::analysis::summary::server_metrics::{self, ServerChange, ServerFigure, ServerMetrics};
use crate::analysis::validity::delivery::ChunkChange;
use crate::analysis::verdict::BySide;
use crate::trace::property::is_cached;
use crate::trace::{Name, Outcome, Setting};
use crate::units::share;

const WORST_REQUESTS: usize = 5;
const MAX_WINDOWS: i64 = 12;

/// All that a comparison knows beside its cells.
pub struct Context<'a> {
    pub parts: &'a [Part<'a>],
    pub larger_chunks: Option<ChunkChange>,
    pub servers: &'a BySide<Vec<ServerMetrics>>,
    pub settings: &'a [SettingChange],
}

/// The requests of a class that lost more than the tolerance.
#[derive(Clone, Debug, Serialize)]
pub struct Hurt {
    #[serde(flatten)]
    pub loss: GroupLoss,
    pub share_of_class: f64,
    pub share_of_traffic: f64,
}

#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub class: Name,
    pub metric: Metric,
    pub split: Option<Split>,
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
    /// The column that sets the slower requests apart, and what they and the others lost.
    pub property: Option<&'static str>,
    pub by_property: Option<Split>,
    pub hurt: Option<Hurt>,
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
            property: None,
            by_property: None,
            hurt: None,
            summary: Diagnosis {
                class: cell.class.clone(),
                metric: cell.metric,
                split: None,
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
        Some(Subset::CachedOnBaseline(is_cached(
            row.input_tokens?,
            row.cached_tokens?,
        )))
    }
}

/// Counts pairs and not requests, since a fault may strike other requests in each run.
fn hurt(cell: &Cell, split: Option<&Split>, parts: &[Part]) -> Option<Hurt> {
    let all = parts::pairings(parts).flat_map(Pairing::pairs);
    let own = all.clone().filter(|pair| pair.baseline.class == cell.class);
    // Noise puts many requests a little over the tolerance, and they are not the ones that are
    // meant.
    const LEAST_SHARE_OF_THE_LOSS: f64 = 0.1;
    let of_cell = cell.candidate_ms.unwrap_or(0.0) - cell.baseline_ms.unwrap_or(0.0);
    let loss_ms = split.map_or(of_cell, |split| split.inside.added_ms);
    let least_ms = match cell.metric {
        Metric::ErrorRate => 0.0,
        metric => (LEAST_SHARE_OF_THE_LOSS * loss_ms).max(metric.floor_ms()),
    };
    let losses = own
        .clone()
        .filter_map(|pair| split::change_in(&pair, cell.metric));
    let is_hurt =
        |(change, added): &(f64, f64)| *change > cell.tolerance.ln_1p() && *added > least_ms;
    let loss = GroupLoss::of(losses.filter(is_hurt))?;
    Some(Hurt {
        loss,
        share_of_class: share(loss.requests, own.count()),
        share_of_traffic: share(loss.requests, all.count()),
    })
}

/// What the servers' own figures say about the time before a first token.
struct ServerView {
    /// It has no time that is too small to explain the loss.
    changes: Vec<ServerChange>,
    may_be_prefill: bool,
    may_be_queueing: bool,
}

impl ServerView {
    fn of(context: &Context) -> Self {
        let BySide {
            baseline,
            candidate,
        } = context.servers;
        let pairs = parts::pairings(context.parts).flat_map(Pairing::pairs);
        let later_ms = pairs.filter_map(|pair| Some(split::change_in(&pair, Metric::Ttft)?.1));
        let least_ms = EXPLAINED_SHARE * later_ms.mean();
        let mut changes = server_metrics::changes(baseline, candidate);
        changes.retain(|change| {
            let is_time = matches!(
                change.figure,
                ServerFigure::QueueTime | ServerFigure::PrefillTime
            );
            !is_time || least_ms.is_nan() || change.after - change.before >= least_ms
        });
        let has_grown = |figure| changes.iter().any(|change| change.figure == figure);
        let both_report = |time: fn(&ServerMetrics) -> Option<f64>| {
            [baseline, candidate]
                .iter()
                .all(|runs| runs.iter().any(|run| time(run).is_some()))
        };
        let runs_fewer = (context.settings.iter())
            .any(|change| change.setting == Setting::MaxRunning && change.after < change.before);
        let has_other_cause = has_grown(ServerFigure::QueueTime) || runs_fewer;
        Self {
            may_be_prefill: has_grown(ServerFigure::PrefillTime)
                || !both_report(|run| run.mean_prefill_ms) && !has_other_cause,
            may_be_queueing: has_grown(ServerFigure::QueueTime)
                || !both_report(|run| run.mean_queue_ms),
            changes,
        }
    }
}

/// Explains a cell by its class's pairs in all repeats.
pub fn explain(worst: &Cell, context: &Context) -> Explanation {
    let metric = worst.metric;
    let timed_pairs =
        parts::pairings(context.parts).flat_map(|pairing| timed_pairs(pairing, &worst.class));

    let cases = timed_pairs.clone().filter_map(|(pair, at_us)| {
        Some(Case {
            pair,
            at_us,
            baseline: metric.value(&pair.baseline)?,
            candidate: metric.value(&pair.candidate)?,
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
    let all_cases = split::cases(context.parts, metric, None);
    let split = Split::best(&all_cases, &worst.class);
    let kind = split.as_ref().filter(|split| !split.property.is_size());
    let slower_pairs = (timed_pairs.map(|(pair, _)| pair))
        .filter(|pair| kind.is_none_or(|kind| kind.holds(&pair.baseline)));
    let server = ServerView::of(context);
    let episode = episode(&by_time);
    let pattern = match pattern(
        metric,
        slower_pairs,
        episode,
        context.larger_chunks,
        server.may_be_prefill,
    ) {
        // A queue or slower prefill would not spare the other kinds of request.
        Pattern::Prefill { .. } | Pattern::Queueing if kind.is_some() => Pattern::LaterStart,
        Pattern::Queueing if !server.may_be_queueing => Pattern::LaterStart,
        pattern => pattern,
    };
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
    let mut explanation = Explanation::new(worst, pattern, &server.changes, context.settings);
    if split.is_none() {
        explanation.summary.mostly_in = mostly_in(&by_prompt_length, requests);
    }
    explanation.summary.split = split.clone();
    Explanation {
        property: split.as_ref().map(|split| split.property.column()),
        hurt: hurt(worst, split.as_ref(), context.parts),
        by_property: split,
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
