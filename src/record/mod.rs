//! The recorder: a transparent proxy that observes a copy of its traffic and keeps a scrubbed row
//! for each inference request.
//!
//! Forwarding threads (`proxy`, `bodies`, `tap`) never wait for the recording. They hand what they
//! saw to the `inspector` thread, which scrubs it and appends to a journal (`sink`); a third thread
//! turns finished journals into Parquet (`folder`), and a fourth may `upload` them. Whatever fails
//! on that side costs a counted row.

mod admin;

mod budget;
mod folder;
mod headers;
mod inspection;
mod inspector;
mod options;
mod shared;

pub use options::{Forwarding, Options};
use shared::Shared;
mod log;
mod metrics;
mod mirror;
mod names;
mod proxy;
mod queue;
mod reply_body;
mod request_body;

mod sink;
mod tap;

mod tunnel;
mod upload;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

pub use folder::{Retention, is_recorders};
use inspector::Inspector;
pub use log::Log;
pub use metrics::Totals;
use mirror::Mirrors;
pub use mirror::{Mirror, Mirroring};
pub use sink::Rotation;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
pub use upload::Remote;
use upload::Uploader;

use crate::error::{Error, Result};
use crate::net;
use crate::net::listen::Listeners;
use crate::net::server::ServeOptions;
use crate::net::signal::Flag;
use crate::net::tls::ListenerCertificate;
use crate::store::{self, s3};

const CERTIFICATE_CHECK: Duration = Duration::from_secs(1);
/// How long large bodies are still inspected after a stop's deadline.
const LAST_INSPECTIONS: Duration = Duration::from_millis(750);
/// How long a stop waits for the disk after the last inspections.
const LAST_WRITES: Duration = Duration::from_secs(3);

pub struct Recorder {
    pub address: SocketAddr,
    pub admin_address: Option<SocketAddr>,
    shared: Arc<Shared>,
    cut: Flag,
    workers: Vec<JoinHandle<()>>,
    inspector: JoinHandle<()>,
    uploader: Option<Uploader>,
    mirrors: Option<Mirrors>,
}

impl Recorder {
    /// Starts to forward and record. The admin port runs on the caller's runtime.
    pub fn start(options: Options) -> Result<Self> {
        let certificate = options
            .listener_identity
            .clone()
            .map(ListenerCertificate::load)
            .transpose()?;
        let tls = certificate
            .as_ref()
            .map(|certificate| certificate.acceptor(options.client_ca.as_deref()))
            .transpose()?;
        let mut listeners = Listeners::with_inherited(options.reuse_port);
        let (listener, address) = listeners.listen(options.listen)?;
        proxy::refuse_loop(address, "--upstream", &options.upstream.url)?;
        for mirror in options.mirroring.iter().flat_map(|all| &all.mirrors) {
            proxy::refuse_loop(address, "--mirror", &mirror.target.connection.url)?;
            check_storage(&mirror.out, mirror.remote.as_ref(), options.fail_open)?;
        }
        let admin = options
            .admin
            .map(|address| listeners.listen(address))
            .transpose()?;
        check_storage(&options.out, options.remote.as_ref(), options.fail_open)?;
        let shared = Arc::new(Shared::new(&options));
        let serving = ServeOptions {
            tls,
            client_timeout: Some(options.forwarding.client_timeout),
            drain: shared.drain.clone(),
        };
        let upstream = options.upstream.clone();
        let threads = options.threads;
        let cut = Flag::default();
        // On a shared port, this recorder's "draining" would be taken for its successor's.
        let close_admin = if options.reuse_port {
            shared.drain.clone()
        } else {
            Flag::default()
        };
        let start_uploads =
            |remote| Uploader::start(options.out.clone(), remote, shared.metrics.clone());
        let uploader = options
            .remote
            .clone()
            .map(start_uploads)
            .transpose()
            .map_err(net::cannot_start)?;
        let start_mirrors = |mirroring| Mirrors::start(mirroring, &options, &shared.metrics);
        let mirrors = options.mirroring.as_ref().map(start_mirrors).transpose();
        let (mirrors, copier) = mirrors.map_err(net::cannot_start)?.unzip();
        let inspector =
            Inspector::start(options, shared.clone(), copier).map_err(net::cannot_start)?;
        let worker = |_| {
            proxy::start_worker(
                listener.try_clone()?,
                serving.clone(),
                upstream.clone(),
                shared.clone(),
                cut.clone(),
            )
        };
        let workers = (0..threads)
            .map(worker)
            .collect::<Result<_, _>>()
            .map_err(net::cannot_start)?;
        if let Some(certificate) = certificate {
            tokio::spawn(keep_renewed(certificate));
        }
        let admin_address = admin.as_ref().map(|(_, address)| *address);
        if let Some((listener, _)) = admin {
            let listener =
                tokio::net::TcpListener::from_std(listener).map_err(net::cannot_start)?;
            tokio::spawn(admin::serve(listener, shared.clone(), close_admin));
        }
        Ok(Self {
            address,
            admin_address,
            shared,
            cut,
            workers,
            inspector,
            uploader,
            mirrors,
        })
    }

