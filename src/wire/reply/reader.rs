//! Reads a reply as its bytes pass, and says how it ended. Times are microseconds since the
//! request's arrival, given by the caller.

use super::decode::Decoder;
use super::drafts::Drafts;
use super::event_template::EventTemplate;
use super::framing::{Framer, MAX_EVENT_BYTES, Syntax};
use super::progress::{Delivery, Keep, Observed, Progress};
use crate::trace::{Api, Outcome};
use crate::wire::api::{chat, generate, messages, ollama, pooling, responses, transcriptions};
use crate::wire::json::Json;

/// A reply that is one JSON document is copied up to this size, which is some 250,000 tokens of
/// text. Of a longer one, such as a batch of embeddings, only the end is kept, where servers put
/// `usage`.
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const TAIL_BYTES: usize = 8 << 10;
/// How much of a body's start decides whether it is a stream.
const SNIFF_BYTES: usize = 4 << 10;

pub struct ReplyHead<'a> {
    pub status: u16,
    pub content_type: &'a str,
    pub content_encoding: &'a str,
}

/// How the transfer of a reply stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    BodyEnded,
    ConnectionBroke,
    ClientLeft,
    TimedOut,
    /// We cut the reply, since it went on far past its cap.
    Endless,
}

enum Body {
    /// The body's first bytes, while they could still begin a stream or a document. The content
    /// type cannot decide, since proxies mislabel both.
    Undecided(Vec<u8>),
    Stream(Framer),
    Document {
        bytes: Vec<u8>,
        whole: bool,
    },
    /// An error page, or a body that cannot be decoded.
    Unread,
}

impl Body {
    fn of(syntax: Option<Syntax>) -> Self {
        match syntax {
            Some(syntax) => Self::Stream(Framer::new(syntax)),
            None => Self::Document {
                bytes: Vec::new(),
                whole: true,
            },
        }
    }
}

pub struct ReplyReader {
    api: Api,
    status: u16,
    /// The syntax that the content type names, if it names a stream.
    labelled: Option<Syntax>,
    decoder: Option<Decoder>,
    body: Body,
    progress: Progress,
    event_template: EventTemplate,
    fed_bytes: u64,
}

impl ReplyReader {
    pub fn new(api: Api, head: &ReplyHead, keep: Keep) -> Self {
        let media_type = head
            .content_type
            .split(';')
            .next()
            .unwrap_or_default()
            .trim();
        let decoder = Decoder::for_encoding(head.content_encoding, MAX_EVENT_BYTES);
        let labelled = if media_type.eq_ignore_ascii_case("text/event-stream") {
            Some(Syntax::ServerSentEvents)
        } else if media_type.ends_with("ndjson") {
            Some(Syntax::JsonLines)
        } else {
            None
        };
        let is_readable = (200..300).contains(&head.status) && decoder.is_ok();
        let body = if is_readable {
            Body::Undecided(Vec::new())
        } else {
            Body::Unread
        };
        Self {
            labelled,
            api,
            status: head.status,
            decoder: decoder.ok().flatten(),
            body,
            progress: Progress::new(keep),
            event_template: EventTemplate::default(),
            fed_bytes: 0,
        }
    }

    pub fn feed(&mut self, bytes: &[u8], now_us: i64) {
        self.fed_bytes += bytes.len() as u64;
        match self.decoder.as_mut().map(|decoder| decoder.decode(bytes)) {
            None => self.feed_decoded(bytes, now_us),
            Some(Ok(decoded)) => self.feed_decoded(&decoded, now_us),
            Some(Err(_)) => self.give_up(),
        }
    }

