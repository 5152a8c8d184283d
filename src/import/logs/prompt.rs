//! Puts a logged request and its reply through the recorder's scrubbing.

use super::messages;
use crate::scrub::{HashKey, KnownParts, Scrubbed, SessionNames};
use crate::seed;
use crate::trace::{Api, Part, Shape};
use crate::wire::digest::{ReplyDigest, ReplyMarks};
use crate::wire::json::{Json, Text};
use crate::wire::{PromptPart, Request, estimate};

/// The fields in which a body has its prompt.
const CONTENT_FIELDS: [&str; 8] = [
    "messages",
    "input",
    "prompt",
    "text",
    "input_ids",
    "inputText",
    "contents",
    "documents",
];
/// A chat template adds fewer tokens than this to a short prompt.
const TEMPLATE_TOKENS: u32 = 100;
/// LiteLLM's table cuts the middle out of a long string, and says how much.
const CUT_START: &str = "... (litellm_truncated skipped ";
const CUT_END: &str = ") ...";
const MOST_RESTORED_BYTES: usize = 32 << 20;

/// The logged parts of a request and its reply. A field is null if the log lacks it.
#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    /// A list of messages, a text, or the whole body of the request.
    pub content: &'a Json<'a>,
    pub parameters: &'a Json<'a>,
    pub system: &'a Json<'a>,
    pub tools: &'a Json<'a>,
    pub reply: &'a Json<'a>,
}

impl<'a> Prompt<'a> {
    pub fn new(content: &'a Json<'a>, reply: &'a Json<'a>) -> Self {
        Self {
            content,
            reply,
            parameters: &Json::Null,
            system: &Json::Null,
            tools: &Json::Null,
        }
    }

    fn named(&self, name: &str) -> &'a Json<'a> {
        self.content[name].or(&self.parameters[name])
    }

    fn tools(&self) -> Json<'a> {
        let lists = [
            self.named("tools"),
            &self.content["toolConfig"]["tools"],
            self.tools,
        ];
        match lists.into_iter().find(|tools| !tools.items().is_empty()) {
            Some(tools) => tools.borrowed(),
            // Langfuse has an object of tools by their names.
            None => Json::List(
                self.tools
                    .fields()
                    .map(|(name, tool)| Json::object([(name, tool.borrowed())]))
                    .collect(),
            ),
        }
    }

    /// A body for `Request::read`, and the API in whose form it is.
    fn body(&self, api: Api, model: Option<&'a str>) -> Option<(Api, Json<'a>)> {
        let is_body = self.content.is_object() && self.content["role"].is_null();
        let is_filled = |value: &&Json| {
            value.text().is_some_and(|text| !text.is_empty()) || !value.items().is_empty()
        };
        let content = if is_body {
            CONTENT_FIELDS
                .iter()
                .map(|name| &self.content[name])
                .find(is_filled)?
        } else if is_filled(&self.content) || self.content.is_object() {
            self.content
        } else {
            return None;
        };
        let items = if let Json::List(items) = content {
            &items[..]
        } else {
            std::slice::from_ref(content)
        };
        let system = self
            .system
            .or(self.named("system"))
            .or(self.named("instructions"));
        let is_of_responses = |item: &Json| item["role"].is_null() && item["type"].text().is_some();
        let (form, name, content) = match api {
            Api::Completions if items.len() == 1 && items[0].is_object() => {
                (api, "prompt", items[0]["content"].borrowed())
            }
            Api::Completions if !items[0].is_object() => (api, "prompt", content.borrowed()),
            _ if !api.generates() => (
                api,
                if items[0]["role"].is_null() {
                    "input"
                } else {
                    "messages"
                },
                content.borrowed(),
            ),
            _ if items.iter().any(is_of_responses) => (Api::Responses, "input", content.borrowed()),
            _ => {
                let opening = Json::object([
                    ("role", "system".into()),
                    ("content", messages::content(system)),
                ]);
                let all = [opening]
                    .into_iter()
                    .chain(items.iter().map(messages::message));
                (Api::Chat, "messages", Json::List(all.collect()))
            }
        };
        let is_parameter = |(name, _): &(&str, &Json)| {
            !CONTENT_FIELDS.contains(name) && !["tools", "system"].contains(name)
        };
        let others = self
            .parameters
            .fields()
            .chain(self.content.fields())
            .filter(is_parameter);
        let replacements = [
            (name, content),
            ("model", model.map_or(Json::Null, Json::from)),
            ("tools", self.tools()),
            ("instructions", system.borrowed()),
            (
                "max_tokens",
                self.named("max_tokens")
                    .or(&self.content["inferenceConfig"]["maxTokens"])
                    .borrowed(),
            ),
        ];
        Some((
            form,
            Json::object(
                others
                    .map(|(name, value)| (name, value.borrowed()))
                    .chain(replacements),
            ),
        ))
    }
}

