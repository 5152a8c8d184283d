//! The one table that traces and runs share: its rows, its files, and what is derived from it alone.

pub mod classes;
pub mod export;
mod field;
pub mod formats;
pub mod journal;
mod manifest;
mod open;
pub mod parquet;
pub mod prefix;
mod row;
pub mod select;
pub mod sessions;
pub mod synth;
mod telemetry;
mod words;

pub use field::{Names, Scalar, Time};
pub use manifest::{FORMAT_VERSION, Manifest, ReplayRecord, ServerIdentity};
pub use open::{Detail, ReadOptions, open, open_all};
pub use row::{COLUMNS, MAX_REQUESTS, MAX_TOKENS, Name, Row};
pub use telemetry::{Signal, Telemetry};
pub(crate) use words::words;
pub use words::{Api, CountSource, Outcome, Part, Reason, ToolChoice, Word};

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
}

/// A stable sort that moves each large row once.
pub fn sort_by_arrival(rows: &mut [Row]) {
    if !rows.is_sorted_by_key(|row| row.arrival) {
        rows.sort_by_cached_key(|row| row.arrival);
    }
}
