//! The habits of real servers and gateways, in virtual time.

use serde_json::{Value, json};

use super::*;
use crate::trace::{CountSource, Outcome, Row, Shape};

/// Each event with its time in milliseconds.
type Events = Vec<(i64, Value)>;

fn read_labelled(
    api: Api,
    content_type: &str,
    events: &Events,
    ending: Ending,
    stop_ms: i64,
) -> Row {
    let head = ReplyHead {
        status: 200,
        content_type,
        content_encoding: "",
    };
    let mut reader = ReplyReader::new(api, &head, Keep::default());
    for (ms, event) in events {
        reader.feed(format!("data: {event}\n\n").as_bytes(), ms * 1000);
    }
    let mut row = Row {
        shape: Shape {
            api,
            stream: true,
            ..Shape::default()
        },
        ..Row::default()
    };
    reader.finish(ending, stop_ms * 1000).write_to(&mut row);
    row
}

fn read(api: Api, events: &Events) -> Row {
    read_labelled(api, "text/event-stream", events, Ending::BodyEnded, 9000)
}

fn delta(delta: Value) -> Value {
    json!({"choices": [{"delta": delta}]})
}

/// `count` chunks of `size` words, from `first_ms` on.
fn chunks(count: i64, size: usize, first_ms: i64, every_ms: i64) -> Events {
    (0..count)
        .map(|index| {
            (
                first_ms + index * every_ms,
                delta(json!({"content": " word".repeat(size)})),
            )
        })
        .collect()
}

fn ended(mut events: Events, at_ms: i64, usage: Value) -> Events {
    events.push((
        at_ms,
        json!({"choices": [{"delta": {}, "finish_reason": "length"}]}),
    ));
    events.push((at_ms, json!({"choices": [], "usage": usage})));
    events
}

fn of_tokens(tokens: u32) -> Value {
    json!({"prompt_tokens": 100, "completion_tokens": tokens})
}

#[test]
fn tokens_that_a_parser_swallows_take_time_and_are_no_stall() {
    let row = read(Api::Chat, &ended(chunks(10, 1, 30, 10), 420, of_tokens(40)));
    assert_eq!(
        (row.served.e2e_us, row.served.last_output_us),
        (Some(420_000), Some(120_000))
    );
    assert_eq!(
        (
            row.served.first_chunk_tokens,
            row.served.max_gap_us.map(|us| us / 1000)
        ),
        (Some(1), Some(10))
    );
}

#[test]
fn a_late_finish_reason_is_a_stall_and_no_generation() {
    let row = read(Api::Chat, &ended(chunks(40, 1, 30, 5), 2225, of_tokens(40)));
    assert_eq!(
        (row.served.e2e_us, row.served.max_gap_us),
        (Some(225_000), Some(2_000_000))
    );
}

#[test]
fn tokens_swallowed_after_the_finish_reason_take_time() {
    for (count, words) in [(21, 1), (30, 1), (10, 3)] {
        let mut events = ended(chunks(count, words, 30, 10), 20 + count * 10, of_tokens(40));
        events.last_mut().unwrap().0 = 420;
        assert_eq!(
            read(Api::Chat, &events).served.e2e_us,
            Some(420_000),
            "{count} chunks"
        );
    }
}

#[test]
fn swallowed_tokens_that_are_counted_as_reasoning_take_time() {
    let usage =
        json!({"completion_tokens": 40, "completion_tokens_details": {"reasoning_tokens": 30}});
    let row = read(Api::Chat, &ended(chunks(10, 1, 30, 10), 420, usage));
    assert_eq!(
        (row.served.e2e_us, row.served.first_chunk_tokens),
        (Some(420_000), Some(1))
    );
}

#[test]
fn a_stream_that_hangs_before_its_end_marker_times_out() {
    let events = ended(chunks(4, 1, 30, 5), 45, of_tokens(4));
    let row = read_labelled(
        Api::Chat,
        "text/event-stream",
        &events,
        Ending::TimedOut,
        9000,
    );
    assert_eq!(row.served.outcome, Some(Outcome::Timeout));
}

#[test]
fn the_last_silence_of_a_stream_that_hangs_is_a_stall() {
    for (ending, outcome) in [
        (Ending::ClientLeft, Outcome::Cancelled),
        (Ending::TimedOut, Outcome::Timeout),
    ] {
        let row = read_labelled(
            Api::Chat,
            "text/event-stream",
            &chunks(3, 1, 30, 5),
            ending,
            2040,
        );
        assert_eq!(
            (row.served.outcome, row.served.e2e_us, row.served.max_gap_us),
            (Some(outcome), Some(2_040_000), Some(2_000_000))
        );
    }
}

#[test]
fn what_came_with_the_first_chunk_is_counted_however_it_was_sent() {
    let hidden_reasoning =
        json!({"completion_tokens": 40, "completion_tokens_details": {"reasoning_tokens": 30}});
    let cases = [
        (ended(chunks(2, 20, 220, 200), 420, of_tokens(40)), 20),
        (
            ended(
                [chunks(20, 1, 220, 0), chunks(20, 1, 420, 0)].concat(),
                420,
                of_tokens(40),
            ),
            20,
        ),
        (ended(chunks(40, 1, 420, 0), 420, of_tokens(40)), 40),
        (
            ended(
                [chunks(1, 1, 30, 0), chunks(13, 3, 60, 30)].concat(),
                420,
                of_tokens(40),
            ),
            1,
        ),
        (ended(chunks(10, 1, 330, 10), 420, hidden_reasoning), 31),
        (ended(chunks(10, 1, 330, 10), 420, of_tokens(40)), 31),
        (ended(chunks(21, 1, 220, 10), 420, of_tokens(40)), 20),
    ];
    for (events, expected) in cases {
        assert_eq!(
            read(Api::Chat, &events).served.first_chunk_tokens,
            Some(expected),
            "{events:?}"
        );
    }
}

