//! Reads the files of other programs, and gives their rows once all of a command's files are read.

use std::io::Read;

use super::batches::{self, Job};
use super::clock::Units;
use super::detect::{self, Detected, Detector};
use super::formats::table::{self, advice};
use super::formats::{FORMATS, Format, Reader, Reads};
use super::hints::Hints;
use super::input_format::InputFormat;
use super::merge::Scanned;
use super::pseudonyms::Pseudonyms;
use super::records::{Layout, Records};
use super::rows::Meaning;
use super::rows::mapping::Column;
use super::rows::{Collector, Context, Kind, Source};
use super::survey::Survey;
use crate::error::{ReadError, excerpt};
use crate::keyword::Keyword;
use crate::scrub::{HashKey, KnownParts};
use crate::table::parquet;
use crate::trace::names::NameFilter;
use crate::trace::{Manifest, Row, Table};
use crate::{seed, units};

/// A file whose records have been read, and whose checksum is still to come.
pub struct Opened {
    made_by: &'static str,
    kind: Kind,
    units: Units,
    notes: Vec<String>,
}

pub struct Importer<'a> {
    pub hints: &'a Hints,
    pub key: HashKey,
    /// The pseudonyms that the rows of all files share.
    pub pseudonyms: Pseudonyms,
    pub collector: Collector<'a>,
    /// Whether `--input-format` holds even for a file that does not look like it.
    pub may_force: bool,
    /// Set in a folder, where a file that is refused does not end the command. It then counts the
    /// records of refused files that seem to be requests.
    pub refused_requests: Option<u32>,
    /// The format of each file that has been begun. A table has none.
    pub formats: Vec<Option<&'static Format>>,
    workers: Vec<KnownParts>,
}

impl<'a> Importer<'a> {
    pub fn new(hints: &'a Hints) -> Self {
        Self {
            hints,
            key: hints.hash_key.clone().unwrap_or_else(HashKey::random),
            pseudonyms: Pseudonyms::new(hints),
            collector: Collector::new(hints),
            may_force: true,
            refused_requests: None,
            formats: Vec::new(),
            workers: batches::workers(),
        }
    }

