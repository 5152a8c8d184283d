//! Spans in OTLP's JSON, as a collector, Tempo and Phoenix write it.

use super::{FIRST_TOKEN_EVENT, Span, Status, request};
use crate::import::TimeUnit::Nanoseconds;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::formats::format::Format;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Logged};
use crate::wire::json::Json;

pub const FORMAT: Format = Format::log(
    InputFormat::Otlp,
    "OpenTelemetry spans",
    |record| {
        record.has(&["resourceSpans"])
            || record.get("batches").at(0).has(&["resource"])
            || is_span(record)
    },
    read,
);

fn is_span(record: Field) -> bool {
    record.has(&["startTimeUnixNano"]) && record.get("attributes").json().is_list()
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    if is_span(record) {
        return read_span(record, &Json::Null, "", rows);
    }
    // One bad span must not cost the others of its batch.
    let mut result = Ok(());
    for resource in record
        .column("resourceSpans")
        .or(record.get("batches"))
        .objects()
    {
        let of_resource = &resource.json()["resource"]["attributes"];
        let mut scopes = resource.column("scopeSpans");
        if !scopes.is_set() {
            scopes = resource.column("instrumentationLibrarySpans");
        }
        for scope in scopes.objects() {
            let library = scope
                .any(&["scope", "instrumentationLibrary"])
                .get("name")
                .text();
            for span in scope.get("spans").objects() {
                let read = read_span(span, of_resource, library.unwrap_or_default(), rows);
                result = result.and(read);
            }
        }
    }
    result
}

/// An attribute's value without its type. Phoenix writes every type, with null for all but one.
fn plain<'a>(typed: &'a Json) -> Json<'a> {
    match typed.fields().find(|(_, value)| !value.is_null()) {
        Some(("arrayValue" | "array_value", list)) => {
            Json::List(list["values"].items().iter().map(plain).collect())
        }
        Some(("kvlistValue" | "kvlist_value", pairs)) => object_of(&[&pairs["values"]]),
        Some((_, value)) => value.borrowed(),
        None => Json::Null,
    }
}

/// One object of several lists of keys and values.
fn object_of<'a>(lists: &[&'a Json<'a>]) -> Json<'a> {
    let mut fields = Vec::with_capacity(lists.iter().map(|list| list.items().len()).sum());
    for pair in lists.iter().flat_map(|list| list.items()) {
        fields.push((pair["key"].text_or_empty().into(), plain(&pair["value"])));
    }
    Json::Object(fields)
}

fn read_span(
    span: Field,
    of_resource: &Json,
    scope: &str,
    rows: &mut Builder,
) -> Result<(), String> {
    let events = span.get("events").objects();
    let mut lists = vec![&span.json()["attributes"]];
    // Some libraries put the messages into events.
    lists.extend(events.clone().map(|event| &event.json()["attributes"]));
    lists.push(of_resource);
    let start_us = span
        .column("startTimeUnixNano")
        .micros(Nanoseconds)
        .filter(|us| *us > 0);
    let since_start = |time: Field| Logged::between(start_us, time.micros(Nanoseconds));
    let first_token = events
        .clone()
        .find(|event| event.get("name").is(FIRST_TOKEN_EVENT));
    let status = &span.json()["status"];
    let plain = Span {
        name: span.json()["name"].text_or_empty(),
        trace: span.column("traceId").hash(),
        id: span.column("spanId").hash(),
        parent: span.column("parentSpanId").hash(),
        start: start_us.map(Stamp::Unix),
        took_us: since_start(span.column("endTimeUnixNano")),
        first_token_us: first_token.and_then(|event| since_start(event.column("timeUnixNano"))),
        status: Status::of(&status["code"]),
        status_message: status["message"].text_or_empty(),
        scope,
        attributes: object_of(&lists),
    };
    request::read(span, &plain, rows)
}
