//! Bounds what is held of a text. A small compressed file can unpack to a line of any length.

use std::io::{self, BufRead, ErrorKind};

pub const MAX_CSV_RECORD_MIB: usize = 16;
pub const MAX_JSON_LINE_MIB: usize = 64;
/// A JSON document is read whole, and programs write theirs on one line.
pub const MAX_DOCUMENT_LINE_MIB: usize = 256;
pub const MAX_DOCUMENT_MIB: usize = 1024;

pub fn too_long(line: u64, mib: usize) -> io::Error {
    let problem =
        format!("line {line}: it is over the limit of {mib} MiB for one line. Check that this is a trace");
    io::Error::new(ErrorKind::FileTooLarge, problem)
}

/// Appends line `number` with its newline, and says whether there was one.
pub fn read_line(source: &mut dyn BufRead, out: &mut Vec<u8>, number: u64, mib: usize) -> io::Result<bool> {
    let read = io::Read::take(source, (mib << 20) as u64).read_until(b'\n', out)?;
    if read == mib << 20 && out.last() != Some(&b'\n') { Err(too_long(number, mib)) } else { Ok(read > 0) }
}

pub fn read_document(source: &mut dyn BufRead) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for number in 1.. {
        if !read_line(source, &mut text, number, MAX_DOCUMENT_LINE_MIB)? {
            break;
        }
        if text.len() > MAX_DOCUMENT_MIB << 20 {
            let problem = "it is over the limit of 1 GiB for a JSON document. Export it as JSON lines";
            return Err(io::Error::new(ErrorKind::FileTooLarge, problem));
        }
    }
    Ok(text)
}
