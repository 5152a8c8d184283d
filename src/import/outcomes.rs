//! The words in which logs say how a request ended, and what kind of request it was.

use crate::trace::{Api, Outcome};

pub const NO_STATUSES: &str = "it does not say which requests failed, so all count as successes";

/// A name in lower case and without punctuation.
pub fn plain(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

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

pub fn of_code(status: u16) -> Option<(Outcome, Option<u16>)> {
    let outcome = match status {
        200..300 => Outcome::Ok,
        // nginx's code for a client that left.
        499 => Outcome::Cancelled,
        300..600 => Outcome::HttpError,
        _ => return None,
    };
    Some((outcome, Some(status)))
}

/// The outcome of a request that is known to have failed, whatever `text` says of it.
pub fn of_failure(text: &str) -> (Outcome, Option<u16>) {
    match of_status(text) {
        None | Some((Outcome::Ok, _)) => (Outcome::HttpError, None),
        Some(failure) => failure,
    }
}

/// The outcome that an HTTP status, or a word for one, stands for. `None` if the text is neither.
pub fn of_status(text: &str) -> Option<(Outcome, Option<u16>)> {
    let number = text.split(' ').next()?;
    if let Ok(status) = number.strip_suffix(".0").unwrap_or(number).parse::<u16>() {
        return of_code(status);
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
    // Nearly all calls have one of these names, and need no search.
    if ["", "chat", "completion", "acompletion"].contains(&text) {
        return Some(Api::Chat);
    }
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