    /// Stops accepting, and lets requests and their inspection finish for `timeout`, or until
    /// `at_once` is set. Then it cuts the rest, and writes the rows that it has.
    pub async fn stop(self, timeout: Duration, at_once: Flag) -> Totals {
        let Self {
            shared,
            cut,
            workers,
            inspector,
            uploader,
            mirrors,
            ..
        } = self;
        shared.drain.set();
        let deadline = tokio::time::Instant::now() + timeout;
        let out_of_time = async || drop(tokio::time::timeout_at(deadline, at_once.wait()).await);
        let mut drained = spawn_blocking(|| {
            for worker in workers {
                let _ = worker.join();
            }
        });
        if !ends_before(&mut drained, out_of_time()).await {
            tracing::warn!(
                requests = shared.metrics.in_flight.get(),
                "cutting the requests that are still open"
            );
            shared.queue.cutting.store(true, Ordering::Relaxed);
            cut.set();
            let _ = drained.await;
        }

        shared.queue.close();
        inspector.thread().unpark();
        let mut written = spawn_blocking(|| drop(inspector.join()));
        let hurry_and_give_up = async {
            out_of_time().await;
            shared.queue.hurry();
            sleep(LAST_INSPECTIONS).await;
            shared.queue.give_up();
            sleep(LAST_WRITES).await;
        };
        if !ends_before(&mut written, hurry_and_give_up).await {
            tracing::warn!(
                "the last file is not finished; its journal can be read, and the next start seals \
                 it"
            );
        }
        let mut uploaders = Vec::from_iter(uploader);
        if let Some(mut mirrors) = mirrors {
            let cut_and_give_up = async {
                out_of_time().await;
                mirrors.cut.set();
                sleep(LAST_WRITES).await;
            };
            let threads = std::mem::take(&mut mirrors.threads);
            let join = || threads.into_iter().for_each(|thread| drop(thread.join()));
            ends_before(&mut spawn_blocking(join), cut_and_give_up).await;
            uploaders.append(&mut mirrors.uploaders);
        }
        let finish = |uploader: Uploader| {
            let at_once = at_once.clone();
            spawn_blocking(move || uploader.finish(|| at_once.is_set()))
        };
        futures_util::future::join_all(uploaders.into_iter().map(finish)).await;
        shared.metrics.totals()
    }
}

/// Checks that rows can be stored, and claims the folder for them.
fn check_storage(out: &std::path::Path, remote: Option<&Remote>, fail_open: bool) -> Result<()> {
    // A store that is down must not keep traffic from flowing, so only its settings are checked.
    if let Some(Remote { folder, .. }) = remote {
        s3::Object::at(folder)
            .map_err(|cause| Error::of_access("write into", folder, &cause, ""))?;
    }
    match store::claim_folder(out) {
        Err(cause) if fail_open => {
            tracing::error!(
                %cause,
                "traffic is forwarded, and rows are dropped until the folder can be written"
            );
            Ok(())
        }
        claimed => claimed,
    }
}

async fn ends_before(
    work: &mut tokio::task::JoinHandle<()>,
    deadline: impl Future<Output = ()>,
) -> bool {
    tokio::select! {
        biased;
        _ = work => true,
        () = deadline => false,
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
