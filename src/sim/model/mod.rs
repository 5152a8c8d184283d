//! The scheduler of a batching server. It knows no clock and no socket.

pub mod cache;
pub mod engine;
pub mod metrics;
#[cfg(test)]
pub mod virtual_time;
