//! Envoy AI Gateway's access log, under the names of its examples. An operator may choose others.

use super::format::Format;
use crate::import::TimeUnit::Milliseconds;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::outcomes;
use crate::import::rows::{Builder, CacheCounts, Logged};
use crate::trace::{Api, Measurement, Outcome};
use crate::wire;

pub const FORMAT: Format = Format::log(
    InputFormat::Envoy,
    "Envoy AI Gateway's access log",
    |record| {
        record.has(&["start_time", "response_code"]) && MODEL.iter().any(|name| record.has(&[name]))
    },
    read,
);

const MODEL: [&str; 2] = ["gen_ai.request.model", "genai_model_name"];

/// How a request ended, and its status. A stream that broke off has the status 200, so the response
/// flags are checked too.
fn outcome(record: Field, has_usage: bool) -> (Option<Outcome>, Option<u16>) {
    let flags = record.column("response_flags").text().unwrap_or_default();
    let has_flag = |wanted: &[&str]| flags.split(',').any(|flag| wanted.contains(&flag));
    let code = record.column("response_code").count();
    let status = code.and_then(|code| outcomes::of_code(code.try_into().ok()?));
    let outcome = if has_flag(&["DC", "DR"]) {
        // Usage comes in a stream's last event, and some clients close as soon as they have it.
        let was_whole = has_usage && matches!(status, Some((Outcome::Ok, _)));
        Some(if was_whole {
            Outcome::Ok
        } else {
            Outcome::Cancelled
        })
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

/// The fields that Envoy's examples lack, so that operators have their own names for them.
#[derive(Default)]
struct Others<'a> {
    cached: Option<Field<'a>>,
    written: Option<Field<'a>>,
    ttft: Option<Field<'a>>,
}

impl<'a> Others<'a> {
    fn of(record: Field<'a>) -> Self {
        let mut others = Self::default();
        // Most names lack the `f` of `ttft` and the `h` of `cache`, and need no closer look.
        let may_be_one =
            |(name, _): &(&str, Field)| memchr::memchr2(b'f', b'h', name.as_bytes()).is_some();
        for (name, field) in record.fields().filter(may_be_one) {
            let slot = if name.contains("ttft") {
                &mut others.ttft
            } else if !name.contains("cache") {
                continue;
            } else if name.contains("creation") || name.contains("write") {
                &mut others.written
            } else if name.contains("usage.cache") || name.contains("cached") {
                &mut others.cached
            } else {
                continue;
            };
            *slot = slot.or(field.is_set().then_some(field));
        }
        others
    }
}

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let column = |name, other| {
        let exact = record.any(&[name, other]);
        if exact.is_set() {
            exact
        } else {
            record.column(name)
        }
    };
    let Some(model) = column(MODEL[0], MODEL[1]).text() else {
        rows.leave_out("requests to no model");
        return Ok(());
    };
    let path = record
        .any(&["x-envoy-origin-path", "path", "request.path"])
        .text()
        .unwrap_or_default();
    let path = path.split('?').next().unwrap_or_default();
    let Some(api) = wire::api_of(path).or_else(|| outcomes::api_of_call(path).and(Some(Api::Chat)))
    else {
        rows.leave_out("calls for no text, such as for an image");
        return Ok(());
    };
    let others = Others::of(record);
    let output_tokens = column("gen_ai.usage.output_tokens", "genai_tokens_output").count();
    // Anthropic's streams announce one output token at their start.
    let (outcome, status) = outcome(record, output_tokens > Some(1));
    rows.push(
        record,
        Logged {
            id: record.get("x-request-id").text(),
            arrival: record.column("start_time").stamp(),
            replica: record.get("upstream_host").text(),
            cache: CacheCounts {
                written: others.written.and_then(Field::count),
                total: record.get("gen_ai.usage.total_tokens").count(),
                ..CacheCounts::default()
            },
            api,
            model: Some(model),
            names: Logged::session(record.any(&["session.id", "session_id"]).text()),
            served: Measurement {
                outcome,
                status,
                input_tokens: column("gen_ai.usage.input_tokens", "genai_tokens_input").count(),
                output_tokens,
                cached_tokens: others.cached.and_then(Field::count),
                reasoning_tokens: record.get("gen_ai.usage.reasoning_tokens").count(),
                ttft_us: others.ttft.and_then(|ttft| ttft.micros(Milliseconds)),
                e2e_us: record.column("duration").micros(Milliseconds),
                ..Measurement::default()
            },
            ..Logged::default()
        },
    )
}
