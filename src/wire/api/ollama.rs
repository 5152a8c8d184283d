//! Ollama's own chat and generate APIs, which stream lines of JSON unless told not to.

use serde_json::{Value, json};

use super::content::asks_for_reasoning;
use crate::trace::{Api, Part};
use crate::wire::json::Json;
use crate::wire::outgoing::{CALLED_TOOL, Outgoing, Turn};
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

pub fn read_request<'a>(body: &'a Json, request: &mut Request<'a>) {
    request.stream = body["stream"].flag().unwrap_or(true);
    request.max_tokens = body["options"]["num_predict"].count();

    request.reasoning = asks_for_reasoning(&body["think"]);
    request.server_state = !body["context"].items().is_empty();
    request.read_tools(&body["tools"], &Json::Null);
    request.read_content(Part::System, &body["system"]);
    request.read_messages(&body["messages"]);
    request.read_images(&body["images"]);
    request.read_inputs(&body["prompt"], Part::Prompt);
}

pub fn read_reply(event: &Json, progress: &mut Progress) {
    let message = &event["message"];
    progress.reasoning(message["thinking"].or(&event["thinking"]).text_or_empty());
    progress.text(message["content"].or(&event["response"]).text_or_empty());
    for call in message["tool_calls"].items() {
        progress.call_id(call["id"].text());
        progress.call(call["function"]["name"].text_or_empty());
        progress.call(&call["function"]["arguments"].flattened());
    }
    if event["done"].flag() == Some(true) {
        progress.usage(Usage::of(&event["prompt_eval_count"], &event["eval_count"]));
        progress.finish();
    }
}

pub fn write_request(mut request: Outgoing) -> Value {
    let mut body = json!({
        "model": request.model,
        "stream": request.stream,
        "options": {"num_predict": request.max_tokens},
    });
    if request.api == Api::OllamaChat {
        body["messages"] = request.take_turns().map(write_message).collect();
    } else {
        body["prompt"] = request.take_inputs();
    }
    if let Some(tools) = request.tool_definitions(
        |definition| json!({"type": "function", "function": definition}),
        "parameters",
    ) {
        body["tools"] = tools;
    }

    body
}

fn write_message(
    Turn {
        message,
        reasoning,
        calls,
        ..
    }: Turn,
) -> Value {
    let mut written =
        json!({"role": message.role, "images": message.images(), "content": message.into_text()});
    if let Some(reasoning) = reasoning {
        written["thinking"] = reasoning.into();
    }
    if !calls.is_empty() {
        written["tool_calls"] =
            vec![json!({"function": {"name": CALLED_TOOL, "arguments": {}}}); calls.len()].into();
    }
    written
}
