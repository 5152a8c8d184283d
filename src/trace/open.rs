//! Opens whatever a command is given as a trace: a file of ours, a folder, or a foreign format.
//! Formats are told apart by content, never by name.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::formats::{self, Hints};
use super::parquet::Content;
use super::{Manifest, Names, Row, Table, classes, journal, names, parquet, sort_by_arrival};
use crate::error::{Error, Result};
use crate::{seed, store, units};

/// These first rows have their gaps whatever the `Detail`, since they show how the server cuts its chunks.
pub const GAP_SAMPLE_ROWS: usize = 2048;

/// Which of the large list columns a command needs.
#[derive(Clone, Copy, Debug)]
pub struct Detail {
    pub gaps: bool,
    /// With the rest of what a comparison does not read.
    pub prefix_hashes: bool,
}

impl Detail {
    pub const ALL: Self = Self { gaps: true, prefix_hashes: true };

    pub fn includes(self, column: &str) -> bool {
        match column {
            "gaps_us" => self.gaps,
            // What only a replay or a copy has a use for goes with the hashes.
            "prefix_hashes" | "part_bytes" | "image_widths" | "image_heights" | "reply_hash"
            | "block_tokens" | "session" | "parent_id" | "tool_choice" | "structured" | "reasoning"
            | "server_state" | "reasoning_tokens" | "first_text_us" | "adapter" | "base64" | "dimensions"
            | "options" => self.prefix_hashes,
            _ => true,
        }
    }
}

#[derive(Clone, Debug)]
pub struct ReadOptions {
    pub hints: Hints,
    pub detail: Detail,
}

const MAX_PARQUET_IN_MEMORY: u64 = 4 << 30;

pub fn open(path: &Path, options: &ReadOptions) -> Result<Table> {
    let is_folder = store::is_folder(path).map_err(|cause| Error::unreadable(path, &cause))?;
    let mut table = if is_folder { read_folder(path, options)? } else { read_file(path, options)? };
    if table.rows.is_empty() {
        return Err(Error::in_file(
            path,
            "it holds no requests. Record some traffic, or check the file's content",
        ));
    }
    sort_by_arrival(&mut table.rows);
    table.notes.extend(names::remove_keys(&mut table.rows));
    let mut names = Names::default();
    for row in table.rows.iter_mut().filter(|row| row.class.is_empty()) {
        row.class = names.get(&classes::automatic(row));
    }
    table.origin = path.display().to_string();
    Ok(table)
}

/// Opens several inputs as one table. A row that two of them hold is kept once.
pub fn open_all(paths: &[PathBuf], options: &ReadOptions) -> Result<Table> {
    let mut table = merge(paths.iter().map(|path| open(path, options)).collect::<Result<_>>()?);
    sort_by_arrival(&mut table.rows);
    if paths.len() > 1 {
        let (before, mut seen) = (table.rows.len(), HashSet::new());
        table.rows.retain(|row| seen.insert((row.key(), row.arrival)));
        if table.rows.len() < before {
            table.notes.push(format!(
                "kept {} once that several inputs hold",
                units::counted(before - table.rows.len(), "row")
            ));
        }
    }
    table.origin = paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ");
    Ok(table)
}

