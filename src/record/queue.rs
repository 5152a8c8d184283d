//! What the forwarding threads hand to the inspector.

use super::headers::AcceptedEncodings;
use super::mirror::RowSender;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use bytes::Bytes;

use super::budget::Holding;
use super::metrics::DropReason;
use crate::scrub::{Scrubbed, SessionNames};
use crate::trace::classes::HeadMatches;
use crate::trace::{Api, Time};
use crate::wire::{Ending, Observed, ReplyReader};

/// Where a request's shape waits for its reply to end, or why there will be none.
pub type ShapeSlot = Arc<Mutex<Result<Box<Inspected>, DropReason>>>;

/// A request's shape, and the memory that it takes until its reply has ended.
pub struct Inspected {
    pub scrubbed: Scrubbed,
    /// Set if the request was copied to the mirrors.
    pub to_mirrors: Option<RowSender>,
    pub _holding: Holding,
}

pub struct RequestBody {
    pub api: Api,
    /// The request's path. It is kept only for a mirror, and for the APIs whose path says something
    /// about the request.
    pub path: String,
    pub encoding: String,
    pub session_names: Option<Box<SessionNames>>,
    /// The body's chunks as they came, so that forwarding need not copy them.
    pub pieces: Vec<Bytes>,
    pub shape: ShapeSlot,
    pub holding: Holding,
    /// When the body's last byte had passed.
    pub complete_at: Instant,
}

impl RequestBody {
    pub fn length(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum()
    }

    pub fn settle_with(
        &mut self,
        inspect: impl FnOnce(&mut Self) -> Result<Box<Inspected>, DropReason>,
    ) {
        let shape = inspect(self);
        self.settle(shape);
    }
    pub fn settle(&self, shape: Result<Box<Inspected>, DropReason>) {
        if let Ok(mut slot) = self.shape.lock() {
            *slot = shape;
        }
    }
}

#[expect(
    clippy::large_enum_variant,
    reason = "it lives in a box, and is nearly always the large one"
)]
pub enum Reply {
    Read(Observed),
    Unread {
        reader: ReplyReader,
        last_bytes: Bytes,
        ending: Ending,
        at_us: i64,
    },
}

impl Reply {
    pub fn read(self) -> Observed {
        match self {
            Self::Read(observed) => observed,
            Self::Unread {
                mut reader,
                last_bytes,
                ending,
                at_us,
            } => {
                if !last_bytes.is_empty() {
                    reader.feed(&last_bytes, at_us);
                }
                reader.finish(ending, at_us)
            }
        }
    }
}

pub struct Exchange {
    pub arrival: Time,
    pub class_header: Option<String>,
    pub head_matches: HeadMatches,
    pub encodings: AcceptedEncodings,
    pub shape: ShapeSlot,
    /// The reply's header that names the replica.
    pub replica: Option<hyper::header::HeaderValue>,
    pub reply: Reply,
    pub ended_at: Instant,
    pub _holding: Holding,
}

pub enum Job {
    Request(Box<RequestBody>),
    Finished(Box<Exchange>),
}

impl Job {
    /// Whether the request's body is still to be inspected. The body holds a clone of the slot
    /// until it is inspected or given up.
    pub fn awaits_body(&self) -> bool {
        matches!(self, Self::Finished(exchange) if Arc::strong_count(&exchange.shape) > 1)
    }
}

/// Every job holds a share of the memory budget, which is what bounds the queue.
#[derive(Default)]
pub struct Queue {
    jobs: Mutex<Vec<Job>>,
    closed: AtomicBool,
    /// Requests that end from now on were cut by the recorder's shutdown, not by their clients.
    pub cutting: AtomicBool,
    /// The stop's deadline has passed, so the tokenizer is left out.
    hurrying: AtomicBool,
    /// The large bodies that still wait are dropped.
    given_up: AtomicBool,
}

impl Queue {
    pub fn push(&self, job: Job) {
        self.jobs
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(job);
    }

    pub fn take(&self) -> Vec<Job> {
        std::mem::take(&mut self.jobs.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    pub fn hurry(&self) {
        self.hurrying.store(true, Ordering::Relaxed);
    }

    pub fn is_in_a_hurry(&self) -> bool {
        self.hurrying.load(Ordering::Relaxed)
    }

    pub fn give_up(&self) {
        self.given_up.store(true, Ordering::Relaxed);
    }

    pub fn has_given_up(&self) -> bool {
        self.given_up.load(Ordering::Relaxed)
    }

    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }
}
