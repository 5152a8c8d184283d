//! A log is read as what it means, or refused.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::{Place, column};

fn place_with(name: &str, content: &str) -> Place {
    let place = Place::new();
    place.write(name, content);
    place
}

fn at(second: u32, fields: Value) -> Value {
    let mut row = json!({"timestamp": 1_767_225_600 + second});
    row.as_object_mut()
        .unwrap()
        .extend(fields.as_object().cloned().unwrap());
    row
}

#[test]
fn a_status_gives_every_row_its_outcome() {
    for name in ["status", "status_code", "HTTP Status"] {
        let place = place_with(
            "log.csv",
            &format!("time_s,isl,osl,{name}\n0,9,9,200\n1,9,9,success\n2,,,500\n3,9,9,499\n"),
        );
        assert_eq!(
            column(&place.rows("log.csv"), "outcome"),
            json!(["ok", "ok", "http_error", "cancelled"])
        );
        assert_eq!(place.summary("log.csv")["total"]["error_rate"], 0.25);
    }
}

#[test]
fn a_prompt_holds_what_went_through_the_cache_once() {
    let place = Place::new();
    let cache = json!({"cache_read_input_tokens": 63_000, "cache_creation_input_tokens": 400, "output_tokens": 9});
    for (name, tokens) in [("input_tokens", 15), ("prompt_tokens", 63_415)] {
        let mut usage = cache.clone();
        usage[name] = tokens.into();
        place.write_rows("log.jsonl", [at(0, json!({"usage": usage}))]);
        assert_eq!(place.rows("log.jsonl")[0]["input_tokens"], 63_415);
    }
    place.write(
        "log.csv",
        "time_s,input_tokens,output_tokens,cached_tokens\n0,15,9,63000\n",
    );
    assert_eq!(place.rows("log.csv")[0]["input_tokens"], 63_015);
}

#[test]
fn the_lines_of_one_request_are_one_row() {
    let place = Place::new();
    let line = |second, id, output| {
        at(
            second,
            json!({"message": {"id": id, "usage": {"input_tokens": 900, "output_tokens": output}}}),
        )
    };
    place.write_rows(
        "log.jsonl",
        [line(0, "a", 3), line(2, "a", 120), line(9, "b", 40)],
    );
    let flags = "--column input=message.usage.input_tokens,output=message.usage.output_tokens";
    let rows = place.rows(&format!("log.jsonl {flags}"));
    assert_eq!(
        (column(&rows, "output_tokens"), &rows[0]["arrival"]),
        (json!([120, 40]), &json!("2026-01-01T00:00:00Z"))
    );
    place
        .run(&format!("report log.jsonl {flags}"))
        .assert(0, &["merged 1 record"]);
    place.write("chats.csv", "time_s,isl,osl,chat_id\n0,9,9,7\n1,9,9,7\n");
    assert_eq!(place.rows("chats.csv").len(), 2, "a chat is many requests");
}

#[test]
fn calls_for_no_text_are_left_out_and_counted() {
    let place = Place::new();
    let call = |kind, status| {
        at(
            0,
            json!({"call_type": kind, "status": status, "prompt_tokens": 9, "completion_tokens": 0}),
        )
    };
    place.write_rows(
        "log.jsonl",
        [
            call("acompletion", "failure"),
            call("aembedding", "success"),
            call("aimage_generation", "success"),
        ],
    );
    let rows = place.rows("log.jsonl");
    assert_eq!(
        (column(&rows, "api"), column(&rows, "outcome")),
        (json!(["chat", "embeddings"]), json!(["http_error", "ok"]))
    );
    place
        .run("report log.jsonl")
        .assert(0, &["such as for an image (1)"]);
}

#[test]
fn what_is_no_request_or_no_time_is_refused_by_its_line() {
    let cases = [
        (
            "start_time,num_model_requests,input_tokens,output_tokens\n1767225600,4100,8200000,\
             610000\n",
            ["line 2", "tailgate synth"],
        ),
        (
            "time,isl,osl\n2026-01-01T09:00:00Z,9,9\n0001-01-01T00:00:00Z,9,9\n",
            ["line 3", "no time"],
        ),
        (
            "time,isl,osl\n2026-01-01T09:00:00Z,9,9\n1970-01-01T00:00:00Z,9,9\n2026-01-01T09:00:\
             01Z,9,9\n",
            ["line 3", "never set"],
        ),
        (
            "arrival,input_tokens,output_tokens,prefix_hashes,block_tokens\n2026-01-01T00:00:00Z,\
             9,9,[1],0\n",
            ["line 2", "block_tokens"],
        ),
    ];
    for (content, phrases) in cases {
        place_with("log.csv", content)
            .run("report log.csv")
            .assert(2, &phrases);
    }
}

