//! The keys by which a follow-up finds its parent. A reply and the prompt that holds it get the
//! same keys, each of which survives other edits of the client's. They are kept apart from the
//! prefix hashes, since those edits do cost cache hits.

use std::hash::{Hash, Hasher};

use siphasher::sip::SipHasher24;
use twox_hash::XxHash3_64;

use crate::seed;
use crate::trace::Part;
use crate::wire::digest::{MAX_CALL_IDS, ReplyMarks};
use crate::wire::{PromptPart, Request};

/// A shorter message and reply, such as "thanks" and "You are welcome", occur in any conversation.
const TELLING_BYTES: usize = 48;

/// A keyed hash for short inputs. A request needs several, and an HMAC for each would show in the
/// recorder's CPU.
#[derive(Clone, Copy)]
pub struct Keyed(SipHasher24);

impl Keyed {
    pub fn new(secret: &[u8; 16]) -> Self {
        Self(SipHasher24::new_with_key(secret))
    }

    /// `purpose` is a fixed word. The top bit stays clear, for programs that have only signed
    /// integers.
    pub fn hash(self, purpose: &str, numbers: &[u64], bytes: &[u8]) -> u64 {
        let mut hasher = self.0;
        hasher.write(purpose.as_bytes());
        0u8.hash(&mut hasher);
        for number in numbers {
            hasher.write(&number.to_le_bytes());
        }
        hasher.write(bytes);
        hasher.finish() >> 1
    }

    pub fn of_name(self, name: &str) -> u64 {
        self.hash("session", &[], name.as_bytes())
    }

    /// `None` for a request with no tools and no system prompt.
    pub fn of_application(self, parts: &[PartDigest]) -> Option<u64> {
        let opening = parts
            .iter()
            .take_while(|part| matches!(part.kind, Part::Tools | Part::System));
        Some(self.hash("application", &[digest(opening)?], &[]))
    }
}

/// A digest of one part's text. It is not keyed, so it is never stored.
#[derive(Clone, Copy)]
pub struct PartDigest {
    kind: Part,
    text: u64,
    bytes: usize,
}

impl PartDigest {
    pub fn of(part: &PromptPart) -> Self {
        Self {
            kind: part.kind,
            text: XxHash3_64::oneshot(part.text.as_bytes()),
            bytes: part.text.len(),
        }
    }
}

fn digest<'a>(parts: impl Iterator<Item = &'a PartDigest>) -> Option<u64> {
    parts.map(|part| part.text).reduce(seed::mix)
}

/// The prompt before a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Context {
    /// The keyed name of its agent, or zero.
    agent: u64,
    /// The last of its prefix hashes.
    whole: u64,
    /// What the user said before the first reply.
    opening: u64,
    /// The last message of the user's or of a tool.
    last: u64,
    last_bytes: usize,
    replies: u64,
}

impl Context {
    /// `earlier` is the context of the parts before `parts`. Either those earlier parts hold a
    /// reply, or `parts` begins with one.
    pub fn new(
        earlier: Option<&Self>,
        parts: &[PartDigest],
        whole: u64,
        agent: Option<u64>,
    ) -> Self {
        let before_replies = parts.iter().take_while(|part| part.kind != Part::Assistant);
        let opening = || {
            digest(before_replies.filter(|part| part.kind == Part::User || part.kind.is_media()))
        };
        let opening = earlier.map_or_else(|| opening().unwrap_or(0), |earlier| earlier.opening);
        let earlier = earlier.copied().unwrap_or_default();
        let last = parts
            .iter()
            .rfind(|part| matches!(part.kind, Part::User | Part::ToolResult));
        Self {
            agent: agent.unwrap_or(0),
            whole,
            opening,
            last: digest(last.into_iter()).unwrap_or(earlier.last),
            last_bytes: last.map_or(earlier.last_bytes, |last| last.bytes),
            replies: earlier.replies
                + parts
                    .iter()
                    .filter(|part| part.kind == Part::Assistant)
                    .count() as u64,
        }
    }

