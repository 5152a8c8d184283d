//! Lays a row's prompt out as the messages to send, before any length is chosen.
//!
//! Many chat templates refuse roles that do not alternate, so the layout is always an optional
//! system message, then user and assistant in turn, ending with the user. Tool results may take the
//! user's turn. Parts that break that order join the user's message.

use super::image::Image;
use crate::replay::preflight::template::Template;
use crate::seed;
use crate::trace::{Api, Part, Row, prefix};

/// About the bytes of a tool's definition that are not its description.
const TOOL_FRAME_BYTES: u64 = 100;
/// The bytes of a tool's definition where the trace does not say, and about those of a token.
const USUAL_TOOL_BYTES: u32 = 400;
const TOKEN_BYTES: u32 = 4;
/// The share of a prompt, in bytes of text, that stands in for a medium which cannot be sent.
const MEDIUM_AS_TEXT_BYTES: u32 = 2048;

/// A block of a prompt, or a whole part of one that has no hashes.
#[derive(Clone, Copy, Debug)]
pub struct PromptBlock {
    pub role: Part,
    pub starts_message: bool,
    /// Whether it is the first text of its message, and so must have at least a word.
    pub needs_word: bool,
    /// It is in the assistant's message, and goes as its reasoning.
    pub is_reasoning: bool,
    pub image: Option<Image>,
    /// Equal in two rows exactly if their prompts are equal up to its end.
    pub hash: u64,
    /// Its share of the prompt, as `prefix::Block::size`.
    pub size: u32,
}

pub struct Layout {
    pub blocks: Vec<PromptBlock>,
    /// The tokens that the server will count beyond our words.
    pub overhead: i64,
    /// How often the server reads the first message: a rerank query goes with every document.
    pub query_repeats: u32,
}

