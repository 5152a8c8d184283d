use std::path::PathBuf;

use super::config::CriteriaArgs;
use super::console::Console;
use super::exit::Exit;
use super::inputs::ReadArgs;
use super::outputs::VerdictArgs;
use crate::analysis;
use crate::error::Result;
use crate::table::Detail;
use crate::workflow::read;

/// Show what a trace or a run holds, and judge it against SLOs
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tailgate report traces/ --slo 'ttft:p95<500ms' --html report.html"
)]
pub struct Args {
    /// A log, a trace, a run, a folder of them, or another benchmark's result; - is standard input
    file: PathBuf,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    reports: VerdictArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let config = args.criteria.read()?;
    let reports = args
        .reports
        .paths()
        .claim(std::slice::from_ref(&args.file))?;
    let table = read::measured(&args.file, &args.read.options(Detail::ALL, &config.classes))?;
    let report = analysis::report(&table, &config.criteria)?;
    reports.deliver(&report, &Console)?;
    Ok(report.verdict.into())
}
