//! The head of a request as bytes, and the head of a reply from bytes.

use std::mem::MaybeUninit;

use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::{request, response};
use hyper::{Response, StatusCode, Version};

use super::framing::{Framing, MAX_FIELDS, Malformed, header_map};
use crate::net::{has_token, header_tokens};

pub fn write_fields<'a>(
    fields: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>,
    out: &mut Vec<u8>,
) {
    for (name, value) in fields {
        [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]
            .iter()
            .for_each(|piece| out.extend_from_slice(piece));
    }
    out.extend_from_slice(b"\r\n");
}

/// The framing is set here from the body's true `length`, so no header can disagree with what is
/// sent.
pub fn write_request(mut head: request::Parts, length: Option<u64>) -> Vec<u8> {
    let fields = &mut head.headers;
    fields.remove(if length.is_some() {
        header::TRANSFER_ENCODING
    } else {
        header::CONTENT_LENGTH
    });
    match length {
        Some(0) if !fields.contains_key(header::CONTENT_LENGTH) => None,
        Some(length) => fields.insert(header::CONTENT_LENGTH, length.into()),
        None => fields.insert(
            header::TRANSFER_ENCODING,
            HeaderValue::from_static("chunked"),
        ),
    };
    let mut out = Vec::with_capacity(512);
    let target = head
        .uri
        .path_and_query()
        .map_or("/", |target| target.as_str());
    let root = if target.starts_with(['/', '*']) {
        ""
    } else {
        "/"
    };
    [head.method.as_str(), " ", root, target, " HTTP/1.1\r\n"]
        .iter()
        .for_each(|piece| out.extend(piece.as_bytes()));
    write_fields(fields.iter(), &mut out);
    out
}

/// A reply's head and the bytes that it takes; `None` if it is not all there yet.
pub fn read_reply(bytes: &[u8]) -> Result<Option<(response::Parts, usize)>, Malformed> {
    let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
    let mut parsed = httparse::Response::new(&mut []);
    let status = httparse::ParserConfig::default().parse_response_with_uninit_headers(
        &mut parsed,
        bytes,
        &mut fields,
    );
    let httparse::Status::Complete(length) = status.map_err(|_| Malformed)? else {
        return Ok(None);
    };
    let (mut head, ()) = Response::new(()).into_parts();
    head.status = parsed
        .code
        .and_then(|code| StatusCode::from_u16(code).ok())
        .ok_or(Malformed)?;
    head.version = if parsed.version == Some(1) {
        Version::HTTP_11
    } else {
        Version::HTTP_10
    };
    head.headers = header_map(parsed.headers)?;
    let reason = parsed
        .reason
        .filter(|reason| Some(*reason) != head.status.canonical_reason());
    if let Some(reason) = reason.and_then(|reason| ReasonPhrase::try_from(reason.as_bytes()).ok()) {
        head.extensions.insert(reason);
    }
    Ok(Some((head, length)))
}

/// How the body after `head` is framed, and whether the connection may then serve another request.
pub fn framing(head: &response::Parts, answers_head: bool) -> Result<(Framing, bool), Malformed> {
    let fields = &head.headers;
    let is_old = head.version == Version::HTTP_10;
    let asks = |word| has_token(fields, header::CONNECTION, word);
    let stays_open = !asks("close") && (!is_old || asks("keep-alive"));
    let has_length = fields.contains_key(header::CONTENT_LENGTH);
    if answers_head || matches!(head.status.as_u16(), ..200 | 204 | 304) {
        return Ok((Framing::ENDED, stays_open));
    }
    if fields.contains_key(header::TRANSFER_ENCODING) {
        return match header_tokens(fields, header::TRANSFER_ENCODING).last() {
            _ if is_old => Err(Malformed),
            // Whoever sends both may frame the next reply otherwise than we do.
            Some(last) if last.eq_ignore_ascii_case("chunked") => {
                Ok((Framing::CHUNKED, stays_open && !has_length))
            }
            _ => Ok((Framing::UntilClosed, false)),
        };
    }
    if !has_length {
        return Ok((Framing::UntilClosed, false));
    }
    // Rust reads a leading plus sign, which HTTP does not allow.
    let number = |text: &str| {
        if text.starts_with('+') {
            None
        } else {
            text.parse::<u64>().ok()
        }
    };
    let mut lengths = header_tokens(fields, header::CONTENT_LENGTH).map(number);
    let length = lengths
        .next()
        .flatten()
        .filter(|first| lengths.all(|other| other == Some(*first)));
    Ok((Framing::Length(length.ok_or(Malformed)?), stays_open))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_is_framed_by_the_rules_and_a_doubtful_one_ends_its_connection() {
        let cases = [
            (
                "1.1 200 OK\r\ncontent-length: 5\r\ncontent-length: 5, 5",
                Ok((Framing::Length(5), true)),
            ),
            (
                "1.1 200 OK\r\ncontent-length: 5\r\ncontent-length: 6",
                Err(Malformed),
            ),
            ("1.1 200 OK\r\ncontent-length: +5", Err(Malformed)),
            (
                "1.1 200 OK\r\ntransfer-encoding: gzip, Chunked",
                Ok((Framing::CHUNKED, true)),
            ),
            (
                "1.1 200 OK\r\ntransfer-encoding: chunked\r\ncontent-length: 5",
                Ok((Framing::CHUNKED, false)),
            ),
            (
                "1.1 200 OK\r\ntransfer-encoding: chunked, gzip",
                Ok((Framing::UntilClosed, false)),
            ),
            (
                "1.1 304 X\r\ncontent-length: 5\r\nconnection: x, Close",
                Ok((Framing::ENDED, false)),
            ),
            (
                "1.0 200 OK\r\ncontent-length: 5",
                Ok((Framing::Length(5), false)),
            ),
            ("1.0 200 OK\r\ntransfer-encoding: chunked", Err(Malformed)),
            ("1.1 200 OK", Ok((Framing::UntilClosed, false))),
        ];
        for (text, expected) in cases {
            let (head, _) = read_reply(format!("HTTP/{text}\r\n\r\n").as_bytes())
                .unwrap()
                .unwrap();
            assert_eq!(framing(&head, false), expected, "{text}");
            assert_eq!(framing(&head, true).unwrap().0, Framing::ENDED);
        }
    }

    #[test]
    fn a_request_has_exactly_one_framing_and_it_is_the_bodys() {
        let written = |length| {
            let request = hyper::Request::get("/a?b")
                .header("content-length", "9")
                .header("transfer-encoding", "gzip");
            String::from_utf8(write_request(
                request.body(()).unwrap().into_parts().0,
                length,
            ))
            .unwrap()
        };
        assert_eq!(
            written(Some(2)),
            "GET /a?b HTTP/1.1\r\ncontent-length: 2\r\n\r\n"
        );
        assert_eq!(
            written(None),
            "GET /a?b HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
        );
    }
}
