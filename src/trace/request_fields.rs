//! Every field that a request may have, and what becomes of it: it is reissued, it costs nothing,
//! or it is lost. A field that is not listed here is lost too, and its name is not stored.
//!
//! The fields are those of the request types in vLLM, SGLang, TensorRT-LLM and llama.cpp, and of
//! OpenAI's, Anthropic's, Ollama's and TGI's APIs. Tables store the names of reissued fields, so
//! none of those may be removed.

use std::sync::LazyLock;

use foldhash::HashMap;

use super::keywords::Api::{self, *};
use super::keywords::{GrammarKind, RequestOption};
use Treatment::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    /// A number, a flag or a word from a fixed list, which is reissued as it is.
    Value,
    /// Only that it was set is kept.
    Seed,
    /// The language of a recording. Only that it was set is kept.
    Language,
    /// Only the length of each text is kept, and stand-ins are sent.
    Texts,
    /// Only their number is kept.
    TokenIds,
    /// Only their number is kept.
    Biases,
    /// The Responses API's list of further outputs, of which only log-probabilities cost anything.
    Include,
    /// A grammar of this kind. Without a kind, the field says which it is.
    Grammar(Option<GrammarKind>),
    /// It is found and reissued together with the prompt, the tools or the grammar.
    WithPrompt,
    /// Its fields are listed under its name and a dot.
    Object,
    /// Its fields count as the request's own.
    Container,
    /// It costs nothing, or its whole cost shows in other columns.
    Free,
    /// It changes the cost, and is not reissued.
    Lost(RequestOption),
}

pub struct RequestField {
    pub name: &'static str,
    pub treatment: Treatment,
    /// Twins in different APIs have the same meaning.
    pub meaning: &'static str,
    /// The APIs into which it may be translated. In its own API a field goes back as it came.
    pub apis: &'static [Api],
    /// It stays outside the object in which Ollama, TGI, SGLang and Triton take their options.
    pub is_outermost: bool,
}

pub const LOGPROBS: &str = "logprobs";
pub const TOP_LOGPROBS: &str = "top_logprobs";
pub const THINKING: &str = "thinking";

const ALL: &[Api] = &[
    Chat,
    Completions,
    Responses,
    Messages,
    OllamaChat,
    OllamaGenerate,
    TgiGenerate,
    SglangGenerate,
    TritonGenerate,
];
const MOST: &[Api] = &[
    Chat,
    Completions,
    Responses,
    OllamaChat,
    OllamaGenerate,
    SglangGenerate,
    TritonGenerate,
];
const ENGINES: &[Api] = &[Chat, Completions, Responses, SglangGenerate, TritonGenerate];
const OPENAI: &[Api] = &[Chat, Completions, Responses];
const CHAT_AND_COMPLETIONS: &[Api] = &[Chat, Completions];
const OLLAMA: &[Api] = &[OllamaChat, OllamaGenerate];
const WITH_TOOLS: &[Api] = &[Chat, Responses, Messages];

