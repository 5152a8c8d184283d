//! The pre-flight's first step: who the server is, what it serves, and how to empty its cache.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hyper::StatusCode;
use serde_json::Value;

use super::replicas::DynamoWorkers;
use super::template::Limits;
use crate::error::{Error, Result};
use crate::net::Failure;
use crate::replay::Dialect;
use crate::replay::send::target::{Message, Target, VENDOR_KEYS};
use crate::trace::{Setting, Settings};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The names that servers give a model's context length in `/v1/models`.
const CONTEXT_FIELDS: [&str; 3] = ["/max_model_len", "/context_window", "/meta/n_ctx"];
const PROXY_VARIABLES: [&str; 6] = [
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "ALL_PROXY",
    "all_proxy",
];

pub struct Server {
    pub dialect: Dialect,
    pub version: Option<String>,
    pub models: Vec<String>,
    /// One name for each model that is no adapter and no other name of a model before it.
    base_models: Vec<String>,
    /// Whether the list of models needs a key that we lack.
    hides_models: bool,
    /// The limits that the list of models gives for each model.
    listed: BTreeMap<String, Limits>,
    /// The limits that the server's info route gives for all models.
    of_server: Limits,
    slots: u64,
    pub settings: Settings,
    pub workers: DynamoWorkers,
}

/// The limits of one listed model. An adapter has the limits of its base model.
fn limits_of(entry: &Value, entries: &[Value]) -> Limits {
    let listed = |entry: &Value| Limits {
        context: CONTEXT_FIELDS
            .iter()
            .find_map(|field| tokens_at(entry, field)),
        prompt: tokens_at(entry, "/max_input_tokens"),
    };
    let base = entries
        .iter()
        .find(|other| entry["parent"].is_string() && other["id"] == entry["parent"]);
    listed(entry).or(base.map(listed).unwrap_or_default())
}

fn base_models(entries: &[Value]) -> Vec<String> {
    let mut roots = BTreeSet::new();
    let mut models = Vec::new();
    for entry in entries {
        if entry["parent"].is_string() {
            continue;
        }
        let is_new_root = entry["root"].as_str().is_none_or(|root| roots.insert(root));
        if is_new_root && let Some(id) = entry["id"].as_str() {
            models.push(id.into());
        }
    }
    models
}

fn tokens_at(answer: &Value, pointer: &str) -> Option<u32> {
    u32::try_from(answer.pointer(pointer)?.as_u64()?)
        .ok()
        .filter(|tokens| *tokens > 0)
}

/// Reads settings from the info routes of llama.cpp, SGLang and TGI. Their answers also hold keys
/// and paths, so only the numbers listed here are kept.
fn settings_in(info: &Value) -> Settings {
    const FIELDS: [(Setting, &str); 8] = [
        (Setting::MaxRunning, "/total_slots"),
        (Setting::MaxRunning, "/max_running_requests"),
        (Setting::MaxRunning, "/max_batch_size"),
        (Setting::BatchTokens, "/chunked_prefill_size"),
        (Setting::BatchTokens, "/max_batch_prefill_tokens"),
        (Setting::KvTokens, "/max_total_num_tokens"),
        (Setting::KvTokens, "/max_batch_total_tokens"),
        (Setting::BlockTokens, "/page_size"),
    ];
    let numbers = FIELDS
        .iter()
        .filter_map(|(setting, field)| Some((*setting, tokens_at(info, field)?)));
    let caching = info["disable_radix_cache"]
        .as_bool()
        .map(|is_off| (Setting::PrefixCaching, u32::from(!is_off)));
    let ranks = tokens_at(info, "/dp_size")
        .filter(|ranks| *ranks > 1)
        .map(|ranks| (Setting::Ranks, ranks));
    numbers
        .chain(caching)
        .chain(ranks)
        .map(|(setting, value)| (setting.to_string(), value.into()))
        .collect()
}

/// How far a server that is being started or stopped has come.
#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    Absent,
    Loading,
    Ready,
}

/// A server that is loading answers 5xx, or lists no model yet.
pub async fn readiness(target: &Target) -> Readiness {
    for version_path in target.client.url().version_paths() {
        match target
            .ask(
                &Message::get(&format!("{version_path}/models")),
                Duration::from_secs(2),
            )
            .await
        {
            Err(_) => return Readiness::Absent,
            Ok((StatusCode::NOT_FOUND, _)) => {}
            Ok((status, listing))
                if status.is_server_error()
                    || listing["data"].as_array().is_some_and(Vec::is_empty) =>
            {
                return Readiness::Loading;
            }
            Ok(_) => break,
        }
    }
    Readiness::Ready
}

