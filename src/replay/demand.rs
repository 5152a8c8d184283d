//! What to ask of the server for one row of a trace, or why to ask nothing.

use serde::{Deserialize, Serialize};

use super::exchange::Cancel;
use super::template::Template;
use crate::trace::{Api, Outcome, Part, Reason, Row, ToolChoice, words};
use crate::units::from_micros;

/// A request that will be cancelled asks for this much more than it will read, so that the server is
/// still generating when the client leaves.
const CANCEL_HEADROOM: u32 = 32;
/// The cap of a request that is cancelled by time, where the trace has none.
const UNREAD_TOKENS: u32 = 1024;

words! {
    /// What to do with a request that the server's context cannot hold.
    Overflow, "choice" {
        Stop = "stop",
        Skip = "skip",
        Clamp = "clamp",
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Demand {
    pub input: u32,
    /// Of all sequences together.
    pub output: u32,
    pub cancel: Option<Cancel>,
    pub clamped: bool,
}

impl Demand {
    pub fn of(row: &Row) -> Result<Self, Reason> {
        // In a run the planned counts stand for the workload, whatever became of the request.
        let planned = row.planned_input_tokens.is_some();
        if !planned
            && (row.outcome == Some(Outcome::Skipped) || row.failed() && row.output_tokens.unwrap_or(0) == 0)
        {
            return Err(Reason::SourceFailed);
        }
        let input = row.asked_input().ok_or(Reason::NoTokenCounts)?.max(1);
        let cancelled = row.outcome == Some(Outcome::Cancelled) && row.reason.is_none();
        let (output, cancel) = match row.asked_output() {
            output if cancelled && (output.unwrap_or(0) == 0 || !row.stream) => {
                (0, Some(Cancel::After(from_micros(row.e2e_us.unwrap_or(0)))))
            }
            _ if !row.api.generates() => (0, None),
            None => return Err(Reason::NoTokenCounts),
            // No server takes a cap of zero.
            Some(output) => (output.max(1), cancelled.then_some(Cancel::AfterTokens(output))),
        };
        Ok(Self { input, output, cancel, clamped: false })
    }

    /// The tokens that the longest of the row's sequences holds in the end: prompt and reply.
    pub fn sequence_tokens(&self, row: &Row) -> (u32, u32) {
        let inputs = || {
            row.parts
                .iter()
                .zip(&row.part_bytes)
                .filter(|(part, _)| **part == Part::Input)
                .map(|(_, bytes)| u64::from(*bytes))
        };
        let prompt = match (inputs().max(), inputs().sum::<u64>()) {
            (Some(longest), total @ 1..) => (u64::from(self.input) * longest / total) as u32,
            _ => self.input,
        };
        (prompt, self.output.div_ceil(row.sequences()))
    }

    pub fn overflows(&self, row: &Row, context: u32) -> bool {
        let (prompt, reply) = self.sequence_tokens(row);
        prompt + reply.max(row.api.generates().into()) > context
    }

    /// Shortens the prompt first, and the reply only where it would take over half of the context.
    pub fn clamp(&mut self, row: &Row, context: u32) {
        let (prompt, reply) = self.sequence_tokens(row);
        let kept_reply = reply.min((context / 2).max(context.saturating_sub(prompt)));
        let kept_prompt = prompt.min(context.saturating_sub(kept_reply.max(1))).max(1);
        self.input = (u64::from(self.input) * u64::from(kept_prompt) / u64::from(prompt.max(1))) as u32;
        self.output = self.output.min(kept_reply.saturating_mul(row.sequences()));
        if let Some(Cancel::AfterTokens(tokens)) = &mut self.cancel {
            *tokens = self.output;
        }
        self.clamped = true;
    }

    /// The cap for each of `sequences` sequences.
    pub fn max_tokens(&self, row: &Row, sequences: u32, context: Option<u32>) -> u32 {
        let exact = self.output.div_ceil(sequences).max(1);
        let wanted = match self.cancel {
            None => return exact,
            Some(Cancel::AfterTokens(_)) => exact + CANCEL_HEADROOM,
            Some(Cancel::After(_)) => row.max_tokens.unwrap_or(UNREAD_TOKENS),
        };
        wanted
            .min(context.map_or(u32::MAX, |context| context.saturating_sub(self.sequence_tokens(row).0)))
            .max(exact)
    }

    /// Each way in which this request will differ from the recorded one.
    pub fn departures(&self, row: &Row, template: &Template) -> impl Iterator<Item = &'static str> + use<> {
        let has = |part| row.parts.contains(&part);
        let sends_tools = row.tools > 0 && template.tools.is_some();
        let departures = [
            (self.clamped, "cut to fit the context"),
            (
                !template.forces_length,
                "output length: the server cannot be made to generate a set number of tokens",
            ),
            (!template.calibrated, "prompt length: the server reports no token counts to calibrate against"),
            (
                template.tokens_per_word != 1.0,
                "prompt length: right on average only, as the server's vocabulary splits some words",
            ),
            (
                row.tools > 0 && !sends_tools,
                "tool definitions, sent as text: the server refuses or ignores tools",
            ),
            (
                sends_tools && row.tool_choice == Some(ToolChoice::Required),
                "a required tool call, sent as optional",
            ),
            (has(Part::ToolResult), "tool results, sent as user text"),
            (
                has(Part::Image) && template.image_tokens.is_empty(),
                "images, sent as text: the server takes none",
            ),
            (has(Part::Audio) || has(Part::Video) || has(Part::File), "audio, video or files, sent as text"),
            (
                row.structured && template.structured.is_none(),
                "structured output: the server refuses a schema",
            ),
            (
                row.n > Some(1) && !template.takes_n,
                "several choices, sent as one long one: the server refuses `n`",
            ),
            (
                has(Part::Input) && row.api.generates() && template.api != Api::Completions,
                "a batch of prompts, sent as one",
            ),
            (row.reasoning, "reasoning options: the same tokens are generated without them"),
            (row.server_state, "state held by the server, sent as an unshared prompt"),
        ];
        departures.into_iter().filter(|(applies, _)| *applies).map(|(_, what)| what)
    }
}
