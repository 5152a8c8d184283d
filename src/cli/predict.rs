use std::path::PathBuf;

use super::config::CriteriaArgs;
use super::console::Console;
use super::exit::Exit;
use super::fleet::WhatIfArgs;
use super::inputs::ReadArgs;
use super::load::{PaceArgs, TrafficArgs};
use super::outputs::VerdictArgs;
use crate::dispatch::StopConditions;
use crate::error::Result;
use crate::keyword::Keyword;
use crate::sim::model::fleet::ModelledFleet;
use crate::sim::model::router::Router;
use crate::workflow::command::predict::PredictCommand;
use crate::workflow::traffic::TrafficOrigin;

/// Predict a trace's latencies on some replicas of a fitted model, without a server
#[derive(clap::Args)]
#[command(after_help = r"Example:
  tailgate predict traces/ --server h100.json --replicas 8 --router prefix \
      --slo 'ttft:p95<1s'")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log
    trace: PathBuf,
    /// The model that `tailgate fit` or `tailgate plan` wrote
    #[arg(long, value_name = "MODEL.json")]
    server: PathBuf,
    /// The size of the fleet
    #[arg(
        long,
        value_name = "N",
        default_value_t = 1,
        value_parser = clap::value_parser!(u32).range(1..=4096)
    )]
    replicas: u32,
    /// For a model of split pools, the replicas that prefill; --replicas then decode
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    prefill_replicas: Option<u32>,
    /// round-robin, least-loaded, prefix (Dynamo's), sglang or llm-d
    #[arg(long, value_parser = Router::parse, default_value = "round-robin")]
    router: Router,
    /// Store the predicted run, marked as one
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    #[command(flatten)]
    what_if: WhatIfArgs,
    #[command(flatten)]
    traffic: TrafficArgs,
    #[command(flatten)]
    pace: PaceArgs,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    reports: VerdictArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(args: Args) -> Result<Exit> {
    let config = args.criteria.read()?;
    let mut traffic = args
        .traffic
        .options(TrafficOrigin::Trace(args.trace), &args.read, &config);
    // A model has no limit on open requests, so --concurrency may be above the one that a replay
    // has.
    let max_in_flight = args
        .pace
        .concurrency
        .unwrap_or(StopConditions::default().max_in_flight as u32);
    args.pace
        .apply(&mut traffic, &args.traffic, max_in_flight)?;
    let command = PredictCommand {
        traffic,
        model_file: args.server,
        what_if: args.what_if.what_if(),
        fleet: ModelledFleet {
            prefill_replicas: args.prefill_replicas.unwrap_or(0),
            replicas: args.replicas,
            router: args.router,
        },
        criteria: config.criteria,
        out: args.out,
        reports: args.reports.paths(),
    };
    Ok(command.run(&Console)?.into())
}
