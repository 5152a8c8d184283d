//! The TOML file of classes, tolerances, SLOs and servers, and the flags that add to it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

use super::server_file::{NamedServer, ServerTable};
use crate::analysis::{CaveatKind, Criteria, Slo, Tolerance};
use crate::error::Result;
use crate::store;
use crate::store::toml_file::TomlFile;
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
    #[serde(default)]
    server: BTreeMap<String, Spanned<ServerTable>>,
}

#[derive(Default)]
pub struct Config {
    pub classes: Classes,
    pub criteria: Criteria,
    pub servers: BTreeMap<String, NamedServer>,
    /// The checksum of the config file, if there is one.
    pub checksum: String,
}

impl Config {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        path.map_or(Ok(Self::default()), |path| {
            store::parse_text(path, |text, _| Self::parse(&TomlFile(text)))
        })
    }

    fn parse(toml: &TomlFile) -> Result<Self, String> {
        let file: File = toml.parse()?;
        let slos = file
            .slos
            .iter()
            .map(|slo| toml.value(slo, |text| Slo::parse(text)));
        let tolerances = (file.tolerances.iter()).map(|(scope, value)| {
            toml.value(value, |value| Tolerance::parse(&format!("{scope}={value}")))
        });
        let rules = file
            .class
            .iter()
            .map(|rule| toml.value(rule, |rule| rule.check().map(|()| rule.clone())));
        let criteria = Criteria {
            slos: slos.collect::<Result<_, _>>()?,
            tolerances: tolerances.collect::<Result<_, _>>()?,
            ..Criteria::default()
        };
        let classes = Classes(rules.collect::<Result<_, _>>()?);
        let mut servers = BTreeMap::new();
        for (name, table) in &file.server {
            servers.insert(name.clone(), toml.value(table, |table| table.named(name))?);
        }
        Ok(Self {
            classes,
            criteria,
            servers,
            checksum: format!("{:016x}", crate::seed::of_text(toml.0)),
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Criteria")]
pub struct CriteriaArgs {
    /// An objective such as 'ttft:p95<500ms', 'rag/e2e:p99<8s', 'errors<1%' or 'throughput>20';
    /// repeatable
    #[arg(long, value_name = "SPEC", value_parser = Slo::parse)]
    slo: Vec<Slo>,
    /// A TOML file of classes, tolerances, SLOs and servers
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    accept: AcceptArgs,
}

#[derive(clap::Args)]
pub struct AcceptArgs {
    /// Give the answer in spite of caveats of this kind, and say so in its headline; repeatable
    #[arg(
        long = "accept",
        value_name = "KIND",
        value_parser = CaveatKind::parse_acceptable,
        value_delimiter = ',',
        help_heading = "Criteria"
    )]
    pub kinds: Vec<CaveatKind>,
}

#[derive(clap::Args)]
pub struct ComparisonArgs {
    #[command(flatten)]
    criteria: CriteriaArgs,
    /// How much slower is acceptable: 10% (the default), ttft=15%, rag/ttft=20% or errors=0.5%;
    /// repeatable
    #[arg(long, value_name = "SPEC", value_parser = Tolerance::parse, help_heading = "Criteria")]
    tolerance: Vec<Tolerance>,
}

impl CriteriaArgs {
    pub fn read(&self) -> Result<Config> {
        let mut config = Config::read(self.config.as_deref())?;
        config.criteria.slos.extend(self.slo.iter().cloned());
        config.criteria.accepted.clone_from(&self.accept.kinds);
        Ok(config)
    }
}

impl ComparisonArgs {
    pub fn read(&self) -> Result<Config> {
        let mut config = self.criteria.read()?;
        config
            .criteria
            .tolerances
            .extend(self.tolerance.iter().cloned());
        Ok(config)
    }
}
