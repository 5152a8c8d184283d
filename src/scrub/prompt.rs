//! Hashes a prompt part by part, from its start or from where an earlier turn left off.

use sha2::{Digest, Sha256};

use super::key::{Chain, HashKey, Link, shortened};
use super::known_parts::{HashedPart, KnownParts};
use super::link_keys::{self, Context, PartDigest};
use super::media::{self, Medium};
use super::tokens;
use crate::keyword::Keyword;
use crate::trace::block_size::{BLOCK_BYTES, blocks_in};
use crate::trace::{CountSource, Part, prefix};
use crate::wire::digest::ReplyDigest;
use crate::wire::{PromptPart, Request};

/// The sizes and hashes of the parts at the start of a prompt.
#[derive(Clone, Default)]
pub struct Layout {
    /// The chain after the last of the parts.
    pub link: Link,
    pub parts: Vec<Part>,
    pub part_bytes: Vec<u32>,
    pub prefix_hashes: Vec<u64>,
    pub media: Vec<(Part, Medium)>,
    /// For each `cache_control` mark, the number of hashes before it.
    pub cache_marks: Vec<u32>,
    pub has_mark_for_an_hour: bool,
    pub estimated_tokens: u64,
    /// The hash at the end of the first user message.
    pub conversation: Option<u64>,
}

impl Layout {
    fn add(&mut self, part: &PromptPart, hashed: &HashedPart) {
        let kind = part.kind;
        if let Some(bytes) = hashed.reasoning_bytes {
            self.parts.push(Part::Reasoning);
            self.part_bytes.push(bytes);
        }
        self.parts.push(kind);
        self.part_bytes.push(hashed.bytes);
        self.prefix_hashes.extend_from_slice(&hashed.hashes);
        self.media
            .extend(hashed.medium.map(|medium| (kind, medium)));
        let blocks = self.prefix_hashes.len() as u32;
        let marks = &part.cache_marks;
        for bytes in &marks.within {
            // Only the blocks that end before the mark are cached by it.
            let later = blocks_in(kind, hashed.bytes) as u32 - *bytes as u32 / BLOCK_BYTES;
            self.cache_marks.push((blocks - later).max(1));
        }
        self.cache_marks.extend(marks.at_end.then_some(blocks));
        self.cache_marks.dedup();
        self.has_mark_for_an_hour |= marks.is_for_an_hour;
        self.estimated_tokens += hashed.estimated_tokens;
        self.link = hashed.link;
        if kind == Part::User {
            self.conversation.get_or_insert(shortened(&self.link));
        }
    }
}

/// What the link keys and the application hash need to know about the parts hashed so far.
#[derive(Clone, Copy)]
struct Summary {
    context: Context,
    application_hash: Option<u64>,
}

/// A prompt up to the start of one of its replies.
pub struct History {
    layout: Layout,
    summary: Summary,
    /// The chain before the first message. A body may put the model, the tools and the system
    /// prompt after the messages, so equal bytes at its start do not prove that these are equal.
    before_messages: Link,
    /// Whether a user message follows the history, which drops the reasoning in the history.
    has_later_user: bool,
}

impl History {
    pub fn heap_bytes(&self) -> usize {
        let layout = &self.layout;
        8 * (layout.prefix_hashes.len() + layout.parts.len() + 4 * layout.media.len())
    }
}

/// A history that the next turn is likely to repeat.
pub struct NextHistory {
    pub history: History,
    /// The index of the first message after the history.
    pub next_message: usize,
}

/// Hashes the parts of one request in order. It only moves forward, so `resume`,
/// `hash_settled_history` and `hash_rest` must be called in that order.
pub struct PromptHasher<'a> {
    request: &'a Request<'a>,
    key: &'a HashKey,
    known: &'a mut KnownParts,
    /// The keyed name of the request's agent or session.
    agent: Option<u64>,
    latest_reply: Option<usize>,
    before_messages: Link,
    /// Set if the request's first messages were cut out, because an earlier turn had them.
    earlier: Option<Summary>,
    layout: Layout,
    /// One for each of the request's parts that is hashed so far.
    digests: Vec<PartDigest>,
}

impl<'a> PromptHasher<'a> {
    /// Hashes the parts before the request's first message.
    pub fn new(
        request: &'a Request<'a>,
        agent: Option<u64>,
        key: &'a HashKey,
        known: &'a mut KnownParts,
    ) -> Self {
        let link = first_link(request, key);
        let latest_reply = link_keys::latest_reply(&request.parts);
        let mut hasher = Self {
            request,
            key,
            known,
            agent,
            latest_reply,
            before_messages: link,
            earlier: None,
            layout: Layout {
                link,
                ..Layout::default()
            },
            digests: Vec::with_capacity(request.parts.len()),
        };
        hasher.hash_up_to(
            request
                .first_part_of_messages()
                .min(latest_reply.unwrap_or(usize::MAX)),
        );
        hasher.before_messages = hasher.layout.link;
        hasher
    }

