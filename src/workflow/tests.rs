//! `check` and `sweep` on a modelled server, where no clock can make a client late.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rand_distr::{Distribution, StandardNormal};

use super::Watcher;
use super::check::budget::{Budget, WithinBudget};
use super::check::excerpt::Excerpt;
use super::check::policy::{Policy, Repeats};
use super::check::servers::{Server, Servers};
use super::check::{Check, Order};
use super::results_folder::{
    Earlier, FolderCommand, ResultsFolder, Settings as FolderSettings, name_of_candidate,
};
use super::runner::Runner;
use super::source::{Source, Streaming};
use super::sweep::Sweeper;
use crate::analysis::capacity::{Fleet, Over, Search, Stop, Sweep};
use crate::analysis::{CaveatKind, Criteria, Metric, Report, Slo, Status, Verdict};
use crate::dispatch::{Load, Overflow};
use crate::error::{Error, Result};
use crate::replay::{EvalSet, Live, Readiness, RunOptions, Workload};
use crate::seed;
use crate::sim::Settings;
use crate::sim::model::costs::Costs;
use crate::sim::model::router::Router;
use crate::sim::model::virtual_time;
use crate::synth::{Arrivals, ClassSpec, Lengths, Spec};
use crate::table::run_file::RunFile;
use crate::trace::{ReplayRecord, Row, Table, WarmUp};
use crate::units::from_micros;

struct Silent;

impl Watcher for Silent {
    fn say(&self, _: &str) {}

    fn show(&self, _: &crate::render::Document) {}

    fn watch(&self, _: &str, _: Arc<Live>) -> Box<dyn Send> {
        Box::new(())
    }
}

struct Modelled<'a> {
    settings: Settings,
    workload: Option<Workload>,
    /// The user interrupts the run after these.
    runs_left: &'a Cell<u32>,
    /// The virtual time that all runs so far have taken.
    clock: Rc<Cell<Duration>>,
    /// The standard deviation of a run's speed.
    drift: f64,
    /// What happens to each request on top of what the model does.
    edit: fn(&mut Row),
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

    async fn warm_up(&mut self, _: &Workload, _: &str) -> Result<WarmUp> {
        Ok(WarmUp {
            token_ms: Some(self.settings.costs.step_ms),
            ..WarmUp::default()
        })
    }

    async fn readiness(&self) -> Result<Readiness> {
        Ok(Readiness::Ready)
    }

    async fn is_listening(&self) -> bool {
        false
    }

    async fn has_other_users(&self) -> Result<bool> {
        Ok(false)
    }

    async fn layout(&self) -> Result<(ReplayRecord, Option<crate::trace::ReplicaSign>)> {
        Ok((self.identity(), None))
    }

    fn has_a_pool_for_each_model(&self) -> bool {
        false
    }

    fn take_warm_up(&mut self) -> Option<crate::analysis::Measured> {
        None
    }

    fn forget(&mut self) {}

    async fn await_idle(&self, _: crate::replay::LastRun) -> Result<()> {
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
        self.runs_left.set(
            self.runs_left
                .get()
                .checked_sub(1)
                .ok_or(Error::Interrupted)?,
        );
        let schedule = &self.workload.as_ref().unwrap().schedule;
        let seed = seed::mix(self.settings.seed, seed::of_text(name));
        let deviation: f64 = StandardNormal.sample(&mut seed::rng(seed));
        let settings = Settings {
            seed,
            speed: (self.drift * deviation).exp(),
            ..self.settings.clone()
        };
        let mut run = virtual_time::run(schedule, options.conditions(), settings);
        let edited = |mut row| {
            (self.edit)(&mut row);
            row
        };
        run.rows = run.rows.iter().map(edited).collect();
        let end_us = run
            .rows
            .iter()
            .filter_map(|row| Some(row.arrival.0 + row.served.e2e_us?))
            .max();
        self.clock
            .set(self.clock.get() + from_micros(end_us.unwrap_or(0)));
        let record = run.manifest.replay.as_mut().unwrap();
        // Without noise, repeats would be the same file.
        record.salt = name.into();
        record.warm_up = options.warm_up;
        record
            .server
            .settings
            .insert("max_running".into(), self.settings.slots as f64);
        Ok(run)
    }
}

