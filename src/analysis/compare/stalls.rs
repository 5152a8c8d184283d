//! Finds the pauses of a server. One pause hits every request in flight, so a tail of stalled
//! requests is only a few events, and quantiles and blocks both waste them. Counted as events, they
//! can be tested.

use super::aligned::{Aligned, Span, span};
use super::pairing::Pair;
use super::parts::{self, Part};
use super::slowdowns::Events;
use crate::analysis::metric::Metric;
use crate::analysis::policy::PAUSE;
use crate::analysis::stats::per_run::PerRun;
use crate::analysis::stats::quantile;
use crate::analysis::stats::repeated::Values;
use crate::analysis::verdict::{BySide, Side};

struct Pause {
    /// The time in which all requests that it stalled were open.
    within: Span,
    ms: f64,
}

/// The fewest pauses that would account for the requests that stalled on `side` alone.
fn pauses<'a>(pairs: impl Iterator<Item = Pair<'a>>, side: Side, usual_ms: f64) -> Vec<Pause> {
    let stalled = |pair: Pair| {
        let ms = Metric::Stall.of(pair.of(side))?;
        let other_ms = Metric::Stall.of(pair.of(side.other()))?.max(usual_ms);
        let within = span(pair.of(side), Metric::Stall);
        let is_stalled = ms > (PAUSE * other_ms).max(other_ms + Metric::Stall.floor_ms());
        is_stalled.then_some(Pause { within, ms })
    };
    let mut stalled: Vec<Pause> = pairs.filter_map(stalled).collect();
    stalled.sort_unstable_by_key(|pause| (pause.within.end_us, pause.within.start_us));
    let mut pauses: Vec<Pause> = Vec::new();
    for pause in stalled {
        match pauses.last_mut() {
            Some(last) if pause.within.start_us <= last.within.end_us => {
                last.within.start_us = last.within.start_us.max(pause.within.start_us);
                last.ms = last.ms.max(pause.ms);
            }
            _ => pauses.push(pause),
        }
    }
    pauses
}

/// The pauses of each run, in order.
pub struct Pauses(PerRun<Vec<Pause>>);

impl Pauses {
    pub fn of(parts: &[Part]) -> Self {
        let all_pairs = parts::pairings(parts).flat_map(|pairing| pairing.pairs());
        let mut stalls_ms: Vec<f64> = all_pairs
            .filter_map(|pair| Metric::Stall.of(&pair.baseline))
            .collect();
        let usual_ms = quantile::of_unsorted(&mut stalls_ms, 0.5).unwrap_or(0.0);
        let of_part = |part: &Part| {
            BySide::from_fn(|side| {
                let runs = part.pairings[..part.runs[side]].iter();
                runs.map(|pairing| pauses(pairing.pairs(), side, usual_ms))
                    .collect()
            })
        };
        Self(PerRun(parts.iter().map(of_part).collect()))
    }

    pub fn events(&self, tolerance: f64) -> Events {
        let lengths_ms = BySide::from_fn(|side| {
            let pauses = self.0.of_side(side).flatten();
            pauses.map(|pause| pause.ms).collect()
        });
        Events::of(&lengths_ms, self.0.runs(), tolerance)
    }

    /// In parts with too few runs to be winsorised, a request that met a pause or its backlog
    /// counts as no slower than it was on the other side.
    pub fn set_aside(&self, aligned: &Aligned) -> Values {
        aligned.values.map(|run, values| {
            let mut values = values.clone();
            if aligned.values.has_steady_median(run.part) {
                return values;
            }
            let pauses = &self.0[run];
            let others = &aligned.typical[run.part][run.side.other()];
            for (request, span) in aligned.spans[run].iter().enumerate() {
                let begun = pauses.partition_point(|pause| pause.within.start_us <= span.end_us);
                let was_met = pauses[..begun].last().is_some_and(|pause| {
                    span.start_us <= pause.within.end_us + (pause.ms * 1e3) as i64
                });
                if was_met {
                    values[request] = values[request].min(others[request]);
                }
            }
            values
        })
    }
}
