//! Amazon Bedrock's model invocation log.

use super::format::Format;
use crate::import::TimeUnit::Milliseconds;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, CacheCounts, Logged, Prompt};
use crate::trace::{Api, Measurement, Outcome};

pub const FORMAT: Format = Format::log(
    InputFormat::Bedrock,
    "Bedrock's invocation log",
    |record| record.get("schemaType").is("ModelInvocationLog"),
    read,
);

/// Parts of the names of operations that generate no text.
const NO_TEXT: [&str; 4] = ["Async", "Bidirectional", "CountTokens", "Guardrail"];
/// Bedrock's own operations. Others, such as `Responses`, count and stream as their API does.
const OPERATIONS: [&str; 4] = [
    "InvokeModel",
    "InvokeModelWithResponseStream",
    "Converse",
    "ConverseStream",
];

/// The latency in the last event of a reply, where InvokeModel or Converse puts it.
fn latency_us(event: Field) -> Option<i64> {
    let of_invoke = event
        .get("amazon-bedrock-invocationMetrics")
        .get("invocationLatency");
    let of_converse = event
        .get("metadata")
        .or(event)
        .get("metrics")
        .get("latencyMs");
    of_invoke.or(of_converse).micros(Milliseconds)
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let (input, output) = (record.get("input"), record.get("output"));
    let operation = record.get("operation").text();
    let has_failed = record.get("errorCode").is_set();
    let [body, reply] =
        [input.get("inputBodyJson"), output.get("outputBodyJson")].map(Field::parsed);
    let reply = reply.field();
    let last = reply.items().next_back().unwrap_or(reply);
    let metrics = last.get("amazon-bedrock-invocationMetrics");
    let usage = reply
        .get("usage")
        .or(reply.at(0).get("message").get("usage"))
        .or(last.get("metadata").get("usage"));
    let count = |names: &[&'static str]| {
        input
            .any(names)
            .or(record.any(names))
            .or(metrics.any(names))
            .or(usage.any(names))
            .count()
    };
    let fresh = count(&["inputTokenCount", "inputTokens", "input_tokens"]);
    let is_own = operation.is_none_or(|name| OPERATIONS.contains(&name));
    if operation.is_some_and(|name| NO_TEXT.iter().any(|word| name.contains(word)))
        || fresh.is_none() && !has_failed
    {
        rows.leave_out("calls for no text, such as for an image");
        return Ok(());
    }
    let cached_tokens = count(&[
        "cacheReadInputTokenCount",
        "cacheReadInputTokens",
        "cache_read_input_tokens",
    ]);
    let written = count(&[
        "cacheWriteInputTokenCount",
        "cacheWriteInputTokens",
        "cache_creation_input_tokens",
    ]);
    // An ARN holds the account's number before the model's name.
    let model = record
        .get("modelId")
        .text()
        .and_then(|id| id.rsplit('/').next());
    let labels = record.get("requestMetadata");
    let stop = last.any(&["stopReason", "stop_reason"]);
    rows.push(
        record,
        Logged {
            id: record.get("requestId").text(),
            arrival: record.get("timestamp").stamp(),
            cache: if is_own {
                CacheCounts::excluded(written)
            } else {
                CacheCounts::default()
            },
            api: if model.is_some_and(|name| name.contains("embed")) {
                Api::Embeddings
            } else {
                Api::Chat
            },
            model,
            stream: operation
                .map(|name| name.ends_with("Stream"))
                .filter(|streams| *streams || is_own),
            names: Logged::session(
                labels
                    .any(&["session_id", "sessionId", "session", "conversation_id"])
                    .text(),
            ),
            prompt: Some(Prompt::new(body.field().json(), reply.json())),
            made_calls: stop.is("tool_use"),
            served: Measurement {
                outcome: Some(if has_failed {
                    Outcome::HttpError
                } else {
                    Outcome::Ok
                }),
                input_tokens: fresh,
                output_tokens: output
                    .get("outputTokenCount")
                    .or(metrics.get("outputTokenCount"))
                    .count(),
                cached_tokens,
                ttft_us: metrics.get("firstByteLatency").micros(Milliseconds),
                e2e_us: latency_us(last),
                ..Measurement::default()
            },
            ..Logged::default()
        },
    )
}
