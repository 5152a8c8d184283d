//! How far a fitted model is off on its runs.

use super::coverage::running_at;
use super::model::{FittedRun, HeldOutError, OwnError, has_more_hits};
use super::observed::{Latency, Modelled, Observed, Request};
use super::search::cached_share_error;
use super::{FEWEST_MEASURED, at};
use crate::sim::Settings;
use crate::units::share;

pub fn beside_the_model(run: &Observed, settings: &Settings) -> FittedRun {
    let modelled = run.replay(settings);
    let both = Vec::from_iter(run.requests.iter().zip(&modelled));
    let [ttft_ms, tpot_ms, stall_ms] = Latency::ALL.map(|latency| {
        let (real, model) = measured_and_modelled(&both, latency);
        Some([at(real, 0.95)?, at(model, 0.95)?].map(|ms| (ms * 100.0).round() / 100.0))
    });
    FittedRun {
        name: run.name.clone(),
        requests: run.requests.len(),
        running: running_at(&modelled, 0.5).unwrap_or(0),
        ttft_ms,
        tpot_ms,
        stall_ms,
    }
}

pub fn own_error(runs: &[Observed], settings: &Settings) -> OwnError {
    let error = error_among(runs, settings, |_, _| true);
    // Only hits that more KV tokens would give count. A server also caches its chat template, which
    // a model does not see.
    let unlimited = Settings {
        kv_tokens: None,
        ..settings.clone()
    };
    let is_over_the_model = |run: &Observed| {
        let (mut measured, mut modelled, mut prompts) = (0u64, 0u64, 0u64);
        let mut requests = 0;
        for ((request, limited), most) in run
            .requests
            .iter()
            .zip(run.replay(settings))
            .zip(run.replay(&unlimited))
        {
            let Some(cached) = request.cached_tokens else {
                continue;
            };
            measured += u64::from(cached.min(most.cached_tokens));
            modelled += u64::from(limited.cached_tokens);
            prompts += u64::from(request.prompt_tokens);
            requests += 1;
        }
        requests >= FEWEST_MEASURED
            && has_more_hits(share(measured, prompts), share(modelled, prompts))
    };
    OwnError {
        times: error.ttft.max(error.tpot.unwrap_or(0.0)),
        has_more_hits: runs.iter().any(is_over_the_model),
    }
}

pub fn error_among(
    runs: &[Observed],
    settings: &Settings,
    counts: fn(usize, &Observed) -> bool,
) -> HeldOutError {
    let mut ttft_errors = Vec::new();
    let mut tpot_errors = Vec::new();
    let mut stall_errors = Vec::new();
    let mut cache_errors = Vec::new();
    let mut requests = 0;
    for run in runs {
        let modelled = run.replay(settings);
        let counted: Vec<(&Request, &Modelled)> = run
            .requests
            .iter()
            .zip(&modelled)
            .enumerate()
            .filter(|(index, _)| counts(*index, run))
            .map(|(_, both)| both)
            .collect();
        requests += counted.len();
        ttft_errors.extend(quantile_errors(&counted, Latency::First));
        tpot_errors.extend(quantile_errors(&counted, Latency::PerToken));
        stall_errors.extend(quantile_errors(&counted, Latency::Stall));
        if run
            .requests
            .iter()
            .any(|request| request.cached_tokens.is_some())
        {
            cache_errors.push((cached_share_error(run, &modelled).abs(), 1.0));
        }
    }
    let mean = |errors: &[(f64, f64)]| {
        let sum: f64 = errors.iter().map(|(error, weight)| error * weight).sum();
        let weights: f64 = errors.iter().map(|(_, weight)| weight).sum();
        (!errors.is_empty()).then(|| (sum / weights * 1e4).round() / 1e4)
    };
    HeldOutError {
        requests,
        ttft: mean(&ttft_errors).unwrap_or(0.0),
        tpot: mean(&tpot_errors),
        stall: mean(&stall_errors),
        cached_share: mean(&cache_errors),
    }
}

fn measured_and_modelled(
    requests: &[(&Request, &Modelled)],
    latency: Latency,
) -> (Vec<f64>, Vec<f64>) {
    let both = |(request, modelled): &(&Request, &Modelled)| {
        (request.measured_ms(latency)).zip(modelled.times.latency_ms(latency, request))
    };
    requests.iter().filter_map(both).unzip()
}

/// How far the model's median and p95 are off, as absolute logarithms of ratios. Each comes with its
/// weight, since the quantiles of a few requests are mostly chance.
fn quantile_errors(requests: &[(&Request, &Modelled)], latency: Latency) -> Vec<(f64, f64)> {
    let (real, model) = measured_and_modelled(requests, latency);
    [0.5, 0.95]
        .into_iter()
        .filter_map(|q| Some((at(model.clone(), q)? / at(real.clone(), q)?).ln().abs()))
        .map(|error| (error, real.len() as f64))
        .collect()
}
