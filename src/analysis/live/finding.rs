//! The caveats that only live traffic can have. `wording` has the sentences.

use super::traffic::Figure;
use crate::analysis::caveat::{Caveat, CaveatKind};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::cell::Cell;
use crate::analysis::verdict::{BySide, Side};
use crate::trace::Name;

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// A caveat that a replay can have too, but which more live traffic would settle.
    NeedsMoreTraffic(Box<CaveatDetail>),
    TrafficChanged(Vec<Figure>),
    /// This side has no latencies, so only these changes in the traffic can be told.
    NoLatencies(Side, Vec<Figure>),
    NoCounts(Side),
    /// On this side, many requests of a class lack their counts or their latencies.
    UnevenlyMeasured(Name, Side),
    /// Only this share of a class's requests have some like them on the baseline.
    FewAlike(Name, f64),
    /// This share of a class, or of all automatic ones, is far slower on the candidate, and lacks
    /// counts or requests like it.
    SlowAndLeftOut(Option<Name>, f64),
    FailuresWithoutReplica(usize),
    /// In a log that still grows, the candidate has had no request for so many seconds.
    Silent(f64),
    /// This share of a class's requests met more load than the baseline ever did.
    OverTheLoad(Name, f64),
    /// Only this share of the baseline's requests of a class have some like them on the candidate.
    FewTried(Name, f64),
    /// This share of a side's requests is in classes that one side has too few of.
    MissingClasses(Side, f64),
    /// The bounds on the tails hold without this busiest share of the requests.
    BusiestLeftOut(f64),
    /// The candidate's replicas got this share of the load of the baseline's.
    LighterLoad(f64),
    SampleShares(BySide<f64>),
    OptionsUnknown,
    Models(BySide<Vec<Name>>),
    /// The shares of the prompts' tokens that were cached, in one class or in all.
    FewerHits(Option<Name>, BySide<f64>),
    /// Only the candidate tells what was cached.
    HitsUnknown,
    MoreGaveUp {
        class: Name,
        shares: BySide<f64>,
    },

    // These could explain a regression.
    OnlyAtFirst(Box<Cell>),
    OnlyUnderLoad(Box<Cell>),
    MayBeSeveralReplicas(Box<Cell>),
    /// The candidate is slower by this share.
    SlightlySlower(Box<Cell>, f64),
    Refusals(Box<Cell>),

    /// The mean tokens of a class's replies, on sides that had the same clients.
    ReplyLengths(Name, BySide<f64>),
    /// Behind a mirror, the tokens that a step gives for a class, by the replies' own counts.
    LostAcceptance(Name, BySide<f64>),
}

impl Finding {
    pub fn detail(self) -> CaveatDetail {
        CaveatDetail::Live(self)
    }

    pub fn kind(&self) -> CaveatKind {
        match self {
            Self::NeedsMoreTraffic(detail) => detail.kind(),
            Self::TrafficChanged(_) => CaveatKind::TrafficDiffers,
            Self::NoLatencies(..) => CaveatKind::NoLatencies,
            Self::NoCounts(_) => CaveatKind::NoCounts,
            Self::UnevenlyMeasured(..)
            | Self::MoreGaveUp { .. }
            | Self::SlowAndLeftOut(..)
            | Self::FailuresWithoutReplica(_)
            | Self::Silent(_) => CaveatKind::Unmeasured,
            Self::FewAlike(..) | Self::FewTried(..) | Self::MissingClasses(..) => {
                CaveatKind::Overlap
            }
            Self::OverTheLoad(..)
            | Self::BusiestLeftOut(_)
            | Self::LighterLoad(_)
            | Self::MayBeSeveralReplicas(_)
            | Self::OnlyUnderLoad(_) => CaveatKind::UnequalLoad,
            Self::SampleShares(_) => CaveatKind::Sample,
            Self::OptionsUnknown => CaveatKind::NotInTrace,
            Self::Models(_) => CaveatKind::ModelDiffers,
            Self::FewerHits(..) | Self::HitsUnknown | Self::OnlyAtFirst(_) => {
                CaveatKind::CacheState
            }
            Self::SlightlySlower(..) => CaveatKind::Drift,
            Self::Refusals(_) => CaveatKind::Refusals,
            Self::ReplyLengths(..) => CaveatKind::ReplyLength,
            Self::LostAcceptance(..) => CaveatKind::Speculation,
        }
    }
}

/// The same caveat, with the remedy that suits live traffic.
pub fn needing_more_traffic(caveat: Caveat) -> Caveat {
    Caveat {
        detail: Finding::NeedsMoreTraffic(Box::new(caveat.detail.clone())).detail(),
        ..caveat
    }
}
