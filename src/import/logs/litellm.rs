//! LiteLLM's logging payloads and its spend table. The table has the payload's fields, with objects
//! as JSON text.

use super::builder::{Builder, Logged};
use super::field::Field;
use super::format::Format;
use super::prompt::Prompt;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::trace::{Measurement, Outcome};

pub const FORMAT: Format = Format::new(
    InputFormat::LiteLlm,
    "LiteLLM's log",
    |record| {
        record.has(&["call_type", "startTime", "endTime", "prompt_tokens"])
            && (record.has(&["id"]) || record.has(&["request_id"]))
    },
    || Box::new(read),
);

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
    let is_for_text = ["completion", "embedding", "rerank", "messages"]
        .iter()
        .any(|word| call.contains(word))
        || ["responses", "aresponses", ""].contains(&call)
        || input_tokens > Some(0)
            && ["pass", "generate_content"]
                .iter()
                .any(|word| call.contains(word));
    let Some(api) = outcomes::api_of_call(call).filter(|_| is_for_text) else {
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
    let usage = metadata
        .any(&["usage_object", "additional_usage_values"])
        .or(response.get("usage"));
    let arrival_us = record.column("startTime").instant();
    let e2e_us = Logged::until(arrival_us, record.column("endTime").instant());
    // A reply that had no first token gets its end in that place.
    let first_us = Logged::until(arrival_us, record.column("completionStartTime").instant());
    let ttft_us = first_us.filter(|us| Some(*us) != e2e_us);
    let stream = record
        .get("stream")
        .or(parameters.get("stream"))
        .or(body.get("stream"))
        .flag();
    let error = record
        .get("error_information")
        .or(metadata.get("error_information"));
    let status =
        outcomes::of_status(&error.get("error_code").json().flattened()).filter(|_| has_failed);
    // The table makes up a session for a request that names none, which would keep a conversation's
    // turns apart.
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
            outcome: match status {
                Some((outcome, _)) if outcome != Outcome::Ok => Some(outcome),
                _ if has_failed => Some(Outcome::HttpError),
                _ => record.has(&["status"]).then_some(Outcome::Ok),
            },
            status: status.and_then(|(_, status)| status),
            input_tokens,
            output_tokens: record.column("completion_tokens").count(),
            cached_tokens: (usage
                .any(&["prompt_tokens_details", "input_tokens_details"])
                .get("cached_tokens"))
            .or(usage.get("cache_read_input_tokens"))
            .count(),
            reasoning_tokens: usage
                .any(&["completion_tokens_details", "output_tokens_details"])
                .get("reasoning_tokens")
                .count(),
            ttft_us: ttft_us.filter(|_| !has_failed),
            e2e_us,
            ..Measurement::default()
        },
    })
}
