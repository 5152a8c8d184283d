//! The check before an upgrade. One loop makes pairs of runs for as long as a policy asks for them.

pub mod budget;
pub mod excerpt;
mod measure;
pub mod policy;
mod rare_requests;
mod runs;
pub mod selection;
pub mod servers;
pub mod slice;
pub mod stored_baselines;
mod windows;
pub mod workloads;

pub use measure::{Check, Order};
