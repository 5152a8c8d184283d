//! Picks what a check within a budget sends of its trace: several parts, the requests that warm the
//! cache for each, and the requests that saturate a server.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::rare_requests::{KindCounts, RareRequests};
use super::windows::{self, Pick, Picks};
use crate::analysis::{Coverage, Stretch};
use crate::dispatch::{Entry, Schedule};
use crate::trace::{Name, window};

/// Later pairs send the same parts again, since only repeats confirm a loss that one part has
/// alone.
const MAX_PARTS: usize = 6;
/// A part that has more than this share of its requests in common with another is no new part.
const MOST_IN_COMMON: f64 = 0.9;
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
    /// Its trace has only the rows that the parts and `saturating` need. Its entries are those of
    /// the first part.
    pub schedule: Schedule,
    pub parts: Vec<TracePart>,
    pub saturating: Vec<Entry>,
    pub kinds: KindCounts,
    /// It says nothing of the parts yet.
    pub coverage: Coverage,
}

/// What one pair of runs sends.
#[derive(Default)]
pub struct TracePart {
    pub entries: Vec<Entry>,
    pub cache_warming: Vec<Entry>,
    pub stretches: Vec<Stretch>,
    /// For each class, the requests that come from outside the stretches.
    pub added: BTreeMap<Name, usize>,
}

/// Who has sent one block of a prompt so far.
#[derive(Clone, Copy, Default)]
struct BlockHistory {
    /// The index of the latest entry that held the block.
    holder: Option<usize>,
    /// For each part, whether one of its entries held the block.
    is_sent: [bool; MAX_PARTS],
}

/// `length_us` is the time in which a run's requests arrive.
pub fn select(schedule: &Schedule, length_us: i64, most_open: u32) -> Selection {
    let trace_us = (schedule.entries.last()).map_or(0, |entry| entry.scheduled_us);
    let count = (trace_us / length_us).clamp(1, MAX_PARTS as i64) as usize;
    let rare = RareRequests::of(schedule, count, length_us);
    let mut parts = Vec::new();
    let mut picked: Vec<Picks> = Vec::new();
    for (number, (mut picks, stretches)) in windows::pick(schedule, length_us, count)
        .into_iter()
        .enumerate()
    {
        let added = rare.add_to(&mut picks, number);
        let is_alike = |other: &Picks| {
            let common = picks
                .keys()
                .filter(|index| other.contains_key(index))
                .count();
            common as f64 > MOST_IN_COMMON * picks.len() as f64
        };
        if !picked.iter().any(is_alike) {
            parts.push(TracePart {
                entries: entries_of(schedule, &picks),
                cache_warming: Vec::new(),
                stretches,
                added,
            });
            picked.push(picks);
        }
    }
    for (part, warming) in parts.iter_mut().zip(cache_warming(schedule, &picked)) {
        part.cache_warming = warming;
    }
    let first_typical = picked[0]
        .iter()
        .min_by_key(|(_, pick)| pick.at_us)
        .map_or(0, |(index, _)| *index);
    let (mut saturating, capacity_concurrency) = saturating(schedule, first_typical, most_open);
    let arrivals_us = schedule.planned().map(|(entry, _)| entry.scheduled_us);
    let coverage = Coverage {
        trace_requests: schedule.planned().count(),
        trace_s: trace_us as f64 / 1e6,
        trace_peak_rate: window::peak_requests(arrivals_us, 60_000_000) as f64 / 60.0,

        capacity_concurrency,
        ..Coverage::default()
    };
    let of_parts = (parts.iter_mut()).flat_map(|part| [&mut part.entries, &mut part.cache_warming]);
    let mut schedule = schedule.with_only_rows_of(of_parts.chain([&mut saturating]).collect());
    schedule.set_entries(&parts[0].entries);
    Selection {
        schedule,
        parts,
        saturating,
        kinds: rare.counts(),
        coverage,
    }
}

/// For each part, the requests that warm the cache: for each picked request, the latest earlier one
/// that held the longest of its prefixes, unless a request of that part held the prefix too.
fn cache_warming(schedule: &Schedule, parts: &[Picks]) -> Vec<Vec<Entry>> {
    let mut rows = schedule.trace.rows.cursor();
    let mut hashes_of = |entry: &Entry| {
        let hashes = rows.get(entry.row).shape.prefix_hashes;
        Vec::from_iter(hashes.into_iter().map(|hash| (hash, entry.clone)))
    };
    let picked = || parts.iter().flat_map(Picks::keys);
    let mut blocks: HashMap<(u64, u32), BlockHistory> = HashMap::new();
    for index in picked() {
        for hash in hashes_of(&schedule.entries.get(*index)) {
            blocks.insert(hash, BlockHistory::default());
        }
    }
    if blocks.is_empty() {
        return Vec::new();
    }
    let end = picked().max().map_or(0, |last| last + 1);
    let mut warming = vec![BTreeSet::new(); parts.len()];
    let entries = schedule.iter().enumerate().take(end);
    for (index, (entry, _)) in entries.filter(|(_, (_, demand))| demand.is_ok()) {
        let hashes = hashes_of(&entry);
        let own_parts =
            Vec::from_iter((0..parts.len()).filter(|part| parts[*part].contains_key(&index)));
        for &part in &own_parts {
            let mut longest_first = hashes.iter().rev().map(|hash| blocks[hash]);
            if let Some(block) = longest_first.find(|block| block.holder.is_some())
                && !block.is_sent[part]
            {
                warming[part].extend(block.holder);
            }
        }
        for hash in hashes {
            let Some(block) = blocks.get_mut(&hash) else {
                break;
            };
            block.holder = Some(index);
            own_parts
                .iter()
                .for_each(|part| block.is_sent[*part] = true);
        }
    }
    let alone = |index: usize| {
        let entry = schedule.entries.get(index);
        Entry::alone(entry.row, entry.clone)
    };
    let of_part = |indexes: BTreeSet<usize>| indexes.into_iter().map(alone).collect();
    warming.into_iter().map(of_part).collect()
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
    let mut part = schedule.with_only_rows_of(vec![&mut entries]);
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
