//! Cuts a file of prompts into records: JSON lines, a JSON list, CSV, or a prompt on each line.
//! No message here quotes the file.

use serde_json::{Map, Value};

use crate::error::excerpt;
use crate::wire::json;

/// What a field or a column that holds the prompt may be called.
pub const PROMPT_NAMES: [&str; 7] = [
    "prompt",
    "text",
    "text_input",
    "question",
    "instruction",
    "input",
    "content",
];
const SEPARATORS: [u8; 4] = *b",;\t|";
/// How many rows of title may stand above a header.
const TITLE_ROWS: usize = 10;

pub struct Record {
    /// Where the record stands in its file, such as `line 3`.
    pub location: String,
    /// The fields that are not empty, by their names in lower case.
    pub fields: Map<String, Value>,
}

fn name_of(text: &str) -> String {
    text.trim()
        .trim_matches('"')
        .to_lowercase()
        .replace([' ', '-'], "_")
}

impl Record {
    fn new(location: String, fields: impl IntoIterator<Item = (String, Value)>) -> Self {
        let is_filled = |value: &Value| {
            value
                .as_str()
                .map_or(!value.is_null(), |text| !text.trim().is_empty())
        };
        let filled = fields.into_iter().filter(|(_, value)| is_filled(value));
        Self {
            location,
            fields: filled
                .map(|(name, value)| (name_of(&name), value))
                .collect(),
        }
    }

    fn of_json(location: String, value: Value) -> Self {
        match value {
            Value::Object(fields) => Self::new(location, fields),
            other => Self::new(location, [("prompt".into(), other)]),
        }
    }

    pub fn first_of(&self, names: &[&str]) -> Option<&Value> {
        names.iter().find_map(|name| self.fields.get(*name))
    }
}

/// A record, or a message that says where and why it cannot be read.
pub type RecordOrProblem = Result<Record, String>;

fn parse_json(text: &str) -> serde_json::Result<Value> {
    let mut bytes = text.as_bytes().to_vec();
    json::mend_python_numbers(&mut bytes);
    json::mend_lone_surrogates(&mut bytes);
    serde_json::from_slice(&bytes)
}

/// The items of a file that is one JSON value: a list, an object that wraps a list, or one record.
fn items_of(whole: Value) -> Option<Vec<Value>> {
    let fields = match whole {
        Value::Array(items) => return Some(items),
        Value::Object(fields) => fields,
        _ => return None,
    };
    let is_prompt =
        |name: &str| PROMPT_NAMES.contains(&name) || ["messages", "conversations"].contains(&name);
    let mut lists = fields
        .values()
        .filter_map(Value::as_array)
        .filter(|items| !items.is_empty());
    let has_prompt = fields.keys().any(|name| is_prompt(&name_of(name)));
    match (lists.next(), lists.next()) {
        (Some(only_list), None) if !has_prompt => Some(only_list.clone()),
        _ => Some(vec![Value::Object(fields.clone())]),
    }
}

/// Cuts `text` into records. `extension` decides the format only where the content leaves it open.
pub fn read(text: &str, extension: &str) -> Result<Vec<RecordOrProblem>, String> {
    let text = if text.contains('\n') {
        text.replace("\r\n", "\n")
    } else {
        text.replace('\r', "\n")
    };
    if text.contains('\0') {
        return Err("this is not text. Save it as UTF-8".into());
    }
    let lines = || {
        text.lines()
            .zip(1..)
            .filter(|(line, _)| !line.trim().is_empty())
    };
    let is_object = |line: &str| parse_json(line).is_ok_and(|value| value.is_object());
    if let Some(items) = parse_json(&text).ok().and_then(items_of) {
        let is_one_line = items.len() == 1 && lines().count() == 1;
        let location = |number| format!("{} {number}", if is_one_line { "line" } else { "item" });
        return Ok(items
            .into_iter()
            .zip(1..)
            .map(|(item, number)| Ok(Record::of_json(location(number), item)))
            .collect());
    }
    if ["jsonl", "ndjson", "json"].contains(&extension)
        || lines().take(TITLE_ROWS).any(|(line, _)| is_object(line))
    {
        let record = |(line, number): (&str, u64)| match parse_json(line) {
            Ok(value) => Ok(Record::of_json(format!("line {number}"), value)),
            Err(error) => Err(format!(
                "line {number}: this is not JSON from column {}. Give one object on each line, or \
                 one list",
                error.column()
            )),
        };
        return Ok(lines()
            .filter(|(line, _)| !line.starts_with('#') && !line.starts_with("//"))
            .map(record)
            .collect());
    }
    let is_table = ["csv", "tsv"].contains(&extension);
    match find_header(&text, if is_table { TITLE_ROWS } else { 1 }) {
        Some((separator, position)) => read_table(&text, separator, position),
        None if is_table => Err(format!(
            "no column is called {}. Add a header",
            PROMPT_NAMES.join(", ")
        )),
        None => Ok(lines()
            .map(|(line, number)| Ok(Record::of_json(format!("line {number}"), line.into())))
            .collect()),
    }
}

fn rows(text: &str, separator: u8) -> impl Iterator<Item = csv::StringRecord> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .delimiter(separator)
        .has_headers(false)
        .flexible(true);
    builder
        .from_reader(text.as_bytes())
        .into_records()
        .map_while(Result::ok)
}

