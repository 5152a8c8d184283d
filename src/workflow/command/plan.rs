//! `tailgate plan`: sizes a fleet from a model of one replica.

use std::path::PathBuf;
use std::time::Duration;

use super::setup::{FolderOptions, ServerSetup};
use crate::analysis::capacity::{Fleet, Over, Role, Subject};
use crate::analysis::{Criteria, Slo, Verdict};
use crate::dispatch::Load;
use crate::error::{Error, Result};
use crate::fit::{ServerModel, WhatIf};
use crate::net::signal::Flag;
use crate::sim::model::router::Router;
use crate::store;
use crate::workflow::plan::measure::Replica;
use crate::workflow::plan::{PREFLIGHT_REQUESTS, Planner, PoolOptions};
use crate::workflow::results_folder::FolderCommand;
use crate::workflow::traffic::TrafficOptions;
use crate::workflow::{Watcher, sweep};

/// Where the model of a replica comes from.
pub enum ModelOrigin {
    File(PathBuf, WhatIf),
    Probes {
        server: Box<ServerSetup>,
        probe_time: Duration,
    },
}

pub struct PlanCommand {
    pub name: Option<String>,
    pub traffic: TrafficOptions,
    pub model: ModelOrigin,
    pub criteria: Criteria,
    pub fleet: Fleet,
    pub pools: PoolOptions,
    pub out: FolderOptions,
}

impl PlanCommand {
    pub async fn run(self, watcher: &dyn Watcher) -> Result<Verdict> {
        self.criteria
            .refuse_throughput("the trace sets the throughput")?;
        let mut inputs = self.traffic.inputs();
        if let ModelOrigin::File(path, _) = &self.model {
            self.criteria.refuse_unmodelled()?;
            inputs.push(path.clone());
        }
        if !self.criteria.slos.iter().any(Slo::is_modelled) {
            return Err(Error::input(
                "a plan needs an SLO on a latency. Give one, such as --slo 'ttft:p95<500ms'",
            ));
        }
        let source = self.traffic.open(&self.criteria, watcher)?;
        let claim_folder = || self.out.claim(FolderCommand::Plan, Vec::new(), &inputs);

        let load = self.traffic.load.clone();
        let name = self.name.clone().unwrap_or_else(|| self.out.name());
        let router = self
            .pools
            .router
            .of(None, Role::Both)
            .unwrap_or(Router::RoundRobin);
        let planner = Planner {
            subject: Subject {
                predicted: true,
                ..sweep::subject(name, &source, &load, Over::Load, router)
            },
            trace: source.trace().expect("a plan always has a trace"),
            load: load.clone(),
            overflow: self.traffic.overflow,
            pools: self.pools.clone(),
            modelled: self.criteria.with_slos(Slo::is_modelled),
            fleet: self.fleet,
            criteria: &self.criteria,
            watcher,
        };
        let (plan, out, reports) = match &self.model {
            ModelOrigin::File(path, what_if) => {
                let mut model = store::parse_text(path, ServerModel::parse)?;
                model.change(*what_if);
                if self.pools.layout.is_split && model.all().any(|own| !own.measured_on.is_split())
                {
                    return Err(Error::input(format!(
                        "{}: it was not fitted to split pools, so it knows nothing of their \
                         transfer. Plan with --split and a --target of one prefill and one decode \
                         worker",
                        path.display()
                    )));
                }
                let (out, reports) = claim_folder()?;
                (planner.with_model(&model)?, out, reports)
            }
            ModelOrigin::Probes { server, probe_time } => {
                let (out, reports) = claim_folder()?;
                let interrupt = Flag::set_by_signal()?;
                let (runner, started) = server
                    .start(Some(out.path().join("server.log")), watcher, &interrupt)
                    .await?;
                let replica = Replica {
                    runner,
                    options: server.options.clone(),
                    overflow: self.traffic.overflow,
                    workload: source.workload(Load {
                        limit: Some(PREFLIGHT_REQUESTS),
                        ..load
                    })?,
                    probe_time: *probe_time,
                    out: &out,
                    layout: self.pools.layout,
                    runs: Vec::new(),
                    pool: None,
                    fitted: Vec::new(),
                };
                let plan = planner.with_replica(replica).await?;
                server.stop(started, watcher, &interrupt).await;
                (plan, out, reports)
            }
        };
        watcher.say(&format!(
            "The plan is in {}; open plan.html there.",
            out.path().display()
        ));
        reports.deliver_into(out.begin()?, &plan, watcher)?;
        Ok(plan.configuration.verdict)
    }
}
