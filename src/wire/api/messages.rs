//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::content::{asks_for_reasoning, constrains, role};
use crate::trace::Part;
use crate::wire::json::Json;
use crate::wire::outgoing::{Outgoing, Piece};
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

pub fn read_request<'a>(body: &'a Json, request: &mut Request<'a>) {
    request.max_tokens = body["max_tokens"].count();
    request.structured = constrains(body["output_config"]["format"].or(&body["output_format"]));
    request.reasoning = asks_for_reasoning(&body["thinking"]);
    request.read_tools(&body["tools"], &body["tool_choice"]);
    request.read_content(Part::System, &body["system"]);
    for message in body["messages"].items() {
        request.read_content(role(&message["role"]), &message["content"]);
    }
}

pub fn read_reply(event: &Json, progress: &mut Progress) {
    match event["type"].text_or_empty() {
        "message_start" => {
            // Its output count is a placeholder, which must not pass for that of a cancelled reply.
            read_usage(&event["message"]["usage"], None, progress);
        }
        "content_block_start" => read_block(&event["content_block"], progress),
        "content_block_delta" => {
            read_block(&event["delta"], progress);
            progress.call(event["delta"]["partial_json"].text_or_empty());
        }
        "message_stop" => progress.finish(),
        _ => {
            for block in event["content"].items() {
                read_block(block, progress);
                progress.call(&block["input"].flattened());
            }
            read_usage(&event["usage"], event["usage"]["output_tokens"].count(), progress);
            if !event["delta"]["stop_reason"].is_null() {
                progress.stop_generating();
            }
        }
    }
}

fn read_block(block: &Json, progress: &mut Progress) {
    progress.reasoning(block["thinking"].text_or_empty());
    progress.text(block["text"].text_or_empty());
    progress.call(block["name"].text_or_empty());
}

/// This API leaves what was read from or written to the cache out of `input_tokens`.
fn read_usage(usage: &Json, output: Option<u32>, progress: &mut Progress) {
    let [fresh, read, written] = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"]
        .map(|field| usage[field].count());
    let earlier = progress.usage_so_far();
    let names_cache = read > Some(0) || written > Some(0);
    if names_cache {
        progress.cache_writes = written.unwrap_or(0);
    }
    // A later event may repeat `input_tokens` and leave the cache's share out, or give the whole prompt.
    let through_cache = if names_cache { read } else { earlier.cached }.unwrap_or(0) + progress.cache_writes;
    let is_news = |fresh: &u32| names_cache || *fresh > 0 && Some(*fresh) != earlier.input;
    let input = fresh.filter(is_news).map(|fresh| fresh + through_cache);
    progress.usage(Usage { input, output, cached: read, reasoning: None });
}

pub fn write_request(mut request: Outgoing) -> Value {
    let block = |piece| match piece {
        Piece::Text(text) => json!({"type": "text", "text": text}),
        Piece::Png(base64) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64}})
        }
    };
    let mut body =
        json!({"model": request.model, "stream": request.stream, "max_tokens": request.max_tokens});
    let (system, turns): (Vec<_>, Vec<_>) =
        request.take_messages().partition(|message| message.role == Part::System);
    if let Some(system) = system.into_iter().next() {
        body["system"] = system.into_text().into();
    }
    body["messages"] = turns.into_iter().map(|message| message.write(block)).collect();
    if let Some(tools) = request.tool_definitions(|definition| definition, "input_schema") {
        body["tools"] = tools;
        body["tool_choice"] = json!({"type": request.tool_choice()});
    }
    if let Some(schema) = request.schema() {
        body["output_config"] = json!({"format": {"type": "json_schema", "schema": schema}});
    }
    request.force_length(&mut body);
    body
}