    fn feed_decoded(&mut self, chunk: &[u8], now_us: i64) {
        match &mut self.body {
            Body::Undecided(start) => {
                let mut start = std::mem::take(start);
                let whole = if start.is_empty() {
                    chunk
                } else {
                    start.extend_from_slice(chunk);
                    &start
                };
                match self.body_that_starts(whole) {
                    Some(body) => {
                        self.body = body;
                        self.feed_decoded(whole, now_us);
                    }
                    None => self.body = Body::Undecided(whole.to_vec()),
                }
            }
            Body::Stream(framer) => {
                framer.feed(chunk, |event| match self.event_template.text_of(event) {
                    Some(text) => self.progress.event(now_us, |progress| progress.text(text)),
                    None => {
                        _ = read_event(
                            self.api,
                            event,
                            now_us,
                            &mut self.progress,
                            Some(&mut self.event_template),
                        )
                    }
                })
            }
            Body::Document { bytes, whole } => {
                bytes.extend_from_slice(chunk);
                let limit = if *whole {
                    MAX_DOCUMENT_BYTES
                } else {
                    TAIL_BYTES
                };
                if bytes.len() > limit {
                    *bytes = bytes[bytes.len() - TAIL_BYTES..].to_vec();
                    *whole = false;
                }
            }
            Body::Unread => {}
        }
    }

    /// The kind of body that these first bytes show; `None` if more are needed.
    fn body_that_starts(&self, start: &[u8]) -> Option<Body> {
        const EVENT_STARTS: [&[u8]; 5] = [b"data:", b"event:", b"id:", b"retry:", b":"];
        const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
        let is_cut = start.len() < SNIFF_BYTES;
        let start = &start[..start.len().min(SNIFF_BYTES)];
        let text = start
            .strip_prefix(BYTE_ORDER_MARK)
            .unwrap_or(start)
            .trim_ascii_start();
        let may_begin_event = EVENT_STARTS.iter().any(|field| field.starts_with(text));
        let is_json = text.starts_with(b"{") || text.starts_with(b"[");
        let syntax = if EVENT_STARTS.iter().any(|field| text.starts_with(field)) {
            Some(Syntax::ServerSentEvents)
        } else if is_cut && (may_begin_event || BYTE_ORDER_MARK.starts_with(start)) {
            return None;
        } else if !is_json || self.labelled == Some(Syntax::JsonLines) {
            self.labelled
        } else if matches!(self.api, Api::OllamaChat | Api::OllamaGenerate) {
            let line_end = match memchr::memchr(b'\n', text) {
                Some(end) => end,
                None if is_cut => return None,
                None => 0,
            };
            let first = Json::parse(&text[..line_end]);
            first
                .is_some_and(|first| first["done"].flag() == Some(false))
                .then_some(Syntax::JsonLines)
        } else {
            None
        };
        Some(Body::of(syntax))
    }

    /// Stops reading and frees what is held. The reply then ends with its status and time alone.
    fn give_up(&mut self) {
        self.body = Body::Unread;
        self.decoder = None;
        self.progress = Progress::default();
    }

    pub fn buffered_bytes(&self) -> usize {
        let body = match &self.body {
            Body::Stream(framer) => framer.buffered_bytes() + self.event_template.buffered_bytes(),
            Body::Undecided(bytes) | Body::Document { bytes, .. } => bytes.capacity(),
            Body::Unread => 0,
        };
        body + self.progress.buffered_bytes()
            + self.decoder.as_ref().map_or(0, Decoder::state_bytes)
    }

    fn is_stream(&self) -> bool {
        matches!(self.body, Body::Stream(_))
    }

    pub fn tokens_so_far(&self) -> u32 {
        self.progress.estimated_tokens()
    }

    /// Whether generated text has gone past `tokens`. What cannot be counted as it comes, or is
    /// only white space, is judged by its size.
    pub fn is_longer_than(&self, tokens: u32) -> bool {
        /// This many bytes hold a token with the probabilities of its alternatives.
        const BYTES_PER_TOKEN: u64 = 4 << 10;
        let bytes = if self.is_stream() {
            self.progress.buffered_bytes() as u64
        } else {
            self.fed_bytes
        };
        self.api.generates()
            && (self.tokens_so_far() > tokens || bytes > u64::from(tokens) * BYTES_PER_TOKEN)
    }

