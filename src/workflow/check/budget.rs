//! The policy of a check within a budget of time. It asks for short pairs, analyses the data after
//! each, and stops as soon as the answer is certain. If the latencies pass, it asks for pairs at
//! saturation.

use std::time::Duration;

use super::excerpt::{self, Excerpt, FEWEST_TOKENS};
use super::policy::{OVERLOAD_AFTER, PAIRS_TO_FAIL, Policy};
use super::runs::{RunKind, Runs};
use super::workloads::{
    CACHE_WARMING_SLOTS, PartWorkloads, Workloads, closed_loop, with_output_of_at_most,
};
use crate::analysis::{
    self, CaveatDetail, CaveatKind, Cell, Coverage, Criteria, Effect, Evidence, Side, Status,
};
use crate::dispatch::Load;
use crate::error::{Error, Result};
use crate::render;
use crate::replay::Workload;

use crate::units::{counted, span};

/// The share of the budget that one run at saturation takes.
const SATURATION: f64 = 0.08;
/// A check may pass after this many pairs, after twice as many, and so on. If it could after every
/// pair, one of its many looks would pass a worse candidate by luck.
const PAIRS_TO_PASS: usize = 3;
const MAX_PAIRS: usize = 96;
const MAX_CAPACITY_PAIRS: usize = 4;
/// If requests of rare classes make up more of a run than this, an overload may be of our making,
/// and not the trace's.
const MAX_ADDED_SHARE: f64 = 0.25;
pub const LEAST_BUDGET: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub struct Budget<'a> {
    total: Duration,
    /// When the work must end, so that there is time to stop the servers and write the reports.
    pub deadline: Duration,
    /// The time since the command began.
    elapsed: &'a dyn Fn() -> Duration,
}

impl<'a> Budget<'a> {
    pub fn new(total: Duration, stops_servers: bool, elapsed: &'a dyn Fn() -> Duration) -> Self {
        let reserve = Duration::from_secs(if stops_servers { 35 } else { 5 });
        Self {
            total,
            deadline: total - reserve.min(total / 8),
            elapsed,
        }
    }
}

/// The plan and its time, in lines.
pub fn outline(excerpt: &Excerpt, total: Duration) -> Vec<String> {
    let coverage = excerpt.coverage(usize::MAX);
    let time = |share: f64| span(excerpt.budget.as_secs_f64() * share);
    let run = excerpt::run_length(excerpt.budget).div_duration_f64(excerpt.budget);
    let mut lines: Vec<String> = render::coverage::selection(&coverage)
        .into_iter()
        .map(|(label, line)| format!("{label}: {line}"))
        .collect();
    lines.extend([
        format!(
            "runs: {PAIRS_TO_PASS} pairs of up to {} each, and more pairs if those leave a doubt",
            time(run)
        ),
        format!(
            "capacity: one or two pairs of {} each, with {} open",
            time(SATURATION),
            counted(coverage.capacity_concurrency, "request")
        ),
        format!(
            "time: a clear regression shows after about {}, a pass after {}, and nothing takes \
             over {}",
            time(4.0 * run),
            time(6.0 * run + 2.0 * SATURATION),
            span(total.as_secs_f64())
        ),
    ]);
    lines
}

pub struct WithinBudget<'a> {
    budget: Budget<'a>,
    excerpt: &'a Excerpt,
    /// When the last pair of this candidate must have ended.
    pairs_end: Duration,
    /// What the latency pairs so far show.
    evidence: Option<Evidence>,
    pair_began: Duration,
    last_latency_pair: Duration,
    last_capacity_pair: Duration,
}

impl<'a> WithinBudget<'a> {
    pub fn new(budget: Budget<'a>, excerpt: &'a Excerpt) -> Self {
        Self {
            pairs_end: budget.deadline,
            budget,
            excerpt,
            evidence: None,
            pair_began: Duration::ZERO,
            last_latency_pair: Duration::ZERO,
            last_capacity_pair: Duration::ZERO,
        }
    }

