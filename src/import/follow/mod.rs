//! Follows a log, or a folder of logs or of a recorder's files, as it grows and is rotated.
//!
//! A row may be given more than once: from a journal and from the Parquet that it becomes, or from
//! a log and from its compressed copy. The caller tells those apart by what they hold. Each row comes
//! with the number of its reading, and equal rows of one reading are different requests.

mod lines;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use self::lines::Lines;
use super::folder;
use super::hints::ReadOptions;
use super::merge::Scanned;
use super::open::{Namer, scan_growing};
use crate::error::{Error, ReadError, Result};
use crate::scrub::HashKey;
use crate::store::{self, s3};
use crate::table::journal;
use crate::trace::Row;

/// A writer goes on with a file that was renamed until it is told to open the new one. So a file
/// that is gone is read until it has not grown in this many polls.
const POLLS_AFTER_ROTATION: u32 = 60;

struct Visitor<'a> {
    visit: &'a mut dyn FnMut(&Row, u64),
    readings: u64,
}

type Visit<'a, 'b> = &'a mut Visitor<'b>;

impl Visitor<'_> {
    fn next_reading(&mut self) -> impl FnMut(&Row) {
        self.readings += 1;
        |row| (self.visit)(row, self.readings)
    }
}

enum Reader {
    Lines(Lines),
    Journal(Box<journal::Reader<BufReader<File>>>),
}

/// A file that is kept open, so that a rename loses nothing.
struct Growing {
    path: PathBuf,
    reader: Reader,
    polls_since_seen: u32,
}

pub struct Follower {
    root: PathBuf,
    options: ReadOptions,
    /// By device and inode.
    growing: HashMap<(u64, u64), Growing>,
    /// The version at which each of the other files was read whole.
    versions: HashMap<PathBuf, String>,
    readings: u64,
    /// Why some file gave no rows. It may be half written, or no log at all, so it ends nothing.
    pub problems: Vec<Error>,
}

