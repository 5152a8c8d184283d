//! The real runs of a plan: the probes that pin the model, and the run that confirms it.

use std::time::Duration;

use crate::analysis::capacity::Confirmation;
use crate::analysis::{self, Criteria, Measured, Metric};
use crate::dispatch::{Load, Overflow, Pace, Schedule};
use crate::error::{Error, Result};
use crate::fit::{ServerModel, has_more_hits};
use crate::replay::{LastRun, RunOptions, Workload};
use crate::sim::model::router::{ModelledFleet, Router};
use crate::trace::{ReplicaSign, Row, Table};
use crate::workflow::check::selection;
use crate::workflow::predict::Predictor;
use crate::workflow::results_folder::ResultsFolder;
use crate::workflow::runner::{Runner, refuse_other_users};

/// The slots of the first two probes: nearly alone, and in a moderate batch. The last probe
/// saturates the server.
const SLOTS: [u32; 2] = [2, 12];
/// If the probes complete fewer requests than this, they are repeated for twice as long, each at
/// most once, until there are enough.
const FEWEST_PROBED: usize = 80;
/// A class's tail is compared with the model only if the class has this many requests.
const FEWEST_TO_CONFIRM: usize = 20;

pub struct Replica<'a, R> {
    pub runner: R,
    pub options: RunOptions,
    pub overflow: Overflow,
    /// The workload says how requests are worded.
    pub workload: Workload,
    pub probe_time: Duration,
    pub out: &'a ResultsFolder,
}

impl<R: Runner> Replica<'_, R> {
    async fn prepare(&mut self, schedule: Schedule) -> Result<Workload> {
        let mut workload = Workload {
            schedule,
            ..self.workload.clone()
        };
        self.runner.probe(&workload).await?;
        self.runner.fit(&mut workload, self.overflow)?;
        Ok(workload)
    }

    async fn run(&mut self, workload: Workload, name: &str) -> Result<Table> {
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

    /// Checks the server without sending load. Returns a sign that the address leads to several
    /// replicas, if there is one.
    pub async fn preflight(&mut self, criteria: &Criteria) -> Result<Option<ReplicaSign>> {
        self.runner.probe(&self.workload).await?;
        refuse_other_users(&self.runner, criteria).await?;
        self.runner.sign_of_replicas().await
    }

    /// Runs closed loops of the peak's requests, each for a fixed time.
    pub async fn probe(&mut self, peak: &Schedule) -> Result<Vec<Table>> {
        let most_open = self.options.stop_conditions.max_in_flight as u32;
        let selection::Selection {
            mut schedule,
            saturating,
            coverage,
            ..
        } = selection::select(peak, i64::MAX, most_open);
        schedule.set_entries(&saturating);
        let mut workload = self.prepare(schedule).await?;
        self.runner.warm_up(&workload, "warm-up").await?;
        let mut runs: Vec<Table> = Vec::new();
        let round = SLOTS.into_iter().chain([coverage.capacity_concurrency]);
        // The probe with the most slots completes the most requests, so it is the first to be
        // repeated.
        for (slots, number) in round.clone().chain(round.rev()).zip(1..) {
            let completed = runs
                .iter()
                .flat_map(|run| run.rows.iter())
                .filter(|row| row.succeeded())
                .count();
            if number >= 4 && completed >= FEWEST_PROBED {
                break;
            }
            workload.schedule.load = Load {
                pace: Pace::Concurrency(slots.min(most_open)),
                duration: Some(if number < 4 {
                    self.probe_time
                } else {
                    self.probe_time * 2
                }),
                cuts_at_its_end: true,
                ..Load::default()
            };
            runs.push(
                self.run(workload.clone(), &format!("probe {number}"))
                    .await?,
            );
        }
        Ok(runs)
    }

    /// Sends `share`, which is one replica's share of a fleet's traffic. Returns the run, and the
    /// schedule as it was sent.
    pub async fn confirm(&mut self, share: Schedule, number: usize) -> Result<(Table, Schedule)> {
        let workload = self.prepare(share).await?;
        let sent = workload.schedule.clone();
        Ok((
            self.run(workload, &format!("confirmation {number}"))
                .await?,
            sent,
        ))
    }
}

fn without_speculation(mut row: Row) -> Row {
    (row.served.steps, row.run.planned_steps, row.run.probe_steps) = (None, None, None);
    row
}

/// Each class's tail in a real run beside the model's for the same schedule, and whether the real
/// run had clearly more cache hits.
pub fn compare(
    model: &ServerModel,
    run: &Table,
    sent: &Schedule,
    replicas: u32,
    criteria: &Criteria,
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
        fleet: ModelledFleet {
            replicas: 1,
            router: Router::RoundRobin,
        },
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
        let slos = criteria
            .slos
            .iter()
            .filter(|slo| slo.metric() == Some(prediction.metric) && slo.covers(&prediction.class));
        Some(Confirmation {
            limit_ms: slos.filter_map(|slo| slo.limit_ms()).reduce(f64::min),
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
