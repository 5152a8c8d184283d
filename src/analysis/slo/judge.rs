//! Holds the requests of some runs to their SLOs.

use std::collections::BTreeMap;

use super::objective::{Objective, Slo};
use super::result::{Goodput, SloFigure, SloReason, SloResult, SloStatus};
use crate::analysis::failures::Failures;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{MINOR_SHARE, SLO_FALSE_ALARMS};
use crate::analysis::sample::Sample;
use crate::analysis::samples::{Measured, by_class};
use crate::analysis::stats::counted::Counted;
use crate::analysis::stats::quantile::{self, binomial_tail};
use crate::analysis::summary::throughput::served_seconds;
use crate::trace::Name;
use crate::units::share;

/// The scored requests of a class.
#[derive(Default)]
struct Counts {
    requests: usize,
    failures: Failures,
    output_tokens: f64,
    /// Those that met the limit of every latency objective.
    good: usize,
}

impl Counts {
    fn merge(&mut self, other: &Self) {
        self.requests += other.requests;
        other
            .failures
            .0
            .iter()
            .for_each(|(kind, requests)| *self.failures.0.entry(*kind).or_default() += requests);
        self.output_tokens += other.output_tokens;
        self.good += other.good;
    }
}

/// One metric of a class.
#[derive(Default)]
struct Latencies {
    /// A failure is infinitely slow. For ITL there are only those, since gaps are counted apart.
    values: Vec<f64>,
    has_a_value: bool,
    /// Successes without a first token, though others had one.
    blank: usize,
    /// Other successes that lack the metric.
    hidden: usize,
    /// Clients that left without any output after waiting past the limit.
    gave_up: usize,
}

impl Latencies {
    fn merge(&mut self, mut other: Self) {
        self.values.append(&mut other.values);
        self.has_a_value |= other.has_a_value;
        self.blank += other.blank;
        self.hidden += other.hidden;
        self.gave_up += other.gave_up;
    }
    /// How many requests the metric speaks of, or how many tasks, and how many of those failed.
    fn population(&self, metric: Metric, counts: &Counts) -> (usize, usize) {
        match metric {
            Metric::Task => (
                self.values.len() + self.hidden,
                self.values.iter().filter(|ms| ms.is_infinite()).count(),
            ),
            _ => (counts.requests, counts.failures.total()),
        }
    }
}

/// The classes that an SLO judges as one.
#[derive(Default)]
struct Group<'a> {
    classes: Vec<&'a Name>,
    counts: Counts,
    latencies: Latencies,
}

/// Judges the requests of all `runs` together.
pub fn judge(slos: &[Slo], runs: &[Measured]) -> (Vec<SloResult>, Vec<Goodput>) {
    if slos.is_empty() {
        return Default::default();
    }
    let mut all = Counts::default();
    let classes = by_class(
        runs.iter()
            .flat_map(|run| run.rows.iter())
            .filter(|row| row.scored),
        |class: &mut Counts, row| {
            let is_good = row.succeeded && slos.iter().all(|slo| is_within_limit(slo, row));
            for counts in [class, &mut all] {
                counts.requests += 1;
                counts.failures.add(row, 1);
                if row.succeeded {
                    counts.output_tokens += f64::from(row.output_tokens.unwrap_or(0));
                }
                counts.good += usize::from(is_good);
            }
        },
    );
    let seconds: f64 = runs.iter().filter_map(served_seconds).sum();
    let mut results = Vec::new();
    for slo in slos {
        let mut of_slo = judge_one(slo, runs, &classes, seconds);
        let is_unknown = |result: &SloResult| result.status == SloStatus::Unknown;
        let unknown: usize = of_slo
            .iter()
            .filter(|result| is_unknown(result))
            .map(|result| result.requests)
            .sum();
        let too_much_unknown = share(
            unknown,
            of_slo.iter().map(|result| result.requests).sum::<usize>(),
        ) > MINOR_SHARE;
        for result in of_slo.iter_mut().filter(|result| is_unknown(result)) {
            result.blocks_pass = too_much_unknown || result.attainment < Some(1.0);
        }
        results.extend(if of_slo.is_empty() {
            vec![unmeasured(slo)]
        } else {
            of_slo
        });
    }
    if seconds <= 0.0 {
        return (results, Vec::new());
    }
    let goodput = classes
        .into_iter()
        .chain([("all".into(), all)])
        .map(|(class, counts)| Goodput {
            class,
            attainment: share(counts.good, counts.requests),
            requests_per_second: counts.good as f64 / seconds,
        });
    (results, goodput.collect())
}

fn is_within_limit(slo: &Slo, row: &Sample) -> bool {
    match slo.objective {
        Objective::Latency { metric, ms, .. } if slo.covers(&row.class) => match metric.of(row) {
            Some(value) => slo.within(value, ms),
            None if metric == Metric::Task => metric.ranking_failures(row).is_none(),
            None => metric != Metric::Ttft || !metric.applies_to(row),
        },
        _ => true,
    }
}

