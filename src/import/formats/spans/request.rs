//! Reads the request that a span stands for, if it stands for one.

use super::attributes::{Attribute, Attributes};
use super::{Span, Status, flattened};
use crate::import::TimeUnit::Seconds;
use crate::import::field::Field;
use crate::import::outcomes;
use crate::import::rows::{Builder, CacheCounts, Identity, Logged, Prompt};
use crate::seed;
use crate::trace::{Api, Measurement, Outcome};
use crate::wire::json::Json;

/// Parts of the names of operations that ask a model for text or for embeddings.
const REQUESTS: [&str; 8] = [
    "chat",
    "completion",
    "generate",
    "embed",
    "responses",
    "messages",
    "rerank",
    "llm",
];
/// Envoy AI Gateway gives these spans the kind `LLM` too.
const NO_TEXT: [&str; 7] = [
    "CountTokens",
    "ResponsesInputTokens",
    "Tokenize",
    "ImagesResponse",
    "AudioSpeech",
    "Transcription",
    "Translation",
];
/// The starts of vLLM's ids for requests that generate nothing.
const POOLING: [(&str, Api); 5] = [
    ("embd-", Api::Embeddings),
    ("pool", Api::Embeddings),
    ("classify-", Api::Embeddings),
    ("score-", Api::Rerank),
    ("rerank-", Api::Rerank),
];
/// No stream of several tokens ends within this time of its first.
const SHORTEST_STREAM_US: i64 = 5000;

/// `record` is the span as its file has it.
pub fn read(record: Field, span: &Span, rows: &mut Builder) -> Result<(), String> {
    let attributes = Attributes::of(record.with(&span.attributes));
    let trace = span.trace.unwrap_or(0);
    let pending = match api_of(span, &attributes) {
        Some(api) => with_prompt(&attributes, |prompt, parameters| {
            rows.row_of(
                attributes.all,
                logged(
                    span,
                    &attributes,
                    api,
                    prompt,
                    parameters,
                    &replica(span, &attributes),
                ),
            )
        })?,
        None => {
            rows.leave_out("spans that are no request to a model");
            None
        }
    };
    // What a tool or an agent asks of a model is a request of its own, so no request is passed on
    // through their spans.
    let kind = attributes.get(Attribute::Kind);
    let is_of_agent = attributes.has(Attribute::Operation)
        || attributes.has(Attribute::Tool)
        || kind.is("tool")
        || kind.is("agent");
    if let Some(id) = span.id
        && (pending.is_some() || !is_of_agent && span.parent.is_some())
    {
        rows.add_span(trace, id, span.parent, pending.is_some());
    }
    let Some(mut pending) = pending else {
        return Ok(());
    };
    let own_id = span.id.map(|id| seed::mix(trace, id));
    pending.identity = pending
        .identity
        .or(own_id.map(Identity::new))
        .map(|identity| identity.in_span(own_id));
    if is_of_server(span, &attributes) {
        rows.say("a server writes no span for a request that failed or whose client left");
        pending.identity = pending.identity.map(Identity::by_server);
    }
    if span.first_token_us.is_some() && pending.row.served.ttft_us.is_none() {
        rows.say(
            "some spans have their first token at their end, where Envoy AI Gateway puts it, and \
             so no TTFT",
        );
    }
    rows.add(pending);
    Ok(())
}

fn is_of_server(span: &Span, attributes: &Attributes) -> bool {
    attributes.has(Attribute::ServerE2e) || span.name == "llm_request"
}

fn has_failed(span: &Span, attributes: &Attributes) -> bool {
    span.status == Status::Error || attributes.has(Attribute::Error)
}

