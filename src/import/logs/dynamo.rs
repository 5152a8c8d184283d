//! NVIDIA Dynamo's request trace. It has the hashes of its prompts' blocks, and no statuses.

use super::builder::{Builder, Logged};
use super::deduplicator::Identity;
use super::field::Field;
use super::format::Format;
use crate::import::TimeUnit::Milliseconds;
use crate::import::input_format::InputFormat;
use crate::scrub::SessionNames;
use crate::seed;
use crate::trace::Measurement;
use crate::wire::json::Json;

pub const FORMAT: Format = Format {
    caveat: Some(
        "Dynamo leaves out requests with images or several choices, and its KV router only \
         predicts cached tokens",
    ),
    ..Format::new(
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
        || Box::new(read),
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
    let mut row = rows.row_of(Logged {
        arrival_us: request.get("request_received_ms").micros(Milliseconds),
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
    })?;
    row.shape.stream = true;
    if let Some(block_tokens) = replay
        .get("trace_block_size")
        .count()
        .filter(|tokens| *tokens > 0)
    {
        // A float keeps 53 bits of a hash, which tell blocks apart well enough.
        let bits = |hash: &Json| {
            if let Json::Number(hash) = hash {
                hash.to_bits()
            } else {
                seed::of_text(hash.text_or_empty())
            }
        };
        let hashes = replay.json()["input_sequence_hashes"].items().iter();
        row.shape.prefix_hashes = hashes
            .map(|hash| rows.key().of_foreign_hash(bits(hash)))
            .collect();
        row.shape.block_tokens = Some(block_tokens);
    }
    let id = request.get("request_id").text().map(seed::of_text);
    rows.add(row, id.map(|id| Identity::new(id, InputFormat::Dynamo)));
    Ok(())
}
