//! The server under test, with the headers and body fields that every request to it carries.

use crate::wire::outgoing::Outgoing;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::response;
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use serde_json::{Map, Value};

use super::busy::{self, Backoff};
use crate::net::{Client, ClientOptions, Failure, ReplyBody};
use crate::replay::Dialect;

/// The header for a session's name that vLLM, Dynamo and most routers read.
pub const SESSION_HEADER: &str = "x-session-id";
/// The variable whose key goes to any server under test.
pub const OWN_KEY: &str = "TAILGATE_API_KEY";
/// Each vendor's domain and variable. Such a variable is often set for other programs, so its key
/// goes nowhere else.
pub const VENDOR_KEYS: [(&str, &str); 2] = [
    ("api.openai.com", "OPENAI_API_KEY"),
    ("api.anthropic.com", "ANTHROPIC_API_KEY"),
];
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// A connection that breaks later than this was not closed as idle: the server failed the request.
const STALE_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct TargetOptions {
    pub connection: ClientOptions,
    pub api_key: Option<String>,
    /// The variable that the key is read from, for messages.
    pub api_key_variable: String,
    pub headers: HeaderMap,
    /// The header that carries each session's made-up name.
    pub session_header: Option<HeaderName>,
    pub extra_body: Map<String, Value>,
    pub dialect: Option<Dialect>,
    /// The model for every request that `model_map` does not cover.
    pub model: Option<String>,
    pub model_map: BTreeMap<String, String>,
    pub context_tokens: Option<u32>,
    pub timeout: Duration,
    pub telemetry: TelemetryOptions,
}

impl TargetOptions {
    pub fn new(connection: ClientOptions) -> Self {
        Self {
            connection,
            api_key: None,
            api_key_variable: OWN_KEY.into(),
            headers: HeaderMap::new(),
            session_header: Some(HeaderName::from_static(SESSION_HEADER)),
            extra_body: Map::new(),
            dialect: None,
            model: None,
            model_map: BTreeMap::new(),
            context_tokens: None,
            timeout: Duration::from_secs(600),
            telemetry: TelemetryOptions::default(),
        }
    }

    /// Whether two targets differ in nothing but perhaps a model's name.
    pub fn reaches_same_server(&self, other: &Self) -> bool {
        self.connection.url.is_same_as(&other.connection.url)
            && (&self.api_key, &self.headers) == (&other.api_key, &other.headers)
    }

    /// The model that replaces a recorded one; `None` leaves the choice to the server's list.
    pub fn model_for<'a>(&'a self, recorded: Option<&'a str>) -> Option<&'a str> {
        recorded
            .and_then(|recorded| self.model_map.get(recorded))
            .or(self.model.as_ref())
            .map(String::as_str)
            .or(recorded)
    }
}

pub struct Target {
    pub options: TargetOptions,
    pub client: Client<Full<Bytes>>,
}

/// A request that is ready to go. Copies share its body.
#[derive(Clone)]
pub struct Message {
    pub method: Method,
    pub path: String,
    pub class: Option<HeaderValue>,
    pub session: Option<u64>,
    pub accept_encoding: Option<HeaderValue>,
    pub content_type: &'static str,
    pub body: Bytes,
}

impl Message {
    pub fn post(path: impl Into<String>, body: impl Into<Bytes>) -> Self {
        Self {
            method: Method::POST,
            path: path.into(),
            class: None,
            session: None,
            accept_encoding: None,
            content_type: "application/json",
            body: body.into(),
        }
    }

    pub fn of(request: Outgoing, extra_body: &Map<String, Value>) -> Self {
        Self {
            content_type: request.content_type(),
            ..Self::post(request.path(), request.into_body(extra_body))
        }
    }

    pub fn get(path: &str) -> Self {
        Self {
            method: Method::GET,
            ..Self::post(path, Bytes::new())
        }
    }
}

impl Target {
    pub fn new(options: TargetOptions) -> Self {
        Self {
            client: Client::new(&options.connection),
            options,
        }
    }

    /// Sends a message, and once more if a kept connection was stale. Sets `resent` in that case.
    pub async fn send(
        &self,
        message: &Message,
        resent: &mut bool,
    ) -> Result<Response<ReplyBody>, Failure> {
        let began = Instant::now();
        match self.client.send(self.request(message)).await {
            // The server may have closed an idle socket as we wrote to it. Sending again is safe,
            // since our requests have no effect worth protecting, and the time lost still counts
            // towards the latency. If the server dropped the request instead, the next requests
            // will show that, as they take new connections.
            Err(Failure::Broken {
                may_be_unread: true,
                cause,
            }) if cause.kind() != ErrorKind::InvalidData && began.elapsed() < STALE_WITHIN => {
                *resent = true;
                self.client.distrust_kept_connections();
                self.client.send(self.request(message)).await
            }
            sent => sent,
        }
    }

