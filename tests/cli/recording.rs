//! What goes into a row.

use std::io::Write;

use serde_json::{Value, json};

use crate::mock::*;
use crate::support::{Place, column, repository};

#[test]
fn every_transcript_of_a_real_server_passes_unchanged_and_gives_the_right_row() {
    let mut transcripts: Vec<_> = std::fs::read_dir(repository("fixtures/wire"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    transcripts.sort();
    assert_eq!(transcripts.len(), 30);
    let (place, upstream) = (Place::new(), Upstream::new());
    for path in transcripts {
        let (name, text) = (
            path.file_stem().unwrap().to_str().unwrap(),
            std::fs::read_to_string(&path).unwrap(),
        );
        let (request, response) = text.split_once("\n### response\n").unwrap();
        let recorder = place.recorder(&upstream.url, "");
        let mut client = recorder.connect();
        client.send(
            request.trim_end_matches('\n').to_string()
                + if request.starts_with("GET") {
                    "\n\n"
                } else {
                    ""
                },
        );
        let (mut server, received) = upstream.next_request();
        assert!(request.contains(&received.text()), "{name}");
        server.send(response);
        let reply = client.message().unwrap();
        assert!(
            reply.whole && reply.text().lines().all(|line| response.contains(line)),
            "{name}"
        );
        recorder.stop();

        let fields = [
            "api",
            "outcome",
            "stream",
            "input_tokens",
            "output_tokens",
            "cached_tokens",
            "output_source",
        ];
        let rows = place.rows("trace");
        let (server, kind) = name.split_once('-').unwrap();
        let (api, stream, cached) = (
            kind.split('-').next().unwrap(),
            kind.contains("stream"),
            if server == "llama" { 32 } else { 0 },
        );
        let expected = match (kind, name) {
            ("models" | "tokenize" | "error-bad-json" | "error-bad-request", _) => {
                assert_eq!(rows, [] as [Value; 0], "{name}");
                continue;
            }
            ("error-context" | "error-embeddings", _) => {
                assert_eq!(
                    (&rows[0]["outcome"], &rows[0]["status"]),
                    (&json!("http_error"), &json!(reply.status())),
                    "{name}"
                );
                std::fs::remove_dir_all(place.path("trace")).unwrap();
                continue;
            }
            ("chat-stream", _) => json!([api, "ok", true, 11, 4, null, "estimate"]),
            (_, "llama-completions-stream") => json!([api, "ok", true, 5, 4, 4, "usage"]),
            ("completions" | "completions-stream", _) => {
                json!([api, "ok", stream, 5, 4, 0, "usage"])
            }
            ("responses-stream", _) => json!([api, "ok", true, 33, 2, cached, "usage"]),
            _ => json!([api, "ok", stream, 33, 4, cached, "usage"]),
        };
        assert_eq!(
            fields
                .iter()
                .map(|field| rows[0][field].clone())
                .collect::<Value>(),
            expected,
            "{name}"
        );
        assert_eq!(
            (rows.len(), rows[0]["ttft_us"].is_i64(), &rows[0]["model"]),
            (1, stream, &json!("smollm2")),
            "{name}"
        );
        std::fs::remove_dir_all(place.path("trace")).unwrap();
    }
}

#[test]
fn a_class_comes_from_the_header_then_the_rules_then_the_shape() {
    let place = Place::new();
    place.write(
        "classes.toml",
        "[[class]]\nname = 'search'\nheader = { X-Team = 'search*' }\n[[class]]\nname = \
         'tiny'\nmax_input_tokens = 20\n",
    );
    let recorder = place.recorder(&Upstream::streaming(), "--classes classes.toml");
    let mut client = recorder.connect();
    for (headers, words) in [
        ("x-tailgate-class: mine\r\nx-team: search\r\n", 1),
        ("x-team: search-eu\r\n", 1),
        ("x-tailgate-class: two words\r\n", 1),
        ("", 100),
        ("", 2000),
    ] {
        client.exchange(chat(
            headers,
            CHAT.replace("hello", &"hello ".repeat(words)),
        ));
    }
    recorder.stop();
    assert_eq!(
        column(&place.rows("trace"), "class"),
        json!(["mine", "search", "tiny", "chat-short", "chat-medium"])
    );
    place.write(
        "later.toml",
        "[[class]]\nname = 'long'\nmin_input_tokens = 50\n",
    );
    place.ok("convert trace --classes later.toml --out later.parquet");
    assert_eq!(
        column(&place.rows("later.parquet"), "class"),
        json!(["mine", "search", "tiny", "long", "long"])
    );
}

#[test]
fn injected_usage_makes_rows_exact_and_the_client_sees_none_of_it() {
    let place = Place::new();
    let sim = place.sim("--speed 100");
    let (recorder, body) = (
        place.recorder(&sim.url, "--inject-usage"),
        CHAT.replace("\"m\"", "\"m\",\"max_tokens\":5"),
    );
    let without_time = |reply: Message| {
        reply
            .text()
            .split("\"created\":")
            .map(|piece| piece.trim_start_matches(char::is_numeric))
            .collect::<String>()
    };
    for body in [
        body.clone(),
        body.replace("true", "true,\"stream_options\":{\"include_usage\":true}"),
    ] {
        let [direct, proxied] = [&sim, &recorder]
            .map(|server| without_time(server.connect().exchange(chat("", &body))));
        assert_eq!(direct, proxied);
    }
    assert!(recorder.stop().contains("100.0% exact"));
    assert_eq!(column(&place.rows("trace"), "output_tokens"), json!([5, 5]));
}

#[test]
fn a_tokenizer_counts_where_the_server_does_not() {
    let place = Place::new();
    let model = json!({"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"});
    place.write("tokenizer.json", json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}).to_string());
    let recorder = place.recorder(&Upstream::streaming(), "--tokenizer tokenizer.json");
    recorder.connect().exchange(post(
        "/v1/completions",
        "",
        json!({"stream": true, "prompt": "a-b.c ".repeat(20_000)}).to_string(),
    ));
    assert!(recorder.stop().contains("100.0% by --tokenizer"));
    let row = &place.rows("trace")[0];
    assert_eq!(
        (
            &row["input_tokens"],
            &row["output_tokens"],
            &row["input_source"]
        ),
        (&json!(20_000), &json!(1), &json!("tokenizer"))
    );
}

