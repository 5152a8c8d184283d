//! A table of text, which the terminal, Markdown and HTML each draw in their own way.

use crate::analysis::{SloStatus, Status, Verdict};
use crate::units;

/// Always doubled by a word or a mark, so nothing depends on colour.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tone {
    #[default]
    Plain,
    Bad,
    Good,
    Doubt,
}

impl From<Status> for Tone {
    fn from(status: Status) -> Self {
        match status {
            Status::Regressed => Self::Bad,
            Status::Improved => Self::Good,
            Status::Unknown => Self::Doubt,
            Status::Unchanged => Self::Plain,
        }
    }
}

impl From<Verdict> for Tone {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Pass => Self::Good,
            Verdict::Fail => Self::Bad,
            Verdict::Inconclusive => Self::Doubt,
        }
    }
}

impl From<SloStatus> for Tone {
    fn from(status: SloStatus) -> Self {
        match status {
            SloStatus::Met => Self::Good,
            SloStatus::Missed => Self::Bad,
            SloStatus::Unknown => Self::Doubt,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub text: String,
    pub tone: Tone,
    /// Shown on hover, where there is such a thing.
    pub detail: Option<String>,
}

impl<T: ToString> From<T> for Entry {
    fn from(text: T) -> Self {
        Self { text: text.to_string(), ..Self::default() }
    }
}

impl Entry {
    pub fn toned(text: impl ToString, tone: impl Into<Tone>) -> Self {
        Self { tone: tone.into(), ..text.into() }
    }

    pub fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> Self {
        value.map_or("–".into(), |value| show(value).into())
    }
}

pub struct Grid {
    /// A heading that starts with `>` marks a column of numbers, which is set to the right.
    headings: Vec<String>,
    pub rows: Vec<Vec<Entry>>,
    left_out: usize,
}

impl Grid {
    pub fn new(
        headings: impl IntoIterator<Item = impl ToString>,
        rows: impl IntoIterator<Item = Vec<Entry>>,
    ) -> Self {
        Self {
            headings: headings.into_iter().map(|heading| heading.to_string()).collect(),
            rows: rows.into_iter().collect(),
            left_out: 0,
        }
    }

    /// Each column's heading, and whether it is set to the right.
    pub fn columns(&self) -> impl Iterator<Item = (&str, bool)> {
        self.headings.iter().map(|heading| (heading.trim_start_matches('>'), heading.starts_with('>')))
    }

    pub fn at_most(mut self, rows: usize) -> Self {
        self.left_out += self.rows.len().saturating_sub(rows);
        self.rows.truncate(rows);
        self
    }

    pub fn footnote(&self) -> Option<String> {
        (self.left_out > 0)
            .then(|| format!("… and {} (all are in --json)", units::counted(self.left_out, "more row")))
    }
}
