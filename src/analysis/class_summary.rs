//! The figures of each class and of all together, from one pass over the rows. Rows are large, so a pass
//! for each figure would cost far more.

use std::collections::BTreeMap;

use serde::Serialize;

use super::failures::Failures;
use super::metric::Metric;
use super::profile::Point;
use super::spread::Spread;
use super::trust::TOLERATED_SHARE;
use crate::trace::{Name, Outcome, Row, Word};
use crate::units::share;

#[derive(Clone, Debug, Serialize)]
pub struct ClassSummary {
    pub class: Name,
    pub requests: usize,
    pub ok: usize,
    pub cancelled: usize,
    pub skipped: usize,
    pub failures: BTreeMap<Outcome, usize>,
    /// The HTTP errors among them.
    pub failures_by_status: BTreeMap<u16, usize>,
    #[serde(skip)]
    pub failed: Failures,
    pub error_rate: Option<f64>,
    pub input_tokens: Option<Spread>,
    pub output_tokens: Option<Spread>,
    pub total_input_tokens: u64,
    pub total_output_tokens: u64,
    /// Of the prompt tokens of the requests for which the server reported a cached count.
    pub cached_share: Option<f64>,
    /// Successful requests and their tokens, over the time in which the table was served.
    pub requests_per_second: Option<f64>,
    pub input_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: Option<f64>,
    pub latency_ms: BTreeMap<Metric, Spread>,
    /// How long turns were postponed by their parents.
    pub wait_ms: Option<Spread>,
    #[serde(skip)]
    pub tails: BTreeMap<Metric, Vec<Point>>,
}

#[derive(Default)]
struct Samples {
    requests: usize,
    /// By the outcome's place in its enum.
    outcomes: [usize; Outcome::ALL.len()],
    scored: usize,
    failed: Failures,
    input_tokens: Vec<u32>,
    output_tokens: Vec<u32>,
    latencies_ms: [Vec<f64>; Metric::PAIRED.len()],
    gaps_us: Vec<u32>,
    waits_us: Vec<f64>,
    /// Of the successful rows: their number, their prompt and output tokens, and where the server told
    /// of its cache, the cached tokens and the prompt's.
    served: [u64; 5],
}

impl Samples {
    fn add(&mut self, row: &Row) {
        self.requests += 1;
        row.outcome.inspect(|outcome| self.outcomes[*outcome as usize] += 1);
        self.scored += usize::from(row.scored());
        self.failed.add(row);
        self.input_tokens.extend(row.input_tokens);
        self.output_tokens.extend(row.output_tokens);
        self.waits_us.extend(row.wait_us.map(|us| us as f64));
        if row.succeeded() {
            self.latencies_ms
                .iter_mut()
                .zip(Metric::PAIRED)
                .for_each(|(values, metric)| values.extend(metric.of(row)));
            self.gaps_us.extend(&row.gaps_us);
            let (cached, cacheable) = row.possible_cached_tokens().zip(row.input_tokens).unzip();
            let amounts = [Some(1), row.input_tokens, row.output_tokens, cached, cacheable];
            self.served
                .iter_mut()
                .zip(amounts)
                .for_each(|(sum, amount)| *sum += u64::from(amount.unwrap_or(0)));
        }
    }

    fn summary(self, class: Name, seconds: Option<f64>) -> ClassSummary {
        let (mut latency_ms, mut tails) = (BTreeMap::new(), BTreeMap::new());
        for (metric, values) in Metric::PAIRED.into_iter().zip(self.latencies_ms) {
            if let Some((spread, tail)) = Spread::with_tail(values) {
                latency_ms.insert(metric, spread);
                tails.insert(metric, tail);
            }
        }
        latency_ms.extend(Spread::of(self.gaps_us, 1e3).map(|spread| (Metric::Itl, spread)));
        let counts = Outcome::ALL.iter().copied().zip(self.outcomes);
        let failures: BTreeMap<_, _> =
            counts.filter(|(kind, count)| kind.is_failure() && *count > 0).collect();
        let has_outcomes = share(self.outcomes.iter().sum::<usize>(), self.requests) >= 1.0 - TOLERATED_SHARE;
        let [served, input, output, cached, cacheable] = self.served;
        let (sum, per_second) = (
            |tokens: &[u32]| tokens.iter().copied().map(u64::from).sum(),
            |amount: u64| Some(amount as f64 / seconds?),
        );
        let waits_us = Some(self.waits_us).filter(|waits| waits.iter().any(|us| *us > 0.0));
        ClassSummary {
            class,
            requests: self.requests,
            ok: self.outcomes[Outcome::Ok as usize],
            cancelled: self.outcomes[Outcome::Cancelled as usize],
            skipped: self.outcomes[Outcome::Skipped as usize],
            error_rate: (self.scored > 0 && has_outcomes)
                .then(|| share(failures.values().sum::<usize>(), self.scored)),
            failures,
            failures_by_status: self.failed.by_status(),
            failed: self.failed,
            total_input_tokens: sum(&self.input_tokens),
            total_output_tokens: sum(&self.output_tokens),
            input_tokens: Spread::of(self.input_tokens, 1.0),
            output_tokens: Spread::of(self.output_tokens, 1.0),
            cached_share: (cacheable > 0).then(|| share(cached, cacheable)),
            requests_per_second: per_second(served),
            input_tokens_per_second: per_second(input),
            output_tokens_per_second: per_second(output),
            latency_ms,
            wait_ms: waits_us.and_then(|waits| Spread::of(waits, 1e3)),
            tails,
        }
    }
}

/// The total, and the classes by name. Rates are over `seconds`.
pub fn summarise(rows: &[Row], seconds: Option<f64>) -> (ClassSummary, Vec<ClassSummary>) {
    let (mut total, mut classes) = (Samples::default(), foldhash::HashMap::<&Name, Samples>::default());
    for row in rows.iter().filter(|row| !row.warmup) {
        total.add(row);
        classes.entry(&row.class).or_default().add(row);
    }
    let classes = BTreeMap::from_iter(classes).into_iter();
    (
        total.summary("all".into(), seconds),
        classes.map(|(class, samples)| samples.summary(class.clone(), seconds)).collect(),
    )
}
