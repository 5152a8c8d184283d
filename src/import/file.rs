//! Reads one file, ours or foreign. Formats are told apart by content, never by name.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use aws_lc_rs::digest;

use super::formats::table::COLUMN_OF_EXPORTS;
use super::hints::ReadOptions;
use super::importer::Importer;
use super::merge::Scanned;
use super::pseudonyms;
use super::records::columnar;
use crate::error::{Error, ReadError, Result};
use crate::table::content::Content;
use crate::table::{journal, parquet};

use crate::trace::{Row, Table};
use crate::units::counted;
use crate::{progress, seed, store};

const PARQUET_MAGIC: &[u8] = b"PAR1";

/// Takes each row in turn, and may change it.
pub type Sink<'a> = &'a mut dyn FnMut(&mut Row);

/// The rows of our own Parquet go to `sink`. Those of any other file wait in `importer`, since
/// further files may repeat them.
pub fn read(
    path: &Path,
    options: &ReadOptions,
    importer: &mut Importer,
    sink: Sink,
) -> Result<Table<Scanned>> {
    let unreadable = |cause: io::Error| Error::unreadable(path, &cause);
    let in_file = |problem| Error::in_file(path, problem);
    let mut stream = store::open(path).map_err(unreadable)?;
    if let Ok(metadata) = path.metadata()
        && metadata.is_file()
    {
        stream = Box::new(progress::bar("reading", metadata.len()).wrap_read(stream));
    }
    let mut stream = Hashed::new(store::decompressed(stream).map_err(unreadable)?);
    let mut magic = Vec::new();
    let start = stream.by_ref().take(4).read_to_end(&mut magic);
    start.map_err(|cause| in_file(cause.into()))?;
    let mut whole = magic.as_slice().chain(&mut stream);
    if magic != PARQUET_MAGIC {
        let opened = importer.read_text(store::decoded(whole)).map_err(in_file)?;
        return importer.end(opened, stream.finish()).map_err(in_file);
    }
    let content = match plain_parquet(path) {
        Some(file) => {
            // The rows are read from the file itself, so this pass is only for the checksum.
            let mut rest = BufReader::with_capacity(1 << 17, &mut whole);
            io::copy(&mut rest, &mut io::sink()).and_then(|_| Content::of_file(file))
        }
        None => Content::copied_from(whole),
    };
    read_parquet(
        content.map_err(unreadable)?,
        stream.finish(),
        options,
        importer,
        sink,
    )
    .map_err(in_file)
}

fn read_parquet(
    content: Content,
    checksum: String,
    options: &ReadOptions,
    importer: &mut Importer,
    sink: Sink,
) -> Result<Table<Scanned>, ReadError> {
    let reader = parquet::Reader::new(content)?;
    let manifest = reader.manifest()?;
    if !is_read_as_ours(&reader, options) {
        let opened = importer.read_parquet(&reader)?;
        return importer.end(opened, checksum);
    }
    let mut rows = Scanned::default();
    let is_export = reader
        .column_names()
        .iter()
        .any(|name| name == COLUMN_OF_EXPORTS);
    reader.scan(seed::of_text(&checksum), options.detail, &mut |row| {
        if !is_export {
            let shape = &mut row.shape;
            for name in [
                &mut shape.session,
                &mut shape.agent_hash,
                &mut shape.parent_agent_hash,
            ] {
                *name = name.map(|name| importer.key.of_name(&name.to_string()));
            }
            importer.pseudonyms.apply(row);
        }
        if let Some(replica) = &mut row.served.replica {
            *replica =
                pseudonyms::of_replica(replica, &importer.key, &options.hints.replica_patterns);
            importer.pseudonyms.name_replica(row);
        }
        rows.add(row, &manifest);
        sink(row);
    })?;
    let has_only_a_sample_of_gaps = !options.detail.gaps;
    Ok(Table {
        rows,
        manifest,
        checksum,
        has_only_a_sample_of_gaps,
        ..Table::default()
    }
    .with_manifest_from_rows())
}

/// Whether `read` will give the rows in order of arrival. Any fault is left for it to report.
pub fn is_in_order(path: &Path, options: &ReadOptions) -> bool {
    let Some(Ok(content)) = plain_parquet(path).map(Content::of_file) else {
        return false;
    };
    let Ok(reader) = parquet::Reader::unverified(content) else {
        return false;
    };
    is_read_as_ours(&reader, options) && reader.is_in_order().unwrap_or(false)
}

