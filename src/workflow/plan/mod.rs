//! How many replicas a trace needs: probe one, fit a model, search in virtual time, and confirm.

mod conclude;
mod demand;
pub mod measure;
mod outlook;
mod peak;
mod planner;
mod pools;
mod probes;
mod search;

use crate::trace::speculation::in_production;
use std::time::Duration;

use conclude::Measurements;
use demand::{PeakDemand, SearchOutcome};
use measure::Replica;
pub use planner::{PerPool, Planner, PoolOptions};
pub use pools::PREFLIGHT_REQUESTS;

use super::predict::Predictor;
pub use super::results_folder::MODEL_FILE;
use super::runner::Runner;
use super::unmodelled::{self, Unmodelled};
use crate::analysis::capacity::{Agreement, Confirmation, Plan};
use crate::analysis::{self, Caveat, CaveatDetail, Claim, LossTally, Measured, Verdict};
use crate::dispatch::{Load, Schedule};
use crate::error::{Error, Result};
use crate::fit::{self, ServerModel};
use crate::progress;
use crate::sim::model::fleet::ModelledFleet;
use crate::trace::{ReplicaSign, Table};
use crate::units::{counted, percent};

/// A confirming run lasts this many times as long as a probe.
const CONFIRMATION_PROBES: u32 = 3;
const MOST_CONFIRMATIONS: usize = 2;
/// The end of a cache is probed for if an endless one would hold this much more of the prompts.
const HITS_WORTH_A_PROBE: f64 = 0.02;

/// Shortens the replies where made-up words take more steps than real text does. At their whole
/// lengths, a replica's share would overload it.
fn with_productions_steps(mut share: Schedule, model: &ServerModel) -> Schedule {
    if let Some(speculation) = model.tokens_per_step {
        let of_trace = share.trace.rows.contents().recorded_tokens_per_step();
        share.change_demands(|row, demand| {
            let recorded = of_trace.and(row.recorded_tokens_per_step());
            let per_step = in_production(recorded, speculation.on_natural_text);
            let tokens = f64::from(demand.output) * speculation.on_made_up_words / per_step;
            Ok(demand.with_output_of_at_most((tokens.ceil() as u32).max(2 * row.sequences())))
        });
    }
    share
}

