//! Compares runs request by request.

mod aligned;
pub mod cells;
pub mod claim;
pub mod comparability;
pub mod diff;
mod drift;
pub mod error_rate;
pub mod explain;
mod over_runs;
pub mod pairing;
pub mod quality;
pub mod repeats;
pub mod saturation;
pub mod settings;
mod slowdowns;
pub mod stalls;
