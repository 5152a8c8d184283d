//! Runs the real binary on loopback, against the simulated server and against mocks that can stall,
//! truncate and reset.

mod agent_links;
mod agent_replay;
mod bad_days;
mod bad_input;
mod durability;
mod fake;
mod formats;
mod gate;
mod log_formats;
mod logs;
mod mock;
mod operation;
mod planning;
mod preflight;
mod privacy;
mod proxy;
mod recording;
mod replay;
mod reports;
mod rooms;
mod server_metrics;
mod servers;
mod shards;
mod sizing;
mod snapshots;
mod support;
mod survival;
mod sweep;
mod synth;
mod texts;
mod tls;
mod trend;
