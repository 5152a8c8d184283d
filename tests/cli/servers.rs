//! Servers that drop requests, hang, run on or die.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::fake::Fake;
use crate::support::{Place, column};

#[test]
fn dropped_requests_are_failures_but_for_one_that_may_have_been_a_race() {
    let place = Place::new();
    place.small_trace(40, "");
    // The pause lets a connection that has carried a stream be trusted, and so be used again.
    let server = Fake::start(|call| match call.number {
        1..=2 => {
            std::thread::sleep(std::time::Duration::from_millis(400));
            call.as_usual();
        }
        number if number > 0 && number % 5 == 0 => call.hang_up(),
        _ => call.as_usual(),
    });
    let ran = place.replay_serially(&server.url, "--slo 'errors<10%' --json -");
    ran.assert(1, &["had to be sent twice"]);
    let run = &ran.json()["runs"][0];
    assert_eq!(
        (&run["audit"]["resent"], &run["total"]["failures"]),
        (&json!(1), &json!({"connect_error": 7}))
    );
    assert_eq!(server.load().len(), 41);
}

/// From the load's request `number` on, it closes every connection unanswered.
fn dies_at(number: usize) -> Fake {
    let is_dead = AtomicBool::new(false);
    Fake::start(move |call| {
        is_dead.fetch_or(call.number == number, SeqCst);
        if is_dead.load(SeqCst) {
            call.hang_up()
        } else {
            call.as_usual()
        }
    })
}

#[test]
fn a_check_stops_when_a_server_dies_and_says_which_and_when() {
    let place = Place::new();
    place.small_trace(120, "");
    let (baseline, candidate) = (Fake::plain(), dies_at(8 + 20));
    let ran = place.run(&format!(
        "check trace.parquet --concurrency 1 --baseline {} --candidate {} --out out",
        baseline.url, candidate.url
    ));
    ran.assert(
        3,
        &[
            &format!("candidate: the server at {} went away", candidate.url),
            "after it had served 19 requests",
        ],
    );
    assert!(!ran.out.contains("max-in-flight") && !place.path("out/candidate-2.parquet").exists());
}

#[test]
fn a_sweep_whose_server_dies_has_no_capacity_even_behind_a_gateway() {
    let place = Place::new();
    let is_dead = AtomicBool::new(false);
    let gateway = Fake::start(move |call| {
        is_dead.fetch_or(call.number > 8 + 40, SeqCst);
        if is_dead.load(SeqCst) {
            call.answer(500, json!({}))
        } else {
            call.as_usual()
        }
    });
    let flags =
        "--over concurrency --requests 40 --slo 'e2e:p95<9s' --peak-rate 100 --out out --json -";
    let ran = place.run(&format!("sweep --target {} {flags}", gateway.url));
    ran.assert(3, &["concurrency 1: pass", "went away"]);
    let sweep = ran.json();
    assert_eq!(
        (
            &sweep["stop_reason"],
            &sweep["max_passing"],
            &sweep["sizing"]
        ),
        (&json!("server_gone"), &Value::Null, &Value::Null)
    );
}

#[test]
fn timeouts_in_a_row_stop_a_run() {
    let place = Place::new();
    place.small_trace(2000, "");
    let server = Fake::start(|call| {
        if call.number == 0 {
            call.as_usual();
        }
    });
    let ran = place.run(&format!(
        "replay trace.parquet --target {} --concurrency 30 --timeout 1s --out run.parquet",
        server.url
    ));
    ran.assert(3, &["error stop by timeouts"]);
}

#[test]
fn a_reply_that_never_ends_is_cut_as_a_failure() {
    let place = Place::new();
    place.small_trace(3, "");
    let server = Fake::start(|call| {
        if call.number == 2 {
            call.stream_for_ever()
        } else {
            call.as_usual()
        }
    });
    place
        .replay_serially(&server.url, "--timeout 20s")
        .assert(0, &["1 stream_error"]);
    let rows = place.rows("run.parquet");
    assert_eq!(
        column(&rows, "reason"),
        json!([null, "endless_reply", null])
    );
    assert!(rows[1]["output_tokens"].as_u64() < Some(10_000));
}

