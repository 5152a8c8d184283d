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
mod run;
mod schedule;
mod send_loop;
mod server;
mod shard;
mod target;
mod telemetry;
mod template;
mod texts;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use brakes::Brakes;
pub use demand::Overflow;
pub use dialect::Dialect;
pub use live::Live;
pub use plan::Workload;
pub use run::{Replay, RunOptions};
pub use schedule::{Load, Pace};
pub use shard::Shard;
pub use target::TargetOptions;
pub use telemetry::TelemetryOptions;
pub use texts::OwnPrompts;
pub use texts::quiz::Quiz;

use crate::error::{Error, Result};
use crate::net::ClientOptions;
use calibrate::Needs;
use plan::{Plan, TemplateKey, Templates};
use server::Server;
use target::Target;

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
        Ok(Self { target: Arc::new(target), server: Arc::new(server), templates, needs: needs_of(workload) })
    }

    /// Whether the pre-flight has measured all that another workload uses.
    pub fn covers(&self, workload: &Workload) -> bool {
        needs_of(workload).iter().all(|(key, needs)| self.needs.get(key) == Some(needs))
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
        Replay::new(Plan::new(workload, self.templates), self.target, self.server)
    }

    /// Waits until the server has finished what an earlier run left it. False if it stays busy.
    pub async fn await_idle(&self, requests_were_cut: bool) -> bool {
        let scraper = telemetry::Scraper::new(&self.target.options, self.server.dialect);
        let said = scraper.await_idle(Duration::from_secs(if requests_were_cut { 60 } else { 5 })).await;
        if said.is_none() {
            tokio::time::sleep(Duration::from_millis(if requests_were_cut { 5000 } else { 250 })).await;
        }
        said != Some(false)
    }

    /// Asks the model that the most generating requests go to. For each question: right, wrong or no answer.
    pub async fn answer(&self, quiz: &Quiz, workload: &Workload) -> Result<Vec<Option<bool>>> {
        let mut requests = BTreeMap::<_, usize>::new();
        for (_, row, _) in workload.sendable().filter(|(_, row, _)| row.api.generates()) {
            *requests.entry(workload.template_key(row)).or_default() += 1;
        }
        let (key, _) = requests.iter().max_by_key(|(_, requests)| **requests).ok_or_else(|| {
            Error::input(
                "the trace has no request that generates text, so no model to ask. Leave out --quality",
            )
        })?;
        Ok(quiz.ask(&self.target, &self.templates[key]).await)
    }
}

fn needs_of(workload: &Workload) -> BTreeMap<TemplateKey, Needs> {
    let mut needs: BTreeMap<_, Needs> = BTreeMap::new();
    workload.sendable().for_each(|(_, row, _)| needs.entry(workload.template_key(row)).or_default().add(row));
    needs
}
