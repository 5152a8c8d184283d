//! Opens whatever a command is given as a trace: a file, a folder, or the journal of an unfinished
//! run.

use std::fs::File;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use sha2::{Digest, Sha256};

use super::hints::ReadOptions;
use super::imported::Sink;
use super::logs::Logs;
use super::merge::{Scanned, merge};
use super::prefixes::Assumed;
use super::{file, folder};
use crate::error::{Error, Result};
use crate::table::journal;
use crate::trace::filter::Filter;
use crate::trace::names::NameFilter;
use crate::trace::{Names, Row, Rows, RowsBuilder, Table, classes};
use crate::{progress, store, units};

pub fn open(path: &Path, options: &ReadOptions) -> Result<Table> {
    open_all(&[path.into()], options)
}

/// Opens several inputs as one table. A row that two of them hold is kept once.
pub fn open_all(paths: &[PathBuf], options: &ReadOptions) -> Result<Table> {
    let mut rows = RowsBuilder::default();
    let mut table = scan(paths, options, &mut |row| rows.push(row))?.with_rows(Rows::default());
    let _busy = progress::spinner("sorting");
    table.rows = rows.finish();
    if paths.len() > 1 {
        let before = table.rows.len();
        table.rows = without_repeats(&table.rows);
        if table.rows.len() < before {
            let repeats = units::counted(before - table.rows.len(), "row");
            table
                .notes
                .push(format!("kept {repeats} once that several inputs hold"));
        }
    }
    if !options.filter.is_empty() {
        apply_filter(&mut table, &options.filter)?;
    }
    if let Some(prefix) = options.hints.shared_prefix {
        let mut assumed = Assumed::new(prefix);
        table.rows = table.rows.iter().map(|row| assumed.apply(row)).collect();
        table.notes.push(assumed.note());
    }
    Ok(table)
}

fn apply_filter(table: &mut Table, filter: &Filter) -> Result<()> {
    let kept = table.rows.filtered(|row| filter.keeps(row));
    let flags = filter.spelled();
    if kept.is_empty() {
        let choices = filter.choices(&table.rows);
        return Err(Error::input(format!(
            "{}: no request matches {flags}. Its {choices}",
            table.origin
        )));
    }
    let all = units::counted(table.rows.len(), "request");
    table.notes.push(format!(
        "kept {} of {all} with {flags}",
        units::count(kept.len())
    ));
    // Another part of the same file is other traffic.
    table.checksum = hex::encode(Sha256::digest(format!("{} {flags}", table.checksum)));
    table.rows = kept;
    Ok(())
}

fn without_repeats(rows: &Rows) -> Rows {
    let mut time = None;
    let mut keys_at_that_time = HashSet::default();
    let is_new = |row: &Row| {
        if time != Some(row.arrival) {
            time = Some(row.arrival);
            keys_at_that_time.clear();
        }
        keys_at_that_time.insert(row.key())
    };
    rows.iter().filter(is_new).collect()
}

/// Shows each row to `visit`, in order of arrival. A file of ours that is in order is never copied.
pub fn scan_in_order(
    path: &Path,
    options: &ReadOptions,
    visit: &mut dyn FnMut(&Row),
) -> Result<Table<()>> {
    if options.hints.shared_prefix.is_none()
        && options.filter.is_empty()
        && file::is_in_order(path, options)
    {
        return Ok(scan(&[path.into()], options, visit)?.with_rows(()));
    }
    let table = open(path, options)?;
    let bar = progress::bar("reading", table.rows.len() as u64);
    bar.wrap_iter(table.rows.iter()).for_each(|row| visit(&row));
    Ok(table.with_rows(()))
}

/// Shows each row to `visit`, in the order of its files.
fn scan(
    paths: &[PathBuf],
    options: &ReadOptions,
    visit: &mut dyn FnMut(&Row),
) -> Result<Table<Scanned>> {
    let origin = paths
        .iter()
        .map(|path| path.display().to_string())
        .collect::<Vec<_>>()
        .join(", ");
    let _busy = progress::spinner(&origin);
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
    let mut logs = Logs::new(&options.hints);
    let parts = paths
        .iter()
        .map(|path| scan_one(path, options, &mut logs, sink));
    let mut table = merge(parts.collect::<Result<_>>()?);
    logs.finish(&mut table, sink);
    table.notes.extend(filter.note());
    Ok(Table { origin, ..table })
}

fn scan_one(
    path: &Path,
    options: &ReadOptions,
    logs: &mut Logs,
    sink: Sink,
) -> Result<Table<Scanned>> {
    let logs_before = logs.files();
    let is_folder = store::is_folder(path).map_err(|cause| Error::unreadable(path, &cause))?;
    let table = if is_folder {
        folder::read(path, options, logs, sink)?
    } else if let Some((journal, file)) = journal_in_place_of(path) {
        file::read_journal(&journal, file, sink)?
    } else {
        file::read(path, options, logs, sink)?
    };
    if logs.files() > logs_before && table.rows.count == 0 {
        return Err(Error::in_file(path, logs.why_empty()));
    }
    if table.rows.count == 0 {
        let problem = if table.manifest.is_unfinished() {
            "the run is incomplete, and none of its requests has ended. Run it again, with --force"
        } else {
            "it holds no requests. Record some traffic, or check the file's content"
        };
        return Err(Error::in_file(path, problem));
    }

    Ok(table)
}

/// The journal that `path` is, or that a run which did not finish has left for it.
fn journal_in_place_of(path: &Path) -> Option<(PathBuf, File)> {
    let journal = if journal::sealed_path(path).is_some() {
        path.into()
    } else {
        journal::path_for(path)
    };
    let file = File::open(&journal).ok()?;
    (journal == path || !path.exists()).then_some((journal, file))
}
