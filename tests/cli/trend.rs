use serde_json::json;

use crate::support::{Place, column};

/// A check whose sides are those of `weeks`. The TTFT of `rag` grows by 4% a week.
fn write_check(place: &Place, folder: &str, weeks: [i32; 2], first_id: usize) {
    for (side, week) in ["baseline", "candidate"].into_iter().zip(weeks) {
        for repeat in 1..=3 {
            place.write_rows("run.jsonl", (0..600usize).map(|id| {
                let class = ["chat", "rag"][id % 2];
                let ttft = (200_000 + id * 7919 % 40_000 + (id * 31 + repeat * 977) % 900) as f64;
                let ttft = (ttft * if class == "rag" { 1.04f64.powi(week) } else { 1.0 }) as usize;
                let arrival = 1_800_000_000_000 + weeks[1] as usize * 604_800_000 + repeat * 100_000 + id * 100;
                json!({"id": first_id + id, "arrival": arrival, "class": class, "input_tokens": 100 + id, "output_tokens": 20,
                       "outcome": "ok", "lag_us": 50, "ttft_us": ttft, "e2e_us": ttft + 900_000})
            }));
            std::fs::create_dir_all(place.path(folder)).unwrap();
            place.ok(&format!(
                "convert run.jsonl --out {folder}/{side}-{repeat}.parquet"
            ));
        }
    }
}

/// The names sort otherwise than the dates do.
fn four_weeks() -> Place {
    let place = Place::new();
    (1..=4)
        .for_each(|week| write_check(&place, &format!("week-{}", week + 7), [week - 1, week], 0));
    place
}

#[test]
fn four_percent_a_week_passes_each_gate_and_fails_the_trend() {
    let place = four_weeks();
    place
        .run("diff --baseline week-11/b* --candidate week-11/c*")
        .assert(0, &["PASS"]);
    let ran = place.run("trend week-* --html trend.html --csv trend.csv --markdown trend.md");
    ran.assert(
        1,
        &[
            "FAIL in the latest check, week-11",
            "rag got worse",
            "rag TTFT p95",
            "+10% +4% +8% +12% ▲ +17% ▲",
        ],
    );
    assert!(
        place.read("trend.html").contains("rag · TTFT p95")
            && place.read("trend.md").contains("| **+17% ▲** |")
    );
    assert!(
        place
            .read("trend.csv")
            .lines()
            .any(|line| line.starts_with("week-11,") && line.ends_with(",regressed"))
    );
    let trend = place.run("trend week-* --json -").json();
    let checks = trend["checks"].as_array().unwrap();
    assert_eq!(
        column(checks, "folder"),
        json!(["week-8", "week-9", "week-10", "week-11"])
    );
    assert_eq!(
        column(checks, "verdict"),
        json!(["pass", "pass", "fail", "fail"])
    );
    assert_eq!(trend["failing_since"], "week-10");
    place
        .run("trend week-* --tolerance 25%")
        .assert(0, &["PASS"]);
    place
        .run("trend week-10 week-11 --baseline week-10")
        .assert(0, &["week-10/baseline-1.parquet", "+4% +8%"]);
}

#[test]
fn a_check_of_other_traffic_gives_no_verdict_and_no_figure() {
    let place = Place::new();
    write_check(&place, "first", [0, 1], 0);
    write_check(&place, "other", [1, 9], 5000);
    place
        .run("trend first other")
        .assert(3, &["no request in common", "+4% –"]);
    place
        .run("trend first .")
        .assert(2, &["no candidate-1.parquet", "tailgate check"]);
}

#[test]
fn where_the_oldest_check_had_a_stored_baseline_its_candidate_is_pinned() {
    let place = Place::new();
    write_check(&place, "first", [0, 1], 0);
    write_check(&place, "second", [1, 2], 0);
    (1..=3).for_each(|repeat| {
        std::fs::remove_file(place.path(&format!("first/baseline-{repeat}.parquet"))).unwrap()
    });
    place.run("trend first second").assert(
        0,
        &["so its candidate is pinned", "first/candidate-1.parquet"],
    );
    place
        .run("trend first second --baseline second/candidate-1.parquet")
        .assert(2, &["its own runs are pinned"]);
    place
        .run("trend first")
        .assert(2, &["Name them with --baseline"]);
}

#[test]
fn an_aborted_check_is_left_out_unless_it_is_the_latest() {
    let place = four_weeks();
    let abort = |folder: &str| {
        (1..=3).for_each(|run| {
            std::fs::remove_file(place.path(&format!("{folder}/candidate-{run}.parquet"))).unwrap()
        })
    };
    abort("week-9");
    place
        .run("trend week-*")
        .assert(1, &["week-9 is left out", "rag got worse"]);
    abort("week-11");
    place
        .run("trend week-*")
        .assert(3, &["week-11 is the latest check"]);
}

#[test]
fn a_check_whose_candidate_hung_fails_the_trend() {
    let place = Place::new();
    write_check(&place, "week", [0, 1], 0);
    let unanswered = |id: usize| {
        json!({"id": id, "arrival": 1_800_000_900_000 + id, "class": "chat", "input_tokens": 100, "output_tokens": 0,
               "outcome": "cancelled", "reason": "interrupted", "lag_us": 50, "e2e_us": 30_000_000})
    };
    place.write_rows("run.jsonl", (0..64).map(unanswered));
    place.ok("convert run.jsonl --out week/capacity-candidate-1.parquet");
    place.run("trend week").assert(1, &["the server hung"]);
}
