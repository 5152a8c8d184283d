//! Opens whatever a command is given as a trace: a file, a folder, or the journal of an unfinished
//! run.

use std::fs::File;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use sha2::{Digest, Sha256};

use super::file::Sink;
use super::hints::ReadOptions;
use super::importer::Importer;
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
    let inputs = Inputs::read(paths, options, &mut |row| rows.push(row))?;
    collect(inputs, rows, options)
}

/// Adds the rows of other programs' files to those of our own, and applies the options.
fn collect(inputs: Inputs, mut rows: RowsBuilder, options: &ReadOptions) -> Result<Table> {
    let may_repeat = inputs.may_repeat;
    inputs.add_losses_to(&mut rows);
    let mut table = inputs
        .finish(&mut |row| rows.push(row))
        .with_rows(Rows::default());
    let _busy = progress::spinner("sorting");
    table.rows = rows.finish();
    if may_repeat {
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

/// Shows each row to `visit`, in order of arrival. Rows that come in that order are never copied.
pub fn scan_in_order(
    paths: &[PathBuf],
    options: &ReadOptions,
    visit: &mut dyn FnMut(&Row),
) -> Result<Table<()>> {
    let keeps_rows = options.hints.shared_prefix.is_none() && options.filter.is_empty();
    if keeps_rows && matches!(paths, [path] if file::is_in_order(path, options)) {
        let inputs = Inputs::read(paths, options, visit)?;
        return Ok(inputs.finish(visit).with_rows(()));
    }
    let mut own_rows = RowsBuilder::default();
    let inputs = Inputs::read(paths, options, &mut |row| own_rows.push(row))?;
    if keeps_rows && own_rows.len() == 0 && !inputs.may_repeat {
        return Ok(inputs.finish(visit).with_rows(()));
    }
    let table = collect(inputs, own_rows, options)?;
    let bar = progress::bar("reading", table.rows.len() as u64);
    bar.wrap_iter(table.rows.iter()).for_each(|row| visit(&row));
    Ok(table.with_rows(()))
}

/// Shows `visit` the rows of one file, or of a `piece` of its text, in any order. A file that is
/// still being written may have none yet.
pub(super) fn scan_growing(
    path: &Path,
    piece: Option<&[u8]>,
    options: &ReadOptions,
    visit: &mut dyn FnMut(&Row),
) -> Result<()> {
    let mut namer = Namer::new(options);
    let sink: Sink = &mut |row| {
        namer.apply(row);
        visit(row);
    };
    let mut importer = Importer::new(&options.hints);
    let mut table = match piece {
        Some(text) => {
            let in_file = |problem| Error::in_file(path, problem);
            let opened = importer.read_text(store::decoded(text)).map_err(in_file)?;
            (importer.end(opened, hex::encode(Sha256::digest(text)))).map_err(in_file)?
        }
        None => file::read(path, options, &mut importer, sink)?,
    };
    importer.finish(&mut table, sink);
    Ok(())
}

/// Gives each row its class, and replaces names that look like keys.
pub(super) struct Namer<'a> {
    options: &'a ReadOptions,
    filter: NameFilter,
    names: Names,
}

impl<'a> Namer<'a> {
    pub fn new(options: &'a ReadOptions) -> Self {
        Self {
            options,
            filter: NameFilter::for_our_tables(),
            names: Names::default(),
        }
    }

    pub fn apply(&mut self, row: &mut Row) {
        self.filter.apply(row);
        if row.class.is_empty() {
            row.class = self.names.get(&classes::automatic(row));
        }
        self.options.classes.reclass(row);
    }
}

/// Inputs whose files have all been read.
struct Inputs<'a> {
    table: Table<Scanned>,
    importer: Importer<'a>,
    namer: Namer<'a>,
    /// Whether two files may hold the same row of ours.
    may_repeat: bool,
}

impl<'a> Inputs<'a> {
    /// Shows `visit` the rows of our own Parquet files and journals, in the order of the files.
    fn read(
        paths: &[PathBuf],
        options: &'a ReadOptions,
        visit: &mut dyn FnMut(&Row),
    ) -> Result<Self> {
        let origin = Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ");
        let _busy = progress::spinner(&origin);
        let mut namer = Namer::new(options);
        let mut has_own_rows = false;
        let sink: Sink = &mut |row| {
            has_own_rows = true;
            namer.apply(row);
            visit(row);
        };
        let mut importer = Importer::new(&options.hints);
        let parts = paths
            .iter()
            .map(|path| scan_one(path, options, &mut importer, sink));
        let parts: Vec<_> = parts.collect::<Result<_>>()?;
        let has_several = parts.len() > 1 || parts.iter().any(|part| part.rows.has_several_sources);
        importer
            .check_that_columns_were_found()
            .map_err(|problem| Error::input(format!("{origin}: {problem}")))?;
        Ok(Self {
            table: Table {
                origin,
                ..merge(parts)
            },
            may_repeat: has_several && (has_own_rows || importer.collector.has_rows_with_ids()),
            importer,
            namer,
        })
    }

    /// Gives the rows of our own files the losses that were found only after they had been read.
    fn add_losses_to(&self, own_rows: &mut RowsBuilder) {
        let collector = &self.importer.collector;
        // If there are other rows, those carry the count of what is missing.
        let missing = Some(collector.tally.unsaved)
            .filter(|_| !collector.has_rows())
            .unwrap_or_default();
        if collector.losses == Default::default() && missing == Default::default() {
            return;
        }
        let rows = std::mem::take(own_rows).finish();
        for (index, mut row) in rows.iter().enumerate() {
            row.losses = row.losses.and(collector.losses);
            row.missing.add(missing.part_of_row(index, rows.len()));
            own_rows.push(&row);
        }
    }

    /// Shows `visit` the rows of all other files, in order of arrival.
    fn finish(mut self, visit: &mut dyn FnMut(&Row)) -> Table<Scanned> {
        let _busy = progress::spinner("sorting");
        self.importer.finish(&mut self.table, &mut |row| {
            self.namer.apply(row);
            visit(row);
        });
        self.table.notes.extend(self.namer.filter.note());
        self.table
    }
}

fn scan_one(
    path: &Path,
    options: &ReadOptions,
    importer: &mut Importer,
    sink: Sink,
) -> Result<Table<Scanned>> {
    let files_before = importer.formats.len();
    let is_folder = store::is_folder(path).map_err(|cause| Error::unreadable(path, &cause))?;
    let table = if is_folder {
        folder::read(path, options, importer, sink)?
    } else if let Some((journal, file)) = journal_in_place_of(path) {
        file::read_journal(&journal, file, sink)?
    } else {
        file::read(path, options, importer, sink)?
    };
    if table.rows.count > 0 {
        return Ok(table);
    }
    let of_log = importer
        .why_empty()
        .filter(|_| importer.formats.len() > files_before);
    let usual = if table.manifest.is_unfinished() {
        "the run is incomplete, and none of its requests has ended. Run it again, with --force"
    } else {
        "it holds no requests. Record some traffic, or check the file's content"
    };
    Err(Error::in_file(path, of_log.unwrap_or(usual.into())))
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
