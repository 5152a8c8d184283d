//! A table of text, which the terminal, Markdown and HTML can each draw.

use crate::analysis::{SloStatus, Status, Verdict};
use crate::units;

/// The colour of an entry. A word or a mark always says the same, so nothing depends on colour.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tone {
    #[default]
    Plain,
    Bad,
    Good,
    Warning,
}

impl From<Status> for Tone {
    fn from(status: Status) -> Self {
        match status {
            Status::Regressed => Self::Bad,
            Status::Improved => Self::Good,
            Status::Unknown => Self::Warning,
            Status::Unchanged => Self::Plain,
        }
    }
}

impl From<Verdict> for Tone {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Pass => Self::Good,
            Verdict::Fail => Self::Bad,
            Verdict::Inconclusive => Self::Warning,
        }
    }
}

impl From<SloStatus> for Tone {
    fn from(status: SloStatus) -> Self {
        match status {
            SloStatus::Met => Self::Good,
            SloStatus::Missed => Self::Bad,
            SloStatus::Unknown => Self::Warning,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub text: String,
    pub tone: Tone,
    /// Text that is shown on hover, in the formats that have hovering.
    pub detail: Option<String>,
}

impl<T: ToString> From<T> for Entry {
    fn from(text: T) -> Self {
        Self {
            text: text.to_string(),
            ..Self::default()
        }
    }
}

impl Entry {
    pub fn toned(text: impl ToString, tone: impl Into<Tone>) -> Self {
        Self {
            tone: tone.into(),
            ..text.into()
        }
    }

    pub fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> Self {
        value.map_or("–".into(), |value| show(value).into())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Alignment {
    Left,
    Right,
}

pub struct Column {
    pub heading: String,
    pub alignment: Alignment,
}

/// A column of text.
pub fn left(heading: impl ToString) -> Column {
    Column {
        heading: heading.to_string(),
        alignment: Alignment::Left,
    }
}

/// A column of numbers.
pub fn right(heading: impl ToString) -> Column {
    Column {
        heading: heading.to_string(),
        alignment: Alignment::Right,
    }
}

/// How many of a table's rows a terminal shows.
#[derive(Clone, Copy)]
pub enum ScreenRows {
    All,
    AtMost(usize),
    /// As many rows as fit on one screen beside the rest of the document.
    RestOfScreen,
}

pub struct Grid {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Entry>>,
    pub screen_rows: ScreenRows,
    /// The columns from this index on are a time series, with the oldest first.
    pub first_time_column: Option<usize>,
    /// Whether the table has so many columns that the page sets it tighter.
    pub is_compact: bool,
    /// The number of rows before any were cut.
    all_rows: usize,
}

impl Grid {
    pub fn new(
        columns: impl IntoIterator<Item = Column>,
        rows: impl IntoIterator<Item = Vec<Entry>>,
    ) -> Self {
        let rows = Vec::from_iter(rows);
        Self {
            columns: columns.into_iter().collect(),
            all_rows: rows.len(),
            rows,
            screen_rows: ScreenRows::All,
            first_time_column: None,
            is_compact: false,
        }
    }

    pub fn at_most(mut self, rows: usize) -> Self {
        self.rows.truncate(rows);
        self
    }

    pub fn on_screen(self, rows: usize) -> Self {
        Self {
            screen_rows: ScreenRows::AtMost(rows),
            ..self
        }
    }

    pub fn on_rest_of_screen(self) -> Self {
        Self {
            screen_rows: ScreenRows::RestOfScreen,
            ..self
        }
    }

    pub fn compact(self) -> Self {
        Self {
            is_compact: true,
            ..self
        }
    }

    /// Says how many rows are left out, if a format shows at most `max_rows`.
    pub fn footnote(&self, max_rows: usize) -> Option<String> {
        match self.all_rows - self.rows.len().min(max_rows) {
            0 => None,
            left_out => Some(format!(
                "… and {} (all are in --json)",
                units::counted(left_out, "more row")
            )),
        }
    }
}

pub(super) fn verdict_word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Pass => "PASS",
        Verdict::Fail => "FAIL",
        Verdict::Inconclusive => "NO VERDICT",
    }
}
