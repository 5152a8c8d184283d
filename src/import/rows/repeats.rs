//! Makes one row of the records that have one request's id: from two files, from a client, a
//! gateway and a server, or from the choices of one request.

use bytemuck::{Pod, Zeroable};

use super::store::{Store, Stored};
use crate::import::input_format::InputFormat;
use crate::spill::{self, SpillVec};
use crate::trace::{CountSource, Row};

/// The clocks of two machines, and what each takes for a request's start, differ by less than this.
const CLOCK_SKEW_US: i64 = 5_000_000;
/// Two exports of one record may round its time differently by less than this.
const ROUNDING_US: i64 = 1000;
/// Earlier times count from the start of their trace, so they say nothing across files.
const FIRST_REAL_TIME_US: i64 = 946_684_800_000_000;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Identity {
    id: u64,
    /// The span that the record is, or zero.
    span: u64,
    pub row: u32,
    format: u16,
    is_server: u8,
    is_unique: u8,
}

impl Identity {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            ..Self::zeroed()
        }
    }

    /// The identity of a record whose id no other request has, so that its time need not match.
    pub fn unique(id: u64) -> Self {
        Self {
            is_unique: 1,
            ..Self::new(id)
        }
    }

    pub fn in_span(self, span: Option<u64>) -> Self {
        Self {
            span: span.unwrap_or(0),
            ..self
        }
    }

    /// Marks a record that the model's server wrote, and not a client or a gateway.
    pub fn by_server(self) -> Self {
        Self {
            is_server: 1,
            ..self
        }
    }

    pub(super) fn of_row(self, row: u32, format: InputFormat) -> Self {
        Self {
            row,
            format: format as u16,
            ..self
        }
    }

    fn has_the_writer_of(self, other: Self) -> bool {
        self.format == other.format && self.is_server == other.is_server
    }
}

/// The prompt's tokens, if they were counted and not estimated.
pub fn counted_input(row: &Row) -> Option<u32> {
    let is_counted = row.served.input_source != Some(CountSource::Estimate);
    row.served.input_tokens.filter(|_| is_counted)
}

/// Whether the prompts of two rows can be the same.
pub fn may_be_the_same(one: &Row, other: &Row) -> bool {
    let both = counted_input(one).zip(counted_input(other));
    both.is_none_or(|(one, other)| one == other)
}

/// Fills in what only the other record of the same request knows. The row keeps its own times.
pub fn complete(row: &mut Row, other: &Row) {
    let current = std::mem::take(&mut row.shape);
    let model = other.shape.model.clone().or(current.model.clone());
    let knows_less = current.prefix_hashes.is_empty()
        && (current.model.is_none() || !other.shape.prefix_hashes.is_empty());
    let (mut shape, lesser) = if knows_less {
        (other.shape.clone(), current)
    } else {
        (current, other.shape.clone())
    };
    shape.model = model;
    shape.session = shape.session.or(lesser.session);
    shape.n = shape.n.max(lesser.n);
    if shape.parameters.is_empty() {
        shape.parameters = lesser.parameters;
    }
    shape.made_calls |= lesser.made_calls;
    shape.stream |= lesser.stream && shape.api.generates();
    row.shape = shape;
    if row.class.is_empty() {
        row.class = other.class.clone();
    }
    let has_counted_input = counted_input(row).is_some();
    let (served, theirs) = (&mut row.served, &other.served);
    if !has_counted_input && theirs.input_tokens.is_some() {
        (served.input_tokens, served.input_source) = (theirs.input_tokens, theirs.input_source);
    }
    let lacks_output =
        served.output_tokens.is_none() || served.output_source == Some(CountSource::Estimate);
    if lacks_output && theirs.output_tokens.is_some() {
        (served.output_tokens, served.output_source) = (theirs.output_tokens, theirs.output_source);
    }
    served.cached_tokens = served.cached_tokens.or(theirs.cached_tokens);
    served.reasoning_tokens = served.reasoning_tokens.or(theirs.reasoning_tokens);
    served.replica = served.replica.take().or_else(|| theirs.replica.clone());
    if served.ttft_us.is_none() && row.shape.stream {
        let since_own_start = theirs
            .ttft_us
            .map(|us| other.arrival.0 + us - row.arrival.0);
        served.ttft_us = since_own_start.filter(|us| *us > 0 && Some(*us) <= served.e2e_us);
    }
}

fn end_us(row: &Row) -> i64 {
    row.arrival.0 + row.served.e2e_us.unwrap_or(0)
}

/// A request, as its records so far have it.
struct Request {
    stored: Stored,
    /// The identity of the record whose times it has.
    identity: Identity,
    /// The spans that the server wrote for it, one for each choice.
    server_spans: Vec<u64>,
    is_changed: bool,
}

impl Request {
    fn new(stored: Stored, identity: Identity) -> Self {
        let mut request = Self {
            stored,
            identity,
            server_spans: Vec::new(),
            is_changed: false,
        };
        request.note_span(identity);
        request
    }

