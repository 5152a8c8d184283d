//! Each known log is read without flags. Every secret in `fixtures/logs` starts with `Zq7`.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::{Place, column, repository};

fn log(name: &str) -> String {
    format!("'{}'", repository("fixtures/logs").join(name).display())
}

/// Holds columns of a log's rows to what is expected, and its report to some phrases.
#[track_caller]
fn reads(name: &str, expected: Value, phrases: &[&str]) -> Vec<Value> {
    let place = Place::new();
    let rows = place.rows(&format!("{} --sessions", log(name)));
    for (name, values) in expected.as_object().unwrap() {
        assert_eq!(&column(&rows, name), values, "{name}");
    }
    let report = place.run(&format!("report {}", log(name)));
    report.assert(0, phrases);
    assert!(!format!("{rows:?}{report:?}").contains("Zq7"));
    rows
}

#[track_caller]
fn assert_follows(rows: &[Value], later: usize, earlier: usize) {
    assert_eq!(rows[later]["parent_id"], rows[earlier]["id"]);
    let [before, after] =
        [earlier, later].map(|row| rows[row]["prefix_hashes"].as_array().unwrap());
    assert_eq!(before[0], after[0]);
}

#[test]
fn litellms_payloads() {
    let expected = json!({
        "input_tokens": [30, 50, 40, null],
        "cached_tokens": [15, 25, 20, null],
        "reasoning_tokens": [2, 2, 2, null],
        "ttft_us": [250_000, 250_000, null, null],
        "stream": [true, true, false, true],
        "status": [null, null, null, 429],
        "model": ["small", "small", "small", "small"],
    });
    let phrases = [
        "own cache (1)",
        "for an image (1)",
        "lacks all or part of the prompt of 1 of 3",
    ];
    assert_follows(&reads("litellm.jsonl", expected, &phrases), 1, 0);
}

#[test]
fn litellms_spend_table_with_a_cut_text_and_a_lost_history() {
    let expected =
        json!({"input_tokens": [30, 50, 1100, 9000], "cached_tokens": [15, 25, 550, 4500]});
    let rows = reads("litellm-spend.csv", expected, &["own cache (1)"]);
    assert_follows(&rows, 1, 0);
    assert_eq!(
        (&rows[2]["part_bytes"], &rows[3]["prefix_hashes"]),
        (&json!([4018]), &json!([]))
    );
}

#[test]
fn a_request_in_two_logs_is_one_row() {
    let rows = Place::new().rows(&format!(
        "{} {}",
        log("litellm.jsonl"),
        log("litellm-spend.csv")
    ));
    assert_eq!(
        column(&rows, "input_tokens"),
        json!([30, 50, 40, null, 1100, 9000])
    );
}

#[test]
fn spans_of_a_client_and_a_server_give_the_servers_times_and_the_clients_model() {
    let expected = json!({
        "input_tokens": [30, 50, null],
        "e2e_us": [750_000, 1_000_000, 1_000_000],
        "ttft_us": [250_000, null, null],
        "model": ["small", "small", "small"],
        "outcome": ["ok", "ok", "http_error"],
    });
    assert_follows(
        &reads(
            "otlp.jsonl",
            expected,
            &["no request to a model (3)", "merged 1 record"],
        ),
        1,
        0,
    );
}

#[test]
fn langfuses_counts_are_summed_unless_their_total_shows_an_overlap() {
    let expected = json!({"input_tokens": [30, 50, 40], "output_tokens": [8, 9, 5], "cached_tokens": [null, 25, 20]});
    assert_follows(
        &reads(
            "langfuse.csv",
            expected,
            &["had not ended (1)", "no generation (1)"],
        ),
        1,
        0,
    );
}

#[test]
fn envoys_log_among_other_output() {
    let expected = json!({"outcome": ["ok", "ok", "http_error", "cancelled"], "ttft_us": [250_000, 250_000, null, 250_000]});
    let rows = reads(
        "envoy.log",
        expected,
        &["not JSON (1)", "to no model (1)", "--shared-prefix"],
    );
    assert_eq!(rows[1]["parent_id"], rows[0]["id"]);
}

#[test]
fn dynamos_hashes_get_a_key_and_its_lack_of_statuses_passes_no_limit_on_errors() {
    let rows = reads(
        "dynamo.jsonl",
        json!({"input_tokens": [30, 50], "block_tokens": [16, 16]}),
        &["cache would hold 20.0%"],
    );
    assert_follows(&rows, 1, 0);
    assert_ne!(rows[1]["prefix_hashes"][1], 7);
    Place::new()
        .run(&format!(
            "report {} --slo 'errors<90%'",
            log("dynamo.jsonl")
        ))
        .assert(3, &["is unknown"]);
}

