//! What the user says about a file whose content is ambiguous.

use super::logs::InputFormat;
use super::numbers::DecimalMark;
use super::prefixes::SharedPrefix;
use crate::keyword::keywords;
use crate::scrub::HashKey;
use crate::table::Detail;
use crate::trace::classes::Classes;
use crate::trace::filter::Filter;

/// The flags that tell how to read a file where its content alone does not.
#[derive(Clone, Default)]
pub struct Hints {
    pub format: Option<InputFormat>,
    /// Pairs of our name for a column and the file's.
    pub columns: Vec<(String, String)>,
    pub time_unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
    pub time_zone: Option<jiff::tz::TimeZone>,
    pub decimal_mark: Option<DecimalMark>,
    pub block_tokens: Option<u32>,
    pub shared_prefix: Option<SharedPrefix>,
    pub hash_key: Option<HashKey>,
    pub skip_bad_rows: bool,
}

impl Hints {
    /// Hashes a session's name. Without a key the hash is not secret, so `Pseudonyms` replaces it
    /// before anything is stored.
    pub(super) fn session_hash(&self, name: &str) -> u64 {
        self.hash_key
            .as_ref()
            .map_or_else(|| crate::seed::of_text(name), |key| key.of_name(name))
    }

    /// What the file calls one of our columns, if the user has said.
    pub(super) fn column(&self, ours: &str) -> Option<&str> {
        self.columns
            .iter()
            .rfind(|(name, _)| name == ours)
            .map(|(_, theirs)| theirs.as_str())
    }
}

keywords! {
    TimeUnit, "time unit" {
        Seconds = "s",
        Milliseconds = "ms",
        Microseconds = "us",
        Nanoseconds = "ns",
        /// Days since the end of 1899, as spreadsheets count.
        SpreadsheetDays = "excel",
    }
}

keywords! {
    DateOrder, "date order" {
        DayFirst = "dmy",
        MonthFirst = "mdy",
    }
}

#[derive(Clone)]
pub struct ReadOptions {
    pub hints: Hints,
    pub detail: Detail,
    /// Rules that assign classes anew.
    pub classes: Classes,
    pub filter: Filter,
}

impl ReadOptions {
    pub fn plain(detail: Detail) -> Self {
        Self {
            hints: Hints::default(),
            detail,
            classes: Classes::default(),
            filter: Filter::default(),
        }
    }
}
