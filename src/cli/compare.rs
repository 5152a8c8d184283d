use std::path::PathBuf;

use super::config::AcceptArgs;
use super::console::Console;
use super::exit::Exit;
use super::outputs::ReportArgs;
use crate::error::Result;
use crate::units::parse_positive;
use crate::workflow::command::compare::{self, Price};

/// Put several sweeps or plans side by side, and name the cheapest that passes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tailgate compare h100/ l40s/ l40s-fp8/ --html choice.html")]
pub struct Args {
    /// The folders of sweeps or plans of one trace under the same SLOs, or their JSON files
    #[arg(value_name = "SWEEP", required = true)]
    sweeps: Vec<PathBuf>,
    /// What a replica costs an hour, for all set-ups or for the one in that folder; repeatable
    /// [default: the price that each was measured with]
    #[arg(long, value_name = "[NAME=]C", value_parser = parse_price)]
    hourly_cost: Vec<Price>,
    #[command(flatten)]
    accept: AcceptArgs,
    #[command(flatten)]
    reports: ReportArgs,
}

fn parse_price(text: &str) -> Result<Price, String> {
    let (name, price) = match text.rsplit_once('=') {
        Some((name, price)) => (Some(name.into()), price),
        None => (None, text),
    };
    Ok(Price {
        name,
        hourly_cost: parse_positive(price)?,
    })
}

pub fn run(args: &Args) -> Result<Exit> {
    Ok(compare::run(
        &args.sweeps,
        &args.hourly_cost,
        &args.accept.kinds,
        &args.reports.paths(),
        &Console,
    )?
    .into())
}
