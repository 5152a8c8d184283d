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
use crate::trace::{Api, Measurement, Outcome, Row};
use crate::wire::json::Json;

pub const FORMAT: Format = Format::new(
    InputFormat::Otlp,
    "OpenTelemetry spans",
    |record| record.has(&["resourceSpans"]) || record.get("batches").at(0).has(&["resource"]),
    || Box::new(read),
);

/// The names of attributes, in order of preference. The last name in `INPUT`, `OUTPUT` and `MODEL`
/// is OpenInference's.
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
const REASONING: [&str; 2] = [
    "gen_ai.usage.reasoning.output_tokens",
    "gen_ai.usage.reasoning_tokens",
];
const STREAM: [&str; 3] = [
    "gen_ai.request.stream",
    "llm.is_streaming",
    "gen_ai.is_streaming",
];
const TTFT: [&str; 2] = [
    "gen_ai.response.time_to_first_chunk",
    "gen_ai.latency.time_to_first_token",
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
    let scopes = resources.flat_map(|resource| {
        resource
            .column("scopeSpans")
            .or(resource.column("instrumentationLibrarySpans"))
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
        Some(("kvlistValue", pairs)) => object_of(pairs["values"].items().iter()),
        Some((_, value)) => value.borrowed(),
        None => Json::Null,
    }
}

fn object_of<'a>(pairs: impl Iterator<Item = &'a Json<'a>>) -> Json<'a> {
    Json::object(pairs.map(|pair| (pair["key"].text_or_empty(), plain(&pair["value"]))))
}

/// Rebuilds a list of messages that an older library has flattened into `gen_ai.prompt.0.role` and
/// the like.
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
        let fields = fields.iter().map(|(name, value)| (*name, value.borrowed()));
        Json::object(fields.chain([("tool_calls", Json::List(calls.collect()))]))
    };
    items.into_values().map(item).collect()
}

/// The API that a span called. `None` for a span that is no request to a model.
fn api_of(span: Field, attributes: Field) -> Option<Api> {
    match attributes
        .any(&["gen_ai.operation.name", "llm.request.type"])
        .text()
    {
        Some(operation) => {
            let request_words = [
                "chat",
                "completion",
                "generate",
                "embed",
                "responses",
                "messages",
                "rerank",
            ];
            if request_words.iter().any(|word| operation.contains(word)) {
                outcomes::api_of_call(operation)
            } else {
                None
            }
        }
        None => {
            // A workflow's span may carry the totals of its requests, but it names no model.
            let has_model = attributes.any(&MODEL).is_set();
            let is_request = attributes.any(&INPUT).is_set()
                && (has_model || attributes.get("gen_ai.latency.e2e").is_set())
                || has_failed(span, attributes) && has_model;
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
    let attributes = object_of(of_events.chain(span.json()["attributes"].items()));
    let attributes = span.with(&attributes);
    let api = api_of(span, attributes);
    // The spans of tools and agents are not nested, because what they ask of a model is a request
    // of its own.
    if let (Some(key), Some(parent)) = (key_of("spanId"), key_of("parentSpanId"))
        && (api.is_some()
            || !attributes
                .any(&["gen_ai.operation.name", "gen_ai.tool.name"])
                .is_set())
    {
        rows.deduplicator.nest(key, parent);
    }
    let Some(api) = api else {
        rows.leave_out("spans that are no request to a model");
        return Ok(());
    };
    let row = row_of(span, attributes, api, rows)?;
    let id = attributes
        .any(&["gen_ai.response.id", "gen_ai.request.id"])
        .text()
        .map(seed::of_text);
    let mut identity = id
        .or(key_of("spanId"))
        .map(|id| Identity::new(id, InputFormat::Otlp).in_span(key_of("spanId")));
    if attributes.get("gen_ai.latency.e2e").is_set() || span.get("name").is("llm_request") {
        rows.tally
            .say("a server writes no span for a request that failed or whose client left");
        identity = identity.map(Identity::by_server);
    }
    rows.add(row, identity);
    Ok(())
}

fn has_failed(span: Field, attributes: Field) -> bool {
    let code = span.get("status").get("code");
    matches!(&*code.json().flattened(), "2" | "STATUS_CODE_ERROR")
        || attributes.get("error.type").is_set()
}

/// How the request ended, with the HTTP status of a failure.
fn outcome(span: Field, attributes: Field) -> (Outcome, Option<u16>) {
    if !has_failed(span, attributes) {
        return (Outcome::Ok, None);
    }
    let status = attributes.any(&["http.response.status_code", "error.type"]);
    match outcomes::of_status(&status.json().flattened()) {
        None | Some((Outcome::Ok, _)) => (Outcome::HttpError, None),
        Some(failure) => failure,
    }
}

fn row_of(span: Field, attributes: Field, api: Api, rows: &mut Builder) -> Result<Row, String> {
    let [input, output, system, tools] = [
        attributes.any(&["gen_ai.input.messages", "gen_ai.prompt"]),
        attributes.any(&["gen_ai.output.messages", "gen_ai.completion"]),
        attributes.get("gen_ai.system_instructions"),
        attributes.get("gen_ai.tool.definitions"),
    ]
    .map(Field::parsed);
    let [old_input, old_output, old_tools] = [
        "gen_ai.prompt.",
        "gen_ai.completion.",
        "llm.request.functions.",
    ]
    .map(|prefix| Json::List(numbered(attributes.json().fields(), prefix)));
    let most_tokens = attributes.get("gen_ai.request.max_tokens").count();
    let parameters =
        Json::object(most_tokens.map(|tokens| ("max_tokens", Json::Number(tokens.into()))));
    let arrival_us = span
        .column("startTimeUnixNano")
        .micros(Nanoseconds)
        .filter(|us| *us > 0);
    let end_us = span.column("endTimeUnixNano").micros(Nanoseconds);
    let cached_tokens = attributes.any(&CACHED).count();
    // Some libraries pass on Anthropic's input count, which leaves out the tokens read from and
    // written to the cache.
    let through_cache = cached_tokens
        .unwrap_or(0)
        .saturating_add(attributes.any(&WRITTEN).count().unwrap_or(0));
    let whole = |tokens: u32| {
        if tokens < through_cache {
            tokens.saturating_add(through_cache)
        } else {
            tokens
        }
    };
    let (outcome, status) = outcome(span, attributes);
    let reasons = attributes
        .get("gen_ai.response.finish_reasons")
        .json()
        .flattened();
    rows.row_of(Logged {
        id: None,
        arrival_us,
        api,
        model: attributes.any(&MODEL).text(),
        stream: attributes.any(&STREAM).flag(),
        names: Logged::session(
            attributes
                .any(&["gen_ai.conversation.id", "session.id"])
                .text(),
        ),
        prompt: Some(Prompt {
            content: input.field().json().or(&old_input),
            reply: output.field().json().or(&old_output),
            system: system.field().json(),
            tools: tools.field().json().or(&old_tools),
            parameters: &parameters,
        }),
        made_calls: reasons.contains("tool_"),
        served: Measurement {
            outcome: Some(outcome),
            status,
            input_tokens: attributes.any(&INPUT).count().map(whole),
            output_tokens: attributes.any(&OUTPUT).count(),
            cached_tokens,
            reasoning_tokens: attributes.any(&REASONING).count(),
            ttft_us: attributes.any(&TTFT).micros(Seconds),
            e2e_us: attributes
                .get("gen_ai.latency.e2e")
                .micros(Seconds)
                .or(Logged::until(arrival_us, end_us)),
            ..Measurement::default()
        },
    })
}
