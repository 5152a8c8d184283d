//! Tells JSON from delimited text by the start of a file, and reads it as such.

use std::io::{BufRead, BufReader, Read};

use super::imported::{Found, Import};
use super::logs::{InputFormat, Logs};
use crate::error::ReadError;
use crate::import::{delimited, json};

/// How much of a file's start decides its format, its separator and its header.
pub(super) const HEAD_BYTES: u64 = 256 << 10;

pub(super) fn read_text(mut text: impl Read, logs: &mut Logs) -> Result<Found, ReadError> {
    let mut head = Vec::new();
    text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    if head.starts_with(b"PK\x03\x04") || head.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err(ReadError::NoTrace(
            "this is a spreadsheet or a zip archive. Save it as CSV, or unpack it".into(),
        ));
    }
    if head.contains(&0) {
        let problem =
            "this is no trace: it is neither Parquet nor text. If it is UTF-16, save it as UTF-8";
        return Err(ReadError::NoTrace(problem.into()));
    }
    let whole: &mut dyn BufRead =
        &mut BufReader::with_capacity(1 << 16, head.as_slice().chain(text));
    match head.trim_ascii_start() {
        [] => Ok(Import::empty().into()),
        _ if logs.hints.format == Some(InputFormat::Csv) => delimited::read(whole, &head, logs),
        [b'{', ..] => json::read(whole, logs),
        _ if json::is_lines_among_text(&head, logs) => json::read_lines(whole, logs),
        [b'[', ..] => json::read(whole, logs),
        _ => delimited::read(whole, &head, logs),
    }
}
