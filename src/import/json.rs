//! JSON lines and JSON documents. Nested objects give dotted column names, such as
//! `usage.prompt_tokens`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{BufRead, Read};

use serde_json::value::RawValue;

use super::columns::Columns;
use super::documents::{Document, Documents, Object};
use super::hints::Hints;
use super::imported::{Found, Import};
use super::logs::{Format, Logs};
use super::records::Importer;
use super::{DecimalMark, InputFormat, limits, paths, weka};
use crate::error::{Place, ReadError};
use crate::wire::json::Json;

/// Keys beyond `MAX_COLUMNS`, or deeper than `MAX_DEPTH`, are taken for data and not for column
/// names. `--column` reaches any depth.
const MAX_COLUMNS: usize = 512;
const MAX_DEPTH: usize = 3;
/// The error for a file that is no trace lists its fields down to this depth.
const LISTED_DEPTH: usize = 8;
/// The format and the header are detected from this many records, or from as many as fit in
/// `HEADER_BYTES`.
const HEADER_RECORDS: usize = 200;
const HEADER_BYTES: usize = 16 << 20;
const TITLE_LINES: usize = 5;

type Records<'a> = &'a mut dyn Iterator<Item = Result<Document, ReadError>>;

/// The JSON record in a line. A program's output may have a time or a name before each record, and
/// lines without any.
fn record_in(line: &[u8]) -> Option<Json<'_>> {
    Json::parse_any_size(&line[memchr::memchr(b'{', line)?..])
}

pub fn is_lines_among_text(head: &[u8], logs: &Logs) -> bool {
    let lines = || head.split(|&byte| byte == b'\n');
    let is_object =
        |line| serde_json::from_slice::<Object>(line).is_ok_and(|object| !object.is_empty());
    let starts_a_list =
        |rest: &[u8]| matches!(rest.trim_ascii_start(), [] | [b'{' | b'[' | b']', ..]);
    if head
        .trim_ascii_start()
        .strip_prefix(b"[")
        .is_some_and(starts_a_list)
    {
        return false;
    }
    lines().take(TITLE_LINES).any(is_object)
        || lines()
            .filter_map(record_in)
            .any(|record| logs.recognises(&record))
}

fn lines_from(
    source: &mut dyn BufRead,
    first: u64,
) -> impl Iterator<Item = Result<Document, ReadError>> {
    let next_line = move |number| {
        let mut line = Vec::new();
        let read = limits::read_line(source, &mut line, number, limits::MAX_JSON_LINE_MIB);
        read.map(|is_there| is_there.then(|| Document::new(number, line)))
            .map_err(ReadError::from)
            .transpose()
    };
    let is_no_record =
        |line: &Document| matches!(line.text.trim_ascii(), [] | [b'#', ..] | [b'/', b'/', ..]);
    (first..)
        .map_while(next_line)
        .filter(move |line| !line.as_ref().is_ok_and(is_no_record))
}

pub fn read_lines(source: &mut dyn BufRead, logs: &mut Logs) -> Result<Found, ReadError> {
    read_records(&mut lines_from(source, 1), logs)
}

/// Reads a text that starts with a bracket.
pub fn read(source: &mut dyn BufRead, logs: &mut Logs) -> Result<Found, ReadError> {
    let mut text = Vec::new();
    let mut number = 0;
    // A list at the top may be one line of any length, and is never held whole.
    while text.trim_ascii().is_empty()
        && source.fill_buf()?.trim_ascii_start().first() != Some(&b'[')
    {
        number += 1;
        if !limits::read_line(source, &mut text, number, limits::MAX_DOCUMENT_LINE_MIB)? {
            break;
        }
    }
    let first = Document::new(number, text);
    if first.parse::<Object>().is_ok() {
        return read_records(
            &mut [Ok(first)]
                .into_iter()
                .chain(lines_from(source, number + 1)),
            logs,
        );
    }
    let mut documents = Documents::new(first.text.as_slice().chain(source), 1).peekable();
    if let Some(Ok(first)) = documents.peek() {
        first.parse::<&RawValue>()?;
    }
    read_records(&mut documents, logs)
}

fn read_records(rest: Records, logs: &mut Logs) -> Result<Found, ReadError> {
    let mut first = Vec::new();
    let mut bytes = 0;
    // One record alone may wrap the others, so a second is always looked for.
    while (first.len() < 2 || first.len() < HEADER_RECORDS && bytes < HEADER_BYTES)
        && let Some(record) = rest.next().transpose()?
    {
        bytes += record.text.len();
        first.push(record);
    }
    if first.is_empty() {
        return Ok(Import::empty().into());
    }
    if let Some(format) = first
        .iter()
        .find_map(|record| logs.detect(&record_in(&record.text)?))
    {
        logs.begin(format);
        return read_log(&mut first.into_iter().map(Ok).chain(rest), format, logs);
    }
    logs.allow_a_table()?;
    let hints = logs.hints;
    let object: Object = first[0].parse().unwrap_or_default();
    if hints.format.map_or(weka::recognises(&object), |format| {
        format == InputFormat::Weka
    }) {
        return Ok(weka::read(first.into_iter().map(Ok).chain(rest), hints)?.into());
    }
    if let ([only], Some(list)) = (first.as_slice(), only_list(&object)) {
        let before = &only.text[..list.as_ptr().addr() - only.text.as_ptr().addr()];
        let line = only.line + memchr::memchr_iter(b'\n', before).count() as u64;
        match read_records(&mut Documents::new(list, line), logs) {
            // The list was a field of the one request.
            Err(ReadError::NoTrace(_))
                if Columns::resolve(&Header::of(&first, MAX_DEPTH).names, hints).is_ok() => {}
            read => return read,
        }
    }
    Ok(read_table(first, rest, hints)?.into())
}

