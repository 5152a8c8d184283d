//! When each request is due. The schedule depends on the trace and the flags alone, never on the salt
//! or the server, so two runs of one command can be compared row by row.

use std::time::Duration;

use super::Shard;
use crate::error::{Error, Result};
use crate::seed;
use crate::trace::sessions::Link;
use crate::trace::synth::Arrivals;
use crate::trace::{MAX_REQUESTS, REPLAY_VERSION, Row, share};
use crate::units::{self, micros};

/// A clone starts up to this much later than its original: enough that the two do not move in step,
/// and little enough that a busy minute is still one.
const MAX_CLONE_SHIFT_US: i64 = 60_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// The recorded gaps, divided by this.
    Speed(f64),
    /// Requests a second, spaced as `Load::arrivals` says.
    Rate(f64),
    /// A closed loop with this many slots.
    Concurrency(u32),
}

#[derive(Clone, Debug)]
pub struct Load {
    pub pace: Pace,
    pub arrivals: Arrivals,
    pub factor: f64,
    pub max_gap: Option<Duration>,
    pub limit: Option<usize>,
    pub duration: Option<Duration>,
    pub warmup: Duration,
    pub ignore_dependencies: bool,
    pub shard: Option<Shard>,
    /// Picks the sessions of a fractional load as a run of this version did, so that the two can be paired.
    pub replay_version: u16,
    /// Another number picks other sessions for a fractional load.
    pub draw: u64,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            pace: Pace::Speed(1.0),
            arrivals: Arrivals::default(),
            factor: 1.0,
            max_gap: None,
            limit: None,
            duration: None,
            warmup: Duration::ZERO,
            ignore_dependencies: false,
            shard: None,
            replay_version: REPLAY_VERSION,
            draw: 0,
        }
    }
}

