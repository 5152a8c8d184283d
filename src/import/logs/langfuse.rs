//! Langfuse's observations, as its export and its API give them.

use super::builder::{Builder, Logged};
use super::deduplicator::Identity;
use super::field::Field;
use super::format::Format;
use super::prompt::Prompt;
use crate::import::input_format::InputFormat;
use crate::seed;
use crate::trace::{Api, Measurement, Outcome};

pub const FORMAT: Format = Format::new(
    InputFormat::Langfuse,
    "Langfuse's observations",
    |record| {
        record.has(&["trace_id", "type"])
            && (record.has(&["usage_details"]) || record.has(&["usage", "level"]))
    },
    || Box::new(read),
);

/// Reads the token counts, which should not overlap: `input` leaves out `input_cached_tokens`. Some
/// senders break that rule, and their total then shows it.
fn counts(usage: Field) -> Measurement {
    // The older API could also count characters or seconds.
    if usage.get("unit").is_set() && !usage.get("unit").is("tokens") {
        return Measurement::default();
    }
    let sum = |is_wanted: &dyn Fn(&str) -> bool| {
        let wanted = usage
            .fields()
            .filter(|(name, _)| is_wanted(name) && !name.to_lowercase().contains("cost"));
        wanted
            .filter_map(|(_, count)| count.count())
            .reduce(u32::saturating_add)
    };
    let is_output = |name: &str| {
        [
            "output",
            "completion",
            "reasoning",
            "candidates",
            "thoughts",
        ]
        .iter()
        .any(|word| name.contains(word))
    };
    let is_input = |name: &str| {
        !is_output(name)
            && ["input", "prompt", "cache"]
                .iter()
                .any(|word| name.contains(word))
    };
    let [plain_input, plain_output] = [
        ["input", "prompt_tokens", "input_tokens"],
        ["output", "completion_tokens", "output_tokens"],
    ]
    .map(|names| usage.any(&names).count());
    let cached_tokens = sum(&|name| {
        name.contains("cache") && !name.contains("creation") && !name.contains("write")
    });
    let total = usage.any(&["total", "total_tokens"]).count();
    let overlaps = total.is_some()
        && total == plain_input.map(|input| input.saturating_add(plain_output.unwrap_or(0)))
        && plain_input >= cached_tokens;
    Measurement {
        // Gemini's `prompt_token_count` covers the whole prompt, and so does the plain count where
        // the counts overlap.
        input_tokens: usage.get("prompt_token_count").count().or(if overlaps {
            plain_input
        } else {
            sum(&is_input)
        }),
        output_tokens: if overlaps {
            plain_output
        } else {
            sum(&is_output)
        },
        cached_tokens,
        reasoning_tokens: sum(&|name| name.contains("reasoning")),
        ..Measurement::default()
    }
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let kind = record.column("type");
    let [span, parent] =
        ["id", "parent_observation_id"].map(|name| record.column(name).text().map(seed::of_text));
    if !kind.is("generation") && !kind.is("embedding") {
        rows.leave_out("observations that are no generation");
        return Ok(());
    }
    let has_failed = record.column("level").is("error");
    let end_us = record.column("end_time").instant();
    if end_us.is_none() && !has_failed {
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
    let arrival_us = record.column("start_time").instant();
    let row = rows.row_of(Logged {
        arrival_us,
        api: if kind.is("embedding") || model.is_some_and(|name| name.contains("embed")) {
            Api::Embeddings
        } else {
            Api::Chat
        },
        model,
        names: Logged::session(record.column("session_id").text()),
        prompt: Some(Prompt {
            tools: tools.field().json(),
            parameters: parameters.field().json(),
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
            ttft_us: Logged::until(arrival_us, record.column("completion_start_time").instant()),
            e2e_us: Logged::until(arrival_us, end_us),
            ..counts(usage)
        },
        ..Logged::default()
    })?;
    // A framework and the client under it may each report one request.
    if let (Some(span), Some(parent)) = (span, parent) {
        rows.deduplicator.nest(span, parent);
    }
    rows.add(
        row,
        span.map(|id| Identity::new(id, InputFormat::Langfuse).in_span(span)),
    );
    Ok(())
}
