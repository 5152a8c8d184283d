//! The allow-list. A row gets from a request what `Scrubbed::of` copies, and nothing else: counts,
//! flags, fixed words and keyed hashes. The model's name waits beside the row for a filter of names
//! to judge it.

mod histories;
mod key;
mod known_parts;
mod link_keys;
mod recent;
mod session_names;
pub mod tokens;

use base64::Engine;
use hmac::{KeyInit, Mac};
pub use key::HashKey;
use key::{Chain, Link, shortened};
use sha2::{Digest, Sha256};

pub use self::histories::{Envelope, Histories, Pieces};
use self::known_parts::HashedPart;
pub use self::known_parts::KnownParts;
use self::link_keys::{Context, PartDigest};
pub use self::session_names::SessionNames;
use crate::keyword::Keyword;
use crate::trace::block_size::BLOCK_BYTES;
use crate::trace::{Api, CountSource, Part, Row, Shape, prefix};
use crate::wire::digest::{ReplyDigest, ReplyMarks};
use crate::wire::{PromptPart, Request};

/// An image's header, and so its size, lies within this much of its base64.
const IMAGE_HEADER_CHARS: usize = 128 << 10;

/// A reply and a medium are hashed whole, into their first block.
fn hash_part(key: &HashKey, link: Link, part: &PromptPart) -> HashedPart {
    let scratch = Vec::with_capacity(2 * BLOCK_BYTES as usize);
    let mut chain = Chain {
        key,
        link,
        hashes: Vec::new(),
        scratch,
    };
    let (mut reasoning_bytes, mut image_size) = (None, None);
    let bytes = if part.kind.is_media() {
        let (bytes, size) = measure_medium(&part.text);
        image_size = (part.kind == Part::Image).then_some(size);
        chain.add_blocks(part.kind, bytes, &Sha256::digest(part.text.as_bytes()))
    } else if part.kind == Part::Assistant {
        let digest = ReplyDigest::of(&part.text, &part.calls);
        if !part.reasoning.is_empty() {
            // Its first block is named after the reply, so that a replay knows whose reasoning it
            // is.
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
        image_size,
        estimated_tokens,
    }
}

/// What some parts at the start of a prompt come to.
#[derive(Clone, Default)]
struct Layout {
    link: Link,
    parts: Vec<Part>,
    part_bytes: Vec<u32>,
    prefix_hashes: Vec<u64>,
    image_sizes: Vec<[u32; 2]>,
    estimated_tokens: u64,
    /// The hash at the end of the first user message.
    conversation: Option<u64>,
}

impl Layout {
    /// Adds those of a request's `parts` that `digests` does not have yet.
    fn add(
        &mut self,
        parts: &[PromptPart],
        digests: &mut Vec<PartDigest>,
        key: &HashKey,
        known: &mut KnownParts,
    ) {
        for part in &parts[digests.len()..] {
            let hashed = known.get_or(&self.link, part, || hash_part(key, self.link, part));
            self.parts.extend(
                hashed
                    .reasoning_bytes
                    .map(|_| Part::Reasoning)
                    .into_iter()
                    .chain([part.kind]),
            );
            self.part_bytes
                .extend(hashed.reasoning_bytes.into_iter().chain([hashed.bytes]));
            self.prefix_hashes.extend_from_slice(&hashed.hashes);
            self.image_sizes.extend(hashed.image_size);
            self.estimated_tokens += hashed.estimated_tokens;
            self.link = hashed.link;
            digests.push(hashed.digest);
            if part.kind == Part::User {
                self.conversation.get_or_insert(shortened(&self.link));
            }
        }
    }
}

/// A prompt up to the start of one of its replies.
struct History {
    layout: Layout,
    context: Context,
    application_hash: Option<u64>,
    /// The chain before the first message. The model, the tools and the system prompt may stand
    /// after the messages.
    before_messages: Link,
    /// A later message of the user's drops the reasoning in these.
    has_later_user: bool,
}

impl History {
    fn heap_bytes(&self) -> usize {
        let Layout {
            prefix_hashes,
            parts,
            image_sizes,
            ..
        } = &self.layout;
        8 * (prefix_hashes.len() + parts.len() + image_sizes.len())
    }
}

#[derive(Debug, PartialEq)]
pub struct Scrubbed {
    /// Whether a complete reply will carry token counts.
    pub usage_expected: bool,
    /// Of the prompt, without a tokenizer.
    pub estimated_tokens: u32,
    pub row: Row,
    pub model: Option<String>,
    pub adapter: Option<String>,
    /// The length and the hash of a prompt that the reply may start with.
    echo: Option<(usize, Link)>,
    /// What every turn of a conversation shares: its session's name, or else the hash up to the
    /// end of the first user message.
    pub conversation: u64,
    end_of_prompt: Link,
    context: Option<Context>,
}

impl Scrubbed {
    pub fn of(
        request: &Request,
        names: &SessionNames,
        key: &HashKey,
        known: &mut KnownParts,
    ) -> Self {
        Self::after(None, request, names, key, known)
            .expect("only a history can fail to fit")
            .0
    }

    /// `request` lacks the messages of the `earlier` history, and the result is `None` if that does
    /// not fit before the rest. Also gives a history for the next turn, and the number of the
    /// message that follows it.
    fn after(
        earlier: Option<History>,
        request: &Request,
        names: &SessionNames,
        key: &HashKey,
        known: &mut KnownParts,
    ) -> Option<(Self, Option<(usize, History)>)> {
        let hashed = |name: Option<&str>| name.map(|name| key.keyed.of_name(name));
        let mut row = Row {
            shape: Shape {
                api: request.api,
                stream: request.stream,
                max_tokens: request.max_tokens,
                n: request.n,
                tools: request.tools,
                tool_choice: request.tool_choice,
                structured: request.structured,
                reasoning: request.reasoning,
                server_state: request.server_state,
                base64: request.base64,
                dimensions: request.dimensions,
                options: request.options.clone(),
                session: hashed(names.session.as_deref().or(request.session.as_deref())),
                agent_hash: hashed(names.agent.as_deref()),
                parent_agent_hash: hashed(names.parent.as_deref()),
                ..Shape::default()
            },
            ..Row::default()
        };
        // A server keeps a cache for each model and salt, so other ones must share no hash.
        let model = request.model.unwrap_or_default();
        let salt = request.cache_salt.unwrap_or_default();
        let mut link = key.hash(
            "seed",
            &[
                &(model.len() as u64).to_le_bytes(),
                model.as_bytes(),
                salt.as_bytes(),
            ],
        );
        if let Some(adapter) = request.adapter {
            link = key.hash("adapter", &[&link, adapter.as_bytes()]);
        }
        let parts = &request.parts[..];
        let has_user_from =
            |place: usize| parts[place..].iter().any(|part| part.kind == Part::User);
        let latest_reply = link_keys::latest_reply(parts);
        let first = request
            .first_part_of_messages()
            .min(latest_reply.unwrap_or(usize::MAX));
        let mut layout = Layout {
            link,
            ..Layout::default()
        };
        let mut digests = Vec::with_capacity(parts.len());
        layout.add(&parts[..first], &mut digests, key, known);
        let before_messages = layout.link;
        let (mut earlier_context, mut earlier_application) = (None, None);
        if let Some(earlier) = earlier {
            let goes_on_with_a_reply =
                parts.get(first)?.kind == Part::Assistant && latest_reply.is_some();
            let fits = earlier.before_messages == before_messages
                && earlier.has_later_user == has_user_from(first);
            (goes_on_with_a_reply && fits).then_some(())?;
            layout = earlier.layout;
            earlier_context = Some(earlier.context);
            earlier_application = Some(earlier.application_hash);
        }
        let agent = row.shape.agent_hash.or(row.shape.session);
        let context = |digests: &[PartDigest], link: &Link| {
            Context::new(earlier_context.as_ref(), digests, shortened(link), agent)
        };
        let application = |digests: &[PartDigest]| {
            earlier_application.unwrap_or_else(|| key.keyed.of_application(digests))
        };
        let next = request.settled_history().map(|(message, place)| {
            layout.add(&parts[..place], &mut digests, key, known);
            let history = History {
                layout: layout.clone(),
                context: context(&digests, &layout.link),
                application_hash: application(&digests),
                before_messages,
                has_later_user: has_user_from(place),
            };
            (message, history)
        });
        let before_reply = latest_reply.map(|place| {
            layout.add(&parts[..place], &mut digests, key, known);
            (place, context(&digests, &layout.link))
        });
        layout.add(parts, &mut digests, key, known);
        row.shape.application_hash = application(&digests);
        let Layout {
            link, conversation, ..
        } = layout;
        (row.shape.image_widths, row.shape.image_heights) = layout
            .image_sizes
            .into_iter()
            .map(<(u32, u32)>::from)
            .unzip();
        row.shape.parts = layout.parts;
        row.shape.part_bytes = layout.part_bytes;
        row.shape.prefix_hashes = layout.prefix_hashes;
        row.shape.parent_keys = link_keys::parent_keys(key.keyed, request, before_reply);
        // A sub-agent that has a session of its own belongs to the one that started it.
        let spawning_session = row
            .shape
            .parent_agent_hash
            .filter(|_| row.shape.agent_hash.is_none());
        let conversation = spawning_session
            .or(row.shape.session)
            .map(|name| name << 1)
            .or(conversation);
        let model = request
            .model
            .filter(|model| model.len() <= 256)
            .map(String::from);
        let may_echo = matches!(request.api, Api::TritonGenerate | Api::TgiGenerate);
        let prompt = request
            .parts
            .last()
            .filter(|_| may_echo)
            .map(|part| part.text.as_bytes());
        let scrubbed = Self {
            usage_expected: request.usage_expected,
            estimated_tokens: tokens::with_template(request, layout.estimated_tokens),
            row,
            model,
            adapter: request
                .adapter
                .map(|name| name[..name.floor_char_boundary(256)].into()),
            echo: prompt.map(|prompt| (prompt.len(), key.hash("echo", &[prompt]))),
            conversation: conversation.unwrap_or(shortened(&link)),
            end_of_prompt: link,
            context: request.api.has_messages().then(|| context(&digests, &link)),
        };
        Some((scrubbed, next))
    }

    /// What follows the prompt in a reply that starts with it, as Triton's does unless told
    /// otherwise.
    pub fn after_echo<'a>(&self, key: &HashKey, reply: &'a str) -> Option<&'a str> {
        let (length, hash) = self.echo?;
        let (start, rest) = reply.split_at_checked(length)?;
        (key.hash("echo", &[start.as_bytes()]) == hash).then_some(rest)
    }

    pub fn reply_keys(&self, key: &HashKey, reply: &ReplyMarks) -> Vec<u64> {
        self.context
            .as_ref()
            .map(|context| context.reply_keys(key.keyed, reply))
            .unwrap_or_default()
    }

    /// The hash that the first block of this reply will have in the prompt of a follow-up.
    pub fn reply_hash(&self, key: &HashKey, digest: &[u8; 32]) -> u64 {
        shortened(&key.hash(Part::Assistant.word(), &[&self.end_of_prompt, digest]))
    }
}

