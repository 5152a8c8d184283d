//! Picks what a check within a budget sends of its trace: the peak, a typical window, enough of
//! each class, the requests that warm the cache for those, and the requests that saturate a server.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use crate::analysis::{Coverage, Stretch, StretchKind};
use crate::dispatch::{Entry, Schedule};
use crate::spill::SpillVec;
use crate::trace::Name;
use crate::trace::window::{self, TokenTotals};

/// The peak's share of a run's length. The typical window has the rest, partly before the peak so
/// that the server is not empty when the peak begins.
const PEAK_SHARE: f64 = 0.55;
const BEFORE_THE_PEAK: f64 = 0.25;
/// A class needs 20 requests to be judged. This leaves a margin.
const MIN_REQUESTS_PER_CLASS: usize = 30;
/// Of 60 requests, at least one is very likely from the class's slowest 5%.
const MAX_REQUESTS_PER_CLASS: usize = 60;
/// The requests added for rare classes are at most this many times those of the windows, plus one
/// class's worth.
const MOST_ADDED: usize = 2;
/// A run at saturation keeps more requests open than most servers run at once.
const MAX_OPEN_REQUESTS: u64 = 512;
/// With long prompts a run at saturation keeps fewer requests open, since no server holds more
/// tokens than this.
const SATURATING_TOKENS: u64 = 4_000_000;
const MIN_OPEN_REQUESTS: u64 = 64;
/// The most requests that a run at saturation can draw on.
const POOL_REQUESTS: u64 = 20_000;
const POOL_TOKENS: u64 = 40_000_000;

pub struct Selection {
    /// The schedule of one run. Its trace has only the rows that the run, `cache_warming` and
    /// `saturating` need.
    pub schedule: Schedule,
    pub cache_warming: Vec<Entry>,
    pub saturating: Vec<Entry>,
    pub coverage: Coverage,
}

/// A part of the trace's time, and where it starts in a run.
struct Window {
    times_us: Range<i64>,
    at_us: i64,
}

/// An entry that a run sends.
#[derive(Clone, Copy)]
struct Pick {
    /// When the entry is due in a run.
    at_us: i64,
    /// The index of the window that the entry is from. `None` if it was added for a rare class.
    window: Option<usize>,
}

/// The picks, by their entries' indexes in the schedule.
type Picks = BTreeMap<usize, Pick>;

/// Who has sent one block of a prompt so far.
#[derive(Clone, Copy, Default)]
struct BlockHistory {
    /// The index of the latest entry that held the block.
    holder: Option<usize>,
    /// Whether any picked entry held the block.
    is_sent: bool,
}

/// `length_us` is the time in which a run's requests arrive.
pub fn select(schedule: &Schedule, length_us: i64, most_open: u32) -> Selection {
    let trace_us = schedule
        .entries
        .last()
        .map_or(0, |entry| entry.scheduled_us);
    let windows = if trace_us < length_us {
        vec![Window {
            times_us: 0..length_us,
            at_us: 0,
        }]
    } else {
        peak_and_typical_windows(schedule, length_us)
    };
    let mut picks = Picks::new();
    for (index, (entry, _)) in schedule
        .iter()
        .enumerate()
        .filter(|(_, (_, demand))| demand.is_ok())
    {
        if let Some(window_index) = windows
            .iter()
            .position(|source| source.times_us.contains(&entry.scheduled_us))
        {
            let source = &windows[window_index];
            let at_us = source.at_us + entry.scheduled_us - source.times_us.start;
            picks.insert(
                index,
                Pick {
                    at_us,
                    window: Some(window_index),
                },
            );
        }
    }
    let mut coverage = Coverage {
        trace_requests: schedule.planned().count(),
        trace_s: trace_us as f64 / 1e6,
        trace_peak_rate: window::peak_requests(
            schedule.planned().map(|(entry, _)| entry.scheduled_us),
            60_000_000,
        ) as f64
            / 60.0,
        stretches: stretches(&windows, &picks, trace_us),
        ..Coverage::default()
    };
    let first_typical = picks
        .iter()
        .min_by_key(|(_, pick)| pick.at_us)
        .map_or(0, |(index, _)| *index);
    add_rare_classes(schedule, length_us, &mut picks, &mut coverage);
    let mut cache_warming = cache_warming(schedule, &picks);
    let (mut saturating, concurrency) = saturating(schedule, first_typical, most_open);
    let mut entries = entries_of(schedule, &picks);
    coverage.requests = entries.len();
    coverage.cache_warming_requests = cache_warming.len();
    coverage.capacity_concurrency = concurrency;
    let mut schedule =
        schedule.with_only_rows_of([&mut entries, &mut cache_warming, &mut saturating]);
    schedule.set_entries(&entries);
    Selection {
        schedule,
        cache_warming,
        saturating,
        coverage,
    }
}

