//! A series of checks, each compared with one pinned baseline. A check compares with the release
//! before, so a small loss each time passes every one of them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::caveat::Caveat;
use super::cell::{Basis, Cell, Status, TAIL};
use super::decide::Qualified;
use super::metric::Metric;
use super::report::{Headline, Report};
use super::summary::table::Summary;
use super::verdict::{Side, Verdict};
use crate::trace::Name;

const SCHEMA_VERSION: u32 = 1;

/// One check's candidate, beside the pinned baseline.
#[derive(Clone, Debug, Serialize)]
pub struct TrendCheck {
    pub folder: String,
    pub started: String,
    pub labels: BTreeMap<String, String>,
    pub verdict: Verdict,
    pub headline: Qualified<Headline>,
    pub cells: Vec<Cell>,
    pub caveats: Vec<Caveat>,
    /// The first run of each side.
    #[serde(skip)]
    pub baseline: Summary,
    #[serde(skip)]
    pub candidate: Summary,
}

impl TrendCheck {
    /// `diff` is of the pinned baseline's runs and this check's candidate's.
    pub fn of(folder: String, diff: Report) -> Self {
        let first = |side| {
            diff.runs
                .iter()
                .find(|run| run.side == Some(side))
                .expect("a diff has two sides")
                .clone()
        };
        let candidate = first(Side::Candidate);
        Self {
            folder,
            started: candidate.first_arrival.clone(),
            labels: candidate
                .manifest
                .replay
                .as_ref()
                .map(|record| record.labels.clone())
                .unwrap_or_default(),
            baseline: first(Side::Baseline),
            candidate,
            verdict: diff.verdict.unwrap_or(Verdict::Inconclusive),
            headline: diff.headline,
            cells: diff.cells,
            caveats: diff.caveats,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Trend {
    pub schema_version: u32,
    /// The verdict and the headline are the latest check's.
    pub verdict: Verdict,
    pub headline: Qualified<Headline>,
    /// The folder of the check from which on every one fails.
    pub failing_since: Option<String>,
    /// The files of the pinned runs.
    pub baseline: Vec<String>,
    /// The oldest first.
    pub checks: Vec<TrendCheck>,
}

/// One figure of one class, in each check. It is `None` where a check's runs do not compare with
/// the baseline's.
pub type TrendLine<'a> = Vec<Option<&'a Cell>>;

impl Trend {
    /// There must be at least one check, and the oldest comes first.
    pub fn of(baseline: Vec<String>, checks: Vec<TrendCheck>) -> Self {
        let latest = &checks[checks.len() - 1];
        let first_failing = checks
            .iter()
            .rev()
            .take_while(|check| check.verdict == Verdict::Fail)
            .last();
        Self {
            schema_version: SCHEMA_VERSION,
            verdict: latest.verdict,
            headline: latest.headline.clone(),
            failing_since: first_failing.map(|check| check.folder.clone()),
            baseline,
            checks,
        }
    }

    pub fn latest(&self) -> &TrendCheck {
        &self.checks[self.checks.len() - 1]
    }

    /// Each class's p95 latencies, and any loss that those do not show. Classes that got worse come
    /// first.
    pub fn lines(&self) -> Vec<TrendLine<'_>> {
        type Key<'a> = (&'a Name, Metric, Option<u64>);
        fn key(cell: &Cell) -> Key<'_> {
            (&cell.class, cell.metric, cell.quantile.map(f64::to_bits))
        }
        let worse = || {
            self.latest()
                .cells
                .iter()
                .filter(|cell| cell.status == Status::Regressed)
        };
        let worse_classes: BTreeSet<&Name> = worse().map(|cell| &cell.class).collect();
        let by_key: Vec<BTreeMap<Key, &Cell>> = (self.checks.iter())
            .map(|check| {
                check
                    .cells
                    .iter()
                    .filter(|cell| cell.reason != Basis::NoVerdict)
            })
            .map(|cells| cells.map(|cell| (key(cell), cell)).collect())
            .collect();
        let all = by_key.iter().flat_map(|cells| cells.values().copied());
        let tails = all.filter(|cell| cell.quantile == Some(TAIL) && cell.metric != Metric::Stall);
        let is_unseen = |cell: &&Cell| {
            let shows_it = |tail: &Cell| {
                tail.quantile == Some(TAIL)
                    && (&tail.class, tail.metric) == (&cell.class, cell.metric)
            };
            cell.quantile == Some(TAIL) || !worse().any(shows_it)
        };
        let keys: BTreeSet<_> = tails
            .chain(worse().filter(is_unseen))
            .map(|cell| (!worse_classes.contains(&cell.class), key(cell)))
            .collect();
        keys.iter()
            .map(|(_, key)| by_key.iter().map(|cells| cells.get(key).copied()).collect())
            .collect()
    }
}
