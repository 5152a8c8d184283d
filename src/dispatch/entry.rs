//! One request's position in a schedule.

use bytemuck::{Pod, Zeroable};

use super::demand::Demand;
use crate::spill::OptionalIndex;

/// One sending of a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    /// The planned time, from the start of the run. In a closed loop every request is due at once,
    /// and waits for a slot.
    pub scheduled_us: i64,
    pub(super) delay_us: i64,
    /// The index of the entry's row in the trace.
    pub row: usize,
    pub clone: u32,
    /// The entry that must end first, which is always an earlier one.
    pub parent: OptionalIndex,
    /// The entries that wait for this one form a chain: from its last child, through each one's
    /// earlier sibling.
    pub last_child: OptionalIndex,
    pub earlier_sibling: OptionalIndex,
    /// If this is a sub-agent's last request, the row that waits for it.
    pub joined_by: OptionalIndex,
    /// How many sub-agents the entry waits for, beside its parent.
    pub joins: u16,
    pub(super) has_delay: u16,
}

impl Entry {
    /// An entry that is due at once and waits for no other.
    pub fn alone(row: usize, clone: u32) -> Self {
        Self {
            row,
            clone,
            ..Self::default()
        }
    }

    /// An entry with a delay is due this long after its parents end. Its `scheduled_us` is then
    /// only what was planned.
    pub fn delay_us(&self) -> Option<i64> {
        (self.has_delay != 0).then_some(self.delay_us)
    }

    pub fn set_delay(&mut self, us: Option<i64>) {
        self.delay_us = us.unwrap_or(0);
        self.has_delay = us.is_some().into();
    }

    pub fn is_waited_for(&self) -> bool {
        self.last_child.get().or(self.joined_by.get()).is_some()
    }
}

/// An entry that waits for nothing but its time.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The entry's index in the schedule.
    pub index: usize,
    pub entry: Entry,
    pub demand: Demand,
    /// A request with a delay is due that long after its parents end. Any other is due at its
    /// scheduled time or at their end, whichever is later.
    pub due_us: i64,
}
