//! Which charts a report has, and the series in each.

use super::chart::{Axis, Chart, Scale, Series};
use crate::analysis::{LengthBucket, Metric, Point, Report, Side, Summary, Window};
use crate::trace::{Signal, Telemetry};

/// The charts show at most this many runs of each side. The tables count all runs.
const RUNS_A_SIDE: usize = 3;
/// Readings of the server are averaged down to this many points.
const MAX_READINGS: usize = 60;

fn chart(
    report: &Report,
    title: &str,
    x: &Axis,
    unit: &str,
    points: impl Fn(&Summary) -> Vec<Point>,
) -> Chart {
    let of_side = |side| {
        report
            .runs
            .iter()
            .filter(move |run| run.side == side)
            .take(RUNS_A_SIDE)
    };
    let runs = [None, Some(Side::Baseline), Some(Side::Candidate)]
        .into_iter()
        .flat_map(of_side);
    let series = runs.map(|run| Series::of(run.side, points(run))).collect();
    Chart::new(title, x.clone(), Axis::new(unit, Scale::Linear), series)
}

pub fn tails(report: &Report, class: &str) -> Vec<Chart> {
    let percentile = Axis::new("percentile of successful requests", Scale::Tail);
    let of = |metric: Metric| {
        let tail = |run: &Summary| {
            run.classes
                .iter()
                .find(|summary| *summary.class == *class)?
                .latency_ms
                .get(&metric)
                .map(|values| values.tail.clone())
        };
        let title = format!("{class} · {}", metric.label());
        let unit = format!("{} (ms)", metric.label());
        chart(report, &title, &percentile, &unit, |run| {
            tail(run).unwrap_or_default()
        })
    };
    [Metric::Ttft, Metric::Tpot, Metric::E2e, Metric::Task]
        .map(of)
        .into()
}

/// The axis of time, and the seconds in its unit.
fn time_axis(report: &Report) -> (Axis, f64) {
    let (unit, seconds) = match report
        .runs
        .iter()
        .map(|run| run.duration_s)
        .fold(0.0, f64::max)
    {
        ..300.0 => ("s", 1.0),
        ..18_000.0 => ("min", 60.0),
        _ => ("h", 3600.0),
    };
    (
        Axis::new(
            &format!("time since the first request ({unit})"),
            Scale::Linear,
        ),
        seconds,
    )
}

pub fn over_time(report: &Report) -> Vec<Chart> {
    let (time, seconds) = time_axis(report);
    let timeline = |title, unit, value: fn(&Window) -> Option<f64>| {
        chart(report, title, &time, unit, |run| {
            let windows = run.profile.timeline.iter();
            windows
                .filter_map(|window| {
                    Some(Point {
                        x: window.start_s / seconds,
                        y: value(window)?,
                    })
                })
                .collect()
        })
    };
    let mut charts = vec![
        timeline("Load", "requests a second", |window| {
            Some(window.requests_per_second)
        }),
        timeline("TTFT p95", "TTFT (ms)", |window| window.ttft_p95_ms),
        timeline("E2E p95", "E2E (ms)", |window| window.e2e_p95_ms),
    ];
    if report.runs.iter().any(|run| !run.total.failures.is_empty()) {
        charts.push(timeline("Failures", "failed requests", |window| {
            Some(window.failures as f64)
        }));
    }
    charts
}

/// A gauge's mean in each window of the run, or what a counter gained per second in it.
fn readings(telemetry: &Telemetry, signal: Signal) -> Vec<Point> {
    let points = telemetry.points(signal);
    let width = points.len().div_ceil(MAX_READINGS).max(1);
    if !signal.is_counter() {
        let mean = |points: &[(f64, f64)]| {
            points.iter().map(|(_, value)| value).sum::<f64>() / points.len() as f64
        };
        return points
            .chunks(width)
            .map(|points| Point {
                x: points[0].0,
                y: mean(points),
            })
            .collect();
    }
    let ends: Vec<_> = points.iter().step_by(width).collect();
    // Short intervals are dropped. The last reading follows the run's end at once, and over so
    // short a time one request looks like a spike.
    let mean_interval = ends.last().map_or(0.0, |last| last.0) / ends.len().max(1) as f64;
    let intervals = ends
        .windows(2)
        .filter(|two| two[1].0 - two[0].0 > mean_interval / 2.0);
    intervals
        .map(|two| Point {
            x: two[1].0,
            y: (two[1].1 - two[0].1) / (two[1].0 - two[0].0),
        })
        .collect()
}

pub fn server_over_time(report: &Report) -> Vec<Chart> {
    let (time, seconds) = time_axis(report);
    let charts = [
        (Signal::Running, "Running", "requests", 1.0),
        (Signal::Waiting, "Waiting", "requests", 1.0),
        (Signal::OutputTokens, "Output", "tokens a second", 1.0),
        (Signal::KvCacheUse, "KV cache use", "%", 100.0),
        (
            Signal::PrefixHits,
            "Prefix hits",
            "tokens or blocks a second",
            1.0,
        ),
        (Signal::Preemptions, "Preemptions", "requests a second", 1.0),
        (Signal::QueueSeconds, "Queue time", "seconds a second", 1.0),
        (
            Signal::PrefillSeconds,
            "Prefill time",
            "seconds a second",
            1.0,
        ),
        (Signal::GpuUse, "GPU use", "%", 100.0),
        (Signal::GpuMemoryMib, "GPU memory", "MiB", 1.0),
        (Signal::GpuPowerWatts, "GPU power", "W", 1.0),
    ];
    let points = |run: &Summary, signal, scale: f64| {
        let points = run
            .manifest
            .telemetry()
            .into_iter()
            .flat_map(|telemetry| readings(telemetry, signal));
        points
            .map(|point| Point {
                x: point.x / seconds,
                y: point.y * scale,
            })
            .collect()
    };
    charts
        .map(|(signal, title, unit, scale)| {
            chart(report, title, &time, unit, |run| points(run, signal, scale))
        })
        .into()
}

pub fn by_prompt_length(report: &Report) -> Vec<Chart> {
    let length = Axis::new("prompt length, from (tokens)", Scale::Doubling);
    let by_length = |title, unit, value: fn(&LengthBucket) -> Option<f64>| {
        chart(report, title, &length, unit, |run| {
            let buckets = run.profile.by_prompt_length.iter();
            buckets
                .filter_map(|bucket| {
                    Some(Point {
                        x: bucket.from_tokens.into(),
                        y: value(bucket)?,
                    })
                })
                .collect()
        })
    };
    vec![
        by_length("Requests", "requests", |bucket| {
            Some(bucket.requests as f64)
        }),
        by_length("TTFT p95", "TTFT (ms)", |bucket| bucket.ttft_p95_ms),
        by_length("E2E p95", "E2E (ms)", |bucket| bucket.e2e_p95_ms),
    ]
}
