//! OpenRouter's export of an account's activity.

use super::format::Format;
use crate::import::TimeUnit::Milliseconds;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Logged};
use crate::trace::{Measurement, Outcome};

pub const FORMAT: Format = Format::log(
    InputFormat::OpenRouter,
    "OpenRouter's activity export",
    |record| record.has(&["generation_id", "model_permaslug"]),
    read,
);

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let finish = record.column("finish_reason_normalized");
    let outcome = match record.column("cancelled").flag() {
        Some(true) => Outcome::Cancelled,
        _ if finish.is("error") => Outcome::StreamError,
        _ => Outcome::Ok,
    };
    rows.push(
        record,
        Logged {
            id: record.column("generation_id").text(),
            arrival: record.column("created_at").stamp(),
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
        },
    )
}
