//! What a model of one replica leaves out of a trace, and what speaks against the model itself.

use std::collections::BTreeMap;

use crate::analysis::{Caveat, CaveatDetail};
use crate::dispatch::{Demand, Overflow};
use crate::error::{Error, Result};
use crate::fit::{self, ServerModel};
use crate::keyword::Keyword;
use crate::trace::speculation::LEAST_GAIN;
use crate::trace::{CountSource, Loss, Losses, Name, Part, Reason, Row, Table};
use crate::units::{count, counted};

pub struct Unmodelled {
    /// The model that most requests are for.
    main_model: Option<Name>,
    /// The most tokens that one request may have, by the context or by the KV cache.
    most_tokens: Option<u64>,
    has_seen_extra_costs: bool,
}

/// The tokens of a request's prompt and reply, in its longest sequence.
fn tokens_of(row: &Row) -> u64 {
    let prompts = row
        .shape
        .parts
        .iter()
        .filter(|part| **part == Part::Input)
        .count()
        .max(1) as u32;
    u64::from(row.asked_input().unwrap_or(0) / prompts)
        + u64::from(row.asked_output().unwrap_or(0) / row.sequences())
}

impl Unmodelled {
    /// Without a `model`, the result has only what every model leaves out.
    pub fn of(trace: &Table, model: Option<&ServerModel>) -> Self {
        let mut requests: BTreeMap<Name, usize> = BTreeMap::new();
        if trace.rows.contents().models.len() > 1 {
            trace
                .rows
                .iter()
                .filter(|row| !row.is_never_sent())
                .filter_map(|row| row.shape.model)
                .for_each(|name| *requests.entry(name).or_default() += 1);
        }
        let limits = model
            .iter()
            .flat_map(|model| [model.context_tokens.map(u64::from), model.limits.kv_tokens])
            .flatten()
            .min();
        Self {
            main_model: requests
                .into_iter()
                .max_by_key(|(_, requests)| *requests)
                .map(|(name, _)| name),
            most_tokens: limits,
            has_seen_extra_costs: model.is_none_or(|model| model.seen.extra_costs),
        }
    }

    pub fn losses_of(&self, row: &Row) -> Losses {
        let is_for_other = self
            .main_model
            .as_ref()
            .zip(row.shape.model.as_ref())
            .is_some_and(|(main, asked)| main != asked);
        let mut losses = Losses::default();
        losses.add_if(
            Demand::of(row) == Err(Reason::NoTokenCounts),
            Loss::NoCounts,
        );
        losses.add_if(is_for_other, Loss::OtherModel);
        losses.add_if(
            self.most_tokens.is_some_and(|most| tokens_of(row) > most),
            Loss::OverContext,
        );
        losses.add_if(
            !self.has_seen_extra_costs && fit::has_extra_cost(row),
            Loss::NotModelled,
        );
        losses
    }
}

/// Fails if any request of the trace is longer than the context. A real run would meet only a few
/// minutes of the trace, and could miss that request.
pub fn refuse_over_context(
    trace: &Table,
    context_tokens: Option<u32>,
    overflow: Overflow,
) -> Result<()> {
    if overflow != Overflow::Stop {
        return Ok(());
    }
    let Some(context) = context_tokens else {
        return Ok(());
    };
    let over = trace
        .rows
        .iter()
        .filter(|row| !row.is_never_sent())
        .map(|row| tokens_of(&row))
        .filter(|tokens| *tokens > context.into());
    match over.fold((0usize, 0), |(requests, longest), tokens| {
        (requests + 1, tokens.max(longest))
    }) {
        (0, _) => Ok(()),
        (requests, longest) => Err(Error::input(format!(
            "{} of {} do not fit the server's context ({} tokens); the longest needs {}. Raise \
             the server's context, or choose --on-overflow skip or clamp",
            count(requests),
            counted(trace.rows.len(), "request"),
            count(context),
            count(longest)
        ))),
    }
}

pub fn has_priorities(trace: &Table) -> bool {
    let mut priorities = trace.rows.iter().map(|row| row.shape.priority());
    let first = priorities.next();
    priorities.any(|other| Some(other) != first)
}

/// The model of a file that serves a trace of one model.
pub fn model_for<'a>(models: &'a ServerModel, trace: &Table) -> Result<&'a ServerModel> {
    if models.name.is_none() {
        return Ok(models);
    }
    let asked = Vec::from_iter(&trace.rows.contents().models);
    let named = asked
        .first()
        .filter(|_| asked.len() == 1)
        .and_then(|name| models.named(name));
    named.ok_or_else(|| {
        let names = models.name.iter().chain(models.other_models.keys());
        Error::input(format!(
            "{}: the file of models has {}. Keep the requests of one of them with --where model=NAME",
            trace.origin,
            Vec::from_iter(names.map(|name| name.escape_debug().to_string())).join(", ")
        ))
    })
}

pub fn caveats_about(model: &ServerModel, trace: &Table) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    if let Some(speculation) = model
        .tokens_per_step
        .filter(|tokens| tokens.on_natural_text >= LEAST_GAIN)
    {
        let recorded = trace.rows.contents().recorded_tokens_per_step();
        let is_recorded = recorded.is_some();
        // A gateway that batches tokens gives large chunks too.
        let is_by_chunks = |row: Row| row.served.steps_source == Some(CountSource::Estimate);
        if let Some(recorded) = recorded
            && recorded > LEAST_GAIN.powi(2) * speculation.on_natural_text
            && trace.rows.iter().any(is_by_chunks)
        {
            caveats.push(CaveatDetail::LargeChunks { recorded }.narrowing());
        }
        let detail = CaveatDetail::ModelledAcceptance {
            natural: speculation.on_natural_text,
            is_recorded,
        };
        caveats.push(if is_recorded {
            detail.note()
        } else {
            detail.narrowing()
        });
    }
    if let Some((limit, value)) = model.untried_limit() {
        caveats.push(CaveatDetail::UntriedLimit { limit, value }.no_verdict());
    }
    if model.scheduler.queue_order.is_none() && has_priorities(trace) {
        caveats.push(CaveatDetail::AssumedOrder(model.queue_order().word()).narrowing());
    }
    if model.seen.unnamed_replica && model.several_replicas.is_none() {
        caveats.push(CaveatDetail::UnnamedReplica.narrowing());
    }
    if let Some(sign) = model.several_replicas {
        caveats.push(CaveatDetail::SeveralReplicas(sign).no_verdict());
    }
    if !model.explains_its_runs() {
        let poor_fit = CaveatDetail::PoorFit {
            error: model.fit_error(),
            by_cache: model.misses_cache_hits(),
        };
        caveats.push(poor_fit.no_verdict());
    }
    caveats
}
