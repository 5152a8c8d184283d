use std::path::PathBuf;
use std::time::Duration;

use super::config::Config;
use super::console;
use super::exit::Exit;
use super::inputs::ReadArgs;
use super::outputs::Force;
use crate::error::Result;
use crate::import;
use crate::keyword::Keyword;
use crate::store::Output;
use crate::table::Detail;
use crate::table::export::{self, Format};
use crate::table::select::{Bound, Busy};
use crate::trace::classes::{ClassBy, Classes};
use crate::units::{count, counted, parse_positive_duration, parse_share};
use crate::workflow::convert::Steps;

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
    /// parquet, csv, tsv, jsonl, mooncake (milliseconds, for AIPerf) or mooncake-seconds (for
    /// GuideLLM and vLLM) [default: by the file's name]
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
    /// Assign classes anew: by shape (the kind and length of a request), or by application (its
    /// tools and system prompt)
    #[arg(long, value_name = "WHAT", value_parser = ClassBy::parse)]
    class_by: Option<ClassBy>,
    /// Assign classes anew, by the rules of this TOML file
    #[arg(long, value_name = "FILE")]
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
    #[arg(
        long,
        value_name = "MEASURE",
        value_parser = Busy::parse,
        default_value = "requests",
        requires = "peak"
    )]
    peak_by: Busy,
    /// Fill in the columns session, parent_id and task_start_id, for DuckDB and the like
    #[arg(long)]
    sessions: bool,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let classes = Config::read(args.classes.as_deref())?.classes;
    let format = args.format.map_or_else(|| Format::of_path(&args.out), Ok)?;
    let out = Output::claim_apart_from(&args.inputs, &args.out, args.force.existing())?;
    let table = import::open_all(
        &args.inputs,
        &args.read.options(Detail::ALL, &Classes::default()),
    )?;
    let read = table.rows.len();
    let steps = Steps {
        spread: args.spread,
        since: args.since,
        until: args.until,
        rules: &classes,
        class_by: args.class_by,
        writes_sessions: args.sessions,
        only_classes: &args.class,
        sample: args.sample.map(|share| (share, args.seed)),
        peak: args.peak.map(|window| (window, args.peak_by)),
        format,
    };
    let table = steps.apply(table)?;
    out.write(|file| export::write(&table, format, file))?;
    for note in &table.notes {
        console::say(&format!("note: {note}"));
    }
    console::say(&format!(
        "wrote {} of {} to {}",
        count(table.rows.len()),
        counted(read, "request"),
        args.out.display()
    ));
    Ok(Exit::Passed)
}
