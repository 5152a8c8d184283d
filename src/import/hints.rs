//! What the user says about a file whose content is ambiguous.

use super::input_format::InputFormat;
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
    /// The patterns of the user's conditions on `replica`.
    pub replica_patterns: Vec<String>,
}

impl Hints {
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
        DayMonthYear = "dmy",
        MonthDayYear = "mdy",
        YearMonthDay = "ymd",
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
