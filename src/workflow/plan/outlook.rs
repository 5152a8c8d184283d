//! What a planned fleet does when it loses a replica or is scaled, and what other fleets would need.

use std::sync::Arc;
use std::time::Duration;

use rayon::prelude::*;

use super::demand::{PeakDemand, SearchOutcome};
use super::planner::Planner;
use super::search::{JudgedClasses, is_met};
use crate::analysis::capacity::{Autoscaling, Bill, Outlook, Pool, Role};
use crate::analysis::{self, Criteria, SloResult, SloStatus};
use crate::dispatch::Schedule;
use crate::error::{Error, Result};
use crate::fit::{ServerModel, WhatIf};
use crate::progress;
use crate::sim::QueueOrder;
use crate::sim::model::autoscaler::Scaling;
use crate::sim::model::fleet::{Change, ModelledFleet};
use crate::sim::model::virtual_time::ModelledRun;
use crate::trace::window;
use crate::units::micros;
use crate::workflow::predict::{Predictor, bare_rows, measured};
use crate::workflow::unmodelled;

const AFTER_A_LOSS_US: i64 = 120_000_000;
/// An autoscaler must hold the SLOs in each window of this length, so that a quiet day hides no rush.
const JUDGED_WINDOW_US: i64 = 600_000_000;
/// The thresholds that are tried, as shares of the open requests of a planned replica at the peak.
const THRESHOLDS: [f64; 8] = [1.0, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2];

impl Planner<'_> {
    pub(super) fn outlook(
        &self,
        model: &ServerModel,
        demand: &PeakDemand,
        fleet: ModelledFleet,
    ) -> Result<Outlook> {
        let mut outlook = Outlook {
            model: self.model_name(),
            after_a_loss: self.after_a_loss(model, demand, fleet.plus(self.fleet.spares)),
            ..Outlook::default()
        };
        if fleet.is_split() {
            let mut whole = model.clone();
            whole.measured_on.prefill_replicas = 0;
            let unsplit = self.fleet_of(&whole)?;
            outlook.unsplit = unsplit.map(|other| Pool {
                role: Role::Both,
                ..self.pool(Role::Decode, other.replicas)
            });
        } else if let Some(startup) = self.pools.startup {
            outlook.autoscaling = Some(self.autoscaling(model, demand, fleet, startup)?);
        }
        if model.scheduler.queue_order.is_none() && unmodelled::has_priorities(self.trace) {
            let mut by_arrival = model.clone();
            by_arrival.change(WhatIf {
                queue_order: Some(QueueOrder::Arrival),
                ..WhatIf::default()
            });
            let other = self
                .fleet_of(&by_arrival)?
                .map(|other| other.plus(self.fleet.spares));
            outlook.replicas_without_priorities =
                other.map(|own| own.replicas + own.prefill_replicas);
        }
        Ok(outlook)
    }

    /// Refuses the flags that the fleet's layout would leave without effect.
    pub(super) fn check_layout(&self, is_split: bool) -> Result<()> {
        let mut names = self
            .pools
            .hourly_cost
            .names()
            .chain(self.pools.gpus.names());
        let is_of_a_role =
            |name: &str| matches!(name.rsplit('/').next(), Some("prefill" | "decode"));
        if is_split && self.pools.startup.is_some() {
            Err(Error::input(
                "no autoscaler is simulated for split pools. Leave out --startup-time",
            ))
        } else if !is_split && names.any(is_of_a_role) {
            Err(Error::input(
                "the server is not split, so it has no pool that only prefills or decodes",
            ))
        } else {
            Ok(())
        }
    }

    pub(super) fn fleet_of(&self, model: &ServerModel) -> Result<Option<ModelledFleet>> {
        Ok(match self.find_fleet(model, &mut self.demand()?) {
            SearchOutcome::Fleet { fleet, .. } => Some(fleet),
            SearchOutcome::NoFleet(..) => None,
        })
    }

    fn after_a_loss(
        &self,
        model: &ServerModel,
        demand: &PeakDemand,
        fleet: ModelledFleet,
    ) -> Vec<SloResult> {
        if fleet.replicas == 1 || fleet.prefill_replicas == 1 {
            return Vec::new();
        }
        let schedule = &demand.peak;
        let start_us = micros(schedule.load.warmup);
        let judged = schedule
            .planned()
            .filter(|(entry, _)| entry.scheduled_us >= start_us);
        let work = judged.map(|(entry, own)| {
            (
                entry.scheduled_us,
                f64::from(own.input) + f64::from(own.output),
            )
        });
        let loss_us = window::busiest(work, AFTER_A_LOSS_US).start_us;
        let run = Predictor {
            model,
            schedule,
            fleet,
        }
        .run(1.0, Change::LossAt(loss_us));
        let after = bare_rows(&run)
            .filter(|row| (loss_us..loss_us + AFTER_A_LOSS_US).contains(&row.arrival.0));
        let mut slos = analysis::likely_slos(&measured(&run, after), &self.modelled);
        slos.retain(|result| JudgedClasses::FrequentExcept(Vec::new()).includes(result));
        slos
    }

    fn autoscaling(
        &self,
        model: &ServerModel,
        demand: &PeakDemand,
        fleet: ModelledFleet,
        startup: Duration,
    ) -> Result<Autoscaling> {
        let _busy = progress::spinner("trying thresholds for an autoscaler");
        let schedule = &demand.peak;
        let at_peak = Predictor {
            model,
            schedule,
            fleet,
        }
        .run(1.0, Change::None);
        let open_us: i64 = bare_rows(&at_peak)
            .filter_map(|row| row.served.e2e_us)
            .sum();
        let span_us = schedule
            .entries
            .last()
            .map_or(0, |entry| entry.scheduled_us)
            .max(1);
        let open = open_us as f64 / span_us as f64 / f64::from(fleet.replicas);

        let fixed = self.pool(Role::Both, fleet.replicas);
        let (least, most) = (1 + self.fleet.spares, fixed.replicas);
        // A day begins with the replicas that the day before ended with.
        let last_share = demand.profile.last_rate() / demand.profile.rate(&demand.window);
        let first = (f64::from(fleet.replicas) * last_share).ceil() as u32 + self.fleet.spares;
        let whole = Predictor {
            model,
            schedule: &Schedule::new(
                Arc::new(self.trace.with_rows(self.trace.rows.iter().collect())),
                demand.load.clone(),
            )?,
            fleet: ModelledFleet::new(first.clamp(least, most), fleet.router),
        };
        let criteria = &self.modelled;
        let try_share = |share: &f64| {
            let threshold = (share * open * 10.0).floor().max(1.0) / 10.0;
            let scaling = Scaling {
                threshold,
                least,
                most,
                startup,
            };
            let run = whole.run(1.0, Change::Autoscaling(scaling));
            let paid = &run.paid_replicas;
            let mean = paid.iter().map(|own| f64::from(*own)).sum::<f64>() / paid.len() as f64;
            let has_grown = paid.windows(2).any(|pair| pair[1] > pair[0]);
            holds_throughout(&run, criteria).then_some((threshold, mean, has_grown))
        };
        let mut groups = THRESHOLDS.chunks(rayon::current_num_threads());
        let found = groups.find_map(|shares| shares.par_iter().find_map_first(try_share));
        let was_tried = found.is_none_or(|(.., has_grown)| has_grown);
        let found = found
            .filter(|_| was_tried)
            .map(|(threshold, mean, _)| (threshold, mean));
        let fixed_monthly_cost = fixed.hourly_cost.map(|cost| cost * Bill::HOURS_A_MONTH);
        let mean_replicas = found.map(|(_, mean)| mean);
        Ok(Autoscaling {
            startup_s: startup.as_secs_f64(),
            threshold: found.map(|(threshold, _)| threshold),
            was_tried,
            least_replicas: least,
            most_replicas: most,
            mean_replicas,
            monthly_cost: (fixed_monthly_cost.zip(mean_replicas))
                .map(|(cost, mean)| cost * mean / f64::from(most)),
            fixed_monthly_cost,
            query: query_of_open_requests(model, fixed.model.as_deref()),
        })
    }
}

