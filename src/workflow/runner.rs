//! What `check` and `sweep` need of a server, and how a real one gives it.

use std::cell::Cell;
use std::sync::Arc;

use super::Watcher;
use crate::analysis::{self, CaveatKind, Criteria, Failures, Measured, Metric, wording};
use crate::dispatch::Overflow;
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{
    self, EvalSet, ExportedRequest, LastRun, Live, Probed, Readiness, Replay, RunOptions,
    TargetOptions, Workload,
};
use crate::spill;
use crate::table::run_file::RunFile;
use crate::trace::{EndedBy, ReplayRecord, ReplicaSign, Table, WarmUp};

/// A real server or a modelled one. `probe` comes before all else, and `plan` before `run`.
pub trait Runner {
    /// Learns whatever `workload` needs that is not yet known of the server.
    async fn probe(&mut self, workload: &Workload) -> Result<()>;
    /// The part of a run's record that says which server this is.
    fn identity(&self) -> ReplayRecord;
    /// Applies the user's choice to the requests that the server's context cannot hold.
    fn fit(&self, workload: &mut Workload, overflow: Overflow) -> Result<()>;
    async fn warm_up(&mut self, workload: &Workload, name: &str) -> Result<WarmUp>;
    /// The run of the last warm-up, which may have been interrupted.
    fn take_warm_up(&mut self) -> Option<Measured>;
    /// Whether a server that is being started or stopped is ready. This may be called before
    /// `probe`.
    async fn readiness(&self) -> Result<Readiness>;
    /// Whether a server that is being stopped still listens. This works after an interruption too.
    async fn is_listening(&self) -> bool;

    /// Whether the server's metrics show requests that are not ours. None of ours may be open.
    async fn has_other_users(&self) -> Result<bool>;

    /// The server's record with what its metrics say, and a sign that the address leads to several
    /// replicas, if there is one.
    async fn layout(&self) -> Result<(ReplayRecord, Option<ReplicaSign>)>;
    fn has_a_pool_for_each_model(&self) -> bool;
    /// Forgets what is known of a server that was stopped, so that it is probed again.
    fn forget(&mut self);
    /// Waits for the server to finish what an earlier run left it.
    async fn await_idle(&self, last_run: LastRun) -> Result<()>;

    /// For each question: right, wrong or no answer.
    async fn answer(&self, eval_set: &EvalSet, workload: &Workload) -> Result<Vec<Option<bool>>>;
    /// Sets the workload of the runs that follow, and returns lines that describe the server.
    fn plan(&mut self, workload: Workload) -> Vec<String>;
    /// Makes a run, and returns it even if it was interrupted. Storing it in `out` is left to the
    /// caller.
    async fn run(&self, options: &RunOptions, name: &str, out: Option<&RunFile>) -> Result<Table>;
}

pub struct RealServer<'a> {
    target: TargetOptions,
    watcher: &'a dyn Watcher,
    interrupt: &'a Flag,
    probed: Option<Probed>,
    /// Whether a workload has been probed for. Later ones may be only a part of its trace.
    has_probed: bool,
    replay: Option<Replay>,
    warm_up: Cell<Option<Table>>,
}

impl<'a> RealServer<'a> {
    pub fn new(target: TargetOptions, watcher: &'a dyn Watcher, interrupt: &'a Flag) -> Self {
        Self {
            target,
            watcher,
            interrupt,
            probed: None,
            has_probed: false,
            replay: None,
            warm_up: Cell::new(None),
        }
    }

    fn probed(&self) -> &Probed {
        self.probed.as_ref().expect("a server is probed first")
    }

    pub fn replay(&self) -> &Replay {
        self.replay.as_ref().expect("a run is planned first")
    }

    /// Sends the load, from now on, through a proxy in front of the server that was probed.
    pub fn reroute(&mut self, connection: crate::net::ClientOptions) {
        if let Some(probed) = &mut self.probed {
            probed.reroute(connection);
        }
    }

