//! LiteLLM's logging payloads and its spend table. The table has the payload's fields, with objects
//! as JSON text.

use super::format::Format;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::import::rows::{Builder, CacheCounts, Call, Logged, Prompt};
use crate::trace::names::looks_like_a_replica;
use crate::trace::{Api, Measurement, Outcome};

/// LiteLLM stamps a stream's first token as it passes. It stamps the end in a background task, once
/// it has assembled the reply and priced it, and behind the logging of other requests.
const LATE_ENDS: &str = "LiteLLM notes a stream's end only when it gets round to logging it, which \
                         on a busy gateway is up to a second late. Its TTFT is sound, but its E2E \
                         and TPOT are upper bounds; `tailgate record` measures them";

pub const FORMAT: Format = Format::log(
    InputFormat::LiteLlm,
    "LiteLLM's log",
    |record| {
        record.has(&["call_type", "startTime", "endTime", "prompt_tokens"])
            && (record.has(&["id"]) || record.has(&["request_id"]))
    },
    read,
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

/// How the request ended. A stream whose client left is logged as a success with the code 499.
fn outcome(record: Field, metadata: Field) -> (Option<Outcome>, Option<u16>) {
    let error = record
        .get("error_information")
        .or(metadata.get("error_information"));
    let of_code = outcomes::of_status(&error.get("error_code").json().flattened());
    match (record.column("status").is("failure"), of_code) {
        (_, Some((Outcome::Cancelled, status))) => (Some(Outcome::Cancelled), status),
        (true, Some((Outcome::Ok, status))) => (Some(Outcome::HttpError), status),
        (true, Some((outcome, status))) => (Some(outcome), status),
        (true, None) => (Some(Outcome::HttpError), None),
        (false, _) => (record.has(&["status"]).then_some(Outcome::Ok), None),
    }
}

/// Reads the token counts other than the prompt's.
fn counts(record: Field, usage: Field) -> (Measurement, CacheCounts) {
    let input_details = usage.any(&["prompt_tokens_details", "input_tokens_details"]);
    let output_details = usage.any(&["completion_tokens_details", "output_tokens_details"]);
    let cache = CacheCounts {
        written: usage.get("cache_creation_input_tokens").count(),
        total: record.get("total_tokens").count(),
        ..CacheCounts::default()
    };
    let served = Measurement {
        output_tokens: record.column("completion_tokens").count(),
        cached_tokens: input_details
            .get("cached_tokens")
            .or(usage.get("cache_read_input_tokens"))
            .count(),
        reasoning_tokens: output_details.get("reasoning_tokens").count(),
        ..Measurement::default()
    };
    (served, cache)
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
    let arrival = record.column("startTime").stamp();
    let e2e_us = Logged::until(arrival, record.column("endTime").stamp());
    // LiteLLM writes the end time here for a reply that had no first token.
    let first_us = Logged::until(arrival, record.column("completionStartTime").stamp());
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
    let usage = metadata
        .any(&["usage_object", "additional_usage_values"])
        .or(response.get("usage"));
    let (served, cache) = counts(record, usage);
    let (outcome, status) = outcome(record, metadata);
    let replica = replica(record, metadata);
    let logged = Logged {
        id,
        arrival,
        api,
        model: record
            .column("model_group")
            .or(record.column("model"))
            .text(),
        replica: replica.as_deref(),
        stream: stream
            .or((first_us.is_some() || has_body).then_some(ttft_us.is_some() && !has_body)),
        names: Logged::session(session.text()),
        prompt: Some(Prompt {
            parameters: parameters.json(),
            ..Prompt::new(content.json(), response.json())
        }),
        served: Measurement {
            outcome,
            status,
            input_tokens,
            ttft_us: ttft_us.filter(|_| !outcome.is_some_and(Outcome::is_failure)),
            e2e_us,
            ..served
        },
        cache,
        ..Logged::default()
    };
    add(record, logged, rows)
}

/// A deployment's names, a line for each. Its id comes first if a person chose that.
fn replica(record: Field, metadata: Field) -> Option<String> {
    const LENGTH_OF_A_HASH: usize = 32;
    let pod = metadata.get("kubernetes_pod_routing").get("pod_ip").text();
    let url = pod.or(record.get("api_base").text());
    // The same server is logged with and without the route's path.
    let address = url.and_then(|url| url.rsplit("://").next()?.split('/').next());
    let id = record.get("model_id").text().filter(|_| pod.is_none());
    let chosen = id.filter(|id| id.len() < LENGTH_OF_A_HASH && looks_like_a_replica(id));
    let names = [chosen, address, url, id].into_iter().flatten();
    let names = Vec::from_iter(names.filter(|name| !name.is_empty()));
    (!names.is_empty()).then(|| names.join("\n"))
}

fn add(record: Field, logged: Logged, rows: &mut Builder) -> Result<(), String> {
    let Some(pending) = rows.row_of(record, logged)? else {
        return Ok(());
    };
    if pending.row.served.ttft_us.is_some() {
        rows.say(LATE_ENDS);
    }
    // The spend table has the trace's id as its session.
    let trace = || {
        record
            .any(&["trace_id", "session_id"])
            .text()
            .map(Call::Trace)
    };
    if let Some(call) = record
        .get("litellm_call_id")
        .text()
        .map(Call::Id)
        .or_else(trace)
    {
        rows.add_attempt(call, &pending);
    }
    rows.add(pending);
    Ok(())
}
