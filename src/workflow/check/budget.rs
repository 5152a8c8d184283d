//! A check that ends within a budget of time: short runs in pairs, a look at the data after each pair, and runs at
//! saturation.

use std::time::Duration;

use super::excerpt::{Excerpt, FEWEST_TOKENS};
use super::{Check, sides_in_pair};
use crate::analysis::{
    self, Caveat, Cell, Coverage, Criteria, Effect, Evidence, Finding, Hang, Kind, Measured, Report, Side,
    Status,
};
use crate::dispatch::{Load, Pace};
use crate::error::{Error, Result};
use crate::render;
use crate::replay::{RunOptions, Workload};
use crate::trace::Row;
use crate::units::{counted, span};
use crate::workflow::runner::Runner;

/// Shares of the budget: the time in which a run's requests arrive, the time for their last tokens after that, and a
/// run at saturation. Three pairs of the first and two of the last leave a fifth for all else.
pub const ARRIVALS: f64 = 0.055;
pub const LAST_TOKENS: f64 = 0.025;
const SATURATION: f64 = 0.08;
/// A pass takes this many pairs, and a failure one less.
const PAIRS_TO_PASS: usize = 3;
const MOST_PAIRS: usize = 8;
const MOST_CAPACITY_PAIRS: usize = 4;
const CACHE_WARMING_SLOTS: u32 = 8;
/// More added requests than this are a load that the trace does not have.
const TRUE_TO_THE_TRACE: f64 = 0.25;

pub const LEAST_BUDGET: Duration = Duration::from_secs(20);

pub struct Budget<'a> {
    pub total: Duration,
    /// When the work must end, so that there is time to stop the servers and write the reports.
    pub deadline: Duration,
    /// The time since the command began.
    pub elapsed: &'a dyn Fn() -> Duration,
}

impl<'a> Budget<'a> {
    pub fn new(total: Duration, stops_servers: bool, elapsed: &'a dyn Fn() -> Duration) -> Self {
        let reserve = Duration::from_secs(if stops_servers { 35 } else { 5 });
        Self { total, deadline: total - reserve.min(total / 8), elapsed }
    }
}

/// The plan and its time, in lines.
pub fn outline(coverage: &Coverage) -> Vec<String> {
    let time = |share: f64| span(coverage.budget_s * share);
    let run = ARRIVALS + LAST_TOKENS;
    let mut lines: Vec<String> = render::coverage::selection(coverage)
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
            "time: a clear regression shows after about {}, a pass after {}, and nothing takes over {}",
            time(4.0 * run),
            time(6.0 * run + 2.0 * SATURATION),
            time(1.0)
        ),
    ]);
    lines
}

/// The check's workload has the rows of the selection.
pub struct WithinBudget<'a, R> {
    pub check: Check<'a, R>,
    pub budget: Budget<'a>,
    pub excerpt: Excerpt,
}

/// What is sent in each kind of run.
struct Workloads {
    warm_up: Workload,
    cache_warming: Option<Workload>,
    latency: Workload,
    capacity: Workload,
}

#[derive(Clone, Copy, PartialEq)]
enum Pair {
    Latency,
    Capacity,
}

#[derive(Default)]
struct Progress {
    latency: [Vec<Measured>; 2],
    capacity: [Vec<Measured>; 2],
    evidence: Option<Evidence>,
    hang: Option<(Side, Hang)>,
    /// A server that did not survive saturation.
    gone: Option<Caveat>,
    /// How long the last pair of each kind took.
    took: [Duration; 2],
}

impl Progress {
    fn capacity_cell(&self, criteria: &Criteria) -> Cell {
        let pairs = self.capacity[0].len().min(self.capacity[1].len());
        analysis::capacity_cell(self.capacity.each_ref().map(|runs| &runs[..pairs]), &criteria.tolerances)
    }

