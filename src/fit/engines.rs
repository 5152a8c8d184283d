//! Finds how several engines behind one address worked together. Servers do not publish this, and
//! no way is so usual that it could be assumed.

use rayon::prelude::*;

use super::observed::Observed;
use super::search::{Known, rough_loss};
use crate::sim::model::fleet::ModelledFleet;
use crate::sim::model::router::Router;

/// The same runs, as if this fleet had served them.
pub fn on_fleet(fleet: ModelledFleet, runs: &[Observed]) -> Vec<Observed> {
    runs.iter()
        .map(|run| Observed {
            fleet,
            ..run.clone()
        })
        .collect()
}

/// Gives the runs with their router, and `known` with how a replica's ranks step and share requests.
pub fn likeliest(runs: Vec<Observed>, known: Known) -> (Vec<Observed>, Known) {
    let mut ways = vec![(Router::RoundRobin, known)];
    let has_ranks = known.ranks > Some(1);
    if has_ranks && !known.ranks_by_load {
        let by_load = Known {
            ranks_by_load: true,
            ..known
        };
        ways.push((Router::RoundRobin, by_load));
    }
    // Without cache hits, the prefix router only balances the load, and one replica may do that itself.
    let mut requests = runs.iter().flat_map(|run| &run.requests);
    if runs[0].fleet != ModelledFleet::default() || requests.any(|own| own.cached_tokens > Some(0))
    {
        ways.push((Router::Prefix, known));
    }
    if has_ranks {
        let mut in_step = ways.clone();
        (in_step.iter_mut()).for_each(|(_, known)| known.ranks_in_step = true);
        ways.extend(in_step);
    }
    let behind = |router| {
        on_fleet(
            ModelledFleet {
                router,
                ..runs[0].fleet
            },
            &runs,
        )
    };
    let loss = |(router, known): &(Router, Known)| rough_loss(&behind(*router), *known);
    let losses: Vec<f64> = ways.par_iter().map(loss).collect();
    let best = (ways.into_iter().zip(losses)).min_by(|a, b| a.1.total_cmp(&b.1));
    let ((router, known), _) = best.expect("there is a way");
    (behind(router), known)
}
