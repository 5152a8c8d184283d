//! What was lost between production and a row: dropped, estimated, cut, or not reissued. Each stage
//! notes its losses in the rows that they touch, so they survive every format and every cut of a
//! table.

use serde::{Deserialize, Serialize};

use crate::keyword::{Keyword, keywords};

/// What a loss could change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    /// The loss changes nothing: the gap was filled in, or the server does the same work.
    None,
    /// The answer holds for less than all of the traffic, and its headline says for what.
    Scope,
    /// Both sides of a comparison get the same work, but an SLO or a fleet meets less load than
    /// production has.
    Load,
    /// Work of some kind is never sent, so nothing can be said of it.
    Work,
}

macro_rules! losses {
    ($($variant:ident = $word:literal, $harm:ident, $description:literal;)*) => {
        keywords! { Loss, "loss" { $($variant = $word,)* } }

        impl Loss {
            pub fn harm(self) -> Harm {
                match self { $(Self::$variant => Harm::$harm,)* }
            }

            /// A run's manifest lists what it did not reproduce under these words.
            pub fn description(self) -> &'static str {
                match self { $(Self::$variant => $description,)* }
            }
        }
    };
}

losses! {
    // Losses in the source of the trace.
    Dropped = "dropped", Load, "the recorder or the import dropped them, and they have no row";
    Unreadable = "unreadable", Work,
        "they have no row, as they were too large or in a form that cannot be read";
    PassedOver = "passed_over", Scope,
        "files in their folder could not be read, and show no sign of holding requests";
    DoubtfulCounts = "doubtful_counts", Scope,
        "the log leaves open whether their token counts are whole, or count some tokens twice";
    Sample = "sample", Load, "they are only a sample of the traffic, and the rest was not sent";
    EstimatedCounts = "estimated_counts", Load,
        "the trace's token counts are estimates, which miss hidden reasoning";
    CheckedEstimates = "checked_estimates", Scope,
        "the trace's token counts are estimates, which agree with its exact ones";
    TokenizerCounts = "tokenizer_counts", Scope,
        "a tokenizer counted the visible output, which misses hidden reasoning";
    NoCounts = "no_counts", Work,
        "skipped, as the trace has no token counts for them or for requests like them";
    NoPrompt = "no_prompt", Scope,
        "the trace has no prompts and no cached counts, so no prefix is shared";
    NoBody = "no_body", Scope, "the trace does not have their bodies, and so may lack options";
    NoStatus = "no_status", None, "the source has no statuses";
    NoArrival = "no_arrival", None, "the source has no arrival times";
    StatedPrefix = "stated_prefix", Scope, "their shared prefixes are assumed, and were not seen";

    // Losses from filling in what a trace lacks.
    SpreadTime = "spread_time", None,
        "they share their time with others, and were spread over the tick of the clock";
    CoarseTime = "coarse_time", Load, "their clock is too coarse to show the peak";
    FilledLengths = "filled_lengths", None,
        "they have no token counts, and took those of requests like them";
    Refused = "refused", Scope,
        "they were refused in the trace, and count as demand with the lengths of requests like \
         them";
    RefusedUnsent = "refused_unsent", Load,
        "they were refused in the trace, and too few were served to give them lengths";
    AssumedPrefix = "assumed_prefix", Scope,
        "they have no prompts, and share as many tokens as the trace counts as cached";
    AssumedTools = "assumed_tools", None,
        "the size of their tools is unknown, so tools of a usual size are sent";
    ScaledUp = "scaled_up", None, "they are a sample, which was scaled up to all of the traffic";
    Streamed = "streamed", Scope,
        "they were not streamed in the trace, and are now, so that their tokens have times";

    // Losses to a time budget, a context limit or a model of a server.
    Excerpt = "excerpt", Scope, "they are the peak and a typical part of a longer trace";
    CutTail = "cut_tail", None, "their replies were cut, beyond the p95 of their class's lengths";
    CutReply = "cut_reply", Work,
        "their replies were cut, as the budget has no room for the long replies of their class";
    OverContext = "over_context", Work, "they do not fit the server's context or its KV cache";
    Clamped = "clamped", Work, "cut to fit the context";
    OtherModel = "other_model", Work,
        "they are for another model than most are, and one pool of replicas serves one model";
    NotModelled = "not_modelled", Work,
        "they have media, a grammar, an adapter or costly options, whose cost the model lacks";

    // Options of a request that are not reissued.
    Logprobs = "logprobs", Work, "logprobs";
    Priority = "priority", Work, "priority";
    BeamSearch = "beam_search", Work, "beam search";
    PredictedOutput = "predicted_output", Work, "predicted output";
    Truncation = "truncation", Work,
        "truncation of the prompt: it is sent as long as it was served";
    UnnamedAdapter = "unnamed_adapter", Work, "the LoRA adapter: the trace does not have its name";
    RequiredCall = "required_call", Work, "a required tool call, sent as optional";
    ReasoningOptions = "reasoning_options", Work,
        "reasoning options: the same tokens are generated without them";
    Media = "media", Work, "audio, video or files, sent as text";
    ServerState = "server_state", Work, "state held by the server, sent as an unshared prompt";
    BillingStamp = "billing_stamp", Load,
        "Claude Code's billing stamp: a server that keeps it in the prompt caches less than this \
         run shows";
    UnknownItems = "unknown_items", None, "items of an unknown kind, sent as text";
    OtherOption = "other_option", Work, "an option that cannot be reissued";
    UnlistedField = "unlisted_field", Work,
        "a field or a value that tailgate does not know, whose name is not stored";
    SoundLength = "sound_length", Load,
        "the length of a sound: it could not be read, and is assumed from the file's size";

    // Losses that one server causes. Lengths that cannot be forced do no harm here, because the
    // run's own counts show their effect.
    ModelsMerged = "models_merged", Work, "the model: --model sends the traffic of several to one";
    EndsEarly = "ends_early", None,
        "output length: the server cannot be made to generate a set number of tokens";
    OverTheCap = "over_the_cap", None, "output length: the server generates past the cap";
    FailsWhenForced = "fails_when_forced", None,
        "output length: the server fails long replies under ignore_eos, so that is left out";
    Uncalibrated = "uncalibrated", Scope,
        "prompt length: the server reports no token counts to calibrate against";
    SplitWords = "split_words", None,
        "prompt length: right on average only, as the server's vocabulary splits some words";
    FoldedSystem = "folded_system", None,
        "the system message, folded into the user's: the server refuses or drops it";
    FoldedReplies = "folded_replies", None,
        "earlier replies, folded into the user's message: the server refuses or drops them";
    FoldedRoles = "folded_roles", None,
        "roles that the server refuses or drops, folded into the user's message";
    FoldedReasoning = "folded_reasoning", None,
        "earlier reasoning, sent as part of its reply: the server refuses or drops it";
    ResultsAsText = "results_as_text", None, "tool results, sent as user text";
    ToolsAsText = "tools_as_text", Work,
        "tool definitions, sent as text: the server refuses or ignores tools";
    ImagesAsText = "images_as_text", Work, "images, sent as text: the server takes none";
    Structured = "structured", Work, "structured output: the server refuses a schema";
    Choices = "choices", Work, "several choices, sent as one long one: the server refuses `n`";
    Batch = "batch", Work, "a batch of prompts, sent as one";
    Adapter = "adapter", Work, "the LoRA adapter (lora_path): the server refuses it";
    MaybeAdapter = "maybe_adapter", Work,
        "perhaps the LoRA adapter: lora_path is sent, but the server also takes one that cannot \
         exist";
    Base64 = "base64", Work, "encoding_format: the server refuses base64";
    Dimensions = "dimensions", Work, "dimensions: the server refuses them";
    RefusedOption = "refused_option", Work, "an option that the server refuses";
    NoTwin = "no_twin", Work, "an option that the API of --api does not have";
    JsonAsSchema = "json_as_schema", Scope,
        "any JSON, sent as a schema: the server ends a reply where its JSON ends";
    MediaAsText = "media_as_text", Work, "audio or video, sent as text: the server takes none";
    RaisedCap = "raised_cap", None, "output length: the server takes no cap under 16 tokens";
}

