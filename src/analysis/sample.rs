//! What the statistics need of one row: a few numbers, and a category that it shares with many
//! others.

use crate::trace::ProbeFinding;
use crate::trace::property::Property;
use crate::trace::speculation::AcceptanceProbe;
use std::ops::Deref;

use bytemuck::{Pod, Zeroable};

use crate::trace::{Api, CountSource, Losses, Name, Outcome, Part, Reason, Row, Time};

/// The columns that have few different values, and the answers of `Row`'s own tests.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Category {
    pub class: Name,
    pub model: Option<Name>,
    pub served_model: Option<Name>,
    pub api: Api,
    pub stream: bool,
    pub n: Option<u32>,
    /// How many sequences its output tokens belong to.
    pub sequences: u32,
    pub outcome: Option<Outcome>,
    pub status: Option<u16>,
    pub reason: Option<Reason>,
    pub input_source: Option<CountSource>,
    pub output_source: Option<CountSource>,
    pub warmup: bool,
    pub resent: bool,
    pub predicted: bool,
    pub mirrored: bool,
    pub concurrency: Option<u32>,
    pub shard: Option<u16>,
    pub shards: Option<u16>,
    pub shard_group: Option<u32>,
    pub start_lag_ms: Option<u32>,
    pub replay_version: Option<u16>,
    pub succeeded: bool,
    pub failed: bool,
    pub scored: bool,
    pub cancelled_before_output: bool,
    pub showed_nothing: bool,
    pub has_lag: bool,
    pub has_ttft: bool,
    pub has_e2e: bool,
    pub has_gaps: bool,
    pub has_impossible_cache_count: bool,
    /// The server gives a cached count only when that is not zero, as vLLM and Dynamo do. Only a
    /// whole table shows this.
    pub omits_zero_cache_count: bool,
    /// In a run: it was due a set time after its parents ended.
    pub has_delay: bool,
    pub has_unknown_input: bool,
    pub has_unknown_output: bool,
    pub losses: Losses,
    /// In a run on a server that speculates.
    pub probe: Option<AcceptanceProbe>,
    /// Null in a run of a release that did not look for speculation.
    pub probe_loop_percent: Option<u32>,
    /// The probe contradicts its steps in production.
    pub has_doubtful_steps: bool,
    /// The server makes no drafts for its options.
    pub gets_no_drafts: bool,
    pub has_options: bool,
    /// Its steps are from its reply's own counts.
    pub has_counted_steps: bool,
    pub properties: Vec<Property>,
}

impl Category {
    pub fn of(row: &Row) -> Self {
        let Row {
            shape, served, run, ..
        } = row;
        let has_delay = run.session_turn.is_some() && shape.delay_us.is_some();
        Self {
            class: row.class.clone(),
            model: shape.model.clone(),
            served_model: served.served_model.clone(),
            api: shape.api,
            stream: shape.stream,
            n: shape.n,
            sequences: row.served_sequences(),
            outcome: served.outcome,
            status: served.status,
            reason: run.reason,
            input_source: served.input_source,
            output_source: served.output_source,
            warmup: run.warmup,
            resent: run.resent,
            predicted: run.predicted,
            mirrored: run.mirrored,
            concurrency: run.concurrency,
            shard: run.shard,
            shards: run.shards,
            shard_group: run.shard_group,
            start_lag_ms: run.start_lag_ms,
            replay_version: run.replay_version,
            succeeded: row.succeeded(),
            failed: row.failed(),
            scored: row.scored(),
            cancelled_before_output: row.cancelled_before_output(),
            showed_nothing: row.showed_nothing(),
            has_lag: run.lag_us.is_some(),
            has_ttft: served.ttft_us.is_some(),
            has_e2e: served.e2e_us.is_some(),
            has_gaps: !served.gaps_us.is_empty(),
            has_impossible_cache_count: served.cached_tokens != row.possible_cached_tokens(),
            omits_zero_cache_count: false,
            has_delay,
            has_unknown_input: shape.parts.contains(&Part::Unknown),
            has_unknown_output: served.unknown_output,
            losses: row.all_losses(),
            probe: row.acceptance_probe(),
            probe_loop_percent: run.probe_loop_percent,
            has_doubtful_steps: run.probe_findings.contains(&ProbeFinding::DoubtfulSteps),
            gets_no_drafts: run.probe_findings.contains(&ProbeFinding::NoDrafts),
            has_options: shape.has_options(),
            has_counted_steps: served.steps_source == Some(CountSource::Usage),
            properties: Property::of(row),
        }
    }
}

