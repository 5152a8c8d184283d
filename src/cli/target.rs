//! The flags that say how to talk to a server.

use std::path::PathBuf;
use std::time::Duration;

use hyper::header::{HeaderName, HeaderValue};

use super::config::Config;
use super::given::GivenFlags;
use super::load::SendArgs;
use super::server_file::ServerDescription;
use crate::error::{Error, Result, unknown_name};
use crate::keyword::Keyword;
use crate::net::tls::Identity;
use crate::net::{BaseUrl, ClientOptions, HttpVersion};
use crate::replay::{
    Dialect, OWN_KEY, SESSION_HEADER, TargetOptions, TelemetryOptions, VENDOR_KEYS,
};
use crate::units::parse_positive_duration;
use crate::workflow::command::ServerSetup;

pub const SERVER: &str = "Server";
pub const SERVER_METRICS: &str = "Server metrics";

#[derive(clap::Args)]
#[command(next_help_heading = SERVER)]
pub struct ServerArgs {
    /// The model to ask for, or RECORDED=NAME to replace one; repeatable [default: the recorded
    /// one, else the only one that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// The variable that holds the API key [default: TAILGATE_API_KEY; for OpenAI's or Anthropic's
    /// own host also OPENAI_API_KEY or ANTHROPIC_API_KEY]
    #[arg(long, value_name = "VARIABLE")]
    api_key_env: Option<String>,
    /// Add a header to every request; it is never stored; repeatable
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// Send each session's made-up name in this header, so that a router keeps it on one replica
    #[arg(
        long,
        value_name = "NAME",
        value_parser = parse_session_header,
        default_value = SESSION_HEADER
    )]
    session_header: HeaderName,
    /// Send no session names
    #[arg(long, conflicts_with = "session_header")]
    no_session_header: bool,
    /// A JSON object to merge into every body; a null removes a field
    #[arg(long, value_name = "JSON")]
    extra_body: Option<String>,
    /// vllm, sglang, llama.cpp, tensorrt-llm, triton, dynamo, tgi, ollama, openai, anthropic or
    /// generic [default: detected]
    #[arg(long, value_parser = Dialect::parse)]
    dialect: Option<Dialect>,
    /// The context length, where the server does not tell it
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(2..))]
    context: Option<u32>,
    /// Give a request up after this long
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        default_value = "10m"
    )]
    timeout: Duration,
    /// Give a connection up after this long
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        default_value = "10s"
    )]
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

    /// The server's Prometheus page [default: the target's own /metrics]
    #[arg(long, value_name = "URL", help_heading = SERVER_METRICS)]
    metrics_url: Option<String>,
    /// The page of the DCGM exporter for the server's GPUs
    #[arg(long, value_name = "URL", help_heading = SERVER_METRICS)]
    dcgm_url: Option<String>,
    /// Read both this often
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        default_value = "1s",
        help_heading = SERVER_METRICS
    )]
    metrics_every: Duration,
    /// Do not read the server's page
    #[arg(long, conflicts_with = "metrics_url", help_heading = SERVER_METRICS)]
    no_metrics: bool,
}

/// URLs, headers and bodies are parsed here and not by clap, whose errors would repeat a secret in
/// them.
pub fn parse_url(flag: &str, text: &str) -> Result<BaseUrl> {
    BaseUrl::parse(text).map_err(|problem| Error::input(format!("{flag}: {problem}")))
}

pub fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .filter(|(name, _)| !name.is_empty())
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected NAME=VALUE, such as gpu=H100")
}

pub fn parse_session_header(text: &str) -> Result<HeaderName, &'static str> {
    const NEEDED: [&str; 6] = [
        "host",
        "content-length",
        "content-type",
        "transfer-encoding",
        "connection",
        "te",
    ];
    let name = text
        .parse::<HeaderName>()
        .ok()
        .filter(|name| !NEEDED.contains(&name.as_str()));
    name.ok_or("expected the name of a header that HTTP itself does not use, such as x-session-id")
}

pub fn identity(cert: &Option<PathBuf>, key: &Option<PathBuf>) -> Option<Identity> {
    cert.clone()
        .zip(key.clone())
        .map(|(cert, key)| Identity { cert, key })
}

fn parse_header(text: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once([':', '='])?;
    let mut value = HeaderValue::from_str(value.trim()).ok()?;
    value.set_sensitive(true);
    Some((name.trim().parse().ok()?, value))
}

impl ServerArgs {
    /// `address` is the value of `flag`: a URL, or the name of a server in `config`. The flags
    /// override that server's table, and the flags for one `side` override those for both.
    pub fn setup(
        &self,
        flag: &str,
        address: &str,
        side: ServerDescription,
        sending: Option<&SendArgs>,
        config: &Config,
    ) -> Result<ServerSetup> {
        let (url, from_file) = match config.servers.get(address) {
            Some(server) => (server.url.as_str(), server.description.clone()),
            // A misspelt name must not be taken for a host, and be sent load.
            None if !config.servers.is_empty() && !address.contains([':', '.', '/']) => {
                let names: Vec<&str> = config.servers.keys().map(String::as_str).collect();
                return Err(Error::input(format!(
                    "{flag}: {}",
                    unknown_name("server", address, &names)
                )));
            }
            None => (address, ServerDescription::default()),
        };
        let server = from_file
            .overridden_by(self.description())
            .overridden_by(side);
        Ok(ServerSetup {
            target: self.target(flag, url, &server)?,
            options: sending
                .map(|sending| sending.run_options(server.labels))
                .unwrap_or_default(),
            host: server.host,
        })
    }

