//! Lines up each request's values over all runs of both sides.

use foldhash::HashMap;

use super::pairing::Pairing;
use crate::analysis::metric::Metric;
use crate::analysis::sample::Sample;
use crate::analysis::stats::interval::RESOLUTION_MS;
use crate::analysis::stats::repeated::Repeated;

/// The requests of one class that have a value of one metric in every run, in the order of the
/// schedule.
pub struct Aligned {
    /// A failure has the slowest value seen.
    pub values: Repeated,
    /// For each side, run and request: from when to when its value was in the making.
    pub spans_us: [Vec<Vec<[i64; 2]>>; 2],
}

fn span_us(row: &Sample, metric: Metric) -> [i64; 2] {
    let first_output_us = row.arrival.0 + row.ttft_us.unwrap_or(0);
    let end_us = row.end_us().unwrap_or(first_output_us);
    match metric {
        Metric::Ttft => [row.arrival.0, first_output_us],
        Metric::Stall => [first_output_us, end_us],
        _ => [row.arrival.0, end_us],
    }
}

/// `runs` is the number on each side. The side with fewer has its runs again in the later pairings.
pub fn align(
    pairings: &[Pairing],
    runs: [usize; 2],
    class: &str,
    metric: Metric,
) -> Option<Aligned> {
    let first = pairings[0].classes.get(class)?;
    let places: HashMap<(u64, u32), usize> = first
        .iter()
        .map(|pair| pair.baseline.key())
        .zip(0..)
        .collect();
    let mut values = runs.map(|runs| vec![vec![f64::NAN; first.len()]; runs]);
    let mut spans_us = runs.map(|runs| vec![vec![[0; 2]; first.len()]; runs]);
    for (run, pairing) in pairings.iter().enumerate() {
        for pair in pairing.classes.get(class)?.iter() {
            let Some(&place) = places.get(&pair.baseline.key()) else {
                continue;
            };
            for (side, row) in [pair.baseline, pair.candidate]
                .iter()
                .enumerate()
                .filter(|(side, _)| run < runs[*side])
            {
                values[side][run][place] = metric.ranking_failures(row).unwrap_or(f64::NAN);
                spans_us[side][run][place] = span_us(row, metric);
            }
        }
    }
    let is_whole: Vec<bool> = (0..first.len())
        .map(|place| values.iter().flatten().all(|run| !run[place].is_nan()))
        .collect();
    values
        .iter_mut()
        .flatten()
        .for_each(|run| keep_where(run, &is_whole));
    spans_us
        .iter_mut()
        .flatten()
        .for_each(|run| keep_where(run, &is_whole));
    let slowest = values
        .iter()
        .flatten()
        .flatten()
        .copied()
        .filter(|value| value.is_finite())
        .reduce(f64::max)?;
    values
        .iter_mut()
        .flatten()
        .flatten()
        .for_each(|value| *value = value.min(slowest).max(RESOLUTION_MS));
    Some(Aligned {
        values: Repeated::new(values),
        spans_us,
    })
}

fn keep_where<T>(values: &mut Vec<T>, keeps: &[bool]) {
    let mut keeps = keeps.iter();
    values.retain(|_| keeps.next() == Some(&true));
}
