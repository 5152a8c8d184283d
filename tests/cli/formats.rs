use std::io::Write;

use serde_json::{Value, json};

use crate::support::{Place, column, outside_data, repository};

#[test]
#[ignore = "reads the public traces in TAILGATE_PUBLIC_TRACES"]
fn public_traces_match_their_published_figures() {
    let folder = outside_data("TAILGATE_PUBLIC_TRACES");
    let facts: Value =
        serde_json::from_slice(&std::fs::read(folder.join("facts.json")).unwrap()).unwrap();
    for (name, facts) in facts["files"].as_object().unwrap() {
        let seen = Place::new().summary(&format!("'{}'", folder.join(name).display()));
        let counts = [
            &seen["rows"],
            &seen["total"]["total_input_tokens"],
            &seen["total"]["total_output_tokens"],
            &seen["manifest"]["made_by"],
        ];
        assert_eq!(
            counts,
            [
                &facts["rows"],
                &facts["input_tokens"],
                &facts["output_tokens"],
                &facts["format"]
            ],
            "{name}"
        );
        for figure in ["duration_s", "ideal_prefix_reuse"] {
            assert!(
                (seen[figure].as_f64().unwrap_or(-1.0) - facts[figure].as_f64().unwrap_or(-1.0))
                    .abs()
                    < 1e-6,
                "{name}: {figure} is {}",
                seen[figure]
            );
        }
    }
}

#[test]
#[ignore = "reads the public traces in TAILGATE_PUBLIC_TRACES"]
fn public_traces_replay_directly_with_exact_lengths_and_their_reuse() {
    let (folder, place) = (outside_data("TAILGATE_PUBLIC_TRACES"), Place::new());
    let sim = place.sim("--speed 1000");
    for name in [
        "mooncake-conversation.jsonl",
        "azure-2023-code.csv",
        "bailian-a.jsonl",
        "weka-0277.json",
        "burstgpt.csv",
    ] {
        let run = place.replay(
            &format!("'{}'", folder.join(name).display()),
            &sim.url,
            "--limit 150 --concurrency 1",
        )["runs"][0]
            .take();
        assert_eq!(
            (
                &run["audit"]["input_tokens"]["exact"],
                &run["audit"]["output_tokens"]["exact"]
            ),
            (&run["rows"], &run["rows"]),
            "{name}"
        );
        let (ideal, cached) = (
            run["ideal_prefix_reuse"].as_f64().unwrap_or(0.0),
            run["total"]["cached_share"].as_f64().unwrap(),
        );
        assert!((ideal - cached).abs() < 0.01, "{name}: {ideal} {cached}");
    }
}

#[test]
fn encodings_and_compression_are_told_by_content() {
    let (place, clean) = (
        Place::new(),
        "time,prompt_tokens,completion_tokens\n2026-01-05 09:00:02,30,4\n2026-01-05 \
         09:00:01,10,2\n",
    );
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(clean.as_bytes()).unwrap();
    let utf16: Vec<u8> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [
        format!("\u{feff}{clean}").into_bytes(),
        utf16,
        gzip.finish().unwrap(),
        zstd::encode_all(clean.as_bytes(), 0).unwrap(),
    ] {
        place.write("no-extension", bytes);
        assert_eq!(
            column(&place.rows("no-extension"), "input_tokens"),
            json!([10, 30])
        );
    }
}

#[test]
fn a_mooncake_export_keeps_reuse_in_both_time_units() {
    let place = Place::new();
    let line = |ms, input, ids: Value| json!({"timestamp": ms, "input_length": input, "output_length": 9, "hash_ids": ids});
    place.write_rows(
        "in.jsonl",
        [
            line(1000, 1100, json!([70, 80, 90])),
            line(2250, 1200, json!([70, 80, 91])),
            line(3000, 100, json!([5])),
        ],
    );
    let exported = |format| {
        place
            .ok(&format!("convert in.jsonl --format {format} --out -"))
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Value>>()
    };
    assert_eq!(
        column(&exported("mooncake"), "timestamp"),
        json!([0, 1250, 2000])
    );
    assert_eq!(
        column(&exported("mooncake-seconds"), "timestamp"),
        json!([0.0, 1.25, 2.0])
    );
    assert_eq!(
        column(&exported("mooncake"), "hash_ids"),
        json!([[0, 1, 2], [0, 1, 3], [4]])
    );
}

#[test]
fn convert_merges_cuts_and_keeps_ids() {
    let place = Place::new();
    place.write(
        "a.csv",
        "time_s,isl,osl,class\n0,1,1,x\n10,2,1,y\n11,3,1,x\n50,4,1,x\n",
    );
    place.write("b.csv", "time_s,isl,osl,class\n12,5,1,x\n");
    place.ok("convert a.csv b.csv a.csv --out all.parquet");
    let kept = |flags: &str| column(&place.rows(&format!("all.parquet {flags}")), "input_tokens");
    assert_eq!(
        [
            kept(""),
            kept("--peak 5s"),
            kept("--since 11s --until 50s"),
            kept("--class y")
        ],
        [
            json!([1, 2, 3, 5, 4]),
            json!([2, 3, 5]),
            json!([3, 5]),
            json!([2])
        ]
    );
    assert_eq!(
        place.rows("all.parquet")[3]["id"],
        place.rows("b.csv")[0]["id"]
    );
}

