//! Observes one inference request on its forwarding thread. Every tap ends exactly once, with a row
//! or a counted drop, whichever way the request ends.

use super::headers::AcceptedEncodings;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use hyper::header::HeaderValue;
use hyper::http::{request, response};
use hyper::{Method, StatusCode, header};

use super::budget::Holding;
use super::metrics::DropReason;
use super::queue::{Exchange, Job, Reply, RequestBody, ShapeSlot};
use super::shared::Shared;
use crate::net;
use crate::scrub::SessionNames;
use crate::trace::classes::HeadMatches;
use crate::trace::{Api, Outcome, Time};
use crate::units::{from_micros, micros};
use crate::wire::{self, Ending, Keep, Observed, ReplyHead, ReplyReader};

/// About what a request costs the recording before any body or reply.
pub const ROW_BYTES: usize = 2048;

/// About what it costs to keep one more piece of a body.
const PIECE_BYTES: usize = 64;

pub struct Tap(Option<Box<Open>>);

struct Open {
    shared: Arc<Shared>,
    api: Api,
    arrival: Time,
    started: Instant,
    class_header: Option<String>,
    head_matches: HeadMatches,
    encodings: AcceptedEncodings,
    shape: ShapeSlot,
    replica: Option<HeaderValue>,
    reply: Option<ReplyReader>,
    /// The end of the reply, which the inspector reads.
    last_bytes: Bytes,
    holding: Holding,
}

impl Tap {
    /// `None` for a request that is not recorded. `path` is the upstream's.
    pub fn begin(
        shared: &Arc<Shared>,
        head: &request::Parts,
        path: &str,
        length: Option<u64>,
    ) -> Option<(Self, Capture)> {
        if head.method != Method::POST {
            return None;
        }
        let api = wire::api_of(path)?;
        let mut holding = shared.budget.holding();
        if shared.paused.load(Relaxed) {
            shared.metrics.dropped(DropReason::Paused, 1);
            return None;
        }
        if !holding.grow_to(ROW_BYTES) {
            shared.metrics.dropped(DropReason::Memory, 1);
            return None;
        }
        let text_of = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        let started = Instant::now();
        let shape = Arc::new(Mutex::new(Err(DropReason::Incomplete)));
        let body = RequestBody {
            api,
            path: if shared.has_mirrors || api == Api::TgiGenerate || api == Api::TritonGenerate {
                path.into()
            } else {
                String::new()
            },
            encoding: net::header(&head.headers, header::CONTENT_ENCODING).into(),
            session_names: SessionNames::of(&head.headers, shared.session_header.as_ref()),
            pieces: Vec::new(),
            shape: shape.clone(),
            holding: shared.budget.holding(),
            complete_at: started,
        };
        let capture = Capture {
            shared: shared.clone(),
            body: Some(Box::new(body)),
            bytes: 0,
            length: length.map(|length| length as usize),
        };
        let open = Open {
            shared: shared.clone(),
            api,
            arrival: Time::now(),
            started,
            class_header: text_of(wire::CLASS_HEADER)
                .filter(|class| class.len() <= 256)
                .map(String::from),
            head_matches: shared.classes.match_head(head.uri.path(), text_of),
            encodings: AcceptedEncodings::of(&head.headers),
            shape,
            replica: None,
            reply: None,
            last_bytes: Bytes::new(),
            holding,
        };
        Some((Self(Some(Box::new(open))), capture))
    }

    pub fn api(&self) -> Api {
        self.0.as_ref().map_or_else(Api::default, |open| open.api)
    }

    pub fn reply_began(&mut self, head: &response::Parts) {
        let Some(open) = &mut self.0 else { return };
        let may_echo = matches!(open.api, Api::TritonGenerate | Api::TgiGenerate);
        let keep = Keep {
            digest: open.api.has_messages(),
            text: open.shared.keep_reply_text || may_echo,
            model: false,
        };
        if let Some(name) = &open.shared.replica_header {
            // A clone would keep the buffer of the whole reply alive.
            let value = head.headers.get(name).filter(|value| value.len() <= 256);
            open.replica = value.and_then(|value| HeaderValue::from_bytes(value.as_bytes()).ok());
        }
        open.reply = Some(ReplyReader::new(open.api, &ReplyHead::of(head), keep));
    }

