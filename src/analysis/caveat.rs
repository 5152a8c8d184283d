//! Doubts about a result. Each has a kind that programs can match, an effect on the verdict, and a remedy.

use super::finding::{Finding, Lost};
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
    /// One that can explain others comes before them.
    Kind, "caveat" {
        ServerGone = "server_gone",
        OlderRelease = "older_release",
        ClientLag = "client_lag",
        ClientLimit = "client_limit",
        NotARun = "not_a_run",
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
        CutReplies = "cut_replies",
        ModelDiffers = "model_differs",
        CacheState = "cache_state",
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

impl Kind {
    /// For `--accept`. It refuses the kinds that leave nothing to give an answer from.
    pub fn parse_acceptable(text: &str) -> Result<Self, String> {
        match Self::parse(text)? {
            kind @ (Self::NotARun
            | Self::Unpaired
            | Self::NoPrice
            | Self::Unresolved
            | Self::MixedSamples) => {
                Err(format!("`{kind}` leaves nothing to give an answer from, so it cannot be accepted"))
            }
            kind => Ok(kind),
        }
    }

    fn of_loss(loss: Loss) -> Self {
        match loss {
            Loss::Dropped | Loss::Unreadable => Self::DroppedRows,
            Loss::Sample => Self::Sample,
            Loss::EstimatedCounts | Loss::CheckedEstimates | Loss::TokenizerCounts => Self::EstimatedCounts,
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
    pub finding: Finding,
    pub effect: Effect,
    /// The answer holds for less than all of the traffic, and its headline says so.
    pub narrows: bool,
    /// It is only a note because the user has overruled it.
    pub is_accepted: bool,
}

impl Caveat {
    pub fn kind(&self) -> Kind {
        self.finding.kind()
    }
}

impl Finding {
    pub fn with(self, effect: Effect) -> Caveat {
        Caveat { finding: self, effect, narrows: false, is_accepted: false }
    }

    pub fn narrowing(self) -> Caveat {
        Caveat { narrows: true, ..self.note() }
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
            Self::OfSide { finding, .. } => finding.lost(),
            _ => None,
        }
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::OfSide { finding, .. } | Self::AtLevel { finding, .. } | Self::UnfairBaseline(finding) => {
                finding.kind()
            }
            Self::NotSent { reason, .. } => match reason {
                Some(Reason::Interrupted | Reason::ErrorStop | Reason::QueueStop) => Kind::Incomplete,
                Some(Reason::ClientLimit) => Kind::ClientLimit,
                Some(Reason::EndlessReply) => Kind::EndlessReply,
                _ => Kind::Skipped,
            },
            Self::CacheStateDiffers { .. } => Kind::CacheState,
            Self::ManifestDiffers { .. } => Kind::ManifestDiffers,
            Self::Input(_) => Kind::Input,
            Self::Lost(lost) => Kind::of_loss(lost.loss),
            Self::Hung(_) => Kind::Hang,
            Self::MissedOnSample(_) => Kind::Sample,
            Self::PoorFit { .. } => Kind::PoorFit,
            Self::SeveralReplicas(_) => Kind::SeveralReplicas,
            Self::UnfinishedSweep(_) => Kind::Incomplete,
            Self::NoLevelPassed => Kind::Unresolved,
            Self::Unlike { .. } | Self::Lighter { .. } => Kind::Unlike,
            Self::Unpriced(_) => Kind::NoPrice,
            Self::SloUndecided(result) if result.reason.requests_needed.is_none() && result.requests > 0 => {
                Kind::Unmeasured
            }
            Self::ServerGone { .. } => Kind::ServerGone,
            Self::Unfinished { .. } => Kind::Incomplete,
            Self::ClientLag { .. } | Self::ClientLimited { .. } => Kind::ClientLag,
            Self::LacksTimes { .. } | Self::MeasuredOnOneSide { .. } => Kind::Unmeasured,
            Self::UnknownOutcomes { .. } => Kind::UnknownOutcomes,
            Self::MostlyFailed { .. } => Kind::MostlyFailed,
            Self::DuplicateRows { .. } => Kind::DuplicateRows,
            Self::ClassSkipped { .. } | Self::OneSided { .. } | Self::BothSkipped { .. } => Kind::Skipped,
            Self::ClassServedShort { .. } | Self::TokensOffPlan { .. } => Kind::TokensOffPlan,
            Self::RowsOffPlan { .. } | Self::RowsLacking { .. } | Self::ClassThinned { .. } => {
                Kind::MissingRows
            }
            Self::Waits { .. } => Kind::Waits,
            Self::LoadFellBehind { .. } => Kind::LoadFellBehind,
            Self::FewLinks { .. } | Self::UnknownTaskEnds | Self::NoTasks => Kind::FewLinks,
            Self::ShortenedTools { .. } => Kind::ShortenedTools,
            Self::UnknownContent { .. } => Kind::UnknownContent,
            Self::EstimatedCounts { .. } => Kind::EstimatedCounts,
            Self::Resent { .. } => Kind::Resent,
            Self::FewCacheHits { .. } | Self::CacheDiffers { .. } | Self::SharedSalt => Kind::CacheState,
            Self::SeveralModels(_) | Self::ModelsDiffer { .. } => Kind::ModelDiffers,
            Self::NoOutput { .. } => Kind::NoOutput,
            Self::UntrustedCacheCount(_) | Self::ImpossibleCacheCounts { .. } => Kind::CacheCount,
            Self::NotReproduced { .. } => Kind::NotReproduced,
            Self::Telemetry(_) => Kind::Telemetry,
            Self::Simulated => Kind::Simulated,
            Self::Predicted => Kind::Predicted,
            Self::Unseen { .. } => Kind::Unseen,
            Self::WithinInterval { .. } => Kind::WithinInterval,
            Self::NotConfirmed | Self::MissedOnReplica(_) => Kind::NotConfirmed,
            Self::Shards(_) => Kind::Shards,
            Self::Bursts { .. } | Self::HiddenPace { .. } => Kind::BurstyDelivery,
            Self::SloUndecided(_) | Self::SmallClasses { .. } | Self::ThinCells(_) => Kind::TooFewSamples,
            Self::NeverFull { .. } => Kind::NeverFull,
            Self::TakenAsDrift(_) => Kind::Drift,
            Self::SettingDiffers(_) => Kind::ManifestDiffers,
            Self::Overloaded { .. } => Kind::BaselineOverloaded,
            Self::TooFewPairs { .. }
            | Self::PeakOverCapacity { .. }
            | Self::CapacityUnknown(_)
            | Self::ClassesLeftOut { .. }
            | Self::MissedOnStretches(_) => Kind::Budget,
            Self::ForeignTraffic { .. } => Kind::ForeignTraffic,
            Self::FewerCounted { .. } | Self::OtherConcurrency { .. } => Kind::CountsDiffer,
            Self::NotARun { .. } => Kind::NotARun,
            Self::Unpaired => Kind::Unpaired,
            Self::NoRepeat { .. }
            | Self::OtherSlots
            | Self::OtherLoad { .. }
            | Self::OtherSchedule { .. } => Kind::ScheduleDiffers,
            Self::TokensDiffer { .. } => Kind::TokensDiffer,
            Self::BaselineFailing { .. } => Kind::BaselineFailing,
            Self::ChunkSize { .. } => Kind::ChunkSize,
            Self::OlderRelease { .. } => Kind::OlderRelease,
            Self::OnePair | Self::MayBeDrift { .. } => Kind::OnePair,
            Self::Unconfirmed(_) => Kind::Unconfirmed,
            Self::BaselineUnanswered { .. } | Self::BaselineAlwaysWrong => Kind::Quality,
            Self::PassedAboveAFailure { .. } | Self::ShortStep { .. } => Kind::Unsteady,
            Self::MixedSamples => Kind::MixedSamples,
            Self::BurstsReplaced { .. } | Self::LighterRequests { .. } | Self::NoLatencySlo(_) => {
                Kind::Unrepresentative
            }
        }
    }
}

/// Later runs mostly repeat a caveat with other figures, so only a new kind or a new effect is added.
pub fn add_new_kinds(caveats: &mut Vec<Caveat>, mut of_later_run: Vec<Caveat>) {
    of_later_run.retain(|caveat| {
        caveats.iter().all(|said| (said.kind(), said.effect) != (caveat.kind(), caveat.effect))
    });
    caveats.append(&mut of_later_run);
}