pub fn unreachable(target: &Target, failure: &Failure) -> Error {
    let cause = failure.to_string();
    let remedy = if cause.contains("certificate") {
        "If it has a private CA, name that with --ca-cert"
    } else if failure.is_our_limit() {
        "This machine has no free files or ports: raise `ulimit -n`"
    } else if matches!(failure, Failure::Broken { .. }) || cause.contains("corrupt") {
        "Check the port, and whether it is http:// or https://"
    } else {
        "Check that the server is running and that the URL is right"
    };
    let proxy = PROXY_VARIABLES
        .iter()
        .find(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()));
    let hint = proxy
        .map(|name| format!(". {name} is set, but tailgate connects directly and uses no proxy"));
    Error::runtime(format!(
        "cannot reach {}: {cause}. {remedy}{}",
        target.client.url(),
        hint.unwrap_or_default()
    ))
}

pub fn unauthorised(target: &Target, status: u16) -> Error {
    let variable = &target.options.api_key_variable;
    let remedy = if target.options.api_key.is_some() {
        format!("Check the key in {variable}")
    } else {
        format!("Put its API key in {variable}")
    };
    let is_withheld =
        |name: &&str| target.options.api_key.is_none() && std::env::var_os(name).is_some();
    let withheld = VENDOR_KEYS.iter().map(|(_, name)| *name).find(is_withheld);
    let withheld = withheld.map(|name| {
        format!(
            ". {name} is set, but goes only to its vendor's own HTTPS host, unless you give \
             --api-key-env {name}"
        )
    });
    let withheld = withheld.unwrap_or_default();
    Error::runtime(format!(
        "{} refuses us (HTTP {status}). {remedy}, or name another variable with \
         --api-key-env{withheld}",
        target.client.url()
    ))
}

impl Server {
    pub async fn identify(target: &Target) -> Result<Self> {
        let mut entries = Vec::new();
        let mut hides_models = false;
        for version_path in target.client.url().version_paths() {
            let asked = target
                .ask(&Message::get(&format!("{version_path}/models")), TIMEOUT)
                .await;
            let (status, mut listing) = asked.map_err(|failure| unreachable(target, &failure))?;
            // The key may be limited to inference; the first probe will tell.
            hides_models |= status == StatusCode::UNAUTHORIZED;
            if let Some(Value::Array(listed)) = listing.get_mut("data").map(Value::take) {
                entries = listed;
                break;
            }
        }
        let recognised = target
            .options
            .dialect
            .or_else(|| Dialect::of_model_entry(entries.first()?));
        let named = || {
            entries
                .iter()
                .filter_map(|entry| Some((entry["id"].as_str()?.to_string(), entry)))
        };
        let mut server = Self {
            dialect: recognised.unwrap_or(Dialect::Generic),
            version: None,
            models: named().map(|(id, _)| id).collect(),
            base_models: base_models(&entries),
            hides_models,
            listed: named()
                .map(|(id, entry)| (id, limits_of(entry, &entries)))
                .collect(),
            of_server: Limits::default(),
            slots: 0,
            settings: Settings::new(),
            workers: DynamoWorkers::default(),
        };
        if server.dialect == Dialect::Dynamo {
            let health = target.ask_optional(&Message::get("/health"), TIMEOUT).await;
            server.workers = DynamoWorkers::of(&health.unwrap_or_default());
        }
        server.ask_about_itself(target, recognised).await;
        Ok(server)
    }