    /// The keys of a reply to this prompt, the most reliable first.
    pub fn reply_keys(&self, keyed: Keyed, reply: &ReplyMarks) -> Vec<u64> {
        let ids = reply.call_ids.iter().map(String::as_str);
        let mut keys = keys_of_ids(keyed, reply.response_id.as_deref(), ids);
        self.add_keys(
            keyed,
            reply.call_ids.first().map(String::as_str),
            reply,
            &mut keys,
        );
        keys
    }

    /// Adds the keys that depend on a reply's content. Each key also covers some of the
    /// conversation, so that strangers who get the same reply stay apart.
    fn add_keys(
        &self,
        keyed: Keyed,
        call_id: Option<&str>,
        marks: &ReplyMarks,
        keys: &mut Vec<u64>,
    ) {
        let tail = marks.tail();
        let checksum = marks.checksum.into();
        let counted_id = call_id.filter(|id| !looks_random(id));
        let reply = counted_id.map_or(tail, str::as_bytes);
        keys.extend([
            keyed.hash("unchanged", &[self.agent, self.whole], reply),
            keyed.hash(
                "middle dropped",
                &[self.agent, self.opening, self.last],
                reply,
            ),
            keyed.hash(
                "results cleared",
                &[self.agent, self.opening, self.replies],
                reply,
            ),
        ]);
        if counted_id.is_some() {
            keys.push(keyed.hash(
                "arguments kept",
                &[self.agent, self.opening, checksum],
                reply,
            ));
        }
        if call_id.is_none() && !tail.is_empty() && self.last_bytes + tail.len() >= TELLING_BYTES {
            // Many replies end with the same offer of help, so here all of the reply must agree.
            keys.push(keyed.hash("start dropped", &[self.agent, self.last, checksum], reply));
        }
    }
}

/// The index of the latest reply in a prompt. A last part that is the assistant's does not count,
/// since it only starts the reply to come.
pub fn latest_reply(parts: &[PromptPart]) -> Option<usize> {
    parts
        .split_last()?
        .1
        .iter()
        .rposition(|part| part.kind == Part::Assistant)
}

/// The keys by which a request finds its parent. `before_reply` has the index and the context of
/// the request's latest reply, if it holds one.
pub fn parent_keys(
    keyed: Keyed,
    request: &Request,
    before_reply: Option<(usize, Context)>,
) -> Vec<u64> {
    let Some((index, context)) = before_reply else {
        // The server holds the calls, and only their results name them.
        let answered = request
            .parts
            .iter()
            .rev()
            .flat_map(|part| part.call_ids.iter().copied());
        return keys_of_ids(keyed, request.previous_response_id, answered);
    };
    let reply = &request.parts[index];
    let mut keys = keys_of_ids(
        keyed,
        request.previous_response_id,
        reply.call_ids.iter().copied(),
    );
    context.add_keys(
        keyed,
        reply.call_ids.first().copied(),
        &ReplyMarks::of(&reply.text, &reply.calls),
        &mut keys,
    );
    keys
}

fn keys_of_ids<'a>(
    keyed: Keyed,
    response_id: Option<&str>,
    call_ids: impl Iterator<Item = &'a str>,
) -> Vec<u64> {
    let of_calls = call_ids.take(MAX_CALL_IDS).filter(|id| looks_random(id));
    let of_response = response_id.map(|id| keyed.hash("response", &[], id.as_bytes()));
    of_response
        .into_iter()
        .chain(of_calls.map(|id| keyed.hash("call", &[], id.as_bytes())))
        .collect()
}

/// False for an id that other conversations may have too, such as `call_0` or Kimi's
/// `functions.read:3`.
fn looks_random(id: &str) -> bool {
    let is_random = |word: &str| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        word.len() >= 20 || word.len() >= 8 && digits >= 2 && word.len() - digits >= 2
    };
    !id.contains(':')
        && id
            .split(|c: char| !c.is_ascii_alphanumeric())
            .any(is_random)
}
