//! One long CSV table. `record` says what a line is: the verdict, a cell, a figure, an SLO or a caveat.

use serde::Serialize;

use super::{printable, sections};
use crate::analysis::{Metric, Report, Summary};
use crate::trace::export::spreadsheet_safe;

#[derive(Default, Serialize)]
struct Line {
    record: &'static str,
    class: String,
    metric: String,
    quantile: Option<f64>,
    unit: &'static str,
    value: Option<f64>,
    baseline: Option<f64>,
    candidate: Option<f64>,
    ratio: Option<f64>,
    interval_low: Option<f64>,
    interval_high: Option<f64>,
    detectable: Option<f64>,
    requests: Option<usize>,
    requests_needed: Option<usize>,
    status: String,
    note: String,
}

fn text(text: &str) -> String {
    spreadsheet_safe(&printable(text)).into_owned()
}

fn figures(summary: &Summary) -> Vec<Line> {
    let mut lines = Vec::new();
    for class in &summary.classes {
        let line = |metric: &str, quantile, unit, value| Line {
            record: "figure",
            class: text(&class.class),
            metric: metric.into(),
            quantile,
            unit,
            value,
            requests: Some(class.requests),
            ..Line::default()
        };
        let lengths = [("input_tokens", &class.input_tokens), ("output_tokens", &class.output_tokens)]
            .into_iter()
            .filter_map(|(name, spread)| Some((name.to_string(), "tokens", spread.as_ref()?)));
        for (name, unit, spread) in
            lengths.chain(class.latency_ms.iter().map(|(metric, spread)| (metric.to_string(), "ms", spread)))
        {
            lines.extend(
                [(0.5, spread.p50), (0.9, spread.p90), (0.95, spread.p95), (0.99, spread.p99)]
                    .map(|(q, value)| line(&name, Some(q), unit, Some(value))),
            );
        }
        let rates = [
            ("error_rate", "share", class.error_rate),
            ("throughput", "requests/s", class.requests_per_second),
            ("output_rate", "tokens/s", class.output_tokens_per_second),
        ];
        lines.extend(
            rates
                .into_iter()
                .filter(|(.., value)| value.is_some())
                .map(|(name, unit, value)| line(name, None, unit, value)),
        );
    }
    lines
}

pub fn render(report: &Report) -> String {
    let verdict = report.verdict.map(|verdict| Line {
        record: "verdict",
        status: verdict.to_string(),
        note: text(&report.headline),
        ..Line::default()
    });
    let cells = report.cells.iter().map(|cell| Line {
        record: "cell",
        class: text(&cell.class),
        metric: cell.metric.to_string(),
        quantile: cell.quantile,
        unit: if cell.metric == Metric::ErrorRate { "share" } else { "ms" },
        baseline: cell.values()[0],
        candidate: cell.values()[1],
        ratio: cell.ratio,
        interval_low: cell.interval.map(|[low, _]| low),
        interval_high: cell.interval.map(|[_, high]| high),
        detectable: cell.detectable,
        requests: Some(cell.requests),
        requests_needed: cell.requests_needed,
        status: cell.status.to_string(),
        note: cell.reason.into(),
        value: None,
    });
    let slos = report.slos.iter().map(|slo| Line {
        record: "slo",
        class: text(&slo.class),
        metric: text(&slo.slo),
        unit: slo.unit,
        value: slo.value,
        requests: Some(slo.requests),
        status: slo.status.to_string(),
        note: text(&slo.reason),
        ..Line::default()
    });
    let caveats = report.caveats.iter().map(|caveat| Line {
        record: "caveat",
        metric: caveat.kind.to_string(),
        status: caveat.effect.to_string(),
        note: text(&sections::caveat(caveat)),
        ..Line::default()
    });
    let figures = report.runs.iter().filter(|_| !report.is_comparison()).flat_map(figures);
    let mut writer = csv::Writer::from_writer(Vec::new());
    for line in verdict.into_iter().chain(cells).chain(figures).chain(slos).chain(caveats) {
        writer.serialize(line).expect("a line is flat, and memory takes any write");
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}
