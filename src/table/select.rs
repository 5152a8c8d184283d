//! Cuts a table down: by time, class, sessions or its busiest window. Rows are in order of arrival.

use std::time::Duration;

use crate::keyword::keywords;
use crate::spill::{SpillMap, SpillVec};
use crate::trace::prefix::IdealCache;
use crate::trace::sessions::Link;
use crate::trace::share::{self, Work};
use crate::trace::{Row, Rows, Scalar, Time, sessions, window};
use crate::units;

/// A point in a trace.
#[derive(Clone, Copy, Debug)]
pub enum Bound {
    At(Time),
    AfterStart(Duration),
}

impl Bound {
    pub fn parse(text: &str) -> Result<Self, String> {
        let in_utc = || {
            jiff::tz::TimeZone::UTC
                .to_timestamp(text.parse().ok()?)
                .ok()
        };
        let time = Time::parse(text)
            .ok()
            .or_else(|| Some(Time(in_utc()?.as_microsecond())));
        time.map(Self::At)
            .or_else(|| units::parse_duration(text).ok().map(Self::AfterStart))
            .ok_or_else(|| {
                "expected a time such as 2026-01-31T09:00:00Z, or an offset from the start such as \
                 10m"
                .into()
            })
    }

    fn time(self, start: Time) -> Time {
        match self {
            Self::At(time) => time,
            Self::AfterStart(offset) => Time(start.0 + units::micros(offset)),
        }
    }
}

/// Keeps what arrives from `since` up to, but not including, `until`.
pub fn between(rows: &Rows, since: Option<Bound>, until: Option<Bound>) -> Rows {
    let start = rows.arrivals().next().unwrap_or_default();
    let rows_before = |bound: Bound| {
        rows.arrivals()
            .take_while(|time| *time < bound.time(start))
            .count()
    };
    let first = since.map_or(0, rows_before);
    rows.range(first..until.map_or(rows.len(), rows_before).max(first))
        .collect()
}

/// Keeps whole sessions, about `share` of the work, and gives the share that they really are.
pub fn sample(rows: &Rows, share: f64, seed: u64) -> (Rows, f64) {
    let picks = share::pick(rows, &sessions::link(rows), share, seed);
    let mut picks = picks.into_iter();
    let kept = rows.filtered(|_| picks.next() == Some(true) && share > 0.0);
    let work = |rows: &Rows| rows.iter().map(|row| Work::of(&row)).sum::<Work>();
    let share = work(&kept).share_of(work(rows));
    let marked = |row: Row| {
        let of_all_traffic = row.sample_share.unwrap_or(1.0) * share;
        Row {
            sample_share: (of_all_traffic > 0.0 && of_all_traffic < 1.0).then_some(of_all_traffic),
            ..row
        }
    };
    (kept.iter().map(marked).collect(), share)
}

/// Fills in each row's session, parent and task. A session that has no name is known by its first
/// request's `id`.
pub fn with_sessions(rows: &Rows) -> Rows {
    let links = sessions::link(rows);
    let mut names: SpillMap<u64> = SpillMap::default();
    let mut ids: SpillVec<u64> = SpillVec::default();
    let fill_in = |(mut row, link): (Row, Link)| {
        let name = names
            .recall(link.session)
            .unwrap_or(row.shape.session.unwrap_or(row.id));
        names.insert(link.session, name);
        row.shape.session.get_or_insert(name);
        row.shape.parent_id = link
            .parent
            .get()
            .map(|parent| ids.get(parent))
            .or(row.shape.parent_id);
        row.shape.task_start_id = Some(link.task_start_id);
        ids.push(row.id);
        row
    };
    rows.iter().zip(links.iter()).map(fill_in).collect()
}

keywords! {
    /// What makes a window busy.
    Busy, "measure" {
        Requests = "requests",
        Prefill = "prefill",
        Output = "output",
    }
}

