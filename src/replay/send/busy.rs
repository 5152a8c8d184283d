//! A server that is only busy has refused nothing. Outside a timed run, tailgate waits and asks
//! again.

use std::time::{Duration, Instant};

use hyper::HeaderMap;

use crate::net::header;

/// How long a request is tried again if the server says when to try.
const TOLD_DEADLINE: Duration = Duration::from_secs(65);
/// How long a request is tried again if the server does not say when to try.
const UNTOLD_DEADLINE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(50);

pub fn is_busy(status: u16) -> bool {
    matches!(status, 408 | 429 | 502..=504 | 529)
}

/// The wait that a reply asks for.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let said = header(headers, "retry-after");
    let until_date = || {
        let date = jiff::fmt::rfc2822::DateTimeParser::new()
            .parse_timestamp(said)
            .ok()?;
        Some((date.as_microsecond() - crate::trace::Time::now().0) as f64 / 1e6)
    };
    let millis = header(headers, "retry-after-ms").parse::<f64>().ok();
    let seconds = millis
        .map(|ms| ms / 1e3)
        .or(said.parse().ok())
        .or_else(until_date)?;
    Duration::try_from_secs_f64(seconds.clamp(0.0, 86_400.0)).ok()
}

pub struct Backoff {
    began: Instant,
    pause: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            pause: FIRST_PAUSE,
        }
    }

    /// Waits for the next try; false if that would be past the deadline.
    pub async fn wait(&mut self, told: Option<Duration>) -> bool {
        let deadline = if told.is_some() {
            TOLD_DEADLINE
        } else {
            UNTOLD_DEADLINE
        };
        let pause = told.unwrap_or_default().max(self.pause);
        if self.began.elapsed() + pause > deadline {
            return false;
        }
        tokio::time::sleep(pause).await;
        self.pause = (self.pause * 2).min(Duration::from_secs(2));
        true
    }
}