/// Whether the text is a placeholder such as `[REDACTED]`. Hashing it would make all prompts seem
/// to share a prefix.
fn is_redacted(part: &PromptPart) -> bool {
    if part.text.spelling().0.len() >= 64 {
        return false;
    }
    let is_marked = part.text.starts_with(['<', '[', '(', '_', '*']) || !part.text.contains(' ');
    let says_so = |word| part.text.to_ascii_lowercase().contains(word);
    is_marked
        && ["redact", "mask", "hidden", "omitted", "filtered", "***"]
            .into_iter()
            .any(says_so)
}

/// Replaces what LiteLLM cut out by filler of the same length. The filler derives from the
/// remaining text, so two texts are equal afterwards only if they were equal before.
fn restore(text: &mut Text, room: &mut usize) -> Option<()> {
    if memchr::memmem::find(text.spelling().0.as_bytes(), CUT_START.as_bytes()).is_none() {
        return Some(());
    }
    let filler =
        format!("{:05x} ", seed::of_text(text) >> 44) + &format!("{:016x} ", seed::of_text(text));
    let mut segments = text.split(CUT_START);
    let mut whole = String::from(segments.next()?);
    for segment in segments {
        let length: usize = segment.split(' ').next()?.parse().ok()?;
        *room = room.checked_sub(length)?;
        whole.extend(filler.chars().chain(" of the".chars().cycle()).take(length));
        whole.push_str(segment.split_once(CUT_END)?.1);
    }
    *text = whole.into();
    Some(())
}

fn read<'a>(form: Api, body: &'a Json) -> Option<Request<'a>> {
    let mut request =
        Request::read(form, "", body).filter(|request| !request.parts.iter().any(is_redacted))?;
    if request
        .parts
        .iter()
        .all(|part| part.text.is_empty() && part.calls.is_empty())
    {
        return None;
    }
    let mut room = MOST_RESTORED_BYTES;
    for part in &mut request.parts {
        restore(&mut part.text, &mut room)?;
    }
    Some(request)
}

/// Token counts that are estimated from the text, for a log that has none.
pub struct Estimate {
    pub input_tokens: u32,
    pub output_tokens: Option<u32>,
}

/// The shape of the request, and estimates of its input and output tokens. A prompt that was logged
/// only in part gets no hashes, since the rest may differ.
pub fn scrub(
    prompt: &Prompt,
    api: Api,
    model: Option<&str>,
    names: &SessionNames,
    key: &HashKey,
    known: &mut KnownParts,
    input_tokens: Option<u32>,
) -> Option<(Shape, Option<Estimate>)> {
    let (form, body) = prompt.body(api, model)?;
    let request = read(form, &body)?;
    let mut scrubbed = Scrubbed::of(&request, names, key, known);
    let mut estimate = Estimate {
        input_tokens: scrubbed.estimated_tokens,
        output_tokens: None,
    };
    let most_tokens = estimate
        .input_tokens
        .saturating_mul(2)
        .saturating_add(TEMPLATE_TOKENS);
    let holds_the_rest =
        request.server_state || request.parts.iter().any(|part| part.kind.is_media());
    if !holds_the_rest && input_tokens > Some(most_tokens) {
        let Request {
            tools,
            tool_choice,
            max_tokens,
            structured,
            stream,
            ..
        } = request;
        return Some((
            Shape {
                tools,
                tool_choice,
                max_tokens,
                structured,
                stream,
                ..Shape::default()
            },
            None,
        ));
    }

    let output = &prompt.reply["output"];
    let (form, body) = match output.items() {
        [] => (
            Api::Chat,
            Json::object([("messages", Json::List(vec![messages::reply(prompt.reply)]))]),
        ),
        _ => (Api::Responses, Json::object([("input", output.borrowed())])),
    };
    let replied = if api.generates() {
        read(form, &body).and_then(|mut reply| reply.parts.pop())
    } else {
        None
    };
    let Some(reply) = replied
        .filter(|part| part.kind == Part::Assistant && part.text.len() + part.calls.len() > 0)
    else {
        return Some((scrubbed.row.shape, Some(estimate)));
    };
    let mut marks = ReplyMarks::of(&reply.text, &reply.calls);
    reply.call_ids.iter().for_each(|id| marks.add_call_id(id));
    marks.response_id = match form {
        Api::Responses => prompt.reply["id"].text().map(String::from),
        _ => None,
    };
    scrubbed.row.shape.reply_hash =
        Some(scrubbed.reply_hash(key, &ReplyDigest::of(&reply.text, &reply.calls)));
    scrubbed.row.shape.reply_keys = scrubbed.reply_keys(key, &marks);
    scrubbed.row.shape.made_calls = !reply.calls.is_empty();
    if input_tokens.is_none() {
        estimate.output_tokens =
            Some(estimate::tokens(&reply.text) + estimate::tokens(&reply.calls));
    }
    Some((scrubbed.row.shape, Some(estimate)))
}
