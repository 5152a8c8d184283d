//! What a server adds to the words that we send, for one model and API, as its own `usage` showed.

use std::collections::{BTreeMap, BTreeSet};

use crate::replay::prompt::media::Medium;
use crate::trace::speculation::AcceptanceProbe;
use crate::trace::{Api, CacheCount, FieldId, GrammarKind, Name, Part, Row};
use crate::wire::outgoing::ServerFields;

/// The most tokens that a sequence may have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    /// The limit on the prompt and the reply together.
    pub context: Option<u32>,
    pub prompt: Option<u32>,
}

impl Limits {
    pub fn or(self, other: Self) -> Self {
        Self {
            context: self.context.or(other.context),
            prompt: self.prompt.or(other.prompt),
        }
    }

    /// The longest prompt that leaves room for `reply`.
    pub fn longest_prompt(self, reply: u32) -> Option<u32> {
        let beside_reply = self.context.map(|context| context.saturating_sub(reply));
        beside_reply.into_iter().chain(self.prompt).min()
    }
}

/// What became of the pre-flight's demand for a set number of tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputLengths {
    /// The API generates nothing.
    None,
    /// A reply that would have been one word had exactly this many tokens.
    Exact(u32),
    /// The reply seemed to have the tokens asked for, but the server gives no count.
    Uncounted,
    EndEarly,
    OverTheCap,
    /// Long replies fail when their length is forced, so no length is forced.
    FailWhenForced,
}

/// The tokens that a server adds for the definitions of tools.
#[derive(Clone, Copy, Debug, Default)]
pub struct ToolOverhead {
    /// The tokens for a prompt that has any tools.
    pub once: i64,
    /// The tokens for each tool.
    pub each: i64,
}

/// What a server adds for a reply that calls a tool, with the result.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ToolSteps {
    /// The tokens for a prompt that has any tool calls.
    pub once: i64,
    /// The tokens for each reply that calls a tool.
    pub each: i64,
    /// The tokens for each further call and result of one reply; `None` if the server takes only
    /// one.
    pub further_result: Option<i64>,
    /// The tokens for a user message after a result; `None` if the server refuses that.
    pub user_after: Option<i64>,
}

/// How one kind of grammar goes to the server, and what it adds to the prompt.
#[derive(Clone, Copy, Debug)]
pub struct GrammarSupport {
    pub kind: GrammarKind,
    pub field: FieldId,
    pub least_tokens: i64,
    pub tokens_per_byte: f64,
}

impl GrammarSupport {
    pub fn tokens_for(self, bytes: u32) -> i64 {
        self.least_tokens
            .max((self.tokens_per_byte * f64::from(bytes)).round() as i64)
    }
}

/// What the server makes of the trace's options.
#[derive(Clone, Debug, Default)]
pub struct OptionSupport {
    pub refused: BTreeSet<FieldId>,
    /// The tokens that each combination of options adds.
    pub overheads: BTreeMap<u64, ToolOverhead>,
    /// A kind of grammar that the server refuses in that field is not among them.
    pub grammars: BTreeMap<(GrammarKind, FieldId), GrammarSupport>,
    pub has_endless_tools: bool,
    /// The tokens for a `cache_control` mark within a message; `None` if the server takes no marks.
    pub cache_mark: Option<i64>,
}

/// What natural prompts showed of the server's speculation.
#[derive(Clone, Debug, Default)]
pub struct Acceptance {
    /// Set if the server speculates, or may do so.
    pub probe: Option<AcceptanceProbe>,
    /// The percentage of its replies that only repeated themselves.
    pub loop_percent: u32,
    /// The trace's chunks cannot have been this server's steps.
    pub doubts_recorded_chunks: bool,
    /// The combinations of options for which it makes no drafts.
    pub options_without_drafts: BTreeSet<u64>,
}

