//! The replay engine: reissues a trace's requests at the same cost to a server, and measures them.
//!
//! A `Workload` is a trace with a schedule. `Probed::connect` is the pre-flight, which learns a
//! server's templates. Together they give a `Replay`, which can run any number of times.

mod export;
mod plan;
mod preflight;
mod prompt;
mod run;
mod send;
mod telemetry;
mod workload;

use preflight::acceptance::AcceptanceProber;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use export::ExportedRequest;
use plan::Plan;
use preflight::calibrate::Needs;
pub use preflight::dialect::Dialect;
pub use preflight::server::Readiness;
use preflight::server::Server;
use preflight::{calibrate, server, template};
pub use prompt::texts::OwnPrompts;
pub use prompt::texts::eval_set::EvalSet;
pub use run::{Replay, RunOptions};
pub use send::exchange::{Ended, Exchange};
pub use send::live::Live;
pub use send::target::{Message, OWN_KEY, SESSION_HEADER, Target, TargetOptions, VENDOR_KEYS};
pub use telemetry::TelemetryOptions;
pub use workload::Workload;
use workload::{TemplateKey, Templates};

use crate::dispatch::{Demand, Overflow};
use crate::error::{Error, Result};
use crate::net::ClientOptions;
use crate::trace::{Api, Part, ReplayRecord, ReplicaSign, Row, ServerIdentity, Time};

pub async fn readiness(options: TargetOptions) -> Readiness {
    server::readiness(&Target::new(options)).await
}

/// A server that has passed the pre-flight for a workload.
#[derive(Clone)]
pub struct Probed {
    target: Arc<Target>,
    server: Arc<Server>,
    templates: Templates,
    /// What each template was measured for.
    needs: BTreeMap<TemplateKey, Needs>,
}

impl Probed {
    pub async fn connect(options: TargetOptions, workload: &Workload) -> Result<Self> {
        let recorded: BTreeSet<&str> = workload
            .schedule
            .trace
            .rows
            .contents()
            .models
            .iter()
            .map(|model| &**model)
            .collect();
        if let Some(unknown) = options
            .model_map
            .keys()
            .find(|name| !recorded.contains(name.as_str()))
        {
            let known: Vec<_> = recorded.into_iter().collect();
            return Err(Error::input(format!(
                "--model maps a model that the trace lacks: {}",
                crate::error::unknown_name("model", unknown, &known)
            )));
        }
        let target = Target::new(options);
        let server = Server::identify(&target).await?;
        let mut needs: BTreeMap<_, (Needs, BTreeSet<_>)> = BTreeMap::new();
        let add_need = need_adder(workload);
        for (_, row, demand) in workload.schedule.sendable() {
            let model = match target.options.model_for(row.shape.model.as_deref()) {
                Some(model) => model,
                None => server.model_for_unnamed(&target, &recorded)?,
            };
            let key = workload.template_key(&row);
            let (needs, keys) = needs.entry((model.to_string(), key.api)).or_default();
            add_need(needs, &row, demand, key.api);
            keys.insert(key);
        }
        let mut templates = Templates::new();
        for ((model, api), (needs, keys)) in needs {
            let mut template = calibrate::calibrate(&target, &server, &model, api, &needs).await?;
            if api.continues_text() {
                let prober = AcceptanceProber {
                    target: &target,
                    dialect: server.dialect,
                    template: &template,
                };
                let prompts = workload
                    .probe_prompts
                    .as_ref()
                    .or(workload.own_prompts.as_ref());
                template.acceptance = Some(prober.measure(prompts.map(Arc::as_ref), &needs).await);
            }
            let template = Arc::new(template);
            templates.extend(keys.into_iter().map(|key| (key, template.clone())));
        }
        Ok(Self {
            target: Arc::new(target),
            server: Arc::new(server),
            templates,
            needs: needs_of(workload),
        })
    }

    /// The part of a run's record that says which server this is.
    pub fn identity(&self) -> ReplayRecord {
        identity(&self.target, &self.server, &self.templates)
    }

    /// Whether the pre-flight has measured all that another workload uses.
    pub fn covers(&self, workload: &Workload) -> bool {
        needs_of(workload).iter().all(|(key, needs)| {
            self.needs
                .get(key)
                .is_some_and(|measured| measured.covers(needs))
        })
    }

    /// Applies the user's choice to the requests that this server's context cannot hold.
    pub fn fit(&self, workload: &mut Workload, overflow: Overflow) -> Result<()> {
        workload.fit_context(
            &self.templates,
            overflow,
            &self.target.client.url().to_string(),
        )
    }

    /// Sends the load, from now on, through a proxy in front of the server that was probed.
    pub fn reroute(&mut self, connection: ClientOptions) {
        self.target = Arc::new(Target::new(TargetOptions {
            connection,
            ..self.target.options.clone()
        }));
    }

    /// Gives a copy that sends neither `ignore_eos` nor `min_tokens`; `None` if neither is sent
    /// anyway.
    pub fn unforced(&self) -> Option<Self> {
        let is_forced = |template: &Arc<template::Template>| {
            template.api.generates() && (template.fields.ignore_eos || template.fields.min_tokens)
        };
        let templates = self
            .templates
            .iter()
            .map(|(key, template)| (key.clone(), Arc::new(template.unforced())));
        self.templates.values().any(is_forced).then(|| Self {
            templates: templates.collect(),
            ..self.clone()
        })
    }

    pub fn plan(self, workload: Workload) -> Replay {
        Replay::new(
            Plan::new(workload, self.templates, &self.target.options),
            self.target,
            self.server,
        )
    }

