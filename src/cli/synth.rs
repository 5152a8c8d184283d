use std::path::PathBuf;
use std::time::Duration;

use super::console;
use super::exit::Exit;
use super::outputs::Force;
use super::shape::{ArrivalArgs, ShapeArgs};
use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::store::{self, Output};
use crate::synth::mixture::{self, Mixture};
use crate::synth::{Arrivals, ClassSpec, Spec};
use crate::table::export::{self, Format};
use crate::units::{
    counted, parse_duration, parse_positive, parse_positive_duration, quantity, span,
};

const DEFAULT_TOOLS: u16 = 8;

/// Make up a trace, from flags or from a mixture of classes
#[derive(clap::Args)]
#[command(after_help = r"Examples:
  tailgate synth --requests 1000 --rate 5 --input-tokens 200..2000 \
      --output-tokens 128 --out trace.parquet
  tailgate synth examples/mixtures/rag.toml --duration 10m --out rag.parquet")]
pub struct Args {
    /// A TOML file of classes; --requests, --rate, --seed and the arrival flags replace its own
    #[arg(value_name = "MIXTURE")]
    file: Option<PathBuf>,
    /// The file to write; - is standard output
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// As in `convert` [default: by the file's name]
    #[arg(long, value_parser = Format::parse)]
    format: Option<Format>,
    #[command(flatten)]
    force: Force,
    /// How many requests
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    requests: Option<u64>,
    /// As many requests as arrive in this time on average
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        conflicts_with = "requests"
    )]
    duration: Option<Duration>,
    /// Requests a second, on average
    #[arg(long, value_name = "R", value_parser = parse_positive)]
    rate: Option<f64>,
    #[command(flatten)]
    arrivals: ArrivalArgs,
    /// The same seed gives the same trace [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    shape: ShapeArgs,
    /// Make each conversation an agent's task: later turns are tool results, which take this long
    /// on average
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_duration,
        requires = "turns",
        conflicts_with_all = ["file", "think_time"]
    )]
    tool_time: Option<Duration>,
    /// Tool definitions in each request, of 64 tokens each [default: 0, or 8 with --tool-time]
    #[arg(long, value_name = "N", conflicts_with = "file")]
    tools: Option<u16>,
}

impl Args {
    fn spec(&self) -> Result<Spec> {
        let mixture = match &self.file {
            Some(path) => store::parse_text(path, |text, _| mixture::parse(text))?,
            None => Mixture {
                requests: None,
                rate: None,
                arrivals: Arrivals::POISSON,
                seed: None,
                classes: vec![ClassSpec {
                    tool_seconds: self.tool_time.map(|time| time.as_secs_f64()),
                    tools: self
                        .tools
                        .or(self.tool_time.map(|_| DEFAULT_TOOLS))
                        .unwrap_or(0)
                        .into(),
                    ..self.shape.class()
                }],
            },
        };
        let rate = self
            .rate
            .or(mixture.rate)
            .ok_or(Error::input("how many requests a second? Give --rate"))?;
        let arrivals = self.arrivals.over(mixture.arrivals)?;
        let in_duration = self
            .duration
            .map(|time| (time.as_secs_f64() * arrivals.mean_rate(rate)).ceil() as usize);
        let requests = self
            .requests
            .map(|count| count as usize)
            .or(in_duration)
            .or(mixture.requests);
        Ok(Spec {
            requests: requests.ok_or(Error::input(
                "how many requests? Give --requests or --duration",
            ))?,
            rate,
            arrivals,
            classes: mixture.classes,
            seed: self.seed.or(mixture.seed).unwrap_or(0),
        })
    }
}

pub fn run(args: &Args) -> Result<Exit> {
    let spec = args.spec()?;
    let format = args.format.map_or_else(|| Format::of_path(&args.out), Ok)?;
    let out = Output::claim_apart_from(args.file.as_slice(), &args.out, args.force.existing())?;
    let table = spec.table().map_err(Error::input)?;
    out.write(|file| export::write(&table, format, file))?;
    let seconds = table
        .rows
        .arrivals()
        .next_back()
        .map_or(0.0, |last| last.0 as f64 / 1e6);
    let requests = counted(table.rows.len(), "request");
    console::say(&format!(
        "wrote {requests} over {} to {}",
        span(seconds),
        args.out.display()
    ));
    let rate = table.rows.len() as f64 / seconds;
    if spec.classes.iter().any(|class| class.turns.max() > 1)
        && rate < 0.9 * spec.arrivals.mean_rate(spec.rate)
    {
        console::say(&format!(
            "note: that is only {} a second, as conversations take time to build up and to end. A \
             longer trace comes nearer",
            quantity(rate)
        ));
    }
    Ok(Exit::Passed)
}
