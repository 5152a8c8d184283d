//! Compares runs request by request.

mod aligned;
pub mod cells;
pub mod claim;
pub mod comparability;
pub mod diff;
mod drift;
pub mod error_rate;
pub mod explain;
mod mirrors;
pub mod pair_table;
pub mod pairing;
mod parts;
pub mod pattern;
pub mod quality;
pub mod repeats;
pub mod saturation;
pub mod settings;
mod slowdowns;
mod speed;
pub mod split;
pub mod stalls;
