//! The flags that price a replica and size a fleet, for `sweep` and `plan`.

use crate::analysis::capacity::Fleet;
use crate::keyword::Keyword;
use crate::sim::model::router::Router;
use crate::units::{parse_positive, parse_ratio};

#[derive(clap::Args)]
#[command(next_help_heading = "Cost and fleet")]
pub struct PriceArgs {
    /// What the replica costs an hour, in any currency
    #[arg(long, value_name = "C", value_parser = parse_positive)]
    hourly_cost: Option<f64>,
    /// The GPUs that it has
    #[arg(long, value_name = "N", value_parser = parse_positive, default_value = "1")]
    gpus_per_replica: f64,
    /// Size the fleet for this much more than the peak
    #[arg(long, value_name = "SHARE", value_parser = parse_ratio, default_value = "20%")]
    headroom: f64,
    /// Replicas to add against a failure
    #[arg(long, value_name = "N", default_value_t = 1)]
    spares: u32,
    /// How the fleet's router spreads requests: round-robin, least-loaded or prefix. Only prefix
    /// keeps a conversation with its cache
    #[arg(long, value_parser = Router::parse, default_value = "round-robin")]
    pub router: Router,
}

impl PriceArgs {
    pub fn fleet(&self) -> Fleet {
        let Self {
            hourly_cost,
            gpus_per_replica,
            headroom,
            spares,
            ..
        } = *self;
        Fleet {
            hourly_cost,
            gpus_per_replica,
            headroom,
            spares,
            ..Fleet::default()
        }
    }
}