    /// The model for a request that names none. `recorded` are those that the trace's other
    /// requests name.
    pub fn model_for_unnamed<'a>(
        &'a self,
        target: &Target,
        recorded: &BTreeSet<&'a str>,
    ) -> Result<&'a str> {
        let url = target.client.url();
        if let [only] = &self.base_models[..] {
            return Ok(only);
        }
        if let (Some(only), 1) = (recorded.first(), recorded.len()) {
            return Ok(target
                .options
                .model_map
                .get(*only)
                .and_then(|name| self.listed_name(name))
                .unwrap_or(only));
        }
        if self.hides_models {
            let refusal = unauthorised(target, 401);
            return Err(Error::runtime(format!(
                "{refusal}. If the key cannot list models, give --model"
            )));
        }
        let listed = if self.models.is_empty() {
            "none".into()
        } else {
            self.some_models()
        };
        let leave_out = if recorded.is_empty() {
            ""
        } else {
            ", or leave those requests out with --where 'model=*'"
        };
        Err(Error::input(format!(
            "the trace names no model for some or all requests, and {url} lists {listed}. Give \
             one with --model{leave_out}"
        )))
    }

    /// Whether the server has this model apart from its others, and not as an adapter or an alias.
    pub fn has_base_model(&self, name: &str) -> bool {
        self.base_models.iter().any(|listed| listed == name)
    }

    fn listed_name(&self, name: &str) -> Option<&str> {
        self.models
            .iter()
            .map(String::as_str)
            .find(|listed| *listed == name)
    }

    /// The first few models that the server lists, for a message.
    pub fn some_models(&self) -> String {
        self.models[..self.models.len().min(8)]
            .join(", ")
            .escape_debug()
            .to_string()
    }

    async fn ask_about_itself(&mut self, target: &Target, recognised: Option<Dialect>) {
        for dialect in recognised.map_or(Dialect::KNOWN_BY_ROUTE.to_vec(), |dialect| vec![dialect])
        {
            for route in dialect.info_routes() {
                let info = target
                    .ask_optional(&Message::get(route.path), TIMEOUT)
                    .await
                    .unwrap_or_default();
                let version = info.pointer(route.version).and_then(Value::as_str);
                if version.is_none() && route.signs.iter().all(|sign| info.pointer(sign).is_none())
                {
                    continue;
                }
                self.dialect = dialect;
                self.version = version.map(|version| {
                    version
                        .chars()
                        .filter(|c| !c.is_control())
                        .take(64)
                        .collect()
                });
                let prompt = route
                    .max_prompt
                    .iter()
                    .find_map(|field| tokens_at(&info, field));
                self.of_server = Limits {
                    context: route.context.and_then(|field| tokens_at(&info, field)),
                    prompt: prompt.map(|tokens| tokens - dialect.prompt_margin()),
                };
                self.settings = settings_in(&info);
                self.slots = info["total_slots"].as_u64().unwrap_or(0).min(4096);
                return;
            }
        }
    }

    /// How many tokens a request for `model` may have, as far as that can be known.
    pub async fn limits_of(&self, target: &Target, model: &str) -> Limits {
        // Some servers answer to any model's name. The limits for an unlisted name are known only
        // if all listed models have the same limits.
        let first = self.listed.values().next();
        let of_any = first.filter(|first| self.listed.values().all(|other| other == *first));
        let listed = self
            .listed
            .get(model)
            .or(of_any)
            .copied()
            .unwrap_or_default();
        let Limits {
            mut context,
            prompt,
        } = listed.or(self.of_server);
        if self.dialect == Dialect::Ollama {
            // Ollama gives the context only of a loaded model, and the probes have loaded this one.
            let loaded = target
                .ask_optional(&Message::get("/api/ps"), TIMEOUT)
                .await
                .unwrap_or_default();
            let is_it = |entry: &&Value| {
                entry["name"].as_str().is_some_and(|name| {
                    name == model || name.strip_suffix(":latest") == Some(model)
                })
            };
            context = loaded["models"]
                .as_array()
                .and_then(|models| tokens_at(models.iter().find(is_it)?, "/context_length"));
        }
        let context = context.map(|tokens| tokens - self.dialect.context_margin());
        Limits {
            context: target.options.context_tokens.or(context),
            prompt,
        }
    }

    /// A cache that spills to the host is emptied only with `reset_external`. Some versions of vLLM
    /// report a failure for that if they have no such cache.
    async fn path_that_resets_vllm(&self, target: &Target) -> &'static str {
        let path = "/reset_prefix_cache?reset_external=true";
        let answer = target
            .ask_optional(&Message::post(path, "{}"), TIMEOUT)
            .await;
        if answer.is_some_and(|answer| answer["success"] != false) {
            path
        } else {
            "/reset_prefix_cache"
        }
    }

    pub async fn reset_cache(&self, target: &Target) -> Result<()> {
        let (paths, needs): (Vec<String>, _) = match self.dialect {
            Dialect::Vllm | Dialect::Sim => (
                vec![self.path_that_resets_vllm(target).await.into()],
                "it is idle and was started with VLLM_SERVER_DEV_MODE=1",
            ),
            Dialect::Sglang => (vec!["/flush_cache?timeout=5".into()], "it is idle"),
            Dialect::LlamaCpp => {
                let slots =
                    (0..self.slots.max(1)).map(|slot| format!("/slots/{slot}?action=erase"));
                (
                    slots.collect(),
                    "it was started with --slot-save-path and --cache-ram 0",
                )
            }
            other => {
                return Err(Error::input(format!(
                    "{other} has no route that empties its cache. Leave out --reset-cache: a \
                     fresh salt has the same effect"
                )));
            }
        };
        for path in paths {
            // A busy vLLM answers 200 and says in the body that it did nothing.
            if target
                .ask_optional(&Message::post(path, "{}"), TIMEOUT)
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
