use std::path::PathBuf;
use std::time::Duration;

use super::config::Config;
use super::inputs::ReadArgs;
use super::{Exit, Force, console, outputs};
use crate::error::{Error, Result};
use crate::store::Output;
use crate::trace::export::{self, Format};
use crate::trace::select::{self, Bound, Busy};
use crate::trace::{self, Detail, Manifest, Word};
use crate::units::{count, counted, parse_positive_duration, parse_share, percent};

/// Merge, cut, sample or re-class traces, and write them in another format
#[derive(clap::Args)]
#[command(after_help = "The steps apply in the order of their flags above.

Example:\n  tailgate convert gateway-a/ gateway-b/ --peak 1h --out busiest-hour.parquet")]
pub struct Args {
    /// Traces, runs or recorders' folders
    #[arg(value_name = "IN", required = true)]
    inputs: Vec<PathBuf>,
    /// The file to write, compressed if it ends in .gz or .zst; - is standard output
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// parquet, csv, tsv, jsonl, mooncake (milliseconds, for AIPerf) or mooncake-seconds (for GuideLLM and vLLM)
    /// [default: by the file's name]
    #[arg(long, value_parser = Format::parse)]
    format: Option<Format>,
    #[command(flatten)]
    force: Force,
    /// Spread requests that share a timestamp over the tick of the trace's clock, such as 1s
    #[arg(long, value_name = "TICK", value_parser = parse_positive_duration)]
    spread: Option<Duration>,
    /// Keep what arrives from this time on: 2026-01-31T09:00:00Z, or 10m after the start
    #[arg(long, value_name = "TIME", value_parser = Bound::parse)]
    since: Option<Bound>,
    /// Keep what arrives before this time
    #[arg(long, value_name = "TIME", value_parser = Bound::parse)]
    until: Option<Bound>,
    /// Assign classes anew, by the rules of this TOML file
    #[arg(long, alias = "config", value_name = "FILE")]
    classes: Option<PathBuf>,
    /// Keep only this class; repeatable
    #[arg(long, value_name = "NAME")]
    class: Vec<String>,
    /// Keep whole sessions with this share of the work, balanced by class and time
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    sample: Option<f64>,
    /// Picks another sample
    #[arg(long, value_name = "N", default_value_t = 0, requires = "sample")]
    seed: u64,
    /// Keep the busiest window of this length
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    peak: Option<Duration>,
    /// What makes a window busy: requests, prefill (uncached prompt tokens) or output
    #[arg(long, value_name = "MEASURE", value_parser = Busy::parse, default_value = "requests", requires = "peak")]
    peak_by: Busy,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let classes = Config::read(args.classes.as_deref())?.classes;
    outputs::refuse_same(&args.out, &args.inputs)?;
    let format = args.format.map_or_else(|| Format::of_path(&args.out), Ok)?;
    let out = Output::claim(&args.out, args.force.existing())?;
    let mut table = trace::open_all(&args.inputs, &args.read.options(Detail::ALL))?;
    let (read, rows) = (table.rows.len(), &mut table.rows);
    if let Some(tick) = args.spread {
        select::spread(rows, tick);
    }
    select::between(rows, args.since, args.until);
    classes.reclass(rows);
    table.notes.extend(classes.needing_head().map(|class| format!("the rule for {class} tests a header or a path, which a trace lacks; it keeps only the rows that had that class")));
    if !args.class.is_empty() && !rows.is_empty() {
        select::of_classes(rows, &args.class)
            .map_err(|problem| Error::input(format!("--class: {problem}")))?;
    }
    if let Some(share) = args.sample {
        let kept = select::sample(rows, share, args.seed) * table.manifest.sample.unwrap_or(1.0);
        table.manifest.sample = Some(kept).filter(|kept| *kept < 1.0 && !table.manifest.mixed_samples);
    }
    if let Some(window) = args.peak {
        select::peak(rows, window, args.peak_by);
    }
    let selected = rows.len();
    rows.retain(|row| format.holds(row));
    table.notes.extend((rows.len() < selected).then(|| {
        format!(
            "left out {} without input or output tokens, which {format} cannot hold",
            counted(selected - rows.len(), "request")
        )
    }));
    if let Some(share) = table.manifest.sample.filter(|_| format != Format::Parquet) {
        table.notes.push(format!(
            "{format} cannot hold the fact that this is {} of the traffic, so a sweep of it sizes too small a fleet. Write Parquet, or give the sweep --peak-rate",
            percent(share)
        ));
    }
    if rows.is_empty() {
        return Err(Error::input(format!(
            "none of the {} is left, so nothing was written. Widen --since, --until or --sample",
            counted(read, "request")
        )));
    }
    table.manifest = Manifest {
        made_by: "convert".into(),
        tailgate_version: Manifest::made_by("").tailgate_version,
        ..table.manifest
    };
    out.write(|file| export::write(&table, format, file))?;
    table.notes.iter().for_each(|note| console::say(&format!("note: {note}")));
    console::say(&format!(
        "wrote {} of {} to {}",
        count(table.rows.len()),
        counted(read, "request"),
        args.out.display()
    ));
    Ok(Exit::Passed)
}
