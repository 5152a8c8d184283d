//! When a trace's requests come and how large they are, as far as the size of a fleet depends on
//! it.

use std::ops::Range;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::cost::{Fleet, Tokens};
use crate::spill::SpillVec;
use crate::trace::{Loss, Table, window};
use crate::units::{micros, share};

/// A window that is longer than any trace.
const WHOLE_TRACE: Duration = Duration::from_secs(10_000 * 366 * 86_400);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arrival {
    time_us: i64,
    input_tokens: u32,
    output_tokens: u32,
}

/// What a rate counts.
#[derive(Clone, Copy)]
enum Measure {
    Requests,
    InputTokens,
    OutputTokens,
}

impl Measure {
    fn of(self, request: Arrival) -> f64 {
        match self {
            Self::Requests => 1.0,
            Self::InputTokens => request.input_tokens.into(),
            Self::OutputTokens => request.output_tokens.into(),
        }
    }
}

#[derive(Default)]
pub struct Traffic {
    requests: SpillVec<Arrival>,
    /// The share of all traffic that the trace is. It is `None` if the trace joins different
    /// shares.
    sample: Option<f64>,
    mean_tokens: Tokens,
    /// How many of the requests ask for any work.
    served: usize,
    /// The arrivals of the requests that were not refused in the trace.
    unrefused_us: SpillVec<i64>,
}

impl Traffic {
    pub fn of(trace: &Table) -> Self {
        let mut traffic = Self::default();
        let mut total = Tokens::default();
        for row in trace.rows.iter() {
            if !row.losses.has(Loss::Refused) {
                traffic.unrefused_us.push(row.arrival.0);
            }
            let input_tokens = row.asked_input().unwrap_or(0);
            let output_tokens = row.asked_output().unwrap_or(0);
            if !row.failed() && row.asked_input().is_some() {
                traffic.served += 1;
                total.input += f64::from(input_tokens);
                total.output += f64::from(output_tokens);
            }
            traffic.requests.push(Arrival {
                time_us: row.arrival.0,
                input_tokens,
                output_tokens,
            });
        }
        let served = traffic.served.max(1) as f64;
        traffic.mean_tokens = Tokens {
            input: total.input / served,
            output: total.output / served,
        };
        if !trace.manifest.mixed_samples {
            traffic.sample = Some(
                trace
                    .manifest
                    .sample
                    .filter(|share| *share > 0.0)
                    .unwrap_or(1.0),
            );
        }
        traffic
    }

    /// Fills in what the traffic tells. `scale` multiplies its rate, unless `fleet` has a peak rate
    /// already.
    pub fn describe(&self, fleet: Fleet, window: Duration, scale: f64) -> Fleet {
        let all = 0..self.requests.len();
        let peak = self.busiest_rate(all.clone(), window, Measure::Requests);
        let mean = self
            .busiest_rate(all.clone(), WHOLE_TRACE, Measure::Requests)
            .map(|rate| rate * share(self.served, all.len()));
        let arrivals_us = self.requests.iter().map(|request| request.time_us);
        Fleet {
            peak_rate: fleet
                .peak_rate
                .or(self.peak_rate(window).map(|rate| rate * scale)),
            mean_over_peak: mean
                .zip(peak)
                .map_or(1.0, |(mean, peak)| (mean / peak).min(1.0)),
            served_over_peak: share(
                window::peak_requests(self.unrefused_us.iter(), micros(window)),
                window::peak_requests(arrivals_us, micros(window)),
            ),
            mixed_samples: self.sample.is_none(),
            ..self.with_sizes(fleet)
        }
    }

    /// For requests that are made up, and so have no rate.
    pub fn with_sizes(&self, fleet: Fleet) -> Fleet {
        Fleet {
            mean_tokens: self.mean_tokens,
            ..fleet
        }
    }

    /// The rate of the busiest `window`, of all traffic if the trace is only a sample.
    pub fn peak_rate(&self, window: Duration) -> Option<f64> {
        Some(self.busiest_rate(0..self.requests.len(), window, Measure::Requests)? / self.sample?)
    }

    /// The highest rate of some rows within one window, or over all of them if they span less than
    /// a window.
    fn busiest_rate(&self, rows: Range<usize>, window: Duration, measure: Measure) -> Option<f64> {
        let requests = self
            .requests
            .range(rows.clone())
            .map(|request| (request.time_us, measure.of(request)));
        let (first_us, _) = requests.clone().next()?;
        let (last_us, _) = requests.clone().next_back()?;
        let length_us = last_us - first_us;
        if length_us <= 0 {
            return None;
        }
        let amount = window::busiest(requests, micros(window)).weight;
        if length_us >= micros(window) {
            return Some(amount / window.as_secs_f64());
        }
        let gaps_per_request = (rows.len() - 1) as f64 / rows.len() as f64;
        Some(amount * gaps_per_request * 1e6 / length_us as f64)
    }

    /// The request rate that a replica has sustained if it passes these rows of the trace.
    ///
    /// The rows may lack the trace's peak in requests, in prompt tokens or in output tokens. If
    /// they reach 100%, 60% and 90% of those three peaks, they count as 60% of the peak rate.
    pub fn peak_of_stretch(&self, rows: Range<usize>, window: Duration) -> Option<f64> {
        let peak_of_trace = |measure| self.busiest_rate(0..self.requests.len(), window, measure);
        let mut least_share = f64::INFINITY;
        for measure in [
            Measure::Requests,
            Measure::InputTokens,
            Measure::OutputTokens,
        ] {
            let peak = peak_of_trace(measure)?;
            if peak > 0.0 {
                least_share =
                    least_share.min(self.busiest_rate(rows.clone(), window, measure)? / peak);
            }
        }
        Some(peak_of_trace(Measure::Requests)? * least_share)
    }
}
