//! Turns an entry of the plan into the request to send.

use super::media::{Medium, Sound};
use super::options::SentOptions;
use crate::keyword::Keyword;
use hyper::header::HeaderValue;
use serde_json::{Map, Value};

use super::history::{Generated, History};
use super::layout::{Layout, PromptBlock};
use super::lengths::Placed;
use crate::dispatch::{Demand, Entry};
use crate::replay::plan::Plan;
use crate::replay::send::exchange::Exchange;
use crate::replay::send::target;
use crate::seed;
use crate::trace::{Part, Row, key_in_copy};
use crate::wire::outgoing::{Message, Outgoing, Piece};
use crate::wire::words;

pub struct Prompts {
    salt: u64,
    extra_body: Map<String, Value>,
}

pub struct Built {
    pub exchange: Exchange,
    pub expected_cached_tokens: Option<u32>,
    /// The output of all sequences together, after the cap is divided among them.
    pub planned_output_tokens: u32,
}

impl Prompts {
    pub fn new(salt: &str, extra_body: Map<String, Value>) -> Self {
        Self {
            salt: seed::of_text(salt),
            extra_body,
        }
    }

    pub fn build(
        &self,
        plan: &Plan,
        entry: &Entry,
        row: &Row,
        demand: Demand,
        history: &History,
    ) -> Built {
        let template = plan.template(row);
        let (mut messages, expected_cached_tokens) = match plan.workload.own_prompts_for(row) {
            Some(prompts) => {
                let index = plan.workload.schedule.index_in_whole_trace(entry.row);
                let salt = seed::mix(self.salt, entry.clone.into());
                (prompts.messages(index, template, salt), None)
            }
            None if template.api.transcribes() => (vec![self.speech(entry, row)], None),
            None => {
                let (messages, cached) = self.messages(plan, entry, row, demand, history);
                (messages, Some(cached))
            }
        };
        let has_cache_mark_on_tools = messages
            .first()
            .is_some_and(|first| first.role == Part::Tools && !first.cache_marks.is_empty());
        let tools = take_tools(&mut messages, row);
        let options = SentOptions::of(row, template);
        let n = if template.takes_n {
            row.shape.n.unwrap_or(1).max(1)
        } else {
            1
        };
        let prompts = if template.api.has_messages() {
            1
        } else {
            messages.len() as u32
        };
        let sequences = n.saturating_mul(prompts);
        let request = Outgoing {
            api: template.api,
            model: &template.model,
            server: template.fields,
            stream: row.shape.stream && template.api.generates(),
            max_tokens: demand.max_tokens(row, sequences, template),
            n,
            structured: options.is_structured,
            grammar: options.grammar(row, self.salt),
            parameters: options.parameters,
            seed: seed::mix(self.salt, row.id),
            tools,
            has_endless_tools: template.options.has_endless_tools,
            has_cache_mark_on_tools,
            tool_choice: row.shape.tool_choice,
            messages,
            adapter: row
                .shape
                .adapter
                .as_deref()
                .filter(|name| template.adapters.contains(*name)),
            base64: row.shape.base64 && template.takes_base64,
            dimensions: row
                .shape
                .dimensions
                .filter(|dimensions| template.dimensions.contains(dimensions)),
        };
        let cap = request.max_tokens.saturating_mul(sequences);
        let planned_output_tokens = if demand.cancel.is_none() && demand.output > 0 {
            cap
        } else {
            demand.output
        };
        let mut message = target::Message::of(request, &self.extra_body);
        message.accept_encoding = accept_encoding_header(row);
        message.class = class_header(row);
        message.session = self.session_name(plan, entry, row);
        let keep_text = plan.carried(entry).is_some();
        Built {
            exchange: Exchange {
                api: template.api,
                message,
                cap,
                cancel: demand.cancel,
                keep_text,
            },
            expected_cached_tokens,
            planned_output_tokens,
        }
    }

    /// The sound of a transcription, with as many words as the text that went with it had.
    fn speech(&self, entry: &Entry, row: &Row) -> Message {
        const BYTES_PER_WORD: u32 = 4;
        let file = row.shape.prefix_hashes.first().copied().unwrap_or(row.id);
        let seed = seed::mix(seed::mix(self.salt, file), entry.clone.into());
        let sound = Medium::of_parts(row).into_iter().flatten().next();
        let sound = sound.unwrap_or(Medium::Sound(Sound { ms: 1000, bytes: 0 }));
        let mut text = String::new();
        let text_bytes = row.shape.part_bytes.get(1).copied().unwrap_or(0);
        words::append(&mut text, seed, text_bytes / BYTES_PER_WORD);
        Message::new(Part::Prompt, vec![sound.piece(seed), Piece::Text(text)])
    }

    /// The made-up name of the request's session. The name changes with each salt, as the words do,
    /// and differs in each clone.
    fn session_name(&self, plan: &Plan, entry: &Entry, row: &Row) -> Option<u64> {
        let schedule = &plan.workload.schedule;
        if !schedule.has_sessions {
            return None;
        }
        let session = match row.shape.session {
            Some(recorded) => key_in_copy(recorded, row.copy),
            None => schedule.links.get(entry.row).session,
        };
        Some(seed::mix(seed::mix(self.salt, session), entry.clone.into()))
    }