/// The API that a span called. `None` for a span that is no request to a model.
fn api_of(span: &Span, attributes: &Attributes) -> Option<Api> {
    let kind = attributes.get(Attribute::Kind);
    if kind.is("embedding") {
        return Some(Api::Embeddings);
    } else if kind.is("llm") && span.name == "Completion" {
        return Some(Api::Completions);
    } else if kind.is("llm") {
        return (!NO_TEXT.contains(&span.name)).then_some(Api::Chat);
    } else if kind.is("reranker") && attributes.has(Attribute::Input) {
        return Some(Api::Rerank);
    } else if kind.is_set() && !kind.is("unknown") {
        return None;
    }
    if let Some(operation) = attributes.get(Attribute::Operation).text() {
        let is_request = REQUESTS.iter().any(|word| operation.contains(word));
        return outcomes::api_of_call(operation).filter(|_| is_request);
    }
    if is_of_server(span, attributes) {
        let id = attributes.get(Attribute::Id).text().unwrap_or_default();
        let pooling = POOLING.into_iter().find(|(start, _)| id.starts_with(start));
        return Some(pooling.map_or(Api::Chat, |(_, api)| api));
    }
    // A workflow's span may carry the totals of its requests, but it names no model.
    let has_model = attributes.has(Attribute::Model);
    let is_request = attributes.has(Attribute::Input)
        && (has_model || attributes.has(Attribute::Entity))
        || has_model && has_failed(span, attributes);
    is_request.then_some(Api::Chat)
}

/// How the request ended, with the HTTP status of a failure.
fn outcome(span: &Span, attributes: &Attributes) -> (Outcome, Option<u16>) {
    if has_failed(span, attributes) {
        // OpenAI's client words its errors as "Error code: 429 - …".
        let in_message = span
            .status_message
            .split_once("Error code: ")
            .map(|(_, rest)| rest.into());
        let stated = attributes.get(Attribute::HttpStatus).json();
        let of_error = || attributes.get(Attribute::Error).json().flattened();
        let status = (!stated.is_null())
            .then(|| stated.flattened())
            .or(in_message);
        return outcomes::of_failure(&status.unwrap_or_else(of_error));
    }
    // OpenInference sets the status, the counts and the reason only when a stream was read whole.
    let was_closed = span.first_token_us.is_some()
        && span.status == Status::Unset
        && !attributes.has(Attribute::Output)
        && !attributes.has(Attribute::FinishReason);
    (
        if was_closed {
            Outcome::Cancelled
        } else {
            Outcome::Ok
        },
        None,
    )
}

/// A server's span names its own process. A client's names the address that it called.
fn replica(span: &Span, attributes: &Attributes) -> Option<String> {
    if is_of_server(span, attributes) {
        return attributes.get(Attribute::Instance).text().map(String::from);
    }
    let host = attributes.get(Attribute::Address).text()?;
    Some(format!(
        "{host}:{}",
        attributes.get(Attribute::Port).json().flattened()
    ))
}

/// The time to the event of the first token, unless that was stamped when the stream had ended.
fn first_token_us(span: &Span, output_tokens: Option<u32>) -> Option<i64> {
    let (first_us, took_us) = (span.first_token_us?, span.took_us?);
    let shortest_us = if span.scope.contains("ai-gateway") {
        SHORTEST_STREAM_US.max(took_us / 10)
    } else {
        SHORTEST_STREAM_US.min(took_us / 20)
    };
    (took_us - first_us >= shortest_us || output_tokens == Some(1)).then_some(first_us)
}

/// The attributes that are options, each with its field in a request.
const OPTIONS: [(&str, Attribute); 7] = [
    ("temperature", Attribute::Temperature),
    ("top_p", Attribute::TopP),
    ("top_k", Attribute::TopK),
    ("frequency_penalty", Attribute::FrequencyPenalty),
    ("presence_penalty", Attribute::PresencePenalty),
    ("seed", Attribute::Seed),
    ("stop", Attribute::Stop),
];

