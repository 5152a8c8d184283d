//! An HTTP client for one server. It follows no redirect, uses no proxy, and never sends a request again
//! once any of it was written.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, io};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::{Request, Response, StatusCode, Uri, Version, header};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::task::AbortHandle;

use super::connect::{Connector, HttpVersion};
use super::hear_out::HearOut;
use super::pool::{MAX_AGE, Pool, Pooled};
use super::server::{BUFFER_BYTES, CONNECTION_WINDOW, STREAM_WINDOW};
use super::{BaseUrl, BoxError, tls};
use crate::error::Result;

/// Streams on one HTTP/2 connection, whatever the server allows. With our windows, streams that
/// nobody reads can then never use up the connection's window and stall the rest.
const MAX_STREAMS: usize = 256;

#[derive(Clone, Debug)]
pub struct ClientOptions {
    pub url: BaseUrl,
    pub version: HttpVersion,
    pub connect_timeout: Duration,
    tls: Option<Arc<ClientConfig>>,
}

impl ClientOptions {
    pub fn new(url: BaseUrl, ca: Option<&std::path::Path>, identity: Option<&tls::Identity>) -> Result<Self> {
        if !url.tls && (ca.is_some() || identity.is_some()) {
            return Err(crate::Error::input(format!(
                "certificates were given, but {url} does not use TLS. Write https://"
            )));
        }
        let tls = url.tls.then(|| tls::client_config(ca, identity)).transpose()?.map(Arc::new);
        Ok(Self { url, version: HttpVersion::Http1, connect_timeout: Duration::from_secs(10), tls })
    }
}

/// Why a request got no reply head.
#[derive(Debug)]
pub enum Failure {
    Connect(io::Error),
    /// The connection broke. If it was `reused`, the server may have been closing it as idle.
    Broken {
        cause: hyper::Error,
        reused: bool,
    },
}

impl Failure {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Connect(cause) if cause.kind() == io::ErrorKind::TimedOut)
    }

    /// This machine ran out of files or of ports; the server is not to blame.
    pub fn is_our_limit(&self) -> bool {
        const ENFILE_EMFILE: [i32; 2] = [23, 24];
        matches!(self, Self::Connect(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable
            || cause.raw_os_error().is_some_and(|code| ENFILE_EMFILE.contains(&code)))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connect(cause) => cause.fmt(out),
            // hyper's own words only: a deeper cause can carry bytes from the peer.
            Self::Broken { cause, .. } => cause.fmt(out),
        }
    }
}

struct Http1<B> {
    sender: http1::SendRequest<B>,
    task: AbortHandle,
    opened_at: Instant,
}

impl<B> Pooled for Http1<B> {
    fn is_open(&self) -> bool {
        self.sender.is_ready()
    }

    fn opened_at(&self) -> Instant {
        self.opened_at
    }
}

struct Http2<B> {
    sender: http2::SendRequest<B>,
    max_streams: usize,
    /// Each open stream holds a clone.
    streams: Arc<()>,
    opened_at: Instant,
}

struct Shared<B> {
    url: BaseUrl,
    host: header::HeaderValue,
    version: HttpVersion,
    connector: Connector,
    idle: Mutex<Pool<Http1<B>>>,
    multiplexed: tokio::sync::Mutex<Vec<Http2<B>>>,
}

