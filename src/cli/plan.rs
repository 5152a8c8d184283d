use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::Exit;
use super::config::CriteriaArgs;
use super::console::{self, Console};
use super::inputs::ReadArgs;
use super::load::LoadArgs;
use super::outputs::{ReportArgs, Reports};
use super::sweep::PriceArgs;
use super::target::{ServerArgs, SideFlags};
use crate::analysis::Slo;
use crate::analysis::capacity::{Over, Plan, Subject};
use crate::dispatch::{Load, Pace};
use crate::error::{Error, Result};
use crate::fit::ServerModel;
use crate::net::signal::Flag;
use crate::store;
use crate::units::parse_positive_duration;
use crate::workflow::plan::Planner;
use crate::workflow::plan::measure::Replica;
use crate::workflow::results_folder::{Earlier, FolderCommand, ResultsFolder, Settings};
use crate::workflow::runner::RealServer;
use crate::workflow::sweep;

/// Find how many replicas a trace needs, from a few minutes on one of them or from a model of it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tailgate plan traces/ --target http://localhost:8000 --slo 'ttft:p95<1s' --hourly-cost 4.2 --out h100/
  tailgate plan traces/ --server h100/model.json --slo 'ttft:p95<1s' --load 2 --out doubled/")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log
    trace: PathBuf,
    /// The URL of one replica
    #[arg(long, value_name = "URL", required_unless_present = "model_file")]
    target: Option<String>,
    /// A model of one, in place of --target
    #[arg(long = "server", value_name = "MODEL.json", conflicts_with = "target")]
    model_file: Option<PathBuf>,
    /// A new folder for the runs, the model and the plan in every format
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The length of each of three probes; the run that confirms takes three times this
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration, default_value = "20s")]
    probe_time: Duration,
    /// What `tailgate compare` calls this plan [default: the name of --out]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    price: PriceArgs,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub async fn run(args: Args) -> Result<Exit> {
    let config = args.criteria.read()?;
    config.criteria.refuse_throughput("the trace sets the throughput")?;
    if args.model_file.is_some() {
        config.criteria.refuse_unmodelled()?;
    }
    if !config.criteria.slos.iter().any(Slo::is_modelled) {
        return Err(Error::input(
            "a plan needs an SLO on a latency. Give one, such as --slo 'ttft:p95<500ms'",
        ));
    }
    let load = args.load.load(Pace::Speed(1.0))?;
    if !matches!(load.pace, Pace::Speed(_)) {
        return Err(Error::input(
            "a plan keeps the trace's own times. Scale its traffic with --load, in place of --rate or --concurrency",
        ));
    }
    if load.limit.is_some() || load.duration.is_some() || !load.warmup.is_zero() {
        return Err(Error::input(
            "a plan finds the trace's peak itself, so it takes no --limit, --duration or --warmup. Cut the trace with `tailgate convert`",
        ));
    }
    let side = SideFlags::default();
    let target = args.target.as_ref().map(|url| args.server.options("--target", url, &side)).transpose()?;
    let model =
        args.model_file.as_ref().map(|path| store::parse_text(path, ServerModel::parse)).transpose()?;
    let source = args.load.source_of_trace(&args.trace, &args.read, &config, &config.criteria.slos)?;
    let inputs: Vec<PathBuf> = args.model_file.iter().chain([&args.trace]).cloned().collect();
    let reports: Reports<Plan> = args.reports.claim(&inputs)?;
    let out = ResultsFolder::claim(
        &args.out,
        if args.reports.force.force { Earlier::Replace } else { Earlier::Refuse },
        Settings::new(FolderCommand::Plan, [], BTreeMap::new()),
        &inputs,
        reports.outputs(),
    )?;
    let folder_name = || args.out.file_name().unwrap_or(args.out.as_os_str()).to_string_lossy().into();
    let router = args.price.router;
    let subject =
        sweep::subject(args.name.clone().unwrap_or_else(folder_name), &source, &load, Over::Load, router);
    let planner = Planner {
        subject: Subject { predicted: true, ..subject },
        trace: source.trace().expect("it was read from a file"),
        load: load.clone(),
        overflow: args.load.on_overflow,
        router,
        modelled: config.criteria.with_slos(Slo::is_modelled),
        fleet: args.price.fleet(),
        criteria: &config.criteria,
        watcher: &Console,
    };
    let plan = match (model, target) {
        (Some(model), _) => planner.with_model(&model)?,
        (None, target) => {
            let interrupt = Flag::set_by_signal()?;
            let replica = Replica {
                runner: RealServer::new(target.expect("one of the two is required"), &Console, &interrupt),
                options: args.load.run_options(&args.server, &side),
                overflow: args.load.on_overflow,
                workload: source.workload(Load { limit: Some(100), ..load.clone() })?,
                probe_time: args.probe_time,
                out: &out,
            };
            planner.with_replica(replica).await?
        }
    };
    console::say(&format!("The plan is in {}; open plan.html there.", args.out.display()));
    reports.and_all_in(out.begin()?).deliver(&plan)?;
    Ok(Some(plan.offer.verdict).into())
}
