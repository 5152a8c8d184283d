//! What must hold for any bytes at all. The property tests and the fuzzers both call these checks.

use super::json::Json;
use super::reply::framing::{Framer, Syntax};
use super::usage_injection::{UsageFilter, inject};
use super::{Ending, Keep, ReplyHead, ReplyReader, Request};
use crate::keyword::Keyword;
use crate::trace::Api;

/// However `bytes` is cut into reads of `step` bytes, a reply reads the same.
pub fn check_reply(selector: u8, step: usize, bytes: &[u8]) {
    let api = Api::ALL[usize::from(selector) % Api::ALL.len()];
    let content_type = [
        "text/event-stream",
        "application/x-ndjson",
        "application/json",
    ][usize::from(selector / 16) % 3];
    let read = |step: usize| {
        let head = ReplyHead {
            status: 200,
            content_type,
            content_encoding: "",
        };
        let mut reader = ReplyReader::new(
            api,
            &head,
            Keep {
                digest: true,
                text: true,
                model: true,
            },
        );
        let mut framer = Framer::new(Syntax::ServerSentEvents);
        let mut filter = UsageFilter::default();
        let mut events = Vec::new();
        let mut passed = Vec::new();
        for piece in bytes.chunks(step.max(1)) {
            reader.feed(piece, 0);
            framer.feed(piece, |event| events.push(event.to_vec()));
            passed.extend(filter.filter(piece));
        }
        passed.extend(filter.take_rest());
        (reader.finish(Ending::BodyEnded, 0), events, passed)
    };
    let whole = read(bytes.len());
    assert_eq!(whole, read(step));
    assert!(whole.2 == bytes || memchr::memmem::find(bytes, b"_tokens\"").is_some());
}

/// A request is read or refused, and injection changes nothing but its one field.
pub fn check_request(selector: u8, bytes: &[u8]) {
    let api = Api::ALL[usize::from(selector) % Api::ALL.len()];

    let shape = |bytes: &[u8]| {
        let body = Json::parse(bytes)?;
        let request = Request::read(api, "/v2/models/m/generate", &body)?;
        Some(
            request
                .parts
                .iter()
                .map(|part| {
                    (
                        part.kind,
                        part.text.to_string(),
                        super::estimate::tokens(&part.text),
                    )
                })
                .collect::<Vec<_>>(),
        )
    };
    if let (before @ Some(_), Some(injected)) = (shape(bytes), inject(bytes)) {
        assert_eq!(before, shape(&injected));
        assert_eq!(inject(&injected), None);
    }
}
