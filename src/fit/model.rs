//! The file that `fit` writes: a server's costs and limits, how well they held, and what they were
//! measured on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::ReadError;
use crate::sim::model::costs::Costs;
use crate::sim::model::fleet::ModelledFleet;
use crate::sim::{QueueOrder, Settings, Speculation};
use crate::trace::{Name, ReplicaSign};

pub const MODEL_VERSION: u32 = 2;
/// Plans from fits up to about 30% have held on real fleets, and those from 49% on have not.
const MOST_FIT_ERROR: f64 = 0.4;
/// A cached share that is further off than this points at the cache.
const MOST_CACHE_ERROR: f64 = 0.15;
/// A measured cached share also points at the cache if it is this far above the model's, and
/// `MORE_HITS_FACTOR` times as high.
const MORE_HITS_SHARE: f64 = 0.05;
/// See `MORE_HITS_SHARE`. The factor keeps a small error in a high share from counting.
const MORE_HITS_FACTOR: f64 = 1.5;
pub const MOST_RANKS: u32 = 512;
const REMEDY: &str = "Make it again with `tailgate fit`";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerModel {
    pub model_version: u32,
    /// The server's dialect, version and models, and the runs' labels.
    pub server: BTreeMap<String, String>,
    pub costs: Costs,
    pub limits: Limits,
    #[serde(default)]
    pub scheduler: Scheduler,
    /// What stood behind the address. The costs and the limits are those of one of its ranks.
    #[serde(default)]
    pub measured_on: ModelledFleet,
    /// The limits that are as the server published them. The others were inferred.
    pub published: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context_tokens: Option<u32>,
    /// Set if the runs seem to be of several replicas behind one address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub several_replicas: Option<ReplicaSign>,
    /// Set if the server speculates. The costs are then those of its steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_per_step: Option<Speculation>,
    pub held_out_error: HeldOutError,
    /// Null in a model that was stored without it.
    #[serde(default)]
    pub own_error: Option<OwnError>,
    pub seen: Seen,
    #[serde(default)]
    pub runs: Vec<FittedRun>,
    /// In the file of a fleet that serves several models: the others, by the trace's names for them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub other_models: BTreeMap<Name, ServerModel>,
    /// The trace's name for this one, if that trace had several. It then answers for no other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scheduler {
    pub ranks: u32,
    pub ranks_in_step: bool,
    #[serde(default)]
    pub ranks_by_load: bool,
    pub prefills_first: bool,
    /// Null if no run had a queue with several priorities.
    pub queue_order: Option<QueueOrder>,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self {
            ranks: 1,
            ranks_in_step: false,
            ranks_by_load: false,
            prefills_first: false,
            queue_order: None,
        }
    }
}

/// A run, or a part of a recording, beside what the finished model makes of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FittedRun {
    pub name: String,
    pub requests: usize,
    /// The median of the requests that ran at once on a rank.
    pub running: u32,
    /// Each has the measured p95, and then the model's.
    pub ttft_ms: Option<[f64; 2]>,
    pub tpot_ms: Option<[f64; 2]>,
    pub stall_ms: Option<[f64; 2]>,
}

/// Null is a limit that no run met.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub max_running: Option<u32>,
    pub batch_tokens: u32,
    pub kv_tokens: Option<u64>,
    /// Zero is no prefix cache.
    pub prefix_cache_tokens: Option<u64>,
    /// The least that explains the runs' hits. Zero is no cache in the host's memory.
    #[serde(default)]
    pub host_cache_tokens: u64,
    pub block_tokens: u32,
}

/// Relative errors of the median and the p95, on requests whose measurements the search did not
/// see.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HeldOutError {
    pub requests: usize,
    /// Without streaming it is that of the whole reply.
    pub ttft: f64,
    pub tpot: Option<f64>,
    #[serde(default)]
    pub stall: Option<f64>,
    /// In shares of all prompt tokens.
    pub cached_share: Option<f64>,
}

/// How far the finished model is from all the requests that it was fitted to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OwnError {
    /// In TTFT or in TPOT, whichever is more.
    pub times: f64,
    /// A run had cache hits that only a clearly larger cache than the model's could give.
    pub has_more_hits: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub runs: usize,
    pub requests: usize,
    /// The least and the most.
    pub prompt_tokens: [u32; 2],
    pub output_tokens: [u32; 2],
    pub running_requests: [u32; 2],
    pub most_tokens_in_use: u32,
    pub shared_prefixes: bool,
    /// Some requests had media, a grammar, an adapter or costly options, so the costs include theirs.
    #[serde(default)]
    pub extra_costs: bool,
    /// Some recording did not say which replica served it.
    #[serde(default)]
    pub unnamed_replica: bool,
    /// Some run showed that the prefix caches forget.
    #[serde(default)]
    pub end_of_cache: bool,
    /// The limits under which the runs were made. Other `limits` than these are a guess.
    #[serde(default)]
    pub limits: Option<Limits>,
}

impl Limits {
    pub fn of(settings: &Settings) -> Self {
        Self {
            max_running: u32::try_from(settings.slots).ok(),
            batch_tokens: settings.batch_tokens,
            kv_tokens: settings.kv_tokens,
            prefix_cache_tokens: (settings.cache_tokens < u64::MAX)
                .then_some(settings.cache_tokens),
            host_cache_tokens: settings.host_cache_tokens,
            block_tokens: settings.block_tokens,
        }
    }
}

