//! A CRC-32 of a whole Parquet file, kept in its footer. The Parquet library writes no checksums of
//! pages, and a damaged page often decodes to other numbers.
//!
//! It stands in `created_by`. A program that rewrites the file replaces that, while it may copy
//! other metadata.

use std::io::{self, Write};

use memchr::memmem;

use super::content::Content;
use crate::error::ReadError;

const LABEL: &str = " (file crc32 ";
/// The checksum is of the file with this in its place.
const BLANK: &str = "00000000";
/// Only a few bytes for each column follow `created_by`.
const TAIL_BYTES: usize = 4 << 10;

pub fn created_by() -> String {
    format!(
        "tailgate version {}{LABEL}{BLANK})",
        env!("CARGO_PKG_VERSION")
    )
}

fn digits_in(tail: &mut [u8]) -> Option<&mut [u8]> {
    let start = memmem::rfind(tail, LABEL.as_bytes())? + LABEL.len();
    tail.get_mut(start..start + BLANK.len())
}

/// Passes a file on, and holds its end back until the checksum is known.
pub struct Checksummed<W> {
    out: W,
    crc: crc32fast::Hasher,
    tail: Vec<u8>,
}

impl<W: Write> Checksummed<W> {
    pub fn new(out: W) -> Self {
        Self {
            out,
            crc: crc32fast::Hasher::new(),
            tail: Vec::new(),
        }
    }

    pub fn finish(mut self) -> io::Result<()> {
        let digits = digits_in(&mut self.tail)
            .ok_or(io::Error::other("the footer has no place for a checksum"))?;
        digits.copy_from_slice(format!("{:08x}", self.crc.finalize()).as_bytes());
        self.out.write_all(&self.tail)
    }
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.crc.update(bytes);
        self.tail.extend_from_slice(bytes);
        let passed = self.tail.len().saturating_sub(TAIL_BYTES);
        self.out.write_all(&self.tail[..passed])?;
        self.tail.drain(..passed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Passes a file that has no checksum: another program's, or one of the first release.
pub fn verify(content: &Content) -> Result<(), ReadError> {
    let tail_start = content.length().saturating_sub(TAIL_BYTES as u64);
    let mut tail = vec![0; (content.length() - tail_start) as usize];
    content.read_at(tail_start, &mut tail)?;
    let Some(digits) = digits_in(&mut tail) else {
        return Ok(());
    };
    let stored = digits.to_vec();
    digits.copy_from_slice(BLANK.as_bytes());
    let mut crc = crc32fast::Hasher::new();
    let mut buffer = vec![0; 1 << 17];
    for start in (0..tail_start).step_by(buffer.len()) {
        buffer.truncate((tail_start - start) as usize);
        content.read_at(start, &mut buffer)?;
        crc.update(&buffer);
    }
    crc.update(&tail);
    if format!("{:08x}", crc.finalize()).as_bytes() == stored {
        Ok(())
    } else {
        Err(ReadError::Damaged)
    }
}
