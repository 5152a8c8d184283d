//! Reads the parts of a prompt that the APIs spell almost alike: content, tools and plain inputs.

use crate::trace::{Parameter, ParameterValue, Part, RequestOption, ToolChoice};
use crate::wire::json::{Json, Text};
use crate::wire::request::Request;

/// Claude Code starts its system prompt with this, and changes the rest of the line often.
const BILLING_STAMP: &str = "x-anthropic-billing-header:";

pub fn role(name: &Json) -> Part {
    match name.text_or_empty() {
        "system" | "developer" => Part::System,
        "assistant" => Part::Assistant,
        "tool" | "function" => Part::ToolResult,
        _ => Part::User,
    }
}

/// Whether a reasoning option, in any of its spellings, asks for reasoning.
pub fn asks_for_reasoning(option: &Json) -> bool {
    match option {
        Json::Bool(on) => *on,
        Json::Text(level) => level != "none" && level != "disabled",
        Json::Object(_) => asks_for_reasoning(option["effort"].or(&option["type"])),
        _ => false,
    }
}

impl<'a> Request<'a> {
    /// Marks the end of a part for caching, if `holder` has a `cache_control`.
    fn read_cache_mark(&mut self, holder: &Json, part: Option<usize>) {
        if holder["prompt_cache_breakpoint"].is_object() {
            self.options.lose(crate::trace::RequestOption::Other);
        }
        let control = &holder["cache_control"];
        if control.is_object()
            && let Some(part) = part.and_then(|index| self.parts.get_mut(index))
        {
            part.cache_marks.at_end = true;
            part.cache_marks.is_for_an_hour |= control["ttl"].text() == Some("1h");
        }
    }
    pub fn read_tools(&mut self, tools: &'a Json, choice: &Json) {
        if tools.items().is_empty() {
            return;
        }
        self.messages_are_entangled |= self.is_among_messages();
        self.tools += tools.items().len() as u32;
        let kind = if choice["type"].text() == Some("allowed_tools") {
            choice["allowed_tools"].or(choice)["mode"].text()
        } else {
            // The older `function_call` has only the function's name.
            let of_name = choice["name"].text().map(|_| "function");
            choice.text().or(choice["type"].text()).or(of_name)
        };
        if choice["disable_parallel_tool_use"].flag() == Some(true) {
            let name = "tool_choice.disable_parallel_tool_use";
            self.options
                .set(Parameter::new(name, ParameterValue::Flag(true)));
        }
        self.tool_choice = Some(match kind {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some(kind) => {
                let which = if ["required", "any"].contains(&kind) {
                    "required"
                } else {
                    "named"
                };
                self.options
                    .set(Parameter::new("tool_choice", ParameterValue::Word(which)));
                ToolChoice::Required
            }
        });
        let is_strict = |tool: &Json| tool["function"].or(tool)["strict"].flag() == Some(true);
        if tools.items().iter().any(is_strict) {
            self.options
                .set(Parameter::new("tools.strict", ParameterValue::Flag(true)));
        }
        // Servers merge all the tools of a request, wherever they stand in it.
        if self
            .parts
            .first()
            .is_none_or(|first| first.kind != Part::Tools)
        {
            self.push(Part::Tools, "");
            self.parts.rotate_right(1);
        }
        self.parts[0].text.append(tools.lazily_flattened());
        for tool in tools.items() {
            self.read_cache_mark(tool, Some(0));
        }
    }

