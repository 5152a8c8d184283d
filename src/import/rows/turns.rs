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

/// The latest turn of each agent. Rows must be linked in order of arrival.
#[derive(Default)]
pub struct Turns {
    latest: SpillMap<Turn>,
}

impl Turns {
    pub fn link(&mut self, row: &mut Row) {
        let has_messages = !row.shape.parts.is_empty();
        if has_messages || !row.shape.api.generates() {
            return;
        }
        let Some(agent) = row.shape.agent_hash.or(row.shape.session) else {
            return;
        };
        let input_tokens = row.served.input_tokens.unwrap_or(0);
        let before = self.latest.get(agent);
        let is_running_tools = before.is_some_and(|before| before.made_calls != 0);
        // A much shorter prompt during a tool loop is no turn: clients ask for titles and the like
        // under a session's name.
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
        let task_start_id = if is_running_tools {
            parent.map(|parent| parent.task_start_id)
        } else {
            None
        };
        row.shape.parent_id = parent.map(|parent| parent.id);
        // A sub-agent's task is that of the agent which started it.
        let is_sub_agent = row.shape.parent_agent_hash.is_some();
        row.shape.task_start_id = if is_sub_agent { None } else { task_start_id };
        if !row.failed() {
            let turn = Turn {
                id: row.id,
                task_start_id: task_start_id.unwrap_or(row.id),
                end_us: row.arrival.0 + row.served.e2e_us.unwrap_or(0),
                input_tokens,
                made_calls: row.shape.made_calls.into(),
            };
            self.latest.insert(agent, turn);
        }
    }
}
