//! The gaps between requests that no recording dictates.

use rand::rngs::ChaCha8Rng;
use rand_distr::{Distribution, Gamma};

use crate::keyword::keywords;

const DEFAULT_BURSTINESS: f64 = 2.0;

keywords! {
    Process, "kind of arrivals" {
        Constant = "constant",
        Poisson = "poisson",
        Bursty = "bursty",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Arrivals {
    /// The gaps' standard deviation over their mean: 0 is constant, 1 is Poisson, more is bursty.
    pub burstiness: f64,
    /// The rate at the end of a ramp. The rate changes evenly with time.
    pub ramp_to: Option<f64>,
}

impl Arrivals {
    pub const POISSON: Self = Self {
        burstiness: 1.0,
        ramp_to: None,
    };

    /// These arrivals, overridden by whatever the user chose.
    pub fn with(
        self,
        process: Option<Process>,
        burstiness: Option<f64>,
        ramp_to: Option<f64>,
    ) -> Result<Self, &'static str> {
        let burstiness = match (process, burstiness) {
            (None | Some(Process::Bursty), Some(given)) if (0.01..=20.0).contains(&given) => given,
            (None | Some(Process::Bursty), Some(_)) => {
                return Err("burstiness goes from 0.01 to 20");
            }
            (Some(_), Some(_)) => {
                return Err("burstiness goes with bursty arrivals. Leave one of them out");
            }
            (Some(Process::Constant), None) => 0.0,
            (Some(Process::Poisson), None) => 1.0,
            (Some(Process::Bursty), None) => DEFAULT_BURSTINESS,
            (None, None) => self.burstiness,
        };
        Ok(Self {
            burstiness,
            ramp_to: ramp_to.or(self.ramp_to),
        })
    }

    pub fn mean_rate(self, rate: f64) -> f64 {
        rate.midpoint(self.ramp_to.unwrap_or(rate))
    }

    /// The seconds that `requests` requests take up, when the share `done` of all has arrived.
    pub fn gap(self, rate: f64, requests: f64, done: f64, rng: &mut ChaCha8Rng) -> f64 {
        let now = self.ramp_to.map_or(rate, |end| {
            (rate * rate + (end * end - rate * rate) * done).sqrt()
        });
        let shape = self.burstiness.powi(-2);
        match Gamma::new(shape, requests / now / shape) {
            Ok(gaps) if self.burstiness > 0.0 => gaps.sample(rng),
            _ => requests / now,
        }
    }
}
