//! A fleet's size agrees with the runs behind it.

use serde_json::{Value, json};

use crate::fake::Fake;
use crate::support::{ANY_LAG, Place};

/// Any server passes this SLO, so the levels alone decide what was borne.
fn sweep(place: &Place, trace: &str, flags: &str) -> Value {
    let server = Fake::start(|call| {
        std::thread::sleep(std::time::Duration::from_millis(if call.number > 0 {
            400
        } else {
            0
        }));
        call.as_usual();
    });
    let criteria = "--slo 'e2e:p50<9s' --headroom 0 --spares 0 --peak-window 1s";
    place
        .run(&format!(
            "sweep {trace} --target {} {criteria} --out out --force --json - {ANY_LAG} {flags}",
            server.url
        ))
        .json()
}

/// Ten requests a second for 3 s, and 60 more within the second of them.
fn with_a_burst() -> Place {
    let place = Place::new();
    let times = (0..30)
        .map(|place| place * 100)
        .chain((0..60).map(|place| 1000 + place * 16));
    place.write_rows(
        "in.jsonl",
        times.map(|ms| json!({"time_ms": ms, "input_tokens": 20, "output_tokens": 4})),
    );
    place
}

#[test]
fn one_replica_that_passed_the_whole_trace_is_enough() {
    let sizing = sweep(&with_a_burst(), "in.jsonl", "--levels 1")["sizing"].take();
    assert_eq!(
        (&sizing["replicas"], &sizing["peak_rate"]),
        (&json!(1), &json!(70.0))
    );
}

#[test]
fn a_third_needs_three_replicas_whether_it_was_swept_sampled_or_slowed() {
    let place = with_a_burst();
    place.ok("convert in.jsonl --sample 0.334 --out third.parquet");
    for (trace, flags) in [
        ("in.jsonl", "--levels 0.334"),
        ("third.parquet", "--levels 1"),
        ("in.jsonl", "--over speed --levels 0.334"),
    ] {
        assert_eq!(
            sweep(&place, trace, flags)["sizing"]["replicas"],
            3,
            "{trace} {flags}"
        );
    }
}

#[test]
fn a_step_that_stopped_before_the_peak_has_not_borne_it() {
    assert_eq!(
        sweep(&with_a_burst(), "in.jsonl", "--levels 1 --duration 950ms")["sizing"]["replicas"],
        7
    );
}

#[test]
fn shares_multiply_and_different_ones_size_nothing() {
    let place = with_a_burst();
    place.small_trace(2000, "");
    place.ok("convert trace.parquet --sample 50% --out half.parquet");
    place.ok("convert half.parquet --sample 20% --out tenth.parquet");
    assert_eq!(place.summary("tenth.parquet")["manifest"]["sample"], 0.1);
    place.ok("convert in.jsonl --sample 50% --out some.parquet");
    for inputs in ["some.parquet in.jsonl", "in.jsonl some.parquet"] {
        place.ok(&format!("convert {inputs} --out both.parquet --force"));
        let result = sweep(&place, "both.parquet", "--levels 1");
        assert!(
            result["sizing"].is_null() && result["caveats"].to_string().contains("mixed_samples"),
            "{result}"
        );
    }
}

#[test]
fn a_share_with_too_few_requests_is_judged_together_with_other_shares() {
    let result = sweep(
        &with_a_burst(),
        "in.jsonl",
        "--levels 0.1 --slo 'ttft:p95<9s'",
    );
    assert_eq!(result["steps"][0]["runs"].as_array().unwrap().len(), 3);
    assert_eq!(result["sizing"]["replicas"], 10);
}

#[test]
fn a_step_that_stopped_before_the_long_replies_has_not_borne_them() {
    let place = Place::new();
    let output = |place| if (40..50).contains(&place) { 24 } else { 4 };
    let row =
        |place| json!({"time_ms": place * 100, "input_tokens": 20, "output_tokens": output(place)});
    place.write_rows("in.jsonl", (0..100).map(row));
    assert_eq!(
        sweep(&place, "in.jsonl", "--levels 1 --duration 2s")["sizing"]["replicas"],
        6
    );
}

#[test]
fn a_sample_keeps_its_share_in_csv_and_a_format_that_forgets_it_is_said_so() {
    let place = with_a_burst();
    place.ok("convert in.jsonl --sample 50% --out half.csv");
    assert_eq!(place.summary("half.csv")["manifest"]["sample"], 0.5);
    let warning = ["mooncake cannot hold", "50.0% of the traffic"];
    place
        .run("convert half.csv --format mooncake --out half.jsonl")
        .assert(0, &warning);
}

#[test]
fn a_made_up_trace_whose_clients_hang_up_has_no_unknown_outcomes() {
    let place = Place::new();
    place.ok("synth --requests 100 --rate 5 --cancel 20% --out made.parquet");
    let report = place.ok("report made.parquet --json -");
    assert!(
        report.contains("\"caveats\"") && !report.contains("unknown_outcomes"),
        "{report}"
    );
}
