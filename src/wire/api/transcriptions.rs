//! OpenAI's routes that transcribe or translate speech. Their requests are multipart forms.

use memchr::memmem;
use serde_json::{Value, json};

use super::chat;
use crate::trace::Part;
use crate::wire::json::Json;
use crate::wire::outgoing::{Outgoing, Piece, base64};
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

const BOUNDARY: &str = "tailgate-3f9c1b7e5a2d4860b1e7";
pub const CONTENT_TYPE: &str = "multipart/form-data; boundary=tailgate-3f9c1b7e5a2d4860b1e7";
/// A form with more fields is not read.
const MOST_FIELDS: usize = 256;

/// A form as an object of texts, with its file in base64. A form's first line is its boundary.
pub fn parse_form(body: &[u8]) -> Option<Json<'_>> {
    let body = body.trim_ascii_start();
    let (boundary, mut rest) = body.split_at(memmem::find(body, b"\r\n")?);
    let separator = [b"\r\n", boundary].concat();
    let mut fields = Vec::new();
    while !rest.starts_with(b"--") {
        let end = memmem::find(rest, &separator)?;
        let (head, content) = rest[..end].split_at(memmem::find(&rest[..end], b"\r\n\r\n")? + 4);
        let mut attributes = str::from_utf8(head).ok()?.split([';', '\r']);
        let name = attributes.find_map(|attribute| attribute.trim().strip_prefix("name="))?;
        let name = name.trim_matches('"');
        let text = if name == "file" {
            base64(content).into()
        } else {
            String::from_utf8_lossy(content)
        };
        fields.push((name, Json::Text(text)));
        if fields.len() > MOST_FIELDS {
            return None;
        }
        rest = &rest[end + separator.len()..];
    }
    Some(Json::object(fields))
}

pub fn read_request<'a>(body: &'a Json, request: &mut Request<'a>) {
    request.stream = body["stream"].text_or_empty().eq_ignore_ascii_case("true");
    request.max_tokens = body["max_completion_tokens"].text_or_empty().parse().ok();
    if let Some(sound) = body["file"].text() {
        request.push(Part::Audio, sound);
        request.read_inputs(&body["prompt"], Part::Prompt);
    }
}

/// OpenAI streams events of its own, and vLLM chunks like a chat's.
pub fn read_reply(event: &Json, progress: &mut Progress) {
    match event["type"].text() {
        Some("transcript.text.delta") => progress.text(event["delta"].text_or_empty()),
        Some("transcript.text.segment") => progress.text(event["text"].text_or_empty()),
        Some("transcript.text.done") => progress.finish(),
        _ => {
            progress.text(event["text"].text_or_empty());
            chat::read_reply(event, progress);
        }
    }
    let usage = &event["usage"];
    if usage["type"].text() == Some("tokens") {
        progress.usage(Usage::of(&usage["input_tokens"], &usage["output_tokens"]));
    }
}

/// The fields of the form, but for its file.
pub fn write_request(mut request: Outgoing) -> Value {
    let mut body = json!({"model": request.model, "max_completion_tokens": request.max_tokens});
    if request.stream {
        body["stream"] = true.into();
    }
    let prompt = request.take_inputs();
    if prompt != "" {
        body["prompt"] = prompt;
    }
    request.force_length(&mut body);
    body
}

pub fn take_sound(request: &mut Outgoing) -> Vec<u8> {
    let mut pieces = request
        .messages
        .iter_mut()
        .flat_map(|message| &mut message.pieces);
    let sound = pieces.find_map(|piece| match piece {
        Piece::Medium(_, wav) => Some(std::mem::take(wav)),
        Piece::Text(_) => None,
    });
    sound.unwrap_or_default()
}

pub fn write_form(fields: &Value, wav: &[u8]) -> Vec<u8> {
    let opening = |name: &str| {
        let name = name.replace(['"', '\r', '\n'], "_");
        format!("--{BOUNDARY}\r\nContent-Disposition: form-data; name=\"{name}\"")
    };
    let mut head = String::new();
    for (name, value) in fields.as_object().into_iter().flatten() {
        let items = value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice);
        for item in items {
            let text = item.as_str().map_or_else(|| item.to_string(), String::from);
            head += &format!("{}\r\n\r\n{text}\r\n", opening(name));
        }
    }
    head += &opening("file");
    head += "; filename=\"sound.wav\"\r\nContent-Type: audio/wav\r\n\r\n";
    [
        head.as_bytes(),
        wav,
        format!("\r\n--{BOUNDARY}--\r\n").as_bytes(),
    ]
    .concat()
}