/// The fields, in groups: their treatment, their APIs, and their names. A name may be followed by
/// `=` and the meaning that it shares with its twins, and may start with `/` if it is outermost.
#[rustfmt::skip]
const GROUPS: &[(Treatment, &[Api], &str)] = &[
    // Sampling and penalties.
    (Value, ALL, "temperature top_p top_k"),
    (Value, MOST, "min_p frequency_penalty presence_penalty"),
    (Value, ENGINES, "repetition_penalty"),
    (Value, OLLAMA, "repeat_penalty=repetition_penalty"),
    (Value, CHAT_AND_COMPLETIONS, "typical_p top_a top_p_min top_n_sigma tfs_z repeat_last_n min_keep \
        xtc_probability xtc_threshold dynatemp_range dynatemp_exponent dry_multiplier dry_base \
        dry_allowed_length dry_penalty_last_n mirostat mirostat_tau mirostat_eta adaptive_target \
        adaptive_decay backend_sampling length_penalty early_stopping best_of do_sample watermark \
        watermarking prompt_ignore_length nvext.greed_sampling"),
    (Seed, &[Chat, Completions, Responses, OllamaChat, OllamaGenerate, TgiGenerate, TritonGenerate], "seed"),
    (Seed, &[SglangGenerate], "sampling_seed=seed"),
    (Seed, &[], "random_seed=seed"),

    // Log-probabilities, and other output beside the text.
    (Value, &[Chat, Completions, OllamaChat, OllamaGenerate], "/logprobs"),
    (Value, &[Chat, Responses, OllamaChat, OllamaGenerate], "/top_logprobs"),
    (Value, &[SglangGenerate], "/return_logprob=logprobs /top_logprobs_num=top_logprobs /logprob_start_len \
        /return_text_in_logprobs"),
    (Value, &[TgiGenerate], "top_n_tokens=top_logprobs decoder_input_details"),
    (Include, &[Responses], "include=logprobs"),
    (Value, CHAT_AND_COMPLETIONS, "prompt_logprobs n_probs=top_logprobs post_sampling_probs echo \
        return_tokens return_token_ids return_tokens_as_token_ids return_token_offsets \
        return_prompt_text /return_prompt_token_ids return_progress timings_per_token \
        /return_hidden_states /return_routed_experts return_context_logits detokenize \
        stream_interval stream_options.continuous_usage_stats stream_options.include_obfuscation"),
    (TokenIds, CHAT_AND_COMPLETIONS, "logprob_token_ids allowed_token_ids"),
    (TokenIds, &[SglangGenerate], "/token_ids_logprob=logprob_token_ids"),

    // What ends a reply, or is kept out of it.
    (Texts, &[Chat, Completions, Responses, OllamaChat, OllamaGenerate, TgiGenerate, SglangGenerate,
        TritonGenerate], "stop"),
    (Texts, &[Messages], "stop_sequences=stop"),
    (Texts, CHAT_AND_COMPLETIONS, "bad_words stop_regex dry_sequence_breakers stop_words=stop"),
    (TokenIds, ENGINES, "stop_token_ids"),
    (Biases, ENGINES, "logit_bias"),

    // Scheduling and caching.
    (Value, &[Chat, Completions, Responses, SglangGenerate], "/priority"),
    (Value, OPENAI, "service_tier nvext.agent_hints.priority"),
    (Value, CHAT_AND_COMPLETIONS, "cache_prompt n_cache_reuse speculative.n_min speculative.n_max \
        speculative.p_min"),
    (Value, &[Messages], "speed cache_control.type cache_control.ttl"),
    (Value, OLLAMA, "num_ctx num_batch num_gpu num_thread main_gpu low_vram numa use_mmap use_mlock \
        f16_kv penalize_newline"),
    
    (WithPrompt, &[Chat, Messages], "cache_marks.ttl"),

    // Reasoning.
    (Value, &[Chat], "reasoning_effort reasoning_budget reasoning.max_tokens reasoning.enabled \
        reasoning.exclude reasoning_format include_reasoning separate_reasoning stream_reasoning \
        verbosity reasoning /require_reasoning /max_thinking_tokens"),
    (Value, &[Responses], "reasoning.effort=reasoning_effort reasoning.summary \
        reasoning.generate_summary reasoning.context reasoning.mode text.verbosity=verbosity"),
    (Value, &[Messages], "output_config.effort=reasoning_effort thinking.type=thinking \
        thinking.budget_tokens=thinking_token_budget thinking.display"),
    (Value, &[Chat, Responses], "chat_template_kwargs.enable_thinking=thinking \
        chat_template_kwargs.thinking=thinking chat_template_kwargs.thinking_budget \
        chat_template_kwargs.reasoning_effort=reasoning_effort chat_template_kwargs.clear_thinking \
        chat_template_kwargs.preserve_thinking"),
    (Value, &[], "thinking enable_thinking=thinking thinking.effort=reasoning_effort thinking.keep \
        nvext.max_thinking_tokens=thinking_token_budget"),
    (Value, OPENAI, "thinking_token_budget"),
    (Value, OLLAMA, "/think=thinking"),

    // Tools.
    (WithPrompt, WITH_TOOLS, "tool_choice tools.strict"),
    (Value, &[Chat, Responses], "parallel_tool_calls"),
    (Value, &[Messages], "tool_choice.disable_parallel_tool_use=parallel_tool_calls"),

    // Grammars.
    (Grammar(None), CHAT_AND_COMPLETIONS, "response_format"),
    (Grammar(None), &[Responses], "text.format"),
    (Grammar(None), &[Messages], "output_config.format output_format"),
    (Grammar(None), OLLAMA, "/format"),
    (Grammar(Some(GrammarKind::Json)), OPENAI, "structured_outputs.json_object"),
    (Grammar(Some(GrammarKind::Schema)), OPENAI, "structured_outputs.json"),
    (Grammar(Some(GrammarKind::Regex)), OPENAI, "structured_outputs.regex"),
    (Grammar(Some(GrammarKind::Choice)), OPENAI, "structured_outputs.choice"),
    (Grammar(Some(GrammarKind::Ebnf)), OPENAI, "structured_outputs.grammar"),
    (Grammar(Some(GrammarKind::Schema)), CHAT_AND_COMPLETIONS, "guided_json nvext.guided_json"),
    (Grammar(Some(GrammarKind::Regex)), CHAT_AND_COMPLETIONS, "guided_regex nvext.guided_regex"),
    (Grammar(Some(GrammarKind::Choice)), CHAT_AND_COMPLETIONS, "guided_choice nvext.guided_choice"),
    (Grammar(Some(GrammarKind::Ebnf)), CHAT_AND_COMPLETIONS, "guided_grammar nvext.guided_grammar grammar"),
    (Grammar(Some(GrammarKind::Schema)), &[Chat, Completions, SglangGenerate], "json_schema"),
    (Grammar(Some(GrammarKind::Regex)), &[Chat, Completions, SglangGenerate], "regex"),
    (Grammar(Some(GrammarKind::Ebnf)), &[Chat, Completions, SglangGenerate], "ebnf"),
    (WithPrompt, ALL, "grammar.strict grammar.choices"),
    (Value, OPENAI, "structured_outputs.disable_any_whitespace \
        structured_outputs.disable_additional_properties guided_decoding_backend"),

    // Embeddings, ranking and transcription.
    (Value, &[], "top_n return_documents input_type embed_dtype use_activation normalize \
        timestamp_granularities[] stream_include_usage stream_continuous_usage_stats \
        chunking_strategy chunking_strategy[type] chunking_strategy[threshold] \
        chunking_strategy[prefix_padding_ms] chunking_strategy[silence_duration_ms]"),
    (Language, &[], "language to_language"),

    // The preprocessing of media.
    (Value, &[Chat], "mm_processor_kwargs.min_pixels mm_processor_kwargs.max_pixels \
        mm_processor_kwargs.fps media_io_kwargs.video.num_frames media_io_kwargs.video.fps \
        max_dynamic_patch min_dynamic_patch"),

    (Container, &[], "options parameters sampling_params extra_body"),
    (Object, &[], "text stream_options output_config structured_outputs chat_template_kwargs nvext \
        nvext.agent_hints cache_control mm_processor_kwargs media_io_kwargs media_io_kwargs.video"),

    // These are read into other columns.
    (Free, &[], "model messages prompt input inputs text_input input_ids system instructions query \
        documents texts images image_data file tools functions function_call stream n max_tokens \
        max_completion_tokens max_output_tokens max_new_tokens n_predict num_predict \
        stream_options.include_usage encoding_format dimensions lora_path cache_salt extra_key \
        nvext.cache_salt previous_response_id conversation context"),
    // A replay sets the lengths itself.
    (Free, &[], "ignore_eos min_tokens min_new_tokens nvext.ignore_eos max_tool_calls max_time \
        t_max_predict_ms t_max_prompt_ms output_config.task_budget"),
    // Their whole effect is on the prompt's length, which is reproduced.
    (Free, &[], "add_generation_prompt add_special_tokens continue_final_message chat_template \
        template raw suffix instruction instruct truncate truncation truncation_side n_keep \
        num_keep context_management compaction hotwords keywords keywords[] languages[] task \
        nvext.use_raw_prompt"),
    // They only change how the same tokens are worded.
    (Free, &[], "skip_special_tokens spaces_between_special_tokens include_stop_str_in_output \
        no_stop_trim details return_full_text exclude_input_in_output response_fields \
        return_cached_tokens_details return_spec_tokens_details return_meta_info usage \
        nvext.annotations nvext.extra_fields endianness verbose diagnostics"),
    // They name the request, its user or its session, or say what is stored and billed.
    (Free, &[], "user metadata client_metadata store safety_identifier prompt_cache_key \
        prompt_cache_retention prompt_cache_options request_id rid id session_id session_params \
        conversation_id conversation_params agent_hierarchy routing_key custom_labels \
        nvext.agent_context keep_alive betas anthropic_version anthropic_beta inference_geo \
        user_profile_id workspace_id billing_policy access_programs storage_routing tags"),
    // Gateways and client libraries take these for themselves, and their logs have them.
    (Free, &[], "api_base api_key api_version base_url timeout request_timeout stream_timeout \
        max_retries num_retries headers extra_headers extra_query default_headers cache caching \
        no-log drop_params fallbacks custom_llm_provider allowed_openai_params secret_fields \
        proxy_server_request provider_specific_header litellm_metadata litellm_session_id \
        litellm_trace_id litellm_call_id litellm_logging_obj model_info mock_response json_mode \
        provider models route transforms model_name model_id streaming _type \
        ls_structured_output_format maxRetries maxTokens maxOutputTokens mode toolChoice \
        toolConfig inferenceConfig inputText contents"),

    (Lost(RequestOption::BeamSearch), &[], "use_beam_search beam_width"),
    (Lost(RequestOption::PredictedOutput), &[], "prediction"),
    (Lost(RequestOption::Truncation), &[], "truncate_prompt_tokens"),
    // llama.cpp, TGI, Triton and TensorRT-LLM name adapters in ways that a replay does not.
    (Lost(RequestOption::Adapter), &[], "lora adapter_id lora_name lora_request"),
    (Lost(RequestOption::Other), &[], "audio web_search_options moderation mcp_servers container \
        background prompt_embeds input_embeds embed_overrides prompt_token_ids audio_data \
        video_data custom_logit_processor logits_processors custom_params vllm_xargs \
        kv_transfer_params ec_transfer_params disaggregated_params repetition_detection samplers \
        id_slot grammar_lazy grammar_triggers preserved_tokens structural_tag \
        structured_outputs.structural_tag structured_outputs.whitespace_pattern \
        guided_whitespace_pattern use_audio_in_video images_config video_config \
        known_speaker_names[] known_speaker_references[] include[]"),
    // A reply with sound also has `audio`.
    (Free, &[], "modalities"),
];

