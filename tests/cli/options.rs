//! What a request asked for reaches the server again: its options, its grammar and its media.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::fake::{Call, Fake, words};
use crate::mock::{Upstream, chat, post, reply};
use crate::support::{ANY_LAG, Place, column};

/// Counts 100 tokens for a medium, and a token for a word of a message or a tool.
fn serve(call: &mut Call) {
    if !call.is_post() {
        return call.as_usual();
    }
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let of_block = |block: &Value| {
        if block["type"] == "text" {
            words(&block["text"])
        } else {
            100
        }
    };
    let of_message = |message: &Value| {
        words(&message["content"]) + items(&message["content"]).iter().map(of_block).sum::<u64>()
    };
    let of_tool = |tool: &Value| 5 + words(&tool["function"]["description"]);
    let tokens = items(&call.body["messages"])
        .iter()
        .map(of_message)
        .sum::<u64>()
        + items(&call.body["tools"]).iter().map(of_tool).sum::<u64>()
        + if call.body["reasoning_effort"] == "high" {
            9
        } else {
            0
        };
    call.stream(call.output_tokens(), json!({"prompt_tokens": tokens}));
}

fn prose() -> String {
    "some real words ".repeat(100)
}

/// Records a chat request for each of `additions`.
fn record(place: &Place, additions: &[Value]) {
    let server = Fake::start(serve);
    let recorder = place.recorder(&server.url, "");
    for addition in additions {
        let mut body = json!({"model": "m", "stream": true, "max_tokens": 8, "messages": [{"role": "user", "content": prose()}]});
        body.as_object_mut()
            .unwrap()
            .extend(addition.as_object().unwrap().clone());
        recorder.connect().exchange(chat(
            "accept-encoding: gzip, br;q=0, zstd\r\n",
            body.to_string(),
        ));
    }
    recorder.stop();
}

/// The bodies that a replay of the recording sends. Their lengths must be exact.
fn replayed(place: &Place) -> Vec<Value> {
    let server = Fake::start(serve);
    let report = place.replay("trace", &server.url, "--concurrency 1");
    assert!(
        !report["caveats"].to_string().contains("not_reproduced"),
        "{}",
        report["caveats"]
    );
    let (trace, run) = (place.rows("trace"), place.rows("run.parquet"));
    for name in ["input_tokens", "output_tokens"] {
        assert_eq!(column(&run, name), column(&trace, name));
    }
    server.load()
}

#[test]
fn options_and_a_required_call_are_reissued_with_exact_lengths() {
    let place = Place::new();
    let options = json!({"temperature": 0.7, "top_k": 20, "frequency_penalty": 0.5, "logprobs": true, "top_logprobs": 10, "reasoning_effort": "high"});
    let tools = json!([{"type": "function", "function": {"name": "f", "description": prose()}}]);
    record(
        &place,
        &[
            options.clone(),
            json!({"tools": tools, "tool_choice": "required"}),
            json!({}),
            json!({"functions": [tools[0]["function"]], "function_call": {"name": "f"}}),
        ],
    );
    let sent = replayed(&place);
    assert_eq!(sent[3]["tool_choice"]["type"], "function");
    for (name, value) in options.as_object().unwrap() {
        assert_eq!(
            (&sent[0][name], &sent[2][name]),
            (value, &Value::Null),
            "{name}"
        );
    }
    assert_eq!(sent[1]["tool_choice"], "required");
    assert!(sent[1]["tools"].to_string().contains("minItems"));

    // They survive CSV, and the header goes too.
    place.ok("convert trace --out trace.csv");
    assert_eq!(
        column(&place.rows("trace.csv"), "parameters"),
        column(&place.rows("trace"), "parameters")
    );
    let accepted = Arc::new(Mutex::new(Vec::new()));
    let seen = accepted.clone();
    let server = Fake::start(move |call| {
        if call.number > 0 {
            seen.lock()
                .unwrap()
                .extend(call.request.header("accept-encoding").map(String::from));
        }
        serve(call);
    });
    place.replay("trace.csv", &server.url, "--concurrency 1");
    assert_eq!(*accepted.lock().unwrap(), ["gzip, zstd"; 4]);
}

#[test]
fn a_refused_option_and_an_unlisted_field_withhold_a_pass_and_the_other_options_still_go() {
    let place = Place::new();
    record(
        &place,
        &[json!({"top_k": 20, "top_p": 0.9}), json!({"acme_turbo": 7})],
    );
    assert!(!json!(place.rows("trace")).to_string().contains("acme"));
    let strict = Fake::start(|call| match call.body["top_k"] {
        Value::Null => serve(call),
        _ => call.answer(400, json!({})),
    });
    let line = format!(
        "replay trace --target {} --out run.parquet --concurrency 1 --slo 'errors<90%' {ANY_LAG}",
        strict.url
    );
    place.run(&line).assert(
        3,
        &[
            "refuses top_k",
            "an option that the server refuses",
            "does not know",
        ],
    );
    assert_eq!(strict.load()[0]["top_p"], 0.9);
}

