//! Finds the turn before each request, where a log names sessions and has no messages that would
//! show it.

use bytemuck::{Pod, Zeroable};

use crate::spill::SpillMap;
use crate::trace::Row;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Turn {
    id: u64,
    task_start_id: u64,
    end_us: i64,
    input_tokens: u32,
    made_calls: u32,
}

/// Takes rows in order of arrival.
#[derive(Default)]
pub struct Turns {
    latest: SpillMap<Turn>,
}

impl Turns {
    pub fn link(&mut self, row: &mut Row) {
        let has_messages = !row.shape.parts.is_empty();
        let agent = row.shape.agent_hash.or(row.shape.session);
        let Some(agent) = agent.filter(|_| !has_messages && row.shape.api.generates()) else {
            return;
        };
        let input_tokens = row.served.input_tokens.unwrap_or(0);
        let before = self.latest.get(agent);
        let is_running_tools = before.is_some_and(|before| before.made_calls != 0);
        // Clients ask for titles and the like under a session's name.
        if is_running_tools
            && !row.shape.made_calls
            && before.is_some_and(|before| input_tokens < before.input_tokens / 2)
        {
            return;
        }
        // A session may be a user's whole day, so only a prompt that has grown counts as a
        // follow-up.
        let follows = |before: &Turn| {
            before.end_us <= row.arrival.0
                && (is_running_tools || input_tokens > before.input_tokens)
        };
        let parent = before.filter(follows);
        let task_start_id = parent
            .filter(|_| is_running_tools)
            .map(|parent| parent.task_start_id);
        row.shape.parent_id = parent.map(|parent| parent.id);
        // A sub-agent's task is that of the agent which started it.
        row.shape.task_start_id = task_start_id.filter(|_| row.shape.parent_agent_hash.is_none());
        if !row.failed() {
            let own = Turn {
                id: row.id,
                task_start_id: task_start_id.unwrap_or(row.id),
                end_us: row.arrival.0 + row.served.e2e_us.unwrap_or(0),
                input_tokens,
                made_calls: row.shape.made_calls.into(),
            };
            self.latest.insert(agent, own);
        }
    }
}