impl Planner<'_> {
    /// The caveats that are known before a search: what the whole trace has lost, what a model
    /// would leave out of it, and what speaks against that model.
    fn caveats(&self, model: Option<&ServerModel>) -> Vec<Caveat> {
        let unmodelled = Unmodelled::of(self.trace, model);
        let mut tally = LossTally::default();
        for row in self.trace.rows.iter() {
            tally.add_unsent(&row, unmodelled.losses_of(&row));
        }
        [
            tally.caveats(Claim::Load),
            model
                .map(|model| unmodelled::caveats_about(model, self.trace))
                .unwrap_or_default(),
        ]
        .concat()
    }

    /// Whether these caveats leave no fleet to be named, whatever a search would find.
    fn rule_out_a_fleet(&self, caveats: &[Caveat]) -> bool {
        analysis::decide::<()>(Vec::new(), caveats.into(), &self.criteria.accepted).verdict()
            != Verdict::Pass
    }

    fn pools_from_model(&self, model: &ServerModel) -> Result<Plan> {
        let mut demand = self.demand()?;
        self.check_layout(model.measured_on.is_split())?;
        unmodelled::refuse_over_context(self.trace, model.context_tokens, self.overflow)?;
        let outcome = (!self.rule_out_a_fleet(&self.caveats(Some(model))))
            .then(|| self.find_fleet(model, &mut demand));
        self.conclude(Some(model), &demand, outcome, Measurements::default())
    }

    /// Plans the pools of a trace of one model.
    async fn pools_from_replica(&self, replica: &mut Replica<'_, impl Runner>) -> Result<Plan> {
        let mut demand = self.demand()?;
        let (target, sign) = replica.preflight(self.criteria, self.pools.layout).await?;
        self.check_layout(target.is_split)?;
        unmodelled::refuse_over_context(
            self.trace,
            replica.runner.identity().server.context_tokens,
            self.overflow,
        )?;
        let mut measured = Measurements::default();
        measured
            .caveats
            .extend(sign.map(|sign| CaveatDetail::SeveralReplicas(sign).no_verdict()));
        let is_ruled_out = |model: Option<&ServerModel>, measured: &Measurements| {
            self.rule_out_a_fleet(&[self.caveats(model), measured.caveats.clone()].concat())
        };
        if is_ruled_out(None, &measured) {
            return self.conclude(None, &demand, None, measured);
        }

        let (mut runs, prefill_rate) = replica.probe(&demand.peak, target).await?;
        for run in &runs {
            measured.add_caveats(&Measured::of(run));
        }
        if is_ruled_out(None, &measured) {
            return self.conclude(None, &demand, None, measured);
        }
        let mut model = self.fit(&runs, sign, replica)?;
        if self.needs_a_longer_cache(&model, &demand)
            && let Some(run) = replica
                .probe_cache(&demand.peak, &model, prefill_rate)
                .await?
        {
            runs.push(run);
            model = self.fit(&runs, sign, replica)?;
        }
        let mut outcome =
            (!is_ruled_out(Some(&model), &measured)).then(|| self.find_fleet(&model, &mut demand));

        for _ in 0..MOST_CONFIRMATIONS {
            let Some(SearchOutcome::Fleet {
                fleet, ref report, ..
            }) = outcome
            else {
                break;
            };
            self.watcher.say(&format!(
                "the model says {}; sending one replica's share",
                counted(fleet.replicas + fleet.prefill_replicas, "replica")
            ));
            let length = replica.probe_time * CONFIRMATION_PROBES;
            let share = self.share(&model, &demand, fleet, length)?;
            measured.confirmed_fleet = Some(fleet);
            let (run, sent) = replica
                .confirm(with_productions_steps(share, &model))
                .await?;
            let (confirmations, has_more_hits) =
                measure::compare(&model, &run, &sent, fleet.replicas, &report.slos)?;
            measured.confirmations = confirmations;
            measured.add_confirming_run(&Measured::of(&run), self.criteria);
            let agreement = measured
                .confirmations
                .iter()
                .map(Confirmation::agreement)
                .max();
            let has_surprise =
                (measured.confirmations.iter()).any(Confirmation::is_an_unforeseen_miss);
            if agreement <= Some(Agreement::Agrees) && !has_more_hits && !has_surprise {
                break;
            }
            self.watcher
                .say("that run was not as predicted, so the model is fitted again with it");
            runs.push(run);
            model = self.fit(&runs, sign, replica)?;
            outcome = (!is_ruled_out(Some(&model), &measured))
                .then(|| self.find_fleet(&model, &mut demand));
            // A run cannot confirm a model that was fitted to it, so a run that was slower than the
            // model calls for another run.
            let is_unchanged = match outcome {
                Some(SearchOutcome::Fleet { fleet: now, .. }) => now == fleet,
                _ => false,
            };
            if agreement != Some(Agreement::Slower) && is_unchanged {
                break;
            }
        }
        self.conclude(Some(&model), &demand, outcome, measured)
    }

    /// Whether the trace's prefixes come back later than the probes have shown the caches to last.
    fn needs_a_longer_cache(&self, model: &ServerModel, demand: &PeakDemand) -> bool {
        if model.seen.end_of_cache || model.limits.kv_tokens.is_none() || !model.explains_its_runs()
        {
            return false;
        }
        let mut endless = model.clone();
        endless.limits.host_cache_tokens = u64::MAX;
        let schedule = &demand.peak;
        let fleet = ModelledFleet::new(search::busy_replicas(model, schedule), self.router());
        let [limited, endless] = [model, &endless].map(|model| {
            let likely = Predictor {
                model,
                schedule,
                fleet,
            }
            .likely(false);
            likely.measured.cached_share().unwrap_or(0.0)
        });
        endless - limited > HITS_WORTH_A_PROBE
    }

    /// What the target gets in the busiest `length` of the peak, as a part of `fleet`. Of split pools,
    /// neither gets more than it would there.
    fn share(
        &self,
        model: &ServerModel,
        demand: &PeakDemand,
        fleet: ModelledFleet,
        length: Duration,
    ) -> Result<Schedule> {
        let window = demand.profile.busiest(
            demand.window.rows.clone(),
            length.mul_f64(demand.load.speed()),
        );
        let schedule = |factor| {
            let load = Load {
                factor,
                duration: Some(length),
                ..demand.load.clone()
            };
            demand.profile.schedule(&window, Duration::ZERO, &load)
        };
        let target = model.measured_on;
        if !fleet.router.follows_prefixes() || target.is_split() || target.replicas > 1 {
            let mut share = f64::from(target.replicas) / f64::from(fleet.replicas);
            if target.is_split() {
                share = share
                    .min(f64::from(target.prefill_replicas) / f64::from(fleet.prefill_replicas));
            }
            return schedule(demand.load.factor * share);
        }
        Ok(Predictor {
            model,
            schedule: &schedule(demand.load.factor)?,
            fleet,
        }
        .busiest_share())
    }

    fn fit(
        &self,
        runs: &[Table],
        sign: Option<ReplicaSign>,
        replica: &mut Replica<impl Runner>,
    ) -> Result<ServerModel> {
        let _busy = progress::spinner("fitting");
        // The plan made these runs itself, so a fault in them is not the user's bad input.
        let mut model = fit::fit_anyway(runs, replica.layout).map_err(|error| {
            Error::runtime(format!(
                "{error}. A longer --probe-time gives more requests"
            ))
        })?;
        model.several_replicas = model.several_replicas.or(sign);
        let name = replica.pool.clone();
        replica.fitted.retain(|(other, _)| *other != name);
        replica.fitted.push((name, model.clone()));
        let all = ServerModel::joined(replica.fitted.clone());
        (replica.out.begin()?.file(MODEL_FILE)).write_text(&crate::render::json(&all))?;
        self.watcher.say(&format!(
            "fitted: the model is off by {} on its own runs",
            percent(model.fit_error())
        ));
        Ok(model)
    }
}