/// The first part of the typical window, the peak, and the rest of the typical window.
fn peak_and_typical_windows(schedule: &Schedule, length_us: i64) -> Vec<Window> {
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
    let peak_start_us = window::busiest(work.clone(), peak_us).start_us;
    let peak = peak_start_us..peak_start_us + peak_us;

    let mut work_by_start: BTreeMap<i64, f64> = BTreeMap::new();
    for (time_us, work) in work {
        *work_by_start
            .entry(time_us / typical_us * typical_us)
            .or_default() += work;
    }
    let mut windows = Vec::from_iter(work_by_start);
    windows.retain(|(start_us, _)| start_us + typical_us <= peak.start || *start_us >= peak.end);
    windows.sort_by(|a, b| a.1.total_cmp(&b.1));
    // The typical window is the median by work and not by count, so that a long night does not
    // count as typical.
    let mut work_left = windows.iter().map(|(_, work)| work).sum::<f64>() / 2.0;
    let typical = windows.iter().find(|(_, work)| {
        work_left -= work;
        work_left <= 0.0
    });
    let start_us = typical.map_or(peak.end, |(start_us, _)| *start_us);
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

/// Adds requests of rare classes from all over the trace, spread evenly along the run. Larger
/// classes are served first, since only so many requests may be added.
fn add_rare_classes(
    schedule: &Schedule,
    length_us: i64,
    picks: &mut Picks,
    coverage: &mut Coverage,
) {
    let mut rows = schedule.trace.rows.cursor();
    // For each class: how many of its entries are picked, and the others.
    let mut classes: BTreeMap<Name, (usize, SpillVec<usize>)> = BTreeMap::new();
    for (index, (entry, _)) in schedule
        .iter()
        .enumerate()
        .filter(|(_, (_, demand))| demand.is_ok())
    {
        let (picked, others) = classes
            .entry(rows.get(entry.row).class)
            .or_insert_with(|| (0, SpillVec::with_memory(1 << 18)));
        if picks.contains_key(&index) {
            *picked += 1
        } else {
            others.push(index)
        }
    }
    let mut classes = Vec::from_iter(classes);
    classes.sort_by_key(|(_, (picked, others))| std::cmp::Reverse(picked + others.len()));
    let in_a_class = (picks.len() / 3).clamp(MIN_REQUESTS_PER_CLASS, MAX_REQUESTS_PER_CLASS);
    let mut room = MOST_ADDED * picks.len() + in_a_class;
    let mut added = Vec::new();
    for (class, (picked, others)) in classes {
        let wanted = in_a_class.saturating_sub(picked).min(others.len());
        if wanted > room {
            if picked == 0 {
                coverage.classes_left_out.insert(class, others.len());
            }
        } else if wanted > 0 {
            room -= wanted;
            for number in 0..wanted {
                let fraction = (number as f64 + 0.5) / wanted as f64;
                added.push((
                    fraction,
                    others.get((fraction * others.len() as f64) as usize),
                ));
            }
            coverage.added.insert(class, wanted);
        }
    }
    added.sort_by(|a, b| a.0.total_cmp(&b.0));
    let gap_us = length_us / added.len().max(1) as i64;
    for ((_, index), number) in added.into_iter().zip(0..) {
        let at_us = number * gap_us + gap_us / 2;
        picks.insert(
            index,
            Pick {
                at_us,
                window: None,
            },
        );
    }
}

/// Some entries of a schedule, at their own times.
pub fn only(schedule: &Schedule, indexes: &[usize]) -> Schedule {
    let mut picks = Picks::new();
    for &index in indexes {
        let at_us = schedule.entries.get(index).scheduled_us;
        picks.insert(
            index,
            Pick {
                at_us,
                window: Some(0),
            },
        );
    }
    let mut entries = entries_of(schedule, &picks);
    let mut part = schedule.with_only_rows_of([&mut entries]);
    part.set_entries(&entries);
    part
}

/// The picks as a run's entries. A turn waits for its parent only if both are from one window.
fn entries_of(schedule: &Schedule, picks: &Picks) -> Vec<Entry> {
    let mut in_order: Vec<usize> = picks.keys().copied().collect();
    in_order.sort_by_key(|index| picks[index].at_us);
    let first_us = in_order.first().map_or(0, |index| picks[index].at_us);
    let new_indexes: HashMap<usize, usize> = in_order.iter().copied().zip(0..).collect();
    let entry = |&index: &usize| {
        let Pick { at_us, window } = picks[&index];
        let mut entry = schedule.entries.get(index);
        let is_in_window = |other: &usize| {
            window.is_some() && picks.get(other).is_some_and(|other| other.window == window)
        };
        entry.scheduled_us = at_us - first_us;
        entry.parent = entry
            .parent
            .get()
            .filter(is_in_window)
            .map(|parent| new_indexes[&parent])
            .into();
        entry.set_delay(entry.parent.get().and(entry.delay_us()));
        entry.joined_by = window.and(entry.joined_by.get()).into();
        entry
    };
    in_order.iter().map(entry).collect()
}

/// The requests that warm the cache: for each picked request, the latest earlier one that held the
/// longest of its prefixes, unless a picked request held that prefix too.
fn cache_warming(schedule: &Schedule, picks: &Picks) -> Vec<Entry> {
    let mut rows = schedule.trace.rows.cursor();
    let mut hashes_of = |entry: &Entry| {
        let hashes = rows.get(entry.row).shape.prefix_hashes;
        Vec::from_iter(hashes.into_iter().map(|hash| (hash, entry.clone)))
    };
    let mut blocks: HashMap<(u64, u32), BlockHistory> = HashMap::new();
    for index in picks.keys() {
        for hash in hashes_of(&schedule.entries.get(*index)) {
            blocks.insert(hash, BlockHistory::default());
        }
    }
    if blocks.is_empty() {
        return Vec::new();
    }
    let end = picks.keys().next_back().map_or(0, |last| last + 1);
    let mut warming = BTreeSet::new();
    for (index, (entry, _)) in schedule
        .iter()
        .enumerate()
        .take(end)
        .filter(|(_, (_, demand))| demand.is_ok())
    {
        let hashes = hashes_of(&entry);
        let is_picked = picks.contains_key(&index);
        if is_picked {
            let longest = hashes
                .iter()
                .rev()
                .map(|hash| blocks[hash])
                .find(|block| block.holder.is_some());
            if let Some(block) = longest
                && !block.is_sent
            {
                warming.extend(block.holder);
            }
        }
        for hash in hashes {
            let Some(block) = blocks.get_mut(&hash) else {
                break;
            };
            block.holder = Some(index);
            block.is_sent |= is_picked;
        }
    }
    warming
        .into_iter()
        .map(|index| schedule.entries.get(index))
        .map(|entry| Entry::alone(entry.row, entry.clone))
        .collect()
}

/// The trace's requests in order from `start`, repeated as new clones, and how many of them to keep
/// open.
fn saturating(schedule: &Schedule, start: usize, most_open: u32) -> (Vec<Entry>, u32) {
    let (requests, tokens) = schedule
        .planned()
        .fold((0, 0), |(requests, tokens), (_, demand)| {
            (requests + 1, tokens + u64::from(demand.input))
        });
    let mean_tokens = (tokens / requests.max(1)).max(1);
    let open = (SATURATING_TOKENS / mean_tokens)
        .clamp(MIN_OPEN_REQUESTS, MAX_OPEN_REQUESTS)
        .min(most_open.into());
    let size = (POOL_TOKENS / mean_tokens).clamp(4 * open, POOL_REQUESTS);
    let clones = schedule.load.factor.ceil() as u32;
    let round = |number: u32| {
        let sent = schedule
            .iter()
            .skip(if number == 0 { start } else { 0 })
            .filter(|(_, demand)| demand.is_ok());
        sent.map(move |(entry, _)| Entry::alone(entry.row, entry.clone + number * clones))
    };
    (
        (0..size as u32)
            .flat_map(round)
            .take(size as usize)
            .collect(),
        open as u32,
    )
}
