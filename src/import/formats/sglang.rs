//! What SGLang writes with `--export-metrics-to-file`.

use super::format::Format;
use crate::import::TimeUnit::Seconds;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::import::rows::{Builder, CacheCounts, Logged, Prompt};
use crate::trace::{Api, Measurement, Outcome};
use crate::wire::json::Json;

pub const FORMAT: Format = Format::log(
    InputFormat::Sglang,
    "SGLang's request metrics",
    |record| {
        record.has(&["request_parameters"])
            && (record.has(&["finish_reason"]) || record.has(&["prompt_tokens"]))
    },
    read,
);

/// The logged request as the completions API spells it. The log also has the server's inner
/// fields, which no client sent.
fn as_completion<'a>(logged: &'a Json) -> Json<'a> {
    const KEPT: [&str; 8] = [
        "text",
        "input_ids",
        "sampling_params",
        "priority",
        "lora_path",
        "extra_key",
        "cache_salt",
        "custom_logit_processor",
    ];
    let mut fields = Vec::from(KEPT.map(|name| (name, logged[name].borrowed())));
    fields.push((
        "max_tokens",
        logged["sampling_params"]["max_new_tokens"].borrowed(),
    ));
    if logged["return_logprob"].flag() == Some(true) {
        let alternatives = logged["top_logprobs_num"].count().unwrap_or(0);
        fields.push(("logprobs", Json::Number(alternatives.into())));
    }
    Json::object(fields)
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let [body, finish] =
        ["request_parameters", "finish_reason"].map(|name| record.column(name).parsed());
    let (body, finish) = (body.field(), finish.field());
    let id = record.column("id").or(body.get("rid")).text();
    if id.is_some_and(|id| id.starts_with("HEALTH_CHECK")) {
        rows.leave_out("health checks");
        return Ok(());
    }
    let e2e_us = record.column("e2e_latency").micros(Seconds);
    let end_us = record.column("request_finished_ts").instant();
    let arrival_us = record
        .column("request_received_ts")
        .instant()
        .or(end_us.zip(e2e_us).map(|(end, took)| end - took));
    if arrival_us.is_none() {
        return Err(
            "it has no arrival time, which SGLang writes only with --enable-metrics".into(),
        );
    }
    // An abort with a status is the server's, and one without is the client's.
    let status = outcomes::of_status(&finish.get("status_code").json().flattened());
    let aborted = status.map_or(Outcome::Cancelled, |(outcome, _)| outcome);
    let request = as_completion(body.json());
    let rank = record
        .get("dp_rank")
        .count()
        .map(|rank| format!("rank-{rank}"));
    rows.push(
        record,
        Logged {
            id,
            arrival: arrival_us.map(Stamp::Unix),
            replica: rank.as_deref(),
            cache: CacheCounts::included(),
            // The logged text has been through the chat template already, so a chat request counts as a
            // completion.
            api: if record.has(&["completion_tokens"]) || finish.get("type").is("abort") {
                Api::Completions
            } else {
                Api::Embeddings
            },
            stream: body.get("stream").flag(),
            names: Logged::session(
                body.get("session_params")
                    .get("id")
                    .or(body.any(&["session_id", "conversation_id"]))
                    .text(),
            ),
            prompt: Some(Prompt {
                parameters: &request,
                ..Prompt::new(&request, &Json::Null)
            }),
            served: Measurement {
                outcome: Some(if finish.get("type").or(finish).is("abort") {
                    aborted
                } else {
                    Outcome::Ok
                }),
                status: status.and_then(|(_, status)| status),
                input_tokens: record.column("prompt_tokens").count(),
                output_tokens: record.column("completion_tokens").count(),
                cached_tokens: record.column("cached_tokens").count(),
                reasoning_tokens: record.column("reasoning_tokens").count(),
                ttft_us: record.column("first_token_latency").micros(Seconds),
                e2e_us: e2e_us.or(Logged::between(arrival_us, end_us)),
                ..Measurement::default()
            },
            ..Logged::default()
        },
    )
}
