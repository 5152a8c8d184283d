//! Adds requests from all over a trace to each part of a check, so that every class can be judged
//! and every kind of request is sent.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::windows::{Pick, Picks};
use crate::analysis::Coverage;
use crate::dispatch::Schedule;
use crate::spill::SpillVec;
use crate::trace::property::Property;
use crate::trace::{Name, Row};
use crate::units::share;

/// A class needs 20 requests to be judged. This leaves a margin.
const MIN_REQUESTS_PER_CLASS: usize = 30;
/// Of 60 requests, at least one is very likely from the class's slowest 5%.
const MAX_REQUESTS_PER_CLASS: usize = 60;
/// The requests added are at most this many times those of the windows, plus one class's worth.
const MOST_ADDED: usize = 2;
/// Rare kinds add at most this share to their class, or they would move its percentiles.
const MOST_ADDED_FOR_KINDS: f64 = 0.25;

/// The requests of one class, by their entries' indexes.
struct Class {
    all: SpillVec<usize>,
    /// The requests of one kind have the same options, grammar, tools, media and so on.
    kinds: BTreeMap<Vec<Property>, SpillVec<usize>>,
}

pub struct RareRequests<'a> {
    schedule: &'a Schedule,
    /// The largest class comes first, since only so many requests may be added.
    classes: Vec<(Name, Class)>,
    parts: usize,
    length_us: i64,
}

/// For each class of a trace, how many requests it has of each kind.
pub struct KindCounts(BTreeMap<Name, Vec<(Vec<Property>, usize)>>);

impl KindCounts {
    /// Writes into `coverage` what the trace has and the `sent` rows lack.
    pub fn note_what_is_left_out(&self, sent: impl Iterator<Item = Row>, coverage: &mut Coverage) {
        let mut tested: BTreeMap<Name, BTreeSet<Property>> = BTreeMap::new();
        for row in sent {
            let kind = kind_of(&row);
            tested.entry(row.class).or_default().extend(kind);
        }
        for (class, kinds) in &self.0 {
            let all: usize = kinds.iter().map(|(_, requests)| requests).sum();
            let Some(tested) = tested.get(class) else {
                coverage.classes_left_out.insert(class.clone(), all);
                continue;
            };
            let untested: usize = (kinds.iter())
                .filter(|(kind, _)| kind.iter().any(|own| !tested.contains(own)))
                .map(|(_, requests)| requests)
                .sum();
            if untested > 0 {
                (coverage.kinds_left_out).insert(class.clone(), share(untested, all));
            }
        }
    }
}

fn kind_of(row: &Row) -> Vec<Property> {
    Property::kind(&Property::of(row))
}

impl<'a> RareRequests<'a> {
    pub fn of(schedule: &'a Schedule, parts: usize, length_us: i64) -> Self {
        let no_indexes = || SpillVec::with_memory(1 << 16);
        let mut rows = schedule.trace.rows.cursor();
        let mut classes: BTreeMap<Name, Class> = BTreeMap::new();
        let sent = schedule
            .iter()
            .enumerate()
            .filter(|(_, (_, demand))| demand.is_ok());
        for (index, (entry, _)) in sent {
            let row = rows.get(entry.row);
            let kind = kind_of(&row);
            let class = classes.entry(row.class).or_insert_with(|| Class {
                all: no_indexes(),
                kinds: BTreeMap::new(),
            });
            class.all.push(index);
            class
                .kinds
                .entry(kind)
                .or_insert_with(no_indexes)
                .push(index);
        }
        let mut classes = Vec::from_iter(classes);
        classes.sort_by_key(|(_, class)| Reverse(class.all.len()));
        Self {
            schedule,
            classes,
            parts,
            length_us,
        }
    }

    pub fn counts(&self) -> KindCounts {
        let of_class = |(name, class): &(Name, Class)| {
            let kinds = (class.kinds.iter()).map(|(kind, indexes)| (kind.clone(), indexes.len()));
            (name.clone(), kinds.collect())
        };
        KindCounts(self.classes.iter().map(of_class).collect())
    }

