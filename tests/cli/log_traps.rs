//! The habits of real logs that lead a plain reading astray. `fixtures/traps` has a file for each.

use serde_json::{Value, json};

use crate::support::{Place, column, repository};

fn trap(name: &str) -> String {
    format!("'{}'", repository("fixtures/traps").join(name).display())
}

#[track_caller]
fn has(name: &str, expected: Value) {
    let rows = Place::new().rows(&trap(name));
    for (field, values) in expected.as_object().unwrap() {
        assert_eq!(&column(&rows, field), values, "{name}: {field}");
    }
}

fn inputs(place: &Place, line: &str) -> Value {
    column(&place.rows(line), "input_tokens")
}

#[test]
fn each_file_gives_its_requests_and_tokens() {
    for (name, expected) in [
        ("opencode-export.json", [2, 20_504, 240]),
        ("guidellm-warmup.json", [4, 400, 200]),
        ("litellm-retry.jsonl", [1, 30, 40]),
        ("langfuse-cache-write.jsonl", [2, 14_020, 100]),
        ("langfuse-double.jsonl", [1, 10_000, 100]),
        ("otlp-exclusive-input.jsonl", [2, 20_000, 80]),
        ("otlp-vllm-choices.jsonl", [1, 100, 860]),
        ("claude-iterations.jsonl", [3, 303_000, 4_500]),
        ("claude-code-compaction.jsonl", [3, 329_100, 4_100]),
        ("codex-fork-stalled-copy", [4, 10_000, 1_000]),
        ("bedrock-responses.jsonl", [3, 2_700, 240]),
        ("jaeger.json", [2, 600, 80]),
        ("phoenix.csv", [2, 600, 80]),
        ("sdk-spans.json", [2, 600, 80]),
        ("cline.json", [2, 3_020, 200]),
        ("qwen-code.jsonl", [1, 300, 40]),
    ] {
        let total = Place::new().summary(&trap(name))["total"].take();
        let figures =
            ["requests", "total_input_tokens", "total_output_tokens"].map(|figure| &total[figure]);
        assert_eq!(figures, expected, "{name}");
    }
}

#[test]
fn attempts_and_clients_that_left_have_their_outcomes() {
    has(
        "litellm-retry.jsonl",
        json!({"outcome": ["ok"], "ttft_us": [3_574_000]}),
    );
    has(
        "litellm-client-left.jsonl",
        json!({"outcome": ["ok", "cancelled"]}),
    );
    has(
        "envoy-closed-after-last-event.jsonl",
        json!({"outcome": ["ok", "ok", "ok"]}),
    );
    has(
        "claude-code-retried.jsonl",
        json!({"status": [529, 529, null], "model": ["m", "m", "m"]}),
    );
    has(
        "otlp-vllm-choices.jsonl",
        json!({"n": [4], "e2e_us": [2_300_000]}),
    );
    has(
        "claude-iterations.jsonl",
        json!({"model": ["small", "large", "small"]}),
    );
}

#[test]
fn a_failure_that_only_shares_a_session_with_a_success_stays() {
    let place = Place::new();
    let call = |id, start: f64, end: f64, status| {
        json!({"id": id, "trace_id": "session", "call_type": "acompletion", "status": status, "prompt_tokens": 9,
            "completion_tokens": 9, "startTime": 1_767_225_600.0 + start, "endTime": 1_767_225_600.0 + end})
    };
    place.write_rows(
        "log",
        [
            call("a", 0.0, 9.0, "success"),
            call("b", 3.0, 4.0, "failure"),
            {
                let mut other_model = call("c", 0.01, 1.0, "failure");
                other_model["model"] = "other".into();
                other_model
            },
        ],
    );
    assert_eq!(
        column(&place.rows("log"), "outcome"),
        json!(["ok", "http_error", "http_error"])
    );
}

