//! Failed requests by what happened to them, and the server that stopped answering altogether.

use std::collections::BTreeMap;
use std::fmt;

use super::caveat::{Caveat, Effect, Kind};
use crate::trace::{Outcome, Row, Table};
use crate::units::{count, counted, span};

/// Without the word of the run itself, this many unanswered requests at its end show a server that is gone.
const UNANSWERED_AT_THE_END: usize = 10;

/// By outcome and, for an HTTP error, by status.
#[derive(Clone, Debug, Default)]
pub struct Failures(BTreeMap<(Outcome, Option<u16>), usize>);

impl Failures {
    pub fn of<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Self {
        let mut failures = Self::default();
        rows.into_iter().for_each(|row| failures.add(row));
        failures
    }

    pub fn add(&mut self, row: &Row) {
        if let Some(outcome) = row.outcome.filter(|outcome| outcome.is_failure()) {
            let status = row.status.filter(|_| outcome == Outcome::HttpError);
            *self.0.entry((outcome, status)).or_default() += 1;
        }
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    pub fn by_status(&self) -> BTreeMap<u16, usize> {
        self.0.iter().filter_map(|((_, status), requests)| Some(((*status)?, *requests))).collect()
    }
}

/// `10 http_error 429, 2 timeout`, the most frequent first.
impl fmt::Display for Failures {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds: Vec<_> = self.0.iter().collect();
        kinds.sort_by_key(|(_, requests)| std::cmp::Reverse(**requests));
        for (place, ((outcome, status), requests)) in kinds.into_iter().enumerate() {
            write!(out, "{}{} {outcome}", if place == 0 { "" } else { ", " }, count(*requests))?;
            status.map_or(Ok(()), |status| write!(out, " {status}"))?;
        }
        Ok(())
    }
}

/// Says when the server went away, if it did so during the run and did not come back.
pub fn server_gone(run: &Table) -> Option<Caveat> {
    let record = run.manifest.replay.as_ref();
    let serving_afterwards = record.and_then(|record| record.serving_afterwards);
    let results = || run.rows.iter().filter(|row| row.failed() || row.succeeded());
    let last_failures = || results().rev().take_while(|row| row.failed());
    let is_unanswered = |row: &&Row| row.outcome == Some(Outcome::ConnectError);
    let is_gone = match serving_afterwards {
        Some(is_serving) => !is_serving,
        None => last_failures().take_while(is_unanswered).count() >= UNANSWERED_AT_THE_END,
    };
    if !is_gone {
        return None;
    }
    let start_us = run.rows.first()?.arrival.0;
    let end_us = |row: &Row| row.arrival.0 + row.e2e_us.unwrap_or(0);
    let last_served_us = results().filter(|row| row.succeeded()).map(end_us).max();
    let when = match last_served_us {
        Some(us) => {
            let served = counted(results().filter(|row| row.succeeded()).count(), "request");
            format!("{} into the run, after it had served {served}", span((us - start_us) as f64 / 1e6))
        }
        None => "before it had served any request of the run".into(),
    };
    let since = Failures::of(results().filter(|row| Some(end_us(row)) >= last_served_us));
    let place = record.map(|record| format!(" at {}", record.target)).unwrap_or_default();
    Some(
        Kind::ServerGone
            .caveat(Effect::NoVerdict, format!("the server{place} went away {when}; then came {since}")),
    )
}
