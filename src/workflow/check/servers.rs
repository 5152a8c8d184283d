//! The servers of a check, and all that each needs before a run: a start, a pre-flight and a
//! warm-up.

use super::runs::RunKind;
use super::workloads::Workloads;
use crate::analysis::{Criteria, Quality, Side};
use crate::dispatch::{Overflow, Schedule};
use crate::error::{Error, Result};
use crate::replay::{EvalSet, RunOptions, Workload};
use crate::trace::Table;
use crate::units::counted;
use crate::workflow::Watcher;
use crate::workflow::host::{Host, Started};
use crate::workflow::results_folder::{ResultsFolder, ServerNow};
use crate::workflow::runner::{Runner, refuse_other_users};

/// How far a server has come since it was last started.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unprobed,
    Probed,
    WarmingUp,
    Warm,
}

pub struct Server<R> {
    /// What its runs and its log are called: `baseline`, `candidate`, or `candidate2` among
    /// several.
    pub name: String,
    /// Only the models that they are asked for can tell this candidate from the baseline.
    pub shares_the_baselines_address: bool,
    pub runner: R,
    pub options: RunOptions,
    host: Option<Host>,
    started: Option<Started>,
    stage: Stage,
    /// The workload is known to fit this server's context.
    is_context_checked: bool,
    /// The kind of run that the runner has planned, and its part. A plan of a large trace takes
    /// long, so it is kept.
    planned: Option<(RunKind, usize)>,
    /// What the server was when it was last warmed up. It may have been stopped since.
    pub seen: Option<ServerNow>,
    /// For each question of `--quality`: right, wrong or no answer.
    answers: Option<Vec<Option<bool>>>,
}

impl<R: Runner> Server<R> {
    pub fn new(name: String, runner: R, options: RunOptions, host: Option<Host>) -> Self {
        Self {
            name,
            shares_the_baselines_address: false,
            runner,
            options,
            host,
            started: None,
            stage: Stage::Unprobed,
            is_context_checked: false,
            planned: None,
            seen: None,
            answers: None,
        }
    }

    /// Gives what the pre-flight found, unless such a run was planned already.
    pub fn plan(&mut self, kind: RunKind, part: usize, workloads: &Workloads) -> Vec<String> {
        if self.planned == Some((kind, part)) {
            return Vec::new();
        }
        let workload = match kind {
            RunKind::Latency => &workloads.parts[part].latency,
            RunKind::Capacity => workloads
                .capacity
                .as_ref()
                .expect("the policy has asked for such a run"),
        };
        self.planned = Some((kind, part));
        self.runner.plan(workload.clone())
    }

    pub async fn warm_cache(&mut self, workload: &Workload, options: &RunOptions) -> Result<Table> {
        self.planned = None;
        self.runner.plan(workload.clone());
        self.runner
            .run(options, &format!("{} cache warm-up", self.name), None)
            .await
    }

    async fn start(&mut self, watcher: &dyn Watcher) -> Result<()> {
        if let Some(host) = &self.host
            && self.started.is_none()
        {
            self.started = Some(host.start(&self.name, &self.runner, watcher).await?);
        }
        Ok(())
    }

    async fn stop(&mut self, watcher: &dyn Watcher) -> Result<()> {
        let (Some(host), Some(started)) = (&self.host, self.started.take()) else {
            return Ok(());
        };
        self.runner.forget();
        self.stage = Stage::Unprobed;
        self.planned = None;
        host.stop(started, &self.name, &self.runner, watcher).await
    }

    /// Both sides must get the same requests, so a server that is started late may not change any.
    fn check_context(&mut self, workload: &Workload, overflow: Overflow) -> Result<()> {
        if self.is_context_checked {
            return Ok(());
        }
        let mut fitted = workload.clone();
        self.runner.fit(&mut fitted, overflow)?;
        if tokens_in(&fitted.schedule) != tokens_in(&workload.schedule) {
            return Err(Error::input(format!(
                "the {}'s context is shorter than that of the runs so far. Give the shorter one \
                 with --context, and start anew",
                self.name
            )));
        }
        self.is_context_checked = true;
        Ok(())
    }
}

