use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::Place;

/// The fewest columns that can be diffed. `slow` is the class whose TTFT is tripled.
fn write_run(place: &Place, name: &str, classes: &[&str], slow: &str) {
    place.write_rows(name, (0..1200usize).map(|id| {
        let class = classes[id % classes.len()];
        let ttft = (50_000 + id * 7919 % 40_000) * if class == slow { 3 } else { 1 };
        json!({"id": id, "arrival": 1_800_000_000_000 + id * 100, "class": class, "input_tokens": 100 + id, "output_tokens": 20,
               "outcome": "ok", "lag_us": 50, "ttft_us": ttft, "e2e_us": ttft + 400_000})
    }));
}

#[test]
fn exit_codes_and_json_keep_the_contract() {
    let place = Place::new();
    write_run(&place, "old", &["chat", "rag"], "");
    write_run(&place, "new", &["chat", "rag"], "rag");
    place.write(
        "half",
        place
            .read("new")
            .lines()
            .take(600)
            .collect::<Vec<_>>()
            .join("\n"),
    );
    place.write(
        "criteria.toml",
        "slos = ['chat/ttft:p95<100ms']\n[tolerances]\nrag = '300%'\n",
    );
    let cases = [
        ("old old", 0, "pass"),
        ("old new", 1, "fail"),
        ("old half", 3, "inconclusive"),
        ("old new --config criteria.toml", 0, "pass"),
        (
            "old new --config criteria.toml --slo 'ttft:p95<100ms'",
            1,
            "fail",
        ),
    ];
    for (line, code, verdict) in cases {
        let ran = place.run(&format!("diff {line} --json -"));
        assert_eq!(
            (
                ran.code,
                &serde_json::from_str::<Value>(&ran.out).unwrap()["verdict"]
            ),
            (code, &json!(verdict)),
            "{line}"
        );
    }
    let report: Value = serde_json::from_str(
        &place
            .run("diff --baseline old --candidate new --json -")
            .out,
    )
    .unwrap();
    let cell = |metric: &str| {
        report["cells"]
            .as_array()
            .unwrap()
            .iter()
            .find(|cell| cell["class"] == "rag" && cell["metric"] == metric)
            .unwrap()
    };
    assert_eq!(
        (
            &cell("ttft")["quantile"],
            &cell("ttft")["status"],
            &cell("tpot")["status"]
        ),
        (&json!(0.5), &json!("regressed"), &json!("unchanged"))
    );
    assert!(
        cell("ttft")["candidate_ms"].as_f64() > Some(200.0)
            && ["quantile", "baseline_ms"]
                .iter()
                .all(|field| cell("error_rate")[field].is_null())
    );
    assert_eq!(
        [
            place.run("report new --slo 'ttft:p95<1s'").code,
            place.run("report new --slo 'ttft:p95<100ms'").code
        ],
        [0, 1]
    );
}

#[test]
fn a_hostile_class_name_stays_text_in_every_format() {
    let (place, classes) = (Place::new(), ["<script>", "=1+1", "a|b", "\u{1b}[2J\"]]>"]);
    write_run(&place, "old", &classes, "");
    write_run(&place, "new", &classes, "<script>");
    for command in ["diff old new", "report new --slo 'ttft:p95<100ms'"] {
        let ran = place.run(&format!(
            "{command} --force --html h --markdown m --junit x --csv c"
        ));
        assert!(ran.code == 1 && !ran.out.contains('\u{1b}'), "{ran:?}");
        for text in ["h", "m", "x"].map(|file| place.read(file)) {
            assert!(
                text.contains("&lt;script&gt;")
                    && !text.contains("<script")
                    && !text.contains('\u{1b}')
                    && !text.contains("]]>")
            );
        }
        assert!(place.read("m").contains(r"a\|b") && !place.read("m").contains("a|b"));
        let csv = place.read("c");
        let records: Vec<_> = csv::Reader::from_reader(csv.as_bytes())
            .records()
            .map(Result::unwrap)
            .collect();
        assert!(
            records.iter().any(|record| &record[1] == "'=1+1")
                && records
                    .iter()
                    .flatten()
                    .all(|field| !field.starts_with('='))
        );
    }
}

#[test]
fn a_diff_fits_one_screen_leads_with_who_is_hurt_and_survives_a_closed_pipe() {
    let (place, classes) = (
        Place::new(),
        ["chat", "rag", "a-class-with-a-name-that-goes-on-and-on"],
    );
    write_run(&place, "old", &classes, "");
    write_run(&place, "new", &classes, "rag");
    let shown = place.run_with("export COLUMNS=80;", "diff old new").out;
    assert!(
        shown.starts_with("FAIL  rag got worse: TTFT") && shown.lines().count() <= 24,
        "{shown}"
    );
    for width in [80, 40] {
        let shown = ["diff old new", "report new"]
            .map(|line| {
                place
                    .run_with(&format!("export COLUMNS={width};"), line)
                    .out
            })
            .concat();
        assert!(
            shown.lines().all(|line| line.chars().count() <= width),
            "{shown}"
        );
    }
    for line in ["diff old new", "diff old new --json -"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ended = place
            .command("", line)
            .stdout(writer)
            .stderr(Stdio::piped())
            .output()
            .unwrap();
        assert_eq!((ended.status.code(), ended.stderr), (Some(1), Vec::new()));
    }
}
