//! The flags that name the files of a result.

use std::path::PathBuf;

use super::config::Config;
use super::given::GivenFlags;
use crate::render::FileFormat;
use crate::store::Existing;
use crate::workflow::command::FolderOptions;
use crate::workflow::reports::ReportPaths;
use crate::workflow::results_folder::Earlier;

#[derive(clap::Args, Clone, Copy)]
pub struct Force {
    /// Replace output files that exist
    #[arg(long)]
    force: bool,
}

impl Force {
    pub fn existing(self) -> Existing {
        if self.force {
            Existing::Replace
        } else {
            Existing::Keep
        }
    }
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Resume {
    /// Keep the finished runs in --out, make the rest, and write the reports anew; the trace, the
    /// servers and the flags must be the same, but a check takes more --repeats and other criteria
    #[arg(long, conflicts_with = "force")]
    resume: bool,
}

impl Resume {
    pub fn folder(
        self,
        path: PathBuf,
        mut reports: ReportPaths,
        config: &Config,
        given: &GivenFlags,
    ) -> FolderOptions {
        let earlier = if self.resume {
            reports.existing = Existing::Replace;
            Earlier::Resume
        } else if reports.existing == Existing::Replace {
            Earlier::Replace
        } else {
            Earlier::Refuse
        };
        FolderOptions {
            path,
            earlier,
            flags: given.to_store(),
            config_checksum: config.checksum.clone(),
            reports,
        }
    }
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
    force: Force,
}

impl ReportArgs {
    pub fn paths(&self) -> ReportPaths {
        let flags = [
            (FileFormat::Json, &self.json),
            (FileFormat::Html, &self.html),
            (FileFormat::Markdown, &self.markdown),
            (FileFormat::Csv, &self.csv),
        ];
        let files = flags
            .into_iter()
            .filter_map(|(format, path)| Some((format, path.clone()?)))
            .collect();
        ReportPaths {
            files,
            existing: self.force.existing(),
        }
    }
}

/// A verdict can also go to a CI's list of tests.
#[derive(clap::Args)]
pub struct VerdictArgs {
    #[command(flatten)]
    files: ReportArgs,
    /// Write JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

impl VerdictArgs {
    pub fn paths(&self) -> ReportPaths {
        let mut paths = self.files.paths();
        if let Some(path) = &self.junit {
            paths.files.push((FileFormat::Junit, path.clone()));
        }
        paths
    }
}
