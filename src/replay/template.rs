//! What a server adds to the words that we send, for one model and API, as its own `usage` showed.

use std::collections::BTreeMap;

use super::Dialect;
use super::image::Image;
use crate::trace::{Api, Name};
use crate::wire::outgoing::ServerFields;

#[derive(Clone, Debug)]
pub struct Template {
    pub model: Name,
    pub api: Api,
    pub fields: ServerFields,
    /// False if the server reports no counts, so nothing below could be measured.
    pub calibrated: bool,
    pub forces_length: bool,
    /// One, unless the server's vocabulary splits some of our words.
    pub tokens_per_word: f64,
    /// Around a lone user message or input.
    pub base: i64,
    /// For a system message. Negative where it replaces a default one.
    pub system: i64,
    /// For each further exchange of assistant and user, or each further input.
    pub per_turn: i64,
    /// Once and for each tool; `None` if the server refuses tools or leaves them out of the prompt.
    pub tools: Option<(i64, i64)>,
    /// `None` if the server refuses a schema.
    pub structured: Option<i64>,
    pub takes_n: bool,
    /// By an image's area in pixels; empty if the server takes no images.
    pub image_tokens: BTreeMap<u64, i64>,
    pub context: Option<u32>,
    /// What the server's tokenize route counts beyond the text; `None` if it has no such route.
    pub tokenize_offset: Option<u32>,
}

impl Template {
    /// Assumes no overhead and that everything is accepted, until probes show otherwise.
    pub fn unmeasured(model: &str, api: Api, dialect: Dialect) -> Self {
        Self {
            model: model.into(),
            api,
            fields: dialect.field_choices()[0],
            calibrated: false,
            forces_length: true,
            tokens_per_word: 1.0,
            base: 0,
            system: 0,
            per_turn: 0,
            tools: api.has_messages().then_some((0, 0)),
            structured: (api.has_messages() || matches!(api, Api::Completions | Api::OllamaGenerate))
                .then_some(0),
            takes_n: matches!(api, Api::Chat | Api::Completions | Api::SglangGenerate),
            image_tokens: BTreeMap::new(),
            context: None,
            tokenize_offset: None,
        }
    }

    /// How many words make the first `tokens` tokens of a prompt.
    pub fn words_in(&self, tokens: u32) -> u32 {
        (f64::from(tokens) / self.tokens_per_word).round() as u32
    }

    /// Interpolated between the sizes that were probed.
    pub fn tokens_of(&self, image: Image) -> i64 {
        let area = image.area();
        match (self.image_tokens.range(..=area).next_back(), self.image_tokens.range(area..).next()) {
            (Some((&small, &low)), Some((&large, &high))) if small < large => {
                low + (high - low) * (area - small) as i64 / (large - small) as i64
            }
            (nearest, other) => nearest.or(other).map_or(0, |(_, tokens)| *tokens),
        }
    }
}
