//! `tailgate replay`: makes one run on one server.

use std::path::PathBuf;

use super::setup::{ServerSetup, claim_run_file};
use crate::analysis::{self, Criteria, Measured, Verdict};
use crate::dispatch::Shard;
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{RunOptions, Workload};
use crate::store;
use crate::table::run_file::RunFile;
use crate::units::{counted, timestamp};
use crate::workflow::Watcher;
use crate::workflow::outline::{outline, warn_of_losses};
use crate::workflow::reports::ReportPaths;
use crate::workflow::runner::{RealServer, Runner};
use crate::workflow::traffic::{TrafficOptions, TrafficOrigin};

pub struct ReplayCommand {
    pub traffic: TrafficOptions,
    pub criteria: Criteria,
    pub out: Option<PathBuf>,
    pub reports: ReportPaths,
}

impl ReplayCommand {
    /// The lines that say what would be sent.
    pub fn dry_run(&self, watcher: &dyn Watcher) -> Result<Vec<String>> {
        Ok(outline(&self.workload(watcher)?.schedule))
    }

    pub async fn run(&self, server: ServerSetup, watcher: &dyn Watcher) -> Result<Option<Verdict>> {
        let run_file = self.claim_run_file()?;
        let mut taken = self.traffic.inputs();
        taken.extend(run_file.iter().map(|file| file.path().into()));
        let reports = self.reports.claim(&taken)?;
        let workload = self.workload(watcher)?;

        let interrupt = Flag::set_by_signal()?;
        let log = run_file
            .as_ref()
            .map(|file| file.path().with_extension("server.log"));
        let (mut runner, started) = server.start(log, watcher, &interrupt).await?;
        self.prepare(&mut runner, workload, &server.options, watcher)
            .await?;
        reports.remove_earlier()?;
        let mut run = runner
            .run(&server.options, "replay", run_file.as_ref())
            .await?;
        drop(runner);

        // What was measured is shown even if the disk cannot take it.
        let stored = run_file.map_or(Ok(()), |file| file.store(&mut run));
        server.stop(started, watcher, &interrupt).await;
        let run = Measured::of(&run);
        let report = analysis::report(&run, &self.criteria)?;
        let delivered = reports.deliver(&report, watcher);
        stored.and(delivered)?;
        // Without an SLO there is no verdict, but the exit code still says whether the run can be
        // trusted.
        if report.verdict.is_none() && (report.is_in_doubt() || !run.is_run()) {
            return Ok(Some(Verdict::Inconclusive));
        }
        Ok(report.verdict)
    }

    fn workload(&self, watcher: &dyn Watcher) -> Result<Workload> {
        let source = self.traffic.open(&self.criteria, watcher)?;
        if self.traffic.needs_full_load(&self.criteria) {
            source.workload(self.traffic.full_load(&source, watcher))
        } else {
            source.workload(self.traffic.load.clone())
        }
    }

    fn claim_run_file(&self) -> Result<Option<RunFile>> {
        let Some(mut path) = self.out.clone() else {
            return match self.traffic.origin {
                TrafficOrigin::Trace(_) => Err(Error::input(
                    "where should the run go? Give --out run.parquet",
                )),
                TrafficOrigin::MadeUp(_) => Ok(None),
            };
        };
        if let Some(Shard { index, count }) = self.traffic.load.shard
            && (store::ends_with_slash(&path) || path.is_dir())
        {
            path.push(format!("shard-{index}-of-{count}.parquet"));
        }
        claim_run_file(&path, self.reports.existing, &self.traffic.inputs()).map(Some)
    }

    /// Probes the server and plans the run, and says what both found.
    async fn prepare(
        &self,
        runner: &mut RealServer<'_>,
        mut workload: Workload,
        options: &RunOptions,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        runner.probe(&workload).await?;
        runner.fit(&mut workload, self.traffic.overflow)?;
        let outline = outline(&workload.schedule);
        if !self.criteria.slos.is_empty() {
            warn_of_losses(&workload.schedule, &self.criteria, watcher);
        }
        let identity = runner.identity();
        let version = identity.server.version.unwrap_or_default();
        let mut lines = vec![format!(
            "{} is {} {version}",
            identity.target, identity.server.dialect
        )];
        lines.extend(runner.plan(workload));
        for (what, requests) in runner.replay().not_reproduced() {
            lines.push(format!(
                "not reproduced in {}: {what}",
                counted(*requests, "request")
            ));
        }
        lines.extend(outline);
        if let Some(start) = options.start_at {
            lines.push(format!("the run starts at {}", timestamp(start.0)));
        }
        for line in &lines {
            watcher.say(line);
        }
        Ok(())
    }
}
