//! All that was found out about some runs, before it is weighed. Only `Evidence::decide` makes a
//! report of it.

use super::caveat::{Caveat, CaveatKind, Effect, add_new_kinds};
use super::caveat_detail::CaveatDetail;
use super::cell::{Cell, Status};
use super::compare::explain::Explanation;
use super::compare::pattern::Pattern;
use super::compare::quality::Quality;
use super::compare::split::Split;
use super::coverage::Coverage;
use super::criteria::Criteria;
use super::decide::{Answer, Failure, Qualified, decide};
use super::live::traffic::TrafficChange;
use super::losses::{Claim, LossTally};
use super::metric::Metric;
use super::policy::{LOST_OF_A_CLASS, UNJUDGED_SHARE};
use super::report::{Headline, Prediction, Report, SCHEMA_VERSION};
use super::samples::Measured;
use super::slo::{self, Goodput, SloResult, SloStatus};
use super::speculation;
use super::summary::table::Summary;
use super::summary::tasks::TaskTimeline;
use super::validity::hang::Hang;
use super::validity::{slo_limits, trust};
use crate::error::Result;
use crate::trace::{Loss, Name};

/// The severities of failures, of which the highest gives the headline. A missed SLO has a severity
/// from 0 to 1.
const HANG: f64 = 3.0;
const REGRESSION: f64 = 2.0;
const CAPACITY: f64 = -1.0;
const QUALITY: f64 = -2.0;

#[derive(Clone)]
pub struct Evidence {
    pub caveats: Vec<Caveat>,
    pub(super) cells: Vec<Cell>,
    pub(super) slos: Vec<SloResult>,
    pub(super) goodput: Vec<Goodput>,
    pub(super) explanations: Vec<Explanation>,
    pub(super) runs: Vec<Summary>,
    pub(super) slowest_task: Vec<TaskTimeline>,
    pub(super) predictions: Option<Vec<Prediction>>,
    pub(super) traffic: Option<TrafficChange>,
    /// What a pass would say.
    pub(super) claim: Headline,
    quality: Option<Quality>,
    coverage: Option<Coverage>,
    /// The reasons to fail, other than the SLOs that were missed.
    failures: Vec<Failure<Headline>>,
    /// The judged requests are the busier parts of a trace.
    is_excerpt: bool,
    is_sample: bool,
    accepted: Vec<CaveatKind>,
}

impl Evidence {
    /// Holds the `judged` tables together to the SLOs. `runs` describe all tables that the report
    /// shows.
    pub(super) fn new(
        runs: Vec<Summary>,
        judged: &[Measured],
        criteria: &Criteria,
        mut caveats: Vec<Caveat>,
    ) -> Self {
        let (slos, goodput) = slo::judge(&criteria.slos, judged);
        let is_asked = !criteria.slos.is_empty() || runs.len() > 1;
        if is_asked {
            for run in judged {
                let mut of_run: Vec<Caveat> = trust::classes_not_served(run)
                    .chain(trust::classes_served_short(run))
                    .collect();
                of_run.extend(slo_limits::of(run, &criteria.slos));
                add_new_kinds(&mut caveats, of_run);
            }
        }
        let has_loss = |loss| {
            judged
                .iter()
                .any(|run| run.rows.any(|row| row.losses.has(loss)))
        };
        Self {
            caveats,
            cells: Vec::new(),
            slos,
            goodput,
            explanations: Vec::new(),
            runs,
            slowest_task: Vec::new(),
            predictions: None,
            traffic: None,
            claim: if is_asked {
                Headline::SlosMet
            } else {
                Headline::NothingAsked
            },
            quality: None,
            coverage: None,
            failures: Vec::new(),
            is_excerpt: has_loss(Loss::Excerpt),
            is_sample: has_loss(Loss::Sample)
                || judged
                    .iter()
                    .any(|run| run.rows.missing != Default::default()),
            accepted: criteria.accepted.clone(),
        }
    }

    /// Describes the last of `tables`, and holds all of them together to the SLOs.
    pub(super) fn of_tables(tables: &[Measured], criteria: &Criteria, claim: Claim) -> Self {
        let (adjusted, of_speculation) =
            speculation::of_one_server(tables, !criteria.slos.is_empty()).unzip();
        let tables = adjusted.as_deref().unwrap_or(tables);
        let table = &tables[tables.len() - 1];
        let summary = Summary::of(table, None);
        let caveats = [
            trust::caveats(table, &summary),
            LossTally::of(&table.rows).caveats(claim),
            of_speculation.unwrap_or_default(),
        ]
        .concat();
        Self::new(vec![summary], tables, criteria, caveats)
    }

    pub fn of_table(table: &Measured, criteria: &Criteria) -> Result<Self> {
        criteria.check_classes(table.rows.categories().map(|(category, _)| &category.class))?;
        let claim = match (criteria.slos.is_empty(), table.is_run()) {
            (true, _) => Claim::Nothing,
            (false, true) => Claim::Load,
            (false, false) => Claim::Recorded,
        };
        let slowest_task = TaskTimeline::of_slowest(&[(None, table)]);
        Ok(Self {
            slowest_task,
            ..Self::of_tables(std::slice::from_ref(table), criteria, claim)
        })
    }

