//! What the highest passing level costs, and how many replicas the peak of the traffic needs.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::step::Step;
use crate::analysis::policy::SAME_WORK;
use crate::analysis::summary::profile::heaviest_window;
use crate::spill::SpillVec;
use crate::trace::{Row, Table};
use crate::units::micros;

const ASSUMPTION: &str = "capacity grows in proportion to replicas: traffic is spread evenly, and each replica keeps the cache hits that it had here";

#[derive(Clone, Copy, Debug, Default)]
pub struct Fleet {
    /// Of one replica, which is the server under test.
    pub hourly_cost: Option<f64>,
    pub gpus_per_replica: f64,
    pub headroom: f64,
    pub spares: u32,
    /// Requests a second that the fleet must serve.
    pub peak_rate: Option<f64>,
    /// The trace joins samples of different shares, so its peak is unknown.
    pub mixed_samples: bool,
    /// The prompt and output tokens of a mean request of the whole traffic.
    pub mean_tokens: [f64; 2],
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    pub hourly_cost: Option<f64>,
    /// Per 1,000 successful requests.
    pub cost_per_1000: Option<f64>,
    /// Prompt and output tokens together, and output tokens alone. Each bears the whole cost.
    pub cost_per_million_tokens: Option<f64>,
    pub cost_per_million_output_tokens: Option<f64>,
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
    pub mean_tokens: [f64; 2],
}

/// Requests, prompt tokens and output tokens.
const MEASURES: [usize; 3] = [1, 2, 3];

impl Traffic {
    pub fn of(trace: &Table) -> Self {
        let mut served = 0u32;
        let mut sums = [0.0; 2];
        let request = |row: Row| {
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
            sample: (!trace.manifest.mixed_samples).then_some(sample),
            mean_tokens: sums.map(|sum| sum / f64::from(served.max(1))),
        }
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

    pub fn cost(&self, best: Option<&Step>) -> Cost {
        let rates = |step: &Step| {
            [step.requests_per_second, step.input_tokens_per_second, step.output_tokens_per_second]
        };
        self.cost_of_serving(best.map(rates).unwrap_or_default())
    }

    /// Takes what one replica serves in a second.
    pub fn cost_of_serving(&self, [requests, input_tokens, output_tokens]: [f64; 3]) -> Cost {
        let per = |units: f64, a_second: f64| {
            self.hourly_cost.filter(|_| a_second > 0.0).map(|cost| cost / (a_second * 3600.0) * units)
        };
        Cost {
            hourly_cost: self.hourly_cost,
            cost_per_1000: per(1e3, requests),
            cost_per_million_tokens: per(1e6, input_tokens + output_tokens),
            cost_per_million_output_tokens: per(1e6, output_tokens),
        }
    }

    pub fn sizing(&self, best: &Step) -> Option<Sizing> {
        let lighter = Some(self.work_share(best)).filter(|share| *share < SAME_WORK).unwrap_or(1.0);
        let peak_rate = self.peak_rate?;
        let replica_rate =
            Some(best.peak_rate.unwrap_or(best.requests_per_second * lighter)).filter(|rate| *rate > 0.0)?;
        // A rounding error must not add a replica to a share that divides the whole.
        let needed = (peak_rate * (1.0 + self.headroom) / replica_rate - 1e-6).ceil().max(1.0);
        let replicas = needed + f64::from(self.spares);
        Some(Sizing {
            peak_rate,
            replica_rate,
            peak_to_peak: best.peak_rate.is_some(),
            headroom: self.headroom,
            spares: self.spares,
            replicas: replicas as u64,
            gpus: replicas * self.gpus_per_replica,
            hourly_cost: self.hourly_cost.map(|cost| cost * replicas),
            assumption: ASSUMPTION.into(),
        })
    }
}
