//! The rule for several pairs of runs. Within one pair, drift between runs looks exactly like a
//! change in the server; only more runs tell the two apart.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use rayon::prelude::*;

use super::aligned::Aligned;
use super::parts::{self, Part};
use super::slowdowns::{Events, slowdowns};
use super::speed::{Speed, SpeedEffect};
use super::split::Split;
use super::stalls::Pauses;
use crate::analysis::cell::{Basis, Bound, Cell, QUANTILES, TAIL};
use crate::analysis::metric::Metric;
use crate::analysis::policy::*;

use crate::analysis::stats::quantile;
use crate::analysis::stats::repeated::{self, Values};
use crate::analysis::tolerance::Tolerance;
use crate::analysis::verdict::BySide;
use crate::trace::Name;

/// What all classes and metrics have in common.
struct Comparison<'a> {
    parts: &'a [Part<'a>],
    speed: Speed,
    pauses: Pauses,
    tolerances: &'a [Tolerance],
    /// The share of each false-alarm rate that this comparison may spend.
    alarm_share: f64,
    /// The number of classes times the number of their metrics.
    series: usize,
}

/// One metric of one class.
struct Series<'a> {
    class: &'a Name,
    metric: Metric,
    aligned: Aligned,
    pauses: Events,
    slowdowns: Events,
    /// The values without what pauses added. `None` if the candidate's stalls are more or longer
    /// than chance explains.
    without_pauses: Option<Values>,
}

/// The cells of the latencies. There are none if no request has a time in every run.
pub fn judge(parts: &[Part], tolerances: &[Tolerance], alarm_share: f64) -> Vec<Cell> {
    let Some(speed) = Speed::of(parts) else {
        return Vec::new();
    };
    let mut measured = BTreeSet::new();
    for (class, pairs) in parts::pairings(parts).flat_map(|pairing| &pairing.classes) {
        measured.extend(pairs.metrics(class).map(|metric| (class, metric)));
    }
    let comparison = Comparison {
        parts,
        speed,
        pauses: Pauses::of(parts),
        tolerances,
        alarm_share,
        series: measured.len(),
    };
    measured
        .into_par_iter()
        .filter_map(|(class, metric)| comparison.cells(class, metric))
        .flatten_iter()
        .collect()
}