#[test]
fn a_diff_sees_bursts_as_a_replay_does_and_gives_no_itl_from_part_of_the_gaps() {
    let place = Place::new();
    place.small_trace(60, "");
    let buffering = Fake::start(|call| {
        std::thread::sleep(std::time::Duration::from_millis(25));
        call.as_usual();
    });
    place
        .replay_serially(&buffering.url, "--slo 'tpot:p50<8ms' --json -")
        .assert(3, &["bursty_delivery"]);
    std::fs::copy(place.path("run.parquet"), place.path("other.parquet")).unwrap();
    let ran = place.run("diff other.parquet run.parquet --json -");
    ran.assert(0, &["bursty_delivery"]);
    assert_eq!(
        ran.json()["runs"][0]["total"]["latency_ms"]["itl"],
        Value::Null
    );
}

#[test]
fn force_removes_what_an_earlier_check_left_and_nothing_else_and_only_after_the_preflight() {
    let (place, baseline, candidate) = (Place::new(), Fake::plain(), Fake::plain());
    place.small_trace(4, "");
    let check = |url: &str, flags: &str| {
        place.run(&format!(
            "check trace.parquet --concurrency 1 --baseline {} --candidate {url} --out out {flags}",
            baseline.url
        ))
    };
    let files = || BTreeSet::from_iter(place.list("out"));
    check(&candidate.url, "--repeats 2");
    place.write("out/notes.md", "mine");
    let before = files();

    check(&crate::mock::refusing().0, "--force").assert(3, &["cannot reach"]);
    for command in ["sweep", "plan"] {
        let line = format!(
            "{command} trace.parquet --target {} --slo 'e2e:p50<9s' --out out --force",
            baseline.url
        );
        place
            .run(&line)
            .assert(2, &["it holds the results of `tailgate check`"]);
    }
    assert_eq!(files(), before);

    check(&candidate.url, "--repeats 1 --force");
    assert_eq!(
        Vec::from_iter(before.difference(&files())),
        ["baseline-2.parquet", "candidate-2.parquet"]
    );
}

#[test]
fn a_run_that_the_disk_cannot_take_is_still_shown_and_leaves_no_draft() {
    let (place, server) = (Place::new(), Fake::plain());
    place.small_trace(100, "");
    let line = format!(
        "replay trace.parquet --target {} --concurrency 1 --out run.parquet",
        server.url
    );
    place
        .run_with("ulimit -f 4; export TMPDIR=.;", &line)
        .assert(
            3,
            &[
                " sent",
                "cannot write run.parquet: File too large",
                "TMPDIR",
            ],
        );
    let mut files = place.list(".");
    files.sort();
    assert_eq!(files, [".run.journal", "trace.parquet"]);
}

#[test]
fn a_hangup_stores_the_run_unless_nohup_said_to_go_on() {
    // Tests that run under nohup would pass the ignored signal on. A handled one is reset in a
    // child.
    signal_hook::flag::register(signal_hook::consts::SIGHUP, std::sync::Arc::default()).unwrap();
    for (before, code, ended) in [("", 3, "interrupted"), ("trap '' HUP;", 0, "finished")] {
        let place = Place::new();
        place.small_trace(3, "");
        let (reached, arrived) = std::sync::mpsc::channel();
        let server = Fake::start(move |call| {
            if call.number == 2 {
                reached.send(()).unwrap();
                std::thread::sleep(std::time::Duration::from_secs(2));
            }
            call.as_usual();
        });
        let replay = place.spawn(
            before,
            &format!(
                "replay trace.parquet --target {} --concurrency 1 --out run.parquet",
                server.url
            ),
        );
        arrived.recv_timeout(crate::support::TIMEOUT).unwrap();
        replay.signal("HUP");
        assert_eq!(replay.finish().0, Some(code));
        assert_eq!(
            place.summary("run.parquet")["manifest"]["replay"]["ended"],
            ended
        );
    }
}
