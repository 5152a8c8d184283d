use std::path::PathBuf;

use super::config::AcceptArgs;
use super::console::Console;
use super::exit::Exit;
use super::outputs::ReportArgs;
use crate::error::Result;
use crate::workflow::command::compare;

/// Put several sweeps or plans side by side, and name the cheapest that passes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tailgate compare h100/ l40s/ l40s-fp8/ --html choice.html")]
pub struct Args {
    /// The folders of sweeps or plans of one trace under the same SLOs, or their JSON files
    #[arg(value_name = "SWEEP", required = true)]
    sweeps: Vec<PathBuf>,
    #[command(flatten)]
    accept: AcceptArgs,
    #[command(flatten)]
    reports: ReportArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    Ok(compare::run(
        &args.sweeps,
        &args.accept.kinds,
        &args.reports.paths(),
        &Console,
    )?
    .into())
}
