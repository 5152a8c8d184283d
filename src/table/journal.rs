//! The form in which a recorder or a replay keeps rows until they become Parquet: a header on the
//! first line, then a row of JSON on each. A line counts only with its newline, so a kill tears at
//! most the last.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead};
use std::mem::take;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Deserializer, Map, Value};

use super::repeats::{Expander, Repeat, Shortener};
use crate::error::{ReadError, excerpt};
use crate::trace::{COLUMNS, FORMAT_VERSION, Manifest, Missing, Row};

const EXTENSION: &str = "journal";
/// How the line of a long prompt begins. A release that lacks this field leaves the journal
/// unsealed.
const REPEAT_FIELD: &[u8] = br#"{"layout":"#;

/// A journal is hidden, so that `*.parquet` and other programs see finished files only.
pub fn path_in(folder: &Path, stem: &str) -> PathBuf {
    folder.join(format!(".{stem}.{EXTENSION}"))
}

/// The journal that becomes the file at `path`.
pub fn path_for(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name
        .strip_suffix(".parquet")
        .map_or_else(|| format!("{name}.other"), String::from);
    path_in(path.parent().unwrap_or(Path::new("")), &stem)
}

/// The Parquet file that the journal at `path` becomes; `None` if `path` is no journal.
pub fn sealed_path(path: &Path) -> Option<PathBuf> {
    let stem = path
        .file_name()?
        .to_str()?
        .strip_prefix('.')?
        .strip_suffix(EXTENSION)?
        .strip_suffix('.')?;
    Some(path.with_file_name(format!("{stem}.parquet")))
}

fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(&mut *out, value).expect("rows and manifests are plain data");
}

fn encode_line(line: &impl Serialize, out: &mut Vec<u8>) {
    encode(line, out);
    out.push(b'\n');
}

/// Makes the lines of one journal. A line may refer to earlier ones, so after a failed write a new
/// encoder is needed.
#[derive(Default)]
pub struct Encoder(Shortener);

impl Encoder {
    /// Appends the row's line to `out`. `row` is changed only during the call, which saves a copy.
    pub fn add(&mut self, row: &mut Row, out: &mut Vec<u8>) {
        let Some(repeat) = self.0.shorten(&row.shape) else {
            return encode_line(row, out);
        };
        out.extend_from_slice(REPEAT_FIELD);
        encode(&repeat, out);
        let shape = &mut row.shape;
        let parts = take(&mut shape.parts);
        let part_bytes = take(&mut shape.part_bytes);
        let prefix_hashes = take(&mut shape.prefix_hashes);
        let brace = out.len();
        encode_line(row, out);
        out[brace] = b',';
        row.shape.parts = parts;
        row.shape.part_bytes = part_bytes;
        row.shape.prefix_hashes = prefix_hashes;
    }
}

#[derive(Serialize)]
struct Header<'a> {
    format_version: u32,
    #[serde(flatten)]
    manifest: &'a Manifest,
}

/// A journal is locked for as long as it is in use, which tells a live one from one whose writer
/// died.
pub struct Writer {
    pub file: File,
    pub path: PathBuf,
    pub length: u64,
}

impl Writer {
    pub fn create(path: PathBuf, manifest: &Manifest) -> io::Result<Self> {
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        let mut writer = Self {
            file,
            path,
            length: 0,
        };
        let mut header = Vec::new();
        encode_line(
            &Header {
                format_version: FORMAT_VERSION,
                manifest,
            },
            &mut header,
        );
        let begun = writer.file.lock().and_then(|()| writer.append(&header));
        begun.inspect_err(|_| drop(fs::remove_file(&writer.path)))?;
        Ok(writer)
    }

    /// Whether the journal's path still leads to the open file. The folder may have been removed,
    /// moved or unmounted.
    pub fn is_in_place(&self) -> bool {
        let identity =
            |metadata: io::Result<fs::Metadata>| metadata.ok().map(|file| (file.dev(), file.ino()));
        identity(fs::metadata(&self.path))
            .is_some_and(|at_path| Some(at_path) == identity(self.file.metadata()))
    }

    /// All of `lines` is written, or none.
    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        self.file
            .write_all_at(lines, self.length)
            .inspect_err(|_| drop(self.file.set_len(self.length)))?;
        self.length += lines.len() as u64;
        Ok(())
    }
}

pub struct Reader<R> {
    source: R,
    line: Vec<u8>,
    expander: Expander,
    pub manifest: Manifest,
    /// Whole lines that are not JSON, as a power cut can leave.
    pub damaged_lines: u64,
    /// Rows with a column that this release lacks. They are read without it.
    pub partly_read_lines: u64,
    /// Rows with a value that this release does not know. They are left out.
    pub unknown_lines: u64,
}

impl<R: BufRead> Reader<R> {
    pub fn new(mut source: R) -> Result<Self, ReadError> {
        let mut line = Vec::new();
        source.read_until(b'\n', &mut line)?;
        let header: Value = serde_json::from_slice(&line).unwrap_or_default();
        // The journals of the first release name no version.
        let is_known = |version: &&Value| {
            version
                .as_u64()
                .is_some_and(|version| version <= FORMAT_VERSION.into())
        };
        if let Some(version) = header
            .get("format_version")
            .filter(|version| !is_known(version))
        {
            return Err(ReadError::NewerFormat {
                found: excerpt(&version.to_string()),
                known: FORMAT_VERSION,
            });
        }
        let manifest = serde_json::from_value(header).unwrap_or_default();
        line.clear();
        Ok(Self {
            source,
            line,
            expander: Expander::default(),
            manifest,
            damaged_lines: 0,
            partly_read_lines: 0,
            unknown_lines: 0,
        })
    }

