//! Lines up each request's values over all runs of both sides.

use foldhash::HashMap;

use super::parts::Part;
use crate::analysis::metric::Metric;
use crate::analysis::sample::Sample;
use crate::analysis::stats::interval::RESOLUTION_MS;
use crate::analysis::stats::per_run::PerRun;
use crate::analysis::stats::repeated::{Values, by_request};
use crate::analysis::verdict::{BySide, Side};

/// The requests of one class that have a value of one metric in every run of their part, in the
/// order of the schedule. A part without such requests is kept, and is empty.
pub struct Aligned {
    /// Logarithms of milliseconds. A failure has the slowest value seen.
    pub values: Values,
    /// For each part and side, each request's median over the runs.
    pub typical: Vec<BySide<Vec<f64>>>,
    /// From when to when each value was in the making, on its run's clock.
    pub spans: PerRun<Vec<Span>>,
    /// For each part, when each request was scheduled in the baseline's first run.
    pub scheduled_us: Vec<Vec<i64>>,
}

#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start_us: i64,
    pub end_us: i64,
}

pub fn span(row: &Sample, metric: Metric) -> Span {
    let first_output_us = row.arrival.0 + row.ttft_us.unwrap_or(0);
    let end_us = row.end_us().unwrap_or(first_output_us);
    let (start_us, end_us) = match metric {
        Metric::Ttft => (row.arrival.0, first_output_us),
        Metric::Stall | Metric::Tpot => (first_output_us, end_us),
        _ => (row.arrival.0, end_us),
    };
    Span { start_us, end_us }
}

impl Aligned {
    /// `None` if no request has a value.
    pub fn of(parts: &[Part], class: &str, metric: Metric) -> Option<Self> {
        let mut aligned = Self {
            values: PerRun(Vec::new()),
            typical: Vec::new(),
            spans: PerRun(Vec::new()),
            scheduled_us: Vec::new(),
        };
        for part in parts {
            aligned.add(part, class, metric);
        }
        let all_values = aligned.values.iter().flatten().copied();
        let slowest = all_values.filter(|ms| ms.is_finite()).reduce(f64::max)?;
        for part in &mut aligned.values.0 {
            for value in part
                .baseline
                .iter_mut()
                .chain(&mut part.candidate)
                .flatten()
            {
                *value = value.min(slowest).max(RESOLUTION_MS).ln();
            }
            aligned
                .typical
                .push(part.each(|runs| by_request(runs, 0.5)));
        }
        Some(aligned)
    }

    fn add(&mut self, part: &Part, class: &str, metric: Metric) {
        let pairs_in = |number: usize| {
            let pairs = part.pairings[number].classes.get(class);
            pairs.into_iter().flat_map(|pairs| pairs.iter())
        };
        let indices: HashMap<(u64, u32), usize> = pairs_in(0)
            .map(|pair| pair.baseline.key())
            .zip(0..)
            .collect();
        let mut scheduled_us = Vec::from_iter(pairs_in(0).map(|pair| pair.baseline.scheduled_us()));
        let requests = scheduled_us.len();
        let mut values = part.runs.each(|runs| vec![vec![f64::NAN; requests]; *runs]);
        let mut spans = part
            .runs
            .each(|runs| vec![vec![Span::default(); requests]; *runs]);
        for side in Side::BOTH {
            for run in 0..part.runs[side] {
                for pair in pairs_in(run) {
                    let row = pair.of(side);
                    if let Some(&index) = indices.get(&row.key()) {
                        values[side][run][index] = metric.ranking_failures(row).unwrap_or(f64::NAN);
                        spans[side][run][index] = span(row, metric);
                    }
                }
            }
        }
        let all_runs = || values.baseline.iter().chain(&values.candidate);
        let is_whole: Vec<bool> = (0..requests)
            .map(|index| all_runs().all(|run| !run[index].is_nan()))
            .collect();
        keep_where(&mut scheduled_us, &is_whole);
        for side in Side::BOTH {
            for run in 0..part.runs[side] {
                keep_where(&mut values[side][run], &is_whole);
                keep_where(&mut spans[side][run], &is_whole);
            }
        }
        self.values.0.push(values);
        self.spans.0.push(spans);
        self.scheduled_us.push(scheduled_us);
    }

    /// The requests of all parts, each counted once.
    pub fn requests(&self) -> usize {
        self.scheduled_us.iter().map(Vec::len).sum()
    }

    /// A request's value halfway between the sides.
    pub fn usual(&self, part: usize, request: usize) -> f64 {
        let typical = &self.typical[part];
        f64::midpoint(typical.baseline[request], typical.candidate[request])
    }
}

fn keep_where<T>(values: &mut Vec<T>, keeps: &[bool]) {
    let mut keeps = keeps.iter();
    values.retain(|_| keeps.next() == Some(&true));
}
