//! Writes a result into the files that the user asked for.

use std::path::PathBuf;

use super::Watcher;
use crate::error::Result;
use crate::render::{FileFormat, Reportable};
use crate::store::{Existing, Output, OutputFolder};

/// The files that were asked for by name.
pub struct ReportPaths {
    pub files: Vec<(FileFormat, PathBuf)>,
    pub existing: Existing,
}

impl ReportPaths {
    /// Makes sure, before any work, that every file can be written. None may be one of `others`.
    pub fn claim(&self, others: &[PathBuf]) -> Result<Reports> {
        let mut reports = Reports::default();
        let mut taken = others.to_vec();
        for (format, path) in &self.files {
            reports.0.push((
                *format,
                Output::claim_apart_from(&taken, path, self.existing)?,
            ));
            taken.push(path.clone());
        }
        Ok(reports)
    }
}

#[derive(Default)]
pub struct Reports(Vec<(FileFormat, Output)>);

impl Reports {
    pub fn outputs(&self) -> Vec<Output> {
        self.0.iter().map(|(_, output)| output.clone()).collect()
    }

    /// Call this before long work. If the command is killed, an earlier report must not pass for
    /// its result.
    pub fn remove_earlier(&self) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|(_, output)| output.remove_earlier())
    }

    /// Shows the result, unless one of its files goes to standard output, and writes the files.
    pub fn deliver(&self, result: &impl Reportable, watcher: &dyn Watcher) -> Result<()> {
        if !self.0.iter().any(|(_, output)| output.is_stdout()) {
            watcher.show(&result.document());
        }
        for (format, output) in &self.0 {
            if let Some(text) = result.render(*format) {
                output.write_text(&text)?;
            }
        }
        Ok(())
    }

    /// As `deliver`, and also writes every format into `folder`.
    pub fn deliver_into<T: Reportable>(
        mut self,
        folder: &OutputFolder,
        result: &T,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        for format in T::FORMATS {
            let file = folder.file(&T::file_name(*format));
            self.0.retain(|(_, asked)| asked.path() != file.path());
            self.0.push((*format, file));
        }
        self.deliver(result, watcher)
    }
}