#[derive(Clone, Debug)]
pub struct Template {
    pub model: Name,
    pub api: Api,
    pub fields: ServerFields,
    /// False if the server reports no counts, so nothing below could be measured.
    pub calibrated: bool,
    pub output_lengths: OutputLengths,
    pub cache_count: Option<CacheCount>,
    /// The tokens in one word: one, unless the server's vocabulary splits some of our words.
    pub tokens_per_word: f64,
    /// The tokens around a lone user message or input.
    pub base: i64,
    /// The tokens for a system message. Negative where the message replaces a default one.
    pub system: i64,
    /// False where the template refuses the role or drops its messages. Their text then goes as
    /// the user's.
    pub takes_system: bool,
    pub takes_assistant: bool,
    /// The tokens for each further exchange of assistant and user, or each further input.
    pub per_turn: i64,
    /// `None` if the server refuses tools or leaves them out of the prompt.
    pub tools: Option<ToolOverhead>,
    /// `None` if tool results go as the user's text.
    pub tool_steps: Option<ToolSteps>,
    /// The tokens around reasoning that is sent back; `None` if the server refuses or drops it.
    pub reasoning: Option<i64>,
    pub options: OptionSupport,
    /// `None` in an API that does not continue text.
    pub acceptance: Option<Acceptance>,
    /// The lowest cap on output that the server takes.
    pub least_cap: u32,
    /// The tokens for the schema of a request whose grammar is unknown; `None` if the server
    /// refuses one.
    pub structured: Option<i64>,
    pub takes_n: bool,
    /// For each kind of medium that the server takes, its tokens by `Medium::amount`.
    pub media_tokens: BTreeMap<Part, BTreeMap<u64, i64>>,
    pub limits: Limits,
    /// The adapters, dimensions and encoding of the trace that the server takes.
    pub adapters: BTreeSet<Name>,
    /// Whether the server also took an adapter that cannot exist.
    pub takes_any_adapter: bool,
    pub dimensions: BTreeSet<u32>,
    pub takes_base64: bool,
    /// What the server's tokenize route counts beyond the text; `None` if it has no such route.
    pub tokenize_offset: Option<u32>,
}

impl Template {
    /// Assumes no overhead and that everything is accepted, until probes show otherwise.
    pub fn unmeasured(model: &str, api: Api, fields: ServerFields) -> Self {
        Self {
            model: model.into(),
            api,
            fields,
            calibrated: false,
            output_lengths: OutputLengths::None,
            cache_count: None,
            tokens_per_word: 1.0,
            base: 0,
            system: 0,
            takes_system: true,
            takes_assistant: true,
            per_turn: 0,
            tools: api.has_messages().then(ToolOverhead::default),
            tool_steps: None,
            reasoning: None,
            structured: (api.has_messages()
                || matches!(api, Api::Completions | Api::OllamaGenerate))
            .then_some(0),
            takes_n: matches!(api, Api::Chat | Api::Completions | Api::SglangGenerate),
            media_tokens: BTreeMap::new(),
            options: OptionSupport::default(),
            acceptance: None,

            least_cap: 1,
            limits: Limits::default(),
            adapters: BTreeSet::new(),
            takes_any_adapter: false,
            dimensions: BTreeSet::new(),
            takes_base64: false,
            tokenize_offset: None,
        }
    }

    /// Whether the server reads the row's inputs apart, and not as one prompt.
    pub fn sends_batch(&self, row: &Row) -> bool {
        !self.api.generates()
            || self.api == Api::Completions && row.shape.parts.contains(&Part::Input)
    }

    /// How many prompts the server finds in the row.
    pub fn prompts_in(&self, row: &Row) -> u32 {
        if !self.sends_batch(row) {
            return 1;
        }
        let inputs = row.shape.parts.iter().filter(|part| **part == Part::Input);
        inputs.count().max(1) as u32
    }

    /// A copy of this template for a server that fails when it is forced to go on generating.
    pub fn unforced(&self) -> Self {
        if !self.api.generates() {
            return self.clone();
        }
        let fields = ServerFields {
            ignore_eos: false,
            min_tokens: false,
            ..self.fields
        };
        Self {
            fields,
            output_lengths: OutputLengths::FailWhenForced,
            ..self.clone()
        }
    }

    /// How many words make the first `tokens` tokens of a prompt.
    pub fn words_in(&self, tokens: u32) -> u32 {
        (f64::from(tokens) / self.tokens_per_word).round() as u32
    }

    pub fn tokens_in(&self, words: u32) -> i64 {
        (f64::from(words) * self.tokens_per_word).round() as i64
    }

    pub fn takes(&self, kind: Part) -> bool {
        self.media_tokens.contains_key(&kind) || kind == Part::Audio && self.api.transcribes()
    }

    /// The tokens of a medium, interpolated between the sizes that were probed.
    pub fn tokens_of(&self, medium: Medium) -> i64 {
        let Some(probed) = self.media_tokens.get(&medium.kind()) else {
            return 0;
        };
        let area = medium.amount();
        match (
            probed.range(..=area).next_back(),
            probed.range(area..).next(),
        ) {
            (Some((&small, &low)), Some((&large, &high))) if small < large => {
                low + (high - low) * (area - small) as i64 / (large - small) as i64
            }
            (nearest, other) => nearest.or(other).map_or(0, |(_, tokens)| *tokens),
        }
    }
}