/// Gives `then` the span's prompt and the parameters of its call.
fn with_prompt<T>(attributes: &Attributes, then: impl FnOnce(Prompt, Field) -> T) -> T {
    let [messages, replies, body, system, tools, parameters] = [
        Attribute::Messages,
        Attribute::Replies,
        Attribute::Body,
        Attribute::System,
        Attribute::Tools,
        Attribute::Parameters,
    ]
    .map(|attribute| attributes.get(attribute).parsed());
    let lists = if attributes.has_lists {
        attributes.all.json()
    } else {
        &Json::Null
    };
    let trees = [
        ["gen_ai.prompt.", "llm.input_messages."],
        ["gen_ai.completion.", "llm.output_messages."],
        ["llm.request.functions.", "llm.tools."],
    ]
    .map(|prefixes| flattened::tree(lists, &prefixes));
    let [flat_messages, flat_replies] = [&trees[0], &trees[1]].map(flattened::messages);
    let flat_tools = flattened::tools(&trees[2]);
    // Some libraries keep the request's whole body, and others the arguments of their own call.
    let body = body.field().json();
    let is_whole = body["messages"]
        .items()
        .first()
        .is_some_and(|first| !first["role"].is_null() && !first["content"].is_null());
    let content = match messages.field().json() {
        Json::Null if is_whole || flat_messages.items().is_empty() && !body["model"].is_null() => {
            body
        }
        Json::Null if !flat_messages.items().is_empty() => &flat_messages,
        messages => messages,
    };
    let most_tokens = attributes.get(Attribute::MaxTokens).count();
    let limit = most_tokens.map(|tokens| ("max_tokens", Json::Number(tokens.into())));
    let options = OPTIONS
        .into_iter()
        .filter(|(_, attribute)| attributes.has(*attribute));
    let options =
        options.map(|(name, attribute)| (name, attributes.get(attribute).json().borrowed()));
    let of_attributes = Json::object(options.chain(limit));
    let parameters = parameters.field();
    let prompt = Prompt {
        content,
        reply: replies.field().json().or(&flat_replies),
        system: system.field().json(),
        tools: tools.field().json().or(&flat_tools),
        parameters: if parameters.json().is_object() {
            parameters.json()
        } else {
            &of_attributes
        },
    };
    then(prompt, parameters)
}

fn logged<'a>(
    span: &Span,
    attributes: &Attributes<'a>,
    api: Api,
    prompt: Prompt<'a>,
    parameters: Field<'a>,
    replica: &'a Option<String>,
) -> Logged<'a> {
    let count = |attribute| attributes.get(attribute).count();
    let (outcome, status) = outcome(span, attributes);
    let output_tokens = count(Attribute::Output);
    let stream = attributes
        .get(Attribute::Stream)
        .or(parameters.get("stream"))
        .flag();
    // OpenInference notes the first token of every stream.
    let seems_streamed = (span.first_token_us.is_some() || parameters.is_set())
        .then_some(span.first_token_us.is_some() || attributes.has(Attribute::Ttft));
    let model = attributes
        .get(Attribute::Model)
        .or(attributes.get(Attribute::Entity));
    let writer = [Attribute::Service, Attribute::Provider]
        .map(|name| attributes.get(name).hash().unwrap_or(0));
    Logged {
        id: attributes.get(Attribute::Id).text(),
        arrival: span.start,
        api,
        // OpenInference's own name for the model is that of the reply, which a failure lacks.
        model: parameters.get("model").or(model).text(),
        replica: replica.as_deref(),
        stream: stream.or(seems_streamed),
        names: Logged::session(attributes.get(Attribute::Session).text()),
        prompt: Some(prompt),
        made_calls: attributes
            .get(Attribute::FinishReason)
            .json()
            .flattened()
            .contains("tool_"),
        served: Measurement {
            outcome: Some(outcome),
            status,
            input_tokens: count(Attribute::Input),
            output_tokens,
            cached_tokens: count(Attribute::Cached),
            reasoning_tokens: count(Attribute::Reasoning),
            ttft_us: attributes
                .get(Attribute::Ttft)
                .micros(Seconds)
                .or(first_token_us(span, output_tokens)),
            e2e_us: attributes
                .get(Attribute::ServerE2e)
                .micros(Seconds)
                .or(span.took_us),
            ..Measurement::default()
        },
        cache: CacheCounts {
            written: count(Attribute::Written),
            total: count(Attribute::Total),
            sender: writer
                .into_iter()
                .fold(seed::of_text(span.scope), seed::mix),
            ..CacheCounts::default()
        },
        ..Logged::default()
    }
}
