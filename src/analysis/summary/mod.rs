//! The figures of one table.

pub mod audit;
pub mod class;
pub mod offered_load;
pub mod profile;
pub mod server_metrics;
pub mod table;
pub mod tasks;
pub mod throughput;
