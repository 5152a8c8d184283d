//! Lays a row's prompt out as the messages to send, before any length is chosen.
//!
//! Many chat templates refuse roles that do not alternate, so the layout is always an optional
//! system message, then user and assistant in turn, ending with the user. Tool results may take the
//! user's turn. Parts that break that order join the user's message.

use super::media::Medium;
use super::options::SentOptions;
use crate::replay::preflight::template::{Template, ToolOverhead};
use crate::seed;
use crate::trace::{Api, Part, Row, prefix};

/// About the bytes of a tool's definition that are not its description.
const TOOL_FRAME_BYTES: u64 = 100;
/// The bytes of a tool's definition where the trace does not say.
const DEFAULT_TOOL_BYTES: u32 = 400;
/// About the bytes of text in one token.
const TOKEN_BYTES: u32 = 4;
/// The share of a prompt, in bytes of text, that stands in for a medium which cannot be sent.
const MEDIUM_AS_TEXT_BYTES: u32 = 2048;

/// A block of a prompt, or a whole part of one that has no hashes.
#[derive(Clone, Copy, Debug)]
pub struct PromptBlock {
    pub role: Part,
    pub starts_message: bool,
    /// Whether the block is the first text of its message, and so must have at least a word.
    pub needs_word: bool,
    /// Whether the block is sent as the reasoning of the assistant's message.
    pub is_reasoning: bool,
    pub medium: Option<Medium>,
    /// Whether a `cache_control` mark follows the block.
    pub has_cache_mark: bool,
    /// This hash is equal in two rows exactly if their prompts are equal up to the block's end.
    pub hash: u64,
    /// The block's share of the prompt, in the unit of `prefix::Block::size`.
    pub size: u32,
}

pub struct Layout {
    pub blocks: Vec<PromptBlock>,
    /// The tokens that the server will count beyond our words.
    pub overhead: i64,
    /// How often the server reads the first message: a rerank query goes with every document.
    pub query_repeats: u32,
}

/// A hash that no other row has, for the block with this index.
fn unique_hash(row: &Row, index: usize) -> u64 {
    seed::mix(seed::mix(row.id, row.copy.into()), index as u64)
}

/// The parts of a row's prompt, and the blocks that they are cut into. A part without hashes is
/// one block.
fn parts_and_blocks(row: &Row, is_batch: bool) -> (&[Part], Vec<prefix::Block>) {
    let has_token_blocks = row.shape.block_tokens.is_some();
    // The inputs of a batch are read apart, so one chain over them says nothing about a cache.
    let mut blocks = if is_batch && !has_token_blocks {
        Vec::new()
    } else {
        prefix::blocks(row)
    };
    let parts: &[Part] = if (has_token_blocks && !blocks.is_empty()) || row.shape.parts.is_empty() {
        &[Part::User]
    } else {
        &row.shape.parts
    };
    let whole_part = |part, size| prefix::Block {
        hash: unique_hash(row, part),
        part,
        size,
    };

    if blocks.is_empty() {
        for (index, part) in parts.iter().enumerate() {
            let bytes = row.shape.part_bytes.get(index).copied().unwrap_or(0);
            let size = if part.is_media() { 0 } else { bytes.max(1) };
            blocks.push(whole_part(index, size));
        }
    } else if has_token_blocks {
        let hashed_tokens: u32 = blocks.iter().map(|block| block.size).sum();
        let unhashed_tokens = row.asked_input().unwrap_or(0) - hashed_tokens;
        if unhashed_tokens > 0 {
            blocks.push(whole_part(0, unhashed_tokens));
        }
    }
    (parts, blocks)
}

/// Groups a row's blocks into messages, one block at a time.
struct MessageBuilder<'a> {
    row: &'a Row,
    template: &'a Template,
    parts: &'a [Part],
    is_batch: bool,
    /// The index of the last part that is not the assistant's.
    last_user_part: usize,
    blocks: Vec<PromptBlock>,
    /// The index of the part that the previous block came from.
    previous_part: Option<usize>,
    /// The stand-in for each part that is a medium.
    media: Vec<Option<Medium>>,
    /// Whether the open message has text yet. Its reasoning counts as a message apart.
    has_text: bool,
}

