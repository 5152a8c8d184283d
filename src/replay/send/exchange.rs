//! Sends one request and reads its reply to the end, or to where its client gave up in the trace.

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
    /// The most output that it asks for, in all sequences together.
    pub cap: u32,
    pub api: Api,
    pub message: Message,
    pub cancel: Option<Cancel>,
    pub keep_text: bool,
}

pub struct Ended {
    /// Times count from when the request was due.
    pub observed: Observed,
    /// Set if the run or this machine, and not the server, ended it.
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

    /// Whether it failed in a way that a server may also fail by chance.
    fn may_be_chance(&self) -> bool {
        match (self.observed.outcome, &self.failure) {
            (_, Some(failure)) => matches!(failure, Failure::Broken { .. }),
            (Some(Outcome::StreamError | Outcome::Truncated), _) => self.reason.is_none(),
            _ => matches!(self.observed.status, Some(500 | 505..)),
        }
    }
}

impl Exchange {
    /// For a request outside any timed run. A flaky server is a finding for the run itself, so this
    /// sends it until it is answered or refused, or the server has been busy for too long.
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

    /// `in_queue` is dropped at the first output.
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
            let reader = reader.insert(ReplyReader::new(
                api,
                &ReplyHead::of(&head),
                Keep {
                    digest: false,
                    text: keep_text,
                    model: true,
                },
            ));
            if !head.status.is_success() {
                retry_after = busy::retry_after(&head.headers);
            }
            drop(head);
            while let Some(frame) = body.frame().await {
                let Ok(frame) = frame else {
                    return Ok(Ending::ConnectionBroke);
                };
                let data = frame.into_data().unwrap_or_default();
                let now_us = micros(due.elapsed());
                if let Some(Cancel::AfterTokens(tokens)) = cancel {
                    // One read may bring several events, and those past the last wanted one must
                    // not count.
                    for line in data.split_inclusive(|byte| *byte == b'\n') {
                        reader.feed(line, now_us);
                        if reader.tokens_so_far() >= tokens {
                            return Ok(Ending::ClientLeft);
                        }
                    }
                } else {
                    reader.feed(&data, now_us);
                }
                in_queue.take_if(|_| reader.tokens_so_far() > 0);
                if reader.is_longer_than(most_tokens) {
                    return Ok(Ending::Endless);
                }
            }
            Ok::<_, Failure>(Ending::BodyEnded)
        };
        let (transferred, mut reason) = tokio::select! {
            biased;
            transferred = transfer => (transferred, None),
            stopped = poll_when_woken(tokio::time::timeout(timeout, stop.wait())) => match stopped {
                Ok(()) => (Ok(Ending::ClientLeft), Some(Reason::Interrupted)),
                Err(_) => (Ok(ending_when_out_of_time), None),
            },
        };
        let now_us = micros(due.elapsed());
        let observed = match (reader, &transferred) {
            (Some(reader), Ok(ending)) => reader.finish(*ending, now_us),
            (_, Ok(Ending::ClientLeft)) => Observed::without_reply(Outcome::Cancelled, now_us),
            (_, Ok(_)) => Observed::without_reply(Outcome::Timeout, now_us),
            (_, Err(failure)) if failure.is_our_limit() => {
                reason = Some(Reason::ClientLimit);
                Observed::without_reply(Outcome::Skipped, now_us)
            }
            (_, Err(_)) => Observed::without_reply(Outcome::ConnectError, now_us),
        };
        // A reply that was complete when the stop came is a result like any other.
        let reason = reason.filter(|_| {
            matches!(
                observed.outcome,
                Some(Outcome::Cancelled | Outcome::Skipped)
            )
        });
        let is_endless = matches!(transferred, Ok(Ending::Endless))
            && observed.outcome == Some(Outcome::StreamError);
        let reason = reason.or(is_endless.then_some(Reason::EndlessReply));
        Ended {
            observed,
            reason,
            failure: transferred.err(),
            resent,
            retry_after,
        }
    }
}
