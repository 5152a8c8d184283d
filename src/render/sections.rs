//! The tables of a report's cells and SLOs.

use std::collections::BTreeMap;

use super::grid::{Column, Entry, Grid, left, right};
use crate::analysis::{Cell, Metric, Quality, Report, SloStatus, Status};
use crate::units::{change, count, percent, quantity};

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

/// A change in the cell's unit: a ratio, or for the error rate a difference in points.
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
    match cell.requests_needed {
        Some(needed) if cell.status == Status::Unknown => format!(
            "{} (has {}, needs {})",
            cell.reason,
            count(cell.requests),
            count(needed)
        ),
        _ => cell.reason.to_string(),
    }
}

/// The cells of each class. Classes that regressed come first, then the larger ones.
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
        left("90% interval"),
    ]
}

/// The regressed cells, worst first. If none regressed, the cells of the tail.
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
