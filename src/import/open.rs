//! Opens whatever a command is given as a trace: a file, a folder, or the journal of an unfinished run.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use foldhash::HashSet;

use super::Hints;
use super::file::{self, Sink};
use super::merge::{Scanned, merge};
use crate::error::{Error, Result};
use crate::table::{Detail, journal};
use crate::trace::classes::{self, Classes};
use crate::trace::names::NameFilter;
use crate::trace::{Names, Row, Rows, RowsBuilder, Table};
use crate::{progress, store, units};

#[derive(Clone, Debug)]
pub struct ReadOptions {
    pub hints: Hints,
    pub detail: Detail,
    /// Rules that assign classes anew.
    pub classes: Classes,
}

impl ReadOptions {
    pub fn plain(detail: Detail) -> Self {
        Self { hints: Hints::default(), detail, classes: Classes::default() }
    }
}

pub fn open(path: &Path, options: &ReadOptions) -> Result<Table> {
    open_all(&[path.into()], options)
}

/// Opens several inputs as one table. A row that two of them hold is kept once.
pub fn open_all(paths: &[PathBuf], options: &ReadOptions) -> Result<Table> {
    let mut rows = RowsBuilder::default();
    let parts = paths.iter().map(|path| scan(path, options, &mut |row| rows.push(row)));
    let mut table = merge(parts.collect::<Result<_>>()?).with_rows(Rows::default());
    let _busy = progress::spinner("sorting");
    table.rows = rows.finish();
    if paths.len() > 1 {
        let before = table.rows.len();
        table.rows = without_repeats(&table.rows);
        if table.rows.len() < before {
            let repeats = units::counted(before - table.rows.len(), "row");
            table.notes.push(format!("kept {repeats} once that several inputs hold"));
        }
    }
    table.origin = paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ");
    Ok(table)
}

fn without_repeats(rows: &Rows) -> Rows {
    let mut time = None;
    let mut keys_at_that_time = HashSet::default();
    let is_new = |row: &Row| {
        if time.replace(row.arrival) != time {
            keys_at_that_time.clear();
        }
        keys_at_that_time.insert(row.key())
    };
    rows.iter().filter(is_new).collect()
}

/// Shows each row to `visit`, in order of arrival. A file of ours that is in order is never copied.
pub fn scan_in_order(path: &Path, options: &ReadOptions, visit: &mut dyn FnMut(&Row)) -> Result<Table<()>> {
    if file::is_in_order(path, options) {
        return Ok(scan(path, options, visit)?.with_rows(()));
    }
    let table = open(path, options)?;
    let bar = progress::bar("reading", table.rows.len() as u64);
    bar.wrap_iter(table.rows.iter()).for_each(|row| visit(&row));
    Ok(table.with_rows(()))
}

/// Shows each row to `visit`, in the order of its files.
fn scan(path: &Path, options: &ReadOptions, visit: &mut dyn FnMut(&Row)) -> Result<Table<Scanned>> {
    let _busy = progress::spinner(&path.display().to_string());
    let mut filter = NameFilter::for_our_tables();
    let mut names = Names::default();
    let sink: Sink = &mut |row| {
        filter.apply(row);
        if row.class.is_empty() {
            row.class = names.get(&classes::automatic(row));
        }
        options.classes.reclass(row);
        visit(row);
    };
    let is_folder = store::is_folder(path).map_err(|cause| Error::unreadable(path, &cause))?;
    let mut table = match journal_in_place_of(path) {
        _ if is_folder => read_folder(path, options, sink)?,
        Some((journal, file)) => file::read_journal(&journal, file, sink)?,
        None => file::read(path, options, sink)?,
    };
    if table.rows.count == 0 {
        let problem = match table.manifest.is_unfinished() {
            true => "the run is incomplete, and none of its requests has ended. Run it again, with --force",
            false => "it holds no requests. Record some traffic, or check the file's content",
        };
        return Err(Error::in_file(path, problem));
    }
    table.notes.extend(filter.note());
    table.origin = path.display().to_string();
    Ok(table)
}

/// The journal that `path` is, or that a run which did not finish has left for it.
fn journal_in_place_of(path: &Path) -> Option<(PathBuf, File)> {
    let journal = if journal::sealed_path(path).is_some() { path.into() } else { journal::path_for(path) };
    let file = File::open(&journal).ok()?;
    (journal == path || !path.exists()).then_some((journal, file))
}

/// Reads a folder, also while recorders write to it.
fn read_folder(folder: &Path, options: &ReadOptions, sink: Sink) -> Result<Table<Scanned>> {
    let list =
        || store::list(folder).map(BTreeSet::from_iter).map_err(|cause| Error::unreadable(folder, &cause));
    // A journal becomes Parquet before it is removed. Opening the journals first and listing the
    // Parquet files afterwards therefore finds every row, and the names tell which were found twice.
    let mut journals = Vec::new();
    for path in list()? {
        let Some(sealed) = journal::sealed_path(&path) else { continue };
        match store::open(&path) {
            Ok(file) => journals.push((path, sealed, file)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::unreadable(&path, &cause)),
        }
    }
    let listed: BTreeSet<PathBuf> = list()?;
    let with_extension = |extensions: &[&str]| -> Vec<&PathBuf> {
        let has_one = |path: &&PathBuf| {
            path.extension().is_some_and(|own| extensions.iter().any(|known| own == *known))
        };
        listed.iter().filter(|path| !store::is_hidden(path)).filter(has_one).collect()
    };
    let mut files = with_extension(&["parquet"]);
    if files.is_empty() && journals.is_empty() {
        files = with_extension(&["csv", "tsv", "json", "jsonl", "gz", "zst"]);
    }
    let mut parts = Vec::new();
    for path in files {
        match file::read(path, options, sink) {
            Ok(part) => parts.push(part),
            // Retention removed it since the listing.
            Err(Error::NoAccess { .. }) if !list()?.contains(path) => {}
            Err(error) => return Err(error),
        }
    }
    for (path, _, file) in journals.into_iter().filter(|(_, sealed, _)| !listed.contains(sealed)) {
        parts.push(file::read_journal(&path, file, sink)?);
    }
    Ok(merge(parts))
}
