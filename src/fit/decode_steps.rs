//! The steps that only decoded, as the gaps between a run's chunks show them. They tell decoding
//! from prefill. They also show what small batches cost at the end of a closed loop, where a mixture
//! of experts reads far fewer weights.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::sim::model::costs::{Batch, Costs};
use crate::trace::Row;

#[derive(Clone, Copy)]
pub struct DecodeStep {
    /// The requests on all engines behind the address.
    requests: u32,
    mean_context_tokens: f64,
    gap_us: u32,
}

/// The sums over some open requests.
#[derive(Clone, Copy, Default)]
struct OpenRequests {
    /// The requests whose work is prefill or is not known.
    not_decoding: i32,
    decoding: i32,
    /// The context of those that decode is this, plus `tokens_per_us` times the time.
    tokens_at_zero: f64,
    tokens_per_us: f64,
}

impl OpenRequests {
    fn add(&mut self, change: Self, sign: i32) {
        self.not_decoding += sign * change.not_decoding;
        self.decoding += sign * change.decoding;
        self.tokens_at_zero += f64::from(sign) * change.tokens_at_zero;
        self.tokens_per_us += f64::from(sign) * change.tokens_per_us;
    }
}

/// When requests were open, and the gaps between chunks. A gap that overlaps another reply's is left
/// out, so that each step counts once. Times count from `zero_us`.
#[derive(Default)]
struct Timeline {
    zero_us: Option<i64>,
    changes: Vec<(i64, OpenRequests, i32)>,
    /// The end of each gap, and its length.
    gaps: Vec<(i64, u32)>,
}

impl Timeline {
    fn add_span(&mut self, span_us: Range<i64>, open: OpenRequests) {
        self.changes
            .extend([(span_us.start, open, 1), (span_us.end, open, -1)]);
    }

    fn add(&mut self, row: &Row) {
        let served = &row.served;
        let arrival_us = row.arrival.0 - *self.zero_us.get_or_insert(row.arrival.0);
        let end_us = arrival_us + served.e2e_us.unwrap_or(0);
        let ttft_us = served.ttft_us.filter(|_| row.served_sequences() == 1);
        let first_us = ttft_us.map_or(end_us, |us| arrival_us + us).min(end_us);
        let other = OpenRequests {
            not_decoding: 1,
            ..OpenRequests::default()
        };
        self.add_span(arrival_us..first_us, other);
        if first_us == end_us {
            return;
        }
        let tokens_per_us =
            f64::from(served.output_tokens.unwrap_or(0)) / (end_us - first_us) as f64;
        let prompt_tokens = served.input_tokens.or(row.asked_input()).unwrap_or(0);
        let decoding = OpenRequests {
            not_decoding: 0,
            decoding: 1,
            tokens_at_zero: f64::from(prompt_tokens) - tokens_per_us * first_us as f64,
            tokens_per_us,
        };
        self.add_span(first_us..end_us, decoding);
        let mut now_us = first_us;
        for &gap_us in &served.gaps_us {
            let middle_us = now_us + i64::from(gap_us / 2);
            now_us += i64::from(gap_us);
            if self
                .gaps
                .last()
                .is_none_or(|(end_us, _)| middle_us >= *end_us)
            {
                self.gaps.push((now_us, gap_us));
            }
        }
    }
}

/// One usual step for each doubling of the batch's requests and of its tokens. `rows` must have every
/// request that was open `during_us`, in the order of their arrival.
pub fn of_rows(rows: impl Iterator<Item = Row>, during_us: Range<i64>) -> Vec<DecodeStep> {
    let mut timeline = Timeline::default();
    rows.for_each(|row| timeline.add(&row));
    timeline.changes.sort_by_key(|(at_us, ..)| *at_us);
    let mut changes = timeline.changes.into_iter().peekable();
    let mut open = OpenRequests::default();
    let mut by_size: BTreeMap<[u32; 2], Vec<DecodeStep>> = BTreeMap::new();
    for (end_us, gap_us) in timeline.gaps {
        let middle_us = end_us - i64::from(gap_us / 2);
        while let Some((_, change, sign)) = changes.next_if(|(at_us, ..)| *at_us <= middle_us) {
            open.add(change, sign);
        }
        let is_known = during_us.contains(&(timeline.zero_us.unwrap_or(0) + middle_us));
        if is_known && open.not_decoding == 0 && open.decoding > 0 {
            let tokens = open.tokens_at_zero + open.tokens_per_us * middle_us as f64;
            let doublings = [open.decoding.ilog2(), tokens.log2() as u32];
            let steps = by_size.entry(doublings).or_default();
            steps.push(DecodeStep {
                requests: open.decoding as u32,
                mean_context_tokens: tokens / f64::from(open.decoding),
                gap_us,
            });
        }
    }
    by_size.into_values().filter_map(usual_step).collect()
}

/// The median. It is `None` if chunks came in bursts, as they do from a buffer or under speculation.
fn usual_step(mut steps: Vec<DecodeStep>) -> Option<DecodeStep> {
    steps.sort_by_key(|step| step.gap_us);
    let mean_us = steps.iter().map(|step| f64::from(step.gap_us)).sum::<f64>() / steps.len() as f64;
    let is_steady = f64::from(steps[steps.len() / 4].gap_us) > mean_us / 2.0;
    is_steady.then_some(steps[steps.len() / 2])
}

/// The logarithm of each step's error, less the mean of those. A chunk may hold several steps, so
/// only the ratios between the gaps are sure.
pub fn errors(steps: &[DecodeStep], costs: &Costs, engines: u32) -> Vec<f64> {
    let error = |step: &DecodeStep| {
        let requests = step.requests.div_ceil(engines);
        let batch = Batch {
            requests,
            context_tokens: (step.mean_context_tokens * f64::from(requests)) as u64,
            ..Batch::default()
        };
        (costs.of_step_ms(&batch)[0] / f64::from(step.gap_us)).ln()
    };
    let mean = steps.iter().map(error).sum::<f64>() / steps.len() as f64;
    steps.iter().map(|step| error(step) - mean).collect()
}
