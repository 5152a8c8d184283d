//! The tables and lines of a report, in words, for every format that people read.

use std::collections::BTreeMap;

use super::grid::{Column, Entry, Grid, Tone, left, right};
use crate::analysis::{
    Cell, Distribution, Explanation, Metric, Quality, Report, SloStatus, Status, Summary, wording,
};
use crate::units::{change, count, counted, latency, percent, quantity, span};

pub const LEGEND: &str =
    "▲ worse, ▼ better, ? not sure. Shown: the worst percentile that has enough requests.";

pub const MARKS: &str = "▲ worse, ▼ better, ? not sure";
pub const TERMS: &str =
    "TTFT: time to first token. TPOT: time per later token. E2E: whole request.";

fn mark(status: Status) -> &'static str {
    match status {
        Status::Regressed => " ▲",
        Status::Improved => " ▼",
        Status::Unknown => " ?",
        Status::Unchanged => "",
    }
}

/// A change in a cell's own terms: a ratio, or for the error rate a difference in points.
fn shown_change(cell: &Cell, value: f64) -> String {
    if cell.metric == Metric::ErrorRate {
        format!("{:+.1} pt", value * 100.0)
    } else {
        change(value)
    }
}

fn change_of(cell: &Cell) -> Option<String> {
    cell.ratio
        .or(cell
            .candidate_rate
            .zip(cell.baseline_rate)
            .map(|(candidate, baseline)| candidate - baseline))
        .map(|value| shown_change(cell, value))
}

fn interval_of(cell: &Cell) -> Option<String> {
    cell.interval.map(|[low, high]| {
        format!(
            "{} to {}",
            shown_change(cell, low),
            shown_change(cell, high)
        )
    })
}

fn detectable_of(cell: &Cell) -> Option<String> {
    cell.detectable.map(|smallest| {
        shown_change(
            cell,
            smallest + f64::from(u8::from(cell.metric != Metric::ErrorRate)),
        )
    })
}

pub fn reason_of(cell: &Cell) -> String {
    match cell
        .requests_needed
        .filter(|_| cell.status == Status::Unknown)
    {
        Some(needed) => format!(
            "{} (has {}, needs {})",
            cell.reason,
            count(cell.requests),
            count(needed)
        ),
        None => cell.reason.to_string(),
    }
}

/// The cells of each class; those that got worse first, then the larger.
pub fn cells_by_class(report: &Report) -> Vec<Vec<&Cell>> {
    let mut classes: BTreeMap<&str, Vec<&Cell>> = BTreeMap::new();
    for cell in report
        .cells
        .iter()
        .filter(|cell| cell.metric != Metric::Capacity)
    {
        classes.entry(&cell.class).or_default().push(cell);
    }
    let mut classes: Vec<_> = classes.into_values().collect();
    classes.sort_by_key(|cells| {
        (
            cells.iter().all(|cell| cell.status != Status::Regressed),
            std::cmp::Reverse(requests_in(cells)),
        )
    });
    classes
}

fn requests_in(cells: &[&Cell]) -> usize {
    cells.iter().map(|cell| cell.requests).max().unwrap_or(0)
}

pub fn cell_entry(cell: &Cell, prefix: &str) -> Entry {
    let detail = format!(
        "{}; interval {}; {}",
        cell.describe(),
        interval_of(cell).unwrap_or("unknown".into()),
        reason_of(cell)
    );
    Entry {
        text: format!(
            "{prefix}{}{}",
            change_of(cell).unwrap_or("–".into()),
            mark(cell.status)
        ),
        tone: cell.status.into(),
        detail: Some(detail),
    }
}

