//! The body of a client's request. Over HTTP/1 whoever polls it reads the socket, so it takes no
//! buffer and no second task.

use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::io::AsyncReadExt;

use crate::net::Socket;
use crate::net::http1::framing::Framing;
use crate::net::http1::{READ_BYTES, poll_read};

/// The most of a long body that one read takes.
const LARGEST_PIECE: u64 = 256 << 10;

/// What a connection's task shares with the body of its current request, which another task may
/// hold.
pub(super) struct Inbound {
    pub socket: Box<dyn Socket>,
    /// Read, and not yet used.
    pub held: BytesMut,
    pub framing: Framing,
    /// The body has not ended, and someone may still read it.
    pub body_is_open: bool,
    /// The body was malformed or cut short, so nothing after it can be trusted.
    pub is_broken: bool,
    pub go_on: Continue,
    /// Each side leaves its waker here while it waits for the other.
    pub connection_task: Option<Waker>,
    pub body_task: Option<Waker>,
}

/// A client that expects `100 Continue` is told so only once its body is wanted.
#[derive(PartialEq)]
pub(super) enum Continue {
    NotOwed,
    WhenWanted,
    Due,
}

#[derive(Clone)]
pub(super) struct SharedInbound(Arc<Mutex<Inbound>>);

impl SharedInbound {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self(Arc::new(Mutex::new(Inbound {
            socket,
            held: BytesMut::new(),
            framing: Framing::ENDED,
            body_is_open: false,
            is_broken: false,
            go_on: Continue::NotOwed,
            connection_task: None,
            body_task: None,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Inbound> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

type Polled = Poll<Option<io::Result<Frame<Bytes>>>>;

impl Inbound {
    /// Adds one read to `held`. The end of the stream is an error, since it is never what a reader
    /// waits for.
    pub fn poll_fill(&mut self, context: &mut Context<'_>, most: usize) -> Poll<io::Result<()>> {
        let held = &mut self.held;
        let keep = |bytes: &[u8]| (held.extend_from_slice(bytes), bytes.len()).1;
        Poll::Ready(
            match ready!(poll_read(&mut self.socket, context, most, keep))? {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                _ => Ok(()),
            },
        )
    }

    /// As `poll_fill`, but spares a long body the copy out of the thread's buffer.
    fn poll_long_piece(&mut self, context: &mut Context<'_>, left: u64) -> Poll<io::Result<()>> {
        let mut piece = BytesMut::with_capacity(left.min(LARGEST_PIECE) as usize);
        if ready!(pin!(self.socket.read_buf(&mut piece)).poll(context))? == 0 {
            return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        // Whoever keeps the piece would keep its spare room too.
        self.held = if piece.len() * 3 > piece.capacity() * 2 {
            piece
        } else {
            BytesMut::from(&piece[..])
        };
        Poll::Ready(Ok(()))
    }

    /// Frees the memory with the last byte, so that a quiet connection holds none.
    pub fn consume(&mut self, bytes: usize) {
        if bytes == self.held.len() {
            self.held = BytesMut::new()
        } else {
            self.held.advance(bytes)
        }
    }

    pub fn poll_body(&mut self, context: &mut Context<'_>) -> Polled {
        while !self.framing.has_ended() {
            match self.framing.length() {
                _ if !self.held.is_empty() => {}
                Some(left) if left > READ_BYTES as u64 => {
                    ready!(self.poll_long_piece(context, left))?
                }
                _ => ready!(self.poll_fill(context, READ_BYTES))?,
            }
            let data = match &mut self.framing {
                Framing::Length(left) if self.held.len() as u64 <= *left => {
                    *left -= self.held.len() as u64;
                    std::mem::take(&mut self.held).freeze()
                }
                framing => {
                    let mut data = Vec::new();
                    let left_over = framing
                        .feed(&self.held, &mut data)
                        .map_err(io::Error::from)?
                        .len();
                    self.consume(self.held.len() - left_over);
                    data.into_boxed_slice().into()
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        Poll::Ready(match std::mem::replace(&mut self.framing, Framing::ENDED) {
            Framing::Trailed(fields) => Some(Ok(Frame::trailers(*fields))),
            _ => None,
        })
    }

    /// `running` is the task that calls, which needs no waking.
    fn wake_connection(&self, running: &Waker) {
        self.connection_task
            .iter()
            .filter(|task| !task.will_wake(running))
            .for_each(Waker::wake_by_ref);
    }
}

pub struct ClientBody(Source);

enum Source {
    Http1 {
        inbound: SharedInbound,
        missing: Option<u64>,
    },
    Http2(Incoming),
    /// It lets go of the connection at its end, and so cannot read the next request's bytes.
    Ended,
}

impl ClientBody {
    pub(super) fn of_http1(inbound: &SharedInbound, framing: &Framing) -> Self {
        let missing = framing.length();
        Self(if missing == Some(0) {
            Source::Ended
        } else {
            Source::Http1 {
                inbound: inbound.clone(),
                missing,
            }
        })
    }

    pub(super) fn of_http2(incoming: Incoming) -> Self {
        Self(Source::Http2(incoming))
    }
}

impl Drop for ClientBody {
    fn drop(&mut self) {
        if let Source::Http1 { inbound, .. } = &self.0 {
            let mut inbound = inbound.lock();
            inbound.body_is_open = false;
            inbound.wake_connection(Waker::noop());
        }
    }
}

impl Body for ClientBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let (mut inbound, missing) = match &mut self.0 {
            Source::Http1 { inbound, missing } => (inbound.lock(), missing),
            Source::Http2(incoming) => {
                return Pin::new(incoming)
                    .poll_frame(context)
                    .map_err(io::Error::other);
            }
            Source::Ended => return Poll::Ready(None),
        };
        if inbound.go_on == Continue::WhenWanted {
            inbound.go_on = Continue::Due;
            inbound.wake_connection(context.waker());
        }
        let Poll::Ready(frame) = inbound.poll_body(context) else {
            inbound.body_task = Some(context.waker().clone());
            return Poll::Pending;
        };
        *missing = inbound.framing.length();
        inbound.is_broken = matches!(frame, Some(Err(_)));
        if *missing == Some(0) || inbound.is_broken {
            inbound.body_is_open = false;
            inbound.wake_connection(context.waker());
            drop(inbound);
            self.0 = Source::Ended;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Source::Http1 { .. } => false,
            Source::Http2(incoming) => incoming.is_end_stream(),
            Source::Ended => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Source::Http1 { missing, .. } => {
                missing.map_or_else(SizeHint::new, SizeHint::with_exact)
            }
            Source::Http2(incoming) => incoming.size_hint(),
            Source::Ended => SizeHint::with_exact(0),
        }
    }
}
