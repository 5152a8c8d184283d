//! Reads tables for the analysis, which keeps a few numbers of each row.

use std::path::{Path, PathBuf};

use crate::analysis::{Measured, SamplesBuilder};
use crate::error::Result;
use crate::import::{self, ReadOptions};

pub fn measured(path: &Path, options: &ReadOptions) -> Result<Measured> {
    let mut samples = SamplesBuilder::default();
    let table = import::scan_in_order(path, options, &mut |row| samples.push(row))?;
    Ok(table.with_rows(samples.finish()))
}

pub fn each(paths: &[PathBuf], options: &ReadOptions) -> Result<Vec<Measured>> {
    paths.iter().map(|path| measured(path, options)).collect()
}

/// Reads the two sides of a comparison at the same time.
pub fn sides(
    baselines: &[PathBuf],
    candidates: &[PathBuf],
    options: &ReadOptions,
) -> Result<[Vec<Measured>; 2]> {
    std::thread::scope(|scope| {
        let baselines = scope.spawn(|| each(baselines, options));
        let candidates = each(candidates, options);
        Ok([baselines.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, candidates?])
    })
}
