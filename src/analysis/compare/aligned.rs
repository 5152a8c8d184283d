//! Lines up each request's values over all runs of both sides.

use foldhash::HashMap;

use super::pairing::Pairing;
use crate::analysis::metric::Metric;
use crate::analysis::sample::Sample;
use crate::analysis::stats::interval::RESOLUTION_MS;
use crate::analysis::stats::repeated::Repeated;
use crate::analysis::verdict::{BySide, Side};

/// The requests of one class that have a value of one metric in every run, in the order of the
/// schedule.
pub struct Aligned {
    /// A failure has the slowest value seen.
    pub values: Repeated,
    /// For each side, run and request: from when to when its value was in the making.
    pub spans: BySide<Vec<Vec<Span>>>,
}

#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start_us: i64,
    pub end_us: i64,
}

fn span(row: &Sample, metric: Metric) -> Span {
    let first_output_us = row.arrival.0 + row.ttft_us.unwrap_or(0);
    let end_us = row.end_us().unwrap_or(first_output_us);
    let (start_us, end_us) = match metric {
        Metric::Ttft => (row.arrival.0, first_output_us),
        Metric::Stall => (first_output_us, end_us),
        _ => (row.arrival.0, end_us),
    };
    Span { start_us, end_us }
}

/// `runs` is the number on each side. The side with fewer has its runs again in the later pairings.
pub fn align(
    pairings: &[Pairing],
    runs: BySide<usize>,
    class: &str,
    metric: Metric,
) -> Option<Aligned> {
    let first = pairings[0].classes.get(class)?;
    let indices: HashMap<(u64, u32), usize> = first
        .iter()
        .map(|pair| pair.baseline.key())
        .zip(0..)
        .collect();
    let mut values = runs.each(|runs| vec![vec![f64::NAN; first.len()]; *runs]);
    let mut spans = runs.each(|runs| vec![vec![Span::default(); first.len()]; *runs]);
    for (run, pairing) in pairings.iter().enumerate() {
        for pair in pairing.classes.get(class)?.iter() {
            let Some(&index) = indices.get(&pair.baseline.key()) else {
                continue;
            };
            for (side, row) in Side::BOTH
                .into_iter()
                .zip([&pair.baseline, &pair.candidate])
            {
                if run < runs[side] {
                    values[side][run][index] = metric.ranking_failures(row).unwrap_or(f64::NAN);
                    spans[side][run][index] = span(row, metric);
                }
            }
        }
    }
    let all_runs = || values.baseline.iter().chain(&values.candidate);
    let is_whole: Vec<bool> = (0..first.len())
        .map(|index| all_runs().all(|run| !run[index].is_nan()))
        .collect();
    for side in Side::BOTH {
        for run in 0..runs[side] {
            keep_where(&mut values[side][run], &is_whole);
            keep_where(&mut spans[side][run], &is_whole);
        }
    }
    let all_values = values.baseline.iter().chain(&values.candidate).flatten();
    let slowest = all_values
        .copied()
        .filter(|value| value.is_finite())
        .reduce(f64::max)?;
    for side in Side::BOTH {
        for value in values[side].iter_mut().flatten() {
            *value = value.min(slowest).max(RESOLUTION_MS);
        }
    }
    Some(Aligned {
        values: Repeated::new(values),
        spans,
    })
}

fn keep_where<T>(values: &mut Vec<T>, keeps: &[bool]) {
    let mut keeps = keeps.iter();
    values.retain(|_| keeps.next() == Some(&true));
}