    pub fn finish(mut self, ending: Ending, now_us: i64) -> Observed {
        if let Body::Undecided(start) = &mut self.body {
            let start = std::mem::take(start);
            let is_json = start.trim_ascii_start().starts_with(b"{");
            self.body = Body::of(if is_json { None } else { self.labelled });
            self.feed_decoded(&start, now_us);
        }
        let streamed = self.is_stream();
        let clean = ending == Ending::BodyEnded;
        let mut readable = true;
        let mut malformed = false;
        match &mut self.body {
            Body::Stream(framer) => framer
                .finish(|event| _ = read_event(self.api, event, now_us, &mut self.progress, None)),
            Body::Document { bytes, whole: true } => {
                readable = read_event(self.api, bytes, now_us, &mut self.progress, None);
                // A transcript may be plain text or subtitles.
                if !readable && self.api.transcribes() && clean {
                    let text = String::from_utf8_lossy(bytes);
                    self.progress.event(now_us, |progress| progress.text(&text));
                    readable = true;
                }
                malformed = clean && !readable;
            }
            Body::Document {
                bytes,
                whole: false,
            } => {
                read_event(
                    self.api,
                    &counts_in_tail(bytes),
                    now_us,
                    &mut self.progress,
                    None,
                );
                readable = false;
            }
            Body::Undecided(_) | Body::Unread => readable = false,
        }
        let complete = if streamed {
            self.progress.is_finished() || clean && self.progress.is_complete_if_body_ends()
        } else {
            clean || readable
        };
        let if_incomplete = match ending {
            Ending::ClientLeft => Outcome::Cancelled,
            Ending::TimedOut => Outcome::Timeout,
            Ending::Endless => Outcome::StreamError,
            Ending::BodyEnded | Ending::ConnectionBroke => Outcome::Truncated,
        };
        let unless_more_choices = if streamed && !clean {
            self.progress.choices_without_end_marker()
        } else {
            None
        };
        let outcome = if !(200..300).contains(&self.status) {
            Outcome::HttpError
        } else if self.progress.has_failed() || malformed || ending == Ending::Endless {
            Outcome::StreamError
        } else if ending == Ending::TimedOut && unless_more_choices.is_some() {
            // Clients read on until the end marker, so they would have hung too.
            Outcome::Timeout
        } else if complete {
            // A client may hang up, and a server may too, once all the output is there.
            Outcome::Ok
        } else {
            if_incomplete
        };
        let delivery = if streamed {
            Delivery::Streamed
        } else {
            Delivery::Whole
        };
        let mut observed = self.progress.into_observed(outcome, delivery, now_us);
        observed.status = Some(self.status);
        if outcome == Outcome::Ok {
            observed.cut_after_choices =
                unless_more_choices.map(|choices| (choices, if_incomplete));
        }
        if !readable && outcome != Outcome::HttpError {
            observed.estimated_output_tokens = None;
        }
        observed
    }
}

/// Reports one event to `progress`. Gives false if the payload is not JSON.
fn read_event(
    api: Api,
    payload: &[u8],
    now_us: i64,
    progress: &mut Progress,
    event_template: Option<&mut EventTemplate>,
) -> bool {
    if payload.trim_ascii() == b"[DONE]" {
        progress.event(now_us, Progress::finish);
        return true;
    }
    let Some(event) = Json::parse(payload) else {
        return false;
    };
    let is_error = !event["error"].is_null()
        || event["object"].text() == Some("error")
        || event["type"].text() == Some("error");
    if progress.lacks_model() {
        progress.model(
            event["model"]
                .or(&event["message"]["model"])
                .or(&event["response"]["model"])
                .text(),
        );
    }
    progress.drafts(Drafts::of(&event));
    progress.event(now_us, |progress| match api {
        _ if is_error => progress.fail(),
        Api::Chat | Api::Completions => chat::read_reply(&event, progress),
        Api::Responses => responses::read_reply(&event, progress),
        Api::Messages => messages::read_reply(&event, progress),
        Api::Transcriptions | Api::Translations => transcriptions::read_reply(&event, progress),
        Api::OllamaChat | Api::OllamaGenerate => ollama::read_reply(&event, progress),
        Api::Embeddings | Api::OllamaEmbed | Api::Rerank => pooling::read_reply(&event, progress),
        Api::TgiGenerate | Api::SglangGenerate | Api::TritonGenerate => {
            generate::read_reply(&event, progress)
        }
    });
    if matches!(api, Api::Chat | Api::Completions)
        && !is_error
        && let Some(event_template) = event_template
        && let Some(text) = chat::lone_text(&event)
    {
        event_template.learn(payload, text);
    }
    true
}

