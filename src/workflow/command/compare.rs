//! `tailgate compare`: reads stored sweeps and plans, and names the cheapest.

use std::path::{Path, PathBuf};

use crate::analysis::capacity::{Choice, Configuration, Plan, StoredDetails, Sweep};
use crate::analysis::{CaveatKind, Verdict};
use crate::error::{Error, Result};
use crate::render::{FileFormat, Reportable};
use crate::store;
use crate::workflow::Watcher;
use crate::workflow::reports::ReportPaths;

pub fn run(
    paths: &[PathBuf],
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
    let choice = Choice::of(configurations, accepted);
    reports.claim(&files)?.deliver(&choice, watcher)?;
    Ok(choice.verdict)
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
