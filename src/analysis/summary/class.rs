//! The figures of each class and of all together. Quantiles are found for one column at a time, so
//! that memory holds one number for each row.

use std::collections::BTreeMap;

use serde::Serialize;

use super::tasks::{TaskSummary, TurnFigures};
use crate::analysis::failures::Failures;
use crate::analysis::metric::Metric;
use crate::analysis::policy::TOLERATED_SHARE;
use crate::analysis::sample::Sample;
use crate::analysis::samples::{CachedShare, Samples, TokensPerStep, by_class};
use crate::analysis::stats::counted::Counted;
use crate::analysis::stats::distribution::Distribution;
use crate::analysis::tasks::TaskTotals;
use crate::keyword::Keyword;
use crate::trace::{Name, Outcome};
use crate::units::share;

#[derive(Clone, Debug, Default, Serialize)]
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
    pub input_tokens: Option<Distribution>,
    pub output_tokens: Option<Distribution>,
    pub total_input_tokens: u64,
    pub total_output_tokens: u64,
    /// Of the prompt tokens of the requests for which the server reported a cached count.
    pub cached_share: Option<f64>,
    /// Over 1 under speculative decoding. In a run on such a server it is at production's
    /// acceptance, as the latencies are.
    pub tokens_per_step: Option<f64>,
    /// Successful requests and their tokens, over the time in which the table was served.
    pub requests_per_second: Option<f64>,
    pub input_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: Option<f64>,
    pub latency_ms: BTreeMap<Metric, Distribution>,
    /// How long turns were postponed by their parents.
    pub wait_ms: Option<Distribution>,
    /// Only where a task has more than one request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<TaskSummary>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cached_by_turn: Vec<TurnFigures>,
}

#[derive(Default)]
struct Counts {
    requests: usize,
    /// Indexed by `Outcome`.
    outcomes: [usize; Outcome::ALL.len()],
    scored: usize,
    failed: Failures,
    input_tokens: u64,
    output_tokens: u64,
    served: u64,
    served_input_tokens: u64,
    served_output_tokens: u64,
    cached: CachedShare,
    per_step: TokensPerStep,
    has_waits: bool,
}

impl Counts {
    fn add(&mut self, row: &Sample) {
        let input = u64::from(row.input_tokens.unwrap_or(0));
        let output = u64::from(row.output_tokens.unwrap_or(0));
        self.requests += 1;
        if let Some(outcome) = row.outcome {
            self.outcomes[outcome as usize] += 1;
        }
        self.scored += usize::from(row.scored);
        self.failed.add(row, 1);
        self.input_tokens += input;
        self.output_tokens += output;
        self.cached.add(row, row.cached_tokens);
        self.per_step.add(row);
        self.has_waits |= row.postponed_us() > Some(0);
        if row.succeeded {
            self.served += 1;
            self.served_input_tokens += input;
            self.served_output_tokens += output;
        }
    }

    /// All but the distributions.
    fn summary(&self, class: Name, seconds: Option<f64>) -> ClassSummary {
        let outcomes = Outcome::ALL.iter().copied().zip(self.outcomes);
        let has_outcomes =
            share(self.outcomes.iter().sum::<usize>(), self.requests) >= 1.0 - TOLERATED_SHARE;
        let per_second = |amount: u64| Some(amount as f64 / seconds?);
        ClassSummary {
            class,
            requests: self.requests,
            ok: self.outcomes[Outcome::Ok as usize],
            cancelled: self.outcomes[Outcome::Cancelled as usize],
            skipped: self.outcomes[Outcome::Skipped as usize],
            error_rate: (self.scored > 0 && has_outcomes)
                .then(|| share(self.failed.total(), self.scored)),
            failures: outcomes
                .filter(|(outcome, count)| outcome.is_failure() && *count > 0)
                .collect(),
            failures_by_status: self.failed.by_status(),
            failed: self.failed.clone(),
            total_input_tokens: self.input_tokens,
            total_output_tokens: self.output_tokens,
            cached_share: self.cached.share(),
            tokens_per_step: self.per_step.mean(),
            requests_per_second: per_second(self.served),
            input_tokens_per_second: per_second(self.served_input_tokens),
            output_tokens_per_second: per_second(self.served_output_tokens),
            ..ClassSummary::default()
        }
    }
}

