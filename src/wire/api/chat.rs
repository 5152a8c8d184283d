//! OpenAI's chat and completions APIs.

use serde_json::{Value, json};

use super::content::asks_for_reasoning;
use crate::trace::{Api, Part};
use crate::wire::json::Json;
use crate::wire::outgoing::{CALLED_TOOL, Outgoing, Piece, Turn, base64, data_url};
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

/// The fields of a delta that `read_reply` reads, and those that are no output.
const KNOWN_DELTA_FIELDS: [&str; 15] = [
    "content",
    "refusal",
    "audio",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "tool_calls",
    "function_call",
    "annotations",
    "channel",
    "context",
    "name",
    "provider_specific_fields",
    "extra_content",
    "thinking_blocks",
];

pub fn read_request<'a>(body: &'a Json, request: &mut Request<'a>) {
    request.max_tokens = body["max_completion_tokens"]
        .or(&body["max_tokens"])
        .or(&body["n_predict"])
        .count();
    request.n = body["n"].count();
    request.usage_expected =
        !request.stream || body["stream_options"]["include_usage"].flag() == Some(true);

    let reasoning = [
        &body["reasoning_effort"],
        &body["reasoning"],
        &body["thinking"],
        &body["chat_template_kwargs"]["enable_thinking"],
    ];
    request.reasoning = reasoning.into_iter().any(asks_for_reasoning);
    if request.api == Api::Completions {
        request.read_inputs(&body["prompt"], Part::Prompt);
    } else {
        request.read_tools(
            body["tools"].or(&body["functions"]),
            body["tool_choice"].or(&body["function_call"]),
        );
        request.read_messages(&body["messages"]);
    }
}

/// Reads a chunk of a stream, or a whole reply.
pub fn read_reply(event: &Json, progress: &mut Progress) {
    for choice in event["choices"].items() {
        let index = choice["index"].count().unwrap_or(0);
        let delta = choice["delta"].or(&choice["message"]);
        progress.select_choice(index);
        read_reasoning(delta, progress);
        progress.text(
            delta["content"]
                .or(&choice["text"])
                .or(&delta["refusal"])
                .or(&delta["audio"]["transcript"])
                .text_or_empty(),
        );
        for part in delta["content"].items() {
            read_content_part(part, progress);
        }
        for call in delta["tool_calls"].items() {
            progress.call_id(call["id"].text());
            read_call(call["function"].or(&call["custom"]), progress);
        }
        read_call(&delta["function_call"], progress);
        if !progress.event_had_output() && choice["finish_reason"].is_null() {
            read_unknown(delta, progress);
        }
        match choice["finish_reason"].text() {
            None | Some("") => {}
            Some("error" | "abort") => progress.fail(),
            Some(_) => progress.finish_choice(),
        }
    }
    read_usage(&event["usage"], progress);
}

fn read_call(function: &Json, progress: &mut Progress) {
    progress.call(function["name"].text_or_empty());
    progress.call(&function["arguments"].or(&function["input"]).flattened());
}

/// The chunk that names the role may come before any work, so nothing in it counts.
fn read_unknown(delta: &Json, progress: &mut Progress) {
    let (Json::Object(fields), Json::Null) = (delta, &delta["role"]) else {
        return;
    };
    for (_, value) in fields
        .iter()
        .filter(|(name, _)| !KNOWN_DELTA_FIELDS.contains(&&**name))
    {
        let has_fields = matches!(value, Json::Object(fields) if !fields.is_empty());
        if has_fields || value.text().is_some() || !value.items().is_empty() {
            progress.unknown(&value.flattened());
        }
    }
}

/// Servers spell reasoning in three ways, and some repeat it in two of them.
fn read_reasoning(delta: &Json, progress: &mut Progress) {
    let plain = ["reasoning", "reasoning_content"].map(|field| delta[field].text_or_empty());
    match plain.into_iter().find(|text| !text.is_empty()) {
        Some(text) => progress.reasoning(text),
        None => {
            for detail in delta["reasoning_details"].items() {
                progress.reasoning(detail["text"].or(&detail["summary"]).text_or_empty());
            }
        }
    }
}