impl Layout {
    pub fn of(row: &Row, template: &Template) -> Self {
        let own = |index: usize| seed::mix(seed::mix(row.id, row.copy.into()), index as u64);
        let batched = template.sends_batch(row);
        // The inputs of a batch are read apart, so one chain over them says nothing about a cache.
        let mut hashed = if batched && row.shape.block_tokens.is_none() {
            Vec::new()
        } else {
            prefix::blocks(row)
        };
        let whole_part = |part, size| prefix::Block {
            hash: own(part),
            part,
            size,
        };
        let parts: &[Part] = if row.shape.block_tokens.is_some() && !hashed.is_empty()
            || row.shape.parts.is_empty()
        {
            &[Part::User]
        } else {
            &row.shape.parts
        };
        if hashed.is_empty() {
            hashed.extend(parts.iter().enumerate().map(|(index, part)| {
                whole_part(
                    index,
                    if part.is_media() {
                        0
                    } else {
                        row.shape.part_bytes.get(index).copied().unwrap_or(0).max(1)
                    },
                )
            }));
        } else if row.shape.block_tokens.is_some() {
            let unhashed =
                row.asked_input().unwrap_or(0) - hashed.iter().map(|block| block.size).sum::<u32>();
            hashed.extend((unhashed > 0).then(|| whole_part(0, unhashed)));
        }

        let last_user = parts
            .iter()
            .rposition(|part| !matches!(part, Part::Assistant | Part::Reasoning))
            .unwrap_or(0);
        let mut blocks = Vec::<PromptBlock>::with_capacity(hashed.len() + 1);
        let steps = template.tool_steps;
        let mut images_seen = 0;
        let mut has_text = false;
        let mut previous_part = None;
        for block in hashed {
            let part = parts[block.part];
            let previous = blocks.last().map(|block| block.role);
            let new_part = previous_part.replace(block.part) != Some(block.part);
            let role = match (part, previous) {
                (_, Some(role)) if !new_part => role,
                _ if batched => Part::Input,
                _ if !template.api.has_messages() => Part::Prompt,
                (Part::Tools, None) if template.tools.is_some() => Part::Tools,
                (Part::Tools | Part::System, None | Some(Part::Tools | Part::System))
                    if template.takes_system =>
                {
                    Part::System
                }
                (
                    Part::Assistant | Part::Reasoning,
                    Some(Part::User | Part::Assistant | Part::ToolResult),
                ) if block.part < last_user && template.takes_assistant => Part::Assistant,
                (Part::ToolResult, Some(Part::Assistant | Part::ToolResult)) if steps.is_some() => {
                    Part::ToolResult
                }
                // As the user's, a reminder would make the template drop the reasoning before it.
                (Part::System | Part::Unknown, Some(Part::ToolResult)) => Part::ToolResult,
                (_, Some(Part::ToolResult))
                    if steps.is_some_and(|steps| steps.user_after.is_none()) =>
                {
                    Part::ToolResult
                }
                _ => Part::User,
            };
            let bytes = row.shape.part_bytes.get(block.part).copied().unwrap_or(0);
            let is_image = part == Part::Image
                && !template.image_tokens.is_empty()
                && role != Part::ToolResult;
            let image = is_image.then(|| {
                let side = |sides: &[u32]| sides.get(images_seen).copied().unwrap_or(0);
                let image = Image::new(
                    side(&row.shape.image_widths),
                    side(&row.shape.image_heights),
                    bytes,
                );
                images_seen += 1;
                image
            });
            let size = match role {
                _ if part.is_media() && image.is_none() => MEDIUM_AS_TEXT_BYTES,
                // The frame of each definition is part of the overhead already.
                Part::Tools => {
                    let described = u64::from(bytes)
                        .saturating_sub(u64::from(row.shape.tools) * TOOL_FRAME_BYTES);
                    (u64::from(block.size) * described / u64::from(bytes.max(1))) as u32
                }
                _ => block.size,
            };
            let is_further_result = part == Part::ToolResult
                && role == part
                && steps.is_some_and(|steps| steps.further_result.is_some());
            let starts_message =
                previous != Some(role) || new_part && (batched || is_further_result);
            // Reasoning opens its message, and the text after it needs a word of its own.
            let after_reasoning = blocks.last().is_some_and(|block| block.is_reasoning);
            let is_reasoning = part == Part::Reasoning
                && role == Part::Assistant
                && (starts_message || after_reasoning);
            has_text &= is_reasoning || !after_reasoning;
            has_text &= !starts_message;
            let needs_word = image.is_none() && !std::mem::replace(&mut has_text, true);
            blocks.push(PromptBlock {
                role,
                starts_message,
                needs_word,
                is_reasoning,
                image,
                hash: block.hash,
                size,
            });
        }
        // Templates drop the reasoning before the last user message, so there it goes as text.
        let last_user_block = blocks
            .iter()
            .rposition(|block| block.role == Part::User)
            .unwrap_or(0);
        let first_with_reasoning = template.reasoning.map_or(blocks.len(), |_| last_user_block);
        blocks[..first_with_reasoning]
            .iter_mut()
            .for_each(|block| block.is_reasoning = false);
        let closing_role = match blocks.last() {
            Some(PromptBlock {
                role: Part::Tools | Part::System,
                ..
            }) => Some(true),
            Some(PromptBlock { image: Some(_), .. }) => Some(false),
            _ => None,
        };
        // A prompt ends in the user's text, which also takes up any rounding.
        blocks.extend(closing_role.map(|starts_message| PromptBlock {
            role: Part::User,
            starts_message,
            needs_word: true,
            is_reasoning: false,
            image: None,
            hash: own(usize::MAX),
            size: 1,
        }));
        if row.shape.tools > 0
            && template.tools.is_some()
            && blocks[0].role != Part::Tools
            && !batched
        {
            add_tools(&mut blocks, row, own(usize::MAX - 1));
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
        let tools = template.tools.map_or(0, |(once, each)| {
            messages(Part::Tools) * (once + each * i64::from(row.shape.tools))
        });
        let overhead = template.base
            + messages(Part::System) * template.system
            + further_inputs * template.per_turn
            + overhead_of_turns(&blocks, template)
            + tools
            + template
                .structured
                .filter(|_| row.shape.structured)
                .unwrap_or(0)
            + blocks
                .iter()
                .filter_map(|block| Some(template.tokens_of(block.image?)))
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
        let size = |place: usize| u64::from(self.blocks[place].size);
        let mut tokens = vec![0; self.blocks.len()];
        let mut tokens_left = u64::from(self.budget(input));
        let mut bytes_left: u64 = (0..tokens.len()).map(size).sum();
        // What the longest cannot take passes to the shorter. A rerank's query goes first, since it
        // is read with every document.
        let is_query = |place| place == 0 && template.api == Api::Rerank;
        let mut order: Vec<usize> = (0..tokens.len()).collect();
        order.sort_by_key(|place| (!is_query(*place), std::cmp::Reverse(size(*place))));
        let around = template.base.max(template.per_turn).max(0) as u64;
        let mut most = limit.map_or(u64::MAX, |limit| u64::from(limit).saturating_sub(around));
        for (done, place) in order.into_iter().enumerate() {
            let others = (tokens.len() - done - 1) as u64;
            let share = (tokens_left * size(place)).div_ceil(bytes_left.max(1));
            let own = share
                .min(most)
                .min(tokens_left.saturating_sub(others))
                .max(1);
            tokens[place] = own as u32;
            tokens_left = tokens_left.saturating_sub(own);
            bytes_left -= size(place);
            if is_query(place) {
                most = most.saturating_sub(own);
            }
        }
        Some(tokens)
    }

    /// The tokens left for words in a prompt of `input` tokens; at least one for each message.
    pub fn budget(&self, input: u32) -> u32 {
        let least = self.blocks.iter().filter(|block| block.needs_word).count() as i64;
        let budget = (i64::from(input) - self.overhead).max(least) as u64;
        // Of a rerank's tokens, the repeats of its query are not ours to send.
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

/// Puts tools before a prompt whose parts have none, though its row does. `own_hash` is one that no
/// other row has.
fn add_tools(blocks: &mut Vec<PromptBlock>, row: &Row, own_hash: u64) {
    let tools = u64::from(row.shape.tools);
    let (hash, size) = if row.shape.prefix_hashes.is_empty() {
        // They take at most half of the prompt. Sizes are only proportions here, so the other
        // blocks are scaled.
        let whole = u64::from(row.asked_input().unwrap_or(0)) * u64::from(TOKEN_BYTES);
        let size = (tools * (u64::from(USUAL_TOOL_BYTES) - TOOL_FRAME_BYTES)).min(whole / 2);
        let before: u64 = blocks.iter().map(|block| u64::from(block.size)).sum();
        for block in blocks.iter_mut() {
            block.size = (u64::from(block.size) * (whole - size) / before.max(1)) as u32;
        }
        (own_hash, size as u32)
    } else {
        // Hashed blocks fill the prompt, so these tools have their frames and a word. What follows
        // them is shared only with prompts that have as many.
        if row.shape.block_tokens.is_some() {
            blocks
                .iter_mut()
                .for_each(|block| block.hash = seed::mix(tools, block.hash));
        }
        (seed::mix(tools, 0), 0)
    };
    let block = PromptBlock {
        role: Part::Tools,
        starts_message: true,
        needs_word: true,
        is_reasoning: false,
        image: None,
        hash,
        size,
    };
    blocks.insert(0, block);
}

/// What the template puts around the messages after the user's first.
fn overhead_of_turns(blocks: &[PromptBlock], template: &Template) -> i64 {
    let steps = template.tool_steps.unwrap_or_default();
    let starts = || blocks.iter().filter(|block| block.starts_message);
    let of_message = |(before, own): (&PromptBlock, &PromptBlock)| match (before.role, own.role) {
        (Part::Assistant, Part::ToolResult) => steps.each,
        (Part::Assistant, _) => template.per_turn,
        (Part::ToolResult, Part::ToolResult) => steps.further_result.unwrap_or(0),
        (Part::ToolResult, Part::User) => steps.user_after.unwrap_or(0),
        _ => 0,
    };
    let has_steps = starts().any(|block| block.role == Part::ToolResult);
    starts().zip(starts().skip(1)).map(of_message).sum::<i64>()
        + i64::from(has_steps) * steps.once
        + starts().filter(|block| block.is_reasoning).count() as i64
            * template.reasoning.unwrap_or(0)
}
