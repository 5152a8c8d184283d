//! What each server, and NVIDIA's DCGM exporter, calls each signal.

use crate::trace::Signal::{self, *};
use crate::trace::{Engine, Setting};

/// The names of each signal. Only the first name that a page has counts, since some versions of
/// vLLM give both an old and a new one.
pub const NAMES: [(Signal, &[&str]); 18] = [
    (
        Running,
        &[
            "vllm:num_requests_running",
            "sglang:num_running_reqs",
            "trtllm_num_requests_running",
            "llamacpp:requests_processing",
            "tgi_batch_current_size",
            DYNAMO_IN_FLIGHT,
        ],
    ),
    (
        Waiting,
        &[
            "vllm:num_requests_waiting",
            "sglang:num_queue_reqs",
            "trtllm_num_requests_waiting",
            "llamacpp:requests_deferred",
            "tgi_queue_size",
            "nv_inference_pending_request_count",
            "dynamo_frontend_queued_requests",
        ],
    ),
    (
        KvCacheUse,
        &[
            "vllm:kv_cache_usage_perc",
            "vllm:gpu_cache_usage_perc",
            "sglang:token_usage",
            "trtllm_kv_cache_utilization",
        ],
    ),
    (GpuUse, &[GPU_PERCENT]),
    (GpuMemoryMib, &["DCGM_FI_DEV_FB_USED"]),
    (GpuPowerWatts, &["DCGM_FI_DEV_POWER_USAGE"]),
    (
        Requests,
        &[
            "vllm:request_success_total",
            "sglang:num_requests_total",
            "trtllm_request_success_total",
            "tgi_request_success",
            TRITON_REQUESTS,
            "dynamo_frontend_requests_total",
        ],
    ),
    (
        PromptTokens,
        &[
            "vllm:prompt_tokens_total",
            "sglang:prompt_tokens_total",
            "trtllm_prompt_tokens_total",
            "llamacpp:prompt_tokens_total",
            "tgi_request_input_length_sum",
        ],
    ),
    (
        OutputTokens,
        &[
            VLLM_OUTPUT_TOKENS,
            "sglang:generation_tokens_total",
            "trtllm_generation_tokens_total",
            "llamacpp:tokens_predicted_total",
            "tgi_request_generated_tokens_sum",
            "dynamo_frontend_output_tokens_total",
        ],
    ),
    (
        PrefixHits,
        &[
            "vllm:prefix_cache_hits_total",
            "vllm:gpu_prefix_cache_hits_total",
            "sglang:cached_tokens_total",
            "trtllm_kv_cache_reused_blocks_total",
        ],
    ),
    (PrefixMisses, &["trtllm_kv_cache_missed_blocks_total"]),
    (
        PrefixQueries,
        &[
            "vllm:prefix_cache_queries_total",
            "vllm:gpu_prefix_cache_queries_total",
            "sglang:prompt_tokens_total",
        ],
    ),
    (
        Preemptions,
        &[
            "vllm:num_preemptions_total",
            "sglang:num_retracted_requests_total",
        ],
    ),
    (
        QueueSeconds,
        &[
            "vllm:request_queue_time_seconds_sum",
            "sglang:queue_time_seconds_sum",
            "trtllm_request_queue_time_seconds_sum",
            "tgi_request_queue_duration_sum",
            TRITON_QUEUE_MICROS,
        ],
    ),
    (
        PrefillSeconds,
        &[
            "vllm:request_prefill_time_seconds_sum",
            "llamacpp:prompt_seconds_total",
        ],
    ),
    (
        DraftTokens,
        &[
            "vllm:spec_decode_num_draft_tokens_total",
            "llamacpp:spec_decode_num_draft_tokens_total",
            "trtllm_spec_decode_num_draft_tokens_total",
            "trtllm_spec_decode_drafted_tokens_total",
        ],
    ),
    (
        AcceptedTokens,
        &[
            "vllm:spec_decode_num_accepted_tokens_total",
            "llamacpp:spec_decode_num_accepted_tokens_total",
            "trtllm_spec_decode_num_accepted_tokens_total",
            "trtllm_spec_decode_accepted_tokens_total",
        ],
    ),
    (VerifySteps, &["sglang:spec_verify_calls_total"]),
];

/// Settings that are the value of a metric or, with a second name, of one of its labels.
pub const SETTINGS: [(Setting, &str, Option<&str>); 11] = [
    // With sliding windows or Mamba layers, the blocks hold fewer tokens than their size says.
    (
        Setting::KvTokens,
        "vllm:cache_config_info",
        Some("kv_cache_size_tokens"),
    ),
    (
        Setting::KvBlocks,
        "vllm:cache_config_info",
        Some("num_gpu_blocks"),
    ),
    (
        Setting::BlockTokens,
        "vllm:cache_config_info",
        Some("block_size"),
    ),
    (
        Setting::PrefixCaching,
        "vllm:cache_config_info",
        Some("enable_prefix_caching"),
    ),
    (
        Setting::KvBlocks,
        "dynamo_frontend_model_total_kv_blocks",
        None,
    ),
    (
        Setting::BlockTokens,
        "dynamo_frontend_model_kv_cache_block_size",
        None,
    ),
    (
        Setting::MaxRunning,
        "dynamo_frontend_model_max_num_seqs",
        None,
    ),
    (
        Setting::BatchTokens,
        "dynamo_frontend_model_max_num_batched_tokens",
        None,
    ),
    (Setting::MaxRunning, "tailgate_sim_slots", None),
    (Setting::BatchTokens, "tailgate_sim_batch_tokens", None),
    (Setting::KvTokens, "tailgate_sim_cache_tokens", None),
];

/// A name that gives each of these engines away.
pub const ENGINES: [(&str, Engine); 3] = [
    ("llamacpp:prompt_tokens_total", Engine::LlamaCpp),
    ("sglang:prompt_tokens_total", Engine::Sglang),
    ("tgi_request_input_length_sum", Engine::Tgi),
];

/// Only vLLM's page has this, and that page counts every draft. Other servers count none in some
/// versions.
pub const VLLM_OUTPUT_TOKENS: &str = "vllm:generation_tokens_total";

/// Labels that tell apart the processes which one model is split over. Each process repeats the
/// figures of all.
pub const RANK_LABELS: [&str; 4] = ["tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank"];

/// Labels that tell apart data-parallel ranks, each of which has a batch and a cache of its own.
pub const DATA_PARALLEL_LABELS: [&str; 2] = ["dp_rank", "engine"];

/// SGLang gives a figure for each priority, and their total with this label.
pub const ALL_PRIORITIES: (&str, &str) = ("priority", "");

/// Triton raises this counter for each model of an ensemble that a request passes through.
pub const TRITON_REQUESTS: &str = "nv_inference_request_success";

/// Dynamo's gauge of open requests, which includes the waiting ones.
pub const DYNAMO_IN_FLIGHT: &str = "dynamo_frontend_inflight_requests";
const GPU_PERCENT: &str = "DCGM_FI_DEV_GPU_UTIL";
const TRITON_QUEUE_MICROS: &str = "nv_inference_queue_duration_us";

/// What turns a name's values into its signal's unit.
pub fn scale(name: &str) -> f64 {
    match name {
        GPU_PERCENT => 0.01,
        TRITON_QUEUE_MICROS => 1e-6,
        _ => 1.0,
    }
}
