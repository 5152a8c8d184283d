//! Turns an entry of the plan into the request to send.

use hyper::header::HeaderValue;
use serde_json::{Map, Value};

use super::history::{Generated, History};
use super::layout::Layout;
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
    /// For all sequences together, once the cap is divided among them.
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
            Some(own) => {
                let index = plan.workload.schedule.index_in_whole_trace(entry.row);
                (
                    own.messages(index, template, seed::mix(self.salt, entry.clone.into())),
                    None,
                )
            }
            None => {
                let (messages, cached) = self.messages(plan, entry, row, demand, history);
                (messages, Some(cached))
            }
        };
        let tools = match messages.first() {
            Some(Message {
                role: Part::Tools, ..
            }) => split_evenly(
                &messages.remove(0).into_text(),
                row.shape.tools.clamp(1, 1000) as usize,
            ),
            _ => Vec::new(),
        };
        let n = row.shape.n.filter(|_| template.takes_n).unwrap_or(1).max(1);
        let sequences = n.saturating_mul(if template.api.has_messages() {
            1
        } else {
            messages.len() as u32
        });
        let request = Outgoing {
            api: template.api,
            model: &template.model,
            server: template.fields,
            stream: row.shape.stream && template.api.generates(),
            max_tokens: demand.max_tokens(row, sequences, template),
            n,
            structured: row.shape.structured && template.structured.is_some(),
            tools,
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
        let mut message =
            target::Message::post(request.path(), request.into_body(&self.extra_body));
        // The body names the model, and a recorder in front of the server would not store a class
        // that does.
        let class = row.class.split('@').next().unwrap_or_default();
        message.class = HeaderValue::from_str(class)
            .ok()
            .filter(|_| class.is_ascii());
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

    /// It is new with each salt, as the words are, and each clone has its own.
    fn session_name(&self, plan: &Plan, entry: &Entry, row: &Row) -> Option<u64> {
        let schedule = &plan.workload.schedule;
        let recorded = row
            .shape
            .session
            .map(|session| key_in_copy(session, row.copy));
        let session = schedule
            .has_sessions
            .then(|| recorded.unwrap_or_else(|| schedule.links.get(entry.row).session))?;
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
        let of_batch =
            layout.share_among_inputs(demand.input, demand.prompt_limit(row, template), template);
        let placed = if let Some(tokens) = of_batch {
            Placed::in_a_row(tokens)
        } else if hashed {
            plan.lengths.place(&layout, demand.input)
        } else {
            Placed::alone(row, &layout, demand.input)
        };
        let mut messages: Vec<Message> = Vec::new();
        let mut carrying = false;
        let mut still_cached = hashed;
        let mut cached = 0;
        let mut cached_messages = 0;
        // A turn finds its history cached only if it meets the replica that an earlier turn met.
        let replicas = u64::from(plan.workload.schedule.load.scattered_over);
        let own = u64::from(entry.clone) | (key_in_copy(row.id, entry.clone) % replicas) << 32;
        let trace = seed::of_text(&plan.workload.schedule.trace.checksum);
        for ((block, placed), position) in layout.blocks.iter().zip(placed).zip(0..) {
            // A log's hashes differ from one reading to the next, and shards must still send the
            // same words for a block.
            let name = match placed.first_row.filter(|_| hashed) {
                Some(first_row) => seed::mix(seed::mix(trace, first_row as u64), position),
                None => block.hash,
            };
            let seed = seed::mix(
                seed::mix(self.salt, name),
                if placed.common { 0 } else { own },
            );
            let role = if block.is_reasoning {
                Part::Reasoning
            } else {
                block.role
            };
            if block.starts_message {
                let reply = history
                    .reply(block.hash)
                    .filter(|_| block.role == Part::Assistant);
                carrying = reply.is_some();
                match reply {
                    Some(reply) => messages.extend(carried_messages(reply, block.is_reasoning)),
                    None => messages.push(Message {
                        role,
                        pieces: Vec::new(),
                    }),
                }
            } else if !carrying && messages.last().is_some_and(|message| message.role != role) {
                messages.push(Message {
                    role,
                    pieces: Vec::new(),
                });
            }
            // A block that sessions have in common is the same in a clone as in its original.
            let was_sent = placed.first_row.is_some_and(|first| first < entry.row)
                || placed.common && entry.clone > 0;
            still_cached &= (was_sent || carrying) && (placed.common || replicas == 1);
            if still_cached {
                cached = placed.end;
                cached_messages = messages.len();
            }
            let pieces = &mut messages
                .last_mut()
                .expect("the first block starts a message")
                .pieces;
            let count = (template.words_in(placed.end) - template.words_in(placed.start))
                .max(block.needs_word.into());
            match (block.image, pieces.last_mut()) {
                _ if carrying => {}
                (Some(image), _) => pieces.push(Piece::Png(image.base64_png(seed))),
                (None, Some(Piece::Text(text))) => words::append(text, seed, count),
                (None, _) => {
                    let mut text = String::new();
                    words::append(&mut text, seed, count.max(1));
                    pieces.push(Piece::Text(text));
                }
            }
        }
        let cached_overhead = layout.overhead.max(0) as usize * cached_messages / messages.len();
        (
            messages,
            (cached + cached_overhead as u32).min(demand.input),
        )
    }
}

fn carried_messages(reply: &Generated, takes_reasoning: bool) -> Vec<Message> {
    let message = |role, text| Message {
        role,
        pieces: vec![Piece::Text(text)],
    };
    let Generated { reasoning, text } = reply;
    if reasoning.is_empty() {
        vec![message(Part::Assistant, text.clone())]
    } else if takes_reasoning {
        vec![
            message(Part::Reasoning, reasoning.clone()),
            message(Part::Assistant, text.clone()),
        ]
    } else {
        vec![message(Part::Assistant, format!("{reasoning} {text}"))]
    }
}

fn split_evenly(text: &str, pieces: usize) -> Vec<String> {
    let words: Vec<&str> = text.split(' ').collect();
    (0..pieces)
        .map(|piece| {
            words[piece * words.len() / pieces..(piece + 1) * words.len() / pieces].join(" ")
        })
        .collect()
}
