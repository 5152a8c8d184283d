//! The temporary file, in pages. It has no name, so no kill can leave it behind.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result};

pub const PAGE_BYTES: usize = 64 << 10;

static IS_MEASURING: AtomicBool = AtomicBool::new(false);
/// The temporary file. If it cannot be made, as under a read-only root, everything stays in memory.
static FILE: LazyLock<io::Result<File>> = LazyLock::new(tempfile::tempfile);
static SPACE: Mutex<Space> = Mutex::new(Space {
    pages: 0,
    free: Vec::new(),
});

struct Space {
    pages: u32,
    free: Vec<u32>,
}

fn space() -> MutexGuard<'static, Space> {
    SPACE.lock().unwrap_or_else(PoisonError::into_inner)
}

struct DiskFailure(String);

fn fail(cause: &io::Error) -> ! {
    panic::resume_unwind(Box::new(DiskFailure(cause.to_string())))
}

/// Runs `work`, and turns a failure of the temporary file into its error.
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        match payload.downcast::<DiskFailure>() {
            Ok(failure) => Err(Error::runtime(format!(
                "cannot keep a large table in {}: {}. Free some space there, or set TMPDIR to a \
                 folder that has more",
                std::env::temp_dir().display(),
                failure.0
            ))),
            Err(other) => panic::resume_unwind(other),
        }
    })
}

/// A page of the file. Dropping it frees it for another.
pub struct Page(u32);

impl Page {
    /// Writes the bytes to a free page. `None` if they must stay in memory.
    pub fn holding(bytes: &[u8]) -> Option<Self> {
        let file = FILE.as_ref().ok()?;
        let mut space = space();
        let page = Self(space.free.pop().unwrap_or_else(|| {
            space.pages += 1;
            space.pages - 1
        }));
        drop(space);
        match file.write_all_at(bytes, page.position(0)) {
            Ok(()) => Some(page),
            Err(_) if IS_MEASURING.load(Relaxed) => None,
            Err(cause) => fail(&cause),
        }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        file()
            .read_exact_at(bytes, self.position(offset))
            .unwrap_or_else(|cause| fail(&cause));
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        file()
            .write_all_at(bytes, self.position(offset))
            .unwrap_or_else(|cause| fail(&cause));
    }

    fn position(&self, offset: usize) -> u64 {
        u64::from(self.0) * PAGE_BYTES as u64 + offset as u64
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        space().free.push(self.0);
    }
}

/// Opens the file before connections take every descriptor. From then on, data that the disk cannot
/// take stays in memory, because that is better than losing a measurement.
pub fn prepare_for_a_run() {
    LazyLock::force(&FILE);
    IS_MEASURING.store(true, Relaxed);
}

fn file() -> &'static File {
    FILE.as_ref().unwrap_or_else(|cause| fail(cause))
}