#[test]
fn a_prefix_that_is_not_used_is_said_so() {
    let place = place_with(
        "log.csv",
        "time_s,input_len,output_len,prefix_len\n0,1000,20,800\n",
    );
    place
        .run("report log.csv")
        .assert(0, &["column prefix_len is not used"]);
}

#[test]
fn a_line_without_end_is_refused_at_its_limit() {
    let place = Place::new();
    let megabyte = zstd::encode_all(&[b'x'; 1 << 20][..], 1).unwrap();
    for (start, limit) in [
        ("time_s,isl,osl\n", "16 MiB"),
        ("{\"t\":0}\n", "64 MiB"),
        ("[", "256 MiB"),
    ] {
        let mut file = zstd::encode_all(start.as_bytes(), 1).unwrap();
        (0..300).for_each(|_| file.write_all(&megabyte).unwrap());
        place.write("log.zst", file);
        place.run("report log.zst").assert(2, &["line", limit]);
    }
}

#[test]
fn no_key_or_command_gets_out_through_a_name() {
    let place = place_with(
        "log.csv",
        "time_s,isl,osl,class,model\n0,9,9,::error::x,small\n1,9,9,API log,hf_madeUpKey\n",
    );
    let rows = place.rows("log.csv");
    assert_eq!(
        (column(&rows, "class"), column(&rows, "model")),
        (json!(["class-1", "API log"]), json!(["small", "model-1"]))
    );
    place.write(
        "ours.csv",
        "arrival,input_tokens,output_tokens,class,model\n2026-01-01T00:00:00Z,9,9,::error::x,\
         hf_madeUpKey\n",
    );
    assert!(
        place
            .ok("report ours.csv")
            .lines()
            .all(|line| !line.trim_start().starts_with("::"))
    );
    assert_eq!(place.rows("ours.csv")[0]["model"], "model-1");
}

#[test]
fn a_file_is_written_as_its_name_says() {
    let place = place_with("log.csv", "time_s,isl,osl\n0,9,9\n");
    for (name, start) in [
        ("x.csv.gz", &b"\x1f\x8b"[..]),
        ("x.jsonl.zst", b"\x28\xb5"),
        ("x.tsv", b"id\tcopy\t"),
    ] {
        place.ok(&format!("convert log.csv --out {name}"));
        assert!(
            std::fs::read(place.path(name)).unwrap().starts_with(start),
            "{name}"
        );
        assert_eq!(place.rows(name), place.rows("log.csv"));
    }
    place
        .run("convert log.csv --out x.xlsx")
        .assert(2, &["writes no .xlsx"]);
}

#[test]
fn requests_of_unknown_outcome_give_no_error_rate_and_no_verdict() {
    let log = |usual: &str, rare: &str| {
        let status = |second| if second % 10 == 0 { rare } else { usual };
        let lines: String = (0..100)
            .map(|second| format!("{second},9,9,{}\n", status(second)))
            .collect();
        place_with("log.csv", &format!("time_s,isl,osl,status\n{lines}"))
    };
    for (usual, rare) in [("", "error"), ("200", "-1"), ("ok", "odd")] {
        log(usual, rare)
            .run("report log.csv --slo 'errors<1%'")
            .assert(3, &["is unknown"]);
        assert_eq!(
            log(usual, rare).summary("log.csv")["total"]["error_rate"],
            Value::Null
        );
    }
    for (usual, rare) in [
        ("UNSET", "ERROR"),
        ("ok", "rate_limit_exceeded"),
        ("OK", "INTERNAL"),
    ] {
        assert_eq!(
            log(usual, rare).summary("log.csv")["total"]["error_rate"],
            0.1
        );
    }
}

#[test]
fn other_requests_under_one_id_stay_apart() {
    let rows =
        "0,9,0,429,a\n1,9,9,200,a\n2,50,9,200,b\n3,90,9,200,b\n4,9,9,200,None\n5,9,9,200,None\n";
    let place = place_with(
        "log.csv",
        &format!("time_s,isl,osl,status,request_id\n{rows}"),
    );
    assert_eq!(place.rows("log.csv").len(), 6);
}