/// The separator that gives the widest header with a prompt column, and that header's position.
fn find_header(text: &str, within_rows: usize) -> Option<(u8, usize)> {
    let header_by = |separator| {
        let names_prompt = |row: &csv::StringRecord| {
            row.iter()
                .any(|name| PROMPT_NAMES.contains(&&*name_of(name)))
        };
        let filled =
            |row: &csv::StringRecord| row.iter().filter(|cell| !cell.trim().is_empty()).count();
        let first: Vec<_> = rows(text, separator).take(within_rows).collect();
        let position = first.iter().position(names_prompt)?;
        // A row that stands under one as full as itself is no header, but data that happens to hold
        // a column's name.
        let is_header = first[..position]
            .iter()
            .all(|title| filled(title) < filled(&first[position]).max(2));
        is_header.then_some((first[position].len(), separator, position))
    };
    let (width, separator, position) = SEPARATORS
        .into_iter()
        .rev()
        .filter_map(header_by)
        .max_by_key(|(width, ..)| *width)?;
    // A lone column has no separator, so its commas are text.
    Some((if width == 1 { 0 } else { separator }, position))
}

fn read_table(
    text: &str,
    separator: u8,
    header_position: usize,
) -> Result<Vec<RecordOrProblem>, String> {
    let mut rows = rows(text, separator).skip(header_position).peekable();
    let header = rows.next().unwrap_or_default();
    let mut records = Vec::new();
    let mut names: Vec<String> = header
        .iter()
        .map(name_of)
        .filter(|name| !name.is_empty())
        .collect();
    names.sort();
    if let Some([twice, _]) = names.array_windows().find(|[name, next]| name == next) {
        return Err(format!(
            "two columns are called {}. Keep one; JSON lines can give a list",
            excerpt(twice)
        ));
    }
    while let Some(row) = rows.next() {
        let start_of = |row: &csv::StringRecord| {
            row.position()
                .map_or((0, 0), |at| (at.byte() as usize, at.line()))
        };
        let (start, line) = start_of(&row);
        let end = rows.peek().map_or(text.len(), |next| start_of(next).0);
        let raw = text.get(start..end).unwrap_or_default();
        let location = format!(
            "line {}",
            line as usize + raw.len() - raw.trim_start_matches('\n').len()
        );
        let filled = row
            .iter()
            .collect::<Vec<_>>()
            .iter()
            .rposition(|cell| !cell.trim().is_empty());
        if row.iter().any(|cell| cell.contains('\n')) && raw.matches('"').count() % 2 == 1 {
            return Err(format!(
                "{location}: a quote is not closed. Close or remove it"
            ));
        }
        if filled.is_some_and(|last| last >= header.len()) {
            records.push(Err(format!(
                "{location}: it has more fields than the header. Put quotes around the prompt, \
                 with no space before them"
            )));
        } else if filled.is_some() && row != header {
            let cells = header
                .iter()
                .zip(&row)
                .map(|(name, cell)| (name.into(), cell.into()));
            records.push(Ok(Record::new(location, cells)));
        }
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str, extension: &str) -> Result<Vec<Record>, String> {
        super::read(text, extension)?.into_iter().collect()
    }

    #[test]
    fn every_way_of_saving_gives_the_same_prompts() {
        let files = [
            ("one, two\n\nthree\n", "txt"),
            (
                "{\"prompt\": \"one, two\"}\r\n\r\n{\"Text\": \"three\"}",
                "txt",
            ),
            ("[\"one, two\",\n {\"question\": \"three\"}]", "json"),
            ("Prompt\none, two\nthree", "csv"),
            ("id|prompt\n1|one, two\n2|three", "csv"),
            (
                "# saved\n{\"prompt\": \"one, two\", \"cost\": NaN}\n{\"prompt\": \"three\"}",
                "jsonl",
            ),
            (
                "{\"errors\": [], \"data\": [\n{\"prompt\": \"one, two\"},\n{\"prompt\": \
                 \"three\"}]}",
                "json",
            ),
            ("id,prompt\r1,\"one, two\"\r,\r2,three\r", ""),
            (
                "Our prompts;\n\nID;Prompt\n1;one, two\nID;Prompt\n2;three;\n",
                "csv",
            ),
        ];
        for (text, extension) in files {
            let records = read(text, extension).unwrap();
            let prompts: Vec<_> = records
                .iter()
                .filter_map(|record| record.first_of(&PROMPT_NAMES))
                .collect();
            assert_eq!(prompts, ["one, two", "three"], "{text:?}");
        }
    }

    #[test]
    fn a_broken_file_is_refused_by_line_and_never_quoted() {
        let files = [
            ("{\"prompt\": \"a\"}\n{\"prompt\": secret}", "line 2"),
            ("id,prompt\n\n1,secret, more", "line 3"),
            ("id,prompt\n1,\"secret\n2,b\n", "line 2"),
            ("id,type,body\n1,text,secret\n2,code,secret", "header"),
            ("prompt,contains,Contains\na,secret,b", "two columns"),
            ("id,words\n1,secret", "header"),
        ];
        for (text, expected) in files {
            let message = read(text, "csv").err().unwrap();
            assert!(
                message.contains(expected) && !message.contains("secret"),
                "{message}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]
        #[test]
        fn what_a_csv_writer_wrote_is_read_back(
            prompts in prop::collection::vec("é[a ,;\"\n]{0,8}", 1..5),
        ) {
            let mut writer = csv::Writer::from_writer(Vec::new());
            writer.write_record(["n", "prompt"]).unwrap();
            prompts.iter().for_each(|prompt| writer.write_record(["1", prompt]).unwrap());
            let written = writer.into_inner().unwrap();
            let records = read(str::from_utf8(&written).unwrap(), "csv").unwrap();
            let read: Vec<_> = records
                .iter()
                .map(|record| record.fields["prompt"].as_str().unwrap())
                .collect();
            prop_assert_eq!(read, prompts);
        }
    }
}
