//! Which requests belong to the baseline and which to the candidate, and how the two are compared.

use std::borrow::Cow;
use std::path::PathBuf;

use crate::analysis::{
    self, BySide, Criteria, Recording, RecordingBuilder, Report, Separation, Side,
};
use crate::error::{Error, Result};
use crate::import::ReadOptions;
use crate::trace::filter::Filter;
use crate::trace::{Row, classes};

pub struct Sides {
    pub paths: BySide<Vec<PathBuf>>,
    /// `--baseline-where` and `--candidate-where`.
    pub filters: BySide<Filter>,
    /// Its filter is `--where`.
    pub options: ReadOptions,
}

impl Sides {
    pub fn new(
        paths: BySide<Vec<PathBuf>>,
        filters: BySide<Filter>,
        mut options: ReadOptions,
    ) -> Self {
        for side in Side::BOTH {
            (options.hints.replica_patterns).extend(filters[side].patterns_on("replica"));
        }
        Self {
            paths,
            filters,
            options,
        }
    }

    pub fn has_filters(&self) -> bool {
        !self.filters.baseline.is_empty() || !self.filters.candidate.is_empty()
    }

    fn whole_paths(&self, side: Side) -> Vec<PathBuf> {
        let paths = self.paths[side].iter();
        Vec::from_iter(paths.map(|path| path.canonicalize().unwrap_or(path.clone())))
    }

    /// Whether one input has both sides.
    pub fn is_split(&self) -> bool {
        self.has_filters() && self.whole_paths(Side::Baseline) == self.whole_paths(Side::Candidate)
    }

    /// Requests that are on both sides would be compared with themselves.
    pub fn refuse_overlap(&self) -> Result<()> {
        for side in Side::BOTH {
            let own = self.whole_paths(side);
            let is_within = |path: &PathBuf| own.iter().any(|own| path.starts_with(own));
            if !self.is_split()
                && self.filters[side].is_empty()
                && self.whole_paths(side.other()).iter().any(is_within)
            {
                return Err(Error::input(format!(
                    "the {side}, {}, also has the {}'s requests. Give the same path for both, and \
                     tell them apart with --candidate-where, as in replica='canary-*'",
                    self.name(side),
                    side.other()
                )));
            }
        }
        Ok(())
    }

    /// The options that give every row. Those that `--where` leaves out were still load.
    pub fn options_for_all_rows(&self) -> ReadOptions {
        let mut options = self.options.clone();
        options.filter = Filter::default();
        options.detail.prefix_hashes = true;
        options
    }

    /// A side as the user has named it.
    pub fn name(&self, side: Side) -> String {
        let paths = self.paths[side]
            .iter()
            .map(|path| path.display().to_string());
        let paths = Vec::from_iter(paths).join(", ");
        let conditions = |side: Side| self.filters[side].spelled().replace("--where ", "");
        match conditions(side).as_str() {
            "" if self.is_split() => format!("{paths} without {}", conditions(side.other())),
            "" => paths,
            conditions => format!("{paths} with {conditions}"),
        }
    }

    pub fn selector(&self, side: Side) -> Selector<'_> {
        Selector {
            own: &self.filters[side],
            other: self.is_split().then_some(&self.filters[side.other()]),
            compared: &self.options.filter,
        }
    }

    /// Two runs are compared request by request, and anything else like with like.
    pub fn compare(&self, recordings: BySide<&Recording>, criteria: &Criteria) -> Result<Report> {
        let tables = BySide::from_fn(|side| std::slice::from_ref(&recordings[side].measured));
        let has_latencies = |side: Side| tables[side][0].rows.any(|row| row.has_e2e);
        let is_run = BySide::from_fn(|side| tables[side][0].is_run());
        // A replay's made-up words are not like any recording's requests.
        let is_paired = is_run.baseline && is_run.candidate
            || (is_run.baseline || is_run.candidate) && Side::BOTH.into_iter().all(has_latencies);
        if is_paired && !self.is_split() {
            return analysis::diff(tables.baseline, tables.candidate, criteria);
        }
        self.refuse_overlap()?;
        let split = Separation {
            is_by_model: (Side::BOTH.iter()).any(|side| self.filters[*side].is_on("model")),
            is_of_one_input: self.is_split(),
        };
        Ok(analysis::compare_recordings(recordings, split, criteria)?.decide())
    }
}

/// Picks one side's requests from the rows of its input.
pub struct Selector<'a> {
    own: &'a Filter,
    /// Set if the other side's requests are in the same input.
    other: Option<&'a Filter>,
    compared: &'a Filter,
}

impl Selector<'_> {
    fn is_own(&self, row: &Row) -> bool {
        match self.other {
            Some(other) if self.own.is_empty() => !other.keeps(row),
            _ => self.own.keeps(row),
        }
    }

    /// Whether the row is a request of this side, or load on its servers.
    pub fn needs(&self, row: &Row) -> bool {
        self.other.is_none() || self.is_own(row) || self.may_be_eithers_failure(row)
    }

    /// A 4xx without a replica is the gateway's own refusal.
    fn may_be_eithers_failure(&self, row: &Row) -> bool {
        let is_by_replica = |other: &Filter| other.is_on("replica") || self.own.is_on("replica");
        row.served.replica.is_none()
            && row.failed()
            && !matches!(row.served.status, Some(400..500))
            && self.other.is_some_and(is_by_replica)
    }

    pub fn compares(&self, row: &Row) -> bool {
        self.is_own(row) && self.compared.keeps(row)
    }

    /// A request that is on both sides would be compared with itself.
    pub fn check(&self, row: &Row) -> Result<()> {
        let is_others = |other: &Filter| !other.is_empty() && other.keeps(row);
        if !self.own.is_empty() && self.other.is_some_and(is_others) && self.own.keeps(row) {
            return Err(Error::input(
                "some requests match both --baseline-where and --candidate-where. Give only one of \
                 the two, and the other side is all the rest",
            ));
        }
        Ok(())
    }

    pub fn add(&self, row: &Row, builder: &mut RecordingBuilder) {
        builder.failures_without_replica += usize::from(self.may_be_eithers_failure(row));
        if self.compares(row) {
            builder.push(&self.in_common_class(row));
        } else if self.needs(row) {
            builder.push_load(row);
        }
    }

    /// Sides that are told apart by their classes would have no class in common.
    fn in_common_class<'a>(&self, row: &'a Row) -> Cow<'a, Row> {
        if self
            .other
            .is_some_and(|other| other.is_on("class") || self.own.is_on("class"))
        {
            Cow::Owned(Row {
                class: classes::automatic(row).into(),
                ..row.clone()
            })
        } else {
            Cow::Borrowed(row)
        }
    }
}
