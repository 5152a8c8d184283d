//! The client's side of an HTTP/1.1 connection, driven by whoever waits for the reply.
//!
//! hyper's needs a task for each connection, hands every chunk over through a channel, and keeps buffers
//! that a stream leaves idle nearly all the time. Here an event is one read into a buffer that the whole
//! thread shares, and no second task is woken.

mod framing;
mod head;
mod sending;

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use bytes::Bytes;
use framing::{Framing, Malformed};
use hyper::body::{Body, Frame};
use hyper::http::response;
use hyper::{Method, Request, StatusCode};
use sending::{Sending, Unsent};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use super::connect::Socket;
use super::pool::Pooled;
use super::server::BUFFER_BYTES;

const READ_BYTES: usize = 64 << 10;

pub struct Connection {
    socket: Box<dyn Socket>,
    opened_at: Instant,
}

impl Connection {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self { socket, opened_at: Instant::now() }
    }

    /// Gives `take` the bytes of one read; none if the server has closed.
    fn poll_read<T>(
        &mut self,
        context: &mut Context<'_>,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Poll<io::Result<T>> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BYTES]));
        BUFFER.with_borrow_mut(|buffer| {
            let mut buffer = ReadBuf::new(buffer);
            Pin::new(&mut self.socket).poll_read(context, &mut buffer).map_ok(|()| take(buffer.filled()))
        })
    }
}

impl Pooled for Connection {
    /// An idle connection has nothing to read, not even its end.
    fn is_open(&mut self) -> bool {
        let reading = pin!(tokio::task::coop::unconstrained(self.socket.read_u8()));
        reading.poll(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    fn opened_at(&self) -> Instant {
        self.opened_at
    }
}

pub enum Broke {
    Connection(io::Error),
    /// The body that we were given to send.
    Upload,
}

impl From<Malformed> for io::Error {
    fn from(_: Malformed) -> Self {
        Self::new(ErrorKind::InvalidData, "the answer is not valid HTTP")
    }
}

fn closed_early() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection closed before the answer was complete")
}

/// One request and its reply. Dropping it closes the connection, so the server stops its work.
pub struct Exchange<B> {
    connection: Connection,
    /// A server may answer before it has read all, so this can outlast the reply's head.
    sending: Option<Box<Sending<B>>>,
    asks_head: bool,
    framing: Framing,
    /// Read and not handed on: first the start of the head, then the body's bytes that came with it.
    held: Vec<u8>,
    is_malformed: bool,
    is_reusable: bool,
}

impl<B: Body<Data = Bytes> + Unpin> Exchange<B> {
    pub fn new(connection: Connection, request: Request<B>) -> Self {
        Self {
            connection,
            asks_head: request.method() == Method::HEAD,
            sending: Some(Box::new(Sending::new(request))),
            framing: Framing::UntilClosed,
            held: Vec::new(),
            is_malformed: false,
            is_reusable: true,
        }
    }

    /// Ready once no more of the request will be written.
    pub fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Broke>> {
        let Some(sending) = &mut self.sending else { return Poll::Ready(Ok(())) };
        let sent = ready!(sending.poll(&mut self.connection.socket, context));
        (self.sending, self.is_reusable) = (None, self.is_reusable && sent.is_ok());
        Poll::Ready(if matches!(sent, Err(Unsent::BodyBroke)) { Err(Broke::Upload) } else { Ok(()) })
    }

    pub fn poll_head(&mut self, context: &mut Context<'_>) -> Poll<Result<response::Parts, Broke>> {
        let _ = self.poll_sent(context)?;
        loop {
            if let Some(head) = self.take_head().map_err(|fault| Broke::Connection(fault.into()))? {
                return Poll::Ready(Ok(head));
            }
            let before = self.held.len();
            let read = ready!(self.connection.poll_read(context, |bytes| self.held.extend_from_slice(bytes)));
            read.and_then(|()| if self.held.len() > before { Ok(()) } else { Err(closed_early()) })
                .map_err(Broke::Connection)?;
        }
    }

    fn take_head(&mut self) -> Result<Option<response::Parts>, Malformed> {
        while !self.held.is_empty() {
            let Some((head, length)) = head::read_reply(&self.held)? else { break };
            self.held.drain(..length);
            if head.status == StatusCode::SWITCHING_PROTOCOLS {
                return Ok(Some(head));
            }
            if !head.status.is_informational() {
                let (framing, stays_open) = head::framing(&head, self.asks_head)?;
                let (wire, mut body) = (std::mem::take(&mut self.held), Vec::new());
                (self.framing, self.is_reusable) = (framing, self.is_reusable && stays_open);
                let left_over = self.framing.feed(&wire, &mut body).map(<[u8]>::len);
                self.note(left_over, body);
                return Ok(Some(head));
            }
        }
        if self.held.len() > BUFFER_BYTES { Err(Malformed) } else { Ok(None) }
    }

    fn note(&mut self, left_over: Result<usize, Malformed>, body: Vec<u8>) {
        (self.held, self.is_malformed) = (body, left_over.is_err());
        self.is_reusable &= left_over == Ok(0);
    }

    /// All that one read brought is one frame. What came before a fault is handed on before it.
    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if matches!(self.poll_sent(context), Poll::Ready(Err(_))) {
            return Poll::Ready(Some(Err(io::Error::other("the request's body broke off"))));
        }
        while self.held.is_empty() {
            if self.is_malformed {
                return Poll::Ready(Some(Err(Malformed.into())));
            }
            if self.framing.has_ended() {
                let Framing::Trailed(fields) = std::mem::replace(&mut self.framing, Framing::ENDED) else {
                    return Poll::Ready(None);
                };
                return Poll::Ready(Some(Ok(Frame::trailers(*fields))));
            }
            let unframe = |wire: &[u8]| {
                let mut body = Vec::with_capacity(wire.len());
                (!wire.is_empty()).then(|| (self.framing.feed(wire, &mut body).map(<[u8]>::len), body))
            };
            match ready!(self.connection.poll_read(context, unframe))? {
                Some((left_over, body)) => self.note(left_over, body),
                None if self.framing == Framing::UntilClosed => self.framing = Framing::ENDED,
                None => return Poll::Ready(Some(Err(closed_early()))),
            }
        }
        // Without spare room, `Bytes` needs no second allocation.
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.held).into_boxed_slice().into()))))
    }

    /// Whether all of the reply has been handed on.
    pub fn has_ended(&self) -> bool {
        self.framing == Framing::ENDED && self.held.is_empty()
    }

    pub fn is_sending(&self) -> bool {
        self.sending.is_some()
    }

    /// The bytes still to be handed on, if the reply declared its length.
    pub fn length(&self) -> Option<u64> {
        if let Framing::Length(left) = self.framing { Some(left + self.held.len() as u64) } else { None }
    }

    pub fn into_reusable(self) -> Option<Connection> {
        (self.is_reusable && self.has_ended() && !self.is_sending()).then_some(self.connection)
    }

    /// After a switch of protocols: the socket, and what was already read of the new protocol.
    pub fn into_tunnel(self) -> (Box<dyn Socket>, Vec<u8>) {
        (self.connection.socket, self.held)
    }
}
