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
    /// With these, a price can be given later.
    #[serde(default)]
    pub replica_hours: Option<ReplicaHours>,
}

/// The costs at a price of 1.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ReplicaHours {
    pub per_1000: Option<f64>,
    pub per_million_tokens: Option<f64>,
    pub per_million_output_tokens: Option<f64>,
    pub per_1000_at_full_load: Option<f64>,
}

impl Cost {
    pub fn new(hourly_cost: Option<f64>, hours: ReplicaHours) -> Self {
        let priced = |hours: Option<f64>| Some(hours? * hourly_cost?);
        Self {
            hourly_cost,
            cost_per_1000: priced(hours.per_1000),
            cost_per_million_tokens: priced(hours.per_million_tokens),
            cost_per_million_output_tokens: priced(hours.per_million_output_tokens),
            cost_per_1000_at_full_load: priced(hours.per_1000_at_full_load),
            replica_hours: Some(hours),
        }
    }

    /// `full_load` is the requests a second of one replica. A result of release 0.1.0 has no
    /// `replica_hours`, so they follow from its costs or from that.
    pub fn at_price(&self, hourly_cost: f64, full_load: Option<f64>) -> Self {
        let hours = |cost: Option<f64>| Some(cost? / self.hourly_cost?);
        let of_costs = ReplicaHours {
            per_1000: hours(self.cost_per_1000),
            per_million_tokens: hours(self.cost_per_million_tokens),
            per_million_output_tokens: hours(self.cost_per_million_output_tokens),
            per_1000_at_full_load: full_load.and_then(|rate| replica_hours(1.0, 1e3, rate)),
        };
        Self::new(Some(hourly_cost), self.replica_hours.unwrap_or(of_costs))
    }
}

/// The hours that some replicas together take for `units` of work.
fn replica_hours(replicas: f64, units: f64, units_a_second: f64) -> Option<f64> {
    (units_a_second > 0.0).then(|| replicas / (units_a_second * 3600.0) * units)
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

/// An API's prices for a million tokens.
#[derive(Clone, Copy, Debug)]
pub struct ApiPrice {
    pub input: f64,
    pub output: f64,
    pub cached_input: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Bill {
    pub monthly_cost: Option<f64>,
    /// Of the trace's mean traffic, at the API's prices.
    pub api_monthly_cost: Option<f64>,
    /// The multiple of that traffic from which the API costs more than this fleet.
    pub break_even_load: Option<f64>,
}

impl Bill {
    pub const HOURS_A_MONTH: f64 = 730.0;

    pub fn of(fleet: &Fleet, sizing: &Sizing, api: Option<ApiPrice>, cached_share: f64) -> Self {
        let served = fleet.throughput_at(sizing.peak_rate * fleet.mean_over_peak);
        let api_monthly_cost = api.map(|price| {
            let input = price.input * (1.0 - cached_share) + price.cached_input * cached_share;
            let a_second =
                (served.input_tokens * input + served.output_tokens * price.output) / 1e6;
            a_second * 3600.0 * Self::HOURS_A_MONTH
        });
        let monthly_cost = sizing.hourly_cost.map(|cost| cost * Self::HOURS_A_MONTH);
        let both = monthly_cost.zip(api_monthly_cost.filter(|cost| *cost > 0.0));
        Self {
            monthly_cost,
            api_monthly_cost,
            break_even_load: both.map(|(own, api)| own / api),
        }
    }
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
        let (replicas, served) = match sizing {
            Some(sizing) => (
                sizing.replicas as f64,
                self.throughput_at(sizing.peak_rate * self.mean_over_peak),
            ),
            None => (1.0, full_load),
        };
        let hours = ReplicaHours {
            per_1000: replica_hours(replicas, 1e3, served.requests),
            per_million_tokens: replica_hours(
                replicas,
                1e6,
                served.input_tokens + served.output_tokens,
            ),
            per_million_output_tokens: replica_hours(replicas, 1e6, served.output_tokens),
            per_1000_at_full_load: replica_hours(1.0, 1e3, full_load.requests),
        };
        Cost::new(self.hourly_cost, hours)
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
