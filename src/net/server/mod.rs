//! Listens and serves HTTP/1.1 and HTTP/2, with or without TLS.

#[cfg(test)]
mod against_hyper;
mod body;
mod head;
mod http1;

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

pub use self::body::ClientBody;
pub use self::http1::Takeover;
use super::connect::Socket;
use super::signal::Flag;
use super::{BUFFER_BYTES, BoxError, CONNECTION_WINDOW, STREAM_WINDOW, poll_when_woken};

const MAX_STREAMS: u32 = 10_000;
/// In a drain, a client that has connected and asked nothing yet gets this long to do so.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);

pub fn whole_response(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Tells a connection that waits for its client from one that waits for us. Only the first times
/// out: a model may think for minutes.
#[derive(Default)]
pub struct Activity {
    requests: AtomicUsize,
    waits_for_client: AtomicUsize,
    progress: AtomicU64,
}

/// Counts as a request on its connection while it lives.
pub struct OpenRequest(Arc<Activity>);

/// One direction of a request, which at times can go on only when the client does.
pub struct ClientWait {
    activity: Arc<Activity>,
    waiting: bool,
}

impl OpenRequest {
    fn new(activity: Arc<Activity>) -> Self {
        activity.requests.fetch_add(1, Relaxed);
        activity.progress.fetch_add(1, Relaxed);
        Self(activity)
    }

    pub fn client_wait(&self) -> ClientWait {
        ClientWait {
            activity: self.0.clone(),
            waiting: false,
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, Relaxed);
        self.0.progress.fetch_add(1, Relaxed);
    }
}

impl ClientWait {
    pub fn note(&mut self, waiting: bool, moved_bytes: bool) {
        match (std::mem::replace(&mut self.waiting, waiting), waiting) {
            (false, true) => drop(self.activity.waits_for_client.fetch_add(1, Relaxed)),
            (true, false) => drop(self.activity.waits_for_client.fetch_sub(1, Relaxed)),
            _ => {}
        }
        self.activity
            .progress
            .fetch_add(moved_bytes.into(), Relaxed);
    }
}

impl Drop for ClientWait {
    fn drop(&mut self) {
        self.note(false, false);
    }
}

impl Activity {
    /// Ends when the connection has only waited for its client for `timeout`.
    async fn stalled(&self, timeout: Duration) {
        const CHECKS: u32 = 4;
        let mut quiet_checks = 0;
        let mut seen = 0;
        while quiet_checks < CHECKS {
            tokio::time::sleep(timeout / CHECKS).await;
            let progress = self.progress.load(Relaxed);
            let waits = self.waits_for_client.load(Relaxed) >= self.requests.load(Relaxed);
            quiet_checks = if waits && std::mem::replace(&mut seen, progress) == progress {
                quiet_checks + 1
            } else {
                0
            };
        }
    }
}

#[derive(Clone, Default)]
pub struct ServeOptions {
    pub tls: Option<TlsAcceptor>,
    /// Closes a connection on which the client neither sends nor reads for this long.
    pub client_timeout: Option<Duration>,
    /// Once set, no connection is accepted and open ones close after their current requests.
    pub drain: Flag,
}

/// Serves until drained. Dropping the future cuts every connection.
pub async fn serve<H, F, B>(listener: TcpListener, options: ServeOptions, handler: H)
where
    H: Fn(Request<ClientBody>, OpenRequest) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let mut connections = JoinSet::new();
    let (options, mut draining) = (Arc::new(options.clone()), pin!(options.drain.wait()));
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(connections.spawn(serve_connection(stream, options.clone(), handler.clone()))),
                Err(cause) => {
                    tracing::warn!(%cause, "cannot accept a connection; if files ran out, raise `ulimit -n`");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
            Some(_) = connections.join_next() => {}
            () = &mut draining => break,
        }
    }
    // Closing the socket would reset the connections that wait in its queue.
    if let Ok(listener) = listener.into_std() {
        while let Ok((stream, _)) = listener.accept() {
            if let Ok(stream) = stream
                .set_nonblocking(true)
                .and_then(|()| TcpStream::from_std(stream))
            {
                connections.spawn(serve_connection(stream, options.clone(), handler.clone()));
            }
        }
    }
    while connections.join_next().await.is_some() {}
}

