//! What the runs in a results folder were made with.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::file_names::FolderCommand;
use crate::error::{ReadError, Result};
use crate::store;
use crate::trace::{FORMAT_VERSION, REPLAY_VERSION, Time};

pub(super) const SETTINGS_FILE: &str = ".settings.json";

/// All that the runs of one folder have in common. Headers, URLs and prompts are stored only as
/// short digests.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    format_version: u32,
    replay_version: u16,
    pub(super) command: FolderCommand,
    /// When the command that began the folder was given.
    pub(super) started: Option<Time>,
    /// The checksums of the files that were read, by what each is called in a message.
    inputs: BTreeMap<String, String>,
    /// The flags that were not left at their defaults.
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
    pub(super) fn stored_in(folder: &Path) -> Option<Self> {
        store::parse_text(&folder.join(SETTINGS_FILE), parse_settings).ok()
    }

    pub(super) fn difference_from(&self, earlier: &Self) -> Option<String> {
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
        // Another trace has other requests too, and is the plainer reason.
        let has_other_trace = self.inputs.get("trace") != earlier.inputs.get("trace");
        (has_other_trace.then(|| "trace".into()))
            .or_else(|| first_unequal([&self.inputs, &earlier.inputs]))
            .map(|input| format!("the {input} differs from theirs"))
    }
}

pub(super) fn parse_settings(text: &str, _: &str) -> Result<Settings, String> {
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
