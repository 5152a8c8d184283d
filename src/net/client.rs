//! An HTTP client for one server. It follows no redirect, uses no proxy, and never sends a request
//! again once any of it was written.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::body::Body;
use hyper::{Request, Response, header};
use rustls::ClientConfig;

use super::body::{ReplyBody, SharedPool};
use super::connect::{Connector, HttpVersion};
use super::failure::Failure;
use super::http1::{self, Broke, Connection, Sending};
use super::http2::Multiplexer;
use super::{BaseUrl, BoxError, tls};
use crate::error::Result;

/// Connections that are opened ahead wait for the last of them, and a server closes one that is
/// idle.
const WARM_DEADLINE: Duration = Duration::from_secs(2);
const WARM_AT_ONCE: usize = 128;
const SLOW_CONNECTION: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct ClientOptions {
    pub url: BaseUrl,
    pub version: HttpVersion,
    pub connect_timeout: Duration,
    tls: Option<Arc<ClientConfig>>,
}

impl ClientOptions {
    pub fn new(
        url: BaseUrl,
        ca: Option<&std::path::Path>,
        identity: Option<&tls::Identity>,
    ) -> Result<Self> {
        if !url.tls && (ca.is_some() || identity.is_some()) {
            return Err(crate::Error::input(format!(
                "certificates were given, but {url} does not use TLS. Write https://"
            )));
        }
        let tls = url
            .tls
            .then(|| tls::client_config(ca, identity))
            .transpose()?
            .map(Arc::new);
        Ok(Self {
            url,
            version: HttpVersion::Http1,
            connect_timeout: Duration::from_secs(10),
            tls,
        })
    }
}

struct Shared<B> {
    url: BaseUrl,
    host: header::HeaderValue,
    version: HttpVersion,
    connector: Connector,
    idle: SharedPool,
    multiplexed: Multiplexer<B>,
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
            connector: Connector::new(
                options.url.clone(),
                options.tls.as_deref(),
                options.connect_timeout,
            ),
            idle: SharedPool::default(),
            multiplexed: Multiplexer::new(options.url.clone()),
        });
        let weak = Arc::downgrade(&shared);
        tokio::spawn(async move {
            while let Some(()) = weak
                .upgrade()
                .map(|shared| shared.idle.lock().sweep(Instant::now()))
            {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        });
        Self(shared)
    }

    pub fn url(&self) -> &BaseUrl {
        &self.0.url
    }

    /// Gives the next requests new connections, on which a break is certain to be the server's
    /// failure.
    pub fn distrust_kept_connections(&self) {
        self.0.idle.lock().distrust_kept_connections();
    }

    /// Opens connections until `wanted` are idle, so that a burst does not begin with handshakes.
    /// It gives up at the first that fails, and at a deadline.
    pub async fn warm(&self, wanted: usize) {
        if self.0.version != HttpVersion::Http1 {
            return;
        }
        let missing = wanted.saturating_sub(self.0.idle.lock().ready());
        let mut opening = stream::iter(0..missing)
            .map(|_| self.open_http1())
            .buffer_unordered(WARM_AT_ONCE);
        let keep_all = async {
            while let Some(Ok(connection)) = opening.next().await {
                self.0.idle.lock().put_new(connection, Instant::now());
            }
        };
        let _ = tokio::time::timeout(WARM_DEADLINE, keep_all).await;
    }

    /// Sends a request whose URI is a path with its query, the server's prefix included.
    pub async fn send(&self, mut request: Request<B>) -> Result<Response<ReplyBody>, Failure> {
        // An upgrade takes over its connection, which HTTP/2 does not allow.
        if self.0.version == HttpVersion::Http2 && !request.headers().contains_key(header::UPGRADE)
        {
            return Box::pin(self.0.multiplexed.send(&self.0.connector, request)).await;
        }
        request
            .headers_mut()
            .entry(header::HOST)
            .or_insert_with(|| self.0.host.clone());
        let mut sending = Sending::new(request);
        // Before a connection is chosen, so that nothing comes between seeing it open and writing
        // to it. A client that asks first is not told to go on until there is one. Nor is a
        // body read while a connection opens, or a burst of requests would all be in memory
        // at once.
        if !sending.expects_continue && self.0.idle.lock().ready() > 0 {
            sending
                .gather_small_body()
                .await
                .map_err(|_| Failure::Upload)?;
        }
        let idle = self.0.idle.lock().take(Instant::now());
        let (connection, reused) = match idle {
            Some(idle) => idle,
            None => (Box::pin(self.open_for(&mut sending)).await?, false),
        };
        let (head, receiving) =
            http1::ask(connection, sending)
                .await
                .map_err(|broke| match broke {
                    Broke::Connection(cause) => Failure::Broken {
                        cause,
                        may_be_unread: reused,
                    },
                    Broke::Upload => Failure::Upload,
                })?;
        let body = ReplyBody::of_http1(receiving, &head.headers, self.0.idle.clone());
        Ok(Response::from_parts(head, body))
    }

    /// A client that gives up shows only after its body, so that is read if the server is slow to
    /// take a connection.
    async fn open_for(&self, sending: &mut Sending<B>) -> Result<Connection, Failure> {
        let mut opening = pin!(self.open_http1());
        if let Ok(opened) = tokio::time::timeout(SLOW_CONNECTION, &mut opening).await {
            return opened.map_err(Failure::Connect);
        }
        if !sending.expects_continue {
            sending
                .gather_small_body()
                .await
                .map_err(|_| Failure::Upload)?;
        }
        opening.await.map_err(Failure::Connect)
    }

    async fn open_http1(&self) -> io::Result<Connection> {
        self.0
            .connector
            .connect(HttpVersion::Http1)
            .await
            .map(Connection::new)
    }
}