#[test]
fn a_server_compiles_as_many_grammars_as_in_production_and_new_ones_in_each_run() {
    let place = Place::new();
    let schema = |name: &str| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"properties": {name: {}}}}}});
    record(
        &place,
        &[
            schema("a"),
            schema("b"),
            schema("a"),
            json!({"guided_grammar": "root ::= [a-z]+"}),
        ],
    );
    assert_eq!(
        column(&place.rows("trace"), "grammar"),
        json!(["schema", "schema", "schema", "ebnf"])
    );
    let (first, second) = (replayed(&place), replayed(&place));
    assert_eq!(first[0]["response_format"], first[2]["response_format"]);
    let all = [&first[..3], &second[..3]].concat();
    assert_eq!(
        all.iter()
            .map(|body| body["response_format"].to_string())
            .collect::<BTreeSet<_>>()
            .len(),
        4
    );
    assert!(
        first[3]["guided_grammar"]
            .as_str()
            .unwrap()
            .starts_with("root ::=")
    );
}

#[test]
fn any_json_goes_as_a_schema_only_where_it_would_end_the_reply() {
    let place = Place::new();
    record(
        &place,
        &[json!({"response_format": {"type": "json_object"}})],
    );
    let server = Fake::start(|call| {
        if call.body["response_format"]["type"] == "json_object" {
            call.stream(5, Value::Null)
        } else {
            serve(call)
        }
    });
    place.replay("trace", &server.url, "");
    assert_eq!(server.load()[0]["response_format"]["type"], "json_schema");
    assert_eq!(
        replayed(&place)[0]["response_format"]["type"],
        "json_object"
    );
}

#[test]
fn marks_for_caching_stand_where_they_stood() {
    let place = Place::new();
    let marked = json!({"type": "text", "text": prose(), "cache_control": {"type": "ephemeral", "ttl": "1h"}});
    let question = json!({"type": "text", "text": prose()});
    record(
        &place,
        &[
            json!({"messages": [{"role": "system", "content": [marked]}, {"role": "user", "content": [marked, question]}]}),
        ],
    );
    let messages = replayed(&place)[0]["messages"].take();
    let marks = |message: usize| {
        column(
            messages[message]["content"].as_array().unwrap(),
            "cache_control",
        )
    };
    assert_eq!(
        [marks(0), marks(1)],
        [
            json!([marked["cache_control"]]),
            json!([marked["cache_control"], null])
        ]
    );
}

/// A WAV file of silence, with 8,000 samples of one byte a second.
fn wav(ms: u32) -> Vec<u8> {
    let numbers = |numbers: &[u32]| {
        numbers
            .iter()
            .flat_map(|number| number.to_le_bytes())
            .collect::<Vec<u8>>()
    };
    let form = numbers(&[16, 0x1_0001, 8000, 8000, 0x8_0001]);
    [
        b"RIFF",
        &numbers(&[36 + 8 * ms])[..],
        b"WAVEfmt ",
        &form,
        b"data",
        &numbers(&[8 * ms]),
        &vec![128; 8 * ms as usize],
    ]
    .concat()
}

#[test]
fn a_sound_and_a_video_go_as_files_of_their_length_and_size() {
    let place = Place::new();
    let rows = [("audio", 20_044), ("video", 50_000)].map(|(kind, bytes)| json!({
        "id": bytes, "arrival": "2026-01-01T00:00:00Z", "model": "m", "stream": true, "outcome": "ok", "input_tokens": 150,
        "output_tokens": 5, "parts": ["user", kind], "part_bytes": [200, bytes], "media_ms": [2400],
        "video_widths": [322], "video_heights": [180],
    }));
    place.write_rows("made.jsonl", rows);
    // A recorder before the server measures the stand-ins as it would real files.
    let server = Fake::start(serve);
    let recorder = place.recorder(&server.url, "");
    place.replay("made.jsonl", &recorder.url, "--concurrency 1");
    recorder.stop();
    assert_eq!(
        column(&place.rows("run.parquet"), "input_tokens"),
        json!([150, 150])
    );
    let seen = place.rows("trace");
    let last: Vec<Value> = seen[seen.len() - 2..]
        .iter()
        .map(|row| {
            json!([
                row["parts"][1],
                row["part_bytes"][1],
                row["media_ms"],
                row["video_widths"]
            ])
        })
        .collect();
    assert_eq!(
        last,
        [
            json!(["audio", 20_044, [2400], []]),
            json!(["video", 50_000, [2400], [322]])
        ]
    );
}

