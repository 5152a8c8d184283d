use std::path::PathBuf;

use super::Exit;
use super::config::{ComparisonArgs, Config};
use super::inputs::ReadArgs;
use super::outputs::VerdictArgs;
use crate::analysis::{self, Slo};
use crate::error::Result;
use crate::trace::{self, Detail, Table};

/// Compare runs of one trace, class by class, and give a verdict
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tailgate diff baseline.parquet candidate.parquet --html diff.html
  tailgate diff --baseline old-*.parquet --candidate new-*.parquet --slo 'ttft:p95<500ms'")]
pub struct Args {
    /// The baseline's run
    #[arg(value_name = "BASELINE", required_unless_present = "baseline", conflicts_with_all = ["baseline", "candidate"])]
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
    let reports = args.reports.claim(&[&args.baseline[..], &args.candidate].concat())?;
    let (baselines, candidates) = std::thread::scope(|scope| {
        let baselines = scope.spawn(|| open_runs(&args.baseline, &args.read, &config));
        let candidates = open_runs(&args.candidate, &args.read, &config);
        (baselines.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), candidates)
    });
    let runs = (baselines?, candidates?);
    let report = analysis::diff(&runs.0, &runs.1, &config.criteria)?;
    reports.deliver(&report)?;
    // Freeing millions of rows takes a while, and the exit need not wait for it.
    drop(std::thread::Builder::new().spawn(move || drop(runs)));
    Ok(report.verdict.into())
}

pub fn open_runs(paths: &[PathBuf], read: &ReadArgs, config: &Config) -> Result<Vec<Table>> {
    // Gaps are most of a run's bytes, and only an SLO on them needs them here.
    let options =
        read.options(Detail { gaps: config.criteria.slos.iter().any(Slo::needs_gaps), prefix_hashes: false });
    let open = |path: &PathBuf| {
        let mut run = trace::open(path, &options)?;
        config.classes.reclass(&mut run.rows);
        Ok(run)
    };
    paths.iter().map(open).collect()
}
