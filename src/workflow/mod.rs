//! What the commands do, as short compositions of the other rooms.

pub mod check;
pub mod convert;
pub mod demo;
mod fill;
pub mod outline;
pub mod plan;
pub mod predict;
pub mod read;
pub mod results_folder;
pub mod runner;
pub mod source;
#[cfg(test)]
mod study;
pub mod sweep;
#[cfg(test)]
mod tests;
pub mod trend;
pub mod unmodelled;

use std::sync::Arc;

use crate::replay::Live;

/// How a workflow shows what it is doing.
pub trait Watcher {
    fn say(&self, line: &str);
    /// Shows a run's progress until the result is dropped.
    fn watch(&self, name: &str, live: Arc<Live>) -> Box<dyn Send>;
}
