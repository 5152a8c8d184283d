//! What a reply itself says about speculative decoding.

use crate::wire::json::Json;

/// Each server counts in its own way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drafts {
    /// The server made no draft for this reply.
    None,
    AcceptedTokens(u32),
    StepsAfterTheFirst(u32),
    TokensPerStep(f64),
}

impl Drafts {
    pub fn of(event: &Json) -> Option<Self> {
        let mut drafts = None;
        for (name, value) in event.fields() {
            let found = match name {
                // llama.cpp
                "timings" if value["draft_n"].count() > Some(0) => {
                    value["draft_n_accepted"].count().map(Self::AcceptedTokens)
                }
                "timings" => value["predicted_n"].count().map(|_| Self::None),
                // vLLM
                "metrics" => value["speculative_decoding"]["num_accepted_draft_tokens"]
                    .count()
                    .map(Self::AcceptedTokens),
                // SGLang
                "sglext" => Self::of_sglang(&value["spec_tokens_details"]),
                "meta_info" => Self::of_sglang(value),
                // TensorRT-LLM gives a figure of 1 also where it does not speculate.
                "choices" => match value
                    .items()
                    .first()
                    .map(|choice| &choice["avg_decoded_tokens_per_iter"])
                {
                    Some(Json::Number(tokens)) if *tokens > 1.0 => {
                        Some(Self::TokensPerStep(*tokens))
                    }
                    _ => None,
                },
                _ => None,
            };
            drafts = found.or(drafts);
        }
        drafts
    }

    fn of_sglang(details: &Json) -> Option<Self> {
        let steps = details["spec_verify_ct"].count()?;
        (steps > 0).then_some(Self::StepsAfterTheFirst(steps))
    }

    /// The steps that gave a reply of so many tokens.
    pub fn steps_for(self, tokens: u32) -> u32 {
        let steps = match self {
            Self::None => tokens,
            Self::AcceptedTokens(accepted) => tokens.saturating_sub(accepted),
            Self::StepsAfterTheFirst(steps) => steps + 1,
            Self::TokensPerStep(per_step) => (f64::from(tokens) / per_step).round() as u32,
        };
        steps.min(tokens).max(1)
    }
}
