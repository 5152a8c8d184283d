//! Rewrites the messages of OpenTelemetry, Bedrock's Converse and Gemini into forms that `wire`
//! reads.

use crate::wire::json::Json;

fn typed<'a, const N: usize>(kind: &'a str, fields: [(&'a str, Json<'a>); N]) -> Json<'a> {
    Json::object([("type", kind.into())].into_iter().chain(fields))
}

/// Rewrites one part of a message as a content block. `None` for a marker that is no part of the
/// prompt.
fn block<'a>(part: &'a Json) -> Option<Json<'a>> {
    let call = |id: &'a Json, name: &'a Json, input: &'a Json| {
        typed(
            "tool_use",
            [
                ("id", id.borrowed()),
                ("name", name.borrowed()),
                ("input", input.borrowed()),
            ],
        )
    };
    let result = |id: &'a Json, content: Json<'a>| {
        typed(
            "tool_result",
            [("tool_use_id", id.borrowed()), ("content", content)],
        )
    };
    let thought = |text: &'a Json| typed("thinking", [("thinking", text.borrowed())]);
    let (used, answered) = (&part["toolUse"], &part["toolResult"]);
    Some(match part["type"].text() {
        Some("text") if part["text"].is_null() => {
            typed("text", [("text", part["content"].borrowed())])
        }
        Some("tool_call") => call(&part["id"], &part["name"], &part["arguments"]),
        Some("tool_call_response") => result(
            &part["id"],
            Json::Text(part["response"].or(&part["result"]).flattened()),
        ),
        Some("reasoning") => thought(&part["content"]),
        Some("blob" | "uri") => typed(
            "image_url",
            [("image_url", part["content"].or(&part["uri"]).borrowed())],
        ),
        None if used.is_object() => call(&used["toolUseId"], &used["name"], &used["input"]),
        None if answered.is_object() => {
            result(&answered["toolUseId"], content(&answered["content"]))
        }
        None if part["reasoningContent"].is_object() => {
            thought(&part["reasoningContent"]["reasoningText"]["text"])
        }
        None if part["image"].is_object() => typed(
            "image_url",
            [("image_url", part["image"]["source"]["bytes"].borrowed())],
        ),
        None if !part["json"].is_null() => Json::Text(part["json"].flattened()),
        None if part["cachePoint"].is_object() => return None,
        _ => part.borrowed(),
    })
}

pub fn content<'a>(content: &'a Json) -> Json<'a> {
    match content {
        Json::List(parts) => Json::List(parts.iter().filter_map(block).collect()),
        other => other.borrowed(),
    }
}

pub fn message<'a>(message: &'a Json) -> Json<'a> {
    if message.text().is_some() {
        return Json::object([("role", "user".into()), ("content", message.borrowed())]);
    }
    let rewritten = |(name, value): (&'a str, &'a Json)| match name {
        "parts" | "content" => ("content", content(value)),
        "role" if matches!(value.text(), Some("model" | "ai")) => (name, "assistant".into()),
        _ => (name, value.borrowed()),
    };
    Json::object(message.fields().map(rewritten))
}

/// The assistant's message in a reply of any API, or in the events of Anthropic's stream.
pub fn reply<'a>(reply: &'a Json) -> Json<'a> {
    let first = reply.items().first().unwrap_or(reply);
    let choice = first["choices"].items().first().unwrap_or(first);
    let inner = choice["message"].or(&first["output"]["message"]).or(choice);
    let of_assistant = |content| Json::object([("role", "assistant".into()), ("content", content)]);
    if first["type"].text() == Some("message_start") {
        return of_assistant(Json::List(
            reply.items().iter().filter_map(block_of_event).collect(),
        ));
    }
    match (message(inner), inner.text().or(inner["text"].text())) {
        (_, Some(text)) => of_assistant(text.into()),
        (Json::Object(mut fields), None) => {
            fields.push(("role".into(), "assistant".into()));
            Json::Object(fields)
        }
        (other, None) => other,
    }
}

/// The content block in an event of Anthropic's stream. The names and arguments of tool calls are
/// hashed as one text, so each fragment can stand as a call of its own.
fn block_of_event<'a>(event: &'a Json) -> Option<Json<'a>> {
    let (start, delta) = (&event["content_block"], &event["delta"]);
    match start["type"].or(&delta["type"]).text()? {
        "text_delta" => Some(delta["text"].borrowed()),
        "tool_use" => Some(typed(
            "tool_use",
            [
                ("id", start["id"].borrowed()),
                ("name", start["name"].borrowed()),
            ],
        )),
        "input_json_delta" => Some(typed(
            "tool_use",
            [("input", delta["partial_json"].borrowed())],
        )),
        _ => None,
    }
}
