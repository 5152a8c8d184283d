//! The one value that `report`, `replay`, `diff` and `check` compute. As JSON it is a contract: fields
//! are only ever added.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::caveat::{Caveat, Effect, Kind};
use super::cells::{Cell, Status};
use super::explain::Explanation;
use super::quality::Quality;
use super::slo::{self, Goodput, Slo, SloResult, SloStatus};
use super::summary::Summary;
use super::tolerance::Tolerance;
use super::{delivery, trust};
use crate::error::{Error, Result, unknown_name};
use crate::trace::{Table, words};

const SCHEMA_VERSION: u32 = 1;

words! {
    Verdict, "verdict" {
        Pass = "pass",
        Fail = "fail",
        Inconclusive = "inconclusive",
    }
}

words! {
    Side, "side" {
        Baseline = "baseline",
        Candidate = "candidate",
    }
}

/// What a result is held to.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    pub tolerances: Vec<Tolerance>,
    pub slos: Vec<Slo>,
}

impl Criteria {
    /// A misspelt class would otherwise bind nothing, and pass.
    pub fn check_classes<'a>(&self, tables: impl Iterator<Item = &'a Table>) -> Result<()> {
        let named: Vec<&str> = self
            .slos
            .iter()
            .filter_map(|slo| slo.class.as_deref())
            .chain(self.tolerances.iter().filter_map(|known| known.class.as_deref()))
            .collect();
        let present: BTreeSet<&str> = tables
            .filter(|_| !named.is_empty())
            .flat_map(|table| &table.rows)
            .map(|row| &*row.class)
            .collect();
        match named.into_iter().find(|class| !present.contains(class)) {
            Some(class) => Err(Error::input(format!(
                "an SLO or a tolerance names an {}",
                unknown_name("class", class, &present.into_iter().take(40).collect::<Vec<_>>())
            ))),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub schema_version: u32,
    /// Null where nothing was asked: one table, and no SLO.
    pub verdict: Option<Verdict>,
    /// The reason for the verdict, in a sentence.
    pub headline: String,
    pub cells: Vec<Cell>,
    pub slos: Vec<SloResult>,
    pub goodput: Vec<Goodput>,
    /// The gravest first.
    pub caveats: Vec<Caveat>,
    pub explanations: Vec<Explanation>,
    /// Null unless `check` was given questions.
    pub quality: Option<Quality>,
    pub runs: Vec<Summary>,
}

impl Report {
    /// Holds `judged` to the SLOs and gives the verdict. `regression` describes the worst one, if any.
    pub(super) fn conclude(
        runs: Vec<Summary>,
        judged: &[Table],
        criteria: &Criteria,
        mut caveats: Vec<Caveat>,
        regression: Option<String>,
    ) -> Self {
        let (slos, goodput) = slo::judge(&criteria.slos, judged);
        let (has_slos, is_comparison) = (!criteria.slos.is_empty(), runs.len() > 1);
        caveats
            .extend(judged.iter().filter(|_| has_slos || is_comparison).flat_map(trust::classes_not_served));
        caveats.extend(judged.iter().filter(|_| has_slos).flat_map(trust::classes_served_short));
        caveats.extend(judged.iter().filter_map(|run| delivery::hidden_pace(run, &criteria.slos)));
        let undecided = slos.iter().filter(|result| result.blocks_pass);
        caveats.extend(undecided.map(|result| {
            Kind::TooFewSamples.caveat(
                Effect::NoPass,
                format!("{} cannot be judged for {}: {}", result.slo, result.class, result.reason),
            )
        }));
        let mut said = BTreeSet::new();
        caveats.retain(|caveat| said.insert(caveat.message.clone()));
        // These two explain whatever else is wrong.
        let is_cause = |caveat: &Caveat| matches!(caveat.kind, Kind::ServerGone | Kind::OlderRelease);
        caveats.sort_by_key(|caveat| (caveat.effect, caveat.effect == Effect::Note || !is_cause(caveat)));
        let missed = slos
            .iter()
            .find(|result| result.status == SloStatus::Missed)
            .map(|result| format!("{} misses {}: {}", result.class, result.slo, result.reason));
        let gravest = caveats.first().filter(|caveat| caveat.effect != Effect::Note);
        let (verdict, headline) = match (gravest, regression.or(missed)) {
            (Some(caveat), failure) if caveat.effect == Effect::NoVerdict || failure.is_none() => {
                (Verdict::Inconclusive, caveat.message.clone())
            }
            (_, Some(failure)) => (Verdict::Fail, failure),
            _ => (Verdict::Pass, "every SLO that could be judged is met".into()),
        };
        Self {
            schema_version: SCHEMA_VERSION,
            verdict: Some(verdict),
            headline,
            cells: Vec::new(),
            slos,
            goodput,
            caveats,
            explanations: Vec::new(),
            quality: None,
            runs,
        }
    }

    /// Worse answers fail a candidate as a worse tail does.
    pub fn with_quality(mut self, quality: Quality) -> Self {
        let withheld = self.caveats.iter().any(|caveat| caveat.effect == Effect::NoVerdict);
        let failure = format!("the candidate answers worse: {}", quality.describe());
        match (self.verdict, quality.doubt()) {
            (Some(Verdict::Fail), _) if quality.status == Status::Regressed => {
                self.headline += &format!("; {failure}")
            }
            _ if quality.status == Status::Regressed && !withheld => {
                (self.verdict, self.headline) = (Some(Verdict::Fail), failure)
            }
            (Some(Verdict::Pass), Some(doubt)) => {
                (self.verdict, self.headline) = (Some(Verdict::Inconclusive), doubt.message)
            }
            _ => {}
        }
        self.caveats.extend(quality.doubt());
        self.caveats.sort_by_key(|caveat| caveat.effect);
        Self { quality: Some(quality), ..self }
    }

    pub fn is_comparison(&self) -> bool {
        self.runs.len() > 1
    }

    /// Whether any caveat is more than a note.
    pub fn is_in_doubt(&self) -> bool {
        self.caveats.iter().any(|caveat| caveat.effect != Effect::Note)
    }
}

/// Describes one table, and judges it if there are SLOs.
pub fn report(table: &Table, criteria: &Criteria) -> Result<Report> {
    criteria.check_classes([table].into_iter())?;
    Ok(judge(std::slice::from_ref(table), criteria))
}

/// Describes the last of `tables`, and holds all of them together to the SLOs.
pub(super) fn judge(tables: &[Table], criteria: &Criteria) -> Report {
    let table = &tables[tables.len() - 1];
    let summary = Summary::of(table, None);
    let caveats = trust::doubts(table, &summary);
    let mut report = Report::conclude(vec![summary], tables, criteria, caveats, None);
    if criteria.slos.is_empty() {
        (report.verdict, report.headline) = (None, String::new());
    }
    report
}
