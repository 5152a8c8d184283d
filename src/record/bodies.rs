//! The two bodies in transit. Each passes a frame on when it comes, and asks for the next only when
//! that one was taken, so a slow side slows the other and nothing piles up.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep};

use super::budget::Holding;
use super::metrics::InFlight;
use super::shared::Shared;
use super::tap::{Capture, Tap};
use crate::net::server::{ClientBody, ClientWait, OpenRequest};
use crate::net::{BoxError, ReplyBody};
use crate::trace::Outcome;
use crate::wire::Ending;
use crate::wire::usage_injection::{self, UsageFilter};

type Polled<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

pub struct Upload {
    /// `None` once it has ended.
    incoming: Option<ClientBody>,
    capture: Option<Capture>,
    wait: ClientWait,
    /// Frames that were read ahead for usage injection, and their share of the budget.
    read_ahead: VecDeque<io::Result<Frame<Bytes>>>,
    holding: Option<Holding>,
}

impl Upload {
    pub fn new(incoming: ClientBody, capture: Option<Capture>, wait: ClientWait) -> Self {
        Self {
            incoming: Some(incoming).filter(|body| !body.is_end_stream()),
            capture,
            wait,
            read_ahead: VecDeque::new(),
            holding: None,
        }
    }

    /// Reads the whole body and makes it ask for usage. If it cannot, the body goes on unchanged.
    pub async fn inject_usage(&mut self, shared: &Shared) -> bool {
        let mut body = Vec::new();
        let mut holding = shared.budget.holding();
        let mut last = None;
        while last.is_none() {
            let Some(frame) = self.frame().await else {
                break;
            };
            let length = frame
                .as_ref()
                .ok()
                .and_then(Frame::data_ref)
                .map(|data| body.len() + data.len());
            // Twice the length, since the changed body is a copy.
            match (
                length.filter(|length| {
                    *length <= shared.forwarding.inspection_limit && holding.grow_to(length * 2)
                }),
                frame,
            ) {
                (Some(_), Ok(frame)) => {
                    body.extend_from_slice(frame.data_ref().map_or(&[], |data| data))
                }
                (_, frame) => last = Some(frame),
            }
        }
        let changed = last
            .is_none()
            .then(|| usage_injection::inject(&body))
            .flatten();
        let injected = changed.is_some();
        let whole = Some(changed.unwrap_or(body)).filter(|bytes| !bytes.is_empty());
        self.read_ahead.extend(
            whole
                .map(|bytes| Ok(Frame::data(bytes.into())))
                .into_iter()
                .chain(last),
        );
        self.holding = Some(holding);
        injected
    }
}

/// Gives `capture` its copy of a frame, and says whether the body is over.
fn copy_frame(
    frame: &Option<io::Result<Frame<Bytes>>>,
    incoming: &ClientBody,
    capture: &mut Option<Capture>,
) -> bool {
    let data = match frame {
        Some(Err(_)) => {
            *capture = None;
            return true;
        }
        Some(Ok(frame)) => frame.data_ref(),
        None => None,
    };
    if let (Some(capture), Some(data)) = (capture.as_mut(), data) {
        capture.add(data);
    }
    let is_over = data.is_none() || incoming.is_end_stream();
    capture
        .take_if(|_| is_over)
        .into_iter()
        .for_each(Capture::complete);
    is_over
}

/// A body that the upstream did not take is read on for a while. Its row then has a shape, and a
/// client that is still writing gets the answer and not a reset.
impl Drop for Upload {
    fn drop(&mut self) {
        const LINGER: Duration = Duration::from_secs(5);
        if let (Some(mut incoming), Ok(runtime)) =
            (self.incoming.take(), tokio::runtime::Handle::try_current())
        {
            let mut capture = self.capture.take();
            runtime.spawn(async move {
                let reading = async {
                    while !copy_frame(&incoming.frame().await, &incoming, &mut capture) {}
                };
                let _ = tokio::time::timeout(LINGER, reading).await;
            });
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<io::Error> {
        if let Some(frame) = self.read_ahead.pop_front() {
            return Poll::Ready(Some(frame));
        }
        let this = &mut *self;
        let Some(incoming) = &mut this.incoming else {
            return Poll::Ready(None);
        };
        let polled = Pin::new(&mut *incoming).poll_frame(context);
        this.wait.note(polled.is_pending(), polled.is_ready());
        let frame = ready!(polled);
        if copy_frame(&frame, incoming, &mut this.capture) {
            this.incoming = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_none() && self.read_ahead.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        let lengths = self
            .read_ahead
            .iter()
            .map(|frame| Some(frame.as_ref().ok()?.data_ref()?.len() as u64));
        let rest = self
            .incoming
            .as_ref()
            .map_or(Some(0), |incoming| incoming.size_hint().exact());
        lengths
            .chain([rest])
            .sum::<Option<u64>>()
            .map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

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
    deferred: Option<Option<Result<Frame<Bytes>, BoxError>>>,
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
        self.tap.take().into_iter().for_each(|tap| tap.end(ending));
    }

    fn closed_mid_stream(&mut self) -> bool {
        let tap = self.tap.take_if(|_| self.ends_by_closing);
        tap.and_then(|tap| tap.end_with_outcome(Ending::BodyEnded)) == Some(Outcome::Truncated)
    }

    fn pass(&mut self, data: Bytes) -> Bytes {
        if let Some(tap) = &mut self.tap {
            tap.feed(&data, self.upstream.is_end_stream());
        }
        // The server does not ask again after the last byte of a body of known length.
        if self.upstream.is_end_stream() {
            self.end(Ending::BodyEnded);
        }
        match &mut self.usage_filter {
            Some(filter) => filter.filter(&data).into(),
            None => data,
        }
    }

    fn poll_upstream(&mut self, context: &mut Context<'_>) -> Polled<BoxError> {
        let last = loop {
            let Poll::Ready(frame) = Pin::new(&mut self.upstream).poll_frame(context) else {
                ready!(self.silence.poll_too_long(context));
                self.end(Ending::TimedOut);
                break Some(Err("the upstream fell silent".into()));
            };
            self.silence.since = None;
            break match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => match self.pass(data) {
                    passed if passed.is_empty() => continue,
                    passed => return Poll::Ready(Some(Ok(Frame::data(passed)))),
                },
                Some(Ok(Err(trailers))) => Some(Ok(trailers)),
                Some(Err(cause)) => Some(Err(cause.into())),
                None if self.closed_mid_stream() => {
                    Some(Err("the upstream closed mid-stream".into()))
                }
                None => None,
            };
        };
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
            return Poll::Ready(last);
        }
        self.deferred = Some(last);
        Poll::Ready(Some(Ok(Frame::data(held.into()))))
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<BoxError> {
        let polled = match self.deferred.take() {
            // HTTP/2 drops what it has not yet written when a body fails, so it first gets a turn
            // to write.
            Some(Some(Err(cause))) if !std::mem::replace(&mut self.flushed_before_break, true) => {
                self.deferred = Some(Some(Err(cause)));
                context.waker().wake_by_ref();
                Poll::Pending
            }
            Some(last) => Poll::Ready(last),
            None => self.poll_upstream(context),
        };
        self.wait.note(polled.is_ready(), polled.is_ready());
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
