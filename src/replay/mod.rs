//! The replay engine: reissues a trace's requests at the same cost to a server, and measures them.
//!
//! A `Workload` is a trace with a schedule. `Probed::connect` is the pre-flight, which learns a server's
//! templates. Together they give a `Replay`, which can run any number of times.

mod brakes;
mod builder;
mod calibrate;
mod demand;
mod dialect;
mod exchange;
mod history;
mod image;
mod layout;
mod lengths;
mod live;
mod plan;
mod prompt;
mod schedule;
mod send_loop;
mod server;
mod target;
mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use brakes::Brakes;
pub use demand::Overflow;
pub use dialect::Dialect;
pub use live::Live;
pub use plan::Workload;
pub use schedule::{Load, Pace};
pub use target::TargetOptions;

use crate::error::{Error, Result};
use crate::net::ClientOptions;
use crate::net::signal::Flag;
use crate::trace::{Manifest, ReplayRecord, ServerIdentity, Table, Time};
use crate::units;
use calibrate::Needs;
use plan::{Plan, Templates};
use send_loop::{Context, End};
use server::Server;
use target::Target;

#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub brakes: Brakes,
    /// A salt to keep. Without one, each run draws its own and so starts from a cold cache.
    pub salt: Option<String>,
    pub reset_cache: bool,
    pub labels: BTreeMap<String, String>,
}

/// A server that has passed the pre-flight for a workload.
#[derive(Clone)]
pub struct Probed {
    target: Arc<Target>,
    server: Arc<Server>,
    templates: Templates,
}

impl Probed {
    pub async fn connect(options: TargetOptions, workload: &Workload) -> Result<Self> {
        let recorded: BTreeSet<&str> =
            workload.trace.rows.iter().filter_map(|row| row.model.as_deref()).collect();
        if let Some(unknown) = options.model_map.keys().find(|name| !recorded.contains(name.as_str())) {
            let known: Vec<_> = recorded.into_iter().collect();
            return Err(Error::input(format!(
                "--model maps a model that the trace lacks: {}",
                crate::error::unknown_name("model", unknown, &known)
            )));
        }
        let target = Target::new(options);
        let server = Server::identify(&target).await?;
        let mut needs: BTreeMap<_, (Needs, BTreeSet<_>)> = BTreeMap::new();
        for (_, row, _) in workload.sendable() {
            let model =
                target.options.model_for(row.model.as_deref()).or(server.models.first().map(String::as_str));
            let model = model.ok_or_else(|| {
                Error::input(format!(
                    "the trace names no model and {} lists none. Give one with --model",
                    target.client.url()
                ))
            })?;
            let key = workload.template_key(row);
            let (needs, keys) = needs.entry((model, key.1)).or_default();
            needs.add(row);
            keys.insert(key);
        }
        let mut templates = Templates::new();
        for ((model, api), (needs, keys)) in needs {
            let template = Arc::new(calibrate::calibrate(&target, &server, model, api, &needs).await?);
            templates.extend(keys.into_iter().map(|key| (key, template.clone())));
        }
        Ok(Self { target: Arc::new(target), server: Arc::new(server), templates })
    }

    /// Applies the user's choice to the requests that this server's context cannot hold.
    pub fn fit(&self, workload: &mut Workload, overflow: Overflow) -> Result<()> {
        workload.fit_context(&self.templates, overflow, &self.target.client.url().to_string())
    }

    /// Sends the load, from now on, through a proxy in front of the server that was probed.
    pub fn reroute(&mut self, connection: ClientOptions) {
        self.target = Arc::new(Target::new(TargetOptions { connection, ..self.target.options.clone() }));
    }

    pub fn plan(self, workload: Workload) -> Replay {
        Replay {
            plan: Arc::new(Plan::new(workload, self.templates)),
            target: self.target,
            server: self.server,
        }
    }
}

pub struct Replay {
    plan: Arc<Plan>,
    target: Arc<Target>,
    server: Arc<Server>,
}

