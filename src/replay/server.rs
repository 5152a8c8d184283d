//! The pre-flight's first step: who the server is, what it serves, and how to empty its cache.

use std::collections::BTreeMap;
use std::time::Duration;

use hyper::StatusCode;
use serde_json::Value;

use super::Dialect;
use super::target::{Message, Target};
use crate::error::{Error, Result};
use crate::net::Failure;

const PATIENCE: Duration = Duration::from_secs(10);
/// The names that servers give a model's context length in `/v1/models`.
const CONTEXT_FIELDS: [&str; 4] = ["/max_model_len", "/context_window", "/max_input_tokens", "/meta/n_ctx"];

pub struct Server {
    pub dialect: Dialect,
    pub version: Option<String>,
    pub models: Vec<String>,
    contexts: BTreeMap<String, u32>,
    /// For a model that the list does not describe.
    usual_context: Option<u32>,
    slots: u64,
}

fn tokens_at(answer: &Value, pointer: &str) -> Option<u32> {
    u32::try_from(answer.pointer(pointer)?.as_u64()?).ok().filter(|tokens| *tokens > 0)
}

pub fn unreachable(target: &Target, failure: &Failure) -> Error {
    let cause = failure.to_string();
    let remedy = match () {
        _ if cause.contains("certificate") => "If it has a private CA, name that with --ca-cert",
        _ if failure.is_our_limit() => "This machine has no free files or ports: raise `ulimit -n`",
        _ if matches!(failure, Failure::Broken { .. }) || cause.contains("corrupt") => {
            "Check the port, and whether it is http:// or https://"
        }
        _ => "Check that the server is running and that the URL is right",
    };
    Error::runtime(format!("cannot reach {}: {cause}. {remedy}", target.client.url()))
}

pub fn unauthorised(target: &Target, status: u16) -> Error {
    let variable = &target.options.api_key_variable;
    let remedy = if target.options.api_key.is_some() {
        format!("Check the key in {variable}")
    } else {
        format!("Put its API key in {variable}")
    };
    Error::runtime(format!(
        "{} refuses us (HTTP {status}). {remedy}, or name another variable with --api-key-env",
        target.client.url()
    ))
}

impl Server {
    pub async fn identify(target: &Target) -> Result<Self> {
        let (status, listing) = target
            .ask(&Message::get("/v1/models"), PATIENCE)
            .await
            .map_err(|failure| unreachable(target, &failure))?;
        // A 403 may only mean that this key cannot list models; the first probe will tell.
        if status == StatusCode::UNAUTHORIZED {
            return Err(unauthorised(target, status.as_u16()));
        }
        let entries = listing["data"].as_array().map_or(&[][..], Vec::as_slice);
        let recognised = target.options.dialect.or_else(|| Dialect::of_model_entry(entries.first()?));
        let mut server = Self {
            dialect: recognised.unwrap_or(Dialect::Generic),
            version: None,
            models: Vec::new(),
            contexts: BTreeMap::new(),
            usual_context: None,
            slots: 0,
        };
        for (entry, id) in entries.iter().filter_map(|entry| Some((entry, entry["id"].as_str()?))) {
            server.models.push(id.into());
            server.contexts.extend(
                CONTEXT_FIELDS
                    .iter()
                    .find_map(|field| tokens_at(entry, field))
                    .map(|tokens| (id.into(), tokens)),
            );
        }
        // An adapter has the context of its base model, and some servers answer to any name.
        server.usual_context = server.contexts.values().min().copied();
        for dialect in recognised.map_or(Dialect::KNOWN_BY_ROUTE.to_vec(), |dialect| vec![dialect]) {
            let Some(route) = dialect.info_route() else { continue };
            let info = target.ask_optional(&Message::get(route.path), PATIENCE).await.unwrap_or_default();
            if let Some(version) = info.pointer(route.version).and_then(Value::as_str) {
                server.dialect = dialect;
                server.version = Some(version.chars().filter(|c| !c.is_control()).take(64).collect());
                server.usual_context =
                    route.context.and_then(|field| tokens_at(&info, field)).or(server.usual_context);
                server.slots = info["total_slots"].as_u64().unwrap_or(0).min(4096);
                break;
            }
        }
        Ok(server)
    }

    /// How many tokens a prompt and its reply may have together, if that can be known.
    pub async fn context_of(&self, target: &Target, model: &str) -> Option<u32> {
        let mut context = self.contexts.get(model).copied().or(self.usual_context);
        if self.dialect == Dialect::Ollama {
            // Ollama tells only for a model that is loaded, which the probes have seen to.
            let loaded = target.ask_optional(&Message::get("/api/ps"), PATIENCE).await.unwrap_or_default();
            let is_it = |entry: &&Value| {
                entry["name"]
                    .as_str()
                    .is_some_and(|name| name == model || name.strip_suffix(":latest") == Some(model))
            };
            context = loaded["models"]
                .as_array()
                .and_then(|models| tokens_at(models.iter().find(is_it)?, "/context_length"));
        }
        target.options.context_tokens.or(context.map(|tokens| tokens - self.dialect.context_margin()))
    }

    pub async fn reset_cache(&self, target: &Target) -> Result<()> {
        let (paths, needs): (Vec<String>, _) = match self.dialect {
            Dialect::Vllm | Dialect::Sim => {
                (vec!["/reset_prefix_cache".into()], "it is idle and was started with VLLM_SERVER_DEV_MODE=1")
            }
            Dialect::Sglang => (vec!["/flush_cache?timeout=5".into()], "it is idle"),
            Dialect::LlamaCpp => {
                let slots = (0..self.slots.max(1)).map(|slot| format!("/slots/{slot}?action=erase"));
                (slots.collect(), "it was started with --slot-save-path and --cache-ram 0")
            }
            other => {
                return Err(Error::input(format!(
                    "{other} has no route that empties its cache. Leave out --reset-cache: a fresh salt has the same effect"
                )));
            }
        };
        for path in paths {
            // A busy vLLM answers 200 and says in the body that it did nothing.
            if target
                .ask_optional(&Message::post(path, "{}"), PATIENCE)
                .await
                .is_none_or(|answer| answer["success"] == false)
            {
                return Err(Error::runtime(format!(
                    "{} did not empty its cache. Check that {needs}, or leave out --reset-cache",
                    target.client.url()
                )));
            }
        }
        Ok(())
    }
}
