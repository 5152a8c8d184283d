//! An answer accounts for what was left out: it is reproduced, filled in, or withholds the claims
//! that it could change.

use serde_json::{Value, json};

use crate::fake::Fake;
use crate::support::{INPUT, OUTPUT, Place, column, envoy_log, repository};

/// Writes a run of 600 requests in the classes `chat` and `rag`.
fn write_run(place: &Place, name: &str, edit: impl Fn(u64, &mut Value)) {
    let row = |id: u64| {
        let ttft = 200_000 + id * 7919 % 40_000 + name.len() as u64;
        let mut row = json!({
            "id": id, "arrival": 1_800_000_000_000 + id * 100, "class": (["chat", "rag"][id as usize % 2]), "model": "m",
            "input_tokens": 100, "output_tokens": 20, "outcome": "ok", "lag_us": 50, "ttft_us": ttft, "e2e_us": ttft + 900_000,
            "losses": [], "options": [], "sample_share": null, "dropped_requests": 0, "stream": true,
        });
        edit(id, &mut row);
        row
    };
    place.write_rows(name, (0..600).map(row));
}

fn both_sides(edit: impl Fn(u64, &mut Value)) -> Place {
    let place = Place::new();
    write_run(&place, "a.jsonl", &edit);
    write_run(&place, "bb.jsonl", &edit);
    place
}

#[test]
fn work_that_is_not_reissued_withholds_a_pass_from_two_percent_of_a_class() {
    let with_logprobs = |every: u64| {
        both_sides(move |id: u64, row| {
            row["options"] = json!(Vec::from_iter((id % every == 1).then_some("logprobs")))
        })
    };
    with_logprobs(200)
        .run("diff a.jsonl bb.jsonl")
        .assert(0, &["PASS", "not reproduced in 3 requests (1.0% of rag)"]);

    let place = with_logprobs(50);
    place
        .run("diff a.jsonl bb.jsonl")
        .assert(3, &["(4.0% of rag): logprobs", "--accept not_reproduced"]);
    let report = place
        .run("diff a.jsonl bb.jsonl --accept not_reproduced --json -")
        .json();
    assert!(
        report["headline"]
            .as_str()
            .unwrap()
            .ends_with("; accepted: not_reproduced"),
        "{report}"
    );
    let caveat = &report["caveats"][0];
    assert_eq!(
        (&report["verdict"], &caveat["accepted"]),
        (&json!("pass"), &json!(true))
    );
    assert_eq!(
        caveat["lost"],
        json!({"loss": "logprobs", "requests": 12, "share": 0.02, "classes": {"rag": 0.04}})
    );
    place
        .run("diff a.jsonl bb.jsonl --accept sample")
        .assert(3, &["logprobs"]);
    place
        .run("diff a.jsonl bb.jsonl --accept unpaired")
        .assert(2, &["cannot be accepted"]);
}

#[test]
fn small_losses_add_up() {
    let options = |id: u64| {
        Vec::from_iter(
            ["logprobs", "priority", "beam_search"]
                .get((id as usize % 200) / 2)
                .filter(|_| id.is_multiple_of(2))
                .copied(),
        )
    };
    both_sides(|id, row| row["options"] = json!(options(id)))
        .run("diff a.jsonl bb.jsonl")
        .assert(3, &["1.0% of chat"]);
}

#[test]
fn missing_load_narrows_a_comparison_and_withholds_an_slo_in_any_format() {
    type Edit = fn(u64, &mut Value);
    let cases: [(Edit, &str); 3] = [
        (|_, row| row["sample_share"] = json!(0.1), "sample"),
        (
            |id, row| row["dropped_requests"] = json!(u64::from(id == 300) * 3000),
            "dropped_rows",
        ),
        (
            |_, row| row["losses"] = json!(["estimated_counts"]),
            "estimated_counts",
        ),
    ];
    for (edit, kind) in cases {
        let place = both_sides(edit);
        place
            .run("diff a.jsonl bb.jsonl")
            .assert(0, &["PASS", "this was tested with"]);
        place.ok("convert a.jsonl --out a.parquet");
        place.ok("convert a.parquet --since 10s --out a.csv");
        for table in ["a.jsonl", "a.parquet", "a.csv"] {
            place
                .run(&format!("report {table} --slo 'ttft:p95<1s'"))
                .assert(3, &[&format!("--accept {kind}")]);
            place
                .run(&format!("report {table} --slo 'ttft:p95<1ms'"))
                .assert(1, &["misses"]);
        }
    }
}

