//! What must hold for any bytes at all. The property tests and the fuzzer both call this check.

use super::hints::Hints;
use super::importer::Importer;
use crate::error::ReadError;
use crate::trace::{Row, Table};

/// The rows of a text, with the notes on them.
pub(super) fn import(text: &[u8], hints: &Hints) -> Result<Table<Vec<Row>>, ReadError> {
    let mut importer = Importer::new(hints);
    let opened = importer.read_text(text)?;
    let mut table = importer.end(opened, String::new())?;
    importer.check_that_columns_were_found()?;
    let mut rows = Vec::new();
    importer.finish(&mut table, &mut |row| rows.push(row.clone()));
    Ok(table.with_rows(rows))
}

/// A file is refused, or gives rows that are in order and that a table can hold.
pub fn check_file(selector: u8, bytes: &[u8]) {
    let hints = Hints {
        skip_bad_rows: selector % 2 == 1,
        ..Hints::default()
    };
    if let Ok(table) = import(bytes, &hints) {
        assert!(table.rows.is_sorted_by_key(|row| row.arrival));
        table
            .rows
            .iter()
            .for_each(|row| assert_eq!(row.check(), Ok(())));
    }
}
