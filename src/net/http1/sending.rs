//! Writes a request, in as few system calls as its body's arrival allows.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame};
use hyper::header::{self, HeaderName};
use hyper::{HeaderMap, Method, Request};
use tokio::io::AsyncWrite;

use super::head;
use crate::net::{has_token, header_tokens};

/// No more of the body is taken while this much is unwritten.
const GATHERED_BYTES: usize = 64 << 10;
const MAX_SLICES: usize = 16;
/// A server that merges trailers into headers would let these overrule what was checked in the
/// head.
const NEVER_TRAILERS: [&str; 16] = [
    "authorization",
    "cache-control",
    "connection",
    "content-encoding",
    "content-length",
    "content-range",
    "content-type",
    "host",
    "keep-alive",
    "max-forwards",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// The trailers that may be sent after a head with these fields.
fn trailers_declared_in(fields: &HeaderMap) -> Vec<HeaderName> {
    let names =
        header_tokens(fields, header::TRAILER).filter_map(|name| name.parse::<HeaderName>().ok());
    names
        .filter(|name| !NEVER_TRAILERS.contains(&name.as_str()))
        .collect()
}

pub enum Unsent {
    /// The server has closed. It may have refused a large request early, and its answer may still
    /// be read.
    SocketClosed,
    BodyBroke,
}

pub struct Sending<B> {
    /// `None` once it has ended.
    body: Option<B>,
    /// What the declared length still lacks; `None` if the body goes in chunks.
    missing: Option<u64>,
    unwritten: VecDeque<Bytes>,
    declared_trailers: Vec<HeaderName>,
    pub expects_continue: bool,
    pub asks_head: bool,
    pub asks_close: bool,
}

impl<B: Body<Data = Bytes> + Unpin> Sending<B> {
    pub fn new(request: Request<B>) -> Self {
        let (head, body) = request.into_parts();
        let missing = if body.is_end_stream() {
            Some(0)
        } else {
            body.size_hint().exact()
        };

        Self {
            body: Some(body),
            missing,
            declared_trailers: trailers_declared_in(&head.headers),
            expects_continue: head.headers.contains_key(header::EXPECT),
            asks_head: head.method == Method::HEAD,
            asks_close: has_token(&head.headers, header::CONNECTION, "close"),
            unwritten: [head::write_request(head, missing).into()].into(),
        }
    }

    /// The rest of a small body has mostly arrived already, and one more turn brings it into the
    /// first write.
    pub async fn gather_small_body(&mut self) -> Result<(), Unsent> {
        let mut has_waited = false;
        poll_fn(|context| {
            self.gather(context)?;
            let is_nearly_whole = self
                .missing
                .is_some_and(|missing| (1..GATHERED_BYTES as u64).contains(&missing));
            if !is_nearly_whole || has_waited {
                return Poll::Ready(Ok(()));
            }
            has_waited = true;
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await
    }

    fn unwritten_bytes(&self) -> usize {
        self.unwritten.iter().map(Bytes::len).sum()
    }

    fn gather(&mut self, context: &mut Context<'_>) -> Result<(), Unsent> {
        while self.unwritten.len() < MAX_SLICES
            && self.unwritten_bytes() < GATHERED_BYTES
            && let Some(body) = &mut self.body
        {
            let polled = if body.is_end_stream() {
                Poll::Ready(None)
            } else {
                Pin::new(body).poll_frame(context)
            };
            let Poll::Ready(frame) = polled else { break };
            let frame = frame.transpose().map_err(|_| Unsent::BodyBroke)?;
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => self.add_data(data)?,
                Some(Err(trailers)) => {
                    self.add_end(&trailers.into_trailers().unwrap_or_default())?
                }
                None => self.add_end(&HeaderMap::new())?,
            }
        }
        Ok(())
    }

    fn add_data(&mut self, data: Bytes) -> Result<(), Unsent> {
        // An empty chunk would end the body.
        if data.is_empty() {
            return Ok(());
        }
        if let Some(missing) = &mut self.missing {
            *missing = missing
                .checked_sub(data.len() as u64)
                .ok_or(Unsent::BodyBroke)?;
            self.unwritten.push_back(data);
        } else {
            let size_line = format!("{:x}\r\n", data.len());
            self.unwritten
                .extend([size_line.into(), data, Bytes::from_static(b"\r\n")]);
        }
        Ok(())
    }

    fn add_end(&mut self, trailers: &HeaderMap) -> Result<(), Unsent> {
        match self.missing {
            Some(0) => {}
            Some(_) => return Err(Unsent::BodyBroke),
            None => {
                let declared = trailers
                    .iter()
                    .filter(|(name, _)| self.declared_trailers.contains(name));
                let mut end = b"0\r\n".to_vec();
                head::write_fields(declared, &mut end);
                self.unwritten.push_back(end.into());
            }
        }
        self.body = None;
        Ok(())
    }

    pub fn poll(
        &mut self,
        socket: &mut (impl AsyncWrite + Unpin),
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Unsent>> {
        loop {
            self.gather(context)?;
            if self.unwritten.is_empty() {
                ready!(Pin::new(&mut *socket).poll_flush(context))
                    .map_err(|_| Unsent::SocketClosed)?;
                return if self.body.is_none() {
                    Poll::Ready(Ok(()))
                } else {
                    Poll::Pending
                };
            }
            let mut slices = [IoSlice::new(&[]); MAX_SLICES];
            for (slice, bytes) in slices.iter_mut().zip(&self.unwritten) {
                *slice = IoSlice::new(bytes);
            }
            let filled = &slices[..self.unwritten.len().min(MAX_SLICES)];
            let written = ready!(Pin::new(&mut *socket).poll_write_vectored(context, filled));
            let mut written = written
                .ok()
                .filter(|bytes| *bytes > 0)
                .ok_or(Unsent::SocketClosed)?;
            while let Some(whole) = self.unwritten.pop_front_if(|bytes| bytes.len() <= written) {
                written -= whole.len();
            }
            if let Some(partly_written) = self.unwritten.front_mut() {
                partly_written.advance(written);
            }
        }
    }
}
