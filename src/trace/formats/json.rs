//! JSON lines and JSON documents. Nested objects give dotted column names, such as `usage.prompt_tokens`.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::BufRead;

use serde_json::value::RawValue;

use super::import::Importer;
use super::{DecimalMark, Hints, Import, limits, peers, read_failure, weka};

/// Keys past this many, or nested deeper, are data and not column names.
const MAX_COLUMNS: usize = 512;
const MAX_DEPTH: usize = 3;
/// The records that together give the header.
const HEADER_RECORDS: usize = 200;

pub type Object<'a> = BTreeMap<Cow<'a, str>, &'a RawValue>;

/// Describes a parser's complaint without its message, which may quote the input.
pub fn invalid(error: &serde_json::Error) -> String {
    let what = if error.is_data() { "has a field missing or of the wrong type" } else { "is not valid JSON" };
    format!("line {}, column {}: it {what}. Mend it, or export the file again", error.line(), error.column())
}

fn is_nested(object: &Object) -> bool {
    weka::recognises(object) || peers::recognises(object)
}

pub fn is_lines_under_a_title(head: &[u8]) -> bool {
    head.split(|&byte| byte == b'\n')
        .take(5)
        .any(|line| serde_json::from_slice::<Object>(line).is_ok_and(|object| !object.is_empty()))
}

pub fn read_lines(source: &mut dyn BufRead, hints: &Hints) -> Result<Import, String> {
    let is_comment = |line: &Vec<u8>| line.starts_with(b"#") || line.starts_with(b"//");
    let next_line = |number| {
        let mut line = Vec::new();
        let read = limits::read_line(source, &mut line, number, limits::MAX_JSON_LINE_MIB);
        read.map(|is_there| is_there.then_some(line)).transpose()
    };
    let lines = (1..).map_while(next_line).zip(1..).filter(|(line, _)| !line.as_ref().is_ok_and(is_comment));
    read_records(lines.map(|(line, number)| Ok((number, Cow::Owned(line.map_err(read_failure)?)))), hints)
}

pub fn read(source: &mut dyn BufRead, head: &[u8], hints: &Hints) -> Result<Import, String> {
    let first_line = head.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    if serde_json::from_slice::<Object>(first_line).is_ok_and(|object| !is_nested(&object)) {
        return read_lines(source, hints);
    }
    let text = limits::read_document(source).map_err(read_failure)?;
    let mut documents = Vec::new();
    for document in serde_json::Deserializer::from_slice(&text).into_iter::<&RawValue>() {
        let document = document.map_err(|error| invalid(&error))?;
        documents.extend(
            serde_json::from_str::<Vec<&RawValue>>(document.get()).unwrap_or_else(|_| vec![document]),
        );
    }
    let first = documents
        .first()
        .and_then(|first| serde_json::from_str::<Object>(first.get()).ok())
        .unwrap_or_default();
    if weka::recognises(&first) {
        return weka::read(&documents);
    }
    if peers::recognises(&first) {
        return peers::read(&first, &documents);
    }
    // An export often wraps its one list of records in an object.
    let mut lists =
        first.values().filter_map(|value| serde_json::from_str::<Vec<&RawValue>>(value.get()).ok());
    if let (1, Some(records), None) = (documents.len(), lists.next(), lists.next())
        && records.first().is_some_and(|record| record.get().starts_with('{'))
    {
        documents = records;
    }
    let (mut line, mut counted) = (1, 0);
    let records = documents.iter().map(|document| {
        let offset = document.get().as_ptr().addr() - text.as_ptr().addr();
        line += memchr::memchr_iter(b'\n', &text[counted..offset]).count() as u64;
        counted = offset;
        Ok((line, Cow::Borrowed(document.get().as_bytes())))
    });
    read_records(records, hints)
}

fn read_records<'a>(
    records: impl Iterator<Item = Result<(u64, Cow<'a, [u8]>), String>>,
    hints: &Hints,
) -> Result<Import, String> {
    let mut records =
        records.filter(|record| !record.as_ref().is_ok_and(|(_, text)| text.trim_ascii().is_empty()));
    let first: Vec<_> = records.by_ref().take(HEADER_RECORDS).collect::<Result<_, _>>()?;
    if first.is_empty() {
        return Ok(Import::of("empty", Vec::new()));
    }
    let mut header = Header::default();
    for (_, text) in &first {
        header.cells(text);
    }
    let mut importer = Importer::new(&header.names, hints, Some(DecimalMark::Point), "line")?;
    for record in first.into_iter().map(Ok).chain(records) {
        let (line, text) = record?;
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
