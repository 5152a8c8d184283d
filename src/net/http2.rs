//! The client's side of HTTP/2: hyper's connections, as many as the open streams need.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::Body;
use hyper::client::conn::http2;
use hyper::{Request, Response, Uri, Version, header};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use super::connect::{Connector, HttpVersion};
use super::pool::MAX_AGE;
use super::{
    BUFFER_BYTES, BaseUrl, BoxError, CONNECTION_WINDOW, Failure, ReplyBody, STREAM_WINDOW,
};

/// The most streams on one connection, even if the server allows more. `CONNECTION_WINDOW` is
/// larger than this many `STREAM_WINDOW`s, so unread streams cannot use it up and stall the rest.
const MAX_STREAMS: usize = 256;

struct Connection<B> {
    sender: http2::SendRequest<B>,
    max_streams: usize,
    /// Each open stream holds a clone, so the strong count is the number of open streams plus one.
    stream_counter: Arc<()>,
    opened_at: Instant,
}

/// Whether the server said that it did not process the request, which is then safe to retry. It
/// says so with a graceful GOAWAY or with REFUSED_STREAM.
fn was_not_begun(error: &hyper::Error) -> bool {
    super::http2_cause(error).is_some_and(|cause| {
        let harmless = if cause.is_go_away() {
            h2::Reason::NO_ERROR
        } else {
            h2::Reason::REFUSED_STREAM
        };
        cause.is_remote() && cause.reason() == Some(harmless)
    })
}

fn failure_of(cause: hyper::Error) -> Failure {
    if cause.is_user() {
        return Failure::Upload;
    }
    Failure::Broken {
        // Only hyper's own message is kept, because its source can carry bytes from the peer.
        cause: io::Error::other(cause.to_string()),
        may_be_unread: was_not_begun(&cause),
    }
}

pub struct Multiplexer<B> {
    url: BaseUrl,
    open: tokio::sync::Mutex<Vec<Connection<B>>>,
}

impl<B> Multiplexer<B>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    pub fn new(url: BaseUrl) -> Self {
        Self {
            url,
            open: Vec::new().into(),
        }
    }

    pub async fn send(
        &self,
        connector: &Connector,
        mut request: Request<B>,
    ) -> Result<Response<ReplyBody>, Failure> {
        self.set_http2_uri(&mut request);
        loop {
            let (mut sender, stream, reused) = self
                .reserve_stream(connector)
                .await
                .map_err(Failure::Connect)?;
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => {
                    return Ok(response.map(|incoming| ReplyBody::of_http2(incoming, stream)));
                }
                Err(error) => error,
            };
            // hyper returns the request if the connection closed before any of it was written. It
            // is retried only if that connection was reused. Otherwise a server that closes every
            // new connection would keep this loop going forever.
            request = match error.take_message() {
                Some(unsent) if reused => unsent,
                _ => return Err(failure_of(error.into_error())),
            };
        }
    }

    /// HTTP/2 takes the scheme and the host from the URI, so the `Host` header is moved there.
    fn set_http2_uri(&self, request: &mut Request<B>) {
        let host = request.headers_mut().remove(header::HOST);
        let mut parts = request.uri().clone().into_parts();
        parts.scheme = self.url.scheme().parse().ok();
        parts.authority = Some(
            host.and_then(|host| host.as_bytes().try_into().ok())
                .unwrap_or_else(|| self.url.authority.clone()),
        );
        if let Ok(uri) = Uri::from_parts(parts) {
            *request.uri_mut() = uri;
        }
        *request.version_mut() = Version::HTTP_2;
    }

    /// At the server's limit on streams, hyper would queue in silence, which would look like
    /// latency. So streams are counted, and another connection is opened when all are full.
    ///
    /// Returns the sender, the guard that counts the stream, and whether the connection is reused.
    async fn reserve_stream(
        &self,
        connector: &Connector,
    ) -> io::Result<(http2::SendRequest<B>, Arc<()>, bool)> {
        let asked_at = Instant::now();
        let mut open = self.open.lock().await;
        open.retain(|known| !known.sender.is_closed() && known.opened_at.elapsed() < MAX_AGE);
        if let Some(free) = open
            .iter()
            .find(|known| Arc::strong_count(&known.stream_counter) <= known.max_streams)
        {
            return Ok((free.sender.clone(), free.stream_counter.clone(), true));
        }
        // Other requests hold the lock while they connect, so that wait counts against the timeout.
        let timeout = connector
            .timeout()
            .checked_sub(asked_at.elapsed())
            .ok_or(io::ErrorKind::TimedOut)?;
        let opened = tokio::time::timeout(timeout, Self::open(connector)).await??;
        let stream = (opened.sender.clone(), opened.stream_counter.clone(), false);
        open.push(opened);
        Ok(stream)
    }

    async fn open(connector: &Connector) -> io::Result<Connection<B>> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .initial_max_send_streams(0)
            .max_send_buf_size(BUFFER_BYTES)
            .max_header_list_size(BUFFER_BYTES as u32);
        builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let (sender, mut connection) = builder
            .handshake(TokioIo::new(connector.connect(HttpVersion::Http2).await?))
            .await
            .map_err(io::Error::other)?;
        // hyper gives no signal when the server's SETTINGS arrive. The stream limit was set to
        // start at zero, so the connection is polled until the server raises it.
        while connection.current_max_send_streams() == 0 {
            if tokio::time::timeout(Duration::from_millis(1), &mut connection)
                .await
                .is_ok()
            {
                return Err(io::Error::other("the server does not speak HTTP/2"));
            }
        }
        let max_streams = connection.current_max_send_streams().min(MAX_STREAMS);
        tokio::spawn(connection);
        Ok(Connection {
            sender,
            max_streams,
            stream_counter: Arc::new(()),
            opened_at: Instant::now(),
        })
    }
}
