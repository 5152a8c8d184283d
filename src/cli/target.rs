//! The flags that `replay` and `check` share: what load to send, and how to talk to a server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{HeaderName, HeaderValue};

use super::config::Config;
use super::console;
use super::inputs::ReadArgs;
use crate::error::{Error, Result};
use crate::net::tls::Identity;
use crate::net::{BaseUrl, ClientOptions, HttpVersion};
use crate::replay::{Brakes, Dialect, Load, Overflow, Pace, RunOptions, TargetOptions, Workload};
use crate::trace::{self, Api, Detail, Word};
use crate::units::{parse_duration, parse_positive, parse_positive_duration, parse_share};

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct LoadArgs {
    /// Divide the gaps between requests by this [default: 1]
    #[arg(long, value_name = "X", value_parser = parse_positive, group = "pace")]
    speed: Option<f64>,
    /// Send this many evenly spaced requests a second, in place of the trace's times
    #[arg(long, value_name = "R", value_parser = parse_positive, group = "pace")]
    rate: Option<f64>,
    /// Keep this many requests open, in place of the trace's times
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), group = "pace")]
    concurrency: Option<u32>,
    /// Multiply the sessions by this; a fraction picks whole sessions
    #[arg(long, value_name = "X", value_parser = parse_positive, default_value = "1")]
    load: f64,
    /// Shorten every idle gap of the trace to at most this
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_gap: Option<Duration>,
    /// Send only the first N requests
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Start no request after this time
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    duration: Option<Duration>,
    /// Leave the requests of this first stretch out of every figure
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    warmup: Option<Duration>,
    /// Send each follow-up at its own time, without waiting for its parent
    #[arg(long)]
    ignore_dependencies: bool,
    /// Reissue generating requests in this API: chat, completions, responses, messages, ollama_chat …
    #[arg(long, value_parser = parse_generating_api)]
    api: Option<Api>,
    /// What to do if requests do not fit the server's context: stop, skip or clamp
    #[arg(long, value_name = "CHOICE", value_parser = Overflow::parse, default_value = "stop")]
    pub on_overflow: Overflow,
    /// Keep this salt, and so the cache of an earlier run with it [default: a fresh one for each run]
    #[arg(long)]
    salt: Option<String>,
    /// Ask the server to empty its prefix cache before each run
    #[arg(long)]
    reset_cache: bool,
    /// Skip a request that is due while this many are open
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), default_value_t = Brakes::default().max_in_flight as u32)]
    max_in_flight: u32,
    /// Stop at this many failures [default: stop at 50 refused connections in a row]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_errors: Option<u64>,
    /// Stop when more than this share of 50 or more requests has failed
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    max_error_rate: Option<f64>,
}

fn parse_generating_api(text: &str) -> Result<Api, String> {
    Some(Api::parse(text)?)
        .filter(|api| api.generates())
        .ok_or_else(|| "expected an API that generates text".into())
}

pub fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .filter(|(name, _)| !name.is_empty())
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected NAME=VALUE, such as gpu=H100")
}

impl LoadArgs {
    pub fn workload(&self, path: &Path, read: &ReadArgs, config: &Config) -> Result<Workload> {
        if self.concurrency.is_some_and(|slots| slots > self.max_in_flight) {
            return Err(Error::input(
                "--concurrency is above --max-in-flight. Lower the one or raise the other",
            ));
        }
        let mut trace = trace::open(path, &read.options(Detail { gaps: false, prefix_hashes: true }))?;
        trace.notes.iter().for_each(|note| console::say(&format!("note: {note}")));
        config.classes.reclass(&mut trace.rows);
        config.criteria.check_classes([&trace].into_iter())?;
        let load = Load {
            pace: self
                .concurrency
                .map(Pace::Concurrency)
                .or(self.rate.map(Pace::Rate))
                .unwrap_or(Pace::Speed(self.speed.unwrap_or(1.0))),
            factor: self.load,
            max_gap: self.max_gap,
            limit: self.limit.map(|limit| limit as usize),
            duration: self.duration,
            warmup: self.warmup.unwrap_or_default(),
            ignore_dependencies: self.ignore_dependencies,
        };
        Workload::new(Arc::new(trace), load, self.api)
    }

