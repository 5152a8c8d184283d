use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::config::Config;
use super::exit::Exit;
use super::given::GivenFlags;
use super::mirror::MirrorArgs;
use super::target::{identity, parse_url};
use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::net::listen::parse_address;
use crate::net::signal::{Flag, Signals};
use crate::net::{ClientOptions, HttpVersion};
use crate::record::{Forwarding, Log, Options, Recorder, Remote, Retention, Rotation, Totals};
use crate::scrub::HashKey;
use crate::scrub::tokens::TokenCounter;
use crate::seed;
use crate::store::s3::is_remote;
use crate::trace::CountSource;
use crate::trace::classes::ClassBy;
use crate::units::{
    count, counted, parse_bytes, parse_duration, parse_positive_duration, parse_share, percent,
    share,
};

/// Forward traffic unchanged, and keep the scrubbed shape and timing of each request
#[derive(clap::Args)]
#[command(after_help = r"Example:
  tailgate record --listen 127.0.0.1:8080 --upstream http://localhost:8000 \
      --out traces/")]
pub struct Args {
    /// The address that clients connect to; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: SocketAddr,
    /// The server or gateway to forward to; a path is put before each request's own, and a query
    /// after it. HTTP_PROXY and HTTPS_PROXY are not used
    #[arg(long, value_name = "URL")]
    upstream: String,
    /// The folder for the trace, or s3://bucket/prefix; it may exist, and other recorders may
    /// share it
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Serve health, readiness, metrics, pause and resume here [default: off]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    admin: Option<SocketAddr>,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    /// The form of log lines
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,

