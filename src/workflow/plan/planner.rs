//! The inputs of a plan.

use std::time::Duration;

use crate::analysis::Criteria;
use crate::analysis::capacity::{ApiPrice, Fleet, Pool, Role, Subject};
use crate::dispatch::{Load, Overflow};
use crate::fit::Layout;
use crate::keyword::Keyword;
use crate::sim::model::router::Router;
use crate::trace::{Name, Table};
use crate::workflow::Watcher;

/// The values of one flag. Each is for a model, for a role, or without a name for all other pools.
#[derive(Clone)]
pub struct PerPool<T>(pub Vec<(Option<String>, T)>);

impl<T> Default for PerPool<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> PerPool<T> {
    pub fn of(&self, model: Option<&str>, role: Role) -> Option<T> {
        let both = model.map(|model| format!("{model}/{role}"));
        let names = [both.as_deref(), model, Some(role.word())]
            .into_iter()
            .flatten();
        let given = |name: Option<&str>| self.0.iter().rfind(|(own, _)| own.as_deref() == name);
        let found = names.map(Some).chain([None]).find_map(given);
        found.map(|(_, value)| *value)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|(name, _)| name.as_deref())
    }
}

#[derive(Clone, Default)]
pub struct PoolOptions {
    pub hourly_cost: PerPool<f64>,
    pub gpus: PerPool<f64>,
    pub router: PerPool<Router>,
    pub api_price: Option<ApiPrice>,
    /// If it is set, an autoscaler is simulated, whose replicas take this long to start.
    pub startup: Option<Duration>,
    pub layout: Layout,
}

#[derive(Clone)]
pub struct Planner<'a> {
    pub subject: Subject,
    pub trace: &'a Table,
    pub load: Load,
    pub overflow: Overflow,
    /// Its headroom and its spares are those of each pool.
    pub fleet: Fleet,
    pub pools: PoolOptions,
    pub criteria: &'a Criteria,
    /// The criteria that a model can judge. A real run judges the rest.
    pub modelled: Criteria,
    pub watcher: &'a dyn Watcher,
}

impl Planner<'_> {
    /// The trace's model, if it has just one.
    pub(super) fn model_name(&self) -> Option<Name> {
        let mut models = self.trace.rows.contents().models.iter();
        models.next().filter(|_| models.next().is_none()).cloned()
    }

    pub(super) fn router(&self) -> Router {
        let router = self
            .pools
            .router
            .of(self.model_name().as_deref(), Role::Both);
        router.unwrap_or(Router::RoundRobin)
    }

    /// A pool of so many replicas, and the spares.
    pub(super) fn pool(&self, role: Role, needed: u32) -> Pool {
        let model = self.model_name();
        let replicas = needed + self.fleet.spares;
        let of_all = |each: f64| each * f64::from(replicas);
        Pool {
            role,
            replicas,
            spares: self.fleet.spares,
            router: self.router().to_string(),
            gpus: of_all(self.pools.gpus.of(model.as_deref(), role).unwrap_or(1.0)),
            hourly_cost: self
                .pools
                .hourly_cost
                .of(model.as_deref(), role)
                .map(of_all),
            model,
        }
    }

    /// What a prefill replica costs, in decode replicas. Without prices, GPUs count.
    pub(super) fn price_of_prefill(&self) -> f64 {
        let [prefill, decode] = [Role::Prefill, Role::Decode].map(|role| self.pool(role, 1));
        let prices = prefill.hourly_cost.zip(decode.hourly_cost);
        prices.map_or(prefill.gpus / decode.gpus, |(prefill, decode)| {
            prefill / decode
        })
    }
}
