//! Agents that edit their histories as real clients do, recorded through the proxy.

use serde_json::{Value, json};

use crate::mock::*;
use crate::support::{Place, Process};

const AGENTS: usize = 12;
const TURNS: usize = 8;

/// A recorder before a server that answers with what the request's `x-reply` header holds.
fn recorder(place: &Place, flags: &str) -> Process {
    let (url, _) = Upstream::serving(|request, peer| {
        peer.send(reply(200, request.header("x-reply").unwrap()));
    });
    place.recorder(&url, flags)
}

fn send(recorder: &Process, path: &str, headers: &str, body: &Value, answer: &Value) {
    let headers = format!("{headers}x-reply: {answer}\r\n");
    assert_eq!(
        recorder
            .connect()
            .exchange(post(path, &headers, body.to_string()))
            .status(),
        200
    );
}

fn linked_rows(place: &Place, recorder: Process) -> Vec<Value> {
    recorder.stop();
    let lines = place.ok("convert trace --sessions --format jsonl --out -");
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn parents(rows: &[Value]) -> Vec<Option<usize>> {
    rows.iter()
        .map(|row| {
            rows.iter()
                .position(|other| other["id"] == row["parent_id"])
        })
        .collect()
}

/// The agents take turns, so each row's parent is the one a round before it.
#[track_caller]
fn assert_linked_in_rounds(rows: &[Value], habit: &str) {
    let expected: Vec<_> = (0..AGENTS * TURNS)
        .map(|place| place.checked_sub(AGENTS))
        .collect();
    assert_eq!(parents(rows), expected, "{habit}");
}

fn rounds() -> impl Iterator<Item = (usize, usize)> {
    (0..TURNS).flat_map(|turn| (0..AGENTS).map(move |agent| (turn, agent)))
}

fn random_id(turn: usize, agent: usize) -> String {
    format!("call_a7Kq{agent:02}xZ{turn}9bTw3mPe")
}

fn chat_reply(message: &Value) -> Value {
    json!({"choices": [{"message": message, "finish_reason": "stop"}], "usage": {"prompt_tokens": 90, "completion_tokens": 9}})
}

fn call(id: &str, arguments: &str) -> Value {
    let calls = [
        json!({"id": id, "type": "function", "function": {"name": "read", "arguments": arguments}}),
    ];
    json!({"role": "assistant", "content": null, "tool_calls": calls})
}

fn chat_body(history: &[Value]) -> Value {
    let system = json!({"role": "system", "content": "You are a careful agent. ".repeat(30)});
    json!({"model": "m", "tools": [{"type": "function", "function": {"name": "read"}}], "messages": ([&[system], history].concat())})
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

#[test]
fn every_turn_of_a_chat_agent_finds_its_parent_whatever_the_client_does_to_its_history() {
    let habits = [
        "none",
        "rewrites",
        "clears",
        "drops the middle",
        "compacts",
        "compacts under its own header",
    ];
    for (habit, has_counted_ids) in habits
        .into_iter()
        .flat_map(|habit| [(habit, false), (habit, true)])
    {
        let place = Place::new();
        let recorder = recorder(&place, "--session-header X-Ticket");
        let mut histories: Vec<_> = (0..AGENTS)
            .map(|agent| vec![user(&format!("Mend bug {agent}"))])
            .collect();
        for (turn, agent) in rounds() {
            let history = &mut histories[agent];
            let mut headers = String::new();
            match habit {
                "clears" if turn > 1 => history[2 * turn - 2]["content"] = "[cleared]".into(),
                "drops the middle" if turn % 3 == 2 && turn > 2 => drop(history.drain(3..7)),
                "compacts" => headers = format!("session-id: s{agent}\r\n"),
                "compacts under its own header" => headers = format!("x-ticket: s{agent}\r\n"),
                _ => {}
            }
            if habit.starts_with("compacts") && turn % 3 == 2 {
                *history = vec![user("Go on from this summary.")];
            }
            let id = if has_counted_ids {
                "call_0".into()
            } else {
                random_id(turn, agent)
            };
            let answer = chat_reply(&call(&id, r#"{"path":"a","lines":3}"#));
            send(
                &recorder,
                "/v1/chat/completions",
                &headers,
                &chat_body(history),
                &answer,
            );
            let rewritten = r#"{"lines":"3","offset":0,"path":"a"}"#;
            history.push(call(
                &id,
                if habit == "none" {
                    r#"{"path":"a","lines":3}"#
                } else {
                    rewritten
                },
            ));
            history.push(
                json!({"role": "tool", "tool_call_id": id, "content": format!("part {turn} of the file")}),
            );
        }
        assert_linked_in_rounds(
            &linked_rows(&place, recorder),
            &format!("{habit}, {has_counted_ids}"),
        );
        let summary = place.summary("trace");
        assert_eq!(summary["total"]["tasks"]["tasks"], AGENTS, "{habit}");
        assert_eq!(
            summary["follow_ups"]["linked"],
            summary["follow_ups"]["requests"]
        );
    }
}

#[test]
fn a_reply_is_found_without_its_reasoning_and_a_person_starts_a_new_task() {
    let place = Place::new();
    let recorder = recorder(&place, "");
    let mut histories = vec![Vec::new(); AGENTS];
    for (turn, agent) in rounds() {
        histories[agent].push(user(&format!("Question {turn} of {agent}")));
        let opening = if agent % 2 == 0 { "<think>" } else { "" };
        let answer = json!({"role": "assistant", "content": format!("{opening}Let me see.</think>\n\nYes.")});
        send(
            &recorder,
            "/v1/chat/completions",
            "",
            &chat_body(&histories[agent]),
            &chat_reply(&answer),
        );
        histories[agent].push(json!({"role": "assistant", "content": "Yes."}));
    }
    assert_linked_in_rounds(&linked_rows(&place, recorder), "strips reasoning");
    assert!(place.summary("trace")["total"]["tasks"].is_null());
}

#[test]
fn strangers_with_one_system_prompt_and_equal_replies_are_not_joined_and_the_report_warns() {
    let place = Place::new();
    let recorder = recorder(&place, "");
    for (turn, agent) in rounds() {
        // Each has a history that was not recorded, and that ends as all the others do.
        let result = json!({"role": "tool", "tool_call_id": "call_0", "content": "ok"});
        let history = [
            user(&format!("I am stranger {turn}-{agent}")),
            call("call_0", "{}"),
            result,
        ];
        send(
            &recorder,
            "/v1/chat/completions",
            "",
            &chat_body(&history),
            &chat_reply(&call("call_0", "{}")),
        );
    }
    assert_eq!(
        parents(&linked_rows(&place, recorder)),
        [None; AGENTS * TURNS]
    );
    place
        .run("report trace")
        .assert(0, &["only 0 of 96 follow-ups were linked"]);
    place
        .run("report trace --slo 'task:p50<1h'")
        .assert(3, &["no task has this measurement"]);
}

#[test]
fn responses_link_by_the_id_of_the_previous_one_and_codex_items_count() {
    let place = Place::new();
    let recorder = recorder(&place, "");
    for (turn, agent) in rounds() {
        let mut body = json!({"model": "m", "input": [{"type": "additional_tools", "tools": [{"name": "patch"}, {"name": "sh"}]}]});
        let item = if turn == 0 {
            user("Mend it")
        } else {
            json!({"type": "custom_tool_call_output", "call_id": "c", "output": "ok"})
        };
        body["input"]
            .as_array_mut()
            .unwrap()
            .extend([item, json!({"type": "hologram", "text": "new"})]);
        if turn > 0 {
            body["previous_response_id"] = format!("resp_{}_{agent}", turn - 1).into();
        }
        let output = [
            json!({"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "*** Begin"}),
        ];
        send(
            &recorder,
            "/v1/responses",
            "",
            &body,
            &json!({"id": format!("resp_{turn}_{agent}"), "output": output}),
        );
    }
    let rows = linked_rows(&place, recorder);
    assert_linked_in_rounds(&rows, "previous_response_id");
    assert!(
        rows.iter()
            .all(|row| row["tools"] == 2 && row["made_calls"] == true)
    );
    place
        .run("report trace")
        .assert(0, &["does not know are in the prompts of 96 requests"]);
}

#[test]
fn claude_codes_stamp_stays_out_of_the_prefix_and_its_sub_agents_join() {
    let place = Place::new();
    let recorder = recorder(&place, "--class-by application");
    let mut stamp = 0;
    let mut ask = |agent: Option<&str>, messages: Value, call_id: Option<&str>| {
        stamp += 1;
        let system = [
            format!("x-anthropic-billing-header: cc_version=2; cch={stamp};"),
            format!("Is a sub-agent: {}", agent.is_some()),
        ];
        let body = json!({"model": "m", "system": system.map(|text| json!({"type": "text", "text": text})), "tools": [{"name": "Zq7Tool"}], "messages": messages});
        let block = call_id.map_or(
            json!({"type": "text", "text": "done"}),
            |id| json!({"type": "tool_use", "id": id, "name": "Zq7Tool", "input": {"b": "Zq7Argument"}}),
        );
        let agent = agent
            .map(|name| format!("x-claude-code-agent-id: {name}\r\n"))
            .unwrap_or_default();
        let answer = json!({"type": "message", "content": [block], "stop_reason": "end_turn", "usage": {"input_tokens": 50, "output_tokens": 5}});
        send(
            &recorder,
            "/v1/messages",
            &format!("x-claude-code-session-id: Zq7Session\r\n{agent}"),
            &body,
            &answer,
        );
    };
    let id = "toolu_Zq7Call01aB2cD3eF4";
    ask(None, json!([user("Look twice")]), Some(id));
    ask(Some("Zq7AgentA"), json!([user("Look here")]), None);
    ask(Some("Zq7AgentB"), json!([user("Look there")]), None);
    let rewritten = json!({"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "Zq7Tool", "input": {"a": 0, "b": "Zq7Argument"}}]});
    let result = json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "found"}]});
    ask(None, json!([user("Look twice"), rewritten, result]), None);

    recorder.wait_for_metric("rows_written_total 4");
    let journal = place.read(&format!("trace/{}", place.list("trace")[0]));
    let rows = linked_rows(&place, recorder);
    assert!(!format!("{journal}{rows:?}").contains("Zq7"));
    assert_eq!(parents(&rows), [None, Some(0), Some(0), Some(0)]);
    let hashes = |place: usize| rows[place]["prefix_hashes"].as_array().unwrap();
    assert!(hashes(3).starts_with(hashes(0)));
    assert!(rows[0]["class"] == rows[3]["class"] && rows[1]["class"] == rows[2]["class"]);
    assert_ne!(rows[0]["class"], rows[1]["class"]);
    let tasks = &place.summary("trace")["total"]["tasks"];
    assert_eq!(
        (&tasks["tasks"], &tasks["turns_per_task"]["max"]),
        (&json!(1), &json!(4.0))
    );
}

#[test]
fn strangers_who_begin_alike_and_count_their_call_ids_are_told_apart_by_their_arguments() {
    let place = Place::new();
    let recorder = recorder(&place, "");
    let mut histories = vec![vec![user("Review this repository")]; AGENTS];
    for (turn, agent) in rounds() {
        let history = &mut histories[agent];
        if turn > 1 {
            history[2 * turn - 2]["content"] = "[cleared]".into();
        }
        let reply = call(
            "call_0",
            &format!(r#"{{"path":"{}"}}"#, "a".repeat(1 + agent + turn * AGENTS)),
        );
        send(
            &recorder,
            "/v1/chat/completions",
            "",
            &chat_body(history),
            &chat_reply(&reply),
        );
        history.extend([
            reply,
            json!({"role": "tool", "tool_call_id": "call_0", "content": "ok"}),
        ]);
    }
    assert_linked_in_rounds(&linked_rows(&place, recorder), "counted ids");
}
