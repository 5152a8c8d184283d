//! The options that several commands share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{RunOptions, TargetOptions};
use crate::store::{Existing, Output};
use crate::table::export::Format;
use crate::table::run_file::RunFile;
use crate::workflow::Watcher;
use crate::workflow::host::{Host, Started};
use crate::workflow::reports::{ReportPaths, Reports};
use crate::workflow::results_folder::{Earlier, FolderCommand, ResultsFolder, Settings};
use crate::workflow::runner::RealServer;

const CRITERIA_OF_A_CHECK: [&str; 5] =
    ["repeats", "tolerance", "slo", "quality-tolerance", "bisect"];

/// How to reach a server, how to run on it, and how to start it.
pub struct ServerSetup {
    pub target: TargetOptions,
    pub options: RunOptions,
    pub host: Option<Host>,
}

impl ServerSetup {
    /// For a command with one server. If the server has a start command, it runs until `Started` is
    /// dropped.
    pub(super) async fn start<'a>(
        &self,
        log: Option<PathBuf>,
        watcher: &'a dyn Watcher,
        interrupt: &'a Flag,
    ) -> Result<(RealServer<'a>, Option<Started>)> {
        let runner = RealServer::new(self.target.clone(), watcher, interrupt);
        let started = match self.host.clone() {
            Some(host) => Some(
                host.logging_to(log)
                    .start("target", &runner, watcher)
                    .await?,
            ),
            None => None,
        };
        Ok((runner, started))
    }

    /// Stops the server if `start` started it. One that outlives its stop gets a warning, which
    /// costs no result.
    pub(super) async fn stop(
        &self,
        started: Option<Started>,
        watcher: &dyn Watcher,
        interrupt: &Flag,
    ) {
        let (Some(host), Some(started)) = (&self.host, started) else {
            return;
        };
        let runner = RealServer::new(self.target.clone(), watcher, interrupt);
        if let Err(error) = host.stop(started, "target", &runner, watcher).await {
            watcher.say(&format!("warning: {error}"));
        }
    }
}

/// Where a `check`, a `sweep` or a `plan` writes.
pub struct FolderOptions {
    pub path: PathBuf,
    pub earlier: Earlier,
    /// The flags and the `--config` file, which `--resume` needs to be the same.
    pub flags: BTreeMap<String, String>,
    pub config_checksum: String,
    pub reports: ReportPaths,
}

impl FolderOptions {
    /// `checksums` name the other inputs that `--resume` needs to be the same.
    pub(super) fn claim(
        &self,
        command: FolderCommand,
        mut checksums: Vec<(&'static str, String)>,
        inputs: &[PathBuf],
    ) -> Result<(ResultsFolder, Reports)> {
        let mut flags = self.flags.clone();
        // A check's runs do not depend on how many there are, or on what they are held to.
        if command == FolderCommand::Check {
            flags.retain(|flag, _| !CRITERIA_OF_A_CHECK.contains(&flag.as_str()));
        } else {
            checksums.push(("--config file", self.config_checksum.clone()));
        }
        let reports = self.reports.claim(inputs)?;
        let settings = Settings::new(command, checksums, flags);
        let folder = ResultsFolder::claim(
            &self.path,
            self.earlier,
            settings,
            inputs,
            reports.outputs(),
        )?;
        Ok((folder, reports))
    }

    pub(super) fn name(&self) -> String {
        self.path
            .file_name()
            .unwrap_or(self.path.as_os_str())
            .to_string_lossy()
            .into()
    }
}

pub(super) fn claim_run_file(
    path: &Path,
    existing: Existing,
    inputs: &[PathBuf],
) -> Result<RunFile> {
    // This refuses a name whose extension is of no known format.
    Format::of_path(path)?;
    let out = Output::claim_apart_from(inputs, path, existing)?;
    if out.is_stdout() {
        return Err(Error::input(
            "--out: a run is Parquet and needs a file. Give a name such as run.parquet",
        ));
    }
    RunFile::claim(out)
}