#[test]
fn compressed_bodies_pass_untouched_and_are_read() {
    let gzip = |text: &str| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder
            .write_all(text.as_bytes())
            .and_then(|()| encoder.finish())
            .unwrap()
    };
    let (place, upstream) = (Place::new(), Upstream::new());
    let (recorder, stream) = (
        place.recorder(&upstream.url, "--inject-usage"),
        gzip(&[TOKEN, TOKEN, DONE].concat()),
    );
    let mut client = recorder.connect();
    client.send(chat("content-encoding: gzip\r\n", gzip(CHAT)));
    let (mut server, request) = upstream.next_request();
    server
        .send(STREAM_HEAD.replace("\r\n\r\n", "\r\ncontent-encoding: gzip\r\n\r\n"))
        .send_chunk(&stream)
        .send_chunk("");
    assert_eq!(
        (request.body, client.message().unwrap().body),
        (gzip(CHAT), stream)
    );
    recorder.stop();
    let row = &place.rows("trace")[0];
    assert_eq!(
        (&row["part_bytes"], &row["output_tokens"]),
        (&json!([5]), &json!(2))
    );
}

#[test]
fn a_body_that_cannot_be_inspected_costs_a_counted_row_and_never_the_request() {
    let (place, (url, requests)) = (
        Place::new(),
        Upstream::serving(|_, peer| peer.send_stream(&[TOKEN, DONE])),
    );
    let recorder = place.recorder(
        &url,
        "--inspection-limit 2MiB --inspection-memory 1MiB --inject-usage",
    );
    let of_size = |bytes| CHAT.replace("hello", &"x".repeat(bytes));
    for (body, reason) in [
        ("{not json".into(), "unparsable"),
        (of_size(3 << 20), "too_large"),
        (of_size(3 << 19), "memory"),
    ] {
        assert!(recorder.connect().exchange(chat("", &body)).whole);
        assert!(requests.recv().unwrap().body == body.as_bytes());
        recorder.wait_for_metric(&format!("rows_dropped_total{{reason=\"{reason}\"}} 1"));
    }
    recorder.connect().exchange(chat("", CHAT));
    recorder.wait_for_metric("rows_written_total 1");
}

#[test]
fn a_prompt_of_32_mib_is_recorded_by_default() {
    let place = Place::new();
    let recorder = place.recorder(&Upstream::streaming(), "");
    recorder
        .connect()
        .exchange(chat("", CHAT.replace("hello", &"word ".repeat(7_000_000))));
    recorder.stop();
    assert_eq!(place.rows("trace")[0]["part_bytes"], json!([35_000_000]));
}

#[test]
fn a_sample_keeps_conversations_whole() {
    let place = Place::new();
    place.write("key", "0123456789abcdef0123456789abcdef\n");
    let recorder = place.recorder(&Upstream::streaming(), "--sample 50% --hash-key-file key");
    let mut client = recorder.connect();
    for conversation in 0..60 {
        let mut messages = vec![json!({"role": "system", "content": "same"})];
        for _ in 0..3 {
            messages.push(json!({"role": "user", "content": format!("question {conversation}")}));
            client.exchange(chat(
                &format!("x-tailgate-class: c{conversation}\r\n"),
                json!({"stream": true, "messages": messages}).to_string(),
            ));
            messages.push(json!({"role": "assistant", "content": "word"}));
        }
    }
    recorder.stop();
    let classes = place.summary("trace")["classes"]
        .as_array()
        .unwrap()
        .clone();
    assert!(
        (20..40).contains(&classes.len()) && classes.iter().all(|class| class["requests"] == 3),
        "{}",
        classes.len()
    );
}

#[test]
fn a_reply_that_outgrows_the_memory_budget_costs_a_counted_row_and_not_a_wrong_one() {
    let (url, _) = Upstream::serving(|_, peer| {
        peer.send_stream(&["data: ", &"x".repeat(2 << 20), "\n\n", DONE])
    });
    let place = Place::new();
    let recorder = place.recorder(&url, "--inspection-memory 1MiB");
    assert!(recorder.connect().exchange(chat("", CHAT)).whole);
    assert!(
        recorder
            .stop()
            .contains("recorded 0 rows from 1 request; dropped: 1 memory")
    );
}