#[test]
fn one_of_two_models_that_got_slower_fails_and_can_be_selected() {
    let place = Place::new();
    for (name, slowdown) in [("a.jsonl", 1), ("bb.jsonl", 3)] {
        write_run(&place, name, |id: u64, row| {
            let is_small = id % 10 < 3;
            let ttft = if is_small {
                (20_000 + id) * slowdown
            } else {
                200_000 + id * 1000
            };
            row["class"] = json!("chat");
            row["model"] = json!(if is_small { "small" } else { "big" });
            row["ttft_us"] = json!(ttft);
            row["e2e_us"] = json!(ttft + 900_000);
        });
    }
    place
        .run("diff a.jsonl bb.jsonl")
        .assert(1, &["chat@small got worse"]);
    place
        .run("diff a.jsonl bb.jsonl --where model=big")
        .assert(0, &["PASS"]);
    place
        .run("report a.jsonl")
        .assert(0, &["The models are big (70.0%), small (30.0%)"]);
    place
        .run("report bb.jsonl --slo 'chat/ttft:p95<100ms'")
        .assert(1, &["chat@big misses"]);
    place
        .run("report bb.jsonl --slo 'chat@small/ttft:p95<100ms' --slo 'all/ttft:p25<100ms'")
        .assert(0, &["PASS"]);
}

#[test]
fn among_several_models_none_is_guessed_and_none_is_merged_unsaid() {
    let place = Place::new();
    let server = Fake::start(|call| match (call.path, call.body["model"].as_str()) {
        ("/v1/models", _) => call.list(json!([{"id": "first"}, {"id": "second"}])),
        (_, Some("first" | "second")) => call.as_usual(),
        _ => call.answer(404, json!({})),
    });
    place.small_trace(2, "");
    place
        .replay_serially(&server.url, "")
        .assert(2, &["lists first, second", "--model"]);

    place.write_rows(
        "three.log",
        envoy_log(60, 100, |number, line| {
            line["gen_ai.request.model"] = json!(["x", "y", "z"][number as usize % 3])
        }),
    );
    let replay = |flags: &str| {
        place.run(&format!(
            "replay three.log --target {} --concurrency 1 --out run.parquet --force {flags}",
            server.url
        ))
    };
    assert!(replay("").err.contains("--where"));
    let report = replay("--model first --slo 'errors<50%' --json -").json();
    assert!(
        report["caveats"]
            .as_array()
            .unwrap()
            .iter()
            .any(|caveat| caveat["kind"] == "several_models" && caveat["effect"] == "no_pass")
    );
    server.load();
    replay("--where model=x --model first");
    assert_eq!(server.load().len(), 20);
}

#[test]
fn the_recorder_keeps_a_models_path_and_counts_the_rows_that_it_dropped() {
    let place = Place::new();
    let server = Fake::plain();
    let recorder = place.recorder(&server.url, "--inspection-limit 1KiB");
    for words in [1, 1000, 1000, 1] {
        let body = json!({"model": "/models/llama-70b", "stream": true, "max_tokens": 2, "messages": [{"role": "user", "content": "word ".repeat(words)}]});
        recorder
            .connect()
            .exchange(crate::mock::chat("", body.to_string()));
    }
    recorder.stop();
    place.ok("convert trace --out trace.csv");
    assert_eq!(
        column(&place.rows("trace.csv"), "model"),
        json!(["/models/llama-70b", "/models/llama-70b"])
    );
    place
        .run("report trace.csv --slo 'errors<50%'")
        .assert(3, &["2 requests (50.0% of all): they have no row"]);
}

#[test]
fn tools_of_unknown_size_are_sent_and_tpot_counts_the_choices_that_came() {
    let place = Place::new();
    let row = |id: u64| json!({"arrival": 1_800_000_000_000 + id, "input_tokens": 400, "output_tokens": 40, "tools": 2 * (1 - id), "n": 1 + 3 * id});
    place.write_rows("in.jsonl", (0..2).map(row));
    let counts_tools = Fake::start(|call| match call.path {
        "/v1/chat/completions" => {
            let tools = call.body.get("tools").map_or(0, |tools| {
                tools.to_string().split_whitespace().count() as u64
                    + 9 * tools.as_array().unwrap().len() as u64
            });
            call.stream(
                call.output_tokens(),
                json!({"prompt_tokens": call.prompt_tokens() + tools}),
            );
        }
        _ => call.as_usual(),
    });
    place.run(&format!(
        "replay in.jsonl --target {} --concurrency 1 --out run.parquet",
        counts_tools.url
    ));
    assert_eq!(
        counts_tools.load()[0]["tools"].as_array().map(Vec::len),
        Some(2)
    );

    write_run(&place, "a.jsonl", |_, row| {
        (row["n"], row["served_choices"], row["output_tokens"]) = (json!(4), json!(1), json!(101));
    });
    assert_eq!(
        place.summary("a.jsonl")["total"]["latency_ms"]["tpot"]["p50"],
        9.0
    );
}

