//! The whole product in one process: made-up clients, the real recorder, and simulated servers.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Watcher;
use super::plan::Planner;
use super::plan::{PerPool, PoolOptions};
use super::reports::Reports;
use super::results_folder::{self, MODEL_FILE};
use super::runner::{RealServer, Runner, run_and_store};
use crate::analysis::capacity::{Fleet, Over, Plan, Subject};
use crate::analysis::{self, Criteria, Measured, Report, Slo};
use crate::dispatch::{Load, Overflow};
use crate::error::{Error, Result};
use crate::import::{self, ReadOptions};
use crate::net::signal::Flag;
use crate::net::{BaseUrl, ClientOptions};
use crate::record::{self, Recorder, Remote};
use crate::render::Reportable;
use crate::replay::{RunOptions, TargetOptions, Workload};
use crate::sim::model::costs::Costs;
use crate::sim::model::router::Router;
use crate::sim::{Faults, Settings, Sim};
use crate::store::{self, Existing, OutputFolder, s3};
use crate::synth::{Arrivals, ClassSpec, Lengths, Spec};
use crate::table::run_file::RunFile;
use crate::table::{Detail, journal};
use crate::trace::Table;
use crate::{fit, units};

fn traffic() -> Spec {
    let lengths = Lengths::log_normal;
    let classes = vec![
        ClassSpec {
            prefix_tokens: 200,
            turns: Lengths::fixed(2),
            think_seconds: 2.5,
            ..ClassSpec::new("chat", 3.0, lengths(60, 0.6), lengths(24, 0.4))
        },
        ClassSpec {
            prefix_tokens: 400,
            ..ClassSpec::new("rag", 3.0, lengths(900, 0.4), lengths(20, 0.4))
        },
        ClassSpec {
            prefix_tokens: 300,
            tools: 6,
            ..ClassSpec::new("agent", 0.8, lengths(150, 0.5), lengths(16, 0.4))
        },
    ];
    Spec {
        requests: 560,
        rate: 80.0,
        arrivals: Arrivals {
            burstiness: 1.2,
            ramp_to: None,
        },
        classes,
        seed: 1,
    }
}

