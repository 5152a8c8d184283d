//! Sends one request and reads its reply to the end, or to where its client gave up in the trace.

use crate::wire::outgoing::Outgoing;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;

use super::busy::{self, Backoff};
use super::target::{Message, Target};
use crate::dispatch::Cancel;
use crate::net::signal::Flag;
use crate::net::{Failure, poll_when_woken};
use crate::trace::{Api, Outcome, Reason};
use crate::units::micros;
use crate::wire::{Ending, Keep, Observed, ReplyHead, ReplyReader};

/// A reply is cut when it has this many times its cap, and this many tokens more. An estimate of
/// its length, or a server that ends a little late, never comes near that.
const ENDLESS_FACTOR: u32 = 4;
const ENDLESS_MARGIN: u32 = 512;

#[derive(Clone)]
pub struct Exchange {
    /// The most output that the request asks for, in all sequences together.
    pub cap: u32,
    pub api: Api,
    pub message: Message,
    pub cancel: Option<Cancel>,
    pub keep_text: bool,
}

pub struct Ended {
    /// What the reply showed. Its times count from when the request was due.
    pub observed: Observed,
    /// Set if the run or this machine, and not the server, ended the request.
    pub reason: Option<Reason>,
    pub failure: Option<Failure>,
    pub resent: bool,
    pub retry_after: Option<Duration>,
}

impl Ended {
    pub fn is_ok(&self) -> bool {
        self.observed.outcome == Some(Outcome::Ok)
    }

    pub fn is_busy(&self) -> bool {
        self.observed.status.is_some_and(busy::is_busy)
    }

    /// Whether the request failed in a way that can also happen by chance.
    fn may_be_chance(&self) -> bool {
        match (self.observed.outcome, &self.failure) {
            (_, Some(failure)) => matches!(failure, Failure::Broken { .. }),
            (Some(Outcome::StreamError | Outcome::Truncated), _) => self.reason.is_none(),
            _ => matches!(self.observed.status, Some(500 | 505..)),
        }
    }
}

