//! Results of `vllm bench serve`, and of SGLang's `bench_serving`, which began as its copy. Only
//! times and counts are read.
//!
//! No benchmark says when a request was due, so their rows have no lag and can give no verdict.

use super::format::{Format, Reader, Reads};
use crate::import::TimeUnit::Seconds;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Kind, Pending};
use crate::trace::{Measurement, Name, Outcome, Row, Shape, Time};

pub const OF_VLLM: Format = Format {
    name: InputFormat::VllmBench,
    title: "a result of vllm bench serve",
    kind: Kind::Benchmark,
    recognises,
    reads: Reads::InOrder(|| Box::<Runs>::default()),
    caveat: None,
    side_files: &[],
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
    run.get("ttfts").json().is_list() || run.has(&["request_throughput", "completed"])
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
    first: Vec<Pending>,
    /// The time at which the latest run without start times ended. The next such run starts then.
    end_us: i64,
}

impl Runs {
    fn release_first(&mut self, rows: &mut Builder) {
        let class = class_of_benchmark((self.count > 1).then_some(1));
        for mut pending in self.first.drain(..) {
            pending.row.class = class.clone();
            rows.add(pending);
        }
    }

    /// Spreads requests without start times evenly over the run. The last one ends with the run, so
    /// that the throughput is the one that the benchmark reported.
    fn spread(&mut self, run: Field, requests: &mut [Pending]) -> Result<(), String> {
        let duration_us = run.get("duration").micros(Seconds);
        let duration_us = duration_us
            .ok_or("it has neither `start_times` nor `duration`. Save the results again")?;
        let gaps = requests.len().saturating_sub(1).max(1) as f64;
        for (index, pending) in requests.iter_mut().enumerate() {
            let room_us = (duration_us - pending.row.served.e2e_us.unwrap_or(0)).max(0);
            pending.set_arrival(
                self.end_us
                    .saturating_add((room_us as f64 * index as f64 / gaps) as i64),
            );
        }
        self.end_us = self.end_us.saturating_add(duration_us);
        Ok(())
    }
}

pub fn gaps_us(list: Field, unit: crate::import::TimeUnit) -> Vec<u32> {
    let mut gaps_us = Vec::new();
    list.json().each_item(|gap| {
        gaps_us.extend(
            list.with(gap)
                .micros(unit)
                .and_then(|us| u32::try_from(us).ok()),
        );
    });
    gaps_us
}

fn request(run: Field, index: usize) -> Row {
    let entry_in = |list| run.get(list).at(index);
    let has_failed = entry_in("errors")
        .json()
        .text()
        .is_some_and(|error| !error.is_empty());
    let ttft_us = entry_in("ttfts").micros(Seconds);
    let ttft_us = if has_failed { None } else { ttft_us };
    let gaps_us = gaps_us(entry_in("itls"), Seconds);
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
        rows.refuse_on_error();
        let count = run.get("ttfts").items().len();
        if count == 0 {
            return Err(
                "this result has no per-request data. Run vLLM's benchmark with --save-detailed, \
                 or SGLang's with --output-details"
                    .into(),
            );
        }
        let checked = |index| {
            rows.measured(run, request(run, index))
                .map_err(|problem| format!("request {}: {problem}", index + 1))
        };
        let mut requests = (0..count).map(checked).collect::<Result<Vec<_>, _>>()?;
        if run.get("start_times").items().len() < count {
            self.spread(run, &mut requests)?;
            rows.built.tally.has_no_arrivals = true;
            rows.say(NO_ARRIVALS);
        } else if run.get("request_rate").is("inf") {
            let slots = run
                .get("max_concurrency")
                .count()
                .filter(|slots| *slots > 0);
            (requests.iter_mut()).for_each(|pending| pending.row.run.concurrency = slots);
        }
        self.count += 1;
        if self.count == 1 {
            self.first = requests;
            return Ok(());
        }
        self.release_first(rows);
        let class = class_of_benchmark(Some(self.count));
        for mut pending in requests {
            pending.row.class = class.clone();
            rows.add(pending);
        }
        Ok(())
    }

    fn end(&mut self, rows: &mut Builder) {
        self.release_first(rows);
    }
}