/// Leaves out a class to which the objective does not apply, as TTFT does not to embeddings.
fn judge_one(
    slo: &Slo,
    runs: &[Measured],
    classes: &BTreeMap<Name, Counts>,
    seconds: f64,
) -> Vec<SloResult> {
    if slo.metric().is_none() && seconds <= 0.0 {
        return Vec::new();
    }
    let mut latencies = match slo.objective {
        Objective::Latency { metric, ms, .. } => gather(slo, metric, ms, runs),
        _ => BTreeMap::new(),
    };
    let mut groups: BTreeMap<Name, Group> = BTreeMap::new();
    for (class, counts) in classes.iter().filter(|(class, _)| slo.covers(class)) {
        let group = groups
            .entry(slo.pooled_as().map_or(class.clone(), Name::from))
            .or_default();
        group.counts.merge(counts);
        group
            .latencies
            .merge(latencies.remove(class).unwrap_or_default());
        group.classes.push(class);
    }
    let judge_group = |(class, group): (Name, Group)| {
        let counts = &group.counts;
        let mut requests = counts.requests;
        let result = match slo.objective {
            Objective::Requests(limit) => judge_rate(
                slo,
                (counts.requests - counts.failures.total()) as f64,
                seconds,
                limit,
            ),
            Objective::OutputTokens(limit) => judge_rate(slo, counts.output_tokens, seconds, limit),
            Objective::Errors(limit) => judge_errors(slo, counts, limit),
            Objective::Latency {
                metric,
                quantile,
                ms,
            } => {
                let gaps_us = if metric == Metric::Itl {
                    pooled_gaps(runs, &group.classes)
                } else {
                    Counted::default()
                };
                let population = group.latencies.population(metric, counts);
                requests = population.0;
                judge_latency(
                    slo,
                    (quantile, ms),
                    population,
                    &counts.failures,
                    group.latencies,
                    &gaps_us,
                )?
            }
        };
        Some(SloResult {
            class,
            requests,
            ..result
        })
    };
    groups.into_iter().filter_map(judge_group).collect()
}

fn pooled_gaps(runs: &[Measured], classes: &[&Name]) -> Counted {
    runs.iter()
        .flat_map(|run| {
            classes
                .iter()
                .filter_map(|class| run.rows.gaps_us.get(*class))
        })
        .flat_map(Counted::counts)
        .collect()
}

/// The most that a metric of streams can have been for a reply that came whole.
fn most_if_streamed(metric: Metric, row: &Sample) -> Option<f64> {
    let whole_ms = Metric::E2e.of(row)?;
    match metric {
        Metric::Ttft | Metric::Stall => Some(whole_ms),
        Metric::Tpot => {
            Some(whole_ms / (f64::from(row.output_tokens? / row.sequences) - 1.0).max(1.0))
        }
        _ => None,
    }
}

fn gather(
    slo: &Slo,
    metric: Metric,
    limit_ms: f64,
    runs: &[Measured],
) -> BTreeMap<Name, Latencies> {
    let rows = runs
        .iter()
        .flat_map(|run| run.rows.iter())
        .filter(|row| !row.warmup && slo.covers(&row.class));
    let saw_streams = runs.iter().all(Measured::shows_its_streams);
    by_class(rows, |class: &mut Latencies, row| {
        // A log leaves the time of the first token empty where a reply did not stream.
        let came_whole = !row.stream || row.showed_nothing && !saw_streams;
        class.values.extend(metric.ranking_failures(row));
        if row.reason.is_none() && row.cancelled_before_output {
            let applies = metric == Metric::E2e || metric == Metric::Ttft && row.stream;
            class.gave_up += usize::from(
                applies
                    && row
                        .e2e_us
                        .is_some_and(|us| !slo.within(us as f64 / 1e3, limit_ms)),
            );
        }
        if !row.succeeded {
            return;
        }
        if metric == Metric::Itl && row.has_gaps || metric.of(row).is_some() {
            class.has_a_value = true;
        } else if slo.needs_streams() && came_whole && row.api.generates() {
            let within = most_if_streamed(metric, row).filter(|ms| slo.within(*ms, limit_ms));
            class.values.extend(within);
            class.has_a_value |= within.is_some();
            class.hidden += usize::from(within.is_none());
        } else if metric.applies_to(row) && metric == Metric::Ttft && row.showed_nothing {
            class.blank += 1;
        } else if metric.applies_to(row) {
            class.hidden += 1;
        }
    })
}

fn judge_rate(slo: &Slo, amount: f64, seconds: f64, limit: f64) -> SloResult {
    let value = amount / seconds.max(1e-6);
    let blank = unmeasured(slo);
    SloResult {
        status: if slo.within(limit, value) {
            SloStatus::Met
        } else {
            SloStatus::Missed
        },
        value: Some(value),
        reason: SloReason {
            figure: SloFigure::Rate {
                value,
                unit: blank.unit,
            },
            ..blank.reason.clone()
        },
        blocks_pass: false,
        ..blank
    }
}