    /// Makes a run without a display of its progress, for one of many small ones.
    pub async fn run_unwatched(&self, options: &RunOptions) -> Result<Table> {
        (self.replay())
            .run(options, None, Arc::default(), self.interrupt)
            .await
    }

    pub fn export(&self, workload: &Workload) -> Vec<ExportedRequest> {
        self.probed().export(workload)
    }

    /// Waits for a step that has measured nothing yet, unless the user interrupts it.
    async fn interruptible<T>(&self, step: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            result = step => Ok(result),
            () = self.interrupt.wait() => Err(Error::Interrupted),
        }
    }

    async fn run_watched(
        &self,
        replay: &Replay,
        options: &RunOptions,
        name: &str,
        out: Option<&RunFile>,
    ) -> Result<Table> {
        let live = Arc::new(Live::default());
        let _display = self.watcher.watch(name, live.clone());
        // A few files are held open, since connections may use up all others and the run must still
        // be stored.
        let _spare_files = [(); 4].map(|()| std::fs::File::open("/dev/null"));
        spill::prepare_for_a_run();
        let run = replay.run(options, out, live, self.interrupt).await?;
        if run
            .manifest
            .replay
            .as_ref()
            .is_some_and(|record| record.ended_by == Some(EndedBy::Disk))
        {
            self.watcher.say(
                "error: the run was stopped, since the disk could take no more of it. Free some \
                 space there",
            );
        }
        Ok(run)
    }

    async fn send_first_few(
        &self,
        server: &Probed,
        workload: &Workload,
        name: &str,
    ) -> Result<Measured> {
        const REQUESTS: usize = 8;
        let first_few = Workload {
            schedule: workload.schedule.first_few(REQUESTS),
            ..workload.clone()
        };
        let run = self
            .run_watched(
                &server.clone().plan(first_few),
                &RunOptions::default(),
                name,
                None,
            )
            .await?;
        let measured = Measured::of(&run);
        self.warm_up.set(Some(run));
        if self.interrupt.is_set() {
            Err(Error::Interrupted)
        } else {
            Ok(measured)
        }
    }
}

/// The shortest time to a first token and for a token, since the first requests also load kernels.
/// Without streams a token's time includes a share of the prefill.
fn times_of(run: &Measured) -> WarmUp {
    let least = |metric: Metric| {
        run.rows
            .iter()
            .filter_map(|row| metric.of(&row))
            .reduce(f64::min)
    };
    let of_whole_replies = || {
        let replies = run
            .rows
            .iter()
            .filter(|row| row.succeeded && row.output_tokens > Some(1));
        replies
            .filter_map(|row| Some(Metric::E2e.of(&row)? / f64::from(row.output_tokens?)))
            .reduce(f64::min)
    };
    WarmUp {
        first_token_ms: least(Metric::Ttft).or_else(|| least(Metric::E2e)),
        token_ms: least(Metric::Tpot).or_else(of_whole_replies),
    }
}

