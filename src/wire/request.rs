//! A request as the server sees it, in any API. It borrows the private text of the body and must
//! not outlive the inspection: only what `scrub` copies from it is ever stored.

use std::borrow::Cow;

use super::json::{Json, Text};
use super::options::read::Options;
use crate::trace::{Api, Part, ToolChoice};

#[derive(Default)]
pub struct Request<'a> {
    pub api: Api,
    pub model: Option<&'a str>,
    pub stream: bool,
    /// Whether a complete reply will carry token counts.
    pub usage_expected: bool,
    pub max_tokens: Option<u32>,
    pub n: Option<u32>,
    pub tools: u32,
    pub tool_choice: Option<ToolChoice>,

    pub reasoning: bool,
    pub server_state: bool,
    pub cache_salt: Option<&'a str>,
    /// A LoRA adapter that is named beside the model.
    pub adapter: Option<&'a str>,
    pub base64: bool,
    pub dimensions: Option<u32>,
    pub options: Options<'a>,
    pub parts: Vec<PromptPart<'a>>,
    /// For each message, how many parts came before it.
    message_starts: Vec<usize>,
    /// Whether some message has changed the parts before it, or the request's other fields. No
    /// message can then be cut out.
    pub(super) messages_are_entangled: bool,
    pub previous_response_id: Option<&'a str>,
    /// The session that the body names.
    pub session: Option<Cow<'a, str>>,
}

pub struct PromptPart<'a> {
    pub kind: Part,
    /// For media, its URL or its base64.
    pub text: Text<'a>,
    /// The names and arguments of an assistant's tool calls, run together.
    pub calls: String,
    /// The ids of those calls, or of the call that a result answers.
    pub call_ids: Vec<&'a str>,
    /// What the assistant thought before this reply.
    pub reasoning: Text<'a>,
    /// Set where the client sent token ids and not text.
    pub token_ids: Option<u32>,
    pub cache_marks: CacheMarks,
}

/// The `cache_control` marks of a part.
#[derive(Default)]
pub struct CacheMarks {
    /// The bytes before each mark that more text follows.
    pub within: Vec<usize>,
    pub at_end: bool,
    /// One of them asks to be kept for an hour.
    pub is_for_an_hour: bool,
}

/// Where a message starts, as its index among the messages and that of its first part.
pub struct MessageStart {
    pub message: usize,
    pub part: usize,
}

impl<'a> Request<'a> {
    /// The fields that all APIs spell alike.
    pub(super) fn common(api: Api, body: &'a Json) -> Self {
        let mut request = Self {
            api,
            model: body["model"].text(),
            stream: body["stream"].flag().unwrap_or(false),
            usage_expected: true,
            cache_salt: body["cache_salt"]
                .or(&body["extra_key"])
                .or(&body["nvext"]["cache_salt"])
                .text(),
            options: Options::of(body),
            ..Self::default()
        };
        let adapters = &body["lora_path"];
        request.adapter = adapters
            .items()
            .first()
            .unwrap_or(adapters)
            .text()
            .filter(|name| !name.is_empty());
        request
    }

    pub(super) fn begin_message(&mut self) {
        self.message_starts.push(self.parts.len());
    }

    pub fn first_part_of_messages(&self) -> usize {
        self.message_starts.first().copied().unwrap_or(0)
    }

    /// Where the last reply but one starts. The messages before it are read the same without the
    /// rest. The next turn is likely to repeat them, since clients move their marks for caching
    /// only among later messages.
    pub fn settled_history(&self) -> Option<MessageStart> {
        if self.messages_are_entangled {
            return None;
        }
        let is_reply = |index: &usize| self.parts[*index].kind == Part::Assistant;
        let part = (0..self.parts.len()).rev().filter(is_reply).nth(1)?;
        let message = self
            .message_starts
            .iter()
            .position(|start| *start == part)?;
        Some(MessageStart { message, part })
    }

    /// Whether a message has begun.
    pub(super) fn is_among_messages(&self) -> bool {
        !self.message_starts.is_empty()
    }

    pub(super) fn push(&mut self, kind: Part, text: impl Into<Text<'a>>) {
        self.parts.push(PromptPart {
            kind,
            text: text.into(),
            calls: String::new(),
            call_ids: Vec::new(),
            reasoning: "".into(),
            token_ids: None,
            cache_marks: CacheMarks::default(),
        });
    }
}
