//! The folder of a `check`, a `sweep` or a `plan`. It remembers what its runs were made with, so
//! that `--resume` can keep them and never mixes them with runs of something else.

mod file_names;
mod server;
mod settings;

use std::cell::Cell;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

pub use file_names::{
    FolderCommand, MODEL_FILE, PAIRS_FILE, SLICE_FILE, file_of_candidate, name_of_candidate,
    run_number,
};
use server::ServerChange;
pub use server::ServerNow;
pub use settings::Settings;
use settings::{SETTINGS_FILE, parse_settings};

use super::{Watcher, read};
use crate::analysis::{self, Measured};
use crate::error::{Error, Result};
use crate::import::ReadOptions;
use crate::keyword::Keyword;
use crate::store::{self, Existing, Output, OutputFolder};
use crate::table::Detail;
use crate::table::run_file::RunFile;
use crate::trace::{RunEnd, Time};

/// What to do with a folder that is not empty.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    Refuse,
    Replace,
    Resume,
}

/// A claimed folder. Nothing that an earlier command left is changed until `begin` is called, which
/// is after the pre-flight.
pub struct ResultsFolder {
    files: OutputFolder,
    settings: Settings,
    /// The command's inputs, which are never removed.
    inputs: Vec<PathBuf>,
    /// The reports that were asked for by name, wherever they go.
    reports: Vec<Output>,
    has_begun: Cell<bool>,
    /// Whether the folder holds results of an earlier command, which `begin` removes.
    pub replaces_results: bool,
    earlier: Earlier,
    is_resumed: bool,
    /// Keeps a second command out of a local folder.
    _lock: Option<File>,
}

/// When the check that made a folder was begun, if the folder says.
pub fn started(folder: &Path) -> Option<Time> {
    Settings::stored_in(folder)
        .filter(|settings| settings.command == FolderCommand::Check)?
        .started
}

/// Fails if a `check`, a `sweep` or a `plan` has its results in the folder.
pub fn refuse_if_claimed(folder: &Path) -> Result<()> {
    Settings::stored_in(folder).map_or(Ok(()), |settings| {
        Err(of_other_command(folder, settings.command))
    })
}

fn of_other_command(folder: &Path, command: FolderCommand) -> Error {
    Error::in_file(
        folder,
        format!("it holds the results of `tailgate {command}`. Choose another folder"),
    )
}

/// The command whose results a folder holds, by its settings or else by the names of its runs.
fn owner_of(folder: &Path, names: &[&str]) -> Option<FolderCommand> {
    if let Some(settings) = Settings::stored_in(folder) {
        return Some(settings.command);
    }
    FolderCommand::ALL.iter().copied().find(|command| {
        names
            .iter()
            .any(|name| name.ends_with(".parquet") && *name != SLICE_FILE && command.writes(name))
    })
}

/// Keeps a second command out of a local folder. A folder in S3 cannot be locked.
fn lock(path: &Path) -> Result<Option<File>> {
    let Ok(folder) = File::open(path) else {
        return Ok(None);
    };
    if matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) {
        return Err(Error::in_file(
            path,
            "another command is writing to it. Choose another folder",
        ));
    }
    Ok(Some(folder))
}

impl ResultsFolder {
    pub fn claim(
        path: &Path,
        earlier: Earlier,
        settings: Settings,
        inputs: &[PathBuf],
        reports: Vec<Output>,
    ) -> Result<Self> {
        let files_there = store::list(path).unwrap_or_default();
        let names: Vec<&str> = files_there
            .iter()
            .filter_map(|file| file.file_name()?.to_str())
            .collect();
        if let Some(owner) = owner_of(path, &names)
            && owner != settings.command
        {
            return Err(of_other_command(path, owner));
        }
        let stored = path.join(SETTINGS_FILE);
        let has_settings = match store::exists(&stored) {
            Ok(exists) => exists,
            // A folder that only seems empty must not be started anew.
            Err(cause) if earlier == Earlier::Resume => {
                return Err(Error::unreadable(&stored, &cause));
            }
            Err(_) => false,
        };
        let is_resumed = earlier == Earlier::Resume && has_settings;
        if is_resumed
            && let Some(difference) =
                settings.difference_from(&store::parse_text(&stored, parse_settings)?)
        {
            return Err(cannot_resume(path, &difference));
        }
        if !is_resumed
            && earlier != Earlier::Replace
            && OutputFolder::is_occupied(path, SETTINGS_FILE)
        {
            return Err(match earlier {
                Earlier::Resume => cannot_resume(
                    path,
                    &format!("it has no {SETTINGS_FILE} to say what they were made with"),
                ),
                _ if has_settings => Error::in_file(
                    path,
                    "already exists and is not empty. Choose another folder, or add --force to \
                     start anew, or --resume to keep its finished runs",
                ),
                _ => Error::in_file(
                    path,
                    "already exists and is not empty. Choose another folder, or add --force",
                ),
            });
        }
        let files = OutputFolder::claim(path, Existing::Replace)?;
        let lock = lock(path)?;
        let replaces_results =
            earlier == Earlier::Replace && names.iter().any(|name| settings.command.writes(name));
        if !is_resumed && !replaces_results {
            files
                .file(SETTINGS_FILE)
                .write_text(&crate::render::json(&settings))?;
        }
        Ok(Self {
            files,
            settings,
            inputs: inputs.into(),
            reports,
            has_begun: Cell::new(false),
            replaces_results,
            earlier,
            is_resumed,
            _lock: lock,
        })
    }

