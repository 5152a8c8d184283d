use std::path::PathBuf;

use super::config::ComparisonArgs;
use super::console::Console;
use super::exit::Exit;
use super::inputs::{ReadArgs, SideArgs};
use super::outputs::VerdictArgs;
use crate::analysis::BySide;
use crate::error::Result;
use crate::workflow::command::diff;
use crate::workflow::sides::Sides;

/// Compare runs of one trace, or two recordings or logs, class by class, and give a verdict
#[derive(clap::Args)]
#[command(after_help = r"Examples:
  tailgate diff baseline.parquet candidate.parquet --html diff.html
  tailgate diff --baseline old-*.parquet --candidate new-*.parquet \
      --slo 'ttft:p95<500ms'
  tailgate diff last-week/ this-week/
  tailgate diff gateway.log --candidate-where 'replica=canary-*'")]
pub struct Args {
    /// The baseline's run, recording or log; alone, one that has both sides
    #[arg(
        value_name = "BASELINE",
        required_unless_present = "baseline",
        conflicts_with_all = ["baseline", "candidate"]
    )]
    one_baseline: Option<PathBuf>,
    /// The candidate's run, recording or log
    #[arg(
        value_name = "CANDIDATE",
        required_unless_present_any = ["baseline", "baseline_where", "candidate_where"]
    )]
    one_candidate: Option<PathBuf>,
    /// Repeated runs of the baseline, or the parts of its recording
    #[arg(long, value_name = "RUN", num_args = 1.., requires = "candidate")]
    baseline: Vec<PathBuf>,
    /// Repeated runs of the candidate, or the parts of its recording
    #[arg(long, value_name = "RUN", num_args = 1.., requires = "baseline")]
    candidate: Vec<PathBuf>,
    #[command(flatten)]
    comparison: ComparisonArgs,
    #[command(flatten)]
    reports: VerdictArgs,
    #[command(flatten)]
    sides: SideArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(mut args: Args) -> Result<Exit> {
    args.candidate
        .extend(args.one_candidate.take().or(args.one_baseline.clone()));
    args.baseline.extend(args.one_baseline.take());
    let config = args.comparison.read()?;
    let reports = args
        .reports
        .paths()
        .claim(&[&args.baseline[..], &args.candidate].concat())?;
    let paths = BySide {
        baseline: args.baseline,
        candidate: args.candidate,
    };
    let options = args.read.options_to_compare(&config);
    let report = diff::run(
        &Sides::new(paths, args.sides.filters(), options),
        &config.criteria,
    )?;
    reports.deliver(&report, &Console)?;
    Ok(report.verdict.into())
}
