//! A chat server that a test gives one habit. Otherwise it lists `m`, takes a word as a token, ends
//! its replies after 12 tokens unless `ignore_eos` forces more, and reports exact usage.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use serde_json::{Value, json};

use crate::mock::{DONE, Message, Peer, STREAM_HEAD, TOKEN, Upstream, reply};

pub const NATURAL_END: u64 = 12;

pub struct Call<'a> {
    pub request: &'a Message,
    pub body: Value,
    pub path: &'a str,
    /// Its place among the requests of the load, from 1; zero for the pre-flight's and for any
    /// other.
    pub number: usize,
    peer: &'a mut Peer,
}

pub fn words(text: &Value) -> u64 {
    text.as_str().unwrap_or_default().split_whitespace().count() as u64
}

impl Call<'_> {
    pub fn is_post(&self) -> bool {
        self.request.first_line.starts_with("POST")
    }

    pub fn prompt_tokens(&self) -> u64 {
        self.body["messages"]
            .as_array()
            .unwrap()
            .iter()
            .map(|message| words(&message["content"]))
            .sum()
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.body["messages"]
            .as_array()
            .is_some_and(|all| all.iter().any(|message| message["role"] == role))
    }

    pub fn cap(&self) -> u64 {
        self.body["max_tokens"]
            .as_u64()
            .or(self.body["max_completion_tokens"].as_u64())
            .unwrap()
    }

    pub fn output_tokens(&self) -> u64 {
        if self.body["ignore_eos"] == true {
            self.cap()
        } else {
            self.cap().min(NATURAL_END)
        }
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.peer.send(bytes);
    }

    pub fn answer(&mut self, status: u16, body: Value) {
        self.send(reply(status, &body.to_string()));
    }

    /// `more` adds to the usage, or replaces a part of it.
    pub fn stream(&mut self, tokens: u64, more: Value) {
        let mut usage = json!({"completion_tokens": tokens});
        usage["prompt_tokens"] = if more["prompt_tokens"].is_null() {
            self.prompt_tokens().into()
        } else {
            Value::Null
        };
        usage
            .as_object_mut()
            .unwrap()
            .extend(more.as_object().cloned().unwrap_or_default());
        let last = json!({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage});
        self.peer.send_stream(&[
            &TOKEN.repeat(tokens as usize),
            &format!("data: {last}\n\n"),
            DONE,
        ]);
    }

    /// Sends `steps` bursts of `burst` tokens, with a pause after each.
    pub fn stream_in_bursts(&mut self, steps: u64, burst: u64, pause: Duration) {
        self.send(STREAM_HEAD);
        for _ in 0..steps {
            self.peer.send_chunk(TOKEN.repeat(burst as usize));
            std::thread::sleep(pause);
        }
        let usage =
            json!({"prompt_tokens": self.prompt_tokens(), "completion_tokens": steps * burst});
        let last = json!({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage});
        self.peer
            .send_chunk(format!("data: {last}\n\n{DONE}"))
            .send_chunk("");
    }

    /// Sends tokens until the client leaves.
    pub fn stream_for_ever(&mut self) {
        self.send(STREAM_HEAD);
        let chunk = format!("{:x}\r\n{TOKEN}\r\n", TOKEN.len());
        while std::io::Write::write_all(self.peer.0.get_mut(), chunk.as_bytes()).is_ok() {}
    }

    pub fn hang_up(&mut self) {
        let _ = self.peer.0.get_ref().shutdown(std::net::Shutdown::Both);
    }

    pub fn list(&mut self, models: Value) {
        self.answer(200, json!({"data": models}));
    }

    pub fn as_usual(&mut self) {
        match self.path {
            "/v1/models" => self.list(json!([{"id": "m", "owned_by": "vllm"}])),
            "/v1/chat/completions" => self.stream(self.output_tokens(), Value::Null),
            _ => self.answer(404, json!({})),
        }
    }
}

pub struct Fake {
    pub url: String,
    requests: Receiver<Message>,
}

fn is_load(request: &Message) -> bool {
    request
        .header("x-tailgate-class")
        .is_some_and(|class| class != "tailgate-preflight")
}

impl Fake {
    pub fn start(habit: impl Fn(&mut Call) + Send + Sync + 'static) -> Self {
        let (habit, count) = (Arc::new(habit), Arc::new(AtomicUsize::new(0)));
        let (url, requests) = Upstream::serving(move |request, peer| {
            let number = if is_load(request) {
                count.fetch_add(1, SeqCst) + 1
            } else {
                0
            };
            let path = request.first_line.split(' ').nth(1).unwrap();
            habit(&mut Call {
                request,
                body: request.json(),
                path,
                number,
                peer,
            });
        });
        Self { url, requests }
    }

    pub fn plain() -> Self {
        Self::start(|call| call.as_usual())
    }

    /// The bodies of the load since the last call.
    pub fn load(&self) -> Vec<Value> {
        self.requests
            .try_iter()
            .filter(is_load)
            .map(|request| request.json())
            .collect()
    }
}
