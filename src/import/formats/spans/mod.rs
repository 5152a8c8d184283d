//! Traces of OpenTelemetry. Each way of saving them has a file that gives a `Span`, and `request`
//! reads a span's attributes, whichever convention names them.

mod attributes;
mod flattened;
pub mod jaeger;
pub mod otlp;
pub mod phoenix;
mod python;
mod request;
pub mod sdk;

use crate::import::dates::Stamp;
use crate::wire::json::Json;

/// OpenInference's name for the event of a stream's first chunk.
const FIRST_TOKEN_EVENT: &str = "First Token Stream Event";

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Unset,
    Ok,
    Error,
}

impl Status {
    /// Reads a status as a number or as a word such as `STATUS_CODE_ERROR`.
    fn of(code: &Json) -> Self {
        let code = code.flattened();
        let ends_with = |word: &str| {
            code.get(code.len().saturating_sub(word.len())..)
                .is_some_and(|end| end.eq_ignore_ascii_case(word))
        };
        if code == "2" || ends_with("error") {
            Self::Error
        } else if code == "1" || ends_with("ok") {
            Self::Ok
        } else {
            Self::Unset
        }
    }
}

struct Span<'a> {
    name: &'a str,
    /// The hashes of the ids of the trace, the span and its parent.
    trace: Option<u64>,
    id: Option<u64>,
    parent: Option<u64>,
    start: Option<Stamp>,
    /// The times from the start to the end, and to the event of the first token.
    took_us: Option<i64>,
    first_token_us: Option<i64>,
    status: Status,
    status_message: &'a str,
    /// The library that wrote the span.
    scope: &'a str,
    /// One flat object of the attributes of the span, then of its events, then of its resource.
    attributes: Json<'a>,
}
