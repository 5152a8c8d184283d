//! Doubts about a result. Each has a kind that programs can match, an effect on the verdict, and a remedy.

use super::finding::Finding;
use crate::keyword::keywords;
use crate::trace::Reason;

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
    Kind, "caveat" {
        ServerGone = "server_gone",
        ClientLag = "client_lag",
        ClientLimit = "client_limit",
        Incomplete = "incomplete",
        MissingRows = "missing_rows",
        DuplicateRows = "duplicate_rows",
        Skipped = "skipped",
        NotARun = "not_a_run",
        Unpaired = "unpaired",
        ScheduleDiffers = "schedule_differs",
        TooFewSamples = "too_few_samples",
        Unconfirmed = "unconfirmed",
        Unmeasured = "unmeasured",
        OnePair = "one_pair",
        MostlyFailed = "mostly_failed",
        BaselineFailing = "baseline_failing",
        TokensDiffer = "tokens_differ",
        TokensOffPlan = "tokens_off_plan",
        EstimatedCounts = "estimated_counts",
        CacheState = "cache_state",
        Waits = "waits",
        BurstyDelivery = "bursty_delivery",
        NotReproduced = "not_reproduced",
        ManifestDiffers = "manifest_differs",
        Simulated = "simulated",
        Input = "input",
        Shards = "shards",
        Telemetry = "telemetry",
        ForeignTraffic = "foreign_traffic",
        CountsDiffer = "counts_differ",
        Quality = "quality",
        Unsteady = "unsteady",
        Unrepresentative = "unrepresentative",
        Resent = "resent",
        NoOutput = "no_output",
        EndlessReply = "endless_reply",
        CacheCount = "cache_count",
        ChunkSize = "chunk_size",
        ModelDiffers = "model_differs",
        OlderRelease = "older_release",
        MixedSamples = "mixed_samples",
        UnknownOutcomes = "unknown_outcomes",
        LoadFellBehind = "load_fell_behind",
        FewLinks = "few_links",
        ShortenedTools = "shortened_tools",
        Drift = "drift",
        BaselineOverloaded = "baseline_overloaded",
        Budget = "budget",
        NeverFull = "never_full",
        Predicted = "predicted",
        Unseen = "unseen",
        NotModelled = "not_modelled",
        WithinInterval = "within_interval",
        NotConfirmed = "not_confirmed",
        UnknownContent = "unknown_content",
        PacingDiffers = "pacing_differs",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Caveat {
    pub finding: Finding,
    pub effect: Effect,
}

impl Caveat {
    pub fn kind(&self) -> Kind {
        self.finding.kind()
    }
}

/// Keeps the first of each finding.
pub fn without_repeats(caveats: Vec<Caveat>) -> Vec<Caveat> {
    let mut kept: Vec<Caveat> = Vec::new();
    for caveat in caveats {
        if kept.iter().all(|said| said.finding != caveat.finding) {
            kept.push(caveat);
        }
    }
    kept
}

impl Finding {
    pub fn with(self, effect: Effect) -> Caveat {
        Caveat { finding: self, effect }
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
            Self::ManifestDiffers { name, .. } if name == "cache state" => Kind::CacheState,
            Self::ManifestDiffers { .. } => Kind::ManifestDiffers,
            Self::Input(_) => Kind::Input,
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
            Self::FewLinks { .. } => Kind::FewLinks,
            Self::ShortenedTools { .. } => Kind::ShortenedTools,
            Self::UnknownContent { .. } => Kind::UnknownContent,
            Self::OtherPacing { .. } => Kind::PacingDiffers,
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
            Self::NotModelled { .. } => Kind::NotModelled,
            Self::WithinInterval { .. } => Kind::WithinInterval,
            Self::NotConfirmed => Kind::NotConfirmed,
            Self::Shards(_) => Kind::Shards,
            Self::Bursts { .. } | Self::HiddenPace { .. } => Kind::BurstyDelivery,
            Self::SloUndecided(_) | Self::SmallClasses { .. } | Self::ThinCells(_) => Kind::TooFewSamples,
            Self::NeverFull { .. } => Kind::NeverFull,
            Self::TakenAsDrift(_) => Kind::Drift,
            Self::SettingDiffers(_) => Kind::ManifestDiffers,
            Self::Overloaded { .. } => Kind::BaselineOverloaded,
            Self::TooFewPairs { .. }
            | Self::CapacityUnknown(_)
            | Self::ClassesLeftOut { .. }
            | Self::MissedOnStretches(_) => Kind::Budget,
            Self::ForeignTraffic { .. } => Kind::ForeignTraffic,
            Self::FewerCounted { .. } | Self::OtherConcurrency { .. } => Kind::CountsDiffer,
            Self::NotARun { .. } => Kind::NotARun,
            Self::Unpaired => Kind::Unpaired,
            Self::NoRepeat { .. } | Self::OtherSlots | Self::OtherSchedule { .. } => Kind::ScheduleDiffers,
            Self::TokensDiffer { .. } => Kind::TokensDiffer,
            Self::BaselineFailing { .. } => Kind::BaselineFailing,
            Self::ChunkSize { .. } => Kind::ChunkSize,
            Self::OlderRelease(_) => Kind::OlderRelease,
            Self::OnePair => Kind::OnePair,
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
