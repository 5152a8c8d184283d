//! Keys, names and cells go nowhere that the user has not sent them.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::fake::Fake;
use crate::support::{Place, column, repository};

#[test]
fn a_vendors_key_goes_to_no_other_host_unless_it_is_named() {
    let place = Place::new();
    place.small_trace(2, "");
    let server = Fake::start(|call| match call.request.header("authorization") {
        Some("Bearer zebra") => call.as_usual(),
        other => call.answer(
            if other.or(call.request.header("x-api-key")).is_none() {
                401
            } else {
                400
            },
            json!({}),
        ),
    });
    let line = format!(
        "replay trace.parquet --target {} --concurrency 1 --out run.parquet",
        server.url
    );
    for variable in ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"] {
        place
            .run_with(&format!("export {variable}=zebra;"), &line)
            .assert(3, &["HTTP 401", variable, "--api-key-env"]);
    }
    place.run_with(
        "export OPENAI_API_KEY=zebra;",
        &format!("{line} --api-key-env OPENAI_API_KEY"),
    );
    assert_eq!(server.load().len(), 2);
}

#[test]
fn a_logs_hashes_differ_at_each_reading_and_its_ids_do_not() {
    let place = Place::new();
    let log = format!("'{}'", repository("fixtures/logs/bedrock.jsonl").display());
    let [first, second] = [(); 2].map(|()| place.rows(&log));
    let hashes = |rows: &[Value]| -> HashSet<Value> {
        rows.iter()
            .flat_map(|row| row["prefix_hashes"].as_array().unwrap().clone())
            .collect()
    };
    assert!(!hashes(&first).is_empty() && hashes(&first).is_disjoint(&hashes(&second)));
    assert_eq!(column(&first, "id"), column(&second, "id"));
}

#[test]
fn a_sessions_name_is_stored_only_under_a_key() {
    let place = Place::new();
    place.write(
        "log.csv",
        "time_s,input_tokens,output_tokens,session_id\n0,9,9,4915112345678\n1,9,9,ann\n2,9,9,\
         4915112345678\n",
    );
    place.write("one", "1".repeat(64));
    place.write("other", "2".repeat(64));
    let sessions = ["", "--hash-key-file one", "--hash-key-file other"]
        .map(|key| column(&place.rows(&format!("log.csv {key}")), "session"));
    for found in &sessions {
        assert!(
            found[0] == found[2] && found[0] != found[1] && found[0] != 4_915_112_345_678u64,
            "{found}"
        );
    }
    assert!(sessions[1][0] != sessions[2][0] && sessions[1][1] != sessions[2][1]);
}

#[test]
fn the_refusal_of_a_file_without_a_header_quotes_none_of_it() {
    let place = Place::new();
    place.write(
        "log.csv",
        "2026-01-05T09:00:00Z,zebra,sk-zebra0123456789,120,40\n2026-01-05T09:00:01Z,zebra,\
         sk-zebra0123456789,99,12\n",
    );
    let ran = place.run("report log.csv");
    assert!(ran.code == 2 && !ran.err.contains("zebra"), "{ran:?}");
}

#[test]
fn a_secret_in_a_path_reaches_no_file_and_a_servers_log_is_its_owners() {
    let place = Place::new();
    place.small_trace(2, "");
    let behind_a_path = || {
        Fake::start(|call| {
            call.path = call.path.trim_start_matches("/zebra0123");
            call.as_usual();
        })
    };
    let (baseline, candidate) = (behind_a_path(), behind_a_path());
    let sides = format!(
        "--baseline {}/zebra0123/v1 --candidate {}/zebra0123/v1",
        baseline.url, candidate.url
    );
    let ran = place.run(&format!(
        "check trace.parquet {sides} --concurrency 1 --repeats 1 --out c"
    ));
    assert!(place.read("c/report.md").contains("/…") && !(ran.out + &ran.err).contains("zebra"));
    for name in place.list("c") {
        assert!(
            !String::from_utf8_lossy(&std::fs::read(place.path("c").join(&name)).unwrap())
                .contains("zebra"),
            "{name}"
        );
    }

    let closed = crate::mock::refusing();
    place.run(&format!(
        "check trace.parquet --baseline {} --baseline-start 'exit 1' --candidate {} --out d",
        closed.0, candidate.url
    ));
    assert_eq!(
        std::fs::metadata(place.path("d/baseline.log"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
}

#[test]
fn a_replica_in_service_gets_no_load_unless_that_is_accepted() {
    let place = Place::new();
    place.small_trace(4, "");
    let tokens = AtomicUsize::new(0);
    let server = Fake::start(move |call| match call.path {
        "/metrics" => {
            let page = format!(
                "vllm:num_requests_running 3\nvllm:generation_tokens_total {}\n",
                tokens.fetch_add(100, SeqCst)
            );
            call.send(crate::mock::reply(200, &page));
        }
        _ => call.as_usual(),
    });
    let other = Fake::plain();
    let commands = [
        format!("plan trace.parquet --target {} --out plan", server.url),
        format!("sweep trace.parquet --target {} --out sweep", server.url),
        format!(
            "check trace.parquet --baseline {} --candidate {} --out check",
            other.url, server.url
        ),
    ];
    for command in &commands {
        place
            .run(&format!("{command} --slo 'ttft:p95<1s'"))
            .assert(3, &["someone else's requests", "--accept foreign_traffic"]);
    }
    assert_eq!(server.load().len(), 0);
    place.run(&format!(
        "{} --force --repeats 1 --accept foreign_traffic",
        commands[2]
    ));
    assert!(server.load().len() >= 4);
}

#[test]
fn ids_that_were_rounded_to_floats_are_refused_with_the_remedy() {
    let place = Place::new();
    place.write(
        "t.csv",
        "arrival,input_tokens,output_tokens,reply_hash\n2026-01-05T09:00:00Z,9,9,1.\
         6204274601196636e+19\n",
    );
    place
        .run("report t.csv")
        .assert(2, &["reply_hash", "dtype_backend"]);
}
