//! The pre-flight tries what a server does, whatever the server is called.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::fake::{Call, Fake, words};
use crate::mock::{DONE, STREAM_HEAD, TOKEN, chat, post, refusing};
use crate::support::{Place, column};

fn exact(place: &Place, what: &str) -> Value {
    place.summary("run.parquet")["audit"][what]["exact"].take()
}

fn not_reproduced(place: &Place) -> String {
    place.summary("run.parquet")["manifest"]["replay"]["not_reproduced"].to_string()
}

fn with_trace(flags: &str) -> Place {
    let place = Place::new();
    place.small_trace(10, flags);
    place
}

#[test]
fn lengths_are_forced_behind_a_gateway_of_any_name() {
    let place = with_trace("");
    let gateway = Fake::start(|call| match call.path {
        "/v1/models" => call.list(json!([{"id": "m", "owned_by": "openai"}])),
        _ => call.as_usual(),
    });
    place
        .replay_serially(&gateway.url, "")
        .assert(0, &["exact output lengths"]);
    assert_eq!(exact(&place, "output_tokens"), 10);
}

#[test]
fn exact_lengths_are_claimed_only_where_a_long_probe_got_them() {
    let place = Place::new();
    place.ok("synth --requests 3 --rate 9 --output-tokens 90 --out trace.parquet");
    let lengths: [fn(u64) -> u64; 2] = [|_| 100, |cap| cap.min(60)];
    for length in lengths {
        let server = Fake::start(move |call| match call.is_post() {
            true => call.stream(length(call.cap()), Value::Null),
            false => call.as_usual(),
        });
        let ran = place.replay_serially(&server.url, "");
        ran.assert(0, &["output lengths cannot be forced"]);
        assert!(!ran.err.contains("exact"));
    }
}

fn fails_when_forced_past(tokens: u64) -> Fake {
    Fake::start(
        move |call| match call.is_post() && call.output_tokens() > tokens {
            true => {
                let events = format!("{TOKEN}data: {}\n\n{DONE}", json!({"error": {"code": 500}}));
                call.send(format!(
                    "{STREAM_HEAD}{:x}\r\n{events}\r\n0\r\n\r\n",
                    events.len()
                ));
            }
            false => call.as_usual(),
        },
    )
}

#[test]
fn a_server_that_fails_under_ignore_eos_no_longer_gets_it() {
    let place = with_trace("");
    place
        .replay_serially(&fails_when_forced_past(30).url, "")
        .assert(0, &["fails long replies under ignore_eos"]);
    // Past the length of any probe, it is the warm-up that finds it.
    let url = fails_when_forced_past(1500).url;
    let ran = place.run(&format!(
        "sweep --target {url} --output-tokens 2000 --over concurrency --levels 1 --slo \
         'ttft:p95<9s' --out out"
    ));
    ran.assert(3, &["replies fail under ignore_eos (8 stream_error)"]);
}

#[test]
fn a_warm_up_that_fails_throughout_stops_a_check() {
    let place = with_trace("");
    let server = Fake::start(|call| {
        if call.number > 0 {
            call.answer(413, json!({}))
        } else {
            call.as_usual()
        }
    });
    let ran = place.run(&format!(
        "check trace.parquet --baseline {} --candidate {} --out out",
        server.url,
        Fake::plain().url
    ));
    ran.assert(
        3,
        &["baseline warm-up: every request failed (8 http_error 413)"],
    );
    assert_eq!(server.load().len(), 8);
}

#[test]
fn a_system_message_that_is_refused_or_dropped_is_folded_into_the_users() {
    let place = with_trace("--prefix-tokens 50");
    let habits: [fn(&mut Call); 2] = [
        |call| call.answer(400, json!({})),
        |call| {
            call.stream(
                call.cap(),
                json!({"prompt_tokens": words(&call.body["messages"][1]["content"])}),
            )
        },
    ];
    for habit in habits {
        let server = Fake::start(move |call| {
            if call.has_role("system") {
                habit(call)
            } else {
                call.as_usual()
            }
        });
        place
            .replay_serially(&server.url, "")
            .assert(0, &["the system message, folded into the user's"]);
        assert_eq!(exact(&place, "input_tokens"), 10);
    }
}

#[test]
fn a_busy_server_is_waited_for_and_loses_no_feature() {
    let place = Place::new();
    let row = json!({"arrival": "2027-01-01T00:00:00Z", "input_tokens": 99, "output_tokens": 5, "tools": 1, "parts": ["tools", "user"], "part_bytes": [300, 100]});
    place.write_rows("in.jsonl", [row]);
    place.ok("convert in.jsonl --out trace.parquet");
    let began = std::sync::OnceLock::new();
    let server = Fake::start(move |call| {
        let has_tools = call.body["tools"].is_array();
        if has_tools
            && began
                .get_or_init(std::time::Instant::now)
                .elapsed()
                .as_secs()
                < 1
        {
            call.send("HTTP/1.1 429 X\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n");
        } else if has_tools {
            let described = call.body["tools"]
                .as_array()
                .unwrap()
                .iter()
                .map(|tool| words(&tool["function"]["description"]));
            call.stream(
                call.cap(),
                json!({"prompt_tokens": call.prompt_tokens() + described.sum::<u64>()}),
            );
        } else {
            call.as_usual();
        }
    });
    place.replay_serially(&server.url, "").assert(0, &[]);
    assert!(server.load()[0]["tools"].is_array());
}