/// A row for each class and a column for each metric, with the quantile that has the most to say.
pub fn overview(report: &Report) -> Grid {
    let metrics: Vec<Metric> = compared_latencies(report)
        .chain([Metric::ErrorRate])
        .collect();
    let rows = cells_by_class(report).into_iter().map(|cells| {
        let telling = |metric| {
            let weight = |cell: &&&Cell| {
                (
                    cell.status == Status::Regressed,
                    cell.requests_needed.is_none(),
                    cell.requests_needed
                        .map_or(cell.ratio.unwrap_or(0.0), |needed| -(needed as f64)),
                )
            };
            let cell = cells
                .iter()
                .filter(|cell| cell.metric == metric)
                .max_by(|a, b| {
                    weight(a)
                        .partial_cmp(&weight(b))
                        .unwrap_or(std::cmp::Ordering::Equal)
                });
            cell.map_or("–".into(), |cell| {
                cell_entry(
                    cell,
                    &cell
                        .quantile
                        .map(|q| format!("p{} ", q * 100.0))
                        .unwrap_or_default(),
                )
            })
        };
        [(&cells[0].class).into(), count(requests_in(&cells)).into()]
            .into_iter()
            .chain(metrics.iter().copied().map(telling))
            .collect()
    });
    let headings = metrics.iter().map(|metric| {
        left(if *metric == Metric::ErrorRate {
            "errors"
        } else {
            metric.label()
        })
    });
    Grid::new(
        [left("class"), right("requests")]
            .into_iter()
            .chain(headings),
        rows,
    )
}

fn compared_latencies(report: &Report) -> impl Iterator<Item = Metric> {
    let has_tasks = report.cells.iter().any(|cell| cell.metric == Metric::Task);
    Metric::PAIRED
        .into_iter()
        .filter(move |metric| *metric != Metric::Task || has_tasks)
}

/// As `overview`, with every quantile.
pub fn full_grid(report: &Report) -> Grid {
    let columns: Vec<(Metric, Option<f64>)> = compared_latencies(report)
        .flat_map(|metric| [0.5, 0.95, 0.99].map(|q| (metric, Some(q))))
        .chain([(Metric::ErrorRate, None)])
        .collect();
    let rows = cells_by_class(report).into_iter().map(|cells| {
        let entry = |column: &(Metric, Option<f64>)| {
            cells
                .iter()
                .find(|cell| (cell.metric, cell.quantile) == *column)
                .map_or("–".into(), |cell| cell_entry(cell, ""))
        };
        [(&cells[0].class).into(), count(requests_in(&cells)).into()]
            .into_iter()
            .chain(columns.iter().map(entry))
            .collect()
    });
    let heading = |(metric, q): &(Metric, Option<f64>)| {
        right(format!(
            "{}{}",
            metric.label(),
            q.map(|q| format!(" p{}", q * 100.0)).unwrap_or_default()
        ))
    };
    Grid::new(
        [left("class"), right("requests")]
            .into_iter()
            .chain(columns.iter().map(heading)),
        rows,
    )
}

fn cell_row(cell: &Cell) -> Vec<Entry> {
    let [baseline, candidate] = cell.shown_values();
    vec![
        (&cell.class).into(),
        cell.name().into(),
        baseline.into(),
        candidate.into(),
        cell_entry(cell, ""),
        Entry::or_dash(interval_of(cell), |text| text),
    ]
}

fn cell_columns() -> Vec<Column> {
    vec![
        left("class"),
        left("metric"),
        right("baseline"),
        right("candidate"),
        right("change"),
        left("95% interval"),
    ]
}

/// The regressed cells, worst first. Without any, the tail's own figures.
pub fn notable_cells(report: &Report) -> Grid {
    let mut cells: Vec<&Cell> = report
        .cells
        .iter()
        .filter(|cell| cell.status == Status::Regressed)
        .collect();
    cells.sort_by(|a, b| {
        b.ratio
            .unwrap_or(f64::MAX)
            .total_cmp(&a.ratio.unwrap_or(f64::MAX))
    });
    if cells.is_empty() {
        cells = cells_by_class(report)
            .into_iter()
            .flatten()
            .filter(|cell| {
                cell.quantile == Some(0.95)
                    && matches!(cell.metric, Metric::Ttft | Metric::E2e | Metric::Task)
            })
            .collect();
    }
    Grid::new(cell_columns(), cells.into_iter().map(cell_row))
}

