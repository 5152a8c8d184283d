//! Limits on how much text is held in memory. A small compressed file can unpack to a line of any
//! length.

use crate::error::{Place, ReadError};

/// A batch ends with the first record that takes it past this size.
pub const BATCH_BYTES: usize = 256 << 10;
pub const MAX_CSV_RECORD_MIB: usize = 16;
/// A spreadsheet has no more columns than this.
pub const MAX_CSV_FIELDS: usize = 16_384;
pub const MAX_JSON_LINE_MIB: usize = 64;
/// A JSON value is read whole, unless it is a list at the top of its file.
pub const MAX_DOCUMENT_MIB: usize = 1024;
/// The limit on one line of a JSON document. It is high because programs often write a whole
/// document on one line.
pub const MAX_DOCUMENT_LINE_MIB: usize = 256;

pub fn too_long(line: u64, mib: usize) -> ReadError {
    Place::Line(line).has(format!(
        "it is over the limit of {mib} MiB for one line. Check that this is a trace"
    ))
}
