//! Embeddings and rerank: APIs that read text and generate none.

use serde_json::{Value, json};

use crate::trace::{Api, Part};
use crate::wire::json::Json;
use crate::wire::outgoing::{Message, Outgoing};
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

pub fn read_request<'a>(body: &'a Json, request: &mut Request<'a>) {
    request.stream = false;
    request.base64 = body["encoding_format"].text() == Some("base64");
    request.dimensions = body["dimensions"].count();
    request.read_inputs(&body["query"], Part::Query);
    request.read_messages(&body["messages"]);
    request.read_inputs(
        body["input"]
            .or(&body["documents"])
            .or(&body["texts"])
            .or(&body["prompt"]),
        Part::Input,
    );
}

pub fn read_reply(event: &Json, progress: &mut Progress) {
    let usage = &event["usage"];
    let input = usage["prompt_tokens"]
        .or(&usage["total_tokens"])
        .or(&event["prompt_eval_count"]);
    progress.usage(Usage {
        input: input.count(),
        ..Usage::default()
    });
}

pub fn write_request(mut request: Outgoing) -> Value {
    let mut texts: Vec<String> = request.take_messages().map(Message::into_text).collect();
    if request.api == Api::Rerank && !texts.is_empty() {
        json!({"model": request.model, "query": texts.remove(0), "documents": texts})
    } else {
        let mut body = json!({"model": request.model, "input": texts});
        if request.base64 {
            body["encoding_format"] = "base64".into();
        }
        if let Some(dimensions) = request.dimensions {
            body["dimensions"] = dimensions.into();
        }
        body
    }
}
