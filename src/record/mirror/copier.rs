//! Makes each mirror's copy of a request, on the thread that has just inspected it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, watch};

use super::sending::{Job, Outlet, Sendable};
use crate::record::metrics::DropReason;
use crate::record::queue::RequestBody;
use crate::record::tap::ROW_BYTES;
use crate::replay::{Exchange, Message};
use crate::scrub::{Pieces, Scrubbed};
use crate::seed;
use crate::trace::{Reason, Row, Time};
use crate::units::micros;
use crate::wire::mirroring::{self, Copy};

/// The inspector works in batches. Each copy goes out this long after its request came, so that the
/// mirrors get the clients' own spacing.
const DELAY: Duration = Duration::from_millis(50);
/// The cap of a request that has none, beyond a multiple of which a reply counts as endless.
const USUAL_CAP: u32 = 1 << 16;

/// Takes a request's row in the recording. The mirrors' rows get their id, class and shape from it.
pub type RowSender = watch::Sender<Option<Arc<Row>>>;

pub struct Copier {
    /// Of all sessions.
    share: f64,
    outlets: Vec<Arc<Outlet>>,
    /// Each job holds a share of its mirror's memory, which is what bounds this channel.
    jobs: mpsc::UnboundedSender<Job>,
}

impl Copier {
    pub(super) fn new(
        share: f64,
        outlets: Vec<Arc<Outlet>>,
        jobs: mpsc::UnboundedSender<Job>,
    ) -> Self {
        Self {
            share,
            outlets,
            jobs,
        }
    }

    /// Counts a request that could not be inspected, and so could not be copied either.
    pub fn count_as_dropped(&self, reason: DropReason) {
        for outlet in &self.outlets {
            outlet.own_metrics.dropped(reason, 1);
        }
    }

    /// `None` if the request's session is not mirrored.
    pub fn copy(&self, body: &RequestBody, scrubbed: &Scrubbed) -> Option<RowSender> {
        if seed::fraction(scrubbed.conversation) >= self.share {
            return None;
        }
        let shape = &scrubbed.row.shape;
        let bytes = Pieces::new(&body.pieces).whole();
        let copy = Copy::of(shape.api, shape.stream, &bytes);
        let exchange = |outlet: &Outlet, copy: &Copy| {
            let model = outlet.mirror.target.model_for(None);
            let path = mirroring::path(body.api, &body.path);
            Exchange {
                cap: (shape.max_tokens.unwrap_or(USUAL_CAP))
                    .saturating_mul(scrubbed.row.sequences()),
                api: shape.api,
                message: Message {
                    session: Some(scrubbed.conversation),
                    ..Message::post(path, copy.body(model))
                },
                cancel: None,
                keep_text: false,
            }
        };
        let sendable = |outlet: &Arc<Outlet>| {
            let copy = copy.as_ref().map_err(|_| Reason::NotMirrored)?;
            let slot = outlet.slots.clone().try_acquire_owned();
            let mut memory = outlet.budget.holding();
            let slot = slot.ok().filter(|_| memory.grow_to(bytes.len()));
            Ok(Sendable {
                slot: slot.ok_or(Reason::InFlightCap)?,
                exchange: exchange(outlet, copy),
                memory,
            })
        };
        let sendables = Vec::from_iter(self.outlets.iter().map(sendable));

        let now = Instant::now();
        let due = now.max(body.complete_at + DELAY);
        let arrival = Time(Time::now().0 + micros(due - now));
        let (row_sender, recorded) = watch::channel(None);
        for (index, (outlet, sendable)) in self.outlets.iter().zip(sendables).enumerate() {
            let mut memory = outlet.budget.holding();
            if !memory.grow_to(ROW_BYTES + shape.prefix_hashes.len() * 8) {
                outlet.count_as_lost();
                continue;
            }
            // The channel closes only after this copier is gone.
            let _ = self.jobs.send(Job {
                outlet: index,
                sendable,
                refusal: copy.as_ref().err().copied(),
                is_made_to_stream: copy.as_ref().is_ok_and(|copy| copy.is_made_to_stream),
                due,
                arrival,
                recorded: recorded.clone(),
                memory,
            });
        }
        Some(row_sender)
    }
}
