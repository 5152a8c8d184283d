//! The recorder: a transparent proxy that observes a copy of its traffic and keeps a scrubbed row for
//! each inference request.
//!
//! Forwarding threads (`proxy`, `bodies`, `tap`) never wait for the recording. They hand what they saw
//! to the `inspector` thread, which scrubs it and appends to a journal (`sink`); a third thread turns
//! finished journals into Parquet (`folder`), and a fourth may `upload` them. Whatever fails on that side
//! costs a counted row.

mod admin;
mod bodies;
mod budget;
mod folder;
mod headers;
mod inspector;
mod metrics;
mod names;
mod proxy;
mod queue;
mod scrub;
mod sink;
mod tap;
mod tokens;
mod upload;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use folder::Retention;
pub use metrics::Totals;
pub use scrub::HashKey;
pub use sink::Rotation;
pub use tokens::TokenCounter;
pub use upload::Remote;

use crate::error::{Error, Result};
use crate::net::server::{self, ServeOptions};
use crate::net::signal::Flag;
use crate::net::tls::{Identity, ListenerCertificate};
use crate::net::{self, ClientOptions};
use crate::store::{self, s3};
use crate::trace::classes::Classes;
use budget::Budget;
use inspector::Inspector;
use metrics::Metrics;
use queue::Queue;
use upload::Uploader;

const CERTIFICATE_CHECK: Duration = Duration::from_secs(1);

pub struct Options {
    pub listen: SocketAddr,
    pub admin: Option<SocketAddr>,
    pub listener_identity: Option<Identity>,
    pub client_ca: Option<PathBuf>,
    pub upstream: ClientOptions,
    pub threads: usize,
    pub forwarding: Forwarding,
    /// On a disk. With a `remote`, it is only the spool.
    pub out: PathBuf,
    pub remote: Option<Remote>,
    pub rotation: Rotation,
    pub retention: Retention,
    pub key: HashKey,
    pub classes: Classes,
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
}

impl Options {
    /// The defaults, which `tailgate record --help` also states.
    pub fn new(listen: SocketAddr, upstream: ClientOptions, out: PathBuf) -> Self {
        Self {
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
            },
            out,
            remote: None,
            rotation: Rotation { every: Duration::from_secs(900), bytes: 256 << 20 },
            retention: Retention::default(),
            key: HashKey::random(),
            classes: Classes::default(),
            pseudonyms: false,
            sample: 1.0,
            token_counter: None,
            inspection_memory: 512 << 20,
        }
    }
}

/// What every thread of a recorder shares.
struct Shared {
    forwarding: Forwarding,
    classes: Classes,
    keep_reply_text: bool,
    /// Where files wait for their upload, if they are uploaded.
    spool: Option<PathBuf>,
    budget: Arc<Budget>,
    queue: Queue,
    metrics: Arc<Metrics>,
    paused: AtomicBool,
    drain: Flag,
}

pub struct Recorder {
    pub address: SocketAddr,
    pub admin_address: Option<SocketAddr>,
    shared: Arc<Shared>,
    cut: Flag,
    workers: Vec<JoinHandle<()>>,
    inspector: JoinHandle<()>,
    uploader: Option<Uploader>,
}

impl Recorder {
    /// Starts to forward and record. The admin port runs on the caller's runtime.
    pub fn start(options: Options) -> Result<Self> {
        let certificate = options.listener_identity.clone().map(ListenerCertificate::load).transpose()?;
        let tls = certificate
            .as_ref()
            .map(|certificate| certificate.acceptor(options.client_ca.as_deref()))
            .transpose()?;
        let (listener, address) = server::listen(options.listen)?;
        proxy::refuse_loop(address, &options.upstream.url)?;
        let admin = options.admin.map(server::listen).transpose()?;
        // A store that is down must not keep traffic from flowing, so only its settings are checked.
        if let Some(Remote { folder, .. }) = &options.remote {
            s3::Object::at(folder).map_err(|cause| Error::of_access("write into", folder, &cause, ""))?;
        }
        store::claim_folder(&options.out)?;
        let shared = Arc::new(Shared {
            forwarding: options.forwarding,
            classes: options.classes.clone(),
            keep_reply_text: options.token_counter.is_some(),
            spool: options.remote.as_ref().map(|_| options.out.clone()),
            budget: Budget::new(options.inspection_memory),
            queue: Queue::default(),
            metrics: Arc::new(Metrics::new()),
            paused: AtomicBool::new(false),
            drain: Flag::default(),
        });
        let serving = ServeOptions {
            tls,
            client_timeout: Some(options.forwarding.client_timeout),
            drain: shared.drain.clone(),
        };
        let (upstream, threads, cut) = (options.upstream.clone(), options.threads, Flag::default());
        let start_uploads = |remote| Uploader::start(options.out.clone(), remote, shared.metrics.clone());
        let uploader = options.remote.clone().map(start_uploads).transpose().map_err(net::cannot_start)?;
        let inspector = Inspector::start(options, shared.clone()).map_err(net::cannot_start)?;
        let listener = listener.into_std().map_err(net::cannot_start)?;
        let worker = |_| {
            proxy::start_worker(
                listener.try_clone()?,
                serving.clone(),
                upstream.clone(),
                shared.clone(),
                cut.clone(),
            )
        };
        let workers = (0..threads).map(worker).collect::<Result<_, _>>().map_err(net::cannot_start)?;
        if let Some(certificate) = certificate {
            tokio::spawn(keep_renewed(certificate));
        }
        let admin_address = admin.map(|(listener, address)| {
            tokio::spawn(admin::serve(listener, shared.clone()));
            address
        });
        Ok(Self { address, admin_address, shared, cut, workers, inspector, uploader })
    }

    /// Stops accepting, lets requests finish until `deadline` ends, cuts the rest, and writes every row.
    pub async fn stop(self, deadline: impl Future<Output = ()>) -> Totals {
        self.shared.drain.set();
        let mut drained = tokio::task::spawn_blocking(move || {
            self.workers.into_iter().for_each(|worker| drop(worker.join()))
        });
        tokio::select! {
            _ = &mut drained => {}
            () = deadline => {
                tracing::warn!(requests = self.shared.metrics.in_flight.get(), "cutting the requests that are still open");
                self.shared.queue.cutting.store(true, Ordering::Relaxed);
                self.cut.set();
                let _ = drained.await;
            }
        }
        self.shared.queue.close();
        self.inspector.thread().unpark();
        let finish = move || {
            drop(self.inspector.join());
            self.uploader.into_iter().for_each(Uploader::finish);
        };
        let _ = tokio::task::spawn_blocking(finish).await;
        self.shared.metrics.totals()
    }
}

async fn keep_renewed(certificate: Arc<ListenerCertificate>) {
    let mut failing = false;
    loop {
        tokio::time::sleep(CERTIFICATE_CHECK).await;
        let reloaded = certificate.reload();
        match &reloaded {
            Ok(true) => tracing::info!("now serving the renewed certificate"),
            Err(cause) if !failing => tracing::warn!(%cause, "still serving the old certificate"),
            _ => {}
        }
        failing = reloaded.is_err();
    }
}
