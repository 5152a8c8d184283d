//! The servers of a check, and all that each needs before a run: a start, a pre-flight and a warm-up.

use std::time::{Duration, Instant};

use super::host::{Host, Started};
use crate::analysis::{Criteria, Quality, Side};
use crate::dispatch::{Overflow, Schedule};
use crate::error::{Error, Result};
use crate::replay::{EvalSet, Readiness, RunOptions, Workload};
use crate::units::{counted, span};
use crate::workflow::Watcher;
use crate::workflow::results_folder::ServerNow;
use crate::workflow::runner::{Runner, refuse_other_users};

const POLL_EVERY: Duration = Duration::from_millis(200);
/// The longest that a ready command, or the port of a server that was stopped, is waited for.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Server<R> {
    pub side: Side,
    pub runner: R,
    pub options: RunOptions,
    host: Option<Host>,
    started: Option<Started>,
    is_probed: bool,
    is_warm: bool,
    is_fitted: bool,
    /// What it was when it was last warmed up. It may have been stopped since.
    pub seen: Option<ServerNow>,
    answers: Option<Vec<Option<bool>>>,
}

impl<R: Runner> Server<R> {
    pub fn new(side: Side, runner: R, options: RunOptions, host: Option<Host>) -> Self {
        Self {
            side,
            runner,
            options,
            host,
            started: None,
            is_probed: false,
            is_warm: false,
            is_fitted: false,
            seen: None,
            answers: None,
        }
    }