/// Four slots, and ten steps of 10 ms for each request: 40 requests a second.
fn server(slowdown: u32, runs_left: &Cell<u32>) -> Modelled<'_> {
    let settings = Settings {
        slots: 4,
        noise: 0.0,
        costs: Costs::plain(10.0 * f64::from(slowdown), 0.0, 0.0),
        ..Settings::default()
    };
    Modelled {
        settings,
        workload: None,
        runs_left,
        clock: Rc::default(),
        drift: 0.0,
        edit: |_| {},
    }
}

/// Ten requests a second for a minute.
fn source() -> Source {
    let classes = vec![ClassSpec::new(
        "chat",
        1.0,
        Lengths::fixed(100),
        Lengths::fixed(10),
    )];
    let spec = Spec {
        requests: 600,
        rate: 10.0,
        arrivals: Arrivals::default(),
        classes,
        seed: 0,
    };
    Source::of_trace(spec.table().unwrap(), None, None, Streaming::For(&[]))
}

fn folder(path: &Path) -> ResultsFolder {
    ResultsFolder::claim(
        path,
        Earlier::Resume,
        FolderSettings::new(FolderCommand::Check, [], BTreeMap::new()),
        &[],
        Vec::new(),
    )
    .unwrap()
}

fn check_of<'a>(
    workload: Workload,
    servers: impl IntoIterator<Item = Modelled<'a>>,
    criteria: &'a Criteria,
    out: &'a ResultsFolder,
) -> Check<'a, Modelled<'a>> {
    let server = |name, runner| Server::new(name, runner, RunOptions::default(), None);
    let mut runners = Vec::from_iter(servers);
    let baseline = server("baseline".into(), runners.remove(0));
    let count = runners.len();
    let named = |(index, runner)| server(name_of_candidate(index, count), runner);
    let servers = Servers {
        baseline: Some(baseline),
        candidates: runners.into_iter().enumerate().map(named).collect(),
        current: 0,
        overflow: Overflow::Stop,
        questions: None,
        criteria,
        watcher: &Silent,
    };
    Check {
        workload,
        servers,
        allows_overload: false,
        order: Order::InRounds,
        out,
    }
}

const THREE_PAIRS: Repeats = Repeats {
    pairs: 3,
    ends_on_a_failure: true,
};
const ALL_THREE_PAIRS: Repeats = Repeats {
    ends_on_a_failure: false,
    ..THREE_PAIRS
};

impl Check<'_, Modelled<'_>> {
    async fn of_one(self, policy: impl Policy) -> Result<Report> {
        self.run(vec![policy], Vec::new()).await?.remove(0).unwrap()
    }
}

async fn check(path: &Path, slowdown: u32, runs_left: &Cell<u32>) -> Result<Report> {
    let sides = [server(1, runs_left), server(slowdown, runs_left)];
    check_of(
        source().workload(Load::default())?,
        sides,
        &Criteria::default(),
        &folder(path),
    )
    .of_one(ALL_THREE_PAIRS)
    .await
}

/// An hour of eight requests a second, with a rare class and conversations.
pub(super) fn an_hour(seed: u64) -> Workload {
    let lengths = Lengths::log_normal;
    let chat = ClassSpec::new("chat", 6.0, lengths(200, 0.8), lengths(120, 0.7));
    let classes = vec![
        ClassSpec {
            turns: Lengths::fixed(2),
            prefix_tokens: 200,
            ..chat
        },
        ClassSpec::new("rag", 4.0, lengths(2000, 0.5), lengths(80, 0.5)),
        ClassSpec::new("rare", 0.2, lengths(1200, 0.7), lengths(25, 0.6)),
    ];
    let spec = Spec {
        requests: 28_800,
        rate: 8.0,
        arrivals: Arrivals::POISSON,
        classes,
        seed,
    };
    let mut trace = spec.table().unwrap();
    let with_schemas = |mut row: Row| {
        row.shape.structured = &*row.class == "rag" && seed::fraction(seed::mix(1, row.id)) < 0.1;
        row
    };
    trace.rows = trace.rows.iter().map(with_schemas).collect();
    Source::of_trace(trace, None, None, Streaming::For(&[]))
        .workload(Load::default())
        .unwrap()
}

