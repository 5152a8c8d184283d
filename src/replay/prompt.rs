//! Turns an entry of the plan into the request to send.

use foldhash::HashSet;
use hyper::header::HeaderValue;
use serde_json::{Map, Value};

use super::demand::Demand;
use super::exchange::Exchange;
use super::history::History;
use super::layout::Layout;
use super::lengths::{Lengths, Placed};
use super::plan::Plan;
use super::schedule::Entry;
use super::target;
use crate::seed;
use crate::trace::Part;
use crate::wire::outgoing::{Message, Outgoing, Piece};
use crate::wire::words;

pub struct Prompts {
    salt: u64,
    extra_body: Map<String, Value>,
    /// The seeds of the shared blocks built so far.
    built: HashSet<u64>,
}

pub struct Built {
    pub exchange: Exchange,
    pub expected_cached_tokens: Option<u32>,
    /// For all sequences together, once the cap is divided among them.
    pub planned_output_tokens: u32,
}

impl Prompts {
    pub fn new(salt: &str, extra_body: Map<String, Value>) -> Self {
        Self { salt: seed::of_text(salt), extra_body, built: HashSet::default() }
    }

    pub fn build(&mut self, plan: &Plan, index: usize, demand: Demand, history: &History) -> Built {
        let entry = &plan.workload.entries[index];
        let (row, template) = (plan.row(entry), plan.template(plan.row(entry)));
        let (mut messages, expected_cached_tokens) = match plan.workload.own_prompts_for(row) {
            Some(own) => (own.messages(entry.row, template, seed::mix(self.salt, entry.clone.into())), None),
            None => {
                let (messages, cached) = self.messages(plan, entry, demand, history);
                (messages, Some(cached))
            }
        };
        let tools = match messages.first() {
            Some(Message { role: Part::Tools, .. }) => {
                split_evenly(&messages.remove(0).into_text(), row.tools.clamp(1, 1000) as usize)
            }
            _ => Vec::new(),
        };
        let n = row.n.filter(|_| template.takes_n).unwrap_or(1).max(1);
        let sequences = n.saturating_mul(if template.api.has_messages() { 1 } else { messages.len() as u32 });
        let request = Outgoing {
            api: template.api,
            model: &template.model,
            server: template.fields,
            stream: row.stream && template.api.generates(),
            max_tokens: demand.max_tokens(row, sequences, template),
            n,
            structured: row.structured && template.structured.is_some(),
            tools,
            tool_choice: row.tool_choice,
            messages,
            adapter: row.adapter.as_deref().filter(|name| template.adapters.contains(*name)),
            base64: row.base64 && template.takes_base64,
            dimensions: row.dimensions.filter(|dimensions| template.dimensions.contains(dimensions)),
        };
        let cap = request.max_tokens.saturating_mul(sequences);
        let planned_output_tokens =
            if demand.cancel.is_none() && demand.output > 0 { cap } else { demand.output };
        let mut message = target::Message::post(request.path(), request.into_body(&self.extra_body));
        message.class = HeaderValue::from_str(&row.class).ok().filter(|_| row.class.is_ascii());
        let keep_text = plan.children.contains_key(&index) && plan.carried_tokens.contains_key(&entry.row);
        Built {
            exchange: Exchange { api: template.api, message, cap, cancel: demand.cancel, keep_text },
            expected_cached_tokens,
            planned_output_tokens,
        }
    }

    /// The messages, and how many of their tokens a cache that forgets nothing would hold.
    fn messages(
        &mut self,
        plan: &Plan,
        entry: &Entry,
        demand: Demand,
        history: &History,
    ) -> (Vec<Message>, u32) {
        let (row, template) = (plan.row(entry), plan.template(plan.row(entry)));
        let layout = Layout::of(row, template);
        let hashed = !row.prefix_hashes.is_empty();
        let of_batch = layout.share_among_inputs(demand.input, demand.prompt_limit(row, template), template);
        let placed = if let Some(tokens) = of_batch {
            Placed::in_a_row(tokens)
        } else if hashed {
            plan.lengths.place(&layout, demand.input)
        } else {
            // It shares nothing, so the whole trace's lengths need not know of it.
            let mut own = Lengths::default();
            own.add(row, &layout, demand.input, 0);
            own.place(&layout, demand.input)
        };
        let (mut messages, mut carrying) = (Vec::<Message>::new(), false);
        let (mut cached, mut cached_messages, mut still_cached) = (0, 0, hashed);
        for (stretch, placed) in layout.stretches.iter().zip(placed) {
            let seed = seed::mix(
                seed::mix(self.salt, stretch.hash),
                if placed.common { 0 } else { entry.clone.into() },
            );
            if stretch.starts_message {
                let reply = history.reply(stretch.hash).filter(|_| stretch.role == Part::Assistant);
                carrying = reply.is_some();
                messages.push(Message {
                    role: stretch.role,
                    pieces: reply.map(|text| Piece::Text(text.into())).into_iter().collect(),
                });
            }
            // The session that sent it first may be another shard's.
            let is_anothers = placed.common
                && (placed.first_session != plan.workload.session(entry) as u32 || entry.clone > 0);
            let known = hashed && (!self.built.insert(seed) || is_anothers);
            still_cached &= known || carrying;
            if still_cached {
                (cached, cached_messages) = (placed.end, messages.len());
            }
            let pieces = &mut messages.last_mut().expect("the first stretch starts a message").pieces;
            let count = (template.words_in(placed.end) - template.words_in(placed.start))
                .max(stretch.needs_word.into());
            match (stretch.image, pieces.last_mut()) {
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
        (messages, (cached + cached_overhead as u32).min(demand.input))
    }
}

fn split_evenly(text: &str, pieces: usize) -> Vec<String> {
    let words: Vec<&str> = text.split(' ').collect();
    (0..pieces)
        .map(|piece| words[piece * words.len() / pieces..(piece + 1) * words.len() / pieces].join(" "))
        .collect()
}
