use std::path::PathBuf;

use super::Exit;
use super::config::CriteriaArgs;
use super::console::{self, Console};
use super::inputs::ReadArgs;
use super::load::{LoadArgs, ReplicaArgs};
use super::outputs::{self, VerdictArgs};
use super::shape::ShapeArgs;
use super::target::{ServerArgs, SideFlags};
use crate::analysis::{self, Measured};
use crate::dispatch::{Load, Pace, Shard};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::RunOptions;
use crate::store::{self, Output};
use crate::table::export::Format;
use crate::table::run_file::RunFile;
use crate::trace::{Scalar, Time};
use crate::units::{counted, timestamp};
use crate::workflow::outline::outline;
use crate::workflow::runner::{RealServer, Runner};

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
    replicas: ReplicaArgs,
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
    fn claim_out(&self) -> Result<Option<RunFile>> {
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
        RunFile::claim(out).map(Some)
    }
}

pub async fn run(args: Args) -> Result<Exit> {
    let config = args.criteria.read()?;
    let side = SideFlags::default();
    let usual = if args.file.is_some() { Pace::Speed(1.0) } else { Pace::Concurrency(USUAL_CONCURRENCY) };
    let load = Load { shard: args.shard, ..args.replicas.share_of(args.load.load(usual)?) };
    if args.file.is_none() && matches!(load.pace, Pace::Speed(_)) {
        return Err(Error::input("--speed needs a trace. Give one, or use --rate or --concurrency"));
    }
    let workload = || {
        let source = args.load.source(args.file.as_deref(), &args.shape, &args.read, &config)?;
        let needs_all = !config.criteria.slos.is_empty() || args.replicas.is_given();
        source.workload(if needs_all { args.load.scaled_up(&source, load) } else { load })
    };
    let target = args.target.as_ref().map(|url| args.server.options("--target", url, &side)).transpose()?;
    let Some(target) = target.filter(|_| !args.dry_run) else {
        console::print(&(outline(&workload()?.schedule).join("\n") + "\n"));
        return Ok(Exit::Passed);
    };
    let out = args.claim_out()?;
    let taken: Vec<PathBuf> =
        args.file.iter().cloned().chain(out.iter().map(|out| out.path().into())).collect();
    let reports = args.reports.claim(&taken)?;
    let mut workload = workload()?;

    let interrupt = Flag::set_by_signal()?;
    let mut server = RealServer::new(target, &Console, &interrupt);
    server.probe(&workload).await?;
    server.fit(&mut workload, args.load.on_overflow)?;
    let outline = outline(&workload.schedule);
    if !config.criteria.slos.is_empty() {
        console::foresee(&workload.schedule, &config.criteria);
    }
    let findings = server.plan(workload);
    let identity = server.identity();
    console::say(&format!(
        "{} is {} {}",
        identity.target,
        identity.server.dialect,
        identity.server.version.unwrap_or_default()
    ));
    findings.iter().for_each(|line| console::say(line));
    for (what, requests) in server.replay().not_reproduced() {
        console::say(&format!("not reproduced in {}: {what}", counted(*requests, "request")));
    }
    outline.iter().for_each(|line| console::say(line));

    args.start_at.inspect(|start| console::say(&format!("the run starts at {}", timestamp(start.0))));
    let options = RunOptions { start_at: args.start_at, ..args.load.run_options(&args.server, &side) };
    reports.remove_earlier()?;
    let mut run = server.run(&options, "replay", out.as_ref()).await?;
    drop(server);
    // What was measured is shown even if the disk cannot take it.
    let stored = out.map_or(Ok(()), |out| out.store(&mut run));
    let run = Measured::of(&run);
    let report = analysis::report(&run, &config.criteria)?;
    let delivered = reports.deliver(&report);
    stored.and(delivered)?;
    Ok(match report.verdict {
        None if report.is_in_doubt() || !run.is_run() => Exit::NoVerdict,
        verdict => verdict.into(),
    })
}
