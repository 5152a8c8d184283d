//! AIPerf's `profile_export.jsonl`.

use super::bench_serve::{class_of_benchmark, gaps_us};
use super::format::Format;
use crate::import::TimeUnit;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Kind};
use crate::keyword::Keyword;
use crate::trace::{Measurement, Outcome, Row, RunInfo, Time};

pub const FORMAT: Format = Format {
    kind: Kind::Benchmark,
    ..Format::log(
        InputFormat::AiPerf,
        "a result of AIPerf",
        |record| record.get("metadata").any(&START).is_set() && record.has(&["metrics"]),
        read,
    )
};

const START: [&str; 2] = ["request_start_ns", "timestamp_ns"];

fn read(record: Field, rows: &mut Builder) -> Result<(), String> {
    let metadata = record.get("metadata");
    let metric = |names: &[&'static str]| record.get("metrics").any(names);
    let unit = |metric: Field| {
        metric
            .get("unit")
            .text()
            .and_then(|unit| TimeUnit::parse(unit).ok())
            .unwrap_or(TimeUnit::Milliseconds)
    };
    let micros = |metric: Field| metric.get("value").micros(unit(metric));
    let gaps = metric(&["inter_chunk_latency"]);
    let outcome = match metadata.get("was_cancelled").flag() {
        Some(true) => Outcome::Cancelled,
        _ if record.get("error").is_set() => Outcome::HttpError,
        _ => Outcome::Ok,
    };
    let row = rows.measured(
        record,
        Row {
            arrival: Time(
                metadata
                    .any(&START)
                    .micros(TimeUnit::Nanoseconds)
                    .ok_or("it has no `request_start_ns`")?,
            ),
            class: class_of_benchmark(None),
            served: Measurement {
                input_tokens: metric(&["input_sequence_length", "isl", "error_isl"])
                    .get("value")
                    .count(),
                output_tokens: metric(&["output_sequence_length", "osl", "output_token_count"])
                    .get("value")
                    .count(),
                outcome: Some(outcome),
                ttft_us: micros(metric(&["time_to_first_token", "ttft"])),
                e2e_us: micros(metric(&["request_latency"])),
                gaps_us: gaps_us(gaps.get("value"), unit(gaps)),
                ..Measurement::default()
            },
            run: RunInfo {
                warmup: metadata
                    .get("benchmark_phase")
                    .text()
                    .is_some_and(|phase| phase != "profiling"),
                ..RunInfo::default()
            },
            ..Row::default()
        },
    )?;
    rows.add(row);
    Ok(())
}