    /// Waits until the server has finished what an earlier run left it. False if it stays busy.
    pub async fn await_idle(&self, last_run: LastRun) -> bool {
        let (timeout, blind_wait) = match last_run {
            LastRun::Completed => (Duration::from_secs(5), Duration::from_millis(250)),
            LastRun::Cut => (Duration::from_secs(60), Duration::from_secs(5)),
        };
        let scraper = telemetry::Scraper::new(&self.target.options, self.server.dialect);
        let is_idle = scraper.await_idle(timeout).await;
        // The server's metrics do not say, so a fixed wait must do.
        if is_idle.is_none() {
            tokio::time::sleep(blind_wait).await;
        }
        if let (LastRun::Cut, Some(template)) = (last_run, self.text_template()) {
            let served = preflight::replicas::await_backlog(&self.target, &self.server, template);
            let _ = tokio::time::timeout(timeout, served).await;
        }
        is_idle != Some(false)
    }

    fn text_template(&self) -> Option<&template::Template> {
        let templates = self.templates.values().map(Arc::as_ref);
        let of_text = templates.filter(|template| template.api.continues_text());
        of_text.min_by_key(|template| &template.model)
    }

    /// Whether the trace's models go to as many models of the server, none of which is an adapter.
    pub fn has_a_pool_for_each_model(&self) -> bool {
        let recorded = BTreeSet::from_iter(self.templates.keys().map(|key| &key.model));
        let served = BTreeSet::from_iter(self.templates.values().map(|own| &*own.model));
        served.len() == recorded.len() && served.iter().all(|own| self.server.has_base_model(own))
    }

    /// The server's record with what its metrics say, and a sign that the address leads to several
    /// replicas, if there is one.
    pub async fn layout(&self) -> (ReplayRecord, Option<ReplicaSign>) {
        let mut by_caches = None;
        // This comes first, since Dynamo's metrics name a worker only once it has had a request.
        if let Some(template) = self.text_template() {
            by_caches = preflight::replicas::count(&self.target, &self.server, template).await;
        }
        let mut scraper = telemetry::Scraper::new(&self.target.options, self.server.dialect);
        scraper.read_repeatedly().await;
        let record = ReplayRecord {
            telemetry: scraper.finish(Time::now()),
            ..self.identity()
        };
        let sign = record.sign_of_replicas().or(by_caches);
        (record, sign)
    }

    pub async fn has_other_users(&self) -> bool {
        telemetry::Scraper::new(&self.target.options, self.server.dialect)
            .sees_work()
            .await
    }

    /// Asks the model that the most generating requests go to. For each question: right, wrong or
    /// no answer.
    pub async fn answer(
        &self,
        eval_set: &EvalSet,
        workload: &Workload,
    ) -> Result<Vec<Option<bool>>> {
        let mut requests = BTreeMap::<_, usize>::new();
        for (_, row, _) in workload
            .schedule
            .sendable()
            .filter(|(_, row, _)| row.shape.api.continues_text())
        {
            *requests.entry(workload.template_key(&row)).or_default() += 1;
        }
        let (key, _) = requests
            .iter()
            .max_by_key(|(_, requests)| **requests)
            .ok_or_else(|| {
                Error::input(
                    "the trace has no request that generates text, so no model to ask. Leave out \
                     --quality",
                )
            })?;
        Ok(eval_set.ask(&self.target, &self.templates[key]).await)
    }
}

fn identity(target: &Target, server: &Server, templates: &Templates) -> ReplayRecord {
    let models: BTreeSet<String> = templates
        .values()
        .map(|template| template.model.to_string())
        .collect();
    ReplayRecord {
        target: target.client.url().to_string(),
        server: ServerIdentity {
            dialect: server.dialect.to_string(),
            version: server.version.clone(),
            context_tokens: templates
                .values()
                .filter_map(|template| template.limits.context)
                .min(),
            cache_count: templates
                .values()
                .filter_map(|template| template.cache_count)
                .min(),
            simulated: server.dialect == Dialect::Sim,
            settings: (server.settings.clone().into_iter())
                .chain(server.workers.settings_for(&models))
                .collect(),
        },
        models: models.into_iter().collect(),
        ..ReplayRecord::default()
    }
}

fn needs_of(workload: &Workload) -> BTreeMap<TemplateKey, Needs> {
    let mut needs: BTreeMap<_, Needs> = BTreeMap::new();
    let add_need = need_adder(workload);
    for (_, row, demand) in workload.schedule.sendable() {
        let key = workload.template_key(&row);
        let api = key.api;
        add_need(needs.entry(key).or_default(), &row, demand, api);
    }
    needs
}

/// Gives a function that adds a row's needs, and the roles in the user's own prompts, which no row
/// shows.
fn need_adder(workload: &Workload) -> impl Fn(&mut Needs, &Row, Demand, Api) + use<> {
    let has = |role| {
        workload
            .own_prompts
            .as_ref()
            .is_some_and(|prompts| prompts.has_role(role))
    };
    let system = has(Part::System);
    let turns = has(Part::Assistant);
    move |needs, row, demand, api| {
        needs.add(row, demand, api);
        let needs = &mut needs.prompts;
        needs.tool_results |= row.shape.parts.contains(&Part::ToolResult);
        needs.system |= system && row.shape.api.has_messages();
        needs.turns |= turns && row.shape.api.has_messages();
    }
}

/// How the last run on a server ended.
#[derive(Clone, Copy)]
pub enum LastRun {
    Completed,
    /// The client left some requests, and the server may still be working on them.
    Cut,
}
