//! The one reader of other programs' files. It cuts JSON lines, JSON documents, CSV and Parquet
//! into records, each of which is a JSON value. It goes by a file's content, never by its name.

mod batch;
pub mod columnar;
mod delimited;
mod documents;
mod flaw;
mod limits;
mod lines;

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::sync::Arc;

pub use batch::Batch;
use delimited::Header;
use documents::Documents;
pub use flaw::Flaw;
pub use limits::BATCH_BYTES;
use lines::Lines;

use crate::error::ReadError;
use crate::table::parquet;
use crate::wire::json::{Fault, Json};

/// How much of a file's start decides how it is cut into records.
const HEAD_BYTES: u64 = 256 << 10;
/// How many lines of title may stand above JSON lines that are not known by their fields.
const TITLE_LINES: usize = 10;

/// How well a JSON value fits what the caller is looking for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    No,
    Weak,
    Strong,
}

/// What the caller is looking for. It tells a header from a title, and a record from its wrapper.
pub trait Wanted {
    fn fit(&self, record: &Json) -> Fit;

    fn is_header(&self, row: &[String], above: &[Vec<String>]) -> bool;

    /// Whether records may stand among other text, as a log's do.
    fn is_among_text(&self) -> bool {
        true
    }

    /// Whether the user has said that the file is CSV.
    fn is_csv(&self) -> bool {
        false
    }
}

pub enum Layout {
    Json,
    Delimited {
        separator: u8,
        header: Arc<[String]>,
    },
    /// The file's start has no JSON and no header. Any JSON lines further down are its records.
    Text,
}

type Batches<'a> = Box<dyn Iterator<Item = Result<Batch, ReadError>> + 'a>;

pub struct Records<'a> {
    pub layout: Layout,
    /// Whether the file opened with NUL bytes, as one does that was truncated under its writer.
    pub had_nuls: bool,
    /// The batches that have been looked at, and not taken yet.
    ahead: VecDeque<Batch>,
    /// What ended the reading of batches ahead.
    error: Option<ReadError>,
    rest: Batches<'a>,
}

impl<'a> Records<'a> {
    fn new(layout: Layout, batches: impl Iterator<Item = Result<Batch, ReadError>> + 'a) -> Self {
        Self {
            layout,
            had_nuls: false,
            ahead: VecDeque::new(),
            error: None,
            rest: Box::new(batches.fuse()),
        }
    }

    fn of_documents(documents: Documents<impl BufRead + 'a>) -> Self {
        Self::new(
            Layout::Json,
            documents.map(|read| read.map(Batch::Documents)),
        )
    }

    /// The rows of a Parquet file, with only the columns that `wanted` picks by name.
    pub fn of_parquet(
        reader: &parquet::Reader,
        wanted: impl Fn(&str) -> bool + 'a,
    ) -> Result<Self, ReadError> {
        let mut next_row = 1;
        let batches = columnar::json_lines(reader, wanted)?.map(move |text| {
            let text = text?.into_bytes();
            let first = next_row;
            next_row += memchr::memchr_iter(b'\n', &text).count() as u64;
            Ok(Batch::Rows(text, first))
        });
        Ok(Self::new(Layout::Json, batches))
    }

    /// The records of UTF-8 text.
    pub fn of_text(text: impl Read + 'a, wanted: &dyn Wanted) -> Result<Self, ReadError> {
        let mut text = BufReader::with_capacity(1 << 16, text);
        let had_nuls = skip_nuls(&mut text)?;
        let mut head = Vec::new();
        text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        if opens_an_object(&head) && !head.trim_ascii_start().contains(&b'\n') {
            lines::read_past_a_newline(&mut text, &mut head, 1, limits::MAX_DOCUMENT_LINE_MIB)?;
        }
        let records = match Cut::of(&head, wanted)? {
            Cut::Lines(layout) => {
                let lines = Lines::new(head, text);
                Self::new(
                    layout,
                    lines.map(|read| read.map(|(text, first)| Batch::Lines(text, first))),
                )
            }
            Cut::Documents => {
                let has_lists = documents::opens_a_list(&head);
                let whole = Cursor::new(head).chain(text);
                Self::of_documents(Documents::new(whole, 1, has_lists))
            }
            Cut::Rows(header) => {
                let layout = Layout::Delimited {
                    separator: header.separator,
                    header: header.names.clone(),
                };
                let whole = Cursor::new(head).chain(text);
                Self::new(layout, delimited::Rows::new(whole, header))
            }
        };
        Ok(Self {
            had_nuls,
            ..records.unwrapped(wanted)
        })
    }

    /// If the file is one object that wraps a list of records, gives those.
    fn unwrapped(mut self, wanted: &dyn Wanted) -> Self {
        if !matches!(self.layout, Layout::Json) || self.peek(1).is_some() || self.error.is_some() {
            return self;
        }
        let Some((text, line)) = self.ahead.front().and_then(Batch::only_record) else {
            return self;
        };
        let Some(list) = documents::only_list(text) else {
            return self;
        };
        let fit_of_first = match Documents::new(&text[list.clone()], 1, true).next_document() {
            Ok(Some(first)) => fit_of(&first.text, wanted),
            _ => Fit::No,
        };
        let fit_of_whole = match Json::parse_record(text) {
            Ok(whole) => wanted.fit(&whole),
            Err(Fault::TooDense) => Fit::No,
            Err(_) => return self,
        };
        if fit_of_whole == Fit::Strong || fit_of_whole > fit_of_first {
            return self;
        }
        let line = line + memchr::memchr_iter(b'\n', &text[..list.start]).count() as u64;
        let list = Cursor::new(text[list].to_vec());
        Self::of_documents(Documents::new(list, line, true))
    }

