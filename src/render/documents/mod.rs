//! Builds the document of each kind of result.

mod capacity;
mod ranking;
mod report;
mod trend;

pub use capacity::{choice, model, plan, sweep};
pub use ranking::ranking;
pub use report::report;
pub use trend::trend;
