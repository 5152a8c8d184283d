//! What a reader makes of one file.

use crate::trace::{Manifest, Row, Table};

pub struct Import {
    /// The table, with its rows in the order of the file or of arrival.
    pub table: Table<Box<dyn Iterator<Item = Row>>>,
    /// Whether the file brings its own ids, as tailgate's exports do. Otherwise the ids count rows
    /// from zero.
    pub has_ids: bool,
    /// Whether the columns have tailgate's names. If so, a class may have any name that a user's
    /// rules give.
    pub has_our_names: bool,
    /// Whether the file is a whole export of tailgate's, whose sessions are hashes already.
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
    /// A known log. Its requests wait in `Logs` until all files are read, since other files may
    /// repeat them.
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
