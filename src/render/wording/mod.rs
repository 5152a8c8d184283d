//! The sentences for what the analysis finds. Every format, JSON included, takes them from here.

mod cells;
mod findings;
pub mod next_steps;
mod plans;
mod remedies;
mod results;
mod sweeps;

pub use remedies::remedy;
use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::analysis::capacity::{ChoiceHeadline, PlanHeadline, StepReason, SweepHeadline};
use crate::analysis::{
    Basis, Caveat, Diagnosis, Finding, Headline, ServerChange, SettingChange, SloReason, Subset,
};

macro_rules! serialize_as_words {
    ($($kind:ty),*) => {$(
        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}
serialize_as_words!(
    Basis,
    ChoiceHeadline,
    Diagnosis,
    Finding,
    Headline,
    PlanHeadline,
    ServerChange,
    SettingChange,
    SloReason,
    StepReason,
    Subset,
    SweepHeadline
);

impl Serialize for Caveat {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("Caveat", 4)?;
        object.serialize_field("kind", &self.kind())?;
        object.serialize_field("effect", &self.effect)?;
        object.serialize_field("message", &self.finding)?;
        object.serialize_field("remedy", remedy(self.kind()))?;
        object.end()
    }
}

/// The first `most` items, and then `more` words for the number of the rest.
pub(super) fn listed(
    items: impl IntoIterator<Item = impl ToString>,
    most: usize,
    more: impl Fn(usize) -> String,
) -> String {
    let mut items = items.into_iter();
    let mut named: Vec<String> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    named.extend(Some(items.count()).filter(|rest| *rest > 0).map(more));
    named.join(", ")
}
