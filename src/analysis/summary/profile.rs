//! A table reduced to the few hundred points that its charts need, however many rows it has.

use serde::Serialize;

use crate::analysis::metric::Metric;
use crate::analysis::sample::Sample;
use crate::analysis::samples::Samples;
use crate::analysis::stats::quantile;

const MAX_WINDOWS: usize = 60;
/// Fewer requests than this in a window, on average, make a chart of noise.
const ROWS_PER_WINDOW: usize = 8;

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

struct BinFigures {
    requests: usize,
    failures: usize,
    ttft_p95_ms: Option<f64>,
    e2e_p95_ms: Option<f64>,
}

/// `bin_of` gives the index of each row's bin, if it has one.
fn bins(
    rows: &Samples,
    count: usize,
    bin_of: impl Fn(&Sample) -> Option<usize>,
) -> Vec<BinFigures> {
    let mut bins: Vec<Bin> = std::iter::repeat_with(Bin::default).take(count).collect();
    rows.iter().for_each(|row| {
        if let Some(bin) = bin_of(&row).and_then(|index| bins.get_mut(index)) {
            bin.requests += 1;
            bin.failures += usize::from(row.failed);
            bin.ttft_ms.extend(Metric::Ttft.of(&row));
            bin.e2e_ms.extend(Metric::E2e.of(&row));
        }
    });
    bins.into_iter()
        .map(|mut bin| BinFigures {
            requests: bin.requests,
            failures: bin.failures,
            ttft_p95_ms: quantile::of_unsorted(&mut bin.ttft_ms, 0.95),
            e2e_p95_ms: quantile::of_unsorted(&mut bin.e2e_ms, 0.95),
        })
        .collect()
}

impl Profile {
    pub fn of(rows: &Samples) -> Self {
        let [first, last] =
            [rows.first(), rows.last()].map(|row| row.map_or(0, |row| row.arrival.0));
        let count = if last > first {
            (rows.len() / ROWS_PER_WINDOW).clamp(1, MAX_WINDOWS)
        } else {
            0
        };
        let width = (last - first) / count.max(1) as i64 + 1;
        let windows = bins(rows, count, |row| {
            Some(((row.arrival.0 - first) / width) as usize)
        });
        let power_of_two = |row: &Sample| {
            if row.warmup {
                return None;
            }
            Some(row.asked_input()?.max(1).ilog2() as usize)
        };
        let lengths = bins(rows, u32::BITS as usize, power_of_two);
        let timeline = windows.into_iter().zip(0..).map(|(bin, index)| Window {
            start_s: (index * width) as f64 / 1e6,
            requests_per_second: bin.requests as f64 * 1e6 / width as f64,
            failures: bin.failures,
            ttft_p95_ms: bin.ttft_p95_ms,
            e2e_p95_ms: bin.e2e_p95_ms,
        });
        let filled = lengths
            .into_iter()
            .zip(0..)
            .filter(|(bin, _)| bin.requests > 0);
        let by_prompt_length = filled.map(|(bin, power)| LengthBucket {
            from_tokens: 1 << power,
            requests: bin.requests,
            ttft_p95_ms: bin.ttft_p95_ms,
            e2e_p95_ms: bin.e2e_p95_ms,
        });
        Self {
            timeline: timeline.collect(),
            by_prompt_length: by_prompt_length.collect(),
        }
    }
}