    /// Adds requests to the picks of a part, spread evenly along its run. Gives their number in
    /// each class.
    pub fn add_to(&self, picks: &mut Picks, part: usize) -> BTreeMap<Name, usize> {
        let mut drawn = Drawn {
            picks,
            offset: (part as f64 + 0.5) / self.parts as f64,
            in_order: Vec::new(),
        };
        let in_a_class =
            (drawn.picks.len() / 3).clamp(MIN_REQUESTS_PER_CLASS, MAX_REQUESTS_PER_CLASS);
        let most = MOST_ADDED * drawn.picks.len() + in_a_class;
        let row_of = |index: usize| {
            self.schedule
                .trace
                .rows
                .get(self.schedule.entries.get(index).row)
        };
        let mut picked: BTreeMap<Name, Vec<Vec<Property>>> = BTreeMap::new();
        for row in drawn.picks.keys().map(|index| row_of(*index)) {
            picked
                .entry(row.class.clone())
                .or_default()
                .push(kind_of(&row));
        }

        let mut added = BTreeMap::new();
        for (name, class) in &self.classes {
            let picked = picked.remove(name).unwrap_or_default();
            let before = drawn.in_order.len();
            let lacking = in_a_class.min(class.all.len()).saturating_sub(picked.len());
            if before + lacking <= most {
                let size = picked.len() + lacking;
                let mut room = lacking + (MOST_ADDED_FOR_KINDS * size as f64) as usize;
                let mut kinds = Vec::from_iter(&class.kinds);
                kinds.sort_by_key(|(_, indexes)| Reverse(indexes.len()));
                // The commonest kind needs no help.
                for (kind, indexes) in kinds.into_iter().skip(1) {
                    let due = (share(indexes.len(), class.all.len()) * size as f64)
                        .round()
                        .max(1.0);
                    let has = picked.iter().filter(|other| *other == kind).count();
                    room -= drawn.draw(indexes, (due as usize).saturating_sub(has).min(room));
                }
                let of_kinds = drawn.in_order.len() - before;
                let commonest = class.kinds.values().max_by_key(|indexes| indexes.len());
                let of_commonest = drawn.draw(
                    commonest.unwrap_or(&class.all),
                    lacking.saturating_sub(of_kinds),
                );
                drawn.draw(&class.all, lacking.saturating_sub(of_kinds + of_commonest));
            }
            let more = drawn.in_order.len() - before;
            if more > 0 {
                added.insert(name.clone(), more);
            }
        }
        drawn.spread_over(self.length_us);
        added
    }
}

/// The requests that have been added to one part.
struct Drawn<'a> {
    picks: &'a mut Picks,
    /// Each part draws from another place between two evenly spaced requests, so parts differ.
    offset: f64,
    /// Each request's place among those that were drawn with it, and its index.
    in_order: Vec<(f64, usize)>,
}

impl Drawn<'_> {
    /// Adds `wanted` of `indexes` that are not picked yet, or as many as there are. Gives how many.
    fn draw(&mut self, indexes: &SpillVec<usize>, wanted: usize) -> usize {
        for number in 0..wanted {
            let place = (number as f64 + self.offset) / wanted as f64;
            let first = (place * indexes.len() as f64) as usize;
            let mut onwards = (first..indexes.len())
                .chain(0..first)
                .map(|at| indexes.get(at));
            let Some(index) = onwards.find(|index| !self.picks.contains_key(index)) else {
                return number;
            };
            self.picks.insert(
                index,
                Pick {
                    at_us: 0,
                    window: None,
                },
            );
            self.in_order.push((place, index));
        }
        wanted
    }

    fn spread_over(mut self, length_us: i64) {
        self.in_order.sort_by(|a, b| a.0.total_cmp(&b.0));
        let gap_us = length_us / self.in_order.len().max(1) as i64;
        for ((_, index), number) in self.in_order.into_iter().zip(0..) {
            let at_us = number * gap_us + gap_us / 2;
            self.picks.insert(
                index,
                Pick {
                    at_us,
                    window: None,
                },
            );
        }
    }
}
