//! Reads the TOML files that users write, so that every complaint names its line.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use toml::Spanned;

use crate::error::unknown_name;

pub struct TomlFile<'a>(pub &'a str);

impl TomlFile<'_> {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, String> {
        toml::from_str(self.0).map_err(|error| {
            let message = error.message().trim();
            let problem = with_nearest_name(message)
                .or_else(|| without_the_text(message))
                .unwrap_or(message.into());
            self.at(error.span().map_or(0, |span| span.start), problem)
        })
    }

    pub fn at(&self, offset: usize, problem: impl Display) -> String {
        format!(
            "line {}: {problem}",
            self.0
                .bytes()
                .take(offset)
                .filter(|byte| *byte == b'\n')
                .count()
                + 1
        )
    }

    pub fn value<V, T, E: Display>(
        &self,
        value: &Spanned<V>,
        read: impl FnOnce(&V) -> Result<T, E>,
    ) -> Result<T, String> {
        read(value.as_ref()).map_err(|problem| self.at(value.span().start, problem))
    }

    pub fn optional<V, T, E: Display>(
        &self,
        value: &Option<Spanned<V>>,
        read: impl FnOnce(&V) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        value
            .as_ref()
            .map(|value| self.value(value, read))
            .transpose()
    }
}

/// Rewords serde's message about a misplaced string, which quotes it. It could be a URL with a
/// password, or a command with a key.
fn without_the_text(message: &str) -> Option<String> {
    let (_, expected) = message
        .strip_prefix("invalid type: string ")?
        .rsplit_once(", expected ")?;
    Some(format!("found a string, but expected {expected}"))
}

/// Rewords serde's message about an unknown name so that it suggests the nearest valid one. serde
/// lists the names in backticks, the unknown one first.
fn with_nearest_name(message: &str) -> Option<String> {
    let (what, rest) = message.strip_prefix("unknown ")?.split_once(' ')?;
    let names: Vec<&str> = rest.split('`').skip(1).step_by(2).collect();
    let (given, valid) = names.split_first()?;
    Some(unknown_name(
        if what == "field" { "key" } else { "value" },
        given,
        valid,
    ))
}