impl Loss {
    /// Whether one server causes the loss, so that it ends when a run is replayed on another.
    pub fn is_of_server(self) -> bool {
        self >= Self::ModelsMerged
    }

    /// Whether a request went out in another form than the trace has.
    pub fn is_not_reissued(self) -> bool {
        self >= Self::Logprobs || self == Self::Clamped
    }

    /// Whether the loss marks something filled in that changes the load, so that a release without
    /// that step sends other requests or sends them at other times.
    pub fn changes_the_load(self) -> bool {
        use Loss::*;
        matches!(
            self,
            SpreadTime | CoarseTime | FilledLengths | Refused | AssumedPrefix | AssumedTools
        )
    }
}

/// A set of losses. A file has it as a list of words.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    bytemuck::Pod,
    bytemuck::Zeroable,
)]
#[serde(from = "Vec<Loss>", into = "Vec<Loss>")]
#[repr(transparent)]
pub struct Losses(pub(super) [u64; 2]);

impl Losses {
    pub fn has(self, loss: Loss) -> bool {
        self.0[loss as usize / 64] >> (loss as usize % 64) & 1 == 1
    }

    pub fn add(&mut self, loss: Loss) {
        self.0[loss as usize / 64] |= 1 << (loss as usize % 64);
    }

    pub fn add_if(&mut self, applies: bool, loss: Loss) {
        if applies {
            self.add(loss);
        }
    }

