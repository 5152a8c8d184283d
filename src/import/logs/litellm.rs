//! LiteLLM's logging payloads and its spend table. The table has the payload's fields, with objects
//! as JSON text.

use super::builder::{Builder, Logged};
use super::field::Field;
use super::format::Format;
use super::prompt::Prompt;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::trace::{Api, Measurement, Outcome};

pub const FORMAT: Format = Format::new(
    InputFormat::LiteLlm,
    "LiteLLM's log",
    |record| {
        record.has(&["call_type", "startTime", "endTime", "prompt_tokens"])
            && (record.has(&["id"]) || record.has(&["request_id"]))
    },
    || Box::new(read),
);

/// The API of a `call_type`, or `None` for a call that has no text.
fn api_of(call: &str, input_tokens: Option<u32>) -> Option<Api> {
    let has_any = |words: &[&str]| words.iter().any(|word| call.contains(word));
    let is_for_text = has_any(&["completion", "embedding", "rerank", "messages"])
        || ["responses", "aresponses", ""].contains(&call)
        || input_tokens > Some(0) && has_any(&["pass", "generate_content"]);
    if is_for_text {
        outcomes::api_of_call(call)
    } else {
        None
    }
}

/// Reads the outcome, and the counts other than the prompt's.
fn measurement(record: Field, metadata: Field, response: Field) -> Measurement {
    let usage = metadata
        .any(&["usage_object", "additional_usage_values"])
        .or(response.get("usage"));
    let (outcome, status) = if record.column("status").is("failure") {
        let error = record
            .get("error_information")
            .or(metadata.get("error_information"));
        match outcomes::of_status(&error.get("error_code").json().flattened()) {
            Some((Outcome::Ok, status)) => (Some(Outcome::HttpError), status),
            Some((outcome, status)) => (Some(outcome), status),
            None => (Some(Outcome::HttpError), None),
        }
    } else {
        (record.has(&["status"]).then_some(Outcome::Ok), None)
    };
    let input_details = usage.any(&["prompt_tokens_details", "input_tokens_details"]);
    let output_details = usage.any(&["completion_tokens_details", "output_tokens_details"]);
    Measurement {
        outcome,
        status,
        output_tokens: record.column("completion_tokens").count(),
        cached_tokens: input_details
            .get("cached_tokens")
            .or(usage.get("cache_read_input_tokens"))
            .count(),
        reasoning_tokens: output_details.get("reasoning_tokens").count(),
        ..Measurement::default()
    }
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let id = record.column("id").or(record.column("request_id")).text();
    if record.column("cache_hit").flag() == Some(true)
        || id.is_some_and(|id| id.contains("_cache_hit"))
    {
        rows.leave_out("hits in the gateway's own cache");
        return Ok(());
    }
    let input_tokens = record.column("prompt_tokens").count();
    let has_failed = record.column("status").is("failure");
    let call = record.column("call_type").text().unwrap_or_default();
    let Some(api) = api_of(call, input_tokens) else {
        rows.leave_out("calls for no text, such as for an image");
        return Ok(());
    };
    let [metadata, body, messages, response] =
        ["metadata", "proxy_server_request", "messages", "response"]
            .map(|name| record.column(name).parsed());
    let (metadata, body, response) = (metadata.field(), body.field(), response.field());
    let body = body.get("body").or(body);
    let has_body = body.fields().next().is_some();
    let parameters = record.get("model_parameters");
    let arrival_us = record.column("startTime").instant();
    let e2e_us = Logged::until(arrival_us, record.column("endTime").instant());
    // LiteLLM writes the end time here for a reply that had no first token.
    let first_us = Logged::until(arrival_us, record.column("completionStartTime").instant());
    let ttft_us = first_us.filter(|us| Some(*us) != e2e_us);
    let stream = record
        .get("stream")
        .or(parameters.get("stream"))
        .or(body.get("stream"))
        .flag();
    // The spend table makes up a session for a request that names none. That would keep a
    // conversation's turns apart, so the body is preferred.
    let named = body
        .get("litellm_session_id")
        .or(body.get("metadata").get("session_id"));
    let session = if has_body {
        named
    } else {
        record.column("session_id")
    };
    let content = if has_body { body } else { messages.field() };
    rows.push(Logged {
        id,
        arrival_us,
        api,
        model: record
            .column("model_group")
            .or(record.column("model"))
            .text(),
        stream: stream
            .or((first_us.is_some() || has_body).then_some(ttft_us.is_some() && !has_body)),
        names: Logged::session(session.text()),
        prompt: Some(Prompt {
            parameters: parameters.json(),
            ..Prompt::new(content.json(), response.json())
        }),
        made_calls: false,
        served: Measurement {
            input_tokens,
            ttft_us: if has_failed { None } else { ttft_us },
            e2e_us,
            ..measurement(record, metadata, response)
        },
    })
}