    fn request(&self, message: &Message) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::new(message.body.clone()));
        *request.method_mut() = message.method.clone();
        *request.uri_mut() = self
            .client
            .url()
            .request_target(&message.path)
            .parse()
            .expect("a valid prefix and one of our paths");
        let headers = request.headers_mut();
        headers.insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static(message.content_type),
        );
        if let Some(encodings) = &message.accept_encoding {
            headers.insert(header::ACCEPT_ENCODING, encodings.clone());
        }
        headers.insert(
            header::USER_AGENT,
            HeaderValue::from_static(concat!("tailgate/", env!("CARGO_PKG_VERSION"))),
        );
        if let Some(class) = &message.class {
            headers.insert(crate::wire::CLASS_HEADER, class.clone());
        }
        if let (Some(name), Some(session)) = (&self.options.session_header, message.session) {
            let value = format!("tailgate-{session:016x}")
                .try_into()
                .expect("it is ASCII");
            headers.insert(name, value);
        }
        let anthropic =
            message.path.ends_with("/messages") || self.options.dialect == Some(Dialect::Anthropic);
        if anthropic {
            headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
        }
        if let Some(key) = &self.options.api_key {
            let mut add = |name: &'static str, value: String| {
                if let Ok(mut value) = HeaderValue::try_from(value) {
                    value.set_sensitive(true);
                    headers.insert(name, value);
                }
            };
            if anthropic {
                add("x-api-key", key.clone());
            }
            if self.options.dialect != Some(Dialect::Anthropic) {
                add("authorization", format!("Bearer {key}"));
            }
        }
        headers.extend(self.options.headers.clone());
        request
    }

    /// Asks a short question, again if the server is busy or drops it. The answer is null if it is
    /// not JSON.
    pub async fn ask(
        &self,
        message: &Message,
        timeout: Duration,
    ) -> Result<(StatusCode, Value), Failure> {
        const MAX_DROPS: u32 = 3;
        let mut backoff = Backoff::new();
        let mut drops = 0;
        loop {
            match self.fetch(message, timeout).await {
                Err(Failure::Broken { .. }) if drops < MAX_DROPS => drops += 1,
                Err(failure) => return Err(failure),
                Ok((head, bytes)) => {
                    let is_busy = busy::is_busy(head.status.as_u16());
                    if !is_busy || !backoff.wait(busy::retry_after(&head.headers)).await {
                        return Ok((
                            head.status,
                            serde_json::from_slice(&bytes).unwrap_or_default(),
                        ));
                    }
                }
            }
        }
    }

    /// Reads a short answer whole. The body is empty if it breaks off or is too long.
    pub async fn fetch(
        &self,
        message: &Message,
        timeout: Duration,
    ) -> Result<(response::Parts, Bytes), Failure> {
        let asking = async {
            let (head, body) = self.send(message, &mut false).await?.into_parts();
            let bytes = Limited::new(body, MAX_ANSWER_BYTES)
                .collect()
                .await
                .map(|body| body.to_bytes())
                .unwrap_or_default();
            Ok((head, bytes))
        };
        tokio::time::timeout(timeout, asking)
            .await
            .unwrap_or_else(|_| Err(Failure::Connect(std::io::ErrorKind::TimedOut.into())))
    }

    /// The answer of a route that the server need not have. `timeout` covers every try.
    pub async fn ask_optional(&self, message: &Message, timeout: Duration) -> Option<Value> {
        let (status, answer) = tokio::time::timeout(timeout, self.ask(message, timeout))
            .await
            .ok()?
            .ok()?;
        status.is_success().then_some(answer)
    }

    pub async fn count_tokens(
        &self,
        dialect: Dialect,
        model: &str,
        text: &str,
        timeout: Duration,
    ) -> Option<u32> {
        let (path, body) = dialect.tokenize_request(model, text)?;
        let answer = self
            .ask_optional(&Message::post(path, body.to_string()), timeout)
            .await?;
        answer["tokens"]
            .as_array()
            .or(answer.as_array())
            .map(|tokens| tokens.len() as u32)
            .or_else(|| answer["count"].as_u64().map(|count| count as u32))
    }
}

#[derive(Clone, Debug)]
pub struct TelemetryOptions {
    /// Whether to read the server's metrics at all.
    pub of_server: bool,
    /// The page of the server's metrics, if it is not the target's default page.
    pub server_page: Option<ClientOptions>,
    pub gpu_page: Option<ClientOptions>,
    pub every: Duration,
}

impl Default for TelemetryOptions {
    fn default() -> Self {
        Self {
            of_server: true,
            server_page: None,
            gpu_page: None,
            every: Duration::from_secs(1),
        }
    }
}
