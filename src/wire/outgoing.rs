//! A request to be sent, before it is spelled in an API.

use serde_json::{Map, Value, json};

use super::options::grammar::{self, MadeUpGrammar};
use super::options::write;
use crate::trace::{Api, Parameter, ParameterValue, Part, ToolChoice};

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
    /// The file of an image, a sound or a video: a PNG, a WAV or an MP4.
    Medium(Part, Vec<u8>),
}

/// A message, or in an API without messages one input.
#[derive(Clone, Debug)]
pub struct Message {
    pub role: Part,
    pub pieces: Vec<Piece>,
    /// The indices of the pieces that have a `cache_control` mark.
    pub cache_marks: Vec<usize>,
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
    /// A structured request without this gets a schema of no particular size.
    pub grammar: Option<MadeUpGrammar>,
    /// The options, under this API's names.
    pub parameters: Vec<Parameter>,
    /// Stands in for the client's seed.
    pub seed: u64,
    /// The description of each tool.
    pub tools: Vec<String>,
    /// The tools take arguments that no reply is long enough for, so a required call ends no reply.
    pub has_endless_tools: bool,
    pub has_cache_mark_on_tools: bool,
    pub tool_choice: Option<ToolChoice>,
    pub messages: Vec<Message>,
    pub adapter: Option<&'a str>,
    pub base64: bool,
    pub dimensions: Option<u32>,
}

pub(super) fn base64(file: &[u8]) -> String {
    base64::Engine::encode(&base64::engine::general_purpose::STANDARD, file)
}

pub(super) fn data_url(media_type: &str, file: &[u8]) -> String {
    format!("data:{media_type};base64,{}", base64(file))
}

impl Message {
    pub fn new(role: Part, pieces: Vec<Piece>) -> Self {
        Self {
            role,
            pieces,
            cache_marks: Vec::new(),
        }
    }

    pub fn of_text(role: Part, text: String) -> Self {
        Self::new(role, vec![Piece::Text(text)])
    }

    /// Marks the latest piece for caching.
    pub fn mark_for_caching(&mut self) {
        self.cache_marks.extend(self.pieces.len().checked_sub(1));
    }

    pub fn ends_with_cache_mark(&self) -> bool {
        self.cache_marks
            .last()
            .is_some_and(|index| index + 1 == self.pieces.len())
    }

    pub(super) fn images(&self) -> Vec<String> {
        let image = |piece: &Piece| match piece {
            Piece::Medium(_, png) => Some(base64(png)),
            Piece::Text(_) => None,
        };
        self.pieces.iter().filter_map(image).collect()
    }

    pub(super) fn into_blocks(
        self,
        cache_mark: &Value,
        block: impl Fn(Piece) -> Value,
    ) -> Vec<Value> {
        let mut blocks: Vec<Value> = self.pieces.into_iter().map(block).collect();
        for index in self.cache_marks {
            blocks[index]["cache_control"] = cache_mark.clone();
        }
        blocks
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
    pub(super) fn write(self, cache_mark: &Value, block: impl Fn(Piece) -> Value) -> Value {
        let mut message = json!({"role": self.role});
        message["content"] = match self.pieces.as_slice() {
            [Piece::Text(_)] if self.cache_marks.is_empty() => self.into_text().into(),
            _ => self.into_blocks(cache_mark, block).into(),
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
            grammar: None,
            parameters: Vec::new(),
            seed: 0,
            tools: Vec::new(),
            has_endless_tools: false,
            has_cache_mark_on_tools: false,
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
            Api::Transcriptions | Api::Translations => format!("{version}/audio/{}", self.api),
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

    /// About the bytes of the prompt in a body.
    pub(super) fn content_bytes(&self) -> usize {
        let pieces = self.messages.iter().flat_map(|message| &message.pieces);
        let bytes = |piece: &Piece| match piece {
            Piece::Text(text) => text.len(),
            Piece::Medium(_, file) => file.len() * 4 / 3,
        };
        pieces.map(bytes).sum()
    }

    /// Adds the fields that all APIs have alike to those that `write_api` gives.
    pub(super) fn into_fields(
        self,
        write_api: fn(Self) -> Value,
        extra: &Map<String, Value>,
    ) -> Value {
        let Self {
            api,
            adapter,
            structured,
            grammar,
            max_tokens,
            seed,
            ..
        } = self;
        let parameters = self.parameters.clone();
        let mut body = write_api(self);
        if let Some(adapter) = adapter {
            body["lora_path"] = adapter.into();
        }
        write::parameters(&mut body, &parameters, api, seed);
        match grammar {
            Some(grammar) => grammar.write(&mut body, api),
            None if structured => grammar::write_unknown(&mut body, api, max_tokens),
            None => {}
        }
        merge(&mut body, extra);
        body
    }

    pub(super) fn cache_mark(&self) -> Value {
        match Parameter::find(&self.parameters, "cache_marks.ttl") {
            Some(ParameterValue::Word(ttl)) => json!({"type": "ephemeral", "ttl": ttl}),
            _ => json!({"type": "ephemeral"}),
        }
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
        let requires_call = Parameter::find(&self.parameters, "tool_choice").is_some();
        if self.server.min_tokens && !self.structured && !requires_call {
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
        let is_strict = Parameter::find(&self.parameters, "tools.strict").is_some();
        let arguments = if self.has_endless_tools {
            grammar::endless_arguments()
        } else if is_strict {
            json!({"type": "object", "properties": {}, "additionalProperties": false})
        } else {
            json!({"type": "object", "properties": {}})
        };
        let define = |(description, number): (&String, u32)| {
            // Names of one width cost the same tokens whatever their number.
            let name = format!("tool_{number:03}");
            let mut definition =
                json!({"name": name, "description": description, schema_field: arguments});
            if is_strict {
                definition["strict"] = true.into();
            }
            wrap(definition)
        };
        let mut tools: Vec<Value> = self.tools.iter().zip(0..).map(define).collect();
        let last = tools.last_mut()?;
        if self.has_cache_mark_on_tools {
            last["cache_control"] = self.cache_mark();
        }
        Some(tools.into())
    }

    /// One of `auto`, `none`, `required` and `named`.
    pub(super) fn tool_choice(&self) -> &'static str {
        match Parameter::find(&self.parameters, "tool_choice") {
            Some(ParameterValue::Word(which)) => which,
            _ if self.tool_choice == Some(ToolChoice::None) => "none",
            _ => "auto",
        }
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
