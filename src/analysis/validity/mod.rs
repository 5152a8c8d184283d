//! Finds the caveats of a measurement or of a comparison.

pub mod delivery;
pub mod hang;
pub mod overload;
pub mod server_gone;
pub mod shards;
pub mod slo_limits;
pub mod trust;
