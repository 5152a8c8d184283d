//! Fits the simulated server to runs on a real one, without any I/O.

mod caches;
mod coverage;
mod decode_steps;
mod engines;
mod errors;
mod extrapolation;
mod lockstep;
mod model;
mod observed;
mod parts;
mod runs;
mod search;
mod speculation;
#[cfg(test)]
mod tests;
mod what_if;

use std::collections::BTreeMap;

use errors::{beside_the_model, error_among, own_error};
pub use extrapolation::{Extrapolation, OperatingPoint};
use model::{Limits, MODEL_VERSION, Scheduler, Seen};
pub use model::{MOST_RANKS, ServerModel, has_more_hits};
use observed::{Latency, Observed};
use search::{Known, Search, rough_loss};
pub use what_if::WhatIf;

use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::sim::model::fleet::ModelledFleet;
use crate::sim::model::router::Router;
use crate::sim::{QueueOrder, Settings};
use crate::trace::{Part, ReplayRecord, ReplicaSign, Row, Setting, Table};
use crate::units::counted;

/// One replay of all runs takes about this many steps, so that the search's thousands of them take
/// seconds.
const MOST_STEPS: f64 = 70_000.0;
/// A fit needs at least this many requests that were timed.
const FEWEST_MEASURED: usize = 40;
/// A model whose times are further off than this describes some other server.
const MOST_ERROR: f64 = 1.0;

/// Another layout is named as the cause of a poor fit if it cuts the loss to this share.
const GAIN_OF_A_CAUSE: f64 = 0.5;
/// Priorities have mattered in a run if ignoring or honouring them changes its times by this factor.
const EFFECT_OF_PRIORITIES: f64 = 1.2;

/// What the user has said of the server behind the address.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub is_split: bool,
    pub ranks: Option<u32>,
}

impl Layout {
    /// The replicas behind the address, and the ranks of each.
    pub fn of_target(self, records: &[&ReplayRecord]) -> (ModelledFleet, u32) {
        let count = |setting| {
            let value = records.iter().find_map(|record| record.setting(setting));
            value.map(|value| (value as u32).min(MOST_RANKS))
        };
        let fleet = ModelledFleet {
            replicas: count(Setting::Workers).unwrap_or(1).max(1),
            prefill_replicas: count(Setting::PrefillWorkers)
                .unwrap_or(0)
                .max(self.is_split.into()),
            router: Router::RoundRobin,
        };
        (
            fleet,
            self.ranks.or(count(Setting::Ranks)).unwrap_or(1).max(1),
        )
    }
}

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

pub fn fit(tables: &[Table], layout: Layout) -> Result<ServerModel> {
    let model = fit_anyway(tables, layout)?;
    if model.fit_error() > MOST_ERROR {
        return Err(Error::input(format!(
            "{}: no batching server gives these times. {}",
            origins(tables),
            cause_of_poor_fit(tables, &model, layout)?
        )));
    }
    Ok(model)
}

fn observed(tables: &[Table], fleet: ModelledFleet) -> Result<Vec<Observed>> {
    let mut runs = Vec::new();
    for table in tables {
        runs.extend(runs::observed(
            table,
            MOST_STEPS / tables.len() as f64,
            fleet,
        )?);
    }
    Ok(runs)
}

fn cause_of_poor_fit(
    tables: &[Table],
    model: &ServerModel,
    layout: Layout,
) -> Result<&'static str> {
    let runs = observed(tables, model.measured_on)?;
    let loss_as = |prefill_replicas, ranks| {
        let fleet = ModelledFleet {
            prefill_replicas,
            ..model.measured_on
        };
        let known = Known {
            ranks: Some(ranks),
            ..Known::default()
        };
        rough_loss(&engines::on_fleet(fleet, &runs), known)
    };
    let (prefill_replicas, ranks) = (model.measured_on.prefill_replicas, model.scheduler.ranks);
    let clearly_less = GAIN_OF_A_CAUSE * loss_as(prefill_replicas, ranks);
    Ok(if model.misses_cache_hits() {
        "It has more cache hits than one replica could. If it is several, name each in the column \
         `replica`"
    } else if !layout.is_split && loss_as(1, ranks) < clearly_less {
        "They look like those of separate prefill and decode replicas; if so, add --split"
    } else if loss_as(prefill_replicas, 4 * ranks) < clearly_less {
        "They look like those of several replicas or ranks behind a gateway. Name each replica in \
         the column `replica`, or give --ranks"
    } else {
        "Give runs of one replica that had no other traffic"
    })
}

