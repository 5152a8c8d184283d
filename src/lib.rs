//! Records the shape of real LLM traffic, replays it on a candidate server, and tells whether the
//! tail got worse for any class of it.
//!
//! The product is the `tailgate` command and its files, so this library offers only the command
//! itself.

#![forbid(unsafe_code)]

mod analysis;
mod cli;
mod dispatch;
mod error;
mod fit;
mod import;
mod keyword;
mod least_squares;
mod net;
mod panics;
mod progress;
mod record;
mod render;
mod replay;
mod scrub;
mod seed;
mod sim;
mod spill;
mod store;
mod synth;
mod table;
#[cfg(test)]
mod testing;
mod trace;
mod units;
mod wire;
mod workflow;

pub use cli::run;
use error::Error;
#[cfg(fuzzing)]
pub use import::robustness::check_file;
#[cfg(fuzzing)]
pub use wire::robustness;
