//! Finds what makes a measurement, or a comparison, doubtful.

pub mod delivery;
pub mod overload;
pub mod server_gone;
pub mod shards;
pub mod trust;
pub mod versions;
