use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::mock::*;
use crate::support::{ANY_LAG, Place, column, wait_until};

fn kinds(report: &Value) -> Vec<Value> {
    serde_json::from_value(column(report["caveats"].as_array().unwrap(), "kind")).unwrap()
}

#[test]
fn the_servers_counts_equal_ours_and_explain_a_queue() {
    let place = Place::new();
    place.ok(
        "synth --requests 60 --rate 40 --input-tokens 50 --output-tokens 3 --out trace.parquet",
    );
    let replay = |flags: &str, out: &str| {
        let sim = place.sim(flags);
        place
            .run(&format!(
                "replay trace.parquet --target {} --metrics-every 100ms --out {out} {ANY_LAG} \
                     --json -",
                sim.url
            ))
            .json()
    };
    let report = replay("--step 100ms", "baseline.parquet");
    let server = &report["runs"][0]["server"];
    for (what, count) in [
        ("requests", 60.0),
        ("prompt_tokens", 3000.0),
        ("output_tokens", 180.0),
    ] {
        assert_eq!(server[what], json!({"server": count, "client": count}));
    }
    assert!(!kinds(&report).contains(&json!("foreign_traffic")));
    replay("--step 100ms --slots 6", "run.parquet");
    let diff = place.run(&format!(
        "diff baseline.parquet run.parquet --html diff.html {ANY_LAG}"
    ));
    assert_eq!(diff.code, 1, "{diff:?}");
    assert!(place.read("diff.html").contains("as the server saw it"));
    assert!(
        place
            .read("diff.html")
            .contains("the server reports queue time"),
        "{diff:?}"
    );
}

#[test]
fn someone_elses_traffic_is_found_and_keeps_a_candidate_from_passing_on_it() {
    let place = Place::new();
    place.ok(
        "synth --requests 40 --rate 20 --input-tokens 50 --output-tokens 3 --out trace.parquet",
    );
    let sim = place.sim("--step 100ms");
    let other = place.spawn(
        "",
        &format!(
            "replay --target {} --rate 20 --output-tokens 3 --duration 60s",
            sim.url
        ),
    );
    wait_until("the other client is under way", || {
        let page = sim
            .connect()
            .exchange("GET /metrics HTTP/1.1\r\nhost: x\r\n\r\n")
            .text();
        page.lines()
            .filter_map(|line| line.strip_prefix("vllm:request_success_total "))
            .any(|count| count.len() > 1)
    });
    assert!(
        kinds(&place.replay("trace.parquet", &sim.url, "")).contains(&json!("foreign_traffic"))
    );
    drop(other);
    std::fs::rename(place.path("run.parquet"), place.path("shared.parquet")).unwrap();
    place.replay("trace.parquet", &place.sim("--step 100ms").url, "");
    place
        .run(&format!("diff shared.parquet run.parquet {ANY_LAG}"))
        .assert(3, &["the baseline is not a fair comparison"]);
}

#[test]
fn a_broken_page_is_a_note_gpus_are_read_and_no_key_goes_to_another_address() {
    let place = Place::new();
    let (sim, (gone, _port), pages) = (
        place.sim("--step 50ms"),
        refusing(),
        Arc::new(AtomicUsize::new(0)),
    );
    let (exporter, asked) = Upstream::serving(move |_, peer| match pages.fetch_add(1, SeqCst) {
        1 => drop(peer.send(reply(500, "oops"))),
        _ => drop(peer.send(reply(
            200,
            "DCGM_FI_DEV_GPU_UTIL{gpu=\"0\"} 80\nDCGM_FI_DEV_POWER_USAGE{gpu=\"0\"} 300\n",
        ))),
    });
    let flags = format!(
        "--metrics-url {gone} --dcgm-url {exporter} --metrics-every 20ms --header 'x-secret: 1'"
    );
    let ran = place.run_with(
        "export TAILGATE_API_KEY=key;",
        &format!(
            "replay --target {} --output-tokens 3 --json - {flags}",
            sim.url
        ),
    );
    let report: Value = serde_json::from_str(&ran.out).unwrap();
    let server = &report["runs"][0]["server"];
    assert!(
        (server["mean_gpu_use"].as_f64().unwrap() - 0.8).abs() < 1e-9
            && server["mean_gpu_power_watts"] == 300.0
    );
    let notes = report["caveats"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|caveat| caveat["kind"] == "telemetry");
    assert_eq!(
        notes.map(|caveat| &caveat["effect"]).collect::<Vec<_>>(),
        ["note", "note"]
    );
    for request in asked.try_iter() {
        assert_eq!(request.first_line, "GET /metrics HTTP/1.1");
        assert_eq!(
            (request.header("authorization"), request.header("x-secret")),
            (None, None)
        );
    }
}
