use std::path::PathBuf;

use super::config::ComparisonArgs;
use super::console::Console;
use super::exit::Exit;
use super::inputs::ReadArgs;
use super::outputs::VerdictArgs;
use crate::analysis;
use crate::error::Result;
use crate::workflow::read;

/// Compare runs of one trace, class by class, and give a verdict
#[derive(clap::Args)]
#[command(after_help = r"Examples:
  tailgate diff baseline.parquet candidate.parquet --html diff.html
  tailgate diff --baseline old-*.parquet --candidate new-*.parquet \
      --slo 'ttft:p95<500ms'")]
pub struct Args {
    /// The baseline's run
    #[arg(
        value_name = "BASELINE",
        required_unless_present = "baseline",
        conflicts_with_all = ["baseline", "candidate"]
    )]
    one_baseline: Option<PathBuf>,
    /// The candidate's run
    #[arg(value_name = "CANDIDATE", required_unless_present = "baseline")]
    one_candidate: Option<PathBuf>,
    /// Repeated runs of the baseline
    #[arg(long, value_name = "RUN", num_args = 1.., requires = "candidate")]
    baseline: Vec<PathBuf>,
    /// Repeated runs of the candidate
    #[arg(long, value_name = "RUN", num_args = 1.., requires = "baseline")]
    candidate: Vec<PathBuf>,
    #[command(flatten)]
    comparison: ComparisonArgs,
    #[command(flatten)]
    reports: VerdictArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(mut args: Args) -> Result<Exit> {
    args.baseline.extend(args.one_baseline.take());
    args.candidate.extend(args.one_candidate.take());
    let config = args.comparison.read()?;
    let reports = args
        .reports
        .paths()
        .claim(&[&args.baseline[..], &args.candidate].concat())?;
    let paths = analysis::BySide {
        baseline: args.baseline,
        candidate: args.candidate,
    };
    let runs = read::sides(&paths, &args.read.options_to_compare(&config))?;
    let report = analysis::diff(&runs.baseline, &runs.candidate, &config.criteria)?;
    reports.deliver(&report, &Console)?;
    Ok(report.verdict.into())
}
