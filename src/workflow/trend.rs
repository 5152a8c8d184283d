//! Compares the stored runs of several checks with one baseline.

use std::path::{Path, PathBuf};

use super::{Watcher, read, results_folder};
use crate::analysis::{self, Criteria, Hang, Measured, Side, Trend, TrendCheck};
use crate::error::{Error, Result};
use crate::import::ReadOptions;
use crate::store;

/// The runs of one side in the folder of a check, in the order in which they were made.
fn runs_in(folder: &Path, side: Side) -> Result<Vec<PathBuf>> {
    runs_named(folder, &format!("{side}-"))
}

fn runs_named(folder: &Path, prefix: &str) -> Result<Vec<PathBuf>> {
    let files = store::list(folder).map_err(|cause| Error::unreadable(folder, &cause))?;
    let numbered = |file: PathBuf| {
        Some((
            results_folder::run_number(file.file_name()?.to_str()?, prefix)?,
            file,
        ))
    };
    let mut runs: Vec<_> = files.into_iter().filter_map(numbered).collect();
    runs.sort();
    Ok(runs.into_iter().map(|(_, file)| file).collect())
}

fn is_folder(path: &Path) -> Result<bool> {
    store::is_folder(path).map_err(|cause| Error::unreadable(path, &cause))
}

/// The hang that ended a check, in its candidate's last run of either kind.
fn hang_in(folder: &Path, pinned: &[Measured], options: &ReadOptions) -> Result<Option<Hang>> {
    for kind in ["", "capacity-"] {
        let last = |side: Side| {
            let path = runs_named(folder, &format!("{kind}{side}-"))?.pop();
            path.map(|path| read::measured(&path, options)).transpose()
        };
        let Some(run) = last(Side::Candidate)?.filter(|run| analysis::hang(run, &[]).is_some())
        else {
            continue;
        };
        let baseline = last(Side::Baseline)?;
        if let Some(hang) = analysis::hang(
            &run,
            if baseline.is_some() {
                baseline.as_slice()
            } else {
                pinned
            },
        ) {
            return Ok(Some(hang));
        }
    }
    Ok(None)
}

/// Leaves out a run that a signal or the end of a budget has cut short.
fn finished(runs: Vec<PathBuf>, options: &ReadOptions) -> Result<Vec<PathBuf>> {
    // Only a side's last run can have been cut.
    let last = runs
        .last()
        .map(|path| read::measured(path, options))
        .transpose()?;
    let cut = usize::from(last.is_some_and(|run| run.manifest.was_cut_short()));
    Ok(runs[..runs.len() - cut].into())
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StoredCheck {
    started_us: Option<i64>,
    folder: PathBuf,
    /// The candidate's finished runs.
    runs: Vec<PathBuf>,
}

impl StoredCheck {
    fn read(folder: &Path, options: &ReadOptions) -> Result<Self> {
        let of_side = |side| {
            if is_folder(folder)? {
                runs_in(folder, side)
            } else {
                Ok(Vec::new())
            }
        };
        let runs = of_side(Side::Candidate)?;
        let started_us = match runs.first().or(of_side(Side::Baseline)?.first()) {
            Some(run) => read::measured(run, options)?
                .rows
                .first()
                .map(|row| row.arrival.0),
            None => {
                let problem = "it has no candidate-1.parquet. Give the whole folders that \
                               `tailgate check --out` wrote";
                Some(
                    results_folder::started(folder)
                        .ok_or_else(|| Error::in_file(folder, problem))?
                        .0,
                )
            }
        };
        Ok(Self {
            started_us,
            folder: folder.into(),
            runs: finished(runs, options)?,
        })
    }
}

pub struct Series {
    /// Each check's folder and its candidate's runs, the oldest first.
    checks: Vec<(PathBuf, Vec<PathBuf>)>,
    pinned: Vec<PathBuf>,
}

impl Series {
    /// Each path in `baseline` is a run, or a check whose baseline's runs are meant. If `baseline`
    /// is empty, the oldest check's baseline is pinned.
    pub fn find(
        folders: &[PathBuf],
        baseline: &[PathBuf],
        options: &ReadOptions,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let mut dated = Vec::new();
        for folder in folders {
            dated.push(StoredCheck::read(folder, options)?);
        }
        dated.sort();
        dated.dedup();
        let latest = dated.last().expect("a folder is required");
        if latest.runs.is_empty() {
            return Err(Error::runtime(format!(
                "there can be no verdict: {} is the latest check, and its candidate finished no \
                 run. Finish it with `tailgate check --resume`, or leave it out",
                latest.folder.display()
            )));
        }
        for aborted in dated.extract_if(.., |check| check.runs.is_empty()) {
            watcher.say(&format!(
                "note: {} is left out, as its candidate finished no run",
                aborted.folder.display()
            ));
        }
        let mut checks: Vec<_> = dated
            .into_iter()
            .map(|check| (check.folder, check.runs))
            .collect();
        let mut pinned = Vec::new();
        for path in baseline {
            let runs = if is_folder(path)? {
                finished(runs_in(path, Side::Baseline)?, options)?
            } else {
                vec![path.clone()]
            };
            if runs.is_empty() {
                return Err(Error::in_file(
                    path,
                    "it has no baseline-1.parquet. Give --baseline each run to pin",
                ));
            }
            pinned.extend(runs);
        }
        if pinned.is_empty() {
            pinned = finished(runs_in(&checks[0].0, Side::Baseline)?, options)?;
        }
        if pinned.is_empty() && checks.len() > 1 {
            let (oldest, runs) = checks.remove(0);
            watcher.say(&format!(
                "note: {} has no runs of a baseline, so its candidate is pinned. --baseline pins \
                 other runs",
                oldest.display()
            ));
            pinned = runs;
        }
        if pinned.is_empty() {
            return Err(Error::in_file(
                &checks[0].0,
                "it has no runs of a baseline. Name them with --baseline",
            ));
        }
        Ok(Self { checks, pinned })
    }

    pub fn files(&self) -> Vec<PathBuf> {
        self.checks
            .iter()
            .flat_map(|(_, runs)| runs)
            .chain(&self.pinned)
            .cloned()
            .collect()
    }

    /// Judges each check against the pinned runs. Only one check's runs are in memory at a time.
    pub fn judge(&self, criteria: &Criteria, options: &ReadOptions) -> Result<Trend> {
        let pinned: Vec<Measured> = read::each(&self.pinned, options)?;
        let mut checks = Vec::new();
        for (index, (folder, runs)) in self.checks.iter().enumerate() {
            let runs = read::each(runs, options)?;
            // Runs that are compared with themselves would pass, whatever they show.
            if runs.iter().all(|run| {
                pinned
                    .iter()
                    .all(|baseline_run| baseline_run.checksum != run.checksum)
            }) {
                let mut evidence = analysis::compare_runs(&pinned, &runs, criteria)?;
                if let Some(hang) = hang_in(folder, &pinned, options)? {
                    evidence.add_hang(hang);
                }
                checks.push(TrendCheck::of(
                    folder.display().to_string(),
                    evidence.decide(),
                ));
            } else if index + 1 == self.checks.len() {
                return Err(Error::in_file(
                    folder,
                    "this is the latest check, and its own runs are pinned. Add a later check",
                ));
            }
        }
        Ok(Trend::of(
            pinned.iter().map(|run| run.origin.clone()).collect(),
            checks,
        ))
    }
}
