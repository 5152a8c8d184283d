//! `record --mirror`, and `diff` on what it stores.

use serde_json::{Value, json};

use crate::mock::{CHAT, DONE, STREAM_HEAD, TOKEN, Upstream, chat, post, refusing};
use crate::support::{Place, Process, TIMEOUT, column};

fn mirroring(place: &Place, urls: [&str; 2], flags: &str) -> Process {
    let [baseline, candidate] = urls;
    let line = format!(
        "record --listen 0 --admin 0 --upstream {} --out trace --mirror baseline={baseline} \
         --mirror candidate={candidate} --mirror-out mirrors {flags}",
        Upstream::streaming()
    );
    place
        .spawn("export OWN_KEY=mirrors-own;", &line)
        .listening()
}

fn counted(mirror: &str, outcome: &str, requests: u32) -> String {
    format!("mirror_requests_total{{mirror=\"{mirror}\",outcome=\"{outcome}\"}} {requests}")
}

fn question(text: &str) -> String {
    CHAT.replace("hello", text)
}

#[test]
fn a_mirror_gets_the_real_text_under_its_own_key_and_model_and_stores_none_of_it() {
    let place = Place::new();
    let (url, copies) = Upstream::serving(|_, peer| peer.send_stream(&[TOKEN, TOKEN, DONE]));
    let flags = "--mirror-model candidate=own-model --mirror-key-env candidate=OWN_KEY";
    let recorder = mirroring(&place, [&Upstream::streaming(), &url], flags);
    let headers = "authorization: Bearer SECRET\r\ncookie: SECRET\r\nx-api-key: SECRET\r\n\
                   x-session-id: SECRET\r\nx-tailgate-class: support\r\n";
    let body =
        r#"{"model":"m","api_key":"SECRET","messages":[{"role":"user","content":"PRIVATE"}]}"#;
    let reply = recorder.connect().exchange(post(
        "/SECRET/v1/chat/completions?key=SECRET",
        headers,
        body,
    ));
    assert_eq!(reply.text(), [TOKEN, DONE].concat());

    let copy = copies.recv_timeout(TIMEOUT).unwrap();
    assert!(!format!("{} {:?} {}", copy.first_line, copy.headers, copy.text()).contains("SECRET"));
    assert_eq!(copy.header("authorization"), Some("Bearer mirrors-own"));
    let sent = copy.json();
    assert_eq!(
        [
            &sent["model"],
            &sent["messages"][0]["content"],
            &sent["stream"]
        ],
        [&json!("own-model"), &json!("PRIVATE"), &json!(true)]
    );
    let log = recorder.stop();
    assert!(log.contains("mirror candidate: 1 ok"), "{log}");
    let tables = ["trace", "mirrors/baseline", "mirrors/candidate"].map(|table| place.rows(table));
    for name in ["id", "class", "model"] {
        assert!(
            tables
                .iter()
                .all(|rows| column(rows, name) == column(&tables[0], name)),
            "{name}"
        );
    }
    assert_eq!(
        tables.each_ref().map(|rows| rows[0]["mirrored"] == true),
        [false, true, true]
    );
    let stored = format!("{tables:?} {log}");
    assert!(
        ["SECRET", "PRIVATE", "mirrors-own"]
            .iter()
            .all(|text| !stored.contains(text))
    );
}

#[test]
fn a_request_with_state_or_a_servers_tool_is_counted_and_not_sent() {
    let place = Place::new();
    let (url, copies) = Upstream::serving(|_, peer| peer.send_stream(&[TOKEN, DONE]));
    let recorder = mirroring(&place, [&Upstream::streaming(), &url], "");
    let with_tool = r#"{"model":"m","input":"a","store":false,"tools":[{"type":"web_search"}]}"#;
    for body in [r#"{"model":"m","input":"a"}"#, with_tool] {
        assert_eq!(
            recorder
                .connect()
                .exchange(post("/v1/responses", "", body))
                .status(),
            200
        );
    }
    for outcome in ["state", "server_tool"] {
        recorder.wait_for_metric(&counted("candidate", outcome, 1));
    }
    recorder.stop();
    assert_eq!(copies.try_iter().count(), 0);
    assert_eq!(
        column(&place.rows("mirrors/candidate"), "reason"),
        json!(["not_mirrored", "not_mirrored"])
    );
}