#[test]
fn prompts_times_and_apis_are_what_their_senders_mean() {
    has(
        "langfuse-unstreamed.jsonl",
        json!({"ttft_us": [200_000, null, null], "stream": [true, false, false]}),
    );
    has(
        "langfuse-vercel.jsonl",
        json!({"parts": [["system", "user"], []]}),
    );
    let two_parts = json!(["system", "user"]);
    has(
        "openinference.jsonl",
        json!({"cached_tokens": [0, 256], "parts": [two_parts, two_parts]}),
    );
    has(
        "otlp-openinference.jsonl",
        json!({"api": ["chat", "chat", "embeddings"], "ttft_us": [250_000, null, null], "max_tokens": [64, 64, null]}),
    );
    has(
        "otlp-vllm-embedding.jsonl",
        json!({"api": ["embeddings", "embeddings"], "stream": [false, false]}),
    );
    has("sdk-spans.json", json!({"e2e_us": [2_000_000, 2_000_000]}));
    let rows = Place::new().rows(&trap("sglang-session-id.jsonl"));
    assert!(rows[0]["session"].is_u64() && rows[0]["session"] == rows[1]["session"]);
}

#[test]
fn a_first_token_that_a_gateway_stamps_at_the_end_is_no_ttft() {
    let place = Place::new();
    let text =
        std::fs::read_to_string(repository("fixtures/traps/otlp-openinference.jsonl")).unwrap();
    place.write(
        "spans",
        text.replace("1798700000250000000", "1798700001999800000"),
    );
    let first = &place.rows("spans")[0];
    assert_eq!(
        (&first["ttft_us"], &first["stream"]),
        (&Value::Null, &json!(true))
    );
}

#[test]
fn a_refusal_or_a_note_names_the_true_cause() {
    let place = Place::new();
    let report = |name| place.run(&format!("report {}", trap(name)));
    report("llmperf.json").assert(2, &["it has no arrival times"]);
    report("openinference-no-usage.jsonl").assert(0, &["its requests have no token counts"]);
    report("langfuse-double.jsonl").assert(0, &["not added again"]);
    report("litellm-retry.jsonl").assert(0, &["upper bounds"]);
    place.write("log.csv", "time,user_id,ms\n2026-01-01T00:00:00Z,17,250\n");
    place.run("report log.csv").assert(2, &["no token counts"]);
    place.write("log.csv", b"time_s,isl,osl,class\n0,9,9,B\xfccher\n");
    place
        .run("report log.csv --skip-bad-rows")
        .assert(2, &["line 2", "as UTF-8"]);
}

#[test]
fn suggested_flags_give_the_right_figures() {
    let place = Place::new();
    let call = |second: u32| {
        json!({"at": {"done": 1_767_225_609 + second, "begun": 1_767_225_600 + second}, "input_chars": 99,
            "spent": {"input_cost": 0.5, "fresh_input": 2, "model_output": 70, "cache": {"read": 9000, "write": 500}}})
    };
    place.write_rows("log", [call(0), call(1)]);
    let flags = "--column time=at.begun --column input=spent.fresh_input --column output=spent.model_output";
    place.run("report log").assert(2, &[flags]);
    assert_eq!(inputs(&place, &format!("log {flags}")), json!([9502, 9502]));

    let calls = json!([{"prompt_tokens": 9, "completion_tokens": 9}, {"prompt_tokens": 90, "completion_tokens": 9}]);
    place.write_rows(
        "log",
        [0, 1].map(|second| json!({"ts": 1_767_225_600 + second, "calls": calls})),
    );
    let ran = place.run("report log");
    ran.assert(2, &["a list of several requests"]);
    assert!(!ran.err.contains("input=calls"), "{ran:?}");
}

#[test]
fn a_habit_holds_for_all_the_rows_of_its_sender_and_for_no_other() {
    let place = Place::new();
    let rows = ["claude-a,6000,4000", "gpt-b,6000,2000", "claude-c,10,7000"];
    let lines: String = rows
        .iter()
        .zip(0..)
        .map(|(row, second)| format!("{second},9,{row}\n"))
        .collect();
    place.write(
        "log.csv",
        format!("time_s,osl,model,isl,cached_tokens\n{lines}"),
    );
    assert_eq!(inputs(&place, "log.csv"), json!([10_000, 6000, 7010]));
    for (total, input) in [(6009, 6000), (10_009, 10_000)] {
        let header = "time_s,input_tokens,output_tokens,cache_read_input_tokens,total_tokens";
        place.write("log.csv", format!("{header}\n0,6000,9,4000,{total}\n"));
        assert_eq!(inputs(&place, "log.csv"), json!([input]));
    }
    place.write(
        "log.csv",
        "time_s,input_tokens,output_tokens,cache_read_input_tokens\n0,6000,9,4000\n",
    );
    assert_eq!(
        place.rows("log.csv")[0]["losses"],
        json!(["doubtful_counts"])
    );
}