    pub fn path(&self) -> &Path {
        self.files.path()
    }

    /// Gives the folder to write into. The first call removes what `--force` replaces, so that no
    /// earlier result stands among the new ones.
    pub fn begin(&self) -> Result<&OutputFolder> {
        if self.has_begun.get() {
            return Ok(&self.files);
        }
        self.has_begun.set(true);
        let is_replaced = |name: &str| self.replaces_results && self.settings.command.writes(name);
        let is_removed = |name: &str| name.starts_with(store::DRAFT_PREFIX) || is_replaced(name);
        self.files.remove_earlier(is_removed, &self.inputs)?;
        if !self.is_resumed {
            for report in &self.reports {
                report.remove_earlier()?;
            }
            self.files
                .file(SETTINGS_FILE)
                .write_text(&crate::render::json(&self.settings))?;
        }
        Ok(&self.files)
    }

    pub fn run_file(&self, name: &str) -> Result<RunFile> {
        self.begin()?;
        let may_replace = self.is_resumed || self.earlier == Earlier::Replace;
        let existing = if may_replace {
            Existing::Replace
        } else {
            Existing::Keep
        };
        RunFile::claim(Output::claim(&self.files.path().join(name), existing)?)
    }

    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// Whether an earlier command has left a run of this name, which `--resume` may keep.
    fn has_earlier_run(&self, name: &str) -> Result<bool> {
        let path = self.files.path().join(name);
        Ok(self.is_resumed
            && store::exists(&path).map_err(|cause| Error::unreadable(&path, &cause))?)
    }

    /// The run of this name, if an earlier command made it to its end on a server that stayed up.
    /// Fails if that server was not the one that is there now.
    pub fn finished_run(
        &self,
        name: &str,
        server: &ServerNow,
        watcher: &dyn Watcher,
    ) -> Result<Option<Measured>> {
        if !self.has_earlier_run(name)? {
            return Ok(None);
        }
        let path = self.files.path().join(name);
        let run = read::measured(&path, &ReadOptions::plain(Detail::ALL)).inspect_err(|_| {
            watcher.say(&format!(
                "{name} cannot be kept. If you remove it, --resume makes it again"
            ))
        })?;
        let Some(record) = &run.manifest.replay else {
            return Err(cannot_resume(
                self.files.path(),
                &format!("{name} is not a run of tailgate"),
            ));
        };
        // Only a check's watch for overload stops a run on its queue without a flag that says so.
        let was_overloaded =
            record.ended == RunEnd::QueueStop && !record.flags.contains_key("max-queue-growth");
        if was_overloaded || run.manifest.was_cut_short() || analysis::server_gone(&run).is_some() {
            watcher.say(&format!("{name} did not reach its end, and is made again"));
            return Ok(None);
        }
        if let Some(ServerChange { then, now }) = server.difference_from(record) {
            return Err(cannot_resume(
                self.files.path(),
                &format!("{name} ran on {then}, and the server is now {now}"),
            ));
        }
        watcher.say(&format!("{name} is kept from {}", record.started));
        Ok(Some(run))
    }
}

fn cannot_resume(folder: &Path, reason: &str) -> Error {
    Error::in_file(
        folder,
        format!(
            "its runs cannot be resumed: {reason}. Repeat the first command on the same servers, \
             or start anew with --force in place of --resume"
        ),
    )
}
