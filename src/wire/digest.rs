//! A digest of a reply that stays the same when a client sends the reply back in its next prompt.
//! Clients trim the text, drop the reasoning and rewrite the arguments of tool calls.
//!
//! The digest is not keyed, so it is never stored: it only feeds the recorder's keyed chain.

use sha2::{Digest, Sha256};

/// How much of a reply's end tells it from another.
const TAIL_BYTES: usize = 64;
/// Some clients remove all of a reply up to this tag. The opening tag may be part of the template,
/// so it is not looked for.
const END_OF_REASONING: &[u8] = b"</think>";
const WINDOW_BYTES: usize = TAIL_BYTES + END_OF_REASONING.len();
/// How many ids of calls are kept: the first few and the last. Most clients send every call back,
/// so the first are enough. A client that puts each result right after its call needs the last.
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
    /// A checksum of the text and the calls. It ignores the order of their bytes, since clients
    /// reorder arguments.
    pub checksum: u32,
}

impl ReplyMarks {
    /// The marks of a reply that came back in a prompt.
    pub fn of(text: &str, calls: &str) -> Self {
        let mut marks = Self::default();
        text.split_whitespace()
            .for_each(|word| marks.add_word(word));
        let mut escape = Escape::Outside;
        calls
            .bytes()
            .filter(|byte| escape.is_plain(*byte))
            .for_each(|byte| marks.add_to_checksum(byte));
        marks
    }

    fn add_to_checksum(&mut self, byte: u8) {
        self.checksum = self
            .checksum
            .wrapping_add(u32::from(byte).wrapping_mul(0x9e37_79b1).wrapping_pow(3) >> 8);
    }

    fn add_word(&mut self, word: &str) {
        word.bytes().for_each(|byte| self.add_to_checksum(byte));
        let word = &word.as_bytes()[word.len().saturating_sub(WINDOW_BYTES)..];
        if self.window.len() + word.len() > self.window.capacity() {
            self.window
                .drain(..self.window.len().saturating_sub(WINDOW_BYTES));
            self.window
                .reserve_exact(2 * WINDOW_BYTES - self.window.len());
        }
        self.window.extend_from_slice(word);
    }

    pub fn add_call_id(&mut self, id: &str) {
        let is_new = self.call_ids.iter().all(|known| known != id);
        if is_new && (1..=MAX_ID_BYTES).contains(&id.len()) {
            self.call_ids.truncate(MAX_CALL_IDS - 1);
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

impl Escape {
    /// Takes the next byte, and says whether it is a letter or a digit outside an escape.
    fn is_plain(&mut self, byte: u8) -> bool {
        let is_plain = matches!(self, Self::Outside) && byte.is_ascii_alphanumeric();
        *self = match (*self, byte) {
            (Self::Outside, b'\\') => Self::Begun,
            (Self::Begun, b'u') => Self::DigitsLeft(4),
            (Self::DigitsLeft(left @ 2..), _) => Self::DigitsLeft(left - 1),
            _ => Self::Outside,
        };
        is_plain
    }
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
        text.split_whitespace()
            .for_each(|word| digest.text.update(word));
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

    /// Only plain letters and digits count. They are all that stays the same when a client parses
    /// the arguments and writes them again.
    pub fn add_call(&mut self, json: &str) {
        self.marks.made_calls = true;
        for byte in json.bytes().filter(|byte| self.escape.is_plain(*byte)) {
            self.calls.update([byte]);
            self.marks.add_to_checksum(byte);
        }
    }

    pub fn finish(self) -> [u8; 32] {
        self.text
            .chain_update(self.calls.finalize())
            .finalize()
            .into()
    }
}