impl Load {
    /// The slots of a closed loop, over all shards.
    pub fn concurrency(&self) -> Option<u32> {
        if let Pace::Concurrency(slots) = self.pace { Some(slots) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    /// The index of its row in the trace.
    pub row: usize,
    pub clone: u32,
    /// From the start of the run. In a closed loop every request is due at once, and waits for a slot.
    pub scheduled_us: i64,
    /// The index of the entry that must end first. It is always an earlier one.
    pub parent: Option<usize>,
}

pub struct Schedule {
    pub entries: Vec<Entry>,
    /// The number of requests before any limit.
    pub before_limits: usize,
}

/// Each row with each of its clones. The last clone of a fractional load has only some of the sessions.
fn clones(rows: &[Row], links: &[Link], load: &Load) -> impl Iterator<Item = (usize, u32)> + use<> {
    let (whole_clones, share, count) = (load.factor as u32, load.factor.fract(), rows.len());
    let by_chance = |link: &Link| seed::fraction(seed::mix(link.session, whole_clones.into())) < share;
    let in_last = match load.replay_version {
        _ if share == 0.0 => Vec::new(),
        1 => links.iter().map(by_chance).collect(),
        _ => share::pick(rows, links, share, u64::from(whole_clones) + load.draw),
    };
    let last =
        in_last.into_iter().enumerate().filter(|(_, is_in)| *is_in).map(move |(row, _)| (row, whole_clones));
    (0..whole_clones).flat_map(move |clone| (0..count).map(move |row| (row, clone))).chain(last)
}

pub fn schedule(rows: &[Row], links: &[Link], load: &Load) -> Result<Schedule> {
    if rows.len() as f64 * load.factor > MAX_REQUESTS as f64 {
        return Err(Error::input(format!(
            "--load {} makes more than {} requests. Cut the trace first with `tailgate convert`",
            load.factor,
            units::count(MAX_REQUESTS)
        )));
    }
    let offsets = offsets(rows, load.max_gap);
    let shift_range = (offsets.last().unwrap_or(&0) / 20).clamp(10_000, MAX_CLONE_SHIFT_US);
    let place = |(row, clone): (usize, u32)| {
        let shift = seed::fraction(seed::mix(!links[row].session, clone.into())) * shift_range as f64;
        Entry {
            row,
            clone,
            scheduled_us: offsets[row] + if clone == 0 { 0 } else { shift as i64 },
            parent: None,
        }
    };
    let mut entries: Vec<Entry> = clones(rows, links, load).map(place).collect();
    let before_limits = entries.len();
    entries.sort_by_key(|entry| entry.scheduled_us);
    entries.truncate(load.limit.unwrap_or(usize::MAX));
    let first = entries.first().map_or(0, |entry| entry.scheduled_us);
    let (count, mut rng, mut next_seconds) = (entries.len(), seed::rng(0), 0.0);
    for (index, entry) in entries.iter_mut().enumerate() {
        entry.scheduled_us = match load.pace {
            Pace::Speed(speed) => ((entry.scheduled_us - first) as f64 / speed).round() as i64,
            Pace::Rate(rate) if load.arrivals == Arrivals::default() => {
                (index as f64 * 1e6 / rate).round() as i64
            }
            Pace::Rate(rate) => {
                let later =
                    next_seconds + load.arrivals.gap(rate, 1.0, units::share(index + 1, count), &mut rng);
                (std::mem::replace(&mut next_seconds, later) * 1e6).round() as i64
            }
            Pace::Concurrency(_) => 0,
        };
    }
    entries.retain(|entry| load.duration.is_none_or(|duration| entry.scheduled_us < micros(duration)));
    match entries.last() {
        None => return Err(Error::input("no request is left to send. Raise --load, --limit or --duration")),
        Some(last) if last.scheduled_us > 366 * 86_400_000_000 => {
            return Err(Error::input(
                "the replay would take over a year. Check the trace's times (--time-unit), or use --speed or --max-gap",
            ));
        }
        Some(_) => {}
    }
    if !load.ignore_dependencies && links.iter().any(|link| link.parent.is_some()) {
        let mut position = std::collections::HashMap::with_capacity(entries.len());
        for (index, entry) in entries.iter_mut().enumerate() {
            entry.parent =
                links[entry.row].parent.and_then(|parent| position.get(&(parent, entry.clone)).copied());
            position.insert((entry.row, entry.clone), index);
        }
    }
    Ok(Schedule { entries, before_limits })
}

/// Each row's time since the first, with no idle gap longer than `max_gap`.
fn offsets(rows: &[Row], max_gap: Option<Duration>) -> Vec<i64> {
    let (mut offset, mut previous) = (0, rows.first().map_or(0, |row| row.arrival.0));
    let advance = |row: &Row| {
        offset += (row.arrival.0 - std::mem::replace(&mut previous, row.arrival.0))
            .min(max_gap.map_or(i64::MAX, micros));
        offset
    };
    rows.iter().map(advance).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Time, sessions};

    fn entries(rows: &[Row], load: &Load) -> Vec<Entry> {
        schedule(rows, &sessions::link(rows), load).unwrap().entries
    }

    #[test]
    fn times_are_rebased_scaled_capped_and_kept_to_the_microsecond() {
        let rows = [-5_000_000, -4_999_000, -4_998_998, 3_600_000_000]
            .map(|us| Row { arrival: Time(us), ..Row::default() });
        let times = |load| entries(&rows, &load).iter().map(|entry| entry.scheduled_us).collect::<Vec<_>>();
        assert_eq!(
            times(Load { pace: Pace::Speed(2.0), max_gap: Some(Duration::from_secs(1)), ..Load::default() }),
            [0, 500, 501, 500_501]
        );
        assert_eq!(
            times(Load { pace: Pace::Rate(4.0), limit: Some(3), ..Load::default() }),
            [0, 250_000, 500_000]
        );
        assert_eq!(
            times(Load { duration: Some(Duration::from_secs(1)), ..Load::default() }),
            [0, 1000, 1002]
        );
    }

    #[test]
    fn a_fractional_load_clones_whole_sessions_and_shifts_their_turns_together() {
        let turn = |id: u64| Row {
            id,
            arrival: Time(id as i64 * 100_000),
            parent_id: (id % 2 == 1).then(|| id - 1),
            ..Row::default()
        };
        let rows: Vec<Row> = (0..2000).map(turn).collect();
        let entries = entries(&rows, &Load { factor: 1.5, ..Load::default() });
        assert!((2900..3100).contains(&entries.len()), "{}", entries.len());
        assert_eq!(entries.iter().filter(|entry| entry.parent.is_some()).count() * 2, entries.len());
        for entry in &entries {
            assert_eq!(entry.clone == 0, entry.scheduled_us == rows[entry.row].arrival.0);
            if let Some(parent) = entry.parent.map(|parent| entries[parent]) {
                assert_eq!((parent.clone, entry.scheduled_us - parent.scheduled_us), (entry.clone, 100_000));
            }
        }
    }
}