    /// The pairs that could still change the answer, the most needed first.
    fn wanted_pairs(&self, runs: &Runs, criteria: &Criteria) -> Vec<RunKind> {
        let Some(evidence) = &self.evidence else {
            return vec![RunKind::Latency];
        };
        let report = evidence.clone().decide();
        let capacity = capacity_cell(runs, criteria);
        let pairs = runs.pairs(RunKind::Latency);
        let has_regressed = pairs >= PAIRS_TO_FAIL && evidence.has_regressed();
        if evidence.rules_out_a_verdict() || has_regressed || capacity.status == Status::Regressed {
            return Vec::new();
        }
        if pairs < PAIRS_TO_PASS {
            return vec![RunKind::Latency];
        }

        let mut wanted = Vec::new();
        let capacity_pairs = runs.pairs(RunKind::Capacity);
        // A cell without a ratio means that the runs were too short for the server, and another
        // would be too.
        let may_settle = capacity_pairs == 0
            || (capacity.ratio.is_some() && capacity_pairs < MAX_CAPACITY_PAIRS);
        if capacity.status == Status::Unknown && may_settle {
            wanted.push(RunKind::Capacity);
        }
        let withholds_a_pass = |kind| {
            let mut caveats = report.caveats.iter();
            caveats.any(|caveat| caveat.effect == Effect::NoPass && caveat.kind() == kind)
        };
        let may_pass =
            pairs.is_multiple_of(PAIRS_TO_PASS) && (pairs / PAIRS_TO_PASS).is_power_of_two();
        let is_unsettled = !may_pass
            || withholds_a_pass(CaveatKind::Unconfirmed)
            || withholds_a_pass(CaveatKind::TooFewSamples) && pairs < self.excerpt.parts.len();
        if is_unsettled && pairs < MAX_PAIRS {
            wanted.push(RunKind::Latency);
        }
        wanted
    }

    fn expected_time(&self, kind: RunKind) -> Duration {
        match kind {
            RunKind::Latency => self.last_latency_pair,
            RunKind::Capacity => self
                .last_capacity_pair
                .max(self.excerpt.budget.mul_f64(2.0 * SATURATION)),
        }
    }

    /// The run that the end of the budget has cut may have been slow, or its server may have hung.
    fn analyse_cut_run(&mut self, runs: &mut Runs, criteria: &Criteria) -> Result<()> {
        let cut_warm_up = Side::BOTH.into_iter().find_map(|side| {
            let run = runs.warm_ups[side].take_if(|run| run.manifest.was_cut_short())?;
            Some((side, run))
        });
        let Some((side, run)) = runs.cut_run.take().or(cut_warm_up) else {
            return Ok(());
        };
        let other = side.other();
        let other_runs = if run
            .rows
            .any(|row| row.concurrency > Some(CACHE_WARMING_SLOTS))
        {
            &runs.capacity[other]
        } else if runs.latency[other].is_empty() {
            runs.warm_ups[other].as_slice()
        } else {
            &runs.latency[other]
        };
        // Without the other side's runs, nobody knows how long these requests are normally silent.
        if other_runs.is_empty() {
            return Ok(());
        }
        let Some(hang) = analysis::hang(&run, other_runs) else {
            return Ok(());
        };
        if self.evidence.is_none() && side == Side::Candidate {
            let without_slos = Criteria {
                accepted: criteria.accepted.clone(),
                ..Criteria::default()
            };
            self.evidence = Some(analysis::compare_runs(other_runs, &[run], &without_slos)?);
        }
        runs.hang = Some((side, hang));
        Ok(())
    }

    /// The error for a budget that ended before the first pair did.
    fn nothing_to_compare(&self, runs: &Runs) -> Error {
        if let Some((side, hang)) = runs.hang {
            return Error::runtime(format!("{side}: {}. See its log", CaveatDetail::Hung(hang)));
        }
        let step = if let Some(side) = runs.unprepared {
            format!("the {side} had answered its pre-flight and its warm-up")
        } else if runs.latency.baseline.is_empty() {
            "the baseline had finished a run".into()
        } else {
            "the candidate had finished the run that the baseline did".into()
        };
        Error::runtime(format!(
            "the budget of {} ended before {step}. Give a larger --budget, or less load with \
             --replicas",
            span(self.budget.total.as_secs_f64()),
        ))
    }
}

