use std::io::Write;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::digest::ReplyDigest;
use super::json::Json;
use super::outgoing::{Message, Outgoing, ServerFields};
use super::usage_injection::{UsageFilter, inject};
use super::*;
use crate::keyword::Keyword;
use crate::testing::seeded;
use crate::trace::{Outcome, Part, Shape};

const SSE: &str = "text/event-stream; charset=utf-8";
const DONE: &str = "data: [DONE]\n\n";
const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":9,\"completion_tokens\":2}}\n\n";

fn delta(delta: Value) -> String {
    format!(
        "data: {}\n\n",
        json!({"choices": [{"index": 0, "delta": delta}]})
    )
}

fn token(text: &str) -> String {
    delta(json!({"content": text}))
}

/// Each piece arrives 100 µs after the one before.
fn read_as(
    api: Api,
    [content_type, content_encoding]: [&str; 2],
    pieces: &[impl AsRef<[u8]>],
    ending: Ending,
) -> Observed {
    let mut reader = ReplyReader::new(
        api,
        &ReplyHead {
            status: 200,
            content_type,
            content_encoding,
        },
        Keep {
            digest: true,
            text: true,
            model: true,
        },
    );
    pieces
        .iter()
        .zip(0..)
        .for_each(|(chunk, index)| reader.feed(chunk.as_ref(), index * 100));
    reader.finish(ending, 10_000)
}

fn chat(pieces: &[&str]) -> Observed {
    read_as(Api::Chat, [SSE, ""], pieces, Ending::BodyEnded)
}

#[test]
fn role_chunks_comments_and_usage_are_not_tokens() {
    let seen = chat(&[
        &delta(json!({"role": "assistant", "content": null})),
        ":\n\n",
        ": keep-alive\n\n",
        &token("a"),
        &token(""),
        &token("b"),
        USAGE,
        DONE,
    ]);
    assert_eq!(
        (seen.outcome, seen.first_output_us, seen.end_us),
        (Some(Outcome::Ok), Some(300), 500)
    );
    assert_eq!(
        (seen.gaps_us, seen.input_tokens, seen.output_tokens),
        (vec![200], Some(9), Some(2))
    );
}

#[test]
fn reasoning_starts_the_clock_and_visible_text_has_its_own() {
    for key in ["reasoning", "reasoning_content"] {
        let thought = delta(json!({key: "hm"}));
        let seen = chat(&[":\n\n", &thought, &token("a"), DONE]);
        assert_eq!(
            (seen.first_output_us, seen.first_text_us, seen.digest),
            (Some(100), Some(200), Some(ReplyDigest::of("a", "")))
        );
        let only = chat(&[&thought, DONE]);
        assert_eq!(
            (only.outcome, only.first_output_us, only.first_text_us),
            (Some(Outcome::Ok), Some(0), None)
        );
    }
}

#[test]
fn tool_calls_are_output_and_digest_as_they_come_back_in_a_prompt() {
    let call = |function: Value| delta(json!({"tool_calls": [{"index": 0, "function": function}]}));
    let seen = chat(&[
        ":\n\n",
        &call(json!({"name": "find"})),
        &call(json!({"arguments": "{\"q\": "})),
        &call(json!({"arguments": "1}"})),
        DONE,
    ]);
    assert_eq!((seen.first_output_us, seen.gaps_us.len()), (Some(100), 2));
    let follow_up = br#"{"messages":[{"role":"assistant","content":[
        {"type":"tool_use","name":"find","input":{"q":1}}
    ]}]}"#;
    let body = Json::parse(follow_up).unwrap();
    let part = &Request::read(Api::Messages, "", &body).unwrap().parts[0];
    assert_eq!(seen.digest, Some(ReplyDigest::of(&part.text, &part.calls)));
}

#[test]
fn arguments_digest_the_same_however_they_are_escaped_or_split() {
    for streamed in [r#"{"a": "x\ny \u00e9 \\n \"q\""}"#, ""] {
        let sent_back =
            Json::parse(if streamed.is_empty() { "{}" } else { streamed }.as_bytes()).unwrap();
        for split in 0..=streamed.len() {
            let mut digest = ReplyDigest::default();
            ["find", &streamed[..split], &streamed[split..]]
                .iter()
                .for_each(|piece| digest.add_call(piece));
            assert_eq!(
                digest.finish(),
                ReplyDigest::of("", &format!("find{sent_back}"))
            );
        }
    }
}

