//! Finds the records in a file of prompts: JSON lines, a JSON list, CSV, or a prompt on each line.
//! No message here quotes the file.

use serde_json::{Map, Value};

use crate::error::{Place, excerpt};
use crate::import::records::{Fit, Layout, Records, Wanted};
use crate::wire::json::Json;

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
pub struct Record {
    pub location: Place,
    /// The fields that are not empty, by their names in lower case.
    pub fields: Map<String, Value>,
}

fn name_of(text: &str) -> String {
    text.trim()
        .trim_matches('"')
        .to_lowercase()
        .replace([' ', '-'], "_")
}

fn value_of(json: &Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(_) | Json::LongInteger(_) => json.flattened().parse().unwrap_or_default(),
        Json::Text(_) | Json::LongText(_) => json.text_or_empty().into(),
        Json::List(_) | Json::LongList(_) => json.items().iter().map(value_of).collect(),
        Json::Object(_) => json
            .fields()
            .map(|(name, value)| (name, value_of(value)))
            .collect(),
    }
}

impl Record {
    /// A value that is no object is the prompt itself.
    fn new(location: Place, json: &Json) -> Self {
        let alone = (!json.is_object()).then_some(("prompt", json));
        let is_filled = |value: &Json| {
            value
                .text()
                .map_or(!value.is_null(), |text| !text.trim().is_empty())
        };
        let filled = json
            .fields()
            .chain(alone)
            .filter(|(_, value)| is_filled(value));
        Self {
            location,
            fields: filled
                .map(|(name, value)| (name_of(name), value_of(value)))
                .collect(),
        }
    }

    pub fn first_of(&self, names: &[&str]) -> Option<&Value> {
        names.iter().find_map(|name| self.fields.get(*name))
    }
}

/// A record, or a message that says where and why it cannot be read.
pub type RecordOrProblem = Result<Record, String>;

struct Prompts {
    /// Whether the file's name says that it is a table. Only then may a title stand above its
    /// header, since any line of plain text may be a word such as `question`.
    is_table: bool,
}

fn names_prompt(name: &str) -> bool {
    PROMPT_NAMES.contains(&&*name_of(name))
}

impl Wanted for Prompts {
    fn fit(&self, record: &Json) -> Fit {
        let is_prompt =
            |name: &str| names_prompt(name) || ["messages", "conversations"].contains(&name);
        if record.fields().any(|(name, _)| is_prompt(name)) {
            Fit::Strong
        } else if record.text().is_some() {
            Fit::Weak
        } else {
            Fit::No
        }
    }

    fn is_header(&self, row: &[String], above: &[Vec<String>]) -> bool {
        let filled = |row: &[String]| row.iter().filter(|cell| !cell.is_empty()).count();
        // A row that stands under one as full as itself is data that happens to hold a column's
        // name.
        let is_title = |title: &Vec<String>| self.is_table && filled(title) < filled(row).max(2);
        row.iter().any(|name| names_prompt(name)) && above.iter().all(is_title)
    }

    fn is_among_text(&self) -> bool {
        false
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
    let is_table = ["csv", "tsv"].contains(&extension);
    let records = Records::of_text(text.as_bytes(), &Prompts { is_table })
        .map_err(|problem| problem.to_string())?;
    let is_delimited = match &records.layout {
        Layout::Json => false,
        Layout::Text if ["jsonl", "ndjson", "json"].contains(&extension) => false,
        Layout::Delimited { header, .. } if header.iter().any(|name| names_prompt(name)) => {
            refuse_repeated_names(header)?;
            true
        }
        _ if is_table => {
            return Err(format!(
                "no column is called {}. Add a header",
                PROMPT_NAMES.join(", ")
            ));
        }
        _ => {
            let lines = text
                .lines()
                .zip(1..)
                .filter(|(line, _)| !line.trim().is_empty());
            return Ok(lines
                .map(|(line, number)| Ok(Record::new(Place::Line(number), &line.into())))
                .collect());
        }
    };
    let remedy = if is_delimited {
        "Put quotes around each prompt, with no space before them"
    } else {
        "Give one object on each line, or one list"
    };
    let mut all = Vec::new();
    for batch in records {
        batch
            .map_err(|problem| problem.to_string())?
            .each(&mut |place, record| {
                let record =
                    record.map_err(|flaw| format!("{place}: {}. {remedy}", flaw.problem()));
                all.push(record.map(|json| Record::new(place, json)));
            });
    }
    Ok(all)
}

fn refuse_repeated_names(header: &[String]) -> Result<(), String> {
    let mut names = Vec::from_iter(
        header
            .iter()
            .map(|name| name_of(name))
            .filter(|name| !name.is_empty()),
    );
    names.sort();
    match names.array_windows().find(|[name, next]| name == next) {
        Some([twice, _]) => Err(format!(
            "two columns are called {}. Keep one; JSON lines can give a list",
            excerpt(twice)
        )),
        None => Ok(()),
    }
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
