//! OpenTelemetry's spans in OTLP JSON, under the current names for generative AI, the older ones,
//! and vLLM's.

use std::collections::BTreeMap;

use super::builder::{Builder, Logged};
use super::deduplicator::Identity;
use super::field::Field;
use super::format::Format;
use super::prompt::Prompt;
use crate::import::TimeUnit::{Nanoseconds, Seconds};
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::seed;
use crate::trace::{Api, Measurement, Outcome};
use crate::wire::json::Json;

pub const FORMAT: Format = Format::new(
    InputFormat::Otlp,
    "OpenTelemetry spans",
    |record| record.has(&["resourceSpans"]) || record.get("batches").at(0).has(&["resource"]),
    || Box::new(read),
);

/// The last of each is OpenInference's.
const INPUT: [&str; 3] = [
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.prompt_tokens",
    "llm.token_count.prompt",
];
const OUTPUT: [&str; 3] = [
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
];
const MODEL: [&str; 3] = [
    "gen_ai.request.model",
    "gen_ai.response.model",
    "llm.model_name",
];
const CACHED: [&str; 4] = [
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "gen_ai.usage.cached_tokens",
    "gen_ai.usage.input_tokens.cached",
];
const WRITTEN: [&str; 3] = [
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.cache_write.input_tokens",
];

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let resources = record
        .column("resourceSpans")
        .or(record.get("batches"))
        .items();
    let scopes = resources.flat_map(|own| {
        own.column("scopeSpans")
            .or(own.column("instrumentationLibrarySpans"))
            .items()
    });
    // One bad span must not cost the others of its batch.
    scopes
        .flat_map(|scope| scope.get("spans").items())
        .map(|span| read_span(span, rows))
        .fold(Ok(()), Result::and)
}

/// An attribute's value without its type.
fn plain<'a>(typed: &'a Json) -> Json<'a> {
    match typed.fields().next() {
        Some(("arrayValue", list)) => {
            Json::List(list["values"].items().iter().map(plain).collect())
        }
        Some(("kvlistValue", pairs)) => attributes(pairs["values"].items().iter()),
        Some((_, value)) => value.borrowed(),
        None => Json::Null,
    }
}

fn attributes<'a>(pairs: impl Iterator<Item = &'a Json<'a>>) -> Json<'a> {
    Json::object(pairs.map(|pair| (pair["key"].text_or_empty(), plain(&pair["value"]))))
}

/// Older libraries flatten messages into `gen_ai.prompt.0.role` and the like.
fn numbered<'a>(
    fields: impl Iterator<Item = (&'a str, &'a Json<'a>)>,
    prefix: &str,
) -> Vec<Json<'a>> {
    let mut items: BTreeMap<u32, Vec<(&str, &Json)>> = BTreeMap::new();
    for (name, value) in fields {
        let Some((number, name)) = name
            .strip_prefix(prefix)
            .and_then(|rest| rest.split_once('.'))
        else {
            continue;
        };
        items
            .entry(number.parse().unwrap_or(0))
            .or_default()
            .push((name, value));
    }
    let item = |fields: Vec<(&'a str, &'a Json<'a>)>| {
        let calls = if prefix == "tool_calls." {
            Vec::new()
        } else {
            numbered(fields.iter().copied(), "tool_calls.")
        };
        let calls = calls.into_iter().map(|call| {
            let id = Json::Text(call["id"].text_or_empty().to_owned().into());
            Json::object([("id", id), ("function", call)])
        });
        let own = fields.iter().map(|(name, value)| (*name, value.borrowed()));
        Json::object(own.chain([("tool_calls", Json::List(calls.collect()))]))
    };
    items.into_values().map(item).collect()
}

/// `None` for a span that is no request to a model.
fn api_of(span: Field, own: Field, has_failed: bool) -> Option<Api> {
    match own
        .any(&["gen_ai.operation.name", "llm.request.type"])
        .text()
    {
        Some(operation) => {
            let is_request = [
                "chat",
                "completion",
                "generate",
                "embed",
                "responses",
                "messages",
                "rerank",
            ];
            outcomes::api_of_call(operation)
                .filter(|_| is_request.iter().any(|word| operation.contains(word)))
        }
        None => {
            // A workflow's span may carry the totals of its requests, but it names no model.
            let has_model = own.any(&MODEL).is_set();
            let is_request = own.any(&INPUT).is_set()
                && (has_model || own.get("gen_ai.latency.e2e").is_set())
                || has_failed && has_model;
            (is_request || span.get("name").is("llm_request")).then_some(Api::Chat)
        }
    }
}

