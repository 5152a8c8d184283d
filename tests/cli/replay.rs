use std::collections::HashSet;
use std::sync::mpsc::Receiver;

use serde_json::{Value, json};

use crate::mock::*;
use crate::support::{ANY_LAG, Place, column, wait_until};

fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is no number"))
}

fn caveat_kinds(report: &Value) -> Value {
    column(report["caveats"].as_array().unwrap(), "kind")
}

fn row(ms: u64, input: u32, output: u32, more: Value) -> Value {
    let mut row =
        json!({"arrival": 1_800_000_000_000 + ms, "input_tokens": input, "output_tokens": output});
    row.as_object_mut()
        .unwrap()
        .extend(more.as_object().cloned().unwrap_or_default());
    row
}

/// A server that counts a word as a token and rejects the fields named, as strict servers do.
fn word_counter(
    owned_by: &'static str,
    rejected: &'static [&'static str],
) -> (String, Receiver<Message>) {
    Upstream::serving(move |request, peer| {
        let body = request.json();
        let words = body["messages"].as_array().map(|messages| {
            messages
                .iter()
                .map(|message| message["content"].as_str().unwrap().split(' ').count())
                .sum::<usize>()
        });
        let usage = json!({"choices": [], "usage": {"prompt_tokens": words.map(|words| words + 7), "completion_tokens": body["max_tokens"].as_u64().or(body["max_completion_tokens"].as_u64())}});
        match &*request.first_line {
            "GET /v1/models HTTP/1.1" => drop(peer.send(reply(
                200,
                &json!({"data": [{"id": "first", "owned_by": owned_by}]}).to_string(),
            ))),
            _ if words.is_none() => drop(peer.send(reply(404, "{}"))),
            _ if rejected.iter().any(|field| !body[field].is_null()) => {
                peer.send(reply(400, "{}"));
            }
            _ => peer.send_stream(&[TOKEN, &format!("data: {usage}\n\n"), DONE]),
        }
    })
}

/// The bodies of the load, without the pre-flight's.
fn load(requests: &Receiver<Message>) -> Vec<Message> {
    requests
        .try_iter()
        .filter(|request| {
            request
                .header("x-tailgate-class")
                .is_some_and(|class| class != "tailgate-preflight")
        })
        .collect()
}

fn record_conversations(place: &Place) {
    let sim = place.sim("--speed 100");
    let recorder = place.recorder(&sim.url, "");
    let mut client = recorder.connect();
    for conversation in 0..24 {
        let system = format!(
            "Assistant number {} answers briefly, in plain sentences. ",
            conversation % 3
        )
        .repeat(60);
        let mut messages = vec![json!({"role": "system", "content": system})];
        for turn in 0..3 {
            let word = ["a", "question", "incomprehensible"][conversation % 3];
            messages.push(json!({"role": "user", "content": format!("{conversation} {word} ").repeat(20 + 7 * turn + 3 * conversation)}));
            let reply = client.exchange(chat(
                "",
                json!({"model": "prod", "messages": messages, "max_tokens": 60}).to_string(),
            ));
            messages.push(reply.json()["choices"][0]["message"].clone());
        }
    }
    recorder.stop();
}

#[test]
fn conversations_replay_with_exact_lengths_and_the_same_cache_share_every_time() {
    let place = Place::new();
    record_conversations(&place);
    let (original, sim) = (
        number(&place.summary("trace")["total"]["cached_share"]),
        place.sim("--speed 20"),
    );
    let share = |flags| {
        let run = place.replay("trace", &sim.url, flags)["runs"][0].take();
        let audit = &run["audit"];
        assert_eq!(
            (
                &audit["input_tokens"]["exact"],
                &audit["output_tokens"]["exact"]
            ),
            (&run["rows"], &run["rows"]),
            "{audit}"
        );
        (
            number(&audit["reported_cached_share"]),
            number(&audit["expected_cached_share"]),
        )
    };
    for _ in 0..2 {
        let (reported, expected) = share("--speed 100");
        assert!(
            (reported - original).abs() < 0.02 && (reported - expected).abs() < 0.02,
            "{original} {reported} {expected}"
        );
    }
    // Each follow-up was due only when its parent had ended.
    let rows = place.rows("run.parquet");
    assert!(
        rows.iter()
            .filter(|row| number(&row["wait_us"]) > 0.0)
            .count()
            >= 40
    );
    // Without the server's own reply in the prompt, less is cached.
    assert!(share("--ignore-dependencies --concurrency 1").0 < original - 0.015);
    // A clone shares the system prompts and nothing else.
    assert!((0.0..0.02).contains(&(share("--load 2").0 - original)));
    share("--salt kept");
    assert!(share("--salt kept").0 > 0.97);
    assert!((share("--salt kept --reset-cache").0 - original).abs() < 0.02);
}

