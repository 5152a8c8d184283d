//! The one way from what a record says to a row. A format fills a `Logged`, a `Builder` makes rows
//! of one batch of records, and the `Collector` joins the batches of all files.

mod attempts;
mod builder;
mod cache_counts;
mod collector;
mod logged;
pub mod mapping;
mod meaning;
mod messages;
mod nested_spans;
mod prompt;
mod repeats;
mod store;
mod tally;
mod turns;

pub use attempts::Call;
pub use builder::{Builder, Built, Context, Pending, Severity};
pub use cache_counts::{CacheCounts, InputCount};
pub use collector::{Collector, Source};
pub use logged::{Kind, Logged, Prompt, chained};
pub use meaning::Meaning;
pub use repeats::Identity;
