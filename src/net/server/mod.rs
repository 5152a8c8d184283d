//! Listens and serves HTTP/1.1 and HTTP/2 with hyper, with or without TLS.

mod activity;
mod socket;

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use self::activity::Activity;
pub use self::activity::{ClientWait, OpenRequest};
use self::socket::ClientSocket;
use super::connect::Socket;
use super::signal::Flag;
use super::{BUFFER_BYTES, BoxError, CONNECTION_WINDOW, STREAM_WINDOW, poll_when_woken};

const MAX_STREAMS: u32 = 10_000;
/// The first read of a connection is this small. It shows the protocol and mostly holds the head,
/// and a burst of new connections leaves its bodies with the kernel until the upstream takes them.
const FIRST_READ_BYTES: usize = 512;
const HTTP2_PREFACE_START: &[u8] = b"PRI ";
/// In a drain, a client that has connected and asked nothing yet gets this long to do so.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
/// Before a connection is cut, hyper gets this long to read what has already arrived on it.
const LAST_READ_GRACE: Duration = Duration::from_millis(250);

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

#[derive(Clone, Default)]
pub struct ServeOptions {
    pub tls: Option<TlsAcceptor>,
    /// Closes a connection on which the client neither sends nor reads for this long.
    pub client_timeout: Option<Duration>,
    /// Once set, no connection is accepted and open ones close after their current requests.
    pub drain: Flag,
}

/// What all connections of a listener share.
struct Server<H> {
    options: ServeOptions,

    handler: H,
}

/// Serves until drained. Dropping the future cuts every connection.
pub async fn serve<H, F, B>(listener: TcpListener, options: ServeOptions, handler: H)
where
    H: Fn(Request<Incoming>, OpenRequest) -> F + Send + Sync + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let server = Arc::new(Server { options, handler });
    let mut connections = JoinSet::new();
    let mut draining = pin!(server.options.drain.wait());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = connections.join_next() => continue,
            () = &mut draining => break,
        };
        match accepted {
            Ok((stream, _)) => {
                connections.spawn(serve_connection(server.clone(), stream));
            }
            Err(cause) => {
                let advice = "cannot accept a connection; if files ran out, raise `ulimit -n`";
                tracing::warn!(%cause, "{advice}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    for stream in take_backlog(listener) {
        connections.spawn(serve_connection(server.clone(), stream));
    }
    while connections.join_next().await.is_some() {}
}

fn http1_settings() -> http1::Builder {
    let mut http = http1::Builder::new();
    http.auto_date_header(false)
        .max_buf_size(BUFFER_BYTES)
        .max_header_size(BUFFER_BYTES);
    http
}

fn http2_settings() -> http2::Builder<TokioExecutor> {
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        // A gateway may cancel all of its requests at once. At hyper's default of 20 resets, that
        // would close the connection and cut the healthy streams on it.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buf_size(BUFFER_BYTES)
        .max_header_list_size(BUFFER_BYTES as u32);
    http
}

/// Closes the listener, and gives the connections that waited in its queue. Closing alone would
/// reset them.
fn take_backlog(listener: TcpListener) -> Vec<TcpStream> {
    let mut streams = Vec::new();
    let Ok(listener) = listener.into_std() else {
        return streams;
    };
    while let Ok((stream, _)) = listener.accept() {
        if stream.set_nonblocking(true).is_ok() {
            streams.extend(TcpStream::from_std(stream));
        }
    }
    streams
}

async fn serve_connection<H, F, B>(server: Arc<Server<H>>, stream: TcpStream)
where
    H: Fn(Request<Incoming>, OpenRequest) -> F + Send + Sync + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let options = &server.options;
    // Without it a small event can wait for the acknowledgement of the one before.
    let _ = stream.set_nodelay(true);
    let (socket, watch) = socket::watch(stream);
    let activity = Arc::new(Activity::default());
    let mut client_is_gone = pin!(async {
        tokio::select! {
            () = activity.stalled(options.client_timeout.unwrap_or(Duration::MAX)) => {}
            () = watch.client_closed() => Box::pin(sleep(LAST_READ_GRACE)).await,
        }
    });
    let mut draining = pin!(draining(&options.drain, &activity));
    let opened = tokio::select! {
        opened = Box::pin(open(socket, options.tls.as_ref())) => opened,
        () = &mut client_is_gone => return,
        () = &mut draining => return,
    };
    let Some(socket) = opened else { return };
    let is_http2 = socket.buffer().starts_with(HTTP2_PREFACE_START);
    let service = service_fn(|request| {
        // The box frees the handler's memory when the reply's head is there and the stream begins.
        let open = OpenRequest::new(activity.clone());
        let response = Box::pin((server.handler)(request, open));
        async move { Ok::<_, Infallible>(response.await) }
    });
    let socket = TokioIo::new(socket);
    let ends = Ends {
        client_is_gone,
        draining,
        activity: &activity,
    };
    // Each is boxed, so that a connection takes only the memory of its own protocol.
    if is_http2 {
        let connection = Box::pin(http2_settings().serve_connection(socket, service));
        ends.run(connection, http2::Connection::graceful_shutdown)
            .await;
    } else {
        let connection = Box::pin(
            http1_settings()
                .serve_connection(socket, service)
                .with_upgrades(),
        );
        ends.run(connection, http1::UpgradeableConnection::graceful_shutdown)
            .await;
    }
}

