//! How a request's demand fits one server: its context, and what it refuses.

use super::media::Medium;
use super::options::SentOptions;
use crate::dispatch::{Cancel, Demand};
use crate::replay::preflight::template::{OutputLengths, Template};
use crate::trace::Part::{Audio, Video};
use crate::trace::{Api, Loss, Losses, Part, Row};

/// A request that will be cancelled asks for this much more than it will read, so that the server
/// is still generating when the client leaves.
const CANCEL_HEADROOM: u32 = 32;
/// The cap of a request that is cancelled by time, where the trace has none.
const UNREAD_TOKENS: u32 = 1024;

impl Demand {
    /// The prompt and the reply of each of the row's sequences. The inputs of a batch can be evened
    /// out, as a recording knows only their sum in tokens.
    pub fn sequence_tokens(&self, row: &Row, template: &Template) -> (u32, u32) {
        (
            self.input.div_ceil(template.prompts_in(row)),
            self.output.div_ceil(row.sequences()),
        )
    }

    /// The longest that each of the row's prompts may be on this server.
    pub fn prompt_limit(&self, row: &Row, template: &Template) -> Option<u32> {
        let (_, reply) = self.sequence_tokens(row, template);
        template
            .limits
            .longest_prompt(reply.max(row.shape.api.generates().into()))
    }

    pub fn overflows(&self, row: &Row, template: &Template) -> bool {
        // A server cuts a long sound into pieces that fit.
        if template.api.transcribes() {
            return false;
        }
        let (prompt, _) = self.sequence_tokens(row, template);
        self.prompt_limit(row, template)
            .is_some_and(|limit| prompt > limit)
    }

    /// Shortens the prompt first, and the reply only where it would take over half of the context.
    pub fn clamp(&mut self, row: &Row, template: &Template) {
        let (prompt, reply) = self.sequence_tokens(row, template);
        let prompt = prompt.min(template.limits.prompt.unwrap_or(u32::MAX));
        let context = template.limits.context.unwrap_or(u32::MAX);
        let kept_reply = reply.min((context / 2).max(context.saturating_sub(prompt)));
        let kept_prompt = prompt
            .min(context.saturating_sub(kept_reply.max(row.shape.api.generates().into())))
            .max(1);
        self.input = self
            .input
            .min(kept_prompt.saturating_mul(template.prompts_in(row)));
        self.output = self.output.min(kept_reply.saturating_mul(row.sequences()));
        if let Some(Cancel::AfterTokens(tokens)) = &mut self.cancel {
            *tokens = self.output;
        }
        self.losses.add(Loss::Clamped);
    }

    /// The cap for each of `sequences` sequences.
    pub fn max_tokens(&self, row: &Row, sequences: u32, template: &Template) -> u32 {
        let exact = self.output.div_ceil(sequences).max(template.least_cap);
        let wanted = match self.cancel {
            None => return exact,
            Some(Cancel::AfterTokens(_)) => exact + CANCEL_HEADROOM,
            Some(Cancel::After(_)) => row.shape.max_tokens.unwrap_or(UNREAD_TOKENS),
        };
        let (prompt, _) = self.sequence_tokens(row, template);
        wanted
            .min(
                template
                    .limits
                    .context
                    .map_or(u32::MAX, |context| context.saturating_sub(prompt)),
            )
            .max(exact)
    }
}

/// Lists each way in which the request that this server gets differs from the recorded one.
pub fn losses_on(template: &Template, row: &Row) -> Losses {
    let shape = &row.shape;
    let has = |part| shape.parts.contains(&part);
    let sends_adapter = shape
        .adapter
        .as_ref()
        .is_some_and(|name| template.adapters.contains(name));
    let refuses_dimensions = shape
        .dimensions
        .is_some_and(|size| !template.dimensions.contains(&size));
    let takes_results = template.tool_steps.is_some() && has(Part::Assistant);
    let is_batch = shape
        .parts
        .iter()
        .filter(|part| **part == Part::Input)
        .count()
        > 1;
    let mut losses = SentOptions::of(row, template).losses;
    match template.output_lengths {
        OutputLengths::EndEarly => losses.add(Loss::EndsEarly),
        OutputLengths::OverTheCap => losses.add(Loss::OverTheCap),
        OutputLengths::FailWhenForced => losses.add(Loss::FailsWhenForced),
        OutputLengths::None | OutputLengths::Exact(_) | OutputLengths::Uncounted => {}
    }
    losses.add_if(
        has(Part::System) && !template.takes_system,
        Loss::FoldedSystem,
    );
    losses.add_if(
        has(Part::Assistant) && !template.takes_assistant,
        Loss::FoldedReplies,
    );
    losses.add_if(shape.adapter.is_some() && !sends_adapter, Loss::Adapter);
    losses.add_if(
        sends_adapter && template.takes_any_adapter,
        Loss::MaybeAdapter,
    );
    losses.add_if(shape.base64 && !template.takes_base64, Loss::Base64);
    losses.add_if(refuses_dimensions, Loss::Dimensions);
    losses.add_if(!template.calibrated, Loss::Uncalibrated);
    losses.add_if(template.tokens_per_word != 1.0, Loss::SplitWords);
    losses.add_if(
        shape.tools > 0 && template.tools.is_none(),
        Loss::ToolsAsText,
    );
    losses.add_if(has(Part::ToolResult) && !takes_results, Loss::ResultsAsText);
    losses.add_if(
        has(Part::Reasoning) && template.reasoning.is_none(),
        Loss::FoldedReasoning,
    );
    for kind in Medium::unpadded(row).map(Medium::kind) {
        let loss = if matches!(kind, Audio | Video) {
            Loss::MediaAsText
        } else {
            Loss::ImagesAsText
        };
        losses.add_if(!template.takes(kind), loss);
    }
    losses.add_if(
        template.least_cap > 1 && row.asked_output() < Some(template.least_cap),
        Loss::RaisedCap,
    );
    losses.add_if(shape.n > Some(1) && !template.takes_n, Loss::Choices);
    losses.add_if(
        is_batch && shape.api.generates() && template.api != Api::Completions,
        Loss::Batch,
    );
    losses
}
