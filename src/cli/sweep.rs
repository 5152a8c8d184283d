use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::Exit;
use super::config::CriteriaArgs;
use super::console::{self, Console};
use super::inputs::ReadArgs;
use super::load::LoadArgs;
use super::outputs::{ReportArgs, Reports};
use super::resume::Resume;
use super::shape::ShapeArgs;
use super::target::{ServerArgs, SideFlags};
use crate::analysis::capacity::{Fleet, Over, Search, Sweep};
use crate::dispatch::{Load, Pace};
use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::net::signal::Flag;
use crate::sim::model::router::Router;
use crate::units::{parse_positive, parse_positive_duration, parse_ratio};
use crate::workflow::results_folder::{FolderCommand, ResultsFolder, Settings};
use crate::workflow::runner::RealServer;
use crate::workflow::sweep::Sweeper;

/// Find the highest load at which a server meets its SLOs, and what that costs
#[derive(clap::Args)]
#[command(after_help = "A search starts at the value of the flag that it varies, or at 1.

Examples:
  tailgate sweep peak.parquet --target http://localhost:8000 --slo 'ttft:p95<500ms' --hourly-cost 4.2 --out h100/
  tailgate sweep --target http://localhost:8000 --slo 'e2e:p95<10s' --over concurrency --levels 1,4,16 --out first/")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log [default: made-up requests]
    #[arg(value_name = "TRACE")]
    file: Option<PathBuf>,
    /// The URL of one replica
    #[arg(long, value_name = "URL")]
    target: String,
    /// A new folder for the runs and for the result in every format
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    resume: Resume,
    /// What `tailgate compare` calls this sweep [default: the name of --out]
    #[arg(long)]
    name: Option<String>,
    /// What to vary: load, speed, rate or concurrency [default: load; rate without a trace]
    #[arg(long, value_name = "FLAG", value_parser = Over::parse, help_heading = "Search")]
    over: Option<Over>,
    /// Try these levels, in place of a search
    #[arg(long, value_name = "X,X", value_delimiter = ',', value_parser = parse_positive, help_heading = "Search")]
    levels: Vec<f64>,
    /// Search no higher
    #[arg(long, value_name = "X", value_parser = parse_positive, conflicts_with = "levels", help_heading = "Search")]
    max_level: Option<f64>,
    /// Search no more levels than this
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Search")]
    max_steps: u16,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    price: PriceArgs,
    #[command(flatten)]
    peak: PeakArgs,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    read: ReadArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cost and fleet")]
pub struct PriceArgs {
    /// What the replica costs an hour, in any currency
    #[arg(long, value_name = "C", value_parser = parse_positive)]
    hourly_cost: Option<f64>,
    /// The GPUs that it has
    #[arg(long,  value_name = "N", value_parser = parse_positive, default_value = "1")]
    gpus_per_replica: f64,
    /// Size the fleet for this much more than the peak
    #[arg(long, value_name = "SHARE", value_parser = parse_ratio, default_value = "20%")]
    headroom: f64,
    /// Replicas to add against a failure
    #[arg(long, value_name = "N", default_value_t = 1)]
    spares: u32,
    /// How the fleet's router spreads requests: round-robin, least-loaded or prefix. Only prefix keeps a conversation with
    /// its cache
    #[arg(long, value_parser = Router::parse, default_value = "round-robin")]
    pub router: Router,
}

impl PriceArgs {
    pub fn fleet(&self) -> Fleet {
        let Self { hourly_cost, gpus_per_replica, headroom, spares, .. } = *self;
        Fleet { hourly_cost, gpus_per_replica, headroom, spares, ..Fleet::default() }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cost and fleet")]
struct PeakArgs {
    /// The peak is the trace's busiest stretch of this length
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration, default_value = "1m")]
    peak_window: Duration,
    /// Size the fleet for this many requests a second, in place of the trace's peak
    #[arg(long, value_name = "R", value_parser = parse_positive)]
    peak_rate: Option<f64>,
}