    pub fn feed(&mut self, bytes: &Bytes, is_last: bool) {
        let Some(Open {
            reply: Some(reply),
            started,
            holding,
            last_bytes,
            ..
        }) = self.0.as_deref_mut()
        else {
            return;
        };
        if is_last {
            *last_bytes = bytes.clone();
        } else {
            reply.feed(bytes, micros(started.elapsed()));
        }
        if !holding.grow_to(ROW_BYTES + reply.buffered_bytes() + last_bytes.len())
            && let Some(open) = self.0.take()
        {
            open.shared.metrics.dropped(DropReason::Memory, 1);
        }
    }

    /// The reply's end is read on the inspector's thread, so that the client does not wait for
    /// that.
    pub fn end(mut self, ending: Ending) {
        self.finish(ending, Outcome::Cancelled, None);
    }

    /// As `end`, for a caller that must know the outcome now.
    pub fn end_with_outcome(mut self, ending: Ending) -> Option<Outcome> {
        let (shared, mut exchange) = self
            .0
            .take()?
            .into_exchange(ending, Outcome::Cancelled, None);
        let observed = exchange.reply.read();
        let outcome = observed.outcome;
        exchange.reply = Reply::Read(observed);
        shared.queue.push(Job::Finished(exchange));
        outcome
    }

    /// The upstream gave no reply, and the client got `status` from us.
    pub fn failed(mut self, outcome: Outcome, status: StatusCode) {
        self.finish(Ending::ConnectionBroke, outcome, Some(status.as_u16()));
    }

    /// Counts the request as dropped, and writes no row for it.
    pub fn abandon(mut self, reason: DropReason) {
        if let Some(open) = self.0.take() {
            open.shared.metrics.dropped(reason, 1);
        }
    }

    fn finish(&mut self, ending: Ending, outcome_without_reply: Outcome, status: Option<u16>) {
        if let Some(open) = self.0.take() {
            let (shared, exchange) = open.into_exchange(ending, outcome_without_reply, status);
            shared.queue.push(Job::Finished(exchange));
        }
    }
}

impl Open {
    fn into_exchange(
        self,
        ending: Ending,
        outcome_without_reply: Outcome,
        status: Option<u16>,
    ) -> (Arc<Shared>, Box<Exchange>) {
        let Self {
            shared,
            arrival,
            started,
            class_header,
            head_matches,
            encodings,
            shape,
            replica,
            reply,
            last_bytes,
            holding,
            ..
        } = self;
        let at_us = micros(started.elapsed());
        let reply = match reply {
            Some(reader) => Reply::Unread {
                reader,
                last_bytes,
                ending,
                at_us,
            },
            None => Reply::Read(Observed {
                status,
                ..Observed::without_reply(outcome_without_reply, at_us)
            }),
        };
        let ended_at = started + from_micros(at_us);
        (
            shared,
            Box::new(Exchange {
                arrival,
                class_header,
                head_matches,
                encodings,
                shape,
                replica,
                reply,
                ended_at,
                _holding: holding,
            }),
        )
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let Some(open) = &self.0 else { return };
        if open.shared.queue.cutting.load(Relaxed) {
            self.finish(Ending::ConnectionBroke, Outcome::Truncated, None);
        } else {
            self.finish(Ending::ClientLeft, Outcome::Cancelled, None);
        }
    }
}

/// Keeps a request's body as it passes, for the inspector.
pub struct Capture {
    shared: Arc<Shared>,
    body: Option<Box<RequestBody>>,
    bytes: usize,
    length: Option<usize>,
}

impl Capture {
    pub fn add(&mut self, data: &Bytes) {
        let Some(body) = &mut self.body else { return };
        self.bytes += data.len();
        if self.bytes.max(self.length.unwrap_or(0)) > self.shared.forwarding.inspection_limit {
            return self.abandon(DropReason::TooLarge);
        }
        // The share follows what has really come: a declared length alone must not claim the
        // budget.
        if !body
            .holding
            .grow_to(self.bytes + body.pieces.len() * PIECE_BYTES)
        {
            return self.abandon(DropReason::Memory);
        }
        // A piece of a larger buffer would keep all of that alive.
        let is_own_buffer = data.len() >= 4096 && data.is_unique();
        body.pieces.push(if is_own_buffer {
            data.clone()
        } else {
            Bytes::copy_from_slice(data)
        });
    }

    fn abandon(&mut self, reason: DropReason) {
        if let Some(body) = self.body.take() {
            body.settle(Err(reason));
        }
    }

    pub fn complete(mut self) {
        if let Some(mut body) = self.body.take() {
            body.complete_at = Instant::now();
            self.shared.queue.push(Job::Request(body));
        }
    }
}