    /// Reads the next row. The lines that were left out just before the row count among its missing
    /// requests. After `None` it can be called again, if the journal has grown.
    pub fn next_row(&mut self) -> io::Result<Option<Row>> {
        let left_out_before = self.damaged_lines + self.unknown_lines;
        loop {
            if self.line.last() == Some(&b'\n') {
                self.line.clear();
            }
            self.source.read_until(b'\n', &mut self.line)?;
            if self.line.last() != Some(&b'\n') {
                return Ok(None);
            }
            let repeat = self.take_repeat();
            if let Some(mut row) = serde_json::from_slice::<Row>(&self.line)
                .ok()
                .or_else(|| self.salvage())
            {
                // If the row's layout starts with one from a damaged line, the row keeps all but
                // its layout.
                if let Some(repeat) = repeat {
                    self.expander.expand(repeat, &mut row.shape);
                }
                let dropped_requests =
                    (self.damaged_lines + self.unknown_lines - left_out_before) as u32;
                row.missing.add(Missing {
                    dropped_requests,
                    ..Missing::default()
                });
                return Ok(Some(row));
            }
        }
    }

    /// Takes the shortened layout off the front of the line, which leaves a row without a layout.
    fn take_repeat(&mut self) -> Option<Repeat> {
        let mut values =
            Deserializer::from_slice(self.line.strip_prefix(REPEAT_FIELD)?).into_iter();
        let repeat = values.next()?.ok()?;
        let comma = REPEAT_FIELD.len() + values.byte_offset();
        self.line.splice(..=comma, *b"{");
        Some(repeat)
    }

    fn salvage(&mut self) -> Option<Row> {
        let Ok(mut object) = serde_json::from_slice::<Map<String, Value>>(&self.line) else {
            self.damaged_lines += 1;
            return None;
        };
        object.retain(|name, _| COLUMNS.iter().any(|column| column.name == name));
        let row = serde_json::from_value(object.into()).ok();
        match row {
            Some(_) => self.partly_read_lines += 1,
            None => self.unknown_lines += 1,
        }
        row
    }

    /// Whether the lines so far held nothing that only a later release can read.
    pub fn is_understood(&self) -> bool {
        self.partly_read_lines == 0 && self.unknown_lines == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::parquet::tests::full_row;

    /// Forty agents take turns. They share their first 100 blocks, and each turn adds a part of 10.
    fn turns(rounds: u64) -> Vec<Row> {
        let row = |number: u64| {
            let (agent, turn) = (number % 40, number / 40);
            let mut row = Row {
                id: number,
                ..full_row()
            };
            row.shape.parts = vec![crate::trace::Part::User; 150 + turn as usize];
            row.shape.part_bytes = vec![2560; 150 + turn as usize];
            let hash = |block| crate::seed::mix(if block < 100 { 99 } else { agent }, block);
            row.shape.prefix_hashes = (0..1500 + turn * 10).map(hash).collect();
            row
        };
        (0..40 * rounds).map(row).collect()
    }

    fn lines_of(rows: &[Row]) -> Vec<Vec<u8>> {
        let mut encoder = Encoder::default();
        let line = |row: &Row| {
            let mut line = Vec::new();
            encoder.add(&mut row.clone(), &mut line);
            line
        };
        [b"{}\n".to_vec()]
            .into_iter()
            .chain(rows.iter().map(line))
            .collect()
    }

    fn read(lines: &[Vec<u8>]) -> Vec<Row> {
        let journal = lines.concat();
        let mut reader = Reader::new(&journal[..]).unwrap();
        std::iter::from_fn(|| reader.next_row().unwrap()).collect()
    }

    #[test]
    fn a_history_is_written_once_and_comes_back_whole() {
        let rows = turns(4);
        let lines = lines_of(&rows);
        assert!(lines[40].len() > 25_000 && lines[41..].iter().all(|line| line.len() < 2_500));
        assert_eq!(read(&lines), rows);
    }

    #[test]
    fn more_histories_than_are_remembered_come_back_whole() {
        let mut rows = turns(2);
        for (row, number) in rows.iter_mut().step_by(3).zip(1..) {
            row.shape.prefix_hashes = (number << 20..).take(50_000).collect();
        }
        let lines = lines_of(&rows);
        assert!(
            lines
                .iter()
                .any(|line| line.starts_with(br#"{"layout":{"clear":true"#))
        );
        assert_eq!(read(&lines), rows);
    }

    #[test]
    fn a_damaged_line_costs_later_turns_their_layout_and_gives_none_a_wrong_one() {
        let mut rows = turns(3);
        let mut lines = lines_of(&rows);
        lines[46][20..60].fill(0);
        let later = &mut rows[85].shape;
        (later.parts, later.part_bytes, later.prefix_hashes) = Default::default();
        rows.remove(45);
        rows[45].missing.dropped_requests += 1;
        assert_eq!(read(&lines), rows);
    }

    #[test]
    fn a_journal_cut_anywhere_gives_exactly_its_whole_rows() {
        let mut journal = Vec::new();
        encode_line(&Manifest::made_by("record"), &mut journal);
        (0..3).for_each(|_| encode_line(&full_row(), &mut journal));
        for length in 0..=journal.len() {
            let cut = &journal[..length];
            let whole_rows = cut
                .iter()
                .filter(|&&byte| byte == b'\n')
                .count()
                .saturating_sub(1);
            let mut reader = Reader::new(cut).unwrap();
            let rows: Vec<Row> = std::iter::from_fn(|| reader.next_row().unwrap()).collect();
            assert_eq!(rows, vec![full_row(); whole_rows]);
        }
    }
}