/// Steps are long enough that a busy laptop's jitter stays well inside the tolerance.
fn server(faults: Faults) -> Settings {
    Settings {
        slots: 512,
        costs: Costs::plain(35.0, 0.02, 10.0),
        faults,
        ..Settings::default()
    }
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn client_of(address: SocketAddr) -> Result<ClientOptions> {
    ClientOptions::new(BaseUrl::of_address(address), None, None)
}

pub async fn run(folder: &Path, existing: Existing, watcher: &dyn Watcher) -> Result<()> {
    results_folder::refuse_if_claimed(folder)?;
    let out = OutputFolder::claim(folder, existing)?;
    let is_ours = |name: &str| {
        Report::has_file(name)
            || Plan::has_file(name)
            || ["baseline.parquet", "candidate.parquet", MODEL_FILE].contains(&name)
    };
    out.remove_earlier(is_ours, &[])?;
    let [baseline, candidate] = record_and_replay(&out, watcher, &Flag::set_by_signal()?).await?;
    let report = analysis::diff(&[baseline], &[candidate], &Criteria::default())?;
    watcher.say("4. The diff says which class got worse.");
    watcher.say("");
    Reports::default().deliver_into(&out, &report, watcher)?;
    watcher.say("");
    Reports::default().deliver_into(&out, &plan(&out, watcher)?, watcher)
}

/// Records into `folder`. If that is in S3, files wait in the temporary folder that is returned.
fn start_recorder(
    folder: &Path,
    upstream: SocketAddr,
) -> Result<(Recorder, Option<tempfile::TempDir>)> {
    // With --force, an earlier demo has left its recording.
    for file in store::list(folder).unwrap_or_default() {
        if record::is_recorders(&journal::sealed_path(&file).unwrap_or(file.clone())) {
            store::remove(&file)?;
        }
    }
    let mut options = record::Options::new(loopback(), client_of(upstream)?, folder.into());
    if !s3::is_remote(folder) {
        return Ok((Recorder::start(options)?, None));
    }
    let spool = tempfile::tempdir().map_err(Error::runtime)?;
    options.out = spool.path().into();
    options.remote = Some(Remote {
        folder: folder.into(),
        timeout: Duration::from_secs(30),
    });
    Ok((Recorder::start(options)?, Some(spool)))
}

/// Leaves `trace/`, `baseline.parquet` and `candidate.parquet` in `out`, and gives the two runs.
async fn record_and_replay(
    out: &OutputFolder,
    watcher: &dyn Watcher,
    interrupt: &Flag,
) -> Result<[Measured; 2]> {
    let probe = async |sim: &Sim, trace: Arc<Table>| {
        let workload = Workload::new(trace, Load::default())?;
        let mut server = RealServer::new(
            TargetOptions::new(client_of(sim.address)?),
            watcher,
            interrupt,
        );
        server.probe(&workload).await?;
        Ok::<_, Error>((server, workload))
    };
    let stopped = || {
        if interrupt.is_set() {
            Err(Error::runtime(format!(
                "interrupted. What was measured is in {}",
                out.path().display()
            )))
        } else {
            Ok(())
        }
    };
    watcher.say("1. Chat, RAG and agent clients talk to a simulated server through the recorder.");
    let production = Sim::start(loopback(), server(Faults::default()))?;
    let folder = out.path().join("trace");
    let (recorder, _spool) = start_recorder(&folder, production.address)?;
    let (mut clients, workload) = probe(
        &production,
        Arc::new(traffic().table().map_err(Error::input)?),
    )
    .await?;
    clients.reroute(client_of(recorder.address)?);
    clients.plan(workload);
    clients
        .run(&RunOptions::default(), "   record", None)
        .await?;
    let totals = recorder.stop(Duration::from_secs(5), Flag::default()).await;
    stopped()?;
    let recorded = Arc::new(import::open(&folder, &ReadOptions::plain(Detail::ALL))?);
    watcher.say(&format!(
        "   The trace holds the shapes of {}, and none of their text.",
        units::counted(totals.rows, "request")
    ));

    let slow_with_tools = Faults {
        tools_delay: Duration::from_millis(250),
        ..Faults::default()
    };
    let sides = [
        (
            "baseline",
            Faults::default(),
            "2. It is replayed on a baseline: the same server, freshly started.",
        ),
        (
            "candidate",
            slow_with_tools,
            "3. And on a candidate, which is slow to start requests that have tools.",
        ),
    ];
    let mut runs = Vec::new();
    for (seed, (side, faults, story)) in (1..).zip(sides) {
        watcher.say(story);
        let sim = Sim::start(
            loopback(),
            Settings {
                seed,
                ..server(faults)
            },
        )?;
        let (mut server, workload) = probe(&sim, recorded.clone()).await?;
        server.plan(workload);
        let file = RunFile::claim(out.file(&format!("{side}.parquet")))?;
        runs.push(
            run_and_store(
                &server,
                &RunOptions::default(),
                &format!("   {side}"),
                &file,
            )
            .await?,
        );
        stopped()?;
    }
    Ok(runs.try_into().ok().expect("there are two sides"))
}

/// Fits a model to the baseline's run, and plans for three times the recorded traffic.
fn plan(out: &OutputFolder, watcher: &dyn Watcher) -> Result<Plan> {
    watcher.say(
        "5. A model is fitted to the baseline's run. How many replicas would three times this \
         traffic need?",
    );
    let open = |name: &str| import::open(&out.path().join(name), &ReadOptions::plain(Detail::ALL));
    let model = fit::fit(&[open("baseline.parquet")?], Default::default())?;
    out.file(MODEL_FILE)
        .write_text(&crate::render::json(&model))?;
    let trace = open("trace")?;
    let slos =
        ["ttft:p95<250ms", "tpot:p95<80ms"].map(|slo| Slo::parse(slo).expect("it is an SLO"));
    let criteria = Criteria {
        slos: slos.into(),
        ..Criteria::default()
    };
    let subject = Subject {
        name: "demo".into(),
        over: Over::Load,
        trace: trace.origin.clone(),
        trace_checksum: trace.checksum.clone(),
        pacing: "the trace's times".into(),
        router: Some(Router::Prefix.to_string()),
        predicted: true,
    };
    let planner = Planner {
        subject,
        trace: &trace,
        overflow: Overflow::Stop,
        load: Load {
            factor: 3.0,
            ..Load::default()
        },
        fleet: Fleet::default(),
        pools: PoolOptions {
            hourly_cost: PerPool(vec![(None, 4.0)]),
            router: PerPool(vec![(None, Router::Prefix)]),
            ..PoolOptions::default()
        },
        criteria: &criteria,
        modelled: criteria.clone(),
        watcher,
    };
    planner.with_model(&model)
}
