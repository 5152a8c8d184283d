//! What the runs of both sides say about a latency, request by request. It needs two runs a side.

use std::collections::BTreeSet;

use super::aligned::align;
use super::claim::material_loss;
use super::pairing::Pairing;
use super::slowdowns::Slowdowns;
use crate::analysis::cell::{Basis, Bound, Cell, TAIL};
use crate::analysis::metric::Metric;
use crate::analysis::policy::*;
use crate::analysis::stats::repeated::{Drift, Estimate, Repeated};
use crate::analysis::verdict::BySide;
use crate::trace::Name;

pub struct OverRuns<'a> {
    pairings: &'a [Pairing<'a>],
    runs: BySide<usize>,
    drift: Drift,
    /// The share of the false-alarm rates that this interim analysis may spend.
    alarm_share: f64,
    /// How often a request met each side, over all classes.
    observations: usize,
}

/// What the runs show about one class and metric.
pub struct Evidence<'a> {
    over_runs: &'a OverRuns<'a>,
    values: Repeated,
    slowdowns: Slowdowns,
}

/// What the runs show about one cell.
pub struct Weighed {
    pub confirmation: Option<Basis>,
    /// The factor that drift in the runs' speeds may account for.
    pub from_drift: f64,
    pub bound: Option<Bound>,
    pub is_suspect: bool,
}

impl<'a> OverRuns<'a> {
    pub fn new(pairings: &'a [Pairing<'a>], runs: BySide<usize>, alarm_share: f64) -> Option<Self> {
        let runs_a_side = runs.baseline.min(runs.candidate);
        if runs_a_side < 2 {
            return None;
        }
        let classes: BTreeSet<&Name> = pairings[0].classes.keys().collect();
        let drift_in = |metric| {
            let aligned = classes
                .iter()
                .filter_map(|class| align(pairings, runs, class, metric));
            let values: Vec<Repeated> = aligned.map(|aligned| aligned.values).collect();
            let requests: usize = values
                .iter()
                .map(|class| class.typical.baseline.len())
                .sum();
            if requests < MIN_PAIRS && metric != Metric::E2e {
                return None;
            }
            Drift::of(&values)
        };
        let drift = drift_in(Metric::Tpot).or_else(|| drift_in(Metric::E2e))?;
        let requests: usize = pairings[0].classes.values().map(|pairs| pairs.len()).sum();
        Some(Self {
            pairings,
            runs,
            drift,
            alarm_share,
            observations: requests * runs_a_side,
        })
    }

    pub fn evidence(&'a self, class: &str, metric: Metric) -> Option<Evidence<'a>> {
        let aligned = align(self.pairings, self.runs, class, metric)?;
        Some(Evidence {
            over_runs: self,
            slowdowns: Slowdowns::of(&aligned, metric, &self.drift),
            values: aligned.values,
        })
    }

    /// Whether the candidate's runs are slower as a whole than the scatter of runs explains.
    fn is_slower(&self, tolerance: f64) -> bool {
        let slowness = self.drift.between_sides;
        let limit = tolerance.ln_1p();
        SLOWER_ALARMS.iter().any(|test| {
            slowness.value
                > (test.share_of_tolerance * limit)
                    .max(slowness.margin(test.alarms * self.alarm_share))
        })
    }
}