#[test]
fn a_stream_that_breaks_between_two_choices_is_truncated() {
    for (n, outcome) in [(1, Outcome::Ok), (2, Outcome::Truncated)] {
        let mut row = crate::trace::Row {
            shape: Shape {
                n: Some(n),
                ..Shape::default()
            },
            ..Default::default()
        };
        let first = "data: {\"choices\":[{\"text\":\"a\",\"finish_reason\":\"stop\"}]}\n\n";
        read_as(
            Api::Completions,
            [SSE, ""],
            &[first],
            Ending::ConnectionBroke,
        )
        .write_to(&mut row);
        assert_eq!(row.served.outcome, Some(outcome));
    }
}

#[test]
fn half_a_character_does_not_make_a_prompt_unreadable() {
    let bytes = br#""\ud83d\ude00 \ud83d \\ud83d \ude00""#;
    assert_eq!(
        Json::parse(bytes).unwrap().text(),
        Some("😀 \u{fffd} \\ud83d \u{fffd}")
    );
}

#[test]
fn every_spelling_and_every_split_of_a_stream_reads_the_same() {
    let typical = [token("é€😀"), token("b"), USAGE.into(), DONE.into()].concat();
    let essentials = |seen: Observed| (seen.outcome, seen.text, seen.output_tokens);
    let multi_line = typical.replace("{\"choices\"", "{\ndata: \"choices\"");
    for stream in [
        typical.replace('\n', "\r\n"),
        typical.replace('\n', "\r"),
        typical.replace("data: ", "data:"),
        multi_line,
        format!("\u{feff}{typical}"),
        typical.trim_end().into(),
    ] {
        for split in 0..stream.len() {
            let (first, second) = stream.as_bytes().split_at(split);
            let seen = read_as(Api::Chat, [SSE, ""], &[first, second], Ending::BodyEnded);
            assert_eq!(
                essentials(seen),
                (Some(Outcome::Ok), "é€😀b".into(), Some(2)),
                "{stream:?} at {split}"
            );
        }
    }
}

#[test]
fn usage_is_read_beside_a_choice_too() {
    let last = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"length\"}],\"usage\":{\"\
                prompt_tokens\":9,\"completion_tokens\":1}}\n\n";
    let seen = chat(&[&token("a"), last]);
    assert_eq!(
        (seen.outcome, seen.output_tokens, seen.end_us),
        (Some(Outcome::Ok), Some(1), 0)
    );
}

#[test]
fn a_usage_that_counts_only_one_of_several_choices_is_noticed() {
    for (reported, exact, estimated) in [(8, Some(8), 8), (4, None, 8)] {
        let choices = [0, 1].map(|index| json!({"index": index, "text": "four short plain words"}));
        let body =
            json!({"choices": choices, "usage": {"completion_tokens": reported}}).to_string();
        let seen = read_as(
            Api::Completions,
            ["application/json", ""],
            &[body],
            Ending::BodyEnded,
        );
        assert_eq!(
            (
                seen.output_tokens,
                seen.output_tokens.or(seen.estimated_output_tokens)
            ),
            (exact, Some(estimated))
        );
    }
}