#[test]
fn every_kind_of_request_is_reissued_as_such() {
    let place = Place::new();
    let kinds = [
        json!({"stream": false}),
        json!({"api": "completions"}),
        json!({"api": "completions", "parts": ["input", "input"], "part_bytes": [100, 300]}),
        json!({"n": 3}),
        json!({"structured": true}),
        json!({"tools": 4, "parts": ["tools", "system", "user", "assistant", "user"], "part_bytes": [900, 200, 50, 50, 50]}),
        json!({"parts": ["user", "image", "user"], "part_bytes": [40, 9000, 40], "image_widths": [320], "image_heights": [200]}),
        json!({"api": "embeddings", "stream": false, "output_tokens": 0, "parts": ["input", "input", "input"], "part_bytes": [10, 20, 30]}),
        json!({"api": "rerank", "stream": false, "output_tokens": 0, "parts": ["query", "input"], "part_bytes": [10, 200]}),
    ];
    place.write_rows(
        "in.jsonl",
        kinds
            .iter()
            .zip(0..)
            .map(|(kind, ms)| row(ms, 600, 12, kind.clone())),
    );
    let sim = place.sim("--speed 100");
    let recorder = place.recorder(&sim.url, "");
    assert_eq!(
        place.replay("in.jsonl", &recorder.url, "--concurrency 1")["runs"][0]["manifest"]["replay"]
            ["not_reproduced"],
        json!({})
    );
    recorder.stop();
    let seen: Vec<Value> = place
        .rows("trace")
        .into_iter()
        .filter(|row| row["class"] != "tailgate-preflight")
        .collect();
    assert_eq!(seen.len(), kinds.len());
    for (seen, kind) in seen.iter().zip(kinds) {
        let asked = row(0, 600, 12, kind);
        for (name, value) in asked
            .as_object()
            .unwrap()
            .iter()
            .filter(|(name, _)| !["arrival", "part_bytes"].contains(&name.as_str()))
        {
            assert_eq!(&seen[name], value, "{name} of {asked}");
        }
    }
    assert_eq!(seen[6]["part_bytes"][1], 9000);
}

