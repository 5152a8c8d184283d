//! The sentences for what the analysis finds. Every format, JSON included, takes them from here.

mod caveats;
mod cells;
mod conditions;
mod list;
mod live;

pub use list::listed;
pub use live::traffic_changes;
mod plans;
mod remedies;
mod results;
mod speculation;
mod sweeps;

pub use remedies::remedy;
use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::analysis::capacity::{ChoiceHeadline, PlanHeadline, StepReason, SweepHeadline};
use crate::analysis::{
    Basis, Caveat, CaveatDetail, CaveatKind, Diagnosis, Effect, Headline, Qualified,
    RankingHeadline, ServerChange, SettingChange, Slo, SloReason, Subset,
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
    Qualified<ChoiceHeadline>,
    Diagnosis,
    CaveatDetail,
    Qualified<Headline>,
    Qualified<PlanHeadline>,
    Qualified<RankingHeadline>,
    Slo,
    ServerChange,
    SettingChange,
    SloReason,
    StepReason,
    Subset,
    Qualified<SweepHeadline>
);

/// A caveat with its remedy.
pub fn in_full(caveat: &Caveat) -> String {
    let accepted = if caveat.is_accepted { "accepted: " } else { "" };
    match &caveat.detail {
        // Such a note has its own remedy, if it needs one.
        CaveatDetail::Input(note) => format!("{note}."),
        // These are allowed for, so nothing is left to do.
        detail @ (CaveatDetail::FewerDrafts { .. }
        | CaveatDetail::NoDraftsWithOptions { .. }
        | CaveatDetail::Speculation {
            is_recorded: true, ..
        }) => format!("{detail}."),
        detail => format!("{accepted}{detail}. {}.", remedy(detail)),
    }
}

/// A caveat with its remedy and, if it withholds anything, with the kind that `--accept` takes.
pub fn in_full_with_kind(caveat: &Caveat) -> String {
    let kind = if caveat.effect == Effect::Note {
        String::new()
    } else {
        format!("({}) ", caveat.kind())
    };
    kind + &in_full(caveat)
}

pub fn remedy_or_accept(detail: &CaveatDetail) -> String {
    let (kind, remedy) = (detail.kind(), remedy(detail));
    match CaveatKind::parse_acceptable(&kind.to_string()) {
        Ok(_) => format!("{remedy}. To get the answer anyway, add --accept {kind}"),
        Err(_) => remedy.into(),
    }
}

impl Serialize for Caveat {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("Caveat", 6)?;
        object.serialize_field("kind", &self.kind())?;
        object.serialize_field("effect", &self.effect)?;
        object.serialize_field("message", &self.detail)?;
        object.serialize_field("remedy", remedy(&self.detail))?;
        object.serialize_field("accepted", &self.is_accepted)?;
        if let Some(lost) = self.detail.lost() {
            object.serialize_field("lost", lost)?;
        }
        object.end()
    }
}
