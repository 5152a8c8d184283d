//! What a replay of agent traffic sends.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::fake::Fake;
use crate::support::Place;

/// Six tasks of four turns.
fn agents() -> Place {
    let place = Place::new();
    place.ok(
        "synth --requests 24 --rate 40 --turns 4 --tool-time 5ms --prefix-tokens 200 \
         --input-tokens 60..90 --output-tokens 40 --out trace.parquet",
    );
    place
}

fn roles(request: &Value) -> String {
    let roles = request["messages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|message| message["role"].as_str().unwrap());
    roles.collect::<Vec<_>>().join(" ")
}

fn longest(fake: &Fake) -> Value {
    fake.load()
        .into_iter()
        .max_by_key(|request| roles(request).matches(' ').count())
        .unwrap()
}

#[test]
fn tool_calls_and_results_keep_their_tokens_and_their_cache() {
    let place = agents();
    let sim = place.sim("");
    let report = place.replay("trace.parquet", &sim.url, "");
    let run = &report["runs"][0];
    assert_eq!(run["audit"]["input_tokens"]["exact"], 24);
    assert_eq!(run["manifest"]["replay"]["not_reproduced"], json!({}));
    assert_eq!(
        (
            &run["total"]["tasks"]["tasks"],
            &run["total"]["tasks"]["unmeasured"]
        ),
        (&json!(6), &json!(0))
    );
    let rows = place.rows("run.parquet");
    let tokens = |row: &Value, column: &str| row[column].as_u64().unwrap();
    for row in rows.iter().filter(|row| row["session_turn"] == 2) {
        let parent = rows
            .iter()
            .find(|other| other["id"] == row["task_start_id"])
            .unwrap();
        // The simulator caches whole blocks of 16 tokens.
        let held = tokens(parent, "input_tokens") + tokens(parent, "output_tokens");
        assert!(tokens(row, "cached_tokens") + 17 >= held, "{row}");
    }
}

#[test]
fn results_answer_their_calls_unless_the_server_refuses_them_or_the_user_asks_for_the_old_layout() {
    let place = agents();
    let fake = Fake::plain();
    place.replay("trace.parquet", &fake.url, "");
    let request = longest(&fake);
    assert_eq!(
        roles(&request),
        "system user assistant tool assistant tool assistant tool"
    );
    assert_eq!(
        request["messages"][4]["tool_calls"][0]["id"],
        request["messages"][5]["tool_call_id"]
    );

    let as_text = "system user assistant user assistant user assistant user";

    let refusing = Fake::start(|call| {
        if call.has_role("tool") {
            call.answer(400, json!({}))
        } else {
            call.as_usual()
        }
    });
    let report = place.replay("trace.parquet", &refusing.url, "");
    assert_eq!(roles(&longest(&refusing)), as_text);
    assert_eq!(
        report["runs"][0]["manifest"]["replay"]["not_reproduced"]["tool results, sent as user text"],
        18
    );
}

#[test]
fn each_session_clone_and_run_has_a_name_of_its_own() {
    let place = agents();
    // For each name, the first user message of each request that had it.
    let seen = Arc::new(Mutex::new(BTreeMap::<String, Vec<String>>::new()));
    let noted = seen.clone();
    let fake = Fake::start(move |call| {
        if let Some(name) = call
            .request
            .header("x-session-id")
            .or(call.request.header("x-sticky"))
        {
            noted
                .lock()
                .unwrap()
                .entry(name.into())
                .or_default()
                .push(call.body["messages"][1].to_string());
        }
        call.as_usual();
    });
    for flags in [
        "--load 2",
        "--session-header x-sticky",
        "--no-session-header",
    ] {
        place.replay("trace.parquet", &fake.url, flags);
    }
    let seen = seen.lock().unwrap();
    assert_eq!(seen.len(), 12 + 6);
    assert!(
        seen.values()
            .all(|openings| openings.len() == 4 && BTreeSet::from_iter(openings).len() == 1)
    );
}

#[test]
fn traffic_that_was_not_streamed_gets_a_ttft_with_the_flag() {
    let place = Place::new();
    let row = |second: u32| json!({"arrival": format!("2026-01-01T00:00:00.0{second}Z"), "input_tokens": 30, "output_tokens": 4, "stream": false});
    place.write_rows("trace.jsonl", (0..4).map(row));
    let sim = place.sim("");
    let ttfts = |flags| {
        place.replay("trace.jsonl", &sim.url, flags)["runs"][0]["total"]["latency_ms"]["ttft"]
            ["count"]
            .take()
    };
    assert_eq!([ttfts(""), ttfts("--stream")], [Value::Null, json!(4)]);
}
