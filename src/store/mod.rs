//! Reading and writing, on a disk or in S3. Any path that a user gives may be either.

mod existing;
mod output;
pub mod s3;
pub mod toml_file;

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub use existing::Existing;
pub use output::{Compression, DRAFT_PREFIX, Output, OutputFolder};
use s3::{Object, is_remote};

use crate::error::{Error, Result};

/// The limit on a file that is read whole.
const MAX_WHOLE_BYTES: u64 = 1 << 30;

/// Opens a file or an object for reading. `-` is standard input.
pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    Ok(if is_remote(path) {
        Box::new(Object::at(path)?.reader()?)
    } else {
        Box::new(File::open(path)?)
    })
}

pub fn exists(path: &Path) -> io::Result<bool> {
    if is_remote(path) {
        Object::at(path)?.exists()
    } else {
        path.try_exists()
    }
}

/// Removes a file or an object. It is no error if there is none.
pub fn remove(path: &Path) -> Result<()> {
    let removed = if is_remote(path) {
        Object::at(path).and_then(|at| at.remove())
    } else {
        fs::remove_file(path)
    };
    match removed {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::of_access(
            "remove",
            path,
            &cause,
            "Choose another folder",
        )),
        _ => Ok(()),
    }
}

pub fn ends_with_slash(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/")
}

/// Whether the path is a folder. In S3 that is a prefix which some object has.
pub fn is_folder(path: &Path) -> io::Result<bool> {
    if !is_remote(path) {
        return Ok(path.is_dir());
    }
    let object = Object::at(path)?;
    Ok(ends_with_slash(path) || !object.exists()? && !object.list()?.is_empty())
}

/// The files in a folder.
pub fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if is_remote(folder) {
        return Object::at(folder)?.list();
    }
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    entries
        .filter(|path: &io::Result<PathBuf>| !path.as_ref().is_ok_and(|path| path.is_dir()))
        .collect()
}

/// The files in the subfolders of a folder, at any depth. Hidden folders are passed over, and a
/// folder that links lead to is listed once.
pub fn list_below(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let real = |path: &Path| fs::canonicalize(path).unwrap_or(path.into());
    let mut seen = std::collections::HashSet::from([real(folder)]);
    let mut unlisted = std::collections::VecDeque::from([folder.to_path_buf()]);
    let mut files = Vec::new();
    while let Some(folder) = unlisted.pop_front() {
        for subfolder in subfolders(&folder)? {
            if !is_hidden(&subfolder) && seen.insert(real(&subfolder)) {
                files.extend(list(&subfolder)?);
                unlisted.push_back(subfolder);
            }
        }
    }
    Ok(files)
}

fn subfolders(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if is_remote(folder) {
        return Object::at(folder)?.prefixes();
    }
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    let mut folders = Vec::from_iter(
        entries
            .iter()
            .map(fs::DirEntry::path)
            .filter(|path| path.is_dir()),
    );
    folders.sort();
    Ok(folders)
}

/// Whether a path on a disk is a pipe, a device or a broken link. Opening a pipe may wait for ever.
pub fn is_special(path: &Path) -> bool {
    !is_remote(path) && !path.is_file() && path.symlink_metadata().is_ok()
}

pub fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Makes sure that files can be created in a folder, whatever it already holds.
pub fn claim_folder(path: &Path) -> Result<()> {
    try_writing_in(path)
        .map_err(|cause| Error::of_access("write into", path, &cause, "Choose a writable folder"))
}

fn try_writing_in(folder: &Path) -> io::Result<()> {
    if is_remote(folder) {
        return Object::at(folder)?.try_writing();
    }
    create_folder(folder)?;
    tempfile::tempfile_in(folder).map(drop)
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
    read_whole(path, open(path))
}

/// Reads all of `file`, which is what `path` gave.
pub fn read_whole(path: &Path, file: io::Result<Box<dyn Read>>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = file.and_then(|file| file.take(MAX_WHOLE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Error::unreadable(path, &cause))? as u64 > MAX_WHOLE_BYTES {
        return Err(Error::in_file(
            path,
            "it is over the limit of 1 GiB. Give a smaller file",
        ));
    }
    Ok(bytes)
}

/// Turns UTF-8 or UTF-16, with or without a byte-order mark, into plain UTF-8.
pub fn decoded(bytes: impl io::Read) -> impl io::Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

/// Unpacks gzip and zstd, and passes anything else on.
pub fn decompressed(file: Box<dyn Read>) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(1 << 16, file);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    })
}

/// Gives `parse` a file's text and its extension in lower case, and names the file in any
/// complaint.
pub fn parse_text<T>(
    path: &Path,
    parse: impl FnOnce(&str, &str) -> Result<T, String>,
) -> Result<T> {
    let text = io::read_to_string(decoded(read(path)?.as_slice()))
        .map_err(|_| Error::in_file(path, "this is not text. Save it as UTF-8"))?;
    let extension = path
        .extension()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    parse(&text, &extension).map_err(|problem| Error::in_file(path, problem))
}
