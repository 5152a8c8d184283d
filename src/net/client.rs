//! An HTTP client for one server. It follows no redirect, uses no proxy, and never sends a request again
//! once any of it was written.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use bytes::Bytes;
use hyper::body::Body;
use hyper::client::conn::http2;
use hyper::{Request, Response, Uri, Version, header};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;

use super::body::{Idle, ReplyBody};
use super::connect::{Connector, HttpVersion};
use super::http1::{Broke, Connection, Exchange};
use super::pool::{MAX_AGE, Pool};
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
        cause: io::Error,
        reused: bool,
    },
    /// The body that we were given to send broke off.
    Upload,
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
            Self::Connect(cause) | Self::Broken { cause, .. } => cause.fmt(out),
            Self::Upload => out.write_str("the request's body broke off"),
        }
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
    idle: Idle,
    multiplexed: tokio::sync::Mutex<Vec<Http2<B>>>,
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
            idle: Idle::default(),
            multiplexed: Vec::new().into(),
        });
        let weak = Arc::downgrade(&shared);
        tokio::spawn(async move {
            while let Some(()) = weak.upgrade().map(|shared| shared.idle.lock().sweep(Instant::now())) {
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
        *self.0.idle.lock() = Pool::default();
    }

    /// Opens connections until `wanted` are idle, so that a burst does not begin with handshakes.
    pub async fn warm(&self, wanted: usize) {
        while self.0.version == HttpVersion::Http1 && self.0.idle.lock().ready() < wanted {
            let Ok(connection) = self.open_http1().await else { return };
            self.0.idle.lock().put(connection, false, Instant::now());
        }
    }

    /// Sends a request whose URI is a path with its query, the server's prefix included.
    pub async fn send(&self, mut request: Request<B>) -> Result<Response<ReplyBody<B>>, Failure> {
        // An upgrade takes over its connection, which HTTP/2 does not allow.
        if self.0.version == HttpVersion::Http2 && !request.headers().contains_key(header::UPGRADE) {
            return Box::pin(self.send_http2(request)).await;
        }
        request.headers_mut().entry(header::HOST).or_insert_with(|| self.0.host.clone());
        let idle = self.0.idle.lock().take(Instant::now());
        let reused = idle.is_some();
        let connection = match idle {
            Some(connection) => connection,
            None => Box::pin(self.open_http1()).await.map_err(Failure::Connect)?,
        };
        let mut exchange = Exchange::new(connection, request);
        let head = poll_fn(|context| exchange.poll_head(context)).await.map_err(|broke| match broke {
            Broke::Connection(cause) => Failure::Broken { cause, reused },
            Broke::Upload => Failure::Upload,
        })?;
        let body = ReplyBody::of_http1(exchange, &head.headers, self.0.idle.clone());
        Ok(Response::from_parts(head, body))
    }

    async fn send_http2(&self, mut request: Request<B>) -> Result<Response<ReplyBody<B>>, Failure> {
        self.address_for_http2(&mut request);
        loop {
            let (mut sender, stream, reused) = self.http2_stream().await.map_err(Failure::Connect)?;
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => return Ok(response.map(|incoming| ReplyBody::of_http2(incoming, stream))),
                Err(error) => error,
            };
            // It comes back if none of it was written to a connection that turned out to be closed.
            request = error.take_message().filter(|_| reused).ok_or_else(|| match error.into_error() {
                cause if cause.is_user() => Failure::Upload,
                // hyper's own words only: a deeper cause can carry bytes from the peer.
                cause => Failure::Broken { cause: io::Error::other(cause.to_string()), reused },
            })?;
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

    async fn open_http1(&self) -> io::Result<Connection> {
        self.0.connector.connect(HttpVersion::Http1).await.map(Connection::new)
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
