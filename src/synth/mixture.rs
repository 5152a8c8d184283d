//! A mixture of classes, as a TOML file.

use std::time::Duration;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::{Arrivals, ClassSpec, Lengths, Process};
use crate::keyword::Keyword;
use crate::store::toml_file::TomlFile;
use crate::units;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    requests: Option<Spanned<usize>>,
    rate: Option<Spanned<f64>>,
    arrivals: Option<Spanned<String>>,
    burstiness: Option<Spanned<f64>>,
    ramp_to: Option<Spanned<f64>>,
    seed: Option<u64>,
    #[serde(default)]
    class: Vec<Spanned<Class>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Class {
    name: String,
    weight: Option<Spanned<f64>>,
    input_tokens: Spanned<Value>,
    output_tokens: Spanned<Value>,
    prefix_tokens: Option<u32>,
    prefixes: Option<std::num::NonZeroU32>,
    tools: Option<u16>,
    turns: Option<Spanned<Value>>,
    think_time: Option<Spanned<Value>>,
    tool_time: Option<Spanned<Value>>,
    cancel: Option<Spanned<Value>>,
    stream: Option<bool>,
}

/// What a mixture file sets. Flags may replace all of it but the classes.
pub struct Mixture {
    pub requests: Option<usize>,
    pub rate: Option<f64>,
    pub arrivals: Arrivals,
    pub seed: Option<u64>,
    pub classes: Vec<ClassSpec>,
}

pub const DEFAULT_THINK_TIME: Duration = Duration::from_secs(10);

/// A value as it would be typed after a flag.
fn typed(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), String::from)
}

fn lengths(value: &Value) -> Result<Lengths, String> {
    let Some(table) = value.as_table() else {
        return Lengths::parse(&typed(value));
    };
    let number = |value: &Value| {
        value
            .as_float()
            .or(value.as_integer().map(|whole| whole as f64))
    };
    let keys = table
        .iter()
        .map(|(key, value)| Some((key.as_str(), number(value)?)));
    Lengths::of_keys(
        &keys
            .collect::<Option<Vec<_>>>()
            .ok_or("expected numbers, without quotes")?,
    )
}

fn class(toml: &TomlFile, class: &Class) -> Result<ClassSpec, String> {
    let weight = toml.optional(&class.weight, |weight| {
        if (0.0..=1e12).contains(weight) {
            Ok(*weight)
        } else {
            Err("a weight is zero or more")
        }
    })?;
    let input = toml.value(&class.input_tokens, lengths)?;
    let output = toml.value(&class.output_tokens, lengths)?;
    let defaults = ClassSpec::new(class.name.trim(), weight.unwrap_or(1.0), input, output);
    let think_time = toml.optional(&class.think_time, |time| {
        units::parse_duration(&typed(time))
    })?;
    let tool_time = toml.optional(&class.tool_time, |time| match think_time {
        Some(_) => Err("turns are a person's or an agent's. Keep think_time or tool_time".into()),
        None => units::parse_duration(&typed(time)),
    })?;
    let cancel = toml.optional(&class.cancel, |share| {
        match units::parse_share(&typed(share))? {
            share if share > 0.0 && class.stream == Some(false) => {
                Err("only a stream can be cancelled".to_string())
            }
            share => Ok(share),
        }
    })?;
    Ok(ClassSpec {
        prefix_tokens: class.prefix_tokens.unwrap_or(0),
        prefixes: class.prefixes.map_or(defaults.prefixes, u32::from),
        tools: class.tools.unwrap_or(0).into(),
        turns: toml
            .optional(&class.turns, lengths)?
            .unwrap_or(defaults.turns),
        think_seconds: think_time.unwrap_or(DEFAULT_THINK_TIME).as_secs_f64(),
        tool_seconds: tool_time.map(|time| time.as_secs_f64()),
        cancel: cancel.unwrap_or(0.0),
        stream: class.stream.unwrap_or(true),
        ..defaults
    })
}

pub fn parse(text: &str) -> Result<Mixture, String> {
    let toml = TomlFile(text);
    let file: File = toml.parse()?;
    let mut classes: Vec<ClassSpec> = Vec::new();
    for given in &file.class {
        let class = class(&toml, given.as_ref())?;
        toml.value(given, |_| {
            if classes.iter().any(|earlier| earlier.name == class.name) {
                Err("an earlier class has this name. Rename one".into())
            } else if class.name.is_empty() {
                Err("a class needs a name".into())
            } else {
                class.check()
            }
        })?;
        classes.push(class);
    }
    let first = file
        .class
        .first()
        .ok_or("it has no class. Add a [[class]] with a name and its lengths")?;
    if classes.iter().all(|class| class.weight == 0.0) {
        let span = first
            .as_ref()
            .weight
            .as_ref()
            .map_or(first.span(), Spanned::span);
        return Err(toml.at(
            span.start,
            "every weight is zero. Give a class a weight above zero",
        ));
    }
    let rate = |rate: &f64| units::parse_positive(&rate.to_string());
    let process = toml.optional(&file.arrivals, |word| Process::parse(word))?;
    let ramp_to = toml.optional(&file.ramp_to, rate)?;
    let bursty = |burstiness: &f64| Arrivals::POISSON.with(process, Some(*burstiness), ramp_to);
    let arrivals = match toml.optional(&file.burstiness, bursty)? {
        Some(arrivals) => arrivals,
        None => Arrivals::POISSON.with(process, None, ramp_to)?,
    };
    let at_least_one = |requests: &usize| {
        if *requests > 0 {
            Ok(*requests)
        } else {
            Err("expected at least 1")
        }
    };
    Ok(Mixture {
        requests: toml.optional(&file.requests, at_least_one)?,
        rate: toml.optional(&file.rate, rate)?,
        arrivals,
        seed: file.seed,
        classes,
    })
}
