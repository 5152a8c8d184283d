//! What a request has or lacks, by which a server may treat it differently from others.

use std::fmt::{self, Display, Formatter};

use super::{FieldId, GrammarKind, Part, Row};
use crate::units::count;

/// Lengths are split at every power of two from this one on.
const SHORTEST_SPLIT: u32 = 16;

/// Of two properties that the same requests have, the earlier one is the likelier cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Property {
    Structured,
    Grammar(GrammarKind),
    Tools,
    Media(Part),
    Adapter,
    Reasoning,
    Option(FieldId),
    SeveralChoices,
    Compression,
    Streaming,
    /// At least half of the prompt was in the cache.
    Cached,
    FollowUp,
    PromptOfAtLeast(u32),
    ReplyOfAtLeast(u32),
}

impl Property {
    /// The properties that a request's client has chosen. The others follow from its counts.
    pub fn of(row: &Row) -> Vec<Self> {
        let shape = &row.shape;
        let flags = [
            (shape.structured, Self::Structured),
            (shape.tools > 0, Self::Tools),
            (shape.adapter.is_some(), Self::Adapter),
            (shape.reasoning, Self::Reasoning),
            (shape.n > Some(1), Self::SeveralChoices),
            (!shape.accept_encoding.is_empty(), Self::Compression),
            (shape.stream, Self::Streaming),
            (
                row.has_history() || row.run.session_turn > Some(1),
                Self::FollowUp,
            ),
        ];
        let media = shape.parts.iter().filter(|part| part.is_media());
        let options = (shape.parameters.iter()).filter(|parameter| !parameter.value.is_off());
        let mut properties: Vec<Self> = flags
            .into_iter()
            .filter_map(|(holds, property)| holds.then_some(property))
            .chain(shape.grammar.map(Self::Grammar))
            .chain(media.map(|part| Self::Media(*part)))
            .chain(options.map(|parameter| Self::Option(parameter.field)))
            .collect();
        properties.sort_unstable();
        properties.dedup();
        properties
    }

    pub fn of_counts(input: u32, cached: u32, output: u32) -> impl Iterator<Item = Self> {
        let splits = |tokens: u32| {
            std::iter::successors(Some(SHORTEST_SPLIT), |split| split.checked_mul(2))
                .take_while(move |split| *split <= tokens)
        };
        (is_cached(input, cached).then_some(Self::Cached).into_iter())
            .chain(splits(input).map(Self::PromptOfAtLeast))
            .chain(splits(output).map(Self::ReplyOfAtLeast))
    }

    /// Whether it is a matter of how much work a request is, and not of what kind.
    pub fn is_size(self) -> bool {
        self >= Self::Cached
    }

    /// Requests are of one kind if they differ only in their sizes.
    pub fn kind(properties: &[Self]) -> Vec<Self> {
        Vec::from_iter(properties.iter().copied().filter(|own| !own.is_size()))
    }

    /// The column of a table that shows it.
    pub fn column(self) -> &'static str {
        match self {
            Self::Structured => "structured",
            Self::Grammar(_) => "grammar",
            Self::Tools => "tools",
            Self::Media(_) => "parts",
            Self::Adapter => "adapter",
            Self::Reasoning => "reasoning",
            Self::Option(_) => "parameters",
            Self::SeveralChoices => "n",
            Self::Compression => "accept_encoding",
            Self::Streaming => "stream",
            Self::Cached => "cached_tokens",
            Self::FollowUp => "session_turn",
            Self::PromptOfAtLeast(_) => "input_tokens",
            Self::ReplyOfAtLeast(_) => "output_tokens",
        }
    }
}

pub fn is_cached(input: u32, cached: u32) -> bool {
    cached > 0 && cached >= input.div_ceil(2)
}

/// The words after "requests with" or "requests without".
impl Display for Property {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Structured => write!(out, "structured output"),
            Self::Grammar(GrammarKind::Json) => write!(out, "JSON output"),
            Self::Grammar(GrammarKind::Schema) => write!(out, "a JSON schema"),
            Self::Grammar(GrammarKind::Regex) => write!(out, "a regex"),
            Self::Grammar(GrammarKind::Choice) => write!(out, "a list of choices"),
            Self::Grammar(GrammarKind::Ebnf) => write!(out, "an EBNF grammar"),
            Self::Tools => write!(out, "tools"),
            Self::Media(part) => write!(out, "{part} input"),
            Self::Adapter => write!(out, "an adapter"),
            Self::Reasoning => write!(out, "reasoning"),
            Self::Option(field) => write!(out, "the option {field}"),
            Self::SeveralChoices => write!(out, "several choices"),
            Self::Compression => write!(out, "compression"),
            Self::Streaming => write!(out, "streaming"),
            Self::Cached => write!(out, "a cached prompt"),
            Self::FollowUp => write!(out, "earlier turns"),
            Self::PromptOfAtLeast(tokens) => {
                write!(out, "{} prompt tokens or more", count(*tokens))
            }
            Self::ReplyOfAtLeast(tokens) => write!(out, "{} output tokens or more", count(*tokens)),
        }
    }
}