#[test]
fn a_dead_mirror_and_a_hung_one_cost_counted_rows_and_no_client_anything() {
    let place = Place::new();
    let ((dead, _port), hung) = (refusing(), Upstream::new());
    let recorder = mirroring(
        &place,
        [&dead, &hung.url],
        "--mirror-max-open 3 --drain-timeout 0s",
    );
    for sent in 1..=8 {
        let reply = recorder
            .connect()
            .exchange(chat("", question(&format!("question {sent}"))));
        assert_eq!(reply.text(), [TOKEN, DONE].concat());
        recorder.wait_for_metric(&counted("baseline", "connect_error", sent));
    }
    recorder.wait_for_metric(&counted("candidate", "in_flight_cap", 5));
    recorder.stop();
    assert_eq!(hung.connections.try_iter().count(), 3);
    let tables = ["trace", "mirrors/baseline", "mirrors/candidate"];
    assert_eq!(tables.map(|table| place.rows(table).len()), [8; 3]);
}

#[test]
fn a_share_takes_whole_sessions_and_the_same_for_each_mirror() {
    let place = Place::new();
    place.write("key", "a key that is the same in every run of this test");
    let url = Upstream::streaming();
    let recorder = mirroring(
        &place,
        [&url, &url],
        "--mirror-share 50% --hash-key-file key",
    );
    for number in 0..120 {
        let session = format!("x-session-id: session-{}\r\n", number % 40);
        recorder
            .connect()
            .exchange(chat(&session, question(&number.to_string())));
    }
    recorder.stop();
    let [baseline, candidate] =
        ["baseline", "candidate"].map(|side| place.rows(&format!("mirrors/{side}")));
    assert_eq!(column(&baseline, "id"), column(&candidate, "id"));
    let turns = |row: &Value| {
        baseline
            .iter()
            .filter(|other| other["session"] == row["session"])
            .count()
    };
    assert!((30..=90).contains(&baseline.len()) && baseline.iter().all(|row| turns(row) == 3));
}

/// The rows of a mirror whose replies are so many times as long, and whose tokens so many times as
/// slow.
fn mirrored(length: f64, slowness: f64) -> impl Iterator<Item = Value> {
    (0..400).map(move |number| {
        let tokens = (length * (50 + number % 70) as f64) as i64;
        let ttft_us = 40_000 + 100 * (number % 90);
        json!({
            "id": number, "arrival": jiff::Timestamp::from_second(1_767_603_600 + number).unwrap().to_string(),
            "class": "chat", "stream": true, "mirrored": true, "lag_us": 100, "outcome": "ok",
            "input_tokens": 100, "output_tokens": tokens, "ttft_us": ttft_us, "options": ["unlisted"],
            "e2e_us": ttft_us + ((tokens - 1) as f64 * 1e4 * slowness) as i64,
        })
    })
}

#[test]
fn a_change_in_length_is_a_finding_of_its_own_and_slower_tokens_fail() {
    let place = Place::new();
    place.write_rows("baseline.jsonl", mirrored(1.0, 1.0));
    for (length, slowness, code, phrase) in [
        (1.0, 1.0, 0, "no regression found"),
        (
            1.5,
            1.0,
            0,
            "the replies of chat went from 83 to 125 tokens",
        ),
        (0.7, 1.3, 1, "TPOT"),
        (0.2, 1.0, 3, "(reply_length)"),
    ] {
        place.write_rows("candidate.jsonl", mirrored(length, slowness));
        place
            .run("diff baseline.jsonl candidate.jsonl")
            .assert(code, &[phrase]);
    }
}

