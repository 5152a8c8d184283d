//! Reads a folder whole, as one table: every file in its tree of subfolders, whatever its name. A
//! file that gives no rows is named.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::file::{self, Sink};
use super::hints::ReadOptions;
use super::importer::Importer;
use super::merge::{Scanned, merge};
use crate::error::{Error, ReadError, Result};
use crate::store;
use crate::table::journal;
use crate::trace::{Loss, Table};
use crate::units::counted;

/// A results folder has this file. Its runs are not traffic.
const MARK_OF_RESULTS: &str = ".settings.json";
/// What our commands write beside their tables, in each format.
const OUR_RESULTS: [&str; 4] = ["report", "sweep", "plan", "model"];
/// `--input-format` holds for the folder's own files with these extensions, whatever they look like.
const FORCED_EXTENSIONS: [&str; 6] = ["csv", "tsv", "json", "jsonl", "gz", "zst"];
const MOST_NAMED: usize = 20;

/// Why a file gave no rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    /// It has token counts, in a form that cannot be read without flags.
    Unreadable,
    Unknown,
    NoFile,
    SideFile,
    Result,
}

impl Reason {
    fn words(self) -> &'static str {
        match self {
            Self::Unreadable => {
                "with token counts that cannot be read; `tailgate report FILE` says why"
            }
            Self::Unknown => "in no known format",
            Self::NoFile => "with no content, such as a pipe or a broken link",
            Self::SideFile => "of the kind that such logs have beside them",
            Self::Result => "of tailgate's own results",
        }
    }
}

struct Folder<'a> {
    root: &'a Path,
    parts: Vec<Table<Scanned>>,
    /// Each file that was passed over, with the requests that it seems to hold.
    passed_over: Vec<(PathBuf, Reason, u32)>,
    /// The error of the likeliest file, for a folder that gives no rows.
    refusal: Option<(Reason, Error)>,
}

/// Reads a folder, which recorders may be writing to at the same time.
pub fn read(
    root: &Path,
    options: &ReadOptions,
    importer: &mut Importer,
    sink: Sink,
) -> Result<Table<Scanned>> {
    // A journal becomes Parquet before it is removed. Opening the journals first and listing the
    // Parquet files afterwards therefore finds every row, and the names tell which were found
    // twice.
    let journals = open_journals(&list(root)?)?;
    let listed = list(root)?;
    let mut folder = Folder {
        root,
        parts: Vec::new(),
        passed_over: Vec::new(),
        refusal: None,
    };
    let results = Vec::from_iter(
        listed
            .iter()
            .filter(|path| path.ends_with(MARK_OF_RESULTS))
            .filter_map(|path| path.parent()),
    );
    let is_in_results = |path: &Path| {
        results
            .iter()
            .any(|results| *results != root && path.starts_with(results))
    };
    // Shallow files are read first, because a sub-agent's log lies deeper than its parent's and may
    // repeat it.
    let mut files = Vec::from_iter(listed.iter().filter(|path| !store::is_hidden(path)));
    files.sort_by_key(|path| path.components().count());
    let (runs, others): (Vec<&PathBuf>, _) = files
        .into_iter()
        .partition(|path| is_in_results(path) || file::is_a_run(path));
    let files_before = importer.formats.len();
    for path in others {
        folder.read_file(path, options, importer, sink)?;
    }
    let journals = journals
        .into_iter()
        .filter(|journal| !listed.contains(&journal.sealed) && !is_in_results(&journal.path));
    for journal in journals {
        folder
            .parts
            .push(file::read_journal(&journal.path, journal.file, sink)?);
    }
    // Runs replay traffic, so beside other requests they would count it twice.
    let has_traffic = folder
        .parts
        .iter()
        .any(|part| part.rows.count > 0 && part.manifest.replay.is_none());
    for path in runs {
        if has_traffic || is_in_results(path) {
            folder.passed_over.push((path.clone(), Reason::Result, 0));
        } else {
            folder.read_file(path, options, importer, sink)?;
        }
    }
    (importer.may_force, importer.refused_requests) = (true, None);
    let has_subfolders = listed.iter().any(|path| path.parent() != Some(root));
    let has_several_sources = has_subfolders || importer.formats.len() > files_before;
    if let (Some((_, refusal)), true) = (folder.refusal.take(), folder.parts.is_empty()) {
        return Err(refusal);
    }
    let notes = folder.account_for_the_rest(importer);
    let mut table = merge(folder.parts);
    table.rows.has_several_sources = has_several_sources;
    table.notes.extend(notes);
    Ok(table)
}

