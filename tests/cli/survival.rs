//! Runs that are killed, disks that fill, and files that are damaged or of a later release.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::fake::Fake;
use crate::mock::Upstream;
use crate::support::{Place, column, repository, wait_until};

/// A server that never answers the request of the load whose number `hangs_at` holds.
fn hanging(at: usize) -> (Fake, Arc<AtomicUsize>) {
    let hangs_at = Arc::new(AtomicUsize::new(at));
    let shared = hangs_at.clone();
    let fake = Fake::start(move |call| {
        if call.number == 0
            || shared
                .compare_exchange(call.number, 0, SeqCst, SeqCst)
                .is_err()
        {
            call.as_usual();
        }
    });
    (fake, hangs_at)
}

/// Kills a command when it is stuck on the hanging request, and `journal` holds `rows`.
fn kill(place: &Place, line: &str, hangs_at: &AtomicUsize, journal: &str, rows: usize) {
    let process = place.spawn("", line);
    let lines = || {
        std::fs::read_to_string(place.path(journal))
            .unwrap_or_default()
            .matches('\n')
            .count()
    };
    wait_until("the rows are in the journal", || {
        hangs_at.load(SeqCst) == 0 && lines() == 1 + rows
    });
    process.signal("KILL");
    process.finish();
}

fn visible(place: &Place, folder: &str) -> Vec<String> {
    let mut names: Vec<String> = place
        .list(folder)
        .into_iter()
        .filter(|name| name != ".settings.json")
        .collect();
    names.sort();
    names
}

#[test]
fn a_killed_replay_is_read_by_its_name_is_called_incomplete_and_is_not_the_run_that_it_replaced() {
    let place = Place::new();
    place.small_trace(40, "");
    let (server, hangs_at) = hanging(40 + 31);
    let line = format!(
        "replay trace.parquet --target {} --concurrency 1 --out run.parquet --html run.html",
        server.url
    );
    place.run(&line);
    kill(
        &place,
        &format!("{line} --force"),
        &hangs_at,
        ".run.journal",
        30,
    );
    assert_eq!(visible(&place, "."), [".run.journal", "trace.parquet"]);

    place
        .run("report run.parquet")
        .assert(0, &["incomplete", "30 of 40"]);
    place
        .run("report run.parquet --slo 'e2e:p50<1m'")
        .assert(3, &["incomplete"]);
    place
        .run("diff run.parquet run.parquet")
        .assert(3, &["incomplete"]);
    assert_eq!(
        column(&place.rows("run.parquet")[..30], "id"),
        column(&place.rows("trace.parquet")[..30], "id")
    );
    place.ok("convert run.parquet --out saved.parquet");
    place
        .run("report saved.parquet --slo 'e2e:p50<1m'")
        .assert(3, &["incomplete"]);

    place
        .run("convert run.parquet --out saved.csv")
        .assert(0, &["this run is incomplete"]);
    place
        .run("report saved.csv --slo 'e2e:p50<1m'")
        .assert(3, &["interrupted"]);
    place.write(
        ".run.journal",
        place.read(".run.journal").replacen('{', "?", 1),
    );
    place
        .run("report run.parquet")
        .assert(2, &[".run.journal", "first line", "damaged"]);

    place
        .run(&line)
        .assert(2, &["an unfinished run has this name", "--force"]);
    place.run(&format!("{line} --force"));
    assert_eq!(
        visible(&place, "."),
        [
            "run.html",
            "run.parquet",
            "saved.csv",
            "saved.parquet",
            "trace.parquet"
        ]
    );
}

#[test]
fn a_full_disk_stops_the_run_and_what_was_written_is_read() {
    let place = Place::new();
    place.small_trace(3000, "");
    let sim = place.sim("--step 1ms");
    let line = format!(
        "replay trace.parquet --target {} --rate 20 --out run.parquet",
        sim.url
    );
    place
        .run_with("ulimit -f 24;", &line)
        .assert(3, &["disk", "cannot write run.parquet"]);
    place
        .run("report run.parquet")
        .assert(0, &["incomplete", "of 3,000"]);
}