impl Follower {
    pub fn new(root: &Path, mut options: ReadOptions) -> Result<Self> {
        let folder = root
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty());
        if root == Path::new("-") || store::is_special(root) && !root.is_dir() {
            return Err(Error::input(format!(
                "{}: only a file or a folder can be followed. Write the log to a file",
                root.display()
            )));
        } else if s3::is_remote(root) {
            store::is_folder(root).map_err(|cause| Error::unreadable(root, &cause))?;
        } else if let Some(Err(cause)) = folder.map(Path::metadata) {
            return Err(Error::unreadable(root, &cause));
        }
        // Each piece must get the same hashes for the same prefixes and replicas.
        options.hints.hash_key.get_or_insert_with(HashKey::random);
        Ok(Self {
            root: root.into(),
            options,
            growing: HashMap::new(),
            versions: HashMap::new(),
            readings: 0,
            problems: Vec::new(),
        })
    }

    /// Shows `visit` the rows that have been added since the last call, in any order.
    pub fn poll(&mut self, visit: &mut dyn FnMut(&Row, u64)) -> Result<()> {
        let readings = self.readings;
        let visit = &mut Visitor { visit, readings };
        match self.list() {
            Ok(paths) => {
                self.versions.retain(|path, _| paths.contains(path));
                for path in &paths {
                    let opened = self.open(path, visit);
                    self.problems.extend(opened.err());
                }
            }
            Err(outage) => self.problems.push(outage),
        }
        let mut files = Vec::from_iter(self.growing.values_mut());
        files.sort_by(|a, b| a.path.cmp(&b.path));
        for file in files {
            file.polls_since_seen += 1;
            match file.read_on(&self.options, visit) {
                Err(
                    error @ Error::InFile {
                        problem: ReadError::NoTrace(_),
                        ..
                    },
                ) => {
                    self.problems.push(error);
                }
                read => read?,
            }
        }
        self.readings = visit.readings;
        (self.growing).retain(|_, file| file.polls_since_seen <= POLLS_AFTER_ROTATION);
        Ok(())
    }

    fn list(&self) -> Result<BTreeSet<PathBuf>> {
        let unreadable = |cause| Error::unreadable(&self.root, &cause);
        if store::is_folder(&self.root).map_err(unreadable)? {
            let is_wanted = |path: &PathBuf| {
                (!store::is_hidden(path) || journal::sealed_path(path).is_some())
                    && !store::is_special(path)
            };
            return Ok(folder::list(&self.root)?
                .into_iter()
                .filter(is_wanted)
                .collect());
        }
        let exists = store::exists(&self.root).map_err(unreadable)?;
        Ok(BTreeSet::from_iter(exists.then(|| self.root.clone())))
    }

    /// Begins to follow a file if it is new, or reads it whole if it cannot be followed.
    fn open(&mut self, path: &Path, visit: Visit) -> Result<()> {
        let unreadable = |cause| Error::unreadable(path, &cause);
        if s3::is_remote(path) {
            // A folder's objects are written once, so they need no request each.
            let version = if path == self.root {
                s3::Object::at(path)
                    .and_then(|object| object.version())
                    .map_err(unreadable)?
            } else {
                String::new()
            };
            return self.read_whole(path, version, visit);
        }
        let file = match File::open(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            opened => opened.map_err(unreadable)?,
        };
        let metadata = file.metadata().map_err(unreadable)?;
        let identity = (metadata.dev(), metadata.ino());
        if let Some(known) = self.growing.get_mut(&identity) {
            known.path = path.into();
            known.polls_since_seen = 0;
            return Ok(());
        }
        let version = format!(
            "{identity:?} {} {:?}",
            metadata.len(),
            metadata.modified().ok()
        );
        if self.versions.get(path) == Some(&version) {
            return Ok(());
        }
        let mut start = [0; 4096];
        let length = file.read_at(&mut start, 0).map_err(unreadable)?;
        let start = &start[..length];
        let reader = if !lines::is_of_lines(start) {
            return self.read_whole(path, version, visit);
        } else if !start.contains(&b'\n') && length < 4096 {
            // Its first line is not whole yet.
            return Ok(());
        } else if journal::sealed_path(path).is_some() {
            let reader = journal::Reader::new(BufReader::new(file));
            Reader::Journal(
                reader
                    .map_err(|problem| Error::in_file(path, problem))?
                    .into(),
            )
        } else {
            Reader::Lines(Lines::new(file))
        };
        let growing = Growing {
            path: path.into(),
            reader,
            polls_since_seen: 0,
        };
        self.growing.insert(identity, growing);
        Ok(())
    }

    fn read_whole(&mut self, path: &Path, version: String, visit: Visit) -> Result<()> {
        if self.versions.get(path) == Some(&version) {
            return Ok(());
        }
        let read = scan_growing(path, None, &self.options, &mut visit.next_reading());
        // What could not be reached is tried again, and what is wrong within only once it changes.
        if !matches!(read, Err(Error::NoAccess { .. })) {
            self.versions.insert(path.into(), version);
        }
        read
    }
}

impl Growing {
    fn read_on(&mut self, options: &ReadOptions, visit: Visit) -> Result<()> {
        let unreadable = |cause| Error::unreadable(&self.path, &cause);
        match &mut self.reader {
            Reader::Journal(reader) => {
                let mut namer = Namer::new(options);
                let mut visit = visit.next_reading();
                while let Some(mut row) = reader.next_row().map_err(unreadable)? {
                    Scanned::default().add(&mut row, &reader.manifest);
                    namer.apply(&mut row);
                    visit(&row);
                }
            }
            Reader::Lines(lines) => {
                let mut refusal = Ok(());
                while let Some(piece) = lines.next_piece().map_err(unreadable)? {
                    self.polls_since_seen = 0;
                    let read =
                        scan_growing(&self.path, Some(&piece), options, &mut visit.next_reading());
                    match read {
                        read @ (Ok(())
                        | Err(Error::InFile {
                            problem: ReadError::NoTrace(_),
                            ..
                        })) => {
                            refusal = read;
                        }
                        // The whole file may settle what a piece leaves open. If not, its error has
                        // the true number of the line.
                        Err(error) if !self.path.exists() => return Err(error),
                        Err(_) => {
                            scan_growing(&self.path, None, options, &mut visit.next_reading())?
                        }
                    }
                }
                refusal?;
            }
        }
        Ok(())
    }
}
