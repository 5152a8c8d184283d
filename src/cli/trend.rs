use std::path::PathBuf;

use super::config::ComparisonArgs;
use super::console::Console;
use super::exit::Exit;
use super::inputs::WhereArgs;
use super::outputs::ReportArgs;
use crate::analysis::Slo;
use crate::error::Result;
use crate::import::ReadOptions;
use crate::table::Detail;
use crate::workflow::trend::Series;

/// Compare a series of checks with one pinned baseline, to catch small losses that add up
#[derive(clap::Args)]
#[command(
    after_help = "The verdict and the exit code are those of the latest check against the pinned \
      baseline.

Examples:
  tailgate trend checks/* --html trend.html
  tailgate trend week-2 week-3 week-4 --baseline week-1 --tolerance 15%"
)]
pub struct Args {
    /// The folders of checks of one trace, in any order
    #[arg(value_name = "FOLDER", required = true)]
    folders: Vec<PathBuf>,
    /// The check whose baseline to pin, or a run to pin; repeatable [default: the oldest check's
    /// baseline]
    #[arg(long, value_name = "PATH")]
    baseline: Vec<PathBuf>,
    #[command(flatten)]
    comparison: ComparisonArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    selection: WhereArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let config = args.comparison.read()?;
    // The gaps between tokens are a large column, so they are read only if an SLO needs them.
    let detail = Detail {
        gaps: config.criteria.slos.iter().any(Slo::needs_gaps),
        prefix_hashes: false,
    };
    let options = ReadOptions {
        classes: config.classes.clone(),
        ..ReadOptions::plain(detail)
    };
    let options = args.selection.applied_to(options);
    let series = Series::find(&args.folders, &args.baseline, &options, &Console)?;
    // A report path that is unwritable or names an input must fail before the slow comparison.
    let reports = args.reports.paths().claim(&series.files())?;
    let trend = series.judge(&config.criteria, &options)?;
    reports.deliver(&trend, &Console)?;
    Ok(trend.verdict.into())
}
