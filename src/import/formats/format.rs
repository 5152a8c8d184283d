//! What each format provides: a way to recognise a record, and a reader.

use crate::import::field::Field;
use crate::import::input_format::InputFormat;
use crate::import::rows::{Builder, Kind};

/// Reads the records of one file, in order.
pub trait Reader {
    fn read(&mut self, record: Field, rows: &mut Builder) -> Result<(), String>;

    /// Adds the rows that the reader has held back, at the end of a file.
    fn end(&mut self, _rows: &mut Builder) {}
}

pub type ReadRecord = fn(Field, &mut Builder) -> Result<(), String>;

#[derive(Clone, Copy)]
pub enum Reads {
    /// Each record stands alone, so batches of them are read on all cores.
    Each(ReadRecord),
    InOrder(fn() -> Box<dyn Reader>),
}

pub struct Format {
    pub name: InputFormat,
    /// The format's name in a note, after the words "read as".
    pub title: &'static str,
    pub kind: Kind,
    pub recognises: fn(Field) -> bool,
    pub reads: Reads,
    /// A caveat that holds for every file of this format.
    pub caveat: Option<&'static str>,
    /// Parts of the paths of files that the same program keeps beside its logs. They hold no
    /// further requests.
    pub side_files: &'static [&'static str],
}

impl Format {
    pub const fn log(
        name: InputFormat,
        title: &'static str,
        recognises: fn(Field) -> bool,
        read: ReadRecord,
    ) -> Self {
        Self {
            name,
            title,
            kind: Kind::Log,
            recognises,
            reads: Reads::Each(read),
            caveat: None,
            side_files: &[],
        }
    }

    pub const fn session(
        name: InputFormat,
        title: &'static str,
        recognises: fn(Field) -> bool,
        reads: Reads,
        side_files: &'static [&'static str],
    ) -> Self {
        Self {
            name,
            title,
            kind: Kind::Session,
            recognises,
            reads,
            caveat: Some(
                "arrivals and latencies are estimated from the times of the log's lines. Each \
                 turn is taken to resend the prompt before it, and a session's first to share its \
                 cached tokens",
            ),
            side_files,
        }
    }
}
