//! Jaeger's JSON, as its page downloads it and as `/api/traces` gives it.

use super::{FIRST_TOKEN_EVENT, Span, Status, request};
use crate::import::TimeUnit::Microseconds;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::formats::format::Format;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Logged};
use crate::wire::json::Json;

pub const FORMAT: Format = Format::log(
    InputFormat::Jaeger,
    "Jaeger's traces",
    |trace| trace.get("spans").at(0).has(&["spanID", "operationName"]),
    read,
);

fn read(trace: Field, rows: &mut Builder) -> Result<(), String> {
    // One bad span must not cost the others of its trace.
    let read_one = |span: Field| {
        let process = span.json()["process"]
            .or(&trace.json()["processes"][span.json()["processID"].text_or_empty()]);
        read_span(span, process, rows)
    };
    trace
        .get("spans")
        .objects()
        .map(read_one)
        .fold(Ok(()), Result::and)
}

fn pairs<'a>(list: &'a Json<'a>) -> impl Iterator<Item = (&'a str, Json<'a>)> {
    list.items()
        .iter()
        .map(|tag| (tag["key"].text_or_empty(), tag["value"].borrowed()))
}

fn read_span(span: Field, process: &Json, rows: &mut Builder) -> Result<(), String> {
    let logs = span.get("logs").objects();
    let of_logs = logs.clone().flat_map(|log| pairs(&log.json()["fields"]));
    let service = ("service.name", process["serviceName"].borrowed());
    let all = pairs(&span.json()["tags"])
        .chain(of_logs)
        .chain([service])
        .chain(pairs(&process["tags"]));
    let attributes = Json::object(all);
    let start_us = span
        .get("startTime")
        .micros(Microseconds)
        .filter(|us| *us > 0);
    let is_first_token = |log: &Field| {
        pairs(&log.json()["fields"]).any(|(_, value)| value.text() == Some(FIRST_TOKEN_EVENT))
    };
    let first_token_us = logs
        .clone()
        .find(is_first_token)
        .and_then(|log| log.get("timestamp").micros(Microseconds));
    let parent = span
        .get("references")
        .objects()
        .find(|reference| reference.get("refType").is("CHILD_OF"));
    let plain = Span {
        name: span.json()["operationName"].text_or_empty(),
        trace: span.get("traceID").hash(),
        id: span.get("spanID").hash(),
        parent: parent
            .map_or(span.get("parentSpanID"), |parent| parent.get("spanID"))
            .hash(),
        start: start_us.map(Stamp::Unix),
        took_us: span.get("duration").micros(Microseconds),
        first_token_us: Logged::between(start_us, first_token_us),
        status: match &*attributes["error"].flattened() {
            "true" => Status::Error,
            _ => Status::of(&attributes["otel.status_code"]),
        },
        status_message: attributes["otel.status_description"].text_or_empty(),
        scope: attributes["otel.scope.name"]
            .or(&attributes["otel.library.name"])
            .text_or_empty(),
        attributes: attributes.borrowed(),
    };
    request::read(span, &plain, rows)
}
