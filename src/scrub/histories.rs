//! Remembers how far the bodies of recent requests were scrubbed. An agent sends its whole history
//! with each turn, byte for byte, so the messages that an earlier body also began with are cut out
//! before the body is parsed. No text is kept.

use std::borrow::Cow;

use bytes::Bytes;
use twox_hash::XxHash3_128;

use super::key::HashKey;
use super::prompt::History;
use super::recent::{HeapBytes, Recent};
use super::{KnownParts, Scrubbed, SessionNames};
use crate::trace::Api;
use crate::wire::Request;
use crate::wire::json::Json;

/// A shorter body is parsed whole.
const SHORTEST_BODY: usize = 16 << 10;
/// A body is looked up by the digest of its first so many chunks.
const CHUNK_BYTES: usize = 8 << 10;

/// A body, in the pieces in which it came.
pub struct Pieces<'a> {
    pieces: &'a [Bytes],
    ends: Vec<usize>,
}

impl<'a> Pieces<'a> {
    pub fn new(pieces: &'a [Bytes]) -> Self {
        let running_sum = |end: &mut usize, piece: &Bytes| {
            *end += piece.len();
            Some(*end)
        };
        Self {
            pieces,
            ends: pieces.iter().scan(0, running_sum).collect(),
        }
    }

    fn length(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    fn slices(&self, from: usize, to: usize) -> impl Iterator<Item = &'a [u8]> {
        let first = self.ends.partition_point(|end| *end <= from);
        let starts = self.pieces[first..]
            .iter()
            .zip(&self.ends[first..])
            .map(|(piece, end)| (piece, end - piece.len()));
        starts
            .take_while(move |(_, start)| *start < to)
            .map(move |(piece, start)| {
                &piece[from.saturating_sub(start)..piece.len().min(to - start)]
            })
    }

    /// Copies only what lies in several pieces.
    fn range(&self, from: usize, to: usize) -> Cow<'a, [u8]> {
        match self.slices(from, to).next() {
            Some(only) if only.len() == to - from => only.into(),
            _ => self.slices(from, to).collect::<Vec<_>>().concat().into(),
        }
    }

    pub fn whole(&self) -> Cow<'a, [u8]> {
        self.range(0, self.length())
    }
}

/// The messages from byte `start` of a whole body up to byte `end`, and their hashed history.
struct Span {
    start: usize,
    end: usize,
    history: History,
}

struct Known {
    span: Span,
    /// The digest of the bytes between the last whole chunk and the span's end.
    rest: u128,
}

impl HeapBytes for Known {
    fn heap_bytes(&self) -> usize {
        self.span.history.heap_bytes()
    }
}

pub struct Histories {
    /// The seed is random, so that a client cannot work out two bodies that collide.
    seed: u128,
    known: Recent<Known>,
    parts: KnownParts,
}

impl Default for Histories {
    fn default() -> Self {
        Self {
            seed: rand::random(),
            known: Recent::default(),
            parts: KnownParts::default(),
        }
    }
}

/// All of a request but its body.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub api: Api,
    pub path: &'a str,
    pub names: &'a SessionNames,
    pub key: &'a HashKey,
}

fn chained(before: u128, bytes: &[u8]) -> u128 {
    XxHash3_128::oneshot_with_seed(before as u64, bytes) ^ before.rotate_left(64)
}

impl Histories {
    /// Gives what `Scrubbed::of` would give for the whole body; `None` if the body is no request.
    pub fn scrub(&mut self, body: &Pieces, envelope: Envelope) -> Option<Scrubbed> {
        let chunks = if body.length() >= SHORTEST_BODY && envelope.api.has_messages() {
            body.length() / CHUNK_BYTES
        } else {
            0
        };
        let next_digest = |digest: &mut u128, chunk: usize| {
            *digest = chained(
                *digest,
                &body.range(chunk * CHUNK_BYTES, (chunk + 1) * CHUNK_BYTES),
            );
            Some(*digest)
        };
        let digests: Vec<u128> = (0..chunks)
            .scan(self.seed ^ envelope.api as u128, next_digest)
            .collect();
        let digest_of_rest =
            |end: usize| chained(self.seed, &body.range(end - end % CHUNK_BYTES, end));
        let known = digests
            .iter()
            .rev()
            .find_map(|digest| self.known.take(*digest));
        let mut resumed = None;
        if let Some(Known { span, rest }) = known
            && span.end < body.length()
            && digest_of_rest(span.end) == rest
        {
            let slices = body
                .slices(0, span.start)
                .chain(body.slices(span.end, body.length()));
            let shortened = slices.collect::<Vec<_>>().concat();
            resumed = scrub(&shortened, Some(span), envelope, &mut self.parts);
        }
        let (scrubbed, next) =
            resumed.or_else(|| scrub(&body.whole(), None, envelope, &mut self.parts))?;

        if let Some(span) = next
            && let Some(last_chunk) = (span.end / CHUNK_BYTES).checked_sub(1)
            && let Some(digest) = digests.get(last_chunk)
        {
            let rest = digest_of_rest(span.end);
            self.known.put(*digest, Known { span, rest });
        }
        Some(scrubbed)
    }
}

