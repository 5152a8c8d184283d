//! Counts how often requests were far slower in one run than in the others. Rare stalls do that on
//! any server, and so does a fault that strikes at random. Their number tells the two apart.

use super::aligned::{Aligned, Span};
use crate::analysis::metric::Metric;
use crate::analysis::policy::SLOWDOWN;
use crate::analysis::stats::per_run::RunIndex;
use crate::analysis::stats::quantile::binomial_tail;
use crate::analysis::verdict::BySide;

/// Events that each side's runs had, such as slowdowns or pauses.
#[derive(Clone, Copy)]
pub struct Events {
    /// The p-value of the candidate's share of them, if the servers were equal.
    pub chance: f64,
    pub longest_ms: BySide<f64>,
}

impl Events {
    /// `lengths_ms` has each side's events, and `runs` its number of runs.
    pub fn of(lengths_ms: &BySide<Vec<f64>>, runs: BySide<usize>, tolerance: f64) -> Self {
        let counts = lengths_ms.each(Vec::len);
        let expected = (1.0 + tolerance) * runs.candidate as f64;
        Self {
            chance: binomial_tail(
                counts.candidate,
                counts.baseline + counts.candidate,
                expected / (expected + runs.baseline as f64),
            ),
            longest_ms: lengths_ms.each(|lengths| lengths.iter().copied().fold(0.0, f64::max)),
        }
    }

    /// Whether the candidate had an event of over `ms`, and the baseline none of half that length.
    pub fn candidate_has_one_over(&self, ms: f64) -> bool {
        self.longest_ms.candidate > ms.max(2.0 * self.longest_ms.baseline)
    }
}

/// Slow requests that overlap or follow one another have one cause, and count once.
#[derive(Clone, Copy)]
struct Slowdown {
    last_request: usize,
    first_end_us: i64,
    last: Span,
    most_added_ms: f64,
}

impl Slowdown {
    /// A stall strikes all of its requests at one moment, so it is only as long as their delay.
    fn length_ms(&self) -> f64 {
        (self.last.start_us - self.first_end_us).max(0) as f64 / 1e3 + self.most_added_ms
    }
}

pub fn slowdowns(aligned: &Aligned, metric: Metric, tolerance: f64) -> Events {
    let by_run = (aligned.values).map(|run, _| lengths_in(aligned, metric, run));
    let lengths_ms = BySide::from_fn(|side| by_run.of_side(side).flatten().copied().collect());
    Events::of(&lengths_ms, by_run.runs(), tolerance)
}

fn lengths_in(aligned: &Aligned, metric: Metric, run: RunIndex) -> Vec<f64> {
    // The median of fewer than three runs is moved by a slowdown, so the other side stands in.
    let reference = if aligned.values.has_steady_median(run.part) {
        run.side
    } else {
        run.side.other()
    };
    let typical = &aligned.typical[run.part][reference];
    let mut slowdowns: Vec<Slowdown> = Vec::new();
    for (request, (value, typical)) in aligned.values[run].iter().zip(typical).enumerate() {
        if value - typical < SLOWDOWN.ln() || value.exp() - typical.exp() < metric.floor_ms() {
            continue;
        }
        let span = aligned.spans[run][request];
        let added_ms = if metric == Metric::Tpot {
            (span.end_us - span.start_us) as f64 / 1e3 * (1.0 - (typical - value).exp())
        } else {
            value.exp() - typical.exp()
        };
        match slowdowns.last_mut() {
            Some(open) if span.start_us <= open.last.end_us || request == open.last_request + 1 => {
                open.last_request = request;
                open.first_end_us = open.first_end_us.min(span.end_us);
                open.last.start_us = open.last.start_us.max(span.start_us);
                open.last.end_us = open.last.end_us.max(span.end_us);
                open.most_added_ms = open.most_added_ms.max(added_ms);
            }
            _ => slowdowns.push(Slowdown {
                last_request: request,
                first_end_us: span.end_us,
                last: span,
                most_added_ms: added_ms,
            }),
        }
    }
    slowdowns.iter().map(Slowdown::length_ms).collect()
}
