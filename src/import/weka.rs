//! WEKA's agent traces: one object for each conversation, with sub-agents nested among its
//! requests.

use serde::Deserialize;

use super::documents::{Document, Object};
use super::hints::Hints;
use super::imported::Import;
use super::records::chained;
use crate::error::ReadError;
use crate::seed;
use crate::trace::names::NameFilter;
use crate::trace::{Measurement, Names, Outcome, Row, RowsBuilder, Shape, Time};

#[derive(Deserialize)]
struct Conversation {
    #[serde(default)]
    id: String,
    block_size: std::num::NonZeroU32,
    #[serde(default)]
    hash_id_scope: String,
    requests: Vec<Entry>,
}

/// A request, or a sub-agent whose own requests count time from its start.
#[derive(Deserialize)]
struct Entry {
    t: f64,
    #[serde(rename = "type", default)]
    kind: String,
    model: Option<String>,
    #[serde(rename = "in")]
    input: Option<u32>,
    out: Option<u32>,
    #[serde(default)]
    hash_ids: Vec<u64>,
    /// The seconds that the reply took.
    api_time: Option<f64>,
    stop: Option<String>,
    requests: Option<Vec<Entry>>,
}

pub fn recognises(object: &Object) -> bool {
    object.contains_key("requests") && object.contains_key("block_size")
}

pub fn read(
    documents: impl Iterator<Item = Result<Document, ReadError>>,
    hints: &Hints,
) -> Result<Import, ReadError> {
    let mut flattener = Flattener::default();
    for (document, number) in documents.zip(1..) {
        let in_conversation = |problem| format!("conversation {number}, {problem}");
        let conversation: Conversation = document?.parse()?;
        let session = seed::mix(hints.session_hash(&conversation.id), number);
        flattener.conversations = number;
        flattener
            .add(&conversation, session, &conversation.requests, 0.0, None)
            .map_err(in_conversation)?;
    }
    Ok(Import::of("weka", flattener.rows.finish().drain()))
}

#[derive(Default)]
struct Flattener {
    /// How many conversations have been begun.
    conversations: u64,
    rows: RowsBuilder,
    names: Names,
}

impl Flattener {
    /// Adds one agent's requests, each of which waits for the one before it. `spawner` names the
    /// agent that started it.
    fn add(
        &mut self,
        conversation: &Conversation,
        session: u64,
        entries: &[Entry],
        start: f64,
        spawner: Option<u64>,
    ) -> Result<(), String> {
        let scope = if conversation.hash_id_scope == "global" {
            0
        } else {
            self.conversations
        };
        let mut parent_id = None;
        let agent_hash = spawner.map(|_| seed::mix(session, self.rows.len() as u64));
        // The first request of the task that is still open, if there is one.
        let mut open_task = None;
        for (entry, number) in entries.iter().zip(1..) {
            if let Some(nested) = &entry.requests {
                self.add(
                    conversation,
                    session,
                    nested,
                    start + entry.t,
                    agent_hash.or(Some(session)),
                )?;
                continue;
            }
            if entry.input.is_none() || entry.out.is_none() {
                return Err(format!(
                    "request {number}: it lacks `in` or `out`. Mend or remove it"
                ));
            }
            let id = self.rows.len() as u64;
            let made_calls = entry.stop.as_deref() == Some("tool_use");
            let task_start_id = if spawner.is_none() { open_task } else { None };
            open_task = made_calls.then(|| open_task.unwrap_or(id));
            let mut row = Row {
                id,
                arrival: Time(((start + entry.t) * 1e6).round() as i64),
                shape: Shape {
                    model: entry.model.as_deref().map(|model| self.names.get(model)),
                    stream: entry.kind != "n",
                    prefix_hashes: chained(entry.hash_ids.iter().copied(), scope),
                    block_tokens: Some(conversation.block_size.get()),
                    session: Some(session),
                    parent_id: parent_id.replace(id),
                    made_calls,
                    agent_hash,
                    parent_agent_hash: spawner,
                    task_start_id,
                    ..Shape::default()
                },
                served: Measurement {
                    input_tokens: entry.input,
                    output_tokens: entry.out,
                    outcome: entry.api_time.map(|_| Outcome::Ok),
                    e2e_us: entry.api_time.map(|seconds| (seconds * 1e6).round() as i64),
                    ..Measurement::default()
                },
                ..Row::default()
            };
            row.check()
                .map_err(|problem| format!("request {number}: {problem}"))?;
            NameFilter::for_imports().disguise(&mut row);
            self.rows.push(&row);
        }
        Ok(())
    }
}
