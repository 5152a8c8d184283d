//! Cuts a table down: by time, class, sessions or its busiest window. Rows are in order of arrival.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::share::{self, Work};
use super::{Row, Scalar, Time, prefix, sessions, sort_by_arrival, words};
use crate::error::unknown_name;
use crate::units;

/// A point in a trace.
#[derive(Clone, Copy, Debug)]
pub enum Bound {
    At(Time),
    AfterStart(Duration),
}

impl Bound {
    pub fn parse(text: &str) -> Result<Self, String> {
        let in_utc = || jiff::tz::TimeZone::UTC.to_timestamp(text.parse().ok()?).ok();
        let time = Time::parse(text).ok().or_else(|| Some(Time(in_utc()?.as_microsecond())));
        time.map(Self::At).or_else(|| units::parse_duration(text).ok().map(Self::AfterStart)).ok_or_else(
            || "expected a time such as 2026-01-31T09:00:00Z, or an offset from the start such as 10m".into(),
        )
    }

    fn time(self, start: Time) -> Time {
        match self {
            Self::At(time) => time,
            Self::AfterStart(offset) => Time(start.0 + units::micros(offset)),
        }
    }
}

/// Keeps what arrives from `since` up to, but not including, `until`.
pub fn between(rows: &mut Vec<Row>, since: Option<Bound>, until: Option<Bound>) {
    let Some(start) = rows.first().map(|row| row.arrival) else { return };
    rows.retain(|row| {
        since.is_none_or(|at| row.arrival >= at.time(start))
            && until.is_none_or(|at| row.arrival < at.time(start))
    });
}

pub fn of_classes(rows: &mut Vec<Row>, classes: &[String]) -> Result<(), String> {
    let present: Vec<&str> =
        rows.iter().map(|row| &*row.class).collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    if let Some(missing) = classes.iter().find(|class| !present.contains(&class.as_str())) {
        return Err(unknown_name("class", missing, &present));
    }
    rows.retain(|row| classes.iter().any(|class| **class == *row.class));
    Ok(())
}

/// Keeps whole sessions, about `share` of the work, and gives the share that they really are.
pub fn sample(rows: &mut Vec<Row>, share: f64, seed: u64) -> f64 {
    let whole: Work = rows.iter().map(Work::of).sum();
    let mut picks = share::pick(rows, &sessions::link(rows), share, seed).into_iter();
    rows.retain(|_| picks.next() == Some(true) && share > 0.0);
    rows.iter().map(Work::of).sum::<Work>().share_of(whole)
}

words! {
    /// What makes a window busy.
    Busy, "measure" {
        Requests = "requests",
        Prefill = "prefill",
        Output = "output",
    }
}

/// Keeps the busiest window of the given length; the earliest, if several tie.
pub fn peak(rows: &mut Vec<Row>, window: Duration, by: Busy) {
    let weights: Vec<u32> = match by {
        Busy::Requests => vec![1; rows.len()],
        Busy::Output => rows.iter().map(|row| row.asked_output().unwrap_or(0)).collect(),
        Busy::Prefill => {
            let uncached = |(row, reused): (&Row, u32)| {
                row.asked_input().unwrap_or(0).saturating_sub(row.cached_tokens.unwrap_or(reused))
            };
            rows.iter().zip(prefix::ideal_reuse(rows.iter())).map(uncached).collect()
        }
    };
    let (mut best, mut best_weight) = (0..0, None);
    let (mut end, mut weight) = (0, 0u64);
    for start in 0..rows.len() {
        while end < rows.len() && rows[end].arrival.0 - rows[start].arrival.0 < units::micros(window).max(1) {
            weight += u64::from(weights[end]);
            end += 1;
        }
        if Some(weight) > best_weight {
            (best, best_weight) = (start..end, Some(weight));
        }
        weight -= u64::from(weights[start]);
    }
    rows.truncate(best.end);
    rows.drain(..best.start);
}

/// Spreads rows that share a timestamp evenly over the clock tick that follows it, and never past the
/// next timestamp, so their order stays.
pub fn spread(rows: &mut [Row], tick: Duration) {
    let mut next = i64::MAX;
    for tied in rows.chunk_by_mut(|a, b| a.arrival == b.arrival).rev() {
        let (start, size) = (tied[0].arrival.0, tied.len() as i128);
        let width = i128::from(units::micros(tick).min(next.saturating_sub(start)));
        for (place, row) in tied.iter_mut().enumerate() {
            row.arrival.0 += (width * place as i128 / size) as i64;
        }
        next = start;
    }
    sort_by_arrival(rows);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: &[i64]) -> Vec<Row> {
        seconds
            .iter()
            .zip(0..)
            .map(|(s, id)| Row { id, arrival: Time(s * 1_000_000), output_tokens: Some(1), ..Row::default() })
            .collect()
    }

    fn ids(rows: &[Row]) -> Vec<u64> {
        rows.iter().map(|row| row.id).collect()
    }

    #[test]
    fn the_peak_depends_on_what_is_counted() {
        let mut rows = at(&[0, 10, 11, 12, 30]);
        rows[4].output_tokens = Some(100);
        let mut by_output = rows.clone();
        peak(&mut rows, Duration::from_secs(5), Busy::Requests);
        peak(&mut by_output, Duration::from_secs(5), Busy::Output);
        assert_eq!((ids(&rows), ids(&by_output)), (vec![1, 2, 3], vec![4]));
    }

    #[test]
    fn a_cut_includes_its_start_and_not_its_end() {
        let mut rows = at(&[100, 110, 120, 130]);
        between(&mut rows, Bound::parse("10s").ok(), Bound::parse("1970-01-01T00:02:10Z").ok());
        assert_eq!(ids(&rows), [1, 2]);
    }

    #[test]
    fn a_sample_keeps_sessions_whole() {
        let mut rows = at(&[0; 3000]);
        rows.iter_mut().for_each(|row| row.session = Some(row.id % 1000));
        sample(&mut rows, 0.25, 0);
        let sessions: std::collections::HashSet<_> = rows.iter().map(|row| row.session).collect();
        assert_eq!(rows.len(), sessions.len() * 3);
        assert!((200..300).contains(&sessions.len()));
    }

    #[test]
    fn ties_spread_up_to_the_next_timestamp() {
        let mut rows = at(&[0, 0, 1, 1, 9]);
        spread(&mut rows, Duration::from_secs(3));
        assert_eq!(
            rows.iter().map(|row| row.arrival.0 / 1000).collect::<Vec<_>>(),
            [0, 500, 1000, 2500, 9000]
        );
    }
}