impl ServerModel {
    pub fn parse(text: &str, _: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            model_version: u32,
        }
        let damaged = |error: serde_json::Error| {
            format!(
                "line {}: this is no whole model of a server. {REMEDY}",
                error.line()
            )
        };
        let version = serde_json::from_str::<Version>(text)
            .map_err(damaged)?
            .model_version;
        if version > MODEL_VERSION {
            return Err(ReadError::NewerFormat {
                found: version.to_string(),
                known: MODEL_VERSION,
            }
            .to_string());
        }
        let model: Self = serde_json::from_str(text).map_err(damaged)?;
        if let Some(field) = model.all().find_map(Self::impossible_field) {
            return Err(format!(
                "`{field}` has a value that no server can have. {REMEDY}"
            ));
        }
        Ok(model)
    }

    /// This model, and the others of its file.
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.other_models.values())
    }

    /// One file's worth of models. Each comes with the trace's name for it, if the trace had several.
    pub fn joined(models: Vec<(Option<Name>, Self)>) -> Option<Self> {
        let mut models = models.into_iter();
        let (name, mut first) = models.next()?;
        first.other_models = models
            .filter_map(|(name, model)| Some((name?, model)))
            .collect();
        first.name = name;
        Some(first)
    }

    /// In a file of several models, the one that a trace calls `name`.
    pub fn named(&self, name: &str) -> Option<&Self> {
        let own = Some(self).filter(|_| self.name.as_deref() == Some(name));
        own.or(self.other_models.get(name))
    }

    fn impossible_field(&self) -> Option<String> {
        let Self {
            costs,
            limits,
            held_out_error: error,
            seen,
            ..
        } = self;
        let fields = serde_json::to_value(costs).expect("costs are numbers");
        let mut fields = fields.as_object().into_iter().flatten();
        let out_of_range = fields.find(|(_, value)| {
            value
                .as_f64()
                .is_none_or(|value| !(0.0..=1e7).contains(&value))
        });
        let others = [
            ("step_ms", costs.step_ms > 0.0),
            (
                "tokens_per_step",
                self.tokens_per_step.is_none_or(|tokens| {
                    tokens.on_natural_text.min(tokens.on_made_up_words) >= 1.0
                }),
            ),
            ("overlap", costs.overlap <= 1.0),
            ("wander", costs.wander < 1.0),
            ("max_running", limits.max_running != Some(0)),
            ("batch_tokens", limits.batch_tokens > 0),
            ("kv_tokens", limits.kv_tokens != Some(0)),
            ("block_tokens", limits.block_tokens > 0),
            ("ranks", (1..=MOST_RANKS).contains(&self.scheduler.ranks)),
            ("measured_on", self.measured_on.replicas > 0),
            (
                "held_out_error",
                [Some(error.ttft), error.tpot]
                    .into_iter()
                    .flatten()
                    .all(|error| (0.0..1e3).contains(&error)),
            ),
            (
                "seen",
                seen.prompt_tokens[1]
                    .min(seen.running_requests[1])
                    .min(seen.most_tokens_in_use)
                    > 0,
            ),
        ];
        out_of_range.map(|(name, _)| name.clone()).or(others
            .iter()
            .find(|(_, holds)| !holds)
            .map(|(name, _)| (*name).into()))
    }

    /// Few replies end within the windows that are held out, so their TPOT counts only where
    /// nothing better is known.
    pub fn fit_error(&self) -> f64 {
        let on_all_requests = self
            .own_error
            .map(|error| error.times)
            .or(self.held_out_error.tpot);
        self.held_out_error.ttft.max(on_all_requests.unwrap_or(0.0))
    }

    pub fn explains_its_runs(&self) -> bool {
        self.fit_error() <= MOST_FIT_ERROR
            && !self.own_error.is_some_and(|error| error.has_more_hits)
    }

    /// The held-out error includes the hits on a chat template, so it counts only where nothing
    /// better is known.
    pub fn misses_cache_hits(&self) -> bool {
        self.own_error.map_or(
            self.held_out_error.cached_share > Some(MOST_CACHE_ERROR),
            |error| error.has_more_hits,
        )
    }

    /// A client that sends priorities is taken to have a server that honours them, unless a run has
    /// shown otherwise.
    pub fn queue_order(&self) -> QueueOrder {
        let dialect = self.server.get("dialect").map(String::as_str);
        self.scheduler.queue_order.unwrap_or(match dialect {
            Some("sglang") => QueueOrder::HigherFirst,
            _ => QueueOrder::LowerFirst,
        })
    }

    pub fn settings(&self) -> Settings {
        self.in_place_of(Settings::exact())
    }

    /// Keeps what a model says nothing about, such as the faults.
    pub fn in_place_of(&self, defaults: Settings) -> Settings {
        let Limits {
            max_running,
            batch_tokens,
            kv_tokens,
            prefix_cache_tokens,
            host_cache_tokens,
            block_tokens,
        } = self.limits;
        Settings {
            costs: self.costs,
            slots: max_running.map_or(usize::MAX, |slots| slots as usize),
            batch_tokens,
            kv_tokens,
            // A cache whose end no run met must still end before this machine's memory does.
            cache_tokens: prefix_cache_tokens.unwrap_or(Settings::default().cache_tokens),
            block_tokens,
            host_cache_tokens,
            ranks: self.scheduler.ranks,
            ranks_in_step: self.scheduler.ranks_in_step,
            ranks_by_load: self.scheduler.ranks_by_load,
            prefills_first: self.scheduler.prefills_first,
            queue_order: self.queue_order(),
            noise: 0.0,
            speculation: self.tokens_per_step,
            ..defaults
        }
    }
}

/// Whether a server had clearly more cache hits than its model, given both cached shares of the
/// same requests.
pub fn has_more_hits(measured: f64, modelled: f64) -> bool {
    let excess = measured - modelled;
    excess > MOST_CACHE_ERROR || excess > MORE_HITS_SHARE && measured > MORE_HITS_FACTOR * modelled
}