/// The size of a medium that the request holds, and zero for one that it links to: a URL is never
/// fetched. Also gives an image's width and height, or zeros.
fn measure_medium(text: &str) -> (usize, [u32; 2]) {
    let base64 = if text.starts_with("data:") {
        text.split_once(',').map(|(_, data)| data)
    } else {
        Some(text)
    };
    let header = base64.and_then(|data| {
        let start = &data.as_bytes()[..data.len().min(IMAGE_HEADER_CHARS) / 4 * 4];
        base64::engine::general_purpose::STANDARD.decode(start).ok()
    });
    let size = header
        .as_deref()
        .and_then(|header| imagesize::blob_size(header).ok());
    let bytes = base64
        .filter(|_| header.is_some())
        .map_or(0, |data| data.trim_end_matches('=').len() * 3 / 4);
    (
        bytes,
        size.map_or([0; 2], |size| [size.width as u32, size.height as u32]),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::json::Json;

    fn shape_with(key: &[u8], body: Value) -> Scrubbed {
        shape_knowing(key, body, &mut KnownParts::default())
    }

    fn shape_knowing(key: &[u8], body: Value, known: &mut KnownParts) -> Scrubbed {
        let bytes = body.to_string();
        let json = Json::parse(bytes.as_bytes()).unwrap();
        Scrubbed::of(
            &Request::read(Api::Chat, "", &json).unwrap(),
            &SessionNames::default(),
            &HashKey::of(key),
            known,
        )
    }

    fn chat(model: &str, texts: &[&str]) -> Value {
        let roles = ["system", "user", "assistant", "user"];
        json!({"model": model, "messages": roles.iter().zip(texts).map(|(role, text)| json!({"role": role, "content": text})).collect::<Value>()})
    }

    #[test]
    fn hashes_agree_exactly_as_far_as_prompts_do_under_one_key_model_and_salt() {
        let system = "s".repeat(600);
        let base = shape_with(b"k", chat("m", &[&system, "one"]))
            .row
            .shape
            .prefix_hashes;
        let shared = |key, body| {
            shape_with(key, body)
                .row
                .shape
                .prefix_hashes
                .iter()
                .zip(&base)
                .filter(|(a, b)| a == b)
                .count()
        };
        assert_eq!(base.len(), 4);
        assert_eq!(shared(b"k", chat("m", &[&system, "two"])), 3);
        assert_eq!(shared(b"k", chat("m", &[&format!("{system}x"), "one"])), 2);
        assert_eq!(shared(b"k", chat("other", &[&system, "one"])), 0);
        assert_eq!(shared(b"j", chat("m", &[&system, "one"])), 0);
        let mut salted = chat("m", &[&system, "one"]);
        salted["cache_salt"] = "tenant".into();
        assert_eq!(shared(b"k", salted), 0);
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded(200))]
        #[test]
        fn what_was_sent_before_changes_nothing_about_a_row(
            prompts in proptest::collection::vec(proptest::collection::vec((0..4usize, 0..5usize, 0..3usize), 1..4), 1..30),
        ) {
            // The spelling of the third is the text of the fourth.
            let texts = ["".into(), "a".into(), "a\n".repeat(200), "a\\n".repeat(200), "b".repeat(700)];
            let mut known = KnownParts::default();
            for (prompt, key) in prompts.iter().zip([b"k", b"k", b"j"].iter().cycle()) {
                let message = |&(role, text, extra): &(usize, usize, usize)| {
                    let role = ["system", "user", "assistant", "tool"][role];
                    let calls: &[Value] = if extra == 1 { &[json!({"function": {"arguments": "x"}})] } else { &[] };
                    json!({"role": role, "content": texts[text], "tool_calls": calls, "reasoning": (extra == 2).then_some("x")})
                };
                let messages: Value = prompt.iter().map(message).chain([json!({"role": "tool"})]).collect();
                let fresh = shape_with(*key, json!({"messages": messages}));
                let again = shape_knowing(*key, json!({"messages": messages}), &mut known);
                assert_eq!((again.row, again.estimated_tokens), (fresh.row, fresh.estimated_tokens));
            }
        }
    }

    #[test]
    fn a_prompt_has_the_hashes_that_earlier_releases_gave_it() {
        let body = chat("m", &[&"line\n".repeat(60), "hi", "Hello there.", "more"]);
        let shape = shape_with(b"0123456789abcdef", body).row.shape;
        assert_eq!(
            shape.prefix_hashes,
            [
                8928077768048112966,
                13233492097160690506,
                6317547487637402679,
                8834778362378165005,
                15753933759171238678
            ]
        );
        assert_eq!(
            shape.parent_keys,
            [
                4593942441764232799,
                5114703231479109680,
                8807464813279672000
            ]
        );
    }

    #[test]
    fn a_hash_is_the_plain_hmac_so_traces_of_any_release_link() {
        let plain = HashKey::of(b"k")
            .mac
            .chain_update(b"more\0linkblock")
            .finalize()
            .into_bytes();
        assert_eq!(
            HashKey::of(b"k").hash("more", &[b"link", b"block"]),
            <Link>::from(plain)
        );
    }

    #[test]
    fn a_follow_up_holds_the_hash_of_the_reply_even_if_the_client_trimmed_it() {
        let first = shape_with(b"k", chat("m", &["s", "hi"]));
        let second = shape_with(b"k", chat("m", &["s", "hi", "Hello there.", "more"]));
        assert_eq!(
            first.reply_hash(
                &HashKey::of(b"k"),
                &ReplyDigest::of("\nHello there. \n", "")
            ),
            second.row.shape.prefix_hashes[2]
        );
        assert_eq!(first.conversation, second.conversation);
    }

    #[test]
    fn an_image_leaves_its_size_and_a_linked_one_only_its_presence() {
        let gif = base64::engine::general_purpose::STANDARD
            .encode(b"GIF89a\x40\x01\xf0\x00\x00\x00\x00\x00");
        let images = [
            format!("data:image/gif;base64,{gif}"),
            "https://example.com/a.png".into(),
        ];
        let content: Value = images
            .iter()
            .map(|url| json!({"type": "image_url", "image_url": {"url": url}}))
            .collect();
        let row = shape_with(
            b"k",
            json!({"messages": [{"role": "user", "content": content}]}),
        )
        .row;
        assert_eq!(
            (
                row.shape.part_bytes,
                row.shape.image_widths,
                row.shape.image_heights
            ),
            (vec![14, 0], vec![320, 0], vec![240, 0])
        );
    }
}
