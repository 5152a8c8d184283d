//! What a recorder is started with.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use hyper::header::HeaderName;

use super::folder::Retention;
use super::log::Log;
use super::mirror::Mirroring;
use super::sink::Rotation;
use super::upload::Remote;
use crate::net::ClientOptions;
use crate::net::tls::Identity;
use crate::scrub::HashKey;
use crate::scrub::tokens::TokenCounter;
use crate::trace::classes::{ClassBy, Classes};

pub struct Options {
    /// Shares the ports with a successor.
    pub reuse_port: bool,
    /// Starts even if `out` cannot be written.
    pub fail_open: bool,
    pub log: Option<Log>,
    pub listen: SocketAddr,
    pub admin: Option<SocketAddr>,
    pub listener_identity: Option<Identity>,
    pub client_ca: Option<PathBuf>,
    pub upstream: ClientOptions,
    pub threads: usize,
    pub forwarding: Forwarding,
    /// The local folder for the files. With a `remote`, it is only the spool.
    pub out: PathBuf,
    pub remote: Option<Remote>,
    pub rotation: Rotation,
    pub retention: Retention,
    pub key: HashKey,
    pub classes: Classes,
    pub class_by: ClassBy,
    /// A header that names a session. It takes precedence over the headers that known clients send.
    pub session_header: Option<HeaderName>,
    /// The replica of a request whose reply lacks `replica_header`.
    pub replica: Option<String>,
    pub replica_header: Option<HeaderName>,
    pub mirroring: Option<Mirroring>,
    pub pseudonyms: bool,
    pub sample: f64,
    pub token_counter: Option<TokenCounter>,
    pub inspection_memory: usize,
}

/// The settings that the forwarding threads read.
#[derive(Clone, Copy)]
pub struct Forwarding {
    pub inject_usage: bool,
    pub preserve_host: bool,
    pub inspection_limit: usize,
    pub client_timeout: Duration,
    pub upstream_timeout: Duration,
    /// How long a reply that has begun, or a tunnel, may stay silent.
    pub idle_timeout: Duration,
}

impl Options {
    /// The defaults, which `tailgate record --help` also states.
    pub fn new(listen: SocketAddr, upstream: ClientOptions, out: PathBuf) -> Self {
        Self {
            reuse_port: false,
            fail_open: false,
            log: None,
            listen,
            admin: None,
            listener_identity: None,
            client_ca: None,
            upstream,
            threads: thread::available_parallelism().map_or(1, |cores| cores.get().min(4)),
            forwarding: Forwarding {
                inject_usage: false,
                preserve_host: false,
                inspection_limit: 64 << 20,
                client_timeout: Duration::from_secs(75),
                upstream_timeout: Duration::from_secs(3600),
                idle_timeout: Duration::from_secs(3600),
            },
            out,
            remote: None,
            rotation: Rotation {
                every: Duration::from_secs(900),
                bytes: 256 << 20,
            },
            retention: Retention::default(),
            key: HashKey::random(),
            classes: Classes::default(),
            class_by: ClassBy::default(),
            session_header: None,
            replica: None,
            replica_header: None,
            mirroring: None,
            pseudonyms: false,
            sample: 1.0,
            token_counter: None,
            inspection_memory: 512 << 20,
        }
    }
}
