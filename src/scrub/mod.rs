//! The allow-list. A row gets from a request what `Scrubbed::of` copies, and nothing else: counts,
//! flags, fixed words and keyed hashes. The model's name waits beside the row for a filter of names
//! to judge it.

mod containers;
mod histories;
mod key;
mod known_parts;
mod link_keys;
mod media;
mod prompt;
mod recent;
mod session_names;
pub mod tokens;

pub use self::histories::{Envelope, Histories, Pieces};
pub use self::key::HashKey;
use self::key::{Link, shortened};
pub use self::known_parts::KnownParts;
use self::link_keys::Context;
use self::prompt::{History, Layout, NextHistory, PromptHasher};
pub use self::session_names::SessionNames;
use crate::keyword::Keyword;
use crate::trace::{Api, Parameter, ParameterValue, Part, RequestOption, Row, Shape};
use crate::wire::Request;
use crate::wire::digest::ReplyMarks;
use crate::wire::options::read::Options;

/// The longest name of a model or an adapter that is passed on to the filter of names.
const MAX_NAME_BYTES: usize = 256;

/// The length and the hash of a prompt that the reply may start with.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Echo {
    length: usize,
    hash: Link,
}

impl Echo {
    fn of(request: &Request, key: &HashKey) -> Option<Self> {
        if !matches!(request.api, Api::TritonGenerate | Api::TgiGenerate) {
            return None;
        }
        let prompt = request.parts.last()?.text.as_bytes();
        Some(Self {
            length: prompt.len(),
            hash: key.hash("echo", &[prompt]),
        })
    }
}

/// A shape that has only a request's options and its grammar.
pub fn shape_of_options(options: &Options, key: &HashKey) -> Shape {
    let grammar = options.grammar.as_ref();
    Shape {
        options: options.lost.clone(),
        parameters: options.parameters.clone(),
        structured: grammar.is_some(),
        grammar: grammar.map(|grammar| grammar.kind),
        grammar_field: grammar.map(|grammar| grammar.field),
        grammar_bytes: grammar.map(|grammar| grammar.text.len() as u32),
        grammar_hash: grammar
            .map(|grammar| key.keyed.hash("grammar", &[], grammar.text.as_bytes())),
        ..Shape::default()
    }
}

fn add_media_and_marks(shape: &mut Shape, layout: &Layout) {
    for (kind, medium) in &layout.media {
        if *kind == Part::Image {
            shape.image_widths.push(medium.width);
            shape.image_heights.push(medium.height);
        }
        if *kind == Part::Video {
            shape.video_widths.push(medium.width);
            shape.video_heights.push(medium.height);
        }
        if matches!(kind, Part::Audio | Part::Video) {
            shape.media_ms.push(medium.ms);
        }
    }
    if layout
        .media
        .iter()
        .any(|(_, medium)| medium.is_length_assumed)
    {
        shape.options.push(RequestOption::UnknownLength);
    }
    shape.cache_marks.clone_from(&layout.cache_marks);
    if layout.has_mark_for_an_hour {
        shape.parameters.push(Parameter::new(
            "cache_marks.ttl",
            ParameterValue::Word("1h"),
        ));
    }
}

/// The part of a row's shape that does not depend on the prompt.
fn shape_without_prompt(request: &Request, names: &SessionNames, key: &HashKey) -> Shape {
    let hashed = |name: Option<&str>| name.map(|name| key.keyed.of_name(name));
    Shape {
        api: request.api,
        stream: request.stream,
        max_tokens: request.max_tokens,
        n: request.n,
        tools: request.tools,
        tool_choice: request.tool_choice,

        reasoning: request.reasoning,
        server_state: request.server_state,
        base64: request.base64,
        dimensions: request.dimensions,

        session: hashed(names.session.as_deref().or(request.session.as_deref())),
        agent_hash: hashed(names.agent.as_deref()),
        parent_agent_hash: hashed(names.parent.as_deref()),
        ..shape_of_options(&request.options, key)
    }
}

