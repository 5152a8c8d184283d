//! The folder of a `check`, a `sweep` or a `plan`. It remembers what its runs were made with, so
//! that `--resume` can keep them and never mixes them with runs of something else.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Watcher, read};
use crate::analysis::capacity::{Over, Plan, Sweep};
use crate::analysis::{self, Measured, Report};
use crate::error::{Error, ReadError, Result};
use crate::import::ReadOptions;
use crate::keyword::{Keyword, keywords};
use crate::render::Reportable;
use crate::store::{self, Existing, Output, OutputFolder};
use crate::table::run_file::RunFile;
use crate::table::{Detail, journal};
use crate::trace::{FORMAT_VERSION, REPLAY_VERSION, ReplayRecord, RunEnd, Setting, Time, WarmUp};
use crate::units::latency;

const SETTINGS_FILE: &str = ".settings.json";

/// A server whose tokens take this many times longer or shorter than before, and so much more or
/// less, is another one.
const OTHER_SPEED: f64 = 1.5;
const OTHER_TOKEN_MS: f64 = 2.0;
/// A first token also waits for a connection and a front end, so it varies more.
const OTHER_FIRST_TOKEN_MS: f64 = 50.0;
/// The room that is left for a cache differs by about this share from start to start.
const SETTING_NOISE: f64 = 0.05;

keywords! {
    FolderCommand, "command" {
        Check = "check",
        Sweep = "sweep",
        Plan = "plan",
    }
}

impl FolderCommand {
    /// Whether the command gives a file in its folder this name.
    fn writes(self, name: &str) -> bool {
        let name = journal::sealed_path(Path::new(name))
            .map_or(name.into(), |file| file.display().to_string());
        match self {
            Self::Check => Report::has_file(&name) || is_run_of_check(&name),
            Self::Sweep => Sweep::has_file(&name) || is_run_of_sweep(&name),
            Self::Plan => Plan::has_file(&name) || name == MODEL_FILE || is_run_of_plan(&name),
        }
    }
}

/// All that the runs of one folder have in common. It holds no header, URL or prompt but as a short
/// digest.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    format_version: u32,
    replay_version: u16,
    command: FolderCommand,
    /// When the command that began the folder was given.
    started: Option<Time>,
    /// The checksums of the files that were read, by what each is called in a message.
    inputs: BTreeMap<String, String>,
    /// Those that were not left at their defaults.
    flags: BTreeMap<String, String>,
}