    pub fn refuse_unused(&self, given: &GivenFlags, config: &Config) -> Result<()> {
        if !self.no_metrics {
            return Ok(());
        }
        given.refuse(
            &["baseline-metrics-url", "candidate-metrics-url"],
            "with --no-metrics",
        )?;
        let flags = ["dcgm-url", "baseline-dcgm-url", "candidate-dcgm-url"];
        let mut described = config.servers.values().map(|server| &server.description);
        if flags.iter().any(|flag| given.has(flag))
            || described.any(|server| server.dcgm_url.is_some())
        {
            return Ok(());
        }
        given.refuse(&["metrics-every"], "with --no-metrics")
    }

    fn description(&self) -> ServerDescription {
        ServerDescription {
            models: self.model.clone(),
            api_key_env: self.api_key_env.clone(),
            headers: self.header.clone(),
            labels: self.label.clone(),
            metrics_url: self.metrics_url.clone(),
            dcgm_url: self.dcgm_url.clone(),
            host: None,
        }
    }

    fn telemetry(&self, server: &ServerDescription) -> Result<TelemetryOptions> {
        let page = |flag, url: Option<&str>| {
            let options = |url| {
                let url = parse_url(flag, url)?;
                let ca = if url.tls {
                    self.ca_cert.as_deref()
                } else {
                    None
                };
                ClientOptions::new(url, ca, None)
            };
            url.map(options).transpose()
        };
        Ok(TelemetryOptions {
            of_server: !self.no_metrics,
            server_page: page("--metrics-url", server.metrics_url.as_deref())?,
            gpu_page: page("--dcgm-url", server.dcgm_url.as_deref())?,
            every: self.metrics_every,
        })
    }

    fn target(&self, flag: &str, url: &str, server: &ServerDescription) -> Result<TargetOptions> {
        let url = parse_url(flag, url)?.without_api_path();
        let dialect = self
            .dialect
            .or((url.host() == "api.anthropic.com").then_some(Dialect::Anthropic));
        let mut connection = ClientOptions::new(
            url,
            self.ca_cert.as_deref(),
            identity(&self.client_cert, &self.client_key).as_ref(),
        )?;
        connection.connect_timeout = self.connect_timeout;
        connection.version = if self.http2 {
            HttpVersion::Http2
        } else {
            HttpVersion::Http1
        };
        let mut options = TargetOptions {
            dialect,
            session_header: (!self.no_session_header).then(|| self.session_header.clone()),
            context_tokens: self.context,
            timeout: self.timeout,
            telemetry: self.telemetry(server)?,
            ..TargetOptions::new(connection)
        };
        for model in &server.models {
            match model.split_once('=') {
                Some((recorded, name)) => {
                    drop(options.model_map.insert(recorded.into(), name.into()))
                }
                None => options.model = Some(model.clone()),
            }
        }
        for header in &server.headers {
            let (name, value) = parse_header(header)
                .ok_or_else(|| Error::input("--header: expected 'NAME: VALUE' on one line"))?;
            options.headers.insert(name, value);
        }
        if let Some(json) = &self.extra_body {
            options.extra_body = serde_json::from_str(json).map_err(|_| {
                Error::input(
                    r#"--extra-body: expected a JSON object, such as '{"temperature": 0}'"#,
                )
            })?;
        }
        (options.api_key_variable, options.api_key) =
            api_key(server.api_key_env.as_deref(), &options.connection.url)?;
        Ok(options)
    }
}

/// The key in a variable of the environment, if that is set.
pub fn key_in(variable: &str) -> Result<Option<String>> {
    let value = std::env::var(variable).unwrap_or_default();
    let key = value.trim();
    if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::input(format!(
            "the key in {variable} holds a space or a special character. Copy it again"
        )));
    }
    Ok((!key.is_empty()).then(|| key.into()))
}

fn api_key(named: Option<&str>, url: &BaseUrl) -> Result<(String, Option<String>)> {
    let vendors = VENDOR_KEYS
        .iter()
        .find(|(domain, _)| url.tls && url.is_in_domain(domain));
    let default_variable = match vendors {
        Some((_, variable)) if key_in(OWN_KEY)?.is_none() => variable,
        _ => OWN_KEY,
    };
    let variable = named.unwrap_or(default_variable);
    match key_in(variable)? {
        // The message does not repeat the variable's name, since the user may have typed the key
        // itself.
        None if named.is_some() => Err(Error::input(
            "--api-key-env, or a server's api_key_env, names a variable that is not set. Give the \
             name of one that holds the key",
        )),
        key => Ok((variable.into(), key)),
    }
}
