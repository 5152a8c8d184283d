//! The pools of a planned fleet, and what else a plan has found out about them.

use serde::Serialize;

use crate::analysis::slo::SloResult;
use crate::keyword::keywords;
use crate::trace::Name;

keywords! {
    Role, "role" {
        Prefill = "prefill",
        Decode = "decode",
        Both = "both",
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Pool {
    /// Null if the trace names none.
    pub model: Option<Name>,
    pub role: Role,
    /// The spares included.
    pub replicas: u32,
    pub spares: u32,
    pub router: String,
    pub gpus: f64,
    /// Of all its replicas.
    pub hourly_cost: Option<f64>,
}

/// The simulations of one model's pools beyond their size.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Outlook {
    pub model: Option<Name>,
    /// The SLOs of the two minutes after each pool has lost a replica at the peak. It is empty if a
    /// pool has only one.
    pub after_a_loss: Vec<SloResult>,
    /// For a split fleet, the pool that would do without splitting, if one would.
    pub unsplit: Option<Pool>,
    /// Where priorities are only assumed, the replicas that would be needed without them, spares
    /// included.
    pub replicas_without_priorities: Option<u32>,
    pub autoscaling: Option<Autoscaling>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Autoscaling {
    pub startup_s: f64,
    /// The open requests for each replica. Null if no threshold holds the SLOs, and then the mean
    /// and the cost are null too.
    pub threshold: Option<f64>,
    /// Whether the trace made it add a replica. Otherwise it has shown nothing, and has no threshold.
    pub was_tried: bool,
    pub least_replicas: u32,
    pub most_replicas: u32,
    pub mean_replicas: Option<f64>,
    pub monthly_cost: Option<f64>,
    pub fixed_monthly_cost: Option<f64>,
    /// The Prometheus query of the open requests.
    pub query: String,
}
