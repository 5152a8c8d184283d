//! The real server of a plan, and the run on it that confirms a model.

use std::time::Duration;

use super::probes::Target;

use crate::analysis::capacity::Confirmation;
use crate::analysis::{self, Criteria, Measured, Metric, SloResult};
use crate::dispatch::{Overflow, Schedule};
use crate::error::{Error, Result};
use crate::fit::{Layout, ServerModel, has_more_hits};
use crate::replay::{LastRun, RunOptions, Workload};

use crate::trace::{Name, ReplicaSign, Row, Table, classes};
use crate::workflow::predict::Predictor;
use crate::workflow::results_folder::ResultsFolder;
use crate::workflow::runner::{Runner, refuse_other_users};

/// A class's tail is compared with the model only if the class has this many requests.
const FEWEST_TO_CONFIRM: usize = 20;
/// An SLO on a p90 or above allows a smaller share of misses than this.
const MOST_MISSES_OF_A_TAIL: f64 = 0.11;

pub struct Replica<'a, R> {
    pub runner: R,
    pub options: RunOptions,
    pub overflow: Overflow,
    /// The workload says how requests are worded.
    pub workload: Workload,
    pub probe_time: Duration,
    pub out: &'a ResultsFolder,
    pub layout: Layout,
    /// The names of the runs so far, without their numbers.
    pub runs: Vec<&'static str>,
    /// The model whose pool is being planned, if the trace has several.
    pub pool: Option<Name>,
    /// The latest model of each pool so far.
    pub fitted: Vec<(Option<Name>, ServerModel)>,
}

impl<R: Runner> Replica<'_, R> {
    pub(super) async fn prepare(&mut self, schedule: Schedule) -> Result<Workload> {
        let mut workload = Workload {
            schedule,
            ..self.workload.clone()
        };
        self.runner.probe(&workload).await?;
        self.runner.fit(&mut workload, self.overflow)?;
        Ok(workload)
    }

    pub(super) async fn run(&mut self, workload: Workload, kind: &'static str) -> Result<Table> {
        self.runs.push(kind);
        let name = &format!(
            "{kind} {}",
            self.runs.iter().filter(|own| **own == kind).count()
        );
        let file = self
            .out
            .run_file(&format!("{}.parquet", name.replace(' ', "-")))?;
        let last_run = if workload.schedule.load.cuts_at_its_end {
            LastRun::Cut
        } else {
            LastRun::Completed
        };
        self.runner.plan(workload);
        let mut run = self.runner.run(&self.options, name, Some(&file)).await?;
        file.store(&mut run)?;
        if run.manifest.was_cut_short() {
            return Err(Error::Interrupted);
        }
        if let Some(gone) = analysis::server_gone(&Measured::of(&run)) {
            return Err(Error::runtime(format!(
                "{name}: {}. See its log",
                gone.detail
            )));
        }
        self.runner.await_idle(last_run).await?;
        Ok(run)
    }

    /// Checks the server without sending load. Gives what stands behind the address, and a sign of
    /// further replicas, if there is one.
    pub async fn preflight(
        &mut self,
        criteria: &Criteria,
        given: Layout,
    ) -> Result<(Target, Option<ReplicaSign>)> {
        self.runner.probe(&self.workload).await?;
        refuse_other_users(&self.runner, criteria).await?;
        let (record, sign) = self.runner.layout().await?;
        let (fleet, ranks) = given.of_target(&[&record]);
        self.layout = Layout {
            is_split: fleet.is_split(),
            ranks: Some(ranks),
        };
        let target = Target {
            engines: ranks * fleet.replicas,
            is_split: fleet.is_split(),
        };
        let caches = ranks * fleet.replicas.max(fleet.prefill_replicas);
        Ok((target, sign.filter(|sign| !sign.is_explained_by(caches))))
    }

    /// Sends `share`, which is one replica's share of a fleet's traffic. Returns the run, and the
    /// schedule as it was sent.
    pub async fn confirm(&mut self, share: Schedule) -> Result<(Table, Schedule)> {
        let workload = self.prepare(share).await?;
        let sent = workload.schedule.clone();
        Ok((self.run(workload, "confirmation").await?, sent))
    }
}

fn without_speculation(mut row: Row) -> Row {
    (row.served.steps, row.run.planned_steps, row.run.probe_steps) = (None, None, None);
    row
}

/// Each class's tail in a real run beside the model's for the same schedule, and whether the real
/// run had clearly more cache hits. `of_fleet` is what the model says of the whole fleet.
pub fn compare(
    model: &ServerModel,
    run: &Table,
    sent: &Schedule,
    replicas: u32,
    of_fleet: &[SloResult],
) -> Result<(Vec<Confirmation>, bool)> {
    // The run was of made-up words, so both it and the model are taken at their acceptance.
    let mut model = model.clone();
    let mut sent = sent.clone();
    if let Some(speculation) = &mut model.tokens_per_step {
        speculation.on_natural_text = speculation.on_made_up_words;
        let rows = sent.trace.rows.iter().map(without_speculation).collect();
        sent.trace = sent.trace.with_rows(rows).into();
    }
    let run = &run.with_rows(run.rows.iter().map(without_speculation).collect());
    let (model, sent) = (&model, &sent);
    let predictor = Predictor {
        model,
        schedule: sent,
        fleet: model.measured_on,
    };
    let predicted = predictor.evidence(&Criteria::default()).0.decide();
    let predictions = predicted.predictions.unwrap_or_default();
    let measured = analysis::report(&Measured::of(run), &Criteria::default())?;
    let tails = predictions
        .into_iter()
        .filter(|prediction| prediction.quantile == 0.95 && prediction.metric != Metric::Task);
    let beside = tails.filter_map(|prediction| {
        let class = measured.runs[0]
            .classes
            .iter()
            .find(|class| class.class == prediction.class)?;
        let spread = class
            .latency_ms
            .get(&prediction.metric)
            .filter(|spread| spread.count >= FEWEST_TO_CONFIRM)?;
        let results = of_fleet.iter().filter(|result| {
            result.slo.metric() == Some(prediction.metric) && result.slo.covers(&prediction.class)
        });

        // An error in a p95 says little about a median.
        let of_own_tail = results.clone().filter(|result| {
            let is_own = result.slo.pooled_as().is_some()
                || classes::includes(&result.class, &prediction.class);
            is_own && result.slo.allowed_misses() < Some(MOST_MISSES_OF_A_TAIL)
        });
        let fleet_strain = of_own_tail.map(SloResult::strain).fold(0.0, f64::max);
        Some(Confirmation {
            limit_ms: results
                .filter_map(|result| result.slo.limit_ms())
                .reduce(f64::min),
            fleet_strain,
            run: run.origin.clone(),
            replicas,
            class: prediction.class,
            metric: prediction.metric,
            quantile: prediction.quantile,
            measured_ms: spread.p95,
            predicted_ms: prediction.ms,
            interval_ms: prediction.interval_ms,
        })
    });
    // Cache hits beyond what the prompts share come from the chat template, so they are not
    // counted.
    let (real, modelled) = (&measured.runs[0], &predicted.runs[0]);
    let real_share = real
        .total
        .cached_share
        .zip(real.ideal_prefix_reuse)
        .map(|(cached, most)| cached.min(most));
    let hits_more = match (real_share, modelled.total.cached_share) {
        (Some(real), Some(modelled)) => {
            model.limits.prefix_cache_tokens.is_none() && has_more_hits(real, modelled)
        }
        _ => false,
    };
    Ok((beside.collect(), hits_more))
}