    /// The pairs that could still change the answer, the most needed first.
    fn wanted(&self, capacity: &Cell) -> Vec<Pair> {
        let Some(evidence) = &self.evidence else { return vec![Pair::Latency] };
        let report = evidence.clone().decide();
        let pairs = self.latency[0].len();
        let has_failed = pairs > 1 && report.cells.iter().any(|cell| cell.status == Status::Regressed)
            || capacity.status == Status::Regressed;
        if evidence.is_spoilt() || has_failed {
            return Vec::new();
        }
        if pairs < PAIRS_TO_PASS {
            return vec![Pair::Latency];
        }
        let is_unsettled = report
            .caveats
            .iter()
            .any(|caveat| caveat.effect == Effect::NoPass && caveat.kind() == Kind::Unconfirmed);
        let capacity_pairs = self.capacity[0].len();
        // Another run that is too short for the server would tell no more.
        let may_settle =
            capacity_pairs == 0 || capacity.ratio.is_some() && capacity_pairs < MOST_CAPACITY_PAIRS;
        let capacity = (capacity.status == Status::Unknown && may_settle).then_some(Pair::Capacity);
        capacity.into_iter().chain((is_unsettled && pairs < MOST_PAIRS).then_some(Pair::Latency)).collect()
    }
}

fn with_at_most(workload: &Workload, tokens: impl Fn(&Row) -> u32) -> Workload {
    let mut schedule = workload.schedule.clone();
    schedule
        .change_demands(|row, demand| Ok(demand.with_output_of_at_most(tokens(row).max(row.sequences()))));
    Workload { schedule, ..workload.clone() }
}

