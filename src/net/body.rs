//! The body of a server's reply. Read to its end it frees its connection for reuse; dropped early it
//! closes it.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::connect::Socket;
use super::http1::{Connection, Exchange};
use super::pool::Pool;

/// A server that has answered in full gets this long to take the rest of the request.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Idle(Arc<Mutex<Pool<Connection>>>);

impl Idle {
    pub fn lock(&self) -> MutexGuard<'_, Pool<Connection>> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

pub struct ReplyBody<B> {
    source: Source<B>,
    /// No length was declared, even if the whole body happens to be there already.
    is_stream: bool,
}

enum Source<B> {
    Http1(Exchange<B>, Idle),
    /// It counts as a stream of its connection for as long as it holds the `Arc`.
    Http2 {
        incoming: Incoming,
        _stream: Arc<()>,
    },
    Ended,
}

impl<B: Body<Data = Bytes> + Send + Unpin + 'static> ReplyBody<B> {
    pub(super) fn of_http1(exchange: Exchange<B>, headers: &HeaderMap, idle: Idle) -> Self {
        let is_stream = exchange.length().is_none() || headers.contains_key(hyper::header::TRANSFER_ENCODING);
        let mut body = Self { source: Source::Http1(exchange, idle), is_stream };
        body.release_if_ended();
        body
    }

    pub(super) fn of_http2(incoming: Incoming, stream: Arc<()>) -> Self {
        Self {
            is_stream: incoming.size_hint().exact().is_none(),
            source: Source::Http2 { incoming, _stream: stream },
        }
    }

    /// After a switch of protocols: the socket, and what was already read of the new protocol.
    pub fn into_tunnel(self) -> Option<(Box<dyn Socket>, Vec<u8>)> {
        if let Source::Http1(exchange, _) = self.source { Some(exchange.into_tunnel()) } else { None }
    }

    fn release_if_ended(&mut self) {
        if !matches!(&self.source, Source::Http1(exchange, _) if exchange.has_ended()) {
            return;
        }
        let Source::Http1(mut exchange, idle) = std::mem::replace(&mut self.source, Source::Ended) else {
            return;
        };
        if exchange.is_sending() {
            tokio::spawn(tokio::time::timeout(LINGER, poll_fn(move |context| exchange.poll_sent(context))));
        } else if let Some(connection) = exchange.into_reusable() {
            idle.lock().put(connection, self.is_stream, Instant::now());
        }
    }
}

impl<B: Body<Data = Bytes> + Send + Unpin + 'static> Body for ReplyBody<B> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = match &mut self.source {
            Source::Http1(exchange, _) => ready!(exchange.poll_frame(context)),
            Source::Http2 { incoming, .. } => {
                ready!(Pin::new(incoming).poll_frame(context).map_err(io::Error::other))
            }
            Source::Ended => None,
        };
        self.release_if_ended();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Http1(..) => false,
            Source::Http2 { incoming, .. } => incoming.is_end_stream(),
            Source::Ended => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Http2 { incoming, .. } => incoming.size_hint(),
            _ if self.is_stream => SizeHint::new(),
            Source::Http1(exchange, _) => SizeHint::with_exact(exchange.length().unwrap_or(0)),
            Source::Ended => SizeHint::with_exact(0),
        }
    }
}