impl<'a> MessageBuilder<'a> {
    fn build(row: &'a Row, template: &'a Template) -> Vec<PromptBlock> {
        let is_batch = template.sends_batch(row);
        let (parts, recorded_blocks) = parts_and_blocks(row, is_batch);
        let last_user_part = parts
            .iter()
            .rposition(|part| !matches!(part, Part::Assistant | Part::Reasoning))
            .unwrap_or(0);
        let mut builder = Self {
            row,
            template,
            parts,
            is_batch,
            last_user_part,
            blocks: Vec::with_capacity(recorded_blocks.len() + 1),
            previous_part: None,
            media: Medium::of_parts(row),
            has_text: false,
        };
        for block in &recorded_blocks {
            builder.add(block);
        }
        if template.options.cache_mark.is_some()
            && builder.blocks.len() == row.shape.prefix_hashes.len()
        {
            for blocks_before in &row.shape.cache_marks {
                if let Some(block) = builder
                    .blocks
                    .get_mut(blocks_before.saturating_sub(1) as usize)
                {
                    block.has_cache_mark = true;
                }
            }
        }
        builder.blocks
    }

    fn add(&mut self, block: &prefix::Block) {
        let part = self.parts[block.part];
        let starts_part = self.previous_part != Some(block.part);
        self.previous_part = Some(block.part);
        let previous_role = self.blocks.last().map(|block| block.role);
        let role = match previous_role {
            Some(role) if !starts_part => role,
            _ => self.role_of(block.part, previous_role),
        };

        let bytes = self
            .row
            .shape
            .part_bytes
            .get(block.part)
            .copied()
            .unwrap_or(0);
        let is_taken = part.is_media() && self.template.takes(part) && role != Part::ToolResult;
        let medium = self
            .media
            .get(block.part)
            .copied()
            .flatten()
            .filter(|_| is_taken);
        let size = if part.is_media() && medium.is_none() {
            MEDIUM_AS_TEXT_BYTES
        } else if role == Part::Tools {
            // The frame of each definition is part of the overhead already.
            let frames = u64::from(self.row.shape.tools) * TOOL_FRAME_BYTES;
            let described = u64::from(bytes).saturating_sub(frames);
            (u64::from(block.size) * described / u64::from(bytes.max(1))) as u32
        } else {
            block.size
        };

        let is_further_result = part == Part::ToolResult
            && role == Part::ToolResult
            && self
                .template
                .tool_steps
                .is_some_and(|steps| steps.further_result.is_some());
        let starts_message =
            previous_role != Some(role) || (starts_part && (self.is_batch || is_further_result));
        // Reasoning opens its message, and the text after it needs a word of its own.
        let after_reasoning = self.blocks.last().is_some_and(|block| block.is_reasoning);
        let is_reasoning = part == Part::Reasoning
            && role == Part::Assistant
            && (starts_message || after_reasoning);
        if starts_message || (after_reasoning && !is_reasoning) {
            self.has_text = false;
        }
        let needs_word = medium.is_none() && !self.has_text;
        self.has_text |= medium.is_none();

        self.blocks.push(PromptBlock {
            role,
            starts_message,
            needs_word,
            is_reasoning,
            medium,
            has_cache_mark: false,
            hash: block.hash,
            size,
        });
    }

    /// The role in which the part at `index` is sent, after a message of role `previous`.
    fn role_of(&self, index: usize, previous: Option<Part>) -> Part {
        use Part::{Assistant, Reasoning, System, ToolResult, Tools, Unknown, User};

        let template = self.template;
        if self.is_batch {
            return Part::Input;
        }
        if !template.api.has_messages() {
            return Part::Prompt;
        }
        let steps = template.tool_steps;
        let may_be_reply = index < self.last_user_part && template.takes_assistant;
        let refuses_user_after_result = steps.is_some_and(|steps| steps.user_after.is_none());
        match (self.parts[index], previous) {
            (Tools, None) if template.tools.is_some() => Tools,
            (Tools | System, None | Some(Tools | System)) if template.takes_system => System,
            (Assistant | Reasoning, Some(User | Assistant | ToolResult)) if may_be_reply => {
                Assistant
            }
            (ToolResult, Some(Assistant | ToolResult)) if steps.is_some() => ToolResult,
            // A reminder sent as the user's would make the template drop the reasoning before it.
            (System | Unknown, Some(ToolResult)) => ToolResult,
            (_, Some(ToolResult)) if refuses_user_after_result => ToolResult,
            _ => User,
        }
    }
}