#[test]
fn cancellations_replay_and_what_cannot_be_sent_is_counted() {
    let place = Place::new();
    place.write_rows(
        "in.jsonl",
        [
            row(0, 50, 5, json!({"outcome": "cancelled", "ttft_us": 1})),
            row(
                1,
                40_000,
                0,
                json!({"outcome": "cancelled", "e2e_us": 20_000}),
            ),
            row(2, 50, 0, json!({"outcome": "http_error"})),
            row(
                3,
                1,
                1,
                json!({"parts": ["audio", "tool"], "part_bytes": [1, 1]}),
            ),
        ],
    );
    let sim = place.sim("--step 30ms");
    let report = place.replay("in.jsonl", &sim.url, "");
    let rows = place.rows("run.parquet");
    assert_eq!(
        column(&rows, "outcome"),
        json!(["cancelled", "cancelled", "skipped", "ok"])
    );
    assert!(
        (5.0..30.0).contains(&number(&rows[0]["output_tokens"]))
            && rows[1]["ttft_us"].is_null()
            && rows[2]["reason"] == "source_failed"
    );
    // A prompt shorter than the template is still a prompt.
    assert_eq!(
        (&rows[3]["planned_input_tokens"], &rows[3]["input_tokens"]),
        (&json!(1), &json!(9))
    );
    assert_eq!(
        report["runs"][0]["manifest"]["replay"]["not_reproduced"]
            .as_object()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(report["runs"][0]["total"]["latency_ms"]["e2e"]["count"], 2);
}

#[test]
fn each_dialect_gets_only_fields_that_it_takes() {
    let place = Place::new();
    place.write_rows("in.jsonl", [row(0, 57, 20, Value::Null)]);
    let cases: [(_, _, &[&str], _, &[&str]); 6] = [
        (
            "vllm",
            "",
            &[],
            "vllm",
            &["ignore_eos", "max_tokens", "min_tokens"],
        ),
        (
            "llamacpp",
            "",
            &[],
            "llama.cpp",
            &["ignore_eos", "max_tokens"],
        ),
        (
            "system",
            "",
            &["ignore_eos", "min_tokens"],
            "openai",
            &["max_completion_tokens"],
        ),
        (
            "x",
            "--dialect ollama",
            &["ignore_eos"],
            "ollama",
            &["max_tokens", "min_tokens"],
        ),
        (
            "nvidia",
            "",
            &["min_tokens"],
            "dynamo",
            &["ignore_eos", "max_tokens"],
        ),
        (
            "x",
            "",
            &["ignore_eos", "max_tokens", "min_tokens"],
            "generic",
            &["max_completion_tokens"],
        ),
    ];
    for (owned_by, flags, rejected, dialect, expected) in cases {
        let (url, requests) = word_counter(owned_by, rejected);
        let run = place.replay("in.jsonl", &format!("{url}/v1"), flags)["runs"][0].take();
        let body = load(&requests)[0].json();
        let sent: Vec<_> = body
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| key.contains("_tokens") || *key == "ignore_eos")
            .collect();
        assert_eq!(
            (sent, &run["manifest"]["replay"]["server"]["dialect"]),
            (
                expected
                    .iter()
                    .map(|key| key.to_string())
                    .collect::<Vec<_>>()
                    .iter()
                    .collect(),
                &json!(dialect)
            )
        );
        assert_eq!(run["audit"]["input_tokens"]["exact"], 1);
    }
}

#[test]
fn models_headers_and_body_fields_go_where_they_are_told() {
    let (place, (url, requests)) = (Place::new(), word_counter("vllm", &[]));
    place.write_rows(
        "in.jsonl",
        [
            row(0, 30, 1, json!({"model": "a"})),
            row(1, 30, 1, json!({"model": "b"})),
            row(2, 30, 1, Value::Null),
        ],
    );
    for (flags, models) in [
        ("", ["a", "b", "first"]),
        ("--model z", ["z"; 3]),
        ("--model b=lora", ["a", "lora", "first"]),
    ] {
        place.replay(
            "in.jsonl",
            &url,
            &format!(
                "--concurrency 1 --header 'X-Team: t' --extra-body \
                 '{{\"top_k\":3,\"min_tokens\":null}}' {flags}"
            ),
        );
        let sent = load(&requests);
        assert_eq!(
            sent.iter()
                .map(|request| request.json()["model"].clone())
                .collect::<Value>(),
            json!(models)
        );
        assert!(
            sent.iter()
                .all(|request| request.header("x-team") == Some("t")
                    && request.json()["top_k"] == 3
                    && !request.text().contains("min_tokens"))
        );
    }
}

#[test]
fn unrelated_requests_and_separate_runs_share_no_prefix() {
    let (place, (url, requests)) = (Place::new(), word_counter("vllm", &[]));
    place.write_rows("in.jsonl", (0..50).map(|ms| row(ms, 40, 1, Value::Null)));
    drop([0, 1].map(|_| place.replay("in.jsonl", &url, "--load 2")));
    let starts: HashSet<String> = load(&requests)
        .iter()
        .map(|request| request.json()["messages"][0]["content"].as_str().unwrap()[..30].into())
        .collect();
    assert_eq!(starts.len(), 200);
}