#[test]
fn counts_that_leave_tokens_out_are_completed_or_refused() {
    let header = "time_s,input_tokens,output_tokens,cache_read_tokens,cache_creation_tokens";
    for counts in ["63000,0", "0,63000"] {
        let place = place_with("log.csv", &format!("{header}\n0,15,9,{counts}\n"));
        assert_eq!(place.rows("log.csv")[0]["input_tokens"], 63_015);
        let flags = "--column cache_read=cache_read_tokens,cache_write=cache_creation_tokens";
        assert_eq!(
            place.rows(&format!("log.csv {flags}"))[0]["input_tokens"],
            63_015
        );
    }
    let place = place_with(
        "log.csv",
        "time_s,isl,osl,reasoning_tokens,total_tokens\n0,9,10,30,49\n1,9,40,30,49\n",
    );
    assert_eq!(
        column(&place.rows("log.csv"), "output_tokens"),
        json!([40, 40])
    );
    place_with("log.csv", "time_s,isl,osl,calls\n0,9,9,40\n")
        .run("report log.csv")
        .assert(2, &["totals"]);
}

#[test]
fn the_usual_names_of_models_stay_and_an_address_does_not() {
    let models = [
        "/models/Llama-3-8B",
        "claude-3-5-sonnet@20240620",
        "@cf/meta/llama",
        "command-r+",
        "a@example.com",
    ];
    let place = Place::new();
    place.write_rows(
        "log.jsonl",
        models.map(|model| at(0, json!({"isl": 9, "osl": 9, "model": model}))),
    );
    let kept = json!([models[0], models[1], models[2], models[3], "model-1"]);
    assert_eq!(column(&place.rows("log.jsonl"), "model"), kept);
}

#[test]
fn a_named_path_reaches_any_depth_and_a_refusal_suggests_it() {
    let place = Place::new();
    let usage = json!({"prompt_tokens": 100, "completion_tokens": 20});
    for (fields, path) in [
        (
            json!({"response": {"body": {"usage": usage}}}),
            "response.body.usage",
        ),
        (json!({"calls": [usage]}), "calls.0"),
    ] {
        place.write_rows("log.jsonl", [at(0, fields.clone()), at(1, fields)]);
        let flags =
            format!("--column input={path}.prompt_tokens --column output={path}.completion_tokens");
        place.run("report log.jsonl").assert(2, &[&flags]);
        assert_eq!(
            column(&place.rows(&format!("log.jsonl {flags}")), "input_tokens"),
            json!([100, 100])
        );
        place
            .run(&format!(
                "report log.jsonl {flags} --column cached={path}.nothing"
            ))
            .assert(2, &["no row has"]);
    }
}

#[test]
fn json_as_python_and_apis_write_it_is_read() {
    let record = r#"{"ts": 1767225600, "isl": 9, "osl": 9, "cost": NaN, "metadata": {}, "metrics": {"rate": -Infinity}}"#;
    for text in [
        format!("{record}\n{record}"),
        format!(r#"{{"data": [{record}, {record}]}}"#),
        format!("{{\n\"errors\": [],\n\"data\": [{record},\n{record}]}}"),
    ] {
        assert_eq!(
            place_with("log.json", &text).rows("log.json").len(),
            2,
            "{text}"
        );
    }
}

#[test]
fn a_latency_is_read_only_with_its_unit() {
    let place = place_with(
        "log.csv",
        "time_s,isl,osl,ttft_ms,latency,status\n0,9,9,50,0.25,200\n",
    );
    place
        .run("report log.csv")
        .assert(0, &["50.0 ms", "--column e2e=latency:ms"]);
    place
        .run("report log.csv --column e2e=status")
        .assert(2, &["states no unit"]);
    assert_eq!(
        place.rows("log.csv --column e2e=latency:s")[0]["e2e_us"],
        250_000
    );
}

#[test]
fn an_assumed_prefix_is_shared_and_joins_no_sessions() {
    let place = place_with(
        "log.csv",
        "time_s,isl,osl,cached_tokens\n0,1000,9,640\n1,1000,9,640\n2,1000,9,0\n3,1000,9,640\n",
    );
    for (prefix, reuse) in [("800", 0.6), ("cached", 0.32)] {
        assert_eq!(
            place.summary(&format!("log.csv --shared-prefix {prefix}"))["ideal_prefix_reuse"],
            reuse
        );
    }
    let rows = place.rows("log.csv --shared-prefix 800 --sessions");
    assert_ne!(rows[0]["session"], rows[1]["session"]);
}

#[test]
fn prompts_are_read_packed_and_a_bad_one_is_left_out_on_request() {
    let place = Place::new();
    place.write(
        "prompts.zst",
        zstd::encode_all(&b"{\"prompt\": \"a\"}\n{\"prompt\": \"\"}\n"[..], 1).unwrap(),
    );
    let line = "replay --dry-run --rate 1 --prompts prompts.zst";
    place.run(line).assert(2, &["line 2"]);
    place
        .run(&format!("{line} --skip-bad-rows"))
        .assert(0, &["left out 1 bad row"]);
}