/// Turns into plain text the reasoning that the server would drop. Templates drop all reasoning
/// before the last user message, and some take none at all.
fn send_dropped_reasoning_as_text(blocks: &mut [PromptBlock], template: &Template) {
    let first_kept = if template.reasoning.is_some() {
        blocks
            .iter()
            .rposition(|block| block.role == Part::User)
            .unwrap_or(0)
    } else {
        blocks.len()
    };
    for block in &mut blocks[..first_kept] {
        block.is_reasoning = false;
    }
}

/// Makes a prompt end in the user's text, which also takes up any rounding.
fn end_with_user_text(blocks: &mut Vec<PromptBlock>, row: &Row) {
    let Some(last) = blocks.last() else { return };
    let starts_message = matches!(last.role, Part::Tools | Part::System);
    if starts_message || last.medium.is_some() {
        blocks.push(PromptBlock {
            role: Part::User,
            starts_message,
            needs_word: true,
            is_reasoning: false,
            medium: None,
            has_cache_mark: false,
            hash: unique_hash(row, usize::MAX),
            size: 1,
        });
    }
}

impl Layout {
    pub fn of(row: &Row, template: &Template) -> Self {
        let mut blocks = MessageBuilder::build(row, template);
        send_dropped_reasoning_as_text(&mut blocks, template);
        end_with_user_text(&mut blocks, row);
        let sends_tools =
            row.shape.tools > 0 && template.tools.is_some() && !template.sends_batch(row);
        if sends_tools && blocks[0].role != Part::Tools {
            add_tools(&mut blocks, row);
        }
        Self::with_overhead(blocks, row, template)
    }

    fn with_overhead(blocks: Vec<PromptBlock>, row: &Row, template: &Template) -> Self {
        let messages = |role| {
            blocks
                .iter()
                .filter(|block| block.starts_message && block.role == role)
                .count() as i64
        };
        let queries = i64::from(template.api == Api::Rerank);
        let further_inputs = (messages(Part::Input) - queries - 1).max(0);
        let tools = template.tools.map_or(0, |ToolOverhead { once, each }| {
            messages(Part::Tools) * (once + each * i64::from(row.shape.tools))
        });
        let splits_text = |two: &&[PromptBlock]| {
            two[0].has_cache_mark && !two[1].starts_message && two[1].medium.is_none()
        };
        let marks = blocks.windows(2).filter(splits_text).count() as i64;
        let overhead = template.base
            + messages(Part::System) * template.system
            + further_inputs * template.per_turn
            + overhead_of_turns(&blocks, template)
            + tools
            + marks * template.options.cache_mark.unwrap_or(0)
            + SentOptions::of(row, template).overhead
            + blocks
                .iter()
                .filter_map(|block| Some(template.tokens_of(block.medium?)))
                .sum::<i64>();
        Self {
            blocks,
            overhead,
            query_repeats: (1 + queries * further_inputs) as u32,
        }
    }