/// A tenth of `rag` has a schema.
pub(super) fn slow_to_start_a_schema(row: &mut Row) {
    if row.shape.structured
        && let Some(ttft_us) = &mut row.served.ttft_us
    {
        row.served.e2e_us = row.served.e2e_us.map(|us| us + 2 * *ttft_us);
        *ttft_us *= 3;
    }
}

/// With 3% drift between runs. `change` makes the candidate.
pub(super) async fn within_four_minutes(
    path: &Path,
    workload: Workload,
    seed: u64,
    change: fn(&mut Settings),
    runs_left: &Cell<u32>,
) -> Result<Report> {
    edited_within_four_minutes(path, workload, seed, (change, |_| {}), runs_left).await
}

/// What makes the candidate's server, and what then happens to each of its requests.
pub(super) type Change = (fn(&mut Settings), fn(&mut Row));

pub(super) async fn edited_within_four_minutes(
    path: &Path,
    mut workload: Workload,
    seed: u64,
    (change, edit): Change,
    runs_left: &Cell<u32>,
) -> Result<Report> {
    let total = Duration::from_secs(240);
    let excerpt = Excerpt::of(&workload.schedule, total, u32::MAX, &Criteria::default());
    workload.schedule = excerpt.whole_replies.clone();
    let clock = Rc::<Cell<Duration>>::default();
    let baseline = Settings {
        slots: 64,
        costs: Costs::plain(8.0, 0.02, 8.0),
        seed,
        ..Settings::default()
    };
    let mut candidate = baseline.clone();
    change(&mut candidate);
    let mut sides = [baseline, candidate].map(|settings| Modelled {
        settings,
        workload: None,
        runs_left,
        clock: clock.clone(),
        drift: 0.03,
        edit: |_| {},
    });
    sides[1].edit = edit;
    let (criteria, out) = (Criteria::default(), folder(path));
    let elapsed = || clock.get();
    let budget = Budget::new(total, false, &elapsed);
    check_of(workload, sides, &criteria, &out)
        .of_one(WithinBudget::new(budget, &excerpt))
        .await
}

pub(super) fn forty_percent_slower(server: &mut Settings) {
    server.faults.decode_factor = 1.4;
    server.faults.prefill_factor = 1.4;
}

pub(super) fn a_quarter_less_capacity(server: &mut Settings) {
    server.slots = 45;
}

#[tokio::test]
async fn a_budget_of_four_minutes_judges_an_hour() {
    let hour = an_hour(0);
    let check = async |change| {
        let place = tempfile::tempdir().unwrap();
        let report = within_four_minutes(place.path(), hour.clone(), 0, change, &Cell::new(99))
            .await
            .unwrap();
        (
            report.verdict.unwrap(),
            report.coverage.clone().unwrap(),
            report,
        )
    };
    let (verdict, coverage, report) = check(|_| {}).await;
    assert_eq!(
        (verdict, coverage.capacity_pairs > 0),
        (Verdict::Pass, true),
        "{}",
        report.headline
    );
    assert!(
        coverage.took_s < 240.0 && coverage.cache_warming_requests > 0,
        "{coverage:?}"
    );
    assert!(report.cells.iter().all(|cell| cell.requests >= 30));

    let (verdict, coverage, _) = check(forty_percent_slower).await;
    assert!(
        verdict == Verdict::Fail && coverage.took_s < 120.0,
        "{coverage:?}"
    );

    let (verdict, _, report) = check(a_quarter_less_capacity).await;
    let capacity = report.cells.last().unwrap();
    assert_eq!(
        (verdict, capacity.metric, capacity.status),
        (Verdict::Fail, Metric::Capacity, Status::Regressed)
    );
    assert!(
        report.explanations[0]
            .summary
            .to_string()
            .contains("running requests 64 → 45")
    );
}

