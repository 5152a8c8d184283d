//! The words in which logs say how a request ended, and what kind of request it was.

use super::columns::plain;
use crate::trace::{Api, Outcome};

pub const NO_STATUSES: &str = "it does not say which requests failed, so all count as successes";

/// Parts of the words that gateways, providers and gRPC have for a failure.
const FAILURES: [&str; 9] = [
    "error",
    "fail",
    "ratelimit",
    "throttl",
    "internal",
    "unavailable",
    "overloaded",
    "exhausted",
    "denied",
];

/// The outcome that an HTTP status, or a word for one, stands for. `None` if the text is neither.
pub fn of_status(text: &str) -> Option<(Outcome, Option<u16>)> {
    let number = text.split(' ').next()?;
    if let Ok(status) = number.strip_suffix(".0").unwrap_or(number).parse::<u16>() {
        return match status {
            200..300 => Some((Outcome::Ok, Some(status))),
            // nginx's code for a client that left.
            499 => Some((Outcome::Cancelled, Some(status))),
            300..600 => Some((Outcome::HttpError, Some(status))),
            _ => None,
        };
    }
    let outcome = match plain(text).as_str() {
        "ok" | "success" | "succeeded" | "successful" | "completed" | "complete" | "done" => {
            Outcome::Ok
        }
        // OpenTelemetry sets the status only of a span that failed.
        "unset" | "statuscodeunset" | "statuscodeok" | "noerror" => Outcome::Ok,
        "timeout" | "timedout" | "deadlineexceeded" => Outcome::Timeout,
        "cancelled" | "canceled" | "aborted" => Outcome::Cancelled,
        word if FAILURES.iter().any(|failure| word.contains(failure)) => Outcome::HttpError,
        _ => return None,
    };
    Some((outcome, None))
}

/// The API that LiteLLM's `call_type` or OpenTelemetry's operation names. `None` for a call that a
/// replay cannot reproduce, such as for an image.
pub fn api_of_call(text: &str) -> Option<Api> {
    const NO_TEXT: [&str; 10] = [
        "image",
        "audio",
        "speech",
        "transcription",
        "moderation",
        "video",
        "batch",
        "file",
        "tool",
        "agent",
    ];
    let name = plain(text);
    let has = |word| name.contains(word);
    if NO_TEXT.into_iter().any(has) {
        return None;
    }
    let apis = [
        ("embedding", Api::Embeddings),
        ("rerank", Api::Rerank),
        ("textcompletion", Api::Completions),
        ("responses", Api::Responses),
        ("messages", Api::Messages),
    ];
    let named = apis.into_iter().find(|(word, _)| has(*word));
    Some(named.map_or(Api::Chat, |(_, api)| api))
}