#[test]
fn a_killed_check_is_resumed_without_its_finished_runs_and_only_with_the_same_trace_servers_and_flags()
 {
    let place = Place::new();
    place.small_trace(10, "");
    // The warm-up has eight requests.
    let (baseline, hangs_at) = hanging(8 + 10 + 4);
    let candidate = Fake::plain();
    let line = format!(
        "check trace.parquet --baseline {} --candidate {} --concurrency 1 --repeats 2 --header \
         'x-key: zebra' --out c",
        baseline.url, candidate.url
    );
    kill(&place, &line, &hangs_at, "c/.baseline-2.journal", 3);
    assert!(!place.read("c/.settings.json").contains("zebra"));
    let files = visible(&place, "c");
    assert_eq!(
        files,
        [
            ".baseline-2.journal",
            "baseline-1.parquet",
            "candidate-1.parquet",
            "candidate-2.parquet"
        ]
    );

    place.run(&line).assert(2, &["--resume"]);
    place.ok("synth --requests 10 --rate 100 --out other.parquet");
    let others = [
        (
            line.replace("--concurrency 1", "--concurrency 2"),
            "made with --concurrency 1, and this command has --concurrency 2",
        ),
        (format!("{line} --limit 5"), "the default of --limit"),
        (
            line.replace(&candidate.url, &Fake::plain().url),
            "--candidate",
        ),
        (line.replace("zebra", "horse"), "--header"),
        (
            line.replace("trace.parquet", "other.parquet"),
            "the trace differs",
        ),
    ];
    for (other, difference) in others {
        place
            .run(&format!("{other} --resume"))
            .assert(2, &["cannot be resumed", difference]);
    }
    assert_eq!(visible(&place, "c"), files);

    let _ = [baseline.load(), candidate.load()];
    let report = place
        .run(&format!("{line} --resume --on-overflow stop --json -"))
        .json();
    assert_eq!(
        column(report["runs"].as_array().unwrap(), "rows"),
        json!([10, 10, 10, 10])
    );
    assert_eq!([baseline.load().len(), candidate.load().len()], [8 + 10, 8]);
    assert!(!place.path("c/.baseline-2.journal").exists());
}

#[test]
fn a_server_that_was_changed_behind_the_same_url_is_refused() {
    let place = Place::new();
    place.small_trace(4, "");
    let is_changed = Arc::new(AtomicUsize::new(0));
    let shared = is_changed.clone();
    let server = Fake::start(move |call| match call.path {
        "/v1/models" if shared.load(SeqCst) > 0 => {
            call.answer(200, json!({"data": [{"id": "another"}]}))
        }
        _ => call.as_usual(),
    });
    let line = format!(
        "check trace.parquet --baseline {0} --candidate {0} --candidate-header 'x-side: new' \
         --repeats 1 --out c --resume",
        server.url
    );
    place.run(&line);
    is_changed.store(1, SeqCst);
    place.run(&line).assert(
        2,
        &["baseline-1.parquet ran on", "the server is now", "another"],
    );
    assert!(place.path("c/report.json").exists());
}

#[test]
fn a_second_command_is_kept_out_of_a_folder_in_use() {
    let place = Place::new();
    place.small_trace(4, "");
    let (server, hangs_at) = hanging(1);
    let line = format!(
        "check trace.parquet --baseline {0} --candidate {0} --candidate-header 'x-side: new' \
         --out c",
        server.url
    );
    let first = place.spawn("", &line);
    wait_until("the warm-up has begun", || hangs_at.load(SeqCst) == 0);
    for flag in ["", "--force", "--resume"] {
        place
            .run(&format!("{line} {flag}"))
            .assert(2, &["another command is writing to it"]);
    }
    first.signal("KILL");
    first.finish();
}

#[test]
fn a_killed_sweep_is_resumed_and_force_leaves_no_journal() {
    let place = Place::new();
    let (server, hangs_at) = hanging(8 + 40 + 3);
    let line = format!(
        "sweep --target {} --over concurrency --levels 1,2 --requests 40 --slo 'e2e:p50<1m' --out \
         s",
        server.url
    );
    kill(
        &place,
        &line,
        &hangs_at,
        "s/.run-02-concurrency-2.journal",
        39,
    );
    place.write("s/.run-07-concurrency-9.journal", "");
    place.write("s/.tailgate-draft", "");
    let first = std::fs::read(place.path("s/run-01-concurrency-1.parquet")).unwrap();
    let sweep: Value = place.run(&format!("{line} --resume --json -")).json();
    assert_eq!(
        column(sweep["steps"].as_array().unwrap(), "level"),
        json!([1.0, 2.0])
    );
    assert_eq!(
        std::fs::read(place.path("s/run-01-concurrency-1.parquet")).unwrap(),
        first
    );

    place.run(&format!("{} --force", line.replace("1,2", "3")));
    assert_eq!(
        visible(&place, "s"),
        [
            "run-01-concurrency-3.parquet",
            "sweep.csv",
            "sweep.html",
            "sweep.json",
            "sweep.md"
        ]
    );
}

