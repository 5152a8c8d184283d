//! The figures of one table.

pub mod audit;
pub mod class;
pub mod profile;
pub mod server_metrics;
pub mod table;
pub mod throughput;
