//! A server as `--config` describes it, in a `[server.NAME]` table.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::units::parse_positive_duration;
use crate::workflow::host::{DEFAULT_READY_TIMEOUT, Host};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [server.NAME] table with a url")]
pub struct ServerTable {
    url: String,
    model: Option<String>,
    /// For each recorded model, the name that this server has for it.
    #[serde(default)]
    models: BTreeMap<String, String>,
    api_key_env: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    metrics_url: Option<String>,
    dcgm_url: Option<String>,
    start: Option<String>,
    stop: Option<String>,
    ready: Option<String>,
    ready_timeout: Option<String>,
}

/// What a table of `--config`, or the flags for one side of a check, say about one server.
#[derive(Clone, Default)]
pub struct ServerDescription {
    /// The server's models, each spelled as for `--model`.
    pub models: Vec<String>,
    pub api_key_env: Option<String>,
    pub headers: Vec<String>,
    pub labels: Vec<(String, String)>,
    pub metrics_url: Option<String>,
    pub dcgm_url: Option<String>,
    pub host: Option<Host>,
}

impl ServerDescription {
    /// Merges two descriptions. Where both set the same thing, `other` wins.
    pub fn overridden_by(self, other: Self) -> Self {
        Self {
            models: [self.models, other.models].concat(),
            api_key_env: other.api_key_env.or(self.api_key_env),
            headers: [self.headers, other.headers].concat(),
            labels: [self.labels, other.labels].concat(),
            metrics_url: other.metrics_url.or(self.metrics_url),
            dcgm_url: other.dcgm_url.or(self.dcgm_url),
            host: other.host.or(self.host),
        }
    }
}

pub struct NamedServer {
    pub url: String,
    pub description: ServerDescription,
}

impl ServerTable {
    pub fn named(&self, name: &str) -> Result<NamedServer, String> {
        let mut models = Vec::from_iter(self.model.clone());
        models.extend(
            self.models
                .iter()
                .map(|(recorded, served)| format!("{recorded}={served}")),
        );
        let description = ServerDescription {
            models,
            api_key_env: self.api_key_env.clone(),
            headers: Vec::new(),
            labels: self.labels.clone().into_iter().collect(),
            metrics_url: self.metrics_url.clone(),
            dcgm_url: self.dcgm_url.clone(),
            host: self.host(name)?,
        };
        Ok(NamedServer {
            url: self.url.clone(),
            description,
        })
    }

    fn host(&self, name: &str) -> Result<Option<Host>, String> {
        let Some(start) = self.start.clone() else {
            if self.stop.is_some() || self.ready.is_some() || self.ready_timeout.is_some() {
                return Err(
                    "stop, ready and ready_timeout go with a start command. Add one, or leave \
                     them out"
                        .into(),
                );
            }
            return Ok(None);
        };
        let timeout = match &self.ready_timeout {
            Some(text) => parse_positive_duration(text)
                .map_err(|problem| format!("ready_timeout: {problem}"))?,
            None => DEFAULT_READY_TIMEOUT,
        };
        Ok(Some(Host {
            name_prefix: format!("server.{name}."),
            start,
            stop: self.stop.clone(),
            ready: self.ready.clone(),
            timeout,
            log: None,
        }))
    }
}
