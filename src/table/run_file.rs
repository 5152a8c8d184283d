//! Where a run goes: into a journal while it lasts, and into its own file at the end.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use super::export::{self, Format};
use super::journal;
use crate::error::{Error, Result};
use crate::store::s3::is_remote;
use crate::store::{Existing, Output};
use crate::trace::{Manifest, Table};

#[derive(Clone)]
pub struct RunFile(Output);

impl RunFile {
    /// Refuses a name that an unfinished run has, as `Output::claim` does one that a finished run
    /// has.
    pub fn claim(output: Output) -> Result<Self> {
        let path = output.path();
        Format::of_path(path)?;
        match File::open(journal::path_for(path)) {
            Ok(journal) if journal.try_lock_shared().is_err() => Err(Error::in_file(
                path,
                "another run is writing it. Choose another name",
            )),
            Ok(_) if output.existing() == Existing::Keep => Err(Error::in_file(
                path,
                "an unfinished run has this name, and `tailgate report` reads it. Choose another \
                 name, or add --force",
            )),
            _ => Ok(Self(output)),
        }
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Removes the run that `--force` replaces, which after a kill would pass for this one, and
    /// opens the journal. S3 has none, since an object cannot grow.
    pub fn begin(&self, manifest: &Manifest) -> Result<Option<journal::Writer>> {
        self.0.remove_earlier()?;
        if is_remote(self.path()) {
            return Ok(None);
        }
        let create = || {
            if self.0.existing() == Existing::Replace {
                self.remove_journal()?;
            }
            journal::Writer::create(journal::path_for(self.path()), manifest)
        };
        create()
            .map(Some)
            .map_err(|cause| Error::unwritable(self.path(), cause))
    }

    /// The journal stays if the file cannot be written.
    pub fn store(&self, run: &mut Table) -> Result<()> {
        let format = Format::of_path(self.path())?;
        self.0.write(|file| export::write(run, format, file))?;
        run.origin = self.path().display().to_string();
        // Readers prefer the finished file, so a journal that stays does no harm.
        let _ = self.remove_journal();
        Ok(())
    }

    fn remove_journal(&self) -> io::Result<()> {
        match fs::remove_file(journal::path_for(self.path())) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}