    async fn start(&mut self, watcher: &dyn Watcher) -> Result<()> {
        let Some(host) = self.host.as_ref().filter(|_| self.started.is_none()) else { return Ok(()) };
        let side = self.side;
        if self.runner.readiness().await? != Readiness::Absent {
            return Err(Error::runtime(format!(
                "a server already answers at the {side}'s URL, and would be measured in its place. Stop that server, or leave out --{side}-start"
            )));
        }
        watcher.say(&format!("{side}: starting"));
        let began = Instant::now();
        let started = self.started.insert(host.start()?);
        let see_log =
            host.log.as_ref().map(|log| format!(" Its output is in {}.", log.display())).unwrap_or_default();
        while self.runner.readiness().await? != Readiness::Ready || !host.says_ready(started, PATIENCE).await
        {
            if let Some(status) = started.failure() {
                return Err(Error::runtime(format!("--{side}-start failed ({status}).{see_log}")));
            }
            if began.elapsed() > host.timeout {
                return Err(Error::runtime(format!(
                    "the {side} was not ready after {}. Check its URL, or raise --ready-timeout.{see_log}",
                    span(host.timeout.as_secs_f64())
                )));
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
        watcher.say(&format!("{side}: ready after {}", span(began.elapsed().as_secs_f64())));
        Ok(())
    }

    async fn stop(&mut self, watcher: &dyn Watcher) -> Result<()> {
        let Some(started) = self.started.take() else { return Ok(()) };
        let side = self.side;
        watcher.say(&format!("{side}: stopping"));
        drop(started);
        self.runner.forget();
        self.is_probed = false;
        self.is_warm = false;
        let began = Instant::now();
        while self.runner.is_listening().await {
            if began.elapsed() > PATIENCE {
                return Err(Error::runtime(format!(
                    "the {side} still answers, though it was stopped. Stop it by hand, and give --{side}-stop a command that does"
                )));
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
        Ok(())
    }
}

pub struct Servers<'a, R> {
    /// The baseline, unless its runs are stored, and then the candidate.
    pub all: Vec<Server<R>>,
    pub overflow: Overflow,
    /// With the share of its questions that the candidate may lose.
    pub eval_set: Option<(&'a EvalSet, f64)>,
    /// Nothing but the models that they are asked for can tell the two sides apart.
    pub share_an_address: bool,
    pub criteria: &'a Criteria,
    pub watcher: &'a dyn Watcher,
}

pub fn one_server() -> Error {
    Error::input(
        "--baseline and --candidate are one server, which would be compared with itself. Give two URLs, \
         or tell the sides apart with their start commands, or their own models, headers or keys",
    )
}

fn tokens_in(schedule: &Schedule) -> u64 {
    schedule.sendable().map(|(.., demand)| u64::from(demand.input) + u64::from(demand.output)).sum()
}

impl<R: Runner> Servers<'_, R> {
    /// Whether only one of them runs at a time.
    pub fn take_turns(&self) -> bool {
        self.all.len() > 1 && self.all.iter().all(|server| server.host.is_some())
    }

    /// Probes every server that can be up before the first run. Whatever either context cannot hold is changed for
    /// both, so that they get the same requests.
    ///
    /// With `must_see_all`, servers that take turns are both started, the baseline last.
    pub async fn probe_first(&mut self, workload: &mut Workload, must_see_all: bool) -> Result<()> {
        let indexes = match (self.take_turns(), must_see_all) {
            (false, _) => Vec::from_iter(0..self.all.len()),
            (true, false) => vec![0],
            (true, true) => vec![1, 0],
        };
        for index in indexes {
            self.probe(index, workload).await?;
            self.all[index].runner.fit(workload, self.overflow)?;
            self.all[index].is_fitted = true;
        }
        if self.take_turns() {
            return Ok(());
        }
        if self.share_an_address
            && self.all[0].runner.identity().models == self.all[1].runner.identity().models
        {
            return Err(one_server());
        }
        // Each look takes seconds, so both servers get theirs at once.
        let look = async |index: usize| match self.all.get(index) {
            Some(server) => refuse_other_users(&server.runner, self.criteria).await,
            None => Ok(()),
        };
        tokio::try_join!(look(0), look(1)).map(drop)
    }

    async fn probe(&mut self, index: usize, workload: &Workload) -> Result<()> {
        let take_turns = self.take_turns();
        if take_turns {
            self.all[1 - index].stop(self.watcher).await?;
        }
        let server = &mut self.all[index];
        server.start(self.watcher).await?;
        if !server.is_probed {
            server.runner.probe(workload).await?;
            if take_turns && server.seen.is_none() {
                refuse_other_users(&server.runner, self.criteria).await?;
            }
            server.is_probed = true;
        }
        Ok(())
    }

    /// Makes a server ready for runs of `workload`. True if it has only now become so.
    pub async fn prepare(&mut self, index: usize, workload: &Workload, warm_up: &Workload) -> Result<bool> {
        self.probe(index, workload).await?;
        let server = &mut self.all[index];
        let side = server.side;
        if !std::mem::replace(&mut server.is_fitted, true) {
            let mut fitted = workload.clone();
            server.runner.fit(&mut fitted, self.overflow)?;
            if tokens_in(&fitted.schedule) != tokens_in(&workload.schedule) {
                return Err(Error::input(format!(
                    "the {side}'s context is shorter than that of the runs so far. Give the shorter one with --context, and start anew"
                )));
            }
        }
        if std::mem::replace(&mut server.is_warm, true) {
            return Ok(false);
        }
        let warm_up = server.runner.warm_up(warm_up, &format!("{side} warm-up")).await?;
        server.options.warm_up = Some(warm_up);
        server.seen = Some(ServerNow { record: server.runner.identity(), warm_up });
        if let (Some((eval_set, _)), None) = (self.eval_set, &server.answers) {
            self.watcher.say(&format!("{side}: asking {}", counted(eval_set.places().len(), "question")));
            server.answers = Some(server.runner.answer(eval_set, workload).await?);
        }
        Ok(true)
    }

    /// A server that outlives its stop is named, but costs no result.
    pub async fn stop(&mut self) {
        for server in &mut self.all {
            if let Err(error) = server.stop(self.watcher).await {
                self.watcher.say(&format!("warning: {error}"));
            }
        }
    }

    /// The first side that has been asked and has not finished its warm-up.
    pub fn unprepared(&self) -> Option<Side> {
        let is_waited_for = |server: &&Server<R>| {
            server.seen.is_none() && (server.is_warm || !self.take_turns() && !server.is_probed)
        };
        self.all.iter().find(is_waited_for).map(|server| server.side)
    }

    /// `None` unless both sides were asked.
    pub fn quality(&self) -> Option<Quality> {
        let (eval_set, tolerance) = self.eval_set?;
        let [before, after] = [self.all.first()?, self.all.get(1)?].map(|server| server.answers.as_ref());
        Some(Quality::of(&eval_set.places(), [before?, after?], tolerance))
    }

    pub fn lacks_answers(&self, index: usize) -> bool {
        self.eval_set.is_some() && self.all[index].answers.is_none()
    }
}
