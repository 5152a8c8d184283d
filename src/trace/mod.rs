//! The one table that traces and runs share: its rows, its files, and what is derived from it alone.

pub mod classes;
pub mod export;
mod field;
pub mod formats;
pub mod journal;
mod manifest;
pub mod names;
mod open;
pub mod parquet;
pub mod prefix;
mod row;
pub mod select;
pub mod sessions;
pub mod share;
pub mod synth;
mod telemetry;
mod words;

pub use field::{Names, Scalar, Time};
pub use manifest::{CacheCount, FORMAT_VERSION, Manifest, ReplayRecord, ServerIdentity};
pub use open::{Detail, GAP_SAMPLE_ROWS, ReadOptions, open, open_all};
pub use row::{COLUMNS, MAX_REQUESTS, MAX_TOKENS, Name, REPLAY_VERSION, Row};
pub use telemetry::{Engine, Signal, Telemetry};
pub(crate) use words::words;
pub use words::{Api, CountSource, Outcome, Part, Reason, RequestOption, ToolChoice, Word};

/// A trace or a run, in memory.
#[derive(Clone, Debug, Default)]
pub struct Table {
    /// In order of arrival; rows that tie keep the order of their file.
    pub rows: Vec<Row>,
    pub manifest: Manifest,
    /// Where the table came from, as the user named it.
    pub origin: String,
    /// SHA-256 of what was read, in hexadecimal.
    pub checksum: String,
    /// What the reader assumed or left out, for the user to see.
    pub notes: Vec<String>,
    /// Set in the process that has just run one shard, where the others are not missing but elsewhere.
    pub is_own_shard: bool,
    /// Only the first `GAP_SAMPLE_ROWS` rows of each file have their gaps.
    pub has_only_a_sample_of_gaps: bool,
}

impl Table {
    pub fn new(mut rows: Vec<Row>, manifest: Manifest) -> Self {
        sort_by_arrival(&mut rows);
        Self { rows, manifest, ..Self::default() }
    }

    /// Only a replay measures its own lag, so that column tells a run from a recording.
    pub fn is_run(&self) -> bool {
        self.rows.iter().any(|row| row.lag_us.is_some())
    }

    /// How a run was sampled and timed; see `REPLAY_VERSION`.
    pub fn replay_version(&self) -> u16 {
        self.rows.first().and_then(|row| row.replay_version).unwrap_or(1)
    }
}

/// A stable sort that moves each large row once.
pub fn sort_by_arrival(rows: &mut [Row]) {
    if !rows.is_sorted_by_key(|row| row.arrival) {
        rows.sort_by_cached_key(|row| row.arrival);
    }
}