fn read_span(span: Field, rows: &mut Builder) -> Result<(), String> {
    let trace = seed::of_text(span.column("traceId").text().unwrap_or_default());
    let key_of = |name| Some(seed::mix(trace, seed::of_text(span.column(name).text()?)));
    // Some libraries put the messages into events.
    let of_events = span
        .get("events")
        .items()
        .flat_map(|event| event.json()["attributes"].items());
    let own = attributes(of_events.chain(span.json()["attributes"].items()));
    let own = span.with(&own);
    let code = span.get("status").get("code");
    let has_failed = matches!(&*code.json().flattened(), "2" | "STATUS_CODE_ERROR")
        || own.get("error.type").is_set();
    let api = api_of(span, own, has_failed);
    // What a tool or an agent asks of a model is a request of its own.
    if let (Some(own_key), Some(parent)) = (key_of("spanId"), key_of("parentSpanId"))
        && (api.is_some()
            || !own
                .any(&["gen_ai.operation.name", "gen_ai.tool.name"])
                .is_set())
    {
        rows.deduplicator.nest(own_key, parent);
    }
    let Some(api) = api else {
        rows.leave_out("spans that are no request to a model");
        return Ok(());
    };
    let [input, output, system, tools] = [
        own.any(&["gen_ai.input.messages", "gen_ai.prompt"]),
        own.any(&["gen_ai.output.messages", "gen_ai.completion"]),
        own.get("gen_ai.system_instructions"),
        own.get("gen_ai.tool.definitions"),
    ]
    .map(Field::parsed);
    let [old_input, old_output, old_tools] = [
        "gen_ai.prompt.",
        "gen_ai.completion.",
        "llm.request.functions.",
    ]
    .map(|prefix| Json::List(numbered(own.json().fields(), prefix)));
    let most_tokens = own.get("gen_ai.request.max_tokens").count();
    let parameters =
        Json::object(most_tokens.map(|tokens| ("max_tokens", Json::Number(tokens.into()))));
    let arrival_us = span
        .column("startTimeUnixNano")
        .micros(Nanoseconds)
        .filter(|us| *us > 0);
    let end_us = span.column("endTimeUnixNano").micros(Nanoseconds);
    let is_server = own.get("gen_ai.latency.e2e").is_set() || span.get("name").is("llm_request");
    let cached_tokens = own.any(&CACHED).count();
    // Some libraries pass Anthropic's count on, which leaves the cache's share out.
    let through_cache = cached_tokens
        .unwrap_or(0)
        .saturating_add(own.any(&WRITTEN).count().unwrap_or(0));
    let whole = |tokens: u32| {
        if tokens < through_cache {
            tokens.saturating_add(through_cache)
        } else {
            tokens
        }
    };
    let status = own
        .any(&["http.response.status_code", "error.type"])
        .json()
        .flattened();
    let failure =
        outcomes::of_status(&status).filter(|(outcome, _)| has_failed && *outcome != Outcome::Ok);
    let reasons = own.get("gen_ai.response.finish_reasons").json().flattened();
    let row = rows.row_of(Logged {
        id: None,
        arrival_us,
        api,
        model: own.any(&MODEL).text(),
        stream: own
            .any(&[
                "gen_ai.request.stream",
                "llm.is_streaming",
                "gen_ai.is_streaming",
            ])
            .flag(),
        names: Logged::session(own.any(&["gen_ai.conversation.id", "session.id"]).text()),
        prompt: Some(Prompt {
            content: input.field().json().or(&old_input),
            reply: output.field().json().or(&old_output),
            system: system.field().json(),
            tools: tools.field().json().or(&old_tools),
            parameters: &parameters,
        }),
        made_calls: reasons.contains("tool_"),
        served: Measurement {
            outcome: Some(failure.map_or(
                if has_failed {
                    Outcome::HttpError
                } else {
                    Outcome::Ok
                },
                |own| own.0,
            )),
            status: failure.and_then(|(_, status)| status),
            input_tokens: own.any(&INPUT).count().map(whole),
            output_tokens: own.any(&OUTPUT).count(),
            cached_tokens,
            reasoning_tokens: own
                .any(&[
                    "gen_ai.usage.reasoning.output_tokens",
                    "gen_ai.usage.reasoning_tokens",
                ])
                .count(),
            ttft_us: own
                .any(&[
                    "gen_ai.response.time_to_first_chunk",
                    "gen_ai.latency.time_to_first_token",
                ])
                .micros(Seconds),
            e2e_us: own
                .get("gen_ai.latency.e2e")
                .micros(Seconds)
                .or(Logged::until(arrival_us, end_us)),
            ..Measurement::default()
        },
    })?;
    if is_server {
        rows.tally
            .say("a server writes no span for a request that failed or whose client left");
    }
    let id = own
        .any(&["gen_ai.response.id", "gen_ai.request.id"])
        .text()
        .map(seed::of_text);
    let identity = id
        .or(key_of("spanId"))
        .map(|id| Identity::new(id, InputFormat::Otlp).in_span(key_of("spanId"), is_server));
    rows.add(row, identity);
    Ok(())
}