/// Makes the TLS handshake, if any, and waits for the client's first bytes.
async fn open(
    socket: ClientSocket,
    tls: Option<&TlsAcceptor>,
) -> Option<BufReader<Box<dyn Socket>>> {
    let socket: Box<dyn Socket> = match tls {
        None => Box::new(socket),
        Some(acceptor) => match Box::pin(acceptor.accept(socket)).await {
            Ok(stream) => Box::new(stream),
            Err(cause) => {
                tracing::debug!(kind = %cause.kind(), "a TLS handshake failed");
                return None;
            }
        },
    };
    let mut socket = BufReader::with_capacity(FIRST_READ_BYTES, socket);
    socket.fill_buf().await.ok()?;
    Some(socket)
}

/// What ends a connection before its client closes it in good order.
struct Ends<'a, G, D> {
    client_is_gone: Pin<&'a mut G>,
    draining: Pin<&'a mut D>,
    activity: &'a Activity,
}

impl<G: Future<Output = ()>, D: Future<Output = ()>> Ends<'_, G, D> {
    /// Runs a connection to its end. In a drain, `close` asks it to end after its open requests.
    async fn run<C>(mut self, mut connection: Pin<Box<C>>, close: fn(Pin<&mut C>))
    where
        C: Future<Output = hyper::Result<()>>,
    {
        let interruption = poll_when_woken(async {
            tokio::select! {
                () = &mut self.client_is_gone => Interruption::ClientIsGone,
                () = &mut self.draining => Interruption::Drain,
            }
        });
        let interruption = tokio::select! {
            biased;
            served = connection.as_mut() => return log_flood(served),
            interruption = interruption => interruption,
        };
        if interruption == Interruption::Drain {
            close(connection.as_mut());
            tokio::select! {
                served = connection => log_flood(served),
                () = self.client_is_gone => {}
                () = Box::pin(never_asked(self.activity)) => {}
            }
        }
    }
}

#[derive(PartialEq)]
enum Interruption {
    ClientIsGone,
    Drain,
}

/// Ends in a drain, once the client has had its chance to ask something.
async fn draining(drain: &Flag, activity: &Activity) {
    drain.wait().await;
    let began = Instant::now();
    while !activity.has_seen_request() && began.elapsed() < FIRST_REQUEST_GRACE {
        sleep(FIRST_REQUEST_GRACE / 50).await;
    }
}

/// Ends only for a client that has sent no whole request. hyper's shutdown would wait for the rest
/// of half a request line, and hold up the drain.
async fn never_asked(activity: &Activity) {
    sleep(LAST_READ_GRACE).await;
    if activity.has_seen_request() {
        std::future::pending().await
    }
}

/// Logs a connection that was closed for too many resets. Any other error is that of a client which
/// broke its connection, and its request has its own outcome.
fn log_flood(served: hyper::Result<()>) {
    let Err(error) = served else { return };
    let cause = super::http2_cause(&error).filter(|cause| cause.is_library());
    if cause.and_then(h2::Error::reason) == Some(h2::Reason::ENHANCE_YOUR_CALM) {
        tracing::warn!(
            "closed an HTTP/2 connection whose client reset more than {MAX_STREAMS} streams at \
             once"
        );
    }
}
