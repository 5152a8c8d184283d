//! What one table holds and, where it was served, how it went. Latencies here are those of the requests
//! that succeeded, with the failures counted beside them; warm-up rows count for nothing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::audit::Audit;
use super::metric::Metric;
use super::profile::{self, Point, Profile};
use super::quantile::{self, quantile};
use super::report::Side;
use super::witness::Witness;
use crate::trace::{Manifest, Name, Outcome, Row, Table, prefix};
use crate::units;

#[derive(Clone, Debug, Serialize)]
pub struct Spread {
    pub count: usize,
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        Self::of_sorted(&quantile::sorted(values))
    }

    fn of_sorted(sorted: &[f64]) -> Option<Self> {
        Self::new(sorted.len(), sorted.iter().sum(), |q| quantile(sorted, q))
    }

    /// Gaps are many, so they are selected from as they are and never sorted.
    fn of_gaps(mut gaps_us: Vec<u32>) -> Option<Self> {
        let (count, sum) = (gaps_us.len(), gaps_us.iter().map(|gap| u64::from(*gap)).sum::<u64>());
        let mut settled = 0;
        Self::new(count, sum as f64 / 1e3, |q| {
            quantile::at_rank(count, q, |rank| {
                if rank >= settled {
                    gaps_us[settled..].select_nth_unstable(rank - settled);
                    settled = rank + 1;
                }
                f64::from(gaps_us[rank]) / 1e3
            })
        })
    }

    /// `at` is asked for rising quantiles.
    fn new(count: usize, sum: f64, mut at: impl FnMut(f64) -> Option<f64>) -> Option<Self> {
        Some(Self {
            count,
            mean: sum / count as f64,
            p50: at(0.5)?,
            p90: at(0.9)?,
            p95: at(0.95)?,
            p99: at(0.99)?,
            max: at(1.0)?,
        })
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct ClassSummary {
    pub class: Name,
    pub requests: usize,
    pub ok: usize,
    pub cancelled: usize,
    pub skipped: usize,
    pub failures: BTreeMap<Outcome, usize>,
    pub error_rate: Option<f64>,
    pub input_tokens: Option<Spread>,
    pub output_tokens: Option<Spread>,
    pub total_input_tokens: u64,
    pub total_output_tokens: u64,
    /// Of the prompt tokens of the requests for which the server reported a cached count.
    pub cached_share: Option<f64>,
    /// Successful requests and their tokens, over the whole time in which the table was served.
    pub requests_per_second: Option<f64>,
    pub input_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: Option<f64>,
    pub latency_ms: BTreeMap<Metric, Spread>,
    /// How long turns were postponed by their parents.
    pub wait_ms: Option<Spread>,
    #[serde(skip)]
    pub tails: BTreeMap<Metric, Vec<Point>>,
}

pub fn cached_share<'a>(rows: impl Iterator<Item = &'a Row>, cached: fn(&Row) -> Option<u32>) -> Option<f64> {
    let known = rows
        .filter(|row| row.succeeded() && row.cached_tokens.is_some())
        .filter_map(|row| cached(row).zip(row.input_tokens));
    let (cached, input) = known.fold((0, 0), |(all_cached, all), (cached, input)| {
        (all_cached + u64::from(cached), all + u64::from(input))
    });
    (input > 0).then(|| units::share(cached, input))
}

/// From the first scored arrival to the last end.
pub fn served_seconds<'a>(rows: impl Iterator<Item = &'a Row> + Clone) -> Option<f64> {
    let scored = rows.filter(|row| row.scored());
    let end = scored.clone().filter_map(|row| Some(row.arrival.0 + row.e2e_us?)).max()?;
    Some((end - scored.map(|row| row.arrival.0).min()?) as f64 / 1e6).filter(|seconds| *seconds > 0.0)
}

pub fn by_class<'a>(rows: impl Iterator<Item = &'a Row>) -> BTreeMap<Name, Vec<&'a Row>> {
    let mut classes: BTreeMap<&str, Vec<&Row>> = BTreeMap::new();
    rows.for_each(|row| classes.entry(&row.class).or_default().push(row));
    classes.into_values().map(|rows| (rows[0].class.clone(), rows)).collect()
}

