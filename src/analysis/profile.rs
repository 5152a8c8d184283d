//! A table reduced to the few hundred points that its charts need, however many rows it has.

use std::collections::BTreeMap;

use serde::Serialize;

use super::metric::Metric;
use super::quantile;
use crate::trace::Row;

const MAX_WINDOWS: usize = 60;
/// Fewer requests than this in a window, on average, make a chart of noise.
const ROWS_PER_WINDOW: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Window {
    pub start_s: f64,
    pub requests_per_second: f64,
    pub failures: usize,
    pub ttft_p95_ms: Option<f64>,
    pub e2e_p95_ms: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LengthBucket {
    /// The bucket holds prompts from this length up to twice it.
    pub from_tokens: u32,
    pub requests: usize,
    pub ttft_p95_ms: Option<f64>,
    pub e2e_p95_ms: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Profile {
    pub timeline: Vec<Window>,
    pub by_prompt_length: Vec<LengthBucket>,
}

fn p95<'a>(metric: Metric, rows: impl Iterator<Item = &'a Row>) -> Option<f64> {
    let mut values: Vec<f64> = rows.filter_map(|row| metric.of(row)).collect();
    quantile::at_rank(values.len(), 0.95, |rank| *values.select_nth_unstable_by(rank, f64::total_cmp).1)
}

impl Profile {
    /// `rows` are in order of arrival.
    pub fn of(rows: &[Row]) -> Self {
        let (first, last) =
            (rows.first().map_or(0, |row| row.arrival.0), rows.last().map_or(0, |row| row.arrival.0));
        let windows =
            if last > first { (rows.len() / ROWS_PER_WINDOW).clamp(1, MAX_WINDOWS) as i64 } else { 0 };
        let width = (last - first) / windows.max(1) + 1;
        let until = |window: i64| rows.partition_point(|row| row.arrival.0 < first + window * width);
        let timeline = (0..windows).map(|window| {
            let rows = &rows[until(window)..until(window + 1)];
            Window {
                start_s: (window * width) as f64 / 1e6,
                requests_per_second: rows.len() as f64 * 1e6 / width as f64,
                failures: rows.iter().filter(|row| row.failed()).count(),
                ttft_p95_ms: p95(Metric::Ttft, rows.iter()),
                e2e_p95_ms: p95(Metric::E2e, rows.iter()),
            }
        });
        let mut buckets: BTreeMap<u32, Vec<&Row>> = BTreeMap::new();
        for (row, tokens) in
            rows.iter().filter(|row| !row.warmup).filter_map(|row| Some((row, row.asked_input()?)))
        {
            buckets.entry(1 << tokens.max(1).ilog2()).or_default().push(row);
        }
        let by_prompt_length = buckets.into_iter().map(|(from_tokens, rows)| LengthBucket {
            from_tokens,
            requests: rows.len(),
            ttft_p95_ms: p95(Metric::Ttft, rows.iter().copied()),
            e2e_p95_ms: p95(Metric::E2e, rows.iter().copied()),
        });
        Self { timeline: timeline.collect(), by_prompt_length: by_prompt_length.collect() }
    }
}

/// The most of these rising times that lie within one window.
pub fn most_within(times_us: impl Iterator<Item = i64> + Clone, window_us: i64) -> usize {
    let (mut earliest, mut within) = (times_us.clone().peekable(), 0);
    let in_window_up_to = |time: i64| {
        within += 1;
        while earliest.next_if(|early| early + window_us <= time).is_some() {
            within -= 1;
        }
        within
    };
    times_us.map(in_window_up_to).max().unwrap_or(0)
}