    fn detector(&self) -> Detector<'a> {
        Detector {
            hints: self.hints,
            may_force: self.may_force,
        }
    }

    /// Reads UTF-8 text. `None` if it is empty.
    pub fn read_text(&mut self, text: impl Read) -> Result<Option<Opened>, ReadError> {
        // Until its format is known, a file with a flaw may be anything.
        let as_no_trace = |error| match error {
            ReadError::At(..) | ReadError::Whole(_) => ReadError::NoTrace(error.to_string()),
            other => other,
        };
        let mut records = Records::of_text(text, &self.detector()).map_err(as_no_trace)?;
        let detected = self.detector().detect(&mut records).map_err(as_no_trace)?;
        self.read(records, detected)
    }

    pub fn read_parquet(&mut self, reader: &parquet::Reader) -> Result<Option<Opened>, ReadError> {
        let mut records = Records::of_parquet(reader, |_| true)?;
        let mut detected = self.detector().detect(&mut records)?;
        if let Detected::Other(survey) = &mut detected {
            // A column may be null in all of the first rows.
            reader
                .leaves()
                .iter()
                .for_each(|path| survey.add_column(&path.join(".")));
            if table::missing(survey, self.hints).is_empty() {
                // The other columns may be whole prompts.
                let used = table::Columns::resolve(survey, self.hints)?;
                let is_used = move |root: &str| {
                    used.paths()
                        .any(|path| super::field::after(root, path).is_some())
                };
                records = Records::of_parquet(reader, is_used)?;
            }
        }
        self.read(records, detected)
    }

    fn read(&mut self, records: Records, detected: Detected) -> Result<Option<Opened>, ReadError> {
        if records.had_nuls && !matches!(detected, Detected::Empty) {
            self.collector
                .tally
                .leave_out("runs of NUL bytes, as a log rotation leaves them", 1);
        }
        match detected {
            Detected::Empty => Ok(None),
            Detected::Known(format) => self.read_known(records, format).map(Some),
            Detected::Other(survey) => self.read_table(records, survey).map(Some),
        }
    }

    fn read_known(
        &mut self,
        records: Records,
        format: &'static Format,
    ) -> Result<Opened, ReadError> {
        let columns = Column::all_of_user(self.hints)?;
        self.formats.push(Some(format));
        if format.kind == Kind::Benchmark && !columns.is_empty() {
            return Err(format!(
                "it is {}, whose fields --column cannot rename. Leave that flag out",
                format.title
            )
            .into());
        }
        let job = Job {
            context: Context {
                format: format.name,
                kind: format.kind,
                columns: &columns,
                ..table_context(self.hints, &self.key, &records)
            },
            format: Some(format),
        };
        match format.reads {
            Reads::Each(read) => {
                job.read_on_all_cores(records, read, &mut self.workers, &mut self.collector)?
            }
            Reads::InOrder(new_reader) => job.read_in_order(
                records,
                &mut *new_reader(),
                &mut self.workers[0],
                &mut self.collector,
            )?,
        }
        let time = columns
            .iter()
            .find(|column| column.meaning == Meaning::Time);
        Ok(Opened {
            made_by: format.name.word(),
            kind: format.kind,
            units: Units {
                named: time.and_then(|column| column.unit),
                ..Units::default()
            },
            notes: Vec::new(),
        })
    }

    fn read_table(&mut self, mut records: Records, survey: Survey) -> Result<Opened, ReadError> {
        if !table::missing(&survey, self.hints).is_empty() {
            let refusal = advice::refusal(&survey, self.hints, |hints| {
                self.gives_rows(&mut records, &survey, hints)
            });
            self.count_refused(records, &survey);
            return Err(ReadError::NoTrace(refusal));
        }
        let has_header = matches!(records.layout, Layout::Delimited { .. });
        let mut reader = table::Table::new(survey.clone(), self.hints, has_header)?;
        if let Err(problem) = check_columns(&reader.columns, &records, &survey) {
            self.count_refused(records, &survey);
            return Err(ReadError::NoTrace(problem));
        }
        self.formats.push(None);
        self.collector.survey.absorb(survey);
        let kind = reader.columns.kind;
        let job = Job {
            context: Context {
                kind,
                ..table_context(self.hints, &self.key, &records)
            },
            format: None,
        };
        job.read_in_order(
            records,
            &mut reader,
            &mut self.workers[0],
            &mut self.collector,
        )?;
        Ok(Opened {
            made_by: reader.columns.family.name(),
            kind,
            units: reader.columns.units(),
            notes: reader.columns.notes,
        })
    }

    fn count_refused(&mut self, records: Records, survey: &Survey) {
        let without_flags = Hints::default();
        if let Some(count) = &mut self.refused_requests
            && advice::has_counts(survey, &without_flags)
        {
            for batch in records.map_while(Result::ok) {
                batch.each(&mut |_, record| *count = count.saturating_add(record.is_ok().into()));
            }
        }
    }

    /// Whether the first records of a file give sensible rows when they are read as a table.
    fn gives_rows(&self, records: &mut Records, survey: &Survey, hints: &Hints) -> bool {
        let has_header = matches!(records.layout, Layout::Delimited { .. });
        let job = Job {
            context: table_context(hints, &self.key, records),
            format: None,
        };
        let (Ok(mut reader), Some(batch)) = (
            table::Table::new(survey.clone(), hints, has_header),
            records.peek(0),
        ) else {
            return false;
        };
        let built = job.build(batch, 0, &mut KnownParts::default(), &mut |record, rows| {
            reader.read(record, rows)
        });
        let is_sensible = built.with_counts > 0 && built.with_counts * 2 >= built.added.len();
        let source = Source {
            kind: Kind::Table,
            id: 0,
            may_be_coarse: false,
        };
        let mut trial = Collector::new(hints);
        is_sensible
            && trial.add(built).is_ok()
            && trial
                .end_file(source, reader.columns.units(), &mut Vec::new())
                .is_ok()
    }

    /// Ends a file, and gives what is known of it without its rows.
    pub fn end(
        &mut self,
        opened: Option<Opened>,
        checksum: String,
    ) -> Result<Table<Scanned>, ReadError> {
        let mut table = Table::default();
        if let Some(opened) = opened {
            let source = Source {
                kind: opened.kind,
                id: seed::of_text(&checksum),
                may_be_coarse: opened.made_by == InputFormat::Bedrock.word(),
            };
            table.notes = opened.notes;
            table.rows = self
                .collector
                .end_file(source, opened.units, &mut table.notes)?;
            table.manifest = Manifest::made_by(opened.made_by);
        }
        Ok(Table { checksum, ..table }.with_manifest_from_rows())
    }

    /// Why the files that were begun gave no row, if the last one is a log.
    pub fn why_empty(&self) -> Option<String> {
        let title = self.formats.last().copied()??.title;
        let left_out = self
            .collector
            .tally
            .left_out()
            .map(|note| format!(", and {note}"));
        Some(format!(
            "it holds no requests: it was read as {title}{}. If it is something else, give \
             --input-format",
            left_out.unwrap_or_default()
        ))
    }

    /// Refuses a `--column` whose field no record has had.
    pub fn check_that_columns_were_found(&self) -> Result<(), String> {
        let is_lost = |column: &Column| {
            !column.path.is_empty() && !self.collector.tally.has_found(column.meaning)
        };
        match Column::all_of_user(self.hints)?.into_iter().find(is_lost) {
            Some(column) if !self.formats.is_empty() => {
                Err(no_such_field(&column, &self.collector.survey))
            }
            _ => Ok(()),
        }
    }

    /// Gives `sink` the rows in order of arrival, and says in `table` what was understood.
    pub fn finish(mut self, table: &mut Table<Scanned>, sink: &mut dyn FnMut(&mut Row)) {
        if self.formats.is_empty() {
            return;
        }
        let tally = &self.collector.tally;
        let manifest = &mut table.manifest;
        manifest.failures_unknown |= tally.has_no_statuses;
        manifest.arrivals_unknown |= tally.has_no_arrivals;
        let mut notes = notes_on_formats(&self.formats, tally.is_silent());
        let on_classes = self.collector.survey.note_on_classes();
        let mut filter = NameFilter::for_disguised_names();
        let (mut has_keyed_hashes, mut has_classes) = (false, false);
        let produce = |send: &mut dyn FnMut(Row)| {
            self.collector
                .finish(&mut self.pseudonyms, &mut |mut row, kind| {
                    has_keyed_hashes |= kind.is_log() && !row.shape.prefix_hashes.is_empty();
                    has_classes |= !row.class.is_empty();
                    filter.apply(&mut row);
                    send(row);
                })
        };
        notes.extend(batches::on_two_threads(produce, sink));
        if has_keyed_hashes {
            manifest
                .key_fingerprint
                .get_or_insert_with(|| self.key.fingerprint());
        }
        notes.extend(filter.note());
        notes.extend(on_classes.filter(|_| !has_classes));
        table.notes.splice(..0, notes);
    }
}

