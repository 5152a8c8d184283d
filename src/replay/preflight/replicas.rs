//! Finds out whether one address leads to several replicas, where no metric says so.

use std::time::Duration;

use super::dialect::Dialect;
use super::probe::{self, Prober};
use super::server::Server;
use super::template::Template;
use crate::replay::send::target::{Message, Target};
use crate::trace::ReplicaSign;

/// A prompt of this many words fills several blocks of any prefix cache, and fits any context.
const PROMPT_WORDS: u32 = 200;
/// A balancer that takes up to eight replicas in turn is back at the first within this many sends.
const MOST_SENDS: u32 = 10;

pub async fn count(target: &Target, server: &Server, template: &Template) -> Option<ReplicaSign> {
    if server.dialect == Dialect::Dynamo
        && let Some(workers @ 2..) = dynamo_workers(target, &template.model).await
    {
        return Some(ReplicaSign::Published(workers));
    }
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

/// Dynamo's frontend lists each worker's endpoints. A frontend with several models also lists the
/// others' workers.
async fn dynamo_workers(target: &Target, model: &str) -> Option<u32> {
    let health = target
        .ask_optional(&Message::get("/health"), Duration::from_secs(5))
        .await?;
    let listing = target
        .ask_optional(&Message::get("/v1/models"), Duration::from_secs(5))
        .await?;
    let serves_only_it = listing["data"]
        .as_array()?
        .iter()
        .all(|entry| entry["id"] == model);
    let workers = health["instances"]
        .as_array()?
        .iter()
        .filter(|instance| instance["endpoint"] == "generate");
    serves_only_it.then(|| workers.count() as u32)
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