fn tokens_in(schedule: &Schedule) -> u64 {
    schedule
        .sendable()
        .map(|(.., demand)| u64::from(demand.input) + u64::from(demand.output))
        .sum()
}

/// The questions of `--quality`.
pub struct Questions {
    pub set: EvalSet,
    /// The share of them that the candidate may lose.
    pub tolerance: f64,
}

pub struct Servers<'a, R> {
    /// The baseline has no server if its runs are stored.
    pub baseline: Option<Server<R>>,
    pub candidates: Vec<Server<R>>,
    /// The index of the candidate whose turn it is. `Side::Candidate` means that one.
    pub current: usize,
    pub overflow: Overflow,
    pub questions: Option<Questions>,

    pub criteria: &'a Criteria,
    pub watcher: &'a dyn Watcher,
}

pub fn one_server() -> Error {
    Error::input(
        "--baseline and --candidate are one server, which would be compared with itself. Give two \
         URLs, or tell the sides apart with their start commands, or their own models, headers or \
         keys",
    )
}

impl<R: Runner> Servers<'_, R> {
    /// The sides that have a server.
    pub fn present(&self) -> Vec<Side> {
        Side::BOTH
            .into_iter()
            .filter(|side| *side == Side::Candidate || self.baseline.is_some())
            .collect()
    }

    pub fn get(&self, side: Side) -> &Server<R> {
        match side {
            Side::Baseline => self
                .baseline
                .as_ref()
                .expect("a stored baseline is not run"),
            Side::Candidate => &self.candidates[self.current],
        }
    }

    pub fn get_mut(&mut self, side: Side) -> &mut Server<R> {
        match side {
            Side::Baseline => self
                .baseline
                .as_mut()
                .expect("a stored baseline is not run"),
            Side::Candidate => &mut self.candidates[self.current],
        }
    }

    /// Candidates that are started by commands may share a GPU, so only one of them is up at a
    /// time.
    pub async fn turn_to(&mut self, candidate: usize) -> Result<()> {
        let earlier = std::mem::replace(&mut self.current, candidate);
        if earlier == candidate {
            return Ok(());
        }
        self.candidates[earlier].stop(self.watcher).await
    }

    /// Whether only one of the two sides runs at a time.
    pub fn take_turns(&self) -> bool {
        let is_started = |server: &Server<R>| server.host.is_some();
        self.baseline.as_ref().is_some_and(is_started) && is_started(self.get(Side::Candidate))
    }

    /// The sides whose servers can be up together before the first run.
    pub fn up_at_the_start(&self) -> Vec<Side> {
        if self.take_turns() {
            vec![Side::Baseline]
        } else {
            self.present()
        }
    }

    /// Probes the servers that are up at the start. What either context cannot hold is changed for
    /// both sides, so that they get the same requests.
    ///
    /// If earlier results are about to be replaced, servers that take turns are both tried first,
    /// the baseline last.
    pub async fn probe_first(
        &mut self,
        workload: &mut Workload,
        out: &ResultsFolder,
    ) -> Result<()> {
        let first = self.current;
        for candidate in 0..self.candidates.len() {
            if candidate != first && self.candidates[candidate].host.is_none() {
                self.turn_to(candidate).await?;
                self.probe_sides(workload, out).await?;
            }
        }
        self.turn_to(first).await?;
        // One candidate of several that does not start must not end the check of the others.
        if self.candidates.len() > 1 && self.get(Side::Candidate).host.is_some() {
            return self.probe_baseline(workload).await;
        }
        self.probe_sides(workload, out).await
    }

    async fn probe_baseline(&mut self, workload: &mut Workload) -> Result<()> {
        if self.baseline.is_none() {
            return Ok(());
        }
        self.probe(Side::Baseline, workload).await?;
        self.get(Side::Baseline)
            .runner
            .fit(workload, self.overflow)?;
        refuse_other_users(&self.get(Side::Baseline).runner, self.criteria).await
    }

    async fn probe_sides(&mut self, workload: &mut Workload, out: &ResultsFolder) -> Result<()> {
        let mut sides = self.up_at_the_start();
        if self.take_turns() && out.replaces_results {
            sides.insert(0, Side::Candidate);
        }
        for side in sides {
            self.probe(side, workload).await?;
            self.get(side).runner.fit(workload, self.overflow)?;
            self.get_mut(side).is_context_checked = true;
        }
        if self.take_turns() {
            return Ok(());
        }
        let models = |side| self.get(side).runner.identity().models;
        if self.get(Side::Candidate).shares_the_baselines_address
            && models(Side::Baseline) == models(Side::Candidate)
        {
            return Err(one_server());
        }
        // Looking for other users takes seconds, so it is done on both servers at once.
        let probes = self
            .present()
            .into_iter()
            .map(|side| refuse_other_users(&self.get(side).runner, self.criteria));
        futures_util::future::try_join_all(probes).await?;
        Ok(())
    }

    async fn probe(&mut self, side: Side, workload: &Workload) -> Result<()> {
        let take_turns = self.take_turns();
        let (watcher, criteria) = (self.watcher, self.criteria);
        if take_turns {
            self.get_mut(side.other()).stop(watcher).await?;
        }
        let is_one_of_several = side == Side::Candidate && self.candidates.len() > 1;
        let server = self.get_mut(side);
        server.start(watcher).await?;
        if server.stage == Stage::Unprobed {
            server.runner.probe(workload).await?;
            let is_late = take_turns || is_one_of_several && server.host.is_some();
            if is_late && server.seen.is_none() {
                refuse_other_users(&server.runner, criteria).await?;
            }
            server.stage = Stage::Probed;
        }
        Ok(())
    }

    /// Makes a server ready for runs, if it is not. `workload` has every request that any run may
    /// send.
    pub async fn prepare(
        &mut self,
        side: Side,
        workload: &Workload,
        workloads: &Workloads,
    ) -> Result<()> {
        self.probe(side, workload).await?;
        let server = match (side, &mut self.baseline) {
            (Side::Baseline, Some(baseline)) => baseline,
            _ => &mut self.candidates[self.current],
        };
        let name = server.name.clone();
        server.check_context(workload, self.overflow)?;
        if server.stage == Stage::Warm {
            return Ok(());
        }
        server.stage = Stage::WarmingUp;
        let warm_up = server
            .runner
            .warm_up(&workloads.warm_up, &format!("{name} warm-up"))
            .await?;
        server.stage = Stage::Warm;
        server.options.warm_up = Some(warm_up);
        server.seen = Some(ServerNow {
            record: server.runner.identity(),
            warm_up,
        });
        if let Some(questions) = &self.questions
            && server.answers.is_none()
        {
            self.watcher.say(&format!(
                "{name}: asking {}",
                counted(questions.set.places().len(), "question")
            ));
            server.answers = Some(server.runner.answer(&questions.set, workload).await?);
        }
        for line in server.plan(RunKind::Latency, 0, workloads) {
            self.watcher.say(&format!("{name}: {line}"));
        }
        Ok(())
    }

    /// A server that outlives its stop gets a warning. That costs no result.
    pub async fn stop(&mut self) {
        let watcher = self.watcher;
        for server in self.baseline.iter_mut().chain(&mut self.candidates) {
            if let Err(error) = server.stop(watcher).await {
                watcher.say(&format!("warning: {error}"));
            }
        }
    }

    /// The first side that was asked for its pre-flight or its first warm-up, and has not finished
    /// it.
    pub fn unprepared(&self) -> Option<Side> {
        self.present().into_iter().find(|side| {
            let server = self.get(*side);
            match server.stage {
                Stage::Unprobed => !self.take_turns(),
                Stage::WarmingUp => server.seen.is_none(),
                Stage::Probed | Stage::Warm => false,
            }
        })
    }

    /// `None` unless both sides were asked.
    pub fn quality(&self) -> Option<Quality> {
        let questions = self.questions.as_ref()?;
        let baseline = self.baseline.as_ref()?.answers.as_ref()?;
        let candidate = self.get(Side::Candidate).answers.as_ref()?;
        Some(Quality::of(
            &questions.set.places(),
            [baseline, candidate],
            questions.tolerance,
        ))
    }
}
