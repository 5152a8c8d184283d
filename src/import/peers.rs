//! Per-request results of `vllm bench serve`, GuideLLM and AIPerf. Only times and counts are read; the
//! prompts and replies that these files hold are passed over.
//!
//! None of them says when a request was due, so their rows have no lag and can give no verdict.

use serde_json::Value;

use super::Import;
use super::documents::Document;
use super::json::Object;
use crate::error::{Place, ReadError};
use crate::trace::names::NameFilter;
use crate::trace::{CountSource, Measurement, Outcome, Row, RowsBuilder, RunInfo, Shape, Time};

#[derive(Clone, Copy)]
pub enum Peer {
    Vllm,
    GuideLlm,
    AiPerf,
}

pub fn identify(object: &Object) -> Option<Peer> {
    let has = |key| object.contains_key(key);
    match () {
        _ if has("ttfts") || has("request_throughput") && has("completed") => Some(Peer::Vllm),
        _ if has("benchmarks") => Some(Peer::GuideLlm),
        _ if has("metadata") && has("metrics") => Some(Peer::AiPerf),
        _ => None,
    }
}

/// `is_alone` says that the file has only one document.
pub fn read(
    peer: Peer,
    documents: impl Iterator<Item = Result<Document, ReadError>>,
    is_alone: bool,
) -> Result<Import, ReadError> {
    let mut all = RowsBuilder::default();
    for (document, number) in documents.zip(1..) {
        let document: Value = document?.parse()?;
        let mut rows = Vec::new();
        match peer {
            Peer::Vllm => vllm(&document, (!is_alone).then_some(number), &mut rows)?,
            Peer::GuideLlm => guidellm(&document, &mut rows)?,
            Peer::AiPerf => rows.push(aiperf(&document).ok_or_else(|| lacks("request_start_ns", number))?),
        }
        for mut row in rows {
            row.id = all.len() as u64;
            row.shape.stream = row.served.ttft_us.is_some() || row.failed();
            row.served.max_gap_us = row.served.gaps_us.iter().max().map(|gap| i64::from(*gap));
            row.served.output_source = row.served.output_tokens.map(|_| CountSource::Usage);
            row.check().map_err(|problem| Place::Request(row.id + 1).has(problem))?;
            NameFilter::for_imports().disguise(&mut row);
            all.push(&row);
        }
    }
    Ok(Import::of(["vllm-bench", "guidellm", "aiperf"][peer as usize], all.finish().drain()))
}

fn lacks(field: &str, request: usize) -> String {
    format!("request {request} has no `{field}`. Save the results again, with their per-request details")
}

fn micros(value: &Value, per_unit: f64) -> Option<i64> {
    value.as_f64().map(|value| (value * per_unit).round() as i64)
}

fn gaps(list: &Value, per_unit: f64) -> Vec<u32> {
    items(list).iter().filter_map(|gap| u32::try_from(micros(gap, per_unit)?).ok()).collect()
}

fn tokens(value: &Value) -> Option<u32> {
    value.as_f64().map(|count| count as u32)
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Several benchmarks in one file ran at different loads, so each becomes a class.
fn class_of_benchmark(number: Option<usize>) -> crate::trace::Name {
    number.map_or("all".into(), |number| format!("benchmark-{number}").into())
}

fn vllm(result: &Value, number: Option<usize>, rows: &mut Vec<Row>) -> Result<(), String> {
    if !result["ttfts"].is_array() {
        return Err(
            "this result of `vllm bench serve` has no per-request data. Run it with --save-detailed".into()
        );
    }
    let class = class_of_benchmark(number);
    for (index, ttft) in items(&result["ttfts"]).iter().enumerate() {
        let failed = result["errors"][index].as_str().is_some_and(|error| !error.is_empty());
        let ttft_us = micros(ttft, 1e6).filter(|_| !failed);
        let gaps_us = gaps(&result["itls"][index], 1e6);
        let summed = ttft_us.map(|ttft| ttft.saturating_add(gaps_us.iter().map(|gap| i64::from(*gap)).sum()));
        rows.push(Row {
            arrival: Time(
                micros(&result["start_times"][index], 1e6).ok_or_else(|| lacks("start_times", index + 1))?,
            ),
            class: class.clone(),
            shape: Shape { model: result["model_id"].as_str().map(Into::into), ..Shape::default() },
            served: Measurement {
                input_tokens: tokens(&result["input_lens"][index]),
                output_tokens: tokens(&result["output_lens"][index]),
                outcome: Some(if failed { Outcome::HttpError } else { Outcome::Ok }),
                ttft_us,
                e2e_us: micros(&result["latencies"][index], 1e6).or(summed),
                gaps_us,
                ..Measurement::default()
            },
            ..Row::default()
        });
    }
    Ok(())
}

fn guidellm(report: &Value, rows: &mut Vec<Row>) -> Result<(), String> {
    let benchmarks = items(&report["benchmarks"]);
    for (benchmark, number) in benchmarks.iter().zip(1..) {
        let class = class_of_benchmark((benchmarks.len() > 1).then_some(number));
        // What GuideLLM calls incomplete, it cut short itself when its time ran out.
        for (list, outcome) in
            [("successful", Outcome::Ok), ("incomplete", Outcome::Skipped), ("errored", Outcome::HttpError)]
        {
            for request in items(&benchmark["requests"][list]) {
                let time = |name: &str| micros(&request["info"]["timings"][name], 1e6);
                let start =
                    time("request_start").or_else(|| time("targeted_start")).or_else(|| time("queued"));
                let start = start.ok_or_else(|| lacks("request_start", rows.len() + 1))?;
                rows.push(Row {
                    arrival: Time(start),
                    class: class.clone(),
                    served: Measurement {
                        input_tokens: tokens(&request["prompt_tokens"]),
                        output_tokens: tokens(&request["output_tokens"]),
                        outcome: Some(outcome),
                        ttft_us: micros(&request["time_to_first_token_ms"], 1e3), // Its latency runs to the end of the stream; ours to the last token.
                        e2e_us: time("last_token_iteration")
                            .map(|last| last.saturating_sub(start))
                            .or_else(|| micros(&request["request_latency"], 1e6)),
                        ..Measurement::default()
                    },
                    ..Row::default()
                });
            }
        }
    }
    Ok(())
}

fn aiperf(record: &Value) -> Option<Row> {
    let metadata = &record["metadata"];
    let metric = |name: &str| &record["metrics"][name]["value"];
    let outcome = match () {
        _ if metadata["was_cancelled"] == true => Outcome::Cancelled,
        _ if !record["error"].is_null() => Outcome::HttpError,
        _ => Outcome::Ok,
    };
    Some(Row {
        arrival: Time(metadata["request_start_ns"].as_i64()? / 1000),
        class: class_of_benchmark(None),
        served: Measurement {
            input_tokens: tokens(metric("input_sequence_length")),
            output_tokens: tokens(metric("output_sequence_length")),
            outcome: Some(outcome),
            ttft_us: micros(metric("time_to_first_token"), 1e3),
            e2e_us: micros(metric("request_latency"), 1e3),
            gaps_us: gaps(metric("inter_chunk_latency"), 1e3),
            ..Measurement::default()
        },
        run: RunInfo {
            warmup: metadata["benchmark_phase"].as_str().is_some_and(|phase| phase != "profiling"),
            ..RunInfo::default()
        },
        ..Row::default()
    })
}
