//! Some records of a file, not parsed yet, so that any thread can take them.

use std::sync::Arc;

use csv::StringRecord;

use super::documents::Document;
use super::flaw::{Flaw, Visit};
use super::lines;
use crate::error::Place;
use crate::wire::json::Json;

/// A row of a CSV file, or what is wrong with it.
pub struct Cells {
    pub line: u64,
    pub cells: Result<StringRecord, String>,
    /// Whether the file ends with it, and it lacks cells and a line break.
    pub may_be_unfinished: bool,
}

pub enum Batch {
    /// Whole lines, and the number of the first.
    Lines(Vec<u8>, u64),
    /// The rows of a Parquet file as JSON lines, and the number of the first.
    Rows(Vec<u8>, u64),
    Documents(Vec<Document>),
    /// A header, and rows below it.
    Cells(Arc<[String]>, Vec<Cells>),
}

impl Batch {
    /// Shows each record to `visit`. A row of cells is an object of texts, which has null for the
    /// cells that a short row lacks.
    pub fn each(&self, visit: Visit) {
        match self {
            Self::Lines(text, first) => lines::each(text, *first, visit),
            Self::Rows(text, first) => lines::each(text, *first, &mut |place, record| {
                visit(Place::Row(place.number()), record)
            }),
            Self::Documents(documents) => documents.iter().for_each(|one| one.show(visit)),
            Self::Cells(header, rows) => {
                for row in rows {
                    let place = Place::Line(row.line);
                    match &row.cells {
                        Ok(cells) => {
                            let cells = cells.iter().map(Json::from);
                            let padded = cells.chain(std::iter::repeat_with(|| Json::Null));
                            let names = header.iter().map(String::as_str);
                            visit(place, Ok(&Json::object(names.zip(padded))));
                        }
                        Err(problem) => visit(place, Err(Flaw::Bad(problem.clone()))),
                    }
                }
            }
        }
    }

    /// The place of a last row that may still have been being written. Only its reader can tell
    /// whether it has all that it needs.
    pub fn doubtful_end(&self) -> Option<Place> {
        let Self::Cells(_, rows) = self else {
            return None;
        };
        rows.last()
            .filter(|row| row.may_be_unfinished)
            .map(|row| Place::Line(row.line))
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Lines(text, _) | Self::Rows(text, _) => text.len(),
            Self::Documents(documents) => documents.iter().map(|one| one.text.len()).sum(),
            Self::Cells(_, rows) => {
                let cells = rows.iter().flat_map(|row| &row.cells);
                cells.map(|cells| cells.as_slice().len()).sum()
            }
        }
    }

    /// The text and the line of the batch's record, if it has only one.
    pub(super) fn only_record(&self) -> Option<(&[u8], u64)> {
        match self {
            Self::Lines(text, line) if memchr::memchr(b'\n', text.trim_ascii()).is_none() => {
                Some((text, *line))
            }
            Self::Documents(documents) if documents.len() == 1 => {
                Some((&documents[0].text, documents[0].line))
            }
            _ => None,
        }
    }
}
