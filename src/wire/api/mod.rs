//! One file for each API. It reads a request and a reply, and writes a request.

pub mod chat;
pub mod content;
pub mod generate;
pub mod messages;
pub mod ollama;
pub mod pooling;
pub mod responses;

use serde_json::{Map, Value};

use super::json::Json;
use super::outgoing::Outgoing;
use super::request::Request;
use crate::trace::Api;

impl<'a> Request<'a> {
    /// `None` if the body has no prompt that this API would accept.
    pub fn read(api: Api, path: &'a str, body: &'a Json) -> Option<Self> {
        let mut request = Self::common(api, body);
        match api {
            Api::Chat | Api::Completions => chat::read_request(body, &mut request),
            Api::Responses => responses::read_request(body, &mut request),
            Api::Messages => messages::read_request(body, &mut request),
            Api::OllamaChat | Api::OllamaGenerate => ollama::read_request(body, &mut request),
            Api::Embeddings | Api::OllamaEmbed | Api::Rerank => {
                pooling::read_request(body, &mut request)
            }
            Api::TgiGenerate | Api::SglangGenerate | Api::TritonGenerate => {
                generate::read_request(path, body, &mut request)
            }
        }
        request.drop_earlier_reasoning();
        (!request.parts.is_empty()).then_some(request)
    }
}

impl Outgoing<'_> {
    /// The body, with the user's `extra` fields over ours. A null among them removes a field.
    pub fn into_body(self, extra: &Map<String, Value>) -> Vec<u8> {
        let write = match self.api {
            Api::Chat | Api::Completions => chat::write_request,
            Api::Responses => responses::write_request,
            Api::Messages => messages::write_request,
            Api::OllamaChat | Api::OllamaGenerate => ollama::write_request,
            Api::Embeddings | Api::OllamaEmbed | Api::Rerank => pooling::write_request,
            Api::TgiGenerate | Api::SglangGenerate | Api::TritonGenerate => generate::write_request,
        };
        self.serialise(write, extra)
    }
}
