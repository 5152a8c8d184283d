//! Turns tables of requests (traces and runs) into a `Report`, without any I/O. Findings are typed
//! values, and the `wording` module turns them into sentences.

pub use summary::profile::{LengthBucket, Window};

pub mod bisect;
pub mod capacity;
mod caveat;
mod caveat_detail;
mod cell;
mod compare;
mod coverage;
mod criteria;
mod decide;
#[cfg(test)]
mod decide_tests;
mod evidence;
mod failures;
#[cfg(test)]
mod habit_tests;
mod live;
#[cfg(test)]
mod loss_tests;
mod losses;
mod metric;
mod policy;
mod prediction;
mod ranking;
mod report;
mod sample;
mod samples;
mod shown_again;
mod slo;
mod speculation;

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
pub mod wording;

pub use caveat::{Caveat, CaveatKind, Effect, add_new_kinds};
pub use caveat_detail::{CaveatDetail, Lost, ShardFault, StepFigures};
pub use cell::{Basis, Cell, Status};
pub use compare::claim::material_loss;
pub use compare::diff::{compare_runs, diff};
pub use compare::explain::{Diagnosis, Explanation, Subset};
pub use compare::pattern::{Pattern, StepChange};
pub use compare::quality::Quality;
pub use compare::saturation::{capacity_cell, never_full};
pub use compare::settings::SettingChange;
pub use compare::split::Split;
pub use coverage::{Coverage, Stretch, StretchKind};
pub use criteria::Criteria;
pub use decide::{Answer, Failure, Qualified, decide};
pub use evidence::{Evidence, report};
pub use failures::Failures;
pub use live::finding::Finding;
pub use live::looks::{Looks, WINDOW_REQUESTS};
pub use live::recording::{Recording, RecordingBuilder};
pub use live::traffic::{Aspect, Attribution, Figure, TrafficChange};
pub use live::{Separation, compare_recordings};
pub use losses::{Claim, LossTally};
pub use metric::Metric;
pub use shown_again::LossTest;

pub use compare::pair_table::PairTable;
pub use prediction::{likely_slos, predicted_evidence};
pub use ranking::{Candidate, Ranking, RankingHeadline};
pub use report::{Headline, Prediction, Report};
pub use samples::{Measured, SamplesBuilder};
pub use slo::{Slo, SloFigure, SloReason, SloResult, SloStatus};
pub use stats::distribution::{Distribution, Point};
pub use stats::quantile;
pub use summary::audit::Audit;
pub use summary::class::ClassSummary;
pub use summary::server_metrics::{ServerChange, ServerFigure, ServerMetrics};
pub use summary::table::{Summary, TableKind};
pub use summary::tasks::TaskTimeline;
pub use tolerance::Tolerance;
pub use trend::{Trend, TrendCheck, TrendLine};
pub use validity::hang::{Hang, hang};
pub use validity::overload::overload;
pub use validity::server_gone::server_gone;
pub use validity::trust::spoils_a_model;
pub use verdict::{BySide, Side, Verdict};
