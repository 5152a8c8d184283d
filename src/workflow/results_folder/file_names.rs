//! Which files in a results folder belong to which command.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::analysis::Report;
use crate::analysis::capacity::{Over, Plan, Sweep};
use crate::keyword::{Keyword, keywords};
use crate::render::Reportable;
use crate::table::journal;

pub const MODEL_FILE: &str = "model.json";
pub const SLICE_FILE: &str = "slice.parquet";
pub const PAIRS_FILE: &str = "pairs.csv";

keywords! {
    FolderCommand, "command" {
        Check = "check",
        Sweep = "sweep",
        Plan = "plan",
    }
}

impl FolderCommand {
    /// Whether the command gives a file in its folder this name.
    pub(super) fn writes(self, name: &str) -> bool {
        let name = journal::sealed_path(Path::new(name))
            .map_or(name.into(), |file| file.display().to_string());
        match self {
            Self::Check => is_of_check(&name),
            Self::Sweep => Sweep::has_file(&name) || is_run_of_sweep(&name),
            Self::Plan => Plan::has_file(&name) || name == MODEL_FILE || is_run_of_plan(&name),
        }
    }
}

/// Whether `check` gives a file in its folder this name.
fn is_of_check(name: &str) -> bool {
    static NUMBERED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"candidate\d+-").expect("it is valid"));
    let of_one = NUMBERED.replace(name, "candidate-");
    let shared = of_one
        .strip_prefix("candidate-")
        .filter(|_| of_one != name)
        .unwrap_or(name);
    let run = of_one.strip_prefix("capacity-").unwrap_or(&of_one);
    Report::has_file(shared)
        || shared == PAIRS_FILE
        || name == SLICE_FILE
        || is_numbered_run(run, ["baseline-", "candidate-"])
}

/// What a check calls a candidate's runs and its log.
pub fn name_of_candidate(index: usize, candidates: usize) -> String {
    if candidates == 1 {
        "candidate".into()
    } else {
        format!("candidate{}", index + 1)
    }
}

/// The name of a file that each of several candidates has, and that an only one has too.
pub fn file_of_candidate(candidate: &str, file: &str) -> String {
    if candidate == "candidate" {
        file.into()
    } else {
        format!("{candidate}-{file}")
    }
}

fn is_numbered_run(name: &str, prefixes: [&str; 2]) -> bool {
    prefixes
        .iter()
        .any(|prefix| run_number(name, prefix).is_some())
}

/// The 2 of `baseline-2.parquet`.
pub fn run_number(name: &str, prefix: &str) -> Option<u16> {
    name.strip_prefix(prefix)?
        .strip_suffix(".parquet")?
        .parse()
        .ok()
}

/// Whether `sweep` gives a file in its folder this name.
fn is_run_of_sweep(name: &str) -> bool {
    let stem = name
        .strip_prefix("run-")
        .and_then(|name| name.strip_suffix(".parquet"))
        .unwrap_or_default();
    match stem.splitn(3, '-').collect::<Vec<_>>()[..] {
        [number, over, level] => {
            number.parse::<u32>().is_ok()
                && Over::parse(over).is_ok()
                && level.parse::<f64>().is_ok()
        }
        _ => false,
    }
}

/// Whether `plan` gives a file in its folder this name.
fn is_run_of_plan(name: &str) -> bool {
    is_numbered_run(name, ["probe-", "confirmation-"])
}
