use std::path::{Path, PathBuf};
use std::time::Duration;

use super::config::{ComparisonArgs, Config};
use super::console::{self, Console};
use super::exit::Exit;
use super::given::GivenFlags;
use super::inputs::ReadArgs;
use super::load::{PaceArgs, ReplicaArgs, SendArgs, TrafficArgs};
use super::outputs::{Resume, VerdictArgs};
use super::server_file::ServerDescription;
use super::target::{ServerArgs, parse_label};
use crate::analysis::{BySide, Side};
use crate::error::{Error, Result};
use crate::import::ReadOptions;
use crate::store::s3::is_remote;
use crate::trace::filter::Filter;
use crate::units::{parse_positive_duration, parse_share};
use crate::workflow::check::budget::LEAST_BUDGET;
use crate::workflow::command::ServerSetup;
use crate::workflow::command::check::{CheckCommand, Length};
use crate::workflow::host::{DEFAULT_READY_TIMEOUT, Host};
use crate::workflow::traffic::TrafficOrigin;

/// Replay a trace on a baseline and a candidate, several times each, and give a verdict
#[derive(clap::Args)]
#[command(after_help = r"Examples:
  tailgate check traces/ --baseline http://old:8000 \
      --candidate http://new:8000 --out check/
  tailgate check traces/ --baseline http://old:8000 \
      --candidate http://new:8000 --out check/ --budget 10m --replicas 8
  tailgate check traces/ --baseline old-1.parquet old-2.parquet old-3.parquet \
      --candidate http://new:8000 --out check/")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log
    trace: PathBuf,
    /// The baseline's URL, its name in --config, or stored runs of this trace on it
    #[arg(long, value_name = "URL|NAME|RUN", num_args = 1.., required_unless_present = "dry_run")]
    baseline: Vec<String>,
    /// The candidate's URL, or its name in --config
    #[arg(long, value_name = "URL|NAME", required_unless_present = "dry_run")]
    candidate: Option<String>,
    /// A new folder for the runs and for the report in every format
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// End within this time, whatever the trace's length: send its peak, a typical stretch and
    /// enough of each class, stop once the answer is certain, and compare capacity too
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_budget,
        conflicts_with_all = ["repeats", "concurrency", "as_fast_as_possible", "warmup"]
    )]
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
    #[arg(
        long,
        value_name = "N",
        default_value_t = 3,
        value_parser = clap::value_parser!(u16).range(1..=100)
    )]
    repeats: u16,
    #[command(flatten)]
    comparison: ComparisonArgs,
    /// Also ask both sides these prompts (JSON lines or CSV), each with `contains`, `regex` or
    /// `json`, and fail if the candidate gets fewer right
    #[arg(long, value_name = "FILE", help_heading = "Criteria")]
    quality: Option<PathBuf>,
    /// The share of those prompts that the candidate may lose
    #[arg(
        long,
        value_name = "SHARE",
        value_parser = parse_share,
        default_value = "0",
        requires = "quality",
        help_heading = "Criteria"
    )]
    quality_tolerance: f64,
    #[command(flatten)]
    traffic: TrafficArgs,
    #[command(flatten)]
    pace: PaceArgs,
    #[command(flatten)]
    sending: SendArgs,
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
    #[arg(long, value_name = "COMMAND")]
    baseline_stop: Option<String>,
    /// As --baseline-stop
    #[arg(long, value_name = "COMMAND")]
    candidate_stop: Option<String>,
    /// A shell command that succeeds once it is ready, if a list of models does not show that
    #[arg(long, value_name = "COMMAND")]
    baseline_ready: Option<String>,
    /// As --baseline-ready
    #[arg(long, value_name = "COMMAND")]
    candidate_ready: Option<String>,
    /// Give up on a server that is not ready after this long [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    ready_timeout: Option<Duration>,
}

fn parse_budget(text: &str) -> Result<Duration, String> {
    let budget = parse_positive_duration(text)?;
    if budget < LEAST_BUDGET {
        return Err(format!(
            "expected at least {}s, such as 10m",
            LEAST_BUDGET.as_secs()
        ));
    }
    Ok(budget)
}

impl HostArgs {
    /// Lays the flags of one side over the commands that its table in `--config` gave.
    fn overriding(&self, side: Side, from_file: Option<Host>) -> Result<Option<Host>> {
        let (start, stop, ready) = match side {
            Side::Baseline => (
                &self.baseline_start,
                &self.baseline_stop,
                &self.baseline_ready,
            ),
            Side::Candidate => (
                &self.candidate_start,
                &self.candidate_stop,
                &self.candidate_ready,
            ),
        };
        let mut host = match (start.clone(), from_file) {
            (None, Some(host)) => host,
            (Some(start), Some(host)) => Host {
                name_prefix: format!("--{side}-"),
                start,
                ..host
            },
            (Some(start), None) => Host {
                name_prefix: format!("--{side}-"),
                start,
                stop: None,
                ready: None,
                timeout: DEFAULT_READY_TIMEOUT,
                log: None,
            },
            (None, None) if stop.is_some() || ready.is_some() => {
                return Err(Error::input(format!(
                    "--{side}-stop and --{side}-ready go with a start command. Add --{side}-start, \
                     or leave them out"
                )));
            }
            (None, None) => return Ok(None),
        };
        host.stop = stop.clone().or(host.stop);
        host.ready = ready.clone().or(host.ready);
        host.timeout = self.ready_timeout.unwrap_or(host.timeout);
        Ok(Some(host))
    }
}