#[test]
fn the_hour_that_comes_twice_has_its_two_passes() {
    let place = Place::new();
    let text = std::fs::read_to_string(repository("fixtures/traps/dst-naive.csv")).unwrap();
    let (header, rows) = text.split_once('\n').unwrap();
    let mut rows = Vec::from_iter(rows.lines());
    let reversed = Vec::from_iter(rows.iter().rev().copied()).join("\n");
    rows.sort_unstable();
    for rows in [
        text[header.len() + 1..].to_string(),
        reversed,
        rows.join("\n"),
    ] {
        place.write("log.csv", format!("{header}\n{rows}\n"));
        let summary = place.summary("log.csv --time-zone Europe/Berlin");
        assert_eq!(
            [&summary["peak_rate"], &summary["duration_s"]],
            [1.0, 239.0 * 60.0]
        );
    }
    place
        .run(&format!("report {}", trap("dst-naive.csv")))
        .assert(2, &["line 122", "--time-zone"]);
}

#[test]
fn dates_and_empty_cells_mean_the_same_in_a_table_and_in_a_log() {
    let place = Place::new();
    for header in [
        "time,model,input,output",
        "created_at,model_permaslug,tokens_prompt,tokens_completion,generation_id",
    ] {
        let write = |times: [&str; 2]| {
            place.write(
                "log.csv",
                format!("{header}\n{},m,9,9\n{},None,9,-\n", times[0], times[1]),
            )
        };
        let first = |flags: &str| place.rows(&format!("log.csv {flags}"))[0]["arrival"].take();
        write(["01/02/2026 10:00", "13/02/2026 10:00"]);
        assert_eq!(first(""), "2026-02-01T10:00:00Z");
        let second = &place.rows("log.csv")[1];
        assert_eq!(
            [&second["model"], &second["output_tokens"]],
            [&Value::Null; 2]
        );
        write(["20260130T235958Z", "20260130T235959Z"]);
        assert_eq!(first(""), "2026-01-30T23:59:58Z");
        write(["26/01/30 23:59:58", "26/01/30 23:59:59"]);
        place
            .run("report log.csv")
            .assert(2, &["line 2", "--date-order"]);
        assert_eq!(first("--date-order ymd"), "2026-01-30T23:59:58Z");
    }
}

#[test]
fn a_column_changes_one_field_of_a_known_log_or_is_refused() {
    let place = Place::new();
    let call = |second: u32, team| {
        json!({"id": second.to_string(), "call_type": "acompletion", "startTime": 1_767_225_600 + second, "endTime": 1_767_225_609,
            "prompt_tokens": 9, "completion_tokens": 9, "billed": 7, "messages": [{"role": "user", "content": "Why?"}],
            "metadata": {"user_api_key_team_alias": team, "user_api_key_hash": format!("k{second}")}})
    };
    place.write_rows("log", [call(0, "search"), call(1, "support")]);
    let flag = "--column class=metadata.user_api_key_team_alias";
    let ran = place.run("report log");
    ran.assert(0, &[flag]);
    assert!(!ran.out.contains("key_hash"), "{ran:?}");
    let rows = place.rows(&format!("log {flag} --column output=billed"));
    assert_eq!(column(&rows, "class"), json!(["search", "support"]));
    assert_eq!(
        (&rows[0]["output_tokens"], &rows[0]["parts"]),
        (&json!(7), &json!(["user"]))
    );
    place
        .run("report log --column class=team")
        .assert(2, &["`team`", "metadata.user_api_key_team_alias"]);
}