    /// A TOML file of class rules
    #[arg(long, value_name = "FILE", help_heading = "What is recorded")]
    classes: Option<PathBuf>,
    /// Class the other requests by shape (their kind and length), or by application (their tools
    /// and system prompt)
    #[arg(
        long,
        value_name = "WHAT",
        value_parser = ClassBy::parse,
        default_value = "shape",
        help_heading = "What is recorded"
    )]
    class_by: ClassBy,
    /// A header that names each request's session; those of Claude Code, Codex and opencode are
    /// read anyway
    #[arg(
        long,
        value_name = "NAME",
        value_parser = super::target::parse_session_header,
        help_heading = "What is recorded"
    )]
    session_header: Option<hyper::header::HeaderName>,
    /// The name of the replica behind this recorder, such as its pod's
    #[arg(long, value_name = "NAME", help_heading = "What is recorded")]
    replica: Option<String>,
    /// A header of the replies that names their replica, such as x-litellm-model-id
    #[arg(long, value_name = "NAME", help_heading = "What is recorded")]
    replica_header: Option<hyper::header::HeaderName>,
    /// The key of the prefix hashes, which replicas and restarts must share [default: a random
    /// one]
    #[arg(long, value_name = "FILE", help_heading = "What is recorded")]
    hash_key_file: Option<PathBuf>,
    /// Store pseudonyms in place of clients' class and model names
    #[arg(long, help_heading = "What is recorded")]
    pseudonyms: bool,
    /// Record this share of conversations, each whole
    #[arg(
        long,
        value_name = "SHARE",
        value_parser = parse_share,
        default_value = "100%",
        help_heading = "What is recorded"
    )]
    sample: f64,
    /// Ask for usage on streams whose client did not, and hide it from the client
    #[arg(long, help_heading = "What is recorded")]
    inject_usage: bool,
    /// Count with this tokenizer.json where the server reports no usage
    #[arg(long, value_name = "FILE", help_heading = "What is recorded")]
    tokenizer: Option<PathBuf>,

    /// Start a new file this often [default: 15m]
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        help_heading = "Files"
    )]
    rotate_every: Option<Duration>,
    /// Start a new file after this much journal [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, help_heading = "Files")]
    rotate_size: Option<u64>,
    /// Remove recorded files older than this
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        help_heading = "Files"
    )]
    retain_for: Option<Duration>,
    /// Remove the oldest recorded files beyond this total
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, help_heading = "Files")]
    retain_size: Option<u64>,
    /// Where files wait for their upload to an s3:// --out [default: a tailgate-spool-… in this
    /// folder]
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    spool: Option<PathBuf>,
    /// Start and forward even if --out cannot be written; rows are counted as dropped until it can
    #[arg(long, help_heading = "Files")]
    fail_open: bool,
    /// After the drain, wait this long for the last uploads
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_duration,
        default_value = "10s",
        help_heading = "Files"
    )]
    upload_timeout: Duration,

    /// Let a successor listen on both ports while this recorder drains, so that a restart refuses
    /// nothing
    #[arg(long, help_heading = "Connections")]
    reuse_port: bool,
    /// Serve TLS with this certificate (PEM); it is reloaded when it changes
    #[arg(
        long,
        value_name = "FILE",
        requires = "tls_key",
        help_heading = "Connections"
    )]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert (PEM)
    #[arg(
        long,
        value_name = "FILE",
        requires = "tls_cert",
        help_heading = "Connections"
    )]
    tls_key: Option<PathBuf>,
    /// Admit only clients with a certificate from this CA (PEM)
    #[arg(
        long,
        value_name = "FILE",
        requires = "tls_cert",
        help_heading = "Connections"
    )]
    tls_client_ca: Option<PathBuf>,
    /// Also trust this CA (PEM) for the upstream
    #[arg(long, value_name = "FILE", help_heading = "Connections")]
    upstream_ca: Option<PathBuf>,
    /// Present this certificate (PEM) to the upstream
    #[arg(
        long,
        value_name = "FILE",
        requires = "upstream_key",
        help_heading = "Connections"
    )]
    upstream_cert: Option<PathBuf>,
    /// The key of --upstream-cert (PEM)
    #[arg(
        long,
        value_name = "FILE",
        requires = "upstream_cert",
        help_heading = "Connections"
    )]
    upstream_key: Option<PathBuf>,
    /// Use HTTP/2 to the upstream
    #[arg(long, help_heading = "Connections")]
    upstream_http2: bool,
    /// Send the client's Host header in place of the upstream's name
    #[arg(long, help_heading = "Connections")]
    preserve_host: bool,

    /// Give a connection to the upstream up after this long
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        default_value = "10s",
        help_heading = "Limits"
    )]
    connect_timeout: Duration,
    /// Answer 504 if the upstream has not begun its reply after this long [default: 1h]
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        help_heading = "Limits"
    )]
    upstream_timeout: Option<Duration>,
    /// Cut a reply that has begun, or a WebSocket, when it has been idle for this long [default:
    /// 1h]
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        help_heading = "Limits"
    )]
    upstream_idle_timeout: Option<Duration>,
    /// Close a connection whose client neither sends nor reads for this long [default: 75s]
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        help_heading = "Limits"
    )]
    client_timeout: Option<Duration>,
    /// On SIGTERM, let open requests and their inspection finish for this long
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_duration,
        default_value = "25s",
        help_heading = "Limits"
    )]
    drain_timeout: Duration,
    /// A larger request is forwarded and not recorded [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, help_heading = "Limits")]
    inspection_limit: Option<u64>,
    /// The memory that the recording may hold in all [default: 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, help_heading = "Limits")]
    inspection_memory: Option<u64>,
    /// Forwarding threads [default: the cores, at most 4]
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..=256),
        help_heading = "Limits"
    )]
    threads: Option<u16>,

    #[command(flatten)]
    mirrors: MirrorArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Args {
    /// The local folder for the files of `out`, and where they are uploaded to. A `spool` is the
    /// user's choice of that folder.
    fn destination(&self, out: &Path, spool: Option<PathBuf>) -> Result<(PathBuf, Option<Remote>)> {
        // The spool is named after its destination, so that a restart finds it and another
        // recorder's files stay apart.
        let default_spool = || {
            format!(
                "tailgate-spool-{:08x}",
                seed::of_text(out.to_string_lossy().trim_end_matches('/')) >> 32
            )
        };
        let spool = spool.unwrap_or_else(|| default_spool().into());
        match (
            is_remote(out),
            self.retain_for.is_some() || self.retain_size.is_some(),
        ) {
            (false, _) => Ok((out.into(), None)),
            (true, true) => Err(Error::input(
                "retention does not reach into S3. Give the bucket a lifecycle rule instead",
            )),
            (true, false) if is_remote(&spool) => {
                Err(Error::input("--spool: give a folder on a disk"))
            }
            (true, false) => Ok((
                spool,
                Some(Remote {
                    folder: out.into(),
                    timeout: self.upload_timeout,
                }),
            )),
        }
    }

    fn options(&self) -> Result<Options> {
        let url = parse_url("--upstream", &self.upstream)?;
        let mut upstream = ClientOptions::new(
            url,
            self.upstream_ca.as_deref(),
            identity(&self.upstream_cert, &self.upstream_key).as_ref(),
        )?;
        upstream.connect_timeout = self.connect_timeout;
        upstream.version = if self.upstream_http2 {
            HttpVersion::Http2
        } else {
            HttpVersion::Http1
        };
        let (out, remote) = self.destination(&self.out, self.spool.clone())?;
        let mirroring = self
            .mirrors
            .options(&upstream.url, &self.out, |out, name| {
                self.destination(out, self.spool.as_ref().map(|spool| spool.join(name)))
            })?;
        let of_mirrors = mirroring.iter().flat_map(|all| &all.mirrors);
        let uploads = remote.is_some() || of_mirrors.clone().any(|own| own.remote.is_some());
        if self.spool.is_some() && !uploads {
            return Err(Error::input(
                "--spool goes with an s3:// --out. Leave it out",
            ));
        }
        let defaults = Options::new(self.listen, upstream, out);
        Ok(Options {
            remote,
            reuse_port: self.reuse_port,
            fail_open: self.fail_open,
            admin: self.admin,
            listener_identity: identity(&self.tls_cert, &self.tls_key),
            client_ca: self.tls_client_ca.clone(),
            threads: self.threads.map_or(defaults.threads, usize::from),
            forwarding: Forwarding {
                inject_usage: self.inject_usage,
                preserve_host: self.preserve_host,
                inspection_limit: self
                    .inspection_limit
                    .map_or(defaults.forwarding.inspection_limit, |bytes| bytes as usize),
                client_timeout: self
                    .client_timeout
                    .unwrap_or(defaults.forwarding.client_timeout),
                upstream_timeout: self
                    .upstream_timeout
                    .unwrap_or(defaults.forwarding.upstream_timeout),
                idle_timeout: self
                    .upstream_idle_timeout
                    .unwrap_or(defaults.forwarding.idle_timeout),
            },
            rotation: Rotation {
                every: self.rotate_every.unwrap_or(defaults.rotation.every),
                bytes: self.rotate_size.unwrap_or(defaults.rotation.bytes),
            },
            retention: Retention {
                age: self.retain_for,
                bytes: self.retain_size,
            },
            key: self
                .hash_key_file
                .as_deref()
                .map_or(Ok(defaults.key), HashKey::read)?,
            classes: Config::read(self.classes.as_deref())?.classes,
            class_by: self.class_by,
            session_header: self.session_header.clone(),
            replica: self.replica.clone(),
            replica_header: self.replica_header.clone(),
            mirroring,
            pseudonyms: self.pseudonyms,
            sample: self.sample,
            token_counter: self
                .tokenizer
                .as_deref()
                .map(TokenCounter::read)
                .transpose()?,
            inspection_memory: self
                .inspection_memory
                .map_or(defaults.inspection_memory, |bytes| bytes as usize),
            ..defaults
        })
    }

    /// Logs only tailgate's lines, at any level, because a library's lines may quote headers.
    fn start_logging(&self, log: Log) {
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(move || log.clone())
            .with_ansi(false)
            .with_target(false)
            .log_internal_errors(false);
        let lines = match self.log_format {
            LogFormat::Text => lines.boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        // A program that embeds the command may have a subscriber already.
        let _ = tracing_subscriber::registry()
            .with(lines)
            .with(Targets::new().with_target("tailgate", self.log_level))
            .try_init();
    }
}

pub async fn run(args: Args, given: &GivenFlags) -> Result<Exit> {
    if !args.mirrors.has_mirrors() {
        given.refuse_prefix("mirror-", "without --mirror")?;
    }
    if !is_remote(&args.out) && !args.mirrors.has_mirrors() {
        given.refuse(&["upload-timeout"], "unless --out is in S3")?;
    }
    let signals = Signals::of_service()?;
    let log = Log::to(std::io::stderr()).map_err(crate::net::cannot_start)?;
    args.start_logging(log.clone());
    let recorded = record(&args, signals, log.clone()).await;
    log.wait_until_written();
    recorded
}

async fn record(args: &Args, mut signals: Signals, log: Log) -> Result<Exit> {
    let options = Options {
        log: Some(log),
        ..args.options()?
    };
    let upstream = options.upstream.url.clone();
    let recorder = Recorder::start(options)?;
    let scheme = if args.tls_cert.is_some() {
        "https"
    } else {
        "http"
    };
    tracing::info!(
        %upstream,
        out = %args.out.display(),
        "listening on {scheme}://{}",
        recorder.address
    );
    if let Some(admin) = recorder.admin_address {
        tracing::info!("admin on http://{admin}");
    }
    if upstream.prefix.ends_with("/v1") {
        tracing::warn!(
            "--upstream ends in /v1, so clients must leave /v1 out of their own base URL"
        );
    }
    signals.next().await;
    tracing::info!("draining; a second signal cuts open requests at once");
    let at_once = Flag::set_by(signals);
    log_totals(&recorder.stop(args.drain_timeout, at_once).await);
    Ok(Exit::Passed)
}

fn log_totals(totals: &Totals) {
    let served: u64 = totals.counted_by.iter().map(|(_, rows)| rows).sum();
    let of = |wanted| {
        percent(share(
            totals
                .counted_by
                .iter()
                .find(|(source, _)| *source == wanted)
                .map_or(0, |(_, rows)| *rows),
            served,
        ))
    };
    let dropped: Vec<_> = totals
        .dropped
        .iter()
        .map(|(reason, rows)| format!("{} {reason}", count(*rows)))
        .collect();
    let dropped = if dropped.is_empty() {
        "none".into()
    } else {
        dropped.join(", ")
    };
    tracing::info!(
        rows = totals.rows,
        "recorded {} from {}; dropped: {dropped}",
        counted(totals.rows, "row"),
        counted(totals.requests, "request")
    );
    if totals
        .dropped
        .iter()
        .any(|(reason, _)| *reason == "websocket")
    {
        tracing::warn!(
            "inference went through WebSocket connections, which are forwarded and not recorded"
        );
    }
    let mirrored = Vec::from_iter(&totals.mirrored);
    for of_mirror in mirrored.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
        let outcomes =
            (of_mirror.iter()).map(|((_, outcome), own)| format!("{} {outcome}", count(**own)));
        let ((mirror, _), _) = of_mirror[0];
        tracing::info!("mirror {mirror}: {}", Vec::from_iter(outcomes).join(", "));
    }
    if served > 0 {
        tracing::info!(
            "token counts: {} exact, {} by --tokenizer, {} estimated",
            of(CountSource::Usage),
            of(CountSource::Tokenizer),
            of(CountSource::Estimate)
        );
    }
}