#[tokio::test]
async fn what_a_budget_sends_does_not_depend_on_the_speed_of_its_baseline() {
    let planned = async |step_ms| {
        let (place, runs_left) = (tempfile::tempdir().unwrap(), Cell::new(2));
        let total = Duration::from_secs(60);
        let mut workload = an_hour(0);
        let excerpt = Excerpt::of(&workload.schedule, total, u32::MAX, &Criteria::default());
        workload.schedule = excerpt.whole_replies.clone();
        let settings = Settings {
            costs: Costs::plain(step_ms, 0.0, 0.0),
            ..Settings::default()
        };
        let sides = [(); 2].map(|()| Modelled {
            settings: settings.clone(),
            ..server(1, &runs_left)
        });
        let (criteria, out) = (Criteria::default(), folder(place.path()));
        let budget = Budget::new(total, false, &|| Duration::ZERO);
        let check = check_of(workload, sides, &criteria, &out);
        assert!(matches!(
            check.of_one(WithinBudget::new(budget, &excerpt)).await,
            Err(Error::Interrupted)
        ));
        let options = crate::import::ReadOptions::plain(crate::table::Detail::ALL);
        let run = crate::import::open(&place.path().join("baseline-1.parquet"), &options).unwrap();
        run.rows
            .iter()
            .map(|row| (row.id, row.run.planned_output_tokens))
            .collect::<BTreeMap<_, _>>()
    };
    assert_eq!(planned(5.0).await, planned(20.0).await);
}

#[tokio::test]
async fn a_trend_reads_the_folders_of_checks_within_a_budget() {
    let place = tempfile::tempdir().unwrap();
    let weeks = ["week-1", "week-2"].map(|name| place.path().join(name));
    let changes: [fn(&mut Settings); 2] = [|_| {}, forty_percent_slower];
    for (week, change) in weeks.iter().zip(changes) {
        within_four_minutes(week, an_hour(0), 0, change, &Cell::new(99))
            .await
            .unwrap();
    }
    let options = crate::import::ReadOptions::plain(crate::table::Detail::ALL);
    let series = super::trend::Series::find(&weeks, &weeks[..1], &options, &Silent).unwrap();
    let trend = series.judge(&Criteria::default(), &options).unwrap();
    let verdicts: Vec<_> = trend.checks.iter().map(|check| check.verdict).collect();
    assert_eq!(verdicts, [Verdict::Pass, Verdict::Fail]);
}

#[tokio::test]
async fn a_check_within_a_budget_can_be_resumed() {
    let place = tempfile::tempdir().unwrap();
    let check = async |runs| {
        let runs_left = Cell::new(runs);
        (
            within_four_minutes(
                place.path(),
                an_hour(0),
                0,
                forty_percent_slower,
                &runs_left,
            )
            .await,
            runs_left.get(),
        )
    };
    assert!(matches!(check(6).await.0, Err(Error::Interrupted)));
    // The one run that is missing has its cache warmed first.
    let (report, runs_left) = check(2).await;
    assert_eq!(
        (report.unwrap().verdict, runs_left),
        (Some(Verdict::Fail), 0)
    );
}

#[tokio::test]
async fn a_fleets_trace_is_named_as_too_much_in_the_first_run_and_its_share_passes() {
    let check = async |factor| {
        let (place, runs_left) = (tempfile::tempdir().unwrap(), Cell::new(6));
        let workload = source()
            .workload(Load {
                factor,
                ..Load::default()
            })
            .unwrap();
        let sides = [server(10, &runs_left), server(10, &runs_left)];
        let clock = sides[0].clock.clone();
        let report = check_of(workload, sides, &Criteria::default(), &folder(place.path()))
            .of_one(ALL_THREE_PAIRS)
            .await
            .unwrap();
        (report, runs_left.get(), clock.get())
    };
    // Ten requests a second meet a server of four.
    let (report, runs_left, took) = check(1.0).await;
    assert_eq!(
        (report.caveats[0].kind(), runs_left),
        (CaveatKind::BaselineOverloaded, 5)
    );
    assert!(
        took < Duration::from_secs(40) && report.headline.to_string().contains("1/4"),
        "{}",
        report.headline
    );
    assert_eq!(check(0.25).await.0.verdict, Some(Verdict::Pass));
}

