//! `tailgate compare`: reads stored sweeps and plans, and names the cheapest.

use std::path::{Path, PathBuf};

use crate::analysis::capacity::{Choice, Configuration, Plan, StoredDetails, Sweep};
use crate::analysis::{CaveatKind, Verdict};
use crate::error::{Error, Result, unknown_name};
use crate::render::{FileFormat, Reportable};
use crate::store;
use crate::workflow::Watcher;
use crate::workflow::reports::ReportPaths;

/// What one replica costs an hour. Without a name, it is the price of every set-up that no other
/// price names.
#[derive(Clone)]
pub struct Price {
    pub name: Option<String>,
    pub hourly_cost: f64,
}

pub fn run(
    paths: &[PathBuf],
    prices: &[Price],
    accepted: &[CaveatKind],
    reports: &ReportPaths,
    watcher: &dyn Watcher,
) -> Result<Verdict> {
    let files = paths
        .iter()
        .map(|path| result_file(path))
        .collect::<Result<Vec<_>>>()?;
    let mut configurations: Vec<Configuration> = Vec::new();
    for (path, file) in paths.iter().zip(&files) {
        let mut configuration = store::parse_text(file, |text, _| parse_result(text))?;
        if configurations
            .iter()
            .any(|earlier| earlier.subject.name == configuration.subject.name)
        {
            configuration.subject.name = path.display().to_string();
        }
        configurations.push(configuration);
    }
    set_prices(&mut configurations, paths, prices)?;
    let choice = Choice::of(configurations, accepted);
    reports.claim(&files)?.deliver(&choice, watcher)?;
    Ok(choice.verdict)
}

fn set_prices(
    configurations: &mut [Configuration],
    paths: &[PathBuf],
    prices: &[Price],
) -> Result<()> {
    let mut prices = prices.to_vec();
    prices.sort_by_key(|price| price.name.is_some());
    for Price { name, hourly_cost } in prices {
        let mut is_used = false;
        for (configuration, path) in configurations.iter_mut().zip(paths) {
            let is_named =
                |name: &str| name == configuration.subject.name || Path::new(name) == path;
            if name.as_deref().is_none_or(is_named) {
                configuration.set_price(hourly_cost);
                is_used = true;
            }
        }
        if !is_used {
            let known = Vec::from_iter(
                configurations
                    .iter()
                    .map(|known| known.subject.name.as_str()),
            );
            let problem = unknown_name("set-up", &name.unwrap_or_default(), &known);
            return Err(Error::input(format!("--hourly-cost: {problem}")));
        }
    }
    Ok(())
}

/// `path` is a results folder, or the JSON file itself.
fn result_file(path: &Path) -> Result<PathBuf> {
    if !store::is_folder(path).map_err(|cause| Error::unreadable(path, &cause))? {
        return Ok(path.into());
    }
    let plan = path.join(Plan::file_name(FileFormat::Json));
    let sweep = path.join(Sweep::file_name(FileFormat::Json));
    if !store::exists(&plan).unwrap_or(false) {
        return Ok(sweep);
    }
    if store::exists(&sweep).unwrap_or(false) {
        let problem = "it has the results of both a plan and a sweep. Give the JSON file of the \
                       one that you mean";
        return Err(Error::in_file(path, problem));
    }
    Ok(plan)
}

fn parse_result(text: &str) -> Result<Configuration, String> {
    let explain = |error: serde_json::Error| {
        format!(
            "line {}: this is not the result of a sweep. Give a folder that `tailgate sweep` or \
             `tailgate plan` wrote",
            error.line()
        )
    };
    let mut configuration = serde_json::from_str(text).map_err(explain)?;
    let details: StoredDetails = serde_json::from_str(text).map_err(explain)?;
    details.complete(&mut configuration);
    Ok(configuration)
}
