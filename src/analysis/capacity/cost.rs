//! How many replicas the peak of the traffic needs, and what that fleet costs for the traffic's
//! work.

use serde::{Deserialize, Serialize};

use super::step::Step;
use crate::analysis::policy::SAME_WORK;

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
    /// The peak without the requests that were refused in the trace, as a share of the peak with
    /// them.
    pub served_over_peak: f64,
    /// The trace joins samples of different shares, so its peak is unknown.
    pub mixed_samples: bool,
    /// The prompt and output tokens of a mean request of the whole traffic.
    pub mean_tokens: Tokens,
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
            mean_tokens: Tokens::default(),
        }
    }
}

/// The fleet's bill over the traffic's work. Where no fleet is sized, it is that of one replica at
/// its limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    /// Of one replica.
    pub hourly_cost: Option<f64>,
    /// Per 1,000 successful requests.
    pub cost_per_1000: Option<f64>,
    /// Per million prompt and output tokens. This and the cost per output token each divide the
    /// whole bill.
    pub cost_per_million_tokens: Option<f64>,
    pub cost_per_million_output_tokens: Option<f64>,
    /// On a replica that is always at its limit.
    #[serde(default)]
    pub cost_per_1000_at_full_load: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sizing {
    pub peak_rate: f64,
    /// The peak rate that one replica sustained.
    pub replica_rate: f64,
    /// Whether `replica_rate` is the rate of the passing step's busiest window, and not its mean.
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

/// The prompt and output tokens of a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tokens {
    pub input: f64,
    pub output: f64,
}

/// What is served in a second.
#[derive(Clone, Copy)]
pub struct Throughput {
    pub requests: f64,
    pub input_tokens: f64,
    pub output_tokens: f64,
}

impl Fleet {
    /// The throughput of so many mean requests a second.
    pub fn throughput_at(&self, rate: f64) -> Throughput {
        Throughput {
            requests: rate,
            input_tokens: self.mean_tokens.input * rate,
            output_tokens: self.mean_tokens.output * rate,
        }
    }
    /// The size of a step's requests over the whole traffic's, in prompt or in output, whichever is
    /// less. A limit, a clamp or a fraction of the load may have left the heavy ones out.
    pub fn work_share(&self, step: &Step) -> f64 {
        let served = [step.input_tokens_per_second, step.output_tokens_per_second];
        let sizes = served
            .into_iter()
            .zip([self.mean_tokens.input, self.mean_tokens.output])
            .filter(|(_, whole)| *whole > 0.0);
        sizes
            .map(|(tokens, whole)| tokens / step.requests_per_second / whole)
            .fold(1.0, f64::min)
    }

    /// `full_load` is what one replica serves at its limit.
    pub fn cost(&self, sizing: Option<&Sizing>, full_load: Throughput) -> Cost {
        let (bill, served) = match sizing {
            Some(sizing) => (
                sizing.hourly_cost,
                self.throughput_at(sizing.peak_rate * self.mean_over_peak),
            ),
            None => (self.hourly_cost, full_load),
        };
        let per = |bill: Option<f64>, units: f64, a_second: f64| {
            if a_second > 0.0 {
                Some(bill? / (a_second * 3600.0) * units)
            } else {
                None
            }
        };
        Cost {
            hourly_cost: self.hourly_cost,
            cost_per_1000: per(bill, 1e3, served.requests),
            cost_per_million_tokens: per(bill, 1e6, served.input_tokens + served.output_tokens),
            cost_per_million_output_tokens: per(bill, 1e6, served.output_tokens),
            cost_per_1000_at_full_load: per(self.hourly_cost, 1e3, full_load.requests),
        }
    }

    /// The fleet for the peak, if one replica sustains `replica_rate`.
    pub fn sizing(&self, replica_rate: f64, peak_to_peak: bool) -> Option<Sizing> {
        if replica_rate <= 0.0 || replica_rate.is_nan() {
            return None;
        }
        let peak_rate = self.peak_rate?;
        // A rounding error must not add a replica to a share that divides the whole.
        let for_rate = |rate: f64| {
            (rate * (1.0 + self.headroom) / replica_rate - 1e-6)
                .ceil()
                .max(1.0)
                + f64::from(self.spares)
        };
        let replicas = for_rate(peak_rate);
        let without_refused = for_rate(peak_rate * self.served_over_peak);
        Some(Sizing {
            peak_rate,
            replica_rate,
            peak_to_peak,
            headroom: self.headroom,
            spares: self.spares,
            replicas: replicas as u64,
            replicas_without_refused: (without_refused < replicas)
                .then_some(without_refused as u64),
            gpus: replicas * self.gpus_per_replica,
            hourly_cost: self.hourly_cost.map(|cost| cost * replicas),
            assumption: ASSUMPTION.into(),
        })
    }

    pub fn sizing_at(&self, best: &Step) -> Option<Sizing> {
        let work_share = self.work_share(best);
        let lighter = if work_share < SAME_WORK {
            work_share
        } else {
            1.0
        };
        self.sizing(
            best.peak_rate.unwrap_or(best.requests_per_second * lighter),
            best.peak_rate.is_some(),
        )
    }
}
