//! What each log format provides: a way to recognise a record, and a reader.

use super::builder::Builder;
use super::field::Field;
use crate::import::input_format::InputFormat;

/// Reads the records of one file, in order.
pub trait Reader {
    fn read(&mut self, record: Field, rows: &mut Builder) -> Result<(), String>;

    /// Adds the rows that the reader has held back, at the end of a file.
    fn end(&mut self, _rows: &mut Builder) {}
}

pub struct Format {
    pub name: InputFormat,
    /// The format's name in a note, after the words "read as".
    pub title: &'static str,
    pub recognises: fn(Field) -> bool,
    pub reader: fn() -> Box<dyn Reader>,
    /// A caveat that holds for every log of this format.
    pub caveat: Option<&'static str>,
    pub is_benchmark: bool,
}

impl Format {
    pub const fn new(
        name: InputFormat,
        title: &'static str,
        recognises: fn(Field) -> bool,
        reader: fn() -> Box<dyn Reader>,
    ) -> Self {
        Self {
            name,
            title,
            recognises,
            reader,
            caveat: None,
            is_benchmark: false,
        }
    }
}

/// A plain function serves as a reader, because most formats have one request in each record and
/// need no state.
impl<F: Fn(Field, &mut Builder) -> Result<(), String>> Reader for F {
    fn read(&mut self, record: Field, rows: &mut Builder) -> Result<(), String> {
        self(record, rows)
    }
}
