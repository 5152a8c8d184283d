//! WEKA's agent traces: one object for each conversation, with sub-agents nested among its
//! requests.

use super::format::{Format, Reader, Reads};
use crate::import::TimeUnit::Seconds;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Kind, Logged, chained};
use crate::seed;
use crate::trace::{Measurement, Outcome};

pub const FORMAT: Format = Format {
    name: InputFormat::Weka,
    title: "WEKA's agent traces",
    kind: Kind::Table,
    recognises: |record| record.has(&["block_size"]) && record.get("requests").json().is_list(),
    reads: Reads::InOrder(|| Box::<Conversations>::default()),
    caveat: None,
    side_files: &[],
};

/// How many conversations and requests have been read.
#[derive(Default)]
struct Conversations {
    conversations: u64,
    requests: u64,
}

/// The main agent of a conversation, or one of its sub-agents.
#[derive(Clone, Copy)]
struct Agent {
    session: u64,
    block_tokens: u32,
    /// Block ids are equal only within this scope.
    scope: u64,
    /// The time from which its requests' times count.
    start_us: i64,
    /// The agent that started it.
    spawner: Option<u64>,
}

impl Reader for Conversations {
    fn read(&mut self, conversation: Field, rows: &mut Builder) -> Result<(), String> {
        self.conversations += 1;
        let name = conversation.get("id").text().unwrap_or_default();
        let block_tokens = conversation
            .get("block_size")
            .count()
            .filter(|tokens| *tokens > 0);
        let is_global = conversation.get("hash_id_scope").is("global");
        let agent = Agent {
            session: seed::mix(rows.context.key.of_name(name), self.conversations),
            block_tokens: block_tokens.ok_or("its block_size is not above zero")?,
            scope: if is_global { 0 } else { self.conversations },
            start_us: 0,
            spawner: None,
        };
        self.read_agent(agent, conversation.get("requests"), rows)
    }
}

impl Conversations {
    /// Adds one agent's requests, each of which waits for the one before it.
    fn read_agent(
        &mut self,
        agent: Agent,
        entries: Field,
        rows: &mut Builder,
    ) -> Result<(), String> {
        let agent_hash = agent
            .spawner
            .map(|_| seed::mix(agent.session, self.requests));
        let mut parent_key = None;
        // The first request of the task that is still open, if there is one.
        let mut open_task = None;
        for (entry, number) in entries.items().zip(1..) {
            let in_request = |problem: &str| format!("request {number}: {problem}");
            let offset_us = entry
                .get("t")
                .micros(Seconds)
                .ok_or_else(|| in_request("it has no `t`"))?;
            let start_us = agent.start_us.saturating_add(offset_us);
            if entry.get("requests").is_set() {
                let sub_agent = Agent {
                    start_us,
                    spawner: agent_hash.or(Some(agent.session)),
                    ..agent
                };
                self.read_agent(sub_agent, entry.get("requests"), rows)?;
                continue;
            }
            if !entry.get("in").is_set() || !entry.get("out").is_set() {
                return Err(in_request("it lacks `in` or `out`"));
            }
            let key = self.requests;
            self.requests += 1;
            let logged = Logged {
                arrival: Some(Stamp::Unix(start_us)),
                key: Some(key),
                parent_key: parent_key.replace(key),
                ..request(entry, agent)
            };
            let task_start = open_task.filter(|_| agent.spawner.is_none());
            open_task = logged.made_calls.then(|| open_task.unwrap_or(key));
            if let Some(mut pending) = rows
                .row_of(entry, logged)
                .map_err(|problem| in_request(&problem))?
            {
                let shape = &mut pending.row.shape;
                shape.session.get_or_insert(agent.session);
                (shape.agent_hash, shape.parent_agent_hash) = (agent_hash, agent.spawner);
                shape.task_start_id = task_start;
                rows.add(pending);
            }
        }
        Ok(())
    }
}

fn request(entry: Field<'_>, agent: Agent) -> Logged<'_> {
    let e2e_us = entry.get("api_time").micros(Seconds);
    let ids = entry.get("hash_ids").ids().unwrap_or_default();
    Logged {
        model: entry.get("model").text(),
        stream: Some(!entry.get("type").is("n")),
        made_calls: entry.get("stop").is("tool_use"),
        blocks: Some((chained(ids, agent.scope), agent.block_tokens)),
        served: Measurement {
            input_tokens: entry.get("in").count(),
            output_tokens: entry.get("out").count(),
            outcome: e2e_us.map(|_| Outcome::Ok),
            e2e_us,
            ..Measurement::default()
        },
        ..Logged::default()
    }
}