impl Replay {
    /// What the pre-flight found, a line for each model and API.
    pub fn findings(&self) -> Vec<String> {
        let describe = |template: &Arc<template::Template>| {
            let overhead = if template.calibrated {
                format!("template adds {} tokens", template.base)
            } else {
                "no token counts".into()
            };
            let context = template.context.map_or("context unknown (--context)".into(), |tokens| {
                format!("context {}", units::count(tokens))
            });
            let length = if template.forces_length {
                "exact output lengths"
            } else {
                "output lengths cannot be forced"
            };
            format!("{} ({}): {overhead}, {context}, {length}", template.model, template.api)
        };
        self.plan.templates.values().map(describe).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The part of the manifest that is known before the run.
    pub fn record(&self) -> ReplayRecord {
        let (workload, templates) = (&self.plan.workload, self.plan.templates.values());
        ReplayRecord {
            trace: workload.trace.origin.clone(),
            trace_checksum: workload.trace.checksum.clone(),
            target: self.target.client.url().to_string(),
            server: ServerIdentity {
                dialect: self.server.dialect.to_string(),
                version: self.server.version.clone(),
                context_tokens: templates.clone().filter_map(|template| template.context).min(),
                simulated: self.server.dialect == Dialect::Sim,
            },
            models: templates
                .map(|template| template.model.to_string())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            client_host: gethostname::gethostname().to_string_lossy().into(),
            not_reproduced: self.plan.departures(),
            ..ReplayRecord::default()
        }
    }

    pub async fn run(&self, options: &RunOptions, live: Arc<Live>, interrupt: Flag) -> Result<Table> {
        if options.reset_cache {
            self.server.reset_cache(&self.target).await?;
        }
        let salt = options.salt.clone().unwrap_or_else(|| format!("{:016x}", rand::random::<u64>()));
        let prompts = prompt::Prompts::new(&salt, self.target.options.extra_body.clone());
        let (plan, target, runtime) =
            (self.plan.clone(), self.target.clone(), tokio::runtime::Handle::current());
        let context = Context {
            plan,
            target,
            dialect: self.server.dialect,
            brakes: options.brakes,
            live,
            interrupt,
            runtime,
        };
        let started = Time::now();
        let (rows, end) = tokio::task::spawn_blocking(move || send_loop::run(context, prompts))
            .await
            .map_err(Error::runtime)?;
        let cache_state = match (options.reset_cache, &options.salt) {
            (true, _) => "server_reset",
            (false, Some(_)) => "kept_salt",
            (false, None) => "fresh_salt",
        };
        let record = ReplayRecord {
            flags: self.flags(&options.brakes),
            salt,
            cache_state: cache_state.into(),
            labels: options.labels.clone(),
            started: units::timestamp(started.0),
            planned: if end == End::Duration { rows.len() } else { self.plan.workload.entries.len() } as u64,
            ended: match end {
                End::Finished => "finished".into(),
                End::Duration => "duration".into(),
                End::Stopped(reason) => reason.to_string(),
            },
            ..self.record()
        };
        let source = &self.plan.workload.trace.manifest;
        Ok(Table::new(
            rows,
            Manifest {
                replay: Some(record),
                key_fingerprint: source.key_fingerprint.clone(),
                sample: source.sample,
                ..Manifest::made_by("replay")
            },
        ))
    }

    /// The flags that would repeat the run. Headers are left out, and of body fields only the names stay.
    fn flags(&self, brakes: &Brakes) -> BTreeMap<String, String> {
        let (Workload { load, api, .. }, target) = (&self.plan.workload, &self.target.options);
        let seconds = |duration: std::time::Duration| format!("{}s", duration.as_secs_f64());
        let flags = [
            match load.pace {
                Pace::Speed(speed) => ("speed", Some(speed.to_string())),
                Pace::Rate(rate) => ("rate", Some(rate.to_string())),
                Pace::Concurrency(slots) => ("concurrency", Some(slots.to_string())),
            },
            ("load", Some(load.factor.to_string())),
            ("max-gap", load.max_gap.map(seconds)),
            ("limit", load.limit.map(|limit| limit.to_string())),
            ("duration", load.duration.map(seconds)),
            ("warmup", Some(load.warmup).filter(|warmup| !warmup.is_zero()).map(seconds)),
            ("ignore-dependencies", load.ignore_dependencies.then(String::new)),
            ("api", api.map(|api| api.to_string())),
            ("on-overflow", self.plan.workload.overflow_applied.map(|choice| choice.to_string())),
            ("timeout", Some(seconds(target.timeout))),
            ("http2", (target.connection.version == crate::net::HttpVersion::Http2).then(String::new)),
            (
                "extra-body",
                (!target.extra_body.is_empty()).then(|| {
                    format!("<{}>", target.extra_body.keys().cloned().collect::<Vec<_>>().join(","))
                }),
            ),
            ("max-in-flight", Some(brakes.max_in_flight.to_string())),
            ("max-errors", brakes.max_errors.map(|errors| errors.to_string())),
            ("max-error-rate", brakes.max_error_rate.map(|rate| format!("{}%", rate * 100.0))),
        ];
        flags.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}
