//! How many replicas the peak of the traffic needs, and what that fleet costs for the traffic's work.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::step::Step;
use crate::analysis::policy::SAME_WORK;
use crate::analysis::summary::profile::{heaviest_window, most_within};
use crate::spill::SpillVec;
use crate::trace::{Loss, Row, Table};
use crate::units::{micros, share};

const ASSUMPTION: &str =
    "every replica is like the one that was measured, and the router spreads the traffic evenly";

#[derive(Clone, Copy, Debug)]
pub struct Fleet {
    /// Of one replica, which is the server under test.
    pub hourly_cost: Option<f64>,
    pub gpus_per_replica: f64,
    pub headroom: f64,
    pub spares: u32,
    /// Requests a second that the fleet must serve.
    pub peak_rate: Option<f64>,
    /// The mean rate of the requests that are served, as a share of the peak rate.
    pub mean_over_peak: f64,
    /// The peak without the requests that were refused in the trace, as a share of the peak with them.
    pub served_over_peak: f64,
    /// The trace joins samples of different shares, so its peak is unknown.
    pub mixed_samples: bool,
    /// The prompt and output tokens of a mean request of the whole traffic.
    pub mean_tokens: [f64; 2],
}

impl Default for Fleet {
    /// Traffic that is always at its peak.
    fn default() -> Self {
        Self {
            hourly_cost: None,
            gpus_per_replica: 1.0,
            headroom: 0.0,
            spares: 0,
            peak_rate: None,
            mean_over_peak: 1.0,
            served_over_peak: 1.0,
            mixed_samples: false,
            mean_tokens: [0.0; 2],
        }
    }
}

/// The fleet's bill over the traffic's work. Where no fleet is sized, it is that of one replica at its limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    /// Of one replica.
    pub hourly_cost: Option<f64>,
    /// Per 1,000 successful requests.
    pub cost_per_1000: Option<f64>,
    /// Prompt and output tokens together, and output tokens alone. Each bears the whole cost.
    pub cost_per_million_tokens: Option<f64>,
    pub cost_per_million_output_tokens: Option<f64>,
    /// On a replica that is always at its limit.
    #[serde(default)]
    pub cost_per_1000_at_full_load: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sizing {
    pub peak_rate: f64,
    /// The peak rate that one replica bore.
    pub replica_rate: f64,
    /// It is that of the passing step's own busiest stretch, and not its mean. False in an older sweep.
    #[serde(default)]
    pub peak_to_peak: bool,
    pub headroom: f64,
    pub spares: u32,
    /// The spares included.
    pub replicas: u64,
    /// The fleet that would do if the requests that were refused in the trace were only retries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas_without_refused: Option<u64>,
    pub gpus: f64,
    pub hourly_cost: Option<f64>,
    pub assumption: String,
}

/// When a trace's requests come, and how large they are.
pub struct Traffic {
    /// For each, its arrival and then its amount in each of `MEASURES`.
    requests: SpillVec<[i64; 4]>,
    /// The share of all traffic that the trace is; `None` if it joins different shares.
    sample: Option<f64>,
    /// The prompt and output tokens of a mean request.
    mean_tokens: [f64; 2],
    /// How many of the requests ask for any work.
    served: u32,
    /// The arrivals of those that were not refused in the trace.
    unrefused: SpillVec<i64>,
}

/// A window that is longer than any trace.
const WHOLE_TRACE: Duration = Duration::from_secs(10_000 * 366 * 86_400);
/// Requests, prompt tokens and output tokens.
const MEASURES: [usize; 3] = [1, 2, 3];

impl Traffic {
    pub fn of(trace: &Table) -> Self {
        let mut served = 0u32;
        let mut sums = [0.0; 2];
        let mut unrefused = SpillVec::default();
        let request = |row: Row| {
            if !row.losses.has(Loss::Refused) {
                unrefused.push(row.arrival.0);
            }
            let [input, output] = [row.asked_input(), row.asked_output()].map(|tokens| tokens.unwrap_or(0));
            if !row.failed() && row.asked_input().is_some() {
                served += 1;
                sums[0] += f64::from(input);
                sums[1] += f64::from(output);
            }
            [row.arrival.0, 1, input.into(), output.into()]
        };
        let requests = trace.rows.iter().map(request).collect();
        let sample = trace.manifest.sample.filter(|share| *share > 0.0).unwrap_or(1.0);
        Self {
            requests,
            served,
            unrefused,
            sample: (!trace.manifest.mixed_samples).then_some(sample),
            mean_tokens: sums.map(|sum| sum / f64::from(served.max(1))),
        }
    }

    /// Fills in what the traffic tells. `scale` multiplies its rate, unless `fleet` has a peak rate already.
    pub fn describe(&self, fleet: Fleet, window: Duration, scale: f64) -> Fleet {
        let all = 0..self.requests.len();
        let peak = self.busiest_rate(all.clone(), window, MEASURES[0]);
        let mean = self
            .busiest_rate(all.clone(), WHOLE_TRACE, MEASURES[0])
            .map(|rate| rate * share(self.served as usize, all.len()));
        Fleet {
            peak_rate: fleet.peak_rate.or(self.peak_rate(window).map(|rate| rate * scale)),
            mean_over_peak: mean.zip(peak).map_or(1.0, |(mean, peak)| (mean / peak).min(1.0)),
            served_over_peak: share(
                most_within(self.unrefused.iter(), micros(window)),
                most_within(self.requests.iter().map(|request| request[0]), micros(window)),
            ),
            mixed_samples: self.sample.is_none(),
            ..self.with_sizes(fleet)
        }
    }