    /// Reads one message's content: a string, or a list of typed blocks.
    pub fn read_content(&mut self, role: Part, content: &'a Json) {
        let first_part = self.parts.len();
        if let Some(text) = content.lazy_text() {
            self.add_text(role, text, first_part);
        }
        for block in content.items() {
            let source = &block["source"];
            let mut media = |kind, value: &'a Json| {
                let data = value["url"]
                    .or(&value["data"])
                    .or(&value["file_data"])
                    .or(value);
                self.push(kind, data.lazily_flattened());
            };
            match block["type"].text_or_empty() {
                "image_url" | "input_image" | "image" => {
                    media(Part::Image, block["image_url"].or(source).or(block))
                }
                "input_audio" | "audio_url" => {
                    media(Part::Audio, block["input_audio"].or(&block["audio_url"]))
                }
                "video_url" => media(Part::Video, &block["video_url"]),
                "document" if source["type"].text() == Some("text") => {
                    self.add_text(role, source["data"].text_or_empty(), first_part)
                }
                "file" | "input_file" | "document" => {
                    media(Part::File, block["file"].or(source).or(block))
                }
                "tool_use" | "server_tool_use" | "mcp_tool_use" => {
                    self.add_call(&block["id"], &block["name"], &block["input"])
                }
                "tool_result" => self.read_result(&block["tool_use_id"], &block["content"]),
                "thinking" | "redacted_thinking" => {
                    self.add_reasoning(block["thinking"].or(&block["data"]))
                }
                _ => match block["text"].or(&block["refusal"]).or(block).lazy_text() {
                    Some(text) => self.add_text(role, text, first_part),
                    None => self.push(Part::Unknown, block.flattened()),
                },
            }
            self.read_cache_mark(block, self.parts.len().checked_sub(1));
        }
        if self.parts.len() == first_part && role != Part::System {
            self.add_text(role, "", first_part);
        }
    }

    pub fn read_result(&mut self, call_id: &'a Json, content: &'a Json) {
        let first_part = self.parts.len();
        self.read_content(Part::ToolResult, content);
        // A result that is only an image still answers its call.
        if self.parts[first_part].kind != Part::ToolResult {
            self.push(Part::ToolResult, "");
            self.parts[first_part..].rotate_right(1);
        }
        self.parts[first_part].call_ids.extend(call_id.text());
    }

    /// Adds to the open part of this message. One reply may come back as several assistant items,
    /// and must still be one part, or its hash would not match.
    fn add_text(&mut self, role: Part, text: impl Into<Text<'a>>, first_part: usize) {
        let mut text = text.into();
        if role == Part::System && text.starts_with(BILLING_STAMP) {
            self.messages_are_entangled |= self.is_among_messages();
            self.options.lose(RequestOption::BillingStamp);
            text = text
                .split_once('\n')
                .map_or("", |(_, rest)| rest)
                .to_owned()
                .into();
            if text.is_empty() {
                return;
            }
        }
        let in_this_message = self.parts.len() > first_part || role == Part::Assistant;
        if in_this_message
            && let Some(open) = self.parts.last_mut()
            && open.kind == role
        {
            if open.cache_marks.at_end && !text.is_empty() {
                open.cache_marks.at_end = false;
                open.cache_marks.within.push(open.text.len());
            }
            open.text.append(text);
        } else {
            self.push(role, text);
        }
    }

    pub fn add_reasoning(&mut self, reasoning: &'a Json) {
        self.add_text(Part::Assistant, "", 0);
        if let Some(open) = self.parts.last_mut() {
            open.reasoning.append(reasoning.lazily_flattened());
        }
    }

    /// Templates keep the reasoning of the current loop of tool calls, and drop all before the
    /// user's last message.
    pub fn drop_earlier_reasoning(&mut self) {
        let last_user = self
            .parts
            .iter()
            .rposition(|part| part.kind == Part::User)
            .unwrap_or(0);
        for part in &mut self.parts[..last_user] {
            part.reasoning = "".into();
        }
    }

    pub fn add_call(&mut self, id: &'a Json, name: &Json, arguments: &Json) {
        self.add_text(Part::Assistant, "", 0);
        if let Some(open) = self.parts.last_mut() {
            open.call_ids.extend(id.text());
            open.calls.push_str(name.text_or_empty());
            open.calls.push_str(&arguments.flattened());
        }
    }

    /// Reads OpenAI's and Ollama's list of messages.
    pub fn read_messages(&mut self, messages: &'a Json) {
        for message in messages.items() {
            self.begin_message();
            self.read_images(&message["images"]);
            match role(&message["role"]) {
                Part::ToolResult => self.read_result(&message["tool_call_id"], &message["content"]),
                Part::Assistant => self.read_reply(message),
                role => self.read_content(role, &message["content"]),
            }
            self.read_cache_mark(message, self.parts.len().checked_sub(1));
        }
    }

    fn read_reply(&mut self, message: &'a Json) {
        self.read_content(Part::Assistant, &message["content"]);
        let reasoning = message["reasoning_content"]
            .or(&message["reasoning"])
            .or(&message["thinking"]);
        if reasoning.lazy_text().is_some_and(|text| !text.is_empty()) {
            self.add_reasoning(reasoning);
        } else {
            for detail in message["reasoning_details"].items() {
                self.add_reasoning(detail["text"].or(&detail["summary"]).or(&detail["data"]));
            }
        }
        for call in message["tool_calls"].items() {
            let function = call["function"].or(&call["custom"]);
            self.add_call(
                &call["id"],
                &function["name"],
                function["arguments"].or(&function["input"]),
            );
        }
        let function = &message["function_call"];
        if function.is_object() {
            self.add_call(&Json::Null, &function["name"], &function["arguments"]);
        }
    }

    pub fn read_images(&mut self, images: &'a Json) {
        for image in images.items().iter().chain([images]).filter_map(Json::text) {
            self.push(Part::Image, image);
        }
    }

    /// Reads a text, a list of token ids, or a list of either. `single` is the kind of a lone one.
    pub fn read_inputs(&mut self, input: &'a Json, single: Part) {
        match input.items() {
            [] | [Json::Number(_), ..] => self.add_input(input, single),
            [only] => self.add_input(only, single),
            several => several
                .iter()
                .for_each(|input| self.add_input(input, Part::Input)),
        }
    }

    fn add_input(&mut self, input: &'a Json, kind: Part) {
        if let Some(text) = input.text().or(input["text"].text()) {
            self.push(kind, text);
        } else if let ids @ [_, ..] = input.items() {
            // Four characters an id, which is also about what a token of text takes.
            let digits =
                |id: u32| [21, 14, 7, 0].map(|shift| char::from((id >> shift) as u8 & 0x7f));
            self.push(
                kind,
                ids.iter()
                    .flat_map(|id| digits(id.count().unwrap_or(0)))
                    .collect::<String>(),
            );
            if let Some(part) = self.parts.last_mut() {
                part.token_ids = Some(ids.len() as u32);
            }
        }
    }
}
