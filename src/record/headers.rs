//! Which headers belong to one hop and must not be forwarded (RFC 9110, section 7.6.1).

use crate::keyword::Keyword;
use crate::trace::Encoding;
use hyper::HeaderMap;
use hyper::header::{self, HeaderName, HeaderValue};

use crate::net::{has_token, header_tokens};

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// The protocol that a message asks or agrees to switch to. A switch to HTTP/2 is not passed on:
/// the requests inside such a tunnel would escape the recording and the path prefix.
pub fn upgrade(headers: &HeaderMap) -> Option<HeaderValue> {
    let protocol = headers.get(header::UPGRADE)?;
    (has_token(headers, header::CONNECTION, "upgrade")
        && !has_token(headers, header::UPGRADE, "h2c"))
    .then(|| protocol.clone())
}

/// The compressions that a client accepts, a bit for each, so that forwarding allocates nothing.
#[derive(Clone, Copy)]
pub struct AcceptedEncodings(u8);

impl AcceptedEncodings {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut bits = 0;
        for token in header_tokens(headers, header::ACCEPT_ENCODING) {
            let (name, weight) = token.split_once(';').unwrap_or((token, ""));
            let name = if name == "*" { "gzip" } else { name.trim() };
            let is_refused = weight
                .trim()
                .strip_prefix("q=")
                .is_some_and(|weight| weight.parse() == Ok(0.0));
            let known = Encoding::ALL
                .iter()
                .position(|encoding| encoding.word().eq_ignore_ascii_case(name));
            if let Some(index) = known
                && !is_refused
            {
                bits |= 1 << index;
            }
        }
        Self(bits)
    }

    pub fn list(self) -> Vec<Encoding> {
        let is_accepted = |encoding: &Encoding| self.0 >> *encoding as u8 & 1 == 1;
        Encoding::ALL.iter().copied().filter(is_accepted).collect()
    }
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named = header_tokens(headers, header::CONNECTION)
        .filter_map(|name| name.parse::<HeaderName>().ok());
    let present = headers
        .keys()
        .filter(|name| HOP_BY_HOP.contains(&name.as_str()))
        .cloned();
    // If a message has both an encoding and a length, the encoding framed its body, and the length
    // would mislead the next hop.
    let stale_length = headers
        .contains_key(header::TRANSFER_ENCODING)
        .then_some(header::CONTENT_LENGTH);
    for name in named.chain(present).chain(stale_length).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// Makes a client's headers fit for the upstream.
pub fn prepare_request(headers: &mut HeaderMap, from_http2: bool) {
    let takes_trailers = has_token(headers, header::TE, "trailers");
    remove_hop_by_hop(headers);
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    // HTTP/2 may split the one cookie header that HTTP/1.1 allows.
    if from_http2 && headers.get_all(header::COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<&[u8]> = headers
            .get_all(header::COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            headers.insert(header::COOKIE, joined);
        }
    }
}

pub fn set_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// An upstream may give its one length several times. hyper would pass a list on as it is, and
/// close the connection on a repeated field.
pub fn merge_repeated_length(headers: &mut HeaderMap) {
    let mut lengths = header_tokens(headers, header::CONTENT_LENGTH);
    let first = lengths.next().and_then(|length| length.parse::<u64>().ok());
    let is_repeated = lengths.next().is_some();
    drop(lengths);
    if is_repeated && let Some(length) = first {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
}
