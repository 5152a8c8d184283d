use std::path::PathBuf;

use super::Exit;
use super::config::CriteriaArgs;
use super::inputs::ReadArgs;
use super::load::LoadArgs;
use super::outputs::{self, VerdictArgs};
use crate::dispatch::Pace;
use crate::error::{Error, Result};
use crate::fit::ServerModel;
use crate::keyword::Keyword;
use crate::sim::model::router::{Fleet, Router};
use crate::store::{self, Output};
use crate::table::export::Format;
use crate::table::run_file::RunFile;
use crate::workflow::predict::predict;
use crate::workflow::unmodelled::refuse_over_context;

/// Predict a trace's latencies on some replicas of a fitted model, without a server
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tailgate predict traces/ --server h100.json --replicas 8 --router prefix --slo 'ttft:p95<1s'"
)]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log
    trace: PathBuf,
    /// The model that `tailgate fit` or `tailgate plan` wrote
    #[arg(long, value_name = "MODEL.json")]
    server: PathBuf,
    /// The size of the fleet
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096))]
    replicas: u32,
    /// round-robin, least-loaded or prefix
    #[arg(long, value_parser = Router::parse, default_value = "round-robin")]
    router: Router,
    /// Store the predicted run, marked as one
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    reports: VerdictArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let config = args.criteria.read()?;
    config.criteria.refuse_unmodelled()?;
    let model = store::parse_text(&args.server, ServerModel::parse)?;
    let mut taken = vec![args.trace.clone(), args.server.clone()];
    let claim = |path: &PathBuf| {
        Format::of_path(path)?;
        outputs::refuse_same(path, &taken)?;
        let out = Output::claim(path, args.reports.files.force.existing())?;
        if out.is_stdout() {
            return Err(Error::input(
                "--out: a run is Parquet and needs a file. Give a name such as run.parquet",
            ));
        }
        RunFile::claim(out)
    };
    let out = args.out.as_ref().map(claim).transpose()?;
    taken.extend(args.out.clone());
    let reports = args.reports.claim(&taken)?;
    let load = args.load.load(Pace::Speed(1.0))?;
    let source = args.load.source_of_trace(&args.trace, &args.read, &config, &config.criteria.slos)?;
    let schedule = source.workload(args.load.scaled_up(&source, load))?.schedule;
    refuse_over_context(&schedule.trace, model.context_tokens, args.load.on_overflow)?;
    let fleet = Fleet { replicas: args.replicas, router: args.router };
    let busy = crate::progress::spinner("predicting");
    let (report, likely) = predict(&model, schedule, fleet, &config.criteria);
    drop(busy);
    out.map_or(Ok(()), |out| out.store(&mut likely.into_table(&report)))?;
    reports.deliver(&report)?;
    Ok(report.verdict.into())
}
