//! Reads CSV and its relatives. The separator is detected, and the header may stand below a title.

use std::io::BufRead;
use std::sync::Arc;

use csv::{ByteRecord, ReaderBuilder, StringRecord};

use super::batch::{Batch, Cells};
use super::flaw::NOT_UTF8;
use super::limits::{self, BATCH_BYTES};
use crate::error::{Place, ReadError};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How many rows of title may stand above the header.
const TITLE_ROWS: usize = 30;

fn reader<R: std::io::Read>(source: R, separator: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(source)
}

fn texts(record: &ByteRecord) -> Vec<String> {
    let text = |cell| {
        String::from_utf8_lossy(cell)
            .trim()
            .trim_matches('"')
            .to_string()
    };
    record.iter().map(text).collect()
}

/// Whether a row has no numbers and stands above a row with some. A message may list the cells of a
/// header, but must never list a row of data.
fn looks_like_a_header(row: &[String], below: &[Vec<String>]) -> bool {
    let is_number = |cell: &&String| {
        cell.starts_with(|c: char| c.is_ascii_digit())
            || cell.chars().filter(char::is_ascii_digit).count() >= 4
    };
    let first_below = below
        .iter()
        .find(|row| row.iter().any(|cell| !cell.is_empty()));
    row.iter().filter(is_number).count() == 0
        && first_below.is_some_and(|row| row.iter().filter(is_number).count() >= 2)
}

pub struct Header {
    pub separator: u8,
    /// How many rows stand above it.
    position: usize,
    pub names: Arc<[String]>,
}

impl Header {
    /// The widest row that `is_header` takes, which is given each row and those above it.
    pub fn find(
        head: &[u8],
        is_header: impl Fn(&[String], &[Vec<String>]) -> bool,
    ) -> Option<Self> {
        Self::widest(head, |rows, position| {
            is_header(&rows[position], &rows[..position])
        })
    }

    /// The row that is most likely the header, whatever its names.
    pub fn guess(head: &[u8]) -> Option<Self> {
        Self::widest(head, |rows, position| {
            let filled = |row: &[String]| row.iter().filter(|cell| !cell.is_empty()).count();
            let width = filled(&rows[position]);
            width >= 2
                && rows[..position].iter().all(|title| filled(title) < width)
                && looks_like_a_header(&rows[position], &rows[position + 1..])
        })
    }

    fn widest(head: &[u8], is_header: impl Fn(&[Vec<String>], usize) -> bool) -> Option<Self> {
        let header_by = |separator| {
            let rows: Vec<Vec<String>> = reader(head, separator)
                .byte_records()
                .take(TITLE_ROWS + 1)
                .map_while(Result::ok)
                .map(|record| texts(&record))
                .collect();
            let position = (0..rows.len().min(TITLE_ROWS)).find(|at| is_header(&rows, *at))?;
            let names = &rows[position];
            Some(Self {
                // A lone column has no separator, so its commas are text.
                separator: if names.len() == 1 { 0 } else { separator },
                position,
                names: names.as_slice().into(),
            })
        };
        let headers = SEPARATORS.into_iter().rev().filter_map(header_by);
        headers.max_by_key(|header| header.names.len())
    }
}

/// The rows below a header.
pub struct Rows<R> {
    records: csv::Reader<LineCounter<R>>,
    header: Header,
    /// The header as it is spelled. Files that were joined repeat it.
    header_record: ByteRecord,
    position: usize,
}

impl<R: BufRead> Rows<R> {
    pub fn new(source: R, header: Header) -> Self {
        Self {
            records: reader(LineCounter::new(source, header.separator), header.separator),
            header,
            header_record: ByteRecord::new(),
            position: 0,
        }
    }

    fn read_batch(&mut self) -> Result<Option<Batch>, ReadError> {
        let mut rows = Vec::new();
        let mut bytes = 0;
        let mut record = ByteRecord::new();
        let of_csv = |cause: csv::Error| match cause.into_kind() {
            csv::ErrorKind::Io(cause) => ReadError::from(cause),
            _ => "this is not CSV. Export it again".into(),
        };
        while bytes < BATCH_BYTES && self.records.read_byte_record(&mut record).map_err(of_csv)? {
            bytes += std::mem::take(&mut self.records.get_mut().record_bytes);
            rows.extend(self.row_of(&record)?);
        }
        Ok((bytes > 0).then(|| Batch::Cells(self.header.names.clone(), rows)))
    }

