//! Appends rows to a journal, and hands each finished journal to the thread that seals it.
//!
//! A row is safe from a kill once `flush` returns.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::folder::{self, Folder, Journal, Retention};
use super::metrics::{DropReason, Metrics};
use crate::store;
use crate::table::journal;
use crate::trace::{Manifest, Missing, Row};

/// Finished rows are written this often, also under a backlog. Each write holds its core for a
/// while.
pub const FLUSH_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Rotation {
    pub every: Duration,
    /// The size of the journal at which a new one begins.
    pub bytes: u64,
}

pub struct Sink {
    folder: PathBuf,
    manifest: Manifest,
    rotation: Rotation,
    metrics: Arc<Metrics>,
    journal: Option<Journal>,
    encoder: journal::Encoder,
    pending: Vec<u8>,
    pending_rows: u64,
    /// The missing requests that the pending rows count.
    pending_missing: Missing,
    /// The requests that were lost in a failed write: its rows, and the missing requests that they
    /// counted.
    unwritten: Missing,
    failing: bool,
    finished: mpsc::Sender<Journal>,
    sealer: JoinHandle<()>,
}

impl Sink {
    pub fn start(
        path: PathBuf,
        manifest: Manifest,
        rotation: Rotation,
        retention: Retention,
        metrics: Arc<Metrics>,
    ) -> io::Result<Self> {
        let folder = Folder {
            path: path.clone(),
            retention,
            metrics: metrics.clone(),
        };
        let (finished, journals) = mpsc::channel();
        let sealer = thread::Builder::new()
            .name("seal".into())
            .spawn(move || folder.keep(&journals))?;
        Ok(Self {
            folder: path,
            manifest,
            rotation,
            metrics,
            journal: None,
            encoder: journal::Encoder::default(),
            pending: Vec::new(),
            pending_rows: 0,
            pending_missing: Missing::default(),
            unwritten: Missing::default(),
            failing: false,
            finished,
            sealer,
        })
    }

    fn take_missing(&mut self) -> Missing {
        let mut missing = self
            .metrics
            .take_missing(self.manifest.sample.unwrap_or(1.0));
        missing.add(std::mem::take(&mut self.unwritten));
        missing
    }

    pub fn add(&mut self, mut row: Row) {
        row.sample_share = self.manifest.sample;
        row.missing = self.take_missing();
        self.pending_missing.add(row.missing);
        self.encoder.add(&mut row, &mut self.pending);
        self.pending_rows += 1;
    }

    pub fn flush(&mut self) {
        if self.pending_rows > 0 {
            match self.write_pending() {
                Ok(()) => {
                    self.metrics.rows_written.inc_by(self.pending_rows);
                    if self.failing {
                        tracing::info!("writing rows again");
                    }
                    self.failing = false;
                }
                Err(cause) => {
                    self.metrics.dropped(DropReason::Disk, self.pending_rows);
                    self.unwritten.add(self.pending_missing);
                    self.unwritten.add(Missing {
                        dropped_requests: self.pending_rows as u32,
                        ..Missing::default()
                    });
                    self.encoder = journal::Encoder::default();
                    if !self.failing {
                        tracing::error!(
                            folder = %self.folder.display(),
                            %cause,
                            "cannot write; rows are dropped until the disk is back, and traffic is \
                             not affected"
                        );
                    }
                    self.failing = true;
                }
            }
            self.pending.clear();
            self.pending.shrink_to(1 << 20);
            self.pending_rows = 0;
            self.pending_missing = Missing::default();
        }
        let is_due = |journal: &Journal| {
            journal.writer.length >= self.rotation.bytes
                || journal.opened.elapsed() >= self.rotation.every
        };
        if self.journal.as_ref().is_some_and(is_due) {
            self.rotate();
        }
    }

    fn write_pending(&mut self) -> io::Result<()> {
        let journal = match &mut self.journal {
            Some(journal) => journal,
            None => self.journal.insert(open(&self.folder, &self.manifest)?),
        };
        let appended = journal.writer.append(&self.pending);
        match appended {
            Ok(()) => journal.rows += self.pending_rows,
            // Sealing shrinks what is there, and a new file may succeed where this one cannot.
            Err(_) if journal.rows > 0 => self.rotate(),
            Err(_) => {}
        }
        // The lines may refer to earlier ones, so they go into the same journal even if its folder
        // is gone. The journal is still open, and sealing creates the folder again.
        if self
            .journal
            .as_ref()
            .is_some_and(|journal| !journal.writer.is_in_place())
        {
            self.rotate();
        }
        appended
    }

    fn rotate(&mut self) {
        self.encoder = journal::Encoder::default();
        // If the sealing thread is gone, the journal stays on disk and the next start seals it.
        if let Some(journal) = self.journal.take() {
            let _ = self.finished.send(journal);
        }
    }

    pub fn close(mut self) {
        let missing = self.take_missing();
        if let Some(journal) = &mut self.journal {
            journal.missing_at_end = missing;
        }
        self.rotate();
        drop(self.finished);
        let _ = self.sealer.join();
    }
}

fn open(folder: &std::path::Path, manifest: &Manifest) -> io::Result<Journal> {
    store::create_folder(folder)?;
    loop {
        let writer =
            journal::Writer::create(journal::path_in(folder, &folder::new_stem()), manifest)?;
        // Before the lock, another recorder may have taken the empty file for an abandoned one.
        if writer.is_in_place() {
            return Ok(Journal {
                writer,
                rows: 0,
                opened: Instant::now(),
                missing_at_end: Missing::default(),
            });
        }
    }
}
