//! Finds the size of a cache in the host's memory, from the hits that the server has counted.

use rayon::prelude::*;

use super::observed::Observed;
use crate::sim::Settings;

/// Each size that is tried is this many times the one before.
const SIZE_STEP: f64 = 1.2;
/// A host's cache is believed only if it explains this share of some run's possible hits.
const LEAST_GAIN: f64 = 0.08;
/// Sizes that differ by less than this share of the hits are equally good.
const SAME: f64 = 0.01;

/// The model's cached tokens for each request of each run.
fn hits(runs: &[Observed], settings: &Settings, host_cache_tokens: u64) -> Vec<Vec<u32>> {
    let settings = Settings {
        host_cache_tokens,
        ..settings.clone()
    };
    let of_run = |run: &Observed| {
        run.replay(&settings)
            .iter()
            .map(|own| own.cached_tokens)
            .collect()
    };
    runs.iter().map(of_run).collect()
}

/// The hits that a size gets wrong, as a share of those that are possible, added up over the runs.
fn error(runs: &[Observed], hits: &[Vec<u32>], possible: &[Vec<u32>]) -> f64 {
    let of_run = |((run, hits), possible): ((&Observed, &Vec<u32>), &Vec<u32>)| {
        let (mut excess, mut all) = (0.0, 0.0);
        for ((request, modelled), possible) in run.requests.iter().zip(hits).zip(possible) {
            if let Some(cached) = request.cached_tokens {
                excess += f64::from(*modelled) - f64::from(cached.min(*possible));
                all += f64::from(*possible);
            }
        }
        excess.abs() / f64::max(all, 1.0)
    };
    runs.iter().zip(hits).zip(possible).map(of_run).sum()
}

pub struct HostCache {
    /// The smallest size that explains the hits. Zero is no such cache.
    pub tokens: u64,
    /// Whether some run has shown that the caches forget.
    pub has_met_its_end: bool,
}

/// `None` if the runs cannot tell.
pub fn host_cache(runs: &[Observed], settings: &Settings) -> Option<HostCache> {
    let kv_tokens = settings.kv_tokens.filter(|_| settings.cache_tokens > 0)?;
    let mut requests = runs.iter().flat_map(|run| &run.requests);
    requests.find(|request| request.cached_tokens.is_some() && !request.blocks.is_empty())?;
    let tokens_of = |run: &Observed| -> u64 {
        (run.requests
            .iter()
            .map(|own| u64::from(own.prompt_tokens + own.output_tokens)))
        .sum()
    };
    let most_tokens = runs.iter().map(tokens_of).max()?;
    let larger = |tokens: &u64| {
        Some((*tokens as f64 * SIZE_STEP) as u64 + 1).filter(|_| *tokens < most_tokens)
    };
    let sizes = Vec::from_iter(
        [0].into_iter()
            .chain(std::iter::successors(Some(kv_tokens), larger)),
    );
    let possible = hits(runs, settings, u64::MAX);
    let errors: Vec<f64> = sizes
        .par_iter()
        .map(|size| error(runs, &hits(runs, settings, *size), &possible))
        .collect();
    let least = errors.iter().copied().fold(f64::MAX, f64::min);
    let best = if errors[0] - least < LEAST_GAIN {
        0
    } else {
        errors.iter().position(|error| *error <= least + SAME)?
    };
    Some(HostCache {
        tokens: sizes[best],
        has_met_its_end: error(runs, &possible, &possible) > errors[best] + LEAST_GAIN,
    })
}