fn table_context<'a>(hints: &'a Hints, key: &'a HashKey, records: &Records) -> Context<'a> {
    Context {
        hints,
        key,
        format: InputFormat::Csv,
        kind: Kind::Table,

        decimal_mark: detect::decimal_mark(&records.layout, hints),
        columns: &[],
    }
}

fn no_such_field(column: &Column, survey: &Survey) -> String {
    format!(
        "--column names `{}`, which no row has. Its fields are {}",
        column.path.escape_debug(),
        survey.listed()
    )
}

/// Refuses, before a table is read, a column that it needs and lacks, or that it has twice.
fn check_columns(
    columns: &table::Columns,
    records: &Records,
    survey: &Survey,
) -> Result<(), String> {
    let has_header = matches!(records.layout, Layout::Delimited { .. });
    let is_there = |column: &Column| {
        let is_related = |path: &str| {
            super::field::after(path, &column.path)
                .or(super::field::after(&column.path, path))
                .is_some()
        };
        survey.fields.iter().any(|seen| is_related(&seen.path))
    };
    // A later JSON record may still have a field that the first ones lack.
    let is_needed = |column: &&Column| {
        has_header
            || matches!(
                column.meaning,
                Meaning::Time | Meaning::Input | Meaning::Output
            )
    };
    if let Some(column) = columns
        .mapped
        .iter()
        .filter(is_needed)
        .find(|column| !is_there(column))
    {
        return Err(no_such_field(column, survey));
    }

    let Layout::Delimited { header, .. } = &records.layout else {
        return Ok(());
    };
    match columns
        .paths()
        .find(|path| header.iter().filter(|name| name == path).count() > 1)
    {
        Some(twice) => Err(format!(
            "two columns are named {}. Rename or remove one",
            excerpt(twice)
        )),
        None => Ok(()),
    }
}

/// Says which formats were read, each with its caveat. A benchmark or a public trace with nothing
/// to add gets no note.
fn notes_on_formats(formats: &[Option<&Format>], has_nothing_to_add: bool) -> Vec<String> {
    let mut notes = Vec::new();
    for format in &FORMATS {
        let count = formats
            .iter()
            .flatten()
            .filter(|read| read.name == format.name)
            .count();
        if count == 0 || !format.kind.is_log() && has_nothing_to_add {
            continue;
        }
        notes.push(if count == 1 {
            format!("read as {}", format.title)
        } else {
            format!("read {} as {}", units::counted(count, "file"), format.title)
        });
        notes.extend(
            format
                .caveat
                .map(String::from)
                .filter(|caveat| !notes.contains(caveat)),
        );
    }
    notes
}
