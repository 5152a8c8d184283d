//! Every caveat that a result can have, with its facts. `wording` has the sentences.

use std::collections::{BTreeMap, BTreeSet};

use super::cell::Cell;
use super::compare::settings::SettingChange;
use super::failures::Failures;
use super::live::finding::Finding;
use super::slo::SloResult;
use super::validity::hang::Hang;
use super::verdict::Side;
use crate::trace::{CacheCount, CacheState, Loss, Name, Reason, ReplicaSign};

#[derive(Clone, Debug, PartialEq)]
pub enum CaveatDetail {
    // Of one table.
    /// What its reader assumed or left out.
    Input(String),
    Lost(Box<Lost>),
    Hung(Hang),
    /// No reply shows whether it called a tool, and no session has a name.
    UnknownTaskEnds,
    /// An SLO is on tasks, and no task has more than one request.
    NoTasks,
    /// The trace's busiest minute has more requests a second than the candidate can serve.
    PeakOverCapacity {
        peak: f64,
        capacity: f64,
    },
    /// An SLO on throughput was missed by a table that has only a share of the traffic.
    MissedOnSample(Box<SloResult>),
    ServerGone {
        target: Option<String>,
        after_s: Option<f64>,
        served: usize,
        since: Failures,
    },
    Unfinished {
        rows: usize,
        planned: u64,
    },
    ClientLag {
        p99_ms: f64,
    },
    LacksTimes {
        class: Name,
        requests: usize,
    },
    UnknownOutcomes {
        requests: usize,
        of: usize,
    },
    MostlyFailed {
        rate: f64,
        failures: Failures,
    },
    DuplicateRows {
        rows: usize,
    },
    NotSent {
        reason: Option<Reason>,
        requests: usize,
        of: usize,
    },
    ClassSkipped {
        class: Name,
        share: f64,
    },
    ClassServedShort {
        class: Name,
        share: f64,
    },
    TokensOffPlan {
        what: &'static str,
        served: u64,
        asked: u64,
    },
    RowsOffPlan {
        planned: u64,
        rows: usize,
    },
    Waits {
        requests: usize,
    },
    LoadFellBehind {
        share: f64,
    },
    /// `--speed` or `--max-gap` has cut the tools' times, and this SLO is on tasks.
    ShortenedTools {
        slo: String,
    },
    FewLinks {
        linked: usize,
        of: usize,
    },
    UnknownContent {
        prompts: usize,
        replies: usize,
    },
    EstimatedCounts {
        share: f64,
    },
    Resent {
        requests: usize,
    },
    FewCacheHits {
        reported: f64,
        expected: f64,
    },
    SeveralModels(Vec<Name>),
    NoOutput {
        streams: usize,
    },
    UntrustedCacheCount(CacheCount),
    ImpossibleCacheCounts {
        requests: usize,
    },
    NotReproduced {
        what: String,
        requests: u64,
    },
    Telemetry(String),
    Simulated,
    Predicted,
    /// A prediction lies outside what its model has seen. A run with these settings would help.
    Unseen {
        class: Name,
        is_declined: bool,
        concurrency: u32,
        prompt_tokens: u32,
    },
    /// The model is off by `error` on its own runs. `by_cache` is set if it misses their cache hits
    /// too.
    PoorFit {
        error: f64,
        by_cache: bool,
    },
    SeveralReplicas(ReplicaSign),
    /// The runs of a model say too little of what this other limit would do.
    UntriedLimit {
        limit: &'static str,
        value: u64,
    },
    UnnamedReplica,
    /// However large the fleet, this SLO's limit lies within the model's error.
    LikelyNoFleet(Box<SloResult>),
    /// A plan lets a rank run no more requests than this, though the server may.
    HeldToSeen(u32),
    /// The trace has priorities, and no run has shown that the server honours them in this order.
    AssumedOrder(&'static str),
    /// A real run missed an SLO that the model cannot judge.
    MissedOnReplica(Box<SloResult>),
    /// The limit lies within the prediction's interval.
    WithinInterval {
        slo: String,
        class: Name,
        interval_ms: [f64; 2],
    },
    /// A real run was slower than the model said, also after a new fit.
    NotConfirmed,
    Shards(Vec<ShardFault>),
    Bursts {
        share: f64,
    },
    HiddenPace {
        slo: String,
    },
    SloUndecided(Box<SloResult>),

    // Of the server's own metrics.
    ForeignTraffic {
        share: f64,
        what: &'static str,
        server: f64,
        client: f64,
    },
    UnfairBaseline(Box<CaveatDetail>),
    FewerCounted {
        server: f64,
        client: f64,
    },
    OtherConcurrency {
        server: f64,
        client: f64,
    },

    // Of a comparison.
    /// A caveat of one side or, with `origin`, of one of its runs.
    OfSide {
        side: Side,
        origin: Option<String>,
        detail: Box<CaveatDetail>,
    },
    NotARun {
        origin: String,
    },
    Unpaired,
    /// This run had a part of the trace that no run of the other side had.
    NoCounterpart(String),
    NoRepeat {
        origin: String,
        of: String,
    },
    OtherSlots,
    /// The requests that each run planned.
    OtherLoad {
        baseline: u64,
        candidate: u64,
    },
    OtherSchedule {
        apart_ms: f64,
    },
    RowsLacking {
        of: usize,
        candidate: usize,
        baseline: usize,
    },
    OneSided {
        requests: usize,
        share: f64,
    },
    BothSkipped {
        share: f64,
    },
    ClassThinned {
        class: Name,
        compared: usize,
        of: usize,
    },
    TokensDiffer {
        class: Name,
        what: &'static str,
        ratio: f64,
    },
    MeasuredOnOneSide {
        class: Name,
        requests: usize,
    },
    BaselineFailing {
        class: Name,
        share: f64,
        failures: Failures,
    },
    ModelsDiffer {
        baseline: Vec<Name>,
        candidate: Vec<Name>,
        asked: Vec<Name>,
    },
    CacheDiffers {
        baseline: f64,
        candidate: f64,
    },
    SharedSalt,
    CacheStateDiffers {
        baseline: BTreeSet<CacheState>,
        candidate: BTreeSet<CacheState>,
    },
    ManifestDiffers {
        name: String,
        baseline: Vec<String>,
        candidate: Vec<String>,
    },
    /// The figures of each server that speculates, and whether production's acceptance is known.
    Speculation {
        sides: Vec<StepFigures>,
        is_recorded: bool,
    },
    /// A model's server gets so many tokens a step on natural prompts.
    ModelledAcceptance {
        natural: f64,
        is_recorded: bool,
    },
    /// A server speculates, and neither its replies nor its counters show its steps.
    UnknownSteps,
    EstimatedDecodeTime,
    /// Real text needs this many times the decoding that the made-up words got.
    LighterDecode {
        factor: f64,
    },
    /// The trace's chunks hold so many tokens, which is more than a step gives on natural prompts.
    LargeChunks {
        recorded: f64,
    },
    /// The probes differ, and a server drafts from replies that it gave before.
    RemembersReplies,
    /// The candidate gets so many tokens a step on a class's requests, and was expected to get
    /// more.
    FewerDrafts {
        class: Name,
        found: f64,
        expected: f64,
    },
    /// So many requests have options for which the server makes no drafts.
    NoDraftsWithOptions {
        side: Option<Side>,
        requests: usize,
    },
    /// Production had so many tokens a step.
    ProbeShowsNoGain {
        recorded: f64,
    },
    /// This percentage of the candidate's replies to natural prompts only repeat themselves.
    Loops {
        percent: u32,
    },
    ChunkSize {
        baseline: f64,
        candidate: f64,
    },
    /// This run was sent or timed in another way than the others.
    OlderRelease {
        origin: String,
    },
    OnePair,
    /// In one pair, the candidate's run was slower by `slowness`, which explains this cell.
    MayBeDrift {
        cell: Box<Cell>,
        slowness: f64,
    },
    SmallClasses {
        classes: Vec<(Name, usize)>,
        needed: usize,
    },
    /// This cell's change is put down to the speeds of the runs.
    TakenAsDrift(Box<Cell>),
    SettingDiffers(SettingChange),
    /// The baseline carried this share of its load. It could carry the load divided by `times`.
    Overloaded {
        carried: f64,
        times: u32,
    },
    /// At saturation no request had to wait.
    NeverFull {
        open: u32,
    },
    TooFewPairs {
        pairs: usize,
        needed: usize,
    },
    /// The budget ended before capacity was settled.
    CapacityUnknown(Box<Cell>),
    /// The budget had no room for classes with this share of the requests.
    ClassesLeftOut {
        share: f64,
    },
    /// This share of a class has an option, a grammar or the like that no request sent had.
    KindsLeftOut {
        class: Name,
        share: f64,
    },
    /// An SLO was missed in windows that are busier than the whole trace.
    MissedOnStretches(Box<SloResult>),
    ThinCells(usize),
    Unconfirmed(Box<Cell>),
    BaselineUnanswered {
        questions: usize,
    },
    BaselineAlwaysWrong,

    Live(Finding),

    // Of a sweep. `over` is the flag that it varies.
    AtLevel {
        over: &'static str,
        level: f64,
        detail: Box<CaveatDetail>,
    },
    ClientLimited {
        over: &'static str,
        level: f64,
    },
    PassedAboveAFailure {
        over: &'static str,
        level: f64,
    },
    ShortStep {
        step_s: f64,
        request_s: f64,
    },
    MixedSamples,
    BurstsReplaced {
        over: &'static str,
    },
    LighterRequests {
        share: f64,
    },
    NoLatencySlo(Vec<Name>),
    UnfinishedSweep(String),
    NoLevelPassed,

    // Of a choice among sweeps and plans.
    Unlike {
        name: String,
        what: &'static str,
        first: String,
    },
    Unpriced(String),
    Lighter {
        name: String,
        than: String,
    },
}

/// What is wrong with a sharded run. A shard is given as its index and the number of shards, or as
/// `None` for a run that is no shard.
#[derive(Clone, Debug, PartialEq)]
pub enum ShardFault {
    Twice(Option<(u16, u16)>),
    Foreign(Option<(u16, u16)>),
    Late(Option<(u16, u16)>, u32),
    Missing(Option<(u16, u16)>),
    StrayRun,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Lost {
    pub loss: Loss,
    pub requests: u64,
    /// Of all requests.
    pub share: f64,
    /// The share of each class that it touches. Requests that have no row have no class.
    pub classes: BTreeMap<Name, f64>,
}

/// The two factors of a speculating server's time for a token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepFigures {
    pub side: Option<Side>,
    /// At production's acceptance.
    pub tokens_per_step: f64,
    pub on_made_up_words: f64,
    pub step_ms: f64,
}
