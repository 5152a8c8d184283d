//! Files that commands write. Each is owner-only, appears whole or not at all, and replaces nothing
//! unless the user asked for that.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::existing::Existing;
use super::s3::{Object, is_remote};
use super::{claim_folder, create_folder, ends_with_slash, fill_and_sync, is_hidden, list, remove};
use crate::error::{Error, Result};
use crate::seed;
use crate::spill::SpillVec;

/// Starts the name of a file that is still being written. A kill leaves it behind.
pub const DRAFT_PREFIX: &str = ".tailgate-";

/// What a file's name says that it is packed with.
#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of_path(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "gz" => Some(Self::Gzip),
            "zst" | "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }
}

type Fill<'a> = &'a dyn Fn(&mut (dyn Write + Send)) -> io::Result<()>;

/// A path that was found writable before the work began, so that a typo does not cost an hour's
/// run.
#[derive(Clone, Debug)]
pub struct Output {
    path: PathBuf,
    existing: Existing,
}

impl Output {
    pub fn claim(path: &Path, existing: Existing) -> Result<Self> {
        let output = Self {
            path: path.to_owned(),
            existing,
        };
        if output.is_stdout() {
            return Ok(output);
        }
        if path.is_dir() || ends_with_slash(path) {
            return Err(Error::in_file(
                path,
                "this is a folder. Give the name of a file to write",
            ));
        }
        let cannot = |cause| Error::of_access("create", path, &cause, "Choose a writable folder");
        let metadata = path.symlink_metadata().ok();
        let exists = metadata.is_some()
            || is_remote(path)
                && Object::at(path)
                    .and_then(|at| at.exists())
                    .map_err(cannot)?;
        if exists && existing == Existing::Keep {
            return Err(Error::in_file(
                path,
                "already exists. Choose another name, or add --force",
            ));
        }
        if metadata.is_some_and(|metadata| !metadata.is_file()) {
            return Err(Error::in_file(
                path,
                "this is not a plain file. Choose another name",
            ));
        }
        let folder = output.folder();
        let tried = if is_remote(path) {
            Object::at(folder).and_then(Object::try_writing)
        } else {
            create_folder(folder)
                .and_then(|()| tempfile::tempfile_in(folder))
                .map(drop)
        };
        tried.map_err(cannot)?;
        Ok(output)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// As `claim`. Not even `--force` lets a command write over one of its inputs, or two results
    /// into one file.
    pub fn claim_apart_from(others: &[PathBuf], path: &Path, existing: Existing) -> Result<Self> {
        let resolved = |path: &Path| {
            path.canonicalize()
                .or_else(|_| std::path::absolute(path))
                .ok()
        };
        if path != Path::new("-") && others.iter().any(|other| resolved(other) == resolved(path)) {
            return Err(Error::in_file(
                path,
                "this command already reads or writes that file. Choose another name",
            ));
        }
        Self::claim(path, existing)
    }

    pub fn existing(&self) -> Existing {
        self.existing
    }

    /// With `--force`, removes the earlier file at once, so that it is not taken for the result of
    /// work that is then cut short.
    pub fn remove_earlier(&self) -> Result<()> {
        if self.existing == Existing::Keep || self.is_stdout() {
            return Ok(());
        }
        let prefix = self.draft_prefix();
        for entry in fs::read_dir(self.folder()).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                remove(&entry.path())?;
            }
        }
        if super::exists(&self.path).unwrap_or(false) {
            remove(&self.path)
        } else {
            Ok(())
        }
    }

    /// The start of the name of this output's drafts. It holds a digest of the file's name, since
    /// the name itself may already have the greatest length allowed.
    fn draft_prefix(&self) -> String {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        format!("{DRAFT_PREFIX}{:08x}-", seed::of_text(&name) as u32)
    }

    pub fn is_stdout(&self) -> bool {
        self.path == Path::new("-") || self.path == Path::new("/dev/stdout")
    }

    fn folder(&self) -> &Path {
        self.path
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."))
    }

    /// Writes the file through `fill`. If that fails, `fill` is called again to keep the result in
    /// `TMPDIR`, since it may be an hour's measurement.
    pub fn write(&self, fill: impl Fn(&mut (dyn Write + Send)) -> io::Result<()>) -> Result<()> {
        let fill = |out: &mut (dyn Write + Send)| match Compression::of_path(&self.path) {
            None => fill(out),
            Some(Compression::Gzip) => {
                let mut packed =
                    BufWriter::new(flate2::write::GzEncoder::new(out, Default::default()));
                fill(&mut packed).and_then(|()| packed.into_inner()?.finish().map(drop))
            }
            Some(Compression::Zstd) => {
                let mut packed = BufWriter::new(zstd::Encoder::new(out, 0)?);
                fill(&mut packed).and_then(|()| packed.into_inner()?.finish().map(drop))
            }
        };
        let failed = |cause| Error::unwritable(&self.path, cause);
        if self.is_stdout() {
            let mut stdout = BufWriter::new(io::stdout());
            return match fill(&mut stdout).and_then(|()| stdout.flush()) {
                Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(failed(cause)),
                _ => Ok(()),
            };
        }
        if is_remote(&self.path) {
            let mut draft = SpillVec::default();
            fill(&mut draft).map_err(failed)?;
            let uploaded = Object::at(&self.path)
                .and_then(|object| object.write(draft.reader(), self.existing));
            return uploaded.map_err(|cause| self.keep_elsewhere(&cause, &fill));
        }
        let draft = tempfile::Builder::new()
            .prefix(&self.draft_prefix())
            .tempfile_in(self.folder());
        let draft = draft.and_then(|draft| fill_and_sync(draft.as_file(), fill).map(|()| draft));
        let draft = draft.map_err(|cause| self.keep_elsewhere(&cause, &fill))?;
        let placed = match self.existing {
            Existing::Keep => draft.persist_noclobber(&self.path),
            Existing::Replace => draft.persist(&self.path),
        };
        placed
            .map(drop)
            .map_err(|refusal| match refusal.file.keep() {
                Ok((_, kept)) => Error::runtime(format!(
                    "cannot write {}: {}. The result is kept in {}",
                    self.path.display(),
                    refusal.error,
                    kept.display()
                )),
                Err(_) => failed(refusal.error),
            })
    }

    fn keep_elsewhere(&self, cause: &io::Error, fill: Fill) -> Error {
        let keep = || {
            let name = format!("-{}", self.path.file_name().unwrap_or_default().display());
            let file = tempfile::Builder::new()
                .prefix("tailgate-")
                .suffix(&name)
                .tempfile()?;
            fill_and_sync(file.as_file(), fill)?;
            Ok(format!(
                "The result is kept in {}",
                file.keep()?.1.display()
            ))
        };
        let kept = keep().unwrap_or_else(|cause: io::Error| {
            format!(
                "Nor could it be kept in TMPDIR: {}. Check the free space of both",
                plainly(&cause)
            )
        });
        Error::runtime(format!(
            "cannot write {}: {}. {kept}",
            self.path.display(),
            plainly(cause)
        ))
    }

    pub fn write_text(&self, text: &str) -> Result<()> {
        self.write(|out| out.write_all(text.as_bytes()))
    }
}

