//! Langfuse's observations, as its export and its API give them.

use super::format::Format;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, CacheCounts, InputCount, Logged, Prompt};
use crate::seed;
use crate::trace::{Api, Measurement, Outcome};
use crate::wire::json::Json;

pub const FORMAT: Format = Format::log(
    InputFormat::Langfuse,
    "Langfuse's observations",
    |record| {
        record.has(&["trace_id", "type"])
            && (record.has(&["usage_details"]) || record.has(&["usage", "level"]))
    },
    read,
);

/// Reads the token counts, which should not overlap: `input` leaves out `input_cached_tokens`. Some
/// senders break that rule.
fn counts(usage: Field) -> (Measurement, CacheCounts) {
    // The older API could also count characters or seconds.
    if usage.get("unit").is_set() && !usage.get("unit").is("tokens") {
        return Default::default();
    }
    let has_any = |name: &str, words: &[&str]| words.iter().any(|word| name.contains(word));
    let sum = |is_wanted: &dyn Fn(&str) -> bool| {
        let wanted = usage
            .fields()
            .filter(|(name, _)| is_wanted(name) && !name.to_lowercase().contains("cost"));
        wanted
            .filter_map(|(_, count)| count.count())
            .reduce(u32::saturating_add)
    };
    let is_output = |name: &str| {
        has_any(
            name,
            &[
                "output",
                "completion",
                "reasoning",
                "candidates",
                "thoughts",
            ],
        )
    };
    let is_cache = |name: &str| name.contains("cache");
    let is_written = |name: &str| is_cache(name) && has_any(name, &["creation", "write"]);
    let cached_tokens = sum(&|name| is_cache(name) && !is_written(name));
    let written = sum(&is_written);
    let mut input_tokens =
        sum(&|name| !is_output(name) && !is_cache(name) && has_any(name, &["input", "prompt"]));
    let mut output_tokens = sum(&is_output);
    // Langfuse makes up a missing total by adding all counts, and such a total shows nothing.
    let of_all = [input_tokens, output_tokens, cached_tokens, written]
        .into_iter()
        .flatten()
        .reduce(u32::saturating_add);
    let total = usage
        .any(&["total", "total_tokens"])
        .count()
        .filter(|total| Some(*total) != of_all);
    let plain_input = usage
        .any(&["input", "prompt_tokens", "input_tokens"])
        .count();
    let plain_output = usage
        .any(&["output", "completion_tokens", "output_tokens"])
        .count();
    let plain_sum = plain_input.map(|input| input.saturating_add(plain_output.unwrap_or(0)));
    let with_reads = plain_sum.map(|sum| sum.saturating_add(cached_tokens.unwrap_or(0)));
    if total.is_some() && [plain_sum, with_reads].contains(&total) {
        (input_tokens, output_tokens) = (plain_input, plain_output);
    }
    // Gemini's own count covers the whole prompt.
    let whole = usage.get("prompt_token_count").count();
    let served = Measurement {
        input_tokens: whole.or(input_tokens),
        output_tokens,
        cached_tokens,
        reasoning_tokens: sum(&|name| name.contains("reasoning")),
        ..Measurement::default()
    };
    // Each SDK has its own names for what went through the cache.
    let names = usage
        .fields()
        .filter(|(name, _)| is_cache(name) && !is_written(name));
    let cache = CacheCounts {
        input: if whole.is_some() {
            InputCount::Includes
        } else {
            InputCount::MayExclude
        },
        written,
        total,
        sender: seed::mix(
            total.is_some().into(),
            names
                .map(|(name, _)| seed::of_text(name))
                .min()
                .unwrap_or(0),
        ),
    };
    (served, cache)
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let kind = record.column("type");
    if !kind.is("generation") && !kind.is("embedding") {
        rows.leave_out("observations that are no generation");
        return Ok(());
    }
    let has_failed = record.column("level").is("error");
    let end = record.column("end_time").stamp();
    if end.is_none() && !has_failed {
        rows.leave_out("generations that had not ended");
        return Ok(());
    }
    let [usage, input, output, tools, parameters] = [
        "usage_details",
        "input",
        "output",
        "tool_definitions",
        "model_parameters",
    ]
    .map(|name| record.column(name).parsed());
    let usage = if usage.field().fields().next().is_some() {
        usage.field()
    } else {
        record.get("usage")
    };
    let model = record
        .column("provided_model_name")
        .or(record.column("model"))
        .text();
    let arrival = record.column("start_time").stamp();
    let (served, cache) = counts(usage);
    // Vercel's SDK has the provider's name as the parameter `system`.
    let settings = parameters
        .field()
        .json()
        .fields()
        .filter(|(name, _)| *name != "system");
    let settings = Json::object(settings.map(|(name, value)| (name, value.borrowed())));
    let ttft_us = Logged::until(arrival, record.column("completion_start_time").stamp());
    let e2e_us = Logged::until(arrival, end);
    let logged = Logged {
        id: record.column("id").text(),
        arrival,
        stream: parameters.field().get("stream").flag(),
        cache,
        api: if kind.is("embedding") || model.is_some_and(|name| name.contains("embed")) {
            Api::Embeddings
        } else {
            Api::Chat
        },
        model,
        names: Logged::session(record.column("session_id").text()),
        prompt: Some(Prompt {
            tools: tools.field().json(),
            parameters: &settings,
            ..Prompt::new(input.field().json(), output.field().json())
        }),
        made_calls: record
            .column("tool_call_names")
            .parsed()
            .field()
            .at(0)
            .is_set(),
        served: Measurement {
            outcome: Some(if has_failed {
                Outcome::HttpError
            } else {
                Outcome::Ok
            }),
            ttft_us,
            e2e_us,
            ..served
        },
        ..Logged::default()
    };
    add(record, logged, rows)
}

fn add(record: Field, logged: Logged, rows: &mut Builder) -> Result<(), String> {
    let Some(mut pending) = rows.row_of(record, logged)? else {
        return Ok(());
    };
    // A framework and the client under it may each report one request.
    let [trace, span, parent] =
        ["trace_id", "id", "parent_observation_id"].map(|name| record.column(name).hash());
    if let Some(span) = span {
        rows.add_span(trace.unwrap_or(0), span, parent, true);
    }
    pending.identity = pending.identity.map(|identity| identity.in_span(span));
    rows.add(pending);
    Ok(())
}