#[derive(Debug, PartialEq)]
pub struct Scrubbed {
    /// Whether a complete reply will carry token counts.
    pub usage_expected: bool,
    /// The prompt's tokens, estimated without a tokenizer.
    pub estimated_tokens: u32,
    pub row: Row,
    pub model: Option<String>,
    pub adapter: Option<String>,
    echo: Option<Echo>,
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

    /// Scrubs a request that lacks the messages of the `earlier` history. Gives `None` if that
    /// history does not fit before the rest. Also gives a history for the next turn.
    fn after(
        earlier: Option<History>,
        request: &Request,
        names: &SessionNames,
        key: &HashKey,
        known: &mut KnownParts,
    ) -> Option<(Self, Option<NextHistory>)> {
        let mut shape = shape_without_prompt(request, names, key);

        let agent = shape.agent_hash.or(shape.session);
        let mut hasher = PromptHasher::new(request, agent, key, known);
        if let Some(history) = earlier {
            hasher.resume(history)?;
        }
        let next = hasher.hash_settled_history();
        shape.parent_keys = hasher.hash_rest();
        shape.application_hash = hasher.application_hash();
        let context = request.api.has_messages().then(|| hasher.context());

        let layout = hasher.into_layout();
        add_media_and_marks(&mut shape, &layout);
        shape.parts = layout.parts;
        shape.part_bytes = layout.part_bytes;
        shape.prefix_hashes = layout.prefix_hashes;

        // A sub-agent that has a session of its own belongs to the session that started it.
        let session = if shape.agent_hash.is_none() {
            shape.parent_agent_hash.or(shape.session)
        } else {
            shape.session
        };
        let conversation = match session {
            Some(name) => name << 1,
            None => layout.conversation.unwrap_or(shortened(&layout.link)),
        };
        let scrubbed = Self {
            usage_expected: request.usage_expected,
            estimated_tokens: tokens::with_template(request, layout.estimated_tokens),
            row: Row {
                shape,
                ..Row::default()
            },
            model: request
                .model
                .filter(|model| model.len() <= MAX_NAME_BYTES)
                .map(String::from),
            adapter: request
                .adapter
                .map(|name| name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()),
            echo: Echo::of(request, key),
            conversation,
            end_of_prompt: layout.link,
            context,
        };
        Some((scrubbed, next))
    }

    /// What follows the prompt in a reply that starts with it, as Triton's does unless told
    /// otherwise.
    pub fn after_echo<'a>(&self, key: &HashKey, reply: &'a str) -> Option<&'a str> {
        let Echo { length, hash } = self.echo?;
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

#[cfg(test)]
mod tests {
    use base64::Engine;
    use hmac::Mac;
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::digest::ReplyDigest;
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
        let message = |(role, text)| json!({"role": role, "content": text});
        let messages: Value = roles.iter().zip(texts).map(message).collect();
        json!({"model": model, "messages": messages})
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
            prompts in proptest::collection::vec(
                proptest::collection::vec((0..4usize, 0..5usize, 0..3usize), 1..4),
                1..30,
            ),
        ) {
            // The spelling of the third is the text of the fourth.
            let texts = [
                "".into(),
                "a".into(),
                "a\n".repeat(200),
                "a\\n".repeat(200),
                "b".repeat(700),
            ];
            let mut known = KnownParts::default();
            for (prompt, key) in prompts.iter().zip([b"k", b"k", b"j"].iter().cycle()) {
                let message = |&(role, text, extra): &(usize, usize, usize)| {
                    let role = ["system", "user", "assistant", "tool"][role];
                    let call = json!({"function": {"arguments": "x"}});
                    let calls = if extra == 1 { vec![call] } else { vec![] };
                    json!({
                        "role": role,
                        "content": texts[text],
                        "tool_calls": calls,
                        "reasoning": (extra == 2).then_some("x"),
                    })
                };
                let last = json!({"role": "tool"});
                let messages: Value = prompt.iter().map(message).chain([last]).collect();
                let fresh = shape_with(*key, json!({"messages": messages}));
                let again = shape_knowing(*key, json!({"messages": messages}), &mut known);
                assert_eq!(again.row, fresh.row);
                assert_eq!(again.estimated_tokens, fresh.estimated_tokens);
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
