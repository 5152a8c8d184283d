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
use crate::analysis::Side;
use crate::error::{Error, Result};
use crate::import::ReadOptions;
use crate::store::s3::is_remote;
use crate::trace::filter::Filter;
use crate::units::{counted, parse_positive_duration, parse_share};
use crate::workflow::check::Order;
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
    /// The candidate's URL, or its name in --config; repeat it to rank several
    #[arg(long, value_name = "URL|NAME", required_unless_present = "dry_run")]
    candidate: Vec<String>,
    /// Take the candidates as builds in order, and check only those that it takes to find the first
    /// bad one
    #[arg(long)]
    bisect: bool,
    /// A new folder for the runs and for the report in every format
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// End within this time, whatever the trace's length: send short parts of it, each with a peak
    /// and every kind of request, stop once the answer is certain, and compare capacity too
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
    /// A shell command that starts the candidate; it may keep running; give one for each candidate
    #[arg(long, value_name = "COMMAND")]
    candidate_start: Vec<String>,
    /// A shell command that stops it; whatever the start command left running then gets SIGTERM
    #[arg(long, value_name = "COMMAND")]
    baseline_stop: Option<String>,
    /// As --baseline-stop; give one for all candidates, or one for each
    #[arg(long, value_name = "COMMAND")]
    candidate_stop: Vec<String>,
    /// A shell command that succeeds once it is ready, if a list of models does not show that
    #[arg(long, value_name = "COMMAND")]
    baseline_ready: Option<String>,
    /// As --baseline-ready; give one for all candidates, or one for each
    #[arg(long, value_name = "COMMAND")]
    candidate_ready: Vec<String>,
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
    fn refuse_odd_counts(&self, candidates: usize) -> Result<()> {
        let flags = [
            ("start", &self.candidate_start, candidates),
            ("stop", &self.candidate_stop, 1),
            ("ready", &self.candidate_ready, 1),
        ];
        for (flag, commands, also_allowed) in flags {
            if ![0, also_allowed, candidates.max(1)].contains(&commands.len()) {
                return Err(Error::input(format!(
                    "--candidate-{flag}: there are {} for {}. Give one for each, in their order",
                    counted(commands.len(), "command"),
                    counted(candidates, "candidate")
                )));
            }
        }
        Ok(())
    }

    /// Lays the flags of one side over the commands that its table in `--config` gave. `index` says
    /// which candidate is meant.
    fn overriding(
        &self,
        side: Side,
        index: usize,
        from_file: Option<Host>,
    ) -> Result<Option<Host>> {
        let own = |commands: &[String]| commands.get(index).or(commands.first()).cloned();
        let (start, stop, ready) = match side {
            Side::Baseline => (
                self.baseline_start.clone(),
                self.baseline_stop.clone(),
                self.baseline_ready.clone(),
            ),
            Side::Candidate => (
                own(&self.candidate_start),
                own(&self.candidate_stop),
                own(&self.candidate_ready),
            ),
        };
        let mut host = match (start, from_file) {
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
        host.stop = stop.or(host.stop);
        host.ready = ready.or(host.ready);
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
        index: usize,
        address: &str,
        config: &Config,
    ) -> Result<ServerSetup> {
        let mut setup = self.server.setup(
            &format!("--{side}"),
            address,
            self.description(side),
            Some(&self.sending),
            config,
        )?;
        setup.host = self.hosts.overriding(side, index, setup.host)?;
        Ok(setup)
    }

    /// Each candidate with its name. Builds that take turns at one address are also numbered.
    fn candidates(&self, config: &Config) -> Result<Vec<(String, ServerSetup)>> {
        self.hosts.refuse_odd_counts(self.candidate.len())?;
        let mut candidates = Vec::new();
        for (index, address) in self.candidate.iter().enumerate() {
            let setup = self.setup(Side::Candidate, index, address, config)?;
            // A URL as it was typed may hold a credential.
            let mut name = if config.servers.contains_key(address) {
                address.clone()
            } else {
                setup.target.connection.url.to_string()
            };
            if self
                .candidate
                .iter()
                .filter(|other| *other == address)
                .count()
                > 1
            {
                name += &format!(" ({})", index + 1);
            }
            candidates.push((name, setup));
        }
        Ok(candidates)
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
    let baseline = match args.baseline_address(&config)? {
        Some(address) => Some(args.setup(Side::Baseline, 0, address, &config)?),
        None => None,
    };
    let candidates = args.candidates(&config)?;
    if candidates.len() < 2 {
        given.refuse(&["bisect"], "with one candidate")?;
    }
    let mut stored_baselines = Vec::new();
    if baseline.is_none() && !args.baseline.is_empty() {
        given.refuse_prefix("baseline-", "where the baseline is stored runs")?;
        given.refuse(&["allow-overload"], "where the baseline is stored runs")?;
        stored_baselines.extend(args.baseline.iter().map(PathBuf::from));
    }
    let mut servers = baseline
        .iter()
        .chain(candidates.iter().map(|(_, setup)| setup));
    if servers.all(|server| server.host.is_none()) {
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
        baseline,
        candidates,
        order: if args.bisect {
            Order::Bisect
        } else {
            Order::InRounds
        },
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