#[test]
fn any_base_path_works_and_a_query_is_sent_and_never_stored() {
    let place = with_trace("");
    let cases = [
        ("/api/paas/v4", "/api/paas/v4/chat/completions"),
        ("/llm", "/llm/chat/completions"),
        ("/llm", "/llm/v1/chat/completions"),
        (
            "/openai/deployments/m/chat/completions?api-version=hush",
            "/openai/deployments/m/chat/completions?api-version=hush",
        ),
    ];
    for (given, served) in cases {
        let server = Fake::start(move |call| match call.path == served {
            true => call.stream(call.output_tokens(), Value::Null),
            false => call.answer(404, json!({})),
        });
        let ran = place.replay_serially(&format!("{}{given}", server.url), "--model m --json -");
        ran.assert(0, &["\"ok\": 10"]);
        assert!(!format!("{ran:?}").contains("hush"));
    }
}

#[test]
fn a_key_that_cannot_list_models_still_replays() {
    let place = with_trace("");
    let limited = Fake::start(|call| {
        if call.is_post() {
            call.as_usual()
        } else {
            call.answer(401, json!({}))
        }
    });
    place
        .replay_serially(&limited.url, "--model m")
        .assert(0, &[]);
    place
        .replay_serially(&limited.url, "")
        .assert(3, &["HTTP 401", "--model"]);
    place
        .replay_serially(
            &Fake::start(|call| call.answer(401, json!({}))).url,
            "--model m",
        )
        .assert(3, &["HTTP 401"]);
}

#[test]
fn a_model_has_its_own_limits_or_its_base_models() {
    let place = with_trace("");
    for (parent, code) in [(Value::Null, 0), (json!("embed"), 2)] {
        let server = Fake::start(move |call| match call.path {
            "/v1/models" => call.list(
                json!([{"id": "embed", "max_model_len": 100}, {"id": "m", "parent": parent}]),
            ),
            _ => call.as_usual(),
        });
        place
            .replay_serially(&server.url, "--model m")
            .assert(code, &[]);
    }
}

#[test]
fn a_limit_on_the_prompt_alone_is_heeded() {
    let place = with_trace("");
    let cases = [
        (
            "/info",
            json!({"version": "3", "max_total_tokens": 4096, "max_input_tokens": 100}),
        ),
        (
            "/server_info",
            json!({"version": "1", "max_req_input_len": 101}),
        ),
    ];
    for (route, info) in cases {
        let server = Fake::start(move |call| match call.path {
            "/v1/models" => call.list(json!([{"id": "m", "owned_by": "m"}])),
            path if path == route => call.answer(200, info.clone()),
            _ => call.as_usual(),
        });
        place
            .replay_serially(&server.url, "")
            .assert(2, &["limit on prompts", "(100 tokens)"]);
        place
            .replay_serially(&server.url, "--on-overflow clamp")
            .assert(0, &[]);
        let row = &place.rows("run.parquet")[0];
        assert_eq!(
            (&row["input_tokens"], &row["output_tokens"]),
            (&json!(100), &json!(40))
        );
    }
}

#[test]
fn sglangs_router_is_recognised_and_its_cache_reset() {
    let place = with_trace("");
    let router = Fake::start(|call| match call.path {
        "/v1/models" => call.list(json!([{"id": "m", "owned_by": "local"}])),
        "/get_server_info" => call.answer(200, json!({"router_manager": true})),
        path if path.starts_with("/flush_cache") => call.answer(200, json!({})),
        _ => call.as_usual(),
    });
    place
        .replay_serially(&router.url, "--reset-cache")
        .assert(0, &["is sglang"]);
    assert_eq!(router.load()[0]["min_tokens"], 40);
}

#[test]
fn messages_get_min_tokens_where_that_forces_their_length() {
    let place = with_trace("");
    let server = Fake::start(|call| {
        if call.path != "/v1/messages" {
            return call.as_usual();
        }
        let usage = json!({"input_tokens": call.prompt_tokens(), "output_tokens": call.body["min_tokens"].as_u64().unwrap_or(1)});
        call.answer(
            200,
            json!({"content": [{"type": "text", "text": "word"}], "usage": usage}),
        );
    });
    place
        .replay_serially(&server.url, "--api messages")
        .assert(0, &["exact output lengths"]);
    assert_eq!(exact(&place, "output_tokens"), 10);
}

