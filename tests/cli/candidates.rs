//! Checks of several candidates, checks that go on, and stored sweeps side by side.

use serde_json::{Value, json};

use crate::support::Place;

/// No noise of a busy machine comes near this, and a candidate that fails every request exceeds it.
const ONLY_ERRORS: &str = "--tolerance 100000%";

#[test]
fn each_candidate_gets_its_verdict_and_one_that_does_not_start_costs_only_its_own() {
    let place = Place::new();
    place.small_trace(30, "");
    let [baseline, good, bad] = ["", "--slots 7", "--error-rate 0.7"]
        .map(|flags| place.sim(&format!("--speed 50 {flags}")));
    place.write(
        "servers.toml",
        "[server.broken]\nurl = 'http://127.0.0.1:1'\nstart = 'exit 1'\n",
    );
    let ran = place.run(&format!(
        "check trace.parquet --concurrency 2 {ONLY_ERRORS} --config servers.toml --baseline {} \
         --candidate {} --candidate broken --candidate {} --out out --json -",
        baseline.url, bad.url, good.url
    ));
    ran.assert(
        1,
        &["of 3 candidates, 1 passed and 1 failed; 1 got no verdict"],
    );
    let report = ran.json();
    let candidates = report["candidates"].as_array().unwrap();
    let field = |name| Value::from_iter(candidates.iter().map(|candidate| candidate[name].clone()));
    assert_eq!(field("name"), json!([bad.url, "broken", good.url]));
    assert_eq!(field("verdict"), json!(["fail", "inconclusive", "pass"]));
    assert_eq!(field("rank"), json!([null, null, 1]));
    let runs = Vec::from_iter(
        place
            .list("out")
            .into_iter()
            .filter(|name| name.ends_with(".parquet")),
    );
    assert_eq!(runs.len(), 3 + 2 + 3, "{runs:?}");
    assert!(place.read("out/candidate1-report.md").contains("FAIL"));
}

#[test]
fn a_check_goes_on_with_more_repeats_other_criteria_and_other_spellings() {
    let place = Place::new();
    place.small_trace(30, "");
    let [baseline, candidate] = [(); 2].map(|()| place.sim("--speed 50"));
    let check = |flags: &str| {
        place.run(&format!(
            "check trace.parquet --baseline {} --candidate {} --out out {flags}",
            baseline.url, candidate.url
        ))
    };
    check(&format!(
        "--concurrency 2 --load 2 --timeout 60s --repeats 2 {ONLY_ERRORS}"
    ))
    .assert(0, &["2 runs of each"]);
    check(
        "--concurrency 2 --load 2.0 --timeout 1m --repeats 3 --tolerance 200000% --slo \
     'e2e:p50<1m' --resume",
    )
    .assert(0, &["candidate-2.parquet is kept", "3 runs of each"]);
    place.write("classes.toml", "[[class]]\nname = 'other'\n");
    check("--concurrency 2 --load 2 --timeout 1m --config classes.toml --resume")
        .assert(2, &["class rules"]);
}

#[test]
fn compare_takes_prices_and_gives_latencies_at_equal_load() {
    let place = Place::new();
    let step = |rate: f64, ms: f64| json!({"level": rate, "requests_per_second": rate, "classes": [{"ttft_p95_ms": ms}]});
    for (name, steps) in [
        ("weak", vec![step(5.0, 100.0), step(10.0, 400.0)]),
        (
            "strong",
            vec![step(5.0, 50.0), step(15.0, 200.0), step(20.0, 450.0)],
        ),
    ] {
        let highest = &steps[steps.len() - 1]["level"];
        let sweep = json!({
            "name": name, "over": "rate", "trace_checksum": "", "pacing": "", "verdict": "pass",
            "slos": [], "max_passing": highest, "lower_bound": false, "stop_reason": "converged",
            "requests_per_second": highest, "labels": {"gpu": "h100", "batch": name}, "steps": steps,
        });
        place.write(&format!("{name}.json"), sweep.to_string());
    }
    let compare = |flags: &str| place.run(&format!("compare weak.json strong.json {flags}"));
    compare("").assert(3, &["has no price", "--hourly-cost"]);
    compare("--hourly-cost wek=1").assert(2, &["did you mean `weak`"]);
    compare("--hourly-cost 3.6").assert(0, &["strong *", "strong has batch=strong."]);
    let choice = compare("--hourly-cost weak.json=0.36 --hourly-cost 3.6 --json -").json();
    let ttft_ms = |index: usize| {
        choice["sweeps"][index]["equal_load_p95_ms"]["ttft"]
            .as_f64()
            .unwrap()
            .round()
    };
    assert_eq!(
        (&choice["cheapest"], ttft_ms(0), ttft_ms(1)),
        (&json!("weak"), 400.0, 100.0)
    );
}
