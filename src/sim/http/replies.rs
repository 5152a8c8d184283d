//! The simulated server's replies, in OpenAI's form.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::seed;
use crate::trace::Api;
use crate::wire::words;

pub struct Reply {
    pub api: Api,
    pub model: String,
    /// The seed decides the reply's words.
    pub seed: u64,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    /// The tokens of each choice. An API that generates nothing does not use this.
    pub output_tokens: u32,
    /// Those of them that come from drafts.
    pub accepted_tokens: u32,
    /// The number of choices, vectors or scores.
    pub results: u32,
    pub hit_cap: bool,
}

pub fn word_of(reply_seed: u64, index: u32) -> &'static str {
    words::word(seed::mix(reply_seed, index.into()))
}

impl Reply {
    fn usage(&self) -> Value {
        let output = if self.api.generates() {
            self.output_tokens * self.results
        } else {
            0
        };
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": output,
            "total_tokens": self.prompt_tokens + output,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }

    fn finish_reason(&self) -> &'static str {
        if self.hit_cap { "length" } else { "stop" }
    }

    /// The fields that open every document and event, without the closing brace.
    fn opening(&self, chat_object: &str) -> String {
        let object = if self.api == Api::Chat {
            chat_object
        } else {
            "text_completion"
        };
        let created = jiff::Timestamp::now().as_second();
        let id = format!("sim-{:016x}", self.seed);
        let model = json!(self.model);
        format!(r#"{{"id":"{id}","object":"{object}","created":{created},"model":{model},"#)
            + r#""system_fingerprint":"simulated""#
    }

    pub fn whole(&self) -> String {
        let text = (0..self.output_tokens)
            .map(|index| word_of(self.seed, index))
            .collect::<Vec<_>>()
            .join(" ");
        let results =
            |result: &dyn Fn(u32) -> Value| (0..self.results).map(result).collect::<Value>();
        let score = |index: u32| seed::fraction(seed::mix(self.seed, index.into()));
        let finish_reason = self.finish_reason();
        let choices = match self.api {
            Api::Embeddings => {
                let data = results(&|index| {
                    let embedding = [score(index), 0.0, 0.0, 1.0];
                    json!({"object": "embedding", "index": index, "embedding": embedding})
                });
                let list = json!({
                    "object": "list",
                    "model": self.model,
                    "data": data,
                    "usage": self.usage(),
                });
                return list.to_string();
            }
            Api::Rerank => {
                let scores =
                    results(&|index| json!({"index": index, "relevance_score": score(index)}));
                return json!({"model": self.model, "results": scores, "usage": self.usage()})
                    .to_string();
            }
            Api::Chat => results(&|index| {
                let message = json!({"role": "assistant", "content": text});
                json!({"index": index, "message": message, "finish_reason": finish_reason})
            }),
            _ => results(
                &|index| json!({"index": index, "text": text, "finish_reason": finish_reason}),
            ),
        };
        format!(
            r#"{},"choices":{choices},"usage":{}}}"#,
            self.opening("chat.completion"),
            self.usage()
        )
    }
}

pub struct Stream {
    reply: Reply,
    opening: String,
    tokens: UnboundedReceiver<u32>,
    /// The first token has come already, and is not yet written.
    has_first: bool,
    written: u32,
    steps: u32,
    include_usage: bool,
    break_after: Option<u32>,
}

impl Stream {
    pub fn new(
        reply: Reply,
        tokens: UnboundedReceiver<u32>,
        include_usage: bool,
        break_after: Option<u32>,
    ) -> Self {
        Self {
            opening: reply.opening("chat.completion.chunk"),
            reply,
            tokens,
            has_first: true,
            written: 0,
            steps: 0,
            include_usage,
            break_after,
        }
    }

    /// The events of one step. The accepted drafts are spread evenly over the steps after the first.
    fn next_step(&mut self) -> String {
        let Reply {
            output_tokens,
            accepted_tokens,
            ..
        } = self.reply;
        let later_steps = (output_tokens - accepted_tokens - 1).max(1);
        let accepted = u64::from(accepted_tokens) * u64::from(self.steps) / u64::from(later_steps);
        self.steps += 1;
        let mut events = self.next_events();
        while self.written < self.steps + accepted as u32 {
            events += &self.next_events();
        }
        events
    }

    fn next_events(&mut self) -> String {
        let Self { reply, opening, .. } = self;
        let mut events = String::with_capacity(256);
        let mut event = |index: u32, output: &str, finish: &str| {
            events += &format!(
                "data: {opening},\"choices\":[{{\"index\":{index},{output},\"finish_reason\":\
                 {finish}}}]}}\n\n"
            );
        };
        let space = if self.written == 0 { "" } else { " " };
        let word = word_of(reply.seed, self.written);
        self.written += 1;
        let is_last = self.written == reply.output_tokens;
        let finish = if is_last {
            format!("\"{}\"", reply.finish_reason())
        } else {
            "null".into()
        };
        for index in 0..reply.results {
            if reply.api != Api::Chat {
                event(index, &format!(r#""text":"{space}{word}""#), &finish);
                continue;
            }
            if self.written == 1 {
                event(
                    index,
                    r#""delta":{"role":"assistant","content":""}"#,
                    "null",
                );
            }
            event(
                index,
                &format!(r#""delta":{{"content":"{space}{word}"}}"#),
                &finish,
            );
        }
        if is_last && self.include_usage {
            events += &format!(
                "data: {opening},\"choices\":[],\"usage\":{}}}\n\n",
                reply.usage()
            );
        }
        events + if is_last { "data: [DONE]\n\n" } else { "" }
    }
}

impl Body for Stream {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, &'static str>>> {
        if self.written == self.reply.output_tokens {
            return Poll::Ready(None);
        }
        let has_token = self.has_first || ready!(self.tokens.poll_recv(context)).is_some();
        self.has_first = false;
        if !has_token
            || self
                .break_after
                .is_some_and(|tokens| tokens <= self.written)
        {
            return Poll::Ready(Some(Err("a simulated break")));
        }
        Poll::Ready(Some(Ok(Frame::data(self.next_step().into()))))
    }
}
