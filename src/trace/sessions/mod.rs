//! Finds the conversations, sub-agents and tasks in a table. The recorder keeps no sessions: they
//! follow from the hashes in its rows.

mod agents;
mod link;
mod replies;
#[cfg(test)]
mod tests;

use agents::Agents;
use bytemuck::Zeroable;
use link::{Earlier, UNKNOWN_US, gave_no_reply};
pub use link::{Link, Relation};
use replies::Replies;

use super::keywords::Part;
use super::prefix_tree::PrefixTree;
use super::row::{Row, key_in_copy};
use super::rows::Rows;
use crate::seed;
use crate::spill::{SpillMap, SpillVec};

/// No person answers within a second, so a shortened prompt that comes this soon is the client
/// compacting its history.
const QUICKER_THAN_A_PERSON_US: i64 = 1_000_000;

/// A link for each row.
pub fn link(rows: &Rows) -> SpillVec<Link> {
    let mut linker = Linker {
        histories: Some(PrefixTree::default()),
        ..Linker::default()
    };
    for row in rows.iter() {
        linker.add(&row);
    }
    linker.links
}

/// Links rows, which must come in order of arrival. The default linker leaves out the sessions that
/// only block hashes show, which have no parents and no tasks.
#[derive(Default)]
pub struct Linker {
    links: SpillVec<Link>,
    earlier: SpillVec<Earlier>,
    /// The index of each row by its id. It is built when the first row names its parent, since most
    /// tables have no such row.
    by_id: Option<SpillMap<usize>>,
    replies: Replies,
    agents: Agents,
    histories: Option<PrefixTree>,
}

impl Linker {
    /// Links the next row. Later rows may still change the link's `joined_by` and `task_requests`.
    pub fn add(&mut self, row: &Row) -> Link {
        let index = self.links.len();
        let parent_match = self.find_parent(row);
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
        let mut current = Earlier {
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
        if let Some((parent, relation)) = parent_match {
            self.follow(row, parent, relation, &mut link, &mut current);
        } else if let Some(continued) = self.continued_by(index, row) {
            link.session = self.links.get(continued).session;
            link.continues_a_session = 1;
        }
        if let Some(by_id) = &mut self.by_id {
            by_id.insert(current.key, index);
        }
        self.replies.add(index, row);
        self.agents.add(index, row, &current, parent_match);
        self.earlier.push(current);
        self.links.push(link);
        link
    }

    fn find_parent(&mut self, row: &Row) -> Option<(usize, Relation)> {
        let replied_to = self.replies.latest_in(row, &self.earlier);
        let parent_match = match replied_to {
            Some((_, Relation::Reply)) => replied_to,
            _ => self
                .agents
                .parent_of(row, &self.earlier, &self.links)
                .or(replied_to),
        };
        let named = self
            .named_parent(row)
            .filter(|named| parent_match.is_none_or(|(parent, _)| parent != *named));
        let (parent, relation) = named
            .map(|named| (named, Relation::Reply))
            .or(parent_match)?;
        // A sub-agent that is resumed belongs to the task that resumes it.
        if self.earlier.get(parent).is_joined != 0
            && !row.answers_calls()
            && let Some(spawner) = self.agents.spawner_of(row, &self.earlier, &self.links)
        {
            return Some((spawner, Relation::Spawner));
        }
        // A sub-agent may begin with a copy of its spawner's history.
        let is_new_sub_agent = row.shape.parent_agent_hash.is_some()
            && agents::name_of(row) != Some(self.earlier.get(parent).agent);
        Some((
            parent,
            if is_new_sub_agent {
                Relation::Spawner
            } else {
                relation
            },
        ))
    }

    fn named_parent(&mut self, row: &Row) -> Option<usize> {
        let key = key_in_copy(row.shape.parent_id?, row.copy);
        let by_id = self.by_id.get_or_insert_with(|| {
            let mut by_id = SpillMap::default();
            self.earlier
                .iter()
                .enumerate()
                .for_each(|(index, earlier)| by_id.insert(earlier.key, index));
            by_id
        });
        by_id.get(key)
    }

    /// Fills in all that a row takes from its parent.
    fn follow(
        &mut self,
        row: &Row,
        parent: usize,
        relation: Relation,
        link: &mut Link,
        current: &mut Earlier,
    ) {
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
            current.is_of_sub_agent = 1;
            self.agents.spawn(index, parent, before.thread);
        } else {
            link.turn = parents_link.turn + 1;
            current.thread = before.thread;
            current.application = before.application;
            current.is_of_sub_agent = before.is_of_sub_agent;
        }
        // A failed request joins no sub-agents, because it is sent again and the retry takes their
        // results.
        if relation != Relation::Spawner && !gave_no_reply(row) {
            self.earlier.set(
                parent,
                Earlier {
                    is_followed: 1,
                    ..before
                },
            );
            for joined in self.agents.join(row, parent, &self.earlier) {
                self.links.set(
                    joined,
                    Link {
                        joined_by: Some(index).into(),
                        ..self.links.get(joined)
                    },
                );
                let last = self.earlier.get(joined);
                self.earlier.set(
                    joined,
                    Earlier {
                        is_joined: 1,
                        ..last
                    },
                );
                last_end_us = last_end_us.max(last.end_us);
            }
        }
        let recorded_us =
            (before.end_us != UNKNOWN_US).then(|| (row.arrival.0 - last_end_us).max(0));
        link.delay_us = row.shape.delay_us.or(recorded_us).unwrap_or(UNKNOWN_US);
        if continues_task(row, link, &before) {
            let start = parents_link.task_start as usize;
            let first = self.links.get(start);
            self.links.set(
                start,
                Link {
                    task_requests: first.task_requests + 1,
                    ..first
                },
            );
            link.task_start = parents_link.task_start;
            link.task_start_id = parents_link.task_start_id;
            link.task_requests = 0;
        }
    }

    /// The earlier row that this one continues, in a trace with block hashes and no sessions. A row
    /// continues another if it holds the other's last full block, and that block was new with the
    /// other.
    fn continued_by(&mut self, index: usize, row: &Row) -> Option<usize> {
        let block_tokens = row.shape.block_tokens?;
        if block_tokens == 0 || row.shape.session.is_some() {
            return None;
        }
        let full = row
            .shape
            .prefix_hashes
            .len()
            .min((row.asked_input()? / block_tokens) as usize);
        let path = self
            .histories
            .as_mut()?
            .add(&row.shape.prefix_hashes[..full], index);
        // A first block alone is a system prompt, not a history.
        if path.known > 1 { path.extends } else { None }
    }
}

fn history_of(row: &Row) -> u32 {
    let replies = row
        .shape
        .parts
        .iter()
        .filter(|part| **part == Part::Assistant)
        .count() as u32;
    replies.max(row.has_history().into())
}

/// Whether the row belongs to its parent's task. A person's turn starts a new task.
fn continues_task(row: &Row, link: &Link, parent: &Earlier) -> bool {
    if let Some(start) = row.shape.task_start_id {
        return start != row.id;
    }
    match link.relation() {
        Relation::Spawner => parent.made_calls != 0,
        _ if row.answers_calls() || parent.is_of_sub_agent != 0 => true,
        // The client has replaced its history by a summary.
        _ if history_of(row) < parent.history => {
            let is_at_once = link
                .delay_us()
                .is_some_and(|us| us < QUICKER_THAN_A_PERSON_US);
            let starts_anew = link.relation() == Relation::Session && !row.has_history();
            is_at_once || parent.made_calls != 0 && starts_anew
        }
        _ => false,
    }
}