#[test]
fn a_body_is_read_as_what_it_is_whatever_its_content_type() {
    for content_type in ["application/json", "", "text/plain"] {
        let events = ended(chunks(4, 1, 30, 5), 45, of_tokens(4));
        let row = read_labelled(Api::Chat, content_type, &events, Ending::BodyEnded, 50);
        assert_eq!(
            (
                row.served.outcome,
                row.served.ttft_us,
                row.served.output_tokens
            ),
            (Some(Outcome::Ok), Some(30_000), Some(4))
        );
    }
    let read_whole = |api, content_type, body: &str| {
        let head = ReplyHead {
            status: 200,
            content_type,
            content_encoding: "",
        };
        let mut reader = ReplyReader::new(api, &head, Keep::default());
        reader.feed(body.as_bytes(), 7);
        let seen = reader.finish(Ending::BodyEnded, 9);
        (seen.outcome, seen.first_output_us, seen.output_tokens)
    };
    let document =
        json!({"choices": [{"message": {"content": "a"}}], "usage": of_tokens(1)}).to_string();
    assert_eq!(
        read_whole(Api::Chat, "text/event-stream", &document),
        (Some(Outcome::Ok), None, Some(1))
    );
    let lines = "{\"response\":\"a\",\"done\":false}\n{\"done\":true,\"eval_count\":1}\n";
    assert_eq!(
        read_whole(Api::OllamaGenerate, "application/json", lines),
        (Some(Outcome::Ok), Some(7), Some(1))
    );
}

#[test]
fn in_messages_the_last_count_wins_and_zeros_replace_nothing() {
    let usage = |input, read, output| {
        json!({
            "input_tokens": input,
            "cache_read_input_tokens": read,
            "output_tokens": output,
        })
    };
    let cases = [
        (
            json!({"input_tokens": 1934}),
            json!({"input_tokens": 431, "output_tokens": 2}),
            (431, None),
        ),
        (
            json!({"input_tokens": 1934}),
            usage(0, 431, 2),
            (431, Some(431)),
        ),
        (usage(31, 400, 1), usage(0, 0, 0), (431, Some(400))),
        (
            usage(31, 400, 1),
            json!({"input_tokens": 31, "output_tokens": 2}),
            (431, Some(400)),
        ),
        (usage(31, 400, 1), usage(431, 0, 2), (431, Some(400))),
    ];
    for (first, last, (input, cached)) in cases {
        let text = json!({"type": "content_block_delta", "delta": {"text": " word"}});
        let events = [
            json!({"type": "message_start", "message": {"usage": first}}),
            text.clone(),
            text,
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last}),
            json!({"type": "message_stop"}),
        ];
        let row = read(Api::Messages, &(0..).zip(events).collect());
        assert_eq!(
            (
                row.served.input_tokens,
                row.served.cached_tokens,
                row.served.output_tokens
            ),
            (Some(input), cached, Some(2)),
            "{last}"
        );
    }
}

#[test]
fn a_usage_of_zeros_is_no_count() {
    let row = read(
        Api::Chat,
        &ended(
            chunks(5, 1, 0, 1),
            5,
            json!({"prompt_tokens": 0, "completion_tokens": 0}),
        ),
    );
    assert_eq!(
        (row.served.input_tokens, row.served.output_tokens),
        (None, Some(5))
    );
    assert_eq!(row.served.output_source, Some(CountSource::Estimate));
}

#[test]
fn reasoning_is_added_to_the_output_only_where_the_total_shows_it_apart() {
    for (output, total) in [(10, 140), (40, 140)] {
        let details = json!({"reasoning_tokens": 30});
        let usage = json!({
            "prompt_tokens": 100,
            "completion_tokens": output,
            "total_tokens": total,
            "completion_tokens_details": details,
        });
        assert_eq!(
            read(Api::Chat, &ended(chunks(10, 1, 0, 1), 10, usage))
                .served
                .output_tokens,
            Some(40)
        );
    }
}

#[test]
fn every_spelling_of_reasoning_and_text_is_output_once() {
    let details = json!([{"type": "reasoning.text", "text": "hm"}]);
    let deltas = [
        json!({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]}),
        json!({"content": [{"type": "text", "text": "hm"}]}),
        json!({"content": "", "reasoning_details": details}),
        json!({"reasoning": "hm", "reasoning_details": details}),
        json!({"reasoning": "", "reasoning_content": "hm"}),
    ];
    for first in deltas {
        let head = ReplyHead {
            status: 200,
            content_type: "text/event-stream",
            content_encoding: "",
        };
        let mut reader = ReplyReader::new(
            Api::Chat,
            &head,
            Keep {
                text: true,
                ..Keep::default()
            },
        );
        reader.feed(format!("data: {}\n\n", delta(first.clone())).as_bytes(), 31);
        let seen = reader.finish(Ending::BodyEnded, 99);
        assert_eq!(
            (
                seen.first_output_us,
                seen.text + &seen.reasoning + &seen.other_text
            ),
            (Some(31), "hm".into()),
            "{first}"
        );
    }
}