    /// For requests that are made up, and so have no rate of their own.
    pub fn with_sizes(&self, fleet: Fleet) -> Fleet {
        Fleet { mean_tokens: self.mean_tokens, ..fleet }
    }

    /// The rate of the busiest `window`, of all traffic if the trace is only a sample.
    pub fn peak_rate(&self, window: Duration) -> Option<f64> {
        Some(self.busiest_rate(0..self.requests.len(), window, MEASURES[0])? / self.sample?)
    }

    /// The most work a second that arrived within one window, or within the stretch if that is shorter.
    fn busiest_rate(&self, stretch: Range<usize>, window: Duration, measure: usize) -> Option<f64> {
        let amounts =
            self.requests.range(stretch.clone()).map(|request| (request[0], request[measure] as u64));
        let length_us =
            Some(amounts.clone().next_back()?.0 - amounts.clone().next()?.0).filter(|us| *us > 0)?;
        let most = heaviest_window(amounts, micros(window)) as f64;
        if length_us >= micros(window) {
            return Some(most / window.as_secs_f64());
        }
        let gaps_per_request = (stretch.len() - 1) as f64 / stretch.len() as f64;
        Some(most * gaps_per_request * 1e6 / length_us as f64)
    }

    /// The part of the trace's peak rate that a replica has borne if it passes a stretch of the trace. The
    /// stretch may lack the burst of requests, of prompt tokens or of output, and the one that it lacks most counts.
    pub fn peak_of_stretch(&self, stretch: Range<usize>, window: Duration) -> Option<f64> {
        let of_whole = |measure| self.busiest_rate(0..self.requests.len(), window, measure);
        let mut least_share = f64::INFINITY;
        for measure in MEASURES {
            let whole = of_whole(measure)?;
            if whole > 0.0 {
                least_share = least_share.min(self.busiest_rate(stretch.clone(), window, measure)? / whole);
            }
        }
        Some(of_whole(MEASURES[0])? * least_share)
    }
}

impl Fleet {
    /// The size of a step's requests over the whole traffic's, in prompt or in output, whichever is less.
    /// A limit, a clamp or a fraction of the load may have left the heavy ones out.
    pub fn work_share(&self, step: &Step) -> f64 {
        let served = [step.input_tokens_per_second, step.output_tokens_per_second];
        let sizes = served.into_iter().zip(self.mean_tokens).filter(|(_, whole)| *whole > 0.0);
        sizes.map(|(tokens, whole)| tokens / step.requests_per_second / whole).fold(1.0, f64::min)
    }

    /// `full_load` has the requests, prompt tokens and output tokens that one replica serves in a second at its limit.
    pub fn cost(&self, sizing: Option<&Sizing>, full_load: [f64; 3]) -> Cost {
        let [input, output] = self.mean_tokens;
        let (bill, [requests, input_tokens, output_tokens]) = match sizing {
            Some(sizing) => (
                sizing.hourly_cost,
                [1.0, input, output].map(|each| each * sizing.peak_rate * self.mean_over_peak),
            ),
            None => (self.hourly_cost, full_load),
        };
        let per = |bill: Option<f64>, units: f64, a_second: f64| {
            bill.filter(|_| a_second > 0.0).map(|bill| bill / (a_second * 3600.0) * units)
        };
        Cost {
            hourly_cost: self.hourly_cost,
            cost_per_1000: per(bill, 1e3, requests),
            cost_per_million_tokens: per(bill, 1e6, input_tokens + output_tokens),
            cost_per_million_output_tokens: per(bill, 1e6, output_tokens),
            cost_per_1000_at_full_load: per(self.hourly_cost, 1e3, full_load[0]),
        }
    }

    /// The fleet for the peak, if one replica bears `replica_rate`.
    pub fn sizing(&self, replica_rate: f64, peak_to_peak: bool) -> Option<Sizing> {
        let peak_rate = self.peak_rate.filter(|_| replica_rate > 0.0)?;
        // A rounding error must not add a replica to a share that divides the whole.
        let for_rate = |rate: f64| {
            (rate * (1.0 + self.headroom) / replica_rate - 1e-6).ceil().max(1.0) + f64::from(self.spares)
        };
        let replicas = for_rate(peak_rate);
        let without_refused =
            Some(for_rate(peak_rate * self.served_over_peak)).filter(|fewer| *fewer < replicas);
        Some(Sizing {
            peak_rate,
            replica_rate,
            peak_to_peak,
            headroom: self.headroom,
            spares: self.spares,
            replicas: replicas as u64,
            replicas_without_refused: without_refused.map(|fewer| fewer as u64),
            gpus: replicas * self.gpus_per_replica,
            hourly_cost: self.hourly_cost.map(|cost| cost * replicas),
            assumption: ASSUMPTION.into(),
        })
    }

    pub fn sizing_at(&self, best: &Step) -> Option<Sizing> {
        let lighter = Some(self.work_share(best)).filter(|share| *share < SAME_WORK).unwrap_or(1.0);
        self.sizing(best.peak_rate.unwrap_or(best.requests_per_second * lighter), best.peak_rate.is_some())
    }
}
