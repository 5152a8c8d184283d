//! Puts a logged request and its reply through the recorder's scrubbing.

use super::logged::{Logged, Prompt};
use super::messages;
use crate::scrub::{self, HashKey, KnownParts, Scrubbed};
use crate::seed;
use crate::trace::{Api, Part, Shape};
use crate::wire::digest::{ReplyDigest, ReplyMarks};
use crate::wire::json::{Json, Text};
use crate::wire::options::read::Options;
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
/// No text has more bytes than this for each token. A prompt whose marks claim more only quotes
/// them.
const MOST_BYTES_PER_TOKEN: usize = 12;
const MOST_RESTORED_BYTES: usize = 8 << 20;
/// Scrubbing takes a few hundred bytes for each JSON value. A prompt may have this many values, and
/// one more for each `BYTES_PER_VALUE` of its text.
const FREE_VALUES: usize = 20_000;
const BYTES_PER_VALUE: usize = 32;

impl<'a> Prompt<'a> {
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

    /// Whether scrubbing takes no more than a few times the prompt's size in memory.
    fn is_affordable(&self, api: Api) -> bool {
        let takes_token_ids = api == Api::Completions || !api.generates();
        let mut size = Size::default();
        for part in [
            self.content,
            self.parameters,
            self.system,
            self.tools,
            self.reply,
        ] {
            size.add(part, takes_token_ids);
        }
        size.values <= FREE_VALUES + size.bytes / BYTES_PER_VALUE
    }

    /// A body for `Request::read`, and the API in whose form it is.
    fn body(&self, api: Api, model: Option<&'a str>) -> Option<(Api, Json<'a>)> {
        let is_body = self.content.is_object() && self.content["role"].is_null();
        let is_filled = |value: &&Json| {
            value.lazy_text().is_some_and(|text| !text.is_empty()) || !value.items().is_empty()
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
        let body = if is_body { self.content } else { &Json::Null };
        let others = self
            .parameters
            .fields()
            .chain(body.fields())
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

#[derive(Default)]
struct Size {
    values: usize,
    bytes: usize,
}

impl Size {
    fn add(&mut self, json: &Json, takes_token_ids: bool) {
        self.values += 1;
        match json {
            Json::List(items) => items
                .iter()
                .for_each(|item| self.add(item, takes_token_ids)),
            Json::Object(fields) => {
                for (name, value) in fields {
                    self.bytes += name.len() + r#""":,"#.len();
                    self.add(value, takes_token_ids);
                }
            }
            // A token id takes an eighth of the memory that a message does.
            Json::LongList(list) => {
                self.values += list.count() / if takes_token_ids { 8 } else { 1 };
                self.bytes += list.bytes();
            }
            text => self.bytes += text.lazy_text().map_or(0, |text| text.spelling().0.len()),
        }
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
    memchr::memmem::find(text.spelling().0.as_bytes(), CUT_START.as_bytes())?;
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

/// Reads a body whose text has `tokens` tokens, if that is known.
fn read<'a>(form: Api, body: &'a Json, tokens: Option<u32>) -> Option<Request<'a>> {
    let mut request =
        Request::read(form, "", body).filter(|request| !request.parts.iter().any(is_redacted))?;
    if request
        .parts
        .iter()
        .all(|part| part.text.is_empty() && part.calls.is_empty())
    {
        return None;
    }
    let mut room = MOST_RESTORED_BYTES.min(tokens.unwrap_or(0) as usize * MOST_BYTES_PER_TOKEN);
    for part in &mut request.parts {
        // A text that cannot be restored stays as it is.
        restore(&mut part.text, &mut room);
    }
    Some(request)
}

/// Token counts that are estimated from the text, for a log that has none.
pub struct Estimate {
    pub input_tokens: u32,
    pub output_tokens: Option<u32>,
}

/// The shape of a request whose prompt the log lacks or hides. It may still have the options.
pub fn options_only(logged: &Logged, key: &HashKey) -> Shape {
    let mut options = Options::default();
    if let Some(prompt) = &logged.prompt {
        options.read(prompt.parameters);
        if !prompt.content["model"].is_null() {
            options.read(prompt.content);
        }
    }
    scrub::shape_of_options(&options, key)
}

/// The shape of the request, and estimates of its input and output tokens. A prompt that was logged
/// only in part gets no hashes, since the rest may differ.
pub fn scrub(
    logged: &Logged,
    key: &HashKey,
    known: &mut KnownParts,
) -> Option<(Shape, Option<Estimate>)> {
    let (api, served) = (logged.api, &logged.served);
    let prompt = logged
        .prompt
        .as_ref()
        .filter(|prompt| !prompt.content.is_null())?;
    if !prompt.is_affordable(api) {
        return None;
    }
    // Whatever the sender's habit, the prompt has at least the tokens that were cached.
    let input_tokens = served.input_tokens.max(served.cached_tokens);
    let (form, body) = prompt.body(api, logged.model)?;
    let request = read(form, &body, input_tokens)?;
    let mut scrubbed = Scrubbed::of(&request, &logged.names, key, known);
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
        let whole = scrubbed.row.shape;
        let shape = Shape {
            tools: whole.tools,
            tool_choice: whole.tool_choice,
            max_tokens: whole.max_tokens,
            stream: whole.stream,
            ..scrub::shape_of_options(&request.options, key)
        };
        return Some((shape, None));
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
        read(form, &body, served.output_tokens).and_then(|mut reply| reply.parts.pop())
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