pub fn all_cells(report: &Report) -> Grid {
    let row = |cell: &Cell| {
        let more = [
            Entry::or_dash(detectable_of(cell), |text| text),
            Entry::toned(cell.status, cell.status),
            reason_of(cell).into(),
        ];
        cell_row(cell).into_iter().chain(more).collect()
    };
    Grid::new(
        cell_columns().into_iter().chain([
            right("smallest detectable loss"),
            left("status"),
            left("why"),
        ]),
        cells_by_class(report).into_iter().flatten().map(row),
    )
}

pub fn slos(report: &Report) -> Grid {
    let mut results: Vec<_> = report.slos.iter().collect();
    results.sort_by_key(|result| {
        (
            result.status != SloStatus::Missed,
            result.status == SloStatus::Met,
        )
    });
    let rows = results.iter().map(|result| {
        vec![
            (&result.slo).into(),
            (&result.class).into(),
            Entry::toned(result.status, result.status),
            (&result.reason).into(),
        ]
    });
    Grid::new(
        [left("SLO"), left("class"), left("result"), left("reason")],
        rows,
    )
}

pub fn goodput(report: &Report) -> Option<String> {
    let all = report.goodput.last()?;
    Some(format!(
        "Goodput: {} requests/s; {} of requests succeeded within every limit.",
        quantity(all.requests_per_second),
        percent(all.attainment)
    ))
}

pub fn quality(quality: &Quality) -> String {
    format!("{}: {}.", quality.status, quality.describe())
}

pub fn slices(explanation: &Explanation) -> Grid {
    let groups = [
        ("prompt", &explanation.by_prompt_length),
        ("cache", &explanation.by_cache),
        ("time", &explanation.by_time),
    ];
    let rows = groups.into_iter().flat_map(|(group, slices)| {
        slices.iter().map(move |slice| {
            let ratio = Entry::or_dash(
                Some(slice.ratio).filter(|_| explanation.metric != Metric::ErrorRate),
                change,
            );
            vec![
                group.into(),
                (&slice.label).into(),
                count(slice.requests).into(),
                ratio,
                percent(slice.share_of_added).into(),
            ]
        })
    });
    Grid::new(
        [
            left("by"),
            left("slice"),
            right("requests"),
            right(format!("mean {}", explanation.metric.label())),
            right("share of the added time"),
        ],
        rows,
    )
}

pub fn worst_requests(explanation: &Explanation) -> Grid {
    let rows = explanation.worst_requests.iter().map(|request| {
        let candidate = request
            .candidate_ms
            .map(latency)
            .or(request.candidate_outcome.map(|outcome| outcome.to_string()));
        let figures = [
            Entry::or_dash(request.input_tokens, count),
            Entry::or_dash(request.baseline_ms, latency),
            Entry::or_dash(candidate, |text| text),
        ];
        [
            request.id.into(),
            request.copy.into(),
            span(request.at_s).into(),
        ]
        .into_iter()
        .chain(figures)
        .collect()
    });
    Grid::new(
        [
            left("id"),
            right("copy"),
            right("at"),
            right("prompt tokens"),
            right("baseline"),
            right("candidate"),
        ],
        rows,
    )
}

