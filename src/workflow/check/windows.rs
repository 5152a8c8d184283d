//! Picks the times of a trace that each part of a check replays: a peak, between two halves of a
//! typical window.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::analysis::{Stretch, StretchKind};
use crate::dispatch::Schedule;
use crate::trace::window::{self, TokenTotals};

/// The peak's share of a run's length. The typical window has the rest, partly before the peak so
/// that the server is not empty when the peak begins.
const PEAK_SHARE: f64 = 0.55;
const BEFORE_THE_PEAK: f64 = 0.25;
/// A window is a peak if it has this share of the busiest one's work. A trace with few peaks has
/// them in several parts, so that a loss which shows only there is not diluted.
const NEARLY_AS_BUSY: f64 = 0.8;

/// An entry that a run sends.
#[derive(Clone, Copy)]
pub struct Pick {
    /// When the entry is due in a run.
    pub at_us: i64,
    /// The index of the window that the entry is from. `None` if it was added from elsewhere.
    pub window: Option<usize>,
}

/// The picks, by their entries' indexes in the schedule.
pub type Picks = BTreeMap<usize, Pick>;

/// A part of the trace's time, and where it starts in a run.
struct Window {
    times_us: Range<i64>,
    at_us: i64,
}

/// The picks of `parts` parts, each of which has its arrivals within `length_us`.
pub fn pick(schedule: &Schedule, length_us: i64, parts: usize) -> Vec<(Picks, Vec<Stretch>)> {
    let trace_us = (schedule.entries.last()).map_or(0, |entry| entry.scheduled_us);
    let windows = if trace_us < length_us {
        vec![vec![Window {
            times_us: 0..length_us,
            at_us: 0,
        }]]
    } else {
        peaks_in_typical_windows(schedule, length_us, parts)
    };
    let mut picked = vec![Picks::new(); windows.len()];
    let sent = schedule
        .iter()
        .enumerate()
        .filter(|(_, (_, demand))| demand.is_ok());
    for (index, (entry, _)) in sent {
        for (picks, windows) in picked.iter_mut().zip(&windows) {
            let holds_it = |window: &Window| window.times_us.contains(&entry.scheduled_us);
            if let Some(number) = windows.iter().position(holds_it) {
                let Window { times_us, at_us } = &windows[number];
                let pick = Pick {
                    at_us: at_us + entry.scheduled_us - times_us.start,
                    window: Some(number),
                };
                picks.insert(index, pick);
            }
        }
    }
    let with_stretches = |(picks, windows): (Picks, &Vec<Window>)| {
        let stretches = stretches(windows, &picks, trace_us);
        (picks, stretches)
    };
    picked
        .into_iter()
        .zip(&windows)
        .map(with_stretches)
        .collect()
}

/// For each part: the first half of its typical window, its peak, and the second half.
fn peaks_in_typical_windows(schedule: &Schedule, length_us: i64, parts: usize) -> Vec<Vec<Window>> {
    let peak_us = (length_us as f64 * PEAK_SHARE) as i64;
    let before_us = (length_us as f64 * BEFORE_THE_PEAK) as i64;
    let typical_us = length_us - peak_us;
    let mut totals = TokenTotals::default();
    for (_, demand) in schedule.planned() {
        totals.add(demand.input, demand.output);
    }
    let work = schedule.planned().map(|(entry, demand)| {
        (
            entry.scheduled_us,
            totals.work_of(demand.input, demand.output),
        )
    });
    let peaks = peaks(work.clone(), peak_us, parts);
    let starts_us = typical_starts_us(work, typical_us, &peaks, parts);
    let of_part = |part: usize| {
        let peak = peaks[part % peaks.len()].clone();
        let start_us = *starts_us
            .get(part % starts_us.len().max(1))
            .unwrap_or(&peak.end);
        vec![
            Window {
                times_us: start_us..start_us + before_us,
                at_us: 0,
            },
            Window {
                times_us: peak,
                at_us: before_us,
            },
            Window {
                times_us: start_us + before_us..start_us + typical_us,
                at_us: before_us + peak_us,
            },
        ]
    };
    (0..parts).map(of_part).collect()
}

/// At most `most` peaks, the busiest first. No two have a request in common.
fn peaks(
    work: impl Iterator<Item = (i64, f64)> + Clone,
    length_us: i64,
    most: usize,
) -> Vec<Range<i64>> {
    let mut peaks: Vec<Range<i64>> = Vec::new();
    let mut least_work = 0.0;
    while peaks.len() < most {
        // A window is named by its first request, so none may start just before an earlier peak.
        let is_free = |(time_us, _): &(i64, f64)| {
            let is_near = |peak: &Range<i64>| (peak.start - length_us..peak.end).contains(time_us);
            !peaks.iter().any(is_near)
        };
        let free = work.clone().filter(is_free);
        let start_us = window::busiest(free.clone(), length_us).start_us;
        let peak = start_us..start_us + length_us;
        let inside = free.filter(|(time_us, _)| peak.contains(time_us));
        let its_work: f64 = inside.map(|(_, work)| work).sum();
        if peaks.is_empty() {
            least_work = NEARLY_AS_BUSY * its_work;
        } else if its_work <= least_work {
            break;
        }
        peaks.push(peak);
    }
    peaks
}

/// The starts of the `most` windows outside the peaks whose work is nearest to the typical one.
fn typical_starts_us(
    work: impl Iterator<Item = (i64, f64)>,
    length_us: i64,
    peaks: &[Range<i64>],
    most: usize,
) -> Vec<i64> {
    let mut work_by_start: BTreeMap<i64, f64> = BTreeMap::new();
    for (time_us, work) in work {
        *work_by_start
            .entry(time_us / length_us * length_us)
            .or_default() += work;
    }
    let mut windows = Vec::from_iter(work_by_start);
    windows.retain(|(start_us, _)| {
        (peaks.iter()).all(|peak| start_us + length_us <= peak.start || *start_us >= peak.end)
    });
    windows.sort_by(|a, b| a.1.total_cmp(&b.1));
    // The typical window is the median by work and not by count, so that a long night does not
    // count as typical.
    let mut work_left = windows.iter().map(|(_, work)| work).sum::<f64>() / 2.0;
    let median = windows.iter().find(|(_, work)| {
        work_left -= work;
        work_left <= 0.0
    });
    let typical = median.map_or(0.0, |(_, work)| *work);
    windows.sort_by(|a, b| (a.1 - typical).abs().total_cmp(&(b.1 - typical).abs()));
    windows
        .iter()
        .take(most)
        .map(|(start_us, _)| *start_us)
        .collect()
}

fn stretches(windows: &[Window], picks: &Picks, trace_us: i64) -> Vec<Stretch> {
    let stretch = |kind, times_us: Range<i64>, indexes: &[usize]| Stretch {
        kind,
        from_s: times_us.start as f64 / 1e6,
        seconds: (times_us.end - times_us.start) as f64 / 1e6,
        requests: picks
            .values()
            .filter(|pick| pick.window.is_some_and(|index| indexes.contains(&index)))
            .count(),
    };
    match windows {
        [before, peak, after] => vec![
            stretch(StretchKind::Peak, peak.times_us.clone(), &[1]),
            stretch(
                StretchKind::Typical,
                before.times_us.start..after.times_us.end,
                &[0, 2],
            ),
        ],
        _ => vec![stretch(StretchKind::Whole, 0..trace_us, &[0])],
    }
}
