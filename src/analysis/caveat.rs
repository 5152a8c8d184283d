//! The caveats of a result. Each has a kind that programs can match, an effect on the verdict, and
//! a remedy.

use super::caveat_detail::{CaveatDetail, Lost};
use super::compare::settings::SettingChange;
use crate::keyword::{Keyword, keywords};
use crate::trace::{Loss, Reason};

keywords! {
    Effect, "effect" {
        /// Neither a pass nor a fail can be given.
        NoVerdict = "no_verdict",
        /// A regression can still be shown, but its absence cannot.
        NoPass = "no_pass",
        Note = "note",
    }
}

keywords! {
    /// A kind that can explain other kinds comes before them.
    CaveatKind, "caveat" {
        ServerGone = "server_gone",
        OlderRelease = "older_release",
        ClientLag = "client_lag",
        ClientLimit = "client_limit",
        NotARun = "not_a_run",
        NoLatencies = "no_latencies",
        Unpaired = "unpaired",
        ScheduleDiffers = "schedule_differs",
        Shards = "shards",
        Incomplete = "incomplete",
        MissingRows = "missing_rows",
        DuplicateRows = "duplicate_rows",
        ForeignTraffic = "foreign_traffic",
        BaselineOverloaded = "baseline_overloaded",
        Hang = "hang",
        SeveralReplicas = "several_replicas",
        SeveralModels = "several_models",
        PoorFit = "poor_fit",
        NoCounts = "no_counts",
        DroppedRows = "dropped_rows",
        Sample = "sample",
        CoarseTimes = "coarse_times",
        Skipped = "skipped",
        Unmeasured = "unmeasured",
        UnknownOutcomes = "unknown_outcomes",
        MostlyFailed = "mostly_failed",
        BaselineFailing = "baseline_failing",
        TokensDiffer = "tokens_differ",
        TokensOffPlan = "tokens_off_plan",
        EstimatedCounts = "estimated_counts",
        NotReproduced = "not_reproduced",
        Speculation = "speculation",
        Loops = "loops",
        CutReplies = "cut_replies",
        ModelDiffers = "model_differs",
        CacheState = "cache_state",
        UnequalLoad = "unequal_load",
        Overlap = "overlap",
        Refusals = "refusals",
        ReplyLength = "reply_length",
        Resent = "resent",
        BurstyDelivery = "bursty_delivery",
        FewLinks = "few_links",
        ShortenedTools = "shortened_tools",
        NotConfirmed = "not_confirmed",
        Unseen = "unseen",
        NotModelled = "not_modelled",
        WithinInterval = "within_interval",
        Quality = "quality",
        TooFewSamples = "too_few_samples",
        Unconfirmed = "unconfirmed",
        TrafficDiffers = "traffic_differs",
        OnePair = "one_pair",
        Budget = "budget",
        Unlike = "unlike",
        NoPrice = "no_price",
        Unresolved = "unresolved",
        Predicted = "predicted",
        FilledIn = "filled_in",
        NotInTrace = "not_in_trace",
        Waits = "waits",
        LoadFellBehind = "load_fell_behind",
        Drift = "drift",
        NeverFull = "never_full",
        NoOutput = "no_output",
        EndlessReply = "endless_reply",
        CacheCount = "cache_count",
        ChunkSize = "chunk_size",
        UnknownContent = "unknown_content",
        MixedSamples = "mixed_samples",
        Unsteady = "unsteady",
        Unrepresentative = "unrepresentative",
        CountsDiffer = "counts_differ",
        Telemetry = "telemetry",
        ManifestDiffers = "manifest_differs",
        Simulated = "simulated",
        Input = "input",
    }
}

impl CaveatKind {
    /// Parses a kind for `--accept`, and refuses those that leave nothing to give an answer from.
    pub fn parse_acceptable(text: &str) -> Result<Self, String> {
        match Self::parse(text)? {
            kind @ (Self::NotARun
            | Self::NoLatencies
            | Self::Unpaired
            | Self::NoPrice
            | Self::Unresolved
            | Self::MixedSamples) => Err(format!(
                "`{kind}` leaves nothing to give an answer from, so it cannot be accepted"
            )),
            kind => Ok(kind),
        }
    }