pub fn contents(summary: &Summary) -> String {
    let rate = summary
        .mean_rate
        .map(|rate| {
            format!(
                ", {} a second on average and {} in the busiest",
                quantity(rate),
                count(summary.peak_rate)
            )
        })
        .unwrap_or_default();
    let warmup = if summary.warmup_rows > 0 {
        format!(
            " {} are warm-up, and left out below.",
            count(summary.warmup_rows)
        )
    } else {
        String::new()
    };
    let reuse = summary
        .ideal_prefix_reuse
        .map(|share| {
            format!(
                "; a perfect prefix cache would hold {} of the input",
                percent(share)
            )
        })
        .unwrap_or_default();
    let tokens = format!(
        "{} tokens in, {} out{reuse}.",
        count(summary.total.total_input_tokens),
        count(summary.total.total_output_tokens)
    );
    let linked = summary.follow_ups.map_or(String::new(), |found| {
        let share = percent(crate::units::share(found.linked, found.requests));
        format!(
            " {share} of {} were linked to the turn before.",
            counted(found.requests, "follow-up")
        )
    });
    let mut models: Vec<_> = summary.models.iter().collect();
    models.sort_by_key(|(_, requests)| std::cmp::Reverse(**requests));
    let with_share = |(model, requests): (&crate::trace::Name, &usize)| {
        format!(
            "{model} ({})",
            percent(crate::units::share(*requests, summary.rows))
        )
    };
    let models = match models[..] {
        [] => String::new(),
        [(model, _)] => format!(" The model is {model}."),
        _ => format!(
            " The models are {}.",
            wording::listed(models.into_iter().map(with_share), 8)
        ),
    };
    format!(
        "A {} of {} over {}{rate}.{warmup} {tokens}{linked}{models}",
        summary.kind,
        counted(summary.rows, "request"),
        span(summary.duration_s)
    )
}

pub fn lengths(summary: &Summary) -> Grid {
    let rows = summary.with_total().into_iter().map(|class| {
        let tokens = |spread: &Option<Distribution>| {
            [
                |s: &Distribution| s.p50,
                |s: &Distribution| s.p95,
                |s: &Distribution| s.max,
            ]
            .map(|at| Entry::or_dash(spread.as_ref(), |spread| count(at(spread).round() as u64)))
        };
        let share = percent(crate::units::share(class.requests, summary.total.requests));
        [
            (&class.class).into(),
            count(class.requests).into(),
            share.into(),
        ]
        .into_iter()
        .chain(tokens(&class.input_tokens))
        .chain(tokens(&class.output_tokens))
        .collect()
    });
    Grid::new(
        [
            left("class"),
            right("requests"),
            right("share"),
            right("tokens in p50"),
            right("p95"),
            right("max"),
            right("out p50"),
            right("p95"),
            right("max"),
        ],
        rows,
    )
}

pub fn latencies(summary: &Summary) -> Grid {
    let rows = summary.with_total().into_iter().flat_map(|class| {
        let spreads = class
            .latency_ms
            .iter()
            .map(|(metric, spread)| (metric.label(), spread))
            .chain(
                class
                    .wait_ms
                    .iter()
                    .map(|spread| ("wait for turn before", spread)),
            );
        spreads.enumerate().map(|(place, (name, spread))| {
            let figures =
                [spread.p50, spread.p90, spread.p95, spread.p99].map(|ms| latency(ms).into());
            [
                if place == 0 { &class.class } else { "" }.into(),
                name.into(),
            ]
            .into_iter()
            .chain(figures)
            .collect()
        })
    });
    Grid::new(
        [
            left("class"),
            left("metric"),
            right("p50"),
            right("p90"),
            right("p95"),
            right("p99"),
        ],
        rows,
    )
}

pub fn outcomes(summary: &Summary) -> Grid {
    let rows = summary
        .with_total()
        .into_iter()
        .filter(|class| class.error_rate.is_some() || class.cancelled + class.skipped > 0)
        .map(|class| {
            vec![
                (&class.class).into(),
                Entry::or_dash(class.requests_per_second, quantity),
                Entry::or_dash(class.output_tokens_per_second, quantity),
                Entry::or_dash(class.cached_share, percent),
                count(class.ok).into(),
                count(class.cancelled).into(),
                if class.failures.is_empty() {
                    "0".into()
                } else {
                    Entry::toned(&class.failed, Tone::Bad)
                },
            ]
        });
    Grid::new(
        [
            left("class"),
            right("done/s"),
            right("out tok/s"),
            right("cached"),
            right("ok"),
            right("cancelled"),
            left("failed"),
        ],
        rows,
    )
}
