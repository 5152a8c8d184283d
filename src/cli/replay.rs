use std::path::PathBuf;

use super::config::CriteriaArgs;
use super::console::{self, Console};
use super::exit::Exit;
use super::given::GivenFlags;
use super::inputs::ReadArgs;
use super::load::{PaceArgs, ReplicaArgs, SendArgs, TrafficArgs};
use super::outputs::VerdictArgs;
use super::server_file::ServerDescription;
use super::shape::ShapeArgs;
use super::target::ServerArgs;
use crate::dispatch::{Pace, Shard};
use crate::error::Result;
use crate::trace::{Scalar, Time};
use crate::workflow::command::replay::ReplayCommand;

/// Made-up requests have no recorded times, so by default a closed loop of this size sends them.
const DEFAULT_CONCURRENCY: u32 = 8;

/// Reissue a trace's requests against a server, and store what was measured
#[derive(clap::Args)]
#[command(after_help = r"Examples:
  tailgate replay traces/ --target http://localhost:8000 \
      --out baseline.parquet --speed 2
  tailgate replay --target http://localhost:8000 --input-tokens 512 \
      --output-tokens 128 --concurrency 16")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log [default: made-up requests, 8
    /// at a time]
    #[arg(value_name = "TRACE")]
    file: Option<PathBuf>,
    /// The server's URL, with any base path and query, or its name in --config; HTTP_PROXY and
    /// HTTPS_PROXY are not used
    #[arg(long, value_name = "URL|NAME", required_unless_present = "dry_run")]
    target: Option<String>,
    /// The Parquet file to write, or with --shard a folder/ for all shards; needed with a trace
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Print the duration, the peak rate and the tokens; send and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Send this part of the sessions: 0/3 to 2/3, or auto/3 to take the index from
    /// JOB_COMPLETION_INDEX
    #[arg(
        long,
        value_name = "I/N",
        value_parser = parse_shard,
        requires_all = ["salt", "start_at", "out"],
        help_heading = "Shards"
    )]
    shard: Option<Shard>,
    /// Send the first request at this time, such as 2026-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = Time::parse, help_heading = "Shards")]
    start_at: Option<Time>,
    #[command(flatten)]
    traffic: TrafficArgs,
    #[command(flatten)]
    pace: PaceArgs,
    #[command(flatten)]
    sending: SendArgs,
    #[command(flatten)]
    replicas: ReplicaArgs,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    reports: VerdictArgs,
    #[command(flatten)]
    read: ReadArgs,
}

fn parse_shard(text: &str) -> Result<Shard, &'static str> {
    Shard::parse(text, std::env::var("JOB_COMPLETION_INDEX").ok().as_deref())
}

pub async fn run(args: Args, given: &GivenFlags) -> Result<Exit> {
    let config = args.criteria.read()?;
    args.server.refuse_unused(given, &config)?;
    super::load::refuse_queue_limit_in_a_closed_loop(given)?;
    let mut traffic =
        args.traffic
            .options(args.shape.or_trace(args.file.clone()), &args.read, &config);
    if args.file.is_none() {
        args.traffic.refuse_flags_for_a_trace(given)?;
        traffic.load.pace = Pace::Concurrency(DEFAULT_CONCURRENCY);
    }
    traffic.api = args.sending.api;
    traffic.load.shard = args.shard;
    args.pace
        .apply(&mut traffic, &args.traffic, args.sending.max_in_flight)?;
    args.replicas.apply(&mut traffic);
    let setup = |address| {
        args.server.setup(
            "--target",
            address,
            ServerDescription::default(),
            Some(&args.sending),
            &config,
        )
    };
    let server = args.target.as_deref().map(setup).transpose()?;

    let command = ReplayCommand {
        traffic,
        criteria: config.criteria,
        out: args.out,
        reports: args.reports.paths(),
    };
    match server {
        Some(mut server) if !args.dry_run => {
            server.options.start_at = args.start_at;
            Ok(command.run(server, &Console).await?.into())
        }
        _ => {
            console::print_lines(&command.dry_run(&Console)?);
            Ok(Exit::Passed)
        }
    }
}