impl Args {
    /// What the flags for one side say about its server.
    fn description(&self, side: Side) -> ServerDescription {
        let flags = &self.sides;

        match side {
            Side::Baseline => ServerDescription {
                models: flags.baseline_model.clone(),
                api_key_env: flags.baseline_api_key_env.clone(),
                headers: flags.baseline_header.clone(),
                labels: flags.baseline_label.clone(),
                metrics_url: flags.baseline_metrics_url.clone(),
                dcgm_url: flags.baseline_dcgm_url.clone(),
                host: None,
            },
            Side::Candidate => ServerDescription {
                models: flags.candidate_model.clone(),
                api_key_env: flags.candidate_api_key_env.clone(),
                headers: flags.candidate_header.clone(),
                labels: flags.candidate_label.clone(),
                metrics_url: flags.candidate_metrics_url.clone(),
                dcgm_url: flags.candidate_dcgm_url.clone(),
                host: None,
            },
        }
    }

    fn setup(
        &self,
        side: Side,
        address: Option<&str>,
        config: &Config,
    ) -> Result<Option<ServerSetup>> {
        let Some(address) = address else {
            return Ok(None);
        };
        let mut setup = self.server.setup(
            &format!("--{side}"),
            address,
            self.description(side),
            &self.sending,
            config,
        )?;
        setup.host = self.hosts.overriding(side, setup.host)?;
        Ok(Some(setup))
    }

    /// The baseline's URL or its name in `config`, or `None` if the baseline is stored runs.
    fn baseline_address(&self, config: &Config) -> Result<Option<&str>> {
        let is_path = |text: &str| is_remote(Path::new(text)) || Path::new(text).exists();
        match self.baseline.as_slice() {
            [name] if config.servers.contains_key(name) => Ok(Some(name)),
            // If the config file lists servers, a word that names no file is taken for a misspelt
            // server name.
            [name]
                if !config.servers.is_empty() && !name.contains(['.', '/']) && !is_path(name) =>
            {
                Ok(Some(name))
            }
            [url] if url.contains(':') && !is_path(url) => Ok(Some(url)),
            several
                if several
                    .iter()
                    .any(|text| text.contains("://") && !is_path(text)) =>
            {
                Err(Error::input(
                    "--baseline: give one URL, or stored runs, but not both",
                ))
            }
            _ => Ok(None),
        }
    }
}

pub async fn run(args: Args, given: &GivenFlags) -> Result<Exit> {
    let config = args.comparison.read()?;
    args.server.refuse_unused(given, &config)?;
    super::load::refuse_queue_limit_in_a_closed_loop(given)?;
    let servers = BySide {
        baseline: args.setup(Side::Baseline, args.baseline_address(&config)?, &config)?,
        candidate: args.setup(Side::Candidate, args.candidate.as_deref(), &config)?,
    };
    let mut stored_baselines = Vec::new();
    if servers.baseline.is_none() && !args.baseline.is_empty() {
        given.refuse_prefix("baseline-", "where the baseline is stored runs")?;
        given.refuse(&["allow-overload"], "where the baseline is stored runs")?;
        stored_baselines.extend(args.baseline.iter().map(PathBuf::from));
    }
    if [&servers.baseline, &servers.candidate]
        .into_iter()
        .flatten()
        .all(|server| server.host.is_none())
    {
        given.refuse(&["ready-timeout"], "without a start command")?;
    }

    let mut traffic = args
        .traffic
        .options(TrafficOrigin::Trace(args.trace), &args.read, &config);
    traffic.api = args.sending.api;
    args.pace
        .apply(&mut traffic, &args.traffic, args.sending.max_in_flight)?;
    args.replicas.apply(&mut traffic);
    let out = args.out.map(|path| {
        args.resume
            .folder(path, args.reports.paths(), &config, given)
    });
    let command = CheckCommand {
        traffic,
        servers,
        stored_baselines,
        // --where selects from the trace. A stored baseline has only the requests that were
        // selected then.
        read_runs: ReadOptions {
            filter: Filter::default(),
            ..args.read.options_to_compare(&config)
        },
        length: args
            .budget
            .map_or(Length::Repeats(args.repeats.into()), Length::Budget),
        max_in_flight: args.sending.max_in_flight,
        allows_overload: args.allow_overload,
        criteria: config.criteria,
        quality_file: args.quality,
        quality_tolerance: args.quality_tolerance,
    };
    match out {
        Some(out) if !args.dry_run => Ok(command.run(&out, &Console).await?.into()),
        _ => {
            console::print_lines(&command.dry_run(&Console)?);
            Ok(Exit::Passed)
        }
    }
}
