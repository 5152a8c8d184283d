//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::content::{asks_for_reasoning, role};
use crate::trace::Part;
use crate::wire::json::Json;
use crate::wire::outgoing::{CALLED_TOOL, Outgoing, Piece, Turn, data_url};
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

pub fn read_request<'a>(body: &'a Json, request: &mut Request<'a>) {
    request.max_tokens = body["max_output_tokens"].count();

    request.reasoning = asks_for_reasoning(&body["reasoning"]);
    request.server_state = ["previous_response_id", "conversation", "prompt"]
        .iter()
        .any(|field| !body[field].is_null());
    request.previous_response_id = body["previous_response_id"].text();
    request.session = body["conversation"]["id"]
        .or(&body["conversation"])
        .text()
        .map(Into::into);
    request.read_tools(&body["tools"], &body["tool_choice"]);
    request.read_content(Part::System, &body["instructions"]);
    if body["input"].text().is_some() {
        request.read_content(Part::User, &body["input"]);
    }
    for item in body["input"].items() {
        request.begin_message();
        match item["type"].text() {
            None | Some("message") => request.read_content(role(&item["role"]), &item["content"]),
            Some("additional_tools") => request.read_tools(&item["tools"], &body["tool_choice"]),
            Some("reasoning") => {
                let mut texts = reasoning_of(item).peekable();
                if texts.peek().is_none() {
                    request.add_reasoning(&item["encrypted_content"]);
                }
                texts.for_each(|text| request.add_reasoning(text));
            }
            Some("item_reference") => {
                request.server_state = true;
                request.messages_are_entangled = true;
            }
            Some(kind) if kind.ends_with("_call") => {
                request.add_call(&item["call_id"], &item["name"], input_of(item))
            }
            Some(kind) if kind.ends_with("_output") => {
                request.read_result(&item["call_id"], item["output"].or(&item["tools"]))
            }
            Some(_) => request.push(Part::Unknown, item.flattened()),
        }
    }
}

/// What a call gives its tool. Each kind of tool has its own field for that.
fn input_of<'a, 'b>(call: &'a Json<'b>) -> &'a Json<'b> {
    call["arguments"]
        .or(&call["input"])
        .or(&call["action"])
        .or(&call["operation"])
        .or(&call["code"])
}

/// The texts of a reasoning item: the reasoning itself, or else its summary.
fn reasoning_of<'a, 'b>(item: &'a Json<'b>) -> impl Iterator<Item = &'a Json<'b>> {
    let blocks = if item["content"].items().is_empty() {
        &item["summary"]
    } else {
        &item["content"]
    };
    blocks.items().iter().map(|block| &block["text"])
}

pub fn read_reply(event: &Json, progress: &mut Progress) {
    let Some(kind) = event["type"]
        .text()
        .map(|kind| kind.trim_start_matches("response."))
    else {
        return read_ending(event, progress);
    };
    let bit = 1 << (event["output_index"].count().unwrap_or(0) % u64::BITS);
    if let Some(kind) = kind.strip_suffix(".delta") {
        read_delta(kind, &event["delta"].flattened(), progress);
        if progress.event_had_output() {
            progress.items_streamed |= bit;
        }
        return;
    }
    match kind {
        "output_item.added" => {
            progress.items_begun |= bit;
            read_start(&event["item"], progress);
        }
        "output_item.done" => {
            // An item may come whole, with no deltas.
            if progress.items_streamed & bit == 0 {
                if progress.items_begun & bit == 0 {
                    read_start(&event["item"], progress);
                }
                read_content(&event["item"], progress);
            }
            progress.call_id(event["item"]["call_id"].text());
            progress.items_begun &= !bit;
            progress.items_streamed &= !bit;
        }
        "completed" | "incomplete" | "failed" => read_ending(&event["response"], progress),
        _ => {}
    }
}

fn read_delta(kind: &str, delta: &str, progress: &mut Progress) {
    match kind {
        "output_text" | "refusal" => progress.text(delta),
        "reasoning" | "reasoning_text" | "reasoning_summary_text" => progress.reasoning(delta),
        "function_call_arguments" | "custom_tool_call_input" | "mcp_call_arguments" => {
            progress.call(delta)
        }
        _ => progress.unknown(delta),
    }
}

fn read_start(item: &Json, progress: &mut Progress) {
    progress.call_id(item["call_id"].text());
    progress.call(item["name"].text_or_empty());
}

fn read_content(item: &Json, progress: &mut Progress) {
    match item["type"].text_or_empty() {
        "message" => {
            for block in item["content"].items() {
                progress.text(block["text"].or(&block["refusal"]).text_or_empty());
            }
        }
        "reasoning" => reasoning_of(item).for_each(|text| progress.reasoning(text.text_or_empty())),
        kind if kind.ends_with("_call") => progress.call(&input_of(item).flattened()),
        _ => progress.unknown(&item.flattened()),
    }
}

/// Reads a whole response, or the one that ends a stream.
fn read_ending(response: &Json, progress: &mut Progress) {
    if !progress.has_output() {
        for item in response["output"].items() {
            read_start(item, progress);
            read_content(item, progress);
        }
    }
    progress.response_id(response["id"].text());
    let usage = &response["usage"];
    let counts = Usage {
        cached: usage["input_tokens_details"]["cached_tokens"].count(),
        reasoning: usage["output_tokens_details"]["reasoning_tokens"].count(),
        ..Usage::of(&usage["input_tokens"], &usage["output_tokens"])
    };
    progress.usage(counts.with_total(&usage["total_tokens"]));
    if response["status"].text() == Some("failed") {
        progress.fail()
    } else {
        progress.finish()
    }
}

fn write_items(
    Turn {
        message,
        reasoning,
        calls,
        answers,
    }: Turn,
    index: usize,
) -> Vec<Value> {
    if let Some(id) = answers {
        return vec![
            json!({"type": "function_call_output", "call_id": id, "output": message.into_text()}),
        ];
    }
    let block = |piece| match piece {
        Piece::Text(text) => json!({"type": "input_text", "text": text}),
        Piece::Medium(_, png) => {
            let url = data_url("image/png", &png);
            json!({"type": "input_image", "image_url": url, "detail": "auto"})
        }
    };
    let mut message = message.write(&Value::Null, block);
    message["type"] = "message".into();
    let thought = |text| {
        let content = [json!({"type": "reasoning_text", "text": text})];
        json!({"type": "reasoning", "id": format!("rs_{index}"), "summary": [], "content": content})
    };
    let call = |id| {
        json!({
            "type": "function_call",
            "call_id": id,
            "name": CALLED_TOOL,
            "arguments": "{}",
        })
    };
    reasoning
        .map(thought)
        .into_iter()
        .chain([message])
        .chain(calls.into_iter().map(call))
        .collect()
}

pub fn write_request(mut request: Outgoing) -> Value {
    let input: Value = request
        .take_turns()
        .enumerate()
        .flat_map(|(index, turn)| write_items(turn, index))
        .collect();
    let mut body = json!({
        "model": request.model,
        "stream": request.stream,
        "max_output_tokens": request.max_tokens,
        "store": false,
    });
    body["input"] = input;
    let function = |mut definition: Value| {
        definition["type"] = "function".into();
        definition
    };
    if let Some(tools) = request.tool_definitions(function, "parameters") {
        body["tools"] = tools;
        body["tool_choice"] = match request.tool_choice() {
            "named" => json!({"type": "function", "name": CALLED_TOOL}),
            choice => choice.into(),
        };
    }
    request.force_length(&mut body);
    body
}
