//! The body of a server's reply. Read to its end it frees its connection for reuse; dropped early
//! it closes it.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::connect::Socket;
use super::http1::{Connection, Receiving};
use super::pool::Pool;

#[derive(Clone, Default)]
pub struct SharedPool(Arc<Mutex<Pool<Connection>>>);

impl SharedPool {
    pub fn lock(&self) -> MutexGuard<'_, Pool<Connection>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct ReplyBody {
    source: Source,
    /// No length was declared, even if the whole body happens to be there already.
    is_stream: bool,
}

enum Source {
    Http1(Receiving, SharedPool),
    /// It counts as a stream of its connection for as long as it holds the `Arc`.
    Http2 {
        incoming: Incoming,
        _stream: Arc<()>,
    },
    Ended,
}

impl ReplyBody {
    pub(super) fn of_http1(receiving: Receiving, headers: &HeaderMap, idle: SharedPool) -> Self {
        let is_stream =
            receiving.length().is_none() || headers.contains_key(hyper::header::TRANSFER_ENCODING);
        let mut body = Self {
            source: Source::Http1(receiving, idle),
            is_stream,
        };
        body.release_if_ended();
        body
    }

    pub(super) fn of_http2(incoming: Incoming, stream: Arc<()>) -> Self {
        Self {
            is_stream: incoming.size_hint().exact().is_none(),
            source: Source::Http2 {
                incoming,
                _stream: stream,
            },
        }
    }

    /// After a switch of protocols: the socket, and what was already read of the new protocol.
    pub fn into_tunnel(self) -> Option<(Box<dyn Socket>, Vec<u8>)> {
        if let Source::Http1(receiving, _) = self.source {
            Some(receiving.into_tunnel())
        } else {
            None
        }
    }

    fn release_if_ended(&mut self) {
        if !matches!(&self.source, Source::Http1(receiving, _) if receiving.has_ended()) {
            return;
        }
        let Source::Http1(receiving, idle) = std::mem::replace(&mut self.source, Source::Ended)
        else {
            return;
        };
        if let Some(connection) = receiving.finish() {
            idle.lock().put(connection, self.is_stream, Instant::now());
        }
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = match &mut self.source {
            Source::Http1(receiving, _) => ready!(receiving.poll_frame(context)),
            Source::Http2 { incoming, .. } => {
                ready!(
                    Pin::new(incoming)
                        .poll_frame(context)
                        .map_err(io::Error::other)
                )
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
            Source::Http1(receiving, _) => SizeHint::with_exact(receiving.length().unwrap_or(0)),
            Source::Ended => SizeHint::with_exact(0),
        }
    }
}
