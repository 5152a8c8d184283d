//! A failed check, its explanation, and what `shrink` makes of it.

use serde_json::json;

use crate::support::Place;

/// One class, with a private name, of which every fifth request has tools.
fn write_trace(place: &Place) {
    let row = |number: u64| {
        json!({
            "id": number, "arrival": 1_700_000_000_000_000 + number * 20_000, "class": "acme-billing",
            "api": "chat", "stream": true, "outcome": "ok", "input_tokens": 200, "output_tokens": 4,
            "tools": if number.is_multiple_of(5) { 2 } else { 0 }, "parameters": ["top_p=0.9"],
        })
    };
    place.write_rows("trace.jsonl", (0..60).map(row));
}

#[test]
fn a_loss_on_tools_is_named_and_comes_down_to_one_request_that_names_nothing_private() {
    let place = Place::new();
    write_trace(&place);
    let baseline = place.sim("--speed 20 --model acme-tuned");
    let candidate = place.sim("--speed 20 --model acme-tuned --tools-delay 300ms");
    let servers = format!("--baseline {} --candidate {}", baseline.url, candidate.url);
    let check = place.run(&format!(
        "check trace.jsonl {servers} --repeats 2 --concurrency 4 --label team=acme --out check \
         --json -"
    ));
    check.assert(1, &["requests with tools, 20.0% of acme-billing, wait"]);
    assert_eq!(check.json()["explanations"][0]["property"], "tools");
    assert_eq!(place.read("check/pairs.csv").lines().count(), 1 + 2 * 60);

    place
        .run(&format!("shrink check {servers} --no-metrics --out bug"))
        .assert(0, &["SHRUNK 1 request with tools: TTFT"]);
    let rows = place.rows("bug/trace.parquet");
    assert_eq!((rows.len(), &rows[0]["input_tokens"]), (1, &json!(32)));
    let trace = String::from_utf8_lossy(&std::fs::read(place.path("bug/trace.parquet")).unwrap())
        .into_owned();
    for text in [
        place.read("bug/issue.md"),
        place.read("bug/repro.py"),
        trace,
        rows[0].to_string(),
    ] {
        assert!(
            !["acme", "127.0.0.1", "top_p"]
                .iter()
                .any(|word| text.contains(word)),
            "{text}"
        );
    }

    let twins = format!("--baseline {} --candidate {}", candidate.url, baseline.url);
    place
        .run(&format!("shrink check {twins} --no-metrics --out none"))
        .assert(3, &["does not show again"]);
    assert!(place.list("none").is_empty());
}

#[test]
fn a_folder_that_is_no_failed_check_is_refused_before_anything_is_sent() {
    let place = Place::new();
    let flags = "--baseline http://127.0.0.1:1 --candidate http://127.0.0.1:2 --out bug";
    place
        .run(&format!("shrink . {flags}"))
        .assert(2, &["it has no report.json"]);
    place.write("report.json", r#"{"verdict": "pass"}"#);
    place
        .run(&format!("shrink . {flags}"))
        .assert(2, &["did not fail"]);
    place.write("report.json", "[");
    place
        .run(&format!("shrink . {flags}"))
        .assert(2, &["not the report of a check"]);
}