#[test]
fn a_vocabulary_that_splits_our_words_is_corrected_for() {
    let place = Place::new();
    place.write_rows("in.jsonl", (0..10).map(|ms| row(ms, 3000, 1, Value::Null)));
    let report = place.replay(
        "in.jsonl",
        &place.sim("--speed 100 --max-token-bytes 4").url,
        "",
    );
    assert!(
        (number(&report["runs"][0]["audit"]["input_tokens"]["served"]) / 30_000.0 - 1.0).abs()
            < 0.02
    );
}

#[test]
fn a_small_context_is_found_before_any_load_and_needs_a_choice() {
    let (place, (url, requests)) = (Place::new(), word_counter("vllm", &[]));
    place.write_rows(
        "in.jsonl",
        [
            row(0, 100, 10, Value::Null),
            row(1, 995, 10, Value::Null),
            row(2, 100, 5000, Value::Null),
        ],
    );
    let stopped = place.run(&format!(
        "replay in.jsonl --target {url} --out run.parquet --context 1000"
    ));
    assert!(
        stopped.code == 2
            && stopped.err.contains("2 of 3")
            && stopped.err.contains("--on-overflow")
            && load(&requests).is_empty(),
        "{stopped:?}"
    );
    let sim = place.sim("--speed 100 --context 1000");
    assert!(
        caveat_kinds(&place.replay("in.jsonl", &sim.url, "--on-overflow skip"))
            .as_array()
            .unwrap()
            .contains(&json!("skipped"))
    );
    assert_eq!(
        column(&place.rows("run.parquet"), "reason"),
        json!([null, "over_context", "over_context"])
    );
    place.replay("in.jsonl", &sim.url, "--on-overflow clamp");
    let rows = place.rows("run.parquet");
    assert_eq!(
        (
            column(&rows, "input_tokens"),
            column(&rows, "output_tokens")
        ),
        (json!([100, 990, 100]), json!([10, 10, 900]))
    );
}

#[test]
fn the_loop_is_open_and_latency_counts_from_the_due_time() {
    let place = Place::new();
    place.write_rows(
        "in.jsonl",
        [400, 0, 200, 202].map(|ms| row(ms, 20, 5, Value::Null)),
    );
    // One slot, and half a second for each request: all are due before the first ends.
    place.replay(
        "in.jsonl",
        &place.sim("--slots 1 --step 100ms --noise 0").url,
        "--speed 2 --warmup 50ms",
    );
    let rows = place.rows("run.parquet");
    let due = |row: &Value| {
        row["arrival"]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
            .as_microsecond()
    };
    assert_eq!(
        rows.iter()
            .map(|row| due(row) - due(&rows[0]))
            .collect::<Vec<_>>(),
        [0, 100_000, 101_000, 200_000]
    );
    assert!(
        rows.iter()
            .map(|row| number(&row["ttft_us"]))
            .fold(0.0, f64::max)
            > 1_300_000.0
            && rows
                .iter()
                .all(|row| row["ttft_us"].as_i64() > row["lag_us"].as_i64())
    );
    assert_eq!(column(&rows, "warmup"), json!([true, false, false, false]));
}

#[test]
fn stop_conditions_skip_or_stop_and_every_planned_request_is_reported() {
    let place = Place::new();
    place.write_rows(
        "in.jsonl",
        (0..200).map(|ms| row(ms * 5, 20, 4, Value::Null)),
    );
    let cases = [
        ("--step 100ms", "--max-in-flight 3", "in_flight_cap"),
        ("--error-rate 20% --seed 1", "--max-errors 3", "error_stop"),
    ];
    for (server, flags, reason) in cases {
        let sim = place.sim(server);
        let ran = place.run(&format!(
            "replay in.jsonl --target {} --out run.parquet --force {flags}",
            sim.url
        ));
        let audit = place.summary("run.parquet")["audit"].take();
        assert!(ran.code == 3 && ran.out.contains(flags), "{ran:?}");
        assert_eq!(
            (
                number(&audit["sent"]) + number(&audit["skipped"][reason]),
                &audit["planned"]
            ),
            (200.0, &json!(200))
        );
    }
}

