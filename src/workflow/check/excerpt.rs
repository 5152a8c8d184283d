//! What a check within a budget sends. It follows from the trace and the flags alone, so that
//! checks of different days can be compared.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::rare_requests::KindCounts;
use super::selection::{self, Selection, TracePart};
use crate::analysis::{Coverage, Criteria, Metric, quantile};
use crate::dispatch::{Entry, Schedule};
use crate::trace::{Loss, Name, Row};
use crate::units::micros;

/// The share of the budget in which one run's requests arrive. Many short pairs say more than a few
/// long ones, since drift between runs then averages out.
const ARRIVALS: f64 = 0.025;
/// A queue needs some seconds to build, so a small budget gives its runs up to this share, to make
/// them this long.
const MOST_ARRIVALS: f64 = 0.055;
const SHORT_RUN: Duration = Duration::from_secs(12);
/// After its last request has arrived, a run has this share of that time for its last tokens.
const LAST_TOKENS: f64 = 0.45;
/// A reply is cut only if it would outlast its run at this typical time for a token.
const DEFAULT_TOKEN_US: f64 = 25_000.0;
/// The time for a token on a quick server. A class's tail runs whole only if that server could
/// finish such a reply in a sixth of the budget.
const QUICK_TOKEN_US: f64 = 10_000.0;
const LONGEST_RUN: f64 = 1.0 / 6.0;
/// Replies up to this quantile of their class's lengths run whole, since a pass is a claim about
/// this quantile.
const WHOLE_UP_TO: f64 = 0.95;
/// No reply is cut below this length, which is also the length of a warm-up's replies.
pub const FEWEST_TOKENS: u32 = 16;

/// The time in which the requests of one run arrive.
pub fn arrivals(budget: Duration) -> Duration {
    SHORT_RUN.clamp(budget.mul_f64(ARRIVALS), budget.mul_f64(MOST_ARRIVALS))
}

pub fn run_length(budget: Duration) -> Duration {
    arrivals(budget).mul_f64(1.0 + LAST_TOKENS)
}

pub struct Excerpt {
    /// The time that the baseline and one candidate have together.
    pub budget: Duration,
    /// Its trace has only the rows that the parts and the saturating requests need.
    pub whole_replies: Schedule,
    pub parts: Vec<TracePart>,
    /// For each part and each request's id, the most output that it is asked for.
    caps: Vec<HashMap<u64, (u32, Loss)>>,
    pub saturating: Vec<Entry>,
    kinds: KindCounts,
    coverage: Coverage,
}

impl Excerpt {
    pub fn of(trace: &Schedule, budget: Duration, most_open: u32, criteria: &Criteria) -> Self {
        let Selection {
            schedule,
            parts,
            saturating,
            kinds,
            coverage,
        } = selection::select(trace, micros(arrivals(budget)), most_open);
        let needs_whole_replies = criteria
            .slos
            .iter()
            .any(|slo| matches!(slo.metric(), Some(Metric::E2e | Metric::Task)));
        let caps_of = |part: &TracePart| {
            if needs_whole_replies {
                return HashMap::new();
            }
            let mut schedule = schedule.clone();
            schedule.set_entries(&part.entries);
            caps(&schedule, budget)
        };
        Self {
            budget,
            caps: parts.iter().map(caps_of).collect(),
            whole_replies: schedule,
            parts,
            saturating,
            kinds,
            coverage,
        }
    }

    /// The schedule of one part, with its longest replies cut. `whole_replies` may have been fitted
    /// to a context since the excerpt was made.
    pub fn cut(&self, whole_replies: &Schedule, part: usize) -> Schedule {
        let entries = &self.parts[part].entries;
        let mut schedule = whole_replies.clone();
        schedule.set_entries(entries);
        schedule.change_demands(|row, mut demand| {
            (demand.losses).add_if(entries.len() < self.coverage.trace_requests, Loss::Excerpt);
            if let Some(&(tokens, loss)) = self.caps[part].get(&row.id)
                && tokens < demand.output
            {
                demand = demand.with_output_of_at_most(tokens);
                demand.losses.add(loss);
            }
            Ok(demand)
        });
        schedule
    }

    /// What so many pairs of runs cover.
    pub fn coverage(&self, pairs: usize) -> Coverage {
        let parts = &self.parts[..pairs.clamp(1, self.parts.len())];
        let mut coverage = Coverage {
            parts: parts.len(),
            ..self.coverage.clone()
        };
        let mut distinct = HashSet::new();
        let (mut whole, mut sent) = (0.0, 0.0);
        for (number, part) in parts.iter().enumerate() {
            coverage.requests += part.entries.len();
            coverage.cache_warming_requests += part.cache_warming.len();
            coverage.stretches.extend(part.stretches.iter().cloned());
            for (class, added) in &part.added {
                *coverage.added.entry(class.clone()).or_default() += added;
            }
            distinct.extend(part.entries.iter().map(|entry| (entry.row, entry.clone)));
            for (entry, demand) in self.cut(&self.whole_replies, number).planned() {
                sent += f64::from(demand.output);
                whole +=
                    (self.whole_replies.demand(&entry)).map_or(0.0, |whole| whole.output.into());
            }
        }
        coverage.distinct_requests = distinct.len();
        let sent_rows = (distinct.iter()).map(|(row, _)| self.whole_replies.trace.rows.get(*row));
        self.kinds.note_what_is_left_out(sent_rows, &mut coverage);
        coverage.output_cut = 1.0 - f64::max(sent, 1.0) / f64::max(whole, 1.0);
        let means = [&mut coverage.requests, &mut coverage.cache_warming_requests];
        for sum in means.into_iter().chain(coverage.added.values_mut()) {
            *sum = sum.div_ceil(parts.len());
        }
        coverage
    }
}

/// Caps the longest replies. The tokens that are cut would have been generated after the last
/// request's arrival, so the load until then is the trace's.
fn caps(schedule: &Schedule, budget: Duration) -> HashMap<u64, (u32, Loss)> {
    let requests = || {
        schedule
            .planned()
            .map(|(entry, demand)| (schedule.trace.rows.get(entry.row), entry, demand))
    };
    let mut lengths: BTreeMap<Name, Vec<f64>> = BTreeMap::new();
    for (row, _, demand) in requests() {
        let tokens = demand.output.div_ceil(row.sequences());
        lengths.entry(row.class).or_default().push(tokens.into());
    }
    let tail = |(class, mut lengths): (Name, Vec<f64>)| {
        (
            class,
            quantile::of_unsorted(&mut lengths, WHOLE_UP_TO)
                .unwrap_or(0.0)
                .ceil(),
        )
    };
    let tails: BTreeMap<Name, f64> = lengths.into_iter().map(tail).collect();

    let longest = micros(budget.mul_f64(LONGEST_RUN)) as f64 / QUICK_TOKEN_US;
    let end_us = micros(run_length(budget));
    let cap = |(row, entry, _): (Row, Entry, _)| {
        let in_time =
            ((end_us - entry.scheduled_us) as f64 / DEFAULT_TOKEN_US).max(FEWEST_TOKENS.into());
        let (tokens, loss) = match tails[&row.class] {
            tail if tail <= longest => (in_time.max(tail), Loss::CutTail),
            _ => (in_time, Loss::CutReply),
        };
        (
            row.id,
            ((tokens as u32).saturating_mul(row.sequences()), loss),
        )
    };
    requests().map(cap).collect()
}