#[test]
fn a_folder_that_does_not_say_how_it_was_made_is_not_resumed() {
    let place = Place::new();
    place.small_trace(4, "");
    std::fs::create_dir(place.path("c")).unwrap();
    std::fs::copy(
        repository("fixtures/v1/run.parquet"),
        place.path("c/baseline-1.parquet"),
    )
    .unwrap();
    let line = format!(
        "check trace.parquet --baseline {0} --candidate {0} --candidate-header 'x-side: new' \
         --out c --resume",
        Fake::plain().url
    );
    place
        .run(&line)
        .assert(2, &["cannot be resumed", ".settings.json"]);
    assert_eq!(place.list("c"), ["baseline-1.parquet"]);
}

#[test]
fn a_recorder_keeps_the_journals_that_it_cannot_read_whole() {
    let place = Place::new();
    std::fs::create_dir(place.path("trace")).unwrap();
    let row = r#"{"id":1,"arrival":1767225600000000,"class":"chat","api":"chat","input_tokens":5}"#;
    let journals = [
        format!("{{\"format_version\":2}}\n{row}\n"),
        format!(
            "{{}}\n{row}\n{}\n",
            row.replace("\"api\":\"chat\"", "\"api\":\"speech\"")
        ),
        format!("{{}}\n{}\n", row.replace("\"id\"", "\"mood\":3,\"id\"")),
        format!("{{}}\n{row}\n"),
    ];
    let name = |number: usize| format!("trace/.trace-20260101T000000Z-00000000000{number}.journal");
    journals
        .iter()
        .enumerate()
        .for_each(|(number, journal)| place.write(&name(number), journal));
    let recorder = place.recorder(&Upstream::streaming(), "");
    wait_until("the one that is understood is sealed", || {
        !place.path(&name(3)).exists()
    });
    recorder.stop();
    assert_eq!(
        [0, 1, 2].map(|number| place.read(&name(number))),
        journals[..3]
    );
    place.run("report trace").assert(
        2,
        &["000000000000.journal", "format version `2`", "Upgrade"],
    );
    place
        .run(&format!("report {}", name(1)))
        .assert(0, &["1 row that only a later release"]);
}

#[test]
fn a_damaged_table_is_refused_by_name() {
    let place = Place::new();
    place.small_trace(500, "");
    let mut file = std::fs::read(place.path("trace.parquet")).unwrap();
    file[2000] ^= 4;
    place.write("trace.parquet", file);
    for line in [
        "report trace.parquet",
        "convert trace.parquet --out out.csv",
        "replay trace.parquet --dry-run",
    ] {
        place.run(line).assert(2, &["trace.parquet", "damaged"]);
    }
}

#[test]
fn a_table_too_large_for_memory_is_sorted_on_disk_and_a_disk_that_fails_is_named() {
    let place = Place::new();
    let row = |number: u64| {
        format!(
            "{},{},9\n",
            1_700_000_000 + number * 7919 % 200_000,
            1 + number % 50
        )
    };
    place.write(
        "in.csv",
        format!(
            "timestamp,input_tokens,output_tokens\n{}",
            (0..200_000).map(row).collect::<String>()
        ),
    );
    let converted = place.ok("convert in.csv --format mooncake-seconds --out -");
    let times = converted.lines().map(|line| {
        serde_json::from_str::<Value>(line).unwrap()["timestamp"]
            .as_f64()
            .unwrap()
    });
    assert!(times.eq((0..200_000).map(f64::from)));
    place
        .run_with("ulimit -f 1000;", "report in.csv")
        .assert(3, &["cannot keep a large table in", "TMPDIR"]);
    // As under a read-only root.
    assert_eq!(
        place
            .run_with("export TMPDIR=missing;", "report in.csv")
            .out,
        place.ok("report in.csv")
    );
}