async fn serve_connection<H, F, B>(stream: TcpStream, options: Arc<ServeOptions>, handler: H)
where
    H: Fn(Request<ClientBody>, OpenRequest) -> F + Send + Sync + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    // Without it a small event can wait for the acknowledgement of the one before.
    let _ = stream.set_nodelay(true);
    let activity = Arc::new(Activity::default());
    let mut stalled = pin!(activity.stalled(options.client_timeout.unwrap_or(Duration::MAX)));
    let mut draining = pin!(draining(&options.drain, &activity));
    let socket: Box<dyn Socket> = match &options.tls {
        None => Box::new(stream),
        Some(acceptor) => tokio::select! {
            accepted = Box::pin(acceptor.accept(stream)) => match accepted {
                Ok(stream) => Box::new(stream),
                Err(cause) => return tracing::debug!(kind = %cause.kind(), "a TLS handshake failed"),
            },
            () = &mut stalled => return,
            () = &mut draining => return,
        },
    };
    let handler = |request| handler(request, OpenRequest::new(activity.clone()));
    let closing = AtomicBool::new(false);
    let mut connection = http1::Connection::new(socket);
    let serving = pin!(connection.serve(&handler, &closing));
    // A client that breaks its connection is no error of ours, and its request has its own outcome.
    let served = until_stalled(serving, stalled.as_mut(), draining, |_| {
        closing.store(true, Relaxed)
    })
    .await;
    if let Some(Ok(Some(socket))) = served {
        Box::pin(serve_http2(
            socket,
            handler,
            stalled,
            &options.drain,
            &activity,
        ))
        .await;
    }
}

/// Runs a connection to its end, or until its client has stalled. `close` asks it to end after its
/// open requests.
async fn until_stalled<C: Future>(
    mut connection: Pin<&mut C>,
    mut stalled: Pin<&mut impl Future>,
    draining: Pin<&mut impl Future>,
    close: impl FnOnce(Pin<&mut C>),
) -> Option<C::Output> {
    let has_stalled = poll_when_woken(async {
        tokio::select! {
            _ = &mut stalled => true,
            _ = draining => false,
        }
    });
    tokio::select! {
        biased;
        served = connection.as_mut() => return Some(served),
        has_stalled = has_stalled => if has_stalled { return None },
    }
    close(connection.as_mut());
    tokio::select! {
        served = connection => Some(served),
        _ = stalled => None,
    }
}

async fn serve_http2<F, B>(
    socket: Box<dyn Socket>,
    handler: impl Fn(Request<ClientBody>) -> F,
    stalled: Pin<&mut impl Future>,
    drain: &Flag,
    activity: &Activity,
) where
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let service = service_fn(|request: Request<Incoming>| {
        // Boxed, so that its memory is freed when the reply's head is there and the long part
        // begins.
        let response = Box::pin(handler(request.map(ClientBody::of_http2)));
        async move { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        // A gateway may cancel all of its requests at once, and hyper's 20 would cut the healthy
        // ones.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buf_size(BUFFER_BYTES)
        .max_header_list_size(BUFFER_BYTES as u32);
    let connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    let draining = pin!(draining(drain, activity));
    if let Some(Err(error)) = until_stalled(
        connection,
        stalled,
        draining,
        http2::Connection::graceful_shutdown,
    )
    .await
    {
        log_flood(&error);
    }
}

/// Ends in a drain, once the client has had its chance to ask something.
async fn draining(drain: &Flag, activity: &Activity) {
    drain.wait().await;
    let began = std::time::Instant::now();
    while activity.progress.load(Relaxed) == 0 && began.elapsed() < FIRST_REQUEST_GRACE {
        tokio::time::sleep(FIRST_REQUEST_GRACE / 50).await;
    }
}

/// Other errors are those of a client that broke its connection.
fn log_flood(error: &hyper::Error) {
    let cause = super::http2_cause(error).filter(|cause| cause.is_library());
    if cause.and_then(h2::Error::reason) == Some(h2::Reason::ENHANCE_YOUR_CALM) {
        tracing::warn!(
            "closed an HTTP/2 connection whose client reset more than {MAX_STREAMS} streams at \
             once"
        );
    }
}