pub fn list(root: &Path) -> Result<BTreeSet<PathBuf>> {
    let all = || {
        Ok(store::list(root)?
            .into_iter()
            .chain(store::list_below(root)?)
            .collect())
    };
    all().map_err(|cause| Error::unreadable(root, &cause))
}

struct Journal {
    path: PathBuf,
    /// The Parquet file that it will become.
    sealed: PathBuf,
    file: Box<dyn Read>,
}

fn open_journals(paths: &BTreeSet<PathBuf>) -> Result<Vec<Journal>> {
    let mut journals = Vec::new();
    for path in paths {
        let Some(sealed) = journal::sealed_path(path) else {
            continue;
        };
        match store::open(path) {
            Ok(file) => journals.push(Journal {
                path: path.clone(),
                sealed,
                file,
            }),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::unreadable(path, &cause)),
        }
    }
    Ok(journals)
}

impl Folder<'_> {
    fn read_file(
        &mut self,
        path: &Path,
        options: &ReadOptions,
        importer: &mut Importer,
        sink: Sink,
    ) -> Result<()> {
        if store::is_special(path) {
            self.passed_over.push((path.into(), Reason::NoFile, 0));
            return Ok(());
        }
        let extension = path.extension().unwrap_or_default();
        importer.may_force = path.parent() == Some(self.root)
            && FORCED_EXTENSIONS.iter().any(|known| extension == *known);
        importer.refused_requests = Some(0);
        match file::read(path, options, importer, sink) {
            Ok(part) if part.manifest.made_by.is_empty() && part.rows.count == 0 => {}
            Ok(part) => self.parts.push(part),
            Err(
                error @ Error::InFile {
                    problem: ReadError::NoTrace(_),
                    ..
                },
            ) => {
                self.pass_over(path, importer.refused_requests.unwrap_or(0), error);
            }
            // The recorder's retention, or a rotation, removed the file after it was listed.
            Err(Error::NoAccess { .. }) if !store::exists(path).unwrap_or(true) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Notes a file that is no trace, and that seems to hold this many requests.
    fn pass_over(&mut self, path: &Path, requests: u32, error: Error) {
        let is_our_result = path
            .file_stem()
            .is_some_and(|stem| OUR_RESULTS.iter().any(|name| stem == *name))
            && store::exists(&path.with_extension("json")).unwrap_or(false);
        let reason = match requests {
            _ if is_our_result => Reason::Result,
            0 => Reason::Unknown,
            _ => Reason::Unreadable,
        };
        self.passed_over.push((path.into(), reason, requests));
        let is_likeliest = self
            .refusal
            .as_ref()
            .is_none_or(|(other, _)| reason < *other);
        if is_likeliest && !is_our_result {
            self.refusal = Some((reason, error));
        }
    }

    /// Makes a loss of the files that were passed over, and gives the notes that name them.
    fn account_for_the_rest(&self, importer: &mut Importer) -> Vec<String> {
        let side_files = BTreeSet::from_iter(
            importer
                .formats
                .iter()
                .flatten()
                .flat_map(|format| format.side_files),
        );
        let mut by_reason: BTreeMap<Reason, Vec<String>> = BTreeMap::new();
        for (path, reason, requests) in &self.passed_over {
            let name = path
                .strip_prefix(self.root)
                .unwrap_or(path)
                .to_string_lossy();
            let whole = format!("/{name}");
            let is_side_file =
                *reason <= Reason::Unknown && side_files.iter().any(|part| whole.contains(*part));
            let reason = if is_side_file {
                Reason::SideFile
            } else {
                *reason
            };
            if reason == Reason::Unreadable {
                let unsaved = &mut importer.collector.tally.unsaved;
                unsaved.unreadable_requests = unsaved.unreadable_requests.saturating_add(*requests);
            }
            importer.collector.losses.add_if(
                matches!(reason, Reason::Unknown | Reason::NoFile),
                Loss::PassedOver,
            );
            by_reason
                .entry(reason)
                .or_default()
                .push(name.escape_debug().to_string());
        }
        let note = |(reason, mut names): (Reason, Vec<String>)| {
            let files = counted(names.len(), "file");
            let most = if reason >= Reason::SideFile {
                3
            } else {
                MOST_NAMED
            };
            if names.len() > most {
                names.truncate(most);
                names.push("and more".into());
            }
            format!(
                "passed over {files} {}: {}",
                reason.words(),
                names.join(", ")
            )
        };
        by_reason.into_iter().map(note).collect()
    }
}