impl Runner for RealServer<'_> {
    async fn probe(&mut self, workload: &Workload) -> Result<()> {
        if !self
            .probed
            .as_ref()
            .is_some_and(|probed| probed.covers(workload))
        {
            let mut target = self.target.clone();
            if std::mem::replace(&mut self.has_probed, true) {
                let models = &workload.schedule.trace.rows.contents().models;
                (target.model_map).retain(|name, _| models.iter().any(|own| **own == **name));
            }
            self.probed = Some(
                self.interruptible(Probed::connect(target, workload))
                    .await??,
            );
        }
        Ok(())
    }

    fn identity(&self) -> ReplayRecord {
        self.probed().identity()
    }

    fn fit(&self, workload: &mut Workload, overflow: Overflow) -> Result<()> {
        self.probed().fit(workload, overflow)
    }

    /// Sends a few requests that are not measured, since a server loads weights and compiles
    /// kernels on its first requests. If they fail only under `ignore_eos`, that option is dropped.
    /// If they all fail without it too, that is an error.
    async fn warm_up(&mut self, workload: &Workload, name: &str) -> Result<WarmUp> {
        let run = self.send_first_few(self.probed(), workload, name).await?;
        if let Some(gone) = analysis::server_gone(&run) {
            return Err(Error::runtime(format!(
                "{name}: {}. {}",
                gone.detail,
                wording::remedy(&gone.detail)
            )));
        }
        let failures = Failures::of(run.rows.iter());
        let may_be_from_forcing = run
            .rows
            .count(|row| row.failed && matches!(row.status, Some(200 | 500)));
        if may_be_from_forcing * 2 > run.rows.len()
            && let Some(unforced) = self.probed().unforced()
            && !self
                .send_first_few(&unforced, workload, name)
                .await?
                .rows
                .any(|row| row.failed)
        {
            self.watcher.say(&format!(
                "{name}: replies fail under ignore_eos ({failures}) and not without it, so it is \
                 left out"
            ));
            self.probed = Some(unforced);
            return Ok(WarmUp::default());
        }
        // The failure of a request or two is no error here, since it may be what the run is meant
        // to show.
        if failures.total() == run.rows.len() && run.rows.len() > 2 {
            return Err(Error::runtime(format!(
                "{name}: every request failed ({failures}), though the server serves small ones, \
                 so no load was sent. Its log will say why"
            )));
        }
        Ok(times_of(&run))
    }

    fn take_warm_up(&mut self) -> Option<Measured> {
        self.warm_up.take().as_ref().map(Measured::of)
    }

    async fn readiness(&self) -> Result<Readiness> {
        if self.interrupt.is_set() {
            return Err(Error::Interrupted);
        }
        self.interruptible(replay::readiness(self.target.clone()))
            .await
    }

    async fn is_listening(&self) -> bool {
        replay::readiness(self.target.clone()).await != Readiness::Absent
    }

    async fn has_other_users(&self) -> Result<bool> {
        self.interruptible(self.probed().has_other_users()).await
    }

    async fn layout(&self) -> Result<(ReplayRecord, Option<ReplicaSign>)> {
        self.interruptible(self.probed().layout()).await
    }

    fn has_a_pool_for_each_model(&self) -> bool {
        self.probed().has_a_pool_for_each_model()
    }

    fn forget(&mut self) {
        self.probed = None;
        self.replay = None;
    }

    async fn await_idle(&self, last_run: LastRun) -> Result<()> {
        if !self
            .interruptible(self.probed().await_idle(last_run))
            .await?
        {
            self.watcher
                .say("the server is still busy, though none of our requests is open");
        }
        Ok(())
    }

    async fn answer(&self, eval_set: &EvalSet, workload: &Workload) -> Result<Vec<Option<bool>>> {
        self.interruptible(self.probed().answer(eval_set, workload))
            .await?
    }

    fn plan(&mut self, workload: Workload) -> Vec<String> {
        // The old plan is dropped first, so that two plans of a large trace are not held at once.
        self.replay = None;
        self.replay
            .insert(self.probed().clone().plan(workload))
            .findings()
    }

    async fn run(&self, options: &RunOptions, name: &str, out: Option<&RunFile>) -> Result<Table> {
        self.run_watched(self.replay(), options, name, out).await
    }
}

/// Fails if the server has other users. Load would slow them, and their requests would spoil the
/// measurement.
pub async fn refuse_other_users(runner: &impl Runner, criteria: &Criteria) -> Result<()> {
    if criteria.accepted.contains(&CaveatKind::ForeignTraffic) || !runner.has_other_users().await? {
        return Ok(());
    }
    Err(Error::runtime(format!(
        "there can be no verdict: the metrics of {} show someone else's requests, so it gets no \
         load. Take it out of service, or load it anyway with --accept {}",
        runner.identity().target,
        CaveatKind::ForeignTraffic
    )))
}

/// Makes a run and stores it, also when it is interrupted.
pub async fn run_and_store(
    runner: &impl Runner,
    options: &RunOptions,
    name: &str,
    out: &RunFile,
) -> Result<Measured> {
    let mut run = runner.run(options, name, Some(out)).await?;
    out.store(&mut run)?;
    Ok(Measured::of(&run))
}
