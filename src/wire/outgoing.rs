//! A request to be sent, before it is spelled in an API.

use serde_json::{Map, Value, json};

use crate::trace::{Api, Part, ToolChoice};

/// The fields on which servers of one API differ. Some reject a field that they do not know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ServerFields {
    /// What stands between the server's URL and the routes of OpenAI's and Anthropic's APIs: `/v1`
    /// or nothing.
    pub version_path: &'static str,
    pub chat_cap_field: &'static str,
    pub include_usage: bool,
    pub ignore_eos: bool,
    pub min_tokens: bool,
}

#[derive(Clone, Debug)]
pub enum Piece {
    Text(String),
    /// An image, in base64.
    Png(String),
}

/// A message, or in an API without messages one input.
#[derive(Clone, Debug)]
pub struct Message {
    pub role: Part,
    pub pieces: Vec<Piece>,
}

/// The first of the tools that a request defines. Every call goes to this tool, with no arguments:
/// a reply's words go as its text, which is what the server generated and has cached.
pub(super) const CALLED_TOOL: &str = "tool_000";

/// A message with what its neighbours add to it.
pub(super) struct Turn {
    pub message: Message,
    /// The text of a message of reasoning just before this message.
    pub reasoning: Option<String>,
    /// An id for each tool result that follows the message.
    pub calls: Vec<String>,
    /// In a tool result, the id of its call.
    pub answers: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Outgoing<'a> {
    pub api: Api,
    pub model: &'a str,
    pub server: ServerFields,
    pub stream: bool,
    /// The cap on the output of each sequence.
    pub max_tokens: u32,
    pub n: u32,
    pub structured: bool,
    /// The description of each tool.
    pub tools: Vec<String>,
    pub tool_choice: Option<ToolChoice>,
    pub messages: Vec<Message>,
    pub adapter: Option<&'a str>,
    pub base64: bool,
    pub dimensions: Option<u32>,
}

pub(super) fn data_url(base64: &str) -> String {
    format!("data:image/png;base64,{base64}")
}

impl Message {
    pub(super) fn images(&self) -> Vec<String> {
        self.pieces
            .iter()
            .filter_map(|piece| {
                if let Piece::Png(base64) = piece {
                    Some(base64.clone())
                } else {
                    None
                }
            })
            .collect()
    }

    pub fn into_text(self) -> String {
        let texts = self.pieces.into_iter().filter_map(|piece| {
            if let Piece::Text(text) = piece {
                Some(text)
            } else {
                None
            }
        });
        texts
            .reduce(|joined, text| joined + " " + &text)
            .unwrap_or_default()
    }

    /// Writes the message with plain text where that will do, since not every server takes a list
    /// of blocks.
    pub(super) fn write(self, block: impl Fn(Piece) -> Value) -> Value {
        let mut message = json!({"role": self.role});
        message["content"] = match self.pieces.as_slice() {
            [Piece::Text(_)] => self.into_text().into(),
            _ => self.pieces.into_iter().map(block).collect(),
        };
        message
    }
}

impl<'a> Outgoing<'a> {
    /// A request for one choice that does not stream, and has no tools and no options.
    pub fn plain(
        api: Api,
        model: &'a str,
        server: ServerFields,
        messages: Vec<Message>,
        max_tokens: u32,
    ) -> Self {
        Self {
            api,
            model,
            server,
            stream: false,
            max_tokens,
            n: 1,
            structured: false,
            tools: Vec::new(),
            tool_choice: None,
            messages,
            adapter: None,
            base64: false,
            dimensions: None,
        }
    }

    pub fn path(&self) -> String {
        let version = self.server.version_path;
        let streaming = if self.stream { "_stream" } else { "" };
        match self.api {
            Api::Chat => format!("{version}/chat/completions"),
            Api::Completions | Api::Embeddings | Api::Rerank | Api::Responses | Api::Messages => {
                format!("{version}/{}", self.api)
            }
            Api::OllamaChat => "/api/chat".into(),
            Api::OllamaGenerate => "/api/generate".into(),
            Api::OllamaEmbed => "/api/embed".into(),
            Api::SglangGenerate => "/generate".into(),
            Api::TgiGenerate => format!("/generate{streaming}"),
            Api::TritonGenerate => {
                let safe = |c: char| {
                    if c.is_ascii_alphanumeric() || "-_.".contains(c) {
                        c
                    } else {
                        '_'
                    }
                };
                format!(
                    "/v2/models/{}/generate{streaming}",
                    self.model.chars().map(safe).collect::<String>()
                )
            }
        }
    }

