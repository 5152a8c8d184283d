//! The client's side of an HTTP/1.1 connection, driven by whoever waits for the reply.
//!
//! hyper's client is not used, because it needs a task for each connection, passes every chunk
//! through a channel, and keeps buffers that a streamed reply leaves idle nearly all the time. Here
//! a streamed event costs one read into a buffer that the whole thread shares, and no second task
//! is woken.

#[cfg(test)]
mod against_hyper;
mod framing;
mod head;
mod sending;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use framing::{Framing, Malformed};
use hyper::StatusCode;
use hyper::body::{Body, Frame};
use hyper::http::response;
pub use sending::Sending;
use sending::Unsent;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::task::AbortHandle;

use super::BUFFER_BYTES;
use super::connect::Socket;
use super::pool::Pooled;

const READ_BYTES: usize = 64 << 10;

/// A server that has answered in full, and keeps the connection, gets this long to take the rest of
/// the request.
const LINGER: Duration = Duration::from_secs(30);

pub struct Connection {
    socket: Box<dyn Socket>,
    opened_at: Instant,
}

impl Connection {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self {
            socket,
            opened_at: Instant::now(),
        }
    }

    /// Reads once and passes the bytes to `take`. The slice is empty if the server has closed.
    fn poll_read<T>(
        &mut self,
        context: &mut Context<'_>,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Poll<io::Result<T>> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BYTES]));
        BUFFER.with_borrow_mut(|buffer| {
            let mut buffer = ReadBuf::new(buffer);
            ready!(Pin::new(&mut self.socket).poll_read(context, &mut buffer))?;
            Poll::Ready(Ok(take(buffer.filled())))
        })
    }
}

impl Pooled for Connection {
    /// A read on a healthy idle connection blocks. Data, an error or EOF makes it unusable.
    fn is_open(&mut self) -> bool {
        // Without `unconstrained`, a task that has used up tokio's cooperative budget would get
        // `Pending` even from a closed socket.
        let reading = pin!(tokio::task::coop::unconstrained(self.socket.read_u8()));
        reading
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    }

    fn opened_at(&self) -> Instant {
        self.opened_at
    }
}

/// What failed before the head of the reply arrived.
pub enum Broke {
    Connection(io::Error),
    /// The caller's request body gave an error, so the connection is not at fault.
    Upload,
}

impl From<io::Error> for Broke {
    fn from(cause: io::Error) -> Self {
        Self::Connection(cause)
    }
}

impl From<Malformed> for io::Error {
    fn from(_: Malformed) -> Self {
        Self::new(ErrorKind::InvalidData, "the answer is not valid HTTP")
    }
}

fn closed_early() -> io::Error {
    io::Error::new(
        ErrorKind::UnexpectedEof,
        "the connection closed before the answer was complete",
    )
}

/// Sends a request and returns once the head of its reply has arrived. It reads while it writes,
/// because a server may answer before it has read the whole request.
pub async fn ask<B>(
    mut connection: Connection,
    sending: Sending<B>,
) -> Result<(response::Parts, Receiving), Broke>
where
    B: Body<Data = Bytes> + Send + Unpin + 'static,
{
    let is_head_request = sending.asks_head;
    let mut is_reusable = !sending.asks_close;
    let mut sending = Some(sending);
    let mut wire = Vec::new();

    let head = poll_fn(|context| {
        if let Some(request) = &mut sending
            && let Poll::Ready(sent) = request.poll(&mut connection.socket, context)
        {
            if matches!(sent, Err(Unsent::BodyBroke)) {
                return Poll::Ready(Err(Broke::Upload));
            }
            // A failed write is not an error yet. The server may have refused the request early,
            // and its answer can still be read.
            sending = None;
            is_reusable = is_reusable && sent.is_ok();
        }
        loop {
            let before = wire.len();
            ready!(connection.poll_read(context, |bytes| wire.extend_from_slice(bytes)))?;
            if wire.len() == before {
                return Poll::Ready(Err(closed_early().into()));
            }
            if let Some(head) = take_head(&mut wire).map_err(io::Error::from)? {
                return Poll::Ready(Ok(head));
            }
        }
    })
    .await?;
    let (framing, stays_open) = head::framing(&head, is_head_request).map_err(io::Error::from)?;
    let mut receiving = Receiving {
        connection,
        upload: Upload(None),
        framing,
        held: Vec::new(),
        is_malformed: false,
        is_reusable: is_reusable && stays_open,
    };
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        receiving.framing = Framing::UntilClosed;
        receiving.held = wire;
        return Ok((head, receiving));
    }
    let mut body = Vec::with_capacity(wire.len());
    let left_over = receiving.framing.feed(&wire, &mut body).map(<[u8]>::len);
    receiving.hold(left_over, body);
    if let Some(sending) = sending {
        receiving = receiving.while_sending(sending);
    }
    Ok((head, receiving))
}