impl Comparison<'_> {
    fn cells(&self, class: &Name, metric: Metric) -> Option<[Cell; 3]> {
        let aligned = Aligned::of(self.parts, class, metric)?;
        let tolerance = Tolerance::of(self.tolerances, class, metric);
        let pauses = self.pauses.events(tolerance);
        let slowdowns = slowdowns(&aligned, metric, tolerance);
        let has_rare_stalls = pauses.chance.min(slowdowns.chance) > RARE_STALLS_CHANCE
            && !pauses.candidate_has_one_over(LONGEST_PAUSE_MS)
            && !slowdowns.candidate_has_one_over(LONGEST_BACKLOG_MS);
        let series = Series {
            without_pauses: has_rare_stalls.then(|| self.pauses.set_aside(&aligned)),
            class,
            metric,
            aligned,
            pauses,
            slowdowns,
        };
        let level = CELL_ALARMS * self.alarm_share / self.series as f64;
        let has_slow_kind =
            LazyCell::new(|| Split::slow_kind(self.parts, class, metric, level).is_some());
        Some(QUANTILES.map(|q| self.cell(&series, q, &|| *has_slow_kind)))
    }

    /// A cell with the quantiles of all runs as they were measured.
    fn measured(&self, series: &Series, q: f64) -> Cell {
        let measured = BySide::from_fn(|side| {
            let values = series.aligned.values.in_balance(side).flatten();
            quantile::of_unsorted(&mut Vec::from_iter(values.map(|value| value.exp())), q)
        });
        let cell = Cell::new(
            series.class,
            series.metric,
            Some(q),
            [measured.baseline, measured.candidate],
            parts::requests_of_class(self.parts, series.class, series.aligned.requests()),
            self.tolerances,
        );
        let needed = quantile::well_sampled_from(q).div_ceil(parts::repeats(self.parts));
        let needed = needed.max(MIN_PAIRS);
        Cell {
            requests_needed: (cell.requests < needed).then_some(needed),
            ..cell
        }
    }

    fn cell(&self, series: &Series, q: f64, has_slow_kind: &dyn Fn() -> bool) -> Cell {
        let measured = self.measured(series, q);
        let values = series
            .without_pauses
            .as_ref()
            .unwrap_or(&series.aligned.values);
        let effect = (self.speed).effect_on(&series.aligned, values, q, measured.tolerance);
        let values = without_chance(series, &effect);
        let change = repeated::change(&values, q);
        let (from_drift, speed_error) = if effect.is_drift {
            let slowness = effect.slowness.value;
            (effect.slope * slowness, effect.slope_error * slowness)
        } else {
            (0.0, effect.slope * effect.slowness.standard_error())
        };
        let error = change.standard_error().hypot(speed_error);
        let mut cell = measured
            .clone()
            .with_ratio((change.value - from_drift).exp());
        let level = CELL_ALARMS * self.alarm_share / (self.series * QUANTILES.len()) as f64;

        let observations = cell.requests * parts::repeats(self.parts);
        let is_tested =
            cell.requests >= MIN_PAIRS && observations as f64 * (1.0 - q) >= LEAST_BEYOND;
        let worse = if is_tested && cell.looks_worse() && measured.looks_worse() {
            self.confirmation(series, &values, &cell, &effect, level)
                .or_else(|| has_slow_kind().then_some(Basis::SlowKind))
        } else {
            None
        };
        // A failure shows the loss that the users of the candidate would have had.
        if worse.is_some() {
            cell = measured;
        }
        let ratio = cell.ratio.expect("a latency has a ratio");
        let margin = (change.critical_t(FALSE_PASSES) * error).min(20.0).exp();
        let [low, high] = [ratio / margin, ratio * margin];
        cell.interval = Some([low, high]);
        let has_bound = q == TAIL && series.metric != Metric::Stall;
        cell.bound = has_bound.then_some(Bound {
            likely: ratio,
            at_most: high,
            from_drift: if worse.is_some() {
                1.0
            } else {
                from_drift.exp()
            },
        });
        let confirmable = (allowed_rise(&cell) + change.critical_t(level) * error).min(20.0);
        cell.detectable = is_tested.then(|| confirmable.exp_m1().max(cell.tolerance));

        let is_better = is_tested && change.value + change.critical_t(level) * error < 0.0;
        // The worst stall of a run is often one of the rare stalls that any server has.
        let may_be_chance = series.metric == Metric::Stall && series.without_pauses.is_some();
        cell.suspect = !may_be_chance && is_over_for_sure(&cell, low);
        cell.settle(worse, is_better.then_some(Basis::ScoreTest));
        cell
    }

    /// The first test that confirms a cell which is over its tolerance. `level` is one cell's share
    /// of the false alarms.
    fn confirmation(
        &self,
        series: &Series,
        values: &Values,
        cell: &Cell,
        effect: &SpeedEffect,
        level: f64,
    ) -> Option<Basis> {
        let q = cell.quantile?;
        let has_risen = |allowed, level| repeated::has_risen(values, q, allowed, level);

        if has_risen(allowed_rise(cell) + effect.most_from_drift(level), level) {
            Some(Basis::ScoreTest)
        } else if self.speed.is_slower(SERVER_ALARMS * self.alarm_share)
            && has_risen(allowed_rise(cell), FALSE_ALARMS)
        {
            Some(Basis::SlowerRuns)
        } else if q == 0.5 {
            None
        } else if series.pauses.chance < CELL_ALARMS * self.alarm_share {
            Some(Basis::MorePauses)
        } else {
            (series.slowdowns.chance < level).then_some(Basis::MoreSlowdowns)
        }
    }
}

/// The values with each run at the mean speed of its side. Stalls are set aside only if that takes
/// about as much from both sides. Otherwise they are the candidate's fault.
fn without_chance(series: &Series, effect: &SpeedEffect) -> Values {
    let with_stalls = effect.level_out(&series.aligned.values);
    let Some(without_pauses) = &series.without_pauses else {
        return with_stalls;
    };
    let mut values = effect.level_out(without_pauses);
    for part in 0..values.0.len() {
        if values.has_steady_median(part) {
            repeated::winsorise(&mut values.0[part].baseline);
            repeated::winsorise(&mut values.0[part].candidate);
        }
    }
    if repeated::excess_removed(&with_stalls, &values).is_positive(RARE_STALLS_CHANCE) {
        with_stalls
    } else {
        values
    }
}

/// The rise that a test must show the cell to exceed.
fn allowed_rise(cell: &Cell) -> f64 {
    SHOWN_RISE * cell.tolerance.ln_1p()
}

/// Whether the whole interval is over the tolerance. Chance stalls often do that to a p99 or to the
/// worst stall, so those must be doubled too.
fn is_over_for_sure(cell: &Cell, low: f64) -> bool {
    let [Some(before), Some(after)] = cell.values() else {
        return false;
    };
    let is_steady = cell.quantile <= Some(TAIL) && cell.metric != Metric::Stall;
    cell.exceeds(before, before * low, cell.tolerance)
        && (is_steady || cell.is_far_over(before, after, OUTLIER))
}
