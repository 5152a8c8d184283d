//! How a request's demand fits one server: its context, and what it refuses.

use crate::dispatch::{Cancel, Demand};
use crate::replay::preflight::template::{OutputLengths, Template};
use crate::trace::{Api, Part, RequestOption, Row, ToolChoice};

/// A request that will be cancelled asks for this much more than it will read, so that the server is
/// still generating when the client leaves.
const CANCEL_HEADROOM: u32 = 32;
/// The cap of a request that is cancelled by time, where the trace has none.
const UNREAD_TOKENS: u32 = 1024;

impl Demand {
    /// The prompt and the reply of each of the row's sequences. The inputs of a batch can be evened out, as
    /// a recording knows only their sum in tokens.
    pub fn sequence_tokens(&self, row: &Row, template: &Template) -> (u32, u32) {
        (self.input.div_ceil(template.prompts_in(row)), self.output.div_ceil(row.sequences()))
    }

    /// The longest that each of the row's prompts may be on this server.
    pub fn prompt_limit(&self, row: &Row, template: &Template) -> Option<u32> {
        let (_, reply) = self.sequence_tokens(row, template);
        template.limits.longest_prompt(reply.max(row.shape.api.generates().into()))
    }

    pub fn overflows(&self, row: &Row, template: &Template) -> bool {
        let (prompt, _) = self.sequence_tokens(row, template);
        self.prompt_limit(row, template).is_some_and(|limit| prompt > limit)
    }

    /// Shortens the prompt first, and the reply only where it would take over half of the context.
    pub fn clamp(&mut self, row: &Row, template: &Template) {
        let (prompt, reply) = self.sequence_tokens(row, template);
        let prompt = prompt.min(template.limits.prompt.unwrap_or(u32::MAX));
        let context = template.limits.context.unwrap_or(u32::MAX);
        let kept_reply = reply.min((context / 2).max(context.saturating_sub(prompt)));
        let kept_prompt =
            prompt.min(context.saturating_sub(kept_reply.max(row.shape.api.generates().into()))).max(1);
        self.input = self.input.min(kept_prompt.saturating_mul(template.prompts_in(row)));
        self.output = self.output.min(kept_reply.saturating_mul(row.sequences()));
        if let Some(Cancel::AfterTokens(tokens)) = &mut self.cancel {
            *tokens = self.output;
        }
        self.clamped = true;
    }

    /// The cap for each of `sequences` sequences.
    pub fn max_tokens(&self, row: &Row, sequences: u32, template: &Template) -> u32 {
        let exact = self.output.div_ceil(sequences).max(1);
        let wanted = match self.cancel {
            None => return exact,
            Some(Cancel::AfterTokens(_)) => exact + CANCEL_HEADROOM,
            Some(Cancel::After(_)) => row.shape.max_tokens.unwrap_or(UNREAD_TOKENS),
        };
        let (prompt, _) = self.sequence_tokens(row, template);
        wanted
            .min(template.limits.context.map_or(u32::MAX, |context| context.saturating_sub(prompt)))
            .max(exact)
    }

    /// Each way in which this request will differ from the recorded one.
    pub fn not_reproduced(
        &self,
        row: &Row,
        template: &Template,
    ) -> impl Iterator<Item = &'static str> + use<> {
        let has = |part| row.shape.parts.contains(&part);
        let sends_tools = row.shape.tools > 0 && template.tools.is_some();
        let asks = |option| row.shape.options.contains(&option);
        let sends_adapter = row.shape.adapter.as_ref().is_some_and(|name| template.adapters.contains(name));
        let not_reproduced = [
            (self.clamped, "cut to fit the context"),
            (
                template.output_lengths == OutputLengths::EndEarly,
                "output length: the server cannot be made to generate a set number of tokens",
            ),
            (
                template.output_lengths == OutputLengths::OverTheCap,
                "output length: the server generates past the cap",
            ),
            (
                template.output_lengths == OutputLengths::FailWhenForced,
                "output length: the server fails long replies under ignore_eos, so that is left out",
            ),
            (
                has(Part::System) && !template.takes_system,
                "the system message, folded into the user's: the server refuses or drops it",
            ),
            (
                has(Part::Assistant) && !template.takes_assistant,
                "earlier replies, folded into the user's message: the server refuses or drops them",
            ),
            (
                row.shape.adapter.is_some() && !sends_adapter,
                "the LoRA adapter (lora_path): the server refuses it",
            ),
            (
                sends_adapter && template.takes_any_adapter,
                "perhaps the LoRA adapter: lora_path is sent, but the server also takes one that cannot exist",
            ),
            (asks(RequestOption::Adapter), "the LoRA adapter: the trace does not have its name"),
            (row.shape.base64 && !template.takes_base64, "encoding_format: the server refuses base64"),
            (
                row.shape.dimensions.is_some_and(|dimensions| !template.dimensions.contains(&dimensions)),
                "dimensions: the server refuses them",
            ),
            (asks(RequestOption::Logprobs), "logprobs"),
            (asks(RequestOption::Priority), "priority"),
            (asks(RequestOption::BeamSearch), "beam search"),
            (asks(RequestOption::PredictedOutput), "predicted output"),
            (
                asks(RequestOption::Truncation),
                "truncation of the prompt: it is sent as long as it was served",
            ),
            (!template.calibrated, "prompt length: the server reports no token counts to calibrate against"),
            (
                template.tokens_per_word != 1.0,
                "prompt length: right on average only, as the server's vocabulary splits some words",
            ),
            (
                row.shape.tools > 0 && !sends_tools,
                "tool definitions, sent as text: the server refuses or ignores tools",
            ),
            (
                sends_tools && row.shape.tool_choice == Some(ToolChoice::Required),
                "a required tool call, sent as optional",
            ),
            (
                has(Part::ToolResult) && (template.tool_steps.is_none() || !has(Part::Assistant)),
                "tool results, sent as user text",
            ),
            (
                has(Part::Reasoning) && template.reasoning.is_none(),
                "earlier reasoning, sent as part of its reply: the server refuses or drops it",
            ),
            (has(Part::Unknown), "items of an unknown kind, sent as text"),
            (
                asks(RequestOption::BillingStamp),
                "Claude Code's billing stamp: a server that keeps it in the prompt caches less than this run shows",
            ),
            (
                has(Part::Image) && template.image_tokens.is_empty(),
                "images, sent as text: the server takes none",
            ),
            (has(Part::Audio) || has(Part::Video) || has(Part::File), "audio, video or files, sent as text"),
            (
                row.shape.structured && template.structured.is_none(),
                "structured output: the server refuses a schema",
            ),
            (
                row.shape.n > Some(1) && !template.takes_n,
                "several choices, sent as one long one: the server refuses `n`",
            ),
            (
                has(Part::Input) && row.shape.api.generates() && template.api != Api::Completions,
                "a batch of prompts, sent as one",
            ),
            (row.shape.reasoning, "reasoning options: the same tokens are generated without them"),
            (row.shape.server_state, "state held by the server, sent as an unshared prompt"),
        ];
        not_reproduced.into_iter().filter(|(applies, _)| *applies).map(|(_, what)| what)
    }
}
