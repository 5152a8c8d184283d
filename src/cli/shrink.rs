use std::path::PathBuf;
use std::time::Duration;

use super::config::{AcceptArgs, Config};
use super::console::Console;
use super::exit::Exit;
use super::given::GivenFlags;
use super::outputs::Force;
use super::server_file::ServerDescription;
use super::target::ServerArgs;
use crate::analysis::{BySide, Criteria};
use crate::error::Result;
use crate::units::parse_positive_duration;
use crate::workflow::command::shrink::ShrinkCommand;

/// Cut a failed check down to the few requests that show its loss, with a script and an issue for
/// the server's maintainers
#[derive(clap::Args)]
#[command(after_help = r"Example:
  tailgate shrink check/ --baseline http://old:8000 \
      --candidate http://new:8000 --out bug/")]
pub struct Args {
    /// The folder of a check that failed
    check: PathBuf,
    /// The baseline's URL, or its name in --config
    #[arg(long, value_name = "URL|NAME")]
    baseline: String,
    /// The candidate's URL, or its name in --config
    #[arg(long, value_name = "URL|NAME")]
    candidate: String,
    /// A new folder for trace.parquet, issue.md and repro.py
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// End within this time, with the smallest case so far
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration, default_value = "3m")]
    budget: Duration,
    /// A TOML file that describes the servers
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    accept: AcceptArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn run(args: Args, given: &GivenFlags) -> Result<Exit> {
    let config = Config::read(args.config.as_deref())?;
    args.server.refuse_unused(given, &config)?;
    given.refuse(
        &["label", "dcgm-url", "metrics-every"],
        "in a search, which stores no run",
    )?;
    let setup = |flag, address| {
        args.server
            .setup(flag, address, ServerDescription::default(), None, &config)
    };
    let servers = BySide {
        baseline: setup("--baseline", &args.baseline)?,
        candidate: setup("--candidate", &args.candidate)?,
    };
    let command = ShrinkCommand {
        check: args.check,
        candidate_names: vec![
            args.candidate.clone(),
            servers.candidate.target.connection.url.to_string(),
        ],
        servers,
        out: args.out,
        existing: args.force.existing(),
        budget: args.budget,
        criteria: Criteria {
            accepted: args.accept.kinds,
            ..Criteria::default()
        },
    };
    command.run(&Console).await?;
    Ok(Exit::Passed)
}
