//! `watch` on logs and folders that grow.

use std::io::Write;

use serde_json::{Value, json};

use crate::live::{CANARY, Replica, STABLE, bare_failure};
use crate::mock::{CHAT, Upstream, chat};
use crate::support::{Place, Process, wait_until};

const SLOWER: Replica = Replica {
    decode: 1.3,
    ..CANARY
};

fn append(place: &Place, name: &str, text: &str) {
    let mut options = std::fs::OpenOptions::new();
    let mut file = options
        .append(true)
        .create(true)
        .open(place.path(name))
        .unwrap();
    file.write_all(text.as_bytes()).unwrap();
}

fn lines(replica: Replica, numbers: std::ops::Range<u64>) -> String {
    numbers
        .map(|number| format!("{}\n", replica.row(number)))
        .collect()
}

fn watch(place: &Place, flags: &str) -> Process {
    let mut watch = place.spawn("", &format!("watch --listen 0 {flags}"));
    watch.admin = watch.wait_for("listening on ");
    assert!(watch.admin.starts_with("http://127.0.0.1:"));
    watch
}

fn state(watch: &Process) -> Value {
    serde_json::from_str(&watch.ask_admin("GET /state").1).unwrap()
}

#[track_caller]
fn await_requests(watch: &Process, baseline: u64, candidate: u64) {
    let wanted = json!({"baseline": baseline, "candidate": candidate});
    wait_until(&wanted.to_string(), || state(watch)["requests"] == wanted);
}

#[test]
fn it_ends_by_itself_with_a_pass_or_a_failure_and_with_no_verdict_at_its_limit() {
    for (candidate, requests, limit, code) in [
        (CANARY, 800, "1h", 0),
        (SLOWER, 800, "1h", 1),
        (CANARY, 30, "1s", 3),
    ] {
        let place = Place::new();
        place.write_rows(
            "log.jsonl",
            STABLE.log(requests).chain(candidate.log(requests)),
        );
        let sides = "--baseline log.jsonl --candidate log.jsonl --candidate-where replica=canary";
        let ran = place.run(&format!("watch {sides} --for {limit} --json -"));
        assert_eq!(ran.code, code, "{ran:?}");
        assert!(ran.json()["cells"].is_array());
    }
}

const ONE_LOG: &str =
    "watch --baseline log.jsonl --candidate log.jsonl --candidate-where replica=canary --for 1s";

#[test]
fn a_burst_of_equal_failures_counts_in_full() {
    let place = Place::new();
    let bursts = (1..8).flat_map(|burst| vec![bare_failure(&CANARY.row(100 * burst), 500); 10]);
    let log = STABLE.log(800).chain(CANARY.log(800)).chain(bursts);
    place.write_rows("log.jsonl", log);
    place.run(ONE_LOG).assert(1, &["error rate"]);
}

#[test]
fn a_canary_that_has_gone_silent_does_not_pass() {
    let place = Place::new();
    place.write_rows("log.jsonl", STABLE.log(1200).chain(CANARY.log(800)));
    (place.run(ONE_LOG)).assert(3, &["no request of the candidate has ended"]);
}

#[test]
fn it_waits_out_a_cold_cache_and_the_time_that_it_is_given() {
    let place = Place::new();
    let cold = Replica {
        prefill: 3.0,
        ..CANARY
    };
    place.write_rows("log.jsonl", STABLE.log(200).chain(cold.log(200)));
    place.run(ONE_LOG).assert(1, &["Too early to tell after"]);
    place.write_rows("log.jsonl", STABLE.log(800).chain(CANARY.log(800)));
    (place.run(&format!("{ONE_LOG} --at-least 10m"))).assert(0, &["Too early to tell after"]);
}

