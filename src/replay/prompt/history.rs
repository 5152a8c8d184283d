//! The replies that this server gave earlier in a conversation. A server caches its own reply, so a
//! follow-up must carry that text, and not a stand-in.

use std::sync::Arc;
use std::time::Duration;

use crate::replay::Dialect;
use crate::replay::preflight::template::Template;
use crate::replay::send::target::Target;
use crate::wire::words;

/// A follow-up waits at most this long for each count of its parent's reply.
const COUNT_TIMEOUT: Duration = Duration::from_millis(500);

/// Lives only as long as a turn that needs it is still to come.
#[derive(Clone, Default)]
pub struct History(Vec<(u64, Arc<str>)>);

impl History {
    pub fn with(mut self, reply_hash: u64, text: String) -> Self {
        self.0.push((reply_hash, text.into()));
        self
    }

    pub fn reply(&self, hash: u64) -> Option<&str> {
        self.0.iter().find(|(known, _)| *known == hash).map(|(_, text)| &**text)
    }
}

/// Cuts or pads a reply to `wanted` tokens. Generated text does not always read back as the tokens that
/// made it, so the server counts it where it can; otherwise `served` is taken on trust.
pub async fn fit(
    mut text: String,
    served: u32,
    wanted: u32,
    target: &Target,
    dialect: Dialect,
    template: &Template,
) -> String {
    let mut tokens = served;
    for attempt in 0..4 {
        text.truncate(text.trim_end().len());
        if let Some(offset) = template.tokenize_offset.filter(|_| !text.is_empty()) {
            tokens = target
                .count_tokens(dialect, &template.model, &text, COUNT_TIMEOUT)
                .await
                .map_or(tokens, |counted| counted.saturating_sub(offset));
        }
        if tokens <= wanted {
            break;
        }
        let kept = wanted.saturating_sub(attempt * attempt);
        text.truncate(
            text.floor_char_boundary((text.len() as u64 * u64::from(kept) / u64::from(tokens)) as usize),
        );
        tokens = kept;
    }
    let missing = if text.is_empty() { wanted.max(1) } else { wanted.saturating_sub(tokens) };
    let seed = crate::seed::of_text(&text);
    words::append(&mut text, seed, template.words_in(missing));
    text
}
