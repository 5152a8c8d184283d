//! GuideLLM's `benchmarks.json`, from its release 0.2 on.

use super::bench_serve::class_of_benchmark;
use super::format::Format;
use crate::import::TimeUnit::{Milliseconds, Seconds};
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Kind, Logged};
use crate::trace::{Measurement, Outcome, Row, Time};

pub const FORMAT: Format = Format {
    kind: Kind::Benchmark,
    ..Format::log(
        InputFormat::GuideLlm,
        "a result of GuideLLM",
        |report| report.has(&["benchmarks"]),
        read,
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
    rows.refuse_on_error();
    let benchmarks = report.get("benchmarks").items();
    let is_alone = benchmarks.len() == 1;
    let mut number = 0;
    for (benchmark, ordinal) in benchmarks.zip(1..) {
        let class = class_of_benchmark((!is_alone).then_some(ordinal));
        let totals = benchmark
            .get("metrics")
            .get("request_totals")
            .or(benchmark.get("request_totals"));
        for (list, outcome) in LISTS {
            let mut measured = 0;
            for request in benchmark.get("requests").get(list).items() {
                number += 1;
                let in_request = |problem| format!("request {number}: {problem}");
                let mut row = row_of(request, outcome).map_err(in_request)?;
                row.class = class.clone();
                row.run.warmup = !is_measured(&row, request, benchmark);
                measured += u32::from(!row.run.warmup);
                let pending = rows.measured(request, row).map_err(in_request)?;
                rows.add(pending);
            }
            if let Some(unsaved @ 1..) = totals
                .get(list)
                .count()
                .map(|all| all.saturating_sub(measured))
            {
                let tally = &mut rows.built.tally;
                tally.leave_out(
                    "requests that GuideLLM counted and did not save",
                    unsaved as usize,
                );
                tally.unsaved.dropped_requests =
                    tally.unsaved.dropped_requests.saturating_add(unsaved);
            }
        }
    }
    Ok(())
}

/// GuideLLM saves its warm-up and its cool-down too. It measures the requests that overlap the time
/// between them.
fn is_measured(row: &Row, request: Field, benchmark: Field) -> bool {
    let [first_us, last_us] = ["measure_start_time", "measure_end_time"]
        .map(|name| benchmark.get("scheduler_metrics").get(name).micros(Seconds));
    let stated_end = request
        .get("info")
        .get("timings")
        .get("request_end")
        .or(request.get("request_end_time"));
    let end_us = stated_end
        .micros(Seconds)
        .or(row.served.e2e_us.map(|us| row.arrival.0 + us));
    let is_after_warm_up = first_us
        .zip(end_us)
        .is_none_or(|(first_us, end_us)| end_us >= first_us);
    is_after_warm_up && last_us.is_none_or(|last_us| row.arrival.0 <= last_us)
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
            e2e_us: Logged::between(start_us, last_us)
                .or(request.get("request_latency").micros(Seconds)),
            ..Measurement::default()
        },
        ..Row::default()
    })
}
