//! From tables to a `Report`, without any I/O. Renderers only format that value.

mod audit;
pub mod capacity;
mod caveat;
mod cells;
mod class_summary;
mod comparability;
mod delivery;
mod diff;
mod error_rate;
mod explain;
mod failures;
#[cfg(test)]
mod habit_tests;
mod interval;
mod metric;
mod pairing;
mod profile;
mod quality;
mod quantile;
mod repeats;
mod report;
mod shards;
mod slo;
mod spread;
mod stalls;
mod summary;
mod swap_test;
#[cfg(test)]
mod tests;
mod throughput;
mod tolerance;
mod trust;
mod versions;
mod witness;

pub use audit::Audit;
pub use caveat::{Caveat, Effect};
pub use cells::{Cell, Status};
pub use class_summary::ClassSummary;
pub use diff::diff;
pub use explain::Explanation;
pub use failures::{Failures, server_gone};
pub use metric::Metric;
pub use profile::{Point, most_within};
pub use quality::Quality;
pub use report::{Criteria, Report, Side, Verdict, report};
pub use slo::{Slo, SloStatus};
pub use spread::Spread;
pub use summary::Summary;
pub use tolerance::Tolerance;
pub use witness::Witness;
