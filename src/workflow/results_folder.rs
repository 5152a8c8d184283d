//! The folder of a `check` or a `sweep`. It remembers what its runs were made with, so that `--resume` can keep
//! them and never mixes them with runs of something else.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Watcher, read};
use crate::analysis::capacity::Over;
use crate::analysis::{self, Measured};
use crate::error::{Error, ReadError, Result};
use crate::import::ReadOptions;
use crate::keyword::Keyword;
use crate::store::{self, Existing, Output, OutputFolder};
use crate::table::run_file::RunFile;
use crate::table::{Detail, journal};
use crate::trace::{FORMAT_VERSION, ReplayRecord};

const SETTINGS_FILE: &str = ".settings.json";

/// All that the runs of one folder have in common. It holds no header, URL or prompt but as a short digest.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    format_version: u32,
    replay_version: u16,
    command: String,
    /// The checksums of the files that were read, by what each is called in a message.
    inputs: BTreeMap<String, String>,
    /// Those that were not left at their defaults.
    flags: BTreeMap<String, String>,
}

impl Settings {
    pub fn new(
        command: &str,
        replay_version: u16,
        inputs: impl IntoIterator<Item = (&'static str, String)>,
        flags: BTreeMap<String, String>,
    ) -> Self {
        let inputs = inputs.into_iter().map(|(name, checksum)| (name.into(), checksum)).collect();
        Self { format_version: FORMAT_VERSION, replay_version, command: command.into(), inputs, flags }
    }

    fn difference_from(&self, earlier: &Self) -> Option<String> {
        let first_unequal = |[now, then]: [&BTreeMap<String, String>; 2]| {
            now.keys().chain(then.keys()).find(|name| now.get(*name) != then.get(*name)).cloned()
        };
        if self.command != earlier.command {
            return Some("they are of another command".into());
        }
        if self.replay_version != earlier.replay_version {
            return Some("another release of tailgate, which times requests differently, made them".into());
        }
        if let Some(name) = first_unequal([&self.flags, &earlier.flags]) {
            let spelled = |settings: &Self| match settings.flags.get(&name) {
                Some(value) => format!("--{name} {value}"),
                None => format!("the default of --{name}"),
            };
            return Some(format!(
                "they were made with {}, and this command has {}",
                spelled(earlier),
                spelled(self)
            ));
        }
        first_unequal([&self.inputs, &earlier.inputs]).map(|input| format!("the {input} differs from theirs"))
    }
}

/// What to do with a folder that is not empty.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    Refuse,
    Replace,
    Resume,
}

pub struct ResultsFolder {
    pub files: OutputFolder,
    earlier: Earlier,
    is_resumed: bool,
    /// Keeps a second command out of a local folder.
    _lock: Option<File>,
}

/// Whether `check` gives a file in its folder this name.
fn is_run_of_check(name: &str) -> bool {
    is_numbered_run(name.strip_prefix("capacity-").unwrap_or(name), ["baseline-", "candidate-"])
}

fn is_numbered_run(name: &str, prefixes: [&str; 2]) -> bool {
    prefixes.iter().any(|prefix| run_number(name, prefix).is_some())
}

/// The 2 of `baseline-2.parquet`.
pub fn run_number(name: &str, prefix: &str) -> Option<u16> {
    name.strip_prefix(prefix)?.strip_suffix(".parquet")?.parse().ok()
}

/// Whether `sweep` gives a file in its folder this name.
fn is_run_of_sweep(name: &str) -> bool {
    let stem = name.strip_prefix("run-").and_then(|name| name.strip_suffix(".parquet")).unwrap_or_default();
    match stem.splitn(3, '-').collect::<Vec<_>>()[..] {
        [number, over, level] => {
            number.parse::<u32>().is_ok() && Over::parse(over).is_ok() && level.parse::<f64>().is_ok()
        }
        _ => false,
    }
}

/// Whether `plan` gives a file in its folder this name.
fn is_run_of_plan(name: &str) -> bool {
    is_numbered_run(name, ["probe-", "confirmation-"])
}

