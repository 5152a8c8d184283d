//! What one table holds and, where it was served, how it went. Latencies here are those of the requests
//! that succeeded, with the failures counted beside them; warm-up rows count for nothing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::audit::Audit;
use super::metric::Metric;
use super::profile::{self, Point, Profile};
use super::report::Side;
use super::spread::Spread;
use super::witness::Witness;
use crate::trace::{Manifest, Name, Outcome, Row, Table, prefix};
use crate::units;

#[derive(Clone, Debug, Default, Serialize)]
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
pub fn served_seconds<'a>(rows: impl Iterator<Item = &'a Row>) -> Option<f64> {
    let (start, end) = rows.filter(|row| row.scored()).fold((i64::MAX, None), |(start, end), row| {
        (start.min(row.arrival.0), end.max(row.e2e_us.map(|us| row.arrival.0 + us)))
    });
    Some((end? - start) as f64 / 1e6).filter(|seconds| *seconds > 0.0)
}

pub fn by_class<'a>(rows: impl Iterator<Item = &'a Row>) -> BTreeMap<Name, Vec<&'a Row>> {
    let mut classes: foldhash::HashMap<&str, Vec<&Row>> = Default::default();
    rows.for_each(|row| classes.entry(&row.class).or_default().push(row));
    classes.into_values().map(|rows| (rows[0].class.clone(), rows)).collect()
}

/// What one pass over some rows collects. Rows are large, so a pass for each figure would cost far more.
#[derive(Default)]
struct Samples {
    input_tokens: Vec<u32>,
    output_tokens: Vec<u32>,
    latencies_ms: [Vec<f64>; Metric::PAIRED.len()],
    gaps_us: Vec<u32>,
    waits_us: Vec<f64>,
    /// Of the successful rows: their number, and their prompt and output tokens.
    served: [u64; 3],
    scored: usize,
}

impl Samples {
    fn add(&mut self, row: &Row) {
        self.input_tokens.extend(row.input_tokens);
        self.output_tokens.extend(row.output_tokens);
        self.waits_us.extend(row.wait_us.map(|us| us as f64));
        self.scored += usize::from(row.scored());
        if row.succeeded() {
            self.latencies_ms
                .iter_mut()
                .zip(Metric::PAIRED)
                .for_each(|(values, metric)| values.extend(metric.of(row)));
            self.gaps_us.extend(&row.gaps_us);
            let amounts =
                [Some(1), row.input_tokens, row.output_tokens].map(|amount| u64::from(amount.unwrap_or(0)));
            self.served.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += amount);
        }
    }
}

impl ClassSummary {
    fn of<'a>(class: Name, rows: impl Iterator<Item = &'a Row>, seconds: Option<f64>) -> Self {
        let (mut summary, mut samples) = (Self { class, ..Self::default() }, Samples::default());
        let rows = rows.inspect(|row| {
            summary.count(row);
            samples.add(row);
        });
        let cached_share = cached_share(rows, |row| row.cached_tokens);
        for (metric, values) in Metric::PAIRED.into_iter().zip(samples.latencies_ms) {
            if let Some((spread, tail)) = Spread::with_tail(values) {
                summary.latency_ms.insert(metric, spread);
                summary.tails.insert(metric, tail);
            }
        }
        summary.latency_ms.extend(Spread::of(samples.gaps_us, 1e3).map(|spread| (Metric::Itl, spread)));
        let [requests_per_second, input_tokens_per_second, output_tokens_per_second] =
            samples.served.map(|amount| Some(amount as f64 / seconds?));
        let waits_us = Some(samples.waits_us).filter(|waits| waits.iter().any(|us| *us > 0.0));
        Self {
            error_rate: (samples.scored > 0)
                .then(|| units::share(summary.failures.values().sum::<usize>(), samples.scored)),
            input_tokens: Spread::of(samples.input_tokens, 1.0),
            output_tokens: Spread::of(samples.output_tokens, 1.0),
            cached_share,
            requests_per_second,
            input_tokens_per_second,
            output_tokens_per_second,
            wait_ms: waits_us.and_then(|waits| Spread::of(waits, 1e3)),
            ..summary
        }
    }

    fn count(&mut self, row: &Row) {
        self.requests += 1;
        self.total_input_tokens += u64::from(row.input_tokens.unwrap_or(0));
        self.total_output_tokens += u64::from(row.output_tokens.unwrap_or(0));
        match row.outcome {
            None => {}
            Some(Outcome::Ok) => self.ok += 1,
            Some(Outcome::Cancelled) => self.cancelled += 1,
            Some(Outcome::Skipped) => self.skipped += 1,
            Some(failure) => *self.failures.entry(failure).or_default() += 1,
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
        let (measured, seconds) = (|| all.iter().filter(|row| !row.warmup), served_seconds(all.iter()));
        let total = ClassSummary::of("all".into(), measured(), seconds);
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
            warmup_rows: all.len() - total.requests,
            first_arrival: units::timestamp(first),
            duration_s,
            mean_rate: (duration_s > 0.0).then(|| all.len() as f64 / duration_s),
            peak_rate: profile::most_within(all.iter().map(|row| row.arrival.0), 1_000_000),
            ideal_prefix_reuse: all.iter().any(|row| !row.prefix_hashes.is_empty()).then(reuse),
            total,
            classes: by_class(measured())
                .into_iter()
                .map(|(class, rows)| ClassSummary::of(class, rows.into_iter(), seconds))
                .collect(),
            audit: table.is_run().then(|| Audit::of(table)),
            server: Witness::of(table),
            manifest: table.manifest.clone(),
            profile: Profile::of(all),
        }
    }
}
