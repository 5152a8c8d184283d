//! What several files, read as one table, say together about how they were made.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use crate::trace::{Loss, Losses, Manifest, Row, RunEnd, Table};

/// Two sample shares count as the same within this relative tolerance, since samples of one size
/// differ by about 2% in the work that they hold.
const SAME_SHARE: f64 = 0.02;

/// What is remembered of rows that have been passed on.
#[derive(Default)]
pub struct Scanned {
    pub count: usize,
    /// Whether the rows are from a folder that holds more than one recorder's files.
    pub has_several_sources: bool,
    has_whole_runs: bool,
    losses: Losses,
    /// The least and the greatest share of the traffic that a row's table kept.
    shares: Option<(f64, f64)>,
}

impl Scanned {
    /// Takes in what is remembered of further rows.
    pub fn absorb(&mut self, other: &Self) {
        self.count += other.count;
        self.has_whole_runs |= other.has_whole_runs;
        self.losses = self.losses.and(other.losses);
        let both = self.shares.into_iter().chain(other.shares);
        self.shares = both.reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)));
    }

    /// Counts a row, and copies into it what only the manifest says, so that this survives formats
    /// without a manifest.
    pub fn add(&mut self, row: &mut Row, manifest: &Manifest) {
        if row.sample_share.is_none() {
            row.sample_share = manifest.sample.filter(|share| *share > 0.0 && *share < 1.0);
        }
        row.losses.add_if(manifest.failures_unknown, Loss::NoStatus);
        row.losses
            .add_if(manifest.arrivals_unknown, Loss::NoArrival);
        self.count += 1;
        self.has_whole_runs |= row.run.shard.is_none();
        self.losses = self.losses.and(row.losses);
        let share = row.sample_share.unwrap_or(1.0);
        let (least, most) = self.shares.unwrap_or((share, share));
        self.shares = Some((least.min(share), most.max(share)));
    }
}

impl Table<Scanned> {
    /// Restores what the rows of one file show of a manifest that the file's format, or another
    /// program, has dropped.
    pub fn with_manifest_from_rows(mut self) -> Self {
        let manifest = &mut self.manifest;
        manifest.failures_unknown |= self.rows.losses.has(Loss::NoStatus);
        manifest.arrivals_unknown |= self.rows.losses.has(Loss::NoArrival);
        if let Some((least, most)) = self.rows.shares {
            manifest.mixed_samples |= most > least * (1.0 + SAME_SHARE);
            manifest.sample = (least < 1.0 && !manifest.mixed_samples).then_some(least);
        }
        self
    }
}

pub fn merge(mut parts: Vec<Table<Scanned>>) -> Table<Scanned> {
    if parts.len() <= 1 {
        return parts.pop().unwrap_or_default();
    }
    let checksums: BTreeSet<_> = parts.iter().map(|part| part.checksum.as_str()).collect();
    let mut merged = Table {
        rows: Scanned {
            count: parts.iter().map(|part| part.rows.count).sum(),
            has_whole_runs: parts.iter().any(|part| part.rows.has_whole_runs),
            ..Scanned::default()
        },
        manifest: parts
            .iter()
            .find(|part| !part.manifest.made_by.is_empty())
            .unwrap_or(&parts[0])
            .manifest
            .clone(),
        checksum: hex::encode(Sha256::digest(checksums.into_iter().collect::<String>())),
        has_only_a_sample_of_gaps: parts.iter().any(|part| part.has_only_a_sample_of_gaps),
        ..Table::default()
    };
    merged.manifest.arrivals_unknown = parts.iter().any(|part| part.manifest.arrivals_unknown);
    merged.manifest.failures_unknown = parts.iter().any(|part| part.manifest.failures_unknown);
    merge_samples(&mut merged, &parts);
    merge_runs(&mut merged, &parts);
    merged
        .notes
        .extend(parts.iter().flat_map(|part| part.notes.clone()));
    merged.notes.dedup();
    let keys: BTreeSet<_> = parts
        .iter()
        .filter_map(|part| part.manifest.key_fingerprint.as_ref())
        .collect();
    if keys.len() > 1 {
        merged.manifest.key_fingerprint = None;
        merged.notes.push(format!(
            "the files were hashed with {} different keys, so prefixes and conversations that \
             span them are lost. Give every recorder the same --hash-key-file",
            keys.len()
        ));
    }
    merged
}

fn merge_samples(merged: &mut Table<Scanned>, parts: &[Table<Scanned>]) {
    // A journal that has no row yet says nothing about the traffic.
    let mut manifests = parts
        .iter()
        .filter(|part| part.rows.count > 0)
        .map(|part| &part.manifest);
    if let Some(first) = manifests.next() {
        let differs = |other: &Manifest| {
            (other.sample.unwrap_or(1.0) / first.sample.unwrap_or(1.0) - 1.0).abs() > SAME_SHARE
        };
        merged.manifest.mixed_samples =
            first.mixed_samples || manifests.any(|other| other.mixed_samples || differs(other));
        merged.manifest.sample = if merged.manifest.mixed_samples {
            None
        } else {
            first.sample
        };
    }
    if merged.manifest.mixed_samples {
        merged.notes.push(
            "the inputs kept different shares of their traffic, so a sweep of them cannot size a \
             fleet without --peak-rate"
                .into(),
        );
    }
}

fn merge_runs(merged: &mut Table<Scanned>, parts: &[Table<Scanned>]) {
    let Some(replay) = &mut merged.manifest.replay else {
        return;
    };
    let records = || {
        parts
            .iter()
            .filter_map(|part| part.manifest.replay.as_ref())
    };
    replay.planned = records().map(|record| record.planned).sum();
    replay.not_reproduced.clear();
    for (what, requests) in records().flat_map(|record| &record.not_reproduced) {
        *replay.not_reproduced.entry(what.clone()).or_default() += requests;
    }
    if parts.iter().any(|part| part.manifest.is_unfinished()) {
        replay.ended = RunEnd::Unfinished;
        replay.ended_by = None;
    }
    // Telemetry is kept for shards, which saw one server. The readings of separate runs do not add
    // up.
    if merged.rows.has_whole_runs {
        replay.telemetry = None;
    }
}
