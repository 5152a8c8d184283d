use std::path::PathBuf;

use super::Exit;
use super::config::CriteriaArgs;
use super::console::{self, Console};
use super::inputs::ReadArgs;
use super::outputs::{self, ReportArgs};
use super::target::{LoadArgs, ServerArgs, SideFlags};
use crate::analysis;
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{Pace, Probed, Workload};
use crate::store::Output;
use crate::trace::Row;
use crate::units::{count, counted, quantity, span};
use crate::workflow::{interruptible, run_and_store};

/// Reissue a trace's requests against a server, and store what was measured
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tailgate replay traces/ --target http://localhost:8000 --out baseline.parquet --speed 2"
)]
pub struct Args {
    /// A recorder's folder, a Parquet file, a public trace or a log
    trace: PathBuf,
    /// The server's URL
    #[arg(long, value_name = "URL", required_unless_present = "dry_run")]
    target: Option<String>,
    /// The Parquet file to write
    #[arg(long, value_name = "RUN", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Print the duration, the peak rate and the tokens; send and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    criteria: CriteriaArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    read: ReadArgs,
}

pub async fn run(args: Args) -> Result<Exit> {
    let (config, side) = (args.criteria.read()?, SideFlags::default());
    let target = args.target.as_ref().map(|url| args.server.options("--target", url, &side)).transpose()?;
    let (Some(target), Some(path), false) = (target, &args.out, args.dry_run) else {
        console::print(&(outline(&args.load.workload(&args.trace, &args.read, &config)?).join("\n") + "\n"));
        return Ok(Exit::Passed);
    };
    outputs::refuse_same(path, std::slice::from_ref(&args.trace))?;
    let out = Output::claim(path, args.reports.force.existing())?;
    if out.is_stdout() {
        return Err(Error::input(
            "--out: a run is Parquet and needs a file. Give a name such as run.parquet",
        ));
    }
    let reports = args.reports.claim(&[args.trace.clone(), path.clone()])?;
    let mut workload = args.load.workload(&args.trace, &args.read, &config)?;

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

    let run = run_and_store(
        &replay,
        &args.load.run_options(&args.server, &side),
        "replay",
        Some(&out),
        &Console,
        &interrupt,
    )
    .await?;
    drop(replay);
    let report = analysis::report(&run, &config.criteria)?;
    reports.deliver(&report)?;
    Ok(match report.verdict {
        None if report.is_in_doubt() || !run.is_run() => Exit::NoVerdict,
        verdict => verdict.into(),
    })
}

/// What a run will ask of its server.
pub fn outline(workload: &Workload) -> Vec<String> {
    let rows = workload.as_scheduled();
    let sum =
        |tokens: fn(&Row) -> Option<u32>| count(rows.iter().filter_map(tokens).map(u64::from).sum::<u64>());
    let seconds = rows.last().map_or(0.0, |last| last.arrival.0 as f64 / 1e6);
    let pace = match workload.load.pace {
        Pace::Concurrency(slots) => format!(", {} at a time", count(slots)),
        _ => format!(
            ", duration {}, mean rate {}/s, peak rate {}/s",
            span(seconds),
            quantity(rows.len() as f64 / seconds.max(1.0)),
            count(analysis::peak_rate(&rows))
        ),
    };
    let longest =
        count(rows.iter().filter_map(|row| Some(row.input_tokens? + row.output_tokens?)).max().unwrap_or(0));
    let mut lines = vec![
        format!("{}{pace}", counted(rows.len(), "request")),
        format!(
            "{} tokens in, {} out; the longest request has {longest}",
            sum(|row| row.input_tokens),
            sum(|row| row.output_tokens)
        ),
    ];
    lines.extend(
        (rows.len() < workload.entries.len())
            .then(|| format!("{} more will be skipped", count(workload.entries.len() - rows.len()))),
    );
    lines
}
