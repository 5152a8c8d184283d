use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::config::ComparisonArgs;
use super::console::Console;
use super::exit::Exit;
use super::inputs::{ReadArgs, SideArgs};
use super::outputs::VerdictArgs;
use crate::analysis::BySide;
use crate::error::Result;
use crate::net::listen::parse_address;
use crate::units::{parse_duration, parse_positive_duration};
use crate::workflow::sides::Sides;
use crate::workflow::watch::{self, Options};

/// Follow growing logs or recordings, and end as soon as the verdict on a canary is certain
#[derive(clap::Args)]
#[command(after_help = r"Examples:
  tailgate watch --baseline stable/ --candidate canary/ --for 1h
  tailgate watch --baseline gateway.log --candidate gateway.log \
      --candidate-where 'replica=canary-*' --listen 9100")]
pub struct Args {
    /// The baseline's log, or a folder of logs or of a recorder's files
    #[arg(long, value_name = "PATH")]
    baseline: PathBuf,
    /// The same for the candidate; it may be the baseline's
    #[arg(long, value_name = "PATH")]
    candidate: PathBuf,
    /// After this long, end with whatever verdict there is [default: go on until there is one]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_positive_duration)]
    limit: Option<Duration>,
    /// Do not end before the candidate's requests span this long. Make it longer than a replica's
    /// warm-up and the gateway's timeout, since a log shows a request only once it has ended
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    at_least: Option<Duration>,
    /// Serve the state as JSON and as Prometheus metrics here; a bare port is on loopback
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Serve the last state for this long before ending, so that a controller that polls sees it
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "listen")]
    linger: Option<Duration>,
    #[command(flatten)]
    comparison: ComparisonArgs,
    #[command(flatten)]
    reports: VerdictArgs,
    #[command(flatten)]
    sides: SideArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub async fn run(args: Args) -> Result<Exit> {
    let config = args.comparison.read()?;
    let paths = BySide {
        baseline: vec![args.baseline],
        candidate: vec![args.candidate],
    };
    let inputs = [&paths.baseline[..], &paths.candidate].concat();
    let reading = args.read.options_to_compare(&config);
    let options = Options {
        reports: args.reports.paths().claim(&inputs)?,
        sides: Sides::new(paths, args.sides.filters(), reading),
        criteria: config.criteria,
        limit: args.limit,
        least: args.at_least.unwrap_or_default(),
        listen: args.listen,
        linger: args.linger.unwrap_or_default(),
    };
    Ok(watch::run(options, &Console).await?.into())
}
