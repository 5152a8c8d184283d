//! Envoy AI Gateway's access log, under the names of its examples. An operator may choose others.

use super::builder::{Builder, Logged};
use super::field::Field;
use super::format::Format;
use crate::import::TimeUnit::Milliseconds;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::trace::{Api, Measurement, Outcome};
use crate::wire;

pub const FORMAT: Format = Format::new(
    InputFormat::Envoy,
    "Envoy AI Gateway's access log",
    |record| {
        record.has(&["start_time", "response_code"]) && MODEL.iter().any(|name| record.has(&[name]))
    },
    || Box::new(read),
);

const MODEL: [&str; 2] = ["gen_ai.request.model", "genai_model_name"];

/// How a request ended, and its status. A stream that broke off has the status 200, so the response
/// flags are checked too.
fn outcome(record: Field) -> (Option<Outcome>, Option<u16>) {
    let flags = record.column("response_flags").text().unwrap_or_default();
    let has_flag = |wanted: &[&str]| flags.split(',').any(|flag| wanted.contains(&flag));
    let code = record.column("response_code").count();
    let status = code.and_then(|code| outcomes::of_status(&code.to_string()));
    let outcome = if has_flag(&["DC", "DR"]) {
        Some(Outcome::Cancelled)
    } else if has_flag(&["UT", "SI", "DT", "UMSDR"]) {
        Some(Outcome::Timeout)
    } else {
        match status {
            Some((Outcome::Ok, _)) if has_flag(&["UC", "UR", "UPE", "LR"]) => {
                Some(Outcome::Truncated)
            }
            Some((outcome, _)) => Some(outcome),
            None => code.map(|_| Outcome::ConnectError),
        }
    };
    (outcome, status.and_then(|(_, status)| status))
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let column = |name, other| record.column(name).or(record.get(other));
    let Some(model) = column(MODEL[0], MODEL[1]).text() else {
        rows.leave_out("requests to no model");
        return Ok(());
    };
    let path = record
        .any(&["x-envoy-origin-path", "path", "request.path"])
        .text()
        .unwrap_or_default();
    let path = path.split('?').next().unwrap_or_default();
    let Some(api) = wire::api_of(path).or(outcomes::api_of_call(path).and(Some(Api::Chat))) else {
        rows.leave_out("calls for no text, such as for an image");
        return Ok(());
    };
    let ending_in = |word: &str| {
        let matching = record.fields().find(|(name, field)| {
            name.contains(word) && field.is_set() && !name.contains("creation")
        });
        matching.map_or(record.get(""), |(_, field)| field)
    };
    let (outcome, status) = outcome(record);
    rows.push(Logged {
        id: record.get("x-request-id").text(),
        arrival_us: record.column("start_time").instant(),
        api,
        model: Some(model),
        names: Logged::session(record.any(&["session.id", "session_id"]).text()),
        served: Measurement {
            outcome,
            status,
            input_tokens: column("gen_ai.usage.input_tokens", "genai_tokens_input").count(),
            output_tokens: column("gen_ai.usage.output_tokens", "genai_tokens_output").count(),
            cached_tokens: ending_in("usage.cache").or(ending_in("cached")).count(),
            reasoning_tokens: record.get("gen_ai.usage.reasoning_tokens").count(),
            ttft_us: ending_in("ttft").micros(Milliseconds),
            e2e_us: record.column("duration").micros(Milliseconds),
            ..Measurement::default()
        },
        ..Logged::default()
    })
}
