//! The one value that `report`, `replay`, `diff` and `check` compute. As JSON it is a contract: fields
//! are only ever added.

use std::collections::BTreeSet;

use serde::Serialize;

use super::caveat::{self, Caveat, Effect, Kind};
use super::cell::{Cell, Status};
use super::compare::explain::{Explanation, Pattern};
use super::compare::quality::Quality;
use super::compare::settings::SettingChange;
use super::coverage::Coverage;
use super::finding::Finding;
use super::metric::Metric;
use super::policy::UNJUDGED_SHARE;
use super::prediction::Prediction;
use super::samples::Measured;
use super::slo::{self, Goodput, Slo, SloResult, SloStatus};
use super::summary::table::Summary;
use super::summary::tasks::TaskTimeline;
use super::tolerance::Tolerance;
use super::validity::{delivery, trust};
use super::verdict::Verdict;
use crate::error::{Error, Result, unknown_name};
use crate::trace::Name;

const SCHEMA_VERSION: u32 = 1;

/// The reason for a verdict.
#[derive(Clone, Debug)]
pub enum Headline {
    NothingAsked,
    Doubt(Finding),
    SlosMet,
    /// By a model.
    Predicted(Box<Headline>),
    SloMissed(SloResult),
    /// The worst cell of each class that regressed, the worst first.
    Hurt(Vec<Cell>),
    LessCapacity(Box<Cell>),
    NoRegression {
        /// The p95 that has the highest bound, and the ratio that is ruled out there.
        least_known: Option<(Box<Cell>, f64)>,
        /// The claim holds only once rare stalls, and drift in the runs' speeds, are set aside.
        apart_from_chance: bool,
        unjudged: Vec<Name>,
    },
    /// `after` is an earlier reason for the same failure.
    WorseAnswers {
        quality: Quality,
        after: Option<Box<Headline>>,
    },
}

/// What a result is held to.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    pub tolerances: Vec<Tolerance>,
    pub slos: Vec<Slo>,
}

impl Criteria {
    /// A misspelt class would otherwise bind nothing, and pass.
    pub fn check_classes<'a>(&self, present: impl Iterator<Item = &'a Name>) -> Result<()> {
        let named: Vec<&str> = self
            .slos
            .iter()
            .filter_map(|slo| slo.class.as_deref())
            .chain(self.tolerances.iter().filter_map(|known| known.class.as_deref()))
            .collect();
        let present: BTreeSet<&str> = present.map(|class| &**class).collect();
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
    pub headline: Headline,
    pub cells: Vec<Cell>,
    pub slos: Vec<SloResult>,
    pub goodput: Vec<Goodput>,
    /// The gravest first.
    pub caveats: Vec<Caveat>,
    pub explanations: Vec<Explanation>,
    /// Null unless `check` was given questions.
    pub quality: Option<Quality>,
    pub runs: Vec<Summary>,
    /// In a comparison, the candidate's slowest task on each side.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub slowest_task: Vec<TaskTimeline>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<Coverage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predictions: Option<Vec<Prediction>>,
}

impl Report {
    /// Holds `judged` to the SLOs and gives the verdict. `hurt` has the worst cell of each class that regressed.
    pub(super) fn conclude(
        runs: Vec<Summary>,
        judged: &[Measured],
        criteria: &Criteria,
        mut caveats: Vec<Caveat>,
        hurt: Vec<Cell>,
    ) -> Self {
        let (slos, goodput) = slo::judge(&criteria.slos, judged);
        let has_slos = !criteria.slos.is_empty();
        let is_comparison = runs.len() > 1;
        caveats
            .extend(judged.iter().filter(|_| has_slos || is_comparison).flat_map(trust::classes_not_served));
        caveats.extend(judged.iter().filter(|_| has_slos).flat_map(trust::classes_served_short));
        caveats.extend(judged.iter().filter_map(|run| delivery::hidden_pace(run, &criteria.slos)));
        caveats.extend(judged.iter().filter_map(|run| trust::shortened_tools(run, &criteria.slos)));
        let limits_errors = criteria.slos.iter().any(|slo| slo.metric() == Some(Metric::ErrorRate));
        for table in judged.iter().filter(|table| limits_errors && table.manifest.failures_unknown) {
            let requests = table.rows.len();
            caveats.push(Finding::UnknownOutcomes { requests, of: requests }.no_pass());
        }
        let undecided = slos.iter().filter(|result| result.blocks_pass);
        caveats.extend(undecided.map(|result| Finding::SloUndecided(Box::new(result.clone())).no_pass()));
        let mut caveats = caveat::without_repeats(caveats);
        // These two explain whatever else is wrong.
        let is_cause = |caveat: &Caveat| matches!(caveat.kind(), Kind::ServerGone | Kind::OlderRelease);
        caveats.sort_by_key(|caveat| (caveat.effect, caveat.effect == Effect::Note || !is_cause(caveat)));
        let missed =
            slos.iter().find(|result| result.status == SloStatus::Missed).cloned().map(Headline::SloMissed);
        let regression = (!hurt.is_empty()).then_some(Headline::Hurt(hurt));
        let gravest = caveats.first().filter(|caveat| caveat.effect != Effect::Note);
        let (verdict, headline) = match (gravest, regression.or(missed)) {
            (Some(caveat), failure) if caveat.effect == Effect::NoVerdict || failure.is_none() => {
                (Verdict::Inconclusive, Headline::Doubt(caveat.finding.clone()))
            }
            (_, Some(failure)) => (Verdict::Fail, failure),
            _ => (Verdict::Pass, Headline::SlosMet),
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
            slowest_task: Vec::new(),
            coverage: None,
            predictions: None,
            runs,
        }
    }

