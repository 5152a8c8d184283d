//! The files that a report is written to.

use std::path::PathBuf;

use super::{Force, console};
use crate::analysis::Report;
use crate::error::{Error, Result};
use crate::render;
use crate::store::{Output, OutputFolder};

type Renderer = fn(&Report) -> String;

/// Each format, in the order of the flags, with its name in a command's own folder.
const FORMATS: [(Renderer, &str); 5] = [
    (render::json, "report.json"),
    (render::html::render, "report.html"),
    (render::markdown::render, "report.md"),
    (render::junit::render, "junit.xml"),
    (render::csv::render, "report.csv"),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Reports (a FILE of - is standard output)")]
pub struct ReportArgs {
    /// Write JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write Markdown for a pull request
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    pub force: Force,
}

#[derive(Default)]
pub struct Reports(Vec<(Renderer, Output)>);

impl ReportArgs {
    /// Makes sure, before any work, that every file can be written. None may be one of `others`.
    pub fn claim(&self, others: &[PathBuf]) -> Result<Reports> {
        let paths = [&self.json, &self.html, &self.markdown, &self.junit, &self.csv];
        let (mut reports, mut taken) = (Reports::default(), others.to_vec());
        for ((renderer, _), path) in
            FORMATS.into_iter().zip(paths).filter_map(|(format, path)| Some((format, path.as_ref()?)))
        {
            refuse_same(path, &taken)?;
            taken.push(path.clone());
            reports.0.push((renderer, Output::claim(path, self.force.existing())?));
        }
        Ok(reports)
    }
}

/// Not even `--force` lets a command write over its own input, or two results into one file.
pub fn refuse_same(output: &std::path::Path, others: &[PathBuf]) -> Result<()> {
    let resolved = |path: &std::path::Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    match others.iter().any(|other| resolved(other) == resolved(output)) {
        true => {
            Err(Error::in_file(output, "this command already reads or writes that file. Choose another name"))
        }
        false => Ok(()),
    }
}

impl Reports {
    /// Adds every format, under its usual name.
    pub fn and_all_in(mut self, folder: &OutputFolder) -> Self {
        let usual = FORMATS.map(|(renderer, name)| (renderer, folder.file(name)));
        self.0.retain(|(_, asked)| usual.iter().all(|(_, file)| file.path() != asked.path()));
        self.0.extend(usual);
        self
    }

    /// Shows the report, unless a file of it goes to standard output, and writes the files.
    pub fn deliver(&self, report: &Report) -> Result<()> {
        if !self.0.iter().any(|(_, output)| output.is_stdout()) {
            console::print(&render::terminal::render(report, console::style()));
        }
        self.0.iter().try_for_each(|(renderer, output)| output.write_text(&renderer(report)))
    }
}