#[test]
fn an_error_inside_a_200_is_a_failure() {
    let error = "data: {\"error\":{\"message\":\"x\"}}\n\n";
    let document = |body: &str| {
        read_as(
            Api::Chat,
            ["application/json", ""],
            &[body],
            Ending::BodyEnded,
        )
    };
    for seen in [
        chat(&[error]),
        chat(&[&token("a"), error, DONE]),
        document(r#"{"error":"x"}"#),
        document(r#"{"object":"error"}"#),
        document("<html>"),
    ] {
        assert_eq!(seen.outcome, Some(Outcome::StreamError));
    }
}

#[test]
fn how_a_stream_stops_decides_its_outcome_unless_all_output_was_there() {
    use Ending::*;
    use Outcome::*;
    for (ending, outcome) in [
        (BodyEnded, Truncated),
        (ConnectionBroke, Truncated),
        (ClientLeft, Cancelled),
        (TimedOut, Timeout),
    ] {
        assert_eq!(
            read_as(Api::Chat, [SSE, ""], &[token("a")], ending).outcome,
            Some(outcome)
        );
        assert_eq!(
            read_as(Api::Chat, [SSE, ""], &[token("a"), DONE.into()], ending).outcome,
            Some(Ok)
        );
    }
}

#[test]
fn a_compressed_stream_is_read_event_by_event_and_a_bomb_is_not() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    let pieces = [token("a"), token("b"), USAGE.into(), DONE.into()].map(|event| {
        gzip.write_all(event.as_bytes())
            .and_then(|()| gzip.flush())
            .unwrap();
        std::mem::take(gzip.get_mut())
    });
    let seen = read_as(Api::Chat, [SSE, "gzip"], &pieces, Ending::BodyEnded);
    assert_eq!((seen.gaps_us, seen.output_tokens), (vec![100], Some(2)));
    let bomb = zstd::encode_all(&vec![b' '; 64 << 20][..], 1).unwrap();
    let seen = read_as(Api::Chat, [SSE, "zstd"], &[bomb], Ending::BodyEnded);
    assert_eq!(
        (seen.outcome, seen.estimated_output_tokens),
        (Some(Outcome::Ok), None)
    );
}

#[test]
fn a_huge_document_is_not_held_and_still_gives_its_usage() {
    let mut reader = ReplyReader::new(
        Api::Embeddings,
        &ReplyHead {
            status: 200,
            content_type: "application/json",
            content_encoding: "",
        },
        Keep::default(),
    );
    reader.feed(br#"{"data":[{"embedding":["#, 0);
    (0..200).for_each(|_| reader.feed("0.1,".repeat(10_000).as_bytes(), 0));
    assert!(reader.buffered_bytes() < 64 << 10);
    reader.feed(br#"0]}],"usage": {"prompt_tokens":77}}"#, 0);
    assert_eq!(reader.finish(Ending::BodyEnded, 0).input_tokens, Some(77));
}

#[test]
fn native_streams_give_their_tokens_and_counts() {
    let sglang = |text, tokens, finish: Value| {
        format!(
            "data: {}\n\n",
            json!({
                "text": text,
                "meta_info": {
                    "prompt_tokens": 7,
                    "completion_tokens": tokens,
                    "finish_reason": finish,
                },
            })
        )
    };
    let cases = [
        (
            Api::OllamaChat,
            "application/x-ndjson",
            vec![
                "{\"message\":{\"content\":\"a\"}}\n".into(),
                "{\"message\":{\"content\":\" \
                 b\"},\"done\":true,\"prompt_eval_count\":7,\"eval_count\":2}\n"
                    .into(),
            ],
            Some(7),
        ),
        (
            Api::TgiGenerate,
            SSE,
            vec![
                "data:{\"token\":{\"text\":\"a\"},\"generated_text\":null}\n\n".into(),
                "data:{\"token\":{\"text\":\" b\"},\"generated_text\":\"a \
                 b\",\"details\":{\"generated_tokens\":2,\"input_length\":7}}\n\n"
                    .into(),
            ],
            Some(7),
        ),
        (
            Api::SglangGenerate,
            SSE,
            vec![
                sglang("a", 1, Value::Null),
                sglang("a b", 2, json!({"type": "length"})),
            ],
            Some(7),
        ),
        (
            Api::TritonGenerate,
            SSE,
            vec![
                "data: {\"text_output\":\"a\"}\n\n".into(),
                "data: {\"text_output\":\" b\"}\n\n".into(),
            ],
            None,
        ),
    ];
    for (api, content_type, pieces, input) in cases {
        let seen = read_as(api, [content_type, ""], &pieces, Ending::BodyEnded);
        let output = seen.output_tokens.or(seen.estimated_output_tokens);
        assert_eq!(
            (
                seen.outcome,
                &*seen.text,
                seen.gaps_us,
                seen.input_tokens,
                output
            ),
            (Some(Outcome::Ok), "a b", vec![100], input, Some(2)),
            "{api}"
        );
    }
}

#[test]
fn what_we_write_in_any_api_reads_back_as_the_same_shape() {
    for &api in Api::ALL.iter().filter(|api| !api.transcribes()) {
        let text = |role| Message::of_text(role, "some words".into());
        let parts = match api {
            Api::Rerank => vec![Part::Query, Part::Input, Part::Input],
            _ if !api.generates() => vec![Part::Input; 2],
            _ if api.has_messages() => vec![Part::System, Part::User, Part::Assistant, Part::User],
            _ => vec![Part::Prompt],
        };
        let server = ServerFields {
            version_path: "/v1",
            chat_cap_field: "max_completion_tokens",
            include_usage: true,
            ignore_eos: true,
            min_tokens: true,
        };
        let rich = api.has_messages();
        let tools = vec!["words".to_string(); if rich { 2 } else { 0 }];
        let messages = parts.iter().copied().map(text).collect();
        let plain = Outgoing::plain(api, "m", server, messages, 33);
        let outgoing = Outgoing {
            stream: api.generates(),
            structured: rich,
            tools,
            ..plain
        };
        let path = outgoing.path();
        let bytes = outgoing.into_body(&Default::default());
        let body = Json::parse(&bytes).unwrap();
        let read = Request::read(api_of(&path).unwrap(), &path, &body).unwrap();
        assert_eq!(
            (read.api, read.stream, read.max_tokens),
            (api, api.generates(), api.generates().then_some(33))
        );
        assert_eq!(
            (read.tools, read.options.grammar.is_some()),
            (if rich { 2 } else { 0 }, rich),
            "{api}"
        );
        assert_eq!(
            read.parts
                .iter()
                .map(|part| part.kind)
                .filter(|kind| *kind != Part::Tools)
                .collect::<Vec<_>>(),
            parts,
            "{api}"
        );
    }
}

#[test]
fn only_inference_routes_are_recognised() {
    assert_eq!(
        api_of("/openai/deployments/x/chat/completions"),
        Some(Api::Chat)
    );
    for path in [
        "/v1/models",
        "/v1/messages/count_tokens",
        "/v1/threads/t/messages",
        "/v1/responses/id/cancel",
        "/",
        "*",
    ] {
        assert_eq!(api_of(path), None, "{path}");
    }
}

#[test]
fn injection_changes_one_field_and_the_filter_removes_one_event() {
    let injected =
        |body: &str| inject(body.as_bytes()).map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(
        injected(r#" { "stream": true }"#).unwrap(),
        r#" {"stream_options":{"include_usage":true}, "stream": true }"#
    );
    assert_eq!(
        injected(r#"{"stream":true,"stream_options": null }"#).unwrap(),
        r#"{"stream":true,"stream_options": {"include_usage":true} }"#
    );
    for unchanged in [
        r#"{"stream":false}"#,
        r#"{"stream":true,"stream_options":{"include_usage":true}}"#,
        "[",
        "",
    ] {
        assert_eq!(injected(unchanged), None);
    }
    let with_choice = "data: {\"choices\":[{\"text\":\"\",\"finish_reason\":\"stop\"}],\"usage\":\
                       {\"prompt_tokens\":1}}\n\n";
    assert_eq!(
        UsageFilter::default().filter(
            USAGE
                .replace("[]", r#"[{"index":0,"delta":{"content":null}}]"#)
                .as_bytes()
        ),
        b""
    );
    for newline in ["\n", "\r\n"] {
        let [stream, expected] = [USAGE, ""].map(|usage| {
            [":\n\n", &token("a"), with_choice, usage, DONE]
                .concat()
                .replace('\n', newline)
        });
        for step in 1..=stream.len() {
            let mut filter = UsageFilter::default();
            assert_eq!(
                stream
                    .as_bytes()
                    .chunks(step)
                    .flat_map(|piece| filter.filter(piece))
                    .collect::<Vec<_>>(),
                expected.as_bytes()
            );
        }
    }
}

fn fragments(choices: &'static [&'static str]) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop::sample::select(choices), 0..30)
        .prop_map(|pieces| pieces.concat().into_bytes())
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn any_reply_reads_the_same_however_it_is_split(
        selector: u8,
        step in 1usize..9,
        bytes in fragments(&[
            "data:",
            " ",
            "\n",
            "\r",
            "\n\n",
            ":",
            "é",
            "[DONE]",
            "{}",
            "\u{feff}",
            USAGE,
            "{\"response\":\"x\"}",
            "{\"choices\":[{\"text\":\"y\"}]}",
        ]),
    ) {
        robustness::check_reply(selector, step, &bytes);
    }

    #[test]
    fn any_request_is_read_or_refused(
        selector: u8,
        fields in fragments(&[
            "\"stream\":true,",
            "\"stream_options\":{},",
            "\"messages\":[{\"content\":[1,{},\"a\"]},7],",
            "\"prompt\":[[1],[]],",
            "\"input\":[{\"type\":\"x_output\"}],",
            "\"tools\":[0],",
            "\"n\":-1e99,",
        ]),
    ) {
        robustness::check_request(selector, &[b"{", &fields[..], b"\"model\":1}"].concat());
    }
}
