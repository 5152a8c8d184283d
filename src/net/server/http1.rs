//! The server's side of an HTTP/1 connection.
//!
//! hyper's keeps 16 KiB of buffers for each connection, which a stream leaves idle nearly all the
//! time. Here a connection holds only the bytes that are on their way. `against_hyper` checks that
//! both read requests alike.

use std::future::poll_fn;
use std::io::{self, Cursor, Write};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use hyper::{Request, Response, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::sync::mpsc;

use super::body::{ClientBody, Continue, SharedInbound};
use super::head::{self, Encoding, Terms};
use crate::net::http1::READ_BYTES;
use crate::net::http1::head::write_fields;
use crate::net::{BUFFER_BYTES, Socket};

/// A burst of new connections leaves its bodies with the kernel until there is somewhere to send
/// them.
const FIRST_READ: usize = 1 << 10;
/// No more of a reply is taken while this much is unwritten.
const GATHERED_BYTES: usize = 64 << 10;
const MOST_UNWANTED_READS: usize = 4;
const HTTP2_GREETING: &[u8] = b"PRI * HTTP/2";

/// Put among the extensions of a `101` reply, it gets the client's socket once that reply is
/// written.
#[derive(Clone)]
pub struct Takeover(pub mpsc::Sender<Box<dyn Socket>>);

pub struct Connection {
    inbound: SharedInbound,
    unwritten: Vec<u8>,
    needs_flush: bool,
    is_new: bool,
}

/// A body that outlives its connection must not keep the socket open.
impl Drop for Connection {
    fn drop(&mut self) {
        drop(self.take_socket());
        self.inbound
            .lock()
            .body_task
            .take()
            .into_iter()
            .for_each(Waker::wake);
    }
}

#[expect(
    clippy::large_enum_variant,
    reason = "it is taken apart at once, and is nearly always the large one"
)]
enum Next {
    Request(Request<ClientBody>, Terms),
    Refusal(StatusCode),
    Http2,
    End,
}

