//! Moves finished files from the spool to S3, on a thread that nothing else waits for. A file keeps
//! its name and leaves the spool only once it has arrived, so any step can be repeated after an
//! outage or a kill.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::folder::is_recorders;
use super::metrics::Metrics;
use crate::store::s3::Object;
use crate::store::{self, Existing};

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Remote {
    /// `s3://bucket/prefix`.
    pub folder: PathBuf,
    /// How long a recorder that stops waits for its last uploads.
    pub timeout: Duration,
}

pub struct Uploader {
    spool: PathBuf,
    timeout: Duration,
    /// Dropping this sender tells the thread that no more files will come.
    closing: Sender<()>,
    /// Closes when the thread ends.
    ended: Receiver<()>,
}

pub fn waiting_in(spool: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = store::list(spool)
        .into_iter()
        .flatten()
        .filter(|path| is_recorders(path))
        .collect();
    files.sort();
    files
}

fn upload(file: &Path, folder: &Path) -> io::Result<()> {
    let content = match fs::File::open(file) {
        // Another recorder with this spool was quicker.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        content => content?,
    };
    Object::at(&folder.join(file.file_name().unwrap_or_default()))?
        .write(content, Existing::Replace)?;
    fs::remove_file(file).or_else(|cause| if file.exists() { Err(cause) } else { Ok(()) })
}

/// One file that cannot be read does not hold up the rest; a store that is down does.
fn upload_all(spool: &Path, folder: &Path, metrics: &Metrics) -> io::Result<()> {
    let mut result = Ok(());
    for file in waiting_in(spool) {
        match upload(&file, folder) {
            Ok(()) => drop(metrics.files_uploaded.inc()),
            Err(cause) if cause.raw_os_error().is_some() => result = Err(cause),
            Err(cause) => return Err(cause),
        }
    }
    result
}

impl Uploader {
    pub fn start(spool: PathBuf, remote: Remote, metrics: Arc<Metrics>) -> io::Result<Self> {
        let (closing, closed) = mpsc::channel();
        let (running, ended) = mpsc::channel();
        let uploader = Self {
            spool: spool.clone(),
            timeout: remote.timeout,
            closing,
            ended,
        };
        let work = move || {
            let _running = running;
            let mut pause = SHORTEST_PAUSE;
            let mut is_last = false;
            loop {
                match upload_all(&spool, &remote.folder, &metrics) {
                    Ok(()) if is_last => return,
                    Ok(()) => {
                        if pause > SHORTEST_PAUSE {
                            tracing::info!("uploading again");
                        }
                        pause = SHORTEST_PAUSE;
                    }
                    Err(cause) => {
                        metrics.upload_failures.inc();
                        if pause == SHORTEST_PAUSE {
                            tracing::warn!(
                                %cause,
                                "cannot upload; files wait in the spool, and traffic is not \
                                 affected"
                            );
                        }
                        pause = LONGEST_PAUSE.min(pause * 2);
                    }
                }
                if is_last {
                    thread::sleep(SHORTEST_PAUSE);
                }
                is_last = closed.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected);
            }
        };
        thread::Builder::new().name("upload".into()).spawn(work)?;
        Ok(uploader)
    }

    /// Waits for the last uploads; only briefly once `is_impatient`.
    pub fn finish(self, is_impatient: impl Fn() -> bool) {
        drop(self.closing);
        let began = Instant::now();
        while self.ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
            let timeout = if is_impatient() {
                self.timeout.min(Duration::from_secs(1))
            } else {
                self.timeout
            };
            if began.elapsed() >= timeout {
                let files = waiting_in(&self.spool).len();
                let spool = self.spool.display();
                tracing::warn!(
                    files,
                    %spool,
                    "not uploaded yet; a recorder with this spool will upload them"
                );
                return;
            }
        }
    }
}
