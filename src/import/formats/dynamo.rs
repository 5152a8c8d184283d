//! NVIDIA Dynamo's request trace. It has the hashes of its prompts' blocks, and no statuses.

use super::format::Format;
use crate::import::TimeUnit::Milliseconds;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, CacheCounts, Logged};
use crate::scrub::SessionNames;
use crate::seed;
use crate::trace::Measurement;
use crate::wire::json::Json;

pub const FORMAT: Format = Format {
    caveat: Some(
        "Dynamo leaves out requests with images or several choices, and its KV router only \
         predicts cached tokens",
    ),
    ..Format::log(
        InputFormat::Dynamo,
        "Dynamo's request trace",
        |record| {
            record
                .get("event")
                .or(record)
                .get("schema")
                .text()
                .is_some_and(|name| name.starts_with("dynamo."))
        },
        read,
    )
};

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let event = record.get("event").or(record);
    if !event.get("event_type").is("request_end") {
        rows.leave_out("events other than a request's end");
        return Ok(());
    }
    let (request, agent) = (event.get("request"), event.get("agent_context"));
    let (replay, finish) = (request.get("replay"), request.get("finish_reason_metadata"));
    let name = |field| agent.get(field).text().map(String::from);
    let worker = request
        .get("worker")
        .any(&["decode_worker_id", "prefill_worker_id"]);
    let replica = worker
        .is_set()
        .then(|| format!("worker-{}", worker.json().flattened()));
    let logged = Logged {
        id: request.get("request_id").text(),
        arrival: request
            .get("request_received_ms")
            .micros(Milliseconds)
            .map(Stamp::Unix),
        replica: replica.as_deref(),
        cache: CacheCounts::included(),
        model: request.get("model").text(),
        names: SessionNames {
            session: name("session_id"),
            agent: None,
            parent: name("parent_session_id"),
        },
        made_calls: finish.get("finish_reason").is("tool_calls")
            || finish.get("tool_calls").at(0).is_set(),
        served: Measurement {
            input_tokens: replay
                .get("input_length")
                .or(request.get("input_tokens"))
                .count(),
            output_tokens: request.get("output_tokens").count(),
            cached_tokens: request.get("cached_tokens").count(),
            ttft_us: request.get("ttft_ms").micros(Milliseconds),
            e2e_us: request.get("total_time_ms").micros(Milliseconds),
            ..Measurement::default()
        },
        ..Logged::default()
    };
    let Some(mut pending) = rows.row_of(record, logged)? else {
        return Ok(());
    };
    let row = &mut pending.row;
    row.shape.stream = true;
    if let Some(block_tokens) = replay
        .get("trace_block_size")
        .count()
        .filter(|tokens| *tokens > 0)
    {
        // The hashes are those of a float's 53 bits, which tell blocks apart well enough.
        let bits = |hash: &Json| match hash {
            Json::Number(hash) => hash.to_bits(),
            Json::LongInteger(digits) => serde_json::from_str(digits).map_or(0, f64::to_bits),
            other => seed::of_text(other.text_or_empty()),
        };
        replay.json()["input_sequence_hashes"].each_item(|hash| {
            row.shape
                .prefix_hashes
                .push(rows.context.key.of_foreign_hash(bits(hash)));
        });
        row.shape.block_tokens = Some(block_tokens);
    }
    rows.add(pending);
    Ok(())
}
