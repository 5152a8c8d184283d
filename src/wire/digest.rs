//! A digest of a reply that stays the same when a client sends the reply back in its next prompt.
//! Clients trim the text, drop the reasoning and re-space the arguments of tool calls.
//!
//! It is not keyed, so it is never stored: it only feeds the recorder's keyed chain.

use sha2::{Digest, Sha256};

#[derive(Clone, Default)]
pub struct ReplyDigest {
    text: Sha256,
    calls: Sha256,
}

impl ReplyDigest {
    pub fn of(text: &str, calls: &str) -> [u8; 32] {
        let mut digest = Self::default();
        digest.add_text(text);
        digest.add_call(calls);
        digest.finish()
    }

    pub fn add_text(&mut self, text: &str) {
        add_without_whitespace(&mut self.text, text);
    }

    pub fn add_call(&mut self, text: &str) {
        add_without_whitespace(&mut self.calls, text);
    }

    pub fn finish(self) -> [u8; 32] {
        self.text.chain_update(self.calls.finalize()).finalize().into()
    }
}

/// Leaving out all white space, and not only that at the ends, needs no look ahead in a stream.
fn add_without_whitespace(digest: &mut Sha256, text: &str) {
    text.split_whitespace().for_each(|word| digest.update(word));
}