/// Takes the reply's final head out of `wire`, and skips interim ones such as `102 Processing`. A
/// server may send any number of those while it works, and the caller's timeout bounds the wait.
fn take_head(wire: &mut Vec<u8>) -> Result<Option<response::Parts>, Malformed> {
    let mut used = 0;
    while let Some((head, length)) = head::read_reply(&wire[used..])? {
        if length > BUFFER_BYTES {
            return Err(Malformed);
        }
        used += length;
        if head.status == StatusCode::SWITCHING_PROTOCOLS || !head.status.is_informational() {
            wire.drain(..used);
            return Ok(Some(head));
        }
    }
    wire.drain(..used);
    if wire.len() > BUFFER_BYTES {
        Err(Malformed)
    } else {
        Ok(None)
    }
}

/// The task that writes the rest of a request which was answered early. Dropping this ends it.
struct Upload(Option<AbortHandle>);

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(task) = &self.0 {
            task.abort();
        }
    }
}

/// A reply after its head. Dropping it closes the connection, so the server stops its work.
pub struct Receiving {
    connection: Connection,
    upload: Upload,
    framing: Framing,
    /// Bytes of the body that were read and not yet handed on.
    held: Vec<u8>,
    is_malformed: bool,
    is_reusable: bool,
}

impl Receiving {
    /// Moves the rest of the upload to its own task. The server has answered early, and the upload
    /// must continue whether or not anyone reads the reply.
    fn while_sending<B: Body<Data = Bytes> + Send + Unpin + 'static>(
        mut self,
        mut sending: Sending<B>,
    ) -> Self {
        let (reading, mut writing) = tokio::io::split(self.connection.socket);
        self.connection.socket = Box::new(tokio::io::join(reading, tokio::io::sink()));
        let upload = tokio::spawn(async move {
            if poll_fn(|context| sending.poll(&mut writing, context))
                .await
                .is_err()
            {
                let _ = writing.shutdown().await;
            }
        });
        Self {
            upload: Upload(Some(upload.abort_handle())),
            ..self
        }
    }

    /// Stores the body bytes of one read. `left_over` counts the bytes after the end of the body.
    /// No request asked for those, so a connection that has any is not reused.
    fn hold(&mut self, left_over: Result<usize, Malformed>, body: Vec<u8>) {
        self.held = body;
        self.is_malformed = left_over.is_err();
        self.is_reusable &= left_over == Ok(0);
    }

    /// Returns the body bytes of one read as one frame. If the body is malformed, the valid bytes
    /// are returned first, and the error on the next call.
    pub fn poll_frame(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        while self.held.is_empty() {
            if self.is_malformed {
                return Poll::Ready(Some(Err(Malformed.into())));
            }
            if self.framing.has_ended() {
                let Framing::Trailed(fields) = std::mem::replace(&mut self.framing, Framing::ENDED)
                else {
                    return Poll::Ready(None);
                };
                return Poll::Ready(Some(Ok(Frame::trailers(*fields))));
            }
            let decode_body = |wire: &[u8]| {
                if wire.is_empty() {
                    return None;
                }
                let mut body = Vec::with_capacity(wire.len());
                let left_over = self.framing.feed(wire, &mut body).map(<[u8]>::len);
                Some((left_over, body))
            };
            match ready!(self.connection.poll_read(context, decode_body))? {
                Some((left_over, body)) => self.hold(left_over, body),
                None if self.framing == Framing::UntilClosed => self.framing = Framing::ENDED,
                None => return Poll::Ready(Some(Err(closed_early()))),
            }
        }
        // A boxed slice has no spare capacity, so `Bytes` takes it without a second allocation.
        Poll::Ready(Some(Ok(Frame::data(
            std::mem::take(&mut self.held).into_boxed_slice().into(),
        ))))
    }

    /// Whether all of the reply has been handed on.
    pub fn has_ended(&self) -> bool {
        self.framing == Framing::ENDED && self.held.is_empty()
    }

    /// The bytes still to be handed on, if the reply declared its length.
    pub fn length(&self) -> Option<u64> {
        self.framing
            .length()
            .map(|left| left + self.held.len() as u64)
    }

    /// Returns the connection if it can serve another request. Call this only after the whole reply
    /// has been read.
    pub fn finish(self) -> Option<Connection> {
        let Self {
            connection,
            upload,
            is_reusable,
            ..
        } = self;
        // The upload task owns the write half of the socket, so the connection cannot be reused.
        if is_reusable && upload.0.is_some() {
            tokio::spawn(async move {
                tokio::time::sleep(LINGER).await;
                drop(upload);
            });
            return None;
        }
        is_reusable.then_some(connection)
    }

    /// Returns the socket after `101 Switching Protocols`, with the bytes of the new protocol that
    /// were already read.
    pub fn into_tunnel(self) -> (Box<dyn Socket>, Vec<u8>) {
        (self.connection.socket, self.held)
    }
}
