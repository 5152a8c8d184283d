use std::path::{Path, PathBuf};

use super::Exit;
use super::config::AcceptArgs;
use super::outputs::ReportArgs;
use crate::analysis::capacity::{Choice, Offer, StoredDetails};
use crate::error::{Error, Result};
use crate::store;
use crate::workflow::{plan, sweep};

/// Put several sweeps or plans side by side, and name the cheapest that passes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tailgate compare h100/ l40s/ l40s-fp8/ --html choice.html")]
pub struct Args {
    /// The folders of sweeps or plans of one trace under the same SLOs, or their JSON files
    #[arg(value_name = "SWEEP", required = true)]
    sweeps: Vec<PathBuf>,
    #[command(flatten)]
    accept: AcceptArgs,
    #[command(flatten)]
    reports: ReportArgs,
}

fn json_in(path: &Path) -> Result<PathBuf> {
    let is_folder = store::is_folder(path).map_err(|cause| Error::unreadable(path, &cause))?;
    let of_plan = path.join(plan::RESULT_FILE);
    let of_sweep = path.join(sweep::RESULT_FILE);
    let exists = |file: &Path| is_folder && store::exists(file).unwrap_or(false);
    match (exists(&of_plan), exists(&of_sweep)) {
        (true, true) => Err(Error::in_file(
            path,
            "it has the results of both a plan and a sweep. Give the JSON file of the one that you mean",
        )),
        (true, false) => Ok(of_plan),
        _ => Ok(if is_folder { of_sweep } else { path.into() }),
    }
}

pub fn run(args: &Args) -> Result<Exit> {
    let files = args.sweeps.iter().map(|path| json_in(path)).collect::<Result<Vec<_>>>()?;
    let mut offers: Vec<Offer> = Vec::new();
    for (given, file) in args.sweeps.iter().zip(&files) {
        let (mut offer, details): (Offer, StoredDetails) = store::parse_text(file, |text, _| {
            let both = serde_json::from_str(text).and_then(|offer| Ok((offer, serde_json::from_str(text)?)));
            both.map_err(|error| {
                format!(
                    "line {}: this is not the result of a sweep. Give a folder that `tailgate sweep` or `tailgate plan` wrote",
                    error.line()
                )
            })
        })?;
        details.complete(&mut offer);
        if offers.iter().any(|earlier| earlier.subject.name == offer.subject.name) {
            offer.subject.name = given.display().to_string();
        }
        offers.push(offer);
    }
    let choice = Choice::of(offers, &args.accept.kinds);
    args.reports.claim(&files)?.deliver(&choice)?;
    Ok(Some(choice.verdict).into())
}
