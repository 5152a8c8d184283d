//! Logs and benchmarks' results that are known by their fields. Each format is one file with a
//! `Reader`, which tells one `Builder` what each record says. All the files of a command go through
//! the same builder.

mod aiperf;
mod bedrock;
mod bench_serve;
mod builder;
mod claude_code;
mod codex;
mod deduplicator;
mod dynamo;
mod envoy;
mod field;
mod format;
mod guidellm;
mod langfuse;
mod litellm;
mod messages;
mod openrouter;
mod otlp;
mod prompt;
mod sglang;
mod tally;
mod turns;

use std::cell::Cell;
use std::rc::Rc;

use builder::{Builder, Labels};
use deduplicator::MERGED;
use field::{Field, Reading};
pub use format::Format;
use format::Reader;
use tally::Tally;
use turns::Turns;

use super::bad_rows::BadRows;
use super::hints::Hints;
use super::imported::Sink;
pub use super::input_format::InputFormat;
use super::merge::Scanned;
use super::prefixes::{Assumed, SharedPrefix};
use super::pseudonyms::Pseudonyms;
use super::{DecimalMark, paths};
use crate::error::{Place, ReadError};
use crate::keyword::Keyword;
use crate::table::select;
use crate::trace::names::NameFilter;
use crate::trace::{Loss, Manifest, Missing, Row, Table};
use crate::wire::json::Json;
use crate::{seed, units};

static FORMATS: [Format; 14] = [
    litellm::FORMAT,
    otlp::FORMAT,
    langfuse::FORMAT,
    envoy::FORMAT,
    dynamo::FORMAT,
    sglang::FORMAT,
    bedrock::FORMAT,
    openrouter::FORMAT,
    claude_code::FORMAT,
    codex::FORMAT,
    bench_serve::OF_SGLANG,
    bench_serve::OF_VLLM,
    guidellm::FORMAT,
    aiperf::FORMAT,
];

/// What `--column` may pick from any field of a known log.
const LABELS: [&str; 3] = ["class", "session", "model"];

/// The fields in which APIs and log collectors wrap records: as a list, as an object or as JSON
/// text.
const WRAPPERS: [&str; 10] = [
    "data",
    "logEvents",
    "events",
    "observations",
    "hits",
    "_source",
    "jsonPayload",
    "message",
    "@message",
    "log",
];
const DEEPEST_WRAPPING: usize = 3;

/// Shows `visit` the records of a format that `value` is or wraps, and says whether there were any.
fn each_record(format: &Format, value: Field, depth: usize, visit: &mut dyn FnMut(Field)) -> bool {
    if (format.recognises)(value) {
        visit(value);
        return true;
    }
    if depth >= DEEPEST_WRAPPING {
        return false;
    }
    let mut has_any = false;
    for name in WRAPPERS {
        let wrapped = value.get(name).parsed();
        let wrapped = wrapped.field();
        for inner in wrapped
            .items()
            .chain([wrapped])
            .filter(|inner| inner.json().is_object())
        {
            has_any |= each_record(format, inner, depth + 1, visit);
        }
    }
    has_any
}

struct File {
    format: &'static Format,
    /// The index of the file's first row among the rows of all files.
    first_row: usize,
    /// The hash of the file's checksum, from which its rows' ids derive.
    source: u64,
}

pub struct Logs<'a> {
    pub hints: &'a Hints,
    /// Set while a file is read that may be anything, and is wanted only if it is a log.
    pub takes_only_logs: bool,
    /// The pseudonyms that the rows of all files share, logs and tables alike.
    pub pseudonyms: Pseudonyms,
    reading: Rc<Reading>,
    rows: Builder,
    files: Vec<File>,
    reader: Option<Box<dyn Reader>>,
    bad_rows: BadRows,
    /// The format of a file for which `--column` names more than its labels.
    overruled: Cell<Option<&'static Format>>,
}

impl<'a> Logs<'a> {
    pub fn new(hints: &'a Hints) -> Self {
        let reading = Rc::new(Reading::new(hints.clone()));
        Self {
            hints,
            takes_only_logs: false,
            pseudonyms: Pseudonyms::new(hints),
            rows: Builder::new(reading.clone()),
            reading,
            files: Vec::new(),
            reader: None,
            overruled: Cell::new(None),
            bad_rows: BadRows::new(hints),
        }
    }