async fn sweep(path: &Path, runs_left: &Cell<u32>) -> Sweep {
    let sweeper = Sweeper {
        name: "test".into(),
        router: Router::RoundRobin,
        search: Search {
            over: Over::Speed,
            levels: Vec::new(),
            start: 1.0,
            max_level: 100.0,
            max_steps: 20,
        },
        source: &source(),
        load: Load::default(),
        options: RunOptions::default(),
        overflow: Overflow::Stop,
        fleet: Fleet {
            gpus_per_replica: 1.0,
            peak_rate: Some(100.0),
            ..Fleet::default()
        },
        peak_window: Duration::from_secs(10),
        criteria: &Criteria {
            slos: vec![Slo::parse("ttft:p95<100ms").unwrap()],
            ..Criteria::default()
        },
        out: &folder(path),
        watcher: &Silent,
    };
    sweeper.run(server(1, runs_left)).await.unwrap()
}

#[tokio::test]
async fn a_check_passes_a_twin_and_fails_a_server_at_half_the_speed() {
    for (slowdown, verdict) in [(1, Verdict::Pass), (2, Verdict::Fail)] {
        let report = check(tempfile::tempdir().unwrap().path(), slowdown, &Cell::new(6))
            .await
            .unwrap();
        assert_eq!(report.verdict, Some(verdict), "{}", report.headline);
    }
}

#[tokio::test]
async fn a_check_that_is_resumed_makes_only_the_runs_that_are_missing() {
    let place = tempfile::tempdir().unwrap();
    assert!(matches!(
        check(place.path(), 2, &Cell::new(4)).await,
        Err(Error::Interrupted)
    ));
    let runs_left = Cell::new(6);
    let report = check(place.path(), 2, &runs_left).await.unwrap();
    assert_eq!(
        (report.verdict, report.runs.len(), runs_left.get()),
        (Some(Verdict::Fail), 6, 4)
    );
}

#[tokio::test]
async fn a_sweep_finds_the_capacity_and_the_same_when_it_is_resumed_after_every_run() {
    let place = tempfile::tempdir().unwrap();
    let runs_left = Cell::new(100);
    let whole = sweep(&place.path().join("whole"), &runs_left).await;
    let sizing = whole.configuration.sizing.as_ref().unwrap();
    assert_eq!((sizing.replica_rate.round(), sizing.replicas), (40.0, 3));

    let in_parts = place.path().join("parts");
    for _ in 1..100 - runs_left.get() {
        assert_eq!(
            sweep(&in_parts, &Cell::new(1))
                .await
                .configuration
                .stop_reason,
            Stop::Interrupted
        );
    }
    let resumed = sweep(&in_parts, &Cell::new(1)).await;
    assert_eq!(
        crate::render::json(&resumed).replace("/parts/", "/whole/"),
        crate::render::json(&whole)
    );
}

#[tokio::test]
async fn a_budget_fails_a_slow_tenth_of_one_class_on_fresh_parts_and_names_its_property() {
    let place = tempfile::tempdir().unwrap();
    let change: Change = (|_| {}, slow_to_start_a_schema);
    let report = edited_within_four_minutes(place.path(), an_hour(0), 0, change, &Cell::new(99))
        .await
        .unwrap();
    let explanation = &report.explanations[0];
    assert_eq!(
        (report.verdict, &*explanation.class, explanation.property),
        (Some(Verdict::Fail), "rag", Some("structured"))
    );
    assert!(
        explanation
            .summary
            .to_string()
            .contains("the others are unchanged")
    );
    let coverage = report.coverage.unwrap();
    assert!(
        coverage.distinct_requests > coverage.requests * 19 / 10,
        "{coverage:?}"
    );
}

/// The verdicts on candidates that are so many times slower, and the runs that they took.
async fn check_several(slowdowns: &[u32], order: Order) -> (Vec<Option<Verdict>>, u32) {
    let (place, runs_left) = (tempfile::tempdir().unwrap(), Cell::new(99));
    let servers = [1]
        .iter()
        .chain(slowdowns)
        .map(|slowdown| server(*slowdown, &runs_left));
    let (criteria, out) = (Criteria::default(), folder(place.path()));
    let workload = source().workload(Load::default()).unwrap();
    let check = Check {
        order,
        ..check_of(workload, servers, &criteria, &out)
    };
    let policies = slowdowns.iter().map(|_| THREE_PAIRS).collect();
    let results = check.run(policies, Vec::new()).await.unwrap();
    let verdicts = results.into_iter().map(|result| result?.unwrap().verdict);
    (verdicts.collect(), 99 - runs_left.get())
}

