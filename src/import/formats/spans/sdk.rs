//! Spans as the OpenTelemetry SDK for Python prints them, and as programs save the SDK's objects.

use super::{FIRST_TOKEN_EVENT, Span, Status, request};
use crate::import::field::Field;
use crate::import::formats::format::Format;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Logged};
use crate::wire::json::Json;

pub const FORMAT: Format = Format::log(
    InputFormat::OtelSdk,
    "the OpenTelemetry SDK's spans",
    |span| {
        span.has(&["name", "start_time", "end_time"]) && span.get("attributes").json().is_object()
    },
    read,
);

/// The time from a span's start to its first token. `events` have a name and a timestamp each.
pub(super) fn first_token_us(span: Field, events: Field) -> Option<i64> {
    let event = events
        .objects()
        .find(|event| event.get("name").is(FIRST_TOKEN_EVENT))?;
    Logged::until(
        span.column("start_time").stamp(),
        event.get("timestamp").stamp(),
    )
}

fn read(span: Field, rows: &mut Builder) -> Result<(), String> {
    let json = span.json();
    let of_events = span
        .get("events")
        .objects()
        .flat_map(|event| event.json()["attributes"].fields());
    let all = json["attributes"]
        .fields()
        .chain(of_events)
        .chain(json["resource"]["attributes"].fields());
    let start = span.column("start_time").stamp();
    let plain = Span {
        name: json["name"].text_or_empty(),
        trace: span
            .get("context")
            .get("trace_id")
            .or(span.column("trace_id"))
            .hash(),
        id: span
            .get("context")
            .get("span_id")
            .or(span.column("span_id"))
            .hash(),
        parent: span
            .get("parent")
            .get("span_id")
            .or(span.column("parent_id"))
            .or(span.column("parent_span_id"))
            .hash(),
        start,
        took_us: Logged::until(start, span.column("end_time").stamp()),
        first_token_us: first_token_us(span, span.get("events")),
        status: Status::of(
            json["status"]["status_code"]
                .or(&json["status"]["code"])
                .or(&json["status"]),
        ),
        status_message: json["status"]["description"].text_or_empty(),
        scope: json["instrumentation_scope"]["name"].text_or_empty(),
        attributes: Json::object(all.map(|(name, value)| (name, value.borrowed()))),
    };
    request::read(span, &plain, rows)
}