#[test]
fn an_slo_on_first_tokens_does_not_leave_out_a_class_that_does_not_stream() {
    let place = both_sides(|id: u64, row| {
        if id % 2 == 1 {
            (row["stream"], row["ttft_us"]) = (json!(false), Value::Null);
        }
    });
    place
        .run("report a.jsonl --slo 'ttft:p95<500ms'")
        .assert(3, &["cannot be judged for rag"]);
    place
        .run("report a.jsonl --slo 'ttft:p95<2s'")
        .assert(0, &["PASS"]);

    let server = Fake::plain();
    place.run(&format!(
        "replay a.jsonl --target {} --limit 4 --concurrency 1 --slo 'ttft:p95<1s' --out \
         run.parquet",
        server.url
    ));
    assert_eq!(
        column(&server.load(), "stream"),
        json!([true, true, true, true])
    );
}

#[test]
fn an_slo_that_cannot_be_judged_is_refused_at_the_start() {
    let place = both_sides(|_, _| {});
    std::fs::copy(
        repository("fixtures/v1/model.json"),
        place.path("model.json"),
    )
    .unwrap();
    let commands = [
        "check a.jsonl --dry-run --budget 1m --slo 'throughput>5'",
        "sweep a.jsonl --target http://127.0.0.1:1 --out s --slo 'output_tokens>5'",
        "plan a.jsonl --server model.json --out p --slo 'errors<1%'",
        "predict a.jsonl --server model.json --slo 'itl:p99<1s'",
    ];
    for command in commands {
        place
            .run(&format!("{command} --slo 'ttft:p95<1s'"))
            .assert(2, &["cannot be judged here"]);
    }
}

#[test]
fn the_order_of_slos_changes_neither_the_verdict_nor_its_reason() {
    let place = both_sides(|id: u64, row| {
        row["losses"] = json!(["excerpt"]);
        if id.is_multiple_of(25) {
            row["outcome"] = json!("http_error");
        }
    });
    let [latency, errors] = ["--slo 'ttft:p50<1ms'", "--slo 'errors<0.5%'"];
    let judge = |slos: String| place.run(&format!("diff a.jsonl bb.jsonl {slos} --json -"));
    let (one, other) = (
        judge(format!("{latency} {errors}")),
        judge(format!("{errors} {latency}")),
    );
    assert_eq!((one.code, other.code), (1, 1));
    assert_eq!(one.json()["headline"], other.json()["headline"]);
    judge(latency.into()).assert(3, &["on parts of the trace that are busier"]);
}

#[test]
fn a_sample_is_scaled_up_for_an_slo_and_rows_without_counts_are_sent() {
    let place = Place::new();
    let without_counts = |number: u64, line: &mut Value| {
        if number % 20 < 9 {
            (line[INPUT], line[OUTPUT]) = (Value::Null, Value::Null);
        }
    };
    place.write_rows("gaps.log", envoy_log(1000, 10, without_counts));
    place
        .run("replay gaps.log --dry-run")
        .assert(0, &["1,000 requests", "700,000 tokens in"]);
    place.write_rows("all.log", envoy_log(1000, 10, |_, _| {}));
    place.ok("convert all.log --sample 10% --out tenth.csv");
    place
        .run("replay tenth.csv --dry-run --slo 'ttft:p95<1s'")
        .assert(0, &["1,000 requests"]);
    place
        .run("check tenth.csv --dry-run --slo 'ttft:p95<1s' --load 1")
        .assert(0, &["there can be no pass", "only a sample"]);
}