    /// Worse answers fail a candidate as a worse tail does.
    pub fn with_quality(mut self, quality: Quality) -> Self {
        let withheld = self.caveats.iter().any(|caveat| caveat.effect == Effect::NoVerdict);
        let has_failed = self.verdict == Some(Verdict::Fail);
        if quality.status == Status::Regressed && (has_failed || !withheld) {
            let after = has_failed.then_some(Box::new(self.headline));
            self.headline = Headline::WorseAnswers { quality: quality.clone(), after };
            self.verdict = Some(Verdict::Fail);
        } else if let (Some(Verdict::Pass), Some(doubt)) = (self.verdict, quality.doubt()) {
            self.headline = Headline::Doubt(doubt.finding);
            self.verdict = Some(Verdict::Inconclusive);
        }
        self.caveats.extend(quality.doubt());
        self.caveats.sort_by_key(|caveat| caveat.effect);
        Self { quality: Some(quality), ..self }
    }

    /// Withholds a pass, or with `Effect::NoVerdict` any verdict.
    pub fn with_doubt(mut self, doubt: Caveat) -> Self {
        let ends_a_pass = self.verdict == Some(Verdict::Pass) && doubt.effect == Effect::NoPass;
        if ends_a_pass || doubt.effect == Effect::NoVerdict {
            self.verdict = Some(Verdict::Inconclusive);
            self.headline = Headline::Doubt(doubt.finding.clone());
        }
        self.caveats.retain(|said| said.finding != doubt.finding);
        self.caveats.insert(0, doubt);
        self.caveats.sort_by_key(|caveat| caveat.effect);
        self
    }

    /// For runs of only some stretches of a trace.
    pub fn with_coverage(mut self, coverage: Coverage) -> Self {
        if let Headline::SloMissed(result) = &self.headline
            && result.unit == "ms"
            && coverage.requests < coverage.trace_requests
        {
            let doubt = Finding::MissedOnStretches(Box::new(result.clone()));
            self.verdict = Some(Verdict::Pass);
            self = self.with_doubt(doubt.no_pass());
        }
        let share =
            crate::units::share(coverage.classes_left_out.values().sum::<usize>(), coverage.trace_requests);
        if share > UNJUDGED_SHARE {
            self = self.with_doubt(Finding::ClassesLeftOut { share }.no_pass());
        } else if let Headline::NoRegression { unjudged, .. } = &mut self.headline {
            unjudged.extend(coverage.classes_left_out.keys().cloned());
        }
        Self { coverage: Some(coverage), ..self }
    }

    /// Less capacity fails a candidate as a worse tail does.
    pub fn with_capacity(mut self, cell: Cell) -> Self {
        let withheld = self.caveats.iter().any(|caveat| caveat.effect == Effect::NoVerdict);
        if withheld || self.verdict == Some(Verdict::Fail) && cell.ratio.is_none() {
            return self;
        }
        if cell.status == Status::Regressed {
            let settings: Vec<SettingChange> = (self.caveats.iter())
                .filter_map(|caveat| {
                    if let Finding::SettingDiffers(change) = caveat.finding { Some(change) } else { None }
                })
                .collect();
            self.explanations.push(Explanation::new(&cell, Pattern::LessCapacity, &[], &settings));
            if self.verdict != Some(Verdict::Fail) {
                self.verdict = Some(Verdict::Fail);
                self.headline = Headline::LessCapacity(Box::new(cell.clone()));
            }
        } else if cell.status == Status::Unknown {
            self = self.with_doubt(Finding::CapacityUnknown(Box::new(cell.clone())).no_pass());
        }
        self.cells.push(cell);
        self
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
pub fn report(table: &Measured, criteria: &Criteria) -> Result<Report> {
    criteria.check_classes(table.rows.categories().map(|(category, _)| &category.class))?;
    let slowest_task = TaskTimeline::of_slowest(&[(None, table)]);
    Ok(Report { slowest_task, ..judge(std::slice::from_ref(table), criteria) })
}

/// Describes the last of `tables`, and holds all of them together to the SLOs.
pub(super) fn judge(tables: &[Measured], criteria: &Criteria) -> Report {
    let table = &tables[tables.len() - 1];
    let summary = Summary::of(table, None);
    let caveats = trust::doubts(table, &summary);
    let mut report = Report::conclude(vec![summary], tables, criteria, caveats, Vec::new());
    if criteria.slos.is_empty() {
        report.verdict = None;
        report.headline = Headline::NothingAsked;
    }
    report
}
