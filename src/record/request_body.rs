//! A request's body on its way from the client to the upstream. Each frame is passed on when it
//! comes, and the next is read only when that one was taken, so nothing piles up.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::timeout;

use super::budget::Holding;
use super::shared::Shared;
use super::tap::Capture;
use crate::net::server::ClientWait;
use crate::wire::usage_injection;

/// The rest of a body that the upstream refused is read for at most this long, and only while no
/// pause in it is longer than `LINGER_PAUSE`. These are nginx's defaults.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_PAUSE: Duration = Duration::from_secs(5);

type ReadFrame = hyper::Result<Frame<Bytes>>;

pub struct Upload {
    /// `None` once it has ended.
    incoming: Option<Incoming>,
    capture: Option<Capture>,
    wait: ClientWait,
    /// Frames that were read ahead for usage injection.
    read_ahead: VecDeque<ReadFrame>,
    /// The share of the memory budget that `read_ahead` takes.
    holding: Option<Holding>,
}

impl Upload {
    pub fn new(incoming: Incoming, capture: Option<Capture>, wait: ClientWait) -> Self {
        Self {
            incoming: if incoming.is_end_stream() {
                None
            } else {
                Some(incoming)
            },
            capture,
            wait,
            read_ahead: VecDeque::new(),
            holding: None,
        }
    }

    /// Reads the whole body and makes it ask for usage. If that cannot be done, the body goes on
    /// unchanged and this returns false.
    pub async fn inject_usage(&mut self, shared: &Shared) -> bool {
        let mut body = Vec::new();
        let mut holding = shared.budget.holding();
        // An error, trailers, or data that does not fit: the first frame that `body` cannot take.
        let mut obstacle = None;
        while let Some(frame) = self.frame().await {
            if let Some(data) = frame.as_ref().ok().and_then(Frame::data_ref) {
                let length = body.len() + data.len();
                // The changed body is a copy, so it takes twice the length.
                if length <= shared.forwarding.inspection_limit && holding.grow_to(length * 2) {
                    body.extend_from_slice(data);
                    continue;
                }
            }
            obstacle = Some(frame);
            break;
        }
        let mut is_injected = false;
        if obstacle.is_none()
            && let Some(changed) = usage_injection::inject(&body)
        {
            body = changed;
            is_injected = true;
        }
        if !body.is_empty() {
            self.read_ahead.push_back(Ok(Frame::data(body.into())));
        }
        self.read_ahead.extend(obstacle);
        self.holding = Some(holding);
        is_injected
    }
}

/// Gives `capture` its copy of a frame, and says whether the body is over.
fn copy_frame(frame: &Option<ReadFrame>, rest: &Incoming, capture: &mut Option<Capture>) -> bool {
    let data = match frame {
        Some(Ok(frame)) => frame.data_ref(),
        None => None,
        Some(Err(_)) => {
            *capture = None;
            return true;
        }
    };
    if let (Some(capture), Some(data)) = (capture.as_mut(), data) {
        capture.add(data);
    }
    let is_over = data.is_none() || rest.is_end_stream();
    if is_over && let Some(capture) = capture.take() {
        capture.complete();
    }
    is_over
}

async fn read_to_end(mut incoming: Incoming, mut capture: Option<Capture>) {
    while let Ok(frame) = timeout(LINGER_PAUSE, incoming.frame()).await {
        if copy_frame(&frame, &incoming, &mut capture) {
            break;
        }
    }
}

/// A body that the upstream did not take is read on for a while. Its row then has a shape, and a
/// client that is still writing gets the answer and not a reset.
impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(incoming) = self.incoming.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let reading = read_to_end(incoming, self.capture.take());
            runtime.spawn(async { timeout(LINGER, reading).await });
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<ReadFrame>> {
        if let Some(frame) = self.read_ahead.pop_front() {
            return Poll::Ready(Some(frame));
        }
        let this = &mut *self;
        let Some(incoming) = &mut this.incoming else {
            return Poll::Ready(None);
        };
        let Poll::Ready(frame) = Pin::new(&mut *incoming).poll_frame(context) else {
            this.wait.begin();
            return Poll::Pending;
        };
        this.wait.end();
        this.wait.moved_bytes();
        if copy_frame(&frame, incoming, &mut this.capture) {
            this.incoming = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_none() && self.read_ahead.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        let mut length = match &self.incoming {
            Some(incoming) => incoming.size_hint(),
            None => SizeHint::with_exact(0),
        };
        for frame in &self.read_ahead {
            let data = frame.as_ref().ok().and_then(Frame::data_ref);
            let (Some(data), Some(rest)) = (data, length.exact()) else {
                return SizeHint::new();
            };
            length.set_exact(rest + data.len() as u64);
        }
        length
    }
}