    fn note_span(&mut self, identity: Identity) {
        if identity.is_server == 1
            && identity.span != 0
            && !self.server_spans.contains(&identity.span)
        {
            self.server_spans.push(identity.span);
        }
    }

    /// Takes a record in, if it is of this request. A retry, or an agent's next call, may reuse the
    /// id of an earlier request.
    fn take(&mut self, other: &Stored, identity: Identity) -> bool {
        let (row, theirs) = (&self.stored.row, &other.row);
        let is_same_file = self.stored.entry.file == other.entry.file;
        if !may_be_the_same(row, theirs)
            || !is_same_file && row.arrival.0 < FIRST_REAL_TIME_US && identity.span == 0
        {
            return false;
        }
        let overlaps = row.arrival.0 < end_us(theirs) && theirs.arrival.0 < end_us(row);
        let apart_us = (row.arrival.0 - theirs.arrival.0).abs();
        if self.server_spans.contains(&identity.span) {
            return true;
        } else if identity.is_server == 1 && !self.server_spans.is_empty() && overlaps {
            self.add_choice(theirs);
        } else if !self.identity.has_the_writer_of(identity) {
            let longest_us = row.served.e2e_us.max(theirs.served.e2e_us).unwrap_or(0);
            if apart_us >= longest_us + CLOCK_SKEW_US {
                return false;
            }
            // The writer that is nearer to the server has the better times.
            let is_nearer = identity.is_server == 1
                || self.identity.is_server == 0 && theirs.arrival > row.arrival;
            self.merge(theirs, identity, is_nearer);
        } else if identity.is_unique == 1 || apart_us < ROUNDING_US {
            let is_fuller = theirs.served.output_tokens > row.served.output_tokens;
            self.merge(theirs, identity, is_fuller);
        } else if is_same_file && identity.span == 0 && is_later_line(row, theirs) {
            let arrival = row.arrival.min(theirs.arrival);
            self.merge(theirs, identity, true);
            self.stored.row.arrival = arrival;
        } else {
            return false;
        }
        self.note_span(identity);
        self.is_changed = true;
        true
    }

    fn merge(&mut self, theirs: &Row, identity: Identity, is_better: bool) {
        let row = &mut self.stored.row;
        if is_better {
            let earlier = std::mem::replace(row, theirs.clone());
            complete(row, &earlier);
            self.identity = identity;
        } else {
            complete(row, theirs);
        }
    }

    fn add_choice(&mut self, choice: &Row) {
        let row = &mut self.stored.row;
        row.shape.n = row.shape.n.max(Some(self.server_spans.len() as u32 + 1));
        let both = row
            .served
            .output_tokens
            .into_iter()
            .chain(choice.served.output_tokens);
        row.served.output_tokens = both.reduce(u32::saturating_add);
        row.served.ttft_us = row
            .served
            .ttft_us
            .into_iter()
            .chain(choice.served.ttft_us)
            .min();
        row.served.e2e_us = Some(end_us(row).max(end_us(choice)) - row.arrival.0);
    }
}

/// Whether a record can be a further line about a request, as programs write while its reply grows.
fn is_later_line(earlier: &Row, later: &Row) -> bool {
    let (one, other) = (&earlier.served, &later.served);
    one.e2e_us == other.e2e_us && one.outcome == other.outcome && !earlier.failed()
}

/// Merges the rows that have one id, and gives the number of records that repeated another.
pub fn merge(identities: SpillVec<Identity>, store: &mut Store) -> usize {
    let sorted = spill::sorted(identities.drain(), |identity| identity.id);
    let mut identities = sorted.drain().peekable();
    let mut repeats = 0;
    while let Some(first) = identities.next() {
        if identities.peek().is_none_or(|next| next.id != first.id) {
            continue;
        }
        let rest = std::iter::from_fn(|| identities.next_if(|next| next.id == first.id));
        let mut records = Vec::from_iter([first].into_iter().chain(rest));
        records.sort_by_cached_key(|identity| store.arrival_us(identity.row as usize));
        let mut latest: Option<Request> = None;
        for identity in records {
            let Some(mut stored) = store.get(identity.row as usize) else {
                continue;
            };
            if let Some(request) = &mut latest
                && request.take(&stored, identity)
            {
                // The request keeps the place of its first record, from which its id derives.
                if stored.index < request.stored.index {
                    std::mem::swap(&mut stored.index, &mut request.stored.index);
                    std::mem::swap(&mut stored.entry, &mut request.stored.entry);
                    request.is_changed = true;
                }
                store.mark_as_repeat(&stored, request.stored.index);
                repeats += 1;
            } else {
                save(latest.replace(Request::new(stored, identity)), store);
            }
        }
        save(latest, store);
    }
    repeats
}

fn save(request: Option<Request>, store: &mut Store) {
    if let Some(request) = request.filter(|request| request.is_changed) {
        store.put(&request.stored);
    }
}
