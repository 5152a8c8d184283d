//! Reads CSV and its relatives. The separator is detected, and the header may stand below a title.

use std::io::BufRead;

use csv::{ByteRecord, ReaderBuilder};

use super::columns::Columns;
use super::imported::Found;
use super::logs::Logs;
use super::records::Importer;
use super::{DecimalMark, limits};
use crate::error::{Place, ReadError};
use crate::wire::json::Json;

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

const NO_HEADER: &str = "it has no header row that names a time and two token counts. Add one as \
                         its first line, such as time,input_tokens,output_tokens";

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

/// The separator, the header's position among the records, and the header.
fn find_header(head: &[u8], logs: &Logs) -> Result<(u8, usize, Vec<String>), String> {
    let mut widest: Option<(usize, String)> = None;
    for separator in SEPARATORS {
        let mut records = reader(head, separator);
        let rows: Vec<Vec<String>> = records
            .byte_records()
            .take(TITLE_ROWS + 1)
            .map_while(Result::ok)
            .map(|record| texts(&record))
            .collect();
        for (position, header) in rows.iter().cloned().enumerate().take(TITLE_ROWS) {
            let width = header.iter().filter(|name| !name.is_empty()).count();
            if logs.recognises_header(&header) {
                return Ok((separator, position, header));
            }
            match Columns::resolve(&header, logs.hints) {
                Ok(_) => return Ok((separator, position, header)),
                Err(problem)
                    if width >= 2 && widest.as_ref().is_none_or(|(best, _)| width > *best) =>
                {
                    let is_header = looks_like_a_header(&header, &rows[position + 1..]);
                    widest = Some((width, if is_header { problem } else { NO_HEADER.into() }))
                }
                Err(_) => {}
            }
        }
    }
    Err(widest.map_or_else(
        || {
            "this is no trace. Give Parquet, CSV or JSON lines with a time and two token counts"
                .into()
        },
        |(_, problem)| problem,
    ))
}

pub fn read(source: &mut dyn BufRead, head: &[u8], logs: &mut Logs) -> Result<Found, ReadError> {
    let (separator, position, header) = find_header(head, logs).map_err(ReadError::NoTrace)?;
    let decimal_mark = (separator == b',').then_some(DecimalMark::Point);
    if let Some(format) = logs.detect_in_header(&header) {
        logs.begin(format);
        logs.take_decimal_mark(decimal_mark);
        each_record(
            source,
            separator,
            position,
            header.len(),
            |line, record| match record {
                Ok(record) => {
                    let cells = header
                        .iter()
                        .enumerate()
                        .map(|(index, name)| (&**name, cell(record, index).into()));
                    logs.read(&Json::object(cells), Place::Line(line))
                }
                Err(problem) => logs.reject(Place::Line(line), &problem),
            },
        )?;
        return Ok(Found::Log);
    }
    logs.allow_a_table()?;
    let mut importer = Importer::new(&header, logs.hints, decimal_mark, Place::Line)?;
    each_record(
        source,
        separator,
        position,
        header.len(),
        |line, record| match record {
            Ok(record) => importer.push(line, |column| cell(record, column)),
            Err(problem) => importer.reject(line, &problem),
        },
    )?;
    Ok(importer.finish()?.into())
}

fn cell(record: &ByteRecord, column: usize) -> &str {
    record
        .get(column)
        .map_or("", |cell| str::from_utf8(cell).unwrap_or("\u{fffd}"))
}

/// Shows `visit` the line of each record below the header, and the record or what is wrong with it.
fn each_record(
    source: &mut dyn BufRead,
    separator: u8,
    header_position: usize,
    width: usize,
    mut visit: impl FnMut(u64, Result<&ByteRecord, String>) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    let mut records = reader(LineCounter::new(source), separator);
    let mut record = ByteRecord::new();
    let mut header_record = ByteRecord::new();
    let mut position = 0;
    while records
        .read_byte_record(&mut record)
        .map_err(|cause| match cause.into_kind() {
            csv::ErrorKind::Io(cause) => ReadError::from(cause),
            _ => "this is not CSV. Export it again".into(),
        })?
    {
        records.get_mut().record_bytes = 0;
        position += 1;
        if position <= header_position + 1 {
            header_record.clone_from(&record);
            continue;
        }
        let filled = record
            .iter()
            .rposition(|cell| !cell.trim_ascii().is_empty())
            .map_or(0, |last| last + 1);
        // Files that were joined repeat their header.
        if filled == 0 || record == header_record || record[0].starts_with(b"#") && filled == 1 {
            continue;
        }
        let line = records.get_ref().line();
        if filled > width {
            visit(
                line,
                Err(format!("it has {filled} fields and the header has {width}")),
            )?;
        } else if record
            .iter()
            .any(|cell| swallows_rows(cell, separator, width))
        {
            let first = line
                - memchr::memchr_iter(b'\n', record.as_slice().trim_ascii_end()).count() as u64;
            return Err(Place::Line(first).has(
                "a quote is not closed, and the rows below became its text. Close or remove it",
            ));
        } else {
            visit(line, Ok(&record))?;
        }
    }
    Ok(())
}

/// Whether a cell's further lines all have the width of a row, as after a stray quote.
fn swallows_rows(cell: &[u8], separator: u8, width: usize) -> bool {
    let mut further = cell
        .trim_ascii_end()
        .split(|&byte| byte == b'\n')
        .skip(1)
        .peekable();
    further.peek().is_some()
        && further.all(|line| memchr::memchr_iter(separator, line).count() + 1 == width)
}

/// Hands out one line at a time and counts the lines. The CSV reader's own count points at any
/// blank lines before a record, and is one short after CRLF.
struct LineCounter<'a> {
    source: &'a mut dyn BufRead,
    lines: u64,
    last_byte: u8,
    /// The bytes read since the last record ended. They are limited, because an unclosed quote
    /// makes one record of the rest of the file.
    record_bytes: usize,
}

impl<'a> LineCounter<'a> {
    fn new(source: &'a mut dyn BufRead) -> Self {
        Self {
            source,
            lines: 0,
            last_byte: b'\n',
            record_bytes: 0,
        }
    }

    fn line(&self) -> u64 {
        self.lines
    }
}

impl std::io::Read for LineCounter<'_> {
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
        self.record_bytes += length;
        if self.record_bytes > limits::MAX_CSV_RECORD_MIB << 20 {
            return Err(limits::too_long(self.lines, limits::MAX_CSV_RECORD_MIB));
        }
        out[..length].copy_from_slice(&available[..length]);
        self.source.consume(length);
        Ok(length)
    }
}
