//! When each request is due. That depends on the trace and the flags alone, never on the salt or
//! the server, so two runs of one command can be compared row by row.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::entry::Entry;
use super::load::{Load, Pace};
use crate::error::{Error, Result};
use crate::seed;
use crate::spill::{self, SpillMap, SpillVec};
use crate::synth::Arrivals;
use crate::trace::sessions::Link;
use crate::trace::{EndedBy, MAX_REQUESTS, Rows, key_in_copy, share};
use crate::units::{self, micros};

/// A clone starts up to this much later than its original: enough that the two do not move in step,
/// and little enough that a busy minute is still one.
const MAX_CLONE_SHIFT_US: i64 = 60_000_000;
const YEAR_US: i64 = 366 * 86_400_000_000;

/// The entries in order, and whether the trace, the limit or the duration ends them.
pub fn entries(
    rows: &Rows,
    links: &SpillVec<Link>,
    load: &Load,
) -> Result<(SpillVec<Entry>, EndedBy)> {
    if rows.len() as f64 * load.factor > MAX_REQUESTS as f64 {
        return Err(Error::input(format!(
            "--load {} makes more than {} requests. Cut the trace first with `tailgate convert`",
            load.factor,
            units::count(MAX_REQUESTS)
        )));
    }
    let all = spill::sorted(with_clones(rows, links, load), |entry| entry.scheduled_us);
    let before_limits = all.len();
    let in_time = |entry: &Entry| {
        load.duration
            .is_none_or(|duration| entry.scheduled_us < micros(duration))
    };
    let timed = paced(all, load).take_while(in_time);
    let entries: SpillVec<Entry> = if rows.contents().may_have_parents && !load.ignore_dependencies
    {
        with_parents(timed, links, load)
    } else {
        timed.collect()
    };
    let last = entries.last().ok_or(Error::input(
        "no request is left to send. Raise --load, --limit or --duration",
    ))?;
    if last.scheduled_us > YEAR_US {
        return Err(Error::input(
            "the replay would take over a year. Check the trace's times (--time-unit), or use \
             --speed or --max-gap",
        ));
    }
    let ends_by = if entries.len() == before_limits {
        EndedBy::Trace
    } else if load.limit == Some(entries.len()) {
        EndedBy::Limit
    } else {
        EndedBy::Duration
    };
    Ok((entries, ends_by))
}

/// Each row with each of its clones, in the trace's time. The last clone of a fractional load has
/// only some of the sessions.
fn with_clones(rows: &Rows, links: &SpillVec<Link>, load: &Load) -> impl Iterator<Item = Entry> {
    let whole_clones = load.factor as u32;
    let share = load.factor.fract();
    let in_last = if share == 0.0 {
        Vec::new()
    } else {
        share::pick(rows, links, share, u64::from(whole_clones) + load.draw)
    };
    let span_us = offsets(rows, load.max_gap).last().unwrap_or(0);
    let shift_range_us = (span_us / 20).clamp(10_000, MAX_CLONE_SHIFT_US);
    let cloned = move |clone: u32| {
        let times = with_short_pauses(
            offsets(rows, load.max_gap).zip(links.iter()),
            load.max_pause,
        );
        times.enumerate().map(move |(row, (offset_us, link))| {
            let shift = if clone == 0 {
                0.0
            } else {
                seed::fraction(seed::mix(!link.session, clone.into()))
            };
            Entry {
                scheduled_us: offset_us + (shift * shift_range_us as f64) as i64,
                row,
                clone,
                ..Entry::default()
            }
        })
    };
    let last = cloned(whole_clones)
        .zip(in_last)
        .filter_map(|(entry, is_in)| is_in.then_some(entry));
    (0..whole_clones).flat_map(cloned).chain(last)
}

/// Each row's time since the first, with no idle gap longer than `max_gap`.
fn offsets(rows: &Rows, max_gap: Option<Duration>) -> impl Iterator<Item = i64> {
    let longest_us = max_gap.map_or(i64::MAX, micros);
    let mut offset_us = 0;
    let mut previous = None;
    rows.arrivals().map(move |arrival| {
        offset_us += (arrival.0 - previous.replace(arrival.0).unwrap_or(arrival.0)).min(longest_us);
        offset_us
    })
}

/// A link's delay, if that is known. A person's pause is cut to at most `max_pause`.
fn capped_delay_us(link: &Link, max_pause: Option<Duration>) -> Option<i64> {
    let delay_us = link.delay_us()?;
    match max_pause {
        Some(max_pause) if link.starts_task() => Some(delay_us.min(micros(max_pause))),
        _ => Some(delay_us),
    }
}

/// A row's time before and after the pauses of its session were shortened.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MovedTime {
    before_us: i64,
    after_us: i64,
}

/// Shortens each pause to `max_pause`, and moves the rest of its session forward by as much.
fn with_short_pauses(
    times: impl Iterator<Item = (i64, Link)>,
    max_pause: Option<Duration>,
) -> impl Iterator<Item = (i64, Link)> {
    let mut moved: SpillVec<MovedTime> = SpillVec::default();
    times.map(move |(before_us, link)| {
        if max_pause.is_none() {
            return (before_us, link);
        }
        let after_us = link.parent.get().map_or(before_us, |parent| {
            let parent = moved.get(parent);
            let cut_us =
                link.delay_us().unwrap_or(0) - capped_delay_us(&link, max_pause).unwrap_or(0);
            parent.after_us + (before_us - parent.before_us - cut_us).max(0)
        });
        moved.push(MovedTime {
            before_us,
            after_us,
        });
        (after_us, link)
    })
}