/// One for each class by name, and then one for all. Every value is divided by `unit`.
fn distributions(
    rows: &Samples,
    unit: f64,
    value: impl Fn(&Sample) -> Option<f64>,
) -> Vec<Option<Distribution>> {
    let mut sum = 0.0;
    let classes = by_class(
        rows.iter().filter(|row| !row.warmup),
        |values: &mut Vec<f64>, row| {
            values.extend(value(row).inspect(|value| sum += value));
        },
    );
    let mut distributions = Vec::new();
    let mut all = Vec::new();
    for mut values in classes.into_values() {
        distributions.push(Distribution::of(&mut values, unit));
        if all.is_empty() {
            all = values
        } else {
            all.append(&mut values)
        }
    }
    distributions.push(match distributions.as_slice() {
        [only] => only.clone(),
        _ => Distribution::with_sum(sum, &mut all, unit),
    });
    distributions
}

/// The total, and the classes by name. Rates are over `seconds`.
pub fn summarise(rows: &Samples, seconds: Option<f64>) -> (ClassSummary, Vec<ClassSummary>) {
    let mut total = Counts::default();
    let mut counts = Vec::from_iter(by_class(
        rows.iter().filter(|row| !row.warmup),
        |class: &mut Counts, row| {
            class.add(row);
            total.add(row);
        },
    ));
    let has_waits = total.has_waits;
    counts.push(("all".into(), total));
    let mut summaries: Vec<_> = counts
        .iter()
        .map(|(class, counts)| counts.summary(class.clone(), seconds))
        .collect();

    let inputs = distributions(rows, 1.0, |row| row.input_tokens.map(f64::from));
    let outputs = distributions(rows, 1.0, |row| row.output_tokens.map(f64::from));
    for (summary, (input, output)) in summaries.iter_mut().zip(inputs.into_iter().zip(outputs)) {
        summary.input_tokens = input;
        summary.output_tokens = output;
    }
    let has_tasks = rows
        .tasks
        .classes
        .values()
        .any(|totals| totals.has_long_tasks);
    for metric in Metric::PAIRED
        .into_iter()
        .filter(|metric| *metric != Metric::Task || has_tasks)
    {
        let value = |row: &Sample| {
            let value = metric.of(row)?;
            (metric != Metric::Task || rows.tasks.matter_in(&row.class)).then_some(value)
        };
        for (summary, distribution) in summaries.iter_mut().zip(distributions(rows, 1.0, value)) {
            summary
                .latency_ms
                .extend(distribution.map(|distribution| (metric, distribution)));
        }
    }
    if has_waits {
        let waits = distributions(rows, 1e3, |row| row.postponed_us().map(|us| us as f64));
        for ((summary, distribution), (_, counts)) in summaries.iter_mut().zip(waits).zip(&counts) {
            if counts.has_waits {
                summary.wait_ms = distribution;
            }
        }
    }

    let add_gaps = |summary: &mut ClassSummary, gaps_us: &Counted| {
        summary.latency_ms.extend(
            Distribution::of_counted(gaps_us, 1e3).map(|distribution| (Metric::Itl, distribution)),
        );
    };
    let mut total = summaries.pop().unwrap_or_default();
    add_gaps(
        &mut total,
        &rows.gaps_us.values().flat_map(Counted::counts).collect(),
    );
    for summary in &mut summaries {
        if let Some(gaps_us) = rows.gaps_us.get(&summary.class) {
            add_gaps(summary, gaps_us);
        }
    }
    add_tasks(rows, &mut total, &mut summaries);
    (total, summaries)
}

/// The total's tasks are those of the classes that have any.
fn add_tasks(rows: &Samples, total: &mut ClassSummary, classes: &mut [ClassSummary]) {
    let mut all = TaskTotals::default();
    let mut with_tasks = TaskTotals::default();
    for summary in classes {
        let Some(totals) = rows.tasks.classes.get(&summary.class) else {
            continue;
        };
        summary.tasks = TaskSummary::of(totals);
        summary.cached_by_turn = TurnFigures::of(totals);
        all.merge(totals);
        if totals.has_long_tasks {
            with_tasks.merge(totals);
        }
    }
    total.tasks = TaskSummary::of(&with_tasks);
    total.cached_by_turn = TurnFigures::of(&all);
}