    /// The batch that comes `index` batches after the next. An error waits until it is reached.
    pub fn peek(&mut self, index: usize) -> Option<&Batch> {
        while self.ahead.len() <= index && self.error.is_none() {
            match self.rest.next()? {
                Ok(batch) => self.ahead.push_back(batch),
                Err(error) => self.error = Some(error),
            }
        }
        self.ahead.get(index)
    }

    /// The error that `peek` has met, if any.
    pub fn take_error(&mut self) -> Option<ReadError> {
        self.error.take()
    }
}

impl Iterator for Records<'_> {
    type Item = Result<Batch, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.peek(0);
        self.ahead
            .pop_front()
            .map(Ok)
            .or_else(|| self.error.take().map(Err))
    }
}

/// How a text is cut into records.
enum Cut {
    Lines(Layout),
    Documents,
    Rows(Header),
}

impl Cut {
    fn of(head: &[u8], wanted: &dyn Wanted) -> Result<Self, ReadError> {
        let of_json = if wanted.is_csv() {
            None
        } else {
            Self::of_json(head, wanted)
        };
        if let Some(cut) = of_json {
            return Ok(cut);
        }
        if let Some(problem) = why_not_text(head) {
            return Err(ReadError::NoTrace(problem.into()));
        }
        if let Some(header) = Header::find(head, |row, above| wanted.is_header(row, above)) {
            return Ok(Self::Rows(header));
        }
        if wanted.is_among_text() && best_fit_of_lines(head, wanted) > Fit::No {
            return Ok(Self::Lines(Layout::Json));
        }
        Ok(Header::guess(head).map_or(Self::Lines(Layout::Text), Self::Rows))
    }

    fn of_json(head: &[u8], wanted: &dyn Wanted) -> Option<Self> {
        let lines = || head.trim_ascii_start().split(|byte| *byte == b'\n');
        let is_object = |line| Json::parse_record(line).is_ok_and(|json| json.fields().count() > 0);
        if documents::opens_a_list(head) {
            return Some(Self::Documents);
        }
        if opens_an_object(head) {
            let end = memchr::memrchr(b'\n', head).unwrap_or(head.len());
            match Json::parse_record(lines().next()?) {
                Ok(_) | Err(Fault::TooDense) => return Some(Self::Lines(Layout::Json)),
                Err(_) => {}
            }
            // A first line that is not whole is the start of a document, or it is torn.
            let is_torn = matches!(Json::parse_record(&head[..end]), Err(Fault::Invalid(_)))
                && lines().any(|line| line.starts_with(b"{") && is_object(line));
            return Some(if is_torn {
                Self::Lines(Layout::Json)
            } else {
                Self::Documents
            });
        }
        if !wanted.is_among_text() {
            return lines()
                .take(TITLE_LINES)
                .any(is_object)
                .then_some(Self::Lines(Layout::Json));
        }
        // A program may print indented documents among its other output.
        let indented = memchr::memmem::find(head, b"{\n").or(memchr::memmem::find(head, b"{\r\n"));
        if let Some(start) = indented
            && let Ok(Some(first)) = Documents::new(&head[start..], 1, false).next_document()
            && fit_of(&first.text, wanted) == Fit::Strong
        {
            return Some(Self::Documents);
        }
        let has_lines = lines().take(TITLE_LINES).any(is_object)
            || best_fit_of_lines(head, wanted) == Fit::Strong;
        has_lines.then_some(Self::Lines(Layout::Json))
    }
}

fn fit_of(text: &[u8], wanted: &dyn Wanted) -> Fit {
    Json::parse_record(text).map_or(Fit::No, |record| wanted.fit(&record))
}

fn best_fit_of_lines(head: &[u8], wanted: &dyn Wanted) -> Fit {
    let mut best = Fit::No;
    lines::each(head, 1, &mut |_, record| {
        if let Ok(record @ Json::Object(_)) = record {
            best = best.max(wanted.fit(record));
        }
    });
    best
}

fn opens_an_object(head: &[u8]) -> bool {
    let Some(rest) = head.trim_ascii_start().strip_prefix(b"{") else {
        return false;
    };
    matches!(rest.trim_ascii_start(), [] | [b'"' | b'}', ..])
}

fn why_not_text(head: &[u8]) -> Option<&'static str> {
    if head.starts_with(b"PK\x03\x04") || head.starts_with(b"\xd0\xcf\x11\xe0") {
        Some("this is a spreadsheet or a zip archive. Save it as CSV, or unpack it")
    } else if head.starts_with(b"SQLite format") {
        Some(
            "this is a SQLite database. Export its requests as JSON or CSV, as `opencode export` \
             does",
        )
    } else if head.contains(&0) {
        Some("this is no trace: it is neither Parquet nor text. If it is UTF-16, save it as UTF-8")
    } else {
        None
    }
}

/// Skips the NUL bytes at the start of a file, and says whether there were any.
fn skip_nuls(text: &mut impl BufRead) -> std::io::Result<bool> {
    let mut had_any = false;
    loop {
        let count = text
            .fill_buf()?
            .iter()
            .take_while(|byte| **byte == 0)
            .count();
        if count == 0 {
            return Ok(had_any);
        }
        text.consume(count);
        had_any = true;
    }
}
