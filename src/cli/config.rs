//! The TOML file of classes, tolerances and SLOs, and the flags that add to it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

use crate::analysis::{Criteria, Slo, Tolerance};
use crate::error::{Error, Result};
use crate::store;
use crate::trace::classes::{Classes, Rule};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    slos: Vec<Spanned<String>>,
    #[serde(default)]
    tolerances: BTreeMap<String, Spanned<String>>,
    #[serde(default)]
    class: Vec<Spanned<Rule>>,
}

#[derive(Default)]
pub struct Config {
    pub classes: Classes,
    pub criteria: Criteria,
}

impl Config {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let text = store::read_text(path)?;
        let at = |offset: usize, problem: &str| {
            let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
            Error::in_file(path, format!("line {line}: {}", problem.trim()))
        };
        let file: File = toml::from_str(&text)
            .map_err(|error| at(error.span().map_or(0, |span| span.start), error.message()))?;
        let slos = file
            .slos
            .iter()
            .map(|slo| Slo::parse(slo.as_ref()).map_err(|problem| at(slo.span().start, &problem)));
        let tolerances = file.tolerances.iter().map(|(scope, value)| {
            Tolerance::parse(&format!("{scope}={}", value.as_ref()))
                .map_err(|problem| at(value.span().start, &problem))
        });
        let rules = file.class.iter().map(|rule| {
            rule.as_ref()
                .check()
                .map(|()| rule.as_ref().clone())
                .map_err(|problem| at(rule.span().start, &problem))
        });
        let criteria =
            Criteria { slos: slos.collect::<Result<_>>()?, tolerances: tolerances.collect::<Result<_>>()? };
        Ok(Self { classes: Classes(rules.collect::<Result<_>>()?), criteria })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Criteria")]
pub struct CriteriaArgs {
    /// An objective such as 'ttft:p95<500ms', 'rag/e2e:p99<8s', 'errors<1%' or 'throughput>20'; repeatable
    #[arg(long, value_name = "SPEC", value_parser = Slo::parse)]
    slo: Vec<Slo>,
    /// A TOML file of classes, tolerances and SLOs
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ComparisonArgs {
    #[command(flatten)]
    criteria: CriteriaArgs,
    /// How much slower is acceptable: 10% (the default), ttft=15%, rag/ttft=20% or errors=0.5%; repeatable
    #[arg(long, value_name = "SPEC", value_parser = Tolerance::parse, help_heading = "Criteria")]
    tolerance: Vec<Tolerance>,
}

impl CriteriaArgs {
    pub fn read(&self) -> Result<Config> {
        let mut config = Config::read(self.config.as_deref())?;
        config.criteria.slos.extend(self.slo.iter().cloned());
        Ok(config)
    }
}

impl ComparisonArgs {
    pub fn read(&self) -> Result<Config> {
        let mut config = self.criteria.read()?;
        config.criteria.tolerances.extend(self.tolerance.iter().cloned());
        Ok(config)
    }
}