impl Exchange {
    /// For a real prompt whose answer is read.
    pub fn of_natural_prompt(request: Outgoing, target: &Target) -> Self {
        let mut extra = target.options.extra_body.clone();
        // `--extra-body` must not force an answer's length, or text would follow the answer.
        extra.retain(|field, _| !["ignore_eos", "min_tokens"].contains(&field.as_str()));
        Self {
            api: request.api,
            cap: request.max_tokens,
            message: Message::of(request, &extra),
            cancel: None,
            keep_text: true,
        }
    }
    /// Sends a request outside any timed run, until it is answered or refused, or the server has
    /// been busy for too long. Reporting a flaky server is left to the run itself.
    pub async fn run_untimed(self, target: &Target) -> Ended {
        const MAX_CHANCE_FAILURES: u32 = 7;
        let mut backoff = Backoff::new();
        let mut failures = 0;
        loop {
            let ended = self
                .clone()
                .run(target, Instant::now(), &Flag::default(), ())
                .await;
            if ended.is_busy() && backoff.wait(ended.retry_after).await {
                continue;
            }
            if ended.is_busy() || !ended.may_be_chance() || failures == MAX_CHANCE_FAILURES {
                return ended;
            }
            failures += 1;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Sends the request once and reads its reply. `in_queue` is dropped at the first output.
    pub async fn run(
        self,
        target: &Target,
        due: Instant,
        stop: &Flag,
        in_queue: impl Send,
    ) -> Ended {
        let Self {
            api,
            message,
            cap,
            cancel,
            keep_text,
        } = self;
        let most_tokens = cap
            .saturating_mul(ENDLESS_FACTOR)
            .saturating_add(ENDLESS_MARGIN);
        let mut resent = false;
        let mut retry_after = None;
        let (timeout, ending_when_out_of_time) = match cancel {
            Some(Cancel::After(wait)) if wait < target.options.timeout => {
                (wait, Ending::ClientLeft)
            }
            _ => (target.options.timeout, Ending::TimedOut),
        };
        let mut reader = None;
        let mut in_queue = Some(in_queue);
        let transfer = async {
            let (head, mut body) = Box::pin(target.send(&message, &mut resent))
                .await?
                .into_parts();
            drop(message);
            let keep = Keep {
                digest: false,
                text: keep_text,
                model: true,
            };
            let reader = reader.insert(ReplyReader::new(api, &ReplyHead::of(&head), keep));
            if !head.status.is_success() {
                retry_after = busy::retry_after(&head.headers);
            }
            drop(head);
            while let Some(frame) = body.frame().await {
                let Ok(frame) = frame else {
                    return Ok(Ending::ConnectionBroke);
                };
                let data = frame.into_data().unwrap_or_default();
                let fed = feed_until_cancelled(reader, &data, micros(due.elapsed()), cancel);
                if fed.is_break() {
                    return Ok(Ending::ClientLeft);
                }
                if in_queue.is_some() && reader.tokens_so_far() > 0 {
                    in_queue = None;
                }
                if reader.is_longer_than(most_tokens) {
                    return Ok(Ending::Endless);
                }
            }
            Ok::<_, Failure>(Ending::BodyEnded)
        };
        let (transferred, reason) = tokio::select! {
            biased;
            transferred = transfer => (transferred, None),
            stopped = poll_when_woken(tokio::time::timeout(timeout, stop.wait())) => match stopped {
                Ok(()) => (Ok(Ending::ClientLeft), Some(Reason::Interrupted)),
                Err(_) => (Ok(ending_when_out_of_time), None),
            },
        };
        let (observed, reason) = conclude(reader, &transferred, reason, micros(due.elapsed()));
        Ended {
            observed,
            reason,
            failure: transferred.err(),
            resent,
            retry_after,
        }
    }
}

/// Feeds `data` to the reader, and breaks at the token where the recorded client left.
fn feed_until_cancelled(
    reader: &mut ReplyReader,
    data: &[u8],
    now_us: i64,
    cancel: Option<Cancel>,
) -> ControlFlow<()> {
    let Some(Cancel::AfterTokens(tokens)) = cancel else {
        reader.feed(data, now_us);
        return ControlFlow::Continue(());
    };
    // One read may bring several events, and those past the last wanted one must not count.
    for line in data.split_inclusive(|byte| *byte == b'\n') {
        reader.feed(line, now_us);
        if reader.tokens_so_far() >= tokens {
            return ControlFlow::Break(());
        }
    }
    ControlFlow::Continue(())
}

/// What a transfer came to, and the reason if the run or this machine ended it.
fn conclude(
    reader: Option<ReplyReader>,
    transferred: &Result<Ending, Failure>,
    mut reason: Option<Reason>,
    now_us: i64,
) -> (Observed, Option<Reason>) {
    let observed = match (reader, transferred) {
        (Some(reader), Ok(ending)) => reader.finish(*ending, now_us),
        (_, Ok(Ending::ClientLeft)) => Observed::without_reply(Outcome::Cancelled, now_us),
        (_, Ok(_)) => Observed::without_reply(Outcome::Timeout, now_us),
        (_, Err(failure)) if failure.is_our_limit() => {
            reason = Some(Reason::ClientLimit);
            Observed::without_reply(Outcome::Skipped, now_us)
        }
        (_, Err(_)) => Observed::without_reply(Outcome::ConnectError, now_us),
    };
    let reason = match observed.outcome {
        Some(Outcome::Cancelled | Outcome::Skipped) => reason,
        Some(Outcome::StreamError) if matches!(transferred, Ok(Ending::Endless)) => {
            Some(Reason::EndlessReply)
        }
        // A reply that was complete when the stop came is a result like any other.
        _ => None,
    };
    (observed, reason)
}
