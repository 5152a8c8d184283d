//! The check before an upgrade. One loop makes pairs of runs for as long as a policy asks for them.

pub mod budget;
pub mod excerpt;
mod measure;
pub mod policy;
mod runs;
pub mod selection;
pub mod servers;
pub mod stored_baselines;

pub use measure::Check;
