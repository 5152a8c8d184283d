use std::path::PathBuf;

use super::config::Config;
use super::console::Console;
use super::exit::Exit;
use super::inputs::ReadArgs;
use super::outputs::Force;
use crate::error::Result;
use crate::render::{json, model_document};
use crate::store::Output;
use crate::table::Detail;
use crate::workflow::Watcher;
use crate::{fit, import, progress};

/// Fit a model of one replica to runs on it, for `predict`, `plan` and `sim`
#[derive(clap::Args)]
#[command(
    after_help = "Give at least a moderate run and one that saturates the server.

Example:\n  tailgate fit moderate.parquet saturating.parquet --out h100.json"
)]
pub struct Args {
    /// Runs or recordings of one replica, or results of vllm bench serve, GuideLLM or AIPerf
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// The file to write; - is standard output
    #[arg(long, value_name = "MODEL.json")]
    out: PathBuf,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    read: ReadArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let out = Output::claim_apart_from(&args.runs, &args.out, args.force.existing())?;
    let config = Config::default();
    let options = args.read.options(
        Detail {
            gaps: false,
            prefix_hashes: true,
        },
        &config.classes,
    );
    let runs = args
        .runs
        .iter()
        .map(|path| import::open(path, &options))
        .collect::<Result<Vec<_>>>()?;
    let busy = progress::spinner("fitting");
    let model = fit::fit(&runs)?;
    drop(busy);
    out.write_text(&json(&model))?;
    if !out.is_stdout() {
        Console.show(&model_document(&model));
    }
    Ok(Exit::Passed)
}