    /// How many files have been taken for logs.
    pub fn files(&self) -> usize {
        self.files.len()
    }

    pub fn allow_a_table(&self) -> Result<(), ReadError> {
        if self.takes_only_logs {
            Err(ReadError::NoTrace("it is in no known log format".into()))
        } else {
            Ok(())
        }
    }

    fn has_own_columns(&self) -> bool {
        self.hints
            .columns
            .iter()
            .any(|(ours, _)| !LABELS.contains(&&**ours))
    }

    /// The formats that the flags allow. If the user names columns other than labels and no format,
    /// there is none, so that the file is read by those columns.
    fn candidates(&self) -> impl Iterator<Item = &'static Format> {
        let has_own_columns = self.has_own_columns();
        FORMATS.iter().filter(move |format| {
            self.hints
                .format
                .map_or(!has_own_columns, |name| name == format.name)
        })
    }

    fn recognised(&self, record: &Json) -> Option<&'static Format> {
        let record = Field::new(record, &self.reading);
        let fits = |format: &&Format| each_record(format, record, 0, &mut |_| {});
        if self.has_own_columns() && self.overruled.get().is_none() {
            self.overruled.set(FORMATS.iter().find(fits));
        }
        self.candidates().find(fits)
    }

    pub fn recognises(&self, record: &Json) -> bool {
        self.recognised(record).is_some()
    }

    /// The format of a file that holds this record.
    pub fn detect(&self, record: &Json) -> Option<&'static Format> {
        let is_forced = self.hints.format.is_some() && !self.takes_only_logs;
        if is_forced {
            self.candidates().next()
        } else {
            self.recognised(record)
        }
    }

    pub fn recognises_header(&self, header: &[String]) -> bool {
        self.recognises(&blank_record(header))
    }

    pub fn detect_in_header(&self, header: &[String]) -> Option<&'static Format> {
        self.detect(&blank_record(header))
    }

    pub fn begin(&mut self, format: &'static Format) {
        self.files.push(File {
            format,
            first_row: self.rows.len(),
            source: 0,
        });
        self.reader = Some((format.reader)());
        self.rows.begin(format.name);
        self.take_decimal_mark(Some(DecimalMark::Point));
    }

    pub fn take_decimal_mark(&mut self, mark: Option<DecimalMark>) {
        self.reading
            .decimal_mark
            .set(self.hints.decimal_mark.or(mark));
    }

    pub fn read(&mut self, record: &Json, place: Place) -> Result<(), ReadError> {
        let (Some(file), Some(reader)) = (self.files.last(), &mut self.reader) else {
            return Ok(());
        };
        let record = Field::new(record, &self.reading);
        let mut problem = None;
        let mut read = |record: Field| {
            let label = |ours| {
                let path = paths::dotted(self.hints.column(ours)?);
                Some(record.text_at(&path).unwrap_or_default())
            };
            self.rows.label_next(Labels {
                class: label("class"),
                session: label("session"),
                model: label("model"),
            });
            let read = reader.read(record, &mut self.rows);
            problem = problem
                .take()
                .or(self.reading.take_problem().and(read).err());
        };
        if !each_record(file.format, record, 0, &mut read) {
            if self.hints.format.is_some() {
                read(record)
            } else {
                self.rows.leave_out("records of another kind")
            }
        }
        match problem {
            // A benchmark's whole result is one record, so leaving it out is no remedy.
            Some(problem)
                if file.format.is_benchmark && file.format.name != InputFormat::AiPerf =>
            {
                Err(problem.into())
            }
            Some(problem) => self.reject(place, &problem),
            None => Ok(()),
        }
    }

    pub fn reject(&mut self, place: Place, problem: &str) -> Result<(), ReadError> {
        self.bad_rows.reject(place, problem)
    }

    pub fn leave_out(&mut self, what: &'static str) {
        self.rows.leave_out(what);
    }

    /// Ends the file that was begun, and gives what is known of it without its rows.
    pub fn end(&mut self, checksum: String) -> Table<Scanned> {
        let file = self.files.last_mut().expect("a log was begun");
        if let Some(mut reader) = self.reader.take() {
            reader.end(&mut self.rows);
        }
        file.source = seed::of_text(&checksum);
        let rows = Scanned::of_log(self.rows.take_count());
        Table {
            rows,
            checksum,
            manifest: Manifest::made_by(file.format.name.word()),
            ..Table::default()
        }
    }

    pub fn why_empty(&self) -> String {
        let title = self.files.last().map_or("a log", |file| file.format.title);
        let left_out = self
            .rows
            .tally
            .left_out()
            .map(|note| format!(", and {note}"))
            .unwrap_or_default();
        format!(
            "it holds no requests: it was read as {title}{left_out}. If it is something else, \
             give --input-format"
        )
    }

    /// Tells the user where `--column` and a known format are at odds.
    fn note_on_columns(&self) -> Option<String> {
        if let (Some(format), None) = (self.overruled.get(), self.hints.format) {
            Some(format!(
                "it looks like {}, and --column has it read by its columns alone, so its prompts \
             are lost and repeats may count",
                format.title
            ))
        } else if self.has_own_columns() && !self.files.is_empty() {
            Some("with this --input-format, --column can name only class, session and model".into())
        } else {
            None
        }
    }

    /// Gives `sink` the rows of all the logs, and says in `table` what was understood.
    pub fn finish(self, table: &mut Table<Scanned>, sink: Sink) {
        table.notes.extend(self.note_on_columns());
        let Self {
            files,
            rows,
            hints,
            bad_rows,
            mut pseudonyms,
            ..
        } = self;
        if files.is_empty() {
            return;
        }
        let has = |name| files.iter().any(|file| file.format.name == name);
        let (mut rows, mut tally) = rows.finish();
        let has_whole_seconds = || rows.arrivals().all(|time| time.0 % 1_000_000 == 0);
        if has(InputFormat::Bedrock) && has_whole_seconds() {
            rows = select::spread(&rows, std::time::Duration::from_secs(1));
            tally.say(
                "its times are whole seconds, so the requests of each second are spread evenly \
                 over it",
            );
        }
        let mut turns = Turns::default();
        let mut histories = Assumed::new(SharedPrefix::Cached);
        let mut filter = NameFilter::for_imports();
        let mut missing = bad_rows.missing();
        missing.add(tally.unsaved);
        let count = if missing == Missing::default() {
            0
        } else {
            rows.iter().filter(|row| row.id != MERGED).count()
        };
        for (index, row) in rows.drain().filter(|row| row.id != MERGED).enumerate() {
            let file = &files[files.partition_point(|file| file.first_row as u64 <= row.id) - 1];
            let mut row = Row {
                id: seed::id(file.source, row.id - file.first_row as u64),
                ..row
            };
            pseudonyms.apply(&mut row);
            turns.link(&mut row);
            if matches!(
                file.format.name,
                InputFormat::ClaudeCode | InputFormat::Codex
            ) && hints.shared_prefix.is_none()
            {
                row = histories.apply(row);
            }
            if !file.format.is_benchmark {
                tally.complete(&mut row);
            }
            row.missing = missing.part_of_row(index, count);
            row.losses.add_if(tally.has_no_statuses, Loss::NoStatus);
            row.losses.add_if(tally.has_no_arrivals, Loss::NoArrival);
            filter.apply(&mut row);
            sink(&mut row);
        }
        tally.mark(&mut table.manifest);
        let mut notes = notes_on_formats(&files, &tally);
        notes.extend(bad_rows.note());
        notes.extend(tally.notes(hints.shared_prefix));
        notes.extend(filter.note());
        table.notes.splice(..0, notes);
    }
}

/// Says which formats were read, each with its caveat. A benchmark with nothing to add gets no
/// note.
fn notes_on_formats(files: &[File], tally: &Tally) -> Vec<String> {
    let mut notes = Vec::new();
    for format in &FORMATS {
        let count = files
            .iter()
            .filter(|file| file.format.name == format.name)
            .count();
        if count == 0 || format.is_benchmark && tally.is_silent() {
            continue;
        }
        notes.push(if count == 1 {
            format!("read as {}", format.title)
        } else {
            format!("read {} as {}", units::counted(count, "file"), format.title)
        });
        notes.extend(format.caveat.map(String::from));
    }
    notes
}

fn blank_record(header: &[String]) -> Json<'_> {
    Json::object(header.iter().map(|name| (name.as_str(), Json::Null)))
}
