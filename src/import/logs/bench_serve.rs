//! Results of `vllm bench serve`, and of SGLang's `bench_serving`, which began as its copy. Only
//! times and counts are read.
//!
//! No benchmark says when a request was due, so their rows have no lag and can give no verdict.

use super::builder::Builder;
use super::field::Field;
use super::format::{Format, Reader};
use crate::import::TimeUnit::Seconds;
use crate::import::input_format::InputFormat;
use crate::trace::{Measurement, Name, Outcome, Row, Shape, Time};

pub const OF_VLLM: Format = Format {
    is_benchmark: true,
    ..Format::new(
        InputFormat::VllmBench,
        "a result of vllm bench serve",
        recognises,
        || Box::<Runs>::default(),
    )
};
pub const OF_SGLANG: Format = Format {
    name: InputFormat::SglangBench,
    title: "a result of SGLang's bench_serving",
    recognises: |run| recognises(run) && run.has(&["total_output_tokens_retokenized"]),
    ..OF_VLLM
};

const NO_ARRIVALS: &str = "it does not say when its requests were sent, so they are spread evenly \
                           over its duration. A replay needs --rate or --concurrency";

fn recognises(run: Field) -> bool {
    run.has(&["ttfts"]) || run.has(&["request_throughput", "completed"])
}

/// The class of a benchmark's requests. Several benchmarks in one file ran at different loads, so
/// each gets its own class.
pub fn class_of_benchmark(number: Option<usize>) -> Name {
    number.map_or("all".into(), |number| format!("benchmark-{number}").into())
}

#[derive(Default)]
struct Runs {
    count: usize,
    /// The rows of the first run. They are held back because their class depends on whether another
    /// run follows.
    first: Vec<Row>,
    /// The time at which the latest run without start times ended. The next such run starts then.
    end_us: i64,
}

impl Runs {
    fn release_first(&mut self, rows: &mut Builder) {
        let class = class_of_benchmark((self.count > 1).then_some(1));
        for mut row in self.first.drain(..) {
            row.class = class.clone();
            rows.add(row, None);
        }
    }

    /// Spreads requests without start times evenly over the run. The last one ends with the run, so
    /// that the throughput is the one that the benchmark reported.
    fn spread(&mut self, run: Field, requests: &mut [Row]) -> Result<(), String> {
        let duration_us = run.get("duration").micros(Seconds);
        let duration_us = duration_us
            .ok_or("it has neither `start_times` nor `duration`. Save the results again")?;
        let gaps = requests.len().saturating_sub(1).max(1) as f64;
        for (index, row) in requests.iter_mut().enumerate() {
            let room_us = (duration_us - row.served.e2e_us.unwrap_or(0)).max(0);
            row.arrival = Time(self.end_us + (room_us as f64 * index as f64 / gaps) as i64);
        }
        self.end_us = self.end_us.saturating_add(duration_us);
        Ok(())
    }
}

fn request(run: Field, index: usize) -> Row {
    let entry_in = |list| run.get(list).at(index);
    let has_failed = entry_in("errors")
        .json()
        .text()
        .is_some_and(|error| !error.is_empty());
    let ttft_us = entry_in("ttfts").micros(Seconds);
    let ttft_us = if has_failed { None } else { ttft_us };
    let gaps_us: Vec<u32> = entry_in("itls")
        .items()
        .filter_map(|gap| gap.micros(Seconds)?.try_into().ok())
        .collect();
    let summed = ttft_us.map(|ttft| ttft + gaps_us.iter().map(|gap| i64::from(*gap)).sum::<i64>());
    Row {
        arrival: Time(entry_in("start_times").micros(Seconds).unwrap_or(0)),
        shape: Shape {
            model: run.get("model_id").text().map(Into::into),
            ..Shape::default()
        },
        served: Measurement {
            input_tokens: entry_in("input_lens").count(),
            output_tokens: entry_in("output_lens").count(),
            cached_tokens: entry_in("cached_tokens").count(),
            outcome: Some(if has_failed {
                Outcome::HttpError
            } else {
                Outcome::Ok
            }),
            ttft_us,
            e2e_us: entry_in("latencies").micros(Seconds).or(summed),
            gaps_us,
            ..Measurement::default()
        },
        ..Row::default()
    }
}

impl Reader for Runs {
    fn read(&mut self, run: Field, rows: &mut Builder) -> Result<(), String> {
        let count = run.get("ttfts").items().len();
        if count == 0 {
            return Err(
                "this result has no per-request data. Run vLLM's benchmark with --save-detailed, \
                 or SGLang's with --output-details"
                    .into(),
            );
        }
        let checked = |index| {
            rows.checked(request(run, index))
                .map_err(|problem| format!("request {}: {problem}", index + 1))
        };
        let mut requests = (0..count).map(checked).collect::<Result<Vec<_>, _>>()?;
        if run.get("start_times").items().len() < count {
            self.spread(run, &mut requests)?;
            rows.tally.has_no_arrivals = true;
            rows.tally.say(NO_ARRIVALS);
        }
        self.count += 1;
        if self.count == 1 {
            self.first = requests;
            return Ok(());
        }
        self.release_first(rows);
        let class = class_of_benchmark(Some(self.count));
        for mut row in requests {
            row.class = class.clone();
            rows.add(row, None);
        }
        Ok(())
    }

    fn end(&mut self, rows: &mut Builder) {
        self.release_first(rows);
    }
}
