//! What a reader shows for each record: its value, or what is wrong with it.

use crate::error::Place;
use crate::wire::json::{Fault, Json};

pub const NOT_UTF8: &str = "it is not UTF-8. Save the file as UTF-8";

/// Why a part of a file gave no record.
#[derive(Debug, PartialEq)]
pub enum Flaw {
    /// It is other output of the program that wrote the file.
    NotJson,
    /// The file ends within it.
    Unfinished,
    /// Its writer stopped within it, and other records follow.
    Torn,
    /// It opens as JSON does, and is none.
    Invalid,
    Bad(String),
}

impl Flaw {
    pub(super) fn of(fault: Fault) -> Self {
        Self::Bad(match fault {
            Fault::Unfinished => return Self::Unfinished,
            Fault::NotUtf8 => NOT_UTF8.into(),
            Fault::TooDense => "it has too many small values: once parsed, it would be over the \
                                limit of five times its size"
                .into(),
            Fault::Invalid(_) | Fault::Followed(_) => return Self::Invalid,
        })
    }

    /// The flaw in words, for a reader that cannot pass over it.
    pub fn problem(self) -> String {
        match self {
            Self::NotJson => "it is not JSON".into(),
            Self::Invalid => "it is not valid JSON".into(),
            Self::Unfinished | Self::Torn => "it ends too early".into(),
            Self::Bad(problem) => problem,
        }
    }
}

pub type Visit<'a> = &'a mut dyn FnMut(Place, Result<&Json, Flaw>);