fn merge(mut tables: Vec<Table>) -> Table {
    if tables.len() <= 1 {
        return tables.pop().unwrap_or_default();
    }
    let keys: BTreeSet<_> =
        tables.iter().filter_map(|table| table.manifest.key_fingerprint.clone()).collect();
    let checksums: BTreeSet<_> = tables.iter().map(|table| table.checksum.as_str()).collect();
    let mut merged = Table {
        manifest: tables[0].manifest.clone(),
        checksum: seed::hex(&Sha256::digest(checksums.into_iter().collect::<String>())),
        ..Table::default()
    };
    merged.has_only_a_sample_of_gaps = tables.iter().any(|table| table.has_only_a_sample_of_gaps);
    // A journal that has no row yet says nothing about the traffic.
    let mut shares = tables.iter().filter(|table| !table.rows.is_empty()).map(|table| &table.manifest);
    if let Some(first) = shares.next() {
        // Samples of one size differ a little in the share of the work that they hold.
        let differs =
            |other: &Manifest| (other.sample.unwrap_or(1.0) / first.sample.unwrap_or(1.0) - 1.0).abs() > 0.02;
        merged.manifest.mixed_samples =
            first.mixed_samples || shares.any(|other| other.mixed_samples || differs(other));
        merged.manifest.sample = first.sample.filter(|_| !merged.manifest.mixed_samples);
    }
    if merged.manifest.mixed_samples {
        merged.notes.push("the inputs kept different shares of their traffic, so a sweep of them cannot size a fleet without --peak-rate".into());
    }
    if let Some(replay) = &mut merged.manifest.replay {
        replay.planned =
            tables.iter().filter_map(|table| table.manifest.replay.as_ref()).map(|part| part.planned).sum();
        replay.not_reproduced.clear();
        let parts = tables.iter().filter_map(|table| table.manifest.replay.as_ref());
        for (what, requests) in parts.flat_map(|part| &part.not_reproduced) {
            *replay.not_reproduced.entry(what.clone()).or_default() += requests;
        }
        // Shards saw one server. The readings of separate runs do not add up.
        replay
            .telemetry
            .take_if(|_| tables.iter().flat_map(|table| table.rows.first()).any(|row| row.shard.is_none()));
    }
    merged.rows.reserve_exact(tables.iter().map(|table| table.rows.len()).sum());
    for table in tables {
        merged.rows.extend(table.rows);
        merged.notes.extend(table.notes);
    }
    merged.notes.dedup();
    if keys.len() > 1 {
        merged.manifest.key_fingerprint = None;
        merged.notes.push(format!(
            "the files were hashed with {} different keys, so prefixes and conversations that span them are lost. Give every recorder the same --hash-key-file",
            keys.len()
        ));
    }
    merged
}

/// Reads a folder, also while recorders write to it.
fn read_folder(folder: &Path, options: &ReadOptions) -> Result<Table> {
    let list =
        || store::list(folder).map(BTreeSet::from_iter).map_err(|cause| Error::unreadable(folder, &cause));
    // A journal becomes Parquet before it is removed. Reading the journals first and listing the
    // Parquet files afterwards therefore sees every row, and the names tell which were seen twice.
    let listed: BTreeSet<PathBuf> = list()?;
    let mut journals = Vec::new();
    for (path, sealed) in listed.iter().filter_map(|path| Some((path, journal::sealed_path(path)?))) {
        match read_journal(path) {
            Ok(table) => journals.push((sealed, table)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::unreadable(path, &cause)),
        }
    }
    let listed: BTreeSet<PathBuf> = list()?;
    let visible = listed.iter().filter(|path| !store::is_hidden(path));
    let (parquet, others): (Vec<_>, Vec<_>) =
        visible.partition(|path| path.extension().is_some_and(|ext| ext == "parquet"));
    let is_table = |path: &&PathBuf| {
        path.extension()
            .is_some_and(|ext| ["csv", "tsv", "json", "jsonl", "gz", "zst"].iter().any(|known| ext == *known))
    };
    let files = if parquet.is_empty() && journals.is_empty() {
        others.into_iter().filter(is_table).collect()
    } else {
        parquet
    };
    let mut tables = Vec::new();
    for path in files {
        match read_file(path, options) {
            Ok(table) => tables.push(table),
            // Retention removed it since the listing.
            Err(_) if !list()?.contains(path) => {}
            Err(error) => return Err(error),
        }
    }
    tables
        .extend(journals.into_iter().filter(|(sealed, _)| !listed.contains(sealed)).map(|(_, table)| table));
    Ok(merge(tables))
}

