//! From the steps of a sweep to a capacity and its cost.

mod choice;
mod cost;
mod offer;
mod plan;
mod search;
mod step;
mod sweep;
#[cfg(test)]
mod tests;
mod traffic;

pub use choice::{Choice, ChoiceHeadline, StoredDetails};
pub use cost::Fleet;
pub use offer::{Offer, Subject};
pub use plan::{Agreement, Confirmation, CurvePoint, Hour, Plan, PlanHeadline};
pub use search::{Over, Search, Stop};
pub use step::{Binding, Cause, ClassFigures, Constraint, Step, StepReason, StepStatus};
pub use sweep::{Setup, Sweep, SweepEnd, SweepHeadline};
pub use traffic::Traffic;
