//! Reads the little that matters of a request. The body is searched and not parsed, so that a large
//! prompt does not hold up the other streams' tokens.

use std::io;

use memchr::{memchr, memchr_iter, memmem};

/// What OpenAI's completions API assumes.
const DEFAULT_OUTPUT_TOKENS: usize = 16;

pub enum Request {
    Generate(Ask),
    Models,
    Health,
    Log,
    Unknown,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Chat,
    Completions,
}

pub struct Ask {
    pub api: Api,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    /// Part of a replay's pre-flight, and so not of the load.
    pub is_probe: bool,
}

impl Request {
    /// Gives `None` until the request is whole.
    pub fn parse(bytes: &[u8]) -> io::Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; 48];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(bytes).map_err(io::Error::other)? else {
            return Ok(None);
        };
        let header = |name: &str| {
            head.headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name))
                .map(|found| found.value)
        };
        if header("transfer-encoding").is_some() {
            return Err(io::Error::other("a body needs a content-length"));
        }
        let length = header("content-length")
            .and_then(leading_number)
            .unwrap_or(0);
        let Some(body) = bytes[start..].get(..length) else {
            return Ok(None);
        };
        let generate = |api| {
            let is_probe = header("x-tailgate-class") == Some(b"tailgate-preflight");
            let (prompt_tokens, output_tokens) = (prompt_tokens(body), output_tokens(body));
            Self::Generate(Ask {
                api,
                prompt_tokens,
                output_tokens,
                is_probe,
            })
        };
        Ok(Some(match head.path {
            Some("/v1/chat/completions") => generate(Api::Chat),
            Some("/v1/completions") => generate(Api::Completions),
            Some("/v1/models") => Self::Models,
            Some("/health") => Self::Health,
            Some("/log") => Self::Log,
            _ => Self::Unknown,
        }))
    }
}

fn leading_number(bytes: &[u8]) -> Option<usize> {
    let digits = bytes
        .iter()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    str::from_utf8(&bytes[..digits]).ok()?.parse().ok()
}

/// The rest of the body from each value of `key`. No string can hold a match, as its quotes are escaped.
fn values<'a>(body: &'a [u8], key: &'a str) -> impl Iterator<Item = &'a [u8]> {
    memmem::find_iter(body, key).map(|at| body[at + key.len()..].trim_ascii_start())
}

fn output_tokens(body: &[u8]) -> usize {
    let mut caps =
        values(body, r#""max_tokens":"#).chain(values(body, r#""max_completion_tokens":"#));
    caps.find_map(leading_number)
        .unwrap_or(DEFAULT_OUTPUT_TOKENS)
        .max(1)
}

/// A token is a word of a message or of a prompt, or an element of a prompt of token ids.
fn prompt_tokens(body: &[u8]) -> usize {
    let texts = [r#""content":"#, r#""text":"#, r#""prompt":"#]
        .into_iter()
        .flat_map(|key| values(body, key));
    let tokens = |value: &[u8]| match value {
        [b'"', rest @ ..] => {
            let text = string_contents(rest).trim_ascii();
            memchr_iter(b' ', text).count() + usize::from(!text.is_empty())
        }
        [b'[', b'0'..=b'9', ids @ ..] => {
            memchr_iter(b',', &ids[..memchr(b']', ids).unwrap_or(0)]).count() + 1
        }
        _ => 0,
    };
    texts.map(tokens).sum()
}

fn string_contents(rest: &[u8]) -> &[u8] {
    let closes = |at: &usize| {
        rest[..*at]
            .iter()
            .rev()
            .take_while(|byte| **byte == b'\\')
            .count()
            % 2
            == 0
    };
    &rest[..memchr_iter(b'"', rest).find(closes).unwrap_or(0)]
}