    pub fn change_the_load(self) -> bool {
        self.iter().any(Loss::changes_the_load)
    }

    pub fn and(self, other: Self) -> Self {
        Self([self.0[0] | other.0[0], self.0[1] | other.0[1]])
    }

    pub fn iter(self) -> impl Iterator<Item = Loss> {
        let all = if self == Self::default() {
            &[]
        } else {
            Loss::ALL
        };
        all.iter().copied().filter(move |loss| self.has(*loss))
    }
}

impl FromIterator<Loss> for Losses {
    fn from_iter<I: IntoIterator<Item = Loss>>(all: I) -> Self {
        let mut losses = Self::default();
        all.into_iter().for_each(|loss| losses.add(loss));
        losses
    }
}

impl From<Vec<Loss>> for Losses {
    fn from(list: Vec<Loss>) -> Self {
        list.into_iter().collect()
    }
}

impl From<Losses> for Vec<Loss> {
    fn from(losses: Losses) -> Self {
        losses.iter().collect()
    }
}

/// Requests that have no row. They are counted in a row near them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Missing {
    /// Requests lost regardless of their content: to a full disk, a pause or a damaged line.
    pub dropped_requests: u32,
    /// Requests lost because of their content, such as its size. The remaining rows do not
    /// represent them.
    pub unreadable_requests: u32,
}

impl Missing {
    pub fn add(&mut self, other: Self) {
        self.dropped_requests = self.dropped_requests.saturating_add(other.dropped_requests);
        self.unreadable_requests = self
            .unreadable_requests
            .saturating_add(other.unreadable_requests);
    }

    /// The part of these counts that the row at `index` carries when they are spread evenly over
    /// `rows` rows.
    pub fn part_of_row(self, index: usize, rows: usize) -> Self {
        let part = |all: u32| {
            let up_to = |index: usize| u64::from(all) * index as u64 / rows.max(1) as u64;
            (up_to(index + 1) - up_to(index)) as u32
        };
        Self {
            dropped_requests: part(self.dropped_requests),
            unreadable_requests: part(self.unreadable_requests),
        }
    }
}
