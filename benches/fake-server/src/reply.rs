//! Replies in the form that vLLM 0.32 gives them, field for field, so that they cost as much to read.

use std::io::{self, Write};
use std::time::Duration;

use crate::request::{Api, Ask};

pub const STREAM_HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n\
    content-type: text/event-stream; charset=utf-8\r\nvary: Origin\r\ntransfer-encoding: chunked\r\n\r\n";
const STREAM_END: &[u8] = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n";
const ROLE: &str = r#"[{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}],"prompt_token_ids":null,"prompt_text":null"#;
const WORDS: [&str; 23] = [
    "the", "river", "runs", "past", "a", "quiet", "village", "where", "people", "still", "build",
    "small", "boats", "of", "wood", "and", "carry", "them", "down", "to", "water", "every",
    "morning",
];

pub fn whole(status: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}

pub struct Stream {
    pub ask: Ask,
    pub arrival: Duration,
    pub first_token: Option<Duration>,
    /// What every event starts with, up to the value of `choices`.
    opening: String,
    first_word: usize,
    tokens_sent: usize,
}

impl Stream {
    pub fn new(serial: u64, ask: Ask, arrival: Duration) -> Self {
        let (prefix, object) = match ask.api {
            Api::Chat => ("chatcmpl", "chat.completion.chunk"),
            Api::Completions => ("cmpl", "text_completion"),
        };
        let created = arrival.as_secs();
        let opening = format!(
            r#"data: {{"id":"{prefix}-{serial:016x}","object":"{object}","created":{created},"model":"m","choices":"#
        );
        Self {
            ask,
            arrival,
            first_token: None,
            opening,
            first_word: serial as usize,
            tokens_sent: 0,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.tokens_sent == self.ask.output_tokens
    }

    /// Sends the next token, and the events that go with the first and the last, each on its own.
    pub fn step(
        &mut self,
        buffer: &mut Vec<u8>,
        mut send: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.tokens_sent == 0 && self.ask.api == Api::Chat {
            send(self.event(buffer, &[ROLE])?)?;
        }
        self.tokens_sent += 1;
        let word = WORDS[(self.first_word + self.tokens_sent) % WORDS.len()];
        let finish = if self.is_finished() {
            r#""length""#
        } else {
            "null"
        };
        let (before, after) = match self.ask.api {
            Api::Chat => (
                r#"[{"index":0,"delta":{"content":" "#,
                r#""},"logprobs":null,"finish_reason":"#,
            ),
            Api::Completions => (
                r#"[{"index":0,"text":" "#,
                r#"","logprobs":null,"finish_reason":"#,
            ),
        };
        let closing = match self.ask.api {
            Api::Chat if self.is_finished() => r#","stop_reason":null,"token_ids":null}]"#,
            Api::Chat => r#","token_ids":null}]"#,
            Api::Completions => r#","stop_reason":null,"prompt_token_ids":null,"token_ids":null}]"#,
        };
        send(self.event(buffer, &[before, word, after, finish, closing])?)?;
        if self.is_finished() {
            send(self.event(buffer, &[&self.usage()])?)?;
            send(STREAM_END)?;
        }
        Ok(())
    }

    fn usage(&self) -> String {
        let (prompt, output) = (self.ask.prompt_tokens, self.ask.output_tokens);
        let total = prompt + output;
        format!(
            r#"[],"usage":{{"prompt_tokens":{prompt},"total_tokens":{total},"completion_tokens":{output},"prompt_tokens_details":{{"cached_tokens":0}}}},"system_fingerprint":"vllm-0.32.0-00000000""#
        )
    }

    /// One event as one HTTP chunk.
    fn event<'a>(&self, buffer: &'a mut Vec<u8>, pieces: &[&str]) -> io::Result<&'a [u8]> {
        let pieces = || {
            [self.opening.as_str()]
                .into_iter()
                .chain(pieces.iter().copied())
                .chain(["}\n\n"])
        };
        buffer.clear();
        write!(buffer, "{:x}\r\n", pieces().map(str::len).sum::<usize>())?;
        pieces()
            .chain(["\r\n"])
            .for_each(|piece| buffer.extend_from_slice(piece.as_bytes()));
        Ok(buffer)
    }
}
