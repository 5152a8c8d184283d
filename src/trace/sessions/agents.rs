//! Follows agents by the names that their clients give them: across a compacted history, out to
//! sub-agents and back.

use bytemuck::{Pod, Zeroable};

use super::link::{Earlier, Link, Relation, gave_no_reply};
use crate::seed;
use crate::spill::{OptionalIndex, SpillMap, SpillVec};
use crate::trace::{Row, key_in_copy};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SubAgent {
    /// The request that started the sub-agent, and that request's thread.
    spawner: u32,
    spawners_thread: u32,
    latest: u32,
    /// The next sub-agent that the spawner's thread has not waited for yet.
    next: OptionalIndex,
    is_listed: u32,
}

/// The agents seen so far. A thread is one agent's chain of requests, and is known by the index of
/// its first request.
#[derive(Default)]
pub struct Agents {
    /// The latest request of each agent, and of each agent with each application.
    latest: SpillMap<usize>,
    /// The sub-agents, keyed by their threads.
    sub_agents: SpillMap<SubAgent>,
    /// For each thread, the first of the sub-agents that it has not waited for yet.
    lists: SpillMap<OptionalIndex>,
}

pub fn name_of(row: &Row) -> Option<u64> {
    Some(key_in_copy(
        row.shape.agent_hash.or(row.shape.session)?,
        row.copy,
    ))
}

impl Agents {
    pub fn add(
        &mut self,
        index: usize,
        row: &Row,
        current: &Earlier,
        parent: Option<(usize, Relation)>,
    ) {
        if current.agent == 0 || gave_no_reply(row) {
            return;
        }
        self.latest
            .insert(seed::mix(current.agent, current.application), index);
        let application = row.shape.application_hash.unwrap_or(0);
        if application != current.application {
            self.latest
                .insert(seed::mix(current.agent, application), index);
        }
        // Clients also ask for titles and the like under a session's name, without tools.
        let is_aside = parent.is_none_or(|(_, relation)| relation == Relation::Session)
            && row.shape.tools == 0
            && !row.shape.made_calls;
        let borrows_its_name =
            current.is_of_sub_agent != 0 && row.shape.parent_agent_hash.is_none();
        if !borrows_its_name && (!is_aside || self.latest.get(current.agent).is_none()) {
            self.latest.insert(current.agent, index);
        }
        let Some(mut sub_agent) = self.sub_agents.get(current.thread.into()) else {
            return;
        };
        sub_agent.latest = index as u32;
        self.list(current.thread, sub_agent);
    }

    /// Notes that the request at `index` starts a sub-agent.
    pub fn spawn(&mut self, index: usize, spawner: usize, spawners_thread: u32) {
        let sub_agent = SubAgent {
            spawner: spawner as u32,
            spawners_thread,
            latest: index as u32,
            ..SubAgent::zeroed()
        };
        self.sub_agents.insert(index as u64, sub_agent);
    }

    fn list(&mut self, thread: u32, mut sub_agent: SubAgent) {
        if sub_agent.is_listed == 0 {
            sub_agent.is_listed = 1;
            sub_agent.next = self
                .lists
                .get(sub_agent.spawners_thread.into())
                .unwrap_or_default();
            self.lists.insert(
                sub_agent.spawners_thread.into(),
                Some(thread as usize).into(),
            );
        }
        self.sub_agents.insert(thread.into(), sub_agent);
    }

    /// The request that has just called the row's sub-agent.
    pub fn spawner_of(
        &self,
        row: &Row,
        earlier: &SpillVec<Earlier>,
        links: &SpillVec<Link>,
    ) -> Option<usize> {
        let latest = self
            .latest
            .get(key_in_copy(row.shape.parent_agent_hash?, row.copy))?;
        // An agent that does not wait for its sub-agents may have sent its next request already.
        let has_spoken = earlier.get(latest).first_output_us <= row.arrival.0;
        if has_spoken {
            return Some(latest);
        }
        Some(links.get(latest).parent.get().unwrap_or(latest))
    }

    /// Finds a parent by the agent's name, for a row that holds none of the table's replies.
    pub fn parent_of(
        &self,
        row: &Row,
        earlier: &SpillVec<Earlier>,
        links: &SpillVec<Link>,
    ) -> Option<(usize, Relation)> {
        let name = name_of(row)?;
        let now_us = row.arrival.0;
        if row.shape.parent_agent_hash.is_some() && self.latest.get(name).is_none() {
            return Some((self.spawner_of(row, earlier, links)?, Relation::Spawner));
        }
        // A row without keys comes from a log, where a session's name proves nothing: it may cover
        // a user's whole day.
        if row.shape.reply_keys.is_empty() && row.shape.parent_keys.is_empty() {
            return None;
        }
        let latest = self.latest.get(name);
        let application = row.shape.application_hash.unwrap_or(0);
        let of_application = self.latest.get(seed::mix(name, application));
        if row.has_history() {
            return Some((of_application.or(latest)?, Relation::Session));
        }
        let is_running_tools = |index: &usize| {
            let caller = earlier.get(*index);
            caller.made_calls != 0 && caller.is_followed == 0 && caller.first_output_us <= now_us
        };
        if of_application != latest
            && let Some(caller) = latest
            && is_running_tools(&caller)
        {
            return Some((caller, Relation::Spawner));
        }
        Some((
            of_application.filter(|index| earlier.get(*index).has_ended_by(now_us))?,
            Relation::Session,
        ))
    }

    /// The requests of sub-agents that a row has waited for, beside its parent.
    pub fn join(&mut self, row: &Row, parent: usize, earlier: &SpillVec<Earlier>) -> Vec<usize> {
        let thread = u64::from(earlier.get(parent).thread);
        let Some(mut next) = self.lists.get(thread).and_then(OptionalIndex::get) else {
            return Vec::new();
        };
        self.lists.insert(thread, OptionalIndex::default());
        let mut joined = Vec::new();
        while let Some(listed) = self.sub_agents.get(next as u64) {
            let unlisted = SubAgent {
                is_listed: 0,
                ..listed
            };
            let latest = earlier.get(listed.latest as usize);
            // A sub-agent that works on in the background is only between two requests, and nobody
            // waits for it.
            let is_done = latest.made_calls == 0 || listed.spawner as usize == parent;
            if latest.has_ended_by(row.arrival.0) {
                if is_done {
                    joined.push(listed.latest as usize);
                }
                self.sub_agents.insert(next as u64, unlisted);
            } else {
                self.list(next as u32, unlisted);
            }
            let Some(following) = listed.next.get() else {
                break;
            };
            next = following;
        }
        joined
    }
}
