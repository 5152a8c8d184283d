//! JSON lines as logs really are: with a time or a name before each record, among other output,
//! and torn where a writer was killed.

use std::io::Read;

use super::flaw::{Flaw, Visit};
use super::limits::{self, BATCH_BYTES, MAX_DOCUMENT_LINE_MIB, MAX_JSON_LINE_MIB};
use crate::error::{Place, ReadError};
use crate::wire::json::{Fault, Json};

pub struct Lines<R> {
    source: R,
    /// What has been read of the next batch.
    start: Vec<u8>,
    line: u64,
}

impl<R: Read> Lines<R> {
    pub fn new(start: Vec<u8>, source: R) -> Self {
        Self {
            source,
            start,
            line: 1,
        }
    }

    fn read_batch(&mut self) -> Result<Option<(Vec<u8>, u64)>, ReadError> {
        let mut text = std::mem::take(&mut self.start);
        // A first line may be a whole document.
        let limit_mib = match self.line {
            1 => MAX_DOCUMENT_LINE_MIB,
            _ => MAX_JSON_LINE_MIB,
        };
        let whole_lines = match memchr::memrchr(b'\n', &text) {
            Some(last) => Some(last + 1),
            None => read_past_a_newline(&mut self.source, &mut text, self.line, limit_mib)?,
        };
        if let Some(length) = whole_lines {
            self.start = text.split_off(length);
        }
        let first = self.line;
        self.line += memchr::memchr_iter(b'\n', &text).count() as u64;
        Ok((!text.is_empty()).then_some((text, first)))
    }
}

impl<R: Read> Iterator for Lines<R> {
    /// Whole lines, and the number of the first.
    type Item = Result<(Vec<u8>, u64), ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_batch().transpose()
    }
}

/// Appends to `text`, which is the start of line `line`, until that line has ended. Gives the
/// length of the whole lines in `text`, or `None` at the end of the file.
pub fn read_past_a_newline(
    source: &mut impl Read,
    text: &mut Vec<u8>,
    line: u64,
    limit_mib: usize,
) -> Result<Option<usize>, ReadError> {
    loop {
        let before = text.len();
        if before > limit_mib << 20 {
            return Err(limits::too_long(line, limit_mib));
        }
        text.reserve(BATCH_BYTES);
        if source.take(BATCH_BYTES as u64).read_to_end(text)? == 0 {
            return Ok(None);
        }
        if let Some(last) = memchr::memrchr(b'\n', &text[before..]) {
            return Ok(Some(before + last + 1));
        }
    }
}

pub fn each(text: &[u8], first: u64, visit: Visit) {
    let mut start = 0;
    let ends = memchr::memchr_iter(b'\n', text).chain([text.len()]);
    for (end, number) in ends.zip(first..) {
        let line = text[start..end].trim_ascii();
        start = end + 1;
        if !matches!(line, [] | [b'#', ..] | [b'/', b'/', ..]) {
            show_line(line, Place::Line(number), end == text.len(), visit);
        }
    }
}

fn show_line(line: &[u8], place: Place, is_last: bool, visit: Visit) {
    // A writer may put a batch of records on a line, and a file of prompts may have bare texts.
    if matches!(line, [b'"', ..] | [b'[', b'{', ..]) {
        match Json::parse_record(line) {
            Ok(Json::List(records)) => {
                return records.iter().for_each(|record| visit(place, Ok(record)));
            }
            Ok(text) => return visit(place, Ok(&text)),
            Err(_) => {}
        }
    }
    // Other output may have braces too, but not before a quoted name.
    let Some(start) =
        memchr::memchr_iter(b'{', line).find(|at| super::opens_an_object(&line[*at..]))
    else {
        return visit(place, Err(Flaw::NotJson));
    };
    let has_prefix = line[..start].iter().any(|byte| *byte != 0);
    let mut rest = &line[start..];
    let fault = loop {
        match Json::parse_record(rest) {
            Ok(record) if has_prefix && record.fields().next().is_none() => {
                return visit(place, Err(Flaw::NotJson));
            }
            Ok(record) => return visit(place, Ok(&record)),
            // This is the end of a record whose start is missing.
            Err(Fault::Followed(next))
                if matches!(rest[next..], [b']' | b'}', ..] | [b',', _, ..]) =>
            {
                break Fault::Followed(next);
            }
            Err(Fault::Followed(next)) => {
                show_line(&rest[..next], place, false, visit);
                rest = &rest[next..];
                if !rest.starts_with(b"{") {
                    return;
                } else if rest.len() > next * MOST_JOINED {
                    break Fault::Invalid(0);
                }
            }
            Err(fault) => break fault,
        }
    };
    if fault != Fault::TooDense
        && let Some(record) = record_after_a_tear(rest)
    {
        visit(place, Err(Flaw::Torn));
        return visit(place, Ok(&record));
    }
    let is_cut = fault == Fault::Unfinished || fault == Fault::NotUtf8 && is_cut_in_a_letter(rest);
    let flaw = match fault {
        Fault::Followed(_) if has_prefix => Flaw::NotJson,
        _ if has_prefix && rest == b"{" => Flaw::NotJson,
        _ if is_cut && is_last => Flaw::Unfinished,
        _ if is_cut => Flaw::Torn,
        _ => Flaw::of(fault),
    };
    visit(place, Err(flaw));
}

/// Writers that share a file may put a few records on one line. Each costs a pass over the line.
const MOST_JOINED: usize = 1000;

fn is_cut_in_a_letter(line: &[u8]) -> bool {
    str::from_utf8(line).is_err_and(|error| error.error_len().is_none())
}

/// The record that a restarted writer has appended to a torn one. It opens as the torn one does.
fn record_after_a_tear(line: &[u8]) -> Option<Json<'_>> {
    const MOST_TRIES: usize = 8;
    let name_end = memchr::memchr(b':', line)?;
    let starts = memchr::memmem::find_iter(&line[1..], &line[..name_end]).take(MOST_TRIES);
    starts
        .into_iter()
        .find_map(|start| Json::parse_record(&line[start + 1..]).ok())
}
