//! One file for each API. It reads a request and a reply, and writes a request.

pub mod chat;
pub mod content;
pub mod generate;
pub mod messages;
pub mod ollama;
pub mod pooling;
pub mod responses;
pub mod transcriptions;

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
            Api::Transcriptions | Api::Translations => {
                transcriptions::read_request(body, &mut request)
            }
        }
        request.drop_earlier_reasoning();
        (!request.parts.is_empty()).then_some(request)
    }
}

impl Outgoing<'_> {
    pub fn content_type(&self) -> &'static str {
        if self.api.transcribes() {
            transcriptions::CONTENT_TYPE
        } else {
            "application/json"
        }
    }

    /// The body, with the user's `extra` fields over ours. A null among them removes a field.
    pub fn into_body(mut self, extra: &Map<String, Value>) -> Vec<u8> {
        let write = match self.api {
            Api::Chat | Api::Completions => chat::write_request,
            Api::Responses => responses::write_request,
            Api::Messages => messages::write_request,
            Api::OllamaChat | Api::OllamaGenerate => ollama::write_request,
            Api::Embeddings | Api::OllamaEmbed | Api::Rerank => pooling::write_request,
            Api::TgiGenerate | Api::SglangGenerate | Api::TritonGenerate => generate::write_request,
            Api::Transcriptions | Api::Translations => {
                let sound = transcriptions::take_sound(&mut self);
                let fields = self.into_fields(transcriptions::write_request, extra);
                return transcriptions::write_form(&fields, &sound);
            }
        };
        let mut bytes = Vec::with_capacity(self.content_bytes() + 512);
        serde_json::to_writer(&mut bytes, &self.into_fields(write, extra))
            .expect("a JSON value can be written to memory");
        bytes
    }
}
