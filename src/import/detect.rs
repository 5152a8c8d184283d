//! Decides from a file's first records which format it is in.

use super::field::{Field, Reading};
use super::formats::{FORMATS, Format, table};
use super::hints::Hints;
use super::input_format::InputFormat;
use super::numbers::DecimalMark;
use super::records::{Fit, Flaw, Layout, Records, Wanted};
use super::survey::Survey;
use crate::error::{Place, ReadError};
use crate::wire::json::Json;

/// A table's columns are chosen from about this many records.
const SURVEYED_RECORDS: usize = 200;
/// How much other output may come before the first record of a log.
const MOST_BYTES_BEFORE: usize = 16 << 20;

const NO_TRACE: &str = "this is no trace: it has no JSON records, and no header row that names a \
                        time and two token counts. If it is CSV, add one as its first line, such as \
                        time,input_tokens,output_tokens";

pub enum Detected {
    Empty,
    Known(&'static Format),
    /// No known format. The survey tells whether the records can be read by their columns.
    Other(Survey),
}

pub struct Detector<'a> {
    pub hints: &'a Hints,
    /// Whether `--input-format` holds even for a file that does not look like it.
    pub may_force: bool,
}

/// The decimal mark of a file's numbers, if its layout or the user tells it.
pub fn decimal_mark(layout: &Layout, hints: &Hints) -> Option<DecimalMark> {
    let is_open = matches!(layout, Layout::Delimited { separator, .. } if *separator != b',');
    hints
        .decimal_mark
        .or((!is_open).then_some(DecimalMark::Point))
}

fn error_of(place: Place, flaw: Flaw) -> ReadError {
    match flaw {
        Flaw::NotJson => ReadError::NoTrace(NO_TRACE.into()),
        _ => place.has(format!(
            "{}. Mend it, or export the file again",
            flaw.problem()
        )),
    }
}

fn blank_record(header: &[String]) -> Json<'_> {
    Json::object(header.iter().map(|name| (name.as_str(), Json::Null)))
}

impl Detector<'_> {
    fn candidates(&self) -> impl Iterator<Item = &'static Format> {
        FORMATS
            .iter()
            .filter(|format| self.hints.format.is_none_or(|name| name == format.name))
    }

    fn format_of(&self, record: Field) -> Option<&'static Format> {
        self.candidates().find(|format| format.is_in(record))
    }

    pub fn detect(&self, records: &mut Records) -> Result<Detected, ReadError> {
        let mark = decimal_mark(&records.layout, self.hints);
        let mut survey = Survey::default();
        let mut format = self
            .candidates()
            .next()
            .filter(|_| self.may_force && self.hints.format.is_some());
        if let Layout::Delimited { header, .. } = &records.layout {
            header.iter().for_each(|name| survey.add_column(name));
            format = format
                .or(self.format_of(Reading::new(&blank_record(header), self.hints, mark).field()));
        }
        let has_header = matches!(records.layout, Layout::Delimited { .. });
        let (mut count, mut bytes, mut index) = (0, 0, 0);
        let mut first_flaw = None;
        while format.is_none()
            && bytes < MOST_BYTES_BEFORE
            && (count < SURVEYED_RECORDS
                || !has_header && !table::missing(&survey, self.hints).is_empty())
            && let Some(batch) = records.peek(index)
        {
            let surveyed_up_to = count + SURVEYED_RECORDS;
            let mut is_table = None;
            batch.each(&mut |place, record| match record {
                Ok(record) if format.is_none() => {
                    let reading = Reading::new(record, self.hints, mark);
                    count += 1;
                    let is_a_table =
                        || has_header || table::missing(&survey, self.hints).is_empty();
                    if count <= surveyed_up_to || !*is_table.get_or_insert_with(is_a_table) {
                        format = self.format_of(reading.field());
                    }
                    if count <= surveyed_up_to && format.is_none() {
                        survey.add(reading.field());
                    }
                }
                Err(flaw) if first_flaw.is_none() => first_flaw = Some(error_of(place, flaw)),
                _ => {}
            });
            bytes += batch.bytes();
            index += 1;
        }
        if let Some(format) = format {
            return Ok(Detected::Known(format));
        }
        if !table::missing(&survey, self.hints).is_empty() {
            if let Some(error) = records.take_error() {
                return Err(error);
            }
            if survey.fields.is_empty() {
                let no_trace = (count > 0).then(|| ReadError::NoTrace(NO_TRACE.into()));
                return first_flaw.or(no_trace).map_or(Ok(Detected::Empty), Err);
            }
        }
        Ok(if survey.fields.is_empty() {
            Detected::Empty
        } else {
            Detected::Other(survey)
        })
    }
}

impl Wanted for Detector<'_> {
    fn fit(&self, record: &Json) -> Fit {
        let reading = Reading::new(record, self.hints, Some(DecimalMark::Point));
        if self
            .candidates()
            .any(|format| (format.recognises)(reading.field()))
        {
            return Fit::Strong;
        }
        let is_table = || {
            let mut survey = Survey::default();
            survey.add(reading.field());
            // The fields that `--column` names must be there too, and not only be named.
            let is_there = |(_, path): &(String, String)| {
                let root = path.split(['.', '[', ':']).next().unwrap_or_default();
                path.is_empty()
                    || reading
                        .field()
                        .at_loose_path(path)
                        .or(reading.field().at_loose_path(root))
                        .is_some()
            };
            let is_required = |(ours, _): &&(String, String)| {
                ["time", "input", "output"].contains(&ours.as_str())
            };
            table::missing(&survey, self.hints).is_empty()
                && self.hints.columns.iter().filter(is_required).all(is_there)
        };
        if self.format_of(reading.field()).is_some() || is_table() {
            Fit::Weak
        } else {
            Fit::No
        }
    }

    fn is_header(&self, row: &[String], _above: &[Vec<String>]) -> bool {
        self.fit(&blank_record(row)) > Fit::No
    }

    fn is_csv(&self) -> bool {
        self.hints.format == Some(InputFormat::Csv)
    }
}
