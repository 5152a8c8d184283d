//! The simulated tokenizer and chat template. A token is a word, or a piece of a long one.

use crate::keyword::Keyword;
use crate::seed;
use crate::sim::model::cache::Block;
use crate::trace::Part;
use crate::wire::{PromptPart, Request};

const BLOCK_TOKENS: u32 = 16;
const TOKENS_PER_MEDIUM: u64 = 256;
/// A template's marks before and after each message.
const OPENING_TOKENS: u64 = 3;
const CLOSING_TOKENS: u64 = 2;

/// Counts tokens, and hashes them into chained blocks.
#[derive(Default)]
pub struct Tokens {
    pub count: u32,
    pub blocks: Vec<Block>,
    state: u64,
    max_token_bytes: usize,
}

impl Tokens {
    pub fn new(max_token_bytes: usize) -> Self {
        Self {
            max_token_bytes,
            ..Self::default()
        }
    }

    /// The prompt, up to where the reply begins.
    pub fn of_prompt(request: &Request, max_token_bytes: usize) -> Self {
        let mut tokens = Self::new(max_token_bytes);
        tokens.state = seed::of_text(&format!("{:?}", (request.model, request.cache_salt)));
        for (index, part) in request.parts.iter().enumerate() {
            // Text on both sides of an image is one message.
            let continues = match &request.parts[..index] {
                [.., text, medium] => medium.kind.is_media() && text.kind == part.kind,
                _ => false,
            };
            if part.kind.is_media() {
                tokens.add_marks(&part.text, TOKENS_PER_MEDIUM);
            } else if request.api.has_messages() && !continues {
                tokens.add_marks(part.kind.word(), OPENING_TOKENS);
                tokens.add_part(part);
                tokens.add_marks("end", CLOSING_TOKENS);
            } else {
                tokens.add_part(part);
            }
        }
        if request.api.has_messages() {
            tokens.add_marks(Part::Assistant.word(), OPENING_TOKENS);
        }
        tokens
    }

    /// A hash of all the tokens so far.
    pub fn digest(&self) -> u64 {
        self.state
    }

    fn add_part(&mut self, part: &PromptPart) {
        self.add_text(&part.reasoning);
        match part.token_ids {
            Some(_) => part
                .text
                .as_bytes()
                .chunks(4)
                .for_each(|id| self.add_token(id)),
            // Splitting at quotes separates the words of a tool's definition from the JSON around
            // them.
            None if part.kind == Part::Tools => part
                .text
                .split('"')
                .for_each(|segment| self.add_text(segment)),
            None => self.add_text(&part.text),
        }
        self.add_text(&part.calls);
    }

    pub fn add_text(&mut self, text: &str) {
        let size = self.max_token_bytes;
        text.split_ascii_whitespace()
            .flat_map(|word| word.as_bytes().chunks(size))
            .for_each(|token| self.add_token(token));
    }

    fn add_marks(&mut self, name: &str, count: u64) {
        let mark = seed::of_text(name);
        for index in 0..count {
            self.push(seed::mix(mark, index));
        }
    }

    fn add_token(&mut self, token: &[u8]) {
        self.push(
            token
                .iter()
                .fold(0, |hash: u64, &byte| hash.rotate_left(8) ^ u64::from(byte)),
        );
    }

    fn push(&mut self, token: u64) {
        self.state = seed::mix(self.state, token);
        self.count = self.count.saturating_add(1);
        if self.count.is_multiple_of(BLOCK_TOKENS) {
            self.blocks.push(Block {
                hash: self.state,
                end: self.count,
            });
        }
    }
}
