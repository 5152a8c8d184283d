//! Which charts a report has, and the series in each.

use maud::{Markup, html};

use super::chart::{Axis, Scale, Series, line_chart};
use crate::analysis::{Metric, Point, Report, Side, Summary};

/// With more runs of a side than this, the charts show the first; the tables count them all.
const RUNS_A_SIDE: usize = 3;

fn axis(label: &str, scale: Scale) -> Axis {
    Axis { label: label.into(), scale }
}

fn series(report: &Report, points: impl Fn(&Summary) -> Vec<Point>) -> Vec<Series> {
    let of_side = |side| report.runs.iter().filter(move |run| run.side == side).take(RUNS_A_SIDE);
    [None, Some(Side::Baseline), Some(Side::Candidate)]
        .into_iter()
        .flat_map(of_side)
        .map(|run| Series { side: run.side, points: points(run) })
        .collect()
}

pub fn tails(report: &Report, class: &str) -> Markup {
    html! {
        @for metric in [Metric::Ttft, Metric::Tpot, Metric::E2e] {
            @let tail = |run: &Summary| run.classes.iter().find(|own| *own.class == *class).and_then(|own| own.tails.get(&metric).cloned()).unwrap_or_default();
            (line_chart(&format!("{} · {}", super::printable(class), metric.label()), &axis("percentile of successful requests", Scale::Tail), &axis(&format!("{} (ms)", metric.label()), Scale::Linear), &series(report, tail)))
        }
    }
}

pub fn over_time(report: &Report) -> Markup {
    let longest = report.runs.iter().map(|run| run.duration_s).fold(0.0, f64::max);
    let (unit, seconds) = match longest {
        ..300.0 => ("s", 1.0),
        ..18_000.0 => ("min", 60.0),
        _ => ("h", 3600.0),
    };
    let time = axis(&format!("time since the first request ({unit})"), Scale::Linear);
    let any_failed = report.runs.iter().any(|run| !run.total.failures.is_empty());
    let charts = [
        ("Load", "requests a second"),
        ("TTFT p95", "TTFT (ms)"),
        ("E2E p95", "E2E (ms)"),
        ("Failures", "failed requests"),
    ];
    html! {
        @for (place, (title, label)) in charts.into_iter().enumerate() {
            @let points = |run: &Summary| {
                let windows = run.profile.timeline.iter();
                windows.filter_map(|window| {
                    let values = [Some(window.requests_per_second), window.ttft_p95_ms, window.e2e_p95_ms, any_failed.then_some(window.failures as f64)];
                    Some(Point { x: window.start_s / seconds, y: values[place]? })
                }).collect()
            };
            (line_chart(title, &time, &axis(label, Scale::Linear), &series(report, points)))
        }
    }
}

pub fn by_prompt_length(report: &Report) -> Markup {
    let length = axis("prompt length, from (tokens)", Scale::Doubling);
    html! {
        @for (place, (title, label)) in [("Requests", "requests"), ("TTFT p95", "TTFT (ms)"), ("E2E p95", "E2E (ms)")].into_iter().enumerate() {
            @let points = |run: &Summary| {
                let buckets = run.profile.by_prompt_length.iter();
                buckets.filter_map(|bucket| Some(Point { x: bucket.from_tokens.into(), y: [Some(bucket.requests as f64), bucket.ttft_p95_ms, bucket.e2e_p95_ms][place]? })).collect()
            };
            (line_chart(title, &length, &axis(label, Scale::Linear), &series(report, points)))
        }
    }
}