#[test]
fn a_candidate_without_drafts_is_named_for_that_whether_or_not_it_is_slower() {
    let place = Place::new();
    let with_steps = |slowness, tokens_a_step: u64| {
        mirrored(1.0, slowness).map(move |mut row| {
            row["steps"] = json!(row["output_tokens"].as_u64().unwrap() / tokens_a_step);
            row["steps_source"] = json!(if tokens_a_step > 1 {
                "usage"
            } else {
                "estimate"
            });
            row
        })
    };
    place.write_rows("baseline.jsonl", with_steps(1.0, 3));
    for (slowness, code, phrase) in [
        (1.0, 0, "has lost acceptance"),
        (1.5, 1, "looks like lost acceptance"),
    ] {
        place.write_rows("candidate.jsonl", with_steps(slowness, 1));
        place
            .run("diff baseline.jsonl candidate.jsonl")
            .assert(code, &[phrase]);
    }
}

#[test]
fn diff_pairs_the_folders_of_two_mirrors_and_fails_the_slower() {
    let place = Place::new();
    let servers = ["2ms", "40ms"].map(|step| place.sim(&format!("--step {step} --model m")));
    let recorder = mirroring(&place, [&servers[0].url, &servers[1].url], "");
    for number in 0..60 {
        let body = json!({"model": "m", "max_tokens": 12, "messages": [{"role": "user", "content": number.to_string()}]});
        recorder.connect().exchange(chat("", body.to_string()));
    }
    recorder.stop();
    let line = "diff mirrors/baseline mirrors/candidate --accept client_lag";
    place.run(line).assert(1, &["got worse"]);
}

#[test]
fn a_replica_is_named_by_a_header_or_else_by_the_flag_and_an_address_is_not_stored() {
    let place = Place::new();
    let upstream = Upstream::new();
    let recorder = place.recorder(&upstream.url, "--replica pod-0 --replica-header x-pod");
    for header in ["x-pod: pod-7\r\n", "", "x-pod: 10.0.0.7:8000\r\n"] {
        let mut client = recorder.connect();
        client.send(chat("", CHAT));
        let head = STREAM_HEAD.replacen("\r\n", &format!("\r\nconnection: close\r\n{header}"), 1);
        upstream
            .next_request()
            .0
            .send(head)
            .send_chunk(DONE)
            .send_chunk("");
        client.message().unwrap();
    }
    recorder.stop();
    let replicas = column(&place.rows("trace"), "replica");
    assert_eq!([&replicas[0], &replicas[1]], ["pod-7", "pod-0"]);
    assert!(replicas[2].as_str().unwrap().starts_with("replica-"));
}

#[test]
fn flags_that_would_harm_production_or_its_trace_are_refused() {
    let place = Place::new();
    let ((upstream, _port), (other, _other_port)) = (refusing(), refusing());
    for (flags, phrase) in [
        (
            format!("--mirror a={upstream}/v1 --mirror-out m"),
            "it is the upstream",
        ),
        (
            format!("--mirror a={other} --mirror-out trace/m"),
            "within --out",
        ),
        (
            format!("--mirror ../a={other} --mirror-out m"),
            "only letters",
        ),
        (
            format!("--mirror a={other} --mirror a={other} --mirror-out m"),
            "two mirrors",
        ),
        (
            format!("--mirror a={other} --mirror-out m --mirror-model b=x"),
            "no mirror is named b",
        ),
        (
            format!("--mirror a={other} --mirror-out m --mirror-key-env a=UNSET"),
            "not set",
        ),
        (format!("--mirror a={other}"), "--mirror-out"),
        ("--mirror-share 10%".into(), "without --mirror"),
    ] {
        let line = format!("record --listen 0 --upstream {upstream} --out trace {flags}");
        place.run(&line).assert(2, &[phrase]);
    }
}
