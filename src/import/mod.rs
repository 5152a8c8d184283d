//! Foreign formats. Flat ones (CSV, JSON lines, Parquet) become records of text cells, which one
//! importer turns into rows; `columns` knows what each public trace calls things. Nested ones have a
//! file each.

mod columns;
mod delimited;
mod documents;
mod file;
mod json;
mod limits;
mod merge;
mod numbers;
mod open;
mod outcomes;
mod peers;
mod records;
#[cfg(test)]
mod tests;
mod times;
mod weka;

use std::io::{BufRead, BufReader, Read};

use arrow_array::ArrayRef;
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_schema::DataType;
pub use columns::parse_mapping;
pub use numbers::DecimalMark;
pub use open::{ReadOptions, open, open_all, scan_in_order};
use records::Importer;
pub use times::{DateOrder, TimeUnit};

use crate::error::{Place, ReadError};
use crate::progress;
use crate::table::parquet;
use crate::trace::{Manifest, Row, Table};

/// What the user says about a file whose content leaves a doubt.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    /// Pairs of our name for a column and the file's.
    pub columns: Vec<(String, String)>,
    pub time_unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
    pub time_zone: Option<jiff::tz::TimeZone>,
    pub decimal_mark: Option<DecimalMark>,
    pub block_tokens: Option<u32>,
    pub skip_bad_rows: bool,
}

pub struct Import {
    /// Its rows come in the order of the file, or of arrival.
    pub table: Table<Box<dyn Iterator<Item = Row>>>,
    /// The file is an export of ours and brings its own ids. Otherwise they count rows from zero.
    pub has_ids: bool,
    /// Its columns have our names, so its classes may be called whatever a user's rules say.
    pub has_our_names: bool,
}

impl Import {
    fn of(format: &str, rows: impl Iterator<Item = Row> + 'static) -> Self {
        let source = Table { manifest: Manifest::made_by(format), ..Table::<()>::default() };
        Self { table: source.with_rows(Box::new(rows) as _), has_ids: false, has_our_names: false }
    }
}

/// How much of a file's start decides its format, its separator and its header.
const HEAD_BYTES: u64 = 256 << 10;

pub fn read_text(mut text: impl Read, hints: &Hints) -> Result<Import, ReadError> {
    let mut head = Vec::new();
    text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    if head.starts_with(b"PK\x03\x04") || head.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err("this is a spreadsheet or a zip archive. Save it as CSV, or unpack it".into());
    }
    if head.contains(&0) {
        return Err(
            "this is no trace: it is neither Parquet nor text. If it is UTF-16, save it as UTF-8".into()
        );
    }
    let whole: &mut dyn BufRead = &mut BufReader::with_capacity(1 << 16, head.as_slice().chain(text));
    match head.trim_ascii_start() {
        [] => Ok(Import::of("empty", std::iter::empty())),
        [b'{' | b'[', ..] => json::read(whole, &head, hints),
        _ if json::is_lines_under_a_title(&head) => json::read_lines(whole, hints),
        _ => delimited::read(whole, &head, hints),
    }
}

/// Reads a Parquet file that another program wrote under its own column names.
pub fn read_parquet(reader: &parquet::Reader, hints: &Hints) -> Result<Import, ReadError> {
    let names = reader.column_names();
    let mut importer = Importer::new(&names, hints, Some(DecimalMark::Point), Place::Row)?;
    let used: Vec<bool> = (0..names.len()).map(|index| importer.uses(index)).collect();
    let wanted = |name: &str| names.iter().zip(&used).any(|(known, used)| *used && known == name);
    let mut number = 0;
    let bar = progress::bar("reading", reader.row_count());
    for batch in reader.batches(wanted)? {
        let batch = batch?;
        bar.set_position(number);
        let arrays: Vec<_> = names.iter().map(|name| batch.column_by_name(name).map(without_zone)).collect();
        let options = FormatOptions::default();
        let formatters: Vec<_> =
            arrays.iter().map(|array| ArrayFormatter::try_new(array.as_ref()?, &options).ok()).collect();
        for index in 0..batch.num_rows() {
            number += 1;
            let cell =
                |formatter: &Option<ArrayFormatter>| formatter.as_ref()?.value(index).try_to_string().ok();
            let cells: Vec<String> =
                formatters.iter().map(|formatter| cell(formatter).unwrap_or_default()).collect();
            importer.push(number, |column| &cells[column])?;
        }
    }
    importer.finish()
}

/// Arrow cannot print a named zone without a zone database. The instants are in UTC whatever the name.
fn without_zone(array: &ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Timestamp(unit, Some(_)) => {
            arrow_cast::cast(array, &DataType::Timestamp(*unit, Some("+00:00".into())))
                .unwrap_or_else(|_| array.clone())
        }
        _ => array.clone(),
    }
}
