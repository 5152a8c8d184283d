//! Reads a folder as one table: a recorder's, or one of logs in any tree of subfolders.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::file;
use super::hints::ReadOptions;
use super::imported::Sink;
use super::logs::Logs;
use super::merge::{Scanned, merge};
use crate::error::{Error, ReadError, Result};
use crate::store;
use crate::table::journal;
use crate::trace::Table;
use crate::units::counted;

const TABLES: [&str; 6] = ["csv", "tsv", "json", "jsonl", "gz", "zst"];
/// Extensions of files that are read only if they are logs. A rotated log has a number or a date
/// after its extension.
const ONLY_LOGS: [&str; 4] = ["log", "ndjson", "txt", "parquet"];

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    !store::is_hidden(path)
        && path
            .extension()
            .is_some_and(|extension| extensions.iter().any(|known| extension == *known))
}

fn may_be_a_log(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut extensions = name.split('.').skip(1);
    !store::is_hidden(path)
        && extensions.any(|extension| TABLES.contains(&extension) || ONLY_LOGS.contains(&extension))
}

/// Reads a folder, which recorders may be writing to at the same time.
pub fn read(
    folder: &Path,
    options: &ReadOptions,
    logs: &mut Logs,
    sink: Sink,
) -> Result<Table<Scanned>> {
    let list = || {
        store::list(folder)
            .map(BTreeSet::from_iter)
            .map_err(|cause| Error::unreadable(folder, &cause))
    };
    // A journal becomes Parquet before it is removed. Opening the journals first and listing the
    // Parquet files afterwards therefore finds every row, and the names tell which were found
    // twice.
    let mut journals = Vec::new();
    for path in list()? {
        let Some(sealed) = journal::sealed_path(&path) else {
            continue;
        };
        match store::open(&path) {
            Ok(file) => journals.push((path, sealed, file)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::unreadable(&path, &cause)),
        }
    }
    let listed: BTreeSet<PathBuf> = list()?;
    let files: Vec<_> = listed
        .iter()
        .filter(|path| has_extension(path, &["parquet"]))
        .collect();
    if files.is_empty() && journals.is_empty() {
        return read_foreign(folder, &listed, options, logs, sink);
    }
    let mut parts = Vec::new();
    for path in files {
        match file::read(path, options, logs, sink) {
            Ok(part) => parts.push(part),
            // The recorder's retention removed the file after it was listed.
            Err(Error::NoAccess { .. }) if !list()?.contains(path) => {}
            Err(error) => return Err(error),
        }
    }
    for (path, _, file) in journals
        .into_iter()
        .filter(|(_, sealed, _)| !listed.contains(sealed))
    {
        parts.push(file::read_journal(&path, file, sink)?);
    }
    let is_our_report = |path: &Path| {
        ["report.csv", "sweep.csv", "plan.csv"]
            .iter()
            .any(|name| path.ends_with(name))
    };
    let others = listed
        .iter()
        .filter(|path| has_extension(path, &["csv", "jsonl", "gz", "zst"]) && !is_our_report(path));
    let mut table = merge(parts);
    if let others @ 1.. = others.count() {
        let files = counted(others, "other file");
        table.notes.push(format!(
            "read its Parquet files, and passed over {files}. To read those, name them or move \
             them"
        ));
    }
    Ok(table)
}

/// Reads a folder that no recorder wrote. Files that are no trace are passed over, because programs
/// keep settings, scores and large bodies beside their logs. In a folder without logs such a file
/// is an error.
fn read_foreign(
    folder: &Path,
    at_the_top: &BTreeSet<PathBuf>,
    options: &ReadOptions,
    logs: &mut Logs,
    sink: Sink,
) -> Result<Table<Scanned>> {
    let mut below = store::list_below(folder).map_err(|cause| Error::unreadable(folder, &cause))?;
    // Shallow files are read first, because a sub-agent's log lies deeper than its parent's and may
    // repeat it.
    below.sort_by_cached_key(|path| (path.components().count(), path.clone()));
    let logs_before = logs.files();
    let mut parts = Vec::new();
    let mut passed_over = 0;
    let mut refusal = None;
    for path in at_the_top
        .iter()
        .chain(&below)
        .filter(|path| may_be_a_log(path))
    {
        logs.takes_only_logs = !(at_the_top.contains(path) && has_extension(path, &TABLES));
        let begun = logs.files();
        match file::read(path, options, logs, sink) {
            Ok(part) => {
                if !logs.takes_only_logs || logs.files() > begun {
                    parts.push(part);
                }
            }
            Err(error) if logs.files() > begun => return Err(error),
            Err(Error::InFile { .. }) if logs.takes_only_logs => passed_over += 1,
            Err(
                error @ Error::InFile {
                    problem: ReadError::NoTrace(_),
                    ..
                },
            ) => {
                passed_over += 1;
                refusal.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    logs.takes_only_logs = false;
    if logs.files() == logs_before {
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        if parts.is_empty() {
            let tables = below.iter().filter(|path| has_extension(path, &TABLES));
            return Ok(merge(
                tables
                    .map(|path| file::read(path, options, logs, sink))
                    .collect::<Result<_>>()?,
            ));
        }
    }
    let mut table = merge(parts);
    if passed_over > 0 {
        let files = counted(passed_over, "file");
        table
            .notes
            .push(format!("passed over {files} in no known log format"));
    }
    Ok(table)
}