impl ClassSummary {
    fn of(class: Name, rows: &[&Row], seconds: Option<f64>) -> Self {
        let with = |outcome| rows.iter().filter(|row| row.outcome == Some(outcome)).count();
        let succeeded = || rows.iter().copied().filter(|row| row.succeeded());
        let per_second = |amount: fn(&Row) -> Option<u32>| {
            Some(succeeded().filter_map(amount).map(f64::from).sum::<f64>().abs() / seconds?)
        };
        let mut failures = BTreeMap::new();
        rows.iter()
            .filter_map(|row| row.outcome.filter(|outcome| outcome.is_failure()))
            .for_each(|kind| *failures.entry(kind).or_default() += 1);
        let (mut latency_ms, mut tails) = (BTreeMap::new(), BTreeMap::new());
        for metric in Metric::PAIRED {
            let sorted = quantile::sorted(rows.iter().filter_map(|row| metric.of(row)));
            latency_ms.extend(Spread::of_sorted(&sorted).map(|spread| (metric, spread)));
            tails.insert(metric, profile::tail(&sorted));
        }
        let gaps = Spread::of_gaps(succeeded().flat_map(|row| row.gaps_us.iter().copied()).collect());
        latency_ms.extend(gaps.map(|spread| (Metric::Itl, spread)));
        let scored = rows.iter().filter(|row| row.scored()).count();
        let waited = rows.iter().any(|row| row.wait_us > Some(0));
        Self {
            class,
            requests: rows.len(),
            ok: with(Outcome::Ok),
            cancelled: with(Outcome::Cancelled),
            skipped: with(Outcome::Skipped),
            error_rate: (scored > 0).then(|| units::share(failures.values().sum::<usize>(), scored)),
            failures,
            input_tokens: Spread::of(rows.iter().filter_map(|row| row.input_tokens).map(f64::from)),
            output_tokens: Spread::of(rows.iter().filter_map(|row| row.output_tokens).map(f64::from)),
            total_input_tokens: rows.iter().filter_map(|row| row.input_tokens).map(u64::from).sum(),
            total_output_tokens: rows.iter().filter_map(|row| row.output_tokens).map(u64::from).sum(),
            cached_share: cached_share(rows.iter().copied(), |row| row.cached_tokens),
            requests_per_second: per_second(|_| Some(1)),
            input_tokens_per_second: per_second(|row| row.input_tokens),
            output_tokens_per_second: per_second(|row| row.output_tokens),
            latency_ms,
            wait_ms: Spread::of(
                rows.iter().filter(|_| waited).filter_map(|row| row.wait_us).map(|us| us as f64 / 1e3),
            ),
            tails,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub source: String,
    pub side: Option<Side>,
    /// `run`, `recording` (served, but not by a replay) or `trace`.
    pub kind: &'static str,
    pub checksum: String,
    pub rows: usize,
    pub warmup_rows: usize,
    pub first_arrival: String,
    /// From the first arrival to the last.
    pub duration_s: f64,
    pub mean_rate: Option<f64>,
    /// The most requests that arrived within one second.
    pub peak_rate: usize,
    /// The share of prompt tokens that a cache which forgets nothing would hold from earlier prompts.
    pub ideal_prefix_reuse: Option<f64>,
    pub total: ClassSummary,
    pub classes: Vec<ClassSummary>,
    pub audit: Option<Audit>,
    /// What the server said of the run.
    pub server: Option<Witness>,
    pub manifest: Manifest,
    #[serde(flatten)]
    pub profile: Profile,
}

impl Summary {
    pub fn of(table: &Table, side: Option<Side>) -> Self {
        let all = &table.rows;
        let measured: Vec<&Row> = all.iter().filter(|row| !row.warmup).collect();
        let seconds = served_seconds(all.iter());
        let (first, last) =
            (all.first().map_or(0, |row| row.arrival.0), all.last().map_or(0, |row| row.arrival.0));
        let duration_s = (last - first) as f64 / 1e6;
        let reuse = || {
            let asked: u64 = all.iter().filter_map(Row::asked_input).map(u64::from).sum();
            units::share(prefix::ideal_reuse(all.iter()).map(u64::from).sum::<u64>(), asked)
        };
        Self {
            source: table.origin.clone(),
            side,
            kind: match () {
                _ if table.is_run() => "run",
                _ if seconds.is_some() => "recording",
                _ => "trace",
            },
            checksum: table.checksum.clone(),
            rows: all.len(),
            warmup_rows: all.len() - measured.len(),
            first_arrival: units::timestamp(first),
            duration_s,
            mean_rate: (duration_s > 0.0).then(|| all.len() as f64 / duration_s),
            peak_rate: profile::most_within(all.iter().map(|row| row.arrival.0), 1_000_000),
            ideal_prefix_reuse: all.iter().any(|row| !row.prefix_hashes.is_empty()).then(reuse),
            total: ClassSummary::of("all".into(), &measured, seconds),
            classes: by_class(measured.iter().copied())
                .into_iter()
                .map(|(class, rows)| ClassSummary::of(class, &rows, seconds))
                .collect(),
            audit: table.is_run().then(|| Audit::of(table)),
            server: Witness::of(table),
            manifest: table.manifest.clone(),
            profile: Profile::of(all),
        }
    }
}