    /// The tokens of each block of a batch: in proportion to its bytes, except that none is over
    /// `limit` with what the server adds to it. `None` if this is no batch.
    pub fn share_among_inputs(
        &self,
        input: u32,
        limit: Option<u32>,
        template: &Template,
    ) -> Option<Vec<u32>> {
        if self.blocks.len() < 2 || self.blocks.iter().any(|block| block.role != Part::Input) {
            return None;
        }
        let size = |index: usize| u64::from(self.blocks[index].size);
        let mut tokens = vec![0; self.blocks.len()];
        let mut tokens_left = u64::from(self.budget(input));
        let mut bytes_left: u64 = (0..tokens.len()).map(size).sum();
        // The longest inputs go first, so that the tokens they cannot take pass to shorter ones. A
        // rerank's query goes before all, since it is read with every document.
        let is_query = |index| index == 0 && template.api == Api::Rerank;
        let mut order: Vec<usize> = (0..tokens.len()).collect();
        order.sort_by_key(|index| (!is_query(*index), std::cmp::Reverse(size(*index))));
        let around = template.base.max(template.per_turn).max(0) as u64;
        let mut most = limit.map_or(u64::MAX, |limit| u64::from(limit).saturating_sub(around));
        for (done, index) in order.into_iter().enumerate() {
            let others = (tokens.len() - done - 1) as u64;
            let share = (tokens_left * size(index)).div_ceil(bytes_left.max(1));
            let input_tokens = share
                .min(most)
                .min(tokens_left.saturating_sub(others))
                .max(1);
            tokens[index] = input_tokens as u32;
            tokens_left = tokens_left.saturating_sub(input_tokens);
            bytes_left -= size(index);
            if is_query(index) {
                most = most.saturating_sub(input_tokens);
            }
        }
        Some(tokens)
    }

    /// The tokens left for words in a prompt of `input` tokens; at least one for each message.
    pub fn budget(&self, input: u32) -> u32 {
        let least = self.blocks.iter().filter(|block| block.needs_word).count() as i64;
        let budget = (i64::from(input) - self.overhead).max(least) as u64;
        // A rerank's tokens count its query once for each document, but the query is sent only
        // once.
        let sent: u64 = self.blocks.iter().map(|block| u64::from(block.size)).sum();
        let repeated = u64::from(self.query_repeats - 1)
            * self.blocks.first().map_or(0, |query| u64::from(query.size));
        (if repeated == 0 {
            budget
        } else {
            budget * sent / (sent + repeated)
        }) as u32
    }
}

/// Puts tools before a prompt whose row counts tools but has no part for them.
fn add_tools(blocks: &mut Vec<PromptBlock>, row: &Row) {
    let tools = u64::from(row.shape.tools);
    let (hash, size) = if row.shape.prefix_hashes.is_empty() {
        // The tools take at most half of the prompt. Sizes are only proportions here, so the other
        // blocks are scaled.
        let whole = u64::from(row.asked_input().unwrap_or(0)) * u64::from(TOKEN_BYTES);
        let size = (tools * (u64::from(DEFAULT_TOOL_BYTES) - TOOL_FRAME_BYTES)).min(whole / 2);
        let before: u64 = blocks.iter().map(|block| u64::from(block.size)).sum();
        for block in blocks.iter_mut() {
            block.size = (u64::from(block.size) * (whole - size) / before.max(1)) as u32;
        }
        (unique_hash(row, usize::MAX - 1), size as u32)
    } else {
        // Hashed blocks fill the prompt, so the tools get only their frames and one word. The
        // blocks after them are shared only with prompts that have as many tools.
        if row.shape.block_tokens.is_some() {
            for block in blocks.iter_mut() {
                block.hash = seed::mix(tools, block.hash);
            }
        }
        (seed::mix(tools, 0), 0)
    };
    let block = PromptBlock {
        role: Part::Tools,
        starts_message: true,
        needs_word: true,
        is_reasoning: false,
        medium: None,
        has_cache_mark: false,
        hash,
        size,
    };
    blocks.insert(0, block);
}

/// What the template puts around the messages after the user's first.
fn overhead_of_turns(blocks: &[PromptBlock], template: &Template) -> i64 {
    let steps = template.tool_steps.unwrap_or_default();
    let starts = || blocks.iter().filter(|block| block.starts_message);
    let of_message = |(before, block): (&PromptBlock, &PromptBlock)| match (before.role, block.role)
    {
        (Part::Assistant, Part::ToolResult) => steps.each,
        (Part::Assistant, _) => template.per_turn,
        (Part::ToolResult, Part::ToolResult) => steps.further_result.unwrap_or(0),
        (Part::ToolResult, Part::User) => steps.user_after.unwrap_or(0),
        _ => 0,
    };
    let has_steps = starts().any(|block| block.role == Part::ToolResult);
    starts().zip(starts().skip(1)).map(of_message).sum::<i64>()
        + if has_steps { steps.once } else { 0 }
        + starts().filter(|block| block.is_reasoning).count() as i64
            * template.reasoning.unwrap_or(0)
}