impl Args {
    fn search(&self) -> Result<Search> {
        let pace = self.load.pace();
        let has_trace = self.file.is_some();
        let over = self.over.unwrap_or(match pace {
            Some(Pace::Concurrency(_)) => Over::Concurrency,
            None | Some(Pace::Speed(_)) if has_trace => Over::Load,
            _ => Over::Rate,
        });
        let start = match (over, pace) {
            (Over::Load | Over::Speed, _) if !has_trace => {
                return Err(Error::input(format!(
                    "--over {over} needs a trace. Give one, or sweep over rate or concurrency"
                )));
            }
            (Over::Load, None | Some(Pace::Speed(_))) => self.load.factor(),
            (Over::Speed, Some(Pace::Speed(start))) | (Over::Rate, Some(Pace::Rate(start))) => start,
            (Over::Concurrency, Some(Pace::Concurrency(slots))) => slots.into(),
            (_, None) => 1.0,
            _ => {
                return Err(Error::input(format!(
                    "--over {over} sets the pace itself. Leave out the other flag that does"
                )));
            }
        };
        let mut levels = self.levels.clone();
        levels.sort_by(f64::total_cmp);
        levels.dedup();
        let most = if over == Over::Concurrency { f64::from(self.load.max_in_flight) } else { 1e9 };
        let is_whole = |level: &f64| level.fract() == 0.0 && *level <= most;
        if over == Over::Concurrency && !levels.iter().chain(&self.max_level).all(is_whole) {
            return Err(Error::input(
                "a concurrency is a whole number, up to --max-in-flight. Mend the levels",
            ));
        }
        let max_level = self.max_level.unwrap_or(most);
        Ok(Search { over, levels, start: start.min(max_level), max_level, max_steps: self.max_steps.into() })
    }
}

pub async fn run(mut args: Args, flags: BTreeMap<String, String>) -> Result<Exit> {
    let config = args.criteria.read()?;
    let search = args.search()?;
    let side = SideFlags::default();
    config.criteria.refuse_throughput("throughput is what a sweep finds")?;
    if config.criteria.slos.is_empty() {
        return Err(Error::input(
            "a sweep needs an SLO on a latency or on errors. Give one, such as --slo 'ttft:p95<500ms'",
        ));
    }
    let pace = if search.over == Over::Rate { Pace::Rate(search.start) } else { Pace::Speed(1.0) };
    let load = args.load.load(pace)?;
    let target = args.server.options("--target", &args.target, &side)?;
    let source = args.load.source(args.file.as_deref(), &args.shape, &args.read, &config)?;
    let settings = Settings::new(
        FolderCommand::Sweep,
        [("trace", source.checksum()), ("--config file", config.checksum.clone())],
        flags,
    );
    let force = args.reports.force;
    args.reports.force = args.resume.or(force);
    let reports: Reports<Sweep> = args.reports.claim(args.file.as_slice())?;
    let earlier = args.resume.earlier(force);
    let out = ResultsFolder::claim(&args.out, earlier, settings, args.file.as_slice(), reports.outputs())?;
    let folder_name = || args.out.file_name().unwrap_or(args.out.as_os_str()).to_string_lossy().into();
    let PeakArgs { peak_window, peak_rate } = args.peak;
    let sweeper = Sweeper {
        name: args.name.clone().unwrap_or_else(folder_name),
        router: args.price.router,
        search,
        source: &source,
        load,
        options: args.load.run_options(&args.server, &side),
        overflow: args.load.on_overflow,
        fleet: Fleet { peak_rate, ..args.price.fleet() },
        peak_window,
        criteria: &config.criteria,
        out: &out,
        watcher: &Console,
    };
    let all = source.workload(Load { allows_for_sample: true, pace: Pace::Rate(1.0), ..Load::default() })?;
    console::foresee(&all.schedule, &config.criteria);
    let sweep = sweeper.run(RealServer::new(target, &Console, &Flag::set_by_signal()?)).await?;
    console::say(&format!("The runs and results are in {}; open sweep.html there.", args.out.display()));
    reports.and_all_in(out.begin()?).deliver(&sweep)?;
    Ok(Some(sweep.offer.verdict).into())
}
