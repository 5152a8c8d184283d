//! The loop of a check. It asks a policy for the next pair of runs, and makes them one side at a
//! time.

use std::time::Duration;

use super::policy::{Policy, Workloads};
use super::runs::{RunKind, Runs, ended_in_silence};
use super::servers::Servers;
use crate::analysis::{self, CaveatDetail, Evidence, Measured, Report, Side};
use crate::error::{Error, Result};
use crate::replay::{LastRun, RunOptions, Workload};
use crate::trace::RunEnd;
use crate::workflow::results_folder::ResultsFolder;
use crate::workflow::runner::{Runner, run_and_store};

pub struct Check<'a, R> {
    pub workload: Workload,
    pub servers: Servers<'a, R>,
    /// The check goes on even if the baseline cannot carry the load.
    pub allows_overload: bool,
    pub out: &'a ResultsFolder,
}

/// One run that a policy has asked for.
struct RunRequest {
    kind: RunKind,
    side: Side,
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
    pub async fn run(
        mut self,
        mut policy: impl Policy,
        stored_baselines: Vec<Measured>,
    ) -> Result<Report> {
        let mut runs = Runs::default();
        runs.latency.baseline = stored_baselines;
        let ending = self.measure(&mut policy, &mut runs).await;
        runs.unprepared = self.servers.unprepared();
        self.servers.stop().await;
        match ending {
            Ok(Next::Overloaded(report)) => return Ok(*report),
            Err(error) if !policy.is_out_of_time() => return Err(error),
            _ => {}
        }
        for side in self.servers.present() {
            runs.warm_ups[side] = self.servers.get_mut(side).runner.take_warm_up();
        }
        let mut evidence = policy.evidence(runs, self.servers.criteria)?;
        evidence.add_quality(self.servers.quality());
        Ok(evidence.decide())
    }

    async fn measure(&mut self, policy: &mut impl Policy, runs: &mut Runs) -> Result<Next> {
        self.servers
            .probe_first(&mut self.workload, self.out)
            .await?;
        let workloads = policy.workloads(&self.workload);
        // A server that fails its warm-up should do so before the other has spent time on a run.
        for side in self.servers.up_at_the_start() {
            self.servers
                .prepare(side, &self.workload, &workloads)
                .await?;
        }
        let mut pairs = 0;
        while let Some(kind) = policy.next_pair(runs, self.servers.criteria) {
            let mut next = Next::Continue;
            for side in order_in_pair(self.servers.present(), pairs) {
                let request = self.request(policy, kind, side, runs.of_kind(kind)[side].len() + 1);
                let run = self.keep_or_make(&request, &workloads, runs).await?;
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
            if matches!(next, Next::Stop) {
                break;
            }
            pairs += 1;
        }
        Ok(Next::Stop)
    }

    fn request(
        &self,
        policy: &impl Policy,
        kind: RunKind,
        side: Side,
        number: usize,
    ) -> RunRequest {
        let name = match kind {
            RunKind::Latency => policy.run_name(side, number),
            RunKind::Capacity => format!("{side} at saturation {number}"),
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
            name,
            file: kind.file_name(side, number),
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
        server.plan(request.kind, workloads);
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
        if let Some(cache_warming) = &workloads.cache_warming {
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
