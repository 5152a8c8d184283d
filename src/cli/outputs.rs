//! The files that a result is written to.

use std::path::{Path, PathBuf};

use super::{Force, console};
use crate::analysis::capacity::{Choice, Plan, Sweep};
use crate::analysis::{Report, Trend};
use crate::error::{Error, Result};
use crate::render::terminal::{self, Style};
use crate::render::{csv, html, json, junit, markdown};
use crate::store::{Output, OutputFolder};
use crate::workflow::{plan, sweep};

type Renderer<T> = fn(&T) -> String;

/// A result that can be shown and stored.
pub trait Shown: Sized + 'static {
    /// In the order of the flags, each with its name in a command's own folder. Only a report has the last.
    const FORMATS: &[(Renderer<Self>, &str)];
    const TERMINAL: fn(&Self, Style) -> String;

    fn has_file(name: &str) -> bool {
        Self::FORMATS.iter().any(|(_, own)| *own == name)
    }
}

impl Shown for Report {
    const FORMATS: &[(Renderer<Self>, &str)] = &[
        (json, "report.json"),
        (html::render, "report.html"),
        (markdown::render, "report.md"),
        (csv::render, "report.csv"),
        (junit::render, "junit.xml"),
    ];
    const TERMINAL: fn(&Self, Style) -> String = terminal::render;
}

impl Shown for Sweep {
    const FORMATS: &[(Renderer<Self>, &str)] = &[
        (json, sweep::RESULT_FILE),
        (html::sweep, "sweep.html"),
        (markdown::sweep, "sweep.md"),
        (csv::sweep, "sweep.csv"),
    ];
    const TERMINAL: fn(&Self, Style) -> String = terminal::sweep;
}

impl Shown for Plan {
    const FORMATS: &[(Renderer<Self>, &str)] = &[
        (json, plan::RESULT_FILE),
        (html::plan, "plan.html"),
        (markdown::plan, "plan.md"),
        (csv::plan, "plan.csv"),
    ];
    const TERMINAL: fn(&Self, Style) -> String = terminal::plan;
}

impl Shown for Trend {
    const FORMATS: &[(Renderer<Self>, &str)] = &[
        (json, "trend.json"),
        (html::trend, "trend.html"),
        (markdown::trend, "trend.md"),
        (csv::trend, "trend.csv"),
    ];
    const TERMINAL: fn(&Self, Style) -> String = terminal::trend;
}

impl Shown for Choice {
    const FORMATS: &[(Renderer<Self>, &str)] = &[
        (json, "choice.json"),
        (html::choice, "choice.html"),
        (markdown::choice, "choice.md"),
        (csv::choice, "choice.csv"),
    ];
    const TERMINAL: fn(&Self, Style) -> String = terminal::choice;
}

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
    /// Write CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    pub force: Force,
}

/// A verdict can also go to a CI's list of tests.
#[derive(clap::Args)]
pub struct VerdictArgs {
    #[command(flatten)]
    pub files: ReportArgs,
    /// Write JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

pub struct Reports<T>(Vec<(Renderer<T>, Output)>);

impl ReportArgs {
    /// Makes sure, before any work, that every file can be written. None may be one of `others`.
    pub fn claim<T: Shown>(&self, others: &[PathBuf]) -> Result<Reports<T>> {
        self.claim_with(&None, others)
    }

    fn claim_with<T: Shown>(&self, junit: &Option<PathBuf>, others: &[PathBuf]) -> Result<Reports<T>> {
        let paths = [&self.json, &self.html, &self.markdown, &self.csv, junit];
        let mut reports = Reports::none();
        let mut taken = others.to_vec();
        for ((renderer, _), path) in
            T::FORMATS.iter().zip(paths).filter_map(|(format, path)| Some((format, path.as_ref()?)))
        {
            refuse_same(path, &taken)?;
            taken.push(path.clone());
            reports.0.push((*renderer, Output::claim(path, self.force.existing())?));
        }
        Ok(reports)
    }
}

impl VerdictArgs {
    pub fn claim(&self, others: &[PathBuf]) -> Result<Reports<Report>> {
        self.files.claim_with(&self.junit, others)
    }
}

/// Not even `--force` lets a command write over its own input, or two results into one file.
pub fn refuse_same(output: &Path, others: &[PathBuf]) -> Result<()> {
    let resolved = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    if output != Path::new("-") && others.iter().any(|other| resolved(other) == resolved(output)) {
        return Err(Error::in_file(
            output,
            "this command already reads or writes that file. Choose another name",
        ));
    }
    Ok(())
}

impl<T: Shown> Reports<T> {
    pub fn none() -> Self {
        Self(Vec::new())
    }

    /// Adds every format, under its usual name.
    pub fn and_all_in(mut self, folder: &OutputFolder) -> Self {
        let usual: Vec<_> =
            T::FORMATS.iter().map(|(renderer, name)| (*renderer, folder.file(name))).collect();
        self.0.retain(|(_, asked)| usual.iter().all(|(_, file)| file.path() != asked.path()));
        self.0.extend(usual);
        self
    }

    pub fn outputs(&self) -> Vec<Output> {
        self.0.iter().map(|(_, output)| output.clone()).collect()
    }

    /// Before work that takes long: a report that `--force` replaces must not outlive a kill, and pass for this one.
    pub fn remove_earlier(&self) -> Result<()> {
        self.0.iter().try_for_each(|(_, output)| output.remove_earlier())
    }

    /// Shows the result, unless a file of it goes to standard output, and writes the files.
    pub fn deliver(&self, result: &T) -> Result<()> {
        if !self.0.iter().any(|(_, output)| output.is_stdout()) {
            console::print(&T::TERMINAL(result, console::style()));
        }
        self.0.iter().try_for_each(|(renderer, output)| output.write_text(&renderer(result)))
    }
}