fn judge_errors(
    slo: &Slo,
    Counts {
        requests, failures, ..
    }: &Counts,
    limit: f64,
) -> SloResult {
    let rate = share(failures.total(), *requests);
    let (status, requests_needed) =
        decide(slo.within(rate, limit), failures.total(), *requests, limit);
    let figure = SloFigure::Errors {
        rate,
        requests: *requests,
        failures: failures.clone(),
    };
    SloResult {
        status,
        value: Some(rate),
        attainment: Some(1.0 - rate),
        reason: SloReason {
            figure,
            requests_needed,
            counts: "request",
        },
        blocks_pass: false,
        ..unmeasured(slo)
    }
}

fn judge_latency(
    slo: &Slo,
    (q, limit_ms): (f64, f64),
    (requests, failed): (usize, usize),
    failures: &Failures,
    latencies: Latencies,
    gaps_us: &Counted,
) -> Option<SloResult> {
    let Latencies {
        mut values,
        has_a_value,
        blank,
        hidden,
        gave_up,
    } = latencies;
    if blank + hidden > 0 && !has_a_value {
        return Some(unmeasured(slo));
    }
    let never_came = blank + gave_up;
    values.extend(std::iter::repeat_n(f64::INFINITY, never_came));
    values.sort_unstable_by(f64::total_cmp);
    let gap_ms = |us: u32| f64::from(us) / 1e3;
    let measured = gaps_us.len() + values.len();
    let at_rank = |rank| {
        gaps_us
            .at_rank(rank)
            .map_or_else(|| values[rank - gaps_us.len()], gap_ms)
    };
    let within = gaps_us.count_while(|us| slo.within(gap_ms(us), limit_ms))
        + values.partition_point(|ms| slo.within(*ms, limit_ms));
    // Among thousands of gaps, or among requests that have no such value, failures would vanish.
    // So they are also counted by request.

    let allowed = 1.0 - q + 1e-9;
    let is_failing = share(failed, requests) > allowed;
    let value = quantile::at_rank(measured, q, at_rank).or(is_failing.then_some(f64::INFINITY))?;
    let (misses, among) = if is_failing {
        (failed, requests)
    } else {
        (measured - within, measured)
    };
    let (mut status, requests_needed) = decide(
        slo.within(value, limit_ms) && !is_failing,
        misses,
        among,
        1.0 - q,
    );
    let hidden_share = share(hidden, requests);
    let attainment = share(within, measured) * (1.0 - hidden_share);
    if status == SloStatus::Met && hidden > 0 && 1.0 - attainment > allowed {
        status = SloStatus::Unknown;
    }
    let value = (value.is_finite() && !is_failing).then_some(value);
    let failures = (never_came <= failed).then(|| failures.clone());
    Some(SloResult {
        status,
        value,
        attainment: Some(attainment),
        reason: SloReason {
            figure: SloFigure::Latency {
                ms: value,
                failures,
                attainment,
                hidden_share,
            },
            requests_needed,
            counts: counted_by(slo),
        },
        blocks_pass: false,
        ..unmeasured(slo)
    })
}

fn counted_by(slo: &Slo) -> &'static str {
    if slo.metric() == Some(Metric::Task) {
        "task"
    } else {
        "request"
    }
}

fn unmeasured(slo: &Slo) -> SloResult {
    let (limit, unit) = match slo.objective {
        Objective::Latency { ms, .. } => (ms, "ms"),
        Objective::Errors(limit) => (limit, "share"),
        Objective::Requests(limit) => (limit, "requests/s"),
        Objective::OutputTokens(limit) => (limit, "tokens/s"),
    };
    SloResult {
        slo: slo.clone(),
        class: slo.class.as_deref().unwrap_or("all").into(),
        status: SloStatus::Unknown,
        interval_ms: None,
        value: None,
        limit,
        unit,
        requests: 0,
        attainment: None,
        reason: SloReason {
            figure: SloFigure::Unmeasured,
            requests_needed: None,
            counts: counted_by(slo),
        },
        blocks_pass: true,
    }
}

/// An objective that allows a share of misses needs enough requests for one miss to be allowed.
/// With fewer, only misses that are too many to be chance decide it; else this also gives the
/// number needed.
fn decide(holds: bool, misses: usize, count: usize, allowed: f64) -> (SloStatus, Option<usize>) {
    let needed = if allowed > 0.0 {
        (1.0 / allowed).round() as usize
    } else {
        1
    };
    let has_enough = count >= needed;
    if holds && has_enough {
        (SloStatus::Met, None)
    } else if !holds && (has_enough || binomial_tail(misses, count, allowed) < SLO_FALSE_ALARMS) {
        (SloStatus::Missed, None)
    } else {
        (SloStatus::Unknown, Some(needed))
    }
}
