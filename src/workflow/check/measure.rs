//! The loop of a check. It asks a policy for the next pair of runs, and makes them one side at a
//! time. Several candidates share the baseline's runs.

use std::collections::HashMap;
use std::time::Duration;

use super::policy::Policy;
use super::runs::{RunKind, Runs, ended_in_silence};
use super::servers::Servers;
use super::slice;
use super::workloads::Workloads;
use crate::analysis::{self, CaveatDetail, Evidence, Measured, Report, Side, Verdict, bisect};
use crate::error::{Error, Result};
use crate::render;
use crate::replay::{LastRun, RunOptions, Workload};
use crate::table::export::{self, Format};
use crate::trace::RunEnd;
use crate::workflow::results_folder::{PAIRS_FILE, ResultsFolder, SLICE_FILE, file_of_candidate};
use crate::workflow::runner::{Runner, run_and_store};

pub struct Check<'a, R> {
    pub workload: Workload,
    pub servers: Servers<'a, R>,
    /// The check goes on even if the baseline cannot carry the load.
    pub allows_overload: bool,
    pub order: Order,
    pub out: &'a ResultsFolder,
}

/// How several candidates get their runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// Each gets a run in every round, until it has its answer.
    InRounds,
    /// They are in order, and only those are checked that it takes to find the first bad one.
    Bisect,
}

/// How far one candidate has come.
struct Progress<P> {
    policy: P,
    runs: Runs,
    /// The pairs of either kind.
    pairs: usize,
    is_finished: bool,
    report: Option<Result<Report>>,
}

/// What all candidates have in common.
struct Shared {
    workloads: Workloads,
    /// The baseline's runs by their files, if there are several candidates.
    baseline_runs: HashMap<String, Measured>,
    /// The side that was last asked for a run.
    at_work: Side,
    /// The parts that any run has sent.
    parts_sent: usize,
}

/// One run that a policy has asked for.
struct RunRequest {
    kind: RunKind,
    side: Side,
    /// The index of the part of the trace, in a latency run.
    part: usize,
    name: String,
    file: String,
    /// `Some` only for the one run that is watched for overload.
    overload_after: Option<Duration>,
}

/// What a run means for the rest of the check.
enum Next {
    Continue,
    /// No later run could bring a verdict back.
    Stop,
    /// Both sides would be overloaded alike, so the check ends with a report of this one run.
    Overloaded(Box<Report>),
}

/// Gives baseline, candidate, candidate, baseline, and so on. A machine that drifts one way then
/// favours neither side, and servers that take turns are restarted only once a pair.
fn order_in_pair(mut sides: Vec<Side>, pair: usize) -> Vec<Side> {
    if pair % 2 == 1 {
        sides.reverse();
    }
    sides
}