fn read_journal(path: &Path) -> io::Result<Table> {
    let mut hashed = Hashed::new(store::open(path)?);
    let mut reader = journal::Reader::new(BufReader::new(&mut hashed))?;
    let mut table = Table { manifest: reader.manifest.clone(), ..Table::default() };
    loop {
        let rows = reader.next_rows()?;
        if rows.is_empty() {
            break;
        }
        table.rows.extend(rows);
    }
    if reader.damaged_lines > 0 {
        table.notes.push(format!(
            "{}: left out {}",
            path.display(),
            units::counted(reader.damaged_lines, "damaged line")
        ));
    }
    table.checksum = hashed.finish();
    Ok(table)
}

fn read_file(path: &Path, options: &ReadOptions) -> Result<Table> {
    let unreadable = |cause: io::Error| Error::unreadable(path, &cause);
    let mut content = Hashed::new(decompressed(store::open(path).map_err(unreadable)?).map_err(unreadable)?);
    let mut magic = Vec::new();
    content.by_ref().take(4).read_to_end(&mut magic).map_err(unreadable)?;
    let in_file = |problem| Error::in_file(path, problem);
    let mut table = if magic == b"PAR1" {
        let stored = match plain_parquet(path) {
            Some(file) => io::copy(&mut BufReader::with_capacity(1 << 17, &mut content), &mut io::sink())
                .map(|_| Content::OnDisk(file.into())),
            None => {
                match content.by_ref().take(MAX_PARQUET_IN_MEMORY).read_to_end(&mut magic) {
                    Ok(bytes) if bytes as u64 == MAX_PARQUET_IN_MEMORY => {
                        return Err(in_file("Parquet from a pipe, an archive or S3 is limited to 4 GiB. Give it as a plain file".into()));
                    }
                    read => read.map(|_| Content::InMemory(magic.into())),
                }
            }
        };
        let reader = parquet::Reader::new(stored.map_err(unreadable)?).map_err(in_file)?;
        let manifest = reader.manifest().map_err(in_file)?;
        if reader.is_ours() && options.hints.columns.is_empty() {
            let rows = reader.rows(seed::of_text(&content.finish()), options.detail).map_err(in_file)?;
            let has_only_a_sample_of_gaps = !options.detail.gaps;
            return Ok(Table {
                rows,
                manifest,
                checksum: content.finish(),
                has_only_a_sample_of_gaps,
                ..Table::default()
            });
        }
        formats::read_parquet(reader, &options.hints).map_err(in_file)?
    } else {
        formats::read_text(store::decoded(magic.as_slice().chain(&mut content)), &options.hints)
            .map_err(in_file)?
    };
    table.table.checksum = content.finish();
    let source = seed::of_text(&table.table.checksum);
    if !table.has_our_names {
        table.table.notes.extend(names::filter_imported(&mut table.table.rows));
    }
    if !table.has_ids {
        table.table.rows.iter_mut().for_each(|row| make_ids_unique(row, source));
    }
    Ok(table.table)
}

/// Turns the ids that an import gave its rows, which mean something within one file, into ids that
/// no other source has.
fn make_ids_unique(row: &mut Row, source: u64) {
    row.id = seed::id(source, row.id);
    row.parent_id = row.parent_id.map(|parent| seed::id(source, parent));
    if row.block_tokens.is_some() {
        row.prefix_hashes.iter_mut().for_each(|hash| *hash = seed::mix(source, *hash));
    }
}

/// The file, if it can be read in any order and is not compressed as a whole. A pipe is not opened twice.
fn plain_parquet(path: &Path) -> Option<File> {
    let (mut file, mut magic) = (File::open(Some(path).filter(|path| path.is_file())?).ok()?, [0; 4]);
    (file.read_exact(&mut magic).is_ok() && magic == *b"PAR1").then_some(file)
}

fn decompressed(file: Box<dyn Read>) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(1 << 16, file);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    })
}

/// Computes a checksum of what is read, so that a pipe needs only one pass.
struct Hashed<R> {
    source: R,
    digest: Sha256,
}

impl<R> Hashed<R> {
    fn new(source: R) -> Self {
        Self { source, digest: Sha256::new() }
    }

    fn finish(&self) -> String {
        seed::hex(&self.digest.clone().finalize())
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.digest.update(&buffer[..length]);
        Ok(length)
    }
}
