use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::Exit;
use super::config::ComparisonArgs;
use super::console::{self, Console};
use super::inputs::ReadArgs;
use super::load::{LoadArgs, ReplicaArgs};
use super::outputs::VerdictArgs;
use super::resume::Resume;
use super::target::{ServerArgs, SideFlags, parse_label};
use crate::analysis::{Kind, Side};
use crate::dispatch::Pace;
use crate::error::{Error, Result};
use crate::import::{self, ReadOptions};
use crate::net::signal::Flag;
use crate::render::printable;
use crate::replay::EvalSet;
use crate::store::s3::is_remote;
use crate::trace::Loss;
use crate::trace::filter::Filter;
use crate::units::{parse_positive_duration, parse_share};
use crate::workflow::check::budget::{self, Budget, LEAST_BUDGET, WithinBudget};
use crate::workflow::check::excerpt::Excerpt;
use crate::workflow::check::host::Host;
use crate::workflow::check::servers::{Server, Servers};
use crate::workflow::check::{self, Check};
use crate::workflow::read;
use crate::workflow::results_folder::{FolderCommand, ResultsFolder, Settings};
use crate::workflow::runner::RealServer;

/// Replay a trace on a baseline and a candidate, several times each, and give a verdict
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tailgate check traces/ --baseline http://old:8000 --candidate http://new:8000 --out check/
  tailgate check traces/ --baseline http://old:8000 --candidate http://new:8000 --out check/ --budget 10m --replicas 8
  tailgate check traces/ --baseline old-1.parquet old-2.parquet old-3.parquet --candidate http://new:8000 --out check/")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log
    trace: PathBuf,
    /// The baseline's URL, or stored runs of this trace on it
    #[arg(long, value_name = "URL|RUN", num_args = 1.., required_unless_present = "dry_run")]
    baseline: Vec<String>,
    /// The candidate's URL
    #[arg(long, value_name = "URL", required_unless_present = "dry_run")]
    candidate: Option<String>,
    /// A new folder for the runs and for the report in every format
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// End within this time, whatever the trace's length: send its peak, a typical stretch and enough of each class,
    /// stop once the answer is certain, and compare capacity too
    #[arg(long, value_name = "DURATION", value_parser = parse_budget, conflicts_with_all = ["repeats", "concurrency", "as_fast_as_possible", "warmup"])]
    budget: Option<Duration>,
    /// Print the plan and its time; send and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Go on even if the baseline cannot carry the load
    #[arg(long)]
    allow_overload: bool,
    #[command(flatten)]
    resume: Resume,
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
    replicas: ReplicaArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    sides: SideArgs,
    #[command(flatten)]
    hosts: HostArgs,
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

#[derive(clap::Args)]
#[command(next_help_heading = "Starting the servers (with both, they take turns, as on one GPU)")]
struct HostArgs {
    /// A shell command that starts the baseline; it may keep running
    #[arg(long, value_name = "COMMAND")]
    baseline_start: Option<String>,
    /// A shell command that starts the candidate; it may keep running
    #[arg(long, value_name = "COMMAND")]
    candidate_start: Option<String>,
    /// A shell command that stops it; whatever the start command left running then gets SIGTERM
    #[arg(long, value_name = "COMMAND", requires = "baseline_start")]
    baseline_stop: Option<String>,
    /// As --baseline-stop
    #[arg(long, value_name = "COMMAND", requires = "candidate_start")]
    candidate_stop: Option<String>,
    /// A shell command that succeeds once it is ready, if a list of models does not show that
    #[arg(long, value_name = "COMMAND", requires = "baseline_start")]
    baseline_ready: Option<String>,
    /// As --baseline-ready
    #[arg(long, value_name = "COMMAND", requires = "candidate_start")]
    candidate_ready: Option<String>,
    /// Give up on a server that is not ready after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration, default_value = "10m")]
    ready_timeout: Duration,
}

impl HostArgs {
    fn of(&self, side: Side, out: &Path) -> Option<Host> {
        let (start, stop, ready) = match side {
            Side::Baseline => (&self.baseline_start, &self.baseline_stop, &self.baseline_ready),
            Side::Candidate => (&self.candidate_start, &self.candidate_stop, &self.candidate_ready),
        };
        Some(Host {
            start: start.clone()?,
            stop: stop.clone(),
            ready: ready.clone(),
            timeout: self.ready_timeout,
            log: (!is_remote(out)).then(|| out.join(format!("{side}.log"))),
        })
    }
}