#[test]
fn sglangs_aborts_are_the_clients_or_the_servers() {
    reads(
        "sglang.log",
        json!({"outcome": ["ok", "cancelled", "http_error"], "max_tokens": [64, 64, 64]}),
        &[],
    );
}

#[test]
fn bedrocks_bodies_in_two_apis_link_and_its_seconds_are_spread() {
    let expected = json!({
        "input_tokens": [30, 50, 40],
        "e2e_us": [1_000_000, 1_000_000, null],
        "model": ["small", "small", "small"],
        "arrival": ["2026-01-05T09:00:00Z", "2026-01-05T09:00:03Z", "2026-01-05T09:00:03.5Z"],
    });
    assert_follows(&reads("bedrock.jsonl", expected, &["whole seconds"]), 1, 0);
}

#[test]
fn openrouters_export() {
    let expected = json!({"outcome": ["ok", "ok", "cancelled"], "ttft_us": [250_000, null, 250_000], "reasoning_tokens": [0, 9, 0]});
    reads("openrouter.csv", expected, &["as cached"]);
}

#[test]
fn an_agents_folder_gives_its_tasks_with_their_sub_agents() {
    for (name, inputs, outputs) in [
        (
            "claude-code",
            json!([640, 704, 1280, 1920]),
            json!([120, 30, 40, 50]),
        ),
        ("codex", json!([640, 704, 1280]), json!([120, 30, 40])),
    ] {
        let rows = reads(
            name,
            json!({"input_tokens": inputs, "output_tokens": outputs}),
            &["read 2 files"],
        );
        assert_follows(&rows, 2, 0);
        assert_eq!(rows[1]["parent_id"], rows[0]["id"], "{name}");
        let task = &Place::new().summary(&log(name))["total"]["latency_ms"]["task"];
        assert_eq!(task["max"], 6000.0, "{name}");
    }
}

#[test]
fn a_benchmark_without_arrivals_is_reported_and_needs_a_pace() {
    let classes = json!({"class": ["benchmark-1", "benchmark-1", "benchmark-2", "benchmark-2"]});
    reads("sglang-bench.jsonl", classes, &["spread evenly"]);
    let place = Place::new();
    assert_eq!(
        place.summary(&log("sglang-bench.jsonl"))["total"]["requests_per_second"],
        0.5
    );
    place.ok(&format!(
        "convert {} --out old.parquet",
        log("sglang-bench.jsonl")
    ));
    place
        .run("replay old.parquet --dry-run")
        .assert(2, &["--rate or --concurrency"]);
    place.ok("replay old.parquet --dry-run --rate 2");
}

#[test]
fn an_older_guidellm_result() {
    let place = Place::new();
    let request = json!({"start_time": 9.0, "last_token_time": 9.25, "prompt_tokens": 9, "output_tokens": 9, "time_to_first_token_ms": 50});
    place.write_rows(
        "old.json",
        [json!({"benchmarks": [{"requests": {"successful": [request]}}]})],
    );
    let rows = place.rows("old.json");
    assert_eq!([&rows[0]["ttft_us"], &rows[0]["e2e_us"]], [50_000, 250_000]);
}

#[test]
fn a_log_is_the_same_from_a_pipe_packed_wrapped_or_still_being_written() {
    let place = Place::new();
    let text = std::fs::read_to_string(repository("fixtures/logs/bedrock.jsonl")).unwrap();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(text.as_bytes()).unwrap();
    place.write("packed", gzip.finish().unwrap());
    place.write_rows(
        "wrapped",
        [json!({"logEvents": text.lines().map(|line| json!({"message": line})).collect::<Value>()})],
    );
    place.write(
        "stamped",
        text.lines()
            .map(|line| format!("2026-01-05T09:00:00Z {line}\n"))
            .collect::<String>(),
    );
    place.write("growing", format!("{text}{}", &text[..90]));
    for name in ["- <packed", "wrapped", "stamped", "growing"] {
        assert_eq!(
            column(&place.rows(name), "input_tokens"),
            json!([30, 50, 40]),
            "{name}"
        );
    }
    place.write("key", "0123456789abcdef".repeat(4));
    let with_key = |name: &str| place.rows(&format!("{name} --hash-key-file key"));
    assert_eq!(with_key("packed"), with_key(&log("bedrock.jsonl")));
}

#[test]
fn a_bad_field_is_named_by_its_line_and_not_quoted() {
    let place = Place::new();
    let text = std::fs::read_to_string(repository("fixtures/logs/litellm.jsonl")).unwrap();
    place.write(
        "log",
        text.replace(
            "\"prompt_tokens\": 50",
            "\"prompt_tokens\": \"Zq7 my own words\"",
        ),
    );
    let ran = place.run("report log");
    ran.assert(2, &["line 2", "field prompt_tokens", "--skip-bad-rows"]);
    assert!(!ran.err.contains("Zq7"));
    assert_eq!(place.rows("log --skip-bad-rows").len(), 3);
}

