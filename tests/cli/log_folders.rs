//! Folders and logs as a running system leaves them, and files that try to exhaust memory.

use serde_json::{Value, json};

use crate::support::Place;

fn call(number: u32, content: Value) -> Value {
    json!({"id": format!("c{number}"), "call_type": "acompletion", "startTime": 1_767_603_600 + number, "endTime": 1_767_603_601 + number,
        "status": "success", "prompt_tokens": 30, "completion_tokens": 8, "messages": content})
}

fn log(numbers: std::ops::Range<u32>) -> String {
    let line = |number| {
        format!(
            "{}\n",
            call(number, json!([{"role": "user", "content": "Hello"}]))
        )
    };
    numbers.map(line).collect()
}

fn folder_with(files: &[(&str, &str)]) -> Place {
    let place = Place::new();
    for (name, content) in files {
        let path = place.path("logs").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    place
}

#[test]
fn noise_and_tears_are_passed_over_and_counted() {
    let (place, whole) = (Place::new(), log(0..50));
    let torn = &whole[..whole.find("}]").unwrap() + 1];
    let json_noise = "{\"level\": \"info\"}\n".repeat(30_000);
    for (text, phrase) in [
        ("INFO: starting\n".repeat(200) + &whole, "not JSON (200)"),
        (
            "INFO: starting\n".repeat(30_000) + &whole,
            "not JSON (30,000)",
        ),
        (json_noise + &whole, "another kind (30,000)"),
        (format!("{whole}{torn}"), "still being written"),
        (format!("{torn}\n{whole}"), "1 bad row: line 1"),
        (
            format!("{}{torn}{}", log(0..20), log(20..50)),
            "1 bad row: line 21",
        ),
        (
            format!(
                "{}{whole}",
                &whole[torn.len()..]
                    .lines()
                    .next()
                    .map(|end| format!("{end}\n"))
                    .unwrap()
            ),
            "not JSON (1)",
        ),
        ("\0".repeat(300_000) + &whole, "NUL bytes"),
    ] {
        place.write("log", text);
        place.run("report log").assert(0, &["50 requests", phrase]);
    }
}

#[test]
fn a_folder_is_read_whole_whatever_its_files_are_called() {
    let table = "time,input,output\n2026-01-05T09:00:00Z,9,9\n";
    let place = folder_with(&[
        ("litellm.log-20260101", &log(0..30)),
        ("litellm.log", &log(25..40)),
        ("pod-b/0", &log(40..50)),
        ("pod-c/table.csv", table),
        ("pod-c/copy.csv", table),
    ]);
    assert_eq!(place.rows("logs").len(), 51);
    for (name, numbers) in [("logs/x.parquet", 50..60), ("logs/pod-b/x.parquet", 60..70)] {
        place.write("more", log(numbers));
        place.ok(&format!("convert more --out {name}"));
    }
    place.ok("convert logs/pod-b/0 --out logs/converted.parquet");
    assert_eq!(place.rows("logs").len(), 71);
}

#[test]
fn each_file_that_is_passed_over_is_named_and_narrows_the_answer() {
    let whole = log(0..50);
    let place = folder_with(&[
        ("l.jsonl.1", &whole),
        ("l.jsonl", &whole[..100]),
        ("settings.json", "{broken"),
    ]);
    std::os::unix::fs::symlink("gone", place.path("logs/current.log")).unwrap();
    let line = "report logs --slo 'e2e:p50<9s'";
    let phrases = [
        "l.jsonl, settings.json",
        "current.log, pipe.log",
        "without some files of the folder",
    ];
    place
        .run_with("mkfifo logs/pipe.log;", line)
        .assert(0, &phrases);
    place.write(
        "logs/other.csv",
        format!(
            "when,my_prompt_tokens,my_output_tokens\n{}",
            "17,90,90\n".repeat(9)
        ),
    );
    place.run(line).assert(3, &["other.csv", "9 requests"]);
}

#[test]
fn the_results_in_a_folder_of_logs_are_no_traffic() {
    let place = folder_with(&[("log", &log(0..5))]);
    let run = crate::support::repository("fixtures/v1/run.parquet");
    std::fs::copy(run, place.path("logs/run.parquet")).unwrap();
    place
        .run("report logs")
        .assert(0, &["5 requests", "own results: run.parquet"]);
}

#[test]
fn a_prompt_that_quotes_litellms_mark_keeps_its_length() {
    let place = Place::new();
    let quote = "why ... (litellm_truncated skipped 3000000 chars) ... ?";
    place.write_rows(
        "log",
        [call(0, json!([{"role": "user", "content": quote}]))],
    );
    assert_eq!(place.rows("log")[0]["part_bytes"], json!([quote.len()]));
}

#[cfg(target_os = "linux")]
#[test]
fn a_line_of_millions_of_values_is_read_or_refused_under_a_cap() {
    let place = Place::new();
    for (item, code, phrase) in [("0,", 0, "2 requests"), ("{},", 2, "five times its size")] {
        let line = call(1, json!("LIST"))
            .to_string()
            .replace("\"LIST\"", &format!("[{}0]", item.repeat(3_000_000)));
        place.write("log", log(0..1) + &line);
        let limits = "ulimit -d 300000; export RAYON_NUM_THREADS=2;";
        place.run_with(limits, "report log").assert(code, &[phrase]);
    }
}

#[test]
fn records_are_found_however_a_logger_has_dressed_them() {
    let place = Place::new();
    let indented = |number| format!("{:#}", call(number, json!([])));
    let plain = |number| call(number, json!([])).to_string();
    for text in [
        format!("{}\nINFO {}\n", indented(0), indented(1)),
        format!(
            "{}\n{{app.py:12}} {}\u{1b}[0m\n{{'a': 1}}\n",
            plain(0),
            plain(1)
        ),
        format!("{}\n[{}]\n", plain(0), plain(1)),
        format!("{}\n{}\n{}\n", indented(0), &indented(7)[..90], indented(1)),
        format!(
            "{}\n{}INFO: starting\n{}\n",
            plain(0),
            &plain(7)[..60],
            plain(1)
        ),
    ] {
        place.write("log", &text);
        assert_eq!(place.rows("log").len(), 2, "{text}");
    }
}

#[test]
fn a_link_to_a_folder_is_followed_once() {
    let place = folder_with(&[("log", &log(0..5)), ("../elsewhere/log", &log(5..9))]);
    for (target, name) in [("../elsewhere", "logs/pod-b"), (".", "logs/again")] {
        std::os::unix::fs::symlink(target, place.path(name)).unwrap();
    }
    assert_eq!(place.rows("logs").len(), 9);
}