impl<B> Shared<B> {
    fn idle(&self) -> MutexGuard<'_, Pool<Http1<B>>> {
        self.idle.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

pub struct Client<B>(Arc<Shared<B>>);

impl<B> Clone for Client<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> Client<B>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    /// Must be called inside the runtime that will use it.
    pub fn new(options: &ClientOptions) -> Self {
        let shared = Arc::new(Shared {
            url: options.url.clone(),
            host: options.url.host_header(),
            version: options.version,
            connector: Connector::new(options.url.clone(), options.tls.as_deref(), options.connect_timeout),
            idle: Mutex::default(),
            multiplexed: Vec::new().into(),
        });
        let weak = Arc::downgrade(&shared);
        tokio::spawn(async move {
            while let Some(()) = weak.upgrade().map(|shared| shared.idle().sweep(Instant::now())) {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        });
        Self(shared)
    }

    pub fn url(&self) -> &BaseUrl {
        &self.0.url
    }

    /// Closes the idle connections, so that the next request gets a new one.
    pub fn forget_idle(&self) {
        *self.0.idle() = Pool::default();
    }

    /// Opens connections until `wanted` are idle, so that a burst does not begin with handshakes.
    pub async fn warm(&self, wanted: usize) {
        while self.0.version == HttpVersion::Http1 && self.0.idle().ready() < wanted {
            let Ok(mut connection) = self.open_http1().await else { return };
            if connection.sender.ready().await.is_err() {
                return;
            }
            self.0.idle().put(connection, false, Instant::now());
        }
    }

    /// Sends a request whose URI is a path with its query, the server's prefix included.
    pub async fn send(&self, mut request: Request<B>) -> Result<Response<ReplyBody<B>>, Failure> {
        // An upgrade takes over its connection, which HTTP/2 does not allow.
        let multiplex =
            self.0.version == HttpVersion::Http2 && !request.headers().contains_key(header::UPGRADE);
        if multiplex {
            self.address_for_http2(&mut request);
        } else {
            *request.version_mut() = Version::HTTP_11;
            request.headers_mut().entry(header::HOST).or_insert_with(|| self.0.host.clone());
        }
        loop {
            let (sent, lease, reused) = if multiplex {
                let (mut sender, stream, reused) =
                    Box::pin(self.http2_stream()).await.map_err(Failure::Connect)?;
                (sender.try_send_request(request).await, Lease::Http2 { _stream: stream }, reused)
            } else {
                let idle = self.0.idle().take(Instant::now());
                let reused = idle.is_some();
                let mut connection = match idle {
                    Some(connection) => connection,
                    None => Box::pin(self.open_http1()).await.map_err(Failure::Connect)?,
                };
                let sending = connection.sender.try_send_request(request);
                let lease = Lease::Http1(Http1Lease { connection: Some(connection), shared: self.0.clone() });
                (sending.await, lease, reused)
            };
            request = match sent {
                Ok(response) => return Ok(ReplyBody::attach(response, lease)),
                Err(error) => unsent(error, reused)?,
            };
        }
    }

    fn address_for_http2(&self, request: &mut Request<B>) {
        let host = request.headers_mut().remove(header::HOST);
        let mut parts = request.uri().clone().into_parts();
        parts.scheme = self.0.url.scheme().parse().ok();
        parts.authority = Some(
            host.and_then(|host| host.as_bytes().try_into().ok())
                .unwrap_or_else(|| self.0.url.authority.clone()),
        );
        if let Ok(uri) = Uri::from_parts(parts) {
            *request.uri_mut() = uri;
        }
        *request.version_mut() = Version::HTTP_2;
    }

    async fn open_http1(&self) -> io::Result<Http1<B>> {
        let socket = TokioIo::new(HearOut(self.0.connector.connect(HttpVersion::Http1).await?));
        let (sender, connection) = http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .handshake(socket)
            .await
            .map_err(io::Error::other)?;
        Ok(Http1 {
            sender,
            task: tokio::spawn(connection.with_upgrades()).abort_handle(),
            opened_at: Instant::now(),
        })
    }

    /// At the server's limit on streams, hyper would queue in silence, which would look like latency.
    /// So streams are counted, and another connection is opened when all are full.
    async fn http2_stream(&self) -> io::Result<(http2::SendRequest<B>, Arc<()>, bool)> {
        let asked_at = Instant::now();
        let mut open = self.0.multiplexed.lock().await;
        open.retain(|known| !known.sender.is_closed() && known.opened_at.elapsed() < MAX_AGE);
        if let Some(free) = open.iter().find(|known| Arc::strong_count(&known.streams) <= known.max_streams) {
            return Ok((free.sender.clone(), free.streams.clone(), true));
        }
        let patience =
            self.0.connector.timeout().checked_sub(asked_at.elapsed()).ok_or(io::ErrorKind::TimedOut)?;
        let opened = tokio::time::timeout(patience, self.open_http2()).await??;
        let stream = (opened.sender.clone(), opened.streams.clone(), false);
        open.push(opened);
        Ok(stream)
    }

    async fn open_http2(&self) -> io::Result<Http2<B>> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .initial_max_send_streams(0)
            .max_send_buf_size(BUFFER_BYTES)
            .max_header_list_size(BUFFER_BYTES as u32);
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        let (sender, mut connection) = builder
            .handshake(TokioIo::new(self.0.connector.connect(HttpVersion::Http2).await?))
            .await
            .map_err(io::Error::other)?;
        // hyper gives no signal when the server's settings arrive.
        while connection.current_max_send_streams() == 0 {
            if tokio::time::timeout(Duration::from_millis(1), &mut connection).await.is_ok() {
                return Err(io::Error::other("the server does not speak HTTP/2"));
            }
        }
        let max_streams = connection.current_max_send_streams().min(MAX_STREAMS);
        tokio::spawn(connection);
        Ok(Http2 { sender, max_streams, streams: Arc::new(()), opened_at: Instant::now() })
    }
}

/// The request back, if none of it was written to a connection that turned out to be closed.
fn unsent<B>(mut error: TrySendError<Request<B>>, reused: bool) -> Result<Request<B>, Failure> {
    error
        .take_message()
        .filter(|_| reused)
        .ok_or_else(|| Failure::Broken { cause: error.into_error(), reused })
}

enum Lease<B> {
    Http1(Http1Lease<B>),
    Http2 { _stream: Arc<()> },
    Returned,
}

/// Dropped with its connection still in it, this closes the socket, so the server stops its work.
struct Http1Lease<B> {
    connection: Option<Http1<B>>,
    shared: Arc<Shared<B>>,
}

impl<B> Drop for Http1Lease<B> {
    fn drop(&mut self) {
        if let Some(connection) = &self.connection {
            connection.task.abort();
        }
    }
}

/// A reply's body. Read to its end it frees its connection for reuse; dropped early it closes it.
pub struct ReplyBody<B> {
    incoming: Incoming,
    lease: Lease<B>,
    is_stream: bool,
}

impl<B: Send + 'static> ReplyBody<B> {
    fn attach(response: Response<Incoming>, lease: Lease<B>) -> Response<Self> {
        let upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        response.map(|incoming| {
            let mut body = Self { is_stream: incoming.size_hint().exact().is_none(), incoming, lease };
            if upgraded || body.incoming.is_end_stream() {
                body.release();
            }
            body
        })
    }

    fn release(&mut self) {
        let Lease::Http1(mut lease) = std::mem::replace(&mut self.lease, Lease::Returned) else { return };
        let (Some(mut connection), is_stream) = (lease.connection.take(), self.is_stream) else { return };
        if connection.sender.is_ready() {
            return lease.shared.idle().put(connection, is_stream, Instant::now());
        }
        tokio::spawn(async move {
            if connection.sender.ready().await.is_ok() {
                lease.shared.idle().put(connection, is_stream, Instant::now());
            }
        });
    }
}

impl<B: Send + 'static> Body for ReplyBody<B> {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.incoming).poll_frame(context));
        if frame.as_ref().is_none_or(|frame| {
            frame.as_ref().is_ok_and(|frame| frame.is_trailers() || self.incoming.is_end_stream())
        }) {
            self.release();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}
