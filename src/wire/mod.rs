//! The inference APIs, without any I/O. Each API's file turns a request into its shape, a reply
//! into events, and a shape back into a request. The recorder and the replayer read replies with
//! this code.

#[cfg(test)]
mod agent_tests;
mod api;
pub mod digest;
pub mod estimate;
#[cfg(test)]
mod habit_tests;
pub mod json;
pub mod mirroring;
pub mod options;
pub mod outgoing;
pub mod reply;
mod request;
#[cfg(any(test, fuzzing))]
pub mod robustness;
#[cfg(test)]
mod tests;
mod usage;
pub mod usage_injection;
pub mod words;

pub use api::transcriptions::parse_form;
pub use reply::progress::{Keep, Observed};
pub use reply::reader::{Ending, ReplyHead, ReplyReader};
pub use request::{PromptPart, Request};

use crate::trace::Api;

/// The header in which a client names its workload class.
pub const CLASS_HEADER: &str = "x-tailgate-class";

/// The API that a POST to `path` speaks, whatever prefix a gateway puts before it. TGI and SGLang
/// share `/generate`; the body tells them apart.
pub fn api_of(path: &str) -> Option<Api> {
    let mut segments = path.trim_end_matches('/').rsplit('/');
    Some(
        match (segments.next()?, segments.next().unwrap_or_default()) {
            ("completions", "chat") => Api::Chat,
            ("completions", _) => Api::Completions,
            ("embeddings" | "embed", "api") => Api::OllamaEmbed,
            ("embeddings", _) => Api::Embeddings,
            ("rerank" | "reranking", _) => Api::Rerank,
            ("responses", _) => Api::Responses,
            ("transcriptions", "audio") => Api::Transcriptions,
            ("translations", "audio") => Api::Translations,
            ("messages", "v1") => Api::Messages,
            ("chat", "api") => Api::OllamaChat,
            ("generate", "api") => Api::OllamaGenerate,
            ("generate" | "generate_stream", _) if path.contains("/v2/models/") => {
                Api::TritonGenerate
            }
            ("generate" | "generate_stream", _) => Api::TgiGenerate,
            _ => return None,
        },
    )
}

/// Whether a WebSocket on `path` is one that requests for inference go through.
pub fn may_carry_inference(path: &str) -> bool {
    api_of(path).is_some() || path.trim_end_matches('/').ends_with("/realtime")
}

/// An error body in OpenAI's form, which every client library can show.
pub fn error_body(kind: &str, message: &str) -> String {
    serde_json::json!({"error": {"message": message, "type": kind, "param": null, "code": kind}})
        .to_string()
}