/// Scrubs a body that lacks the messages of `cut_out`. Also gives the messages that can be cut out
/// of the next turn.
fn scrub(
    bytes: &[u8],
    cut_out: Option<Span>,
    envelope: Envelope,
    known: &mut KnownParts,
) -> Option<(Scrubbed, Option<Span>)> {
    let list = if envelope.api == Api::Responses {
        "input"
    } else {
        "messages"
    };
    let (json, starts) = if envelope.api.transcribes() {
        (crate::wire::parse_form(bytes)?, Vec::new())
    } else {
        Json::parse_noting_items(bytes, list)?
    };
    let request = Request::read(envelope.api, envelope.path, &json)?;
    // JSON lets a later field of the same name replace the list.
    if let Some(span) = &cut_out
        && starts.first() != Some(&span.start)
    {
        return None;
    }
    let missing = cut_out.as_ref().map_or(0, |span| span.end - span.start);
    let earlier = cut_out.map(|span| span.history);
    let (scrubbed, next) = Scrubbed::after(earlier, &request, envelope.names, envelope.key, known)?;
    let next = next.and_then(|next| {
        Some(Span {
            start: *starts.first()?,
            end: starts.get(next.next_message)? + missing,
            history: next.history,
        })
    });
    Some((scrubbed, next))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    /// The messages that clients add to a history, with every kind that changes how others are
    /// read.
    fn message(api: Api, kind: usize, number: usize) -> Value {
        let text = format!("{number} \"é\"\n").repeat(400);
        let id = format!("call_{number:024}");
        match (api, kind) {
            (_, 0) => json!({"role": "user", "content": text}),
            (_, 1 | 2) => json!({"role": "assistant", "content": text}),
            (_, 3) => {
                json!({"role": "system", "content": "x-anthropic-billing-header: 1\nBe brief."})
            }
            (_, 4) => {
                json!({
                    "role": "user",
                    "content": [{"type": "image_url", "image_url": {"url": "AAAA"}}],
                })
            }
            (Api::Responses, 5) => json!({"type": "reasoning", "summary": [{"text": text}]}),
            (Api::Responses, 6) => json!({"type": "additional_tools", "tools": [{"name": id}]}),
            (Api::Responses, 7) => {
                json!({"type": "function_call", "call_id": id, "arguments": text})
            }
            (Api::Responses, _) => {
                json!({"type": "function_call_output", "call_id": id, "output": text})
            }
            (_, 5..8) => {
                json!({
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": text},
                        {"type": "tool_use", "id": id},
                    ],
                })
            }
            (Api::Messages, _) => {
                json!({
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": id, "content": text}],
                })
            }
            _ => json!({"role": "tool", "tool_call_id": id, "content": text}),
        }
    }

    fn body(api: Api, messages: &[Value], tool: &str) -> Vec<Bytes> {
        let list = if api == Api::Responses {
            "input"
        } else {
            "messages"
        };
        let text = format!(
            r#"{{"{list}": {}, "tools": [{{"name": "{tool}"}}]}}"#,
            json!(messages)
        );
        text.as_bytes()
            .chunks(5000)
            .map(Bytes::copy_from_slice)
            .collect()
    }

    fn scrubbed(histories: &mut Histories, api: Api, body: &[Bytes]) -> Scrubbed {
        let envelope = Envelope {
            api,
            path: "",
            names: &SessionNames::default(),
            key: &HashKey::of(b"k"),
        };
        histories.scrub(&Pieces::new(body), envelope).unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(60))]
        #[test]
        fn a_turn_is_scrubbed_alike_with_and_without_the_turns_before(
            api in prop::sample::select(vec![Api::Chat, Api::Messages, Api::Responses]),
            turns in prop::collection::vec(
                (prop::collection::vec(0..14usize, 1..4), 0..12usize),
                12,
            ),
        ) {
            let mut histories = Histories::default();
            let mut messages = vec![message(api, 0, 0)];
            for (kinds, edit) in turns {
                match edit {
                    0 => messages.truncate(messages.len().saturating_sub(2).max(1)),
                    1 => messages[0] = message(api, 0, messages.len() % 10),
                    _ => {}
                }
                kinds.iter().for_each(|kind| messages.push(message(api, *kind, messages.len())));
                let body = body(api, &messages, if edit == 2 { "other" } else { "read" });
                let fresh = scrubbed(&mut Histories::default(), api, &body);
                prop_assert_eq!(scrubbed(&mut histories, api, &body), fresh);
            }
        }
    }

    #[test]
    fn the_history_of_the_turn_before_is_not_hashed_again() {
        let mut histories = Histories::default();
        let messages: Vec<Value> = (0..23)
            .map(|number| message(Api::Chat, [9, 7][number % 2], number))
            .collect();
        scrubbed(
            &mut histories,
            Api::Chat,
            &body(Api::Chat, &messages[..21], "read"),
        );
        histories.parts = KnownParts::default();
        scrubbed(
            &mut histories,
            Api::Chat,
            &body(Api::Chat, &messages, "read"),
        );
        // The tools, and three pairs of a call and its result.
        assert_eq!(histories.parts.count(), 7);
    }
}