/// The object's only list of objects, if it has exactly one. An export often wraps its records in
/// this way.
fn only_list<'a>(object: &Object<'a>) -> Option<&'a [u8]> {
    let has_objects =
        |text: &&[u8]| text.starts_with(b"[") && text[1..].trim_ascii_start().starts_with(b"{");
    let mut lists = object
        .values()
        .map(|value| value.get().as_bytes())
        .filter(has_objects);
    match (lists.next(), lists.next()) {
        (Some(only), None) => Some(only),
        _ => None,
    }
}

fn read_log(records: Records, format: &Format, logs: &mut Logs) -> Result<Found, ReadError> {
    let mut records = records.peekable();
    while let Some(record) = records.next() {
        let Document { line, text } = record?;
        let starts_as_json = text.trim_ascii_start().starts_with(b"{");
        let is_cut = !text.ends_with(b"\n") && !text.ends_with(b"}") && records.peek().is_none();
        match record_in(&text) {
            Some(record) => logs.read(&record, Place::Line(line))?,
            None if starts_as_json && is_cut && !format.is_benchmark => {
                logs.leave_out("a last line that was still being written")
            }
            None if starts_as_json => logs.reject(Place::Line(line), "it is not valid JSON")?,
            None => logs.leave_out("lines that are not JSON"),
        }
    }
    Ok(Found::Log)
}

fn read_table(first: Vec<Document>, rest: Records, hints: &Hints) -> Result<Import, ReadError> {
    let mut header = Header::of(&first, MAX_DEPTH);
    let mut importer =
        match Importer::new(&header.names, hints, Some(DecimalMark::Point), Place::Line) {
            Ok(importer) => importer,
            Err(problem) => {
                let listing =
                    Columns::resolve(&Header::of(&first, LISTED_DEPTH).names, hints).err();
                return Err(listing.map_or(problem, ReadError::NoTrace));
            }
        };
    for record in first.into_iter().map(Ok).chain(rest) {
        let Document { line, text } = record?;
        let known = header.names.len();
        let Some(cells) = header.cells(&text) else {
            importer.reject(line, "it is not a JSON object")?;
            continue;
        };
        if header.names.len() > known {
            importer.extend_header(&header.names)?;
        }
        importer.push(line, |column| cells.get(column).map_or("", |cell| cell))?;
    }
    importer.finish()
}

struct Header {
    names: Vec<String>,
    positions: HashMap<String, usize, foldhash::fast::RandomState>,
    depth: usize,
}

impl Header {
    fn of(records: &[Document], depth: usize) -> Self {
        let mut header = Self {
            names: Vec::new(),
            positions: HashMap::default(),
            depth,
        };
        for record in records {
            header.cells(&record.text);
        }
        header
    }

    /// A record's values as text, by position. New keys are added to the header.
    fn cells<'a>(&mut self, record: &'a [u8]) -> Option<Vec<Cow<'a, str>>> {
        let mut cells = vec![Cow::Borrowed(""); self.names.len()];
        self.flatten(
            serde_json::from_slice(record).ok()?,
            &mut String::new(),
            1,
            &mut cells,
        );
        Some(cells)
    }

    fn flatten<'a>(
        &mut self,
        object: Object<'a>,
        path: &mut String,
        depth: usize,
        cells: &mut Vec<Cow<'a, str>>,
    ) {
        let prefix = path.len();
        for (key, value) in object {
            path.truncate(prefix);
            path.push_str(&key);
            let raw = value.get();
            if raw.starts_with('{') && depth < self.depth {
                path.push('.');
                self.flatten(
                    serde_json::from_str(raw).unwrap_or_default(),
                    path,
                    depth + 1,
                    cells,
                );
                continue;
            }
            if self.depth == LISTED_DEPTH
                && depth < self.depth
                && let Some(item) = serde_json::from_str::<Vec<Object>>(raw)
                    .unwrap_or_default()
                    .into_iter()
                    .next()
            {
                path.push_str(".0.");
                self.flatten(item, path, depth + 1, cells);
                continue;
            }
            if !self.positions.contains_key(path.as_str()) && self.names.len() < MAX_COLUMNS {
                self.positions.insert(path.clone(), self.names.len());
                self.names.push(path.clone());
                cells.push(Cow::Borrowed(""));
            }
            if let Some(&position) = self.positions.get(path.as_str()) {
                cells[position] = paths::as_cell(raw);
            }
        }
    }
}
