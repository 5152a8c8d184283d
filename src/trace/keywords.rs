//! The fixed vocabularies of the table's text columns.

use crate::keyword::keywords;

keywords! {
    #[derive(Default)]
    Api, "API" {
        #[default]
        Chat = "chat",
        Completions = "completions",
        Embeddings = "embeddings",
        Rerank = "rerank",
        Responses = "responses",
        Messages = "messages",
        OllamaChat = "ollama_chat",
        OllamaGenerate = "ollama_generate",
        OllamaEmbed = "ollama_embed",
        TgiGenerate = "tgi_generate",
        SglangGenerate = "sglang_generate",
        TritonGenerate = "triton_generate",
        Transcriptions = "transcriptions",
        Translations = "translations",
    }
}

impl Api {
    /// Whether the reply is generated text, rather than vectors or scores.
    pub fn generates(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Rerank | Self::OllamaEmbed)
    }

    /// Whether the request is a form with a file of speech.
    pub fn transcribes(self) -> bool {
        matches!(self, Self::Transcriptions | Self::Translations)
    }

    /// Whether text goes in and text comes out, so that one such API can stand in for another.
    pub fn continues_text(self) -> bool {
        self.generates() && !self.transcribes()
    }

    /// Whether the prompt is a list of messages that a chat template wraps.
    pub fn has_messages(self) -> bool {
        matches!(
            self,
            Self::Chat | Self::Responses | Self::Messages | Self::OllamaChat
        )
    }
}

keywords! {
    Outcome, "outcome" {
        Ok = "ok",
        Cancelled = "cancelled",
        HttpError = "http_error",
        StreamError = "stream_error",
        Truncated = "truncated",
        Timeout = "timeout",
        ConnectError = "connect_error",
        Skipped = "skipped",
    }
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Ok | Self::Cancelled | Self::Skipped)
    }
}

keywords! {
    CountSource, "source of a count" {
        Usage = "usage",
        Tokenizer = "tokenizer",
        Estimate = "estimate",
    }
}

keywords! {
    /// Why a request was not sent, or was cut short by tailgate itself.
    Reason, "reason" {
        SourceFailed = "source_failed",
        NoTokenCounts = "no_token_counts",
        OverContext = "over_context",
        InFlightCap = "in_flight_cap",
        ClientLimit = "client_limit",
        ErrorStop = "error_stop",
        QueueStop = "queue_stop",
        Interrupted = "interrupted",
        /// The reply went on far past its cap.
        EndlessReply = "endless_reply",
        /// It would have stored state or run a tool on a mirror, or it is not JSON.
        NotMirrored = "not_mirrored",
    }
}

keywords! {
    /// One part of a prompt.
    Part, "part" {
        Tools = "tools",
        System = "system",
        User = "user",
        Assistant = "assistant",
        ToolResult = "tool",
        /// The whole text of a request that has no messages.
        Prompt = "prompt",
        /// One of several independent texts: a batch entry or a document to rank.
        Input = "input",
        Query = "query",
        Image = "image",
        Audio = "audio",
        Video = "video",
        File = "file",
        /// What the assistant thought before the reply that follows, sent back within a loop of
        /// tool calls.
        Reasoning = "reasoning",
        /// An item or a block of a kind that this release does not know.
        Unknown = "unknown",
    }
}

impl Part {
    pub fn is_media(self) -> bool {
        matches!(self, Self::Image | Self::Audio | Self::Video | Self::File)
    }
}

keywords! {
    /// Something that a request asked for, which changes its cost and was not kept.
    RequestOption, "option" {
        Logprobs = "logprobs",
        Priority = "priority",
        BeamSearch = "beam_search",
        PredictedOutput = "predicted_output",
        Truncation = "truncation",
        /// An adapter whose name could not be stored.
        Adapter = "adapter",
        /// Claude Code's billing stamp, which is left out of the prompt's parts and hashes.
        BillingStamp = "billing_stamp",
        /// Any other listed field that cannot be reissued.
        Other = "other",
        /// A field that is on no list, or a value that is none of its field's.
        Unlisted = "unlisted",
        /// Sound whose length could not be read, and is assumed from its size.
        UnknownLength = "unknown_length",
    }
}

keywords! {
    GrammarKind, "grammar" {
        /// Any JSON object.
        Json = "json",
        Schema = "schema",
        Regex = "regex",
        Choice = "choice",
        Ebnf = "ebnf",
    }
}

keywords! {
    /// A compression that a client accepts for the reply.
    Encoding, "encoding" {
        Gzip = "gzip",
        Deflate = "deflate",
        Brotli = "br",
        Zstd = "zstd",
    }
}

keywords! {
    ToolChoice, "tool choice" {
        Auto = "auto",
        None = "none",
        Required = "required",
    }
}

keywords! {
    /// What a probe with natural prompts found out about a server's speculation.
    ProbeFinding, "finding" {
        /// Its chunks hold several tokens, and nothing shows whether they are steps or batches.
        Uncertain = "uncertain",
        /// It accepts more drafts for a prompt that it has answered before.
        Remembers = "remembers",
        /// It makes no drafts for a request with this one's options.
        NoDrafts = "no_drafts",
        /// This request's steps in production were counted from chunks, which the probe
        /// contradicts.
        DoubtfulSteps = "doubtful_steps",
    }
}