#[test]
fn a_task_that_ends_on_a_tool_call_meets_no_slo() {
    let ending_on = |made_calls: bool| {
        let place = Place::new();
        let turn = |id: u64| {
            let parts = if id.is_multiple_of(2) {
                vec!["user"]
            } else {
                vec!["user", "assistant", "tool"]
            };
            json!({
                "id": id, "arrival": 1_800_000_000_000 + id * 2000, "input_tokens": 100, "output_tokens": 20, "outcome": "ok",
                "e2e_us": 1_000_000, "session": id / 2, "parent_id": (id % 2 == 1).then(|| id - 1), "made_calls": id.is_multiple_of(2) || made_calls,
                "part_bytes": vec![40; parts.len()], "parts": parts,
            })
        };
        place.write_rows("in.jsonl", (0..80).map(turn));
        place.run("report in.jsonl --slo 'task:p50<4s'")
    };
    ending_on(false).assert(0, &["PASS"]);
    ending_on(true).assert(3, &["task:p50<4s cannot be judged"]);
}

#[test]
fn one_server_is_not_compared_with_itself() {
    let (place, server) = (Place::new(), Fake::plain());
    place.small_trace(2, "");
    let sides = format!("--baseline {0} --candidate {0}/v1/", server.url);
    place
        .run(&format!("check trace.parquet {sides} --out c"))
        .assert(2, &["are one server"]);
    place
        .run(&format!(
            "check trace.parquet {sides} --candidate-model m --out d"
        ))
        .assert(2, &["are one server"]);
    assert!(server.load().is_empty());
}

#[test]
fn runs_under_different_loads_get_no_verdict_for_the_requests_that_they_share() {
    let (place, server) = (Place::new(), Fake::plain());
    place.write_rows(
        "two.log",
        envoy_log(40, 100, |number, line| {
            line["gen_ai.request.model"] = json!(["a", "b"][number as usize % 2])
        }),
    );
    for (run, flags) in [("all", ""), ("part", "--where model=a")] {
        place.run(&format!(
            "replay two.log --target {} --concurrency 1 --out {run}.parquet {flags}",
            server.url
        ));
    }
    place
        .run("diff all.parquet part.parquet --where model=a")
        .assert(3, &["met different loads"]);
}

#[test]
fn a_budget_keeps_long_replies_whole_up_to_the_p95_or_says_that_there_can_be_no_pass() {
    let place = Place::new();
    place.write_rows(
        "t.log",
        envoy_log(6000, 6, |number, line| {
            line[OUTPUT] = json!(if number % 10 == 0 { 1000 } else { 20 })
        }),
    );
    let whole = place.run("check t.log --dry-run --budget 3m");
    assert!(
        !whole.out.contains("ends of replies") && !whole.err.contains("no pass"),
        "{whole:?}"
    );
    place
        .run("check t.log --dry-run --budget 30s")
        .assert(0, &["there can be no pass", "(cut_replies)"]);
}

#[test]
fn no_fixture_log_with_counts_has_a_loss_that_withholds_a_pass() {
    let place = Place::new();
    for log in std::fs::read_dir(repository("fixtures/logs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([repository("examples/gateway.log")])
    {
        // The few rows of a fixture are too few to pass, or to give lengths to those that lack
        // them.
        let rows = place.rows(&format!("'{}'", log.display()));
        let copy = |number: usize| {
            let mut row = rows[number % rows.len()].clone();
            (row["id"], row["arrival"]) = (json!(number), json!(1_800_000_000_000 + number * 101));
            row
        };
        place.write_rows("many.jsonl", (0..200).map(copy));
        let ran = place.run("check many.jsonl --dry-run --rate 10 --slo 'ttft:p95<1s'");
        assert!(
            ran.code == 0 && !ran.err.contains("no pass"),
            "{log:?}: {ran:?}"
        );
    }
}

#[test]
fn a_logs_empty_cells_are_unknown_and_no_misses() {
    let place = Place::new();
    let line = |number: u64| match number % 10 {
        0 => format!("{number}.5,900,100,200,,1000\n"),
        1 => format!("{number}.5,,,200,100,1000\n"),
        _ => format!("{number}.5,900,100,200,100,1000\n"),
    };
    place.write(
        "log.csv",
        format!(
            "time_s,prompt_tokens,completion_tokens,status,ttft_ms,e2e_ms\n{}",
            (0..400).map(line).collect::<String>()
        ),
    );
    place
        .run("report log.csv --slo 'ttft:p95<500ms'")
        .assert(3, &["cannot be judged"]);
    place
        .run("report log.csv --slo 'ttft:p95<2s'")
        .assert(0, &["PASS"]);
    place
        .run("replay log.csv --dry-run")
        .assert(0, &["400 requests", "360,000 tokens in"]);
}
