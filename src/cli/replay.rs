use std::path::PathBuf;

use super::Exit;
use super::config::CriteriaArgs;
use super::console::{self, Console};
use super::inputs::ReadArgs;
use super::load::LoadArgs;
use super::outputs::{self, VerdictArgs};
use super::shape::ShapeArgs;
use super::source::Source;
use super::target::{ServerArgs, SideFlags};
use crate::analysis;
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{Load, Pace, Probed, RunOptions, Shard, Workload};
use crate::store::{self, Output};
use crate::trace::export::Format;
use crate::trace::share::Work;
use crate::trace::{Scalar, Time};
use crate::units::{count, counted, percent, quantity, span, timestamp};
use crate::workflow::{interruptible, run_watched, store_run};

/// Made-up requests have no times of their own.
const USUAL_CONCURRENCY: u32 = 8;

/// Reissue a trace's requests against a server, and store what was measured
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tailgate replay traces/ --target http://localhost:8000 --out baseline.parquet --speed 2
  tailgate replay --target http://localhost:8000 --input-tokens 512 --output-tokens 128 --concurrency 16")]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log [default: made-up requests, 8 at a time]
    #[arg(value_name = "TRACE")]
    file: Option<PathBuf>,
    /// The server's URL, with any base path and query; HTTP_PROXY and HTTPS_PROXY are not used
    #[arg(long, value_name = "URL", required_unless_present = "dry_run")]
    target: Option<String>,
    /// The Parquet file to write, or with --shard a folder/ for all shards; needed with a trace
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Print the duration, the peak rate and the tokens; send and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Send this part of the sessions: 0/3 to 2/3, or auto/3 to take the index from JOB_COMPLETION_INDEX
    #[arg(long, value_name = "I/N", value_parser = parse_shard, requires_all = ["salt", "start_at", "out"], help_heading = "Shards")]
    shard: Option<Shard>,
    /// Send the first request at this time, such as 2026-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = Time::parse, help_heading = "Shards")]
    start_at: Option<Time>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    reports: VerdictArgs,
    #[command(flatten)]
    read: ReadArgs,
}

fn parse_shard(text: &str) -> Result<Shard, &'static str> {
    Shard::parse(text, std::env::var("JOB_COMPLETION_INDEX").ok().as_deref())
}

impl Args {
    fn claim_out(&self) -> Result<Option<Output>> {
        let path = match (&self.out, self.shard) {
            (None, _) if self.file.is_some() => {
                return Err(Error::input("where should the run go? Give --out run.parquet"));
            }
            (None, _) => return Ok(None),
            (Some(folder), Some(Shard { index, count }))
                if store::ends_with_slash(folder) || folder.is_dir() =>
            {
                folder.join(format!("shard-{index}-of-{count}.parquet"))
            }
            (Some(path), _) => path.clone(),
        };
        Format::of_path(&path)?;
        outputs::refuse_same(&path, self.file.as_slice())?;
        let out = Output::claim(&path, self.reports.files.force.existing())?;
        if out.is_stdout() {
            return Err(Error::input(
                "--out: a run is Parquet and needs a file. Give a name such as run.parquet",
            ));
        }
        Ok(Some(out))
    }
}

pub async fn run(args: Args) -> Result<Exit> {
    let (config, side) = (args.criteria.read()?, SideFlags::default());
    let usual = if args.file.is_some() { Pace::Speed(1.0) } else { Pace::Concurrency(USUAL_CONCURRENCY) };
    let load = Load { shard: args.shard, ..args.load.load(usual)? };
    if args.file.is_none() && matches!(load.pace, Pace::Speed(_)) {
        return Err(Error::input("--speed needs a trace. Give one, or use --rate or --concurrency"));
    }
    let workload =
        || Source::open(args.file.as_deref(), &args.shape, &args.load, &args.read, &config)?.workload(load);
    let target = args.target.as_ref().map(|url| args.server.options("--target", url, &side)).transpose()?;
    let Some(target) = target.filter(|_| !args.dry_run) else {
        console::print(&(outline(&workload()?).join("\n") + "\n"));
        return Ok(Exit::Passed);
    };
    let out = args.claim_out()?;
    let taken: Vec<PathBuf> =
        args.file.iter().cloned().chain(out.iter().map(|out| out.path().into())).collect();
    let reports = args.reports.claim(&taken)?;
    let mut workload = workload()?;

    let interrupt = Flag::set_by_signal()?;
    let probed = interruptible(Probed::connect(target, &workload), &interrupt).await?;
    probed.fit(&mut workload, args.load.on_overflow)?;
    let plan = outline(&workload);
    let replay = probed.plan(workload);
    let record = replay.record();
    console::say(&format!(
        "{} is {} {}",
        record.target,
        record.server.dialect,
        record.server.version.unwrap_or_default()
    ));
    let departures = record
        .not_reproduced
        .iter()
        .map(|(what, requests)| format!("not reproduced in {}: {what}", counted(*requests, "request")));
    replay.findings().into_iter().chain(departures).chain(plan).for_each(|line| console::say(&line));

    args.start_at.inspect(|start| console::say(&format!("the run starts at {}", timestamp(start.0))));
    let options = RunOptions { start_at: args.start_at, ..args.load.run_options(&args.server, &side) };
    let mut run = run_watched(&replay, &options, "replay", &Console, &interrupt).await?;
    drop(replay);
    // What was measured is shown even if the disk cannot take it.
    let stored = out.map_or(Ok(()), |out| store_run(&mut run, &out));
    let report = analysis::report(&run, &config.criteria)?;
    let delivered = reports.deliver(&report);
    stored.and(delivered)?;
    Ok(match report.verdict {
        None if report.is_in_doubt() || !run.is_run() => Exit::NoVerdict,
        verdict => verdict.into(),
    })
}

/// What a run will ask of its server.
pub fn outline(workload: &Workload) -> Vec<String> {
    let (planned, requests) = (workload.planned(), workload.planned().count());
    let times = planned.clone().map(|(at_us, _)| at_us);
    let seconds = times.clone().max().unwrap_or(0) as f64 / 1e6;
    let pace = match workload.load.concurrency() {
        Some(slots) => format!(", {} at a time", count(requests.min(slots as usize))),
        None => format!(
            ", duration {}, mean rate {}/s, peak rate {}/s",
            span(seconds),
            quantity(requests as f64 / seconds.max(1.0)),
            count(analysis::most_within(times, 1_000_000))
        ),
    };
    let tokens = planned.map(|(_, demand)| (u64::from(demand.input), u64::from(demand.output)));
    let longest = count(tokens.clone().map(|(input, output)| input + output).max().unwrap_or(0));
    let (input, output) = tokens.fold((0, 0), |sums, (input, output)| (sums.0 + input, sums.1 + output));
    let mut lines = vec![
        format!("{}{pace}", counted(requests, "request")),
        format!("{} tokens in, {} out; the longest request has {longest}", count(input), count(output)),
    ];
    if workload.load.factor.fract() != 0.0 {
        let whole: Work = workload.trace.rows.iter().map(Work::of).sum();
        let sent: Work =
            workload.planned().map(|(_, demand)| Work::of_request(demand.input, demand.output)).sum();
        lines.push(format!("whole sessions with {} of the trace's work", percent(sent.share_of(whole))));
    }
    lines.extend(
        (requests < workload.entries.len())
            .then(|| format!("{} more will be skipped", count(workload.entries.len() - requests))),
    );
    lines
}