static FIELDS: LazyLock<Vec<RequestField>> = LazyLock::new(|| {
    let mut fields = Vec::new();
    for &(treatment, apis, names) in GROUPS {
        for entry in names.split_whitespace() {
            let name_and_meaning = entry.trim_start_matches('/');
            let (name, meaning) = name_and_meaning
                .split_once('=')
                .unwrap_or((name_and_meaning, name_and_meaning));
            fields.push(RequestField {
                name,
                treatment,
                meaning,
                apis,
                is_outermost: entry.starts_with('/'),
            });
        }
    }
    fields
});

static BY_NAME: LazyLock<HashMap<&str, FieldId>> =
    LazyLock::new(|| FieldId::all().map(|field| (field.name, field)).collect());

/// A field of the list. The number differs between releases, so files have the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FieldId(pub(super) u16);

impl FieldId {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..FIELDS.len() as u16).map(Self)
    }

    pub fn named(name: &str) -> Option<Self> {
        BY_NAME.get(name).copied()
    }

    /// For a name that the code itself spells.
    pub fn known(name: &str) -> Self {
        Self::named(name).expect("the field is listed")
    }

    /// This field if `api` has it, or else its twin there.
    pub fn twin_in(self, api: Api) -> Option<Self> {
        let is_twin = |other: &Self| other.meaning == self.meaning && other.apis.contains(&api);
        [self].into_iter().chain(Self::all()).find(is_twin)
    }
}

impl std::ops::Deref for FieldId {
    type Target = RequestField;

    fn deref(&self) -> &RequestField {
        &FIELDS[usize::from(self.0)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_field_is_listed_twice() {
        for field in FieldId::all() {
            assert_eq!(FieldId::named(field.name), Some(field), "{}", field.name);
        }
    }
}
