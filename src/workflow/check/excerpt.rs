//! What a check within a budget sends. It follows from the trace and the flags alone, so that
//! checks of different days can be compared.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::selection::{self, Selection};
use crate::analysis::{Coverage, Criteria, Metric, quantile};
use crate::dispatch::{Entry, Schedule};
use crate::trace::{Loss, Name, Row};
use crate::units::micros;

/// The share of the budget in which one run's requests arrive.
pub const ARRIVALS: f64 = 0.055;
/// The share of the budget that a run has for its last tokens, after its last request has arrived.
pub const LAST_TOKENS: f64 = 0.025;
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

pub struct Excerpt {
    /// The schedule of one run. Its trace has only the rows that the run, the cache warming and the
    /// saturating requests need.
    pub whole_replies: Schedule,
    /// `whole_replies`, with the longest replies cut.
    pub latency: Schedule,
    /// For each request's id, the most output that it is asked for.
    caps: HashMap<u64, (u32, Loss)>,
    is_part: bool,
    pub cache_warming: Vec<Entry>,
    pub saturating: Vec<Entry>,
    pub coverage: Coverage,
}

impl Excerpt {
    pub fn of(trace: &Schedule, budget: Duration, most_open: u32, criteria: &Criteria) -> Self {
        let Selection {
            schedule,
            cache_warming,
            saturating,
            mut coverage,
        } = selection::select(trace, micros(budget.mul_f64(ARRIVALS)), most_open);
        coverage.budget_s = budget.as_secs_f64();
        let needs_whole_replies = criteria
            .slos
            .iter()
            .any(|slo| matches!(slo.metric(), Some(Metric::E2e | Metric::Task)));
        let mut excerpt = Self {
            caps: if needs_whole_replies {
                HashMap::new()
            } else {
                caps(&schedule, budget)
            },
            is_part: coverage.requests < coverage.trace_requests,
            latency: schedule.clone(),
            whole_replies: schedule,
            cache_warming,
            saturating,
            coverage,
        };
        excerpt.latency = excerpt.cut(&excerpt.whole_replies);
        let output = |schedule: &Schedule| {
            schedule
                .planned()
                .map(|(_, demand)| f64::from(demand.output))
                .sum::<f64>()
                .max(1.0)
        };
        excerpt.coverage.output_cut =
            1.0 - output(&excerpt.latency) / output(&excerpt.whole_replies);
        excerpt
    }

    /// Applies the caps to `whole_replies`, which may have been fitted to a context since the
    /// excerpt was made.
    pub fn cut(&self, whole_replies: &Schedule) -> Schedule {
        let mut schedule = whole_replies.clone();
        schedule.change_demands(|row, mut demand| {
            demand.losses.add_if(self.is_part, Loss::Excerpt);
            if let Some(&(tokens, loss)) = self
                .caps
                .get(&row.id)
                .filter(|(tokens, _)| *tokens < demand.output)
            {
                demand = demand.with_output_of_at_most(tokens);
                demand.losses.add(loss);
            }
            Ok(demand)
        });
        schedule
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
    let end_us = micros(budget.mul_f64(ARRIVALS + LAST_TOKENS));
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
