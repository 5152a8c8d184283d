//! Keeps a recorder's folder: seals journals into Parquet, recovers those of dead recorders, and
//! removes old files. Sealing can be repeated at any point, so a kill during it loses and doubles
//! nothing.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::metrics::{DropReason, Metrics};
use crate::error::ReadError;
use crate::store;
use crate::table::{journal, parquet};
use crate::trace::Missing;

const STEM_PREFIX: &str = "trace-";
const TIDY_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
pub struct Retention {
    pub age: Option<Duration>,
    pub bytes: Option<u64>,
}

/// A name for a new file. Names sort by time, and are unique among recorders that share a folder.
pub fn new_stem() -> String {
    format!(
        "{STEM_PREFIX}{}-{:012x}",
        jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"),
        rand::random::<u64>() >> 16
    )
}

/// Whether a recorder named this file. Retention touches no other.
pub fn is_recorders(path: &Path) -> bool {
    let name = path
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default();
    let stem = name
        .strip_prefix(STEM_PREFIX)
        .and_then(|rest| rest.strip_suffix(".parquet"))
        .and_then(|stem| stem.split_once("Z-"));
    stem.is_some_and(|(time, unique)| {
        time.len() == 15
            && unique.len() == 12
            && unique.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

pub struct Journal {
    pub writer: journal::Writer,
    pub rows: u64,
    pub opened: Instant,
    /// Requests that were lost after the journal's last row. Sealing adds them to that row.
    pub missing_at_end: Missing,
}

pub struct Folder {
    pub path: PathBuf,
    pub retention: Retention,
    pub metrics: Arc<Metrics>,
}

impl Folder {
    /// Seals what an earlier recorder left, and then journals as they come, until their sender is
    /// gone.
    pub fn keep(&self, journals: &Receiver<Journal>) {
        let mut for_a_later_release = BTreeSet::new();
        self.tidy(&mut for_a_later_release);
        loop {
            match journals.recv_timeout(TIDY_EVERY) {
                Ok(journal) => self.seal_finished(&journal),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.tidy(&mut for_a_later_release);
        }
    }

    fn seal_finished(&self, journal: &Journal) {
        // A journal that was moved or removed is still open here, so its rows can go into the
        // folder once that is created again.
        let writer = &journal.writer;
        let in_place = writer.is_in_place();
        if let Err(cause) = store::create_folder(&self.path)
            .and_then(|()| seal(&writer.file, &writer.path, journal.missing_at_end))
        {
            tracing::error!(
                %cause,
                rows = journal.rows,
                kept = in_place,
                "cannot turn a journal into Parquet"
            );
            self.metrics
                .dropped(DropReason::Disk, if in_place { 0 } else { journal.rows });
        }
    }

    fn tidy(&self, for_a_later_release: &mut BTreeSet<PathBuf>) {
        self.apply_retention();
        for path in self
            .entries()
            .filter(|path| journal::sealed_path(path).is_some_and(|sealed| is_recorders(&sealed)))
        {
            let Ok(file) = OpenOptions::new().read(true).write(true).open(&path) else {
                continue;
            };
            // A journal's writer holds the lock until it has sealed and removed the journal.
            if !for_a_later_release.contains(&path) && file.try_lock().is_ok() && path.exists() {
                match seal(&file, &path, Missing::default()) {
                    Err(cause) if cause.kind() == io::ErrorKind::Unsupported => {
                        tracing::warn!(
                            journal = %path.display(),
                            "a later release wrote this journal, so it is left as it is"
                        );
                        for_a_later_release.insert(path);
                    }
                    Ok(0) => {}
                    Ok(rows) => tracing::info!(rows, "recovered the rows of an unfinished journal"),
                    Err(cause) => {
                        tracing::warn!(
                            journal = %path.display(),
                            %cause,
                            "cannot recover a journal yet"
                        );
                    }
                }
            }
        }
    }

    fn entries(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(&self.path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    }

    fn apply_retention(&self) {
        let Retention { age, bytes } = self.retention;
        if age.is_none() && bytes.is_none() {
            return;
        }
        let described = |path: PathBuf| {
            fs::metadata(&path)
                .and_then(|metadata| Ok((metadata.modified()?, metadata.len(), path)))
                .ok()
        };
        let mut files: Vec<_> = self
            .entries()
            .filter(|path| is_recorders(path))
            .filter_map(described)
            .collect();
        files.sort();
        let mut newer_bytes = 0;
        for (modified, length, path) in files.into_iter().rev() {
            // The newest file stays even if it alone is over the size.
            let too_much =
                newer_bytes > 0 && bytes.is_some_and(|limit| newer_bytes + length > limit);
            let too_old =
                age.is_some_and(|limit| modified.elapsed().is_ok_and(|elapsed| elapsed > limit));
            newer_bytes += length;
            if (too_much || too_old) && fs::remove_file(&path).is_ok() {
                tracing::info!(file = %path.display(), "removed by retention");
            }
        }
    }
}

/// Writes the journal's rows as Parquet under its name, then removes it. Gives the number of rows.
/// A journal that holds anything unknown gives `Unsupported`, and stays.
fn seal(mut source: &File, path: &Path, missing_at_end: Missing) -> io::Result<usize> {
    let sealed = journal::sealed_path(path).ok_or(io::ErrorKind::InvalidFilename)?;
    let draft = path.with_extension("draft");
    source.rewind()?;
    let mut reader = match journal::Reader::new(BufReader::with_capacity(1 << 16, source)) {
        Err(ReadError::NewerFormat { .. }) => return Err(io::ErrorKind::Unsupported.into()),
        opened => opened.map_err(io::Error::other)?,
    };
    let next_row = |reader: &mut journal::Reader<_>| {
        let row = reader.next_row()?;
        if reader.is_understood() {
            Ok(row)
        } else {
            Err(io::Error::from(io::ErrorKind::Unsupported))
        }
    };
    let mut next = next_row(&mut reader)?;
    let mut total = 0;
    if next.is_some() {
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&draft)?;
        let written = store::fill_and_sync(&file, |out| {
            let mut writer = parquet::Writer::for_recording(out, &reader.manifest)?;
            while let Some(mut row) = next {
                next = next_row(&mut reader)?;
                if next.is_none() {
                    row.missing.add(missing_at_end);
                }
                writer.push(row)?;
                total += 1;
            }
            writer.finish()
        });
        written
            .and_then(|()| fs::rename(&draft, &sealed))
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
        // The new name must outlast a power cut before the journal may go.
        File::open(sealed.parent().unwrap_or(Path::new(".")))?.sync_all()?;
    }
    if reader.damaged_lines > 0 {
        tracing::warn!(
            lines = reader.damaged_lines,
            "left damaged lines of a journal out"
        );
    }
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => Ok(total),
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn retention_removes_the_oldest_of_our_files_and_nobody_elses() {
        let by_size = Retention {
            bytes: Some(250),
            age: None,
        };
        let by_age = Retention {
            bytes: None,
            age: Some(Duration::from_secs(9000)),
        };
        for retention in [by_size, by_age] {
            let folder = tempfile::tempdir().unwrap();
            let ours = || format!("{}.parquet", new_stem());
            let paths = [ours(), ours(), ours(), "trace-mine.parquet".into()]
                .map(|name| folder.path().join(name));
            for (path, hours) in paths.iter().zip(1..) {
                fs::write(path, [0; 100]).unwrap();
                File::open(path)
                    .unwrap()
                    .set_modified(SystemTime::now() - Duration::from_secs(hours * 3600))
                    .unwrap();
            }
            Folder {
                path: folder.path().into(),
                retention,
                metrics: Arc::new(Metrics::new(Default::default())),
            }
            .tidy(&mut BTreeSet::new());
            assert_eq!(paths.map(|path| path.exists()), [true, true, false, true]);
        }
    }
}