/// The error's text without the prefix that the Parquet library adds.
fn plainly(cause: &io::Error) -> String {
    cause.to_string().trim_start_matches("External: ").into()
}

/// A folder for the several files of one command.
pub struct OutputFolder {
    path: PathBuf,
    existing: Existing,
}

impl OutputFolder {
    /// Whether the folder holds anything but the file called `except`.
    pub fn is_occupied(path: &Path, except: &str) -> bool {
        if is_remote(path) {
            list(path).is_ok_and(|objects| objects.iter().any(|object| !is_hidden(object)))
        } else {
            fs::read_dir(path)
                .is_ok_and(|entries| entries.flatten().any(|entry| entry.file_name() != except))
        }
    }

    pub fn claim(path: &Path, existing: Existing) -> Result<Self> {
        if existing == Existing::Keep && Self::is_occupied(path, "") {
            return Err(Error::in_file(
                path,
                "already exists and is not empty. Choose another folder, or add --force",
            ));
        }
        claim_folder(path)?;
        Ok(Self {
            path: path.to_owned(),
            existing,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// With `--force`, removes what an earlier command left, so that no old run or verdict stands
    /// among the new. Files that `is_ours` does not name stay, and so do the command's own
    /// `inputs`.
    pub fn remove_earlier(&self, is_ours: impl Fn(&str) -> bool, inputs: &[PathBuf]) -> Result<()> {
        let resolved = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let files = list(&self.path).map_err(|cause| Error::unreadable(&self.path, &cause))?;
        if self.existing == Existing::Keep {
            return Ok(());
        }
        for file in &files {
            let is_input = inputs.iter().any(|input| resolved(input) == resolved(file));
            if !is_input
                && file
                    .file_name()
                    .and_then(|name| name.to_str())
                    .is_some_and(&is_ours)
            {
                remove(file)?;
            }
        }
        Ok(())
    }

    pub fn file(&self, name: &str) -> Output {
        Output {
            path: self.path.join(name),
            existing: self.existing,
        }
    }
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
        assert_eq!(
            fs::read_to_string(message.rsplit_once("kept in ").unwrap().1).unwrap(),
            "ours"
        );
    }
}
