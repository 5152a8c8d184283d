//! A reply's body on its way from the upstream to the client. Each frame is passed on when it
//! comes, and the next is read only when that one was taken, so a slow client slows the upstream.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep};

use super::metrics::InFlight;
use super::tap::Tap;
use crate::net::server::{ClientWait, OpenRequest};
use crate::net::{BoxError, ReplyBody};
use crate::trace::Outcome;
use crate::wire::Ending;
use crate::wire::usage_injection::UsageFilter;

/// A frame, an error, or `None` for the body's end.
type Next = Option<Result<Frame<Bytes>, BoxError>>;

/// Notices an upstream that has sent nothing for too long. An event costs it no timer of its own.
struct Silence {
    timeout: Duration,
    since: Option<Instant>,
    alarm: Option<Pin<Box<Sleep>>>,
}

impl Silence {
    /// To be polled whenever the upstream has nothing to give.
    fn poll_too_long(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let deadline = *self.since.get_or_insert_with(Instant::now) + self.timeout;
        let alarm = self
            .alarm
            .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
        loop {
            ready!(alarm.as_mut().poll(context));
            if alarm.deadline() >= deadline {
                return Poll::Ready(());
            }
            alarm.as_mut().reset(deadline);
        }
    }
}

pub struct Download {
    upstream: ReplyBody,
    /// Dropped while still here, it records that the client left.
    tap: Option<Tap>,
    /// The upstream marks the end of this body only by closing, so its framing cannot show a
    /// break.
    pub ends_by_closing: bool,
    pub usage_filter: Option<Box<UsageFilter>>,
    /// What follows the bytes that the filter still held when the upstream's body ended.
    deferred: Option<Next>,
    wait: ClientWait,
    silence: Silence,
    flushed_before_break: bool,
    _open: OpenRequest,
    _in_flight: InFlight,
}

impl Download {
    pub fn new(
        upstream: ReplyBody,
        tap: Option<Tap>,
        open: OpenRequest,
        in_flight: InFlight,
        idle_timeout: Duration,
    ) -> Self {
        let wait = open.client_wait();
        let mut download = Self {
            upstream,
            tap,
            ends_by_closing: false,
            usage_filter: None,
            deferred: None,
            wait,
            silence: Silence {
                timeout: idle_timeout,
                since: None,
                alarm: None,
            },
            flushed_before_break: false,
            _open: open,
            _in_flight: in_flight,
        };
        if download.upstream.is_end_stream() {
            download.end(Ending::BodyEnded);
        }
        download
    }

    fn end(&mut self, ending: Ending) {
        if let Some(tap) = self.tap.take() {
            tap.end(ending);
        }
    }

    fn closed_mid_stream(&mut self) -> bool {
        if !self.ends_by_closing {
            return false;
        }
        let tap = self.tap.take();
        tap.and_then(|tap| tap.end_with_outcome(Ending::BodyEnded)) == Some(Outcome::Truncated)
    }

    fn pass(&mut self, data: Bytes) -> Bytes {
        if let Some(tap) = &mut self.tap {
            tap.feed(&data, self.upstream.is_end_stream());
        }
        // hyper does not ask again after the last byte of a body of known length.
        if self.upstream.is_end_stream() {
            self.end(Ending::BodyEnded);
        }
        match &mut self.usage_filter {
            Some(filter) => filter.filter(&data).into(),
            None => data,
        }
    }

    /// The upstream's next frame that has anything in it for the client.
    fn poll_upstream(&mut self, context: &mut Context<'_>) -> Poll<Next> {
        loop {
            let Poll::Ready(frame) = Pin::new(&mut self.upstream).poll_frame(context) else {
                ready!(self.silence.poll_too_long(context));
                self.end(Ending::TimedOut);
                return Poll::Ready(self.finish(Some(Err("the upstream fell silent".into()))));
            };
            self.silence.since = None;
            let last = match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => {
                    let passed = self.pass(data);
                    if passed.is_empty() {
                        continue;
                    }
                    return Poll::Ready(Some(Ok(Frame::data(passed))));
                }
                Some(Ok(Err(trailers))) => Some(Ok(trailers)),
                Some(Err(cause)) => Some(Err(cause.into())),
                None if self.closed_mid_stream() => {
                    Some(Err("the upstream closed mid-stream".into()))
                }
                None => None,
            };
            return Poll::Ready(self.finish(last));
        }
    }

    /// Records how the body ended. What the filter still holds goes to the client before `last`.
    fn finish(&mut self, last: Next) -> Next {
        let broke = matches!(last, Some(Err(_)));
        self.end(if broke {
            Ending::ConnectionBroke
        } else {
            Ending::BodyEnded
        });
        let held = self
            .usage_filter
            .take()
            .map(|mut filter| filter.take_rest())
            .unwrap_or_default();
        if held.is_empty() && !broke {
            return last;
        }
        self.deferred = Some(last);
        Some(Ok(Frame::data(held.into())))
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Next> {
        let polled = match self.deferred.take() {
            // hyper drops what it has not yet written when a body fails, so it first gets a turn
            // to write.
            Some(Some(Err(cause))) if !self.flushed_before_break => {
                self.flushed_before_break = true;
                self.deferred = Some(Some(Err(cause)));
                context.waker().wake_by_ref();
                Poll::Pending
            }
            Some(last) => Poll::Ready(last),
            None => self.poll_upstream(context),
        };
        // Once a frame is handed over, the next poll comes only when the client has room for more.
        if polled.is_ready() {
            self.wait.moved_bytes();
            self.wait.begin();
        } else {
            self.wait.end();
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.upstream.is_end_stream() && self.usage_filter.is_none() && self.deferred.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.usage_filter.is_some() {
            SizeHint::new()
        } else {
            self.upstream.size_hint()
        }
    }
}