/// Gives the best model, however far off that is.
pub fn fit_anyway(tables: &[Table], layout: Layout) -> Result<ServerModel> {
    let records: Vec<&ReplayRecord> = tables
        .iter()
        .filter_map(|table| table.manifest.replay.as_ref())
        .collect();
    let server = identity(tables)?;
    let (mut fleet, ranks) = layout.of_target(&records);
    let mut known = Known {
        ranks: Some(ranks),
        ..known(&records)
    };
    let mut runs = observed(tables, fleet)?;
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
    let caches = ranks * fleet.replicas.max(fleet.prefill_replicas);
    if caches > 1 {
        (runs, known) = engines::likeliest(runs, known);
        fleet = runs[0].fleet;
    }
    let without_some = Search::new(&runs, |index, run| !is_held_out(index, run)).run(known);
    let held_out_error = error_among(&runs, &without_some.settings, is_held_out);
    let with_all = Search::new(&runs, |_, _| true);
    let settings = with_all
        .refine(&with_all.with_host_cache(without_some), 12)
        .settings;
    let is_unnamed = |table: &Table| {
        let first = table.rows.iter().find(Row::succeeded).unwrap_or_default();
        first.run.lag_us.is_none() && first.served.replica.is_none()
    };
    let unnamed_replica =
        layout.ranks.is_none() && !layout.is_split && tables.iter().any(is_unnamed);
    let mut sign = records.iter().find_map(|record| record.sign_of_replicas());
    if unnamed_replica && sign.is_none() {
        let mut unnamed = tables.iter().filter(|table| is_unnamed(table));
        sign = unnamed
            .any(lockstep::shows_several_replicas)
            .then_some(ReplicaSign::Times);
    }
    let published = [
        ("max_running", known.max_running == Some(settings.slots)),
        (
            "batch_tokens",
            known.batch_tokens == Some(settings.batch_tokens),
        ),
        (
            "kv_tokens",
            known.kv_tokens.is_some() && known.kv_tokens == settings.kv_tokens,
        ),
        ("block_tokens", known.block_tokens.is_some()),
    ];
    Ok(ServerModel {
        model_version: MODEL_VERSION,
        server,
        scheduler: Scheduler {
            ranks,
            ranks_in_step: settings.ranks_in_step,
            ranks_by_load: settings.ranks_by_load,
            prefills_first: settings.prefills_first,
            queue_order: shown_order(&runs, &settings),
        },
        measured_on: fleet,
        runs: runs
            .iter()
            .map(|run| beside_the_model(run, &settings))
            .collect(),
        other_models: BTreeMap::new(),
        name: None,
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
        several_replicas: sign.filter(|sign| !sign.is_explained_by(caches)),
        tokens_per_step: speculation::of_tables(tables),
        held_out_error,
        own_error: Some(own_error(&runs, &settings)),
        seen: Seen {
            extra_costs: tables
                .iter()
                .any(|table| table.rows.iter().any(|row| has_extra_cost(&row))),
            unnamed_replica,
            ..coverage::seen(&runs, &settings)
        },
    })
}

/// The order of the queue, if the runs would have gone otherwise under another.
fn shown_order(runs: &[Observed], settings: &Settings) -> Option<QueueOrder> {
    let has_mattered = |run: &Observed| {
        let [by_arrival, by_priority] =
            [QueueOrder::Arrival, QueueOrder::LowerFirst].map(|queue_order| {
                run.replay(&Settings {
                    queue_order,
                    ..settings.clone()
                })
            });
        let changes = (run.requests.iter().zip(by_arrival).zip(by_priority)).filter_map(
            |((request, a), b)| {
                let [a, b] = [a, b].map(|own| own.times.latency_ms(Latency::First, request));
                Some((a? / b?).ln().abs())
            },
        );
        at(changes.collect(), 0.75) > Some(EFFECT_OF_PRIORITIES.ln())
    };
    let is_shown = settings.queue_order != QueueOrder::Arrival
        || runs
            .iter()
            .filter(|run| run.has_priorities())
            .any(has_mattered);
    is_shown.then_some(settings.queue_order)
}

fn known(records: &[&ReplayRecord]) -> Known {
    let setting = |setting| records.iter().find_map(|record| record.setting(setting));
    let positive = |name| setting(name).filter(|value| *value >= 1.0);
    let is_dialect = |name| records.iter().any(|record| record.server.dialect == name);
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
        prefills_first: is_dialect("sglang"),
        ranks_by_load: is_dialect("vllm"),
        ..Known::default()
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
