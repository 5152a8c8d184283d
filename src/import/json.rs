//! JSON lines and JSON documents. Nested objects give dotted column names, such as `usage.prompt_tokens`.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::BufRead;

use serde_json::value::RawValue;

use super::documents::{Document, Documents};
use super::records::Importer;
use super::{DecimalMark, Hints, Import, limits, peers, weka};
use crate::error::{Place, ReadError};

/// Keys past this many, or nested deeper, are data and not column names.
const MAX_COLUMNS: usize = 512;
const MAX_DEPTH: usize = 3;
/// The records that together give the header.
const HEADER_RECORDS: usize = 200;

pub type Object<'a> = BTreeMap<Cow<'a, str>, &'a RawValue>;

fn is_nested(object: &Object) -> bool {
    weka::recognises(object) || peers::identify(object).is_some()
}

pub fn is_lines_under_a_title(head: &[u8]) -> bool {
    head.split(|&byte| byte == b'\n')
        .take(5)
        .any(|line| serde_json::from_slice::<Object>(line).is_ok_and(|object| !object.is_empty()))
}

pub fn read_lines(source: &mut dyn BufRead, hints: &Hints) -> Result<Import, ReadError> {
    let is_comment = |line: &Vec<u8>| line.starts_with(b"#") || line.starts_with(b"//");
    let next_line = |number| {
        let mut line = Vec::new();
        let read = limits::read_line(source, &mut line, number, limits::MAX_JSON_LINE_MIB);
        read.map(|is_there| is_there.then_some(line)).transpose()
    };
    let lines = (1..).map_while(next_line).zip(1..).filter(|(line, _)| !line.as_ref().is_ok_and(is_comment));
    read_records(lines.map(|(text, line)| Ok(Document { line, text: text? })), hints)
}

pub fn read(source: &mut dyn BufRead, head: &[u8], hints: &Hints) -> Result<Import, ReadError> {
    let first_line = head.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    if serde_json::from_slice::<Object>(first_line).is_ok_and(|object| !is_nested(&object)) {
        return read_lines(source, hints);
    }
    let mut rest = Documents::new(source, 1).peekable();
    let Some(first) = rest.next().transpose()? else { return Ok(Import::of("empty", std::iter::empty())) };
    first.parse::<&RawValue>()?;
    let object: Object = first.parse().unwrap_or_default();
    let is_weka = weka::recognises(&object);
    let peer = peers::identify(&object);
    let wrapped = only_list(&object).filter(|_| !is_weka && peer.is_none() && rest.peek().is_none());
    if let Some(list) = wrapped {
        let before = &first.text[..list.as_ptr().addr() - first.text.as_ptr().addr()];
        let line = first.line + memchr::memchr_iter(b'\n', before).count() as u64;
        return read_records(Documents::new(list, line), hints);
    }
    let is_alone = rest.peek().is_none();
    let documents = [Ok(first)].into_iter().chain(rest);
    match peer {
        _ if is_weka => weka::read(documents),
        Some(peer) => peers::read(peer, documents, is_alone),
        None => read_records(documents, hints),
    }
}

/// An export often wraps its one list of records in an object.
fn only_list<'a>(object: &Object<'a>) -> Option<&'a [u8]> {
    let mut lists = object.values().map(|value| value.get().as_bytes()).filter(|text| text.starts_with(b"["));
    lists.next().filter(|list| lists.next().is_none() && list[1..].trim_ascii_start().starts_with(b"{"))
}

fn read_records(
    records: impl Iterator<Item = Result<Document, ReadError>>,
    hints: &Hints,
) -> Result<Import, ReadError> {
    let mut records =
        records.filter(|record| !record.as_ref().is_ok_and(|record| record.text.trim_ascii().is_empty()));
    let first: Vec<_> = records.by_ref().take(HEADER_RECORDS).collect::<Result<_, _>>()?;
    if first.is_empty() {
        return Ok(Import::of("empty", std::iter::empty()));
    }
    let mut header = Header::default();
    for record in &first {
        header.cells(&record.text);
    }
    let mut importer = Importer::new(&header.names, hints, Some(DecimalMark::Point), Place::Line)?;
    for record in first.into_iter().map(Ok).chain(records) {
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

#[derive(Default)]
struct Header {
    names: Vec<String>,
    positions: HashMap<String, usize>,
}

impl Header {
    /// A record's values as text, by position. New keys are added to the header.
    fn cells<'a>(&mut self, record: &'a [u8]) -> Option<Vec<Cow<'a, str>>> {
        let mut cells = vec![Cow::Borrowed(""); self.names.len()];
        self.flatten(serde_json::from_slice(record).ok()?, &mut String::new(), 1, &mut cells);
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
            if raw.starts_with('{') && depth < MAX_DEPTH {
                path.push('.');
                self.flatten(serde_json::from_str(raw).unwrap_or_default(), path, depth + 1, cells);
                continue;
            }
            if !self.positions.contains_key(path.as_str()) && self.names.len() < MAX_COLUMNS {
                self.positions.insert(path.clone(), self.names.len());
                self.names.push(path.clone());
                cells.push(Cow::Borrowed(""));
            }
            if let Some(&position) = self.positions.get(path.as_str()) {
                cells[position] = match raw.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
                    Some(text) if text.contains('\\') => {
                        serde_json::from_str::<String>(raw).unwrap_or_default().into()
                    }
                    text => text.unwrap_or(raw).into(),
                };
            }
        }
    }
}
