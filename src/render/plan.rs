//! The tables and charts of a model, a prediction and a plan.

use std::collections::{BTreeMap, BTreeSet};

use super::chart::{Axis, Chart, Guide, Line, Scale, Series};
use super::grid::{Entry, Grid, Tone, left, right};
use crate::analysis::capacity::{Agreement, CurvePoint, Plan};
use crate::analysis::{Point, Prediction};
use crate::fit::ServerModel;
use crate::units::{count, counted, latency, percent, quantity};

const MAX_CHARTS: usize = 24;

fn with_interval(ms: Option<f64>, interval_ms: Option<[f64; 2]>) -> Entry {
    match ms.zip(interval_ms) {
        Some((ms, [low, high])) => {
            format!("{} ({}–{})", latency(ms), latency(low), latency(high)).into()
        }
        None => Entry::toned("no prediction", Tone::Warning),
    }
}

pub fn predictions(predictions: &[Prediction]) -> Grid {
    let rows = predictions
        .chunk_by(|a, b| (&a.class, a.metric) == (&b.class, b.metric))
        .map(|quantiles| {
            let shown = quantiles
                .iter()
                .filter(|prediction| prediction.quantile != 0.9);
            let figures =
                shown.map(|prediction| with_interval(prediction.ms, prediction.interval_ms));
            [
                (&quantiles[0].class).into(),
                quantiles[0].metric.label().into(),
            ]
            .into_iter()
            .chain(figures)
            .collect()
        });
    Grid::new(
        [
            left("class"),
            left("predicted"),
            right("p50 (90% interval)"),
            right("p95"),
            right("p99"),
        ],
        rows,
    )
}

/// The server's limits, each with whether the server published it.
fn model_limits(model: &ServerModel) -> String {
    let limit = |field: &str, value: Option<u64>, unit: &str| {
        let source = if model.published.iter().any(|name| name == field) {
            "published"
        } else {
            "inferred"
        };
        value.map_or(format!("no limit on {unit} was met"), |value| {
            format!("{} {unit} ({source})", count(value))
        })
    };
    let limits = &model.limits;
    [
        limit(
            "max_running",
            limits.max_running.map(u64::from),
            "running requests",
        ),
        limit(
            "batch_tokens",
            Some(limits.batch_tokens.into()),
            "tokens a step",
        ),
        limit("kv_tokens", limits.kv_tokens, "KV tokens"),
    ]
    .join("; ")
}

fn model_cache(model: &ServerModel) -> String {
    if !model.seen.shared_prefixes {
        return "no run shared a prefix, so it is assumed to work".into();
    }
    match model.limits.prefix_cache_tokens {
        Some(0) => "off".into(),
        Some(tokens) => format!("about {} tokens", count(tokens)),
        None if model.limits.host_cache_tokens > 0 => format!(
            "on, and it spills at least {} tokens to the host",
            count(model.limits.host_cache_tokens)
        ),
        None => "on".into(),
    }
}

pub fn model(model: &ServerModel) -> Vec<(&'static str, String)> {
    let ServerModel {
        costs,
        held_out_error: error,
        seen,
        ..
    } = model;
    let errors = [
        ("TTFT", Some(error.ttft)),
        ("TPOT", error.tpot),
        ("stalls", error.stall),
        ("cached share", error.cached_share),
    ];
    let errors: Vec<String> = errors
        .iter()
        .filter_map(|(name, error)| Some(format!("{name} {}", percent((*error)?))))
        .collect();
    let range = |[least, most]: [u32; 2]| format!("{} to {}", count(least), count(most));
    vec![
        (
            "step",
            format!(
                "{}, {} more for each request, and {} for 1,000 prompt tokens",
                latency(costs.step_ms),
                latency(costs.per_request_ms),
                latency(costs.per_1000_prefill_tokens_ms)
            ),
        ),
        (
            "delay",
            latency(costs.delay_ms + costs.random_delay_ms + costs.front_end_ms),
        ),
        ("scheduler", model_scheduler(model)),
        ("limits", model_limits(model)),
        ("cache", model_cache(model)),
        (
            "error",
            format!(
                "{}, on {} that were held out",
                errors.join(", "),
                counted(error.requests, "request")
            ),
        ),
        (
            "seen",
            format!(
                "{} in {}: {} running, prompts of {} tokens, replies of {}",
                counted(seen.requests, "request"),
                counted(seen.runs, "run"),
                range(seen.running_requests),
                range(seen.prompt_tokens),
                range(seen.output_tokens)
            ),
        ),
    ]
}

