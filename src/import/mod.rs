//! Foreign formats. A log or a benchmark's result that is known by its fields has a reader in `logs`. Any other CSV,
//! JSON or Parquet becomes records of text cells, which one importer turns into rows; `columns` knows what
//! public traces call things.

mod bad_rows;
mod columnar;
mod columns;
mod delimited;
mod documents;
mod file;
mod folder;
mod json;
mod limits;
mod logs;
mod merge;
mod numbers;
mod open;
mod outcomes;
mod paths;
mod prefixes;
mod pseudonyms;
mod records;
#[cfg(test)]
mod tests;
mod times;
mod weka;

use std::io::{BufRead, BufReader, Read};

pub use columns::parse_mapping;
pub use file::parse_as_text;
pub use logs::InputFormat;
use logs::Logs;
pub use numbers::DecimalMark;
pub use open::{ReadOptions, open, open_all, scan_in_order};
pub use prefixes::{Assumed, SharedPrefix};
pub use times::{DateOrder, TimeUnit};

use crate::error::ReadError;
use crate::scrub::HashKey;
use crate::trace::{Manifest, Row, Table};

/// What the user says about a file whose content leaves a doubt.
#[derive(Clone, Default)]
pub struct Hints {
    pub format: Option<InputFormat>,
    /// Pairs of our name for a column and the file's.
    pub columns: Vec<(String, String)>,
    pub time_unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
    pub time_zone: Option<jiff::tz::TimeZone>,
    pub decimal_mark: Option<DecimalMark>,
    pub block_tokens: Option<u32>,
    pub shared_prefix: Option<SharedPrefix>,
    pub hash_key: Option<HashKey>,
    pub skip_bad_rows: bool,
}

impl Hints {
    /// Without a key, `Pseudonyms` replaces the result before anything is stored.
    fn session_hash(&self, name: &str) -> u64 {
        self.hash_key.as_ref().map_or_else(|| crate::seed::of_text(name), |key| key.of_name(name))
    }

    /// What the file calls one of our columns, if the user has said.
    fn column(&self, ours: &str) -> Option<&str> {
        self.columns.iter().rfind(|(name, _)| name == ours).map(|(_, theirs)| theirs.as_str())
    }
}

pub struct Import {
    /// Its rows come in the order of the file, or of arrival.
    pub table: Table<Box<dyn Iterator<Item = Row>>>,
    /// The file is an export of ours and brings its own ids. Otherwise they count rows from zero.
    pub has_ids: bool,
    /// Its columns have our names, so its classes may be called whatever a user's rules say.
    pub has_our_names: bool,
    /// It is a whole export of ours, whose sessions are hashes already.
    pub is_export: bool,
}

impl Import {
    fn of(format: &str, rows: impl Iterator<Item = Row> + 'static) -> Self {
        let source = Table { manifest: Manifest::made_by(format), ..Table::<()>::default() };
        Self {
            table: source.with_rows(Box::new(rows) as _),
            has_ids: false,
            has_our_names: false,
            is_export: false,
        }
    }

    fn empty() -> Self {
        Self::of("empty", std::iter::empty())
    }
}

/// What a file turned out to be.
enum Found {
    Table(Box<Import>),
    /// Its requests wait in `Logs` for those of other files, which may tell of the same ones.
    Log,
}

impl From<Import> for Found {
    fn from(import: Import) -> Self {
        Self::Table(Box::new(import))
    }
}

/// How much of a file's start decides its format, its separator and its header.
const HEAD_BYTES: u64 = 256 << 10;

fn read_text(mut text: impl Read, logs: &mut Logs) -> Result<Found, ReadError> {
    let mut head = Vec::new();
    text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    if head.starts_with(b"PK\x03\x04") || head.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err(ReadError::NoTrace(
            "this is a spreadsheet or a zip archive. Save it as CSV, or unpack it".into(),
        ));
    }
    if head.contains(&0) {
        let problem = "this is no trace: it is neither Parquet nor text. If it is UTF-16, save it as UTF-8";
        return Err(ReadError::NoTrace(problem.into()));
    }
    let whole: &mut dyn BufRead = &mut BufReader::with_capacity(1 << 16, head.as_slice().chain(text));
    match head.trim_ascii_start() {
        [] => Ok(Import::empty().into()),
        _ if logs.hints.format == Some(InputFormat::Csv) => delimited::read(whole, &head, logs),
        [b'{', ..] => json::read(whole, logs),
        _ if json::is_lines_among_text(&head, logs) => json::read_lines(whole, logs),
        [b'[', ..] => json::read(whole, logs),
        _ => delimited::read(whole, &head, logs),
    }
}
