//! The tables and charts of a trend.

use super::chart::{Axis, Chart, Guide, Line, Scale, Series};
use super::grid::{Entry, Grid, left, right, verdict_word};
use super::sections;
use crate::analysis::{Cell, Point, Trend, TrendLine};
use crate::units::change;

const MAX_CHARTS: usize = 192;

pub fn date(timestamp: &str) -> &str {
    timestamp.split('T').next().unwrap_or_default()
}

/// The index of the first check among the latest `most`.
fn first_shown(trend: &Trend, most: usize) -> usize {
    trend.checks.len().saturating_sub(most)
}

pub fn checks(trend: &Trend, most: usize) -> Grid {
    let rows = trend
        .checks
        .iter()
        .zip(1..)
        .skip(first_shown(trend, most))
        .map(|(check, number): (_, usize)| {
            let labels: Vec<String> = check
                .labels
                .iter()
                .map(|(label, value)| format!("{label}={value}"))
                .collect();
            let version = check
                .candidate
                .manifest
                .replay
                .as_ref()
                .and_then(|record| record.server.version.clone());
            vec![
                number.into(),
                (&check.folder).into(),
                date(&check.started).into(),
                Entry {
                    detail: Some(check.headline.to_string()),
                    ..Entry::toned(verdict_word(check.verdict), check.verdict)
                },
                version
                    .into_iter()
                    .chain(labels)
                    .collect::<Vec<_>>()
                    .join(", ")
                    .into(),
            ]
        });
    let rows: Vec<Vec<Entry>> = rows.collect();
    let has_versions = rows.iter().any(|row| !row[4].text.is_empty());
    Grid::new(
        [
            right("check"),
            left("folder"),
            left("date"),
            left("against baseline"),
            left(if has_versions { "version" } else { "" }),
        ],
        rows,
    )
}

fn any_of<'a>(line: &TrendLine<'a>) -> Option<&'a Cell> {
    line.iter().rev().find_map(|cell| *cell)
}

/// A row for each class and figure, and a column for each of the latest `most` checks.
pub fn changes(trend: &Trend, most: usize) -> Grid {
    let first = first_shown(trend, most);
    let row = |line: &TrendLine| {
        let any = any_of(line)?;
        let [baseline, _] = any.shown_values();
        let entries = line[first..]
            .iter()
            .map(|cell| cell.map_or("–".into(), |cell| sections::cell_entry(cell, "")));
        Some(
            [
                (&any.class).into(),
                any.name().into(),
                baseline.into(),
                change(1.0 + any.tolerance).into(),
            ]
            .into_iter()
            .chain(entries)
            .collect(),
        )
    };
    let mut columns = vec![
        left("class"),
        left("metric"),
        right("baseline"),
        right("allowed"),
    ];
    let first_time_column = columns.len();
    columns.extend((first + 1..=trend.checks.len()).map(|number| right(format!("check {number}"))));
    let mut grid = Grid::new(columns, trend.lines().iter().filter_map(row));
    grid.first_time_column = Some(first_time_column);
    grid
}

pub fn charts(trend: &Trend) -> Vec<Chart> {
    let chart = |line: &TrendLine| {
        let any = any_of(line)?;
        let point = |(cell, number): (&Option<&Cell>, u32)| {
            let ratio = (*cell)?.ratio.filter(|ratio| ratio.is_finite())?;
            Some(Point {
                x: number.into(),
                y: ratio * 100.0,
            })
        };
        let [baseline, _] = any.shown_values();
        let limit = 1.0 + any.tolerance;
        Some(Chart {
            guides: vec![
                Guide::new(Line::Baseline, &format!("baseline, {baseline}"), 100.0),
                Guide::new(
                    Line::Limit,
                    &format!("tolerance, {}", change(limit)),
                    limit * 100.0,
                ),
            ],
            ..Chart::new(
                &format!("{} · {}", any.class, any.name()),
                Axis::new("check", Scale::Whole),
                Axis::new("% of the baseline", Scale::Whole),
                vec![Series::of(
                    None,
                    line.iter().zip(1..).filter_map(point).collect(),
                )],
            )
        })
    };
    trend
        .lines()
        .iter()
        .filter_map(chart)
        .take(MAX_CHARTS)
        .collect()
}