fn holds_throughout(run: &ModelledRun, criteria: &Criteria) -> bool {
    let mut rows = bare_rows(run).peekable();
    while let Some(end_us) = rows.peek().map(|row| row.arrival.0 + JUDGED_WINDOW_US) {
        let window = std::iter::from_fn(|| rows.next_if(|row| row.arrival.0 < end_us));
        let slos = analysis::likely_slos(&measured(run, window), criteria);
        if slos
            .iter()
            .any(|result| result.status == SloStatus::Missed && !result.has_too_few())
        {
            return false;
        }
    }
    analysis::likely_slos(&measured(run, bare_rows(run)), criteria)
        .iter()
        .all(is_met)
}

fn query_of_open_requests(model: &ServerModel, name: Option<&str>) -> String {
    let dialect = model.server.get("dialect").map(String::as_str);
    let label = if dialect == Some("dynamo") {
        "model"
    } else {
        "model_name"
    };
    // PromQL reads a string with JSON's escapes.
    let of_model = name
        .map(|name| format!("{{{label}={}}}", serde_json::Value::from(name)))
        .unwrap_or_default();
    let gauges: &[&str] = match dialect {
        Some("dynamo") => &["dynamo_frontend_inflight_requests"],
        Some("sglang") => &["sglang:num_running_reqs", "sglang:num_queue_reqs"],
        _ => &["vllm:num_requests_running", "vllm:num_requests_waiting"],
    };
    Vec::from_iter(
        gauges
            .iter()
            .map(|gauge| format!("sum(avg_over_time({gauge}{of_model}[1m]))")),
    )
    .join(" + ")
}
