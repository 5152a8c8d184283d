//! Sends one request and reads its reply to the end, or to where its client gave up in the trace.

use std::time::{Duration, Instant};

use http_body_util::BodyExt;

use super::target::{Message, Target};
use crate::net::signal::Flag;
use crate::net::{Failure, seldom_ready};
use crate::trace::{Api, Outcome, Reason};
use crate::units::micros;
use crate::wire::{Ending, Keep, Observed, ReplyHead, ReplyReader};

/// Where the recorded client hung up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cancel {
    AfterTokens(u32),
    After(Duration),
}

pub struct Exchange {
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
}

impl Exchange {
    /// `in_queue` is dropped at the first output.
    pub async fn run(self, target: &Target, due: Instant, stop: &Flag, in_queue: impl Send) -> Ended {
        let Self { api, message, cancel, keep_text } = self;
        let (patience, ending_when_out_of_time) = match cancel {
            Some(Cancel::After(wait)) if wait < target.options.timeout => (wait, Ending::ClientLeft),
            _ => (target.options.timeout, Ending::TimedOut),
        };
        let (mut reader, mut in_queue) = (None, Some(in_queue));
        let transfer = async {
            let (head, mut body) = Box::pin(target.send(&message)).await?.into_parts();
            drop(message);
            let reader = reader.insert(ReplyReader::new(
                api,
                &ReplyHead::of(&head),
                Keep { digest: false, text: keep_text },
            ));
            drop(head);
            while let Some(frame) = body.frame().await {
                let Ok(frame) = frame else { return Ok(Ending::ConnectionBroke) };
                let (data, now_us) = (frame.into_data().unwrap_or_default(), micros(due.elapsed()));
                if let Some(Cancel::AfterTokens(tokens)) = cancel {
                    // One read may bring several events, and those past the last wanted one must not count.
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
            }
            Ok::<_, Failure>(Ending::BodyEnded)
        };
        let (transferred, mut reason) = tokio::select! {
            biased;
            transferred = transfer => (transferred, None),
            stopped = seldom_ready(tokio::time::timeout(patience, stop.wait())) => match stopped {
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
        let reason =
            reason.filter(|_| matches!(observed.outcome, Some(Outcome::Cancelled | Outcome::Skipped)));
        Ended { observed, reason, failure: transferred.err() }
    }
}
