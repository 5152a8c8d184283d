//! Token counts for requests whose server reports none.

use std::path::Path;

use crate::error::{Error, Result};
use crate::trace::{CountSource, MAX_TOKENS, Part};
use crate::wire::{PromptPart, Request, estimate};

/// What a typical chat template adds: for each message, and once to open the reply.
const TEMPLATE_PER_MESSAGE: u64 = 5;
const TEMPLATE_ONCE: u64 = 3;
/// What common vision models charge for an image of ordinary size. Other media count the same.
const TOKENS_PER_MEDIUM: u32 = 765;
/// A tokenizer needs about a hundred times a text's size, so long texts go through it in chunks.
const CHUNK_BYTES: usize = 32 << 10;

pub struct TokenCounter(tokenizers::Tokenizer);

impl TokenCounter {
    /// Takes a `tokenizer.json`, or the model's folder that holds one.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() {
            path.join("tokenizer.json")
        } else {
            path.to_owned()
        };
        let bytes = crate::store::read(&path)?;
        let load = || {
            str::from_utf8(&bytes)
                .ok()?
                .parse::<tokenizers::Tokenizer>()
                .ok()
        };
        let loaded = crate::panics::contained(load).flatten();
        let mut tokenizer = loaded.ok_or_else(|| {
            Error::in_file(
                &path,
                "this is no tokenizer. Give the model's tokenizer.json",
            )
        })?;
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(|cause| Error::in_file(&path, cause.to_string()))?;
        Ok(Self(tokenizer))
    }

    /// Counts a text's tokens; `None` if the tokenizer fails, or if `gives_up` says so before the
    /// end.
    pub fn count(&self, mut text: &str, gives_up: impl Fn() -> bool) -> Option<u32> {
        let mut tokens = 0;
        while !text.is_empty() {
            if gives_up() {
                return None;
            }
            let limit = text.floor_char_boundary(CHUNK_BYTES);
            let end = if limit == text.len() {
                limit
            } else {
                text[..limit]
                    .rfind(' ')
                    .filter(|space| *space > 0)
                    .unwrap_or(limit)
            };
            tokens += self.0.encode_fast(&text[..end], false).ok()?.len();
            text = &text[end..];
        }
        Some(tokens.min(MAX_TOKENS as usize / 2) as u32)
    }
}

/// The tokens of a prompt. Any text that `count` does not count is estimated.
pub fn of_prompt(request: &Request, count: impl Fn(&str) -> Option<u32>) -> (u32, CountSource) {
    let mut source = CountSource::Tokenizer;
    let of_parts = request
        .parts
        .iter()
        .map(|part| of_part(part, &count, &mut source))
        .sum();
    (with_template(request, of_parts), source)
}

/// The tokens of one part. `source` becomes `Estimate` if any of the part had to be estimated.
pub fn of_part(
    part: &PromptPart,
    count: impl Fn(&str) -> Option<u32>,
    source: &mut CountSource,
) -> u64 {
    let mut counted = |text: &str| {
        count(text).unwrap_or_else(|| {
            *source = CountSource::Estimate;
            estimate::tokens(text)
        })
    };
    let content = match part.token_ids {
        // Counting an empty text adds no token, but sets `source` by whether there is a tokenizer.
        Some(ids) => ids + counted(""),
        None if part.kind.is_media() => {
            *source = CountSource::Estimate;
            TOKENS_PER_MEDIUM
        }
        None => counted(&part.text) + counted(&part.calls) + counted(&part.reasoning),
    };
    let is_message = matches!(
        part.kind,
        Part::System | Part::User | Part::Assistant | Part::ToolResult
    );
    u64::from(content) + if is_message { TEMPLATE_PER_MESSAGE } else { 0 }
}

pub fn with_template(request: &Request, of_parts: u64) -> u32 {
    let once = if request.api.has_messages() {
        TEMPLATE_ONCE
    } else {
        0
    };
    (of_parts + once).min(MAX_TOKENS.into()) as u32
}
