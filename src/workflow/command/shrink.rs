//! `tailgate shrink`: cuts a failed check down, and writes what a bug report needs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::setup::ServerSetup;
use crate::analysis::{BySide, Criteria, Side};
use crate::dispatch::{Load, Overflow};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::render::Reproduction;
use crate::replay::{ExportedRequest, Workload};
use crate::store::{Existing, OutputFolder};
use crate::table::export::{self, Format};
use crate::units::{micros, span};
use crate::wire::words;
use crate::workflow::runner::{RealServer, Runner, refuse_other_users};
use crate::workflow::shrink::case::Case;
use crate::workflow::shrink::failure::Failure;
use crate::workflow::shrink::search::{Shrunk, shrink};
use crate::workflow::shrink::trial::{Trials, workloads};
use crate::workflow::{Watcher, results_folder};

/// The share of the budget after which no smaller case is tried, and the share after which nothing
/// is sent.
const SEARCH: f64 = 0.8;
const SENDING: f64 = 0.95;
const FILES: [&str; 3] = ["trace.parquet", "issue.md", "repro.py"];

pub struct ShrinkCommand {
    pub check: PathBuf,
    pub servers: BySide<ServerSetup>,
    /// What the candidate may have been called in a check of several.
    pub candidate_names: Vec<String>,
    pub out: PathBuf,
    pub existing: Existing,
    pub budget: Duration,
    pub criteria: Criteria,
}

#[derive(PartialEq, Serialize)]
struct ScriptRequests {
    history: Vec<ExportedRequest>,
    measured: Vec<ExportedRequest>,
}

impl ShrinkCommand {
    pub async fn run(mut self, watcher: &dyn Watcher) -> Result<()> {
        let began = Instant::now();
        let failure = Failure::read(&self.check, &self.candidate_names)?;
        let all = Case {
            history: Vec::new(),
            requests: failure
                .starts
                .iter()
                .flat_map(Case::rows)
                .cloned()
                .collect(),
        };
        let all = Workload::new(Arc::new(all.at_once().table(0)), Load::default())?;
        let baseline = &mut self.servers.baseline.target;
        if baseline.model.is_none() && baseline.model_map.is_empty() {
            let asked = &all.schedule.trace.rows.contents().models;
            baseline.model_map = failure.baseline_models.clone();
            baseline
                .model_map
                .retain(|own, other| own != other && asked.contains(own.as_str()));
        }
        let BySide {
            baseline,
            candidate,
        } = &self.servers;
        if baseline.target.reaches_same_server(&candidate.target)
            && (baseline.host.is_some() && candidate.host.is_some())
        {
            return Err(Error::input(
                "a search needs both servers at once, and these have one address. Start them on \
                 two \
                 ports",
            ));
        }
        results_folder::refuse_if_claimed(&self.out)?;
        let out = OutputFolder::claim(&self.out, self.existing)?;

        let interrupt = Flag::set_by_signal()?;
        let (baseline, baseline_process) = baseline.start(None, watcher, &interrupt).await?;
        let (candidate, candidate_process) = candidate.start(None, watcher, &interrupt).await?;
        interrupt.set_at(began + self.budget.mul_f64(SENDING));
        let mut trials = Trials {
            servers: BySide {
                baseline,
                candidate,
            },
            options: self.servers.candidate.options.clone(),
            test: failure.test,
            search_ends: began + self.budget.mul_f64(SEARCH),
            watcher,
            shown: Vec::new(),
            history_time: Duration::ZERO,
            records: BySide::default(),
        };
        let searched = async {
            for side in Side::BOTH {
                self.prepare(&mut trials.servers[side], &all, side).await?;
            }
            out.remove_earlier(|name| FILES.contains(&name), &[])?;
            let metric = failure.test.metric.label();
            watcher.say(&format!(
                "Looking for the fewest requests that show the loss in {metric}."
            ));
            shrink(failure.starts, &mut trials).await
        };
        let searched = searched.await;
        self.servers
            .baseline
            .stop(baseline_process, watcher, &interrupt)
            .await;
        self.servers
            .candidate
            .stop(candidate_process, watcher, &interrupt)
            .await;
        match searched {
            Ok(Some(shrunk)) => {
                let extra_fields = self
                    .servers
                    .candidate
                    .target
                    .extra_body
                    .keys()
                    .cloned()
                    .collect();
                write(&shrunk, &trials, extra_fields, &out)
            }
            Ok(None) => Err(Error::runtime(
                "the loss does not show again on these servers, so nothing was written. Give the \
                 servers, and any --model, --header or --extra-body, as the check had them",
            )),
            Err(Error::Interrupted) if began.elapsed() >= self.budget.mul_f64(SEARCH) => {
                Err(Error::runtime(format!(
                    "the loss did not show again within the budget of {}, so nothing was \
                     written. Give a \
                 larger --budget",
                    span(self.budget.as_secs_f64())
                )))
            }
            Err(error) => Err(error),
        }
    }

    async fn prepare(&self, server: &mut RealServer<'_>, all: &Workload, side: Side) -> Result<()> {
        server.probe(all).await?;
        server.fit(&mut all.clone(), Overflow::Stop)?;
        refuse_other_users(server, &self.criteria).await?;
        let short = crate::workflow::check::workloads::with_output_of_at_most(all, 8);
        server
            .warm_up(&short, &format!("{side} warm-up"))
            .await
            .map(drop)
    }
}

fn write(
    Shrunk { case, is_smallest }: &Shrunk,
    trials: &Trials,
    extra_fields: Vec<String>,
    out: &OutputFolder,
) -> Result<()> {
    let workloads = workloads(case)?;
    let mut sides = Vec::from_iter(Side::BOTH.map(|side| {
        let server = &trials.servers[side];
        ScriptRequests {
            history: (workloads.cache_warming.iter())
                .flat_map(|history| server.export(history))
                .collect(),
            measured: server.export(&workloads.latency),
        }
    }));
    sides.dedup();
    let shown = trials.shown.iter().rfind(|(other, _)| other == case);
    // A replay of the trace must give the history time to end.
    let history_us = if case.history.is_empty() {
        0
    } else {
        1_000_000 + 2 * micros(trials.history_time)
    };
    let reproduction = Reproduction {
        trace: case.anonymous().table(history_us),
        history: case.history.len(),
        test: trials.test,
        figures: shown.expect("the case has shown the loss").1,
        servers: trials.records.clone(),
        extra_fields,
        is_smallest: *is_smallest,
    };
    let [trace, issue, script] = FILES.map(|name| out.file(name));
    trace.write(|file| export::write(&reproduction.trace, Format::Parquet, file))?;
    issue.write_text(&reproduction.issue())?;
    let vocabulary = Vec::from_iter((0..words::COUNT as u64).map(words::word));
    script.write_text(&reproduction.script(&sides, &vocabulary))?;
    trials
        .watcher
        .show(&reproduction.document(&out.path().display().to_string()));
    Ok(())
}
