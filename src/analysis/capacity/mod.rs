//! From the steps of a sweep to a capacity and its cost.

mod choice;
mod configuration;
mod cost;
mod plan;
mod pools;
mod search;
mod step;
mod sweep;
#[cfg(test)]
mod tests;
mod traffic;

pub use choice::{Choice, ChoiceHeadline, StoredDetails};
pub use configuration::{Configuration, Subject};
pub use cost::{ApiPrice, Bill, Fleet};
pub use plan::{Agreement, Confirmation, CurvePoint, Hour, Plan, PlanHeadline};
pub use pools::{Autoscaling, Outlook, Pool, Role};
pub use search::{Over, Search, Stop};
pub use step::{Bottleneck, Cause, ClassFigures, Constraint, Step, StepReason, StepStatus};
pub use sweep::{Setup, Sweep, SweepEnd, SweepHeadline};
pub use traffic::Traffic;
