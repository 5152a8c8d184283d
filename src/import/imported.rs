//! What a reader makes of one file.

use crate::trace::{Manifest, Row, Table};

pub struct Import {
    /// Its rows come in the order of the file, or of arrival.
    pub table: Table<Box<dyn Iterator<Item = Row>>>,
    /// The file is an export of ours and brings its own ids. Otherwise they count rows from zero.
    pub has_ids: bool,
    /// Its columns have our names, so its classes may be called whatever a user's rules say.
    pub has_our_names: bool,
    /// It is a whole export of ours, whose sessions are hashes already.
    pub is_export: bool,
}

impl Import {
    pub(super) fn of(format: &str, rows: impl Iterator<Item = Row> + 'static) -> Self {
        let source = Table {
            manifest: Manifest::made_by(format),
            ..Table::<()>::default()
        };
        Self {
            table: source.with_rows(Box::new(rows) as _),
            has_ids: false,
            has_our_names: false,
            is_export: false,
        }
    }

    pub(super) fn empty() -> Self {
        Self::of("empty", std::iter::empty())
    }
}

/// What a file turned out to be.
pub(super) enum Found {
    Table(Box<Import>),
    /// Its requests wait in `Logs` for those of other files, which may tell of the same ones.
    Log,
}

impl From<Import> for Found {
    fn from(import: Import) -> Self {
        Self::Table(Box::new(import))
    }
}

/// Takes each row in turn, and may change it.
pub type Sink<'a> = &'a mut dyn FnMut(&mut Row);

/// Only tailgate writes a column of this name. A table without it was made by hand, and its
/// sessions may be users' ids.
pub const COLUMN_OF_EXPORTS: &str = "copy";
