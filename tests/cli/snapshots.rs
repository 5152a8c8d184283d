//! What users and their programs read, held to the letter. `INSTA_UPDATE=always cargo test
//! snapshots` takes a change that is meant.

use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::support::{Place, repository};

const COMMANDS: &str = "demo record replay report diff check trend sweep compare plan fit predict \
                        synth convert sim completions man";
const SLOS: &str =
    "--slo 'ttft:p95<400ms' --slo 'itl:p99<80ms' --slo 'errors<5%' --slo 'throughput>5'";

/// Scatters whole numbers from 0 to 999 without a pattern that a test would mind.
fn scatter(id: u64, salt: u64) -> u64 {
    ((id + 1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(salt as u32 * 7)
        .wrapping_mul(salt * 2 + 1)
        >> 33)
        % 1000
}

/// A request of a run that has a little of everything: a warm-up, failures, skips, waits and shared
/// prefixes.
fn request(id: u64, side: u64, slow_class: &str) -> Value {
    let class = ["chat", "chat", "rag"][id as usize % 3];
    let input = 128 + scatter(id, 1);
    let ttft = (40_000 + 100 * input + 20 * scatter(id, 3 + side))
        * if class == slow_class { 2 } else { 1 };
    let gaps: Vec<u64> = (0..4 + id % 5)
        .map(|gap| 20_000 + 9 * scatter(id * 9 + gap, 5 + side))
        .collect();
    let wait = if id % 11 == 3 {
        150_000 + 1000 * side
    } else {
        0
    };
    let arrival =
        jiff::Timestamp::from_microsecond((1_767_225_600_000_000 + id * 100_000 + wait) as i64);
    let mut row = json!({
        "id": id, "arrival": arrival.unwrap().to_string(), "class": class, "api": "chat", "model": "m",
        "stream": true, "warmup": id < 6, "wait_us": wait, "replay_version": 2, "session": id / 4,
        "input_tokens": input, "planned_input_tokens": input, "planned_output_tokens": gaps.len() + 1,
        "block_tokens": 64, "prefix_hashes": [id % 3, 10 + id / 4],
    });
    let served = match id % 97 {
        13 => json!({"outcome": "http_error", "status": 429, "lag_us": 90, "e2e_us": 2000}),
        50 => json!({"outcome": "skipped", "reason": "over_context"}),
        _ => json!({
            "outcome": "ok", "status": 200, "lag_us": scatter(id, 2), "output_tokens": gaps.len() + 1,
            "cached_tokens": 64, "expected_cached_tokens": 64, "ttft_us": ttft,
            "e2e_us": ttft + gaps.iter().sum::<u64>(), "max_gap_us": gaps.iter().max(), "gaps_us": gaps,
        }),
    };
    row.as_object_mut()
        .unwrap()
        .extend(served.as_object().unwrap().clone());
    row
}

fn with_runs() -> Place {
    let place = Place::new();
    for (side, (name, slow_class)) in [("a1", ""), ("a2", ""), ("b1", "rag"), ("b2", "rag")]
        .iter()
        .enumerate()
    {
        place.write_rows(
            &format!("{name}.jsonl"),
            (0..660).map(|id| request(id, side as u64, slow_class)),
        );
    }
    place
}

fn transcript(place: &Place, line: &str) -> String {
    let ran = place.run(line);
    format!(
        "$ tailgate {line}\n{}{}exit {}\n",
        ran.out, ran.err, ran.code
    )
}

#[test]
fn help() {
    let place = Place::new();
    let pages = COMMANDS
        .split(' ')
        .chain([""])
        .map(|command| transcript(&place, &format!("{command} --help")));
    assert_snapshot!(pages.collect::<String>());
    let short_pages = COMMANDS
        .split(' ')
        .map(|command| transcript(&place, &format!("{command} -h")));
    assert_snapshot!("short-help", short_pages.collect::<String>());
}

#[test]
fn a_report_in_every_format() {
    let place = with_runs();
    let files = "--json r.json --markdown r.md --csv r.csv --junit r.xml";
    assert_snapshot!(
        "report",
        transcript(&place, &format!("report a1.jsonl {SLOS} {files}"))
    );
    for file in ["r.json", "r.md", "r.csv", "r.xml"] {
        assert_snapshot!(format!("report-{}", &file[2..]), place.read(file));
    }
}

#[test]
fn a_diff_in_every_format() {
    let place = with_runs();
    let files = "--json r.json --markdown r.md --csv r.csv --junit r.xml --html r.html";
    assert_snapshot!(
        "diff",
        transcript(&place, &format!("diff a1.jsonl b1.jsonl {files}"))
    );
    for file in ["r.json", "r.md", "r.csv", "r.xml", "r.html"] {
        assert_snapshot!(format!("diff-{}", &file[2..]), place.read(file));
    }
    let others = [
        "diff a1.jsonl a2.jsonl",
        "diff --baseline a1.jsonl a2.jsonl --candidate b1.jsonl b2.jsonl",
    ];
    assert_snapshot!(
        "more-diffs",
        others.map(|line| transcript(&place, line)).concat()
    );
}

#[test]
fn cuts_and_plans() {
    let place = with_runs();
    let lines = [
        "convert a1.jsonl --peak 300ms --peak-by prefill --format csv --out -",
        "convert a1.jsonl a1.jsonl --since 10s --until 20s --class rag --sample 10% --format \
         mooncake --out -",
        "replay a1.jsonl --dry-run --load 2.5 --speed 3 --limit 1000",
        "replay a1.jsonl --dry-run --load 0.3 --rate 7 --arrivals poisson --duration 20s",
    ];
    assert_snapshot!(lines.map(|line| transcript(&place, line)).concat());
}

#[test]
fn stored_files_of_the_first_release() {
    let place = Place::new();
    std::os::unix::fs::symlink(repository("fixtures/v1"), place.path("v1")).unwrap();
    let lines = [
        "report v1/run.parquet",
        "report v1/shards",
        "report v1/unsealed",
        "compare v1/sweep.json",
    ];
    assert_snapshot!(lines.map(|line| transcript(&place, line)).concat());
}