fn parse_budget(text: &str) -> Result<Duration, String> {
    Some(parse_positive_duration(text)?)
        .filter(|budget| *budget >= LEAST_BUDGET)
        .ok_or_else(|| format!("expected at least {}s, such as 10m", LEAST_BUDGET.as_secs()))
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

impl Args {
    /// `None` if the baseline is stored runs.
    fn baseline_url(&self) -> Result<Option<&str>> {
        let is_url =
            |name: &String| name.contains(':') && !is_remote(Path::new(name)) && !Path::new(name).exists();
        match self.baseline.as_slice() {
            [url] if is_url(url) => Ok(Some(url)),
            several if several.iter().any(|name| is_url(name) && name.contains("://")) => {
                Err(Error::input("--baseline: give one URL, or stored runs, but not both"))
            }
            [] => Ok(None),
            _ if self.budget.is_some() || self.hosts.baseline_start.is_some() => {
                Err(Error::input("--budget and --baseline-start run the baseline. Give its URL"))
            }
            _ if self.quality.is_some() => {
                Err(Error::input("--quality asks both servers. Give the baseline's URL"))
            }
            _ => Ok(None),
        }
    }
}

pub async fn run(mut args: Args, flags: BTreeMap<String, String>) -> Result<Exit> {
    let began = Instant::now();
    let config = args.comparison.read()?;
    if args.budget.is_some() {
        config
            .criteria
            .refuse_throughput("the parts of the trace that --budget sends do not have its rate")?;
    }
    let side = |side: Side, url: &str, flags: SideFlags| {
        let target = args.server.options(&format!("--{side}"), url, &flags)?;
        Ok::<_, Error>((side, target, args.load.run_options(&args.server, &flags)))
    };
    let candidate = args.candidate.iter().map(|url| side(Side::Candidate, url, args.sides.candidate()));
    let mut sides = candidate.collect::<Result<Vec<_>>>()?;
    let eval_set =
        args.quality.as_deref().map(|path| import::parse_as_text(path, EvalSet::parse)).transpose()?;
    let mut inputs = vec![args.trace.clone()];
    match args.baseline_url()? {
        Some(url) => sides.insert(0, side(Side::Baseline, url, args.sides.baseline())?),
        None => inputs.extend(args.baseline.iter().map(PathBuf::from)),
    }
    let starts_servers = args.hosts.baseline_start.is_some() || args.hosts.candidate_start.is_some();
    let share_an_address = !starts_servers
        && matches!(&sides[..], [(_, baseline, _), (_, candidate, _)] if baseline.reaches_same_server(candidate));
    if share_an_address && args.sides.baseline_model == args.sides.candidate_model {
        return Err(check::servers::one_server());
    }
    let stored_baselines = read::each(
        &inputs[1..],
        &ReadOptions { filter: Filter::default(), ..args.read.options_to_compare(&config) },
    )?;
    let load = args.replicas.share_of(args.load.load(Pace::Speed(1.0))?);
    check::refuse_unequal(&load)?;
    let folder = args.out.take().unwrap_or_default();
    // The candidate is sent as a stored baseline was, whatever the SLOs would have asked for.
    let baseline_had = |loss| stored_baselines.iter().all(|run| run.rows.any(|row| row.losses.has(loss)));
    let slos = if baseline_had(Loss::Streamed) { &config.criteria.slos[..] } else { &[] };
    let source = args.load.source_of_trace(&args.trace, &args.read, &config, slos)?;
    let needs_all =
        !stored_baselines.is_empty() || !config.criteria.slos.is_empty() || args.replicas.is_given();
    let load =
        if needs_all && baseline_had(Loss::ScaledUp) { args.load.scaled_up(&source, load) } else { load };
    let mut workload = source.workload(load)?;
    check::refuse_unpaired(&stored_baselines, &workload.schedule)?;
    let selection = args
        .budget
        .map(|total| Excerpt::of(&workload.schedule, total, args.load.max_in_flight, &config.criteria));
    let runs = usize::from(args.repeats) * if stored_baselines.is_empty() { 2 } else { 1 };
    let outline = selection
        .as_ref()
        .map_or_else(|| check::outline(&workload.schedule, runs), |found| budget::outline(&found.coverage));
    console::foresee(selection.as_ref().map_or(&workload.schedule, |found| &found.latency), &config.criteria);
    if args.dry_run {
        outline.iter().for_each(|line| console::print(&(printable(line) + "\n")));
        return Ok(Exit::Passed);
    }
    let checksums = [
        ("trace", source.checksum()),
        ("--config file", config.checksum.clone()),
        ("stored baseline", stored_baselines.iter().map(|run| run.checksum.as_str()).collect()),
    ];
    let force = args.reports.files.force;
    args.reports.files.force = args.resume.or(force);
    let reports = args.reports.claim(&inputs)?;
    let settings = Settings::new(FolderCommand::Check, checksums, flags);
    let out =
        ResultsFolder::claim(&folder, args.resume.earlier(force), settings, &inputs, reports.outputs())?;
    outline.iter().for_each(|line| console::say(line));

    let interrupt = Flag::set_by_signal()?;
    let server = |(side, target, options)| {
        Server::new(
            side,
            RealServer::new(target, &Console, &interrupt),
            options,
            args.hosts.of(side, &folder),
        )
    };
    if let Some(selection) = &selection {
        workload.schedule = selection.whole_replies.clone();
    }
    let allows_overload = args.allow_overload || config.criteria.accepted.contains(&Kind::BaselineOverloaded);
    let check = Check {
        workload,
        servers: Servers {
            all: sides.into_iter().map(server).collect(),
            overflow: args.load.on_overflow,
            share_an_address,
            eval_set: eval_set.as_ref().map(|eval_set| (eval_set, args.quality_tolerance)),
            criteria: &config.criteria,
            watcher: &Console,
        },
        stored_baselines,
        overload_after: (!allows_overload).then_some(check::OVERLOAD_AFTER),
        cut_run: None,
        criteria: &config.criteria,
        out: &out,
    };
    let report = match args.budget.zip(selection) {
        Some((total, excerpt)) => {
            let elapsed = &|| began.elapsed();
            let budget = Budget::new(total, starts_servers, elapsed);
            interrupt.set_at(began + budget.deadline);
            WithinBudget { check, budget, excerpt }.run().await?
        }
        None => check.run(args.repeats.into()).await?,
    };
    console::say(&format!("The runs and reports are in {}; open report.html there.", folder.display()));
    reports.and_all_in(out.begin()?).deliver(&report)?;
    Ok(report.verdict.into())
}
