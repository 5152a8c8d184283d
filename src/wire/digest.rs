//! A digest of a reply that stays the same when a client sends the reply back in its next prompt.
//! Clients trim the text, drop the reasoning and rewrite the arguments of tool calls.
//!
//! It is not keyed, so it is never stored: it only feeds the recorder's keyed chain.

use sha2::{Digest, Sha256};

/// How much of a reply's end tells it from another.
const TAIL_BYTES: usize = 64;
/// Some clients remove all up to this from a reply. The opening tag may be part of the template.
const END_OF_REASONING: &[u8] = b"</think>";
const WINDOW_BYTES: usize = TAIL_BYTES + END_OF_REASONING.len();
/// A client sends every call back, so the first few are enough.
pub const MAX_CALL_IDS: usize = 4;
pub const MAX_ID_BYTES: usize = 256;

/// What is left of a reply when a client has rewritten its calls and removed its reasoning.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplyMarks {
    pub response_id: Option<String>,
    pub call_ids: Vec<String>,
    pub made_calls: bool,
    /// The last bytes of the text, without white space.
    window: Vec<u8>,
}

impl ReplyMarks {
    pub fn of_text(text: &str) -> Self {
        let mut marks = Self::default();
        let mut bytes = 0;
        let last_words = text.split_whitespace().rev().take_while(|word| {
            bytes += word.len();
            bytes - word.len() < WINDOW_BYTES
        });
        Vec::from_iter(last_words).into_iter().rev().for_each(|word| marks.add_word(word));
        marks
    }

    fn add_word(&mut self, word: &str) {
        let word = &word.as_bytes()[word.len().saturating_sub(WINDOW_BYTES)..];
        if self.window.len() + word.len() > self.window.capacity() {
            self.window.drain(..self.window.len().saturating_sub(WINDOW_BYTES));
            self.window.reserve_exact(2 * WINDOW_BYTES - self.window.len());
        }
        self.window.extend_from_slice(word);
    }

    pub fn add_call_id(&mut self, id: &str) {
        let is_new = self.call_ids.iter().all(|known| known != id);
        if is_new && (1..=MAX_ID_BYTES).contains(&id.len()) && self.call_ids.len() < MAX_CALL_IDS {
            self.call_ids.push(id.into());
        }
    }

    /// The end of the text that follows any reasoning.
    pub fn tail(&self) -> &[u8] {
        let reasoning = memchr::memmem::rfind(&self.window, END_OF_REASONING);
        let start = reasoning.map_or(0, |at| at + END_OF_REASONING.len());
        &self.window[start.max(self.window.len().saturating_sub(TAIL_BYTES))..]
    }
}

/// Where in a JSON escape the arguments of a call stand; a chunk may end inside one.
#[derive(Clone, Copy, Default)]
enum Escape {
    #[default]
    Outside,
    Begun,
    DigitsLeft(u8),
}

#[derive(Clone, Default)]
pub struct ReplyDigest {
    text: Sha256,
    calls: Sha256,
    escape: Escape,
    pub marks: ReplyMarks,
}

impl ReplyDigest {
    pub fn of(text: &str, calls: &str) -> [u8; 32] {
        let mut digest = Self::default();
        text.split_whitespace().for_each(|word| digest.text.update(word));
        digest.add_call(calls);
        digest.finish()
    }

    /// Leaving out all white space, and not only that at the ends, needs no look ahead in a stream.
    pub fn add_text(&mut self, text: &str) {
        for word in text.split_whitespace() {
            self.text.update(word);
            self.marks.add_word(word);
        }
    }

    /// Only plain letters and digits count. They are all that stays the same when a client parses the
    /// arguments and writes them again.
    pub fn add_call(&mut self, json: &str) {
        self.marks.made_calls = true;
        for byte in json.bytes() {
            self.escape = match (self.escape, byte) {
                (Escape::Outside, b'\\') => Escape::Begun,
                (Escape::Begun, b'u') => Escape::DigitsLeft(4),
                (Escape::DigitsLeft(left @ 2..), _) => Escape::DigitsLeft(left - 1),
                (Escape::Outside, _) if byte.is_ascii_alphanumeric() => {
                    self.calls.update([byte]);
                    Escape::Outside
                }
                _ => Escape::Outside,
            };
        }
    }

    pub fn finish(self) -> [u8; 32] {
        self.text.chain_update(self.calls.finalize()).finalize().into()
    }
}
