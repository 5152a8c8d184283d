//! Files that commands write. Each is owner-only, appears whole or not at all, and replaces nothing
//! unless the user asked for that.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Existing {
    Keep,
    Replace,
}

/// A path that was found writable before the work began, so that a typo does not cost an hour's run.
#[derive(Clone, Debug)]
pub struct Output {
    path: PathBuf,
    existing: Existing,
}

impl Output {
    pub fn claim(path: &Path, existing: Existing) -> Result<Self> {
        let output = Self { path: path.to_owned(), existing };
        if output.is_stdout() {
            return Ok(output);
        }
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(Error::in_file(path, "this is a folder. Give the name of a file to write"));
        }
        if let Ok(found) = path.symlink_metadata() {
            if existing == Existing::Keep {
                return Err(Error::in_file(path, "already exists. Choose another name, or add --force"));
            }
            if !found.is_file() {
                return Err(Error::in_file(path, "this is not a plain file. Choose another name"));
            }
        }
        create_folder(output.folder()).and_then(|()| tempfile::tempfile_in(output.folder())).map_err(
            |cause| {
                Error::input(format!("cannot create {}: {cause}. Choose a writable folder", path.display()))
            },
        )?;
        Ok(output)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_stdout(&self) -> bool {
        self.path == Path::new("-") || self.path == Path::new("/dev/stdout")
    }

    fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    pub fn write(&self, fill: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>) -> Result<()> {
        let failed = |cause| Error::unwritable(&self.path, cause);
        if self.is_stdout() {
            let mut stdout = BufWriter::new(io::stdout());
            return match fill(&mut stdout).and_then(|()| stdout.flush()) {
                Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(failed(cause)),
                _ => Ok(()),
            };
        }
        let draft =
            tempfile::Builder::new().prefix(".tailgate-").tempfile_in(self.folder()).map_err(failed)?;
        fill_and_sync(draft.as_file(), fill).map_err(failed)?;
        let placed = match self.existing {
            Existing::Keep => draft.persist_noclobber(&self.path),
            Existing::Replace => draft.persist(&self.path),
        };
        placed.map(drop).map_err(|refusal| match refusal.file.keep() {
            Ok((_, kept)) => Error::runtime(format!(
                "cannot write {}: {}. The result is kept in {}",
                self.path.display(),
                refusal.error,
                kept.display()
            )),
            Err(_) => failed(refusal.error),
        })
    }

    pub fn write_text(&self, text: &str) -> Result<()> {
        self.write(|out| out.write_all(text.as_bytes()))
    }
}

/// A folder for the several files of one command.
pub struct OutputFolder {
    path: PathBuf,
    existing: Existing,
}

impl OutputFolder {
    pub fn claim(path: &Path, existing: Existing) -> Result<Self> {
        let occupied = fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
        if occupied && existing == Existing::Keep {
            return Err(Error::in_file(
                path,
                "already exists and is not empty. Choose another folder, or add --force",
            ));
        }
        claim_folder(path)?;
        Ok(Self { path: path.to_owned(), existing })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self, name: &str) -> Output {
        Output { path: self.path.join(name), existing: self.existing }
    }
}

/// Makes sure that files can be created in a folder, whatever it already holds.
pub fn claim_folder(path: &Path) -> Result<()> {
    create_folder(path).and_then(|()| tempfile::tempfile_in(path)).map(drop).map_err(|cause| {
        Error::input(format!("cannot write into {}: {cause}. Choose a writable folder", path.display()))
    })
}

pub fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn fill_and_sync(
    file: &File,
    fill: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffered = BufWriter::with_capacity(1 << 16, file);
    fill(&mut buffered)?;
    buffered.flush()?;
    file.sync_all()
}

/// Reads a small file that a flag names, such as a key or a certificate.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|cause| Error::unreadable(path, &cause))
}

/// Turns UTF-8 or UTF-16, with or without a byte-order mark, into plain UTF-8.
pub fn decoded(bytes: impl io::Read) -> impl io::Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    io::read_to_string(decoded(read(path)?.as_slice()))
        .map_err(|_| Error::in_file(path, "this is not text. Save it as UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_appears_during_the_work_is_kept_and_so_is_the_result() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.parquet");
        let output = Output::claim(&path, Existing::Keep).unwrap();
        fs::write(&path, "theirs").unwrap();
        let message = output.write_text("ours").unwrap_err().to_string();
        assert_eq!(fs::read_to_string(&path).unwrap(), "theirs");
        assert_eq!(fs::read_to_string(message.rsplit_once("kept in ").unwrap().1).unwrap(), "ours");
    }
}
