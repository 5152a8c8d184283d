//! `check` and `sweep` on a modelled server, where no clock can make a client late.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Watcher;
use super::check::{Check, Server};
use super::results_folder::{Earlier, ResultsFolder, Settings as FolderSettings};
use super::runner::Runner;
use super::source::Source;
use super::sweep::Sweeper;
use crate::analysis::capacity::{Fleet, Over, Search, Stop, Sweep};
use crate::analysis::{Criteria, Report, Side, Slo, Verdict};
use crate::dispatch::{Load, Overflow};
use crate::error::{Error, Result};
use crate::replay::{EvalSet, Live, RunOptions, Workload};
use crate::sim::Settings;
use crate::sim::model::virtual_time;
use crate::synth::{Arrivals, ClassSpec, Lengths, Spec};
use crate::table::run_file::RunFile;
use crate::trace::{ReplayRecord, Table};

struct Silent;

impl Watcher for Silent {
    fn say(&self, _: &str) {}

    fn watch(&self, _: &str, _: Arc<Live>) -> Box<dyn Send> {
        Box::new(())
    }
}

struct Modelled<'a> {
    settings: Settings,
    workload: Option<Workload>,
    /// The user interrupts the run after these.
    runs_left: &'a Cell<u32>,
}

impl Runner for Modelled<'_> {
    async fn probe(&mut self, _: &Workload) -> Result<()> {
        Ok(())
    }

    fn identity(&self) -> ReplayRecord {
        ReplayRecord::default()
    }

    fn fit(&self, _: &mut Workload, _: Overflow) -> Result<()> {
        Ok(())
    }

    async fn warm_up(&mut self, _: &Workload, _: &str) -> Result<()> {
        Ok(())
    }

    async fn await_idle(&self, _: bool) -> Result<()> {
        Ok(())
    }

    async fn answer(&self, _: &EvalSet, _: &Workload) -> Result<Vec<Option<bool>>> {
        Err(Error::input("a model answers no questions"))
    }

    fn plan(&mut self, workload: Workload) -> Vec<String> {
        self.workload = Some(workload);
        Vec::new()
    }

    async fn run(&self, options: &RunOptions, name: &str, _: Option<&RunFile>) -> Result<Table> {
        self.runs_left.set(self.runs_left.get().checked_sub(1).ok_or(Error::Interrupted)?);
        let schedule = &self.workload.as_ref().unwrap().schedule;
        let mut run = virtual_time::run(schedule, options.stop_conditions, self.settings.clone());
        // Without noise, repeats would be the same file.
        run.manifest.replay.as_mut().unwrap().salt = name.into();
        Ok(run)
    }
}

/// Four slots, and ten steps of 10 ms for each request: 40 requests a second.
fn server(slowdown: u32, runs_left: &Cell<u32>) -> Modelled<'_> {
    let settings = Settings {
        slots: 4,
        noise: 0.0,
        step: Duration::from_millis(10) * slowdown,
        step_per_request: Duration::ZERO,
        prefill_per_token: Duration::ZERO,
        ..Settings::default()
    };
    Modelled { settings, workload: None, runs_left }
}

/// Ten requests a second for a minute.
fn source() -> Source {
    let classes = vec![ClassSpec::new("chat", 1.0, Lengths::fixed(100), Lengths::fixed(10))];
    let spec = Spec { requests: 600, rate: 10.0, arrivals: Arrivals::default(), classes, seed: 0 };
    Source::of_trace(spec.table().unwrap(), None, None)
}

fn folder(path: &Path) -> ResultsFolder {
    ResultsFolder::claim(
        path,
        Earlier::Resume,
        &FolderSettings::new("test", crate::trace::REPLAY_VERSION, [], BTreeMap::new()),
        |_| false,
        &[],
    )
    .unwrap()
}

async fn check(path: &Path, slowdown: u32, runs_left: &Cell<u32>) -> Result<Report> {
    let side =
        |side, slowdown| Server { side, runner: server(slowdown, runs_left), options: RunOptions::default() };
    let check = Check {
        workload: source().workload(Load::default())?,
        servers: vec![side(Side::Baseline, 1), side(Side::Candidate, slowdown)],
        stored_baselines: Vec::new(),
        overflow: Overflow::Stop,
        repeats: 3,
        criteria: &Criteria::default(),
        eval_set: None,
        out: &folder(path),
        watcher: &Silent,
    };
    check.run().await
}

async fn sweep(path: &Path, runs_left: &Cell<u32>) -> Sweep {
    let sweeper = Sweeper {
        name: "test".into(),
        search: Search { over: Over::Speed, levels: Vec::new(), start: 1.0, max_level: 100.0, max_steps: 20 },
        source: &source(),
        load: Load::default(),
        options: RunOptions::default(),
        overflow: Overflow::Stop,
        fleet: Fleet { gpus_per_replica: 1.0, peak_rate: Some(100.0), ..Fleet::default() },
        peak_window: Duration::from_secs(10),
        criteria: &Criteria { slos: vec![Slo::parse("ttft:p95<100ms").unwrap()], ..Criteria::default() },
        out: &folder(path),
        watcher: &Silent,
    };
    sweeper.run(server(1, runs_left)).await.unwrap()
}

#[tokio::test]
async fn a_check_passes_a_twin_and_fails_a_server_at_half_the_speed() {
    for (slowdown, verdict) in [(1, Verdict::Pass), (2, Verdict::Fail)] {
        let report = check(tempfile::tempdir().unwrap().path(), slowdown, &Cell::new(6)).await.unwrap();
        assert_eq!(report.verdict, Some(verdict), "{}", report.headline);
    }
}

#[tokio::test]
async fn a_check_that_is_resumed_makes_only_the_runs_that_are_missing() {
    let place = tempfile::tempdir().unwrap();
    assert!(matches!(check(place.path(), 2, &Cell::new(4)).await, Err(Error::Interrupted)));
    let runs_left = Cell::new(6);
    let report = check(place.path(), 2, &runs_left).await.unwrap();
    assert_eq!((report.verdict, report.runs.len(), runs_left.get()), (Some(Verdict::Fail), 6, 4));
}

#[tokio::test]
async fn a_sweep_finds_the_capacity_and_the_same_when_it_is_resumed_after_every_run() {
    let place = tempfile::tempdir().unwrap();
    let runs_left = Cell::new(100);
    let whole = sweep(&place.path().join("whole"), &runs_left).await;
    let sizing = whole.sizing.as_ref().unwrap();
    assert_eq!((sizing.replica_rate.round(), sizing.replicas), (40.0, 3));

    let in_parts = place.path().join("parts");
    for _ in 1..100 - runs_left.get() {
        assert_eq!(sweep(&in_parts, &Cell::new(1)).await.stop_reason, Stop::Interrupted);
    }
    let resumed = sweep(&in_parts, &Cell::new(1)).await;
    assert_eq!(crate::render::json(&resumed).replace("/parts/", "/whole/"), crate::render::json(&whole));
}
