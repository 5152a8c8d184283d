//! How a request relates to an earlier one.

use bytemuck::{Pod, Zeroable};

use crate::spill::OptionalIndex;
use crate::trace::keywords::Reason;
use crate::trace::row::Row;

/// What a row's parent is to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relation {
    None,
    /// The row holds the parent's reply as its latest, or names the parent.
    Reply,
    /// The row holds the parent's reply, and later replies that the table lacks.
    EarlierReply,
    /// The parent is the previous request under the same session name.
    Session,
    /// The parent started the sub-agent whose first request the row is.
    Spawner,
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Link {
    /// A hash that all rows of a conversation share. It is well mixed, so it can pick samples and
    /// shards.
    pub session: u64,
    /// The `id` of the first request of the row's task.
    pub task_start_id: u64,
    pub(super) delay_us: i64,
    /// The earlier row that this one must wait for.
    pub parent: OptionalIndex,
    /// In a sub-agent's last request: the later row that waited for it as well as for its parent.
    pub joined_by: OptionalIndex,
    /// The index of the first request of the row's task.
    pub task_start: u32,
    /// In a task's first request: how many requests the task has. Zero in the others.
    pub task_requests: u32,
    /// The row's turn, counted from 1 along its parents. A sub-agent counts anew.
    pub turn: u32,
    pub(super) relation: u16,
    pub(super) continues_a_session: u16,
}

impl Link {
    pub fn relation(&self) -> Relation {
        use Relation::*;
        [None, Reply, EarlierReply, Session, Spawner][usize::from(self.relation)]
    }

    /// The time from the end of the last request that the row waited for: a tool's time, or a
    /// person's pause.
    pub fn delay_us(&self) -> Option<i64> {
        (self.delay_us != UNKNOWN_US).then_some(self.delay_us)
    }

    pub fn starts_task(&self) -> bool {
        self.task_requests > 0
    }

    /// Whether an earlier row belongs to the same session.
    pub fn continues_a_session(&self) -> bool {
        self.continues_a_session != 0
    }
}

/// What later rows need to know of an earlier one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Earlier {
    pub(super) key: u64,
    pub(super) first_output_us: i64,
    pub(super) end_us: i64,
    /// The name of the row's agent, and the application with which that agent began. Zero for none.
    pub(super) agent: u64,
    pub(super) application: u64,
    /// A hash that is equal for rows with the same prompt and reply.
    pub(super) reply: u32,
    /// The index of the first request of the row's agent.
    pub(super) thread: u32,
    /// How many earlier replies the row's prompt holds.
    pub(super) history: u32,
    pub(super) made_calls: u8,
    /// The row was a sub-agent's last request, and its spawner has gone on.
    pub(super) is_joined: u8,
    pub(super) is_followed: u8,
    pub(super) is_of_sub_agent: u8,
}

impl Earlier {
    pub(super) fn has_ended_by(&self, time_us: i64) -> bool {
        self.end_us != UNKNOWN_US && self.end_us <= time_us
    }
}

/// Whether the request failed, or a run left it out because it had failed in the trace.
pub(super) fn gave_no_reply(row: &Row) -> bool {
    row.failed() || row.run.reason == Some(Reason::SourceFailed)
}

/// Stands for a time that the table does not tell.
pub(super) const UNKNOWN_US: i64 = i64::MIN;