impl<R: Runner> Check<'_, R> {
    /// Takes a policy for each candidate, and gives its report, or the error that left it without
    /// one. A candidate that a bisection passed over has neither.
    pub async fn run<P: Policy>(
        mut self,
        policies: Vec<P>,
        stored_baselines: Vec<Measured>,
    ) -> Result<Vec<Option<Result<Report>>>> {
        let mut stored = vec![stored_baselines; policies.len()];
        let begin = |policy| {
            let mut runs = Runs::default();
            runs.latency.baseline = stored.pop().unwrap_or_default();
            Progress {
                policy,
                runs,
                pairs: 0,
                is_finished: false,
                report: None,
            }
        };
        let mut candidates: Vec<_> = policies.into_iter().map(begin).collect();
        let ending = self.measure(&mut candidates).await;
        candidates[self.servers.current].runs.unprepared = self.servers.unprepared();
        self.servers.stop().await;
        if !candidates[0].policy.is_out_of_time() {
            ending?;
        }
        let at_work = self.servers.current;
        for (index, candidate) in candidates.iter_mut().enumerate() {
            let was_tried = self.order == Order::InRounds || index == at_work;
            if candidate.report.is_none() && was_tried {
                self.servers.current = index;
                self.conclude(candidate);
            }
        }
        Ok(candidates
            .into_iter()
            .map(|candidate| candidate.report)
            .collect())
    }

    fn conclude(&mut self, candidate: &mut Progress<impl Policy>) {
        let mut runs = std::mem::take(&mut candidate.runs);
        for side in self.servers.present() {
            runs.warm_ups[side] = self.servers.get_mut(side).runner.take_warm_up();
        }
        runs.slice = Some(self.out.path().join(SLICE_FILE).display().to_string());
        let evidence = (self.write_pairs(&runs))
            .and_then(|()| candidate.policy.evidence(runs, self.servers.criteria));
        candidate.report = Some(evidence.map(|mut evidence| {
            evidence.add_quality(self.servers.quality());
            evidence.decide()
        }));
    }

    fn write_pairs(&self, runs: &Runs) -> Result<()> {
        if runs.pairs(RunKind::Latency) == 0 {
            return Ok(());
        }
        let name = file_of_candidate(&self.servers.get(Side::Candidate).name, PAIRS_FILE);
        let pairs = analysis::PairTable::of(&runs.latency.baseline, &runs.latency.candidate);
        (self.out.begin()?.file(&name)).write(|out| render::write_pairs(&pairs, out))
    }

    async fn measure(&mut self, candidates: &mut [Progress<impl Policy>]) -> Result<()> {
        let verdicts = |candidates: &[Progress<_>]| {
            let of_report = |report: &Result<Report>| match report {
                Ok(report) => report.verdict.unwrap_or(Verdict::Inconclusive),
                Err(_) => Verdict::Inconclusive,
            };
            Vec::from_iter(
                candidates
                    .iter()
                    .map(|candidate| candidate.report.as_ref().map(of_report)),
            )
        };
        if self.order == Order::Bisect {
            self.servers.current = bisect::next(&verdicts(candidates)).unwrap_or(0);
        }
        self.servers
            .probe_first(&mut self.workload, self.out)
            .await?;
        let mut shared = Shared {
            workloads: candidates[0].policy.workloads(&self.workload)?,
            baseline_runs: HashMap::new(),
            at_work: Side::Baseline,
            parts_sent: 0,
        };
        // A server that fails its warm-up should do so before the other has spent time on a run.
        if candidates.len() == 1 {
            for side in self.servers.up_at_the_start() {
                self.servers
                    .prepare(side, &self.workload, &shared.workloads)
                    .await?;
            }
        }
        if self.order == Order::Bisect {
            while let Some(index) = bisect::next(&verdicts(candidates)) {
                self.servers.turn_to(index).await?;
                let steps = bisect::steps_left(&verdicts(candidates));
                candidates[index].policy.limit_to(1.0 / steps as f64);
                while !candidates[index].is_finished {
                    self.take_turn(index, candidates, &mut shared).await?;
                }
                if candidates[index].report.is_none() {
                    self.conclude(&mut candidates[index]);
                }
            }
            return Ok(());
        }
        // Every other round runs backwards, so that a machine that drifts one way favours nobody.
        let mut round = Vec::from_iter(0..candidates.len());
        while !round.is_empty() {
            for index in &round {
                self.take_turn(*index, candidates, &mut shared).await?;
            }
            round.retain(|index| !candidates[*index].is_finished);
            round.reverse();
        }
        Ok(())
    }

    /// Makes one pair for a candidate, if its policy asks for one.
    async fn take_turn(
        &mut self,
        index: usize,
        candidates: &mut [Progress<impl Policy>],
        shared: &mut Shared,
    ) -> Result<()> {
        let has_rivals = candidates.len() > 1;
        let candidate = &mut candidates[index];
        if candidate.is_finished {
            return Ok(());
        }
        match self.make_pair(index, candidate, shared).await {
            Ok(Next::Continue) => candidate.pairs += 1,
            Ok(Next::Stop) => candidate.is_finished = true,
            Ok(Next::Overloaded(report)) => {
                for candidate in candidates {
                    candidate.is_finished = true;
                    candidate.report = Some(Ok(Report::clone(&report)));
                }
            }
            Err(error) => {
                let was_interrupted =
                    matches!(error, Error::Interrupted) || candidate.runs.cut_run.is_some();
                if !has_rivals || was_interrupted || shared.at_work == Side::Baseline {
                    return Err(error);
                }
                self.servers.watcher.say(&format!("warning: {error}"));
                candidate.is_finished = true;
                candidate.report = Some(Err(error));
            }
        }
        Ok(())
    }

    async fn make_pair(
        &mut self,
        index: usize,
        candidate: &mut Progress<impl Policy>,
        shared: &mut Shared,
    ) -> Result<Next> {
        let Progress { policy, runs, .. } = candidate;
        let Some(kind) = policy.next_pair(runs, self.servers.criteria) else {
            return Ok(Next::Stop);
        };
        shared.at_work = Side::Baseline;
        self.servers.turn_to(index).await?;
        let mut next = Next::Continue;
        for side in order_in_pair(self.servers.present(), candidate.pairs) {
            let number = runs.of_kind(kind)[side].len() + 1;
            let request = self.request(policy, kind, side, number, &shared.workloads);
            shared.at_work = side;
            let run = match shared.baseline_runs.get(&request.file) {
                Some(run) => run.clone(),
                None => self.keep_or_make(&request, &shared.workloads, runs).await?,
            };
            if side == Side::Baseline && self.servers.candidates.len() > 1 {
                shared
                    .baseline_runs
                    .insert(request.file.clone(), run.clone());
            }
            self.write_slice(&request, shared)?;
            next = match kind {
                RunKind::Latency => self.add_latency_run(&request, run, runs)?,
                RunKind::Capacity => add_capacity_run(side, run, runs),
            };
            if !matches!(next, Next::Continue) {
                break;
            }
        }
        if matches!(next, Next::Overloaded(_)) {
            return Ok(next);
        }
        if kind == RunKind::Capacity && matches!(next, Next::Continue) {
            next = self.check_for_hang(runs).await?;
        }
        policy.on_pair(kind, runs, self.servers.criteria)?;
        Ok(next)
    }

    /// A check within a budget keeps the parts that it has sent, whenever one more has been.
    fn write_slice(&self, request: &RunRequest, shared: &mut Shared) -> Result<()> {
        if shared.workloads.capacity.is_none() || request.part < shared.parts_sent {
            return Ok(());
        }
        shared.parts_sent = request.part + 1;
        let slice = slice::table(&shared.workloads.parts[..shared.parts_sent]);
        (self.out.begin()?.file(SLICE_FILE))
            .write(|out| export::write(&slice, Format::Parquet, out))
    }

    fn request(
        &self,
        policy: &impl Policy,
        kind: RunKind,
        side: Side,
        number: usize,
        workloads: &Workloads,
    ) -> RunRequest {
        let server = &self.servers.get(side).name;
        let (name, part) = match kind {
            RunKind::Latency => (
                policy.run_name(server, number),
                (number - 1) % workloads.parts.len(),
            ),
            RunKind::Capacity => (format!("{server} at saturation {number}"), 0),
        };
        let is_first = kind == RunKind::Latency && side == Side::Baseline && number == 1;
        let overload_after = if is_first && !self.allows_overload {
            policy.overload_after()
        } else {
            None
        };
        RunRequest {
            kind,
            side,
            part,
            name,
            file: kind.file_name(server, number),
            overload_after,
        }
    }

    /// Under `--resume`, a run of the earlier command is kept once its server has been seen to be
    /// the same.
    async fn keep_or_make(
        &mut self,
        request: &RunRequest,
        workloads: &Workloads,
        runs: &mut Runs,
    ) -> Result<Measured> {
        let side = request.side;
        if self.servers.get(side).seen.is_none() {
            self.servers
                .prepare(side, &self.workload, workloads)
                .await?;
        }
        if let Some(server) = &self.servers.get(side).seen
            && let Some(run) = self
                .out
                .finished_run(&request.file, server, self.servers.watcher)?
        {
            return Ok(run);
        }
        self.servers
            .prepare(side, &self.workload, workloads)
            .await?;
        let options = self.options(request, workloads, runs).await?;
        let server = self.servers.get_mut(side);
        server.plan(request.kind, request.part, workloads);
        let run = run_and_store(
            &server.runner,
            &options,
            &request.name,
            &self.out.run_file(&request.file)?,
        )
        .await?;
        if run.manifest.was_cut_short() {
            runs.cut_run = Some((side, run));
            return Err(Error::runtime(format!(
                "interrupted. The runs so far are in {}; `tailgate diff` compares any of them, \
                 and --resume goes on from there",
                self.out.path().display()
            )));
        }
        // A run at saturation leaves work behind. A silent server may have hung, so it is not
        // waited for yet.
        if request.kind == RunKind::Capacity && !ended_in_silence(&run) {
            server.runner.await_idle(LastRun::Cut).await?;
        }
        Ok(run)
    }

    /// The options of a run. If the policy has requests that warm the cache, this sends them.
    async fn options(
        &mut self,
        request: &RunRequest,
        workloads: &Workloads,
        runs: &mut Runs,
    ) -> Result<RunOptions> {
        let side = request.side;
        let mut options = self.servers.get(side).options.clone();
        if request.kind == RunKind::Capacity {
            // A kept salt would let each run at saturation hit the cache of the one before.
            options.salt = None;
            return Ok(options);
        }
        if request.overload_after.is_some() && mostly_streams(&self.workload) {
            options.overload_after = request.overload_after;
        }
        if let Some(cache_warming) = &workloads.parts[request.part].cache_warming {
            options.warmed_salt = Some(format!("{:016x}", rand::random::<u64>()));
            let run = self
                .servers
                .get_mut(side)
                .warm_cache(cache_warming, &options)
                .await?;
            if run.manifest.was_cut_short() {
                runs.cut_run = Some((side, Measured::of(&run)));
                return Err(Error::Interrupted);
            }
            options.reset_cache = false;
        }
        Ok(options)
    }

    fn add_latency_run(
        &self,
        request: &RunRequest,
        run: Measured,
        runs: &mut Runs,
    ) -> Result<Next> {
        let server_gone = analysis::server_gone(&run);
        if request.overload_after.is_some()
            && server_gone.is_none()
            && let Some(overload) = analysis::overload(&run)
        {
            let mut evidence = Evidence::of_table(&run, self.servers.criteria)?;
            evidence.add_overload(overload);
            return Ok(Next::Overloaded(Box::new(evidence.decide())));
        }
        let ended = run.manifest.replay.as_ref().map(|record| record.ended);
        let origin = run.origin.clone();
        runs.latency[request.side].push(run);
        let cause = match (server_gone, ended) {
            (Some(caveat), _) => caveat.detail.to_string(),
            (None, Some(RunEnd::ErrorStop | RunEnd::QueueStop)) => {
                "the run was stopped early".into()
            }
            (None, _) => return Ok(Next::Continue),
        };
        let name = &request.name;
        if runs.pairs(RunKind::Latency) == 0 {
            return Err(Error::runtime(format!(
                "{name}: {cause}. `tailgate report {origin}` shows its failures"
            )));
        }
        self.servers
            .watcher
            .say(&format!("{name}: {cause}. No further run is made."));
        Ok(Next::Stop)
    }

    /// After a pair at saturation, each side's silence can be held against the other side's.
    async fn check_for_hang(&self, runs: &mut Runs) -> Result<Next> {
        for side in Side::BOTH {
            let run = runs.capacity[side].last().expect("the pair is complete");
            if let Some(hang) = analysis::hang(run, &runs.capacity[side.other()]) {
                runs.hang = Some((side, hang));
                return Ok(Next::Stop);
            }
            if ended_in_silence(run) && !self.servers.take_turns() {
                self.servers
                    .get(side)
                    .runner
                    .await_idle(LastRun::Cut)
                    .await?;
            }
        }
        Ok(Next::Continue)
    }
}

fn add_capacity_run(side: Side, run: Measured, runs: &mut Runs) -> Next {
    if let Some(caveat) = analysis::server_gone(&run)
        && !ended_in_silence(&run)
    {
        let origin = Some("at saturation".into());
        runs.server_gone = Some(
            CaveatDetail::OfSide {
                side,
                origin,
                detail: Box::new(caveat.detail),
            }
            .no_pass(),
        );
        return Next::Stop;
    }
    runs.capacity[side].push(run);
    Next::Continue
}

/// A reply that does not stream looks like a request that waits, so many of them would look like a
/// growing queue.
fn mostly_streams(workload: &Workload) -> bool {
    let first_requests = workload.schedule.sendable().take(1000);
    first_requests
        .filter(|(_, row, _)| !row.shape.stream)
        .count()
        < 100
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sides_take_turns_at_going_first() {
        use Side::{Baseline, Candidate};
        let order: Vec<Side> = (0..3)
            .flat_map(|pair| order_in_pair(Side::BOTH.into(), pair))
            .collect();
        assert_eq!(
            order,
            [
                Baseline, Candidate, Candidate, Baseline, Baseline, Candidate
            ]
        );
    }
}
