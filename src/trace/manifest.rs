//! What a file says about how it was made. A verdict does not depend on it being there, since other
//! programs drop metadata. It holds no header, no URL userinfo or query, and no key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::field::is_default;
use super::{Setting, Settings, Telemetry};
use crate::keyword::keywords;

pub const FORMAT_VERSION: u32 = 1;

keywords! {
    /// How a run ended.
    #[derive(Default)]
    RunEnd, "end" {
        #[default]
        Unknown = "",
        Finished = "finished",
        Duration = "duration",
        ErrorStop = "error_stop",
        QueueStop = "queue_stop",
        Interrupted = "interrupted",
        /// The run is only a journal so far, or it was killed.
        Unfinished = "unfinished",
    }
}

keywords! {
    /// The limit or the condition that ended a run.
    EndedBy, "cause" {
        Trace = "trace",
        Limit = "limit",
        Duration = "duration",
        Errors = "errors",
        ErrorRate = "error_rate",
        RefusedConnections = "refused_connections",
        Timeouts = "timeouts",
        Disk = "disk",
    }
}

keywords! {
    /// What a run could find in the server's prefix cache when it started.
    #[derive(Default)]
    CacheState, "cache state" {
        #[default]
        Unknown = "",
        FreshSalt = "fresh_salt",
        KeptSalt = "kept_salt",
        ServerReset = "server_reset",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    /// The command that wrote the file, or the foreign format that it was read from.
    pub made_by: String,
    pub tailgate_version: String,
    /// Identifies the key of the prefix hashes without revealing it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_fingerprint: Option<String>,
    /// The share of the traffic that the recorder, and any later sample, kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample: Option<f64>,
    /// The table joins inputs that kept different shares, so no one figure scales it up.
    #[serde(skip_serializing_if = "is_default")]
    pub mixed_samples: bool,
    /// The source did not say when requests were sent, so they are spread evenly.
    #[serde(skip_serializing_if = "is_default")]
    pub arrivals_unknown: bool,
    /// The source has latencies and no statuses, so every request counts as a success.
    #[serde(skip_serializing_if = "is_default")]
    pub failures_unknown: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<ReplayRecord>,
    /// If the table is the slice that a check within a budget sent, what each of its pairs sent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub slice: Vec<SlicePart>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlicePart {
    pub cache_warming: Vec<SliceRequest>,
    pub requests: Vec<SliceRequest>,
}

/// One sending of the row with this `id` and `copy`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SliceRequest {
    pub id: u64,
    pub copy: u32,
    pub clone: u32,
    pub at_us: i64,
    pub output_tokens: u32,
    /// The index, within its part, of the request that must end first, and the time after that.
    pub parent: Option<usize>,
    pub delay_us: Option<i64>,
    /// For a sub-agent's last request, the `id` of the request that waits for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joined_by: Option<u64>,
}

impl Manifest {
    pub fn made_by(maker: &str) -> Self {
        Self {
            made_by: maker.into(),
            tailgate_version: env!("CARGO_PKG_VERSION").into(),
            ..Self::default()
        }
    }

    pub fn is_unfinished(&self) -> bool {
        self.replay
            .as_ref()
            .is_some_and(|record| record.ended == RunEnd::Unfinished)
    }

    /// Whether the file is a run that was ended from outside: by a signal, a kill or a full disk.
    pub fn was_cut_short(&self) -> bool {
        self.replay
            .as_ref()
            .is_some_and(|record| matches!(record.ended, RunEnd::Interrupted | RunEnd::Unfinished))
    }

    pub fn telemetry(&self) -> Option<&Telemetry> {
        self.replay.as_ref()?.telemetry.as_ref()
    }
}

/// All that is needed to repeat a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplayRecord {
    pub trace: String,
    pub trace_checksum: String,
    pub target: String,
    pub server: ServerIdentity,
    pub models: Vec<String>,
    /// The flags that shape the load, as `name → value`.
    pub flags: BTreeMap<String, String>,
    pub salt: String,
    pub cache_state: CacheState,
    pub client_host: String,
    pub labels: BTreeMap<String, String>,
    pub started: String,
    /// The number of rows that the run should have.
    pub planned: u64,
    pub ended: RunEnd,
    /// What could not be reissued as recorded, with the number of requests that each touches.
    pub not_reproduced: BTreeMap<String, u64>,
    /// Whether the rows also carry the losses in `not_reproduced`. A run of release 0.1.0 has them
    /// only in its manifest.
    #[serde(skip_serializing_if = "is_default")]
    pub losses_in_rows: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_by: Option<EndedBy>,
    /// After a run that ended in failures: whether the server still served a small request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serving_afterwards: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub telemetry: Option<Telemetry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm_up: Option<WarmUp>,
}

/// How quick a server was in the warm-up before a run, as far as that showed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WarmUp {
    /// The time to the first token, or to the whole reply if it was not streamed.
    pub first_token_ms: Option<f64>,
    pub token_ms: Option<f64>,
}

/// Why an address seems to lead to several replicas.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaSign {
    /// The server says that it has so many workers or ranks.
    Published(u32),
    /// One prompt missed the cache so many times before it was found there.
    Caches(u32),
    /// The server's counters rise and fall, or count only a part of the requests.
    Counters,
    /// A recording's replies end between each other's steps, which those of one replica do not.
    Times,
}

impl ReplicaSign {
    /// Whether so many engines, which the model knows of, would give this sign.
    pub fn is_explained_by(self, engines: u32) -> bool {
        matches!(self, Self::Published(count) | Self::Caches(count) if count <= engines)
    }
}

impl ReplayRecord {
    pub fn sign_of_replicas(&self) -> Option<ReplicaSign> {
        if let Some(replicas) = self.setting(Setting::Replicas) {
            return Some(ReplicaSign::Published(replicas as u32));
        }
        self.telemetry
            .as_ref()?
            .several_servers
            .then_some(ReplicaSign::Counters)
    }
    /// A setting of the server, as its own route or its page of metrics gave it.
    pub fn setting(&self, setting: Setting) -> Option<f64> {
        let name = setting.to_string();
        self.server
            .settings
            .get(&name)
            .or_else(|| self.telemetry.as_ref()?.settings.get(&name))
            .copied()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerIdentity {
    pub dialect: String,
    pub version: Option<String>,
    pub context_tokens: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub simulated: bool,
    /// Set if the pre-flight showed that the server's cached tokens are not prefix hits. The rows
    /// then have no cached counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_count: Option<CacheCount>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: Settings,
}

keywords! {
    /// What is wrong with a server's count of cached tokens.
    CacheCount, "fault" {
        OverThePrompt = "over_the_prompt",
        NotPrefixHits = "not_prefix_hits",
    }
}