impl Connection {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self {
            inbound: SharedInbound::new(socket),
            unwritten: Vec::new(),
            needs_flush: false,
            is_new: true,
        }
    }

    /// Serves until the client leaves, or `closing` is set and no request is open. Gives the socket
    /// back if the client speaks HTTP/2. Whoever sets `closing` must poll this again.
    pub async fn serve<F, B>(
        &mut self,
        handler: impl Fn(Request<ClientBody>) -> F,
        closing: &AtomicBool,
    ) -> io::Result<Option<Box<dyn Socket>>>
    where
        F: Future<Output = Response<B>>,
        B: Body<Data = Bytes> + Unpin,
    {
        loop {
            // Boxed, so that the memory for a request is freed when the reply's head is there and
            // the long part begins.
            let (reply, stays_open, takeover) =
                match Box::pin(self.begin_reply(&handler, closing)).await? {
                    Begun::Reply {
                        reply,
                        stays_open,
                        takeover,
                    } => (reply, stays_open, takeover),
                    Begun::Http2 => return Ok(Some(self.take_socket())),
                    Begun::Nothing => break,
                };
            let mut reply = Some(reply);
            poll_fn(|context| self.poll_reply(&mut reply, context)).await?;
            if let Some(Takeover(taker)) = takeover {
                // If the taker is gone, the socket closes.
                let _ = taker.try_send(self.take_socket());
                return Ok(None);
            }
            if !poll_fn(|context| self.poll_end_of_request(context)).await || !stays_open {
                break;
            }
        }
        poll_fn(|context| self.poll_flush(context)).await?;
        poll_fn(|context| Pin::new(&mut self.inbound.lock().socket).poll_shutdown(context)).await?;
        Ok(None)
    }

    /// Reads a request, and gathers the head of its reply.
    async fn begin_reply<F, B>(
        &mut self,
        handler: &impl Fn(Request<ClientBody>) -> F,
        closing: &AtomicBool,
    ) -> io::Result<Begun<B>>
    where
        F: Future<Output = Response<B>>,
        B: Body,
    {
        let mut searched = 0;
        let (mut answering, mut terms) =
            match poll_fn(|context| self.poll_request(&mut searched, closing, context)).await {
                Next::Request(request, terms) => (Box::pin(handler(request)), terms),
                Next::Http2 => return Ok(Begun::Http2),
                Next::End => return Ok(Begun::Nothing),
                Next::Refusal(status) => {
                    write!(
                        self.unwritten,
                        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
                    )?;
                    return Ok(Begun::Nothing);
                }
            };
        let answer = poll_fn(|context| match answering.as_mut().poll(context) {
            Poll::Ready(response) => Poll::Ready(Ok(response)),
            Poll::Pending => self.poll_while_answering(context).map(Err),
        });
        let (mut parts, body) = answer.await?.into_parts();
        self.inbound.lock().go_on = Continue::NotOwed;
        terms.stays_open &= !closing.load(Relaxed);
        let takeover = parts
            .extensions
            .remove()
            .filter(|_| parts.status == StatusCode::SWITCHING_PROTOCOLS);
        let length = if body.is_end_stream() {
            Some(0)
        } else {
            body.size_hint().exact()
        };
        let encoding = head::write_reply(parts, length, &mut terms, &mut self.unwritten);
        Ok(Begun::Reply {
            reply: (body, encoding),
            stays_open: terms.stays_open,
            takeover,
        })
    }

    /// `searched` is how many of the held bytes are known to hold no whole head.
    fn poll_request(
        &mut self,
        searched: &mut usize,
        closing: &AtomicBool,
        context: &mut Context<'_>,
    ) -> Poll<Next> {
        let mut inbound = self.inbound.lock();
        let head = loop {
            let empty_lines = inbound
                .held
                .iter()
                .take_while(|byte| b"\r\n".contains(byte))
                .count();
            inbound.consume(empty_lines);
            let held = &inbound.held;
            // A head that comes a byte at a time is parsed once for each line, and not for each
            // byte.
            let is_worth_parsing =
                *searched == 0 || held[*searched..].contains(&b'\n') || held.len() > BUFFER_BYTES;
            match if is_worth_parsing {
                head::read_request(held)
            } else {
                Ok(None)
            } {
                Ok(Some(head)) => break head,
                Ok(None) => *searched = held.len(),
                Err(_) if self.is_new && held.starts_with(HTTP2_GREETING) => {
                    return Poll::Ready(Next::Http2);
                }
                Err(status) => return Poll::Ready(Next::Refusal(status)),
            }
            match inbound.poll_fill(context, if self.is_new { FIRST_READ } else { READ_BYTES }) {
                Poll::Ready(Ok(())) => {}
                Poll::Pending if *searched > 0 || !closing.load(Relaxed) => return Poll::Pending,
                Poll::Pending | Poll::Ready(Err(_)) => return Poll::Ready(Next::End),
            }
        };
        self.is_new = false;
        inbound.consume(head.bytes);
        let body = ClientBody::of_http1(&self.inbound, &head.framing);
        inbound.body_is_open = !body.is_end_stream();
        inbound.go_on = if head.expects_continue {
            Continue::WhenWanted
        } else {
            Continue::NotOwed
        };
        inbound.framing = head.framing;
        inbound.connection_task = Some(context.waker().clone());
        Poll::Ready(Next::Request(
            Request::from_parts(head.parts, body),
            head.terms,
        ))
    }

    /// Ready only if the connection fails.
    fn poll_while_answering(&mut self, context: &mut Context<'_>) -> Poll<io::Error> {
        let mut inbound = self.inbound.lock();
        if inbound.go_on == Continue::Due {
            inbound.go_on = Continue::NotOwed;
            self.unwritten
                .extend_from_slice(b"HTTP/1.1 100 Continue\r\n\r\n");
        }
        drop(inbound);
        match self.poll_flush(context) {
            Poll::Ready(Err(cause)) => Poll::Ready(cause),
            _ => self.poll_client_left(context),
        }
    }

    /// A client that leaves must end the work on its request at once, and not at our next write.
    fn poll_client_left(&self, context: &mut Context<'_>) -> Poll<io::Error> {
        let mut inbound = self.inbound.lock();
        // Until the body has ended its reader has the socket. A next request that came early waits
        // its turn. Some clients send an empty line after a body.
        let is_blank =
            |held: &[u8]| held.len() <= 4 && held.iter().all(|byte| b"\r\n".contains(byte));
        while !inbound.body_is_open && inbound.framing.has_ended() && is_blank(&inbound.held) {
            if let Err(cause) = ready!(inbound.poll_fill(context, READ_BYTES)) {
                return Poll::Ready(cause);
            }
        }
        Poll::Pending
    }

    /// `reply` becomes `None` when its body has ended.
    fn poll_reply<B: Body<Data = Bytes> + Unpin>(
        &mut self,
        reply: &mut Option<(B, Encoding)>,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let gathered = self.gather(reply, context);
            let flushed = self.poll_flush(context)?;
            // What came before a fault is written before it, as far as the socket takes it at once.
            let is_full = gathered?;
            match flushed {
                Poll::Ready(()) if reply.is_none() => return Poll::Ready(Ok(())),
                Poll::Ready(()) if is_full => {}
                _ => return self.poll_client_left(context).map(Err),
            }
        }
    }

    /// Takes what the body has ready, and says whether it stopped for lack of room.
    fn gather<B: Body<Data = Bytes> + Unpin>(
        &mut self,
        reply: &mut Option<(B, Encoding)>,
        context: &mut Context<'_>,
    ) -> io::Result<bool> {
        while let Some((body, encoding)) = reply {
            let frame = match encoding {
                Encoding::Length(0) => None,
                _ if body.is_end_stream() => None,
                _ if self.unwritten.len() >= GATHERED_BYTES => return Ok(true),
                _ => match Pin::new(body).poll_frame(context) {
                    Poll::Ready(frame) => {
                        frame.transpose().map_err(|_| io::ErrorKind::BrokenPipe)?
                    }
                    Poll::Pending => break,
                },
            };
            if encode(frame, encoding, &mut self.unwritten)? {
                *reply = None;
            }
        }
        Ok(false)
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unwritten.is_empty() && !self.needs_flush {
            return Poll::Ready(Ok(()));
        }
        let socket = &mut self.inbound.lock().socket;
        self.needs_flush = true;
        while !self.unwritten.is_empty() {
            match ready!(Pin::new(&mut *socket).poll_write(context, &self.unwritten))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                all if all == self.unwritten.len() => self.unwritten = Vec::new(),
                some => drop(self.unwritten.drain(..some)),
            }
        }
        ready!(Pin::new(socket).poll_flush(context))?;
        self.needs_flush = false;
        Poll::Ready(Ok(()))
    }

    /// Waits for whoever still reads the request's body. False if it is not known where the next
    /// request begins.
    fn poll_end_of_request(&self, context: &mut Context<'_>) -> Poll<bool> {
        let mut inbound = self.inbound.lock();
        if inbound.body_is_open {
            return Poll::Pending;
        }
        // A small body that nobody wanted has mostly arrived already.
        for _ in 0..MOST_UNWANTED_READS {
            if inbound.is_broken || inbound.framing.has_ended() {
                break;
            }
            if !matches!(inbound.poll_body(context), Poll::Ready(None | Some(Ok(_)))) {
                return Poll::Ready(false);
            }
        }
        Poll::Ready(inbound.framing.has_ended())
    }

    /// The socket, with what was read and not used put back.
    fn take_socket(&mut self) -> Box<dyn Socket> {
        let mut inbound = self.inbound.lock();
        let socket = std::mem::replace(&mut inbound.socket, Box::new(tokio::io::empty()));
        if inbound.held.is_empty() || inbound.body_is_open {
            return socket;
        }
        let (reading, writing) = tokio::io::split(socket);
        Box::new(tokio::io::join(
            Cursor::new(std::mem::take(&mut inbound.held)).chain(reading),
            writing,
        ))
    }
}

