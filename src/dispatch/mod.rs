//! Decides what is sent when. It is told the time, so it serves a real run and a modelled one
//! alike.
//!
//! A `Schedule` is settled before the run. The `Feed` hands out its requests as their parents end,
//! and the `Dispatcher` says when to send each, and when to stop.

mod demand;
mod dispatcher;
mod entries;
mod entry;
mod feed;
mod load;
mod schedule;
mod shard;
mod stop;
#[cfg(test)]
mod tests;

pub use demand::{Cancel, Demand, Overflow};
pub use dispatcher::{Action, Dispatcher};
pub use entry::{Entry, Request};
pub use feed::{EndTimes, Feed};
pub use load::{Load, Pace};
pub use schedule::Schedule;
pub use shard::Shard;
pub use stop::StopConditions;
