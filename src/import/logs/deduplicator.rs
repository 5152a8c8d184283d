//! Makes one row of a request that was logged more than once: in two files, or by a client, a
//! gateway and a server.

use bytemuck::{Pod, Zeroable};

use crate::import::input_format::InputFormat;
use crate::spill::{SpillMap, SpillVec};
use crate::trace::{CountSource, Outcome, Row, RowsBuilder};

/// The clocks of two machines, and what each takes for a request's start, differ by less than this.
const CLOCK_SKEW_US: i64 = 5_000_000;
/// The most ancestors to search for a caller. Spans of HTTP clients and servers lie between the
/// spans of one request.
const MOST_SPANS_BETWEEN: usize = 32;

#[derive(Clone, Copy)]
pub struct Identity {
    id: u64,
    format: InputFormat,
    is_server: bool,
    is_unique: bool,
    span: Option<u64>,
}

impl Identity {
    pub fn new(id: u64, format: InputFormat) -> Self {
        Self {
            id,
            format,
            is_server: false,
            is_unique: false,
            span: None,
        }
    }

    /// The identity of a record whose id no other request has, so that its time need not match.
    pub fn unique(id: u64, format: InputFormat) -> Self {
        Self {
            is_unique: true,
            ..Self::new(id, format)
        }
    }

    pub fn in_span(self, span: Option<u64>) -> Self {
        Self { span, ..self }
    }