enum Begun<B> {
    Reply {
        reply: (B, Encoding),
        stays_open: bool,
        takeover: Option<Takeover>,
    },
    Http2,
    Nothing,
}

/// Adds a frame to `out`, and says whether the body is over. `None` is its end.
fn encode(
    frame: Option<Frame<Bytes>>,
    encoding: &mut Encoding,
    out: &mut Vec<u8>,
) -> io::Result<bool> {
    let wrong_length = || io::Error::other("the body is not as long as it said");
    match (frame.map(Frame::into_data), encoding) {
        (Some(Ok(data)), _) if data.is_empty() => {}
        (Some(Ok(data)), Encoding::Chunked(_)) => {
            out.reserve(data.len() + 32);
            write!(out, "{:X}\r\n", data.len())?;
            out.extend_from_slice(&data);
            out.extend_from_slice(b"\r\n");
        }
        (Some(Ok(data)), Encoding::Length(left)) => {
            *left = left
                .checked_sub(data.len() as u64)
                .ok_or_else(wrong_length)?;
            out.extend_from_slice(&data);
        }
        (Some(Ok(data)), Encoding::UntilClosed) => out.extend_from_slice(&data),
        (last, Encoding::Chunked(declared)) => {
            let trailers = last
                .and_then(|last| last.err()?.into_trailers().ok())
                .unwrap_or_default();
            out.extend_from_slice(b"0\r\n");
            write_fields(
                trailers.iter().filter(|(name, _)| declared.contains(name)),
                out,
            );
            return Ok(true);
        }
        (_, Encoding::Length(0) | Encoding::UntilClosed) => return Ok(true),
        (_, Encoding::Length(_)) => return Err(wrong_length()),
    }
    Ok(false)
}