/// What became of the task that a request starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// The request starts no task.
    None,
    /// The table has only a part of it, or it was not sent with its tool times.
    Unmeasured,
    Failed,
    Took(i64),
}

impl Task {
    pub fn stored(self) -> i64 {
        match self {
            Self::None => -1,
            Self::Unmeasured => -2,
            Self::Failed => -3,
            Self::Took(us) => us.max(0),
        }
    }

    fn read(stored: i64) -> Self {
        match stored {
            -1 => Self::None,
            -2 => Self::Unmeasured,
            -3 => Self::Failed,
            us => Self::Took(us),
        }
    }
}

/// A sample as it is kept. No time or count comes near the values that stand for none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Stored {
    id: u64,
    arrival_us: i64,
    ttft_us: StoredTime,
    e2e_us: StoredTime,
    max_gap_us: StoredTime,
    lag_us: StoredTime,
    wait_us: StoredTime,
    task: i64,
    added_us: i64,
    steps: StoredCount,
    planned_steps: StoredCount,
    input_tokens: StoredCount,
    output_tokens: StoredCount,
    cached_tokens: StoredCount,
    first_chunk_tokens: StoredCount,
    planned_input_tokens: StoredCount,
    planned_output_tokens: StoredCount,
    expected_cached_tokens: StoredCount,
    max_tokens: StoredCount,
    copy: u32,
    pub category: u32,
}

/// An `Option<i64>` in eight bytes, where `i64::MIN` stands for `None`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct StoredTime(i64);

impl StoredTime {
    fn of(us: Option<i64>) -> Self {
        Self(us.unwrap_or(i64::MIN))
    }

    #[inline(always)]
    fn get(self) -> Option<i64> {
        (self.0 != i64::MIN).then_some(self.0)
    }
}

/// An `Option<u32>` in four bytes, where `u32::MAX` stands for `None`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct StoredCount(u32);

impl StoredCount {
    fn of(count: Option<u32>) -> Self {
        Self(count.map_or(u32::MAX, |count| count.min(u32::MAX - 1)))
    }

    #[inline(always)]
    fn get(self) -> Option<u32> {
        (self.0 != u32::MAX).then_some(self.0)
    }
}

impl Stored {
    /// `task` is from `Task::stored`.
    pub fn with_task(self, task: i64) -> Self {
        Self { task, ..self }
    }

    /// The sample as if its reply had taken `steps`, and so `added_us` longer.
    pub fn with_steps(self, steps: u32, added_us: i64) -> Self {
        Self {
            steps: StoredCount::of(Some(steps)),
            added_us,
            ..self
        }
    }

    pub fn of(row: &Row, category: u32, task: Task) -> Self {
        let Row { served, run, .. } = row;
        Self {
            id: row.id,
            arrival_us: row.arrival.0,
            task: task.stored(),
            added_us: 0,
            steps: StoredCount::of(served.steps),
            planned_steps: StoredCount::of(run.planned_steps),
            ttft_us: StoredTime::of(served.ttft_us),
            e2e_us: StoredTime::of(served.e2e_us),
            max_gap_us: StoredTime::of(served.max_gap_us),
            lag_us: StoredTime::of(run.lag_us),
            wait_us: StoredTime::of(run.wait_us),
            input_tokens: StoredCount::of(served.input_tokens),
            output_tokens: StoredCount::of(served.output_tokens),
            cached_tokens: StoredCount::of(served.cached_tokens),
            first_chunk_tokens: StoredCount::of(served.first_chunk_tokens),
            planned_input_tokens: StoredCount::of(run.planned_input_tokens),
            planned_output_tokens: StoredCount::of(run.planned_output_tokens),
            expected_cached_tokens: StoredCount::of(run.expected_cached_tokens),
            max_tokens: StoredCount::of(row.shape.max_tokens),
            copy: row.copy,
            category,
        }
    }

