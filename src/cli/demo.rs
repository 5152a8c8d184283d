use std::path::PathBuf;

use super::console::{self, Console};
use super::exit::Exit;
use super::outputs::Force;
use crate::error::Result;
use crate::render::printable;
use crate::workflow;

/// See it work: record, replay, diff and plan against simulated servers, in under a minute
#[derive(clap::Args)]
#[command(mut_arg("force", |arg| arg.requires("out")))]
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
    let folder = args.out.unwrap_or_else(unused_folder);
    workflow::demo::run(&folder, args.force.existing(), &Console).await?;
    let folder = printable(&folder.display().to_string());
    console::print(&format!(
        "\nThe files are in {folder}; open report.html and plan.html there.\n{NEXT_STEPS}"
    ));
    Ok(Exit::Passed)
}

fn unused_folder() -> PathBuf {
    let mut folder = PathBuf::from("tailgate-demo");
    let mut number = 1;
    while folder.exists() {
        number += 1;
        folder = format!("tailgate-demo-{number}").into();
    }
    folder
}
