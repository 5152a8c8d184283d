//! What differs between servers that speak the same API, and how each is recognised. A name only
//! says which routes to ask, and what to try first: a gateway may carry any name.

use serde_json::{Value, json};

use crate::keyword::keywords;
use crate::wire::outgoing::ServerFields;

keywords! {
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
    /// Fields that only this server has. If there are none, a version in the answer identifies the
    /// server.
    pub signs: &'static [&'static str],
    pub version: &'static str,
    pub context: Option<&'static str>,
    /// A limit on the prompt alone, under each name that it has had.
    pub max_prompt: &'static [&'static str],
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
    pub const KNOWN_BY_ROUTE: [Self; 3] = [Self::Tgi, Self::Ollama, Self::Sglang];

    /// The routes that tell about this server, the newest first.
    pub fn info_routes(self) -> Vec<InfoRoute> {
        let plain = |path| InfoRoute {
            path,
            signs: &[],
            version: "/version",
            context: None,
            max_prompt: &[],
        };
        let sglang = |path| InfoRoute {
            signs: &["/router_manager", "/max_req_input_len"],
            max_prompt: &["/max_req_input_len"],
            ..plain(path)
        };
        match self {
            Self::Vllm | Self::TensorRtLlm | Self::Sim => vec![plain("/version")],
            Self::Sglang => vec![sglang("/server_info"), sglang("/get_server_info")],
            Self::LlamaCpp => vec![InfoRoute {
                version: "/build_info",
                context: Some("/default_generation_settings/n_ctx"),
                ..plain("/props")
            }],
            Self::Triton => vec![plain("/v2")],
            Self::Tgi => vec![InfoRoute {
                context: Some("/max_total_tokens"),
                max_prompt: &["/max_input_tokens", "/max_input_length"],
                ..plain("/info")
            }],
            Self::Ollama => vec![plain("/api/version")],
            Self::Dynamo | Self::OpenAi | Self::Anthropic | Self::Generic => Vec::new(),
        }
    }

    /// The sets of fields to try, best first. A gateway in front may refuse what the server would
    /// take.
    pub fn field_choices(self, version_path: &'static str) -> Vec<ServerFields> {
        let mut cap_fields = ["max_tokens", "max_completion_tokens"];
        if self == Self::OpenAi {
            cap_fields.reverse();
        }
        let mut choices = Vec::new();
        for include_usage in [true, false] {
            for chat_cap_field in cap_fields {
                for (ignore_eos, min_tokens) in
                    [(true, true), (true, false), (false, true), (false, false)]
                {
                    choices.push(ServerFields {
                        version_path,
                        chat_cap_field,
                        include_usage,
                        ignore_eos,
                        min_tokens,
                    });
                }
            }
        }
        // llama.cpp and the simulator take any field, and need no `min_tokens`.
        choices.retain(|fields| !fields.min_tokens || !matches!(self, Self::LlamaCpp | Self::Sim));
        choices
    }

    /// The route and body that count a text's tokens.
    pub fn tokenize_request(self, model: &str, text: &str) -> Option<(&'static str, Value)> {
        Some(match self {
            Self::Vllm | Self::Sglang | Self::Sim => (
                "/tokenize",
                json!({"model": model, "prompt": text, "add_special_tokens": false}),
            ),
            Self::LlamaCpp => ("/tokenize", json!({"model": model, "content": text})),
            Self::TensorRtLlm => ("/_internal/tokenize", json!({"prompt": text})),
            Self::Tgi => ("/tokenize", json!({"inputs": text})),
            _ => return None,
        })
    }

    /// The path of the server's Prometheus metrics, if it serves them on its main port.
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

    /// SGLang refuses a prompt that reaches its limit.
    pub fn prompt_margin(self) -> u32 {
        (self == Self::Sglang).into()
    }
}
