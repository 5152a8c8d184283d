//! Drops the failed attempts of a call that a gateway retried until it succeeded. The gateway's
//! record of that success starts with the first attempt, so it is the request as its client saw it.

use bytemuck::{Pod, Zeroable};

use super::store::Store;
use crate::seed;
use crate::spill::{self, SpillVec};
use crate::trace::Row;

/// What the attempts of a call have in common.
pub enum Call<'a> {
    /// The call's own id.
    Id(&'a str),
    /// The id of a trace, which may be a whole session.
    Trace(&'a str),
}

/// The first attempt starts within this time of its call.
const FIRST_ATTEMPT_US: i64 = 200_000;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Attempt {
    call: u64,
    start_us: i64,
    end_us: i64,
    pub row: u32,
    has_failed: u16,
    has_own_id: u16,
}

impl Attempt {
    pub fn new(call: Call, row: u32, start_us: i64, of: &Row) -> Self {
        Self {
            has_own_id: matches!(call, Call::Id(_)).into(),
            call: match call {
                Call::Id(id) => seed::of_text(id),
                Call::Trace(id) => {
                    let model = seed::of_text(of.shape.model.as_deref().unwrap_or_default());
                    let prompt = of.shape.prefix_hashes.last().copied().unwrap_or(0);
                    [model, prompt]
                        .into_iter()
                        .fold(seed::of_text(id), seed::mix)
                }
            },
            start_us,
            end_us: start_us + of.served.e2e_us.unwrap_or(0),
            row,
            has_failed: of.failed().into(),
        }
    }
}

/// Gives the number of attempts that were dropped.
pub fn drop_retried(attempts: SpillVec<Attempt>, store: &mut Store) -> usize {
    if attempts.iter().all(|attempt| attempt.has_failed == 0) {
        return 0;
    }
    let order = |attempt: &Attempt| (attempt.call, attempt.start_us, attempt.has_failed);
    let mut success: Option<Attempt> = None;
    let mut is_retried = false;
    let mut dropped = 0;
    for attempt in spill::sorted(attempts.drain(), order).drain() {
        if attempt.has_failed == 0 {
            (success, is_retried) = (Some(attempt), false);
            continue;
        }
        let covers = |success: &Attempt| {
            let is_first = attempt.start_us - success.start_us < FIRST_ATTEMPT_US;
            // Of the failures that only share a trace with a success, at most one is its attempt.
            let is_of_call = attempt.has_own_id == 1 || is_first && !is_retried;
            success.call == attempt.call && attempt.end_us <= success.end_us && is_of_call
        };
        if success.as_ref().is_some_and(covers)
            && let Some(stored) = store
                .get(attempt.row as usize)
                .filter(|stored| stored.row.failed())
        {
            store.remove(&stored);
            is_retried = true;
            dropped += 1;
        }
    }
    dropped
}
