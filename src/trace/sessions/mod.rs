//! Finds the conversations, sub-agents and tasks in a table. The recorder keeps no sessions: they follow from
//! the hashes in its rows.

mod agents;
mod replies;
#[cfg(test)]
mod tests;

use agents::Agents;
use bytemuck::{Pod, Zeroable};
use replies::Replies;

use super::keywords::{Part, Reason};
use super::prefix_tree::PrefixTree;
use super::row::{Row, key_in_copy};
use super::rows::Rows;
use crate::seed;
use crate::spill::{OptionalIndex, SpillMap, SpillVec};

/// No person answers this soon, so a client that does has only compacted its history.
const QUICKER_THAN_A_PERSON_US: i64 = 1_000_000;
/// Stands for a time that the table does not tell.
const UNKNOWN_US: i64 = i64::MIN;

/// What a row's parent is to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relation {
    None,
    /// The row holds its reply as the latest, or names it.
    Reply,
    /// The row holds its reply, and later ones that the table lacks.
    EarlierReply,
    /// The request before it under the same session name.
    Session,
    /// It started the sub-agent whose first request the row is.
    Spawner,
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Link {
    /// The same for all rows of a conversation, and well mixed, so it can pick samples and shards.
    pub session: u64,
    /// The `id` of its task's first request.
    pub task_start_id: u64,
    delay_us: i64,
    /// The earlier row that this one must wait for.
    pub parent: OptionalIndex,
    /// In a sub-agent's last request: the later row that waited for it as well as for its parent.
    pub joined_by: OptionalIndex,
    /// The index of its task's first request.
    pub task_start: u32,
    /// In a task's first request: how many requests the task has. Zero in the others.
    pub task_requests: u32,
    /// Counts from 1 along its parents. A sub-agent counts anew.
    pub turn: u32,
    relation: u16,
    continues_a_session: u16,
}

impl Link {
    pub fn relation(&self) -> Relation {
        use Relation::*;
        [None, Reply, EarlierReply, Session, Spawner][usize::from(self.relation)]
    }

    /// From the end of the last request that it waited for: a tool's time, or a person's pause.
    pub fn delay_us(&self) -> Option<i64> {
        Some(self.delay_us).filter(|us| *us != UNKNOWN_US)
    }

    pub fn starts_task(&self) -> bool {
        self.task_requests > 0
    }

    /// Whether an earlier row has its session.
    pub fn continues_a_session(&self) -> bool {
        self.continues_a_session != 0
    }
}

/// What later rows need to know of an earlier one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Earlier {
    key: u64,
    first_output_us: i64,
    end_us: i64,
    /// The name of its agent, and the application with which that agent began. Zero for none.
    agent: u64,
    application: u64,
    /// Equal for the same prompt and reply.
    reply: u32,
    /// The index of its agent's first request.
    thread: u32,
    /// How many earlier replies its prompt holds.
    history: u32,
    made_calls: u8,
    /// It was a sub-agent's last request, and its spawner has gone on.
    is_joined: u8,
    is_followed: u8,
    is_of_sub_agent: u8,
}

impl Earlier {
    fn has_ended_by(&self, time_us: i64) -> bool {
        self.end_us != UNKNOWN_US && self.end_us <= time_us
    }
}

/// A link for each row.
pub fn link(rows: &Rows) -> SpillVec<Link> {
    let mut linker = Linker { histories: Some(PrefixTree::default()), ..Linker::default() };
    rows.iter().for_each(|row| _ = linker.add(&row));
    linker.links
}

/// Takes rows in order of arrival. The default leaves out the sessions that only block hashes show, which have
/// no parents and no tasks.
#[derive(Default)]
pub struct Linker {
    links: SpillVec<Link>,
    earlier: SpillVec<Earlier>,
    /// Made when the first row names its parent. Most tables have none that does.
    by_id: Option<SpillMap<usize>>,
    replies: Replies,
    agents: Agents,
    histories: Option<PrefixTree>,
}

impl Linker {
    /// Later rows may still change the link's `joined_by` and `task_requests`.
    pub fn add(&mut self, row: &Row) -> Link {
        let index = self.links.len();
        let found = self.find_parent(row);
        let mut link = Link {
            session: seed::mix(row.shape.session.unwrap_or(row.id), row.copy.into()),
            task_start_id: row.id,
            task_start: index as u32,
            task_requests: 1,
            turn: 1,
            delay_us: UNKNOWN_US,
            ..Link::zeroed()
        };
        let after = |us: Option<i64>| us.map_or(UNKNOWN_US, |us| row.arrival.0 + us);
        let mut own = Earlier {
            key: key_in_copy(row.id, row.copy),
            first_output_us: after(row.served.ttft_us.or(row.served.e2e_us)),
            end_us: after(row.served.e2e_us),
            agent: agents::name_of(row).unwrap_or(0),
            application: row.shape.application_hash.unwrap_or(0),
            thread: index as u32,
            made_calls: row.shape.made_calls.into(),
            reply: row.shape.reply_keys.iter().copied().fold(0, seed::mix) as u32,
            history: history_of(row),
            ..Earlier::zeroed()
        };
        if let Some((parent, relation)) = found {
            self.follow(row, parent, relation, &mut link, &mut own);
        } else if let Some(continued) = self.continued_by(index, row) {
            link.session = self.links.get(continued).session;
            link.continues_a_session = 1;
        }
        if let Some(by_id) = &mut self.by_id {
            by_id.insert(own.key, index);
        }
        self.replies.add(index, row);
        self.agents.add(index, row, &own, found);
        self.earlier.push(own);
        self.links.push(link);
        link
    }