/// Turns the trace's time into the run's, for as many entries as the limit allows.
fn paced(all: SpillVec<Entry>, load: &Load) -> impl Iterator<Item = Entry> {
    let count = all.len().min(load.limit.unwrap_or(usize::MAX));
    let first_us = all.first().map_or(0, |entry| entry.scheduled_us);
    let mut rng = seed::rng(0);
    let mut next_seconds = 0.0;
    all.drain()
        .take(count)
        .enumerate()
        .map(move |(index, entry)| {
            let scheduled_us = match load.pace {
                Pace::Speed(speed) => (entry.scheduled_us - first_us) as f64 / speed,
                Pace::Rate(rate) if load.arrivals == Arrivals::default() => {
                    index as f64 * 1e6 / rate
                }
                Pace::Rate(rate) => {
                    let seconds = next_seconds;
                    next_seconds +=
                        load.arrivals
                            .gap(rate, 1.0, units::share(index + 1, count), &mut rng);
                    seconds * 1e6
                }
                Pace::Concurrency(_) => 0.0,
            };
            Entry {
                scheduled_us: scheduled_us.round() as i64,
                ..entry
            }
        })
}

/// What a follow-up needs to know about the entry that it follows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EarlierEntry {
    index: u64,
    scheduled_us: i64,
}

fn with_parents(
    entries: impl Iterator<Item = Entry>,
    links: &SpillVec<Link>,
    load: &Load,
) -> SpillVec<Entry> {
    let mut links = links.cursor();
    let mut earlier: SpillMap<EarlierEntry> = SpillMap::default();
    let link_one = |(index, mut entry): (usize, Entry)| {
        let link = links.get(entry.row);
        let key = |row: usize| key_in_copy(row as u64, entry.clone);
        let parent = link.parent.get().and_then(|row| earlier.get(key(row)));
        earlier.insert(
            key(entry.row),
            EarlierEntry {
                index: index as u64,
                scheduled_us: entry.scheduled_us,
            },
        );
        entry.parent = parent.map(|parent| parent.index as usize).into();
        entry.joined_by = link.joined_by;
        if let (Some(parent), Pace::Speed(speed)) = (parent, load.pace) {
            // Where `max_gap` has shortened the time between a parent and its follow-up, it
            // shortens the delay too.
            let scaled = |us: i64| {
                ((us as f64 / speed).round() as i64).min(entry.scheduled_us - parent.scheduled_us)
            };
            entry.set_delay(capped_delay_us(&link, load.max_pause).map(scaled));
        }
        entry
    };
    entries.enumerate().map(link_one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Row, Shape, Time, sessions};

    fn entries(rows: &[Row], load: &Load) -> Vec<Entry> {
        let rows: Rows = rows.iter().cloned().collect();
        super::entries(&rows, &sessions::link(&rows), load)
            .unwrap()
            .0
            .iter()
            .collect()
    }

    #[test]
    fn times_are_rebased_scaled_capped_and_kept_to_the_microsecond() {
        let rows = [-5_000_000, -4_999_000, -4_998_998, 3_600_000_000].map(|us| Row {
            arrival: Time(us),
            ..Row::default()
        });
        let times = |load| {
            entries(&rows, &load)
                .iter()
                .map(|entry| entry.scheduled_us)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            times(Load {
                pace: Pace::Speed(2.0),
                max_gap: Some(Duration::from_secs(1)),
                ..Load::default()
            }),
            [0, 500, 501, 500_501]
        );
        assert_eq!(
            times(Load {
                pace: Pace::Rate(4.0),
                limit: Some(3),
                ..Load::default()
            }),
            [0, 250_000, 500_000]
        );
        assert_eq!(
            times(Load {
                duration: Some(Duration::from_secs(1)),
                ..Load::default()
            }),
            [0, 1000, 1002]
        );
    }

    #[test]
    fn a_fractional_load_clones_whole_sessions_and_shifts_their_turns_together() {
        let turn = |id: u64| Row {
            id,
            arrival: Time(id as i64 * 100_000),
            shape: Shape {
                parent_id: (id % 2 == 1).then(|| id - 1),
                ..Shape::default()
            },
            ..Row::default()
        };
        let rows: Vec<Row> = (0..2000).map(turn).collect();
        let entries = entries(
            &rows,
            &Load {
                factor: 1.5,
                ..Load::default()
            },
        );
        assert!((2900..3100).contains(&entries.len()), "{}", entries.len());
        assert_eq!(
            entries
                .iter()
                .filter_map(|entry| entry.parent.get())
                .count()
                * 2,
            entries.len()
        );
        for entry in &entries {
            assert_eq!(
                entry.clone == 0,
                entry.scheduled_us == rows[entry.row].arrival.0
            );
            if let Some(parent) = entry.parent.get().map(|parent| entries[parent]) {
                assert_eq!(
                    (parent.clone, entry.scheduled_us - parent.scheduled_us),
                    (entry.clone, 100_000)
                );
            }
        }
    }
}