#[test]
fn a_replica_keeps_a_plain_name_and_an_address_gets_a_pseudonym() {
    let place = Place::new();
    let hosts = [
        "10.0.3.7:8000",
        "10.0.3.8:8000",
        "vllm-0",
        "10.0.3.7:8000",
        "ip-10-0-3-9",
    ];
    let line = |(host, second): (&str, u32)| json!({"start_time": 1_767_225_600 + second, "response_code": 200, "gen_ai.request.model": "m", "upstream_host": host});
    place.write_rows("log", hosts.into_iter().zip(0..).map(line));
    let replicas = column(&place.rows("log"), "replica");
    assert!(
        replicas[0] == replicas[3] && replicas[0] != replicas[1] && replicas[2] == "vllm-0",
        "{replicas}"
    );
    assert!(
        !replicas.to_string().contains("0.3") && !replicas.to_string().contains("0-3"),
        "{replicas}"
    );
    let first = replicas[0].as_str().unwrap();
    place.ok("convert log --out log.parquet");
    place
        .run("report log.parquet")
        .assert(0, &[&format!("{first} (40")]);
    assert_eq!(place.rows(&format!("log --where replica={first}")).len(), 2);
}

#[test]
fn long_ids_that_a_float_would_merge_stay_apart() {
    let place = Place::new();
    let line = |id: u64| json!({"ts": 1_767_225_600, "isl": 9, "osl": 9, "request_id": id, "session_id": id});
    place.write_rows("log", [line(1 << 60), line((1 << 60) + 1)]);
    let sessions = column(&place.rows("log"), "session");
    assert!(
        sessions[1].is_u64() && sessions[0] != sessions[1],
        "{sessions}"
    );
}

#[test]
fn a_tables_cache_columns_are_read_by_what_their_names_mean() {
    let place = Place::new();
    for (header, cells, flags, input) in [
        (
            "time,input_tokens,cached_tokens,cache_write_tokens",
            "6000,4000,0",
            "",
            6000,
        ),
        (
            "time,input_tokens,cache_hit_tokens,cache_miss_tokens",
            "6000,4000,2000",
            "",
            6000,
        ),
        (
            "time,uncached_input_tokens,cached_tokens",
            "6000,4000",
            "--column input=uncached_input_tokens",
            10_000,
        ),
        (
            "arrival,id,input_tokens,cache_read_input_tokens",
            "7,10,4000",
            "",
            4010,
        ),
    ] {
        place.write(
            "log.csv",
            format!("output_tokens,{header}\n9,2026-01-01T00:00:00Z,{cells}\n"),
        );
        assert_eq!(
            inputs(&place, &format!("log.csv {flags}")),
            json!([input]),
            "{header}"
        );
    }
}

#[test]
fn records_of_two_apis_in_one_file_each_have_their_counts() {
    let place = Place::new();
    let of_openai = json!({"prompt_tokens": 1000, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 900}});
    let of_anthropic =
        json!({"input_tokens": 10, "output_tokens": 7, "cache_read_input_tokens": 2000});
    place.write_rows(
        "log",
        [of_openai, of_anthropic].map(|usage| json!({"ts": 1_767_225_600, "usage": usage})),
    );
    assert_eq!(inputs(&place, "log"), json!([1000, 2010]));
}

#[test]
fn a_limit_or_a_rate_is_never_suggested_as_a_count() {
    let place = Place::new();
    let rows = "1767225600,128000,90,50,7\n1767225601,128000,80,60,8\n";
    place.write(
        "log.csv",
        format!("ts,context_window,tok_in,output_tokens_per_second,out_tokens\n{rows}"),
    );
    place
        .run("report log.csv")
        .assert(2, &["--column input=tok_in --column output=out_tokens"]);
}

#[test]
fn a_short_last_row_is_read_if_it_has_its_counts() {
    let place = Place::new();
    for (last, expected) in [("1,8,8", json!([9, 8])), ("1,8", json!([9]))] {
        place.write("log.csv", format!("time_s,isl,osl,note\n0,9,9,x\n{last}"));
        assert_eq!(inputs(&place, "log.csv"), expected);
    }
}
