//! Compares two recordings, whose requests are not the same. `docs/statistics.md` has the method.
//!
//! A small model of a server is fitted to the baseline, and is given each side's arrivals. It says
//! how long each request would have taken on the baseline. Requests are then compared with those of
//! the other side that are alike in that, and in their class, kind and lengths.

mod calibration;
mod comparison;
mod doubts;
mod failures;
pub mod finding;
mod latencies;
pub mod looks;
mod matching;
pub mod recording;
mod reference;
mod sides;
#[cfg(test)]
mod tests;
pub mod traffic;

pub use comparison::{Separation, compare_recordings};