impl Settings {
    pub fn new(
        command: FolderCommand,
        inputs: impl IntoIterator<Item = (&'static str, String)>,
        flags: BTreeMap<String, String>,
    ) -> Self {
        let inputs = inputs
            .into_iter()
            .map(|(name, checksum)| (name.into(), checksum))
            .collect();
        let started = Some(Time::now());
        Self {
            format_version: FORMAT_VERSION,
            replay_version: REPLAY_VERSION,
            command,
            started,
            inputs,
            flags,
        }
    }

    /// `None` unless the folder has settings that can be read.
    fn stored_in(folder: &Path) -> Option<Self> {
        store::parse_text(&folder.join(SETTINGS_FILE), parse_settings).ok()
    }

    fn difference_from(&self, earlier: &Self) -> Option<String> {
        let first_unequal = |[now, then]: [&BTreeMap<String, String>; 2]| {
            now.keys()
                .chain(then.keys())
                .find(|name| now.get(*name) != then.get(*name))
                .cloned()
        };
        if self.replay_version != earlier.replay_version {
            return Some(
                "another release of tailgate, which times requests differently, made them".into(),
            );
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
        first_unequal([&self.inputs, &earlier.inputs])
            .map(|input| format!("the {input} differs from theirs"))
    }
}

/// What to do with a folder that is not empty.
#[derive(Clone, Copy, PartialEq)]
pub enum Earlier {
    Refuse,
    Replace,
    Resume,
}

/// The server that is there now, after its warm-up.
#[derive(Clone)]
pub struct ServerNow {
    pub record: ReplayRecord,
    pub warm_up: WarmUp,
}

/// It changes nothing that an earlier command left until `begin` is called, which is after the
/// pre-flight.
pub struct ResultsFolder {
    files: OutputFolder,
    settings: Settings,
    /// The command's own inputs, which are never removed.
    inputs: Vec<PathBuf>,
    /// The reports that were asked for by name, wherever they go.
    reports: Vec<Output>,
    has_begun: Cell<bool>,
    /// It holds results of an earlier command, which `begin` removes.
    pub replaces_results: bool,
    earlier: Earlier,
    is_resumed: bool,
    /// Keeps a second command out of a local folder.
    _lock: Option<File>,
}

/// Whether `check` gives a file in its folder this name.
fn is_run_of_check(name: &str) -> bool {
    is_numbered_run(
        name.strip_prefix("capacity-").unwrap_or(name),
        ["baseline-", "candidate-"],
    )
}

fn is_numbered_run(name: &str, prefixes: [&str; 2]) -> bool {
    prefixes
        .iter()
        .any(|prefix| run_number(name, prefix).is_some())
}

/// The 2 of `baseline-2.parquet`.
pub fn run_number(name: &str, prefix: &str) -> Option<u16> {
    name.strip_prefix(prefix)?
        .strip_suffix(".parquet")?
        .parse()
        .ok()
}

/// Whether `sweep` gives a file in its folder this name.
fn is_run_of_sweep(name: &str) -> bool {
    let stem = name
        .strip_prefix("run-")
        .and_then(|name| name.strip_suffix(".parquet"))
        .unwrap_or_default();
    match stem.splitn(3, '-').collect::<Vec<_>>()[..] {
        [number, over, level] => {
            number.parse::<u32>().is_ok()
                && Over::parse(over).is_ok()
                && level.parse::<f64>().is_ok()
        }
        _ => false,
    }
}

/// Whether `plan` gives a file in its folder this name.
fn is_run_of_plan(name: &str) -> bool {
    is_numbered_run(name, ["probe-", "confirmation-"])
}

/// When the check that made a folder was begun, if the folder says.
pub fn started(folder: &Path) -> Option<Time> {
    Settings::stored_in(folder)
        .filter(|settings| settings.command == FolderCommand::Check)?
        .started
}

/// For a command that writes a folder of another kind.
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

impl ResultsFolder {
    pub fn claim(
        path: &Path,
        earlier: Earlier,
        settings: Settings,
        inputs: &[PathBuf],
        reports: Vec<Output>,
    ) -> Result<Self> {
        let files_there = store::list(path).unwrap_or_default();
        let names = || {
            files_there
                .iter()
                .filter_map(|file| file.file_name()?.to_str())
        };
        let has_runs_of = |command: &FolderCommand| {
            names().any(|name| name.ends_with(".parquet") && command.writes(name))
        };
        let owner = Settings::stored_in(path).map(|stored| stored.command);
        let owner = owner.or_else(|| FolderCommand::ALL.iter().copied().find(has_runs_of));
        if let Some(other) = owner.filter(|owner| *owner != settings.command) {
            return Err(of_other_command(path, other));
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
        let lock = File::open(path).ok();
        if lock
            .as_ref()
            .is_some_and(|folder| matches!(folder.try_lock(), Err(TryLockError::WouldBlock)))
        {
            return Err(Error::in_file(
                path,
                "another command is writing to it. Choose another folder",
            ));
        }
        let replaces_results =
            earlier == Earlier::Replace && names().any(|name| settings.command.writes(name));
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
        if self.has_begun.replace(true) {
            return Ok(&self.files);
        }
        let is_replaced = |name: &str| self.replaces_results && self.settings.command.writes(name);
        let is_removed = |name: &str| name.starts_with(store::DRAFT_PREFIX) || is_replaced(name);
        self.files.remove_earlier(is_removed, &self.inputs)?;
        if !self.is_resumed {
            self.reports.iter().try_for_each(Output::remove_earlier)?;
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
    /// It is an error if that was another server than the one that is there now.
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
        if let Some([then, now]) = server.difference_from(record) {
            return Err(cannot_resume(
                self.files.path(),
                &format!("{name} ran on {then}, and the server is now {now}"),
            ));
        }
        watcher.say(&format!("{name} is kept from {}", record.started));
        Ok(Some(run))
    }
}

impl ServerNow {
    /// What the server of an earlier run was, and what this one is, if they differ.
    fn difference_from(&self, earlier: &ReplayRecord) -> Option<[String; 2]> {
        let descriptions = [earlier, &self.record].map(describe_server);
        if descriptions[0] != descriptions[1] {
            return Some(descriptions);
        }
        for setting in Setting::ALL {
            if let (Some(then), Some(now)) =
                (earlier.setting(*setting), self.record.setting(*setting))
                && (now - then).abs() > SETTING_NOISE * then
            {
                return Some([then, now].map(|value| format!("one whose {setting} is {value}")));
            }
        }
        let Some(then) = earlier.warm_up else {
            return Some([
                "a server whose speed an older release did not keep".into(),
                descriptions[1].clone(),
            ]);
        };
        let times = [
            (
                "a token",
                then.token_ms.zip(self.warm_up.token_ms),
                OTHER_TOKEN_MS,
            ),
            (
                "to a first token",
                then.first_token_ms.zip(self.warm_up.first_token_ms),
                OTHER_FIRST_TOKEN_MS,
            ),
        ];
        times.into_iter().find_map(|(what, both, least_ms)| {
            let (then_ms, now_ms) = both?;
            let differs = then_ms.max(now_ms) > OTHER_SPEED * then_ms.min(now_ms)
                && (now_ms - then_ms).abs() > least_ms;
            differs.then(|| {
                [then_ms, now_ms].map(|ms| format!("one that takes {} {what}", latency(ms)))
            })
        })
    }
}

fn describe_server(record: &ReplayRecord) -> String {
    let version = record
        .server
        .version
        .as_deref()
        .unwrap_or("of unknown version");
    let context = record
        .server
        .context_tokens
        .map_or("unknown".into(), |tokens| tokens.to_string());
    format!(
        "{} {version} with {} (context {context})",
        record.server.dialect,
        record.models.join(", ")
    )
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
            "its runs cannot be resumed: {reason}. Repeat the first command on the same servers, \
             or start anew with --force in place of --resume"
        ),
    )
}

pub const MODEL_FILE: &str = "model.json";
