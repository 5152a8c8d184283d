//! Anthropic's Messages API.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::content::{asks_for_reasoning, role};
use crate::trace::Part;
use crate::wire::json::Json;
use crate::wire::outgoing::{CALLED_TOOL, Outgoing, Piece, Turn, base64};
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

pub fn read_request<'a>(body: &'a Json, request: &mut Request<'a>) {
    request.max_tokens = body["max_tokens"].count();

    request.reasoning = asks_for_reasoning(&body["thinking"]);
    request.session = body["metadata"]["user_id"].text().and_then(session_in);
    request.read_tools(&body["tools"], &body["tool_choice"]);
    request.read_content(Part::System, &body["system"]);
    for message in body["messages"].items() {
        request.begin_message();
        request.read_content(role(&message["role"]), &message["content"]);
    }
}

/// Claude Code names its session within the user's id: as a member of a JSON object, or at its end.
fn session_in(user_id: &str) -> Option<Cow<'_, str>> {
    match Json::parse(user_id.as_bytes()) {
        Some(object) => Some(object["session_id"].text()?.to_owned().into()),
        None => Some(user_id.rsplit_once("_session_")?.1.into()),
    }
}

pub fn read_reply(event: &Json, progress: &mut Progress) {
    match event["type"].text_or_empty() {
        "message_start" => {
            // The output count in this event is a placeholder, which must not pass for the count of
            // a cancelled reply.
            read_usage(&event["message"]["usage"], None, progress);
        }
        "content_block_start" => read_block(&event["content_block"], progress),
        "content_block_delta" => read_block(&event["delta"], progress),
        "message_stop" => progress.finish(),
        _ => {
            for block in event["content"].items() {
                read_block(block, progress);
            }
            read_usage(
                &event["usage"],
                event["usage"]["output_tokens"].count(),
                progress,
            );
            if !event["delta"]["stop_reason"].is_null() {
                progress.stop_generating();
            }
        }
    }
}

/// Reads a whole block, its start or a delta.
fn read_block(block: &Json, progress: &mut Progress) {
    match block["type"].text_or_empty() {
        "text" | "text_delta" | "" => progress.text(block["text"].text_or_empty()),
        "thinking" | "thinking_delta" => progress.reasoning(block["thinking"].text_or_empty()),
        "input_json_delta" => progress.call(block["partial_json"].text_or_empty()),
        "tool_use" | "server_tool_use" | "mcp_tool_use" => {
            progress.call_id(block["id"].text());
            progress.call(block["name"].text_or_empty());
            // A stream starts a call with no input, and gives it in deltas.
            progress.call(block["input"].flattened().trim_start_matches("{}"));
        }
        "redacted_thinking" | "signature_delta" | "citations_delta" => {}
        _ => progress.unknown(&block.flattened()),
    }
}

/// This API leaves what was read from or written to the cache out of `input_tokens`.
fn read_usage(usage: &Json, output: Option<u32>, progress: &mut Progress) {
    let fresh = usage["input_tokens"].count();
    let read = usage["cache_read_input_tokens"].count();
    let written = usage["cache_creation_input_tokens"].count();
    let earlier = progress.usage_so_far();
    let names_cache = read > Some(0) || written > Some(0);
    if names_cache {
        progress.cache_writes = written.unwrap_or(0);
    }
    // A later event may repeat `input_tokens` and leave the cache's share out, or give the whole
    // prompt.
    let cache_reads = if names_cache { read } else { earlier.cached };
    let through_cache = cache_reads.unwrap_or(0) + progress.cache_writes;
    let is_news = |fresh: &u32| names_cache || *fresh > 0 && Some(*fresh) != earlier.input;
    let input = fresh.filter(is_news).map(|fresh| fresh + through_cache);
    progress.usage(Usage {
        input,
        output,
        cached: read,
        reasoning: None,
    });
}

fn write_block(piece: Piece) -> Value {
    match piece {
        Piece::Text(text) => json!({"type": "text", "text": text}),
        Piece::Medium(_, png) => {
            json!({
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": base64(&png)},
            })
        }
    }
}

/// The results of a reply's calls, and what the user adds to them, are one message of the user's.
fn write_messages(turns: Vec<Turn>, cache_mark: &Value) -> Vec<Value> {
    let mut messages: Vec<Value> = Vec::new();
    for Turn {
        message,
        reasoning,
        calls,
        answers,
    } in turns
    {
        let role = if message.role == Part::Assistant {
            Part::Assistant
        } else {
            Part::User
        };
        let open = messages
            .last_mut()
            .filter(|last| last["role"] == json!(role));
        let open = open.and_then(|last| last["content"].as_array_mut());
        if open.is_none() && reasoning.is_none() && calls.is_empty() && answers.is_none() {
            messages.push(message.write(cache_mark, write_block));
            continue;
        }
        let thinking =
            reasoning.map(|text| json!({"type": "thinking", "thinking": text, "signature": ""}));
        let mut blocks = Vec::from_iter(thinking);
        match answers {
            Some(id) => {
                let mut result = json!({"type": "tool_result", "tool_use_id": id});
                if !message.cache_marks.is_empty() {
                    result["cache_control"] = cache_mark.clone();
                }
                result["content"] = message.into_text().into();
                blocks.push(result);
            }
            None => blocks.extend(message.into_blocks(cache_mark, write_block)),
        }
        blocks.extend(
            calls
                .iter()
                .map(|id| json!({"type": "tool_use", "id": id, "name": CALLED_TOOL, "input": {}})),
        );
        match open {
            Some(open) => open.append(&mut blocks),
            None => messages.push(json!({"role": role, "content": blocks})),
        }
    }
    messages
}

pub fn write_request(mut request: Outgoing) -> Value {
    let mut body =
        json!({"model": request.model, "stream": request.stream, "max_tokens": request.max_tokens});
    let (system, turns): (Vec<_>, Vec<_>) = request
        .take_turns()
        .partition(|turn| turn.message.role == Part::System);
    let mark = request.cache_mark();
    if let Some(system) = system.into_iter().next() {
        body["system"] = system.message.write(&mark, write_block)["content"].take();
    }
    body["messages"] = write_messages(turns, &mark).into();
    if let Some(tools) = request.tool_definitions(|definition| definition, "input_schema") {
        body["tools"] = tools;
        body["tool_choice"] = match request.tool_choice() {
            "named" => json!({"type": "tool", "name": CALLED_TOOL}),
            "required" => json!({"type": "any"}),
            choice => json!({"type": choice}),
        };
    }
    request.force_length(&mut body);
    body
}