impl Policy for WithinBudget<'_> {
    fn workloads(&self, workload: &Workload) -> Result<Workloads> {
        let excerpt = self.excerpt;
        let of_part = |part: usize| {
            let schedule = excerpt.cut(&workload.schedule, part);
            PartWorkloads::new(workload, schedule, &excerpt.parts[part].cache_warming)
        };
        let mut capacity = workload.clone();
        capacity.schedule.load = Load {
            duration: Some(excerpt.budget.mul_f64(SATURATION)),
            cuts_at_its_end: true,
            ..closed_loop(excerpt.coverage(1).capacity_concurrency)
        };
        capacity.schedule.set_entries(&excerpt.saturating);
        Ok(Workloads {
            warm_up: with_output_of_at_most(workload, FEWEST_TOKENS),
            parts: (0..excerpt.parts.len()).map(of_part).collect(),
            capacity: Some(capacity),
        })
    }

    fn limit_to(&mut self, share: f64) {
        let now = (self.budget.elapsed)();
        self.pairs_end = now + self.budget.deadline.saturating_sub(now).mul_f64(share);
    }

    fn overload_after(&self) -> Option<Duration> {
        let coverage = self.excerpt.coverage(1);
        let added: usize = coverage.added.values().sum();
        if added as f64 >= MAX_ADDED_SHARE * coverage.requests as f64 {
            return None;
        }
        let nearly_a_run = excerpt::arrivals(self.excerpt.budget).mul_f64(0.9);
        Some(OVERLOAD_AFTER.min(nearly_a_run))
    }

    fn next_pair(&mut self, runs: &Runs, criteria: &Criteria) -> Option<RunKind> {
        let wanted = self.wanted_pairs(runs, criteria);
        self.pair_began = (self.budget.elapsed)();
        wanted
            .into_iter()
            .find(|kind| self.pair_began + self.expected_time(*kind) < self.pairs_end)
    }

    fn run_name(&self, server: &str, number: usize) -> String {
        format!("{server} {number}")
    }

    fn on_pair(&mut self, kind: RunKind, runs: &Runs, criteria: &Criteria) -> Result<()> {
        let took = (self.budget.elapsed)() - self.pair_began;
        if kind == RunKind::Capacity {
            self.last_capacity_pair = took;
            return Ok(());
        }
        self.last_latency_pair = took;

        self.evidence = Some(analysis::compare_runs(
            &runs.latency.baseline,
            &runs.latency.candidate,
            criteria,
        )?);
        Ok(())
    }

    fn is_out_of_time(&self) -> bool {
        (self.budget.elapsed)() >= self.budget.deadline
    }

    fn evidence(&mut self, mut runs: Runs, criteria: &Criteria) -> Result<Evidence> {
        self.analyse_cut_run(&mut runs, criteria)?;
        let Some(mut evidence) = self.evidence.take() else {
            return Err(self.nothing_to_compare(&runs));
        };
        evidence.caveats.extend(runs.server_gone.take());
        if let Some(never_full) = runs
            .capacity
            .baseline
            .first()
            .and_then(analysis::never_full)
        {
            evidence.caveats.push(never_full.note());
        }
        let pairs = runs.pairs(RunKind::Latency);
        match runs.hang {
            Some((Side::Candidate, hang)) => evidence.add_hang(hang),
            Some((side, hang)) => {
                let detail = Box::new(CaveatDetail::Hung(hang));
                evidence.caveats.push(
                    CaveatDetail::OfSide {
                        side,
                        origin: None,
                        detail,
                    }
                    .no_pass(),
                );
            }
            None => {
                let too_few_pairs = effect_of_too_few_pairs(&evidence, pairs);
                evidence.add_capacity(capacity_cell(&runs, criteria));
                if let Some(effect) = too_few_pairs {
                    evidence.caveats.push(
                        CaveatDetail::TooFewPairs {
                            pairs,
                            needed: PAIRS_TO_PASS,
                        }
                        .with(effect),
                    );
                }
            }
        }
        evidence.add_coverage(Coverage {
            took_s: (self.budget.elapsed)().as_secs_f64(),
            pairs,
            capacity_pairs: runs.pairs(RunKind::Capacity),
            budget_s: self.budget.total.as_secs_f64(),
            slice: runs.slice.take(),
            ..self.excerpt.coverage(pairs)
        });
        Ok(evidence)
    }
}

fn effect_of_too_few_pairs(evidence: &Evidence, pairs: usize) -> Option<Effect> {
    if evidence.rules_out_a_verdict() {
        None
    } else if pairs < PAIRS_TO_FAIL {
        Some(Effect::NoVerdict)
    } else if pairs < PAIRS_TO_PASS && !evidence.has_failed() {
        Some(Effect::NoPass)
    } else {
        None
    }
}

fn capacity_cell(runs: &Runs, criteria: &Criteria) -> Cell {
    let pairs = runs.pairs(RunKind::Capacity);
    analysis::capacity_cell(
        [
            &runs.capacity.baseline[..pairs],
            &runs.capacity.candidate[..pairs],
        ],
        criteria,
    )
}
