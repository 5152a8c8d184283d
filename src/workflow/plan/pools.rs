//! Plans each model of a trace on its own, and joins the plans into one fleet with one bill.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::measure::Replica;
use super::planner::Planner;
use crate::analysis::capacity::{Bill, Fleet, Plan, PlanHeadline, Pool, Role, Traffic};
use crate::analysis::{CaveatKind, Criteria, Verdict};
use crate::dispatch::{Load, Schedule};
use crate::error::{Error, Result, unknown_name};
use crate::fit::ServerModel;
use crate::keyword::Keyword;
use crate::trace::classes::ModelSplit;
use crate::trace::{Name, Row, Table};
use crate::workflow::runner::Runner;
use crate::workflow::unmodelled;

/// The pre-flight learns from this many requests of each model how their prompts are worded.
pub const PREFLIGHT_REQUESTS: usize = 100;
const PEAK_WINDOW: Duration = Duration::from_secs(60);
const ASSUMPTION: &str = "every replica is as the model says, and the router is as it is modelled";

/// The requests of one model, and the criteria that concern them.
struct Share {
    name: Name,
    trace: Table,
    criteria: Criteria,
}

impl<'a> Planner<'a> {
    /// The model with the most requests comes first, and gets those that name none. It is empty if
    /// all requests are to share one pool.
    fn shares(&self) -> Result<Vec<Share>> {
        let is_accepted = self.criteria.accepted.contains(&CaveatKind::SeveralModels);
        if self.trace.rows.contents().models.len() < 2 || is_accepted {
            return Ok(Vec::new());
        }
        let mut split = ModelSplit::default();
        let mut requests: BTreeMap<Name, usize> = BTreeMap::new();
        for row in self.trace.rows.iter() {
            split.add(&row.class, row.shape.model.as_ref());
            if let Some(name) = row.shape.model.as_ref().filter(|_| !row.is_never_sent()) {
                *requests.entry(name.clone()).or_default() += 1;
            }
        }
        let mut names = Vec::from_iter(requests.keys().cloned());
        names.sort_by_key(|name| std::cmp::Reverse(requests[name]));
        let share = |name: &Name| {
            let is_own = |row: &Row| row.shape.model.as_ref().unwrap_or(&names[0]) == name;
            let mut classes = std::collections::BTreeSet::new();
            let rows = self.trace.rows.iter().filter(is_own).map(|mut row| {
                row.class = split.class_of(&row.class, row.shape.model.as_ref());
                classes.insert(row.class.clone());
                row
            });
            let trace = self.trace.with_rows(rows.collect());
            let mut criteria =
                (self.criteria).with_slos(|slo| classes.iter().any(|own| slo.covers(own)));
            criteria.tolerances.clear();
            if !criteria.slos.iter().any(|slo| slo.is_modelled()) {
                return Err(Error::input(format!(
                    "no SLO limits a latency of the model {}, so nothing sizes its pool. Give one, \
                     or leave it out with --where",
                    name.escape_debug()
                )));
            }
            Ok(Share {
                name: name.clone(),
                trace,
                criteria,
            })
        };
        names.iter().map(share).collect()
    }

    fn of_share<'s>(&'s self, share: &'s Share) -> Planner<'s> {
        Planner {
            trace: &share.trace,
            criteria: &share.criteria,
            modelled: share.criteria.with_slos(|slo| slo.is_modelled()),
            ..self.clone()
        }
    }

    /// A price or a router for a pool that does not exist is a typing error.
    fn check_pool_names(&self) -> Result<()> {
        let models = Vec::from_iter(
            self.trace
                .rows
                .contents()
                .models
                .iter()
                .map(|own| own.to_string()),
        );
        let roles = [Role::Prefill, Role::Decode].map(|role| role.word().to_string());
        let both = models
            .iter()
            .flat_map(|model| roles.iter().map(move |role| format!("{model}/{role}")));
        let all = Vec::from_iter(models.iter().chain(&roles).cloned().chain(both));
        let pools = &self.pools;
        let priced = (pools.hourly_cost.names().chain(pools.gpus.names())).map(|name| (name, &all));
        for (name, known) in priced.chain(pools.router.names().map(|name| (name, &models))) {
            if !known.iter().any(|own| own == name) {
                let known = Vec::from_iter(known.iter().map(String::as_str));
                return Err(Error::input(unknown_name("pool", name, &known)));
            }
        }
        Ok(())
    }

