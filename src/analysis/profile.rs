//! A table reduced to the few hundred points that its charts need, however many rows it has.

use serde::Serialize;

use super::metric::Metric;
use super::quantile::Selection;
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

/// Some rows, counted.
#[derive(Default)]
struct Bin {
    requests: usize,
    failures: usize,
    ttft_ms: Vec<f64>,
    e2e_ms: Vec<f64>,
}

impl Bin {
    fn add(&mut self, row: &Row) {
        (self.requests, self.failures) = (self.requests + 1, self.failures + usize::from(row.failed()));
        self.ttft_ms.extend(Metric::Ttft.of(row));
        self.e2e_ms.extend(Metric::E2e.of(row));
    }
}

fn p95(values: Vec<f64>) -> Option<f64> {
    Selection::new(values).next_quantile(0.95)
}

impl Profile {
    /// `rows` are in order of arrival.
    pub fn of(rows: &[Row]) -> Self {
        let (first, last) =
            (rows.first().map_or(0, |row| row.arrival.0), rows.last().map_or(0, |row| row.arrival.0));
        let count = if last > first { (rows.len() / ROWS_PER_WINDOW).clamp(1, MAX_WINDOWS) } else { 0 };
        let width = (last - first) / count.max(1) as i64 + 1;
        let bins = |count| std::iter::repeat_with(Bin::default).take(count).collect::<Vec<_>>();
        let (mut windows, mut lengths) = (bins(count), bins(u32::BITS as usize));
        for row in rows {
            if let Some(window) = windows.get_mut(((row.arrival.0 - first) / width) as usize) {
                window.add(row);
            }
            if let Some(tokens) = row.asked_input().filter(|_| !row.warmup) {
                lengths[tokens.max(1).ilog2() as usize].add(row);
            }
        }
        let timeline = windows.into_iter().zip(0..).map(|(bin, place)| Window {
            start_s: (place * width) as f64 / 1e6,
            requests_per_second: bin.requests as f64 * 1e6 / width as f64,
            failures: bin.failures,
            ttft_p95_ms: p95(bin.ttft_ms),
            e2e_p95_ms: p95(bin.e2e_ms),
        });
        let filled = lengths.into_iter().zip(0..).filter(|(bin, _)| bin.requests > 0);
        let by_prompt_length = filled.map(|(bin, power)| LengthBucket {
            from_tokens: 1 << power,
            requests: bin.requests,
            ttft_p95_ms: p95(bin.ttft_ms),
            e2e_p95_ms: p95(bin.e2e_ms),
        });
        Self { timeline: timeline.collect(), by_prompt_length: by_prompt_length.collect() }
    }
}

/// The most of these rising times that lie within one window.
pub fn most_within(times_us: impl Iterator<Item = i64> + Clone, window_us: i64) -> usize {
    heaviest_window(times_us.map(|time| (time, 1)), window_us) as usize
}

/// The largest sum of the amounts within one window. Each amount comes after its time, and times rise.
pub fn heaviest_window(amounts: impl Iterator<Item = (i64, u64)> + Clone, window_us: i64) -> u64 {
    let mut earliest = amounts.clone().peekable();
    let mut within = 0;
    let in_window_up_to = |(time, amount): (i64, u64)| {
        within += amount;
        while let Some((_, left)) = earliest.next_if(|(early, _)| early + window_us <= time) {
            within -= left;
        }
        within
    };
    amounts.map(in_window_up_to).max().unwrap_or(0)
}
