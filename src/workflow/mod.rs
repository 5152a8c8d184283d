//! What the commands do. `command` has the steps of each larger command, from its options to its
//! result.

pub mod check;
pub mod command;
pub mod convert;
pub mod demo;
mod fill;
pub mod host;
mod outline;
pub mod plan;
mod predict;
pub mod read;
pub mod reports;
pub mod results_folder;
mod runner;
mod shrink;
pub mod sides;
mod source;
#[cfg(test)]
mod study;
mod sweep;
#[cfg(test)]
mod tests;
pub mod traffic;
pub mod trend;
mod unmodelled;
pub mod watch;
mod watcher;

pub use watcher::Watcher;