/// A small document that holds the counts found at the end of a long one.
fn counts_in_tail(tail: &[u8]) -> Vec<u8> {
    let value_of = |key: &str| {
        let start = memchr::memmem::rfind(tail, format!("\"{key}\":").as_bytes())? + key.len() + 3;
        let mut parser = serde_json::Deserializer::from_slice(&tail[start..]);
        Some((
            key.to_string(),
            serde::Deserialize::deserialize(&mut parser).ok()?,
        ))
    };
    let counts: serde_json::Map<_, _> = ["usage", "prompt_eval_count"]
        .into_iter()
        .filter_map(value_of)
        .collect();
    serde_json::Value::Object(counts).to_string().into_bytes()
}

impl<'a> ReplyHead<'a> {
    pub fn of(head: &'a hyper::http::response::Parts) -> Self {
        let text = |name| {
            head.headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default()
        };
        Self {
            status: head.status.as_u16(),
            content_type: text("content-type"),
            content_encoding: text("content-encoding"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Events around one string, `@`. Several have more to say than that string.
    const FORMS: [&str; 10] = [
        r#"{"id":"a","choices":[{"index":0,"delta":{"content":"@"},"finish_reason":null}]}"#,
        r#"{"choices":[{"text":"@"}],"usage":null}"#,
        r#"{"choices":[{"index":1,"delta":{"content":"@"}}]}"#,
        r#"{"choices":[{"delta":{"content":"@","reasoning":"so"}}]}"#,
        r#"{"choices":[{"delta":{"content":"@","tool_calls":[{"function":{"name":"f"}}]}}]}"#,
        r#"{"choices":[{"delta":{"content":"@"},"finish_reason":"stop"}]}"#,
        r#"{"choices":[{"delta":{"content":"@"}}],"usage":{"completion_tokens":3}}"#,
        r#"{"choices":[{"delta":{"content":"@","content":"b"}}]}"#,
        r#"{"choices":[{"delta":{"content":"@"}}],"error":"x"}"#,
        r#"{"choices":[{"delta":{"content":"@"}},{"index":1,"text":"b"}]}"#,
    ];

    proptest! {
        #![proptest_config(crate::testing::seeded(2048))]
        #[test]
        fn the_event_template_reads_what_the_parser_reads(
            forms in prop::array::uniform2(0..FORMS.len()),
            events in prop::collection::vec(
                (0..2usize, r#"([ aé\t"]|\\[n"]|","text":"){0,3}"#),
                1..8,
            ),
        ) {
            let head = ReplyHead {
                status: 200,
                content_type: "text/event-stream",
                content_encoding: "",
            };
            let keep = Keep { digest: true, text: true, model: true };
            let read = |forgets: bool| {
                let mut reader = ReplyReader::new(Api::Chat, &head, keep);
                for ((form, text), at_us) in events.iter().zip(0..) {
                    let event = FORMS[forms[*form]].replace('@', text);
                    reader.feed(format!("data: {event}\n\n").as_bytes(), at_us * at_us);
                    if forgets {
                        reader.event_template = EventTemplate::default();
                    }
                }
                reader.finish(Ending::BodyEnded, 99)
            };
            prop_assert_eq!(read(false), read(true));
        }
    }
}
