//! The loads that a model's runs have covered.

use super::model::{Limits, Seen};
use super::observed::{Latency, Modelled, Observed, Request};
use super::{at, caches};
use crate::sim::Settings;

/// A quantile of the requests that ran at once, as those that got a first token met them.
pub fn running_at(modelled: &[Modelled], q: f64) -> Option<u32> {
    let started = modelled
        .iter()
        .filter(|own| own.times.first_token_us.is_some());
    at(started.map(|own| own.load[0]).collect(), q)
}

pub fn seen(runs: &[Observed], settings: &Settings) -> Seen {
    let modelled: Vec<Vec<Modelled>> = runs.iter().map(|run| run.replay(settings)).collect();
    let requests = || runs.iter().flat_map(|run| &run.requests);
    // Only requests that were timed show anything, and a few at the start of a run show little.
    let timed = || {
        requests()
            .zip(modelled.iter().flatten())
            .filter(|(request, _)| request.measured_ms(Latency::First).is_some())
    };
    let range = |value: &dyn Fn((&Request, &Modelled)) -> u32| {
        [0.02, 1.0].map(|q| at(timed().map(value).collect(), q).unwrap_or(1))
    };
    // A closed loop's first requests meet small batches only for a moment.
    let fewest_running = |(run, modelled): (&Observed, &Vec<Modelled>)| {
        let q = if run.concurrency.is_some() { 0.5 } else { 0.02 };
        running_at(modelled, q)
    };
    let fewest_running = runs
        .iter()
        .zip(&modelled)
        .filter_map(fewest_running)
        .min()
        .unwrap_or(1);
    let with_cache = Settings {
        cache_tokens: u64::MAX,
        ..settings.clone()
    };
    Seen {
        runs: runs.len(),
        extra_costs: false,
        unnamed_replica: false,
        end_of_cache: caches::host_cache(runs, settings).is_some_and(|own| own.has_met_its_end),
        limits: Some(Limits::of(settings)),
        requests: requests().count(),
        prompt_tokens: range(&|(request, _)| request.prompt_tokens),
        output_tokens: range(&|(request, _)| request.output_tokens),
        running_requests: [fewest_running, range(&|(_, modelled)| modelled.load[0])[1]],
        most_tokens_in_use: range(&|(_, modelled)| modelled.load[1])[1].max(1),
        shared_prefixes: runs
            .iter()
            .flat_map(|run| run.replay(&with_cache))
            .any(|modelled| modelled.cached_tokens > 0),
    }
}
