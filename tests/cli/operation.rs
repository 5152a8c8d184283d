use serde_json::Value;

use crate::mock::*;
use crate::support::Place;

#[test]
fn recording_pauses_and_resumes_from_the_admin_port_only() {
    let place = Place::new();
    let recorder = place.recorder(&Upstream::streaming(), "");
    let mut client = recorder.connect();
    assert_eq!(
        client.exchange(post("/pause", "", "")).text(),
        [TOKEN, DONE].concat()
    );
    assert_eq!(
        [
            recorder.ask_admin("GET /pause").0,
            recorder.ask_admin("GET /readyz").0,
            recorder.ask_admin("POST /pause").0
        ],
        [405, 200, 200]
    );
    assert!(client.exchange(chat("", CHAT)).whole);
    recorder.ask_admin("POST /resume");
    client.exchange(chat("x-tailgate-class: rag\r\n", CHAT));
    for line in [
        "rows_dropped_total{reason=\"paused\"} 1",
        "rows_written_total 1",
        "ttft_seconds_count{class=\"rag\"} 1",
        "requests_in_flight 0",
        "requests_total 3",
    ] {
        recorder.wait_for_metric(line);
    }
}

#[test]
fn flags_come_from_the_environment_logs_are_json_and_ctrl_c_flushes() {
    let place = Place::new();
    let variables = format!(
        "LISTEN=0 ADMIN=0 UPSTREAM={} OUT=trace LOG_FORMAT=json PSEUDONYMS=1",
        Upstream::streaming()
    );
    let exports: String = variables
        .split(' ')
        .map(|variable| format!("export TAILGATE_{variable}; "))
        .collect();
    let recorder = place.spawn(&exports, "record").listening();
    recorder.connect().exchange(chat("", CHAT));
    recorder.signal("INT");
    let (code, log) = recorder.finish();
    assert!(
        code == Some(0)
            && log
                .lines()
                .all(|line| serde_json::from_str::<Value>(line).unwrap()["level"].is_string())
            && log.contains(r#""level":"WARN","message":"a reply came without usage"#),
        "{log}"
    );
    assert_ne!(place.rows("trace")[0]["model"], "m");
    let help = place.ok("record --help");
    assert_eq!(
        help.lines()
            .take_while(|line| !line.starts_with("Example"))
            .filter(|line| line.starts_with("      --"))
            .count(),
        help.matches("[env:").count()
    );
}

#[test]
fn the_demo_runs_to_its_end_and_leaves_its_files() {
    let place = Place::new();
    let ran = place.run("demo --out tailgate-demo");
    ran.assert(0, &["tailgate record"]);
    let report: Value = serde_json::from_str(&place.read("tailgate-demo/report.json")).unwrap();
    let agent = report["cells"]
        .as_array()
        .unwrap()
        .iter()
        .find(|cell| cell["class"] == "agent" && cell["metric"] == "ttft")
        .unwrap();
    // The verdict needs a punctual client, so `tests/real` checks it, on an idle machine.
    assert!(agent["ratio"].as_f64().unwrap() > 1.5, "{ran:?}");
    assert_eq!(place.rows("tailgate-demo/trace").len(), 560);
}
