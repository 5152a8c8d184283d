//! A request's option as a row holds it, such as `top_p=0.9`. Its name is from the list of fields,
//! and its value is a number, a flag or a word from a fixed list, so it can hold no text.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::request_fields::{FieldId, LOGPROBS, TOP_LOGPROBS};
use crate::error::form_of;

/// The words that options take. Tables store them, so none may be removed.
#[rustfmt::skip]
pub(super) const WORDS: &[&str] = &[
    "none", "minimal", "low", "medium", "high", "xhigh", "max", "auto", "default", "enabled",
    "disabled", "adaptive", "concise", "detailed", "summarized", "omitted", "all", "all_turns",
    "current_turn", "standard", "standard_only", "pro", "fast", "flex", "scale", "priority",
    "ephemeral", "5m", "1h", "required", "named", "deepseek", "deepseek-legacy", "xgrammar",
    "outlines", "guidance", "lm-format-enforcer", "query", "passage", "document", "float32",
    "float16", "bfloat16", "json", "text", "srt", "vtt", "verbose_json", "diarized_json", "word",
    "segment", "server_vad",
];

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum ParameterValue {
    Flag(bool),
    Number(f64),
    Word(&'static str),
}

impl ParameterValue {
    pub fn word(text: &str) -> Option<Self> {
        WORDS
            .iter()
            .find(|word| **word == text)
            .map(|word| Self::Word(word))
    }

    /// Also reads a flag or a number that is spelled as text.
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(flag) = text.parse() {
            return Some(Self::Flag(flag));
        }
        match text.parse::<f64>() {
            Ok(number) if number.is_finite() => Some(Self::Number(number)),
            _ => Self::word(text),
        }
    }

    pub fn is_off(self) -> bool {
        matches!(self, Self::Flag(false) | Self::Number(0.0))
    }

    pub fn count(self) -> usize {
        if let Self::Number(number) = self {
            number as usize
        } else {
            0
        }
    }
}

/// A field that holds several texts has one of these for each, whose value is the text's length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parameter {
    pub field: FieldId,
    pub value: ParameterValue,
}

impl Parameter {
    pub fn new(name: &str, value: ParameterValue) -> Self {
        Self {
            field: FieldId::known(name),
            value,
        }
    }

    /// A temperature of zero, which keeps chance from deciding a verdict.
    pub fn greedy() -> Self {
        Self::new("temperature", ParameterValue::Number(0.0))
    }

    pub fn find(parameters: &[Self], name: &str) -> Option<ParameterValue> {
        let found = parameters
            .iter()
            .find(|parameter| parameter.field.name == name)?;
        Some(found.value)
    }

    /// Whether it adds work to every step, as penalties and log-probabilities do.
    pub fn slows_each_step(self) -> bool {
        match self.field.meaning {
            "repetition_penalty" => self.value != ParameterValue::Number(1.0),
            "frequency_penalty" | "presence_penalty" | "dry_multiplier" | "prompt_logprobs"
            | "bad_words" | "tool_choice" | LOGPROBS | TOP_LOGPROBS => !self.value.is_off(),
            _ => false,
        }
    }
}

impl Display for FieldId {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.write_str(self.name)
    }
}

impl FromStr for FieldId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::named(text).ok_or_else(|| {
            format!(
                "{} is no field of a request that this release knows",
                form_of(text)
            )
        })
    }
}

impl Display for Parameter {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self.value {
            ParameterValue::Flag(flag) => write!(out, "{}={flag}", self.field),
            ParameterValue::Number(number) => write!(out, "{}={number}", self.field),
            ParameterValue::Word(word) => write!(out, "{}={word}", self.field),
        }
    }
}

impl FromStr for Parameter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let problem = || format!("{} is no option such as top_p=0.9", form_of(text));
        let (name, value) = text.split_once('=').ok_or_else(problem)?;
        Ok(Self {
            field: name.parse()?,
            value: ParameterValue::parse(value).ok_or_else(problem)?,
        })
    }
}

macro_rules! stored_as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'a> Deserialize<'a> for $type {
            fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
                let text = String::deserialize(deserializer)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
stored_as_text!(FieldId, Parameter);