impl<R: Runner> WithinBudget<'_, R> {
    pub async fn run(mut self) -> Result<Report> {
        let mut progress = Progress::default();
        let measured = self.measure(&mut progress).await;
        self.check.servers.stop().await;
        match measured {
            Ok(Some(overloaded)) => return Ok(overloaded),
            Err(error) if (self.budget.elapsed)() < self.budget.deadline => return Err(error),
            _ => {}
        }
        self.look_at_cut_run(&mut progress)?;
        let capacity = progress.capacity_cell(self.check.criteria);
        let pairs = progress.latency[0].len().min(progress.latency[1].len());
        let Some(mut evidence) = progress.evidence else {
            if let Some((side, hang)) = progress.hang {
                return Err(Error::runtime(format!("{side}: {}. See its log", Finding::Hung(hang))));
            }
            return Err(Error::runtime(format!(
                "the budget of {} ended before {}. Give a larger --budget, or less load with --replicas",
                span(self.budget.total.as_secs_f64()),
                if let Some(side) = self.check.servers.unprepared() {
                    format!("the {side} had answered its pre-flight and its warm-up")
                } else if progress.latency[0].is_empty() {
                    "the baseline had finished a run".into()
                } else {
                    "the candidate had finished the run that the baseline did".into()
                }
            )));
        };
        evidence.caveats.extend(progress.gone);
        evidence
            .caveats
            .extend(progress.capacity[0].first().and_then(analysis::never_full).map(Finding::note));
        match progress.hang {
            Some((Side::Candidate, hang)) => evidence.add_hang(hang),
            Some((side, hang)) => evidence.caveats.push(
                Finding::OfSide { side, origin: None, finding: Box::new(Finding::Hung(hang)) }.no_pass(),
            ),
            None => {
                // One pair of short runs cannot tell a regression from drift, and two rule out too little.
                let effect = if pairs < 2 { Effect::NoVerdict } else { Effect::NoPass };
                let is_too_few =
                    pairs < PAIRS_TO_PASS && !evidence.is_spoilt() && (pairs < 2 || !evidence.has_failed());
                evidence.add_capacity(capacity);
                evidence.caveats.extend(
                    is_too_few.then(|| Finding::TooFewPairs { pairs, needed: PAIRS_TO_PASS }.with(effect)),
                );
            }
        }
        evidence.add_coverage(Coverage {
            took_s: (self.budget.elapsed)().as_secs_f64(),
            pairs,
            capacity_pairs: progress.capacity[0].len().min(progress.capacity[1].len()),
            ..self.excerpt.coverage
        });
        evidence.add_quality(self.check.servers.quality());
        Ok(evidence.decide())
    }

    /// The run that the end of the budget has cut may have been slow, or its server may have hung.
    fn look_at_cut_run(&mut self, progress: &mut Progress) -> Result<()> {
        let mut warm_ups: Vec<_> = self
            .check
            .servers
            .all
            .iter_mut()
            .map(|server| (server.side, server.runner.take_warm_up()))
            .collect();
        let cut_warm_up = warm_ups
            .iter_mut()
            .find_map(|(side, run)| Some((*side, run.take_if(|run| run.manifest.was_cut_short())?)));
        let Some((side, run)) = self.check.cut_run.take().or(cut_warm_up) else { return Ok(()) };

        let other = 1 - side as usize;
        let is_at_saturation = run.rows.any(|row| row.concurrency > Some(CACHE_WARMING_SLOTS));
        let of_its_kind = if is_at_saturation { &progress.capacity[other] } else { &progress.latency[other] };
        let others = if of_its_kind.is_empty() && !is_at_saturation {
            warm_ups[other].1.as_slice()
        } else {
            of_its_kind
        };
        // Without the other side's runs, nobody knows what silence is usual for these requests.
        let Some(hang) = analysis::hang(&run, others).filter(|_| !others.is_empty()) else { return Ok(()) };
        if progress.evidence.is_none() && side == Side::Candidate {
            let criteria = Criteria { accepted: self.check.criteria.accepted.clone(), ..Criteria::default() };
            progress.evidence = Some(analysis::compare_runs(others, &[run], &criteria, 1.0)?);
        }
        progress.hang = Some((side, hang));
        Ok(())
    }

    /// Gives a report only if the baseline cannot carry the load.
    async fn measure(&mut self, progress: &mut Progress) -> Result<Option<Report>> {
        let workloads = self.prepare().await?;
        for number in 0.. {
            let wanted = progress.wanted(&progress.capacity_cell(self.check.criteria));
            let began = (self.budget.elapsed)();
            let fits = |pair: &Pair| {
                let least = if *pair == Pair::Capacity {
                    self.budget.total.mul_f64(2.0 * SATURATION)
                } else {
                    Duration::ZERO
                };
                began + progress.took[*pair as usize].max(least) < self.budget.deadline
            };
            let Some(pair) = wanted.into_iter().find(fits) else { break };
            for index in sides_in_pair(2, number) {
                if pair == Pair::Capacity {
                    let run =
                        self.run_at_saturation(index, progress.capacity[index].len() + 1, &workloads).await?;
                    let is_silent = analysis::hang(&run, &[]).is_some();
                    if let Some(gone) = analysis::server_gone(&run).filter(|_| !is_silent) {
                        let side = self.check.servers.all[index].side;
                        let origin = Some("at saturation".into());
                        progress.gone =
                            Some(Finding::OfSide { side, origin, finding: Box::new(gone.finding) }.no_pass());
                        return Ok(None);
                    }
                    progress.capacity[index].push(run);
                    continue;
                }
                let run = self.run_stretches(index, progress.latency[index].len() + 1, &workloads).await?;
                if let Some(overloaded) =
                    self.check.overloaded(index, progress.latency[index].len() + 1, &run)?
                {
                    return Ok(Some(overloaded));
                }
                progress.latency[index].push(run);
                let side = self.check.servers.all[index].side;
                if self.check.is_beyond_a_verdict(&progress.latency, side, &format!("the {side}"))? {
                    break;
                }
            }
            if pair == Pair::Capacity && self.has_hung(progress).await? {
                break;
            }
            progress.took[pair as usize] = (self.budget.elapsed)() - began;
            if pair == Pair::Latency {
                let [baselines, candidates] = &progress.latency;
                let share = analysis::alarm_share(baselines.len());
                progress.evidence =
                    Some(analysis::compare_runs(baselines, candidates, self.check.criteria, share)?);
            }
        }
        Ok(None)
    }

    /// After a pair at saturation. A server whose run ended in a silence has not been waited for yet.
    async fn has_hung(&self, progress: &mut Progress) -> Result<bool> {
        for server in &self.check.servers.all {
            let run = progress.capacity[server.side as usize].last().expect("the pair is complete");
            let hang = analysis::hang(run, &progress.capacity[1 - server.side as usize]);
            progress.hang = progress.hang.or(hang.map(|hang| (server.side, hang)));
            let is_silent = analysis::hang(run, &[]).is_some();
            if is_silent && progress.hang.is_none() && !self.check.servers.take_turns() {
                server.runner.await_idle(true).await?;
            }
        }
        Ok(progress.hang.is_some())
    }

    async fn prepare(&mut self) -> Result<Workloads> {
        let check = &mut self.check;
        check.servers.probe_first(&mut check.workload, check.out.replaces_results).await?;
        let added: usize = self.excerpt.coverage.added.values().sum();
        let is_true = (added as f64) < TRUE_TO_THE_TRACE * self.excerpt.coverage.requests as f64;
        let nearly_a_run = self.budget.total.mul_f64(0.9 * ARRIVALS);
        check.overload_after = check.overload_after.filter(|_| is_true).map(|usual| usual.min(nearly_a_run));
        let warm_up = with_at_most(&check.workload, |_| FEWEST_TOKENS);
        for index in 0..if check.servers.take_turns() { 1 } else { 2 } {
            check.servers.prepare(index, &check.workload, &warm_up).await?;
        }
        let all = &self.check.workload;
        let excerpt = &self.excerpt;
        let latency = Workload { schedule: excerpt.cut(&all.schedule), ..all.clone() };

        let closed_loop = |slots| Load { pace: Pace::Concurrency(slots), ..Load::default() };
        // Both plan the same rows, so that a shared block has the same words in each.
        let rows = latency
            .schedule
            .entries
            .iter()
            .chain(excerpt.cache_warming.iter().copied())
            .map(|entry| entry.row)
            .collect();
        let latency = Workload { schedule: latency.schedule.sending_only(&rows), ..latency };
        let mut cache_warming = with_at_most(&latency, |_| 1);
        cache_warming.schedule.load = closed_loop(CACHE_WARMING_SLOTS);
        cache_warming.schedule.set_entries(&excerpt.cache_warming);
        let mut capacity = all.clone();
        capacity.schedule.load = Load {
            duration: Some(self.budget.total.mul_f64(SATURATION)),
            cuts_at_its_end: true,
            ..closed_loop(excerpt.coverage.capacity_concurrency)
        };
        capacity.schedule.set_entries(&excerpt.saturating);
        let cache_warming = Some(cache_warming).filter(|workload| workload.schedule.planned().count() > 0);
        Ok(Workloads { warm_up, cache_warming, latency, capacity })
    }

    async fn run_stretches(
        &mut self,
        index: usize,
        repeat: usize,
        workloads: &Workloads,
    ) -> Result<Measured> {
        let check = &mut self.check;
        let side = check.servers.all[index].side;
        let file = super::run_file_name(side, repeat);
        if check.must_see_server_for(index, &file)? {
            check.servers.prepare(index, &check.workload, &workloads.warm_up).await?;
        }
        if let Some(run) = check.finished(index, &file)? {
            return Ok(run);
        }
        check.servers.prepare(index, &check.workload, &workloads.warm_up).await?;
        let mut options = check.options(index, repeat);
        let runner = &mut check.servers.all[index].runner;
        if let Some(cache_warming) = &workloads.cache_warming {
            options.warmed_salt = Some(format!("{:016x}", rand::random::<u64>()));
            runner.plan(cache_warming.clone());
            let run = runner.run(&options, &format!("{side} cache warm-up"), None).await?;
            if run.manifest.was_cut_short() {
                check.cut_run = Some((side, Measured::of(&run)));
                return Err(Error::Interrupted);
            }
            options.reset_cache = false;
        }
        runner.plan(workloads.latency.clone());
        check.run_and_store(index, &options, &format!("{side} {repeat}"), &file).await
    }

    async fn run_at_saturation(
        &mut self,
        index: usize,
        repeat: usize,
        workloads: &Workloads,
    ) -> Result<Measured> {
        let check = &mut self.check;
        let side = check.servers.all[index].side;
        let file = format!("capacity-{}", super::run_file_name(side, repeat));
        if check.must_see_server_for(index, &file)? {
            check.servers.prepare(index, &check.workload, &workloads.warm_up).await?;
        }
        if let Some(run) = check.finished(index, &file)? {
            return Ok(run);
        }
        check.servers.prepare(index, &check.workload, &workloads.warm_up).await?;
        let server = &mut check.servers.all[index];
        server.runner.plan(workloads.capacity.clone());
        // A kept salt would let each run at saturation hit the cache of the one before.
        let options = RunOptions { salt: None, ..server.options.clone() };
        let run =
            check.run_and_store(index, &options, &format!("{side} at saturation {repeat}"), &file).await?;

        if analysis::hang(&run, &[]).is_none() {
            check.servers.all[index].runner.await_idle(true).await?;
        }
        Ok(run)
    }
}
