//! Finds what makes a measurement, or a comparison, doubtful.

pub mod delivery;
pub mod hang;
pub mod overload;
pub mod server_gone;
pub mod shards;
pub mod slo_limits;
pub mod trust;