#[test]
fn failures_are_results_of_their_own_kinds() {
    let place = Place::new();
    place.write_rows("in.jsonl", (0..60).map(|ms| row(ms, 20, 20, Value::Null)));
    let report = place.replay(
        "in.jsonl",
        &place.sim("--error-rate 10% --truncate-rate 10%").url,
        "",
    );
    assert_eq!(
        report["runs"][0]["total"]["failures"]
            .as_object()
            .unwrap()
            .keys()
            .collect::<Vec<_>>(),
        ["http_error", "truncated"]
    );
    place.write_rows("long.jsonl", [row(0, 20, 100_000, Value::Null)]);
    let sim = place.sim("--step 1ms");
    assert_eq!(
        place
            .run(&format!(
                "replay long.jsonl --target {} --out slow.parquet --timeout 2s",
                sim.url
            ))
            .code,
        3
    );
    assert_eq!(place.rows("slow.parquet")[0]["outcome"], "timeout");
}

#[test]
fn ctrl_c_leaves_a_valid_run_marked_as_interrupted() {
    let place = Place::new();
    place.write_rows(
        "in.jsonl",
        [
            row(0, 20, 1, Value::Null),
            row(0, 20, 100_000, Value::Null),
            row(3_600_000, 20, 1, Value::Null),
        ],
    );
    let sim = place.sim("");
    let recorder = place.recorder(&sim.url, "");
    let replay = place.spawn(
        "",
        &format!(
            "replay in.jsonl --target {} --out run.parquet",
            recorder.url
        ),
    );
    wait_until("the first request ends", || {
        recorder
            .ask_admin("GET /metrics")
            .1
            .contains("class=\"chat-short\",outcome=\"ok\"} 1")
    });
    replay.signal("INT");
    assert_eq!(replay.finish().0, Some(3));
    let rows = place.rows("run.parquet");
    assert_eq!(
        (column(&rows, "outcome"), column(&rows, "reason")),
        (
            json!(["ok", "cancelled", "skipped"]),
            json!([null, "interrupted", "interrupted"])
        )
    );
    assert_eq!(
        place.summary("run.parquet")["manifest"]["replay"]["ended"],
        "interrupted"
    );
}

#[test]
fn a_low_file_limit_is_raised_or_else_blamed_on_the_client() {
    let place = Place::new();
    place.write_rows("in.jsonl", (0..200).map(|_| row(0, 20, 10, Value::Null)));
    let sim = place.sim("--slots 200 --step 50ms");
    for (limit, served_all) in [("ulimit -Sn 64;", true), ("ulimit -n 64;", false)] {
        let ran = place.run_with(
            limit,
            &format!(
                "replay in.jsonl --target {} --out run.parquet --force --json -",
                sim.url
            ),
        );
        let report: Value = serde_json::from_str(&ran.out).unwrap();
        assert_eq!(
            (
                report["runs"][0]["total"]["ok"] == 200,
                &report["runs"][0]["total"]["failures"]
            ),
            (served_all, &json!({}))
        );
        assert_eq!(
            caveat_kinds(&report)
                .as_array()
                .unwrap()
                .contains(&json!("client_limit"))
                && ran.code == 3,
            !served_all
        );
    }
}

#[test]
fn a_buffering_gateway_is_noticed_and_a_closing_one_fails_no_request() {
    let (url, _) = Upstream::serving(|request, peer| {
        if request.first_line.starts_with("GET") {
            peer.send(reply(404, "{}"));
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(30));
        peer.send_stream(&[&TOKEN.repeat(20), DONE]);
        let _ = peer.0.get_ref().shutdown(std::net::Shutdown::Both);
    });
    let place = Place::new();
    place.write_rows("in.jsonl", (0..20).map(|ms| row(ms, 20, 20, Value::Null)));
    let report = place.replay("in.jsonl", &url, "--model m --concurrency 1");
    assert!(
        report["runs"][0]["total"]["ok"] == 20
            && caveat_kinds(&report)
                .as_array()
                .unwrap()
                .contains(&json!("bursty_delivery")),
        "{}",
        report["caveats"]
    );
}