/// A table that was made by hand with our names may count cached tokens in its own way.
fn is_read_as_ours(reader: &parquet::Reader, options: &ReadOptions) -> bool {
    let names = reader.column_names();
    let has_own_cache_counts = names.iter().any(|name| name.contains("cache"))
        && !names
            .iter()
            .any(|name| name == "outcome" || name == COLUMN_OF_EXPORTS);
    reader.is_ours() && options.hints.columns.is_empty() && !has_own_cache_counts
}

/// Whether a file on a disk is a run of ours.
pub fn is_a_run(path: &Path) -> bool {
    let reader = || parquet::Reader::unverified(Content::of_file(plain_parquet(path)?).ok()?).ok();
    reader().is_some_and(|reader| {
        reader
            .manifest()
            .is_ok_and(|manifest| manifest.replay.is_some())
    })
}

pub fn read_journal(path: &Path, file: impl Read, sink: Sink) -> Result<Table<Scanned>> {
    let mut hashed = Hashed::new(file);
    let mut reader = journal::Reader::new(BufReader::new(&mut hashed))
        .map_err(|problem| Error::in_file(path, problem))?;
    let mut table: Table<Scanned> = Table {
        manifest: reader.manifest.clone(),
        ..Table::default()
    };
    while let Some(mut row) = reader
        .next_row()
        .map_err(|cause| Error::unreadable(path, &cause))?
    {
        if row.run.replay_version.is_some() && table.manifest.replay.is_none() {
            return Err(Error::in_file(
                path,
                "its first line, which says how much of the run is missing, is damaged. Run it \
                 again, with --force",
            ));
        }
        table.rows.add(&mut row, &table.manifest);
        sink(&mut row);
    }
    let path = path.display();
    if reader.damaged_lines > 0 {
        table.notes.push(format!(
            "{path}: left out {}",
            counted(reader.damaged_lines, "damaged line")
        ));
    }
    if reader.unknown_lines > 0 {
        let rows = counted(reader.unknown_lines, "row");
        table.notes.push(format!(
            "{path}: left out {rows} that only a later release of tailgate can read"
        ));
    }
    if reader.partly_read_lines > 0 {
        let rows = counted(reader.partly_read_lines, "row");
        table.notes.push(format!(
            "{path}: left out a column of {rows} that this release does not know"
        ));
    }
    table.checksum = hashed.finish();
    Ok(table)
}

/// The file, if it can be read in any order and is not compressed as a whole. A pipe is not opened
/// twice.
fn plain_parquet(path: &Path) -> Option<File> {
    if !path.is_file() {
        return None;
    }
    let mut file = File::open(path).ok()?;
    let mut magic = [0; 4];
    (file.read_exact(&mut magic).is_ok() && magic == PARQUET_MAGIC).then_some(file)
}

/// Gives `parse` a file's text and its extension in lower case. It is unpacked, and Parquet becomes
/// JSON lines.
pub fn parse_as_text<T>(
    path: &Path,
    parse: impl FnOnce(&str, &str) -> Result<T, String>,
) -> Result<T> {
    let bytes = store::read_whole(path, store::open(path).and_then(store::decompressed))?;
    let name = path.to_string_lossy().to_lowercase();
    let extension = name
        .rsplit('.')
        .find(|part| !["gz", "zst"].contains(part))
        .unwrap_or_default();
    let parsed = || {
        if !bytes.starts_with(PARQUET_MAGIC) {
            let text = io::read_to_string(store::decoded(bytes.as_slice()));
            return Ok(parse(
                &text.map_err(|_| "this is not text. Save it as UTF-8")?,
                extension,
            )?);
        }
        let reader = parquet::Reader::new(Content::copied_from(bytes.as_slice())?)?;
        let lines: String = columnar::json_lines(&reader, |_| true)?.collect::<Result<_, _>>()?;
        Ok(parse(&lines, "jsonl")?)
    };
    parsed().map_err(|problem: ReadError| Error::in_file(path, problem))
}

/// Computes a checksum of what is read, so that a pipe needs only one pass. On a processor without
/// SHA instructions, this library's assembly is much faster than the `sha2` crate.
struct Hashed<R> {
    source: R,
    digest: digest::Context,
}

impl<R> Hashed<R> {
    fn new(source: R) -> Self {
        Self {
            source,
            digest: digest::Context::new(&digest::SHA256),
        }
    }

    fn finish(self) -> String {
        hex::encode(self.digest.finish().as_ref())
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.digest.update(&buffer[..length]);
        Ok(length)
    }
}