impl ResultsFolder {
    /// The replay version of the runs in a folder. Whatever keeps that from being read is for `claim` to report.
    pub fn replay_version(path: &Path) -> Option<u16> {
        Some(store::parse_text(&path.join(SETTINGS_FILE), parse_settings).ok()?.replay_version)
    }
    /// Unless it resumes, removes the earlier runs and the reports, which `is_report` knows by name. The command's
    /// own `inputs` stay.
    pub fn claim(
        path: &Path,
        earlier: Earlier,
        settings: &Settings,
        is_report: impl Fn(&str) -> bool,
        inputs: &[PathBuf],
    ) -> Result<Self> {
        let stored = path.join(SETTINGS_FILE);
        let has_settings = match store::exists(&stored) {
            Ok(exists) => exists,
            // A folder that only seems empty must not be started anew.
            Err(cause) if earlier == Earlier::Resume => return Err(Error::unreadable(&stored, &cause)),
            Err(_) => false,
        };
        let is_resumed = earlier == Earlier::Resume && has_settings;
        if is_resumed
            && let Some(difference) = settings.difference_from(&store::parse_text(&stored, parse_settings)?)
        {
            return Err(cannot_resume(path, &difference));
        }
        if !is_resumed && earlier != Earlier::Replace && OutputFolder::is_occupied(path, SETTINGS_FILE) {
            return Err(match earlier {
                Earlier::Resume => {
                    cannot_resume(path, &format!("it has no {SETTINGS_FILE} to say what they were made with"))
                }
                _ if has_settings => Error::in_file(
                    path,
                    "already exists and is not empty. Choose another folder, or add --force to start anew, or --resume to keep its finished runs",
                ),
                _ => Error::in_file(
                    path,
                    "already exists and is not empty. Choose another folder, or add --force",
                ),
            });
        }
        let files = OutputFolder::claim(path, Existing::Replace)?;
        let lock = File::open(path).ok();
        if lock.as_ref().is_some_and(|folder| matches!(folder.try_lock(), Err(TryLockError::WouldBlock))) {
            return Err(Error::in_file(path, "another command is writing to it. Choose another folder"));
        }
        let is_run = |name: &str| {
            let name =
                journal::sealed_path(Path::new(name)).map_or(name.into(), |file| file.display().to_string());
            is_run_of_check(&name) || is_run_of_sweep(&name) || is_run_of_plan(&name)
        };
        let is_replaced = |name: &str| earlier == Earlier::Replace && (is_report(name) || is_run(name));
        files.remove_earlier(|name| name.starts_with(store::DRAFT_PREFIX) || is_replaced(name), inputs)?;
        if !is_resumed {
            files.file(SETTINGS_FILE).write_text(&crate::render::json(settings))?;
        }
        Ok(Self { files, earlier, is_resumed, _lock: lock })
    }

    pub fn run_file(&self, name: &str) -> Result<RunFile> {
        let may_replace = self.is_resumed || self.earlier == Earlier::Replace;
        let existing = if may_replace { Existing::Replace } else { Existing::Keep };
        RunFile::claim(Output::claim(&self.files.path().join(name), existing)?)
    }

    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// The run of this name, if an earlier command made it to its end on a server that stayed up. `server` says
    /// which server is there now, if one is up.
    pub fn finished_run(
        &self,
        name: &str,
        server: Option<&ReplayRecord>,
        watcher: &dyn Watcher,
    ) -> Result<Option<Measured>> {
        let path = self.files.path().join(name);
        if !self.is_resumed || !store::exists(&path).map_err(|cause| Error::unreadable(&path, &cause))? {
            return Ok(None);
        }
        let run = read::measured(&path, &ReadOptions::plain(Detail::ALL)).inspect_err(|_| {
            watcher.say(&format!("{name} cannot be kept. If you remove it, --resume makes it again"))
        })?;
        let Some(record) = &run.manifest.replay else {
            return Err(cannot_resume(self.files.path(), &format!("{name} is not a run of tailgate")));
        };
        // Only a check's watch for overload stops a run on its queue without a flag that says so.
        let was_overloaded = record.ended == "queue_stop" && !record.flags.contains_key("max-queue-growth");
        if was_overloaded || run.manifest.was_cut_short() || analysis::server_gone(&run).is_some() {
            watcher.say(&format!("{name} did not reach its end, and is made again"));
            return Ok(None);
        }
        let [then, now] = [record, server.unwrap_or(record)].map(describe_server);
        if then != now {
            return Err(cannot_resume(
                self.files.path(),
                &format!("{name} ran on {then}, and the server is now {now}"),
            ));
        }
        watcher.say(&format!("{name} is kept from {}", record.started));
        Ok(Some(run))
    }
}

fn describe_server(record: &ReplayRecord) -> String {
    let version = record.server.version.as_deref().unwrap_or("of unknown version");
    let context = record.server.context_tokens.map_or("unknown".into(), |tokens| tokens.to_string());
    format!("{} {version} with {} (context {context})", record.server.dialect, record.models.join(", "))
}

fn parse_settings(text: &str, _: &str) -> Result<Settings, String> {
    let settings: Settings = serde_json::from_str(text)
        .map_err(|_| "it is damaged. Start anew, with --force in place of --resume")?;
    if settings.format_version > FORMAT_VERSION {
        return Err(ReadError::NewerFormat {
            found: settings.format_version.to_string(),
            known: FORMAT_VERSION,
        }
        .to_string());
    }
    Ok(settings)
}

fn cannot_resume(folder: &Path, reason: &str) -> Error {
    Error::in_file(
        folder,
        format!(
            "its runs cannot be resumed: {reason}. Repeat the first command on the same servers, or start anew with --force in place of --resume"
        ),
    )
}
