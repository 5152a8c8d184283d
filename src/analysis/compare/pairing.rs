//! Matches the rows of two runs, and finds whatever makes the match unfair.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::analysis::caveat::{Caveat, Effect};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    MISSING_IN_A_CLASS, MOST_SKIPPED, SCHEDULE_SLACK_US, TOLERATED_SHARE,
};
use crate::analysis::sample::{Category, Sample, Stored};
use crate::analysis::samples::Samples;
use crate::analysis::verdict::{BySide, Side};
use crate::spill::SpillVec;
use crate::trace::property::Property;
use crate::trace::{Name, Outcome, Reason};
use crate::units::share;

/// For the pairs of all classes together.
const MEMORY: usize = 4 << 20;

/// One request, as each side served it.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub baseline: Sample<'a>,
    pub candidate: Sample<'a>,
}

impl<'a> Pair<'a> {
    pub fn of(&self, side: Side) -> &Sample<'a> {
        match side {
            Side::Baseline => &self.baseline,
            Side::Candidate => &self.candidate,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub baseline: &'a Samples,
    pub candidate: &'a Samples,
}

impl<'a> Sides<'a> {
    #[inline(always)]
    fn read(self, [baseline, candidate]: [Stored; 2]) -> Pair<'a> {
        Pair {
            baseline: self.baseline.read(baseline),
            candidate: self.candidate.read(candidate),
        }
    }
}

/// The pairs of one class that count, in the order of the schedule.
pub struct Pairs<'a> {
    sides: Sides<'a>,
    stored: SpillVec<[Stored; 2]>,
    /// The pairs that failed only on the baseline, and only on the candidate.
    pub one_sided_failures: BySide<usize>,
    pub failures_on_both: usize,
}

impl<'a> Pairs<'a> {
    pub fn len(&self) -> usize {
        self.stored.len()
    }

    /// Whether the requests of the class differ in more than their sizes.
    pub fn have_several_kinds(&self, class: &str) -> bool {
        let categories = self.sides.baseline.categories();
        let mut kinds = categories
            .filter(|(category, _)| &*category.class == class)
            .map(|(category, _)| Property::kind(&category.properties));
        let first = kinds.next();
        kinds.any(|kind| Some(kind) != first)
    }

    /// The latencies that are compared for the class of these pairs.
    pub fn metrics(&self, class: &str) -> impl Iterator<Item = Metric> + use<> {
        let has_tasks = self.sides.baseline.tasks.matter_in(class);
        // A mirror's replies differ in length, which a whole reply's time mostly measures. That
        // time is compared only for want of any other.
        let is_mirrored = self.sides.baseline.any(|row| row.mirrored);
        let has_whole_replies =
            (self.sides.baseline).any(|row| &*row.class == class && row.succeeded && !row.stream);
        (Metric::PAIRED.into_iter()).filter(move |metric| match metric {
            Metric::E2e => !is_mirrored || has_whole_replies,
            Metric::Stall => !is_mirrored,
            Metric::Task => !is_mirrored && has_tasks,
            _ => true,
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = Pair<'a>> + Clone {
        self.stored.iter().map(|stored| self.sides.read(stored))
    }
}

pub struct Pairing<'a> {
    /// A class without pairs is still listed.
    pub classes: BTreeMap<Name, Pairs<'a>>,
    pub caveats: Vec<Caveat>,
}

impl<'a> Pairing<'a> {
    /// The pairs of all classes.
    pub fn pairs(&self) -> impl Iterator<Item = Pair<'a>> + Clone {
        self.classes.values().flat_map(Pairs::iter)
    }
}

fn measured(row: &Category) -> bool {
    row.scored && (row.failed || row.has_e2e)
}

/// A request that both runs have.
struct Match {
    scheduled_us: i64,
    /// How much later the candidate's schedule had it.
    shift_us: i64,
    baseline_index: u32,
    candidate_index: u32,
}

#[derive(Default)]
struct Matches<'a> {
    /// In the order of the baseline's schedule.
    all: Vec<Match>,
    /// For each class, the requests that a comparison should have.
    wanted: HashMap<&'a Name, usize>,
    measured_on_one_side: usize,
    both_skipped: usize,
}

fn find_matches(
    Sides {
        baseline,
        candidate,
    }: Sides<'_>,
) -> Matches<'_> {
    // Runs of one schedule are mostly in one order, and then need no index.
    let by_key = LazyCell::new(|| {
        let mut keys: Vec<_> = candidate
            .iter()
            .zip(0u32..)
            .map(|(row, index)| (row.id, row.copy, index))
            .collect();
        keys.sort_unstable();
        keys
    });
    let index_of = |key: (u64, u32)| {
        let after = by_key.partition_point(|(id, copy, _)| (*id, *copy) <= key);
        by_key[..after]
            .last()
            .filter(|(id, copy, _)| (*id, *copy) == key)
            .map(|(.., index)| *index as usize)
    };
    let is_left_out = |row: &Sample| {
        row.warmup || row.cancelled_before_output && row.planned_output_tokens.is_some()
    };
    let mut cursor = candidate.stored().cursor();
    let mut at = |index: usize| {
        (index < candidate.len()).then(|| (index, candidate.read(cursor.get(index))))
    };
    let mut matches = Matches {
        all: Vec::with_capacity(baseline.len()),
        ..Matches::default()
    };
    baseline.iter().enumerate().for_each(|(index, row)| {
        let opposite = at(index).filter(|(_, other)| other.key() == row.key());
        let counterpart = opposite.or_else(|| at(index_of(row.key())?));
        if let Some((other_index, other)) = counterpart {
            let counts = !is_left_out(&row) && !is_left_out(&other);
            matches.measured_on_one_side +=
                usize::from(counts && measured(&row) != measured(&other));
            matches.both_skipped +=
                usize::from([row.outcome, other.outcome] == [Some(Outcome::Skipped); 2]);
            matches.all.push(Match {
                scheduled_us: row.scheduled_us(),
                shift_us: other.scheduled_us() - row.scheduled_us(),
                baseline_index: index as u32,
                candidate_index: other_index as u32,
            });
        }
        // In a closed loop each side gets through its own number of requests while it warms up.
        if measured(&row) && !counterpart.is_some_and(|(_, other)| other.warmup) {
            *matches.wanted.entry(&row.category.class).or_default() += 1;
        }
    });
    matches.all.sort_unstable_by_key(|matched| {
        (
            matched.scheduled_us,
            matched.baseline_index,
            matched.candidate_index,
        )
    });
    matches
}

