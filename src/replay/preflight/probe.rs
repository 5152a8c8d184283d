//! Probes are small requests, sent before a replay to learn what the server accepts. This module
//! builds and sends them, and turns a refusal into an error with advice.

use hyper::header::HeaderValue;

use super::server::{self, Server};
use super::template::Template;
use crate::error::{Error, Result};
use crate::replay::prompt::media::{Medium, Sound};
use crate::replay::send::exchange::{Ended, Exchange};
use crate::replay::send::target::{self, Target};
use crate::trace::{Api, Outcome, Part, Reason};
use crate::wire::outgoing::{Message, Outgoing};
use crate::wire::words;

/// The number of words in a short message of a probe.
pub const SHORT: u32 = 4;
/// A low limit on output tokens. It is the lowest that OpenAI's Responses API accepts.
pub const SMALL_CAP: u32 = 16;

/// This class lets a recorder in front of the server tell probes from real traffic.
pub const CLASS: &str = "tailgate-preflight";

pub struct Prober<'a> {
    pub target: &'a Target,
    pub server: &'a Server,
    /// What the probes so far have learned about how to write a request for this server.
    pub template: Template,
    pub stream: bool,
}

/// Returns `count` random words, so that a probe does not hit the server's prefix cache.
pub fn text(count: u32) -> String {
    let mut text = String::new();
    words::append(&mut text, rand::random(), count);
    text
}

impl Prober<'_> {
    /// Builds the smallest request of the template's API that carries `user_text`.
    pub fn plain(&self, user_text: String) -> Outgoing<'_> {
        let Template {
            api, model, fields, ..
        } = &self.template;
        let mut messages = Vec::new();
        if *api == Api::Rerank {
            messages.push(Message::of_text(Part::Query, text(SHORT)));
        }
        if api.transcribes() {
            let sound = Medium::Sound(Sound { ms: 1000, bytes: 0 });
            messages.push(Message::new(
                Part::Prompt,
                vec![sound.piece(rand::random())],
            ));
        } else {
            messages.push(Message::of_text(Part::User, user_text));
        }
        let cap = if *api == Api::Responses { SMALL_CAP } else { 2 };
        Outgoing {
            stream: self.stream,
            has_endless_tools: self.template.options.has_endless_tools,
            ..Outgoing::plain(*api, model, *fields, messages, cap)
        }
    }

    /// Sends a probe and returns how it ended, even if it failed. `run_untimed` retries it while
    /// the server is busy, and after a failure that may be transient.
    pub async fn try_sending(&self, request: Outgoing<'_>) -> Ended {
        let cap = request.max_tokens * request.n;
        let mut message = target::Message::of(request, &self.target.options.extra_body);
        message.class = Some(HeaderValue::from_static(CLASS));
        Exchange {
            api: self.template.api,
            message,
            cap,
            cancel: None,
            keep_text: true,
        }
        .run_untimed(self.target)
        .await
    }

    /// Sends a probe and returns `Ok` if the server served or refused it, since both show what it
    /// accepts. A server that is unreachable, stays busy or times out shows nothing, so that is an
    /// error.
    pub async fn send(&self, request: Outgoing<'_>) -> Result<Ended> {
        let ended = self.try_sending(request).await;
        match &ended.failure {
            Some(failure) => Err(server::unreachable(self.target, failure)),
            None if ended.is_busy() || ended.observed.outcome == Some(Outcome::Timeout) => {
                Err(self.refusal(&ended))
            }
            None => Ok(ended),
        }
    }

    /// Builds the error for a probe that was not served, with advice on the likeliest cause.
    pub fn refusal(&self, ended: &Ended) -> Error {
        let observed = &ended.observed;
        let listed = &self.server.models;
        let Template { model, api, .. } = &self.template;
        let lists_only_other_models =
            !listed.is_empty() && !listed.iter().any(|name| **name == **model);
        let symptom = match (observed.outcome, observed.status) {
            (_, Some(status @ (401 | 403))) => return server::unauthorised(self.target, status),
            _ if ended.reason == Some(Reason::EndlessReply) => "its reply did not end".into(),
            (Some(Outcome::HttpError), Some(status)) => format!("HTTP {status}"),
            (outcome, _) => outcome.unwrap_or(Outcome::Timeout).to_string(),
        };
        let remedy = match observed.status {
            Some(400 | 404 | 422) if lists_only_other_models => {
                format!(
                    "It lists {}. Keep one model's requests with --where model=NAME, and send \
                     them to another with --model NAME or --model RECORDED=NAME",
                    self.server.some_models()
                )
            }
            Some(300..400) => "It redirects; give the final URL".into(),
            Some(404 | 405 | 501) if api.continues_text() => {
                "Check the URL's path, or reissue in another API with --api".into()
            }
            Some(404 | 405 | 501) => {
                "Keep the requests that it serves with --where api=NAME".into()
            }
            _ if ended.is_busy() => {
                "It stayed busy, or is still loading; try again when it is ready".into()
            }
            _ => "Its log will say why; --dialect and --extra-body change what is sent".into(),
        };
        Error::runtime(format!(
            "{} does not serve a small {api} request for model `{}` ({symptom}). {remedy}",
            self.target.client.url(),
            model.escape_debug()
        ))
    }
}
