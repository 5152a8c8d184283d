//! Phoenix's spans: its data frame as CSV, Parquet or JSON, and what its API gives.

use std::borrow::Cow;

use super::{Span, Status, python, request, sdk};
use crate::import::field::Field;
use crate::import::formats::format::Format;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Logged};
use crate::wire::json::Json;

pub const FORMAT: Format = Format::log(
    InputFormat::Phoenix,
    "Phoenix's spans",
    |span| {
        let has_attributes = span
            .fields()
            .any(|(name, _)| name.to_ascii_lowercase().starts_with("attributes"));
        span.has(&["span_kind", "start_time"]) && has_attributes
    },
    read,
);

/// The attributes whose cells in a CSV file are Python's lists and dictionaries, and are needed.
const NESTED: [&str; 6] = [
    "llm.input_messages",
    "llm.output_messages",
    "llm.tools",
    "server",
    "metadata",
    "gen_ai",
];
/// A span with more attributes than this keeps the first.
const MAX_ATTRIBUTES: usize = 50_000;

type Flat<'a> = Vec<(Cow<'a, str>, Json<'a>)>;

/// Spells nested values as the attributes that they were, such as `llm.tools.0.tool.json_schema`.
fn flatten<'a>(name: String, value: &'a Json, flat: &mut Flat<'a>) {
    if flat.len() >= MAX_ATTRIBUTES || name.len() > 256 {
        return;
    }
    let dot = if name.is_empty() { "" } else { "." };
    match value {
        Json::Object(_) => value
            .fields()
            .for_each(|(key, value)| flatten(format!("{name}{dot}{key}"), value, flat)),
        Json::List(items) if items.iter().all(Json::is_object) && !name.starts_with("gen_ai") => {
            for (index, item) in items.iter().enumerate() {
                flatten(format!("{name}.{index}"), item, flat);
            }
        }
        _ => flat.push((name.into(), value.borrowed())),
    }
}

fn read(span: Field, rows: &mut Builder) -> Result<(), String> {
    let of_python = |value: Field| {
        value
            .text()
            .filter(|text| text.starts_with(['[', '{']))
            .map(python::to_json)
    };
    let mut cells = Vec::new();
    for (column, value) in span.fields() {
        let lower = column.to_ascii_lowercase();
        if let Some(name) = lower.strip_prefix("attributes") {
            let name = name.trim_start_matches('.');
            let is_nested = name.is_empty() || NESTED.contains(&name);
            cells.push((
                name.to_owned(),
                value,
                is_nested.then(|| of_python(value)).flatten(),
            ));
        }
    }
    let parsed = Vec::from_iter(
        cells
            .iter()
            .map(|(_, _, text)| Json::parse_record(text.as_ref()?.as_bytes()).ok()),
    );
    let mut flat: Flat = vec![(
        "openinference.span.kind".into(),
        span.column("span_kind").json().borrowed(),
    )];
    for ((name, value, _), parsed) in cells.iter().zip(&parsed) {
        flatten(
            name.clone(),
            parsed.as_ref().unwrap_or(value.json()),
            &mut flat,
        );
    }
    let events_text = of_python(span.column("events")).unwrap_or_default();
    let events = Json::parse_record(events_text.as_bytes());
    let events = events
        .as_ref()
        .map_or(span.column("events"), |events| span.with(events));
    let start = span.column("start_time").stamp();
    let id = |nested, flat| {
        span.get("context")
            .get(nested)
            .or(span.column(flat))
            .or(span.column(nested))
            .hash()
    };
    let plain = Span {
        name: span.column("name").text().unwrap_or_default(),
        trace: id("trace_id", "context.trace_id"),
        id: id("span_id", "context.span_id"),
        parent: span.column("parent_id").hash(),
        start,
        took_us: Logged::until(start, span.column("end_time").stamp()),
        first_token_us: sdk::first_token_us(span, events),
        status: Status::of(span.column("status_code").json()),
        status_message: span.column("status_message").text().unwrap_or_default(),
        scope: "",
        attributes: Json::Object(flat),
    };
    request::read(span, &plain, rows)
}
