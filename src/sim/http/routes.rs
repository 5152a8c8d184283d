//! The simulated server's routes.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Response, StatusCode};
use serde_json::{Value, json};

use super::live::{self, Command};
use super::replies::{Reply, Stream, word_of};
use super::text::Tokens;
use crate::error::Result;
use crate::net::listen::Listeners;
use crate::net::server::{self, ServeOptions};
use crate::sim::Settings;
use crate::sim::model::cache::Block;
use crate::sim::model::costs::FrontEnd;
use crate::sim::model::engine::{Job, accepted_tokens};
use crate::sim::model::metrics::Metrics;
use crate::trace::{Api, Part, Time};
use crate::units::from_micros;
use crate::wire::json::Json;
use crate::wire::{self, Request};
use crate::{net, seed};

const MAX_BODY_BYTES: usize = 256 << 20;
const MAX_CHOICES: u32 = 128;

type Answer = Response<Either<Stream, Full<Bytes>>>;

/// A simulated server, which serves until it is dropped.
pub struct Sim {
    pub address: SocketAddr,
    task: tokio::task::AbortHandle,
}

impl Sim {
    pub fn start(listen: SocketAddr, settings: Settings) -> Result<Self> {
        let (listener, address) = Listeners::default().listen(listen)?;
        let listener =
            tokio::net::TcpListener::from_std(listener).map_err(crate::net::cannot_start)?;
        let metrics = Arc::<Mutex<Metrics>>::default();
        let commands = live::start(settings.clone(), metrics.clone()).map_err(net::cannot_start)?;
        let routes = Arc::new(Routes {
            settings,
            commands,
            metrics,
            front_end: Mutex::default(),
            requests: AtomicU64::new(0),
        });
        let serving = server::serve(listener, ServeOptions::default(), move |request, _| {
            routes.clone().answer(request)
        });
        Ok(Self {
            address,
            task: tokio::spawn(serving).abort_handle(),
        })
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Routes {
    settings: Settings,
    commands: mpsc::Sender<Command>,
    metrics: Arc<Mutex<Metrics>>,
    front_end: Mutex<FrontEnd>,
    requests: AtomicU64,
}

/// A request, reduced to what the engine and the reply need.
struct Accepted {
    reply: Reply,
    blocks: Arc<[Block]>,
    stream: bool,
    include_usage: bool,
    has_tools: bool,
}

fn document(status: StatusCode, body: String) -> Answer {
    server::whole_response(status, "application/json", body).map(Either::Right)
}

fn refusal(status: StatusCode, kind: &str, message: &str) -> Answer {
    document(status, wire::error_body(kind, message))
}

impl Routes {
    async fn answer(self: Arc<Self>, request: hyper::Request<hyper::body::Incoming>) -> Answer {
        let mut answer = self.route(request).await;
        answer.headers_mut().insert(
            header::SERVER,
            HeaderValue::from_static("tailgate-sim (simulated)"),
        );
        answer
    }

    async fn route(&self, request: hyper::Request<hyper::body::Incoming>) -> Answer {
        let (head, body) = request.into_parts();
        let Ok(body) = Limited::new(body, MAX_BODY_BYTES)
            .collect()
            .await
            .map(|body| body.to_bytes())
        else {
            return refusal(
                StatusCode::PAYLOAD_TOO_LARGE,
                "invalid_request_error",
                "the body is too large or incomplete",
            );
        };
        let path = head.uri.path();
        let settings = &self.settings;
        let key = net::header(&head.headers, header::AUTHORIZATION).strip_prefix("Bearer ");
        if path != "/health"
            && settings
                .api_key
                .as_deref()
                .is_some_and(|expected| key != Some(expected))
        {
            return refusal(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "the API key is missing or wrong",
            );
        }
        let answer: Value = match (&head.method, path, wire::api_of(path)) {
            (&Method::GET, "/health", _) => json!({"status": "ok", "simulated": true}),
            (&Method::GET, "/metrics", _) => {
                let page = self
                    .metrics
                    .lock()
                    .map(|metrics| metrics.text(&self.settings))
                    .unwrap_or_default();
                return server::whole_response(StatusCode::OK, "text/plain; version=0.0.4", page)
                    .map(Either::Right);
            }
            (&Method::GET, "/version", _) => {
                json!({"version": concat!(env!("CARGO_PKG_VERSION"), " (simulated)")})
            }
            (&Method::GET, "/v1/models", _) => {
                let model = json!({
                    "id": settings.model,
                    "object": "model",
                    "created": 0,
                    "owned_by": "tailgate-sim",
                    "max_model_len": settings.context_tokens,
                });
                json!({"object": "list", "data": [model]})
            }
            (&Method::POST, "/tokenize", _) => {
                let mut tokens = Tokens::new(settings.max_token_bytes);
                Json::parse(&body).inspect(|body| tokens.add_text(body["prompt"].text_or_empty()));
                json!({"count": tokens.count})
            }
            (&Method::POST, "/reset_prefix_cache", _) => {
                json!({"success": self.commands.send(Command::ResetCache).is_ok()})
            }
            (
                &Method::POST,
                _,
                Some(api @ (Api::Chat | Api::Completions | Api::Embeddings | Api::Rerank)),
            ) => {
                return match self.accept(api, &{ body }) {
                    Ok(accepted) => self.serve(accepted).await,
                    Err((kind, message)) => refusal(StatusCode::BAD_REQUEST, kind, &message),
                };
            }
            _ => {
                return refusal(
                    StatusCode::NOT_FOUND,
                    "not_found_error",
                    "this simulated server has chat, completions, embeddings and rerank under /v1",
                );
            }
        };
        document(StatusCode::OK, answer.to_string())
    }

    fn accept(&self, api: Api, body: &[u8]) -> Result<Accepted, (&'static str, String)> {
        let invalid = |message: &str| ("invalid_request_error", message.to_string());
        let json = Json::parse(body).ok_or_else(|| invalid("the body is not JSON"))?;
        let request =
            Request::read(api, "", &json).ok_or_else(|| invalid("the request has no prompt"))?;
        if request.max_tokens == Some(0)
            || request.n.is_some_and(|n| !(1..=MAX_CHOICES).contains(&n))
        {
            return Err(invalid(
                "max_tokens must be at least 1, and n from 1 to 128",
            ));
        }
        let Settings {
            context_tokens,
            max_token_bytes,
            ..
        } = self.settings;
        let mut tokens = Tokens::of_prompt(&request, max_token_bytes);
        let prompt_tokens = tokens.count.max(1);
        let reply_seed = seed::mix(self.settings.seed, tokens.digest());
        let inputs = request
            .parts
            .iter()
            .filter(|part| part.kind == Part::Input)
            .count()
            .max(1) as u32;
        let room = context_tokens.saturating_sub(prompt_tokens / inputs);
        if room == 0 {
            return Err((
                "context_length_exceeded",
                format!(
                    "the prompt has {prompt_tokens} tokens and the context holds {context_tokens}"
                ),
            ));
        }
        let cap = request.max_tokens.unwrap_or(room).min(room);
        let natural = if json["ignore_eos"].flag() == Some(true) {
            cap
        } else {
            (8 + reply_seed % 120) as u32
        }
        .max(json["min_tokens"].count().unwrap_or(0));
        let output_tokens = if api.generates() {
            (f64::from(natural.min(cap)) * self.settings.faults.stop_at)
                .ceil()
                .max(1.0) as u32
        } else {
            1
        };
        if api.generates() {
            (0..output_tokens).for_each(|index| tokens.add_text(word_of(reply_seed, index)));
        }
        let model = request.model.unwrap_or(&self.settings.model).into();
        let results = request.n.unwrap_or(1) * inputs;
        let per_step = self.settings.speculation.map_or(1.0, |speculation| {
            // Made-up words have no punctuation.
            let is_natural = request
                .parts
                .last()
                .is_some_and(|part| part.text.contains(['.', ',', '?']));
            if is_natural {
                speculation.on_natural_text
            } else {
                speculation.on_made_up_words
            }
        });
        Ok(Accepted {
            reply: Reply {
                api,
                model,
                seed: reply_seed,
                prompt_tokens,
                cached_tokens: 0,
                output_tokens,
                accepted_tokens: accepted_tokens(output_tokens, per_step),
                results,
                hit_cap: output_tokens == cap,
            },
            blocks: tokens.blocks.into(),
            stream: request.stream,
            include_usage: request.usage_expected,
            has_tools: request.tools > 0,
        })
    }

    async fn serve(&self, accepted: Accepted) -> Answer {
        let Accepted {
            mut reply,
            blocks,
            stream,
            include_usage,
            has_tools,
        } = accepted;
        let faults = &self.settings.faults;
        let luck = seed::fraction(seed::mix(
            self.settings.seed,
            self.requests.fetch_add(1, Relaxed),
        ));
        if luck < faults.error_rate {
            return refusal(
                StatusCode::INTERNAL_SERVER_ERROR,
                "server_error",
                "a simulated fault",
            );
        }
        if has_tools && !faults.tools_delay.is_zero() {
            tokio::time::sleep(faults.tools_delay).await;
        }
        let now_us = Time::now().0;
        let queued_us = self.front_end.lock().map_or(now_us, |mut front_end| {
            front_end.pass(&self.settings.costs, now_us, reply.prompt_tokens)
        });
        if queued_us > now_us {
            tokio::time::sleep(from_micros(queued_us - now_us).div_f64(self.settings.speed)).await;
        }
        let (client, mut tokens) = tokio::sync::mpsc::unbounded_channel();
        let _ = self.commands.send(Command::Submit(Job {
            client,
            prompt_tokens: reply.prompt_tokens,
            output_tokens: reply.output_tokens,
            accepted_tokens: reply.accepted_tokens,
            blocks,
            priority: 0,
            cached_before: 0,
            is_prefilled: false,
        }));
        let Some(cached_tokens) = tokens.recv().await else {
            return refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "overloaded_error",
                "the queue is full",
            );
        };
        reply.cached_tokens = cached_tokens;
        if !stream {
            while tokens.recv().await.is_some() {}
            return document(StatusCode::OK, reply.whole());
        }
        let break_after =
            (luck < faults.error_rate + faults.truncate_rate).then_some(reply.output_tokens / 2);
        let mut answer = Response::new(Either::Left(Stream::new(
            reply,
            tokens,
            include_usage,
            break_after,
        )));
        answer.headers_mut().insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("text/event-stream"),
        );
        answer
    }
}
