//! The replies that this server gave earlier in a conversation. A server caches its own reply, so a
//! follow-up must carry that text, and not a stand-in.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::replay::Dialect;
use crate::replay::preflight::template::Template;
use crate::replay::send::target::Target;
use crate::trace::Row;
use crate::wire::words;

/// A follow-up waits at most this long for each count of its parent's reply.
const COUNT_TIMEOUT: Duration = Duration::from_millis(500);

/// The slot that a reply must fill in the prompt of its follow-up.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Carried {
    /// The hash of the reply's first block in the follow-up.
    pub hash: u64,
    pub tokens: u32,
    /// Not zero if the follow-up sends reasoning back, which `tokens` then includes.
    pub has_reasoning: u32,
}

#[derive(Default)]
pub struct Generated {
    pub reasoning: String,
    pub text: String,
}

/// The generated replies of one conversation. They are kept only while a turn that needs them is
/// still to come.
#[derive(Clone, Default)]
pub struct History(Vec<(u64, Arc<Generated>)>);

impl History {
    pub fn with(mut self, hash: u64, reply: Generated) -> Self {
        self.0.push((hash, reply.into()));
        self
    }

    pub fn reply(&self, hash: u64) -> Option<&Generated> {
        self.0
            .iter()
            .find(|(known, _)| *known == hash)
            .map(|(_, reply)| &**reply)
    }
}

/// Generated text does not always read back as the tokens that made it, so the server counts it
/// where it can.
pub struct Tokenizer<'a> {
    pub target: &'a Target,
    pub dialect: Dialect,
    pub template: &'a Template,
}

impl Tokenizer<'_> {
    /// Cuts or pads the reply to `row` to the length that its follow-up plans for.
    pub async fn fit_reply(&self, row: &Row, generated: Generated, carried: Carried) -> Generated {
        let Row { served, run, .. } = row;
        let planned = i64::from(carried.tokens);
        // If this prompt was longer or shorter than planned, its follow-up would be too, so the
        // reply makes up for the difference.
        let drift = i64::from(served.input_tokens.unwrap_or(0))
            - i64::from(run.planned_input_tokens.unwrap_or(0));
        let mut wanted = (planned - drift.clamp(-planned / 2, planned / 2)) as u32;
        let all = served.output_tokens.unwrap_or(0) / row.sequences();
        let mut thought = served.reasoning_tokens.unwrap_or(0) / row.sequences();
        let mut reasoning = String::new();
        if carried.has_reasoning != 0 && generated.reasoning.trim().is_empty() {
            // Made-up reasoning would stand before all that this server has cached, so the text
            // gets the reasoning's tokens instead.
            wanted = wanted.saturating_add_signed(self.template.reasoning.unwrap_or(0) as i32);
        } else if carried.has_reasoning != 0 {
            if served.reasoning_tokens.is_none() {
                let bytes = generated.reasoning.len() + generated.text.len();
                thought = (all as usize * generated.reasoning.len() / bytes) as u32;
            }
            let tokens;
            (reasoning, tokens) = self
                .cut(generated.reasoning, thought, wanted.saturating_sub(1))
                .await;
            wanted = wanted.saturating_sub(tokens);
        }
        let (mut text, tokens) = self
            .cut(generated.text, all.saturating_sub(thought), wanted)
            .await;
        let missing = if text.is_empty() {
            wanted.max(1)
        } else {
            wanted.saturating_sub(tokens)
        };
        let seed = crate::seed::of_text(&text);
        words::append(&mut text, seed, self.template.words_in(missing));
        Generated { reasoning, text }
    }

    /// Cuts a text to at most `wanted` tokens, and gives how many are left. If the server cannot
    /// count them, the text is taken to have `served` tokens.
    async fn cut(&self, mut text: String, served: u32, wanted: u32) -> (String, u32) {
        let mut tokens = served;
        for attempt in 0..4 {
            text.truncate(text.trim_end().len());
            if let Some(offset) = self.template.tokenize_offset
                && !text.is_empty()
            {
                let counted = self.target.count_tokens(
                    self.dialect,
                    &self.template.model,
                    &text,
                    COUNT_TIMEOUT,
                );
                tokens = counted
                    .await
                    .map_or(tokens, |counted| counted.saturating_sub(offset));
            }
            if tokens <= wanted {
                break;
            }
            let kept = wanted.saturating_sub(attempt * attempt);
            let kept_bytes = text.len() as u64 * u64::from(kept) / u64::from(tokens);
            text.truncate(text.floor_char_boundary(kept_bytes as usize));
            tokens = kept;
        }
        (text, tokens)
    }
}
