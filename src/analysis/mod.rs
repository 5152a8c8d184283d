//! From tables to a `Report`, without any I/O. What it finds are typed values, which `render` puts into words.

pub mod capacity;
mod caveat;
mod cell;
mod compare;
mod coverage;
mod failures;
mod finding;
#[cfg(test)]
mod habit_tests;
mod metric;
mod policy;
mod prediction;
mod report;
mod sample;
mod samples;
mod slo;
mod stats;
mod summary;
#[cfg(test)]
mod task_tests;
mod tasks;
#[cfg(test)]
mod tests;
mod tolerance;
mod trend;
mod validity;
mod verdict;

pub use caveat::{Caveat, Effect, Kind};
pub use cell::{Basis, Cell, Status};
pub use compare::claim::material_loss;
pub use compare::diff::{diff, diff_at_look};
pub use compare::explain::{Diagnosis, Explanation, Pattern, Subset};
pub use compare::quality::Quality;
pub use compare::saturation::{capacity_cell, never_full};
pub use compare::settings::SettingChange;
pub use coverage::{Coverage, Stretch, StretchKind};
pub use failures::Failures;
pub use finding::{Finding, ReleaseChange, ShardFault};
pub use metric::Metric;
pub use policy::alarm_share;
pub use prediction::{Prediction, likely_slos, modelled_criteria, predicted_report};
pub use report::{Criteria, Headline, Report, report};
pub use samples::{Measured, SamplesBuilder};
pub use slo::SloResult;
pub use slo::{Slo, SloFigure, SloReason, SloStatus};
pub use stats::distribution::{Distribution, Point};
pub use summary::audit::Audit;
pub use summary::class::ClassSummary;
pub use validity::overload::overload;

pub use stats::quantile;
pub use summary::profile::most_within;
pub use summary::server_metrics::{ServerChange, ServerFigure, ServerMetrics};
pub use summary::table::Summary;
pub use summary::tasks::TaskTimeline;
pub use tolerance::Tolerance;
pub use trend::{Trend, TrendCheck, TrendLine};
pub use validity::server_gone::server_gone;
pub use verdict::{Side, Verdict};