    /// Whether a caveat that the user has not accepted rules out every verdict.
    pub fn rules_out_a_verdict(&self) -> bool {
        rules_out_a_verdict(&self.caveats, &self.accepted)
    }

    /// Whether a failure stands that nothing but the server explains.
    pub fn has_failed(&self) -> bool {
        self.failures
            .iter()
            .cloned()
            .chain(self.missed_slos())
            .any(|failure| failure.doubt.is_none())
    }

    /// `worst_cells` has the worst cell of each class that regressed.
    pub(super) fn add_regression(&mut self, worst_cells: Vec<Cell>, doubt: Option<CaveatDetail>) {
        self.failures.push(Failure {
            reason: Headline::Regressed(worst_cells),
            severity: REGRESSION,
            doubt,
        });
    }

    pub(super) fn add_slow_kind(&mut self, cell: Cell, split: Split) {
        self.failures.push(Failure {
            reason: Headline::SlowKind(Box::new(cell), Box::new(split)),
            severity: REGRESSION,
            doubt: None,
        });
    }

    /// Whether a latency or an error rate is worse than the baseline's.
    pub fn has_regressed(&self) -> bool {
        self.failures
            .iter()
            .any(|failure| failure.severity == REGRESSION)
    }

    /// Worse answers fail a candidate as a worse tail does.
    pub fn add_quality(&mut self, quality: Option<Quality>) {
        let Some(quality) = quality else { return };
        self.caveats.extend(quality.caveat());
        if quality.status == Status::Regressed {
            let reason = Headline::WorseAnswers {
                quality: quality.clone(),
                after: None,
            };
            self.failures.push(Failure {
                reason,
                severity: QUALITY,
                doubt: None,
            });
        }
        self.quality = Some(quality);
    }

    /// Less capacity fails a candidate as a worse tail does.
    pub fn add_capacity(&mut self, cell: Cell) {
        if self.rules_out_a_verdict() || self.has_failed() && cell.ratio.is_none() {
            return;
        }
        if cell.status == Status::Regressed {
            let settings: Vec<_> = self
                .caveats
                .iter()
                .filter_map(Caveat::changed_setting)
                .collect();
            self.explanations.push(Explanation::new(
                &cell,
                Pattern::LessCapacity,
                &[],
                &settings,
            ));
            let reason = Headline::LessCapacity(Box::new(cell.clone()));
            self.failures.push(Failure {
                reason,
                severity: CAPACITY,
                doubt: None,
            });
        } else if cell.status == Status::Unknown {
            self.caveats
                .push(CaveatDetail::CapacityUnknown(Box::new(cell.clone())).no_pass());
        }
        self.cells.push(cell);
    }

    /// The candidate hung, which is why its run may lack requests.
    pub fn add_hang(&mut self, hang: Hang) {
        let follows_from_it = |kind| {
            matches!(
                kind,
                CaveatKind::Incomplete
                    | CaveatKind::MissingRows
                    | CaveatKind::Skipped
                    | CaveatKind::ServerGone
                    | CaveatKind::Unpaired
                    | CaveatKind::ScheduleDiffers
            )
        };
        self.caveats
            .retain(|caveat| caveat.effect == Effect::Note || !follows_from_it(caveat.kind()));
        self.failures.push(Failure {
            reason: Headline::Hung(hang),
            severity: HANG,
            doubt: None,
        });
    }

    /// A check asks for a verdict even where its one run has no SLO. That run was stopped because
    /// of this `overload`.
    pub fn add_overload(&mut self, overload: CaveatDetail) {
        self.claim = Headline::SlosMet;
        self.caveats
            .retain(|caveat| caveat.kind() != CaveatKind::Incomplete);
        self.caveats.push(overload.no_verdict());
    }

    /// Records that the runs had only some windows of the trace. Call it after `add_capacity`,
    /// whose cell it reads.
    pub fn add_coverage(&mut self, coverage: Coverage) {
        // If the peak is over the capacity, a few seconds of it may meet an SLO that minutes would
        // miss.
        let peak = coverage.trace_peak_rate;
        let capacity = self
            .cells
            .iter()
            .find(|cell| cell.metric == Metric::Capacity)
            .and_then(|cell| cell.candidate_rate);
        if let Some(capacity) = capacity
            && capacity < peak
            && self.is_excerpt
            && !self.slos.is_empty()
        {
            self.caveats
                .push(CaveatDetail::PeakOverCapacity { peak, capacity }.no_pass());
        }
        let share = crate::units::share(
            coverage.classes_left_out.values().sum::<usize>(),
            coverage.trace_requests,
        );
        if share > UNJUDGED_SHARE {
            self.caveats
                .push(CaveatDetail::ClassesLeftOut { share }.no_pass());
        }
        for (class, &share) in &coverage.kinds_left_out {
            if share >= LOST_OF_A_CLASS {
                let class = class.clone();
                (self.caveats).push(CaveatDetail::KindsLeftOut { class, share }.no_pass());
            }
        }
        if let Headline::NoRegression { unjudged, .. } = &mut self.claim {
            unjudged.extend(coverage.classes_left_out.keys().cloned());
        }
        self.coverage = Some(coverage);
    }