#[test]
fn files_of_format_version_1_open_whole() {
    let (place, folder) = (Place::new(), repository("fixtures/v1"));
    let [trace, journal, run] = ["trace.parquet", "unsealed", "run.parquet"]
        .map(|name| format!("'{}'", folder.join(name).display()));
    let rows = place.rows(&trace);
    assert_eq!(
        (column(&rows, "input_tokens"), column(&rows, "api")),
        (json!([105, 123, 5]), json!(["chat", "chat", "embeddings"]))
    );
    assert_eq!(
        (&rows[0]["reply_hash"], &rows),
        (&rows[1]["prefix_hashes"][4], &place.rows(&journal))
    );
    assert_eq!(column(&place.rows(&run), "id"), column(&rows, "id"));
    assert_eq!(place.summary(&run)["audit"]["planned"], 3);
    let shards = place.summary(&format!("'{}'", folder.join("shards").display()));
    assert!(
        shards["audit"]["planned"] == 6 && shards["rows"] == 6 && shards["server"].is_object(),
        "{shards}"
    );
    assert!(
        place
            .ok(&format!(
                "compare '{}'",
                folder.join("sweep.json").display()
            ))
            .contains("concurrency ≥4")
    );
}

#[test]
fn peers_results_give_their_own_figures_and_no_verdict() {
    let place = Place::new();
    // TTFT as each tool's own summary has it. GuideLLM's median is defined otherwise, so there it
    // is the mean.
    for (name, requests, tokens, ttft_ms) in [
        ("vllm.json", 4, 26, 24.161),
        ("guidellm.json", 3, 18, 19.635),
        ("aiperf.jsonl", 4, 26, 18.944),
    ] {
        let file = format!("'{}'", repository("fixtures/peers").join(name).display());
        let total = place.summary(&file)["total"].take();
        assert_eq!(
            (&total["ok"], &total["total_output_tokens"]),
            (&json!(requests), &json!(tokens)),
            "{name}"
        );
        assert!(
            (total["latency_ms"]["ttft"][if name == "guidellm.json" {
                "mean"
            } else {
                "p50"
            }]
            .as_f64()
            .unwrap()
                - ttft_ms)
                .abs()
                < 0.002,
            "{name}: {total}"
        );
        let compared = place.run(&format!(
            "diff {file} '{}'",
            repository("fixtures/v1/run.parquet").display()
        ));
        assert!(
            compared.code == 3 && compared.out.contains("TTFT p95"),
            "{compared:?}"
        );
    }
}

#[test]
fn a_benchmark_at_an_endless_rate_with_a_cap_is_a_closed_loop() {
    let text = std::fs::read_to_string(repository("fixtures/peers/vllm.json")).unwrap();
    let (place, mut run) = (Place::new(), serde_json::from_str::<Value>(&text).unwrap());
    run["max_concurrency"] = json!(2);
    for (rate, slots) in [(json!("inf"), json!(2)), (json!(4.0), Value::Null)] {
        run["request_rate"] = rate;
        place.write("bench.json", run.to_string());
        assert_eq!(place.rows("bench.json")[0]["concurrency"], slots);
    }
}

#[test]
fn a_killed_check_of_format_1_is_read_and_its_settings_are_understood() {
    let (place, (url, _port)) = (Place::new(), crate::mock::refusing());
    std::fs::create_dir(place.path("c")).unwrap();
    for name in [".settings.json", ".baseline-1.journal"] {
        std::fs::copy(
            repository("fixtures/v1/killed-check").join(name),
            place.path("c").join(name),
        )
        .unwrap();
    }
    place
        .run("report c/baseline-1.parquet")
        .assert(0, &["incomplete"]);
    place.small_trace(4, "");
    let line = format!("check trace.parquet --baseline {url} --candidate {url}/b --out c --resume");
    place.run(&line).assert(2, &["another release of tailgate"]);
}

#[test]
fn a_stored_journal_whose_lines_refer_to_earlier_ones_opens_whole() {
    let rows = Place::new().rows(&format!(
        "'{}'",
        repository("fixtures/v1/repeats").display()
    ));
    let hashes: Vec<&Vec<_>> = rows
        .iter()
        .map(|row| row["prefix_hashes"].as_array().unwrap())
        .collect();
    assert_eq!(
        hashes.iter().map(|hashes| hashes.len()).collect::<Vec<_>>(),
        [70, 72, 74]
    );
    assert!(hashes[2].starts_with(hashes[1]) && hashes[1].starts_with(hashes[0]));
    assert_eq!(
        rows[2]["parts"],
        json!(["user", "assistant", "user", "assistant", "user"])
    );
}
