//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::content::{asks_for_reasoning, constrains, role};
use crate::trace::Part;
use crate::wire::json::Json;
use crate::wire::outgoing::{Outgoing, Piece, data_url};
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

pub fn read_request<'a>(body: &'a Json, request: &mut Request<'a>) {
    request.max_tokens = body["max_output_tokens"].count();
    request.structured = constrains(&body["text"]["format"]);
    request.reasoning = asks_for_reasoning(&body["reasoning"]);
    request.server_state =
        ["previous_response_id", "conversation", "prompt"].iter().any(|field| !body[field].is_null());
    request.read_tools(&body["tools"], &body["tool_choice"]);
    request.read_content(Part::System, &body["instructions"]);
    if body["input"].text().is_some() {
        request.read_content(Part::User, &body["input"]);
    }
    for item in body["input"].items() {
        match item["type"].text() {
            None | Some("message") => request.read_content(role(&item["role"]), &item["content"]),
            Some("function_call") => request.add_call(&item["name"], &item["arguments"]),
            Some(kind) if kind.ends_with("_output") => {
                request.read_content(Part::ToolResult, &item["output"])
            }
            Some(_) => {}
        }
    }
}

pub fn read_reply(event: &Json, progress: &mut Progress) {
    let delta = event["delta"].text_or_empty();
    match event["type"].text().map(|kind| kind.trim_start_matches("response.")) {
        Some("output_text.delta" | "refusal.delta") => progress.text(delta),
        Some("reasoning_text.delta" | "reasoning_summary_text.delta") => progress.reasoning(delta),
        Some("function_call_arguments.delta") => progress.call(delta),
        Some("output_item.added") => progress.call(event["item"]["name"].text_or_empty()),
        Some("completed" | "incomplete" | "failed") => read_ending(&event["response"], progress),
        Some(_) => {}
        None => {
            for item in event["output"].items() {
                let visible = item["type"].text() == Some("message");
                for text in item["content"].items().iter().map(|block| block["text"].text_or_empty()) {
                    if visible { progress.text(text) } else { progress.reasoning(text) }
                }
                progress.call(item["name"].text_or_empty());
                progress.call(item["arguments"].text_or_empty());
            }
            read_ending(event, progress);
        }
    }
}

fn read_ending(response: &Json, progress: &mut Progress) {
    let usage = &response["usage"];
    let counts = Usage {
        cached: usage["input_tokens_details"]["cached_tokens"].count(),
        reasoning: usage["output_tokens_details"]["reasoning_tokens"].count(),
        ..Usage::of(&usage["input_tokens"], &usage["output_tokens"])
    };
    progress.usage(counts.with_total(&usage["total_tokens"]));
    if response["status"].text() == Some("failed") { progress.fail() } else { progress.finish() }
}

pub fn write_request(mut request: Outgoing) -> Value {
    let block = |piece| match piece {
        Piece::Text(text) => json!({"type": "input_text", "text": text}),
        Piece::Png(base64) => {
            json!({"type": "input_image", "image_url": data_url(&base64), "detail": "auto"})
        }
    };
    let typed = |mut message: Value| {
        message["type"] = "message".into();
        message
    };
    let input: Value = request.take_messages().map(|message| typed(message.write(block))).collect();
    let mut body = json!({"model": request.model, "stream": request.stream, "max_output_tokens": request.max_tokens, "store": false});
    body["input"] = input;
    let function = |mut definition: Value| {
        definition["type"] = "function".into();
        definition
    };
    if let Some(tools) = request.tool_definitions(function, "parameters") {
        body["tools"] = tools;
        body["tool_choice"] = request.tool_choice().into();
    }
    if let Some(schema) = request.schema() {
        body["text"] =
            json!({"format": {"type": "json_schema", "name": "answer", "schema": schema, "strict": false}});
    }
    request.force_length(&mut body);
    body
}
