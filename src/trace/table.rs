//! Rows together with what is known of their source.

use super::manifest::Manifest;
use super::rows::Rows;

/// A trace or a run. `R` is what is kept of its rows.
#[derive(Clone, Default)]
pub struct Table<R = Rows> {
    pub rows: R,
    pub manifest: Manifest,
    /// Where the table came from, as the user named it.
    pub origin: String,
    /// SHA-256 of what was read, in hexadecimal.
    pub checksum: String,
    /// What the reader assumed or left out, for the user to see.
    pub notes: Vec<String>,
    /// Set in the process that has just run one shard. The other shards are then not missing, but
    /// held by other processes.
    pub is_own_shard: bool,
    /// Only the first `GAP_SAMPLE_ROWS` rows have their gaps.
    pub has_only_a_sample_of_gaps: bool,
}

/// This many first rows keep their gaps even if gaps are not asked for, since they show how the
/// server cuts its chunks.
pub const GAP_SAMPLE_ROWS: usize = 2048;

#[cfg(test)]
impl Table {
    pub fn new(rows: impl IntoIterator<Item = super::Row>, manifest: Manifest) -> Self {
        Self {
            rows: rows.into_iter().collect(),
            manifest,
            ..Self::default()
        }
    }
}

impl<R> Table<R> {
    pub fn with_rows<S>(&self, rows: S) -> Table<S> {
        Table {
            rows,
            manifest: self.manifest.clone(),
            origin: self.origin.clone(),
            checksum: self.checksum.clone(),
            notes: self.notes.clone(),
            is_own_shard: self.is_own_shard,
            has_only_a_sample_of_gaps: self.has_only_a_sample_of_gaps,
        }
    }
}