    pub fn run_options(&self, server: &ServerArgs, side: &SideFlags) -> RunOptions {
        let brakes = Brakes {
            max_in_flight: self.max_in_flight as usize,
            max_errors: self.max_errors,
            max_error_rate: self.max_error_rate,
        };
        RunOptions {
            brakes,
            salt: self.salt.clone(),
            reset_cache: self.reset_cache,
            labels: server.label.iter().chain(side.labels).cloned().collect(),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// The model to ask for, or RECORDED=NAME to replace one; repeatable [default: the recorded one, else
    /// the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// The variable that holds the API key [default: TAILGATE_API_KEY, else OPENAI_API_KEY]
    #[arg(long, value_name = "VARIABLE")]
    api_key_env: Option<String>,
    /// Add a header to every request; it is never stored; repeatable
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// A JSON object to merge into every body; a null removes a field
    #[arg(long, value_name = "JSON")]
    extra_body: Option<String>,
    /// vllm, sglang, llama.cpp, tensorrt-llm, triton, dynamo, tgi, ollama, openai, anthropic or generic
    /// [default: detected]
    #[arg(long, value_parser = Dialect::parse)]
    dialect: Option<Dialect>,
    /// The context length, where the server does not tell it
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(2..))]
    context: Option<u32>,
    /// Give a request up after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration, default_value = "10m")]
    timeout: Duration,
    /// Give a connection up after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration, default_value = "10s")]
    connect_timeout: Duration,
    /// Use HTTP/2
    #[arg(long)]
    http2: bool,
    /// Also trust this CA (PEM)
    #[arg(long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Present this client certificate (PEM)
    #[arg(long, value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,
    /// The key of --client-cert (PEM)
    #[arg(long, value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
    /// Store a fact with the run, such as gpu=H100; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
}

/// What one side of a `check` has beyond, or in place of, the common flags.
#[derive(Default)]
pub struct SideFlags<'a> {
    pub models: &'a [String],
    pub api_key_env: Option<&'a str>,
    pub headers: &'a [String],
    pub labels: &'a [(String, String)],
}

/// URLs, headers and bodies are parsed here and not by clap, whose errors would repeat a secret in them.
pub fn parse_url(flag: &str, text: &str) -> Result<BaseUrl> {
    BaseUrl::parse(text).map_err(|problem| Error::input(format!("{flag}: {problem}")))
}

pub fn identity(cert: &Option<PathBuf>, key: &Option<PathBuf>) -> Option<Identity> {
    cert.clone().zip(key.clone()).map(|(cert, key)| Identity { cert, key })
}

fn parse_header(text: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once([':', '='])?;
    let mut value = HeaderValue::from_str(value.trim()).ok()?;
    value.set_sensitive(true);
    Some((name.trim().parse().ok()?, value))
}

impl ServerArgs {
    pub fn options(&self, flag: &str, url: &str, side: &SideFlags) -> Result<TargetOptions> {
        let url = parse_url(flag, url)?.without_api_path();
        let dialect = self.dialect.or((url.host() == "api.anthropic.com").then_some(Dialect::Anthropic));
        let mut connection = ClientOptions::new(
            url,
            self.ca_cert.as_deref(),
            identity(&self.client_cert, &self.client_key).as_ref(),
        )?;
        connection.connect_timeout = self.connect_timeout;
        connection.version = if self.http2 { HttpVersion::Http2 } else { HttpVersion::Http1 };
        let mut options = TargetOptions {
            dialect,
            context_tokens: self.context,
            timeout: self.timeout,
            ..TargetOptions::new(connection)
        };
        for model in self.model.iter().chain(side.models) {
            match model.split_once('=') {
                Some((recorded, name)) => drop(options.model_map.insert(recorded.into(), name.into())),
                None => options.model = Some(model.clone()),
            }
        }
        for header in self.header.iter().chain(side.headers) {
            let (name, value) = parse_header(header)
                .ok_or_else(|| Error::input("--header: expected 'NAME: VALUE' on one line"))?;
            options.headers.insert(name, value);
        }
        if let Some(json) = &self.extra_body {
            options.extra_body = serde_json::from_str(json).map_err(|_| {
                Error::input(r#"--extra-body: expected a JSON object, such as '{"temperature": 0}'"#)
            })?;
        }
        (options.api_key_variable, options.api_key) =
            api_key(side.api_key_env.or(self.api_key_env.as_deref()), dialect)?;
        Ok(options)
    }
}

fn api_key(named: Option<&str>, dialect: Option<Dialect>) -> Result<(String, Option<String>)> {
    let read = |variable: &str| {
        std::env::var(variable).ok().map(|key| key.trim().to_string()).filter(|key| !key.is_empty())
    };
    let usual = if dialect == Some(Dialect::Anthropic) { "ANTHROPIC_API_KEY" } else { "OPENAI_API_KEY" };
    let variable =
        named.unwrap_or(if read("TAILGATE_API_KEY").is_some() { "TAILGATE_API_KEY" } else { usual });
    match read(variable) {
        // The name is not repeated: it may be a key that was given in its place.
        None if named.is_some() => Err(Error::input(
            "--api-key-env names a variable that is not set. Give the name of one that holds the key",
        )),
        Some(key) if !key.bytes().all(|byte| byte.is_ascii_graphic()) => Err(Error::input(format!(
            "the key in {variable} holds a space or a special character. Copy it again"
        ))),
        key => Ok((variable.into(), key)),
    }
}
