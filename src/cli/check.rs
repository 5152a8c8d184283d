use std::path::{Path, PathBuf};

use super::Exit;
use super::config::ComparisonArgs;
use super::console::{self, Console};
use super::inputs::ReadArgs;
use super::outputs::ReportArgs;
use super::target::{LoadArgs, ServerArgs, SideFlags, parse_label};
use crate::analysis;
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::store::OutputFolder;
use crate::workflow::check::{Baseline, Check, Server};

/// Replay a trace on a baseline and a candidate, several times each, and give a verdict
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tailgate check traces/ --baseline http://old:8000 --candidate http://new:8000 --out check/
  tailgate check traces/ --baseline old-1.parquet old-2.parquet old-3.parquet --candidate http://new:8000 --out check/")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log
    trace: PathBuf,
    /// The baseline's URL, or stored runs of this trace on it
    #[arg(long, value_name = "URL|RUN", num_args = 1.., required = true)]
    baseline: Vec<String>,
    /// The candidate's URL
    #[arg(long, value_name = "URL")]
    candidate: String,
    /// A new folder for the runs and for the report in every format
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Runs on each side
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=100))]
    repeats: u16,
    #[command(flatten)]
    comparison: ComparisonArgs,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    sides: SideArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    read: ReadArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For one side only")]
struct SideArgs {
    /// As --model
    #[arg(long, value_name = "NAME")]
    baseline_model: Vec<String>,
    /// As --model
    #[arg(long, value_name = "NAME")]
    candidate_model: Vec<String>,
    /// As --api-key-env
    #[arg(long, value_name = "VARIABLE")]
    baseline_api_key_env: Option<String>,
    /// As --api-key-env
    #[arg(long, value_name = "VARIABLE")]
    candidate_api_key_env: Option<String>,
    /// As --header
    #[arg(long, value_name = "NAME: VALUE")]
    baseline_header: Vec<String>,
    /// As --header
    #[arg(long, value_name = "NAME: VALUE")]
    candidate_header: Vec<String>,
    /// As --label
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_label)]
    baseline_label: Vec<(String, String)>,
    /// As --label
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_label)]
    candidate_label: Vec<(String, String)>,
}

pub async fn run(args: Args) -> Result<Exit> {
    let (config, sides) = (args.comparison.read()?, &args.sides);
    let server = |flag, url: &str, models, api_key_env: &Option<String>, headers, labels| {
        let side = SideFlags { models, api_key_env: api_key_env.as_deref(), headers, labels };
        Ok::<_, Error>(Server {
            target: args.server.options(flag, url, &side)?,
            run: args.load.run_options(&args.server, &side),
        })
    };
    let candidate = server(
        "--candidate",
        &args.candidate,
        &sides.candidate_model,
        &sides.candidate_api_key_env,
        &sides.candidate_header,
        &sides.candidate_label,
    )?;
    let mut inputs = vec![args.trace.clone()];
    let baseline = match args.baseline.as_slice() {
        [url] if url.contains(':') && !Path::new(url).exists() => Baseline::Server(Box::new(server(
            "--baseline",
            url,
            &sides.baseline_model,
            &sides.baseline_api_key_env,
            &sides.baseline_header,
            &sides.baseline_label,
        )?)),
        several if several.iter().any(|name| name.contains("://")) => {
            return Err(Error::input("--baseline: give one URL, or stored runs, but not both"));
        }
        stored => {
            inputs.extend(stored.iter().map(PathBuf::from));
            Baseline::Stored(super::diff::open_runs(&inputs[1..], &args.read, &config)?)
        }
    };
    let workload = args.load.workload(&args.trace, &args.read, &config)?;
    let reports = args.reports.claim(&inputs)?;
    let out = OutputFolder::claim(&args.out, args.reports.force.existing())?;
    super::replay::outline(&workload).iter().for_each(|line| console::say(&format!("each run: {line}")));

    let check = Check {
        workload,
        baseline,
        candidate,
        overflow: args.load.on_overflow,
        repeats: args.repeats.into(),
    };
    let [baselines, candidates] = check.run(&out, &Console, &Flag::set_by_signal()?).await?;
    let report = analysis::diff(&baselines, &candidates, &config.criteria)?;
    console::say(&format!("The runs and reports are in {}; open report.html there.", args.out.display()));
    reports.and_all_in(&out).deliver(&report)?;
    Ok(report.verdict.into())
}