/// Each run that a model was fitted to: its measured p95s, and the model's.
pub fn fitted_runs(model: &ServerModel) -> Grid {
    let both = |ms: Option<[f64; 2]>| {
        Entry::or_dash(ms, |[real, model]| {
            format!("{} / {}", latency(real), latency(model))
        })
    };
    let rows = model.runs.iter().map(|run| {
        vec![
            run.name.rsplit('/').next().unwrap_or_default().into(),
            count(run.requests).into(),
            count(run.running).into(),
            both(run.ttft_ms),
            both(run.tpot_ms),
            both(run.stall_ms),
        ]
    });
    let columns = [
        left("p95, measured / modelled"),
        right("requests"),
        right("running"),
        right("TTFT"),
        right("TPOT"),
        right("worst stall"),
    ];
    Grid::new(columns, rows)
}

fn model_scheduler(model: &ServerModel) -> String {
    let scheduler = &model.scheduler;
    let mut words = vec![if model.measured_on.is_split() {
        let transfer = latency(model.costs.transfer_per_1000_tokens_ms);
        format!("separate replicas prefill and decode, with {transfer} to move 1,000 tokens")
    } else if scheduler.prefills_first {
        "prefills before it decodes".into()
    } else {
        "prefills and decodes in one step".into()
    }];
    if scheduler.ranks > 1 {
        let in_step = if scheduler.ranks_in_step {
            " in step"
        } else {
            ""
        };
        let chosen = if scheduler.ranks_by_load {
            "by load"
        } else {
            "in turn"
        };
        words.push(format!(
            "{} ranks a replica{in_step}, chosen {chosen}",
            scheduler.ranks
        ));
    }
    if model.measured_on.replicas > 1 {
        words.push(format!(
            "measured on {} replicas at once",
            model.measured_on.replicas
        ));
    }
    words.extend(
        scheduler
            .queue_order
            .map(|order| format!("queue order: {order}")),
    );
    words.join("; ")
}

pub fn traffic(plan: &Plan) -> String {
    let [from, to] = &plan.peak_times;
    let trace = &plan.configuration.subject.trace;
    let mut peak = format!("the busiest part of {trace}, from {from} to {to}");
    if plan.load != 1.0 {
        peak += &format!(", times {}", plan.load);
    }
    if let Some(sizing) = &plan.configuration.sizing {
        peak += &format!(": {} requests a second", quantity(sizing.peak_rate));
        if sizing.headroom > 0.0 {
            peak += &format!(", and {} more as headroom", percent(sizing.headroom));
        }
    }
    peak
}

pub fn facts(plan: &Plan) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    if let Some(costs) = super::capacity::costs(&plan.configuration) {
        lines.push(("cost", costs));
    }
    let mut hourly: Vec<u32> = plan.hours.iter().filter_map(|hour| hour.replicas).collect();
    hourly.sort_unstable();
    if let [least, .., most] = hourly[..] {
        let mean = f64::from(hourly.iter().sum::<u32>()) / hourly.len() as f64;
        lines.push((
            "by hour",
            format!(
                "{least} to {most} replicas before spares, {} on average",
                quantity(mean)
            ),
        ));
    }

    lines
}

pub const FLEETS_NOTE: &str = "These are best guesses, without spares, and with the cached share in brackets. A plan takes more \
                               replicas where the model's error could turn that into a miss. \
                               Choose the router with --router.";

