//! Fits the simulated server to runs on a real one, without any I/O.

mod extrapolation;
mod model;
mod observed;
mod runs;
mod search;
mod speculation;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use extrapolation::{Extrapolation, OperatingPoint, SPEED_ERROR};
use model::{HeldOutError, Limits, MODEL_VERSION, OwnError, Seen};
pub use model::{ServerModel, has_more_hits};
use observed::{Latency, Modelled, Observed, Request};
use search::{Known, Search, cached_share_error};

use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::sim::Settings;
use crate::trace::{Part, ReplayRecord, Row, Setting, Table};
use crate::units::{counted, share};

/// One replay of all runs takes about this many steps, so that the search's thousands of them take
/// seconds.
const MOST_STEPS: f64 = 70_000.0;
/// A fit needs at least this many requests that were timed.
const FEWEST_MEASURED: usize = 40;
/// A model whose times are further off than this describes some other server.
const MOST_ERROR: f64 = 1.0;

/// A run is cut into twenty windows, and every fourth is held out.
fn is_held_out(index: usize, run: &Observed) -> bool {
    index * 20 / run.requests.len() % 4 == 2
}

/// Whether a request costs a server more than its tokens do.
pub fn has_extra_cost(row: &Row) -> bool {
    let shape = &row.shape;
    shape.structured
        || shape.adapter.is_some()
        || shape.parts.contains(&Part::Image)
        || !shape.media_ms.is_empty()
        || shape
            .parameters
            .iter()
            .any(|parameter| parameter.slows_each_step())
}

fn origins(tables: &[Table]) -> String {
    tables
        .iter()
        .map(|table| table.origin.as_str())
        .collect::<Vec<_>>()
        .join(", ")
}

pub fn fit(tables: &[Table]) -> Result<ServerModel> {
    let model = fit_anyway(tables)?;
    if model.fit_error() > MOST_ERROR {
        return Err(Error::input(format!(
            "{}: no batching server gives these times. Give runs of one replica that had no other \
             traffic",
            origins(tables)
        )));
    }
    Ok(model)
}

/// Gives the best model, however far off that is.
pub fn fit_anyway(tables: &[Table]) -> Result<ServerModel> {
    let records: Vec<&ReplayRecord> = tables
        .iter()
        .filter_map(|table| table.manifest.replay.as_ref())
        .collect();
    let known = known(&records);
    let server = identity(tables)?;
    let runs = tables
        .iter()
        .map(|table| runs::observed(table, MOST_STEPS / tables.len() as f64))
        .collect::<Result<Vec<_>>>()?;
    let measured = runs
        .iter()
        .flat_map(|run| &run.requests)
        .filter(|request| request.measured_ms(Latency::First).is_some())
        .count();
    if measured < FEWEST_MEASURED {
        return Err(Error::input(format!(
            "{}: only {} were timed, and a fit needs {FEWEST_MEASURED}. Give a moderate and a \
             saturating run of some hundred each",
            origins(tables),
            counted(measured, "request")
        )));
    }
    let without_some = Search::new(&runs, |index, run| !is_held_out(index, run)).run(known);
    let held_out_error = error_among(&runs, &without_some.settings, is_held_out);
    let settings = Search::new(&runs, |_, _| true)
        .refine(&without_some, 12)
        .settings;
    let published = [
        ("max_running", known.max_running.is_some()),
        ("batch_tokens", known.batch_tokens.is_some()),
        ("kv_tokens", known.kv_tokens.is_some()),
        ("block_tokens", known.block_tokens.is_some()),
    ];
    Ok(ServerModel {
        model_version: MODEL_VERSION,
        server,
        costs: settings.costs.rounded(),
        limits: Limits::of(&settings),
        published: published
            .iter()
            .filter(|(_, is)| *is)
            .map(|(name, _)| (*name).into())
            .collect(),
        context_tokens: records
            .iter()
            .filter_map(|record| record.server.context_tokens)
            .min(),
        several_replicas: records.iter().find_map(|record| record.sign_of_replicas()),
        tokens_per_step: speculation::of_tables(tables),
        held_out_error,
        own_error: Some(own_error(&runs, &settings)),
        seen: Seen {
            extra_costs: tables
                .iter()
                .any(|table| table.rows.iter().any(|row| has_extra_cost(&row))),
            ..seen(&runs, &settings)
        },
    })
}

fn known(records: &[&ReplayRecord]) -> Known {
    let setting = |setting| records.iter().find_map(|record| record.setting(setting));
    let positive = |name| setting(name).filter(|value| *value >= 1.0);
    let in_blocks = positive(Setting::KvBlocks)
        .zip(positive(Setting::BlockTokens))
        .map(|(blocks, tokens)| blocks * tokens);
    Known {
        max_running: positive(Setting::MaxRunning).map(|value| value as usize),
        batch_tokens: positive(Setting::BatchTokens).map(|value| value as u32),
        kv_tokens: positive(Setting::KvTokens)
            .or(in_blocks)
            .map(|value| value as u64),
        block_tokens: positive(Setting::BlockTokens).map(|value| value as u32),
        prefix_caching: setting(Setting::PrefixCaching).map(|value| value > 0.0),
    }
}

