//! Reads tables for the analysis, which keeps a few numbers of each row.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::analysis::{BySide, Measured, SamplesBuilder};
use crate::error::Result;
use crate::import::{self, ReadOptions};

pub fn measured(path: &Path, options: &ReadOptions) -> Result<Measured> {
    let mut samples = SamplesBuilder::default();
    let table = import::scan_in_order(&[path.into()], options, &mut |row| samples.push(row))?;
    Ok(table.with_rows(samples.finish()))
}

pub fn each(paths: &[PathBuf], options: &ReadOptions) -> Result<Vec<Measured>> {
    // The results are gathered in order first, so that the error is always that of the first bad
    // file.
    let results: Vec<_> = paths
        .par_iter()
        .map(|path| measured(path, options))
        .collect();
    results.into_iter().collect()
}

pub fn sides(paths: &BySide<Vec<PathBuf>>, options: &ReadOptions) -> Result<BySide<Vec<Measured>>> {
    let mut baseline = each(&[&paths.baseline[..], &paths.candidate].concat(), options)?;
    let candidate = baseline.split_off(paths.baseline.len());
    Ok(BySide {
        baseline,
        candidate,
    })
}
