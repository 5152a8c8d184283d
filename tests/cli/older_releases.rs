//! What each release stored opens whole, and runs that it sent or timed differently get no verdict.

use serde_json::json;

use crate::fake::Fake;
use crate::support::{Place, repository};

fn with_fixtures() -> Place {
    let place = Place::new();
    for release in ["v1", "v0.1.0", "v0.2.0"] {
        std::os::unix::fs::symlink(repository("fixtures").join(release), place.path(release))
            .unwrap();
    }
    place
}

#[test]
fn every_kind_of_file_that_version_0_1_0_wrote_opens_whole() {
    let place = with_fixtures();
    let tables = [
        "recording",
        "unsealed",
        "trace.parquet",
        "sample.parquet",
        "legacy-run.parquet",
        "run.csv",
        "sweep/run-01-load-1.parquet",
    ];
    assert_eq!(
        json!(tables.map(|name| place.rows(&format!("v0.1.0/{name}")).len())),
        json!([3, 3, 30, 14, 30, 3, 30])
    );
    assert_eq!(
        place.summary("v0.1.0/sample.parquet")["manifest"]["sample"],
        place.rows("v0.1.0/sample.parquet")[0]["sample_share"]
    );
    let trend = place.run("trend v0.1.0/check --json -").json();
    assert!(
        !trend["checks"][0]["cells"].as_array().unwrap().is_empty()
            && !trend.to_string().contains("older_release")
    );
    for result in ["sweep", "plan"] {
        place
            .run(&format!("compare v0.1.0/{result}"))
            .assert(0, &["per 1,000 requests at full load"]);
    }
    place
        .run("predict v0.1.0/trace.parquet --server v0.1.0/plan/model.json")
        .assert(0, &["PREDICTION"]);
}

#[test]
fn a_run_that_was_sent_differently_gets_no_verdict_before_anything_is_sent() {
    let (place, server) = (with_fixtures(), Fake::plain());
    place
        .run("diff v0.1.0/legacy-run.parquet v0.1.0/check/candidate-1.parquet")
        .assert(3, &["older release", "Replay the baseline again"]);
    for (trace, run) in [
        ("v0.1.0/trace.parquet", "v0.1.0/legacy-run.parquet"),
        ("v1/half-load/trace.parquet", "v1/half-load/run.parquet"),
    ] {
        place
            .run(&format!(
                "check {trace} --baseline {run} --candidate {} --out c",
                server.url
            ))
            .assert(3, &["no verdict", "older release"]);
    }
    assert!(server.load().is_empty());
}

#[test]
fn a_sweep_that_kept_conversations_on_one_replica_is_not_priced_against_a_plan() {
    with_fixtures()
        .run("compare v0.1.0/sweep v0.1.0/plan")
        .assert(3, &["other assumptions about the router"]);
}

#[test]
fn the_mirrors_that_version_0_2_0_wrote_are_still_paired() {
    let line = "diff v0.2.0/mirrors/baseline v0.2.0/mirrors/candidate --json -";
    let report = with_fixtures().run(line).json();
    assert_eq!(report["runs"][1]["rows"], 3);
    assert!(report["traffic"].is_null() && report.to_string().contains("not_mirrored"));
}

#[test]
fn the_plans_and_models_of_version_0_2_0_open() {
    let place = with_fixtures();
    (place.run("compare v0.2.0/plan")).assert(0, &["4.00 an hour"]);
    for model in ["plan/model.json", "model-2.json"] {
        let line = format!("predict v0.1.0/trace.parquet --server v0.2.0/{model} --json -");
        assert!(place.run(&line).json()["predictions"][0]["ms"].is_number());
    }
}
