use std::path::PathBuf;

use super::console::{self, Console};
use super::outputs::{Reports, Shown};
use super::{Exit, Force};
use crate::analysis::capacity::Plan;
use crate::analysis::{self, Criteria, Report};
use crate::error::Result;
use crate::net::signal::Flag;
use crate::store::OutputFolder;
use crate::workflow;
use crate::workflow::plan::MODEL_FILE;

/// See it work: record, replay, diff and plan against simulated servers, in under a minute
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tailgate demo --out my-demo")]
pub struct Args {
    /// A new folder for the demo's files [default: tailgate-demo, with a number if that exists]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
}

const NEXT_STEPS: &str = "
To do the same on a real server, point your clients at port 8080 and run:

  tailgate record --listen 127.0.0.1:8080 --upstream http://localhost:8000 --out traces
  tailgate replay traces --target http://localhost:8000 --out baseline.parquet
  tailgate replay traces --target http://localhost:8001 --out candidate.parquet
  tailgate diff baseline.parquet candidate.parquet --html diff.html
";

pub async fn run(args: Args) -> Result<Exit> {
    let mut names = ["tailgate-demo".into()]
        .into_iter()
        .chain((2..).map(|number| PathBuf::from(format!("tailgate-demo-{number}"))));
    let path = args.out.or_else(|| names.find(|name| !name.exists())).unwrap_or_default();
    workflow::results_folder::refuse_if_claimed(&path)?;
    let out = OutputFolder::claim(&path, args.force.existing())?;
    out.remove_earlier(
        |name| {
            Report::has_file(name)
                || Plan::has_file(name)
                || ["baseline.parquet", "candidate.parquet", MODEL_FILE].contains(&name)
        },
        &[],
    )?;
    let [baseline, candidate] = workflow::demo::run(&out, &Console, &Flag::set_by_signal()?).await?;
    let report = analysis::diff(&[baseline], &[candidate], &Criteria::default())?;
    console::say("4. The diff says which class got worse.");
    console::print("\n");
    Reports::none().and_all_in(&out).deliver(&report)?;
    console::print("\n");
    Reports::none().and_all_in(&out).deliver(&workflow::demo::plan(&out, &Console)?)?;
    console::print(&format!(
        "\nThe files are in {}; open report.html and plan.html there.\n{NEXT_STEPS}",
        crate::render::printable(&path.display().to_string())
    ));
    Ok(Exit::Passed)
}
