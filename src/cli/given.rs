//! The flags that the user has typed, as opposed to their defaults.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use clap::ArgMatches;
use clap::parser::ValueSource;

use crate::error::{Error, Result};
use crate::seed;
use crate::units::{parse_duration, parse_ratio};

/// The flags that may differ when a command is resumed. `--config` and `--prompts` are compared by
/// their content, and the questions of `--quality` are asked anew.
const NOT_COMPARED: [&str; 14] = [
    "accept",
    "allow-overload",
    "ready-timeout",
    "out",
    "force",
    "resume",
    "json",
    "html",
    "markdown",
    "csv",
    "junit",
    "config",
    "prompts",
    "quality",
];

/// The kinds of value that are safe to store as they are. Any other could hold a credential or a
/// text.
const PLAIN_VALUES: [&str; 18] = [
    "API",
    "C",
    "CHOICE",
    "DIALECT",
    "DURATION",
    "FLAG",
    "KIND",
    "LENGTH",
    "N",
    "NAME",
    "NAME=VALUE",
    "R",
    "ROUTER",
    "SHARE",
    "SPEC",
    "TOKENS",
    "X",
    "X,X",
];

struct GivenFlag {
    name: String,
    heading: Option<String>,
    value: String,
    is_default: bool,
    is_safe_to_store: bool,
}

/// One spelling for a number or a duration that has several, such as `2` and `2.0`.
fn plain_spelling(value: &OsStr, kind: &str) -> String {
    let text = value.to_string_lossy();
    let respelled = match kind {
        "DURATION" => parse_duration(&text).ok().map(|time| format!("{time:?}")),
        "SHARE" => parse_ratio(&text).ok().map(|share| share.to_string()),
        "C" | "N" | "R" | "X" => text.parse::<f64>().ok().map(|number| number.to_string()),
        _ => None,
    };
    respelled.unwrap_or(text.into())
}

pub struct GivenFlags(Vec<GivenFlag>);

impl GivenFlags {
    pub fn of(command: &clap::Command, matches: &ArgMatches) -> Self {
        let mut flags = Vec::new();
        for arg in command.get_arguments() {
            let id = arg.get_id().as_str();
            let Some(name) = arg.get_long() else { continue };
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let kinds = arg.get_value_names().unwrap_or_default();
            let plain =
                |value: &OsStr| plain_spelling(value, kinds.first().map_or("", |kind| kind));
            let values: Vec<String> = matches
                .get_raw(id)
                .into_iter()
                .flatten()
                .map(plain)
                .collect();
            let defaults = arg.get_default_values().iter().map(|value| plain(value));
            flags.push(GivenFlag {
                name: name.into(),
                heading: arg.get_help_heading().map(String::from),
                value: values.join(" "),
                is_default: defaults.eq(values),
                is_safe_to_store: !arg.get_action().takes_values()
                    || kinds
                        .iter()
                        .any(|kind| PLAIN_VALUES.contains(&kind.as_str())),
            });
        }
        Self(flags)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|flag| flag.name == name)
    }

    /// Fails if one of the named flags was given. `reason` completes the words "--flag has no
    /// effect".
    pub fn refuse(&self, names: &[&str], reason: &str) -> Result<()> {
        self.refuse_if(|flag| names.contains(&flag.name.as_str()), reason)
    }

    /// As `refuse`, for every flag under one of these headings of `--help`.
    pub fn refuse_headings(&self, headings: &[&str], reason: &str) -> Result<()> {
        self.refuse_if(
            |flag| {
                flag.heading
                    .as_deref()
                    .is_some_and(|heading| headings.contains(&heading))
            },
            reason,
        )
    }

    /// As `refuse`, for every flag whose name starts with `prefix`.
    pub fn refuse_prefix(&self, prefix: &str, reason: &str) -> Result<()> {
        self.refuse_if(|flag| flag.name.starts_with(prefix), reason)
    }

    fn refuse_if(&self, has_no_effect: impl Fn(&GivenFlag) -> bool, reason: &str) -> Result<()> {
        match self.0.iter().find(|flag| has_no_effect(flag)) {
            Some(flag) => Err(Error::input(format!(
                "--{} has no effect {reason}. Leave it out",
                flag.name
            ))),
            None => Ok(()),
        }
    }

    /// The flags that `--resume` needs to be the same, in a form that may be stored.
    pub fn to_store(&self) -> BTreeMap<String, String> {
        let mut stored = BTreeMap::new();
        for flag in &self.0 {
            if flag.is_default || NOT_COMPARED.contains(&flag.name.as_str()) {
                continue;
            }
            let value = if flag.is_safe_to_store {
                flag.value.clone()
            } else {
                format!("<digest {:06x}>", seed::of_text(&flag.value) >> 40)
            };
            stored.insert(flag.name.clone(), value);
        }
        stored
    }
}
