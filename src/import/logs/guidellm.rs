//! GuideLLM's `benchmarks.json`, from its release 0.2 on.

use super::bench_serve::class_of_benchmark;
use super::builder::{Builder, Logged};
use super::field::Field;
use super::format::Format;
use crate::import::TimeUnit::{Milliseconds, Seconds};
use crate::import::input_format::InputFormat;
use crate::trace::{Measurement, Outcome, Row, Time};

pub const FORMAT: Format = Format {
    is_benchmark: true,
    ..Format::new(
        InputFormat::GuideLlm,
        "a result of GuideLLM",
        |report| report.has(&["benchmarks"]),
        || Box::new(read),
    )
};

/// GuideLLM's lists of requests. An incomplete request counts as skipped, because GuideLLM cut it
/// short itself when its time ran out.
const LISTS: [(&str, Outcome); 3] = [
    ("successful", Outcome::Ok),
    ("incomplete", Outcome::Skipped),
    ("errored", Outcome::HttpError),
];

fn read(report: Field, rows: &mut Builder) -> Result<(), String> {
    let benchmarks = report.get("benchmarks").items();
    let is_alone = benchmarks.len() == 1;
    let mut number = 0;
    for (benchmark, ordinal) in benchmarks.zip(1..) {
        let class = class_of_benchmark((!is_alone).then_some(ordinal));
        for (list, outcome) in LISTS {
            let requests = benchmark.get("requests").get(list).items();
            let totals = benchmark
                .get("metrics")
                .get("request_totals")
                .or(benchmark.get("request_totals"));
            if let Some(unsaved @ 1..) = totals
                .get(list)
                .count()
                .map(|all| (all as usize).saturating_sub(requests.len()))
            {
                rows.tally
                    .leave_out_many("requests that GuideLLM counted and did not save", unsaved);
                rows.tally.unsaved.dropped_requests += unsaved as u32;
            }
            for request in requests {
                number += 1;
                let row = row_of(request, outcome).and_then(|row| {
                    rows.checked(Row {
                        class: class.clone(),
                        ..row
                    })
                });
                rows.add(
                    row.map_err(|problem| format!("request {number}: {problem}"))?,
                    None,
                );
            }
        }
    }
    Ok(())
}

fn row_of(request: Field, outcome: Outcome) -> Result<Row, String> {
    let (timings, scheduler) = (
        request.get("info").get("timings"),
        request.get("scheduler_info"),
    );
    let start = timings
        .any(&["request_start", "targeted_start", "queued"])
        .or(request.any(&["start_time", "request_start_time"]));
    let start_us = start
        .or(scheduler.any(&["request_start", "targeted_start_time"]))
        .micros(Seconds);
    let last_us = timings
        .get("last_token_iteration")
        .or(request.get("last_token_time"))
        .micros(Seconds);
    Ok(Row {
        arrival: Time(
            start_us.ok_or("it has no `request_start` or `start_time`. Save the results again")?,
        ),
        served: Measurement {
            input_tokens: request.get("prompt_tokens").json().count(),
            output_tokens: request.get("output_tokens").json().count(),
            outcome: Some(outcome),
            ttft_us: request.get("time_to_first_token_ms").micros(Milliseconds),
            // GuideLLM's latency runs to the end of the stream and tailgate's to the last token, so
            // the last token's time is preferred.
            e2e_us: Logged::until(start_us, last_us)
                .or(request.get("request_latency").micros(Seconds)),
            ..Measurement::default()
        },
        ..Row::default()
    })
}