#[test]
fn check_alternates_sides_and_can_take_stored_baselines() {
    let place = Place::new();
    place.write_rows(
        "in.jsonl",
        (0..40).map(|ms| row(ms * 5, 20, 4, Value::Null)),
    );
    let (old, new) = (
        place.sim("--step 20ms --api-key one"),
        place.sim("--step 20ms --decode-factor 5 --model other"),
    );
    let flags = format!(
        "--candidate {} --repeats 2 --candidate-label gpu=L4 {ANY_LAG}",
        new.url
    );
    let first = place.run_with(
        "export KEY=one;",
        &format!(
            "check in.jsonl --baseline {} --baseline-api-key-env KEY {flags} --out a",
            old.url
        ),
    );
    let order: Vec<_> = first
        .err
        .lines()
        .filter(|line| line.contains("40/40 sent") && line.contains("took"))
        .map(|line| line.split(':').next().unwrap())
        .collect();
    assert_eq!(
        order,
        [
            "baseline 1/2",
            "candidate 1/2",
            "candidate 2/2",
            "baseline 2/2"
        ]
    );
    let second = place.run(&format!(
        "check in.jsonl --baseline a/baseline-1.parquet a/baseline-2.parquet {flags} --out b"
    ));
    for (ran, folder) in [(first, "a"), (second, "b")] {
        let report: Value =
            serde_json::from_str(&place.read(&format!("{folder}/report.json"))).unwrap();
        assert!(ran.code == 1 && report["verdict"] == "fail", "{ran:?}");
        assert!(
            ["label gpu differs", "model differs"]
                .iter()
                .all(|text| place.read(&format!("{folder}/report.md")).contains(text))
        );
    }
    let other_speed = place.run(&format!(
        "check in.jsonl --baseline a/baseline-1.parquet {flags} --out c --speed 2"
    ));
    assert!(
        other_speed.code == 2 && other_speed.err.contains("another schedule"),
        "{other_speed:?}"
    );
}

#[test]
fn a_cancellation_counts_only_its_own_tokens_when_more_come_in_the_same_read() {
    let place = Place::new();
    let (url, _) = Upstream::serving(|_, peer| peer.send_stream(&[&TOKEN.repeat(40), DONE]));
    place.write_rows(
        "trace.jsonl",
        [row(0, 20, 5, json!({"outcome": "cancelled"}))],
    );
    place.replay("trace.jsonl", &url, "--model m");
    let rows = place.rows("run.parquet");
    assert_eq!(
        (&rows[0]["outcome"], &rows[0]["output_tokens"]),
        (&json!("cancelled"), &json!(5))
    );
}

#[test]
fn each_request_is_due_at_its_recorded_time_and_none_is_sent_early() {
    let place = Place::new();
    place.ok("synth --requests 60 --rate 40 --output-tokens 3 --out trace.parquet");
    let sim = place.sim("--step 50ms");
    let report = place.replay("trace.parquet", &sim.url, "--slo 'e2e:p50<10s'");
    assert_eq!(report["verdict"], "pass");
    let offsets = |table: &str| {
        let time = |row: &Value| row["arrival"].as_str().unwrap().parse().unwrap();
        let times: Vec<jiff::Timestamp> = place.rows(table).iter().map(time).collect();
        Vec::from_iter(times.iter().map(|time| time.duration_since(times[0])))
    };
    assert_eq!(offsets("run.parquet"), offsets("trace.parquet"));
    let run = place.rows("run.parquet");
    assert!(run.iter().all(|row| row["lag_us"].as_i64().unwrap() >= 0));
}