    fn of_loss(loss: Loss) -> Self {
        match loss {
            Loss::Dropped | Loss::Unreadable | Loss::PassedOver => Self::DroppedRows,
            Loss::Sample => Self::Sample,
            Loss::EstimatedCounts
            | Loss::CheckedEstimates
            | Loss::TokenizerCounts
            | Loss::DoubtfulCounts => Self::EstimatedCounts,
            Loss::NoCounts | Loss::RefusedUnsent => Self::NoCounts,
            Loss::NoPrompt | Loss::NoBody | Loss::NoStatus | Loss::NoArrival => Self::NotInTrace,
            Loss::StatedPrefix
            | Loss::SpreadTime
            | Loss::FilledLengths
            | Loss::Refused
            | Loss::AssumedPrefix
            | Loss::AssumedTools
            | Loss::ScaledUp
            | Loss::Streamed => Self::FilledIn,
            Loss::CoarseTime => Self::CoarseTimes,
            Loss::Excerpt => Self::Budget,
            Loss::CutTail | Loss::CutReply => Self::CutReplies,
            Loss::OverContext => Self::Skipped,
            Loss::OtherModel | Loss::ModelsMerged => Self::SeveralModels,
            Loss::NotModelled => Self::NotModelled,
            _ => Self::NotReproduced,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Caveat {
    pub detail: CaveatDetail,
    pub effect: Effect,
    /// The answer holds for less than all of the traffic, and its headline says so.
    pub narrows: bool,
    /// The user has overruled this caveat with `--accept`, which made it a note.
    pub is_accepted: bool,
}

impl Caveat {
    pub fn kind(&self) -> CaveatKind {
        self.detail.kind()
    }

    pub fn changed_setting(&self) -> Option<SettingChange> {
        match self.detail {
            CaveatDetail::SettingDiffers(change) => Some(change),
            _ => None,
        }
    }
}

impl CaveatDetail {
    pub fn with(self, effect: Effect) -> Caveat {
        Caveat {
            detail: self,
            effect,
            narrows: false,
            is_accepted: false,
        }
    }

    pub fn narrowing(self) -> Caveat {
        Caveat {
            narrows: true,
            ..self.note()
        }
    }

    pub fn note(self) -> Caveat {
        self.with(Effect::Note)
    }

    pub fn no_pass(self) -> Caveat {
        self.with(Effect::NoPass)
    }

    pub fn no_verdict(self) -> Caveat {
        self.with(Effect::NoVerdict)
    }

    pub fn lost(&self) -> Option<&Lost> {
        match self {
            Self::Lost(lost) => Some(lost),
            Self::OfSide { detail, .. } => detail.lost(),
            _ => None,
        }
    }

    #[expect(
        clippy::too_many_lines,
        reason = "a table with one kind for each detail"
    )]
    pub fn kind(&self) -> CaveatKind {
        match self {
            Self::OfSide { detail, .. }
            | Self::AtLevel { detail, .. }
            | Self::UnfairBaseline(detail) => detail.kind(),
            Self::NotSent { reason, .. } => match reason {
                Some(Reason::Interrupted | Reason::ErrorStop | Reason::QueueStop) => {
                    CaveatKind::Incomplete
                }
                Some(Reason::ClientLimit) => CaveatKind::ClientLimit,
                Some(Reason::EndlessReply) => CaveatKind::EndlessReply,
                _ => CaveatKind::Skipped,
            },
            Self::CacheStateDiffers { .. } => CaveatKind::CacheState,
            Self::ManifestDiffers { .. } => CaveatKind::ManifestDiffers,
            Self::Input(_) => CaveatKind::Input,
            Self::Live(finding) => finding.kind(),
            Self::Lost(lost) => CaveatKind::of_loss(lost.loss),
            Self::Hung(_) => CaveatKind::Hang,
            Self::MissedOnSample(_) => CaveatKind::Sample,
            Self::PoorFit { .. } => CaveatKind::PoorFit,
            Self::SeveralReplicas(_) => CaveatKind::SeveralReplicas,
            Self::UnfinishedSweep(_) => CaveatKind::Incomplete,
            Self::LikelyNoFleet(_) | Self::NoLevelPassed => CaveatKind::Unresolved,
            Self::Unlike { .. } | Self::Lighter { .. } => CaveatKind::Unlike,
            Self::Unpriced(_) => CaveatKind::NoPrice,
            Self::SloUndecided(result)
                if result.reason.requests_needed.is_none() && result.requests > 0 =>
            {
                CaveatKind::Unmeasured
            }
            Self::ServerGone { .. } => CaveatKind::ServerGone,
            Self::Unfinished { .. } => CaveatKind::Incomplete,
            Self::ClientLag { .. } | Self::ClientLimited { .. } => CaveatKind::ClientLag,
            Self::LacksTimes { .. } | Self::MeasuredOnOneSide { .. } => CaveatKind::Unmeasured,
            Self::UnknownOutcomes { .. } => CaveatKind::UnknownOutcomes,
            Self::MostlyFailed { .. } => CaveatKind::MostlyFailed,
            Self::DuplicateRows { .. } => CaveatKind::DuplicateRows,
            Self::ClassSkipped { .. } | Self::OneSided { .. } | Self::BothSkipped { .. } => {
                CaveatKind::Skipped
            }
            Self::ClassServedShort { .. } | Self::TokensOffPlan { .. } => CaveatKind::TokensOffPlan,
            Self::RowsOffPlan { .. } | Self::RowsLacking { .. } | Self::ClassThinned { .. } => {
                CaveatKind::MissingRows
            }
            Self::Waits { .. } => CaveatKind::Waits,
            Self::LoadFellBehind { .. } => CaveatKind::LoadFellBehind,
            Self::FewLinks { .. } | Self::UnknownTaskEnds | Self::NoTasks => CaveatKind::FewLinks,
            Self::ShortenedTools { .. } => CaveatKind::ShortenedTools,
            Self::UnknownContent { .. } => CaveatKind::UnknownContent,
            Self::EstimatedCounts { .. } => CaveatKind::EstimatedCounts,
            Self::Resent { .. } => CaveatKind::Resent,
            Self::FewCacheHits { .. } | Self::CacheDiffers { .. } | Self::SharedSalt => {
                CaveatKind::CacheState
            }
            Self::SeveralModels(_) | Self::ModelsDiffer { .. } => CaveatKind::ModelDiffers,
            Self::NoOutput { .. } => CaveatKind::NoOutput,
            Self::UntrustedCacheCount(_) | Self::ImpossibleCacheCounts { .. } => {
                CaveatKind::CacheCount
            }
            Self::NotReproduced { .. } => CaveatKind::NotReproduced,
            Self::Telemetry(_) => CaveatKind::Telemetry,
            Self::Simulated => CaveatKind::Simulated,
            Self::Predicted => CaveatKind::Predicted,
            Self::Unseen { .. } | Self::UntriedLimit { .. } | Self::HeldToSeen(_) => {
                CaveatKind::Unseen
            }
            Self::UnnamedReplica => CaveatKind::SeveralReplicas,
            Self::AssumedOrder(_) => CaveatKind::NotModelled,
            Self::WithinInterval { .. } => CaveatKind::WithinInterval,
            Self::NotConfirmed | Self::MissedOnReplica(_) => CaveatKind::NotConfirmed,
            Self::Shards(_) => CaveatKind::Shards,
            Self::Bursts { .. } | Self::HiddenPace { .. } => CaveatKind::BurstyDelivery,
            Self::SloUndecided(_) | Self::SmallClasses { .. } | Self::ThinCells(_) => {
                CaveatKind::TooFewSamples
            }
            Self::NeverFull { .. } => CaveatKind::NeverFull,
            Self::TakenAsDrift(_) => CaveatKind::Drift,
            Self::SettingDiffers(_) => CaveatKind::ManifestDiffers,
            Self::Overloaded { .. } => CaveatKind::BaselineOverloaded,
            Self::TooFewPairs { .. }
            | Self::PeakOverCapacity { .. }
            | Self::CapacityUnknown(_)
            | Self::ClassesLeftOut { .. }
            | Self::KindsLeftOut { .. }
            | Self::MissedOnStretches(_) => CaveatKind::Budget,
            Self::ForeignTraffic { .. } => CaveatKind::ForeignTraffic,
            Self::FewerCounted { .. } | Self::OtherConcurrency { .. } => CaveatKind::CountsDiffer,
            Self::NotARun { .. } => CaveatKind::NotARun,
            Self::Unpaired => CaveatKind::Unpaired,
            Self::NoCounterpart(_)
            | Self::NoRepeat { .. }
            | Self::OtherSlots
            | Self::OtherLoad { .. }
            | Self::OtherSchedule { .. } => CaveatKind::ScheduleDiffers,
            Self::TokensDiffer { .. } => CaveatKind::TokensDiffer,
            Self::BaselineFailing { .. } => CaveatKind::BaselineFailing,
            Self::ChunkSize { .. } => CaveatKind::ChunkSize,
            Self::Speculation { .. }
            | Self::ModelledAcceptance { .. }
            | Self::UnknownSteps
            | Self::EstimatedDecodeTime
            | Self::LighterDecode { .. }
            | Self::LargeChunks { .. }
            | Self::RemembersReplies
            | Self::FewerDrafts { .. }
            | Self::NoDraftsWithOptions { .. }
            | Self::ProbeShowsNoGain { .. } => CaveatKind::Speculation,
            Self::Loops { .. } => CaveatKind::Loops,
            Self::OlderRelease { .. } => CaveatKind::OlderRelease,
            Self::OnePair | Self::MayBeDrift { .. } => CaveatKind::OnePair,
            Self::Unconfirmed(_) => CaveatKind::Unconfirmed,
            Self::BaselineUnanswered { .. } | Self::BaselineAlwaysWrong => CaveatKind::Quality,
            Self::PassedAboveAFailure { .. } | Self::ShortStep { .. } => CaveatKind::Unsteady,
            Self::MixedSamples => CaveatKind::MixedSamples,
            Self::BurstsReplaced { .. } | Self::LighterRequests { .. } | Self::NoLatencySlo(_) => {
                CaveatKind::Unrepresentative
            }
        }
    }
}

/// Later runs mostly repeat a caveat with other figures, so only a new kind or a new effect is
/// added.
pub fn add_new_kinds(caveats: &mut Vec<Caveat>, mut of_later_run: Vec<Caveat>) {
    of_later_run.retain(|caveat| {
        caveats
            .iter()
            .all(|said| (said.kind(), said.effect) != (caveat.kind(), caveat.effect))
    });
    caveats.append(&mut of_later_run);
}