#[test]
fn a_linked_sound_and_a_video_that_cannot_be_read_are_losses() {
    let with = |block: Value| json!({"messages": [{"role": "user", "content": [{"type": "text", "text": prose()}, block]}]});
    for block in [
        json!({"type": "audio_url", "audio_url": {"url": "https://example.com/a.wav"}}),
        json!({"type": "video_url", "video_url": {"url": format!("data:video/mp4;base64,{}", STANDARD.encode([7; 900]))}}),
    ] {
        let place = Place::new();
        record(&place, &[with(block)]);
        let server = Fake::start(serve);
        let line = format!(
            "replay trace --target {} --out run.parquet --slo 'errors<90%' {ANY_LAG}",
            server.url
        );
        place
            .run(&line)
            .assert(3, &["audio, video or files, sent as text"]);
    }
}

#[test]
fn a_transcription_is_recorded_and_replayed_as_a_form_with_a_sound() {
    let (url, requests) = Upstream::serving(|request, peer| {
        let is_form = request
            .header("content-type")
            .is_some_and(|kind| kind.starts_with("multipart/form-data; boundary="));
        peer.send(if is_form {
            reply(200, "one two three four")
        } else {
            reply(404, "{}")
        });
    });
    let field = |name: &str, value: &[u8]| {
        [
            format!("--x\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n").as_bytes(),
            value,
            b"\r\n",
        ]
        .concat()
    };
    let form = [
        field("model", b"whisper"),
        field("file", &wav(3000)),
        field("language", b"cy"),
        field("response_format", b"text"),
        b"--x--\r\n".into(),
    ]
    .concat();
    let place = Place::new();
    let recorder = place.recorder(&url, "");
    recorder.connect().exchange(post(
        "/v1/audio/transcriptions",
        "content-type: multipart/form-data; boundary=x\r\n",
        form,
    ));
    recorder.stop();
    let row = place.rows("trace").remove(0);
    assert_eq!(
        json!([
            row["api"],
            row["class"],
            row["outcome"],
            row["media_ms"],
            row["output_tokens"],
            row["parameters"]
        ]),
        json!([
            "transcriptions",
            "transcription",
            "ok",
            [3000],
            4,
            ["language=true", "response_format=text"]
        ])
    );

    let second = Place::new();
    let recorder = second.recorder(&url, "");
    place.replay("trace", &recorder.url, "");
    recorder.stop();
    let again = second.rows("trace").pop().unwrap();
    for name in ["api", "model", "media_ms", "part_bytes", "parameters"] {
        assert_eq!(again[name], row[name], "{name}");
    }
    drop(requests);
}

#[test]
fn a_cap_that_the_responses_api_refuses_is_raised() {
    let server = Fake::start(|call| {
        let Some(cap) = call.body["max_output_tokens"].as_u64() else {
            return call.as_usual();
        };
        let usage = json!({"input_tokens": call.body["input"].to_string().split(' ').count(), "output_tokens": cap});
        call.answer(
            if cap < 16 { 400 } else { 200 },
            json!({"usage": usage, "output": []}),
        );
    });
    let place = Place::new();
    place.write("two.csv", "time_s,isl,osl\n0,50,5\n0.01,50,40\n");
    place.replay("two.csv", &server.url, "--api responses --concurrency 1");
    let rows = place.rows("run.parquet");
    assert_eq!(
        [column(&rows, "outcome"), column(&rows, "output_tokens")],
        [json!(["ok", "ok"]), json!([16, 40])]
    );
}

#[test]
fn a_logs_options_are_kept_even_without_its_prompt() {
    let place = Place::new();
    place.write_rows("litellm.jsonl", [json!({
        "id": "a", "call_type": "acompletion", "startTime": 1_767_603_600.5, "endTime": 1_767_603_601.5, "status": "success",
        "prompt_tokens": 50, "completion_tokens": 5, "messages": [{"role": "user", "content": "redacted-by-litellm"}],
        "model_parameters": {"temperature": 0.2, "max_retries": 2, "extra_body": {"top_k": 5}, "stop": ["END"]},
    })]);
    let row = place.rows("litellm.jsonl").remove(0);
    assert_eq!(
        [&row["parameters"], &row["options"]],
        [&json!(["top_k=5", "stop=3", "temperature=0.2"]), &json!([])]
    );
}
