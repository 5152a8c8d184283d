//! The scheduler of a batching server. It knows no clock and no socket.

pub mod autoscaler;
pub mod blocks;
pub mod cache;
pub mod costs;
pub mod engine;
pub mod fleet;
pub mod metrics;
pub mod router;
pub mod virtual_time;