/// Mistral's content is a list of parts, whose reasoning is a list of parts again.
fn read_content_part(part: &Json, progress: &mut Progress) {
    let thinking = &part["thinking"];
    for thought in thinking.items().iter().chain([thinking]) {
        progress.reasoning(thought["text"].or(thought).text_or_empty());
    }
    progress.text(part["text"].or(&part["refusal"]).or(part).text_or_empty());
}

/// The text of a chunk that has nothing else to say: `read_reply` would only pass it on, for choice
/// 0.
pub fn lone_text<'a>(event: &'a Json) -> Option<&'a str> {
    let [choice] = event["choices"].items() else {
        return None;
    };
    let delta = &choice["delta"];
    let others = [
        "reasoning",
        "reasoning_content",
        "reasoning_details",
        "tool_calls",
        "function_call",
    ]
    .map(|field| &delta[field]);
    let is_lone = choice["index"].count().unwrap_or(0) == 0
        && others
            .into_iter()
            .chain([
                &choice["message"],
                &choice["finish_reason"],
                &event["usage"],
            ])
            .all(Json::is_null);
    if !is_lone {
        return None;
    }
    delta["content"].or(&choice["text"]).text()
}

pub fn read_usage(usage: &Json, progress: &mut Progress) {
    if usage.is_object() {
        let reasoning =
            usage["completion_tokens_details"]["reasoning_tokens"].or(&usage["reasoning_tokens"]);
        let counts = Usage {
            cached: usage["prompt_tokens_details"]["cached_tokens"].count(),
            reasoning: reasoning.count(),
            ..Usage::of(&usage["prompt_tokens"], &usage["completion_tokens"])
        };
        progress.usage(counts.with_total(&usage["total_tokens"]));
    }
}

pub fn write_request(mut request: Outgoing) -> Value {
    let mut body = json!({"model": request.model, "stream": request.stream});
    if request.api == Api::Completions {
        body["prompt"] = request.take_inputs();
        body["max_tokens"] = request.max_tokens.into();
    } else {
        let mark = request.cache_mark();
        body["messages"] = request
            .take_turns()
            .map(|turn| write_message(turn, &mark))
            .collect();
        body[request.server.chat_cap_field] = request.max_tokens.into();
    }
    if let Some(tools) = request.tool_definitions(
        |definition| json!({"type": "function", "function": definition}),
        "parameters",
    ) {
        body["tools"] = tools;
        body["tool_choice"] = match request.tool_choice() {
            "named" => json!({"type": "function", "function": {"name": CALLED_TOOL}}),
            choice => choice.into(),
        };
    }
    if request.n > 1 {
        body["n"] = request.n.into();
    }
    if request.stream && request.server.include_usage {
        body["stream_options"] = json!({"include_usage": true});
    }
    request.force_length(&mut body);
    body
}

fn write_message(
    Turn {
        message,
        reasoning,
        calls,
        answers,
    }: Turn,
    cache_mark: &Value,
) -> Value {
    let mut written = message.write(cache_mark, |piece| match piece {
        Piece::Text(text) => json!({"type": "text", "text": text}),
        Piece::Medium(Part::Audio, wav) => {
            json!({"type": "input_audio", "input_audio": {"format": "wav", "data": base64(&wav)}})
        }
        Piece::Medium(Part::Video, mp4) => {
            json!({"type": "video_url", "video_url": {"url": data_url("video/mp4", &mp4)}})
        }
        Piece::Medium(_, png) => {
            json!({"type": "image_url", "image_url": {"url": data_url("image/png", &png)}})
        }
    });
    if let Some(reasoning) = reasoning {
        // Some servers read `reasoning`, and others `reasoning_content`.
        written["reasoning"] = reasoning.as_str().into();
        written["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        let call = |id| {
            json!({
                "id": id,
                "type": "function",
                "function": {"name": CALLED_TOOL, "arguments": "{}"},
            })
        };
        written["tool_calls"] = calls.into_iter().map(call).collect();
    }
    if let Some(id) = answers {
        written["tool_call_id"] = id.into();
    }
    written
}
