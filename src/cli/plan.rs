use std::path::PathBuf;
use std::time::Duration;

use super::config::CriteriaArgs;
use super::console::Console;
use super::exit::Exit;
use super::fleet::{LayoutArgs, PriceArgs, WHAT_IF, WhatIfArgs, parse_api_price};
use super::given::GivenFlags;
use super::inputs::ReadArgs;
use super::load::{SENDING, SendArgs, TrafficArgs};
use super::outputs::{ReportArgs, Resume};
use super::server_file::ServerDescription;
use super::target::{SERVER, SERVER_METRICS, ServerArgs};
use crate::analysis::capacity::ApiPrice;
use crate::error::Result;
use crate::units::parse_positive_duration;
use crate::workflow::command::plan::{ModelOrigin, PlanCommand};
use crate::workflow::plan::PoolOptions;
use crate::workflow::traffic::TrafficOrigin;

/// Find how many replicas a trace needs, from a few minutes on one of them or from a model of it
#[derive(clap::Args)]
#[command(after_help = r"Examples:
  tailgate plan traces/ --target http://localhost:8000 --slo 'ttft:p95<1s' \
      --hourly-cost 4.2 --out h100/
  tailgate plan traces/ --server h100/model.json --slo 'ttft:p95<1s' --load 2 \
      --out doubled/")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log
    trace: PathBuf,
    /// The URL of one replica, or its name in --config
    #[arg(long, value_name = "URL|NAME", required_unless_present = "model_file")]
    target: Option<String>,
    /// A model of one, in place of --target
    #[arg(long = "server", value_name = "MODEL.json", conflicts_with = "target")]
    model_file: Option<PathBuf>,
    /// A new folder for the runs, the model and the plan in every format
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The length of each probe; the run that confirms takes three times this
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        default_value = "20s"
    )]
    probe_time: Duration,
    /// What `tailgate compare` calls this plan [default: the name of --out]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    price: PriceArgs,
    /// An API's prices for a million tokens, to find the break-even
    #[arg(long, value_name = "IN,OUT[,CACHED]", value_parser = parse_api_price, help_heading = "Cost and fleet")]
    api_price: Option<ApiPrice>,
    /// Simulate an autoscaler over the whole trace, whose replicas take this long to start
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration, help_heading = "Cost and fleet")]
    startup_time: Option<Duration>,
    #[command(flatten)]
    what_if: WhatIfArgs,
    #[command(flatten)]
    traffic: TrafficArgs,
    #[command(flatten)]
    sending: SendArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub async fn run(args: Args, given: &GivenFlags) -> Result<Exit> {
    let config = args.criteria.read()?;
    let model = match args.model_file {
        Some(path) => {
            let reason = "with --server, since nothing is sent";
            given.refuse_headings(&[SENDING, SERVER, SERVER_METRICS], reason)?;
            given.refuse(&["probe-time", "ranks"], reason)?;
            ModelOrigin::File(path, args.what_if.what_if())
        }
        None => {
            args.server.refuse_unused(given, &config)?;
            given.refuse_headings(&[WHAT_IF], "with --target, since that server is measured")?;
            let address = args.target.expect("--target is required without --server");
            let server = args.server.setup(
                "--target",
                &address,
                ServerDescription::default(),
                Some(&args.sending),
                &config,
            )?;
            ModelOrigin::Probes {
                server: Box::new(server),
                probe_time: args.probe_time,
            }
        }
    };
    let mut traffic = args
        .traffic
        .options(TrafficOrigin::Trace(args.trace), &args.read, &config);
    traffic.api = args.sending.api;
    let command = PlanCommand {
        name: args.name,
        traffic,
        model,
        fleet: args.price.fleet(),
        pools: PoolOptions {
            api_price: args.api_price,
            startup: args.startup_time,
            layout: args.layout.layout(),
            ..args.price.pools()
        },
        out: Resume::default().folder(args.out, args.reports.paths(), &config, given),
        criteria: config.criteria,
    };
    Ok(command.run(&Console).await?.into())
}
