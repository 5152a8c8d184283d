//! Runs the real binary on loopback, against the simulated server and against mocks that can stall,
//! truncate and reset.

mod bad_input;
mod durability;
mod formats;
mod mock;
mod operation;
mod privacy;
mod proxy;
mod recording;
mod replay;
mod reports;
mod shards;
mod support;
mod sweep;
mod synth;
mod texts;
mod tls;
mod witness;