/// Keeps the busiest window of the given length; the earliest, if several tie.
pub fn peak(rows: &Rows, length: Duration, by: Busy) -> Rows {
    let mut cache = IdealCache::default();
    let uncached = |row: Row| {
        let reused = cache.serve(&row);
        row.asked_input()
            .unwrap_or(0)
            .saturating_sub(row.served.cached_tokens.unwrap_or(reused))
    };
    let weights: SpillVec<u32> = match by {
        Busy::Requests => std::iter::repeat_n(1, rows.len()).collect(),
        Busy::Output => rows
            .iter()
            .map(|row| row.asked_output().unwrap_or(0))
            .collect(),
        Busy::Prefill => rows.iter().map(uncached).collect(),
    };
    drop(cache);
    let requests = rows
        .arrivals()
        .map(|time| time.0)
        .zip(weights.iter().map(f64::from));
    let busiest = window::busiest(requests, units::micros(length)).requests;
    // The true peak may be among the requests that are missing, wherever they are.
    rows.sharing_missing()
        .skip(busiest.start)
        .take(busiest.len())
        .collect()
}

/// Spreads rows that share a timestamp evenly over the clock tick that follows it, and never past
/// the next timestamp, so their order stays.
pub fn spread(rows: &Rows, tick: Duration) -> Rows {
    rows.iter()
        .zip(spread_times(rows.arrivals(), tick))
        .map(|(row, arrival)| Row { arrival, ..row })
        .collect()
}

/// As `spread`, for times that are in order.
pub fn spread_times(
    arrivals: impl Iterator<Item = Time>,
    tick: Duration,
) -> impl Iterator<Item = Time> {
    let mut arrivals = arrivals.peekable();
    let ties = std::iter::from_fn(move || {
        let start = arrivals.next()?;
        let size = 1 + std::iter::from_fn(|| arrivals.next_if_eq(&start)).count() as i128;
        let room_us = arrivals.peek().map_or(i64::MAX, |next| next.0 - start.0);
        let width = i128::from(units::micros(tick).min(room_us));
        Some((0..size).map(move |index| Time(start.0 + (width * index / size) as i64)))
    });
    ties.flatten()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Measurement, Shape};

    fn at(seconds: &[i64]) -> Rows {
        seconds
            .iter()
            .zip(0..)
            .map(|(s, id)| Row {
                id,
                arrival: Time(s * 1_000_000),
                served: Measurement {
                    output_tokens: Some(if id == 4 { 100 } else { 1 }),
                    ..Measurement::default()
                },
                ..Row::default()
            })
            .collect()
    }

    fn ids(rows: &Rows) -> Vec<u64> {
        rows.iter().map(|row| row.id).collect()
    }

    #[test]
    fn the_peak_depends_on_what_is_counted() {
        let busiest = |by| ids(&peak(&at(&[0, 10, 11, 12, 30]), Duration::from_secs(5), by));
        assert_eq!(busiest(Busy::Requests), [1, 2, 3]);
        assert_eq!(busiest(Busy::Output), [4]);
    }

    #[test]
    fn a_cut_includes_its_start_and_not_its_end() {
        let rows = between(
            &at(&[100, 110, 120, 130]),
            Bound::parse("10s").ok(),
            Bound::parse("1970-01-01T00:02:10Z").ok(),
        );
        assert_eq!(ids(&rows), [1, 2]);
    }

    #[test]
    fn a_sample_keeps_sessions_whole() {
        let in_session = |row: Row| Row {
            shape: Shape {
                session: Some(row.id % 1000),
                ..row.shape
            },
            ..row
        };
        let (rows, _) = sample(&at(&[0; 3000]).iter().map(in_session).collect(), 0.25, 0);
        let sessions: std::collections::HashSet<_> =
            rows.iter().map(|row| row.shape.session).collect();
        assert_eq!(rows.len(), sessions.len() * 3);
        assert!((200..300).contains(&sessions.len()));
    }

    #[test]
    fn ties_spread_up_to_the_next_timestamp() {
        let rows = spread(&at(&[0, 0, 1, 1, 9]), Duration::from_secs(3));
        assert_eq!(
            rows.iter()
                .map(|row| row.arrival.0 / 1000)
                .collect::<Vec<_>>(),
            [0, 500, 1000, 2500, 9000]
        );
    }
}
