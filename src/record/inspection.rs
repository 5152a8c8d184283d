//! Turns a request's body into its shape. Small bodies and large ones have a thread each, so that a
//! slow one holds up no row but those of its kind.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::budget::SMALL_BYTES;
use super::metrics::DropReason;
use super::mirror::Copier;
use super::queue::{Inspected, RequestBody};
use super::shared::Shared;
use crate::scrub::tokens::{self, TokenCounter};
use crate::scrub::{Envelope, HashKey, Histories, Pieces, SessionNames};
use crate::trace::CountSource;
use crate::wire::Request;
use crate::wire::json::Json;
use crate::wire::reply::decode::{Decoder, Undecodable};
use crate::{panics, seed};

/// A tokenizer takes a hundred times as long over a text as hashing does, so with one a body is
/// small only up to this size.
const SMALL_BYTES_FOR_A_TOKENIZER: usize = 16 << 10;
/// Work that has waited this long is counted by estimate, so that its row is still written within a
/// second.
pub const TOKENIZER_DEADLINE: Duration = Duration::from_millis(500);
/// A large body that has waited this long is counted by estimate.
const LARGE_TOKENIZER_DEADLINE: Duration = Duration::from_secs(10);
/// A large body that has waited this long is dropped.
const LARGE_DEADLINE: Duration = Duration::from_secs(30);

pub struct Inspection {
    pub shared: Arc<Shared>,
    pub key: HashKey,
    pub sample: f64,
    pub token_counter: Option<TokenCounter>,
    pub copier: Option<Copier>,
}

impl Inspection {
    /// Inspects a small body, and gives a large one back.
    pub fn inspect_if_small(
        &self,
        mut body: Box<RequestBody>,
        known: &mut Histories,
    ) -> Option<Box<RequestBody>> {
        let small = if self.token_counter.is_some() {
            SMALL_BYTES_FOR_A_TOKENIZER
        } else {
            SMALL_BYTES
        };
        let limit = self.shared.forwarding.inspection_limit;
        match unpack(&mut body, small.min(limit)) {
            Ok(()) if body.length() <= small => {
                body.settle_with(|body| self.shape(body, known, TOKENIZER_DEADLINE))
            }
            Ok(()) => return Some(body),
            // A small body that unpacks to a large one must not take the memory that is kept for
            // small ones.
            Err(DropReason::TooLarge) if body.holding.grow_to(SMALL_BYTES + 1) => {
                return Some(body);
            }
            Err(DropReason::TooLarge) => body.settle(Err(DropReason::Memory)),
            Err(reason) => body.settle(Err(reason)),
        }
        None
    }

    /// Inspects large bodies until their sender is gone.
    pub fn inspect_large(&self, bodies: Receiver<Box<RequestBody>>) {
        let mut known = Histories::default();
        for mut body in bodies {
            let mut inspect = |body: &mut RequestBody| {
                if self.shared.queue.has_given_up() {
                    return Err(DropReason::Shutdown);
                }
                if body.complete_at.elapsed() > LARGE_DEADLINE {
                    return Err(DropReason::Backlog);
                }
                unpack(body, self.shared.forwarding.inspection_limit)?;
                self.shape(body, &mut known, LARGE_TOKENIZER_DEADLINE)
            };
            body.settle_with(|body| {
                panics::contained(|| inspect(body)).unwrap_or(Err(DropReason::Unparsable))
            });
        }
    }

    /// Counts with the tokenizer, if there is one, until `is_late` or the recorder's stop says
    /// otherwise.
    pub fn count(&self, text: &str, is_late: impl Fn() -> bool) -> Option<u32> {
        self.token_counter
            .as_ref()?
            .count(text, || is_late() || self.shared.queue.is_in_a_hurry())
    }

    fn shape(
        &self,
        body: &mut RequestBody,
        known: &mut Histories,
        tokenizer_deadline: Duration,
    ) -> Result<Box<Inspected>, DropReason> {
        let pieces = Pieces::new(&body.pieces);
        let unnamed = SessionNames::default();
        let names = body.session_names.as_deref().unwrap_or(&unnamed);
        let envelope = Envelope {
            api: body.api,
            path: &body.path,
            names,
            key: &self.key,
        };
        let mut shape = known
            .scrub(&pieces, envelope)
            .ok_or(DropReason::Unparsable)?;
        if seed::fraction(shape.conversation) >= self.sample {
            return Err(DropReason::SampledOut);
        }
        let to_mirrors = (self.copier.as_ref()).and_then(|copier| copier.copy(body, &shape));
        // If the server will report usage, the slow count is skipped. The estimate remains for a
        // request that is cancelled first.
        let (tokens, source) = if shape.usage_expected || self.token_counter.is_none() {
            (shape.estimated_tokens, CountSource::Estimate)
        } else {
            let bytes = pieces.whole();
            let json = Json::parse(&bytes).ok_or(DropReason::Unparsable)?;
            let request =
                Request::read(body.api, &body.path, &json).ok_or(DropReason::Unparsable)?;
            let is_late = || body.complete_at.elapsed() > tokenizer_deadline;
            tokens::of_prompt(&request, |text| self.count(text, is_late))
        };
        shape.row.served.input_tokens = Some(tokens);
        shape.row.served.input_source = Some(source);
        body.holding.release();
        let mut holding = self.shared.budget.holding();
        let bytes =
            shape.row.shape.prefix_hashes.capacity() * 8 + shape.row.shape.parts.capacity() * 16;
        if !holding.grow_to(bytes) {
            return Err(DropReason::Memory);
        }
        Ok(Box::new(Inspected {
            scrubbed: shape,
            to_mirrors,
            _holding: holding,
        }))
    }
}

/// Undoes the body's encoding if it then has at most `limit` bytes, and charges the budget for
/// them.
fn unpack(body: &mut RequestBody, limit: usize) -> Result<(), DropReason> {
    let reason = |fault| match fault {
        Undecodable::TooLarge => DropReason::TooLarge,
        Undecodable::Damaged => DropReason::Unparsable,
    };
    if let Some(mut decoder) = Decoder::for_encoding(&body.encoding, limit).map_err(reason)? {
        body.pieces = vec![
            decoder
                .decode(&Pieces::new(&body.pieces).whole())
                .map_err(reason)?
                .into(),
        ];
        body.encoding.clear();
    }
    if body.holding.grow_to(body.length()) {
        Ok(())
    } else {
        Err(DropReason::Memory)
    }
}
