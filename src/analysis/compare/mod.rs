//! Compares runs request by request.

pub mod cells;
pub mod comparability;
pub mod diff;
pub mod error_rate;
pub mod explain;
pub mod pairing;
pub mod quality;
pub mod repeats;
pub mod stalls;
