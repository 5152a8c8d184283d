//! The attributes of a span that tell of a request, under the current names for generative AI, the
//! older ones, OpenInference's and vLLM's.

use std::sync::LazyLock;

use foldhash::HashMap;

use crate::import::field::Field;

macro_rules! attributes {
    ($($variant:ident: $($name:literal),+;)*) => {
        #[derive(Clone, Copy)]
        pub enum Attribute { $($variant,)* }

        /// The names of each attribute, in order of preference.
        const NAMES: &[&[&str]] = &[$(&[$($name),+],)*];
    };
}

attributes! {
    Operation: "gen_ai.operation.name", "llm.request.type";
    Kind: "openinference.span.kind";
    Tool: "gen_ai.tool.name";
    Id: "gen_ai.response.id", "gen_ai.request.id";
    Model: "gen_ai.request.model", "gen_ai.response.model", "llm.model_name", "embedding.model_name";
    // Monocle has the model here in a request's span, and other things in other spans.
    Entity: "entity.2.name";
    Provider: "gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system";
    Service: "service.name";
    Session: "gen_ai.conversation.id", "session.id";
    Input: "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt", "prompt_tokens";
    Output: "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion",
        "completion_tokens";
    Total: "gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total";
    Cached: "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.cached_tokens", "gen_ai.usage.input_tokens.cached",
        "llm.token_count.prompt_details.cache_read";
    Written: "gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.cache_write.input_tokens", "llm.token_count.prompt_details.cache_write";
    Reasoning: "gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens",
        "llm.token_count.completion_details.reasoning";
    Stream: "gen_ai.request.stream", "llm.is_streaming", "gen_ai.is_streaming";
    MaxTokens: "gen_ai.request.max_tokens";
    Temperature: "gen_ai.request.temperature";
    TopP: "gen_ai.request.top_p";
    TopK: "gen_ai.request.top_k", "llm.top_k";
    FrequencyPenalty: "gen_ai.request.frequency_penalty", "llm.frequency_penalty";
    PresencePenalty: "gen_ai.request.presence_penalty", "llm.presence_penalty";
    Seed: "gen_ai.request.seed";
    Stop: "gen_ai.request.stop_sequences";
    Parameters: "llm.invocation_parameters", "embedding.invocation_parameters";
    FinishReason: "gen_ai.response.finish_reasons", "llm.finish_reason";
    Ttft: "gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token";
    ServerE2e: "gen_ai.latency.e2e";
    Error: "error.type";
    HttpStatus: "http.response.status_code";
    Messages: "gen_ai.input.messages", "gen_ai.prompt";
    Replies: "gen_ai.output.messages", "gen_ai.completion";
    Body: "input.value";
    System: "gen_ai.system_instructions";
    Tools: "gen_ai.tool.definitions";
    Address: "server.address", "gen_ai.openai.api_base";
    Port: "server.port";
    Instance: "k8s.pod.name", "host.name", "service.instance.id";
}

/// For each name, its attribute's position in `NAMES` and its own position among that one's names.
static POSITIONS: LazyLock<HashMap<&str, (usize, usize)>> = LazyLock::new(|| {
    let mut positions = HashMap::default();
    for (attribute, names) in NAMES.iter().enumerate() {
        positions.extend(
            names
                .iter()
                .enumerate()
                .map(|(rank, name)| (*name, (attribute, rank))),
        );
    }
    positions
});

/// A span may have hundreds of attributes, so all are found in one pass.
pub struct Attributes<'a> {
    pub all: Field<'a>,
    found: [Option<(usize, &'a crate::wire::json::Json<'a>)>; NAMES.len()],
    /// Whether some name has a number in it, as `gen_ai.prompt.0.role` has.
    pub has_lists: bool,
}

impl<'a> Attributes<'a> {
    pub fn of(all: Field<'a>) -> Self {
        let mut found = [None; NAMES.len()];
        let mut has_lists = false;
        for (name, value) in all.fields() {
            match POSITIONS.get(name) {
                Some(&(attribute, rank)) => {
                    let slot: &mut Option<(usize, _)> = &mut found[attribute];
                    if value.is_set() && slot.is_none_or(|(best, _)| rank < best) {
                        *slot = Some((rank, value.json()));
                    }
                }
                None => has_lists = has_lists || name.contains(".0."),
            }
        }
        Self {
            all,
            found,
            has_lists,
        }
    }

    pub fn get(&self, attribute: Attribute) -> Field<'a> {
        let (rank, value) =
            self.found[attribute as usize].unwrap_or((0, &crate::wire::json::Json::Null));
        self.all.named(NAMES[attribute as usize][rank], value)
    }

    pub fn has(&self, attribute: Attribute) -> bool {
        self.found[attribute as usize].is_some()
    }
}