    fn find_parent(&mut self, row: &Row) -> Option<(usize, Relation)> {
        let replied_to = self.replies.latest_in(row, &self.earlier);
        let found = match replied_to {
            Some((_, Relation::Reply)) => replied_to,
            _ => self.agents.parent_of(row, &self.earlier, &self.links).or(replied_to),
        };
        let named = self.named_parent(row).filter(|named| found.is_none_or(|(parent, _)| parent != *named));
        let (parent, relation) = named.map(|named| (named, Relation::Reply)).or(found)?;
        // A sub-agent that is taken up again belongs to the task that does so.
        if self.earlier.get(parent).is_joined != 0
            && !row.answers_calls()
            && let Some(spawner) = self.agents.spawner_of(row, &self.earlier, &self.links)
        {
            return Some((spawner, Relation::Spawner));
        }
        // A sub-agent may begin with a copy of its spawner's history.
        let is_new_sub_agent = row.shape.parent_agent_hash.is_some()
            && agents::name_of(row) != Some(self.earlier.get(parent).agent);
        Some((parent, if is_new_sub_agent { Relation::Spawner } else { relation }))
    }

    fn named_parent(&mut self, row: &Row) -> Option<usize> {
        let key = key_in_copy(row.shape.parent_id?, row.copy);
        let by_id = self.by_id.get_or_insert_with(|| {
            let mut by_id = SpillMap::default();
            self.earlier.iter().enumerate().for_each(|(index, earlier)| by_id.insert(earlier.key, index));
            by_id
        });
        by_id.get(key)
    }

    /// Fills in all that a row takes from its parent.
    fn follow(&mut self, row: &Row, parent: usize, relation: Relation, link: &mut Link, own: &mut Earlier) {
        let index = self.links.len();
        let before = self.earlier.get(parent);
        let parents_link = self.links.get(parent);
        link.parent = Some(parent).into();
        link.relation = relation as u16;
        link.continues_a_session = 1;
        // A sub-agent stays with its spawner, whatever its client calls it.
        if row.shape.session.is_none() || row.shape.parent_agent_hash.is_some() {
            link.session = parents_link.session;
        }
        let mut last_end_us = before.end_us;
        if relation == Relation::Spawner {
            own.is_of_sub_agent = 1;
            self.agents.spawn(index, parent, before.thread);
        } else {
            link.turn = parents_link.turn + 1;
            own.thread = before.thread;
            own.application = before.application;
            own.is_of_sub_agent = before.is_of_sub_agent;
        }
        // A request that failed is sent again, and that one takes the results.
        if relation != Relation::Spawner && !gave_no_reply(row) {
            self.earlier.set(parent, Earlier { is_followed: 1, ..before });
            for joined in self.agents.join(row, parent, &self.earlier) {
                self.links.set(joined, Link { joined_by: Some(index).into(), ..self.links.get(joined) });
                let last = self.earlier.get(joined);
                self.earlier.set(joined, Earlier { is_joined: 1, ..last });
                last_end_us = last_end_us.max(last.end_us);
            }
        }
        let recorded_us = (before.end_us != UNKNOWN_US).then(|| (row.arrival.0 - last_end_us).max(0));
        link.delay_us = row.shape.delay_us.or(recorded_us).unwrap_or(UNKNOWN_US);
        if continues_task(row, link, &before) {
            let start = parents_link.task_start as usize;
            let first = self.links.get(start);
            self.links.set(start, Link { task_requests: first.task_requests + 1, ..first });
            link.task_start = parents_link.task_start;
            link.task_start_id = parents_link.task_start_id;
            link.task_requests = 0;
        }
    }

    /// Public traces often have block hashes and no sessions. There a row continues an earlier one if it
    /// holds that row's last full block, and that block was new with it.
    fn continued_by(&mut self, index: usize, row: &Row) -> Option<usize> {
        let block_tokens =
            row.shape.block_tokens.filter(|tokens| *tokens > 0 && row.shape.session.is_none())?;
        let full = row.shape.prefix_hashes.len().min((row.asked_input()? / block_tokens) as usize);
        let path = self.histories.as_mut()?.add(&row.shape.prefix_hashes[..full], index);
        // A first block alone is a system prompt, not a history.
        path.extends.filter(|_| path.known > 1)
    }
}

/// It failed, or a run left it out.
fn gave_no_reply(row: &Row) -> bool {
    row.failed() || row.run.reason == Some(Reason::SourceFailed)
}

fn history_of(row: &Row) -> u32 {
    let replies = row.shape.parts.iter().filter(|part| **part == Part::Assistant).count() as u32;
    replies.max(row.has_history().into())
}

/// False for a person's turn.
fn continues_task(row: &Row, link: &Link, parent: &Earlier) -> bool {
    if let Some(start) = row.shape.task_start_id {
        return start != row.id;
    }
    match link.relation() {
        Relation::Spawner => parent.made_calls != 0,
        _ if row.answers_calls() || parent.is_of_sub_agent != 0 => true,
        // The client has replaced its history by a summary.
        _ if history_of(row) < parent.history => {
            let is_at_once = link.delay_us().is_some_and(|us| us < QUICKER_THAN_A_PERSON_US);
            let starts_anew = link.relation() == Relation::Session && !row.has_history();
            is_at_once || parent.made_calls != 0 && starts_anew
        }
        _ => false,
    }
}