#[tokio::test]
async fn several_candidates_share_the_baselines_runs_and_a_loser_is_dropped_early() {
    let (pass, fail) = (Some(Verdict::Pass), Some(Verdict::Fail));
    assert_eq!(
        check_several(&[1, 2, 1], Order::InRounds).await,
        (vec![pass, fail, pass], 3 + 3 + 2 + 3)
    );
}

#[tokio::test]
async fn a_bisection_checks_three_of_eight_builds_to_find_the_sixth() {
    let (pass, fail) = (Some(Verdict::Pass), Some(Verdict::Fail));
    let (verdicts, _) = check_several(&[1, 1, 1, 1, 1, 2, 2, 2], Order::Bisect).await;
    assert_eq!(verdicts, [None, None, None, None, pass, fail, fail, None]);
}

#[tokio::test]
async fn the_slice_of_a_budget_can_be_checked_again_against_its_stored_baseline() {
    let (place, runs_left) = (tempfile::tempdir().unwrap(), Cell::new(99));
    let first = place.path().join("first");
    let report = within_four_minutes(&first, an_hour(0), 0, |_| {}, &runs_left)
        .await
        .unwrap();
    let options = crate::import::ReadOptions::plain(crate::table::Detail::ALL);
    let pairs = report.coverage.unwrap().pairs;
    let stored = (1..=pairs).map(|number| first.join(format!("baseline-{number}.parquet")));
    let stored = super::read::each(&Vec::from_iter(stored), &options).unwrap();
    let slice = crate::import::open(&first.join("slice.parquet"), &options).unwrap();
    let source = Source::of_trace(slice, None, None, Streaming::For(&[]));

    let (criteria, out) = (Criteria::default(), folder(&place.path().join("again")));
    let servers = [(); 2].map(|()| Modelled {
        settings: Settings {
            slots: 64,
            costs: Costs::plain(8.0, 0.02, 8.0),
            ..Settings::default()
        },
        ..server(1, &runs_left)
    });
    let mut check = check_of(
        source.workload(Load::default()).unwrap(),
        servers,
        &criteria,
        &out,
    );
    check.servers.baseline = None;
    let policy = Repeats {
        pairs,
        ..ALL_THREE_PAIRS
    };
    let again = check
        .run(vec![policy], stored)
        .await
        .unwrap()
        .remove(0)
        .unwrap()
        .unwrap();
    assert_eq!(again.verdict, Some(Verdict::Pass), "{}", again.headline);
}

#[test]
fn kinds_of_request_that_a_budget_has_no_room_for_are_counted() {
    let hour = an_hour(0).schedule.trace;
    let with_rare_options = |mut row: Row| {
        if &*row.class == "rare" {
            // Each bit of the id turns one thing on, which makes more kinds than a run has room for.
            row.shape.structured = row.id & 1 == 0;
            row.shape.reasoning = row.id & 2 == 0;
            row.shape.tools = (row.id & 4) as u32;
            row.shape.n = Some(1 + (row.id >> 3 & 1) as u32);
            row.shape.stream = row.id & 16 == 0;
            row.shape.accept_encoding =
                vec![crate::trace::Encoding::Gzip; (row.id >> 5 & 1) as usize];
            row.shape.adapter = (row.id >> 8).is_multiple_of(25).then(|| "sql".into());
        }
        row
    };
    let trace = hour.with_rows(hour.rows.iter().map(with_rare_options).collect());
    let workload = (Source::of_trace(trace, None, None, Streaming::For(&[])))
        .workload(Load::default())
        .unwrap();
    let budget = Duration::from_secs(240);
    let coverage =
        Excerpt::of(&workload.schedule, budget, u32::MAX, &Criteria::default()).coverage(1);
    assert_eq!(
        Vec::from_iter(coverage.kinds_left_out.keys().map(|class| &**class)),
        ["rare"]
    );
    assert!((0.02..0.07).contains(&coverage.kinds_left_out["rare"]));
}