    /// Plans from stored models, without a server.
    pub fn with_model(&self, models: &ServerModel) -> Result<Plan> {
        self.check_pool_names()?;
        let shares = if models.name.is_none() {
            Vec::new()
        } else {
            self.shares()?
        };
        if shares.is_empty() {
            let model = unmodelled::model_for(models, self.trace)?;
            return Ok(self.joined(vec![self.pools_from_model(model)?], &[]));
        }
        let plan = |share: &Share| {
            (self.of_share(share)).pools_from_model(unmodelled::model_for(models, &share.trace)?)
        };
        Ok(self.joined(shares.iter().map(plan).collect::<Result<_>>()?, &shares))
    }

    pub async fn with_replica(&self, mut replica: Replica<'_, impl Runner>) -> Result<Plan> {
        self.check_pool_names()?;
        let mut shares = self.shares()?;
        let first_few = |shares: &[Share]| {
            let rows = shares
                .iter()
                .flat_map(|own| own.trace.rows.iter().take(PREFLIGHT_REQUESTS));
            Schedule::new(
                Arc::new(self.trace.with_rows(rows.collect())),
                Load::default(),
            )
        };
        if !shares.is_empty() {
            replica.workload.schedule = first_few(&shares)?;
            replica.runner.probe(&replica.workload).await?;
            if !replica.runner.has_a_pool_for_each_model() {
                shares.clear();
            }
        }
        let mut plans = Vec::new();
        for share in &shares {
            self.watcher.say(&format!(
                "planning the pool of {}",
                share.name.escape_debug()
            ));
            replica.workload.schedule = first_few(std::slice::from_ref(share))?;
            replica.runner.forget();
            replica.pool = Some(share.name.clone());
            plans.push(
                self.of_share(share)
                    .pools_from_replica(&mut replica)
                    .await?,
            );
        }
        if shares.is_empty() {
            plans.push(self.pools_from_replica(&mut replica).await?);
        }
        Ok(self.joined(plans, &shares))
    }

    /// One model's failure, or else its lack of a verdict, is the whole fleet's.
    fn joined(&self, mut plans: Vec<Plan>, shares: &[Share]) -> Plan {
        let (mut cached, mut prompts) = (0.0, 0.0);
        for (plan, share) in plans.iter().zip(shares) {
            let rows = share.trace.rows.iter();
            let tokens: f64 = rows
                .map(|row| f64::from(row.asked_input().unwrap_or(0)))
                .sum();
            cached += tokens * plan.cached_share.unwrap_or(0.0);
            prompts += tokens;
        }
        let models = Vec::from_iter(plans.iter().flat_map(|plan| plan.models.clone()));
        if plans.len() > 1 {
            for plan in &mut plans {
                let name = plan.models.first().and_then(|(name, _)| name.clone());
                plan.curves
                    .iter_mut()
                    .for_each(|point| point.model = name.clone());
            }
        }
        let with = |verdict| {
            plans
                .iter()
                .position(|plan| plan.configuration.verdict == verdict)
        };
        let worst = with(Verdict::Fail).or(with(Verdict::Inconclusive));
        let mut whole = plans.remove(worst.unwrap_or(0));
        whole.models = models;
        whole.configuration.slos = self.criteria.slos.iter().map(ToString::to_string).collect();
        if worst.is_none() {
            plans.into_iter().for_each(|plan| add(&mut whole, plan));
            if prompts > 0.0 {
                whole.cached_share = Some(cached / prompts);
            }
            self.price(&mut whole);
        }
        whole
    }

