//! Which files in a results folder belong to which command.

use std::path::Path;

use crate::analysis::Report;
use crate::analysis::capacity::{Over, Plan, Sweep};
use crate::keyword::{Keyword, keywords};
use crate::render::Reportable;
use crate::table::journal;

pub const MODEL_FILE: &str = "model.json";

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
            Self::Check => Report::has_file(&name) || is_run_of_check(&name),
            Self::Sweep => Sweep::has_file(&name) || is_run_of_sweep(&name),
            Self::Plan => Plan::has_file(&name) || name == MODEL_FILE || is_run_of_plan(&name),
        }
    }
}

/// Whether `check` gives a file in its folder this name.
fn is_run_of_check(name: &str) -> bool {
    is_numbered_run(
        name.strip_prefix("capacity-").unwrap_or(name),
        ["baseline-", "candidate-"],
    )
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