#[test]
fn flags_choose_the_format_the_class_and_the_key() {
    let (place, litellm) = (Place::new(), log("litellm.jsonl"));
    assert_eq!(
        place.summary(&format!("{litellm} --input-format jsonl"))["manifest"]["made_by"],
        "table"
    );
    place
        .run(&format!("report {litellm} --input-format envoy"))
        .assert(2, &["holds no requests", "Envoy"]);
    assert_eq!(
        place.rows(&format!("{litellm} --column class=model"))[0]["class"],
        "openai/x"
    );
    place.write("key", "0123456789abcdef");
    let hashes =
        |name| place.rows(&format!("{} --hash-key-file key", log(name)))[1]["prefix_hashes"].take();
    for name in [
        "litellm-spend.csv",
        "otlp.jsonl",
        "langfuse.csv",
        "bedrock.jsonl",
    ] {
        assert_eq!(hashes(name), hashes("litellm.jsonl"), "{name}");
    }
}

#[test]
fn a_log_is_checked_and_planned_for_without_flags() {
    let place = Place::new();
    let sim = place.sim("--speed 1000");
    for name in ["litellm.jsonl", "claude-code"] {
        let run = place.replay(&log(name), &sim.url, "--concurrency 1")["runs"][0].take();
        assert!(
            run["total"]["cached_share"].as_f64().unwrap() > 0.1,
            "{name}"
        );
        place.ok(&format!("check {} --dry-run", log(name)));
    }
    let model = repository("fixtures/v1/model.json");
    let plan = format!(
        "plan {} --server '{}' --slo 'ttft:p50<9s' --out plan",
        log("claude-code"),
        model.display()
    );
    place
        .run(&plan)
        .assert(0, &["2 replicas (1 needed and 1 spare)"]);
}

/// Spans that start a second apart, last ten, and are each within the one before.
fn nested_spans(attributes: &[Value]) -> Vec<Value> {
    let span = |(place, attributes): (usize, &Value)| {
        let pair =
            |(key, value): (&String, &Value)| json!({"key": key, "value": {"stringValue": value}});
        json!({
            "spanId": place.to_string(), "parentSpanId": (place as i32 - 1).to_string(),
            "startTimeUnixNano": (place + 1) * 1_000_000_000, "endTimeUnixNano": (place + 11) * 1_000_000_000,
            "attributes": attributes.as_object().unwrap().iter().map(pair).collect::<Value>(),
        })
    };
    let place = Place::new();
    let spans: Value = attributes.iter().enumerate().map(span).collect();
    place.write_rows(
        "spans",
        [json!({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]})],
    );
    place.rows("spans")
}

#[test]
fn only_spans_of_one_request_are_merged_and_a_total_is_no_request() {
    let chat =
        |tokens: &str| json!({"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": tokens});
    let inputs = |spans: &[Value]| column(&nested_spans(spans), "input_tokens");
    assert_eq!(inputs(&[chat("100"), chat("100")]), json!([100]));
    assert_eq!(inputs(&[chat("100"), chat("9000")]), json!([100, 9000]));
    assert_eq!(
        inputs(&[chat("100"), json!({"gen_ai.tool.name": "ask"}), chat("50")]),
        json!([100, 50])
    );
    let agent = json!({"gen_ai.operation.name": "invoke_agent"});
    assert_eq!(
        inputs(&[
            json!({"gen_ai.usage.input_tokens": "300"}),
            agent,
            chat("100")
        ]),
        json!([100])
    );
}

#[test]
fn a_placeholder_is_no_prompt_and_every_message_of_a_real_one_is_hashed() {
    let parts = |second: &str| {
        let span = json!({
            "llm.request.type": "completion", "gen_ai.usage.input_tokens": "30",
            "gen_ai.prompt.0.role": "system", "gen_ai.prompt.0.content": "",
            "gen_ai.prompt.1.role": "user", "gen_ai.prompt.1.content": second,
        });
        nested_spans(&[span])[0]["parts"].take()
    };
    assert_eq!(parts("Why mask a signal?"), json!(["system", "user"]));
    for text in [
        "<fully masked due to failed mask function>",
        "[REDACTED]",
        "",
    ] {
        assert_eq!(parts(text), json!([]), "{text}");
    }
}

#[test]
fn a_table_that_only_resembles_a_log_is_read_by_its_columns() {
    let place = Place::new();
    place.write(
        "log.csv",
        "call_type,start_time,input_tokens,output_tokens,status,latency_ms\nchat,1767225600,9,9,\
         500,timeout\n",
    );
    assert_eq!(place.rows("log.csv")[0]["outcome"], "http_error");
}
