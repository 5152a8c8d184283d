use std::path::PathBuf;
use std::time::Duration;

use super::config::{AcceptArgs, ComparisonArgs, Config, CriteriaArgs};
use super::console::{self, Console};
use super::exit::Exit;
use super::given::GivenFlags;
use super::inputs::ReadArgs;
use super::load::{PaceArgs, ReplicaArgs, SendArgs, TrafficArgs};
use super::outputs::{ReportArgs, Resume, VerdictArgs};
use super::server_file::ServerDescription;
use super::target::ServerArgs;
use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::workflow::command::compare;
use crate::workflow::traffic::TrafficOrigin;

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
    Ok(compare::run(&args.sweeps, &args.accept.kinds, &args.reports.paths(), &Console)?.into())
}
