//! The head of a client's request from bytes, and the head of its reply as bytes (RFC 9112).

use std::mem::MaybeUninit;

use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::{request, response};
use hyper::{HeaderMap, Method, Request, StatusCode, Version};

use crate::net::http1::framing::{Framing, MAX_FIELDS, header_map};
use crate::net::http1::head::write_fields;
use crate::net::http1::trailers_declared_in;
use crate::net::{BUFFER_BYTES, has_token, header_tokens};

/// The longest that a `Uri` can be.
const MAX_TARGET_BYTES: usize = u16::MAX as usize - 1;

/// What a request's head settles about its reply.
#[derive(Clone, Copy)]
pub struct Terms {
    pub is_http10: bool,
    pub asks_head: bool,
    pub takes_trailers: bool,
    pub stays_open: bool,
}

pub struct RequestHead {
    pub parts: request::Parts,
    /// On the wire.
    pub bytes: usize,
    pub framing: Framing,
    pub expects_continue: bool,
    pub terms: Terms,
}

/// `None` if the head is not all there yet. An error is the status to refuse it with.
pub fn read_request(wire: &[u8]) -> Result<Option<RequestHead>, StatusCode> {
    const TOO_LARGE: StatusCode = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
    let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
    let mut parsed = httparse::Request::new(&mut []);
    let bytes = match parsed.parse_with_uninit_headers(wire, &mut fields) {
        Ok(httparse::Status::Complete(bytes)) if bytes <= BUFFER_BYTES => bytes,
        Ok(httparse::Status::Partial) if wire.len() <= BUFFER_BYTES => return Ok(None),
        Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(TOO_LARGE),
        Err(_) => return Err(StatusCode::BAD_REQUEST),
    };
    if parsed
        .path
        .is_some_and(|target| target.len() > MAX_TARGET_BYTES)
    {
        return Err(StatusCode::URI_TOO_LONG);
    }
    understand(&parsed, bytes)
        .map(Some)
        .ok_or(StatusCode::BAD_REQUEST)
}

fn understand(parsed: &httparse::Request, bytes: usize) -> Option<RequestHead> {
    let (mut parts, ()) = Request::new(()).into_parts();
    let is_http10 = parsed.version? == 0;
    parts.method = parsed.method?.parse().ok()?;
    parts.uri = parsed.path?.parse().ok()?;
    parts.version = if is_http10 {
        Version::HTTP_10
    } else {
        Version::HTTP_11
    };
    parts.headers = header_map(parsed.headers).ok()?;
    let fields = &mut parts.headers;
    let framing = framing(fields, is_http10)?;
    // A proxy before us may have gone by the length, and so take other bytes for the next request
    // than we do.
    let is_doubtful =
        framing == Framing::CHUNKED && fields.remove(header::CONTENT_LENGTH).is_some();
    let asks = |word| has_token(fields, header::CONNECTION, word);
    let terms = Terms {
        is_http10,
        asks_head: parts.method == Method::HEAD,
        takes_trailers: has_token(fields, header::TE, "trailers"),
        stays_open: !is_doubtful && !asks("close") && (!is_http10 || asks("keep-alive")),
    };
    let expects_continue = !is_http10 && has_token(fields, header::EXPECT, "100-continue");
    Some(RequestHead {
        parts,
        bytes,
        framing,
        expects_continue,
        terms,
    })
}

/// `None` where two readers could disagree on where the body ends.
fn framing(fields: &HeaderMap, is_http10: bool) -> Option<Framing> {
    let number = |value: &HeaderValue| {
        value
            .to_str()
            .ok()
            .filter(|text| !text.starts_with('+'))?
            .parse::<u64>()
            .ok()
    };
    let mut lengths = fields.get_all(header::CONTENT_LENGTH).iter().map(number);
    let length = lengths
        .next()
        .unwrap_or(Some(0))
        .filter(|first| lengths.all(|other| other == Some(*first)))?;
    if !fields.contains_key(header::TRANSFER_ENCODING) {
        return Some(Framing::Length(length));
    }
    let is_text = fields
        .get_all(header::TRANSFER_ENCODING)
        .iter()
        .all(|value| value.to_str().is_ok());
    let last = header_tokens(fields, header::TRANSFER_ENCODING).last()?;
    (is_text && !is_http10 && last.eq_ignore_ascii_case("chunked")).then_some(Framing::CHUNKED)
}

/// How a reply's body goes on the wire.
pub enum Encoding {
    /// This many bytes are still to go.
    Length(u64),
    /// With the trailers that may follow.
    Chunked(Vec<HeaderName>),
    UntilClosed,
}

/// The framing is set here from the body's true `length`, so no header can disagree with what is
/// sent.
pub fn write_reply(
    mut head: response::Parts,
    length: Option<u64>,
    terms: &mut Terms,
    out: &mut Vec<u8>,
) -> Encoding {
    let fields = &mut head.headers;
    fields.remove(header::TRANSFER_ENCODING);
    let encoding = match length {
        _ if matches!(head.status.as_u16(), ..200 | 204) => {
            fields.remove(header::CONTENT_LENGTH);
            Encoding::Length(0)
        }
        _ if head.status == StatusCode::NOT_MODIFIED => Encoding::Length(0),
        // The header then tells of the body that a GET would have had.
        None | Some(0) if terms.asks_head => Encoding::Length(0),
        Some(length) => {
            fields.insert(header::CONTENT_LENGTH, length.into());
            Encoding::Length(if terms.asks_head { 0 } else { length })
        }
        None => {
            fields.remove(header::CONTENT_LENGTH);
            if terms.is_http10 {
                terms.stays_open = false;
                Encoding::UntilClosed
            } else {
                fields.insert(
                    header::TRANSFER_ENCODING,
                    HeaderValue::from_static("chunked"),
                );
                Encoding::Chunked(if terms.takes_trailers {
                    trailers_declared_in(fields)
                } else {
                    Vec::new()
                })
            }
        }
    };
    if terms.stays_open == terms.is_http10 && head.status != StatusCode::SWITCHING_PROTOCOLS {
        let word = if terms.stays_open {
            "keep-alive"
        } else {
            "close"
        };
        fields.insert(header::CONNECTION, HeaderValue::from_static(word));
    }
    let version = if terms.is_http10 {
        b"HTTP/1.0 "
    } else {
        b"HTTP/1.1 "
    };
    let usual_reason = head
        .status
        .canonical_reason()
        .unwrap_or_default()
        .as_bytes();
    let reason = head
        .extensions
        .get::<ReasonPhrase>()
        .map_or(usual_reason, ReasonPhrase::as_bytes);
    out.reserve(1024);
    for piece in [
        version,
        head.status.as_str().as_bytes(),
        b" ",
        reason,
        b"\r\n",
    ] {
        out.extend_from_slice(piece);
    }
    write_fields(fields.iter(), out);
    encoding
}
