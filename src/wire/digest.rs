//! A digest of a reply that stays the same when a client sends the reply back in its next prompt.
//! Clients trim the text, drop the reasoning and rewrite the arguments of tool calls.
//!
//! It is not keyed, so it is never stored: it only feeds the recorder's keyed chain.

use sha2::{Digest, Sha256};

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
}

impl ReplyDigest {
    pub fn of(text: &str, calls: &str) -> [u8; 32] {
        let mut digest = Self::default();
        digest.add_text(text);
        digest.add_call(calls);
        digest.finish()
    }

    /// Leaving out all white space, and not only that at the ends, needs no look ahead in a stream.
    pub fn add_text(&mut self, text: &str) {
        text.split_whitespace().for_each(|word| self.text.update(word));
    }

    /// Only plain letters and digits count. They are all that stays the same when a client parses the
    /// arguments and writes them again.
    pub fn add_call(&mut self, json: &str) {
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