    /// The messages, and how many of their tokens a cache that forgets nothing would hold.
    fn messages(
        &self,
        plan: &Plan,
        entry: &Entry,
        row: &Row,
        demand: Demand,
        history: &History,
    ) -> (Vec<Message>, u32) {
        let template = plan.template(row);
        let layout = Layout::of(row, template);
        let hashed = !row.shape.prefix_hashes.is_empty();
        let placed = place_blocks(plan, row, &layout, demand);
        let mut messages: Vec<Message> = Vec::new();
        let mut carrying = false;
        let mut still_cached = hashed;
        let mut cached = 0;
        let mut cached_messages = 0;
        // A turn finds its history cached only if it meets the replica that an earlier turn met.
        let replicas = u64::from(plan.workload.schedule.load.scattered_over);
        let replica = key_in_copy(row.id, entry.clone) % replicas;
        let clone_and_replica = u64::from(entry.clone) | replica << 32;
        let trace = seed::of_text(&plan.workload.schedule.trace.checksum);
        for ((block, placed), position) in layout.blocks.iter().zip(placed).zip(0..) {
            // A log's hashes differ from one reading to the next, and shards must still send the
            // same words for a block.
            let name = match placed.first_row {
                Some(first_row) if hashed => {
                    seed::mix(seed::mix(trace, first_row as u64), position)
                }
                _ => block.hash,
            };
            let variant = if placed.common { 0 } else { clone_and_replica };
            let seed = seed::mix(seed::mix(self.salt, name), variant);
            let role = if block.is_reasoning {
                Part::Reasoning
            } else {
                block.role
            };
            let empty_message = Message::new(role, Vec::new());
            if block.starts_message {
                let reply = if block.role == Part::Assistant {
                    history.reply(block.hash)
                } else {
                    None
                };
                carrying = reply.is_some();
                match reply {
                    Some(reply) => messages.extend(carried_messages(reply, block)),
                    None => messages.push(empty_message),
                }
            } else if !carrying && messages.last().is_some_and(|message| message.role != role) {
                messages.push(empty_message);
            }
            // A block that sessions have in common is the same in a clone as in its original.
            let was_sent = placed.first_row.is_some_and(|first| first < entry.row)
                || placed.common && entry.clone > 0;
            still_cached &= (was_sent || carrying) && (placed.common || replicas == 1);
            if still_cached {
                cached = placed.end;
                cached_messages = messages.len();
            }
            let message = messages
                .last_mut()
                .expect("the first block starts a message");
            if !carrying {
                let words = template.words_in(placed.end) - template.words_in(placed.start);
                append_block(message, block, seed, words);
            }
            if block.has_cache_mark {
                message.mark_for_caching();
            }
        }
        let cached_overhead = layout.overhead.max(0) as usize * cached_messages / messages.len();
        (
            messages,
            (cached + cached_overhead as u32).min(demand.input),
        )
    }
}

/// Removes the message that holds the tools, and cuts it into a description for each tool.
fn take_tools(messages: &mut Vec<Message>, row: &Row) -> Vec<String> {
    if messages
        .first()
        .is_none_or(|first| first.role != Part::Tools)
    {
        return Vec::new();
    }
    let count = row.shape.tools.clamp(1, 1000) as usize;
    split_evenly(&messages.remove(0).into_text(), count)
}

/// The row's class without its model. The body names the model already, and a recorder in front of
/// the server would not store a class that names one.
fn class_header(row: &Row) -> Option<HeaderValue> {
    let class = row.class.split('@').next().unwrap_or_default();
    if !class.is_ascii() {
        return None;
    }
    HeaderValue::from_str(class).ok()
}

fn accept_encoding_header(row: &Row) -> Option<HeaderValue> {
    let names: Vec<&str> = row
        .shape
        .accept_encoding
        .iter()
        .map(|encoding| encoding.word())
        .collect();
    if names.is_empty() {
        return None;
    }
    names.join(", ").parse().ok()
}

/// Decides where each block of a row's prompt starts and ends, in tokens.
fn place_blocks(plan: &Plan, row: &Row, layout: &Layout, demand: Demand) -> Vec<Placed> {
    let template = plan.template(row);
    let limit = demand.prompt_limit(row, template);
    if let Some(tokens) = layout.share_among_inputs(demand.input, limit, template) {
        Placed::in_a_row(tokens)
    } else if row.shape.prefix_hashes.is_empty() {
        Placed::alone(row, layout, demand.input)
    } else {
        plan.lengths.place(layout, demand.input)
    }
}

/// Adds a block's medium, or `count` made-up words, to a message.
fn append_block(message: &mut Message, block: &PromptBlock, seed: u64, count: u32) {
    let is_closed = message.ends_with_cache_mark();
    let pieces = &mut message.pieces;
    if let Some(medium) = block.medium {
        pieces.push(medium.piece(seed));
    } else if let Some(Piece::Text(text)) = pieces.last_mut()
        && !is_closed
    {
        words::append(text, seed, count.max(block.needs_word.into()));
    } else {
        let mut text = String::new();
        words::append(&mut text, seed, count.max(1));
        pieces.push(Piece::Text(text));
    }
}

/// The messages that send a generated reply back, in place of the blocks from `first_block` on.
fn carried_messages(reply: &Generated, first_block: &PromptBlock) -> Vec<Message> {
    let message = Message::of_text;
    let Generated { reasoning, text } = reply;
    if reasoning.is_empty() {
        vec![message(Part::Assistant, text.clone())]
    } else if first_block.is_reasoning {
        vec![
            message(Part::Reasoning, reasoning.clone()),
            message(Part::Assistant, text.clone()),
        ]
    } else {
        vec![message(Part::Assistant, format!("{reasoning} {text}"))]
    }
}

fn split_evenly(text: &str, count: usize) -> Vec<String> {
    let words: Vec<&str> = text.split(' ').collect();
    let start = |index: usize| index * words.len() / count;
    (0..count)
        .map(|index| words[start(index)..start(index + 1)].join(" "))
        .collect()
}