    pub(super) fn serialise(self, write: fn(Self) -> Value, extra: &Map<String, Value>) -> Vec<u8> {
        let text_bytes = self
            .messages
            .iter()
            .flat_map(|message| &message.pieces)
            .map(|(Piece::Text(text) | Piece::Png(text))| text.len());
        let mut bytes = Vec::with_capacity(text_bytes.sum::<usize>() + 512);
        let adapter = self.adapter;
        let mut body = write(self);
        if let Some(adapter) = adapter {
            body["lora_path"] = adapter.into();
        }
        merge(&mut body, extra);
        serde_json::to_writer(&mut bytes, &body).expect("a JSON value can be written to memory");
        bytes
    }

    pub(super) fn take_messages(&mut self) -> impl Iterator<Item = Message> + use<> {
        std::mem::take(&mut self.messages).into_iter()
    }

    pub(super) fn take_turns(&mut self) -> impl Iterator<Item = Turn> + use<> {
        let mut turns: Vec<Turn> = Vec::new();
        let mut reasoning = None;
        let mut caller = 0;
        let mut results = 0;
        for message in self.take_messages() {
            let mut answers = None;
            match message.role {
                Part::Reasoning => {
                    reasoning = Some(message.into_text());
                    continue;
                }
                Part::Assistant => caller = turns.len(),
                Part::ToolResult => {
                    results += 1;
                    // Mistral's templates demand nine letters or digits.
                    let id = format!("call{results:05}");
                    turns[caller].calls.push(id.clone());
                    answers = Some(id);
                }
                _ => {}
            }
            turns.push(Turn {
                message,
                reasoning: reasoning.take(),
                calls: Vec::new(),
                answers,
            });
        }
        turns.into_iter()
    }

    /// The prompt of an API without messages: a text, or a list of them.
    pub(super) fn take_inputs(&mut self) -> Value {
        let mut texts: Vec<String> = self.take_messages().map(Message::into_text).collect();
        if texts.len() == 1 {
            texts.remove(0).into()
        } else {
            texts.into()
        }
    }

    pub(super) fn force_length(&self, fields: &mut Value) {
        if self.server.ignore_eos {
            fields["ignore_eos"] = true.into();
        }
        // `ignore_eos` alone lets end tokens through as empty chunks, which nobody can time.
        if self.server.min_tokens && !self.structured {
            let field = if self.api == Api::SglangGenerate {
                "min_new_tokens"
            } else {
                "min_tokens"
            };
            fields[field] = self.max_tokens.into();
        }
    }

    pub(super) fn tool_definitions(
        &self,
        wrap: impl Fn(Value) -> Value,
        schema_field: &str,
    ) -> Option<Value> {
        let define = |(description, number): (&String, u32)| {
            // Names of one width cost the same tokens whatever their number.
            let name = format!("tool_{number:03}");
            wrap(json!({
                "name": name,
                "description": description,
                schema_field: {"type": "object", "properties": {}},
            }))
        };
        (!self.tools.is_empty()).then(|| self.tools.iter().zip(0..).map(define).collect())
    }

    /// A required call would end the reply after a few tokens, so it is offered and not demanded.
    pub(super) fn tool_choice(&self) -> &'static str {
        if self.tool_choice == Some(ToolChoice::None) {
            "none"
        } else {
            "auto"
        }
    }

    /// A grammar that cannot be finished within `max_tokens`, since a finished one ends the reply.
    /// An item takes at least two tokens. Sizes are rounded so that few grammars need compiling,
    /// and capped at what llama.cpp accepts.
    pub(super) fn schema(&self) -> Option<Value> {
        let items = (self.max_tokens / 2 + 1).next_power_of_two().min(1024);
        let numbers = json!({"type": "array", "items": {"type": "integer"}, "minItems": items});
        self.structured.then(|| {
            json!({
                "type": "object",
                "properties": {"numbers": numbers},
                "required": ["numbers"],
            })
        })
    }
}

fn merge(body: &mut Value, extra: &Map<String, Value>) {
    let Some(fields) = body.as_object_mut() else {
        return;
    };
    for (key, value) in extra {
        match (fields.get_mut(key), value) {
            (_, Value::Null) => drop(fields.remove(key)),
            (Some(ours @ Value::Object(_)), Value::Object(theirs)) => merge(ours, theirs),
            _ => drop(fields.insert(key.clone(), value.clone())),
        }
    }
}