    fn price(&self, plan: &mut Plan) {
        let sum = |figure: fn(&Pool) -> f64| plan.pools.iter().map(figure).sum::<f64>();
        let replicas = sum(|pool| pool.replicas.into());
        let spares = plan.pools.iter().map(|pool| pool.spares).sum();
        let needed = replicas - f64::from(spares);
        let hourly_cost: Option<f64> = plan.pools.iter().map(|pool| pool.hourly_cost).sum();
        let of_mean_replica = Fleet {
            spares,
            hourly_cost: hourly_cost.map(|cost| cost / replicas),
            gpus_per_replica: sum(|pool| pool.gpus) / replicas,
            ..self.fleet
        };
        let scale = self.load.factor * self.load.speed();
        let mut fleet = Traffic::of(self.trace).describe(of_mean_replica, PEAK_WINDOW, scale);
        // Requests that all come at once have no rate, and count as one second's.
        let peak_rate = *fleet.peak_rate.get_or_insert(self.trace.rows.len() as f64);
        let replica_rate = peak_rate * (1.0 + fleet.headroom) / needed;

        let configuration = &mut plan.configuration;
        configuration.max_passing = Some((self.load_factor() / needed * 1e3).round() / 1e3);
        configuration.requests_per_second = Some(replica_rate);
        configuration.work_share = Some(1.0);
        configuration.sizing = fleet.sizing(replica_rate, true);
        if let Some(sizing) = &mut configuration.sizing {
            (sizing.hourly_cost, sizing.gpus) = (hourly_cost, sum(|pool| pool.gpus));
            sizing.assumption = ASSUMPTION.into();
            if let PlanHeadline::Fleet {
                without_refused, ..
            } = plan.headline.answer
            {
                sizing.replicas_without_refused = without_refused;
            }
            let cached_share = plan.cached_share.unwrap_or(0.0);
            plan.bill = Bill::of(&fleet, sizing, self.pools.api_price, cached_share);
        }
        configuration.cost = fleet.cost(
            configuration.sizing.as_ref(),
            fleet.throughput_at(replica_rate),
        );
    }
}

/// Adds another model's plan. Both have named a fleet.
fn add(whole: &mut Plan, other: Plan) {
    let replicas = |pools: &[Pool]| {
        pools
            .iter()
            .map(|pool| u64::from(pool.replicas))
            .sum::<u64>()
    };
    if let (
        PlanHeadline::Fleet {
            pools,
            deciding,
            is_sure,
            real_run,
            without_refused,
        },
        PlanHeadline::Fleet {
            pools: more,
            deciding: tightest,
            is_sure: is_other_sure,
            real_run: other_run,
            without_refused: fewer,
        },
    ) = (&mut whole.headline.answer, other.headline.answer)
    {
        *without_refused = without_refused
            .or(fewer)
            .map(|_| without_refused.unwrap_or(replicas(pools)) + fewer.unwrap_or(replicas(&more)));
        pools.extend(more);
        let both = deciding.take().into_iter().chain(tightest);
        *deciding = both.max_by(|a, b| a.strain().total_cmp(&b.strain()));
        *is_sure &= is_other_sure;
        *real_run = real_run.zip(other_run).map(|(a, b)| a.max(b));
    }
    let (conditions, others) = (&mut whole.headline.conditions, other.headline.conditions);
    conditions.narrowed_by.extend(others.narrowed_by);
    for kind in others.accepted {
        if !conditions.accepted.contains(&kind) {
            conditions.accepted.push(kind);
        }
    }
    whole.configuration.accepted = conditions.accepted.clone();
    for hour in other.hours {
        match whole.hours.iter_mut().find(|own| own.start == hour.start) {
            Some(own) => {
                own.requests += hour.requests;
                own.replicas = own.replicas.zip(hour.replicas).map(|(a, b)| a + b);
            }
            None => whole.hours.push(hour),
        }
    }
    whole.hours.sort_by(|a, b| a.start.cmp(&b.start));
    for caveat in other.caveats {
        if whole.caveats.iter().all(|own| own.detail != caveat.detail) {
            whole.caveats.push(caveat);
        }
    }
    whole.fit_error = whole
        .fit_error
        .into_iter()
        .chain(other.fit_error)
        .reduce(f64::max);
    whole.pools.extend(other.pools);
    whole.outlooks.extend(other.outlooks);
    whole.predictions.extend(other.predictions);
    whole.slo_results.extend(other.slo_results);
    whole.curves.extend(other.curves);
    whole.confirmations.extend(other.confirmations);
}