/// A row for each size of fleet, and a column for each router.
pub fn fleets(curves: &[CurvePoint]) -> Grid {
    let routers = BTreeSet::from_iter(curves.iter().map(|point| point.router.as_str()));
    let mut sizes: BTreeMap<(u32, u32), BTreeMap<&str, &CurvePoint>> = BTreeMap::new();
    for point in curves {
        let size = (point.prefill_replicas, point.replicas);
        sizes.entry(size).or_default().insert(&point.router, point);
    }
    let entry = |point: &&CurvePoint| {
        let cached = point
            .cached_share
            .filter(|share| *share > 0.0)
            .map(|share| format!(" ({:.0}%)", 100.0 * share));
        let (word, tone) = if point.meets_slos {
            ("meets SLOs", Tone::Good)
        } else {
            ("misses", Tone::Bad)
        };
        Entry::toned(format!("{word}{}", cached.unwrap_or_default()), tone)
    };
    let rows = sizes.iter().map(|((prefill, replicas), points)| {
        let size = match prefill {
            0 => count(*replicas),
            _ => format!("{prefill} + {replicas}"),
        };
        let of_router = |router: &&str| points.get(router).map_or("".into(), entry);
        [size.into()]
            .into_iter()
            .chain(routers.iter().map(of_router))
            .collect()
    });
    let is_split = curves.iter().any(|point| point.prefill_replicas > 0);
    let first = right(if is_split {
        "prefill + decode"
    } else {
        "replicas"
    });
    Grid::new(
        [first]
            .into_iter()
            .chain(routers.iter().map(|router| left(*router))),
        rows,
    )
}

pub fn confirmations(plan: &Plan) -> Grid {
    let rows = plan.confirmations.iter().map(|confirmation| {
        let tone = if confirmation.agreement() == Agreement::Agrees {
            Tone::Plain
        } else {
            Tone::Warning
        };
        vec![
            (&confirmation.class).into(),
            format!("{} p95", confirmation.metric.label()).into(),
            Entry::toned(latency(confirmation.measured_ms), tone),
            with_interval(confirmation.predicted_ms, confirmation.interval_ms),
        ]
    });
    Grid::new(
        [
            left("class"),
            left("on one real replica"),
            right("measured"),
            right("predicted"),
        ],
        rows,
    )
}

/// `curves` are those of one model. A split fleet has two sizes, and so no such chart.
pub fn tails(plan: &Plan, curves: &[CurvePoint]) -> Vec<Chart> {
    let first = curves.first().filter(|point| point.prefill_replicas == 0);
    let results = first.into_iter().flat_map(|point| &point.slos);
    let charts = results.take(MAX_CHARTS).filter_map(|shown_result| {
        let metric = shown_result.slo.metric()?;
        let quantile = 1.0 - shown_result.slo.allowed_misses()?;
        let of_router = |points: &[CurvePoint]| {
            let point = |point: &CurvePoint| {
                let result = point.slos.iter().find(|result| {
                    (&result.slo, &result.class) == (&shown_result.slo, &shown_result.class)
                })?;
                Some(Point {
                    x: point.replicas.into(),
                    y: result.value?,
                })
            };
            Series::named(&points[0].router, points.iter().filter_map(point).collect())
        };
        let mut series: Vec<Series> = curves
            .chunk_by(|a, b| a.router == b.router)
            .map(of_router)
            .collect();
        let measured = plan.confirmations.iter().filter(|confirmation| {
            confirmation.class == shown_result.class
                && confirmation.metric == metric
                && (confirmation.quantile - quantile).abs() < 1e-9
        });
        series.push(Series::named(
            "measured",
            measured
                .map(|confirmation| Point {
                    x: confirmation.replicas.into(),
                    y: confirmation.measured_ms,
                })
                .collect(),
        ));
        let title = format!(
            "{} · {} p{}",
            shown_result.class,
            metric.label(),
            (quantile * 1e3).round() / 10.0
        );
        let y = Axis::new(&format!("{} (ms)", metric.label()), Scale::Logarithmic);
        let guides = vec![Guide::new(
            Line::Limit,
            &shown_result.slo.to_string(),
            shown_result.limit,
        )];
        Some(Chart {
            guides,
            ..Chart::new(&title, Axis::new("replicas", Scale::Whole), y, series)
        })
    });
    charts.collect()
}

pub fn hours(plan: &Plan) -> Vec<Chart> {
    let points = plan.hours.iter().zip(0u32..).filter_map(|(hour, index)| {
        Some(Point {
            x: index.into(),
            y: hour.replicas?.into(),
        })
    });
    let x = Axis::new("hours with traffic, from the first", Scale::Whole);
    let chart = Chart::new(
        "Replicas, before spares",
        x,
        Axis::new("replicas", Scale::Linear),
        vec![Series::named("", points.collect())],
    );
    if plan.hours.len() > 1 {
        vec![chart]
    } else {
        Vec::new()
    }
}