impl Evidence<'_> {
    /// `runs` has the cell's value in each run of each side.
    pub fn weigh(&self, cell: &Cell, q: f64, runs: &BySide<Vec<f64>>) -> Weighed {
        let OverRuns {
            drift, alarm_share, ..
        } = self.over_runs;
        let estimate = self.values.estimate(q, drift);
        let Estimate {
            change,
            slope,
            at_best,
            ..
        } = estimate;
        let slowness = drift.between_sides;
        let from_drift = SLOPE_ERROR
            * slope
            * slowness
                .value
                .min(slowness.margin(DRIFT_ALARMS * alarm_share))
                .max(0.0);
        let limit = cell.tolerance.ln_1p();
        let best = runs.each(|runs| runs.iter().copied().fold(f64::MAX, f64::min));
        let is_over = cell.looks_worse();
        let are_apart = runs.baseline.iter().all(|before| *before < best.candidate);
        let baseline_ms = cell.baseline_ms.unwrap_or(0.0);
        let is_over_the_floor = change.value.exp_m1() * baseline_ms > cell.metric.floor_ms();
        let is_consistent = is_over_the_floor
            && change.value - from_drift - change.margin(TAIL_ALARMS * alarm_share) > limit / 3.0
            && at_best - from_drift > limit / 2.0;
        let is_slower = are_apart
            && change.value > limit.max(2.0 * change.standard_error)
            && self.over_runs.is_slower(cell.tolerance);
        let alarms = if cell.metric == Metric::Stall {
            STALL_ALARMS
        } else {
            SLOWDOWN_ALARMS
        };
        let slows_more_often = q > 0.5 && self.slowdowns.chance_beyond_drift < alarms * alarm_share;

        let is_tested =
            cell.requests >= MIN_PAIRS && cell.requests as f64 * (1.0 - q) >= LEAST_BEYOND;
        let confirmation = if !is_tested {
            None
        } else if is_consistent {
            Some(Basis::SameRequests)
        } else if is_slower {
            Some(Basis::SlowerRuns)
        } else if slows_more_often {
            Some(Basis::MoreSlowdowns)
        } else {
            None
        };
        let seems_slower = q == 0.5
            && cell.metric != Metric::Stall
            && slowness.value > (SEEMS_SLOWER * limit).max(slowness.standard_error);
        Weighed {
            confirmation,
            from_drift: from_drift.exp(),
            bound: (q == TAIL && cell.metric != Metric::Stall).then(|| self.bound(cell, &estimate)),
            is_suspect: is_over && (seems_slower || is_consistent && q <= TAIL)
                || q == TAIL && self.may_slow_more_often(cell, best),
        }
    }

    /// A short run cannot confirm a fault that strikes at random, so there less evidence withholds
    /// a pass.
    fn may_slow_more_often(&self, cell: &Cell, best_run: BySide<f64>) -> bool {
        let shortness = AMPLE_OBSERVATIONS / self.over_runs.observations as f64;
        let level = (SUSPECT_SLOWDOWNS * shortness.powi(2)).clamp(SUSPECT_SLOWDOWNS, 0.51);
        let Slowdowns {
            chance,
            chance_beyond_drift,
            has_episode,
        } = self.slowdowns;
        // A stall in one of the baseline's runs must not hide what all of the candidate's show.
        if cell.looks_worse() || cell.exceeds(best_run.baseline, best_run.candidate, cell.tolerance)
        {
            has_episode || chance < level || chance_beyond_drift < 2.0 * SUSPECT_SLOWDOWNS
        } else {
            shortness > 2.0 && chance < level.min(SUSPECT_SLOWDOWNS_IN_SHORT_RUNS)
        }
    }

    fn bound(&self, cell: &Cell, estimate: &Estimate) -> Bound {
        let Estimate {
            mut change,
            slope,
            in_slowest,
            ..
        } = *estimate;
        let slowness = self.over_runs.drift.between_sides;
        let is_drift = slowness.value.abs()
            < (MOST_DRIFT * cell.tolerance).min(slowness.margin(LEAST_DRIFT_CHANCE));
        // Few requests place the quantile only roughly, so a loss anywhere beyond it counts.
        if cell.requests < ROUGHLY_PLACED {
            change.value = change.value.max(in_slowest);
        }
        let from_drift = if is_drift {
            (slope * slowness.value).min(material_loss(cell).ln_1p())
        } else {
            0.0
        };
        // Alpha spending applies to passes too, or one of many interim analyses would pass by luck.
        let false_passes = FALSE_PASSES * (2.0 * self.over_runs.alarm_share).clamp(0.3, 1.0);
        if !is_drift {
            change.standard_error = change.standard_error.hypot(slope * slowness.standard_error);
        }
        let likely = change.value - from_drift;
        Bound {
            likely: likely.exp(),
            at_most: (likely + change.margin(false_passes)).min(20.0).exp(),
            from_drift: from_drift.exp(),
        }
    }
}