    /// The line and the cells of the record that was just read. `None` if it holds no data.
    fn row_of(&mut self, record: &ByteRecord) -> Result<Option<Cells>, ReadError> {
        self.position += 1;
        let counter = self.records.get_ref();
        let newlines = memchr::memchr_iter(b'\n', record.as_slice().trim_ascii_end()).count();
        let line = counter.lines - newlines as u64;
        if self.position <= self.header.position + 1 {
            self.header_record.clone_from(record);
            if self.position > self.header.position && str::from_utf8(record.as_slice()).is_err() {
                return Err(Place::Line(line).has(NOT_UTF8));
            }
            return Ok(None);
        }
        let last_filled = record
            .iter()
            .rposition(|cell| !cell.trim_ascii().is_empty());
        let Some(filled) = last_filled.map(|last| last + 1) else {
            return Ok(None);
        };
        let width = self.header.names.len();
        let is_comment = record[0].starts_with(b"#") && filled == 1 && width > 1;
        if is_comment || *record == self.header_record {
            return Ok(None);
        }
        if filled > width {
            let problem = format!(
                "it has {filled} fields and the header has {width}, as when a text has no quotes \
                 around it"
            );
            return Ok(Some(Cells {
                line,
                cells: Err(problem),
                may_be_unfinished: false,
            }));
        }
        let has_open_quote = counter.has_ended && counter.has_odd_quotes;
        let swallows = |cell| width > 2 && swallows_rows(cell, self.header.separator, width);
        if newlines > 0 && (has_open_quote || record.iter().any(swallows)) {
            return Err(Place::Line(line).has(
                "a quote is not closed, and the rows below became its text. Close or remove it",
            ));
        }
        let is_open =
            !b"\r\n".contains(&counter.last_byte) && self.position > self.header.position + 2;
        let cells = StringRecord::from_byte_record(record.clone());
        Ok(Some(Cells {
            line,
            cells: Ok(cells.map_err(|_| Place::Line(line).has(NOT_UTF8))?),
            may_be_unfinished: is_open && record.len() < width,
        }))
    }
}

impl<R: BufRead> Iterator for Rows<R> {
    type Item = Result<Batch, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_batch().transpose()
    }
}

/// Whether a cell's further lines all look like rows of numbers, as after a stray quote.
fn swallows_rows(cell: &[u8], separator: u8, width: usize) -> bool {
    let mut further = cell
        .trim_ascii_end()
        .split(|&byte| byte == b'\n')
        .skip(1)
        .peekable();
    let is_a_row = |line: &[u8]| {
        memchr::memchr_iter(separator, line).count() + 1 == width
            && line.iter().any(u8::is_ascii_digit)
    };
    further.peek().is_some() && further.all(is_a_row)
}

/// Hands out one line at a time and counts the lines. The CSV reader's own count points at any
/// blank lines before a record, and is one short after CRLF.
struct LineCounter<R> {
    source: R,
    separator: u8,
    /// The separators of the record that is being read, outside its quotes.
    separators: usize,
    has_ended: bool,
    /// Whether the record that is being read has an odd number of quotes so far.
    has_odd_quotes: bool,
    lines: u64,
    last_byte: u8,
    /// The bytes read since the last record ended. They are limited, because an unclosed quote
    /// makes one record of the rest of the file.
    record_bytes: usize,
}

impl<R> LineCounter<R> {
    fn new(source: R, separator: u8) -> Self {
        Self {
            separator,
            separators: 0,
            has_ended: false,
            has_odd_quotes: false,
            source,
            lines: 0,
            last_byte: b'\n',
            record_bytes: 0,
        }
    }
}

impl<R: BufRead> std::io::Read for LineCounter<R> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        let available = self.source.fill_buf()?;
        let length = memchr::memchr2(b'\n', b'\r', available)
            .map_or(available.len(), |end| end + 1)
            .min(out.len());
        if length > 0 {
            let starts_line =
                self.last_byte == b'\n' || self.last_byte == b'\r' && available[0] != b'\n';
            self.lines += u64::from(starts_line);
            self.last_byte = available[length - 1];
        }
        self.has_ended = available.is_empty();
        if self.record_bytes == 0 {
            (self.has_odd_quotes, self.separators) = (false, 0);
        }
        for at in memchr::memchr2_iter(b'"', self.separator, &available[..length]) {
            self.has_odd_quotes ^= available[at] == b'"';
            self.separators += usize::from(available[at] != b'"' && !self.has_odd_quotes);
        }
        if self.separators >= limits::MAX_CSV_FIELDS {
            let problem = format!(
                "it is over the limit of {} fields. Check that this is a trace",
                limits::MAX_CSV_FIELDS
            );
            return Err(std::io::Error::other(Place::Line(self.lines).has(problem)));
        }
        self.record_bytes += length;
        if self.record_bytes > limits::MAX_CSV_RECORD_MIB << 20 {
            let problem = limits::too_long(self.lines, limits::MAX_CSV_RECORD_MIB);
            return Err(std::io::Error::other(problem));
        }
        out[..length].copy_from_slice(&available[..length]);
        self.source.consume(length);
        Ok(length)
    }
}
