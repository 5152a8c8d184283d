//! The one value that `report`, `replay`, `diff` and `check` compute.

use serde::Serialize;

use super::caveat::{Caveat, CaveatKind, Effect};
use super::caveat_detail::CaveatDetail;
use super::cell::Cell;
use super::compare::explain::Explanation;
use super::compare::quality::Quality;
use super::compare::settings::SettingChange;
use super::compare::split::Split;
use super::coverage::Coverage;
use super::decide::Qualified;
use super::live::traffic::TrafficChange;
use super::metric::Metric;
use super::policy::SLO_FALSE_ALARMS;
use super::slo::{Goodput, SloResult, SloStatus};
use super::summary::table::Summary;
use super::summary::tasks::TaskTimeline;
use super::validity::hang::Hang;
use super::verdict::Verdict;
use crate::trace::Name;

pub const SCHEMA_VERSION: u32 = 1;

/// The reason for a verdict.
#[derive(Clone, Debug)]
pub enum Headline {
    NothingAsked,
    Caveat(CaveatDetail),
    SlosMet,
    /// The inner headline comes from a model, and was not measured.
    Predicted(Box<Headline>),
    SloMissed(SloResult),
    /// The worst cell of each class that regressed, the worst first.
    Regressed(Vec<Cell>),
    /// One kind of request is far slower, though it moves no cell of its class. The cell is the p95
    /// of the metric in which it is.
    SlowKind(Box<Cell>, Box<Split>),
    LessCapacity(Box<Cell>),
    Hung(Hang),
    NoRegression {
        /// The p95 that has the highest bound, and the ratio that is ruled out there.
        least_known: Option<(Box<Cell>, f64)>,
        /// The claim holds only once rare stalls, and drift in the runs' speeds, are set aside.
        apart_from_chance: bool,
        unjudged: Vec<Name>,
    },
    /// `after` is a more severe reason for the same failure.
    WorseAnswers {
        quality: Quality,
        after: Option<Box<Headline>>,
    },
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub schema_version: u32,
    /// Null where nothing was asked: one table, and no SLO.
    pub verdict: Option<Verdict>,
    pub headline: Qualified<Headline>,
    pub cells: Vec<Cell>,
    pub slos: Vec<SloResult>,
    pub goodput: Vec<Goodput>,
    /// The most severe caveat comes first.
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
    /// Only a comparison of recordings has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<TrafficChange>,
}

impl Report {
    pub fn is_comparison(&self) -> bool {
        self.runs.len() > 1
    }

    /// Whether a side has no latencies, so that the change in the traffic is all the answer.
    pub fn is_only_of_traffic(&self) -> bool {
        let answer = &self.headline.answer;
        matches!(answer, Headline::Caveat(detail) if detail.kind() == CaveatKind::NoLatencies)
    }

    /// The settings that both servers publish, and that differ.
    pub fn changed_settings(&self) -> Vec<SettingChange> {
        self.caveats
            .iter()
            .filter_map(Caveat::changed_setting)
            .collect()
    }

    /// Whether a watch may end with this report, at a look that has this share of the error rates.
    /// A comparison has allowed for that already, but an SLO goes by its figure alone.
    pub fn is_certain(&self, share_of_look: f64) -> bool {
        let is_clear = |result: &SloResult| result.is_clear(SLO_FALSE_ALARMS * share_of_look);
        let with_status = |status| self.slos.iter().filter(move |own| own.status == status);
        match (self.verdict, &self.headline.answer) {
            (Some(Verdict::Fail), Headline::SloMissed(_)) => {
                with_status(SloStatus::Missed).any(is_clear)
            }
            (Some(Verdict::Fail), _) => true,
            (Some(Verdict::Pass), _) => with_status(SloStatus::Met).all(is_clear),
            _ => false,
        }
    }

    /// Whether any caveat is more than a note.
    pub fn is_in_doubt(&self) -> bool {
        self.caveats
            .iter()
            .any(|caveat| caveat.effect != Effect::Note)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    pub class: Name,
    pub metric: Metric,
    pub quantile: f64,
    /// Null where the model declines to say.
    pub ms: Option<f64>,
    /// A 90% interval.
    pub interval_ms: Option<[f64; 2]>,
}
