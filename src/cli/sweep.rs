use std::path::PathBuf;
use std::time::Duration;

use super::config::CriteriaArgs;
use super::console::Console;
use super::exit::Exit;
use super::fleet::PriceArgs;
use super::given::GivenFlags;
use super::inputs::ReadArgs;
use super::load::{NO_QUEUE, PaceArgs, SendArgs, TrafficArgs};
use super::outputs::{ReportArgs, Resume};
use super::server_file::ServerDescription;
use super::shape::ShapeArgs;
use super::target::ServerArgs;
use crate::analysis::capacity::{Fleet, Over};
use crate::dispatch::Pace;
use crate::error::Result;
use crate::keyword::Keyword;
use crate::units::{parse_positive, parse_positive_duration};
use crate::workflow::command::sweep::{SearchOptions, SweepCommand};

/// Find the highest load at which a server meets its SLOs, and what that costs
#[derive(clap::Args)]
#[command(
    after_help = r"A search starts at the value of the flag that it varies, or at 1.

Examples:
  tailgate sweep peak.parquet --target http://localhost:8000 \
      --slo 'ttft:p95<500ms' --hourly-cost 4.2 --out h100/
  tailgate sweep --target http://localhost:8000 --slo 'e2e:p95<10s' \
      --over concurrency --levels 1,4,16 --out first/"
)]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log [default: made-up requests]
    #[arg(value_name = "TRACE")]
    file: Option<PathBuf>,
    /// The URL of one replica, or its name in --config
    #[arg(long, value_name = "URL|NAME")]
    target: String,
    /// A new folder for the runs and for the result in every format
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    resume: Resume,
    /// What `tailgate compare` calls this sweep [default: the name of --out]
    #[arg(long)]
    name: Option<String>,
    /// What to vary: load, speed, rate or concurrency [default: load; rate without a trace]
    #[arg(long, value_name = "FLAG", value_parser = Over::parse, help_heading = "Search")]
    over: Option<Over>,
    /// Try these levels, in place of a search
    #[arg(
        long,
        value_name = "X,X",
        value_delimiter = ',',
        value_parser = parse_positive,
        help_heading = "Search"
    )]
    levels: Vec<f64>,
    /// Search no higher
    #[arg(
        long,
        value_name = "X",
        value_parser = parse_positive,
        conflicts_with = "levels",
        help_heading = "Search"
    )]
    max_level: Option<f64>,
    /// Search no more levels than this
    #[arg(
        long,
        value_name = "N",
        default_value_t = 20,
        value_parser = clap::value_parser!(u16).range(1..),
        conflicts_with = "levels",
        help_heading = "Search"
    )]
    max_steps: u16,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    price: PriceArgs,
    #[command(flatten)]
    peak: PeakArgs,
    #[command(flatten)]
    traffic: TrafficArgs,
    #[command(flatten)]
    pace: PaceArgs,
    #[command(flatten)]
    sending: SendArgs,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    read: ReadArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cost and fleet")]
struct PeakArgs {
    /// The peak is the trace's busiest stretch of this length
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        default_value = "1m"
    )]
    peak_window: Duration,
    /// Size the fleet for this many requests a second, in place of the trace's peak
    #[arg(long, value_name = "R", value_parser = parse_positive)]
    peak_rate: Option<f64>,
}

pub async fn run(args: Args, given: &GivenFlags) -> Result<Exit> {
    let config = args.criteria.read()?;
    let search = SearchOptions {
        over: args.over,
        pace: args
            .pace
            .given_pace(&args.traffic, args.sending.max_in_flight),
        levels: args.levels.clone(),
        max_level: args.max_level,
        max_steps: args.max_steps.into(),
    };
    let over = search.over(args.file.is_some());
    args.server.refuse_unused(given, &config)?;
    refuse_unused(&args, over, given)?;
    let mut traffic = args
        .traffic
        .options(args.shape.or_trace(args.file), &args.read, &config);
    if over == Over::Rate {
        // Any rate is set here, so that the flags that shape a rate are accepted without --rate.
        traffic.load.pace = Pace::Rate(1.0);
    }
    traffic.api = args.sending.api;
    args.pace
        .apply(&mut traffic, &args.traffic, args.sending.max_in_flight)?;
    let command = SweepCommand {
        name: args.name,
        traffic,
        server: args.server.setup(
            "--target",
            &args.target,
            ServerDescription::default(),
            Some(&args.sending),
            &config,
        )?,
        search,
        fleet: Fleet {
            peak_rate: args.peak.peak_rate,
            ..args.price.fleet()
        },
        router: args.price.only_router()?,
        peak_window: args.peak.peak_window,
        out: args
            .resume
            .folder(args.out, args.reports.paths(), &config, given),
        criteria: config.criteria,
    };
    Ok(command.run(&Console).await?.into())
}

fn refuse_unused(args: &Args, over: Over, given: &GivenFlags) -> Result<()> {
    if over == Over::Concurrency {
        given.refuse(&["max-queue-growth"], NO_QUEUE)?;
    }
    if !args.levels.is_empty() {
        given.refuse(&[over.word()], "with --levels, which set it")?;
    }
    if args.file.is_some() {
        return Ok(());
    }
    args.traffic.refuse_flags_for_a_trace(given)?;
    if args.peak.peak_rate.is_none() {
        let reason = "without a trace or --peak-rate, since no fleet is sized";
        given.refuse(
            &["gpus-per-replica", "headroom", "spares", "router"],
            reason,
        )?;
    }
    Ok(())
}
