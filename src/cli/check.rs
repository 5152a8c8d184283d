use std::path::{Path, PathBuf};

use super::Exit;
use super::config::ComparisonArgs;
use super::console::{self, Console};
use super::inputs::ReadArgs;
use super::load::LoadArgs;
use super::outputs::{self, VerdictArgs};
use super::source::Source;
use super::target::{ServerArgs, SideFlags, parse_label};
use crate::analysis::{self, Quality};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{Pace, Quiz};
use crate::store;
use crate::store::s3::is_remote;
use crate::trace::Table;
use crate::units::parse_share;
use crate::workflow::check::{Baseline, Check, Checked, Server};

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
    /// Also ask both sides these prompts (JSON lines or CSV), each with `contains`, `regex` or `json`, and fail
    /// if the candidate gets fewer right
    #[arg(long, value_name = "FILE", help_heading = "Criteria")]
    quality: Option<PathBuf>,
    /// The share of those prompts that the candidate may lose
    #[arg(long, value_name = "SHARE", value_parser = parse_share, default_value = "0", requires = "quality", help_heading = "Criteria")]
    quality_tolerance: f64,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    sides: SideArgs,
    #[command(flatten)]
    reports: VerdictArgs,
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
    /// As --metrics-url
    #[arg(long, value_name = "URL")]
    baseline_metrics_url: Option<String>,
    /// As --metrics-url
    #[arg(long, value_name = "URL")]
    candidate_metrics_url: Option<String>,
    /// As --dcgm-url
    #[arg(long, value_name = "URL")]
    baseline_dcgm_url: Option<String>,
    /// As --dcgm-url
    #[arg(long, value_name = "URL")]
    candidate_dcgm_url: Option<String>,
}

impl SideArgs {
    fn baseline(&self) -> SideFlags<'_> {
        SideFlags {
            models: &self.baseline_model,
            api_key_env: self.baseline_api_key_env.as_deref(),
            headers: &self.baseline_header,
            labels: &self.baseline_label,
            metrics_url: self.baseline_metrics_url.as_deref(),
            dcgm_url: self.baseline_dcgm_url.as_deref(),
        }
    }

    fn candidate(&self) -> SideFlags<'_> {
        SideFlags {
            models: &self.candidate_model,
            api_key_env: self.candidate_api_key_env.as_deref(),
            headers: &self.candidate_header,
            labels: &self.candidate_label,
            metrics_url: self.candidate_metrics_url.as_deref(),
            dcgm_url: self.candidate_dcgm_url.as_deref(),
        }
    }
}

pub async fn run(args: Args) -> Result<Exit> {
    let config = args.comparison.read()?;
    let server = |flag, url: &str, side: SideFlags| {
        let target = args.server.options(flag, url, &side)?;
        Ok::<_, Error>(Server { target, run: args.load.run_options(&args.server, &side) })
    };
    let candidate = server("--candidate", &args.candidate, args.sides.candidate())?;
    let quiz = args.quality.as_deref().map(|path| store::parse_text(path, Quiz::parse)).transpose()?;
    let is_url =
        |name: &String| name.contains(':') && !is_remote(Path::new(name)) && !Path::new(name).exists();
    let mut inputs = vec![args.trace.clone()];
    let baseline = match args.baseline.as_slice() {
        [url] if is_url(url) => Baseline::Server(Box::new(server("--baseline", url, args.sides.baseline())?)),
        several if several.iter().any(|name| is_url(name) && name.contains("://")) => {
            return Err(Error::input("--baseline: give one URL, or stored runs, but not both"));
        }
        _ if quiz.is_some() => {
            return Err(Error::input("--quality asks both servers. Give the baseline's URL"));
        }
        stored => {
            inputs.extend(stored.iter().map(PathBuf::from));
            Baseline::Stored(super::diff::open_runs(&inputs[1..], &args.read, &config)?)
        }
    };
    let mut load = args.load.load(Pace::Speed(1.0))?;
    if let Baseline::Stored(runs) = &baseline {
        load.replay_version = runs.iter().map(Table::replay_version).fold(load.replay_version, u16::min);
    }
    let workload = Source::of_trace(&args.trace, &args.load, &args.read, &config)?.workload(load)?;
    let reports = args.reports.claim(&inputs)?;
    let out = outputs::claim_folder(&args.out, args.reports.files.force, &inputs)?;
    super::replay::outline(&workload).iter().for_each(|line| console::say(&format!("each run: {line}")));

    let check = Check {
        workload,
        baseline,
        candidate,
        overflow: args.load.on_overflow,
        repeats: args.repeats.into(),
        quiz: quiz.as_ref(),
    };
    let Checked { runs: [baselines, candidates], answers } =
        check.run(&out, &Console, &Flag::set_by_signal()?).await?;
    let mut report = analysis::diff(&baselines, &candidates, &config.criteria)?;
    if let (Some(quiz), [before, after]) = (&quiz, answers.as_slice()) {
        report = report.with_quality(Quality::of(&quiz.places(), [before, after], args.quality_tolerance));
    }
    console::say(&format!("The runs and reports are in {}; open report.html there.", args.out.display()));
    reports.and_all_in(&out).deliver(&report)?;
    Ok(report.verdict.into())
}