    /// Continues after `history`, whose messages the request lacks. Gives `None` if the history
    /// does not fit before the request's messages.
    pub fn resume(&mut self, history: History) -> Option<()> {
        let first = self.digests.len();
        let goes_on_with_a_reply =
            self.request.parts.get(first)?.kind == Part::Assistant && self.latest_reply.is_some();
        let fits = history.before_messages == self.before_messages
            && history.has_later_user == self.has_user_from(first);
        if !goes_on_with_a_reply || !fits {
            return None;
        }
        self.layout = history.layout;
        self.earlier = Some(history.summary);
        Some(())
    }

    /// Hashes the messages that the next turn is likely to repeat, if there are any.
    pub fn hash_settled_history(&mut self) -> Option<NextHistory> {
        let end = self.request.settled_history()?;
        self.hash_up_to(end.part);
        let history = History {
            layout: self.layout.clone(),
            summary: Summary {
                context: self.context(),
                application_hash: self.application_hash(),
            },
            before_messages: self.before_messages,
            has_later_user: self.has_user_from(end.part),
        };
        Some(NextHistory {
            history,
            next_message: end.message,
        })
    }

    /// Hashes the rest of the prompt, and gives the keys by which the request finds its parent.
    pub fn hash_rest(&mut self) -> Vec<u64> {
        let mut before_reply = None;
        if let Some(index) = self.latest_reply {
            self.hash_up_to(index);
            before_reply = Some((index, self.context()));
        }
        self.hash_up_to(self.request.parts.len());
        link_keys::parent_keys(self.key.keyed, self.request, before_reply)
    }

    pub fn context(&self) -> Context {
        let earlier = self.earlier.as_ref().map(|earlier| &earlier.context);
        Context::new(
            earlier,
            &self.digests,
            shortened(&self.layout.link),
            self.agent,
        )
    }

    pub fn application_hash(&self) -> Option<u64> {
        match &self.earlier {
            Some(earlier) => earlier.application_hash,
            None => self.key.keyed.of_application(&self.digests),
        }
    }

    pub fn into_layout(self) -> Layout {
        self.layout
    }

    fn hash_up_to(&mut self, end: usize) {
        for part in &self.request.parts[self.digests.len()..end] {
            let link = &self.layout.link;
            let hashed = self
                .known
                .get_or(link, part, || hash_part(self.key, *link, part));
            self.layout.add(part, hashed);
            self.digests.push(hashed.digest);
        }
    }

    fn has_user_from(&self, index: usize) -> bool {
        self.request.parts[index..]
            .iter()
            .any(|part| part.kind == Part::User)
    }
}

/// The start of a prompt's chain. A server keeps a separate cache for each model, salt and adapter,
/// so prompts that differ in one of those must share no hash.
fn first_link(request: &Request, key: &HashKey) -> Link {
    let model = request.model.unwrap_or_default();
    let salt = request.cache_salt.unwrap_or_default();
    let model_length = (model.len() as u64).to_le_bytes();
    let link = key.hash("seed", &[&model_length, model.as_bytes(), salt.as_bytes()]);
    match request.adapter {
        Some(adapter) => key.hash("adapter", &[&link, adapter.as_bytes()]),
        None => link,
    }
}

/// Hashes one part after `link`. A reply and a medium are hashed whole, into their first block.
fn hash_part(key: &HashKey, link: Link, part: &PromptPart) -> HashedPart {
    let scratch = Vec::with_capacity(2 * BLOCK_BYTES as usize);
    let mut chain = Chain {
        key,
        link,
        hashes: Vec::new(),
        scratch,
    };
    let mut reasoning_bytes = None;
    let medium = part
        .kind
        .is_media()
        .then(|| media::measure(part.kind, &part.text));
    let bytes = if let Some(medium) = medium {
        chain.add_blocks(
            part.kind,
            medium.bytes,
            &Sha256::digest(part.text.as_bytes()),
        )
    } else if part.kind == Part::Assistant {
        let digest = ReplyDigest::of(&part.text, &part.calls);
        if !part.reasoning.is_empty() {
            // The first block of reasoning is named after the reply, so that a replay knows which
            // reply the reasoning belongs to.
            let reply_hash = chain.extend(Part::Assistant.word(), &digest);
            let reasoning = part.reasoning.as_bytes();
            reasoning_bytes = Some(chain.add_blocks(
                Part::Reasoning,
                reasoning.len(),
                &Sha256::digest(reasoning),
            ));
            chain.hashes[0] = prefix::with_reasoning(reply_hash);
        }
        chain.add_blocks(part.kind, part.text.len() + part.calls.len(), &digest)
    } else {
        chain.add_blocks(part.kind, part.text.len(), part.text.as_bytes())
    };
    let estimated_tokens = tokens::of_part(part, |_| None, &mut CountSource::Estimate);
    HashedPart {
        link: chain.link,
        hashes: chain.hashes.into(),
        digest: PartDigest::of(part),
        bytes,
        reasoning_bytes,
        medium,
        estimated_tokens,
    }
}