    #[inline(always)]
    pub fn with(self, category: &Category) -> Sample<'_> {
        Sample {
            id: self.id,
            copy: self.copy,
            arrival: Time(self.arrival_us),
            ttft_us: self.ttft_us.get(),
            e2e_us: self.e2e_us.get(),
            max_gap_us: self.max_gap_us.get(),
            lag_us: self.lag_us.get(),
            wait_us: self.wait_us.get(),
            task: self.task,
            added_us: self.added_us,
            steps: self.steps.get(),
            planned_steps: self.planned_steps.get(),
            input_tokens: self.input_tokens.get(),
            output_tokens: self.output_tokens.get(),
            cached_tokens: self
                .cached_tokens
                .get()
                .or(category.omits_zero_cache_count.then_some(0)),
            first_chunk_tokens: self.first_chunk_tokens.get(),
            planned_input_tokens: self.planned_input_tokens.get(),
            planned_output_tokens: self.planned_output_tokens.get(),
            expected_cached_tokens: self.expected_cached_tokens.get(),
            max_tokens: self.max_tokens.get(),
            category,
        }
    }
}

/// Each field is the column of its name.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub id: u64,
    pub copy: u32,
    pub arrival: Time,
    pub ttft_us: Option<i64>,
    pub e2e_us: Option<i64>,
    pub max_gap_us: Option<i64>,
    pub lag_us: Option<i64>,
    pub wait_us: Option<i64>,
    task: i64,
    /// This is no column. It is the time that the reply would have taken longer at production's
    /// acceptance of drafts, and may be negative.
    pub added_us: i64,
    pub steps: Option<u32>,
    pub planned_steps: Option<u32>,
    pub input_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub first_chunk_tokens: Option<u32>,
    pub planned_input_tokens: Option<u32>,
    pub planned_output_tokens: Option<u32>,
    pub expected_cached_tokens: Option<u32>,
    pub max_tokens: Option<u32>,
    pub category: &'a Category,
}

impl Deref for Sample<'_> {
    type Target = Category;

    fn deref(&self) -> &Category {
        self.category
    }
}

impl Sample<'_> {
    /// What rows of two runs pair on.
    pub fn key(&self) -> (u64, u32) {
        (self.id, self.copy)
    }

    pub fn asked_input(&self) -> Option<u32> {
        self.planned_input_tokens.or(self.input_tokens)
    }

    pub fn all_properties(&self) -> impl Iterator<Item = Property> {
        let of_counts = Property::of_counts(
            self.asked_input().unwrap_or(0),
            self.cached_tokens.unwrap_or(0),
            self.planned_output_tokens
                .or(self.output_tokens)
                .unwrap_or(0),
        );
        self.properties.iter().copied().chain(of_counts)
    }

    /// When the schedule wanted this request, before any wait for its parent.
    pub fn scheduled_us(&self) -> i64 {
        self.arrival.0.saturating_sub(self.wait_us.unwrap_or(0))
    }

    /// How long its parent held it past its own time. A turn that follows its tool time has no time
    /// of its own.
    pub fn postponed_us(&self) -> Option<i64> {
        self.wait_us.map(|us| if self.has_delay { 0 } else { us })
    }

    pub fn task(&self) -> Task {
        Task::read(self.task)
    }

    pub fn end_us(&self) -> Option<i64> {
        Some(self.arrival.0 + self.e2e_us?)
    }

    /// Whether it succeeded, and its server said what it had cached.
    pub fn has_cache_count(&self) -> bool {
        self.succeeded && self.cached_tokens.is_some() && !self.has_impossible_cache_count
    }
}
