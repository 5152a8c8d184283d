//! The one bound on memory that the recording holds: copies of bodies, state of replies, queued
//! rows.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub struct Budget {
    free: AtomicUsize,
    /// Large bodies may not take this last part, so they cannot crowd out the rows of other
    /// requests.
    reserved_for_small: usize,
}

/// A holding of at most this size counts as small.
pub const SMALL_BYTES: usize = 256 << 10;

impl Budget {
    pub fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            free: bytes.into(),
            reserved_for_small: bytes / 8,
        })
    }

    pub fn holding(self: &Arc<Self>) -> Holding {
        Holding {
            budget: self.clone(),
            bytes: 0,
        }
    }
}

/// A share of the budget, given back when dropped.
pub struct Holding {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Holding {
    /// Makes the share at least `bytes`; false, and no change, if the budget cannot cover that.
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        let Some(more @ 1..) = bytes.checked_sub(self.bytes) else {
            return true;
        };
        let floor = if bytes > SMALL_BYTES {
            self.budget.reserved_for_small
        } else {
            0
        };
        let granted = self
            .budget
            .free
            .fetch_update(Relaxed, Relaxed, |free| {
                free.checked_sub(more).filter(|left| *left >= floor)
            })
            .is_ok();
        if granted {
            self.bytes = bytes;
        }
        granted
    }

    pub fn release(&mut self) {
        self.budget
            .free
            .fetch_add(std::mem::take(&mut self.bytes), Relaxed);
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bodies_leave_room_for_small_ones_and_memory_comes_back() {
        let budget = Budget::new(8 << 20);
        let mut large = budget.holding();
        let mut other = budget.holding();
        assert!(large.grow_to(7 << 20));
        assert!(!other.grow_to(512 << 10));
        assert!(other.grow_to(1024));
        drop(large);
        assert!(other.grow_to(7 << 20));
    }
}