    /// Marks a record that the model's server wrote, and not a client or a gateway.
    pub fn by_server(self) -> Self {
        Self {
            is_server: true,
            ..self
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Seen {
    row: u32,
    source: Source,
}

/// Who logged a request. Two records of one source are the same request only if they start
/// together.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Source {
    format: u16,
    is_server: u16,
}

#[derive(Default)]
pub struct Deduplicator {
    by_id: SpillMap<Seen>,
    /// The parent of each span, the row of each span that is a request, and those spans in order.
    parents: SpillMap<u64>,
    row_of_span: SpillMap<u32>,
    spans: SpillVec<u64>,
    repeats: usize,
}

/// Whether the prompts of two rows can be the same.
fn may_be_the_same(one: &Row, other: &Row) -> bool {
    let counted = |row: &Row| match row.served.input_source {
        Some(CountSource::Usage) => row.served.input_tokens,
        _ => None,
    };
    counted(one)
        .zip(counted(other))
        .is_none_or(|(one, other)| one == other)
}

/// Whether a span with other counts can be the total of an inner one and its siblings.
fn may_sum_up(outer: &Row, inner: &Row) -> bool {
    let end_us = outer.arrival.0 + outer.served.e2e_us.unwrap_or(0);
    inner.arrival.0 <= end_us
        && inner.served.input_tokens <= outer.served.input_tokens.map(|tokens| tokens + tokens / 10)
}

/// Fills in what only the other record of the same request knows. The row keeps its own times.
fn complete(row: &mut Row, other: &Row) {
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
    shape.made_calls |= lesser.made_calls;
    shape.stream |= lesser.stream;
    row.shape = shape;
    let (served, theirs) = (&mut row.served, &other.served);
    if served.input_source != Some(CountSource::Usage) && theirs.input_tokens.is_some() {
        (served.input_tokens, served.input_source) = (theirs.input_tokens, theirs.input_source);
    }
    if served.output_source != Some(CountSource::Usage) && theirs.output_tokens.is_some() {
        (served.output_tokens, served.output_source) = (theirs.output_tokens, theirs.output_source);
    }
    served.cached_tokens = served.cached_tokens.or(theirs.cached_tokens);
    served.reasoning_tokens = served.reasoning_tokens.or(theirs.reasoning_tokens);
    if served.ttft_us.is_none() && row.shape.stream {
        let since_own_start = theirs
            .ttft_us
            .map(|us| other.arrival.0 + us - row.arrival.0);
        served.ttft_us = since_own_start.filter(|us| *us > 0 && Some(*us) <= served.e2e_us);
    }
}

impl Deduplicator {
    /// Notes a span through which a request may have been passed on.
    pub fn nest(&mut self, span: u64, parent: u64) {
        self.parents.insert(span, parent);
    }

    pub fn add(&mut self, mut row: Row, identity: Identity, rows: &mut RowsBuilder) {
        let source = Source {
            format: identity.format as u16,
            is_server: identity.is_server.into(),
        };
        let is_the_same = |(seen, earlier): &(Seen, Row)| {
            let apart_us = (earlier.arrival.0 - row.arrival.0).abs();
            let longest_us = earlier.served.e2e_us.max(row.served.e2e_us).unwrap_or(0);
            let most_us = if seen.source == source {
                1000
            } else {
                longest_us + CLOCK_SKEW_US
            };
            may_be_the_same(earlier, &row) && (identity.is_unique || apart_us < most_us)
        };
        let earlier = self
            .by_id
            .get(identity.id)
            .map(|seen| (seen, rows.get(seen.row as usize)));
        let index = match earlier.filter(is_the_same) {
            Some((seen, mut earlier)) => {
                // Of two sources, the one nearer to the server has the better times. Of two records
                // from one source, the fuller one is better.
                let is_better = if seen.source == source {
                    row.served.output_tokens > earlier.served.output_tokens
                } else {
                    identity.is_server
                        || seen.source.is_server == 0 && row.arrival > earlier.arrival
                };
                if is_better {
                    std::mem::swap(&mut row, &mut earlier);
                }
                complete(&mut earlier, &row);
                rows.replace(
                    seen.row as usize,
                    &Row {
                        id: seen.row.into(),
                        ..earlier
                    },
                );
                self.repeats += 1;
                seen.row
            }
            None => {
                rows.push(&row);
                self.by_id.insert(
                    identity.id,
                    Seen {
                        row: row.id as u32,
                        source,
                    },
                );
                row.id as u32
            }
        };
        if let Some(span) = identity.span
            && self.row_of_span.get(span).is_none()
        {
            self.row_of_span.insert(span, index);
            self.spans.push(span);
        }
    }

    /// The rows of the requests that passed this one on, the nearest first.
    fn callers(&self, span: u64, inner: u32) -> impl Iterator<Item = u32> {
        let above = std::iter::successors(self.parents.get(span), |span| self.parents.get(*span));
        above
            .take(MOST_SPANS_BETWEEN)
            .filter_map(|span| self.row_of_span.get(span))
            .filter(move |row| *row != inner)
    }

    /// Keeps the innermost span of each request, so a retry is a row of its own. Gives the number
    /// of repeats.
    pub fn finish(self, rows: &mut RowsBuilder) -> usize {
        let mut outer: SpillVec<u32> = SpillVec::default();
        for span in self.spans.iter() {
            let Some(inner) = self.row_of_span.get(span) else {
                continue;
            };
            for caller in self.callers(span, inner) {
                let (mut row, calling) = (rows.get(inner as usize), rows.get(caller as usize));
                let has_failed = row.served.outcome != Some(Outcome::Ok);
                if may_be_the_same(&row, &calling) {
                    let served = row.served.clone();
                    complete(&mut row, &calling);
                    if has_failed {
                        // This attempt failed, so the reply that the caller got belongs to a later
                        // attempt.
                        row.served = crate::trace::Measurement {
                            input_tokens: row.served.input_tokens,
                            ..served
                        };
                        (row.shape.reply_hash, row.shape.reply_keys) = (None, Vec::new());
                    }
                } else if !may_sum_up(&calling, &row) {
                    break;
                } else {
                    row.shape.model = row.shape.model.or(calling.shape.model);
                    row.shape.session = row.shape.session.or(calling.shape.session);
                }
                rows.replace(inner as usize, &row);
                outer.push(caller);
            }
        }
        let mut repeats = self.repeats;
        for caller in outer.iter() {
            let row = rows.get(caller as usize);
            repeats += usize::from(row.id != MERGED);
            rows.replace(
                caller as usize,
                &Row {
                    id: MERGED,
                    arrival: row.arrival,
                    ..Row::default()
                },
            );
        }
        repeats
    }
}

/// The id of a row that has become part of another.
pub const MERGED: u64 = u64::MAX;