#[test]
fn every_kind_of_rotation_loses_no_request_and_counts_none_twice() {
    let place = Place::new();
    std::fs::create_dir(place.path("stable")).unwrap();
    let watch = watch(
        &place,
        "--baseline stable --candidate canary.log --linger 1h",
    );
    assert_eq!(state(&watch)["verdict"], "inconclusive");
    let rename = |from, to| std::fs::rename(place.path(from), place.path(to)).unwrap();

    // Half a line waits for its end.
    let first = lines(SLOWER, 0..6);
    let (early, late) = first.split_at(first.len() - 20);
    append(&place, "canary.log", early);
    append(&place, "stable/log", &lines(STABLE, 0..5));
    await_requests(&watch, 5, 5);

    // The writer goes on with a file after its rename.
    rename("canary.log", "canary.log.1");
    append(&place, "canary.log.1", late);
    append(&place, "canary.log", &lines(SLOWER, 6..10));
    rename("stable/log", "stable/log.1");
    append(&place, "stable/log", &lines(STABLE, 5..8));
    await_requests(&watch, 8, 10);

    // One file is copied and emptied, and another is compressed.
    place.write("canary.log", lines(SLOWER, 10..15));
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(lines(STABLE, 0..9).as_bytes()).unwrap();
    place.write("stable/log.1.gz", packed.finish().unwrap());
    await_requests(&watch, 9, 15);
    assert_eq!(
        ["/passed", "/failed"].map(|path| watch.ask_admin(&format!("POST {path}")).0),
        [409; 2]
    );

    append(&place, "stable/log", &lines(STABLE, 9..900));
    append(&place, "canary.log", &lines(SLOWER, 15..900));
    wait_until("a verdict", || state(&watch)["verdict"] == "fail");
    assert_eq!(
        ["/passed", "/failed"].map(|path| watch.ask_admin(&format!("POST {path}")).0),
        [409, 200]
    );
    watch.wait_for_metric("watch_verdict{verdict=\"fail\"} 1.0");
    watch.signal("TERM");
    assert_eq!(watch.finish().0, Some(1));
}

#[test]
fn a_csv_keeps_its_header_and_a_bad_row_is_named_by_its_true_line() {
    let place = Place::new();
    let row = |second| format!("2026-01-05T10:00:{second:02}Z;100;10;{}\n", 500 + second);
    place.write(
        "a.csv",
        format!("time;input_tokens;output_tokens;e2e_ms\n{}", row(0)),
    );
    place.write("b.csv", place.read("a.csv"));
    let watch = watch(&place, "--baseline a.csv --candidate b.csv");
    await_requests(&watch, 1, 1);
    append(&place, "b.csv", &(row(1) + &row(2)));
    await_requests(&watch, 1, 3);
    append(&place, "b.csv", "2026-01-05T10:00:03Z;many;10;500\n");
    let (code, log) = watch.finish();
    assert!(code == Some(2) && log.contains("b.csv: line 5"), "{log}");
}

#[test]
fn a_recorders_rows_count_once_in_its_journal_and_its_parquet() {
    let place = Place::new();
    let recorder = place.recorder(&Upstream::streaming(), "--replica canary-1");
    place.write_rows("old.jsonl", STABLE.log(3));
    let sides = "--baseline old.jsonl --candidate trace --candidate-where 'replica=canary-*'";
    let watch = watch(&place, sides);
    for sent in 1..=2 {
        recorder.connect().exchange(chat("", CHAT));
        await_requests(&watch, 3, sent);
    }
    recorder.stop();
    append(&place, "old.jsonl", &lines(STABLE, 3..4));
    await_requests(&watch, 4, 2);
}

#[test]
fn a_missed_slo_ends_it_only_once_chance_is_no_explanation() {
    let place = Place::new();
    place.write_rows("old.jsonl", STABLE.log(800));
    place.write_rows("new.jsonl", CANARY.log(800));
    let sides = "--baseline old.jsonl --candidate new.jsonl";
    place
        .run(&format!("watch {sides} --slo 'ttft:p95<100ms'"))
        .assert(1, &["misses"]);
    let barely = place.run(&format!("watch {sides} --slo 'ttft:p95<230ms' --for 1s"));
    barely.assert(
        1,
        &["Not certain after 800 and 800 requests: support misses"],
    );
}

#[test]
fn what_cannot_be_followed_is_refused() {
    let place = Place::new();
    place.write("notes.txt", "some\nwords\n");
    for (flags, code, phrase) in [
        ("--baseline a --candidate a", 2, "--candidate-where"),
        ("--baseline - --candidate a", 2, "only a file or a folder"),
        ("--baseline no/such --candidate a", 2, "no/such"),
        (
            "--baseline notes.txt --candidate a --for 1s",
            2,
            "notes.txt",
        ),
        ("--baseline a --candidate b --for 1s", 3, "had 0 requests"),
    ] {
        place.run(&format!("watch {flags}")).assert(code, &[phrase]);
    }
}
