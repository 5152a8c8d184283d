//! Speculative decoding, from a recording's steps to a plan.

use serde_json::{Value, json};
use std::time::Duration;

use crate::fake::Fake;
use crate::mock::{CHAT, DONE, TOKEN, Upstream, chat, reply};
use crate::support::{ANY_LAG, Place, column};

#[test]
fn each_servers_own_counts_give_the_steps_of_a_recorded_reply() {
    let counts = [
        json!({"timings": {"predicted_n": 12, "draft_n": 16, "draft_n_accepted": 8}}),
        json!({"metrics": {"speculative_decoding": {"num_accepted_draft_tokens": 8}}}),
        json!({"sglext": {"spec_tokens_details": {"spec_verify_ct": 3}}}),
        json!({"choices": [{"delta": {}, "avg_decoded_tokens_per_iter": 3.0}]}),
        json!({"timings": {"predicted_n": 12}}),
    ];
    let (url, _) = Upstream::serving(move |request, peer| {
        let end = json!({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": {"prompt_tokens": 9, "completion_tokens": 12}});
        let counts = &counts[request.header("x-case").unwrap().parse::<usize>().unwrap()];
        peer.send_stream(&[
            &TOKEN.repeat(12),
            &format!("data: {end}\n\ndata: {counts}\n\n"),
            DONE,
        ]);
    });
    let place = Place::new();
    let recorder = place.recorder(&url, "");
    for case in 0..5 {
        let class = if case < 4 { "copy" } else { "chat" };
        recorder.connect().exchange(chat(
            &format!("x-case: {case}\r\nx-tailgate-class: {class}\r\n"),
            CHAT,
        ));
    }
    recorder.stop();
    assert_eq!(
        column(&place.rows("trace"), "steps"),
        json!([4, 4, 4, 4, 12])
    );
    let classes = place.summary("trace")["classes"].take();
    assert_eq!(
        column(classes.as_array().unwrap(), "tokens_per_step"),
        json!([1.0, 3.0])
    );
    assert!(place.ok("report trace").contains("tokens/step"));
}

fn write_trace(place: &Place, requests: u64, steps: u64) {
    place.write_rows("trace.jsonl", (0..requests).map(|id| json!({
        "id": id, "arrival": format!("{:.3}", jiff::Timestamp::from_millisecond(1_767_603_600_007 + id as i64 * 50).unwrap()),
        "class": "copy", "stream": true, "outcome": "ok", "input_tokens": 50, "output_tokens": 60, "steps": steps,
    })));
}

#[test]
fn a_servers_counters_give_its_acceptance_and_a_run_keeps_productions() {
    let place = Place::new();
    write_trace(&place, 4, 15);
    let sim = place.sim("--speed 20 --tokens-per-step 3 --made-up-tokens-per-step 1");
    let report = place.replay("trace.jsonl", &sim.url, "--concurrency 1");
    let row = place.rows("run.parquet").remove(0);
    let natural = row["probe_tokens"].as_f64().unwrap() / row["probe_steps"].as_f64().unwrap();
    assert!((2.9..3.1).contains(&natural), "{row}");
    assert_eq!(
        [
            &row["planned_steps"],
            &report["runs"][0]["total"]["tokens_per_step"]
        ],
        [&json!(15), &json!(4.0)]
    );
}

#[test]
fn the_users_prompts_replace_ours_in_the_probe_and_a_plain_server_has_none() {
    let place = Place::new();
    write_trace(&place, 2, 15);
    place.write("own.txt", "Say it again.\nAnd once more.\n");
    let server = Fake::start(|call| {
        let is_own = call.body["messages"][0]["content"]
            .as_str()
            .is_some_and(|text| text.starts_with(['S', 'A']) && text.len() < 20);
        if !is_own {
            return call.as_usual();
        }
        let end = json!({
            "choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 3, "completion_tokens": 10},
            "timings": {"draft_n": 9, "draft_n_accepted": 5},
        });
        call.answer(200, end);
    });
    let probe = |flags| {
        // Its streams come all at once, and so show no steps.
        place.replay(
            "trace.jsonl",
            &server.url,
            &format!("{flags} --accept speculation"),
        );
        let row = place.rows("run.parquet").remove(0);
        json!([row["probe_tokens"], row["probe_steps"]])
    };
    assert_eq!(probe("--probe-prompts own.txt"), json!([20, 10]));
    assert_eq!(probe(""), json!([Value::Null, Value::Null]));
}

#[test]
fn a_prediction_takes_the_acceptance_of_the_trace() {
    let place = Place::new();
    let stored = std::fs::read_to_string(crate::support::repository(
        "fixtures/v0.1.0/plan/model.json",
    ))
    .unwrap();
    let mut model: Value = serde_json::from_str(&stored).unwrap();
    model["tokens_per_step"] = json!({"on_natural_text": 2.0, "on_made_up_words": 1.0});
    place.write("model.json", model.to_string());
    let tpot_at = |steps| {
        write_trace(&place, 40, steps);
        let report = place
            .run("predict trace.jsonl --server model.json --replicas 8 --json -")
            .json();
        report["runs"][0]["total"]["latency_ms"]["tpot"]["p50"]
            .as_f64()
            .unwrap()
    };
    let gain = tpot_at(48) / tpot_at(12);
    assert!((3.5..6.0).contains(&gain), "{gain}");
    // A production without drafts says nothing about them, so the natural prompts' figure is used.
    assert_eq!(tpot_at(60), tpot_at(30));
}

/// A server that says it accepted `accepted` of each reply's twelve tokens.
fn reply_with_drafts(call: &mut crate::fake::Call, accepted: u32) {
    let mut reply = json!({
        "choices": [{"delta": {}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 3, "completion_tokens": 12},
    });
    reply["timings"] =
        json!({"predicted_n": 12, "draft_n": 2 * accepted, "draft_n_accepted": accepted});
    call.answer(200, reply);
}

#[test]
fn the_probe_finds_options_without_drafts_a_memory_of_replies_and_chunks_that_are_no_steps() {
    let place = Place::new();
    let options = [
        json!(["temperature=0"]),
        json!(["temperature=0.7"]),
        json!(["temperature=0", "presence_penalty=1"]),
    ];
    place.write_rows("trace.jsonl", options.iter().enumerate().map(|(id, parameters)| json!({
        "id": id, "arrival": format!("2026-01-05T09:00:00.{id}07Z"), "class": "copy", "stream": true,
        "outcome": "ok", "input_tokens": 50, "output_tokens": 60, "parameters": parameters,
        "steps": 5, "steps_source": if id == 0 { "estimate" } else { "usage" },
    })));
    let seen = std::sync::Mutex::new(std::collections::BTreeSet::new());
    let server = Fake::start(move |call| {
        let body = call.body.clone();
        if body["temperature"].is_null() || body["stream"] != true {
            return call.as_usual();
        }
        let is_new = seen.lock().unwrap().insert(body["messages"].to_string());
        let accepted = match (body["presence_penalty"].is_null(), is_new) {
            (false, _) => 0,
            (true, true) => 6,
            (true, false) => 8,
        };
        reply_with_drafts(call, accepted);
    });
    place.run(&format!(
        "replay trace.jsonl --target {} --out run.parquet",
        server.url
    ));
    assert_eq!(
        column(&place.rows("run.parquet"), "probe_findings"),
        json!([
            ["remembers", "doubtful_steps"],
            ["remembers"],
            ["remembers", "no_drafts"]
        ])
    );
}

#[test]
fn bursts_of_tokens_are_no_drafts_where_vllms_counters_show_none() {
    let place = Place::new();
    write_trace(&place, 2, 60);
    let server = Fake::start(|call| {
        if call.path == "/metrics" {
            return call.send(reply(200, "vllm:generation_tokens_total 12\n"));
        }
        if call.body["temperature"].is_null() {
            return call.as_usual();
        }
        let is_made_up = call.body["ignore_eos"] == true;
        call.stream_in_bursts(6, if is_made_up { 1 } else { 4 }, Duration::from_millis(8));
    });
    let ran = place.run(&format!(
        "replay trace.jsonl --target {} --out run.parquet {ANY_LAG}",
        server.url
    ));
    ran.assert(0, &["2 requests"]);
    assert!(!ran.err.contains("speculates"), "{ran:?}");
}
