//! From the steps of a sweep to a capacity and its cost.

mod choice;
mod cost;
mod plan;
mod search;
mod step;
mod sweep;
#[cfg(test)]
mod tests;

pub use choice::{Choice, ChoiceHeadline, Offer, StoredDetails};
pub use cost::{Cost, Fleet, Sizing, Traffic};
pub use plan::{Confirmation, CurvePoint, Hour, Plan, PlanHeadline};
pub use search::{Over, Search, Stop};
pub use step::{Binding, Cause, ClassFigures, Step, StepReason, StepStatus};
pub use sweep::{Subject, Sweep, SweepEnd, SweepHeadline};