    /// Someone else's requests on the judged server.
    pub(super) fn other_users(&self) -> Option<CaveatDetail> {
        self.runs.last()?.server.as_ref()?.other_users()
    }

    fn missed_slos(&self) -> impl Iterator<Item = Failure<Headline>> {
        self.slos
            .iter()
            .filter(|result| result.status == SloStatus::Missed)
            .map(|result| {
                let boxed = || Box::new(result.clone());
                let doubt = match result.slo.metric() {
                    None if self.is_sample => Some(CaveatDetail::MissedOnSample(boxed())),
                    Some(metric) if metric != Metric::ErrorRate && self.is_excerpt => {
                        Some(CaveatDetail::MissedOnStretches(boxed()))
                    }
                    _ if self.runs.len() == 1 => self.other_users(),
                    _ => None,
                };
                Failure {
                    reason: Headline::SloMissed(result.clone()),
                    severity: 1.0 - 1.0 / result.strain(),
                    doubt,
                }
            })
    }

    /// The SLOs that could not be judged, and the classes to which no SLO on a latency applies.
    fn unjudged_slos(&self) -> Vec<Caveat> {
        let mut caveats: Vec<Caveat> = self.slos.iter().filter_map(undecided_slo).collect();
        let for_every_class =
            |result: &SloResult| result.slo.class.is_none() && result.slo.limit_ms().is_some();
        if let Some(run) = self.runs.last()
            && self.slos.iter().any(for_every_class)
        {
            let served = run.classes.iter().filter(|class| class.ok > 0);
            let unbound = slo::without_latency_slo(served.map(|class| &class.class), &self.slos);
            caveats.extend(narrowing_to(unbound));
        }
        caveats
    }

    pub fn decide(mut self) -> Report {
        let failures = self
            .missed_slos()
            .collect::<Vec<_>>()
            .into_iter()
            .chain(self.failures.drain(..))
            .collect();
        let caveats = [self.unjudged_slos(), self.caveats].concat();
        let decision = decide(failures, caveats, &self.accepted);

        let is_asked = !matches!(self.claim, Headline::NothingAsked);
        let verdict = is_asked.then(|| decision.verdict());
        let mut answer = match decision.answer {
            Answer::Withheld(detail) if is_asked => Headline::Caveat(detail),
            Answer::Fail(reasons) => reason_to_fail(reasons),
            _ => self.claim,
        };
        if self.predictions.is_some() && is_asked {
            answer = Headline::Predicted(Box::new(answer));
        }
        Report {
            schema_version: SCHEMA_VERSION,
            verdict,
            headline: Qualified {
                answer,
                conditions: decision.conditions,
            },
            cells: self.cells,
            slos: self.slos,
            goodput: self.goodput,
            caveats: decision.caveats,
            explanations: self.explanations,
            quality: self.quality,
            runs: self.runs,
            slowest_task: self.slowest_task,
            coverage: self.coverage,
            predictions: self.predictions,
            traffic: self.traffic,
        }
    }
}

/// A caveat if the requests could not decide the SLO. A prediction's interval has a separate
/// caveat.
fn undecided_slo(result: &SloResult) -> Option<Caveat> {
    let detail = CaveatDetail::SloUndecided(Box::new(result.clone()));
    if result.blocks_pass {
        Some(detail.no_pass())
    } else if result.status == SloStatus::Unknown && result.reason.requests_needed.is_some() {
        Some(detail.narrowing())
    } else {
        None
    }
}

pub(super) fn rules_out_a_verdict(caveats: &[Caveat], accepted: &[CaveatKind]) -> bool {
    caveats
        .iter()
        .any(|caveat| caveat.effect == Effect::NoVerdict && !accepted.contains(&caveat.kind()))
}

pub(super) fn narrowing_to(without_slo: Vec<Name>) -> Option<Caveat> {
    (!without_slo.is_empty()).then(|| CaveatDetail::NoLatencySlo(without_slo).narrowing())
}

/// The most severe reason. Worse answers are named beside it, as no figure of latency shows them.
fn reason_to_fail(mut reasons: Vec<Headline>) -> Headline {
    let most_severe = reasons.remove(0);
    match reasons.pop() {
        Some(Headline::WorseAnswers { quality, .. }) => Headline::WorseAnswers {
            quality,
            after: Some(Box::new(most_severe)),
        },
        _ => most_severe,
    }
}

/// Describes one table, and judges it if there are SLOs.
pub fn report(table: &Measured, criteria: &Criteria) -> Result<Report> {
    Ok(Evidence::of_table(table, criteria)?.decide())
}
