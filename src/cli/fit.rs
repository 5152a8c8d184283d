use std::path::PathBuf;

use super::config::Config;
use super::console::Console;
use super::exit::Exit;
use super::fleet::LayoutArgs;
use super::inputs::ReadArgs;
use super::outputs::Force;
use crate::error::{Error, Result};
use crate::fit::ServerModel;
use crate::render::{json, model_document};
use crate::store::Output;
use crate::table::Detail;
use crate::trace::{Name, Table};
use crate::workflow::Watcher;
use crate::{fit, import, progress};

/// Fit a model of one replica to runs on it, for `predict`, `plan` and `sim`
#[derive(clap::Args)]
#[command(
    after_help = "Give a recording or a log of production, or a moderate run and one that saturates the server.

Example:\n  tailgate fit moderate.parquet saturating.parquet --out h100.json"
)]
pub struct Args {
    /// Runs of one replica, recordings or logs, or results of vllm bench serve, GuideLLM or AIPerf
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// The file to write; - is standard output
    #[arg(long, value_name = "MODEL.json")]
    out: PathBuf,
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    read: ReadArgs,
}

/// Production serves each of its models on replicas of its own. Runs all went to one server.
fn fit_each_model(tables: &[Table], layout: fit::Layout) -> Result<ServerModel> {
    let all = tables
        .iter()
        .flat_map(|table| &table.rows.contents().models);
    let names = std::collections::BTreeSet::<&Name>::from_iter(all);
    if names.len() < 2 || tables.iter().any(|table| table.manifest.replay.is_some()) {
        return fit::fit(tables, layout);
    }
    let of_model = |name: &Name| {
        let own = |table: &Table| Table {
            origin: format!("{} with model={}", table.origin, name.escape_debug()),
            ..table.with_rows(
                table
                    .rows
                    .filtered(|row| row.shape.model.as_ref() == Some(name)),
            )
        };
        let own = Vec::from_iter(
            tables
                .iter()
                .map(own)
                .filter(|table| !table.rows.is_empty()),
        );
        Ok::<_, Error>((Some(name.clone()), fit::fit(&own, layout)?))
    };
    let (fitted, refused): (Vec<_>, Vec<_>) =
        names.into_iter().map(of_model).partition(Result::is_ok);
    let mut refusals = refused.into_iter().filter_map(Result::err);
    if fitted.is_empty() {
        return Err(refusals.next().expect("there are several models"));
    }
    refusals.for_each(|error| Console.say(&format!("warning: a model is left out: {error}")));
    Ok(ServerModel::joined(fitted.into_iter().flatten().collect()).expect("one was fitted"))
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
    let model = fit_each_model(&runs, args.layout.layout())?;
    drop(busy);
    out.write_text(&json(&model))?;
    if !out.is_stdout() {
        Console.show(&model_document(&model));
    }
    Ok(Exit::Passed)
}