/// Runs of two servers would give a model of neither.
fn identity(tables: &[Table]) -> Result<BTreeMap<String, String>> {
    let mut facts: BTreeMap<String, String> = BTreeMap::new();
    let mut settings = BTreeMap::new();
    for (table, record) in tables
        .iter()
        .filter_map(|table| Some((table, table.manifest.replay.as_ref()?)))
    {
        let of_run = [
            ("dialect", record.server.dialect.clone()),
            ("version", record.server.version.clone().unwrap_or_default()),
        ];
        let mut of_run = of_run.into_iter().filter(|(_, value)| !value.is_empty());
        let other_fact = of_run
            .find(|(name, value)| facts.entry((*name).into()).or_insert(value.clone()) != value);
        let mut published = Setting::ALL
            .iter()
            .filter_map(|setting| Some((setting.word(), record.setting(*setting)?)));
        // The room that is left for a cache differs a little from start to start.
        let other_setting = published.find(|(name, value)| {
            (*settings.entry(*name).or_insert(*value) - value).abs() > 0.05 * value
        });
        if let Some(name) = other_fact
            .map(|(name, _)| name)
            .or(other_setting.map(|(name, _)| name))
        {
            return Err(Error::input(format!(
                "{}: its server's {name} differs from that of the runs before it. Fit each server \
                 on its own",
                table.origin
            )));
        }
        facts.insert("models".into(), record.models.join(", "));
        facts.extend(
            record
                .labels
                .iter()
                .map(|(label, value)| (format!("label {label}"), value.clone())),
        );
    }
    Ok(facts)
}

fn at<T: Copy + PartialOrd>(mut values: Vec<T>, q: f64) -> Option<T> {
    values.sort_unstable_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    values
        .get((q * values.len().checked_sub(1)? as f64).round() as usize)
        .copied()
}

fn own_error(runs: &[Observed], settings: &Settings) -> OwnError {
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

fn error_among(
    runs: &[Observed],
    settings: &Settings,
    counts: fn(usize, &Observed) -> bool,
) -> HeldOutError {
    let mut ttft_errors = Vec::new();
    let mut tpot_errors = Vec::new();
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
        if run
            .requests
            .iter()
            .any(|request| request.cached_tokens.is_some())
        {
            cache_errors.push(cached_share_error(run, &modelled).abs());
        }
    }
    let mean = |errors: &[f64]| {
        (!errors.is_empty())
            .then(|| (errors.iter().sum::<f64>() / errors.len() as f64 * 1e4).round() / 1e4)
    };
    HeldOutError {
        requests,
        ttft: mean(&ttft_errors).unwrap_or(0.0),
        tpot: mean(&tpot_errors),
        cached_share: mean(&cache_errors),
    }
}

/// How far the model's median and p95 are off, as absolute logarithms of ratios.
fn quantile_errors(requests: &[(&Request, &Modelled)], latency: Latency) -> Vec<f64> {
    let (real, model): (Vec<f64>, Vec<f64>) = requests
        .iter()
        .filter_map(|(request, modelled)| {
            request
                .measured_ms(latency)
                .zip(modelled.times.latency_ms(latency, request))
        })
        .unzip();
    [0.5, 0.95]
        .into_iter()
        .filter_map(|q| Some((at(model.clone(), q)? / at(real.clone(), q)?).ln().abs()))
        .collect()
}

fn seen(runs: &[Observed], settings: &Settings) -> Seen {
    let modelled: Vec<Modelled> = runs.iter().flat_map(|run| run.replay(settings)).collect();
    let requests = || runs.iter().flat_map(|run| &run.requests);
    // Only requests that were timed show anything, and a few at the start of a run show little.
    let timed = || {
        requests()
            .zip(&modelled)
            .filter(|(request, _)| request.measured_ms(Latency::First).is_some())
    };
    let range = |value: &dyn Fn((&Request, &Modelled)) -> u32| {
        [0.02, 1.0].map(|q| at(timed().map(value).collect(), q).unwrap_or(1))
    };
    let with_cache = Settings {
        cache_tokens: u64::MAX,
        ..settings.clone()
    };
    Seen {
        runs: runs.len(),
        extra_costs: false,
        requests: requests().count(),
        prompt_tokens: range(&|(request, _)| request.prompt_tokens),
        output_tokens: range(&|(request, _)| request.output_tokens),
        running_requests: range(&|(_, modelled)| modelled.load[0]),
        most_tokens_in_use: range(&|(_, modelled)| modelled.load[1])[1].max(1),
        shared_prefixes: runs
            .iter()
            .flat_map(|run| run.replay(&with_cache))
            .any(|modelled| modelled.cached_tokens > 0),
    }
}
