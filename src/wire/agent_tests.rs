//! Tool calls, their results and reasoning, on the way in and on the way out.

use serde_json::{Map, Value, json};

use super::json::Json;
use super::outgoing::{Message, Outgoing, ServerFields};
use super::{Ending, Keep, Observed, ReplyHead, ReplyReader, Request};
use crate::trace::Api;
use crate::trace::Part::{Assistant, Reasoning, ToolResult, User};

const FIELDS: ServerFields = ServerFields {
    version_path: "/v1",
    chat_cap_field: "max_tokens",
    include_usage: false,
    ignore_eos: false,
    min_tokens: false,
};

#[test]
fn a_history_with_calls_and_reasoning_reads_back_from_every_api_as_it_was_written() {
    let written = [
        (User, "ask"),
        (Reasoning, "think"),
        (Assistant, "say"),
        (ToolResult, "one"),
        (ToolResult, "two"),
    ];
    for api in [Api::Chat, Api::Responses, Api::Messages, Api::OllamaChat] {
        let messages = written.map(|(role, text)| Message::of_text(role, text.into()));
        let body = Outgoing::plain(api, "m", FIELDS, messages.into(), 16).into_body(&Map::new());
        let json = Json::parse(&body).unwrap();
        let parts = Request::read(api, "", &json).unwrap().parts;
        let read: Vec<_> = parts
            .iter()
            .map(|part| (part.kind, &*part.reasoning, &*part.text))
            .collect();
        assert_eq!(
            read,
            [
                (User, "", "ask"),
                (Assistant, "think", "say"),
                (ToolResult, "", "one"),
                (ToolResult, "", "two")
            ],
            "{api}"
        );
        assert_eq!(parts[1].calls.matches("tool_000").count(), 2, "{api}");
    }
}

/// The events come 10 µs apart, from 10 µs on.
fn observe(api: Api, events: &[Value]) -> Observed {
    let head = ReplyHead {
        status: 200,
        content_type: "text/event-stream",
        content_encoding: "",
    };
    let mut reader = ReplyReader::new(
        api,
        &head,
        Keep {
            digest: true,
            ..Keep::default()
        },
    );
    for (event, index) in events.iter().zip(1..) {
        reader.feed(format!("data: {event}\n\n").as_bytes(), 10 * index);
    }
    reader.finish(Ending::BodyEnded, 1000)
}

#[test]
fn a_reply_that_is_only_a_custom_call_lasts_until_its_last_delta() {
    let item = json!({"type": "custom_tool_call", "call_id": "call_1", "name": "patch"});
    let delta = json!({"type": "response.custom_tool_call_input.delta", "delta": "line"});
    let events = [
        json!({"type": "response.created"}),
        json!({"type": "response.output_item.added", "item": item}),
        delta.clone(),
        delta,
        json!({"type": "response.completed", "response": {}}),
    ];
    let seen = observe(Api::Responses, &events);
    assert_eq!(
        (
            seen.first_output_us,
            seen.last_output_us,
            seen.unknown_output
        ),
        (Some(20), Some(40), false)
    );
}

#[test]
fn an_unknown_delta_is_output_and_is_marked() {
    let cases = [
        (
            Api::Responses,
            json!({"type": "response.hologram.delta", "delta": "x"}),
        ),
        (
            Api::Messages,
            json!({
                "type": "content_block_delta",
                "delta": {"type": "hologram_delta", "hologram": "x"},
            }),
        ),
        (
            Api::Chat,
            json!({"choices": [{"delta": {"hologram": "x"}}]}),
        ),
    ];
    for (api, event) in cases {
        let seen = observe(api, &[event]);
        assert_eq!(
            (seen.first_output_us, seen.unknown_output),
            (Some(10), true),
            "{api}"
        );
    }
}
