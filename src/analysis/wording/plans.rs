//! A plan's answer, in one sentence.

use std::fmt::{self, Display, Formatter};

use crate::analysis::capacity::{PlanHeadline, Pool, Role};
use crate::units::{counted, money};

/// `3 for small and 2 for big`, or `3 to prefill and 1 to decode`.
fn each_pool(pools: &[Pool]) -> String {
    let has_several_models = pools.iter().any(|pool| pool.model != pools[0].model);
    let of_pool = |pool: &Pool| {
        let role = match pool.role {
            Role::Both => String::new(),
            role => format!(" to {role}"),
        };
        let model = pool.model.as_ref().filter(|_| has_several_models);
        let model = model.map(|name| format!(" for {name}")).unwrap_or_default();
        format!("{}{role}{model}", pool.replicas)
    };
    super::listed(pools.iter().map(of_pool), 6)
}

impl Display for PlanHeadline {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Caveat(detail) => detail.fmt(out),
            Self::NoFleet(missed) => write!(
                out,
                "no number of replicas will do behind this router: the model predicts that {} \
                 misses {} even on idle ones ({})",
                missed.class, missed.slo, missed.reason
            ),
            Self::Failing(missed) => write!(
                out,
                "no number of such replicas will do: in a real run {} misses {} ({})",
                missed.class, missed.slo, missed.reason
            ),
            Self::Fleet {
                pools,
                without_refused,
                ..
            } => {
                let replicas: u32 = pools.iter().map(|pool| pool.replicas).sum();
                let spares: u32 = pools.iter().map(|pool| pool.spares).sum();
                write!(out, "{}", counted(replicas, "replica"))?;
                match (pools.len(), spares) {
                    (1, 0) => {}
                    (1, _) => write!(out, " ({} needed and {spares} spare)", replicas - spares)?,
                    (_, 0) => write!(out, " ({})", each_pool(pools))?,
                    _ => write!(out, " ({}, with {spares} spare)", each_pool(pools))?,
                }
                if pools.iter().all(|pool| pool.router == pools[0].router) {
                    write!(out, " behind a {} router", pools[0].router)?;
                }
                if let Some(cost) = pools
                    .iter()
                    .map(|pool| pool.hourly_cost)
                    .sum::<Option<f64>>()
                {
                    write!(out, ", at {} an hour", money(cost))?;
                }
                if let Some(fewer) = without_refused {
                    write!(
                        out,
                        ", or {fewer} if the refused requests were only retries"
                    )?;
                }
                Ok(())
            }
        }
    }
}
