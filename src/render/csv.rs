//! A report is one long CSV table, whose `record` says what a line is: the verdict, a cell, a
//! figure, an SLO or a caveat. A sweep has a line for each step and class, and a comparison of
//! sweeps one for each sweep.

use serde::Serialize;

use super::text::printable;
use crate::analysis::capacity::{Choice, Plan, Sweep};
use crate::analysis::{Metric, PairTable, Ranking, Report, Summary, Trend, wording};
use crate::trace::names::spreadsheet_safe;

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
        let lengths = [
            ("input_tokens", &class.input_tokens),
            ("output_tokens", &class.output_tokens),
        ]
        .into_iter()
        .filter_map(|(name, spread)| Some((name.to_string(), "tokens", spread.as_ref()?)));
        for (name, unit, spread) in lengths.chain(
            class
                .latency_ms
                .iter()
                .map(|(metric, spread)| (metric.to_string(), "ms", spread)),
        ) {
            lines.extend(
                [
                    (0.5, spread.p50),
                    (0.9, spread.p90),
                    (0.95, spread.p95),
                    (0.99, spread.p99),
                ]
                .map(|(q, value)| line(&name, Some(q), unit, Some(value))),
            );
        }
        for (status, requests) in &class.failures_by_status {
            lines.push(line(
                &format!("http_{status}"),
                None,
                "requests",
                Some(*requests as f64),
            ));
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

pub fn report(report: &Report) -> String {
    let verdict = report.verdict.map(|verdict| Line {
        record: "verdict",
        status: verdict.to_string(),
        note: text(&report.headline.to_string()),
        ..Line::default()
    });
    let cells = report.cells.iter().map(|cell| Line {
        record: "cell",
        class: text(&cell.class),
        metric: cell.metric.to_string(),
        quantile: cell.quantile,
        unit: match cell.metric {
            Metric::ErrorRate => "share",
            Metric::Capacity => "requests/s",
            _ => "ms",
        },
        baseline: cell.values()[0],
        candidate: cell.values()[1],
        ratio: cell.ratio,
        interval_low: cell.interval.map(|[low, _]| low),
        interval_high: cell.interval.map(|[_, high]| high),
        detectable: cell.detectable,
        requests: Some(cell.requests),
        requests_needed: cell.requests_needed,
        status: cell.status.to_string(),
        note: cell.reason.to_string(),
        value: None,
    });
    let slos = report.slos.iter().map(|slo| Line {
        record: "slo",
        class: text(&slo.class),
        metric: text(&slo.slo.to_string()),
        unit: slo.unit,
        value: slo.value,
        requests: Some(slo.requests),
        status: slo.status.to_string(),
        note: text(&slo.reason.to_string()),
        ..Line::default()
    });
    let caveats = report.caveats.iter().map(|caveat| Line {
        record: "caveat",
        metric: caveat.kind().to_string(),
        status: caveat.effect.to_string(),
        note: text(&wording::in_full(caveat)),
        ..Line::default()
    });
    let listed_runs = if report.is_comparison() {
        &[]
    } else {
        &report.runs[..]
    };
    let figures = listed_runs.iter().flat_map(figures);
    let quality = report.quality.iter().map(|quality| Line {
        record: "quality",
        unit: "share",
        baseline: Some(quality.baseline_rate),
        candidate: Some(quality.candidate_rate),
        requests: Some(quality.questions),
        status: quality.status.to_string(),
        note: quality.describe(),
        ..Line::default()
    });
    table(
        &[],
        verdict
            .into_iter()
            .chain(cells)
            .chain(figures)
            .chain(quality)
            .chain(slos)
            .chain(caveats),
    )
}

pub fn ranking(ranking: &Ranking) -> String {
    const HEADER: &str = "name,verdict,rank,attainment,capacity,latency_ratio,differences,headline";
    let lines = ranking.candidates.iter().map(|candidate| {
        (
            text(&candidate.name),
            candidate.verdict,
            candidate.rank,
            candidate.attainment,
            candidate.capacity,
            candidate.latency_ratio,
            text(&candidate.differences.join("; ")),
            text(&candidate.headline),
        )
    });
    table(&Vec::from_iter(HEADER.split(',')), lines)
}

/// A line for each request of each pair of runs. There may be millions, so they are not gathered.
pub fn write_pairs(pairs: &PairTable, out: impl std::io::Write) -> std::io::Result<()> {
    const HEADER: &str = "part,repeat,id,copy,class,input_tokens,output_tokens,properties,\
                          baseline_outcome,baseline_cached_tokens,baseline_ttft_ms,\
                          baseline_tpot_ms,baseline_e2e_ms,baseline_stall_ms,\
                          candidate_outcome,candidate_cached_tokens,candidate_ttft_ms,\
                          candidate_tpot_ms,candidate_e2e_ms,candidate_stall_ms";
    let mut writer = csv::WriterBuilder::new()
        .has_headers(false)
        .from_writer(out);
    writer.write_record(HEADER.split(','))?;
    for (part, repeat, pair) in pairs.iter() {
        let request = pair.baseline;
        let properties = Vec::from_iter(request.properties.iter().map(ToString::to_string));
        let sides = [pair.baseline, pair.candidate].map(|row| {
            let metrics = [Metric::Ttft, Metric::Tpot, Metric::E2e, Metric::Stall];
            (
                row.outcome,
                row.cached_tokens,
                metrics.map(|metric| metric.of(&row)),
            )
        });
        writer.serialize((
            (part, repeat, request.id, request.copy, text(&request.class)),
            (
                request.input_tokens,
                request.output_tokens,
                properties.join("; "),
            ),
            sides,
        ))?;
    }
    writer.flush()
}

pub fn sweep(sweep: &Sweep) -> String {
    const HEADER: &str = "over,level,status,scheduled_rate,requests_per_second,\
                          input_tokens_per_second,output_tokens_per_second,goodput,error_rate,\
                          class,requests,ttft_p95_ms,tpot_p95_ms,e2e_p95_ms,reason,task_p95_ms,\
                          offered_rate";
    let lines = sweep.steps.iter().flat_map(|step| {
        [&step.total]
            .into_iter()
            .chain(&step.classes)
            .map(move |class| {
                let rates = (
                    step.requests_per_second,
                    step.input_tokens_per_second,
                    step.output_tokens_per_second,
                );
                (
                    (
                        sweep.configuration.subject.over,
                        step.level,
                        step.status,
                        step.scheduled_rate,
                        rates,
                        step.goodput,
                        step.error_rate,
                    ),
                    (
                        text(&class.class),
                        class.requests,
                        class.ttft_p95_ms,
                        class.tpot_p95_ms,
                        class.e2e_p95_ms,
                    ),
                    (
                        text(&step.reason.to_string()),
                        class.task_p95_ms,
                        step.offered_rate,
                    ),
                )
            })
    });
    table(&HEADER.split(',').collect::<Vec<_>>(), lines)
}

pub fn plan(plan: &Plan) -> String {
    let lines = plan.curves.iter().flat_map(|point| {
        let fleet = (
            &point.router,
            point.replicas,
            point.meets_slos,
            point.cached_share,
        );
        point.slos.iter().map(move |result| {
            (
                fleet,
                text(&result.class),
                text(&result.slo.to_string()),
                result.value,
                result.unit,
                point.model.as_deref().map(text),
                point.prefill_replicas,
            )
        })
    });
    table(
        &[
            "router",
            "replicas",
            "meets_slos",
            "cached_share",
            "class",
            "slo",
            "predicted",
            "unit",
            "model",
            "prefill_replicas",
        ],
        lines,
    )
}

pub fn trend(trend: &Trend) -> String {
    const HEADER: &str =
        "folder,started,verdict,class,metric,quantile,baseline,candidate,ratio,status";
    let lines = trend.checks.iter().flat_map(|check| {
        check.cells.iter().map(|cell| {
            let figure = (
                text(&cell.class),
                cell.metric,
                cell.quantile,
                cell.values(),
                cell.ratio,
                cell.status,
            );
            (text(&check.folder), &check.started, check.verdict, figure)
        })
    });
    table(&HEADER.split(',').collect::<Vec<_>>(), lines)
}

pub fn choice(choice: &Choice) -> String {
    const HEADER: &str = "name,cheapest,over,max_passing,lower_bound,requests_per_second,\
                          cost_per_1000,cost_per_million_tokens,replicas,gpus,fleet_hourly_cost";
    let lines = choice.sweeps.iter().map(|configuration| {
        let sizing = configuration.sizing.as_ref();
        let is_cheapest = choice.cheapest.as_ref() == Some(&configuration.subject.name);
        (
            (
                text(&configuration.subject.name),
                is_cheapest,
                configuration.subject.over,
                configuration.max_passing,
                configuration.lower_bound,
            ),
            (
                configuration.requests_per_second,
                configuration.cost.cost_per_1000,
                configuration.cost.cost_per_million_tokens,
            ),
            (
                sizing.map(|fleet| fleet.replicas),
                sizing.map(|fleet| fleet.gpus),
                sizing.and_then(|fleet| fleet.hourly_cost),
            ),
        )
    });
    table(&HEADER.split(',').collect::<Vec<_>>(), lines)
}

/// Writes the lines as CSV. Without a `header`, the lines' field names head the columns.
fn table(header: &[&str], mut lines: impl Iterator<Item = impl Serialize>) -> String {
    let mut writer = csv::WriterBuilder::new()
        .has_headers(header.is_empty())
        .from_writer(Vec::new());
    let headed = if header.is_empty() {
        Ok(())
    } else {
        writer.write_record(header)
    };
    headed
        .and_then(|()| lines.try_for_each(|line| writer.serialize(line)))
        .expect("lines are flat and alike");
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}
