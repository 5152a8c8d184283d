//! What differs between servers that speak the same API, and how each is recognised.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::trace::words;
use crate::wire::outgoing::ServerFields;

words! {
    Dialect, "dialect" {
        Vllm = "vllm",
        Sglang = "sglang",
        LlamaCpp = "llama.cpp",
        TensorRtLlm = "tensorrt-llm",
        Triton = "triton",
        Dynamo = "dynamo",
        Tgi = "tgi",
        Ollama = "ollama",
        OpenAi = "openai",
        Anthropic = "anthropic",
        Sim = "sim",
        /// Any other server with OpenAI's API, or a gateway that hides what is behind it.
        Generic = "generic",
    }
}

/// A route that tells about the server, and JSON pointers into its answer.
pub struct InfoRoute {
    pub path: &'static str,
    pub version: &'static str,
    pub context: Option<&'static str>,
}

impl Dialect {
    /// Recognises a server by the first entry of its `/v1/models`.
    pub fn of_model_entry(entry: &Value) -> Option<Self> {
        Some(match entry["owned_by"].as_str() {
            Some("vllm") => Self::Vllm,
            Some("sglang") => Self::Sglang,
            Some("llamacpp") => Self::LlamaCpp,
            Some("tensorrt_llm") => Self::TensorRtLlm,
            Some("Triton Inference Server") => Self::Triton,
            Some("nvidia") => Self::Dynamo,
            Some("openai" | "openai-internal" | "system") => Self::OpenAi,
            Some("tailgate-sim") => Self::Sim,
            None if entry["type"] == "model" => Self::Anthropic,
            _ => return None,
        })
    }

    /// The servers that only a route of their own gives away.
    pub const KNOWN_BY_ROUTE: [Self; 2] = [Self::Tgi, Self::Ollama];

    pub fn info_route(self) -> Option<InfoRoute> {
        let (path, version, context) = match self {
            Self::Vllm | Self::TensorRtLlm | Self::Sim => ("/version", "/version", None),
            Self::Sglang => ("/server_info", "/version", None),
            Self::LlamaCpp => ("/props", "/build_info", Some("/default_generation_settings/n_ctx")),
            Self::Triton => ("/v2", "/version", None),
            Self::Tgi => ("/info", "/version", Some("/max_total_tokens")),
            Self::Ollama => ("/api/version", "/version", None),
            Self::Dynamo | Self::OpenAi | Self::Anthropic | Self::Generic => return None,
        };
        Some(InfoRoute { path, version, context })
    }

    /// The sets of fields to try, best first. A gateway in front may refuse what the server would take.
    pub fn field_choices(self) -> Vec<ServerFields> {
        let best = ServerFields {
            chat_cap_field: if self == Self::OpenAi { "max_completion_tokens" } else { "max_tokens" },
            include_usage: true,
            ignore_eos: !matches!(self, Self::Tgi | Self::Ollama | Self::OpenAi | Self::Anthropic),
            min_tokens: matches!(
                self,
                Self::Vllm | Self::Sglang | Self::TensorRtLlm | Self::Triton | Self::Dynamo
            ),
        };
        let standard = ServerFields { ignore_eos: false, min_tokens: false, ..best };
        let other_cap = if self == Self::OpenAi { "max_tokens" } else { "max_completion_tokens" };
        let mut choices = vec![
            best,
            ServerFields { min_tokens: false, ..best },
            standard,
            ServerFields { chat_cap_field: other_cap, ..standard },
            ServerFields { include_usage: false, min_tokens: false, ..best },
            ServerFields { include_usage: false, ..standard },
        ];
        choices.dedup();
        choices
    }

    /// The route and body that count a text's tokens.
    pub fn tokenize_request(self, model: &str, text: &str) -> Option<(&'static str, Value)> {
        Some(match self {
            Self::Vllm | Self::Sglang | Self::Sim => {
                ("/tokenize", json!({"model": model, "prompt": text, "add_special_tokens": false}))
            }
            Self::LlamaCpp => ("/tokenize", json!({"model": model, "content": text})),
            Self::TensorRtLlm => ("/_internal/tokenize", json!({"prompt": text})),
            Self::Tgi => ("/tokenize", json!({"inputs": text})),
            _ => return None,
        })
    }

    /// Where it serves Prometheus metrics on its own port, if it can.
    pub fn metrics_path(self) -> Option<&'static str> {
        match self {
            Self::Ollama | Self::OpenAi | Self::Anthropic => None,
            Self::TensorRtLlm => Some("/prometheus/metrics"),
            _ => Some("/metrics"),
        }
    }

    /// llama.cpp stops one token before its context is full.
    pub fn context_margin(self) -> u32 {
        (self == Self::LlamaCpp).into()
    }
}
