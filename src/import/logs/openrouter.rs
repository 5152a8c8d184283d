//! OpenRouter's export of an account's activity.

use super::builder::{Builder, Logged};
use super::field::Field;
use super::format::Format;
use crate::import::TimeUnit::Milliseconds;
use crate::import::input_format::InputFormat;
use crate::trace::{Measurement, Outcome};

pub const FORMAT: Format = Format::new(
    InputFormat::OpenRouter,
    "OpenRouter's activity export",
    |record| record.has(&["generation_id", "model_permaslug"]),
    || Box::new(read),
);

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let finish = record.column("finish_reason_normalized");
    let outcome = match record.column("cancelled").flag() {
        Some(true) => Outcome::Cancelled,
        _ if finish.is("error") => Outcome::StreamError,
        _ => Outcome::Ok,
    };
    rows.push(Logged {
        id: record.column("generation_id").text(),
        arrival_us: record.column("created_at").instant(),
        model: record.column("model_permaslug").text(),
        stream: record.column("streamed").flag(),
        made_calls: finish.is("tool_calls"),
        served: Measurement {
            outcome: Some(outcome),
            input_tokens: record.column("tokens_prompt").count(),
            output_tokens: record.column("tokens_completion").count(),
            cached_tokens: record.column("tokens_cached").count(),
            reasoning_tokens: record.column("tokens_reasoning").count(),
            ttft_us: record.column("time_to_first_token_ms").micros(Milliseconds),
            e2e_us: record.column("generation_time_ms").micros(Milliseconds),
            ..Measurement::default()
        },
        ..Logged::default()
    })
}