#[test]
fn hits_on_words_that_were_never_sent_are_no_prefix_hits() {
    let place = with_trace("");
    let decode_node = Fake::start(|call| match call.is_post() {
        true => call.stream(
            call.cap(),
            json!({"prompt_tokens_details": {"cached_tokens": call.prompt_tokens() - 1}}),
        ),
        false => call.as_usual(),
    });
    place
        .replay_serially(&decode_node.url, "--json -")
        .assert(0, &["not of prefix hits"]);
    assert_eq!(
        place.summary("run.parquet")["total"]["cached_share"],
        Value::Null
    );
}

#[test]
fn a_failed_connection_says_that_no_proxy_is_used() {
    let ((url, _port), place) = (refusing(), Place::new());
    let ran = place.run_with(
        &format!("export HTTPS_PROXY={url};"),
        &format!("replay --target {url}"),
    );
    ran.assert(3, &["HTTPS_PROXY is set"]);
}

/// Records these requests through `upstream`, as `trace.parquet`.
fn record(place: &Place, upstream: &str, requests: impl Iterator<Item = Vec<u8>>) {
    let recorder = place.recorder(upstream, "");
    let mut client = recorder.connect();
    requests.for_each(|request| assert_eq!(client.exchange(request).status(), 200));
    recorder.stop();
    place.ok("convert trace --out trace.parquet");
}

#[test]
fn adapters_are_reissued_or_named_as_lost_and_so_are_costly_options() {
    let place = Place::new();
    let knows = |names: &'static [&str]| {
        Fake::start(move |call| match call.body["lora_path"].as_str() {
            Some(name) if !names.contains(&name) => call.answer(400, json!({})),
            _ => call.as_usual(),
        })
    };
    let server = knows(&["a", "b"]);
    let ask = |name| {
        let messages = json!([{"role": "user", "content": "one two three"}]);
        chat("", json!({"model": "m", "stream": true, "max_tokens": 5, "lora_path": name, "use_beam_search": true, "messages": messages}).to_string())
    };
    record(&place, &server.url, ["a", "b", "a"].into_iter().map(ask));
    place
        .replay_serially(&server.url, "")
        .assert(0, &["not reproduced in 3 requests: beam search"]);
    assert_eq!(column(&server.load(), "lora_path"), json!(["a", "b", "a"]));
    place
        .replay_serially(&knows(&["a"]).url, "")
        .assert(0, &["not reproduced in 1 request: the LoRA adapter"]);
}

/// Adds two tokens to each input, and refuses one of over 512.
fn embedder(listed: Value) -> Fake {
    Fake::start(move |call| {
        if !call.is_post() {
            return call.list(json!([{"id": "m", "max_model_len": listed}]));
        }
        let tokens: Vec<u64> = call.body["input"]
            .as_array()
            .unwrap()
            .iter()
            .map(|input| words(input) + 2)
            .collect();
        let status = if tokens.iter().any(|tokens| *tokens > 512) {
            400
        } else {
            200
        };
        call.answer(
            status,
            json!({"data": [], "usage": {"prompt_tokens": tokens.iter().sum::<u64>()}}),
        );
    })
}

#[test]
fn a_batch_of_embeddings_keeps_its_options_and_no_input_outgrows_the_context() {
    let place = Place::new();
    let input = ["four ", "two ", "five ", "six "].map(|word| word.repeat(500));
    let body =
        json!({"model": "m", "input": input, "encoding_format": "base64", "dimensions": 256});
    record(
        &place,
        &embedder(json!(512)).url,
        (0..3).map(|_| post("/v1/embeddings", "", body.to_string())),
    );
    for (listed, flags) in [
        (json!(512), ""),
        (json!(512), "--on-overflow clamp"),
        (Value::Null, ""),
    ] {
        let server = embedder(listed);
        place.replay_serially(&server.url, flags).assert(0, &[]);
        assert_eq!(
            (exact(&place, "input_tokens"), not_reproduced(&place)),
            (json!(3), "{}".into())
        );
        let sent = &server.load()[0];
        assert_eq!(
            (&sent["encoding_format"], &sent["dimensions"]),
            (&json!("base64"), &json!(256))
        );
    }
    let server = embedder(json!(300));
    place
        .replay_serially(&server.url, "--on-overflow clamp")
        .assert(0, &[]);
    assert_eq!(
        server.load()[0]["input"]
            .as_array()
            .unwrap()
            .iter()
            .map(words)
            .collect::<Vec<_>>(),
        [298; 4]
    );
}

#[test]
fn metrics_from_several_replicas_in_turn_give_no_figure() {
    let (place, scrapes) = (with_trace(""), AtomicUsize::new(0));
    let balancer = Fake::start(move |call| match call.path {
        "/metrics" => {
            let count = [10, 300][scrapes.fetch_add(1, SeqCst) % 2];
            call.send(crate::mock::reply(
                200,
                &format!(
                    "vllm:num_preemptions_total {count}\nvllm:request_success_total {count}\n"
                ),
            ));
        }
        _ => call.as_usual(),
    });
    let ran = place.replay_serially(&balancer.url, "--json -");
    ran.assert(0, &["several replicas", "--metrics-url"]);
    assert_eq!(ran.json()["runs"][0]["server"], Value::Null);
}
