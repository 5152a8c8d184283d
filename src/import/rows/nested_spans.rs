//! Makes one row of a request that a framework, a client and a server have each traced. The
//! innermost span is kept, so a retry is a row of its own.

use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;

use super::repeats::{complete, counted_input, may_be_the_same};
use super::store::{Store, Stored};
use crate::spill::{self, OptionalIndex, SpillVec};
use crate::trace::{Measurement, Outcome, Row};

/// The most ancestors to search for a caller. Spans of HTTP clients and servers lie between the
/// spans of one request.
const MOST_SPANS_BETWEEN: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct SpanLink {
    trace: u64,
    span: u64,
    /// Zero if the span has none.
    parent: u64,
    pub row: OptionalIndex,
}

impl SpanLink {
    pub fn new(trace: u64, span: u64, parent: Option<u64>, row: Option<usize>) -> Self {
        Self {
            trace,
            span,
            parent: parent.unwrap_or(0),
            row: row.into(),
        }
    }
}

/// Merges the nested spans of each trace, and gives the number of rows that went.
pub fn merge(spans: SpillVec<SpanLink>, store: &mut Store) -> usize {
    let mut links = spill::sorted(spans.drain(), |link| link.trace)
        .drain()
        .peekable();
    let mut of_trace: HashMap<u64, SpanLink> = HashMap::default();
    let mut gone = 0;
    while let Some(first) = links.next() {
        of_trace.clear();
        of_trace.insert(first.span, first);
        while let Some(link) = links.next_if(|link| link.trace == first.trace) {
            of_trace.entry(link.span).or_insert(link);
        }
        if of_trace.len() > 1 {
            gone += merge_in_trace(&of_trace, store);
            // Clearing takes time in proportion to the room, which one long trace may have grown.
            of_trace.shrink_to(64);
        }
    }
    gone
}

fn merge_in_trace(spans: &HashMap<u64, SpanLink>, store: &mut Store) -> usize {
    let row_of = |link: &SpanLink| { link.row }.get();
    let parent_of = |link: &SpanLink| spans.get(&{ link.parent });
    let callers_of = |link: &SpanLink| {
        let above = std::iter::successors(parent_of(link), |link| parent_of(link));
        above.take(MOST_SPANS_BETWEEN).filter_map(row_of)
    };
    let has_caller = |link: &&SpanLink| callers_of(link).next().is_some();
    let mut inner: Vec<(Stored, &SpanLink)> = spans
        .values()
        .filter(has_caller)
        .filter_map(|link| Some((store.get(row_of(link)?)?, link)))
        .collect();
    inner.sort_by_key(|(stored, _)| (stored.row.arrival, stored.index));
    inner.dedup_by_key(|(stored, _)| stored.index);
    // Each caller, and whether a request has had its prompt and was answered.
    let mut outer: HashMap<usize, (Stored, bool)> = HashMap::default();
    for (mut stored, link) in inner {
        for caller in callers_of(link).filter_map(|row| store.get(row)) {
            let is_answered = outer
                .get(&caller.index)
                .is_some_and(|(_, is_answered)| *is_answered);
            if caller.index == stored.index {
                continue;
            } else if !take_from_caller(&mut stored.row, &caller.row, is_answered) {
                break;
            }
            outer.insert(caller.index, (caller, is_answered || !stored.row.failed()));
        }
        store.put(&stored);
    }
    outer.values().for_each(|(caller, _)| store.remove(caller));
    outer.len()
}

/// Completes a row from a span around it. Says whether that span is the same request or a total of
/// several, and so no row of its own.
fn take_from_caller(row: &mut Row, caller: &Row, is_answered: bool) -> bool {
    let has_counts = counted_input(caller).is_some();
    // A framework's span around several steps has only the first step's prompt.
    if may_be_the_same(row, caller) && (has_counts || !is_answered) {
        let served = row.served.clone();
        complete(row, caller);
        if served.outcome != Some(Outcome::Ok) {
            // This attempt failed, so the reply that the caller got belongs to a later attempt.
            row.served = Measurement {
                input_tokens: row.served.input_tokens,
                ..served
            };
            (row.shape.reply_hash, row.shape.reply_keys) = (None, Vec::new());
        }
        return true;
    }
    if has_counts && !may_sum_up(caller, row) {
        return false;
    }
    row.shape.model = row
        .shape
        .model
        .take()
        .or_else(|| caller.shape.model.clone());
    row.shape.session = row.shape.session.or(caller.shape.session);
    if row.class.is_empty() {
        row.class = caller.class.clone();
    }
    true
}

/// Whether a span with other counts can be the total of an inner one and its siblings.
fn may_sum_up(outer: &Row, inner: &Row) -> bool {
    let end_us = outer.arrival.0 + outer.served.e2e_us.unwrap_or(0);
    inner.arrival.0 <= end_us
        && inner.served.input_tokens <= outer.served.input_tokens.map(|tokens| tokens + tokens / 10)
}
