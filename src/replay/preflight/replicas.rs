//! Finds out what stands behind one address, where no metric says so.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::probe::{self, Prober};
use super::server::Server;
use super::template::Template;
use crate::replay::send::target::Target;
use crate::trace::{ReplicaSign, Setting, Settings};

/// A prompt of this many words fills several blocks of any prefix cache, and fits any context.
const PROMPT_WORDS: u32 = 200;
/// A balancer that takes up to eight replicas in turn is back at the first within this many sends.
const MOST_SENDS: u32 = 10;

pub async fn count(target: &Target, server: &Server, template: &Template) -> Option<ReplicaSign> {
    let prober = Prober {
        target,
        server,
        template: template.clone(),
        stream: true,
    };
    // One late hit may be a cache that was slow to store a prompt, so a second prompt must show the
    // same.
    let first = sends_before_a_hit(&prober)
        .await
        .filter(|sends| *sends > 1)?;
    let second = sends_before_a_hit(&prober)
        .await
        .filter(|sends| *sends > 1)?;
    Some(ReplicaSign::Caches(first.max(second)))
}

/// What Dynamo's frontend lists, by the namespaces of its endpoints.
#[derive(Default)]
pub struct DynamoWorkers(BTreeMap<String, Settings>);

impl DynamoWorkers {
    pub fn of(health: &Value) -> Self {
        let mut namespaces: BTreeMap<String, Settings> = BTreeMap::new();
        let instances = health["instances"]
            .as_array()
            .map_or(&[][..], Vec::as_slice);
        for worker in instances.iter().filter(|own| own["endpoint"] == "generate") {
            let namespace = worker["namespace"].as_str().unwrap_or_default();
            let settings = namespaces.entry(namespace.into()).or_default();
            let role = if worker["component"] == "prefill" {
                Setting::PrefillWorkers
            } else {
                Setting::Workers
            };
            *settings.entry(role.to_string()).or_default() += 1.0;
            // Each rank has an endpoint for the events of its cache.
            let is_a_rank = |other: &&Value| {
                let endpoint = other["endpoint"].as_str().unwrap_or_default();
                other["instance_id"] == worker["instance_id"] && endpoint.starts_with("worker_kv_")
            };
            let ranks = instances.iter().filter(is_a_rank).count();
            if ranks > 1 {
                settings.insert(Setting::Ranks.to_string(), ranks as f64);
            }
        }
        for settings in namespaces.values_mut() {
            settings.retain(|name, count| *count > 1.0 || *name != Setting::Workers.to_string());
        }
        Self(namespaces)
    }

    /// The frontend does not say which namespace has which model. Its name may, and it does not
    /// matter if all are alike.
    pub fn settings_for(&self, models: &BTreeSet<String>) -> Settings {
        let named = models
            .first()
            .filter(|_| models.len() == 1)
            .and_then(|model| self.0.get(model));
        let first = self.0.values().next();
        let of_all = first.filter(|first| self.0.values().all(|other| other == *first));
        named.or(of_all).cloned().unwrap_or_default()
    }
}

/// Returns once a new request is served. Some servers go on with the prompts of clients that have
/// left, and their metrics do not show it.
pub async fn await_backlog(target: &Target, server: &Server, template: &Template) {
    let prober = Prober {
        target,
        server,
        template: template.clone(),
        stream: true,
    };
    prober
        .try_sending(prober.plain(probe::text(probe::SHORT)))
        .await;
}

/// Sends one prompt again and again. One replica has it cached the second time, and each further
/// one misses it once. `None` if the server never counts it as cached.
async fn sends_before_a_hit(prober: &Prober<'_>) -> Option<u32> {
    let prompt = probe::text(PROMPT_WORDS);
    for misses in 0..MOST_SENDS {
        let ended = prober.try_sending(prober.plain(prompt.clone())).await;
        if !ended.is_ok() {
            return None;
        }
        if ended.observed.cached_tokens > Some(PROMPT_WORDS / 2) {
            return Some(misses);
        }
    }
    None
}