/// `None` if the runs have no request in common.
pub fn pair(sides: Sides<'_>) -> Option<Pairing<'_>> {
    let matches = find_matches(sides);
    let mut baseline_rows = sides.baseline.stored().cursor();
    let mut candidate_rows = sides.candidate.stored().cursor();
    let mut fetch = |matched: &Match| {
        [
            baseline_rows.get(matched.baseline_index as usize),
            candidate_rows.get(matched.candidate_index as usize),
        ]
    };
    let first = sides.read(fetch(matches.all.first()?));
    let mut caveats = Vec::from_iter(differing_schedules(first, &matches.all));
    caveats.extend(gaps_in_the_match(sides, &matches));

    let memory = MEMORY / matches.wanted.len().max(1);
    let no_pairs = || Pairs {
        sides,
        stored: SpillVec::with_memory(memory),
        one_sided_failures: BySide::default(),
        failures_on_both: 0,
    };
    let mut classes: BTreeMap<Name, Pairs> = matches
        .wanted
        .keys()
        .map(|class| ((*class).clone(), no_pairs()))
        .collect();
    for stored in matches.all.iter().map(fetch) {
        let Pair {
            baseline,
            candidate,
        } = sides.read(stored);
        if measured(&baseline) && measured(&candidate) {
            let pairs = classes.get_mut(&baseline.class).expect("listed above");
            match (baseline.failed, candidate.failed) {
                (true, true) => pairs.failures_on_both += 1,
                (true, false) => pairs.one_sided_failures.baseline += 1,
                (false, true) => pairs.one_sided_failures.candidate += 1,
                (false, false) => {}
            }
            pairs.stored.push(stored);
        }
    }
    for (class, pairs) in &classes {
        let expected = matches.wanted[class];
        let missing = expected.saturating_sub(pairs.len());
        if missing > 1 && share(missing, expected) > MISSING_IN_A_CLASS {
            caveats.push(
                CaveatDetail::ClassThinned {
                    class: class.clone(),
                    compared: pairs.len(),
                    of: expected,
                }
                .no_pass(),
            );
        }
    }
    Some(Pairing { classes, caveats })
}

fn gaps_in_the_match(
    Sides {
        baseline,
        candidate,
    }: Sides,
    matches: &Matches,
) -> Vec<Caveat> {
    let matched = matches.all.len();
    let rows = baseline.len() + candidate.len() - matched;
    let effect = |lost| {
        if share(lost, rows) > TOLERATED_SHARE {
            Effect::NoVerdict
        } else {
            Effect::Note
        }
    };
    let mut caveats = Vec::new();
    if rows > matched {
        let lacking = CaveatDetail::RowsLacking {
            of: rows,
            candidate: baseline.len() - matched,
            baseline: candidate.len().saturating_sub(matched),
        };
        caveats.push(lacking.with(effect(rows - matched)));
    }
    // A run that was stopped says so itself, and why.
    let was_stopped = |row: &Category| {
        matches!(
            row.reason,
            Some(Reason::ErrorStop | Reason::QueueStop | Reason::Interrupted)
        )
    };
    let requests = matches.measured_on_one_side;
    if requests > 0 && !baseline.any(was_stopped) && !candidate.any(was_stopped) {
        caveats.push(
            CaveatDetail::OneSided {
                requests,
                share: share(requests, rows),
            }
            .with(effect(requests)),
        );
    }
    let share = share(matches.both_skipped, rows);
    if share > MOST_SKIPPED {
        caveats.push(CaveatDetail::BothSkipped { share }.no_pass());
    }
    caveats
}

fn differing_schedules(first: Pair, matches: &[Match]) -> Option<Caveat> {
    if first.baseline.concurrency != first.candidate.concurrency {
        return Some(CaveatDetail::OtherSlots.no_verdict());
    }
    // In a closed loop the server sets the times.
    if first.baseline.concurrency.is_some() {
        return None;
    }
    let mut shifts: Vec<i64> = matches.iter().map(|matched| matched.shift_us).collect();
    let median = *shifts.select_nth_unstable(matches.len() / 2).1;
    let off = || {
        shifts
            .iter()
            .map(|shift| (shift - median).abs())
            .filter(|off| *off > SCHEDULE_SLACK_US)
    };
    if share(off().count(), matches.len()) <= TOLERATED_SHARE {
        return None;
    }
    Some(
        CaveatDetail::OtherSchedule {
            apart_ms: off().max()? as f64 / 1e3,
        }
        .no_verdict(),
    )
}
